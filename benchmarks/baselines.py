"""The benchmark workloads as an expert would write them by hand in JAX (jit + scan + vmap).

An update is one gradient step of one agent in one run.
Drawing the samples and recording POINTS points of the curve are inside the timed region.
On a CPU, `montecarlo` is timed in NumPy too, whose Gaussians are cheaper, and the faster counts.
"""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

from benchmarks.problems import lms_step, table

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_default_matmul_precision", "highest")
POINTS = 100

Array = Any
# A function of a key and the data, the data, and the number of updates that one call makes.
Workload = tuple[Callable, tuple[np.ndarray, ...], int]


def curve(step: Callable, state: Any, draw: Callable, metric: Callable, steps: int, key: Array) -> Array:
    """Draw each block's randomness in one call, which is faster than a key split per step."""
    if steps % POINTS:
        raise ValueError(f"steps must be a multiple of {POINTS}, got {steps}")

    def block(state: Any, key: Array) -> Any:
        state, _ = lax.scan(lambda s, d: (step(s, d), None), state, draw(key, steps // POINTS))
        return state, metric(state)

    return lax.scan(block, state, random.split(key, POINTS))[1]


def over_runs(run: Callable, runs: int) -> Callable:
    if runs == 1:
        return run
    return lambda key, *data: jax.vmap(lambda k: run(k, *data))(random.split(key, runs)).mean(0)


def indices(key: Array, shape: tuple[int, ...], count: int) -> Array:
    """Uniform integers by multiply and shift, which is faster than random.randint."""
    return (random.bits(key, shape, jnp.uint32).astype(jnp.uint64) * count >> 32).astype(jnp.int32)


def logistic_gradient(w: Array, h: Array, y: Array) -> Array:
    return 0.01 * w - (y * jax.nn.sigmoid(-y * (h * w).sum(-1)))[..., None] * h


def stream(features: int = 20, rows: int = 10_000, steps: int = 2_000_000, runs: int = 1) -> Workload:
    """Logistic SGD, batch 1, rows drawn uniformly from a table."""

    def run(key: Array, h: Array, y: Array, truth: Array) -> Array:
        step = lambda w, i: w - 0.01 * logistic_gradient(w, h[i], y[i])
        draw = lambda key, n: indices(key, (n,), rows)
        return curve(step, jnp.zeros(features), draw, lambda w: ((w - truth) ** 2).sum(), steps, key)

    return over_runs(run, runs), table(rows, features), steps * runs


def montecarlo(features: int = 10, steps: int = 5_000, runs: int = 1_000) -> Workload:
    """LMS on fresh Gaussian samples, each arriving with probability 1/2."""

    def run(key: Array, truth: Array) -> Array:
        def draw(key: Array, n: int) -> Any:
            a, b = random.split(key)
            return random.normal(a, (n, features + 1)), random.bernoulli(b, 0.5, (n,))

        def step(w: Array, drawn: Any) -> Any:
            z, arrived = drawn
            h, noise = z[:-1], 0.1 * z[-1]
            return w + lms_step(features) * 2 * arrived * ((h * (truth - w)).sum() + noise) * h

        return curve(step, jnp.zeros(features), draw, lambda w: ((w - truth) ** 2).sum(), steps, key)

    return over_runs(run, runs), table(1, features)[2:], steps * runs


def montecarlo_in_numpy(features: int = 10, steps: int = 5_000, runs: int = 1_000) -> float:
    """Seconds that `montecarlo` takes when vectorised over runs."""
    rng, truth, w = np.random.default_rng(0), table(1, features)[2], np.zeros((runs, features))
    start = time.perf_counter()
    for _ in range(steps):
        h = rng.standard_normal((runs, features))
        error = np.einsum("rm,rm->r", h, truth - w) + 0.1 * rng.standard_normal(runs)
        w += (lms_step(features) * 2 * error * (rng.random(runs) < 0.5))[:, None] * h
    return time.perf_counter() - start


def token(
    agents: int = 50, rows: int = 50, features: int = 500, steps: int = 10_000, runs: int = 50
) -> Workload:
    """Hinge loss, a lazy token walk on a ring, 1/sqrt(t) steps, a ball of radius 5, averaging."""

    def run(key: Array, h: Array, y: Array, truth: Array) -> Array:
        def draw(key: Array, n: int) -> Any:
            a, b = random.split(key)
            return (indices(a, (n,), 4) + 1) // 2 - 1, indices(b, (n,), rows)

        def step(state: Any, drawn: Any) -> Any:
            w, mean, holder, t = state
            holder = (holder + drawn[0]) % agents
            row, label = h[holder, drawn[1]], y[holder, drawn[1]]
            w = w + 0.05 / jnp.sqrt(t) * label * (label * (row * w).sum() < 1) * row
            w = w * jnp.minimum(1, 5 / jnp.sqrt((w * w).sum()))
            return w, mean + (w - mean) / t, holder, t + 1

        state = jnp.zeros(features), jnp.zeros(features), jnp.int32(0), jnp.float64(1)
        return curve(step, state, draw, lambda s: ((s[1] - truth) ** 2).sum(), steps, key)

    return over_runs(run, runs), table(agents, rows, features), steps * runs


def fedavg(
    agents: int = 1_000,
    rows: int = 50,
    features: int = 20,
    cohort: int = 100,
    local_steps: int = 10,
    steps: int = 500,
    runs: int = 10,
) -> Workload:
    """Logistic FedAvg, batch 1, a cohort drawn with replacement each round."""

    def run(key: Array, h: Array, y: Array, truth: Array) -> Array:
        def draw(key: Array, n: int) -> Any:
            a, b = random.split(key)
            return indices(a, (n, cohort), agents), indices(b, (n, local_steps, cohort), rows)

        def step(w: Array, drawn: Any) -> Any:
            k, picks = drawn
            local = lambda w, i: (w - 0.01 * logistic_gradient(w, h[k, i], y[k, i]), None)
            return lax.scan(local, jnp.tile(w, (cohort, 1)), picks)[0].mean(0)

        return curve(step, jnp.zeros(features), draw, lambda w: ((w - truth) ** 2).sum(), steps, key)

    return over_runs(run, runs), table(agents, rows, features), steps * runs * cohort * local_steps


def diffusion(
    agents: int = 100, rows: int = 50, features: int = 20, steps: int = 2_000, runs: int = 20
) -> Workload:
    """Logistic adapt-then-combine diffusion on a ring held as a general neighbour table."""
    ring = (np.arange(agents)[:, None] + np.array([-1, 0, 1])) % agents

    def run(key: Array, h: Array, y: Array, truth: Array, neighbours: Array, weights: Array) -> Array:
        k = jnp.arange(agents)

        def step(w: Array, i: Array) -> Any:
            w = w - 0.01 * logistic_gradient(w, h[k, i], y[k, i])
            return sum(weights[:, j, None] * w[neighbours[:, j]] for j in range(3))

        draw = lambda key, n: indices(key, (n, agents), rows)
        metric = lambda w: ((w - truth) ** 2).sum(-1).mean()
        return curve(step, jnp.zeros((agents, features)), draw, metric, steps, key)

    data = *table(agents, rows, features), ring, np.full(ring.shape, 1 / 3)
    return over_runs(run, runs), data, steps * runs * agents


def softmax(
    agents: int = 100,
    rows: int = 200,
    features: int = 784,
    classes: int = 10,
    batch: int = 32,
    local_steps: int = 5,
    steps: int = 100,
    runs: int = 1,
) -> Workload:
    """Softmax-regression FedAvg in float32, every agent in every round."""
    rng = np.random.default_rng(0)
    h = rng.normal(size=(agents, rows, features)).astype(np.float32)
    y = (h @ rng.normal(size=(features, classes))).argmax(-1)

    def loss(w: Array, h: Array, y: Array) -> Array:
        return -(jax.nn.log_softmax(h @ w) * jax.nn.one_hot(y, classes, dtype=h.dtype)).sum(-1).mean()

    def run(key: Array, h: Array, y: Array) -> Array:
        def agent(w: Array, h: Array, y: Array, picks: Array) -> Array:
            return lax.scan(lambda w, i: (w - 0.01 * jax.grad(loss)(w, h[i], y[i]), None), w, picks)[0]

        def step(w: Array, picks: Array) -> Any:
            if jax.default_backend() == "cpu":  # one agent at a time stays in cache
                return lax.map(lambda a: agent(w, *a), (h, y, picks)).mean(0)
            return jax.vmap(agent, (None, 0, 0, 0))(w, h, y, picks).mean(0)

        draw = lambda key, n: indices(key, (n, agents, local_steps, batch), rows)
        start = jnp.zeros((features, classes), jnp.float32)
        return curve(step, start, draw, lambda w: (w**2).sum(), steps, key)

    return over_runs(run, runs), (h, y), steps * runs * agents * local_steps


WORKLOADS: dict[str, Callable[..., Workload]] = {
    w.__name__: w for w in (stream, montecarlo, token, fedavg, diffusion, softmax)
}


def measure(workload: Callable[..., Workload], **sizes: int) -> dict[str, Any]:
    (run, data, updates), name = workload(**sizes), workload.__name__
    run, data, seconds = jax.jit(run), jax.device_put(data), []
    for seed in range(3):
        start = time.perf_counter()
        values = run(random.key(seed), *data).block_until_ready()
        seconds.append(time.perf_counter() - start)
    if name == "montecarlo" and jax.default_backend() == "cpu":
        # With few runs NumPy is far slower, so a part of the steps stands for all.
        part = min(sizes["steps"], 1000)
        seconds.append(montecarlo_in_numpy(**sizes | {"steps": part}) * sizes["steps"] / part)
    return {
        "workload": name,
        "updates": updates,
        "first_call_s": round(seconds[0], 3),
        "ns_per_update": round(min(seconds[1:]) / updates * 1e9, 3),
        "last_point": float(values[-1]),
    }
