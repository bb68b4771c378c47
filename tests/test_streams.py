"""Dependent streams, against their exact laws."""

import math
from collections import Counter

import networkx as nx
import numpy as np
import pytest
import torch
from helpers import CENTRES, CURVATURES, KITE, assert_same_weights, train, train_four_agents
from scipy import stats
from scipy.special import zeta
from torch import nn

import fedsgd
from fedsgd import SettingError, theory
from fedsgd.chains import PartialOrder
from fedsgd.cooperation import MCSAG, Alone, Federated, MLMCWalk, TokenWalk
from fedsgd.datamodules import (
    Arrays,
    Autoregression,
    Preferences,
    Process,
    SyntheticLinear,
    SystemIdentification,
)
from fedsgd.engines import Table, draw, loop
from fedsgd.engines.fused import FusedEngine
from fedsgd.models import LinearRegression, Ranking, RobustRegression
from fedsgd.optim import GradientDescent, Optimizer
from fedsgd.samplers import MLMC, AgeChain, Bernoulli, FullBatch, Markov, MiniBatch, Queue, Sticky
from fedsgd.training import MSD


class Indicator(nn.Module):
    """Its gradient is the mean of a batch's features."""

    def __init__(self, features):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(features, dtype=torch.float64))

    def forward(self, features):
        return features @ self.weight

    def loss(self, output, target):
        return output.mean()


class Remember(Optimizer):
    def update(self, param, grad, state, group):
        param.copy_(grad)


def last_features(data, steps, runs, **settings):
    """What each agent of each run saw last, as (runs, agents, features)."""
    settings = {"cooperation": Alone(), "optimizer": Remember(lr=1), "engine": "fused", **settings}
    return train(Indicator, data, steps=steps, runs=runs, points=1, **settings).weights.numpy()


def assert_fits(counts, law):
    assert stats.chisquare(counts, counts.sum() * np.array(law) / np.sum(law)).pvalue > 1e-3


def one_hot_rows(*sizes):
    features = np.concatenate([np.eye(max(sizes))[:size] for size in sizes])
    return Arrays(features, np.zeros(len(features)), agent_ids=np.repeat(range(len(sizes)), sizes))


def age_law(power, rows):
    return np.r_[np.arange(1.0, rows) ** -power, zeta(power, rows)]


@pytest.mark.parametrize(
    ("sampler", "laws"),
    [
        (Queue([0.2, 0.3], [0.4, 0.2]), [0.5 ** np.arange(4), 1.5 ** np.arange(3)]),
        (Sticky(5), [np.ones(4), np.ones(3)]),
        (AgeChain([3, 2.5]), [age_law(3, 4), age_law(2.5, 3)]),
        (Markov([np.roll(np.eye(4), 1, 1), [[0, 1, 0], [0, 0.5, 0.5], [1, 0, 0]]]), [np.ones(4), [1, 2, 1]]),
    ],
    ids=["queue", "sticky", "age", "a chain each"],
)
def test_each_agent_has_its_exact_law_and_the_risk_weighs_rows_by_it(sampler, laws):
    seen = last_features(one_hot_rows(4, 3), 500, 20_000, sampler=sampler).sum(0)
    for counts, law in zip(seen, laws, strict=True):
        assert_fits(counts[: len(law)], law)
    means = [np.arange(len(law)) @ law / np.sum(law) for law in laws]
    data = Arrays(np.ones((7, 1)), [0.0, 1, 2, 3, 0, 1, 2], agent_ids=[0] * 4 + [1] * 3, weights="equal")
    result = train(LinearRegression(bias=False), data, sampler=sampler, steps=1, metrics=["msd"])
    assert result.optimum.item() == pytest.approx(np.mean(means))


def test_sticky_rows_stay_for_their_mixing_time():
    first, later = (
        last_features(one_hot_rows(5), steps, 20_000, sampler=Sticky(8))[:, 0] for steps in (1, 9)
    )
    same = (first * later).sum()
    assert_fits(np.array([same, 20_000 - same]), [0.25 + 0.75 / 5, 0.75 * 4 / 5])


def test_the_age_has_no_cap():
    """With two rows, a cap would make the stays on the last one geometric."""
    rows = np.concatenate(list(AgeChain(1.5, batch_size=500).over(2, batches=40)))
    stays = np.diff(np.flatnonzero(rows == 0))
    edges = np.array([1, 2, 4, 16, 64, np.inf])
    assert_fits(np.histogram(stays, edges)[0], -np.diff(edges**-1.5))


def final_rankings(order, steps, runs):
    table = Table("ranking", 1)

    def program():
        table.write(
            0, loop(steps, lambda step, ranking: order.advance(ranking, draw("test", 0, step)), order.start())
        )

    engine = FusedEngine(program, runs, 0, {})
    engine()
    return Counter(map(tuple, table.contents(engine.memory)[:, 0].tolist()))


