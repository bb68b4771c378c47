"""Six unlike agents with least-squares risks, and their exact gradients in NumPy."""

import numpy as np
from helpers import train

from fedsgd.datamodules import Arrays
from fedsgd.models import LinearRegression
from fedsgd.optim import GradientDescent
from fedsgd.samplers import FullBatch

ENGINES = ["eager", "fused", "batched"]
SIZES = np.array([4, 8, 4, 12, 8, 4])
P, AGENTS, SIZE, L2, LR = SIZES / SIZES.sum(), len(SIZES), 4, 0.05, 0.05

_random = np.random.default_rng(5)
OWNERS = np.repeat(np.arange(AGENTS), SIZES)
FEATURES = _random.normal(size=(len(OWNERS), SIZE))
TARGETS = (FEATURES * (1 + _random.normal(size=(AGENTS, SIZE)))[OWNERS]).sum(1)
HESSIANS = np.stack([FEATURES[k == OWNERS].T @ FEATURES[k == OWNERS] / SIZES[k] for k in range(AGENTS)])
HESSIANS += L2 * np.eye(SIZE)
PULLS = np.stack([FEATURES[k == OWNERS].T @ TARGETS[k == OWNERS] / SIZES[k] for k in range(AGENTS)])
OPTIMUM = np.linalg.solve(np.tensordot(P, HESSIANS, 1), P @ PULLS)


def gradient(w, k):
    return HESSIANS[k] @ w - PULLS[k]


def gradients(w):
    """At one w, or at a row for each agent."""
    return np.einsum("kij,kj->ki", HESSIANS, np.broadcast_to(w, (AGENTS, SIZE))) - PULLS


def fit(cooperation, lr=LR, **settings):
    settings = {"sampler": FullBatch(), "optimizer": GradientDescent(lr=lr)} | settings
    data = Arrays(FEATURES, TARGETS, agent_ids=OWNERS)
    return train(LinearRegression(l2=L2, bias=False), data, cooperation=cooperation, **settings)


def assert_follows(reference, cooperation, engine, steps=6, **settings):
    """`reference` yields the weights after each step. A probe of them is compared at every one."""
    from fedsgd.training import MSD

    expected = np.array([np.atleast_2d(w) for w, _ in zip(reference, range(steps), strict=False)])
    probe = np.linspace(1, 2, SIZE)
    result = fit(
        cooperation, engine=engine, steps=steps, points=steps, metrics={"probe": MSD(probe)}, **settings
    )
    assert result.summary["engine"] == engine
    np.testing.assert_allclose(
        result.curves["probe"][1:], ((expected - probe) ** 2).sum(2).mean(1), rtol=1e-11
    )
    np.testing.assert_allclose(result.weights[0], expected[-1], rtol=0, atol=1e-11)
