from functools import partial
from itertools import count, islice

import network_formulas as formulas
import networkx as nx
import numpy as np
import pytest
import torch
from helpers import CENTRES, CURVATURES, KITE, assert_same_weights, train, train_four_agents

import fedsgd
from fedsgd import SettingError, graphs
from fedsgd.cooperation import (
    DGD,
    EXTRA,
    NEXT,
    AugDGM,
    Diffusion,
    DIGing,
    ExactDiffusion,
    Gossip,
    MultitaskDiffusion,
    NetworkMethod,
    PushSum,
)
from fedsgd.datamodules import Arrays, LibSVM, SyntheticLinear
from fedsgd.models import LinearRegression, LogisticRegression
from fedsgd.optim import GradientDescent, ProjectedSubgradient
from fedsgd.samplers import Bernoulli, FullBatch, Sequential
from fedsgd.training import MSD, CurveMetric

ENGINES = ["eager", "fused", "batched"]
EXACT = [EXTRA, ExactDiffusion, DIGing, NEXT, AugDGM]
CTA = partial(Diffusion, order="cta")

METROPOLIS = np.array([[9, 3, 0, 0], [3, 3, 3, 3], [0, 3, 5, 4], [0, 3, 4, 5]]) / 12
LAPLACIAN = np.array([[1, -1, 0, 0], [-1, 3, -1, -1], [0, -1, 2, -1], [0, -1, -1, 2]])
# 0 → 1 → 2 → 3 → 0 and 0 → 2. Row k of HEARS marks agent k and those that send to it.
ARROWS = nx.DiGraph([(0, 1), (1, 2), (2, 3), (3, 0), (0, 2)])
HEARS = np.array([[1, 0, 0, 1], [1, 1, 0, 0], [1, 1, 1, 0], [0, 0, 1, 1]])
ONE_PEER = [(np.eye(4) + np.roll(np.eye(4), hop, axis=0)) / 2 for hop in (1, 2)]

SIZES = np.array([3, 7, 4, 5])
OWNERS = np.repeat(range(4), SIZES)
FEATURES = np.random.default_rng(0).normal(size=(len(OWNERS), 2))
TARGETS = FEATURES @ [1, -2] + OWNERS


def train_unequal(cooperation, lr=None, **settings):
    data, model = Arrays(FEATURES, TARGETS, agent_ids=OWNERS), LinearRegression(l2=0.1, bias=False)
    return train(model, data, cooperation=cooperation, **{"optimizer": GradientDescent(lr=lr), **settings})


class Recorded(CurveMetric):
    """Keeps the first run's weights at every logged point."""

    def update(self, weights):
        self.seen = [*getattr(self, "seen", []), *weights[0].numpy().copy()]
        super().update(weights)

    def measure(self, weights):
        return weights[:, 0]


