from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
from helpers import CENTRES, CURVATURES, assert_same_weights, train, train_four_agents
from quadratics import AGENTS, ENGINES, HESSIANS, LR, OPTIMUM, SIZE, SIZES, P, assert_follows, fit, gradient

import fedsgd
from fedsgd import SettingError
from fedsgd.cooperation import (
    SCAFFOLD,
    Alone,
    Centralized,
    Diffusion,
    DiffusionMAML,
    FedAdagrad,
    FedAdam,
    FedAvgM,
    Federated,
    FedNova,
    FedProx,
    FedSGD,
    FedYogi,
    PerFedAvg,
)
from fedsgd.datamodules import Arrays, BreastCancer, LibSVM, SyntheticLinear
from fedsgd.links import Channel
from fedsgd.models import MLP, LinearRegression, LogisticRegression
from fedsgd.optim import GradientDescent
from fedsgd.samplers import Bernoulli, FullBatch, MiniBatch, Shuffled

UNEQUAL = [1, 3, 2, 1, 4, 2]


def rounds(steps=(2,) * AGENTS, slope=None, server=None, cohort=AGENTS, nova=False):
    w = np.zeros(SIZE)
    for number in count():
        change = np.zeros(SIZE)
        for k in (number * cohort + np.arange(cohort)) % AGENTS:
            x = w
            for _ in range(steps[k]):
                x = x - LR * (slope(x, w, k) if slope else gradient(x, k))
            change += P[k] * AGENTS / cohort * (x - w) * (P @ steps / steps[k] if nova else 1)
        yield (w := w + (server(change) if server else change))


def heavy_ball(rate, beta):
    m = np.zeros(SIZE)

    def server(change):
        m[:] = beta * m + change
        return rate * m

    return server


def adaptive(second_moment, rate=0.05, beta=0.9, epsilon=1e-3):
    m, v = np.zeros(SIZE), np.full(SIZE, epsilon**2)

    def server(change):
        m[:], v[:] = beta * m + (1 - beta) * change, second_moment(v, change**2)
        return rate * m / (np.sqrt(v) + epsilon)

    return server


def scaffold(steps, cohort):
    w, v, own = np.zeros(SIZE), np.zeros(SIZE), np.zeros((AGENTS, SIZE))
    for number in count():
        change, renewed = np.zeros(SIZE), own.copy()
        for k in (number * cohort + np.arange(cohort)) % AGENTS:
            x = w
            for _ in range(steps[k]):
                x = x - LR * (gradient(x, k) - own[k] + v)
            change += P[k] * AGENTS / cohort * (x - w)
            renewed[k] = own[k] - v - (x - w) / (LR * steps[k])
        v, own = v + P @ (renewed - own), renewed
        yield (w := w + change)


def meta(x, w, k, hessian=1):
    return (np.eye(SIZE) - 0.2 * hessian * HESSIANS[k]) @ gradient(x - 0.2 * gradient(x, k), k)


