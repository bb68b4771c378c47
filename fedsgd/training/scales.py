"""How a metric is shown, alike in figures and in TensorBoard."""

from typing import Any

import numpy as np


def is_error(metric: str) -> bool:
    """Whether it falls towards zero, and so wants a logarithmic axis."""
    return metric.endswith(("excess_risk", "msd", "disagreement"))


def band_of(mean: Any, stderr: Any, *, is_logarithmic: bool) -> tuple[Any, Any]:
    """Two standard errors to either side. A logarithmic axis has no place for a band that reaches zero."""
    low = mean - 2 * stderr
    return np.maximum(low, mean / 10) if is_logarithmic else low, mean + 2 * stderr
