"""The lines that a training draws, against its own simulation."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import CENTRES, CURVATURES, KITE, train, train_four_agents
from random_problems import LogCosh, gaussian_training, smooth_training
from torch import nn

import fedsgd
from fedsgd.cooperation import SCAFFOLD, Alone, Federated, TokenWalk
from fedsgd.datamodules import Arrays, SyntheticClasses, SyntheticLinear
from fedsgd.models import LinearRegression, LinearSVM, LogisticRegression, SoftmaxRegression
from fedsgd.optim import GradientDescent
from fedsgd.samplers import Bernoulli, FullBatch, Markov, MiniBatch, Sequential

ERRORS = ["msd", "excess_risk"]
FOUR_ROWS = Arrays([[1, 2], [2, -1], [-1, 1], [0, 1]], [1, 1, -1, -1])


def run(lr, **settings):
    return train(**{"optimizer": GradientDescent(lr=lr), "metrics": ERRORS, "points": 10, **settings})


def assert_bounds_hold(result):
    table = result.table()
    for name in result.metrics:
        least = table[name] - 4 * table[f"{name}_stderr"].fillna(0)
        assert not (least > table[f"{name}_bound"] * (1 + 1e-9)).any()


def assert_exact(result):
    table = result.table()
    for name in result.metrics:
        miss = (table[name] - table[f"{name}_exact"]).abs()
        assert (miss <= 4 * table[f"{name}_stderr"] + 1e-12).all()


def decibels_off(result, kind="approximate"):
    table = result.table()
    return np.array([10 * np.log10(table[name] / table[f"{name}_{kind}"]) for name in ERRORS])


@pytest.mark.parametrize("seed", range(16))
def test_exact_lines_lie_within_four_standard_errors(seed):
    parts = gaussian_training(seed)
    lr = 0.15 * fedsgd.analyze(**parts).stability_limit
    result = run(lr, **parts, steps=100, runs=4000, metrics=[*ERRORS, "regret"])
    assert_exact(result)
    if "msd_bound" in result.theory:
        assert_bounds_hold(result)


@pytest.mark.parametrize("seed", range(16))
def test_no_bound_lies_below_the_measured_mean(seed):
    parts = smooth_training(seed, bounded=True)
    lr = (0.2, 0.9)[seed % 2] * fedsgd.analyze(**parts).safe_lr
    assert_bounds_hold(run(lr, **parts, steps=300, runs=300, metrics=[*ERRORS, "regret"]))


@pytest.mark.parametrize("seed", range(8))
def test_the_constants_hold_at_every_point(seed):
    """The noise of a step with missing batches and unlike agents, worked out row by row."""
    random, kind = (
        np.random.default_rng(seed),
        [LinearRegression, LogisticRegression, SoftmaxRegression, LogCosh][seed % 4],
    )
    features, labels = (
        random.standard_t(3, size=(9, 2)),
        np.arange(9) % (3 if kind is SoftmaxRegression else 2),
    )
    targets = torch.tensor(labels if kind is SoftmaxRegression else 2.0 * labels - 1)
    owners, shares, p, batch = np.repeat([0, 1], [3, 6]), [0.6, 0.4], 0.3, 1 + 4 * (seed // 4)
    data = Arrays(features, targets, agent_ids=owners, weights=shares)
    analysis = fedsgd.analyze(kind(l2=0.1, bias=False), data, sampler=Bernoulli(p, batch))
    best = run(0.01, model=kind(l2=0.1, bias=False), data=data, steps=1).optimum
    constants, noise = analysis.constants, analysis.constants.noise
    weights = torch.tensor(np.array(shares)[owners] / np.bincount(owners)[owners])

    def losses(w):
        scores = torch.tensor(features) @ (w.view(3, 2).T if kind is SoftmaxRegression else w)
        each = [kind().loss(scores[row, None], targets[row, None]) for row in range(9)]
        return torch.stack(each) + 0.05 * w @ w

    for size in np.logspace(-2, 2, 12):
        w = best + size * torch.tensor(random.normal(size=len(best)))
        rows = torch.func.jacrev(losses)(w)
        variance = sum(
            share**2
            * (own.var(0, correction=0).sum() / (p * batch) + (1 - p) / p * own.mean(0).square().sum())
            for share, own in zip(shares, rows.split([3, 6]), strict=True)
        )
        slope, distance = (weights @ rows).square().sum(), (w - best).square().sum()
        excess = weights @ losses(w) - analysis.least_risk
        assert (
            variance <= noise.alpha2 * slope + noise.beta2 * distance + noise.gamma2 * excess + noise.sigma2
        )
        assert constants.nu / 2 * distance <= excess <= constants.delta / 2 * distance


@pytest.mark.parametrize("seed", range(24))
def test_approximate_lines_are_near_at_small_steps(seed):
    parts = smooth_training(seed, bounded=False)
    analysis = fedsgd.analyze(**parts)
    lr = (analysis.small_step_limit or 0.1 / analysis.curvatures[1]) / 8
    steps = int(min(20_000, 4 / (lr * analysis.curvatures[0])))
    result = run(lr, **parts, steps=steps, runs=300)
    table = result.table()
    for name in ERRORS:
        miss = (table[name] - table[f"{name}_approximate"]).abs()
        assert (miss <= 4 * table[f"{name}_stderr"] + 0.15 * table[name]).all()


def test_the_reference_logistic_problem():
    model = LogisticRegression(l2=0.1, bias=False)
    result = run(0.02, model=model, data=FOUR_ROWS, steps=3000, runs=20_000, points=1)
    found, final = result.summary["theory"], result.summary["final"]
    assert result.optimum.tolist() == pytest.approx([1.374274, -0.226536], abs=5e-7)
    assert result.summary["optimum"]["risk"] == pytest.approx(0.385722, abs=5e-7)
    assert found["constants"] == pytest.approx(
        {"nu": 0.1, "delta": 0.576127, "alpha2": 0, "beta2": 0, "gamma2": 0, "sigma2": 13 / 4}, abs=5e-7
    )
    assert (found["steady_msd"], found["steady_excess_risk"]) == pytest.approx(
        (3.54703e-3, 7.40810e-4), rel=2e-6
    )
    assert (final["msd"], final["excess_risk"]) == pytest.approx((3.54703e-3, 7.40810e-4), rel=0.03)


def test_the_reference_token_walk():
    walk = TokenWalk(KITE, "metropolis")
    result = train_four_agents(0.002, cooperation=walk, steps=3000, runs=40_000, points=1, metrics=["msd"])
    assert result.summary["theory"]["steady_msd"] == pytest.approx(5.62375e-3, rel=2e-6)
    assert result.summary["final"]["msd"] == pytest.approx(5.62375e-3, rel=0.03)


def test_the_drift_of_local_steps_is_predicted():
    lr = 0.002
    pulls = 1 - (1 - lr * CURVATURES) ** 5
    result = train_four_agents(lr, cooperation=Federated(local_steps=5), steps=3, metrics=["msd"])
    assert result.summary["theory"]["steady_msd"] == pytest.approx(
        (pulls @ CENTRES / pulls.sum() - 0.3) ** 2, rel=0.02
    )


def test_batches_of_a_chain_that_go_missing():
    """For ±1 with autocorrelation r, the long-run variance is (1 + r)/(1 − r), and a pair's (1 + r)/2."""
    sampler = Bernoulli(0.25, source=Markov([[0.9, 0.1], [0.1, 0.9]], batch_size=2))
    found = fedsgd.analyze(LinearRegression(bias=False), Arrays([[1.0], [1.0]], [1.0, -1.0]), sampler=sampler)
    assert found.optimum_noise == pytest.approx(9 / 2 + 3 * 0.9)


