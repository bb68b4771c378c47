"""Refuses models that would otherwise fail obscurely, or train on the wrong loss without a word."""

import torch
from torch import Tensor, nn

from fedsgd.data import Rows
from fedsgd.errors import FedSGDError, SettingError
from fedsgd.objective import FlatModel, Risk, split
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


def _changes_itself(trial: FlatModel, w: Tensor, features: Tensor) -> bool:
    parameters = [piece.clone() for piece in split(w, trial.shapes)]
    before = [tensor.clone() for tensor in (*parameters, *trial.module.buffers())]
    trial.holding(parameters, lambda: trial.module(features))
    return not all(map(torch.equal, before, (*parameters, *trial.module.buffers())))


def check_model(model: FlatModel, evaluated: FlatModel, rows: Rows) -> None:
    everything = Risk(evaluated, rows.features, rows.targets)
    sample = everything.on_rows(everything.spread_rows(4))
    points = evaluated.weights() + probes(sample, 3)
    name, trial = type(model.module).__name__, model.for_evaluation(evaluated.dtype)
    trial.module.train(model.module.training)
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            is_mean = _is_mean(sample, points[0])
            reaches_others = sample.mean_loss(points[0]).requires_grad
            changes_itself = any(_changes_itself(trial, w, sample.features) for w in points)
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
    if changes_itself:
        raise SettingError(
            f"{name} changes its own buffers or parameters in `forward`, as BatchNorm does, and no agent "
            "would keep that. Use LayerNorm or GroupNorm, or make the change in the optimizer."
        )
