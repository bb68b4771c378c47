"""What both sides of the stream benchmarks share."""

import numpy as np

LR = 0.002


def wave(length: int) -> np.ndarray:
    return np.sin(0.3 * np.arange(length)) + 0.5 * np.random.default_rng(0).normal(size=length)


def delays(features: int) -> np.ndarray:
    """A dense matrix whose eigenvalues all have the size 0.7."""
    return 0.7 * np.linalg.qr(np.random.default_rng(0).normal(size=(features, features)))[0]


def preferences(items: int) -> list[tuple[int, int]]:
    """Each item comes before those at least three places after it. It takes six to name them all."""
    return [(a, b) for a in range(items) for b in range(a + 3, items)]