def test_many_weights_and_a_sample_of_the_rows(monkeypatch):
    monkeypatch.setattr(fedsgd.training.setup.Setup.outlook, "__defaults__", (1.2e9,))
    data = SyntheticClasses(210, rows=[2000, 2000], heterogeneity=0.5)
    result = run(0.002, model=LogisticRegression(l2=0.1), data=data, steps=15_000, runs=8)
    assert abs(decibels_off(result)).max() < 0.7


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gradient_descent_on_a_quadratic_is_exact_until_rounding(dtype):
    result = run(0.5, sampler=FullBatch(), steps=400, points=100, dtype=dtype)
    table = result.table()
    drawn = table.dropna(subset="msd_exact")
    assert 5 < len(drawn) < 100
    np.testing.assert_allclose(drawn["msd"], drawn["msd_exact"], rtol=0.2)
    np.testing.assert_allclose(drawn["msd"][:4], drawn["msd_exact"][:4], rtol=1e-4)
    assert_bounds_hold(result)


def test_a_users_linear_module_and_torchs_sgd_get_the_exact_curve():
    def loss(output, target):
        return nn.functional.mse_loss(output[:, 0], target)

    model, optimizer = partial(nn.Linear, 3, 1), partial(torch.optim.SGD, lr=0.02)
    result = run(
        1, model=model, loss=loss, data=SyntheticLinear(3), optimizer=optimizer, steps=200, runs=3000
    )
    table = result.table()
    for name in ERRORS:  # The module is float32.
        assert ((table[name] - table[f"{name}_exact"]).abs() < 4 * table[f"{name}_stderr"] + 1e-6).all()


