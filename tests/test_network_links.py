import networkx as nx
import numpy as np
import pytest
from helpers import assert_same_weights
from quadratics import AGENTS, ENGINES, HESSIANS, LR, OPTIMUM, SIZE, P, assert_follows, fit, gradients
from test_links import assert_mean, top

from fedsgd import SettingError
from fedsgd.cooperation import (
    EXTRA,
    AugDGM,
    Diffusion,
    DiffusionMAML,
    DIGing,
    ExactDiffusion,
    Gossip,
    MultitaskDiffusion,
    PushSum,
)
from fedsgd.cooperation.network import NetworkMethod
from fedsgd.engines import loop
from fedsgd.links import QSGD, Channel, Krum, Median, PerAgent, RandK, SignFlip, TopK, TrimmedMean

GRAPH = nx.Graph([(0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (5, 0), (0, 3), (0, 2)])
LINKS = nx.to_numpy_array(GRAPH, nodelist=range(AGENTS))
W = LINKS / (1 + np.maximum.outer(LINKS.sum(1), LINKS.sum(1)))
W += np.diag(1 - W.sum(1))
VALUES = np.random.default_rng(0).normal(size=(AGENTS, SIZE))


def diffusion(combine, slopes=gradients):
    w = np.zeros((AGENTS, SIZE))
    while True:
        yield (w := combine(w - LR * AGENTS * P[:, None] * slopes(w)))


def choco():
    copies = np.zeros((AGENTS, SIZE))

    def combine(psi):
        copies[:] += top(psi - copies)
        return psi + 0.4 * (W @ copies - copies)

    return diffusion(combine)


def medians(psi):
    sent = psi * [[1], [1], [-2], [1], [1], [1]]
    return np.array([np.median([psi[k], *sent[LINKS[k] > 0]], axis=0) for k in range(AGENTS)])


def meta(w):
    outer = gradients(w - 0.2 * gradients(w))
    return outer - 0.2 * np.einsum("kij,kj->ki", HESSIANS, outer)


CASES = {
    "CHOCO": lambda: (Diffusion(GRAPH), {"compression": TopK(2, consensus_step=0.4)}, choco()),
    "nothing left out": lambda: (Diffusion(GRAPH), {"compression": TopK(4)}, diffusion(W.dot)),
    "median": lambda: (
        Diffusion(GRAPH),
        {"attack": SignFlip([2], 2), "fusion": Median()},
        diffusion(medians),
    ),
    "MAML": lambda: (DiffusionMAML(0.2, graph=GRAPH), {}, diffusion(W.dot, meta)),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", CASES)
def test_each_link_on_a_graph_follows_its_formula(name, engine):
    cooperation, parts, reference = CASES[name]()
    assert_follows(reference, cooperation, engine, steps=4, **parts)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (DIGing("matchings"), {"channel": Channel(0.3, 0.01)}),
        lambda: (AugDGM(GRAPH), {"compression": QSGD(2), "attack": SignFlip(1, 0.5)}),
        lambda: (Diffusion(GRAPH), {"channel": Channel(0.3, 0.01), "fusion": TrimmedMean(1)}),
    ],
)
def test_the_engines_agree_on_a_graph_with_links(make):
    first, *others = (fit(make()[0], engine=engine, steps=4, runs=2, **make()[1]) for engine in ENGINES)
    for other in others:
        assert_same_weights(first, other)


@pytest.mark.parametrize(
    "parts", [{"channel": Channel(0.5)}, {"compression": RandK(1)}, {"compression": TopK(1)}]
)
def test_lost_and_compressed_gossip_keeps_the_mean_and_reaches_it(parts):
    early, late = (fit(Gossip(GRAPH, values=VALUES), steps=steps, **parts).weights[0] for steps in (3, 3000))
    np.testing.assert_allclose(early.mean(0), P @ VALUES, atol=1e-14)
    np.testing.assert_allclose(late, np.tile(P @ VALUES, (AGENTS, 1)), atol=1e-12)


def test_loss_and_noise_on_a_graph_have_their_laws():
    def one_step(channel):
        method = Gossip(GRAPH, values=VALUES, reweight=False)
        return fit(method, channel=channel, steps=1, runs=4000).weights.numpy()

    assert_mean(one_step(Channel(drop=0.3)), 0.7 * W @ VALUES + 0.3 * VALUES)
    errors = one_step(Channel(noise=0.5)) - W @ VALUES
    assert_mean((errors**2).mean(2), 0.25 * ((W * LINKS) ** 2).sum(1))


@pytest.mark.parametrize(
    ("method", "parts"),
    [
        (AugDGM, {"compression": TopK(1)}),
        (DIGing, {"channel": Channel(0.3)}),
        (ExactDiffusion, {"channel": Channel(0.3)}),
    ],
)
def test_exact_methods_stay_exact_over_poor_links(method, parts):
    result = fit(method(GRAPH), lr=None, steps=60_000, **parts)
    np.testing.assert_allclose(result.weights[0], np.tile(OPTIMUM, (AGENTS, 1)), atol=1e-10)


def test_compressed_traffic_on_a_graph_is_counted():
    costs = fit(DIGing(GRAPH), compression=RandK(1), steps=1, engine="eager").summary["costs"]
    assert (costs["messages"], costs["scalars"], costs["bits"]) == (32, 32, 32 * 64)


def test_push_sum_sends_one_message_on_each_link():
    costs = fit(PushSum(GRAPH), steps=1, engine="eager").summary["costs"]
    assert (costs["messages"], costs["scalars"]) == (16, 16 * (SIZE + 1))


class MixesInALoop(NetworkMethod):
    def step(self, w, state):
        return loop(2, lambda _, x: self.mix(x), self.adapt(w)), state


@pytest.mark.parametrize(
    ("cooperation", "parts", "message"),
    [
        (Diffusion(), {"privacy": PerAgent()}, "privacy cannot be used with Diffusion"),
        (Diffusion(), {"fusion": Krum(1)}, "needs 5 messages, but an agent with its neighbours has 3"),
        (Diffusion(), {"compression": TopK(1), "channel": Channel(0.1)}, "the same copy"),
        (Diffusion(), {"compression": TopK(1, feedback="none")}, "CHOCO"),
        (Diffusion("matchings"), {"compression": TopK(1)}, "varies in time"),
        (EXTRA(), {"compression": TopK(1)}, "diverge"),
        (DIGing(), {"fusion": Median()}, "keeps a sum"),
        (DIGing("exponential"), {"channel": Channel(0.1)}, "directed"),
        (PushSum(), {"channel": Channel(0.1)}, "exactly what is sent"),
        (MultitaskDiffusion(), {"channel": Channel(0.1)}, "takes only attack, channel.noise"),
        (MixesInALoop(), {"channel": Channel(0.1)}, "A Python for loop serves"),
    ],
)
def test_links_that_a_network_method_cannot_bear_are_refused(cooperation, parts, message):
    with pytest.raises(SettingError, match=message):
        fit(cooperation, steps=2, **parts)