def test_the_ranking_chain_follows_its_matrix():
    order = PartialOrder([1, 2, 3, 4], [(1, 3), (2, 3), (2, 4)])
    (rankings, matrix), seen = order.transition(), final_rankings(order, 6, 20_000)
    law = np.linalg.matrix_power(matrix.toarray(), 6)[rankings.index(tuple(order.start().tolist()))]
    assert_fits(np.array([seen[ranking] for ranking in rankings]), law)


def test_the_ranking_chain_is_uniform_on_the_shirts(shared):
    order = Preferences(shared / "preferences" / "shirt.soc").order()
    seen = final_rankings(order, 2500, 40_000)
    assert set(seen) == set(order.transition()[0])
    assert len(seen) == 2088
    assert_fits(np.array(list(seen.values())), np.ones(2088))


def assert_standard_normal(values):
    assert stats.kstest(values, "norm").pvalue > 1e-3


def test_an_autoregression_has_its_exact_law():
    matrices = np.array([[[0.5, 0.4], [-0.3, 0.8]], [[0.9, 0], [0.5, -0.2]]])
    shocks = np.array([[1, 0.5], [0.5, 2]])
    data = Autoregression(matrix=matrices, covariance=shocks)
    first, later = (last_features(data, steps, 20_000) for steps in (1, 4))
    for agent, matrix in enumerate(matrices):
        powers = [np.linalg.matrix_power(matrix, lag) for lag in range(300)]
        for values, lags in ((first[:, agent], 300), (later[:, agent] - first[:, agent] @ powers[3].T, 3)):
            root = np.linalg.cholesky(sum(power @ shocks @ power.T for power in powers[:lags]))
            white = np.linalg.solve(root, values.T)
            for direction in ([1, 0], [0, 1], [0.6, 0.8]):
                assert_standard_normal(direction @ white)


def test_the_risk_of_an_autoregression_is_exact():
    data = Autoregression(matrix=[0.9, 0.5], truth=[1, 2], noise_variance=0.3)
    result = train(LinearRegression(bias=False), data, steps=1, metrics=["risk", "msd"])
    assert result.curves["risk"][0] == pytest.approx((1 / 0.19 + 4 / 0.75 + 0.3) / 2)
    assert result.optimum.tolist() == pytest.approx([1, 2])


def test_system_identification_has_its_exact_risk():
    assert theory.absolute_error_risk(1.0) == pytest.approx(1.100232, abs=5e-7)
    data = Autoregression(matrix=0.6, covariance=0.64, truth=[1], noise="laplace", noise_variance=1)
    result = train(RobustRegression(bias=False), data, steps=1, metrics=["risk", "excess_risk"])
    assert (result.curves["risk"][0], result.summary["optimum"]["risk"]) == pytest.approx(
        (1.100232, 0.5**0.5), rel=1e-3
    )
    batch = next(
        iter(
            Autoregression(
                matrix=0, truth=[0], noise="laplace", noise_variance=2, loader_batch_size=3000
            ).train_dataloader()
        )
    )
    assert stats.kstest(batch[1], "laplace").pvalue > 1e-3


def test_replication_restarts_the_delays_and_pays_for_it():
    seen = last_features(SystemIdentification(6, restart=4), 3, 5000)[:, 0]
    assert_standard_normal(seen[:, 0])
    assert (seen[:, :4] != 0).all()
    assert not seen[:, 4:].any()
    assert (
        train(RobustRegression(), SystemIdentification(6, restart=4), steps=10).summary["costs"]["samples"]
        == 40
    )


def counting(state, draw, agent):
    return state + 1, state + 100 * agent, 0.0


def test_batches_and_arrivals_stack_on_a_process():
    data = Process(counting, agents=2)
    np.testing.assert_array_equal(last_features(data, 3, 1, sampler=MiniBatch(4))[0, :, 0], [9.5, 109.5])
    # The last batch that arrived is number 4 with probability ½, number 3 with probability ¼, and so on.
    latest = last_features(data, 5, 4000, sampler=Bernoulli(0.5, 2))[:, 0, 0]
    assert_fits(np.array([(latest == 2 * (2 * number + 0.5)).sum() for number in (4, 3, 2)]), [4, 2, 1])
    assert np.isin(latest, [0, 1, 5, 9, 13, 17]).all()


def test_a_path_does_not_depend_on_its_batches():
    data = Autoregression(2)
    singles = np.mean([last_features(data, steps, 2) for steps in (4, 5, 6)], axis=0)
    np.testing.assert_allclose(last_features(data, 2, 2, sampler=MiniBatch(3)), singles)


class Drift(Process):
    def start(self, draw):
        return draw.normal(2)

    def advance(self, state, draw):
        state = 0.6 * state + 0.8 * draw.normal(2)
        return state, state, state[0] - 2 * state[1] ** 3


