"""LIBSVM's own files, against optima that SciPy and scikit-learn agree on."""

import pytest
from helpers import train

from fedsgd.cooperation import Centralized, Federated, TokenWalk
from fedsgd.datamodules import LibSVM
from fedsgd.models import LogisticRegression
from fedsgd.optim import GradientDescent
from fedsgd.samplers import FullBatch

MODEL = LogisticRegression(l2=0.01, bias=False)


@pytest.mark.parametrize(
    ("cooperation", "lr", "steps"),
    [(Centralized(), 0.02, 10_000), (Federated(5, 0.2), 0.004, 10_000), (TokenWalk(), 0.0003, 1_000_000)],
    ids=["centralized", "federated", "token"],
)
def test_a9a_over_50_agents(libsvm, cooperation, lr, steps):
    data = LibSVM(libsvm / "a9a", agents=50)
    summary = train(
        MODEL,
        data,
        cooperation=cooperation,
        optimizer=GradientDescent(lr=lr),
        steps=steps,
        metrics=["risk", "excess_risk"],
    ).summary
    assert summary["engine"] == "fused"
    assert summary["optimum"]["risk"] == pytest.approx(0.3727237469, abs=1e-8)
    assert summary["final"]["risk"] == pytest.approx(0.3727237469, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "risk", "norm", "accuracy"),
    [
        ("heart_scale", 0.3787752433, 2.042308, 0.8333),
        ("mushrooms", 0.1490303436, 3.503727, 0.9851),
        ("a1a", 0.3743693334, 2.507691, 0.8380),
    ],
)
def test_files_work_as_they_are(libsvm, name, risk, norm, accuracy):
    result = train(MODEL, LibSVM(libsvm / name, agents=7), sampler=FullBatch(), steps=6000, metrics=None)
    assert result.summary["optimum"]["risk"] == pytest.approx(risk, abs=1e-9)
    assert result.optimum.norm().item() == pytest.approx(norm, abs=1e-6)
    assert result.summary["final"]["risk"] == pytest.approx(risk, abs=1e-8)
    assert result.summary["final"]["accuracy"] == pytest.approx(accuracy, abs=5e-5)


def test_a_narrower_test_file_gets_the_training_files_width(libsvm):
    data = LibSVM(libsvm / "a9a", libsvm / "a9a.t")
    final = train(
        MODEL,
        data,
        sampler=FullBatch(),
        optimizer=GradientDescent(lr=1.2),
        steps=900,
        metrics=["test_loss", "test_accuracy"],
    ).summary["final"]
    assert final == {
        "test_loss": pytest.approx(0.3407896, abs=2e-7),
        "test_accuracy": pytest.approx(0.8444, abs=5e-5),
    }
