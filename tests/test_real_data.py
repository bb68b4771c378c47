"""LIBSVM's own files, against optima that SciPy and scikit-learn agree on."""

import math

import pytest
from helpers import train

from fedsgd import models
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


def test_the_steady_msd_on_a9a_is_predicted(libsvm):
    model, optimizer = LogisticRegression(l2=0.01), GradientDescent(lr=0.01)
    result = train(
        model, LibSVM(libsvm / "a9a"), optimizer=optimizer, steps=2e6, points=1000, metrics=["msd"]
    )
    settled = result.curves.query("step > 1e5")["msd"].mean()
    assert abs(10 * math.log10(settled / result.summary["theory"]["steady_msd"])) < 0.5


@pytest.mark.parametrize("name", ["heart_scale", "a1a", "mushrooms", "a9a", "a9a.t"])
@pytest.mark.parametrize(
    "kind", [kind.__name__ for kind in models.LinearModel.__subclasses__() if kind.__name__ in models.__all__]
)
def test_the_default_step_removes_most_of_the_excess_risk(libsvm, kind, name):
    model = getattr(models, kind)(l2=0.01)
    excess = train(model, LibSVM(libsvm / name), steps=1e6, metrics=["excess_risk"]).curves["excess_risk"]
    assert excess.iloc[-1] < 0.1 * excess.iloc[0]


@pytest.mark.parametrize("kind", [LogisticRegression, models.LinearRegression])
@pytest.mark.parametrize("name", ["a1a", "mushrooms"])
def test_a_problem_without_one_optimum_trains_and_says_so(libsvm, kind, name):
    result = train(kind(), LibSVM(libsvm / name), steps=1e6, metrics=None)
    assert result.curves["excess_risk"].iloc[-1] < 0.1 * result.curves["excess_risk"].iloc[0]
    assert "msd" not in result.curves
    assert any(note.startswith("There is no msd, because") for note in result.summary["notes"])
