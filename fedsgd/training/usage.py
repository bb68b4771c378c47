"""The sizes of a problem's samples, batches and weights."""

import numpy as np

from fedsgd.cooperation import Usage
from fedsgd.data import Rows
from fedsgd.data.sources import ENDLESS_ROWS
from fedsgd.samplers import Sampler
from fedsgd.theory.problem import Problem


def _batches(sampler: Sampler, rows: np.ndarray | None, agents: int) -> np.ndarray:
    sizes, places = np.unique(np.full(agents, ENDLESS_ROWS) if rows is None else rows, return_inverse=True)
    counts = [sampler.samples_per_update(size) for size in sizes[[0, -1]].tolist()]
    # A batch that is no larger for the largest agent than for the smallest is the same for all.
    if counts[0] == counts[1] or np.isnan(counts).any():
        return np.full(agents, np.mean(counts))
    return np.array([sampler.samples_per_update(size) for size in sizes.tolist()])[places]


def usage_of(problem: Problem, sampler: Sampler, *, counted: bool) -> Usage:
    """Unless `counted`, the sampler is not tried out, and the batches are 0."""
    source = problem.source
    example, rows = source.examples(), source.sizes.numpy() if isinstance(source, Rows) else None
    batches = _batches(sampler, rows, source.agents) if counted else np.zeros(source.agents)
    return Usage(
        weights=problem.model.size,
        sample_scalars=example.features[0].numel() + example.targets[0].numel(),
        batches=batches * getattr(source, "cost", 1),
        rows=rows,
    )
