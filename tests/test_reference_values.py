"""Simulations against exact results, and against plain NumPy transcriptions of the formulas."""

import numpy as np
import pytest
import torch
from helpers import CENTRES, CURVATURES, KITE, train, train_four_agents

from fedsgd.cooperation import SCAFFOLD, Alone, Centralized, DIGing, Federated, TokenWalk
from fedsgd.datamodules import Arrays, SyntheticLinear
from fedsgd.models import LinearRegression
from fedsgd.optim import GradientDescent, Optimizer
from fedsgd.samplers import MLMC, Bernoulli, FullBatch, Markov, MiniBatch, Sequential

ENGINES = pytest.mark.parametrize("engine", ["eager", "fused"])


def assert_near(row, name, exact):
    """Within four standard errors, of a simulation that is precise to 1%."""
    assert row[f"{name}_stderr"] < 0.01 * exact
    assert abs(row[name] - exact) < 4 * row[f"{name}_stderr"]


@pytest.mark.parametrize(
    ("sampler", "lr", "early_step", "early_msd", "steady_msd", "steady_excess"),
    [
        (MiniBatch(), 0.01, 50, 0.534130, 1.57923e-3, 1.58460e-3),
        (Bernoulli(0.5, batch_size=4), 0.05, 20, 0.190120, 4.71562e-3, 4.82808e-3),
    ],
)
def test_lms_follows_its_exact_learning_curve(sampler, lr, early_step, early_msd, steady_msd, steady_excess):
    data = SyntheticLinear(truth=[1, -1, 0.5], covariance=[1, 2, 3], noise_variance=0.1)
    settings = {
        "sampler": sampler,
        "optimizer": GradientDescent(lr=lr),
        "runs": 40_000,
        "points": 1,
        "metrics": None,
    }
    early, late = (
        train(LinearRegression(bias=False), data, steps=steps, **settings) for steps in (early_step, 1000)
    )
    assert_near(early.curves.iloc[-1], "msd", early_msd)
    assert_near(late.curves.iloc[-1], "msd", steady_msd)
    assert_near(late.curves.iloc[-1], "excess_risk", steady_excess)
    assert late.summary["optimum"]["risk"] == pytest.approx(0.1 / 2, abs=1e-14)


def test_a_flipping_chain_gives_its_exact_steady_msd():
    sampler = Markov([[0.9, 0.1], [0.1, 0.9]])
    data = Arrays([[1.0], [1.0]], [1.0, -1.0])
    result = train(
        LinearRegression(bias=False),
        data,
        sampler=sampler,
        optimizer=GradientDescent(lr=0.1),
        steps=200,
        runs=40_000,
        metrics=["msd"],
    )
    assert_near(result.curves.iloc[-1], "msd", 0.323308)


@ENGINES
def test_fedavg_has_its_known_bias(engine):
    result = train_four_agents(0.1, cooperation=Federated(local_steps=5), steps=30, engine=engine)
    assert result.weights.item() == pytest.approx(0.457627, abs=5e-7)


@pytest.mark.parametrize(
    ("walk", "reweight", "limit"),
    [("plain", False, 1 / 21), ("plain", True, 0.3), ("lazy", True, 0.3), ("metropolis", False, 0.3)],
)
def test_the_tokens_limit_for_small_steps(walk, reweight, limit):
    ends = train_four_agents(
        5e-5, cooperation=TokenWalk(KITE, walk, reweight), steps=100_000, runs=500
    ).weights
    error = ends.std().item() / 500**0.5
    assert error < 1e-3
    assert ends.mean().item() == pytest.approx(limit, abs=4 * error)


def test_the_metropolis_walks_second_singular_value():
    summary = train_four_agents(0.1, cooperation=TokenWalk(KITE, "metropolis")).summary
    assert summary["graph"] == {"agents": 4, "edges": 4, "second_singular_value": pytest.approx(2 / 3)}


@ENGINES
def test_diging_follows_its_recursion(engine):
    mixing = np.array([[9, 3, 0, 0], [3, 3, 3, 3], [0, 3, 5, 4], [0, 3, 4, 5]]) / 12
    w = np.zeros(4)
    tracked = CURVATURES * (w - CENTRES)
    for _ in range(3):
        new = mixing @ w - 0.05 * tracked
        w, tracked = new, mixing @ tracked + CURVATURES * (new - w)
    result = train_four_agents(0.05, cooperation=DIGing(KITE), steps=3, engine=engine)
    np.testing.assert_allclose(result.weights.flatten(), w, atol=1e-14)
    assert w[0] == pytest.approx(0.217875)


@ENGINES
def test_scaffold_follows_its_recursion(engine):
    w, server, controls = 0.0, 0.0, np.zeros(4)
    for _ in range(4):
        x = np.full(4, w)
        for _ in range(3):
            x = x - 0.05 * (CURVATURES * (x - CENTRES) - controls + server)
        renewed = controls - server - (x - w) / (0.05 * 3)
        w, server, controls = w + (x - w).mean(), server + (renewed - controls).mean(), renewed
    assert train_four_agents(
        0.05, cooperation=SCAFFOLD(3), steps=4, engine=engine
    ).weights.item() == pytest.approx(w, abs=1e-14)


