import numpy as np
import pandas as pd
import pytest
from helpers import train
from quadratics import AGENTS, FEATURES, L2, OPTIMUM, OWNERS, TARGETS, P, fit

from fedsgd import SettingError
from fedsgd.cooperation import Alone, Diffusion, Federated, PerFedAvg
from fedsgd.datamodules import BreastCancer, SyntheticLinear
from fedsgd.models import LogisticRegression
from fedsgd.optim import GradientDescent
from fedsgd.samplers import MiniBatch
from fedsgd.training import curves


def test_the_metrics_of_a_network_match_its_weights(tmp_path):
    names = ["msd", "worst_msd", "agent_4_msd", "disagreement", "local_risk"]
    result = fit(Diffusion(), sampler=MiniBatch(), steps=20, runs=3, metrics=names, out=tmp_path)
    w = result.weights.numpy()
    distances = ((w - OPTIMUM) ** 2).sum(2)
    losses = ((w[:, OWNERS] * FEATURES).sum(2) - TARGETS) ** 2 / 2
    risks = np.stack([losses[:, k == OWNERS].mean(1) for k in range(AGENTS)], 1) + L2 / 2 * (w**2).sum(2)
    spread = ((w - w.mean(1, keepdims=True)) ** 2).sum(2).mean()
    expected = [distances.mean(), distances.max(1).mean(), distances[:, 4].mean(), spread, risks.mean(0) @ P]
    assert result.summary["final"] == pytest.approx(dict(zip(names, expected, strict=True)))
    table = pd.read_csv(tmp_path / "agents.csv")
    np.testing.assert_allclose(
        table[["weight", "msd", "local_risk"]].T, [P, distances.mean(0), risks.mean(0)]
    )


@pytest.mark.parametrize("cooperation", [Federated(), Alone(), PerFedAvg(2.0)])
def test_each_agent_is_tested_on_its_own_rows(cooperation):
    data = BreastCancer(agents=30, partition="dirichlet", alpha=0.2, test_fraction=0.2)
    names = ["local_test_accuracy", "test_accuracy_spread", "worst_test_accuracy"]
    settings = {
        "cooperation": cooperation,
        "optimizer": GradientDescent(lr=0.1),
        "steps": 2,
        "metrics": names,
    }
    result, rows = train(LogisticRegression(bias=False), data, **settings), data.source()
    models, accuracies = np.broadcast_to(result.weights[0].numpy(), (30, 30)), np.full(30, np.nan)
    for k in rows.test_owners.unique().tolist():
        own, w = np.repeat(np.arange(30), rows.sizes) == k, models[k]
        if isinstance(cooperation, PerFedAvg):
            signed = rows.features.numpy()[own] * (2 * rows.targets.numpy()[own, None] - 1)
            w = w + 2 * (signed / (1 + np.exp(signed @ w))[:, None]).mean(0)
        features, labels = (part[rows.test_owners == k].numpy() for part in rows.test)
        accuracies[k] = ((features @ w > 0) == labels).mean()
    assert np.isnan(accuracies).any()
    np.testing.assert_allclose(result.agents["local_test_accuracy"], accuracies)
    expected = [np.nanmean(accuracies), np.nanstd(accuracies), np.nanmin(accuracies)]
    assert list(result.summary["final"].values()) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("disagreement", "share one model"),
        ("agent_1_msd", "no agent 1 keeps"),
        ("test_accuracy_spread", "held-out"),
    ],
)
def test_a_metric_that_does_not_apply_says_why(name, reason):
    with pytest.raises(SettingError, match=reason):
        fit(Federated(), metrics=[name])


def test_a_sample_of_many_agents_stands_for_all_and_the_run_says_so(monkeypatch):
    def run():
        return train(
            data=SyntheticLinear(2, agents=400, rows=3), cooperation=Alone(), steps=5, metrics=["risk", "msd"]
        )

    whole = run()
    monkeypatch.setattr(curves, "MEASURING_SECONDS", 1e-9)
    sampled = run()
    assert any("means over 100 agents" in note for note in sampled.summary["notes"])
    assert sampled.summary["final"]["msd"] == whole.summary["final"]["msd"]
    assert sampled.summary["final"]["risk"] == pytest.approx(whole.summary["final"]["risk"], rel=0.15)
