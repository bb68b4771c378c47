import random

import numpy as np
import pytest
import torch
from helpers import run_on, train
from scipy import stats

from fedsgd.cooperation import Federated
from fedsgd.engines import draw, each
from fedsgd.engines.randomness import splitmix
from fedsgd.samplers import Bernoulli

# The first outputs of SplitMix64 from the seed 1234567, as its reference implementation gives them.
PUBLISHED = [
    6457827717110365317,
    3203168211198807973,
    9817491932198370423,
    4593380528125082431,
    16408922859458223821,
]


def test_the_generator_is_splitmix64():
    compiled = run_on("fused", splitmix, torch.tensor(1234567), torch.arange(5))[0]
    for words in (
        [splitmix(1234567, n) for n in range(5)],
        splitmix(1234567, torch.arange(5)).tolist(),
        compiled.tolist(),
    ):
        assert [word % 2**64 for word in words] == PUBLISHED


def sample(method, *arguments):
    """Over neighbouring runs, agents, counters and calls, where a weak hash would show."""

    def one(agent, counter):
        source = draw("test", agent, counter)
        return torch.stack([getattr(source, method)(*arguments, 4) for _ in range(2)])

    return run_on("fused", lambda: each(30, lambda k: each(30, lambda t: one(k, t))), runs=30).numpy()


@pytest.mark.parametrize(("method", "law"), [("uniform", stats.uniform), ("normal", stats.norm)])
def test_real_draws_follow_their_law_and_are_uncorrelated(method, law):
    values = sample(method)
    assert stats.kstest(values.ravel(), law.cdf).pvalue > 1e-3
    centred = (values - law.mean()) / law.std()
    for axis in range(values.ndim):
        products = np.delete(centred, 0, axis) * np.delete(centred, -1, axis)
        assert abs(products.mean()) < 4 / products.size**0.5


def test_integers_are_uniform():
    assert stats.chisquare(np.bincount(sample("integers", 7).ravel(), minlength=7)).pvalue > 1e-3
    assert stats.kstest(sample("integers", 2**31).ravel() / 2**31, "uniform").pvalue > 1e-3


SETTINGS = {"sampler": Bernoulli(0.7, 2), "cooperation": Federated(2, 0.7), "steps": 300, "engine": "fused"}


def test_a_run_is_the_same_whatever_surrounds_it():
    few = train(runs=3, points=1, **SETTINGS).weights
    torch.set_num_threads(2)
    try:
        many = train(runs=21, points=77, **SETTINGS).weights
    finally:
        torch.set_num_threads(1)
    assert torch.equal(few, many[:3])
    assert len(many.unique(dim=0)) == 21
    assert not torch.equal(few, train(runs=3, seed=1, **SETTINGS).weights)


def test_runs_side_by_side_equal_runs_alone():
    alone, together = (
        train(data=None, cooperation=Federated(1, 0.3), runs=runs, steps=200).weights for runs in (1, 11)
    )
    assert torch.equal(alone, together[:1])


@pytest.mark.parametrize("engine", ["eager", "fused"])
def test_global_generators_are_left_alone(engine):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    train(steps=5, engine=engine, metrics=None)
    assert states() == before
