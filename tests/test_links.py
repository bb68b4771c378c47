import math
from itertools import count

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, run_on, train
from quadratics import (
    AGENTS,
    ENGINES,
    FEATURES,
    L2,
    LR,
    OPTIMUM,
    OWNERS,
    SIZE,
    TARGETS,
    P,
    assert_follows,
    fit,
    gradients,
)
from scipy import optimize, stats

from fedsgd import SettingError
from fedsgd.cli.build import build_part
from fedsgd.cooperation import (
    SCAFFOLD,
    Alone,
    Centralized,
    Diffusion,
    Federated,
    LeastSquaresFusion,
    TokenWalk,
)
from fedsgd.datamodules import Arrays, SyntheticLinear
from fedsgd.engines import draw
from fedsgd.links import (
    ALIE,
    QSGD,
    Channel,
    Fusion,
    GeometricMedian,
    InnerProduct,
    Krum,
    Median,
    PerAgent,
    PerSample,
    RandK,
    RandomMessages,
    SignFlip,
    TopK,
    TrimmedMean,
    epsilon_spent,
    noise_for,
)
from fedsgd.models import LinearRegression
from fedsgd.optim import GradientDescent
from fedsgd.samplers import Bernoulli, FullBatch, MiniBatch, Shuffled


def top(rows, k=2):
    return np.where(abs(rows) >= np.sort(abs(rows))[:, [-k]], rows, 0)


def clip(rows, most):
    return rows * np.minimum(1, most / np.linalg.norm(rows, axis=1, keepdims=True))


def krum(rows, faulty):
    distances = np.sort(((rows[:, None] - rows) ** 2).sum(2))
    return rows[distances[:, 1 : len(rows) - faulty - 1].sum(1).argmin()]


def served(fuse):
    """Agents send μ·∇J_k, or its negative, which all of these rules treat alike."""
    w = np.zeros(SIZE)
    while True:
        yield (w := w + fuse(-LR * gradients(w)))


def error_feedback():
    errors = np.zeros((AGENTS, SIZE))

    def fuse(changes):
        sent = top(wanted := errors + changes)
        errors[:] = wanted - sent
        return P @ sent

    return served(fuse)


def ef21():
    w, z = np.zeros(SIZE), np.zeros((AGENTS, SIZE))
    while True:
        z += top(gradients(w) - z)
        yield (w := w - LR * P @ z)


def with_liars(lie, fuse):
    def attacked(changes):
        changes[[1, 4]] = lie(changes[[1, 4]], changes[[0, 2, 3, 5]])
        return fuse(changes)

    return served(attacked)


def per_sample_clipping():
    w = np.zeros(SIZE)
    while True:
        rows = clip(FEATURES * (FEATURES @ w - TARGETS)[:, None], 2)
        yield (w := w - LR * (P @ [rows[k == OWNERS].mean(0) for k in range(AGENTS)] + L2 * w))


