"""The data that both sides of a comparison share."""

import numpy as np

LR = 0.002


def table(*shape: int) -> tuple[np.ndarray, ...]:
    """Gaussian rows, their noisy labels ±1, and the weights behind these."""
    rng = np.random.default_rng(0)
    h, truth = rng.normal(size=shape), rng.normal(size=shape[-1]) / shape[-1] ** 0.5
    return h, np.where(h @ truth + 0.3 * rng.normal(size=shape[:-1]) > 0, 1.0, -1.0), truth


def lms_step(features: int) -> float:
    """0.005, unless that would diverge."""
    return min(0.005, 0.5 / features)


def wave(length: int) -> np.ndarray:
    return np.sin(0.3 * np.arange(length)) + 0.5 * np.random.default_rng(0).normal(size=length)


def delays(features: int) -> np.ndarray:
    """A dense matrix whose eigenvalues all have the size 0.7."""
    return 0.7 * np.linalg.qr(np.random.default_rng(0).normal(size=(features, features)))[0]


def preferences(items: int) -> list[tuple[int, int]]:
    """Each item comes before those at least three places after it. It takes six to name them all."""
    return [(a, b) for a in range(items) for b in range(a + 3, items)]