class Halved(GradientDescent):
    def update(self, param, grad, state, group):
        param -= group["lr"] / 2 * grad


class FirstRow(MiniBatch):
    def advance(self, state, rows, draw):
        return state, torch.zeros(1, dtype=torch.int64)


class Steeper(LogisticRegression):
    def loss(self, output, target):
        return super().loss(3 * output, target)


class Understated(Steeper):
    max_curvature = 1.0


class Dropping(LinearRegression):
    def forward(self, features):
        return super().forward(nn.functional.dropout(features, 0.5, self.training))


def hooked(params):
    optimizer = torch.optim.SGD(params, lr=0.01)
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"optimizer": Halved(lr=0.01)}, "not of Halved"),
        ({"optimizer": partial(torch.optim.SGD, lr=0.01, momentum=0.5)}, "without momentum"),
        ({"optimizer": hooked}, "hooks"),
        ({"optimizer": lambda params: GradientDescent(params[:1], lr=0.01)}, "all weights"),
        ({"scheduler": partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.9)}, "constant lr"),
        ({"sampler": FirstRow()}, "FirstRow"),
        ({"sampler": Sequential()}, "Sequential"),
        ({"cooperation": SCAFFOLD()}, "SCAFFOLD"),
        ({"cooperation": TokenWalk("path", reweight=False)}, "another risk"),
        ({"model": LinearSVM(l2=0.1), "data": FOUR_ROWS}, "not smooth"),
        ({"model": Dropping(l2=0.1)}, "dropout"),
        ({"model": LogisticRegression(), "data": FOUR_ROWS, "metrics": None}, "no single optimum"),
        ({"optimizer": GradientDescent(lr=0.9)}, "holds here only up to"),
        ({"optimizer": GradientDescent(lr=0.2), "data": SyntheticLinear()}, "stable only below"),
        (
            {"model": LinearRegression(), "cooperation": Alone(), "data": SyntheticLinear(3, rows=[2, 9])},
            "agent 0",
        ),
    ],
)
def test_where_an_assumption_fails_nothing_is_drawn_and_the_run_says_why(settings, reason):
    result = run(0.01, steps=3, **settings)
    assert list(result.theory.columns) == ["step"]
    assert any(reason in note and "is drawn, because" in note for note in result.summary["notes"])
    assert "steady_msd" not in result.summary.get("theory", {})


@pytest.mark.parametrize(
    ("kind", "reason"), [(Steeper, "states no max_curvature"), (Understated, "its stated")]
)
def test_a_changed_loss_gets_a_prediction_but_not_its_parents_bound(kind, reason):
    result = run(0.002, model=kind(l2=0.1), data=FOUR_ROWS, steps=10_000, runs=300)
    assert abs(decibels_off(result)).max() < 1
    assert "msd_bound" not in result.theory
    assert any(reason in note for note in result.summary["notes"])


def test_a_users_metric_with_a_standard_name_gets_no_lines():
    result = run(0.01, metrics=[("msd", fedsgd.training.MSD(torch.ones(4)))], steps=3)
    assert list(result.theory.columns) == ["step"]


@pytest.mark.parametrize("engine", ["eager", "fused"])
@pytest.mark.parametrize("cooperation", [Federated(2), Alone()], ids=["federated", "alone"])
def test_regret_sums_every_step_whatever_is_logged(engine, cooperation):
    data = SyntheticLinear(3, rows=[5, 9, 6], weights="equal")
    settings = {"data": data, "cooperation": cooperation, "steps": 12, "runs": 2, "engine": engine}
    every = run(0.1, metrics=["excess_risk"], points=12, **settings).curves
    few = run(0.1, metrics=["regret"], points=3, **settings).curves
    np.testing.assert_allclose(few["regret"], np.r_[0, every["excess_risk"][1:].cumsum()][::4], rtol=1e-10)


@pytest.mark.parametrize("weights", ["rows", [9, 1]])
def test_regret_on_large_data_is_estimated_without_bias(weights):
    data = SyntheticClasses(10, rows=[1000, 3000], weights=weights, heterogeneity=2)
    settings = {"model": LogisticRegression(l2=0.01), "data": data, "steps": 20, "runs": 1000}
    every = run(0.1, metrics=["excess_risk"], points=20, **settings).curves
    result = run(0.1, metrics=["regret"], **settings)
    last = result.curves.iloc[-1]
    assert result.summary["engine"] == "fused"
    assert any("estimated from 16" in note for note in result.summary["notes"])
    assert (
        abs(last["regret"] - every["excess_risk"][1:].sum())
        < 4 * last["regret_stderr"]
        < 0.04 * last["regret"]
    )


