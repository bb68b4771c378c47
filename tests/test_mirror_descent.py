"""Projections, mirror steps, step sizes and reference optima, against SciPy and transcribed formulas."""

import math

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, train
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq, linprog, minimize

import fedsgd
from fedsgd import SettingError
from fedsgd.chains import Mixing
from fedsgd.cooperation import Alone, Federated, TokenWalk
from fedsgd.datamodules import Arrays, Preferences, SyntheticClasses, SyntheticLinear, SyntheticSigns
from fedsgd.models import (
    LinearRegression,
    LinearSVM,
    LogisticRegression,
    Ranking,
    RobustRegression,
    SoftmaxRegression,
)
from fedsgd.optim import Averaging, L1Ball, MirrorDescent, ProjectedSubgradient, Simplex
from fedsgd.samplers import AgeChain, Bernoulli, Markov, MiniBatch, Queue, Sequential, Sticky
from fedsgd.theory import ErgodicBound

SEEDS = st.integers(0, 10**6)
SHAPES = {
    "ball": {"radius": 0.7},
    "box": {"box": (-0.2, 0.4)},
    "l1": {"domain": "l1_ball", "radius": 0.7},
    "simplex": {"domain": "simplex", "radius": 0.7},
    "entropic simplex": {"mirror": "entropic", "domain": "simplex", "radius": 0.7},
    "entropic l1": {"mirror": "entropic", "domain": "l1_ball", "radius": 0.7},
    "lq": {"mirror": "lq", "domain": "l1_ball", "radius": 0.7, "q": 1.4},
}


def stepped(start, gradients, **settings):
    w = torch.nn.Parameter(torch.tensor(start, dtype=torch.float64))
    optimizer = MirrorDescent([w], **{"lr": 1.0, "schedule": "constant", **settings})
    for gradient in gradients:
        w.grad = torch.tensor(gradient, dtype=torch.float64)
        optimizer.step()
    return w.detach().numpy()


@given(st.lists(st.floats(-1e3, 1e3), min_size=1, max_size=40), st.floats(0.01, 50))
def test_projections_match_a_root_finder(values, radius):
    def shrunk(x):
        level = brentq(
            lambda level: (x - level).clip(0).sum() - radius, x.min() - radius - 1, x.max(), xtol=1e-14
        )
        return (x - level).clip(0)

    w = np.array(values)
    np.testing.assert_allclose(Simplex(radius).nearest(torch.tensor(w)), shrunk(w), atol=1e-9)
    expected = w if abs(w).sum() <= radius else np.sign(w) * shrunk(abs(w))
    np.testing.assert_allclose(L1Ball(radius).nearest(torch.tensor(w)), expected, atol=1e-9)


def test_the_projection_survives_its_worst_case():
    w = -torch.tensor([math.factorial(k) for k in range(150)], dtype=torch.float64) / 1e3
    moved = Simplex(1).nearest(w)
    assert moved.sum().item() == pytest.approx(1)
    assert (moved - w)[moved > 0].std() < 1e-12


@given(SEEDS)
def test_entropic_steps_are_multiplicative(seed):
    gradients = np.random.default_rng(seed).normal(size=(4, 5))
    shares = np.exp(-0.3 * 2 * gradients.sum(0))
    found = stepped([0.4] * 5, gradients, lr=0.3, mirror="entropic", domain="simplex", radius=2)
    np.testing.assert_allclose(found, 2 * shares / shares.sum())
    found = stepped([0.0] * 5, gradients, lr=0.3, mirror="entropic", domain="l1_ball", radius=2)
    np.testing.assert_allclose(found, 2 * (shares - 1 / shares) / (shares + 1 / shares).sum())
    # A new optimizer, as each round of Federated makes, carries on from the weights alone.
    half = stepped([0.0] * 5, gradients[:2], lr=0.3, mirror="entropic", domain="l1_ball", radius=2)
    np.testing.assert_allclose(
        stepped(half, gradients[2:], lr=0.3, mirror="entropic", domain="l1_ball", radius=2), found
    )


@pytest.mark.parametrize(("domain", "start"), [("simplex", [0.5, 0.5]), ("l1_ball", [0.0, 0.0])])
def test_an_entropic_weight_comes_back_from_underflow(domain, start):
    found = stepped(start, [[5000, 0], [-5000, 0]], mirror="entropic", domain=domain)
    np.testing.assert_allclose(found, start, atol=1e-12)


