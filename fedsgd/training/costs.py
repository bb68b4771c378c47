"""The samples that one run has used, and what its agents have sent, on average."""

import numpy as np
import pandas as pd

from fedsgd.errors import SettingError
from fedsgd.parts import is_current
from fedsgd.training.setup import Setup
from fedsgd.training.usage import usage_of

#: The columns, and what an axis calls them.
COSTS = {
    "samples": "samples used",
    "scalars": "scalars sent",
    "messages": "messages sent",
    "bits": "bits sent",
}
_COUNTERS = {
    "samples": "the sampler has no samples_per_update",
    "scalars": "the cooperation has no scalars_sent, or the compression no scalars,",
    "messages": "the cooperation has no scalars_sent",
    "bits": "the cooperation has no scalars_sent, or the compression no bits,",
}


def require_counted(column: str, table: pd.DataFrame) -> None:
    if table[column].isna().any():
        raise SettingError(f"plot.x is {column}, but {_COUNTERS[column]} of its own to count them")


def costs(setup: Setup, steps: list[int]) -> pd.DataFrame:
    """`step` and the `COSTS`. A count that a part does not give is NaN."""
    cooperation, counts = setup.recipe.cooperation, np.array(steps, dtype=float)
    # A sampler that has failed at its first batch would fail here again, and hide the first error.
    usage = usage_of(setup.problem, setup.sampler, counted=any(steps))
    is_counted = any(
        is_current(cooperation, count, after=("step", "gather", "hop"))
        for count in ("scalars_sent", "vectors_sent")
    )
    numbers = cooperation.scalars_sent(counts, usage) if is_counted else np.nan
    rates = cooperation.link.traffic(8 * setup.problem.dtype.itemsize)
    return pd.DataFrame(
        {
            "step": steps,
            "samples": cooperation.samples_used(counts, usage),
            "scalars": numbers * rates["scalars"],
            "messages": cooperation.messages_sent(counts, usage) if is_counted else np.nan,
            "bits": numbers * rates["bits"],
        }
    )