def by_rows(pattern):
    return pattern / pattern.sum(1, keepdims=True)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("cooperation", "formula", "matrices", "law"),
    [
        (DGD(KITE), formulas.dgd, [METROPOLIS], 0.25),
        (CTA(KITE, rule="laplacian"), formulas.cta, [np.eye(4) - LAPLACIAN / 4], 0.25),
        # π solves πᵀW = πᵀ.
        (Diffusion(ARROWS), formulas.atc, [by_rows(HEARS)], np.array([4, 2, 3, 4]) / 13),
        (EXTRA(KITE), formulas.extra, [METROPOLIS], 0.25),
        (ExactDiffusion(matrix=METROPOLIS), formulas.exact_diffusion, [METROPOLIS], 0.25),
        (DIGing("one_peer_exponential"), formulas.diging, ONE_PEER, 0.25),
        (NEXT(KITE), formulas.next_, [METROPOLIS], 0.25),
        (AugDGM([KITE, "complete"]), formulas.aug_dgm, [METROPOLIS, np.full((4, 4), 0.25)], 0.25),
        (PushSum(ARROWS), formulas.push_sum, [by_rows(HEARS.T).T], 0.25),
        (MultitaskDiffusion(KITE, coupling=0.7), formulas.multitask, [0.7 * LAPLACIAN], 0.25),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_method_follows_its_formula_step_for_step(cooperation, formula, matrices, law, engine):
    turns, scales = count(), SIZES / SIZES.sum() / law

    def gradients(w):
        """On one row after another, so a gradient that is drawn twice shows."""
        rows = SIZES.cumsum() - SIZES + next(turns) % SIZES
        errors = (FEATURES[rows] * w).sum(1) - TARGETS[rows]
        return scales[:, None] * (errors[:, None] * FEATURES[rows] + 0.1 * w)

    settings = {"sampler": Sequential(), "steps": 12, "points": 12, "engine": engine}
    train_unequal(cooperation, 0.05, **settings, metrics=[("first", recorded := Recorded())])
    expected = formula(np.zeros((4, 2)), lambda i: matrices[i % len(matrices)], gradients, 0.05)
    np.testing.assert_allclose(recorded.seen[-12:], list(islice(expected, 12)), rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("method", "third", "limit"),
    [
        (DGD, 0.297875, [0.717598, 0.261117, 0.520637, 0.049564]),
        (CTA, 0.300367, None),
        (Diffusion, 0.216506, [0.585207, 0.358875, 0.268630, 0.222788]),
        (EXTRA, 0.266625, 0.3),
        (ExactDiffusion, 0.239505, 0.3),
        (DIGing, 0.217875, 0.3),
        (NEXT, 0.186063, 0.3),
        (AugDGM, 0.186375, 0.3),
    ],
)
def test_reference_values_on_four_agents(method, third, limit):
    if limit is None:
        moved = 0.05 * CURVATURES
        limit = np.linalg.solve(np.eye(4) - (1 - moved)[:, None] * METROPOLIS, moved * CENTRES)
    early, late = (train_four_agents(0.05, cooperation=method(KITE), steps=n).weights for n in (3, 2000))
    assert early[0, 0, 0] == pytest.approx(third, abs=5.1e-7)
    np.testing.assert_allclose(late.flatten(), limit, rtol=0, atol=5.1e-7)


def train_on_heart(shared, method, lr, steps):
    rows = LibSVM(shared / "libsvm" / "heart_scale").source()
    owners = np.repeat(range(11), [5, 10, 15, 20, 25, 30, 35, 40, 45, 30, 15])
    result = train(
        LogisticRegression(l2=0.01, bias=False),
        Arrays(rows.features, rows.targets, agent_ids=owners),
        sampler=FullBatch(),
        optimizer=GradientDescent(lr=lr),
        cooperation=method(shared / "graphs" / "Abilene.gml"),
        steps=steps,
        metrics=["msd"],
    )
    assert result.summary["optimum"]["risk"] == pytest.approx(0.3787752433, abs=1e-10)
    return result.summary["final"]["msd"]


@pytest.mark.parametrize("method", EXACT)
def test_exact_methods_reach_the_pooled_optimum_at_their_default_step(shared, method):
    assert train_on_heart(shared, method, None, 120_000 if method is DIGing else 25_000) < 1e-12


@pytest.mark.parametrize("method", [DGD, Diffusion])
def test_the_bias_of_penalty_methods_is_in_proportion_to_the_step(shared, method):
    large, small = (train_on_heart(shared, method, lr, round(500 / lr)) for lr in (0.02, 0.01))
    assert small > 1e-6
    assert (large / small) ** 0.5 == pytest.approx(2, rel=0.05)


def on_equal_curvatures(cooperation, lr, steps=3000):
    """Agents with the risks ½(w − c_k)²."""
    data = Arrays(np.ones((6, 1)), [3.0, -1, 2, -1, 0.5, -4], agent_ids=range(6))
    settings = {"cooperation": cooperation, "optimizer": GradientDescent(lr=lr), "steps": steps}
    return train(LinearRegression(bias=False), data, **settings)


@pytest.mark.parametrize(
    ("method", "limit"),
    [
        (DGD, 1 - 0.6),
        (Diffusion, 2),
        (CTA, 2),
        (EXTRA, (5 - 3 * 0.6) / 4),
        (ExactDiffusion, 2),
        (DIGing, (1 - 0.6) ** 2 / 2),
        (NEXT, (1 - 0.6**2) / 0.6),
        (AugDGM, (1 - 1 / 0.6) ** 2 / 2),
    ],
)
def test_stability_limits(method, limit):
    # A ring of six, whose least eigenvalue is 0.2 − 2·0.4.
    cooperation = method(matrix=0.2 * np.eye(6) + 0.4 * nx.to_numpy_array(nx.cycle_graph(6)))
    assert on_equal_curvatures(cooperation, 0.97 * limit).weights.abs().max() < 200
    assert cooperation.stability_limit() == pytest.approx(limit)
    with pytest.raises(fedsgd.DivergenceError):
        on_equal_curvatures(cooperation, 1.03 * limit, steps=30_000)


@pytest.mark.parametrize(
    "cooperation",
    [
        DIGing(nx.cycle_graph(4, nx.DiGraph)),
        NEXT("matchings", degree=3),
        AugDGM("one_peer_exponential"),
    ],
)
def test_tracking_is_exact_on_directed_and_changing_graphs_at_the_default_step(cooperation):
    result = train_unequal(cooperation, sampler=FullBatch(), steps=50_000, metrics=["msd"])
    assert result.summary["final"]["msd"] < 1e-20


@pytest.mark.parametrize(
    "cooperation",
    [
        DGD(ARROWS),
        Diffusion(KITE, rule="uniform"),
        PushSum([nx.DiGraph({0: [1, 2], 1: [], 2: [3]}), nx.DiGraph({0: [], 1: [2], 2: [], 3: [0]})]),
    ],
)
def test_lopsided_matrices_still_aim_at_the_pooled_optimum(cooperation):
    large, small = (
        train_unequal(cooperation, lr, sampler=FullBatch(), steps=300_000, metrics=["msd"]).summary["final"]
        for lr in (1e-3, 1e-4)
    )
    assert large["msd"] / small["msd"] == pytest.approx(100, rel=0.05)


@pytest.mark.parametrize("method", [EXTRA, ExactDiffusion])
def test_corrections_keep_the_optimum_under_a_schedule_and_in_single_precision(method):
    settings = {"sampler": FullBatch(), "metrics": ["msd"]}
    falling = partial(torch.optim.lr_scheduler.LinearLR, start_factor=1, end_factor=0.1, total_iters=50)
    scheduled = train_unequal(method(KITE), 0.2, scheduler=falling, steps=5000, **settings)
    assert scheduled.summary["final"]["msd"] < 1e-20
    # Three times a third is not 1 in float32, and that error must not add up over the steps.
    single = train_unequal(method("ring"), 0.05, dtype="float32", steps=500_000, **settings)
    assert single.summary["final"]["msd"] < 1e-8


@pytest.mark.parametrize("method", [DGD, NEXT, PushSum])
def test_the_engines_agree_with_missing_samples_and_an_optimizer_with_state(method):
    settings = {"sampler": Bernoulli(0.6), "optimizer": partial(torch.optim.SGD, lr=0.02, momentum=0.5)}
    eager, *others = (
        train_unequal(method("one_peer_exponential"), **settings, steps=25, runs=2, engine=engine)
        for engine in ENGINES
    )
    for other in others:
        assert_same_weights(other, eager)


@pytest.mark.parametrize("engine", ENGINES)
def test_gossip_averages_the_given_values(engine):
    values = np.arange(8.0).reshape(4, 2) ** 2
    gossip = Gossip(KITE, values=values, reweight=False)
    result = train_unequal(gossip, steps=9, points=9, engine=engine, metrics={"gap": MSD(values.mean(0))})
    paths = [np.linalg.matrix_power(METROPOLIS, step) @ values for step in range(10)]
    np.testing.assert_allclose(result.weights[0], paths[-1], atol=1e-13)
    np.testing.assert_allclose(result.curves["gap"], np.var(paths, axis=1).sum(1))
    assert result.costs.iloc[-1].tolist() == [9, 0, 9 * 8 * 2, 9 * 8, 9 * 8 * 2 * 64]


def test_gossip_finds_the_weighted_mean_of_the_agents_own_optima_on_a_directed_graph():
    own = [
        np.linalg.solve(h.T @ h + 0.1 * len(h) * np.eye(2), h.T @ TARGETS[k == OWNERS])
        for k, h in enumerate(np.split(FEATURES, SIZES.cumsum()[:-1]))
    ]
    result = train_unequal(gossip := Gossip(ARROWS), steps=200)
    np.testing.assert_allclose(gossip.limit, SIZES @ own / SIZES.sum(), atol=1e-10)
    np.testing.assert_allclose(result.weights[0], gossip.limit.expand(4, -1), atol=1e-12)


def test_scalars_sent_count_each_link_in_use_and_are_never_guessed():
    class Twice(NetworkMethod):
        def step(self, w, state):
            return self.mix(self.mix(self.adapt(w))), state

    class Declared(Twice):
        vectors_sent = 2

    def sent(cooperation):
        return train_unequal(cooperation, steps=3, engine="eager").summary["costs"]["scalars"]

    assert sent(EXTRA(KITE)) == 3 * 8 * 2
    assert sent(Declared(KITE)) == 2 * 3 * 8 * 2
    assert sent(NEXT([KITE, "complete"])) == 2 * (8 + 12 + 8) * 2
    assert sent(PushSum(ARROWS)) == 3 * 5 * (2 + 1)
    assert np.isnan(sent(Twice(KITE)))


@pytest.mark.parametrize("method", [DGD, ExactDiffusion, AugDGM, PushSum, MultitaskDiffusion])
def test_a_lone_agent_does_plain_descent(method):
    settings = {"data": SyntheticLinear(3, rows=9), "optimizer": GradientDescent(lr=0.1), "steps": 8}
    assert_same_weights(train(cooperation=method(), engine="eager", **settings), train(**settings))


def test_a_random_graph_follows_the_seed_and_the_saved_config_repeats_the_run(tmp_path):
    from fedsgd.cli.main import main

    method, data = Diffusion("erdos_renyi", probability=0.3), SyntheticLinear(2, agents=20)
    train(data=data, cooperation=method, seed=5, steps=9, metrics=["msd"], out=tmp_path / "a")
    drawn = [graphs.combination_matrix("erdos_renyi", 20, seed=seed, probability=0.3) for seed in (5, 6)]
    assert [(method.combination.matrices[0] != one).nnz == 0 for one in drawn] == [True, False]
    main(["train", "--config", str(tmp_path / "a" / "config.yaml"), "--out", str(tmp_path / "b")])
    assert (tmp_path / "a" / "curves.csv").read_text() == (tmp_path / "b" / "curves.csv").read_text()


@pytest.mark.parametrize(
    ("make", "optimizer", "message"),
    [
        (EXTRA, torch.optim.Adam, "plain steps.*Adam"),
        (ExactDiffusion, partial(torch.optim.SGD, lr=0.1, momentum=0.9), "plain steps.*momentum"),
        (MultitaskDiffusion, ProjectedSubgradient, "plain steps"),
        (PushSum, ProjectedSubgradient(radius=1), "PushSum does not find the optimum"),
        (NEXT, ProjectedSubgradient(radius=1), "NEXT does not find the optimum"),
        (partial(EXTRA, "exponential"), None, "symmetric"),
        (partial(ExactDiffusion, KITE, rule="uniform"), None, "symmetric"),
        (partial(ExactDiffusion, "matchings"), None, "varies in time"),
        (partial(DIGing, ARROWS), None, "columns of its matrix must sum to 1"),
        (partial(Diffusion, ARROWS, rule="metropolis"), None, "needs an undirected graph"),
        (partial(Diffusion, [KITE, ARROWS]), None, "weights would vary"),
        (partial(MultitaskDiffusion, ARROWS), None, "must be undirected"),
        (partial(MultitaskDiffusion, rule="uniform"), None, "Laplacian"),
        (partial(DGD, matrix=by_rows(HEARS).T), None, "transposed: its columns sum to 1"),
        (partial(PushSum, matrix=by_rows(HEARS)), None, "transposed: its rows sum to 1"),
        (partial(DGD, matrix=HEARS), None, "row 2 sums to 3"),
        (partial(DGD, matrix=np.kron(np.eye(2), np.full((2, 2), 0.5))), None, "disconnected|never reach"),
        (partial(DGD, matrix=np.roll(np.eye(4), 1, axis=0)), None, "periodic"),
        (partial(DGD, KITE, matrix=METROPOLIS), None, "takes no graph"),
        (partial(Gossip, values=np.ones((4, 3))), None, r"\(4, 2\), not \(4, 3\)"),
    ],
)
def test_what_would_mislead_is_refused(make, optimizer, message):
    with pytest.raises(SettingError, match=message):
        train_unequal(make(), optimizer=optimizer or GradientDescent)