@pytest.mark.parametrize("radius", [0.6, 50])
def test_the_lq_step_minimises_its_definition(radius):
    start, gradient, q = np.array([0.2, -0.1, 0.25]), np.array([-2.0, 0.3, 1.5]), 1.5

    def potential(w):
        return torch.linalg.vector_norm(w, q) ** 2 / (2 * (q - 1))

    pull = torch.func.grad(potential)(torch.tensor(start)).numpy()

    def objective(parts):
        w = parts[:3] - parts[3:]
        return (gradient - pull) @ w + potential(torch.tensor(w)).item()

    inside = {"type": "ineq", "fun": lambda parts: radius - parts.sum()}
    best = minimize(objective, np.full(6, 0.05), bounds=[(0, None)] * 6, constraints=inside, tol=1e-14).x
    found = stepped(start, [gradient], mirror="lq", q=q, domain="l1_ball", radius=radius)
    np.testing.assert_allclose(found, best[:3] - best[3:], atol=2e-5)


def test_the_schedules():
    gradients, steps = np.array([[3.0], [4], [-12]]), np.arange(1, 4)
    for settings, sizes in [
        ({"schedule": "adagrad"}, 1 / np.array([3, 5, 13])),
        ({"schedule": "inverse_sqrt", "mixing_time": 4, "gain": 3}, 3 / np.sqrt(4 * steps)),
        ({"schedule": "constant", "mixing_time": 5}, np.full(3, 1 / 3)),
    ]:
        assert stepped([0.0], gradients, **settings) == pytest.approx(-sizes @ gradients)