CYCLIC = {"selection": "cyclic", "participation": 4 / 6}
ADAPTIVE = {"local_steps": 2, "server_lr": 0.05}
METHODS = {
    "FedSGD": lambda: (FedSGD(), rounds((1,) * 6)),
    "unequal, cyclic": lambda: (Federated(UNEQUAL, **CYCLIC), rounds(UNEQUAL, cohort=4)),
    "FedProx": lambda: (
        FedProx(2, local_steps=2),
        rounds(slope=lambda x, w, k: gradient(x, k) + 2 * (x - w)),
    ),
    "FedNova": lambda: (FedNova(UNEQUAL, **CYCLIC), rounds(UNEQUAL, cohort=4, nova=True)),
    "SCAFFOLD": lambda: (SCAFFOLD(UNEQUAL, **CYCLIC), scaffold(UNEQUAL, 4)),
    "FedAvgM": lambda: (FedAvgM(0.7, local_steps=2, server_lr=0.5), rounds(server=heavy_ball(0.5, 0.7))),
    "torch's SGD": lambda: (
        Federated(2, server_optimizer=partial(torch.optim.SGD, lr=2, momentum=0.3)),
        rounds(server=heavy_ball(2, 0.3)),
    ),
    "FedAdagrad": lambda: (FedAdagrad(**ADAPTIVE), rounds(server=adaptive(lambda v, s: v + s))),
    "FedAdam": lambda: (FedAdam(**ADAPTIVE), rounds(server=adaptive(lambda v, s: 0.99 * v + 0.01 * s))),
    "FedYogi": lambda: (
        FedYogi(**ADAPTIVE),
        rounds(server=adaptive(lambda v, s: v - 0.01 * s * np.sign(v - s))),
    ),
    "PerFedAvg": lambda: (PerFedAvg(0.2, local_steps=2), rounds(slope=meta)),
    "first order": lambda: (PerFedAvg(0.2, True, local_steps=2), rounds(slope=partial(meta, hessian=0))),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", METHODS)
def test_each_method_follows_its_formula(name, engine):
    cooperation, reference = METHODS[name]()
    assert_follows(reference, cooperation, engine, steps=4)


@pytest.mark.parametrize(
    ("cooperation", "lr", "limit"),
    [
        (Federated(5), 0.1, 0.457627),
        (FedProx(1.0, local_steps=200), 0.1, 0.564417),
        (Federated([1, 2, 4, 8]), 0.01, -0.132747),
        (FedNova([1, 2, 4, 8]), 0.01, 0.350763),
        (PerFedAvg(0.2), 0.1, 1.0),
        (DiffusionMAML(0.2, graph="complete"), 0.1, 1.0),
        (PerFedAvg(0.2, first_order=True), 0.1, 0.7),
    ],
)
def test_the_limits_of_four_agents(cooperation, lr, limit):
    result = train_four_agents(lr, cooperation=cooperation, steps=1500)
    np.testing.assert_allclose(result.weights, limit, rtol=0, atol=5e-7)


def test_meta_learning_is_measured_after_each_agents_own_step():
    result = train_four_agents(0.1, cooperation=PerFedAvg(0.2), steps=1500, metrics=None)
    risks = CURVATURES / 2 * ((1 - 0.2 * CURVATURES) * (1 - CENTRES)) ** 2
    np.testing.assert_allclose(result.agents["local_risk"], risks)
    assert result.summary["final"]["local_risk"] == pytest.approx(risks.mean())


def test_scaffold_reaches_the_pooled_optimum_of_unequal_agents(libsvm):
    rows = LibSVM(libsvm / "heart_scale").source()
    owners = np.repeat(np.arange(11), [5, 10, 15, 20, 25, 25, 30, 30, 35, 35, 40])
    result = train(
        LogisticRegression(l2=0.01, bias=False),
        Arrays(rows.features, rows.targets, agent_ids=owners),
        sampler=FullBatch(),
        cooperation=SCAFFOLD(5, participation=0.4),
        steps=5000,
        metrics=["risk", "msd"],
    )
    assert result.summary["final"]["msd"] < 1e-20
    assert result.summary["final"]["risk"] == pytest.approx(0.3787752433, abs=1e-10)


def weights_by_round(agents, steps, runs, p=None, links=None, **settings):
    """The a_k as (runs, rounds, agents). Agent k's gradient is always −e_k, so a round adds them to w."""

    class Marker(LinearRegression):
        def loss(self, output, target):
            return -output.mean()

    seen = []

    class Recorder(fedsgd.training.CurveMetric):
        def measure(self, weights):
            seen.append(weights.reshape(runs, -1, agents) if len(weights) >= runs > 2 else None)
            return weights[:, 0]

    data = Arrays(np.eye(agents), np.zeros(agents), agent_ids=range(agents), weights=p or "equal")
    options = {"steps": steps, "points": steps, "runs": runs, "metrics": {"w": Recorder()}, **(links or {})}
    train(
        Marker(bias=False),
        data,
        optimizer=GradientDescent(lr=1),
        cooperation=Federated(**settings),
        **options,
    )
    return np.diff(torch.cat(seen[1:], 1).numpy(), axis=1, prepend=0)


SHARES = [0.1, 0.15, 0.2, 0.25, 0.3]
CHANCES = np.array([0.1, 0.5, 0.3, 0.2, 0.4])


def assert_mean(samples, expected):
    """Each run gives one independent value."""
    assert (abs(samples.mean(0) - expected) <= 4 * samples.std(0) / len(samples) ** 0.5 + 1e-12).all()


@pytest.mark.parametrize(
    ("settings", "chances"),
    [
        ({"selection": "weighted", "participation": 0.6}, 1 - (1 - np.array(SHARES)) ** 3),
        ({"selection": "bernoulli", "participation": CHANCES}, CHANCES),
        ({"selection": "markov", "participation": CHANCES, "persistence": 0.6}, CHANCES),
        ({"selection": "cyclic", "participation": 0.4}, 0.4),
        ({"participation": 0.4, "links": {"channel": Channel(drop=0.25)}}, 0.3),
    ],
)
def test_every_selection_is_unbiased(settings, chances):
    weights = weights_by_round(5, 10, 2000, SHARES, **settings)
    present = weights > 1e-9
    assert_mean(weights.mean(1), SHARES)
    assert_mean(present.mean(1), chances)
    if (selection := settings.get("selection")) == "weighted":
        np.testing.assert_allclose(weights.sum(2), 1)
    if selection in ("bernoulli", "markov"):
        assert_mean((present[:, :, 1] & present[:, :, 2]).mean(1), 0.5 * 0.3)
        again = CHANCES * (CHANCES + settings.get("persistence", 0) * (1 - CHANCES))
        assert_mean((present[:, 1:] & present[:, :-1]).mean(1), again)


def test_a_small_bernoulli_cohort_of_many_agents_is_binomial():
    counts = (weights_by_round(200, 1, 3000, selection="bernoulli", participation=0.02) > 0)[:, 0]
    assert_mean(counts.sum(1), 4)
    assert_mean((counts.sum(1) - 4) ** 2, 4 * 0.98)
    assert_mean(counts[:, [0, 199]], 0.02)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("method", [FedAvgM, FedAdam, SCAFFOLD])
def test_a_round_without_agents_changes_nothing(method, engine):
    settings = {"steps": 30, "points": 30, "engine": engine, "metrics": ["msd"]}
    plain, other = (
        np.diff(fit(kind(selection="bernoulli", participation=0.1), **settings).curves["msd"]) == 0
        for kind in (Federated, method)
    )
    assert 5 < plain.sum() < 25
    np.testing.assert_array_equal(other, plain)


def test_stale_agents_start_from_a_uniformly_old_model():
    # One agent with J = ½(w − 1)², so the means obey a linear recursion.
    data, means = Arrays([[1.0]], [1.0]), [0.0]
    for step in range(1, 7):
        delays = np.minimum(np.arange(3), step - 1)
        means.append(means[-1] + np.mean([0.4 * (1 - means[-1 - d]) / (1 + d) ** 0.5 for d in delays]))
    result = train(
        LinearRegression(bias=False),
        data,
        optimizer=GradientDescent(lr=0.4),
        cooperation=Federated(staleness=2, staleness_discount=0.5),
        steps=6,
        runs=4000,
    )
    assert_mean(result.weights.numpy(), means[-1])


@pytest.mark.parametrize(
    "make",
    [
        lambda: FedProx(selection="weighted", participation=0.7, local_steps=UNEQUAL, keep_state=True),
        lambda: SCAFFOLD(2, selection="markov", participation=0.5, staleness=2, staleness_discount=1),
        lambda: PerFedAvg(selection="bernoulli", participation=0.4, server_optimizer=torch.optim.Adam),
    ],
)
def test_the_engines_agree_on_random_rounds(make):
    settings = {"optimizer": partial(torch.optim.SGD, lr=0.02, momentum=0.5), "steps": 8, "runs": 2}
    first, *others = (
        fit(make(), sampler=Bernoulli(0.7, source=Shuffled(2)), engine=e, **settings) for e in ENGINES
    )
    for other in others:
        assert_same_weights(first, other)


def test_epochs_are_as_many_steps_as_read_the_rows():
    by_epochs = fit(Federated(local_epochs=1.5), sampler=Shuffled(4), steps=5)
    assert_same_weights(by_epochs, fit(Federated([2, 3, 2, 5, 3, 2]), sampler=Shuffled(4), steps=5))
    assert by_epochs.summary["updates"] == 5 * 17
    assert by_epochs.summary["costs"]["samples"] == 5 * 17 * 4
    assert "FedNova" in by_epochs.summary["notes"][0]


def test_fedsgd_is_centralised_sgd():
    first, second = (
        fit(one, sampler=MiniBatch(2), steps=50, metrics=["msd"]) for one in (FedSGD(), Centralized())
    )
    assert_same_weights(first, second)
    np.testing.assert_allclose(first.theory["msd_approximate"], second.theory["msd_approximate"])


@pytest.mark.parametrize(
    "cooperation",
    [
        FedProx(100, local_steps=5),
        FedNova([1, 50, 1, 1, 50, 1]),
        FedAvgM(local_steps=5, participation=0.5),
        Federated(5, staleness=20),
        Federated(selection="bernoulli", participation=0.05),
    ],
)
def test_the_default_step_is_safe(cooperation):
    result = fit(cooperation, lr=None, sampler=MiniBatch(), steps=3000, runs=8, metrics=["msd"])
    assert result.summary["final"]["msd"] < 0.25 * OPTIMUM @ OPTIMUM
    assert not len(result.theory.columns[1:])


def test_meta_learning_is_safe_by_default():
    settings = {"cooperation": PerFedAvg(local_steps=5), "steps": 2000, "metrics": ["local_risk"]}
    risks = train(LinearRegression(), BreastCancer(agents=10), **settings).curves["local_risk"]
    assert risks.iloc[-1] < 0.2 * risks[0]


def test_meta_learning_refuses_buffers():
    with pytest.raises(SettingError, match="cannot adapt buffers"):
        train(MLP(batch_norm=True), sampler=MiniBatch(4), cooperation=PerFedAvg())


def test_a_million_agents_keep_two_numbers_each():
    experiment = fedsgd.Experiment(
        LinearRegression(),
        optimizer=partial(torch.optim.Adam, lr=0.01),
        cooperation=Federated(2, participation=1e-4),
        metrics=[],
    )
    simulation = experiment.prepare(SyntheticLinear(20, agents=10**6))
    simulation.advance()
    assert sum(values.numel() for values in simulation.engine.memory.values()) < 2.02e6


class Fragile(LinearRegression):
    """Its gradient is NaN for a target of 7, once the output has passed ½."""

    def loss(self, output, target):
        return super().loss(output, target) + 0 * (1 - 2 * output * (target == 7)).sqrt().sum()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "settings",
    [
        lambda: {"cooperation": Centralized()},
        lambda: {"cooperation": Alone()},
        lambda: {"cooperation": Federated()},
        lambda: {"cooperation": Diffusion("complete")},
        lambda: {"cooperation": Centralized(), "fusion": fedsgd.links.Median()},
    ],
)
def test_a_nan_is_reported_with_its_agent_and_step(settings, engine):
    settings, data = settings(), Arrays(np.ones((4, 1)), [1.0, 1, 7, 1], agent_ids=range(4))
    goal = 7 if isinstance(settings["cooperation"], Alone) else 1 if "fusion" in settings else 2.5
    step = 1 + next(t for t in count() if goal * (1 - 0.95**t) > 0.5)
    with pytest.raises(fedsgd.DivergenceError, match=f"at step {step}: agent 2 gave NaN") as caught:
        train(Fragile(bias=False), data, optimizer=GradientDescent(lr=0.05), engine=engine, **settings)
    assert (caught.value.step, caught.value.agent) == (step, 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Federated([1, 2]), "local_steps lists 2 numbers, for 6 agents"),
        (lambda: Federated([1, 0, 1, 1, 1, 1]), "local_steps must be a whole number of at least 1"),
        (lambda: Federated(3, local_epochs=1), "takes the place of local_steps"),
        (lambda: Federated(participation=[0.5] * 6), "list only for selection bernoulli or markov"),
        (lambda: Federated(persistence=0.5), "only for selection markov"),
        (lambda: Federated(staleness_discount=1), "needs a staleness"),
        (lambda: Federated(server_lr=2, server_optimizer=torch.optim.Adam), "own lr"),
        (lambda: Federated(server_optimizer=GradientDescent), "needs an lr"),
        (lambda: FedAdam(server_optimizer=torch.optim.Adam), "has its own server_optimizer"),
        (lambda: FedSGD(local_steps=2), "one local step"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(make, message):
    with pytest.raises(SettingError, match=message):
        fit(make())


def test_shuffled_reads_each_row_once_an_epoch_in_a_uniform_order():
    epochs = np.array(list(Shuffled(2400).over(4, batches=10))).reshape(-1, 4)
    assert (np.sort(epochs) == np.arange(4)).all()
    counts = np.unique(epochs, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert ((counts - 250) ** 2 / 250).sum() < 52  # χ² of 23 degrees of freedom, at 0.05%.
    assert sorted(next(iter(Shuffled(SIZES.sum() + 963).over(1003)))) == list(range(1003))


@pytest.mark.parametrize("batch_size", [1, 3, 16, 20])
def test_the_shuffled_order_does_not_depend_on_the_batch_size(batch_size):
    batches = Shuffled(batch_size).over(7, batches=240 // batch_size)
    assert [row for batch in batches for row in batch] == next(iter(Shuffled(240).over(7)))


def test_one_agent_that_shuffles_ahead_trains_alike_on_every_engine():
    data = SyntheticLinear(3, rows=11)
    fused, *others = (train(data=data, sampler=Shuffled(3), steps=45, runs=2, engine=e) for e in ENGINES)
    for result in others:
        assert_same_weights(fused, result)