@pytest.mark.parametrize("metric", ERRORS)
@pytest.mark.parametrize(
    "parts",
    [
        {
            "model": LinearRegression(),
            "data": SyntheticLinear(truth=[1, -1], covariance=[1, 3], noise_variance=0.3),
        },
        {"model": LogisticRegression(l2=0.3), "data": FOUR_ROWS, "sampler": Bernoulli(0.5, 2)},
        {"model": LogisticRegression(l2=0.1), "data": FOUR_ROWS, "sampler": FullBatch()},
    ],
    ids=["lms", "logistic", "descent"],
)
def test_the_plans_of_an_analysis_reach_the_target(parts, metric):
    analysis = fedsgd.analyze(**parts, target=3e-3, target_metric=metric)
    sure, likely = (
        run(plan.lr, **parts, steps=plan.steps, runs=500).summary["final"][metric]
        for plan in (analysis.guaranteed, analysis.predicted)
    )
    assert sure <= 3e-3
    assert 0.5 * 3e-3 < likely < 1.2 * 3e-3


def test_an_analysis_says_what_it_cannot_do():
    assert "not smooth" in repr(fedsgd.analyze(LinearSVM(l2=0.1), FOUR_ROWS))
    adam = fedsgd.analyze(LogisticRegression(l2=0.1), FOUR_ROWS, optimizer=torch.optim.Adam)
    assert adam.steady is None
    assert "not of Adam" in repr(adam)
    apart = fedsgd.analyze(
        LinearRegression(), SyntheticLinear(agents=3, heterogeneity=1), cooperation=Alone()
    )
    assert apart.predicted is None
    assert "even tiny steps" in repr(apart)


def test_a_rare_target_with_a_steeper_loss_voids_the_constants():
    features, targets = np.random.default_rng(0).normal(size=(1000, 2)), np.zeros(1000)
    targets[7::100] = 1

    def loss(output, target):
        return ((1 + 99 * target) * (output - target) ** 2).mean() / 2

    result = run(
        0.02,
        model=LinearRegression(),
        data=Arrays(features, targets),
        loss=loss,
        sampler=FullBatch(),
        steps=50,
    )
    assert list(result.theory.columns) == ["step", "excess_risk_approximate", "msd_approximate"]
    assert abs(decibels_off(result)).max() < 0.01


def test_a_sample_of_the_rows_keeps_the_outliers():
    random = np.random.default_rng(0)
    features = random.normal(size=400_000)
    targets = features + 0.1 * random.normal(size=400_000) + 200 * (np.arange(400_000) % 99_991 == 5)
    result = run(
        0.001,
        model=LinearRegression(bias=False),
        data=Arrays(features[:, None], targets),
        steps=1,
        metrics=["msd"],
    )
    gradients = features * (features * result.optimum.item() - targets)
    expected = 0.001 / 2 * gradients.var() / np.square(features).mean()
    assert result.summary["theory"]["steady_msd"] == pytest.approx(expected, rel=0.03)
    assert any("sample of the rows" in note for note in result.summary["notes"])


@pytest.mark.parametrize(
    ("lr", "settings"),
    [
        (0.05, {"data": SyntheticLinear(2, agents=4), "cooperation": Federated(100, server_lr=0.01)}),
        (
            0.0015,
            {
                "data": Arrays([[1], [2]] * 2000, [2, -1] * 2000, agent_ids=np.arange(4000) // 2),
                "sampler": Markov([[0.9, 0.1], [0.1, 0.9]]),
                "cooperation": Federated(10),
            },
        ),
        (
            0.01,
            {
                "data": Arrays(np.ones((3, 1)), [10, 1.1, 0.9]),
                "sampler": Markov([[0.999, 0.0005, 0.0005], [0, 0.5, 0.5], [0, 0.5, 0.5]], initial=0),
            },
        ),
    ],
    ids=["long rounds", "bias that agents share", "a start far from stationary"],
)
def test_no_curve_is_drawn_where_first_order_misleads(lr, settings):
    assert "msd_approximate" not in run(lr, model=LinearRegression(bias=False), steps=3, **settings).theory


def test_a_loss_that_refuses_the_probes_still_trains():
    def loss(output, target):
        return -torch.distributions.Exponential(output.exp()).log_prob(target).mean()

    data = Arrays(np.linspace(-1, 1, 9)[:, None], np.linspace(0.5, 2, 9))
    result = run(0.01, model=LinearRegression(l2=0.1), data=data, loss=loss, steps=20)
    assert "msd_approximate" in result.theory