CASES = {
    "top-k alone": lambda: (
        Federated(),
        {"compression": TopK(2, feedback="none")},
        served(lambda x: P @ top(x)),
    ),
    "error feedback": lambda: (Centralized(), {"compression": TopK(0.5)}, error_feedback()),
    "ef21": lambda: (Centralized(), {"compression": TopK(2, feedback="ef21")}, ef21()),
    "agent clip": lambda: (Federated(), {"privacy": PerAgent(0.1, 0)}, served(lambda x: P @ clip(x, 0.1))),
    "sample clip": lambda: (Centralized(), {"privacy": PerSample(2, 0)}, per_sample_clipping()),
    "median": lambda: (
        Centralized(),
        {"attack": SignFlip([1, 4], 3), "fusion": Median()},
        with_liars(lambda own, _: -3 * own, lambda x: np.median(x, 0)),
    ),
    "trimmed mean": lambda: (
        Federated(),
        {"attack": ALIE([1, 4], 1.5), "fusion": TrimmedMean(1)},
        with_liars(lambda _, x: x.mean(0) - 1.5 * x.std(0), lambda x: np.sort(x, 0)[1:-1].mean(0)),
    ),
    "Krum": lambda: (
        Federated(),
        {"attack": InnerProduct([1, 4], 5), "fusion": Krum(1)},
        with_liars(lambda _, x: -5 * x.mean(0), lambda x: krum(x, 1)),
    ),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", CASES)
def test_each_link_follows_its_formula(name, engine):
    cooperation, parts, reference = CASES[name]()
    assert_follows(reference, cooperation, engine, steps=4, **parts)


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"compression": QSGD(2), "channel": Channel(0.3, 0.01), "privacy": PerAgent(0.1, 0.5)},
        lambda: {
            "compression": RandK(2, feedback="ef21"),
            "channel": Channel(0.3),
            "attack": RandomMessages(),
        },
        lambda: {"privacy": PerSample(), "fusion": GeometricMedian(5), "attack": ALIE()},
    ],
)
def test_the_engines_agree_on_stacked_links(make):
    settings = {"sampler": MiniBatch(2), "steps": 5, "runs": 2}
    first, *others = (fit(Federated(2, 0.8), engine=engine, **settings, **make()) for engine in ENGINES)
    for other in others:
        assert_same_weights(first, other)


@pytest.mark.parametrize("engine", ENGINES)
def test_top_k_keeps_the_first_of_equal_sizes(engine):
    x = torch.tensor([1.0, -2, 0, 2, 3, -2] * 8)
    kept = run_on(engine, lambda x: TopK(10).compress(x, None), x)[0]
    assert kept.nonzero()[:, 0].tolist() == [1, 3, *range(4, 48, 6)]


def test_feedback_closes_the_gap_that_top_k_leaves():
    def distance(feedback, lr):
        result = fit(Centralized(), lr, compression=TopK(1, feedback=feedback), steps=int(200 / lr))
        return np.linalg.norm(result.weights.numpy() - OPTIMUM)

    assert distance("none", 0.001) > 0.1
    assert all(distance("error", lr) < 2 * lr for lr in (1e-2, 1e-3, 1e-4))
    assert distance("ef21", 0.02) < 1e-12


X = torch.tensor([3.0, -1, 0, 0.5, 2, -2.5, 0.1], dtype=torch.float64)


def assert_mean(samples, expected):
    samples = np.asarray(samples)
    assert (
        abs(samples.mean(0) - np.asarray(expected)) <= 4 * samples.std(0) / len(samples) ** 0.5 + 1e-12
    ).all()


def test_rand_k_and_qsgd_have_their_means_and_variances():
    sparse, coarse = RandK(2), QSGD(3)
    kept, rounded, zero = run_on(
        "fused",
        lambda x: [
            one.compress(y, draw("test", 0, 0)) for one, y in ((sparse, x), (coarse, x), (coarse, 0 * x))
        ],
        X,
        runs=20_000,
    )
    assert_mean(kept * 3.5, X)
    assert_mean((kept - X).square().sum(1), 5 / 7 * X @ X)
    assert_mean(((kept[:, 0] != 0) & (kept[:, 1] != 0)).double(), 2 / 7 / 6)
    shares = (3 * X.abs() / X.norm()).frac()
    rounded *= 1 + min(7 / 9, 7**0.5 / 3)
    assert_mean(rounded, X)
    assert_mean((rounded - X).square().sum(1), X @ X / 9 * (shares @ (1 - shares)))
    assert not zero.any()


@pytest.mark.parametrize("compression", [RandK(1, feedback="none"), QSGD(1, feedback="none")])
def test_without_feedback_a_random_compressor_and_a_lossy_channel_are_unbiased(compression):
    result = fit(Centralized(), compression=compression, channel=Channel(0.4, 0.5), steps=3, runs=20_000)
    assert_mean(result.weights[:, 0], next(w for w, t in zip(served(P.dot), count(1)) if t == 3))


