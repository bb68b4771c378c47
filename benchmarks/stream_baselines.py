"""SGD on each dependent stream, as an expert would write it in JAX, by the conventions of `baselines`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import random

from benchmarks.baselines import Array, Workload, curve, indices, logistic_gradient, over_runs
from benchmarks.problems import LR, delays, preferences, table, wave


def _on_rows(
    start: Callable, move: Callable, draw: Callable, features: int, rows: int, steps: int, runs: int
) -> Workload:
    """Logistic SGD on the row that a chain is at."""

    def run(key: Array, h: Array, y: Array, truth: Array) -> Array:
        def step(state: tuple[Array, Array], drawn: Array) -> tuple[Array, Array]:
            w, at = state
            row = jnp.minimum(at, rows - 1).astype(jnp.int32)
            return w - LR * logistic_gradient(w, h[row], y[row]), move(at, drawn)

        first, key = random.split(key)
        state = jnp.zeros(features), start(first)
        return curve(step, state, draw, lambda state: ((state[0] - truth) ** 2).sum(), steps, key)

    return over_runs(run, runs), table(rows, features), steps * runs


def queue(features: int = 20, rows: int = 50, steps: int = 1_000_000, runs: int = 1) -> Workload:
    def draw(key: Array, count: int) -> Array:
        chance = random.uniform(key, (count,), jnp.float32)
        return (chance < 0.3).astype(jnp.int32) - (chance > 0.7)

    def move(at: Array, change: Array) -> Array:
        return jnp.clip(at + change, 0, rows - 1)

    return _on_rows(lambda key: indices(key, (), rows), move, draw, features, rows, steps, runs)


def sticky(features: int = 20, rows: int = 1000, steps: int = 1_000_000, runs: int = 1) -> Workload:
    def draw(key: Array, count: int) -> Array:
        stays, jumps = random.split(key)
        return jnp.where(
            random.uniform(stays, (count,), jnp.float32) < 0.25**0.1, -1, indices(jumps, (count,), rows)
        )

    def move(at: Array, jump: Array) -> Array:
        return jnp.where(jump < 0, at, jump)

    return _on_rows(lambda key: indices(key, (), rows), move, draw, features, rows, steps, runs)


def age(features: int = 20, rows: int = 50, steps: int = 1_000_000, runs: int = 1) -> Workload:
    def draw(key: Array, count: int) -> Array:  # Taking the root here keeps the power out of the scan.
        return random.uniform(key, (count,)) ** (1 / 2.5)

    def move(at: Array, root: Array) -> Array:
        return jnp.where(root * (at + 2) < at + 1, at + 1, 0)

    return _on_rows(lambda key: jnp.int64(0), move, draw, features, rows, steps, runs)


def series(features: int = 20, rows: int = 10_007, steps: int = 1_000_000, runs: int = 1) -> Workload:
    """LMS on the lagged values of a series, in order."""

    def run(key: Array, h: Array, y: Array) -> Array:
        def step(state: tuple[Array, Array], _: Array) -> tuple[Array, Array]:
            w, row = state
            return w + LR * (y[row] - (h[row] * w).sum()) * h[row], jnp.where(row == rows - 1, 0, row + 1)

        state = jnp.zeros(features), jnp.int32(0)
        return curve(
            step,
            state,
            lambda key, count: jnp.zeros(count, bool),
            lambda state: (state[0] ** 2).sum(),
            steps,
            key,
        )

    values = wave(rows + features)
    windows = np.lib.stride_tricks.sliding_window_view(values[:-1], features)[:, ::-1].copy()
    return over_runs(run, runs), (windows, values[features:]), steps * runs


def _on_process(
    move: Callable, data: tuple[np.ndarray, ...], features: int, steps: int, runs: int
) -> Workload:
    """LMS on features that a process moves, with a fresh normal value for each and one for the target."""

    def run(key: Array, truth: Array, *rest: Array) -> Array:
        def step(state: tuple[Array, Array], z: Array) -> tuple[Array, Array]:
            w, h = state[0], move(state[1], z[:-1], *rest)
            return w + LR * ((h * (truth - w)).sum() + 0.1 * z[-1]) * h, h

        def draw(key: Array, count: int) -> Array:
            return random.normal(key, (count, features + 1))

        state = jnp.zeros(features), jnp.zeros(features)
        return curve(step, state, draw, lambda state: ((state[0] - truth) ** 2).sum(), steps, key)

    return over_runs(run, runs), (table(1, features)[2], *data), steps * runs


def autoregression(features: int = 20, steps: int = 200_000, runs: int = 1) -> Workload:
    return _on_process(lambda h, z, matrix: matrix @ h + z, (delays(features),), features, steps, runs)


def process(features: int = 20, steps: int = 200_000, runs: int = 1) -> Workload:
    """A user's own process, which is not linear."""
    return _on_process(lambda h, z: jnp.tanh(h) + z, (), features, steps, runs)


def ranking(features: int = 12, steps: int = 100_000, runs: int = 1) -> Workload:
    """SGD on the rankings of `features` items. A dense matrix of pairs spares a scatter."""
    items, before = features, np.zeros((features, features), bool)
    before[tuple(np.transpose(preferences(items)))] = True

    def run(key: Array, before: Array) -> Array:
        def step(state: tuple[Array, Array, Array], choice: Array) -> tuple[Array, Array, Array]:
            w, order, places = state
            place = choice >> 1
            first, second = order[place], order[place + 1]
            swaps = (choice & 1).astype(bool) & ~before[first, second]
            numbers = jnp.arange(items)
            order = jnp.where(
                swaps & (numbers == place), second, jnp.where(swaps & (numbers == place + 1), first, order)
            )
            places = places + swaps * ((numbers == first).astype(int) - (numbers == second))
            pulls = jnp.where(places[:, None] < places, jax.nn.sigmoid(w - w[:, None]), 0)
            gradient = (pulls.sum(0) - pulls.sum(1)) * (2 / (items * (items - 1))) + 0.01 * w
            return w - 10 * LR * gradient, order, places

        def draw(key: Array, count: int) -> Array:
            return indices(key, (count,), 2 * (items - 1))

        state = jnp.zeros(items), jnp.arange(items), jnp.arange(items)
        return curve(step, state, draw, lambda state: (state[0] ** 2).sum(), steps, key)

    return over_runs(run, runs), (before,), steps * runs


WORKLOADS = {w.__name__: w for w in (queue, sticky, age, series, autoregression, process, ranking)}