def test_a_users_process_gets_a_reference_optimum_and_says_how_good_it_is():
    result = train(
        LinearRegression(bias=False),
        Drift(),
        optimizer=GradientDescent(lr=3e-4),
        steps=40_000,
        runs=4,
        metrics=None,
    )
    assert result.summary["engine"] == "fused"
    assert result.optimum.tolist() == pytest.approx([1, -6], abs=0.2)
    assert result.summary["final"]["msd"] < 0.1
    assert any("fixed sample" in note for note in result.summary["notes"])


def test_a_process_in_plain_python_still_trains():
    def transition(state, draw):
        value = float(state) * 0.5 + float(draw.normal())
        return torch.tensor(value, dtype=torch.float64), [value, 1.0], 3 * value

    result = train(
        LinearRegression(bias=False),
        Process(transition),
        optimizer=GradientDescent(lr=0.1),
        steps=300,
        metrics=["msd"],
    )
    assert result.summary["engine"] == "eager"
    assert result.summary["final"]["msd"] < 1e-8


@pytest.mark.parametrize("compiles", [True, False])
def test_a_slow_process_gets_a_right_reference_or_none(compiles):
    def transition(state, draw):
        state = (
            0.999 * (state if compiles else torch.tensor(state.numpy()))
            + math.sqrt(1 - 0.999**2) * draw.normal()
        )
        return state, state, state**2 + state

    result = train(LinearRegression(), Process(transition, initial=5.0), steps=2, metrics=None)
    if compiles:
        assert result.optimum.tolist() == pytest.approx([1, 1], abs=0.15)
    else:
        assert result.metrics == []
        assert any("did not settle" in note for note in result.summary["notes"])


@pytest.mark.parametrize(("matrix", "time"), [(0, 1), (np.eye(6, k=-2), 3), (0.5, 2)])
def test_an_autoregression_knows_how_soon_it_forgets(matrix, time):
    assert Autoregression(6, matrix=matrix).source().mixing().time() == time


@pytest.mark.parametrize("optimizer", [GradientDescent, fedsgd.optim.MirrorDescent(radius=5)])
def test_mcsag_is_safe_by_default_on_noisy_gradients(optimizer):
    data = SyntheticLinear(50, rows=200, agents=2)
    excess = train(
        data=data, cooperation=MCSAG(), optimizer=optimizer, steps=50_000, metrics=["excess_risk"]
    ).curves["excess_risk"]
    assert excess.iloc[-1] < 0.01 * excess.iloc[0]


def test_monte_carlo_em_follows_the_iterate():
    observed = torch.tensor([0.5, 1.0, 4.5], dtype=torch.float64)

    def gibbs(state, draw, w):
        latent = (w + observed) / 2 + math.sqrt(0.5) * draw.normal(3)
        return latent, 1.0, latent.mean()

    data, lr = Process(gibbs, initial=observed, size=1), 0.2
    settings = {"optimizer": GradientDescent(lr=lr), "steps": 10, "runs": 4000, "engine": "fused"}
    result = train(LinearRegression(bias=False), data, **settings, metrics=None)
    assert result.metrics == []
    assert result.weights.mean().item() == pytest.approx(2 * (1 - (1 - lr / 2) ** 10), abs=0.012)
    with pytest.raises(SettingError, match="depend on the weights"):
        train(LinearRegression(bias=False), data, metrics=["risk"])
    assert train(LinearRegression(bias=False), data, metrics=[("gap", MSD([2.0]))]).curves["gap"][0] == 4


@pytest.mark.parametrize(
    "settings",
    [
        {"data": Autoregression(3, agents=3), "sampler": Bernoulli(0.6, 3), "cooperation": Federated(2, 0.6)},
        {"data": SystemIdentification(4, restart=3), "sampler": MLMC(3)},
        {"data": Drift(agents=3), "cooperation": TokenWalk(tokens=3)},
        {"data": Preferences(pairs=[(1, 2), (3, 4)], agents=2), "model": Ranking(), "sampler": MiniBatch(2)},
        {"sampler": Queue(batch_size=2), "cooperation": MCSAG("path", target="importance")},
        {"cooperation": MLMCWalk(3, graph="path", tokens=2)},
        {"sampler": MLMC(2, AgeChain([1.5, 2, 3]))},
        {"sampler": Bernoulli(0.5, source=Sticky(3)), "cooperation": Alone()},
    ],
    ids=lambda settings: "-".join(type(part).__name__ for part in settings.values()),
)
def test_the_engines_agree(settings):
    fused, eager = (
        train(**settings, optimizer=GradientDescent(lr=0.02), steps=40, runs=2, engine=engine)
        for engine in ("fused", "eager")
    )
    assert_same_weights(fused, eager)


