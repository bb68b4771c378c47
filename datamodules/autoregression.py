"""Features that follow a vector autoregression."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from scipy.linalg import solve_discrete_lyapunov
from torch import Tensor

from fedsgd import checks
from fedsgd.chains import Mixing
from fedsgd.data import AgentData, Dependent, Endless
from fedsgd.data.gaussian import Colouring
from fedsgd.data.sources import Batch
from fedsgd.engines import Draw, loop
from fedsgd.engines.randomness import setup_generator
from fedsgd.errors import SettingError


def _laplace(uniform: Tensor) -> Tensor:
    """Of variance 1, from values in [0, 1)."""
    centred = uniform - 0.5 + 2.0**-54
    return -centred.sign() * (1 - 2 * centred.abs()).log() / math.sqrt(2)


def _forgetting_time(matrices: np.ndarray) -> Mixing:
    """The steps after which nothing of the state is left, or else about those that leave a quarter."""
    powers = range(1, matrices.shape[-1] + 1)
    place = bisect_left(powers, True, key=lambda power: not np.linalg.matrix_power(matrices, power).any())
    if place < len(powers) and abs(np.linalg.matrix_power(matrices, place)).max() > 1e-200:  # No underflow.
        return Mixing.exactly_after(powers[place])
    steps = 1
    while np.linalg.norm(np.linalg.matrix_power(matrices, steps), 2, axis=(1, 2)).max() > 0.25:
        steps += 1 + steps // 16
    return Mixing(np.array([steps]), np.array([0.25]))


class Autoregression(AgentData):
    """Features that follow h ← A·h + z, with Gaussian z, and targets y = hᵀw° + v.

    Args:
        features: How many. By default as many as the other settings imply, or else 10.
        matrix: A, as a number, a diagonal, a matrix, or a list with a matrix for each agent.
        covariance: Of z: a number, the diagonal, or a matrix.
        truth: The true weights w°. By default a random unit vector.
        noise_variance: The variance of v.
        noise: The law of v.
        from_zero: Whether h starts at 0, rather than from its stationary law.
        restart: Run this many steps from 0 for each sample, and keep only the last.
    """

    def __init__(
        self,
        features: int | None = None,
        matrix: Any = 0.9,
        covariance: Any = 1.0,
        truth: Sequence[float] | None = None,
        noise_variance: float = 0.01,
        noise: Literal["gaussian", "laplace"] = "gaussian",
        from_zero: bool = False,
        restart: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.features = None if features is None else checks.count("data.features", features)
        self.matrix, self.covariance, self.truth = matrix, covariance, truth
        self.noise_variance = checks.non_negative("data.noise_variance", noise_variance)
        self.noise = checks.choice("data.noise", noise, ("gaussian", "laplace"))
        self.from_zero = checks.switch("data.from_zero", from_zero)
        self.restart = None if restart is None else checks.count("data.restart", restart)

    def _arrays(self, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A as it was given, a root of z's covariance with no needless columns, and w°."""
        matrix, covariance = (
            checks.numbers(f"data.{name}", getattr(self, name)) for name in ("matrix", "covariance")
        )
        truth = None if self.truth is None else checks.vector("data.truth", self.truth)
        widths = {*matrix.shape[-2:], *covariance.shape, *np.shape(truth), self.features or 0} - {0}  # type: ignore[arg-type]
        if len(widths) > 1 or matrix.ndim > 3:
            raise SettingError(
                f"data.features, matrix, covariance and truth imply different widths: {widths}"
            )
        width = next(iter(widths), 10)
        checks.fits_in_memory(f"A covariance of {width:,} features", 80 * width**2, "Lower data.features.")
        root = Colouring("data.covariance", covariance)(torch.eye(width, dtype=torch.float64)).numpy()
        direction = setup_generator(seed, "truth").normal(size=width)
        return matrix, root[root.any(1)], direction / np.linalg.norm(direction) if truth is None else truth

    def create(self, agents: int | None, seed: int) -> Dependent:
        given, root, truth = self._arrays(seed)
        width, deviation = len(truth), math.sqrt(self.noise_variance)
        matrices = given.reshape(-1, width, width) if given.ndim > 1 else (given * np.eye(width))[None]
        if len(matrices) > 1 and agents not in (None, len(matrices)):
            raise SettingError(f"data.matrix lists {len(matrices)} matrices, but there are {agents} agents")
        if (radius := abs(np.linalg.eigvals(matrices)).max()) >= 1 - 1e-12:
            raise SettingError(
                f"data.matrix has an eigenvalue of size {radius:.6g}, and is stationary only below 1"
            )
        settled = [solve_discrete_lyapunov(matrix, root.T @ root) for matrix in matrices]
        identity, is_laplace = torch.eye(width, dtype=torch.float64), self.noise == "laplace"
        roots = torch.stack([Colouring("data.matrix", (x + x.T) / 2)(identity) for x in settled])
        moves, shocks, weights = (
            torch.tensor(x) for x in (matrices if given.ndim > 1 else given, root, truth)
        )
        scales = shocks.diagonal().clone() if np.array_equal(root, np.diag(root.diagonal())) else None
        restart, from_zero, are_alike = self.restart, self.from_zero, len(matrices) == 1

        def move(h: Tensor, agent: Tensor, draw: Draw) -> Tensor:
            z = draw.normal(len(shocks))
            kept = moves * h if moves.dim() < 2 else moves[0 if are_alike else agent] @ h
            return kept + (z @ shocks if scales is None else z * scales)

        def start(agent: Tensor, draw: Draw) -> Tensor:
            return (
                torch.zeros_like(weights)
                if from_zero
                else draw.normal(width) @ roots[0 if are_alike else agent]
            )

        def advance(h: Tensor, agent: Tensor, w: Tensor, draw: Draw) -> tuple[Tensor, Batch]:
            if restart:
                h = loop(restart, lambda turn, h: move(h, agent, draw.at(turn)), torch.zeros_like(h))
            else:
                h = move(h, agent, draw)
            noise = _laplace(draw.uniform()) if is_laplace else draw.normal()
            return h, (h[None], (h @ weights + deviation * noise)[None])

        def stationary(agent: Tensor, z: Tensor) -> Batch:
            features = torch.empty_like(z[:, :-1])
            for one in agent.unique():
                features[agent == one] = z[agent == one, :-1] @ roots[one]
            noise = _laplace(torch.special.ndtr(z[:, -1])) if is_laplace else z[:, -1]
            return features, features @ weights + deviation * noise

        return Dependent(
            agents or len(matrices),
            start,
            advance,
            Endless(len(matrices), width + 1, stationary, alike=are_alike),
            mixing=partial(Mixing.exactly_after, 1) if restart else partial(_forgetting_time, matrices),
            cost=restart or 1,
        )


class SystemIdentification(AgentData):
    """A benchmark for `RobustRegression`: one shock a step runs down a chain of delays, from rest.

    Each delay keeps a random share, from 0.8 to 0.99. The noise is Laplace, with variance 1.

    Args:
        features: The number of delays, after which the stream has wholly forgotten its past.
        radius: The norm of the true weights, whose direction is random.
        restart: Run this many steps from rest for each sample, as multiple-replication SGD does.
    """

    def __init__(
        self, features: int = 50, radius: float = 5.0, restart: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.features, self.radius = (
            checks.count("data.features", features),
            checks.positive("data.radius", radius),
        )
        self.restart = restart

    def create(self, agents: int | None, seed: int) -> Dependent:
        random = setup_generator(seed, "truth")
        direction = random.normal(size=self.features)
        return Autoregression(
            matrix=np.diag(random.uniform(0.8, 0.99, self.features - 1), -1),
            covariance=np.eye(self.features)[0],
            truth=(self.radius * direction / np.linalg.norm(direction)).tolist(),
            noise_variance=1.0,
            noise="laplace",
            from_zero=True,
            restart=self.restart,
        ).create(agents, seed)