@pytest.mark.parametrize("run_length", [1, 16])
def test_the_online_estimate_finds_how_long_gradients_stay_alike(run_length):
    gradients = np.random.default_rng(0).normal(size=(2048 // run_length, 200)).repeat(run_length, 0)
    w = torch.nn.Parameter(torch.zeros(200, dtype=torch.float64))
    optimizer, sizes = MirrorDescent([w], lr=1.0, schedule="inverse_sqrt", mixing_time="online"), []
    for gradient in torch.tensor(gradients):
        before, w.grad = w.detach().clone(), gradient
        optimizer.step()
        sizes.append(((before - w) @ gradient / (gradient @ gradient)).item())
    assert (np.diff(sizes) < 1e-12).all()
    assert 1 / (sizes[-1] ** 2 * 2048) == pytest.approx(run_length, rel=0.2)


@pytest.mark.parametrize("cooperation", [TokenWalk, Federated], ids=["token", "federated"])
@pytest.mark.parametrize(
    "settings",
    [
        *SHAPES.values(),
        {"mirror": "lq"},
        {"radius": 1, "schedule": "adagrad"},
        {"radius": 1, "mixing_time": "online"},
    ],
    ids=[*SHAPES, "free lq", "adagrad", "online"],
)
def test_the_engines_agree(settings, cooperation):
    def on(engine):
        optimizer = MirrorDescent(lr=0.3, **{"schedule": "inverse_sqrt", **settings})
        part = Federated(2, 0.6, keep_state=True) if cooperation is Federated else TokenWalk()
        part = Alone() if cooperation is Federated and settings.keys() & {"schedule", "mixing_time"} else part
        return train(
            optimizer=optimizer,
            cooperation=part,
            steps=70 if "mixing_time" in settings else 25,
            engine=engine,
        )

    assert_same_weights(on("fused"), on("eager"))


def least_by_linear_programming(features, offsets, signs, domain, radius):
    """Of the mean over rows of max over signs s of s·(offset − hᵀw), with w = u⁺ − u⁻."""
    rows, width = features.shape
    design, is_simplex = np.c_[features, -features], domain == "simplex"
    upper = np.vstack([np.c_[-sign * design, -np.eye(rows)] for sign in signs])
    total = np.r_[np.ones(2 * width), np.zeros(rows)][None]
    bounds = [(0, None)] * width + [(0, 0 if is_simplex else None)] * width + [(0, None)] * rows
    limits = np.concatenate([-sign * offsets for sign in signs])
    costs = np.r_[np.zeros(2 * width), np.full(rows, 1 / rows)]
    if is_simplex:
        return linprog(costs, upper, limits, total, [radius], bounds).fun
    return linprog(costs, np.r_[upper, total], np.r_[limits, radius], bounds=bounds).fun


@pytest.mark.parametrize("domain", ["l1_ball", "simplex"])
@pytest.mark.parametrize("radius", [0.3, 2, 40])
@pytest.mark.parametrize("kind", [LinearSVM, RobustRegression])
def test_reference_optima_match_a_linear_programme(kind, radius, domain):
    data = SyntheticSigns(25, rows=120)
    features, targets = data.source().features.numpy(), data.source().targets.numpy()
    optimizer = MirrorDescent(domain=domain, radius=radius)
    found = train(kind(bias=False), data, optimizer=optimizer, steps=1, metrics=["excess_risk"]).summary[
        "optimum"
    ]
    problem = (
        (targets[:, None] * features, np.ones(120), [1])
        if kind is LinearSVM
        else (features, targets, [1, -1])
    )
    assert found["risk"] == pytest.approx(least_by_linear_programming(*problem, domain, radius), abs=1e-8)


@pytest.mark.parametrize("constraint", [L1Ball(1.5), Simplex(1.5)])
def test_with_white_features_the_optimum_is_the_projected_truth(constraint):
    truth, domain = [2.0, -1.2, 0.1, 1.5], "simplex" if isinstance(constraint, Simplex) else "l1_ball"
    optimizer = MirrorDescent(lr=0.1, domain=domain, radius=1.5)
    result = train(
        LinearRegression(bias=False),
        SyntheticLinear(truth=truth),
        optimizer=optimizer,
        steps=1,
        metrics=["msd"],
    )
    torch.testing.assert_close(
        result.optimum, constraint.nearest(torch.tensor(truth).double()), rtol=0, atol=1e-7
    )


def test_the_default_step_of_the_svm_benchmark():
    optimizer = MirrorDescent(
        mirror="entropic", domain="l1_ball", radius=5, schedule="constant", mixing_time="known"
    )
    walk, data = TokenWalk("double_ring", "metropolis"), SyntheticSigns(agents=50, rows=2)
    result = train(LinearSVM(bias=False), data, optimizer=optimizer, cooperation=walk, steps=100)
    assert result.lr == pytest.approx(math.sqrt(2 * math.log(1000)) / (5 * 10), rel=2e-3)
    assert "mixing time as 48 steps" in " ".join(result.summary["notes"])


def test_the_bound_is_its_formula():
    steps, mixing = np.arange(1, 401), Mixing(np.array([7.0]), np.array([0.01]))
    rest = 2 * 0.01 * 6 + 6 * 6 / 400
    exact = 9 / (2 * 400 * 0.1 / 20) + 6.5 * 4 * (0.1 / np.sqrt(steps)).sum() / 400 + rest
    assert exact <= ErgodicBound(2, 3, mixing).excess_risk(0.1, 400).item() <= 1.01 * exact
    constant = 9 / (2 * 400 * 0.1) + 6.5 * 4 * 0.1 + rest
    likely = ErgodicBound(2, 3, mixing).excess_risk(0.1, [6, 400], decay=0, confidence=1 - math.exp(-2))
    assert likely == pytest.approx([np.nan, constant + 6 * math.sqrt(2 * 2 * 7 / 400)], nan_ok=True)
    assert ErgodicBound(2, 3, mixing, from_start=True).excess_risk(0.1, 400, 0).item() == pytest.approx(
        constant + 36 / 400
    )


@pytest.mark.parametrize(
    ("mixing", "power"),
    [(Mixing.geometric(5), 0.5), (Mixing.algebraic(2, 1), 1 / 3), (Mixing.algebraic(2, 2), 1 / 4)],
)
def test_with_the_mixing_time_in_the_step_the_bound_falls_at_its_rate(mixing, power):
    def best(steps):
        return min(ErgodicBound(1, 1, mixing).excess_risk(lr, steps).item() for lr in np.logspace(-5, 0, 100))

    assert math.log10(best(10**8) / best(10**12)) / 4 == pytest.approx(power, abs=0.03)


def random_training(seed):
    random = np.random.default_rng(seed)
    kind = [LinearSVM, RobustRegression, LogisticRegression, LinearRegression, SoftmaxRegression][seed % 5]
    data = (SyntheticLinear if kind.task == "regression" else SyntheticClasses)(
        8, rows=6, agents=4, heterogeneity=0.5, seed=seed
    )
    streams = [
        {"sampler": Markov(random.dirichlet(np.full(6, 0.3), (4, 6)), initial=0)},
        {"sampler": Queue(0.1, [0.1, 0.2, 0.3, 0.4], batch_size=3)},
        {"sampler": Bernoulli(0.5, source=Sticky(20))},
        {"sampler": MiniBatch(2)},
        {"cooperation": TokenWalk("path", target=[1, 2, 1, 1])},
        {"sampler": AgeChain(2.5)},
    ]
    shape = list(SHAPES.values())[seed % 7]
    schedule = "constant" if shape.get("mirror") == "entropic" or seed % 2 else "inverse_sqrt"
    optimizer = MirrorDescent(**shape, schedule=schedule, mixing_time=["known", 1][seed % 3 == 0])
    return {"model": kind(l2=0.1 * (seed % 2)), "data": data, "optimizer": optimizer, **streams[seed % 6]}


@pytest.mark.parametrize("seed", range(21))
def test_measured_error_respects_both_bounds(seed):
    parts = random_training(seed)
    experiment = fedsgd.Experiment(
        **{k: v for k, v in parts.items() if k != "data"}, steps=3000, runs=100, points=6
    )
    simulation = experiment.prepare(parts["data"])
    risk, least, lines = simulation.problem.risk, simulation.setup.optimum().risk, simulation.forecast.lines
    while not simulation.is_done:
        simulation.advance()
    table = experiment.result().table().dropna(subset="excess_risk_bound")
    assert len(table) >= 5
    assert (table["excess_risk"] <= table["excess_risk_bound"]).all()
    assert table["excess_risk"].iloc[-1] > -1e-9
    if not isinstance(parts.get("sampler"), AgeChain):
        errors = risk.for_each(risk, simulation.weights[:, 0]) - least
        assert (errors <= lines["excess_risk_bound_95"].iloc[-1]).double().mean() >= 0.95
    if "cooperation" in parts:
        assert lines["excess_risk_bound_spectral"].iloc[-1] >= 0.98 * lines["excess_risk_bound"].iloc[-1]


@pytest.mark.parametrize("seed", range(10))
def test_no_gradient_on_the_domain_exceeds_the_steepness(seed):
    parts = random_training(seed) | {"sampler": MiniBatch(), "cooperation": fedsgd.cooperation.Centralized()}
    data = parts.pop("data")
    simulation = fedsgd.Experiment(**parts).prepare(data)
    mirror, problem = simulation.rule.example.mirror(), simulation.problem
    limit, rows, sizes = simulation.forecast.summary["constants"]["steepness"], problem.precise, []
    for w in 5 * torch.randn(
        30, problem.model.size, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    ):
        mirror.domain.project_([w])
        for row in range(24):
            gradient = problem.model.loss_gradient(w, rows.features[row, None], rows.targets[row, None])
            sizes.append(mirror.dual_norm(gradient + problem.model.l2 * w))
    assert 0.3 * limit < max(sizes) <= limit * (1 + 1e-12)


def test_ranking_has_its_known_steepness_and_wilsons_mixing_time():
    data, optimizer = Preferences(pairs=[(1, 3), (2, 3), (2, 4)]), ProjectedSubgradient(radius=2)
    result = train(Ranking(), data, optimizer=optimizer, steps=20_000, runs=20, metrics=None)
    expected = {
        "steepness": 2 / math.sqrt(4),
        "extent": 4,
        "mixing_time": math.ceil(fedsgd.chains.wilson_bound(4)),
    }
    assert result.summary["theory"]["constants"] == pytest.approx(expected)
    assert 0 < result.summary["final"]["excess_risk"] < 1e-3 < result.theory["excess_risk_bound"].iloc[-1]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"optimizer": MirrorDescent(radius=1, schedule="adagrad")}, "adapt to the samples"),
        ({"optimizer": ProjectedSubgradient()}, "bounded domain"),
        ({"optimizer": ProjectedSubgradient(radius=1, average=False)}, "averaging"),
        (
            {"optimizer": MirrorDescent(mirror="entropic", domain="l1_ball", schedule="inverse_sqrt")},
            "constant step",
        ),
        ({"data": SyntheticLinear()}, "no largest size"),
        ({"sampler": Sequential()}, "states no mixing time"),
        ({"cooperation": Alone()}, "single learner"),
        ({"cooperation": TokenWalk(tokens=2)}, "single token"),
        ({"cooperation": TokenWalk(), "sampler": Sticky()}, "token over dependent"),
        ({"sampler": Markov([[0, 1], [1, 0]]), "data": SyntheticLinear(rows=2)}, "periodic"),
    ],
)
def test_no_bound_is_drawn_without_its_assumptions(settings, reason):
    result = train(**{"optimizer": ProjectedSubgradient(radius=1), "metrics": None, "steps": 5, **settings})
    assert list(result.theory.columns) == ["step"]
    assert any(reason in note for note in result.summary["notes"])


