"""Refuses models that would otherwise fail obscurely, or train on the wrong loss without a word."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedsgd.data import Rows
from fedsgd.engines.recorder import count_of_changes
from fedsgd.errors import FedSGDError, SettingError
from fedsgd.objective import FlatModel, Risk, split
from fedsgd.sparse import dense
from fedsgd.theory.forms import probes


def refuse_gradient_hooks(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise SettingError(
                f"The parameter {name} has a gradient hook, but each agent trains a copy without it. "
                "Change the gradient in the optimizer instead."
            )


def _is_mean(sample: Risk, w: Tensor) -> bool:
    together = sample.mean_loss(w)
    apart = [sample.on_rows(row[None]).mean_loss(w) for row in torch.arange(sample.rows)]
    return not together.dim() and bool(together.isclose(torch.stack(apart).mean(), rtol=1e-3, equal_nan=True))


@dataclass(frozen=True)
class Habits:
    """What a model does in training, besides giving its output."""

    name: str
    changes_buffers: bool
    #: Whether a row's output depends on the other rows of its batch.
    mixes_rows: bool
    takes_one_row: bool

    def check_batch(self, rows: float) -> None:
        if rows < 2 and not self.takes_one_row:
            raise SettingError(
                f"{self.name} needs several rows in a batch, as BatchNorm does; raise sampler.batch_size"
            )

    def check_all_rows(self, *, in_one_piece: bool) -> None:
        if (self.mixes_rows or self.changes_buffers) and not in_one_piece:
            raise SettingError(
                f"{self.name} depends on how rows are batched, as BatchNorm does, but all of an agent's rows "
                "are one batch only if all agents hold equally many, and at most 1,024. Use MiniBatch."
            )


def snapshot(tensors: list[Tensor]) -> list[tuple[Tensor, int, Tensor]]:
    return [(tensor, count_of_changes(tensor), tensor.clone()) for tensor in tensors]


def is_untouched(tensors: list[Tensor], before: list[tuple[Tensor, int, Tensor]]) -> bool:
    """An update counts even if it left the same values. BatchNorm's kernel shows only in the values."""
    return all(
        now is then
        and count_of_changes(now) == count
        and bool(now.isclose(values, 0, 0, equal_nan=True).all())
        for now, (then, count, values) in zip(tensors, before, strict=True)
    )


@torch.no_grad()
def _habits(trial: FlatModel, points: Tensor, sample: Risk) -> Habits:
    """`trial` is a copy in the mode of training, which this may change."""
    module, name = trial.module, type(trial.module).__name__
    names, buffers = [key for key, _ in module.named_buffers()], snapshot(list(module.buffers()))
    frozen = [parameter for parameter in module.parameters() if not parameter.requires_grad]

    def loss_on(rows: slice, parameters: list[Tensor]) -> None:
        trial.holding(parameters, lambda: trial.loss(module(sample.features[rows]), sample.targets[rows]))

    for w in points:
        parameters = [piece.clone() for piece in split(w, trial.shapes)]
        before = snapshot(parameters + frozen)
        loss_on(slice(None), parameters)
        if not all(tensor.equal(values) for tensor, _, values in before):
            raise SettingError(
                f"{name} changes its own parameters in `forward`, and no agent would keep that. "
                "Make the change in the optimizer."
            )
    layouts = [(x.shape, x.dtype) for x in module.buffers()], [(x.shape, x.dtype) for x, *_ in buffers]
    if names != [key for key, _ in module.named_buffers()] or layouts[0] != layouts[1]:
        raise SettingError(
            f"{name} makes or resizes a buffer in `forward`; give it its full size in __init__"
        )
    changes = getattr(module, "changes_buffers", False) or not is_untouched(list(module.buffers()), buffers)
    mixes = any(isinstance(layer, _BatchNorm) and layer.training for layer in module.modules())
    try:
        loss_on(slice(1), parameters)
    except ValueError:
        return Habits(name, changes, mixes, takes_one_row=False)
    return Habits(name, changes, mixes, takes_one_row=True)


@torch.no_grad()
def _refuse_changed_inputs(sample: Risk, name: str) -> None:
    """Measuring hands the model the stored rows themselves."""
    own = Risk(sample.model, dense(sample.features).clone(), sample.targets.clone())
    before = snapshot([own.features, own.targets])
    own.mean_loss(sample.model.weights())
    if not is_untouched([own.features, own.targets], before):
        raise SettingError(
            f"{name} or its loss changes the data in place, as a first layer with inplace=True does. "
            "Work on a copy."
        )


def check_model(model: FlatModel, evaluated: FlatModel, rows: Rows) -> Habits:
    everything = Risk(evaluated, rows.features, rows.targets)
    sample = everything.on_rows(everything.spread_rows(4))
    points = evaluated.weights() + probes(sample, 3)
    name, trial = type(model.module).__name__, model.copy(evaluated.dtype)
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            _refuse_changed_inputs(sample, name)
            is_mean = _is_mean(sample, points[0])
            reaches_others = sample.mean_loss(points[0]).requires_grad
            habits = _habits(trial, points, sample)
    except FedSGDError:
        raise
    except (RuntimeError, ValueError, IndexError) as error:
        raise SettingError(
            f"{name} cannot take features {tuple(sample.features.shape)} with {sample.targets.dtype} "
            f"targets {tuple(sample.targets.shape)}: {error}\n"
            "A model's `task` attribute says how its targets are coded."
        ) from error
    if not is_mean:
        raise SettingError(
            f"The loss of {name} must be the mean over the batch's rows, as a scalar. Look for a sum, "
            "or for outputs of shape (n, 1) that broadcast against targets of shape (n,)."
        )
    if reaches_others:
        raise SettingError(
            f"{name} or its loss uses trainable tensors through a closure, a global or a plain list, and "
            "they would not be trained. Reach them as attributes of self, in `forward` or a `loss` method."
        )
    return habits
