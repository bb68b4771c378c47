"""The settings of a training that belong to no part."""

from dataclasses import dataclass
from typing import Any, Literal

from fedsgd import checks
from fedsgd.errors import SettingError

MAX_POINTS = 100_000


@dataclass(kw_only=True)
class RunSettings:
    """
    Args:
        steps: Steps of each run: rounds for Federated, hops for TokenWalk.
        runs: Monte-Carlo repeats on the same problem.
        seed: Fixes the problem and every draw.
        points: How many evenly spaced steps are logged, besides step 0.
        engine: auto takes the one that should be fastest, of those that run the step faithfully.
        device: auto takes a GPU, if there is one and the job is large enough to finish sooner there.
        dtype: By default the model's own.
        metrics: A list of standard metrics' names, or of (name, metric) pairs. By default all that apply.
    """

    steps: int = 1000
    runs: int = 1
    seed: int = 0
    points: int = 100
    engine: Literal["auto", "fused", "batched", "eager"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Any = None
    metrics: Any = None

    def __post_init__(self) -> None:
        for name in ("steps", "runs", "points", "seed"):
            setattr(self, name, checks.count(name, getattr(self, name), least=int(name != "seed")))
        if min(self.points, self.steps) > MAX_POINTS:
            raise SettingError(f"points must be at most {MAX_POINTS:,}, got {self.points:,}")
        checks.choice("engine", self.engine, ("auto", "fused", "batched", "eager"))
        checks.choice("device", self.device, ("auto", "cpu", "cuda"))
        if self.engine == "eager" and self.device == "cuda":
            raise SettingError("The eager engine runs on the CPU; leave out either engine or device")
        if self.dtype is not None:
            self.dtype = checks.choice(
                "dtype", str(self.dtype).removeprefix("torch."), ("float32", "float64")
            )
        if isinstance(self.metrics, str):
            self.metrics = self.metrics.split(",")