def test_the_default_schedule_finds_the_optimum_of_unlike_agents():
    """One agent's gradients are a hundred times the other's, which AdaGrad at each agent would even out."""
    data = Arrays([[1.0], [10.0]], [1.0, -10.0], agent_ids=[0, 1])
    for cooperation in (Federated(), Federated(keep_state=True), TokenWalk()):
        result = train(
            LinearRegression(bias=False),
            data,
            optimizer=MirrorDescent(radius=2),
            cooperation=cooperation,
            steps=1e5,
        )
        assert result.weights.item() == pytest.approx(-99 / 101, abs=0.01)


@pytest.mark.parametrize("settings", [{"schedule": "adagrad"}, {"mixing_time": "online"}])
def test_steps_that_adapt_at_each_agent_are_refused(settings):
    with pytest.raises(SettingError, match="miss the optimum"):
        train(optimizer=MirrorDescent(radius=1, **settings), cooperation=Federated(keep_state=True))


def test_a_long_average_in_float32_keeps_improving():
    settings = {"optimizer": MirrorDescent(radius=5), "steps": 1e7, "metrics": ["msd"]}
    single, double = (
        train(**settings, dtype=dtype).summary["final"]["msd"] for dtype in ("float32", "float64")
    )
    assert single == pytest.approx(double, rel=0.05)