@pytest.mark.parametrize(
    ("settings", "law"),
    [
        ({"graph": KITE, "target": [1, 2, 3, 4]}, [1, 2, 3, 4]),
        ({"graph": KITE, "target": "importance", "walk": "metropolis"}, np.sqrt(CURVATURES)),
        ({"transition": [[0, 1, 0, 0], [0, 0.5, 0.5, 0], [0, 0, 0, 1], [1, 0, 0, 0]]}, [1, 2, 1, 1]),
        ({"graph": KITE, "tokens": 3}, [1, 1, 1, 1]),
    ],
)
def test_a_walk_keeps_its_target_law_and_still_finds_the_optimum(settings, law):
    runs, tokens = 20_000, settings.get("tokens", 1)
    before, after = (
        train_four_agents(0.01, cooperation=TokenWalk(**settings), steps=steps, runs=runs)
        for steps in (29, 30)
    )
    assert_fits((runs * (after.visits - before.visits)).round(), law)
    assert after.visits.sum() == pytest.approx(30 * tokens)
    settled = train_four_agents(2e-4, cooperation=TokenWalk(**settings), steps=30_000, runs=200)
    assert settled.weights.mean().item() == pytest.approx(0.3, abs=0.01)


def test_tokens_average_their_noise_away():
    one, four = (
        train_four_agents(
            0.002, cooperation=TokenWalk(KITE, tokens=tokens), steps=3000, runs=4000
        ).weights.var()
        for tokens in (1, 4)
    )
    assert one / four == pytest.approx(4, rel=0.15)


def test_mcsag_is_its_recursion_and_reaches_the_optimum():
    cycle = np.roll(np.eye(4), 1, 1)
    found = train_four_agents(None, cooperation=MCSAG(transition=cycle), sampler=FullBatch(), steps=11)
    first = int(np.argmin(found.visits) + 1) % 4
    assert found.lr == pytest.approx(1 / (2 * 4 * 3), rel=2e-3)
    w, latest, seen = 0.0, np.zeros(4), np.zeros(4)
    for step in range(1, 12):
        agent = (first + step - 1) % 4
        latest[agent], seen[agent] = CURVATURES[agent] * (w - CENTRES[agent]), step
        w -= found.lr * 3 / (3 + step - seen.min()) * latest.mean()
    assert found.weights.item() == pytest.approx(w, rel=1e-12)
    settled = train_four_agents(None, cooperation=MCSAG(KITE, target=[1, 2, 2, 1]), steps=20_000, runs=5)
    assert (settled.weights - 0.3).abs().max() < 1e-10


def test_a_multilevel_walk_has_the_mean_of_its_longest_block():
    """On a cycle of four, eight hops see every agent twice, so the mean step follows the true gradient."""
    result = train_four_agents(
        1.0, cooperation=MLMCWalk(3, transition=np.roll(np.eye(4), 1, 1)), steps=1, runs=100_000
    )
    assert abs(result.weights.mean() - 2.5 * 0.3) < 4 * result.weights.std() / math.sqrt(100_000)
    assert result.visits.sum() == pytest.approx(result.summary["costs"]["samples"], rel=0.01)


def test_the_picture_of_a_walk_shows_its_visits(tmp_path):
    result = train(
        data=SyntheticLinear(2), cooperation=TokenWalk(nx.karate_club_graph()), steps=500, out=tmp_path
    )
    edges, dots = result.plot_visits().axes[0].collections
    assert len(edges.get_segments()) == 78
    np.testing.assert_array_equal(dots.get_array(), result.visits)
    assert (tmp_path / "visits.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: train(data=Autoregression(matrix=1.0)), "stationary only below 1"),
        (lambda: train(data=Autoregression(), sampler=FullBatch()), "finite set of rows"),
        (
            lambda: train(data=Autoregression(), cooperation=fedsgd.cooperation.LeastSquaresFusion()),
            "finite set",
        ),
        (lambda: train(data=Process(lambda state, draw: state)), "next state, features, target"),
        (lambda: train(data=Process(lambda state, draw: (2 * state + 1, state, state))), "no stationary law"),
        (lambda: train(data=Process(lambda state, draw, w: (state, state, state))), "data.size"),
        (lambda: train(sampler=Queue(0.5, 0.5)), "less than 1"),
        (lambda: train(sampler=Queue([0.1, 0.2], 0.5)), "3 agents"),
        (lambda: AgeChain(1), "above 1"),
        (lambda: TokenWalk(transition=[[1, 0], [0.5, 0.5]]), "transient"),
        (lambda: TokenWalk("grid", transition=[[0.5, 0.5], [0.5, 0.5]]), "takes no graph"),
        (lambda: train(cooperation=TokenWalk(target=[1, 2])), "3 positive numbers"),
        (lambda: train(Ranking(), SyntheticLinear()), "pairs of items"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(SettingError, match=message):
        make()
