"""The arguments of a training."""

from dataclasses import dataclass, field
from typing import Any

from fedsgd import links, samplers
from fedsgd.cooperation import Centralized, Cooperation
from fedsgd.data import AgentData
from fedsgd.errors import SettingError
from fedsgd.objective import Loss
from fedsgd.optim import GradientDescent
from fedsgd.parts import LINKS, base_of
from fedsgd.samplers import MiniBatch, Sampler
from fedsgd.settings import RunSettings
from fedsgd.theory.problem import Model
from fedsgd.training.schedule import SchedulerFactory


@dataclass
class Recipe(RunSettings):
    """The parts of a training apart from its data, and the settings of `RunSettings`.

    Args:
        model: An nn.Module, which is copied and left as it is. Or a callable that makes one, and
            is given `features` and `classes` if it takes them.
        sampler: Which samples an agent sees. By default one random row an update, or the next of a series.
        optimizer: An optimizer class, a callable that makes one from parameters, or an optimizer
            built on the model's parameters.
        cooperation: Who exchanges what. By default `Centralized`.
        scheduler: A callable that makes a torch LR scheduler from an optimizer.
        loss: `loss(output, target)`, a mean over the batch. By default the model's own method.
        attack: Byzantine agents. It and the next four are parts from `fedsgd.links`, and none by default.
        compression: Shorter messages.
        channel: Lost or noisy messages.
        privacy: Clipping and noise.
        fusion: A robust rule in place of the weighted sum.
    """

    model: Model
    sampler: Sampler = None  # type: ignore[assignment]
    optimizer: Any = GradientDescent
    cooperation: Cooperation = field(default_factory=Centralized)
    scheduler: SchedulerFactory | None = None
    loss: Loss | None = None
    attack: links.Attack | None = None
    compression: links.Compression | None = None
    channel: links.Channel | None = None
    privacy: links.Privacy | None = None
    fusion: links.Fusion | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        #: The step size of a run that is resumed. The default one depends on `steps`, which may have grown.
        self.earlier_lr: float | None = None
        self._data_picks_sampler, self.sampler = (
            self.sampler is None,
            MiniBatch() if self.sampler is None else self.sampler,
        )
        for name in ("sampler", "cooperation", *(name for name in LINKS if getattr(self, name) is not None)):
            if not isinstance(part := getattr(self, name), kind := base_of(name)):
                raise SettingError(f"{name} must be an instance of fedsgd's {kind.__name__}, got {part!r}")
        if self.privacy and not isinstance(self.privacy, links.PerSample | links.PerAgent):
            raise SettingError("privacy must be PerSample or PerAgent")
        if not callable(self.model):
            raise SettingError(f"model must be a torch.nn.Module, got {self.model!r}")

    def fit_to(self, data: AgentData) -> None:
        if self._data_picks_sampler:
            self.sampler = getattr(samplers, getattr(data, "default_sampler", "MiniBatch"))()