def test_a_subclass_changes_the_direction_and_is_told_that_it_has_no_update():
    class Reversed(MirrorDescent):
        def direction(self, gradient, state, group):
            return -gradient

    class Idle(MirrorDescent):
        def update(self, param, grad, state, group):
            pass

    forth, back = (
        train(optimizer=kind(radius=1, average=False), steps=1, engine="fused")
        for kind in (MirrorDescent, Reversed)
    )
    torch.testing.assert_close(forth.weights, -back.weights)
    with pytest.raises(SettingError, match="never be called"):
        train(optimizer=Idle(radius=1))


def test_a_samplers_mixing_time_does_not_stand_for_a_process():
    class Fresh(MiniBatch):
        def mixing(self):
            return Mixing.exactly_after(1)

    with pytest.raises(SettingError, match="over a process"):
        train(
            data=fedsgd.datamodules.Autoregression(),
            sampler=Fresh(),
            optimizer=MirrorDescent(radius=1, mixing_time="known"),
        )


def test_a_users_rule_can_ask_for_averaging():
    class Halving(Averaging):
        def update(self, param, grad, state, group):
            param.add_(1).div_(2)

    result = train(LinearRegression(bias=False), Arrays([[1.0]], [0.0]), optimizer=Halving(lr=1.0), steps=3)
    assert result.weights.item() == pytest.approx((0 + 0.5 + 0.75) / 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mirror": "entropic", "radius": 1}, "simplex or l1_ball"),
        ({"mirror": "lq", "q": 3}, "at most 2"),
        ({"schedule": "adagrad", "mixing_time": 5, "radius": 1}, "inverse_sqrt"),
        ({"schedule": "adagrad"}, "bounded domain"),
        ({"domain": "simplex", "box": (0, 1)}, "not both"),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        train(optimizer=MirrorDescent(**settings))
