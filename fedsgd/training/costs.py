"""The samples that one run has used and the scalars that its agents have sent, on average."""

import numpy as np
import pandas as pd

from fedsgd.cooperation import Usage
from fedsgd.data import Rows
from fedsgd.data.sources import ENDLESS_ROWS
from fedsgd.errors import SettingError
from fedsgd.parts import is_current
from fedsgd.samplers import Sampler
from fedsgd.training.setup import Setup

#: The columns, and what an axis calls them.
COSTS = {"samples": "samples used", "scalars": "scalars sent"}
_COUNTERS = {
    "samples": "the sampler has no samples_per_update",
    "scalars": "the cooperation has no scalars_sent",
}


def require_counted(column: str, table: pd.DataFrame) -> None:
    if table[column].isna().any():
        raise SettingError(f"plot.x is {column}, but {_COUNTERS[column]} of its own to count them")


def _batches(sampler: Sampler, rows: np.ndarray | None, agents: int) -> np.ndarray:
    sizes, places = np.unique(np.full(agents, ENDLESS_ROWS) if rows is None else rows, return_inverse=True)
    counts = [sampler.samples_per_update(size) for size in sizes[[0, -1]].tolist()]
    # A batch that is no larger for the largest agent than for the smallest is the same for all.
    if counts[0] == counts[1] or np.isnan(counts).any():
        return np.full(agents, np.mean(counts))
    return np.array([sampler.samples_per_update(size) for size in sizes.tolist()])[places]


def costs(setup: Setup, steps: list[int]) -> pd.DataFrame:
    """`step`, `samples` and `scalars`. A count that a part does not give is NaN."""
    source, cooperation, counts = setup.problem.source, setup.recipe.cooperation, np.array(steps, dtype=float)
    example = source.examples()
    rows = source.sizes.numpy() if isinstance(source, Rows) else None
    usage = Usage(
        weights=setup.problem.model.size,
        sample_scalars=example.features[0].numel() + example.targets[0].numel(),
        # A sampler that has failed at its first batch would fail here again, and hide the first error.
        batches=_batches(setup.recipe.sampler, rows, source.agents) * getattr(source, "cost", 1)
        if any(steps)
        else np.zeros(source.agents),
        rows=rows,
    )
    is_counted = any(
        is_current(cooperation, count, after=("step", "work", "gather", "cohort", "hop"))
        for count in ("scalars_sent", "vectors_sent")
    )
    return pd.DataFrame(
        {
            "step": steps,
            "samples": cooperation.samples_used(counts, usage),
            "scalars": cooperation.scalars_sent(counts, usage) if is_counted else np.nan,
        }
    )