@pytest.mark.parametrize(
    ("parts", "variance"),
    [
        ({"channel": Channel(noise=0.5)}, 0.5**2 * P @ P),
        ({"privacy": PerAgent(100, 0.01)}, P.max() ** 2),
        ({"privacy": PerSample(100, 0.01)}, LR**2 * AGENTS / len(OWNERS) ** 2),
    ],
)
def test_noise_has_the_stated_variance(parts, variance):
    errors = fit(Federated(), steps=1, runs=5000, **parts).weights[:, 0].numpy() - next(served(P.dot))
    assert_mean(errors, 0)
    assert_mean(errors**2, variance)


def test_private_noise_raises_the_steady_state_as_the_small_step_theory_says():
    result = train(
        LinearRegression(bias=False),
        SyntheticLinear(3, noise_variance=0.04, agents=4),
        optimizer=GradientDescent(lr=0.005),
        privacy=PerAgent(clip=50, noise=0.01),
        steps=3000,
        runs=2000,
        metrics=["msd"],
    )
    assert result.summary["final"]["msd"] == pytest.approx(
        0.005 / 2 * 3 * (0.04 / 4 + (0.5 / 4) ** 2), rel=0.06
    )
    assert not len(result.theory.columns[1:])


def test_each_row_joins_a_private_batch_on_its_own():
    rows = 40  # Row j's clipped gradient is −e_j.
    result = train(
        LinearRegression(bias=False),
        Arrays(np.eye(rows), np.full(rows, 9.0)),
        sampler=MiniBatch(4),
        optimizer=GradientDescent(lr=4),
        privacy=PerSample(noise=0),
        steps=1,
        runs=5000,
    )
    picked = result.weights[:, 0].numpy()
    assert set(picked.round(12).ravel()) == {0, 1}
    assert_mean(picked[:, [0, 17, 39]], 0.1)
    assert_mean((picked.sum(1) - 4) ** 2, 4 * 0.9)


def test_the_epsilon_of_gaussian_releases():
    assert epsilon_spent(10, 100, 1e-5) == pytest.approx(4.377178, abs=5e-7)
    result = fit(Federated(participation=0.5), privacy=PerAgent(noise=10), steps=100)
    assert result.summary["privacy"]["epsilon"] == pytest.approx(4.377178, abs=5e-7)
    assert "ε = 4.377" in repr(result)
    assert 10 <= noise_for(4.377178, 100) <= 10.1
    assert (epsilon_spent(0, 5), epsilon_spent(1, 0), epsilon_spent(1e9, 1)) == (math.inf, 0, 0)
    assert epsilon_spent(0.01, 10**8) == pytest.approx(5e11, rel=1e-4)


def test_one_sampled_release_matches_its_closed_form():
    # The worst event is that the output exceeds a threshold, at which the densities' ratio is e^ε.
    def delta(epsilon, rate=0.1):
        threshold = 0.5 + math.log((math.exp(epsilon) - 1 + rate) / rate)
        return rate * stats.norm.sf(threshold - 1) + (1 - rate - math.exp(epsilon)) * stats.norm.sf(threshold)

    exact = optimize.brentq(lambda epsilon: delta(epsilon) - 1e-5, 0.1, 10)
    assert exact <= epsilon_spent(1, 1, rate=0.1) <= 1.02 * exact


def test_only_secret_independent_sampling_counts_and_the_most_exposed_row_decides():
    spent = fit(Federated(selection="bernoulli", participation=0.2), privacy=PerAgent(), steps=9).summary[
        "privacy"
    ]
    assert (spent["rate"], spent["releases"]) == (0.2, 9)
    assert spent["epsilon"] < 0.5 * epsilon_spent(1, 9)
    spent = fit(Federated([1, 1, 1, 40, 1, 1]), sampler=MiniBatch(2), privacy=PerSample(), steps=3).summary[
        "privacy"
    ]
    assert (spent["rate"], spent["releases"], spent["unit"]) == (2 / 12, 120, "sample")