@pytest.mark.parametrize("weights", ["rows", "equal", [5, 1, 2]])
@pytest.mark.parametrize(
    "cooperation",
    [Centralized(), Federated(), SCAFFOLD(4, 0.4), DIGing("path")],
    ids=lambda c: type(c).__name__,
)
def test_exact_methods_reach_the_weighted_optimum_with_unequal_agents(cooperation, weights):
    rng = np.random.default_rng(0)
    owners = np.repeat([0, 1, 2], [3, 11, 7])
    h, y = rng.normal(size=(21, 2)), rng.normal(size=21) + owners
    shares = {"rows": [3, 11, 7], "equal": [1, 1, 1]}.get(str(weights), weights)
    row_weights = (np.array(shares) / sum(shares) / [3, 11, 7])[owners]
    exact = np.linalg.solve(h.T * row_weights @ h + 0.1 * np.eye(2), h.T * row_weights @ y)
    result = train(
        LinearRegression(l2=0.1, bias=False),
        Arrays(h, y, agent_ids=owners, weights=weights),
        sampler=FullBatch(),
        cooperation=cooperation,
        steps=20_000,
        metrics=["msd"],
    )
    np.testing.assert_allclose(result.optimum, exact, atol=1e-13)
    assert result.summary["final"]["msd"] < 1e-24


def test_agents_alone_reach_their_own_optima():
    result = train_four_agents(0.1, cooperation=Alone(), steps=500, metrics=["msd"])
    np.testing.assert_allclose(result.weights.flatten(), CENTRES)
    assert result.summary["final"]["msd"] == pytest.approx(np.mean((CENTRES - 0.3) ** 2))
    assert result.model.weight.item() == pytest.approx(CENTRES.mean())


def test_fedsgd_is_centralised_sgd_step_for_step():
    federated, central = (
        train(cooperation=c, optimizer=GradientDescent(lr=0.05), steps=300, runs=2)
        for c in (Federated(), Centralized())
    )
    torch.testing.assert_close(federated.weights, central.weights, rtol=0, atol=1e-13)


def one_hot_agents(sizes):
    """Agent k's gradient at zero is −e_k, so one step of size 1 shows each agent's weight in it."""
    owners = np.repeat(range(len(sizes)), sizes)
    data = Arrays(np.eye(len(sizes))[owners], np.ones(len(owners)), agent_ids=owners)
    return {"model": LinearRegression(bias=False), "data": data, "optimizer": GradientDescent(lr=1)}


def test_cohorts_are_uniform_without_replacement_and_weighted_without_bias():
    sizes = np.array([1, 2, 3, 4, 10])
    steps = (
        train(**one_hot_agents(sizes), cooperation=Federated(participation=0.4), steps=1, runs=20_000)
        .weights[:, 0]
        .numpy()
    )
    np.testing.assert_allclose(steps, (steps > 0) * sizes / 20 * 5 / 2)
    cohorts, counts = np.unique(steps > 0, axis=0, return_counts=True)
    assert cohorts.sum(1).tolist() == [2] * 10
    assert abs(counts - 2000).max() < 4 * 2000**0.5


def test_a_missing_sample_skips_the_optimizer_and_the_schedule_follows_the_step():
    class Tally(Optimizer):
        def update(self, param, grad, state, group):
            state["calls"] = state.get("calls", 0) + 1
            param[0], param[1] = state["calls"], group["step"]

    data = Arrays(np.eye(2), [1.0, 1.0])
    calls, last = (
        train(
            LinearRegression(bias=False),
            data,
            sampler=Bernoulli(0.25),
            optimizer=Tally(lr=1),
            steps=100,
            runs=4000,
        )
        .weights[:, 0]
        .T
    )
    assert calls.mean() == pytest.approx(25, abs=0.3)
    assert calls.var() == pytest.approx(100 * 0.25 * 0.75, rel=0.1)
    assert last.mean() == pytest.approx(100 - 3, abs=0.25)  # The misses since the last arrival are geometric.


def test_mlmc_is_its_formula_and_has_the_mean_of_the_top_level():
    settings = one_hot_agents([1] * 8) | {"data": Arrays(np.eye(8), np.ones(8))}
    steps = train(**settings, sampler=MLMC(3, Sequential()), steps=1, runs=40_000).weights[:, 0].numpy()
    prefix_mean = [np.eye(8)[: 2**level].mean(0) for level in range(4)]
    outcomes = [
        prefix_mean[0] + 2**j * (prefix_mean[j] - prefix_mean[j - 1]) for j in (1, 2, 3)
    ] + prefix_mean[:1]
    shares = [np.isclose(steps, outcome).all(1).mean() for outcome in outcomes]
    assert sum(shares) == pytest.approx(1)
    np.testing.assert_allclose(shares, [1 / 2, 1 / 4, 1 / 8, 1 / 8], atol=0.01)
    np.testing.assert_allclose(steps.mean(0), prefix_mean[3], atol=0.015)


def test_markov_rows_count_by_the_stationary_law():
    data = Arrays([[1.0], [1.0]], [0.0, 4.0])
    sampler = Markov([[0.9, 0.1], [0.3, 0.7]])  # Its stationary law is (¾, ¼).
    result = train(LinearRegression(bias=False), data, sampler=sampler, steps=10**6, metrics=None)
    assert result.optimum.item() == pytest.approx(1)
    assert result.summary["optimum"]["risk"] == pytest.approx(0.75 * 0.5 + 0.25 * 4.5)
    assert result.summary["final"]["msd"] < 0.05