def test_epsilon_outlives_a_resume(tmp_path):
    for _ in range(2):
        result = fit(Federated(), privacy=PerAgent(), steps=3, engine="eager", out=tmp_path, resume=True)
        assert result.summary["privacy"]["epsilon"] == epsilon_spent(1, 3)


@pytest.mark.parametrize("engine", ENGINES)
def test_an_agent_without_a_sample_has_no_vote(engine):
    settings = {"sampler": Bernoulli(0.2), "fusion": Median(), "steps": 12, "engine": engine}
    assert_same_weights(fit(Federated(), **settings), fit(Centralized(), **settings))


ROWS = torch.randn(9, 3, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


@pytest.mark.parametrize("rule", [Median(), TrimmedMean(2), Krum(2), GeometricMedian()])
def test_robust_rules_withstand_huge_messages_and_ignore_absent_ones(rule):
    attacked = torch.cat([ROWS[:7], torch.full((2, 3), 1e200, dtype=torch.float64)])
    fused = rule.fuse(attacked, torch.ones(9))
    assert ((ROWS[:7].amin(0) <= fused) & (fused <= ROWS[:7].amax(0))).all()
    padded = torch.cat([torch.zeros(3, 3), attacked])
    torch.testing.assert_close(rule.fuse(padded, (torch.arange(12) >= 3) * 0.1), fused)
    torch.testing.assert_close(rule.fuse(padded[2:4], torch.tensor([0.0, 1])), ROWS[0])


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_the_geometric_median_minimises_the_sum_of_distances(scale):
    rows = torch.cat([ROWS[:8], ROWS[:8].quantile(0.5, 0, keepdim=True)])  # The start is one of the rows.
    best = optimize.minimize(
        lambda v: np.linalg.norm(rows.numpy() - v, axis=1).sum(), [1, 1, 1], method="Nelder-Mead", tol=1e-12
    )
    found = GeometricMedian(300).fuse(scale * rows, torch.ones(9)) / scale
    np.testing.assert_allclose(found, best.x, atol=1e-6)


@pytest.mark.parametrize(
    ("cooperation", "parts", "costs"),
    [
        (Federated(3, 0.5), {}, (3 * 3, 3 * 4, 3, 3 * 4 * 64)),
        (Federated(), {"compression": TopK(1)}, (6, 6, 6, 6 * (64 + 2))),
        (Federated(), {"compression": TopK(3), "dtype": "float32"}, (6, 18, 6, 6 * (96 + 4))),
        (Centralized(), {"compression": RandK(2), "channel": Channel(0.5)}, (3, 12, 6, 6 * 128)),
        (SCAFFOLD(participation=0.5, selection="bernoulli"), {}, (3, 24, 6, 24 * 64)),
        (Centralized(), {"privacy": PerSample()}, (6, 24, 6, 24 * 64)),
        (Federated(), {"compression": QSGD(3)}, (6, 30, 6, 6 * (64 + 4 * 3))),
    ],
)
def test_traffic_is_counted(cooperation, parts, costs):
    found = fit(cooperation, sampler=MiniBatch(), steps=1, engine="eager", **parts).summary["costs"]
    assert found == pytest.approx(dict(zip(("samples", "scalars", "messages", "bits"), costs, strict=True)))


class OwnFusion(Federated):
    def fuse(self, changes, weights):
        return changes.mean(0)


class Silent(Federated):
    def step(self, w, state):
        return w + 1, state


@pytest.mark.parametrize(
    ("cooperation", "parts", "message"),
    [
        (Alone(), {"compression": TopK(1)}, "compression cannot be used with Alone, which takes no links"),
        (TokenWalk(), {"channel": Channel(0.1)}, "channel.drop cannot be used with TokenWalk"),
        (LeastSquaresFusion(), {"privacy": PerSample()}, "would protect nothing"),
        (SCAFFOLD(), {"privacy": PerAgent()}, "takes only channel.drop"),
        (Federated(), {"privacy": PerAgent(), "fusion": Median()}, "takes no fusion"),
        (OwnFusion(), {"privacy": PerAgent()}, "fuse of its own"),
        (Silent(), {"compression": TopK(1)}, "would be ignored"),
        (Federated(participation=0.5), {"fusion": Krum(1)}, "needs 5 messages, but a round has 3"),
        (Federated(), {"compression": TopK(5)}, "only 4 weights"),
        (Federated(), {"compression": TopK(1, consensus_step=0.5)}, "on a graph"),
        (Federated(), {"compression": TopK(1, feedback="ef21"), "channel": Channel(noise=1)}, "pile up"),
        (Federated(), {"attack": SignFlip(6)}, "must leave an honest agent"),
        (Federated(), {"attack": SignFlip([6])}, "numbered 0 to 5"),
        (Federated(), {"privacy": PerSample(), "sampler": Shuffled()}, "use MiniBatch or FullBatch"),
        (Federated(), {"privacy": PerSample(), "sampler": Bernoulli(0.5)}, "use MiniBatch or FullBatch"),
        (Federated(), {"attack": TopK(1)}, "attack must be an instance of fedsgd's Attack"),
    ],
)
def test_links_that_make_no_sense_are_refused(cooperation, parts, message):
    with pytest.raises(SettingError, match=message):
        fit(cooperation, steps=2, **{"sampler": FullBatch()} | parts)


class PlainMedian(Fusion):
    def fuse(self, changes, weights):
        return changes.median(0).values


class Scalar(Fusion):
    def fuse(self, changes, weights):
        return changes.median()


class Remembering(TopK):
    def compress(self, x, draw):
        self.last = x
        return super().compress(x, draw)


class Counting(Federated):
    rounds = 0

    def step(self, w, state):
        self.rounds += 1
        return super().step(w, state)


class OnlyWeights(Federated):
    def step(self, w, state):
        return w


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: (Diffusion("star"), {"fusion": PlainMedian()}), "would count their rows of zeros"),
        (lambda: (Federated(), {"fusion": PlainMedian(), "channel": Channel(0.1)}), "rows of zeros"),
        (lambda: (Centralized(), {"fusion": PlainMedian(), "sampler": Bernoulli(0.5)}), "rows of zeros"),
        (lambda: (OwnFusion(selection="bernoulli", participation=0.5), {}), "rows of zeros"),
        (lambda: (Federated(), {"fusion": Scalar()}), r"vector of 4 numbers, not the shape \(\)"),
        (lambda: (Federated(), {"compression": Remembering(1)}), r"changes compression\.last"),
        (lambda: (Counting(), {"runs": 2}), r"changes cooperation\.rounds"),
        (lambda: (OnlyWeights(), {}), "both w and the state"),
    ],
)
def test_a_users_part_that_would_be_silently_wrong_is_refused(make, message):
    cooperation, settings = make()
    with pytest.raises(SettingError, match=message):
        fit(cooperation, steps=2, **settings)


def test_a_plain_median_serves_where_no_message_is_absent():
    assert_same_weights(*(fit(Diffusion(), steps=5, fusion=rule) for rule in (PlainMedian(), Median())))


@pytest.mark.parametrize("rule", [Krum(1), GeometricMedian()])
def test_nan_from_an_attacker_is_an_outlier(rule):
    class NotANumber(SignFlip):
        def forge(self, messages, honest, draw):
            return messages * torch.nan

    result = fit(Federated(), attack=NotANumber(), fusion=rule, steps=200)
    assert np.linalg.norm(result.weights.numpy() - OPTIMUM) < np.linalg.norm(OPTIMUM)


def test_one_is_a_count_and_one_point_zero_a_share():
    assert (TopK(1).scalars(10), TopK(1.0).scalars(10), TopK(3.0).scalars(10)) == (1, 10, 3)
    assert [
        build_part("compression", {"compression": "TopK", "compression.k": k}, {}).scalars(10)
        for k in ("1", "1.0")
    ] == [1, 10]
