"""Fits a model to its data: sizes, label coding, and the risk that training aims at."""

import copy
import inspect
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from fedsgd import checks
from fedsgd.data import AgentData, Dependent, Endless, Rows
from fedsgd.data.gaussian import GaussianRegression
from fedsgd.errors import SettingError
from fedsgd.objective import FlatModel, Loss, Risk, copy_of
from fedsgd.optim import Constraint
from fedsgd.parts import called_with
from fedsgd.samplers import MiniBatch, Sampler
from fedsgd.theory.forms import probes
from fedsgd.theory.model_checks import check_model, refuse_gradient_hooks
from fedsgd.theory.optimum import Optimum, looks_convex, solve

Model = nn.Module | Callable[..., nn.Module]

_STAND_IN_ROWS = 2**16
_STAND_IN_VALUES = 2**22


def _task(model: Model) -> str | None:
    task = getattr(model.func if isinstance(model, partial) else model, "task", None)
    return task and checks.choice("model.task", task, ("regression", "binary", "multiclass", "auto"))


def _task_of_targets(source: Rows | Endless) -> str:
    """Class labels are text, or two values, or whole numbers that each turn up often."""
    labels = source.labels()
    if isinstance(source, Endless) or source.label_names:
        return "regression" if labels is None else "multiclass"
    assert labels is not None
    are_few = len(labels) ** 2 <= len(source.targets) and labels.equal(labels.round())
    return "multiclass" if len(labels) == 2 or (len(labels) > 2 and are_few) else "regression"


def _is_coded_otherwise(source: Rows, held_out: Tensor, task: str) -> bool:
    """A rare class may be held out by chance, but not one of many rows."""
    known = source.targets.unique()
    strange = int((~torch.isin(held_out, known)).sum())
    return strange > (0 if task == "binary" and len(known) == 2 else max(5, 0.1 * len(held_out)))


def _class_labels(source: Rows | Endless, task: str | None) -> Tensor | None:
    if task not in ("binary", "multiclass"):
        if task and getattr(source, "label_names", None):
            raise SettingError("The model is a regression, but the data's targets are text")
        return None
    labels = source.labels()
    if labels is None or (len(labels) > 2 and not (labels == labels.round()).all()):
        raise SettingError(
            "The model is a classifier, but the data's targets are real numbers, not class labels"
        )
    if isinstance(source, Rows) and source.test and _is_coded_otherwise(source, source.test[1], task):
        raise SettingError(
            f"The test rows have other labels than the training rows' {source.targets.unique()[:12].tolist()}"
        )
    if len(labels) < 2 or (task == "binary" and len(labels) > 2):
        shown = getattr(source, "label_names", None) or labels.tolist()
        advice = "; SoftmaxRegression takes more" if len(labels) > 2 else ""
        raise SettingError(
            f"The model needs two classes, but the data has {len(labels)}: {str(shown[:10])[1:-1]}{advice}"
        )
    return labels


def _own_module(model: Model, source: Rows | Endless, features: int) -> nn.Module:
    """A module of our own, so that the caller's keeps its weights."""
    if isinstance(model, nn.Module):
        refuse_gradient_hooks(model)
        return copy_of(model)
    if _task(model) == "auto":  # Its `build` is told the sizes, once the targets have settled the task.
        return model()
    labels = None if _task(model) == "regression" else source.labels()
    sizes = {"features": features, "classes": None if labels is None else len(labels)}
    given = {key for key, value in getattr(model, "keywords", {}).items() if value is not None}
    wanted = (sizes.keys() & inspect.signature(model).parameters) - given
    module = model(**{name: sizes[name] for name in wanted})
    if not isinstance(module, nn.Module):
        raise SettingError(f"model must be a torch.nn.Module, or make one; got {module!r}")
    return module


def _coded(
    task: str | None, labels: Tensor | None, dtype: torch.dtype, features: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    if task and targets.shape[1:] == (1,):
        targets = targets[:, 0]
    if labels is not None and task == "binary":
        targets = 2 * (targets == labels[1]).to(dtype) - 1
    elif labels is not None:
        numbered = labels.equal(torch.arange(len(labels)).to(labels))
        targets = targets.long() if numbered else torch.searchsorted(labels, targets)
    elif task == "regression" or targets.is_floating_point():
        targets = targets.to(dtype)
    return features.to(dtype), targets


def build_for(module: nn.Module, sizes: dict[str, Any]) -> None:
    """Have a module that waits for the data's sizes create its weights."""
    if _task(module) == "auto":
        module.task = sizes["task"]
    if callable(build := getattr(module, "build", None)):
        called_with(build, sizes["features"], sizes["classes"], shape=tuple(sizes["shape"]))


class Problem:
    """What is learned: a model, each agent's data in the form that it takes, and the agents' weights."""

    def __init__(
        self,
        model: Model,
        data: AgentData,
        *,
        loss: Loss | None = None,
        sampler: Sampler | None = None,
        agents: int | None = None,
        dtype: torch.dtype | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(data, AgentData):
            raise SettingError(
                f"data must be a fedsgd datamodule, such as Arrays(features, targets); got {data!r:.80}"
            )
        source, sampler = data.source(seed, agents), sampler or MiniBatch()
        self._known: dict[Hashable, Any] = {}
        given, self.weights = source, data.agent_weights(source)
        # A process is trained on as it comes, and measured on its stationary law.
        source = source.law if isinstance(source, Dependent) else source
        transform = getattr(source, "transform", None)
        self.gaussian = transform if type(transform) is GaussianRegression else None
        sampler.prepare(given.sizes if isinstance(given, Rows) else None)
        self.seed, self.row_law = seed, sampler.row_law()
        self.notes: list[str] = list(getattr(source, "notes", ()))

        self.label_names = getattr(source, "label_names", None)
        features = getattr(source, "width", None) or source.examples().features[0].numel()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            module = _own_module(model, source, features).cpu()
            # Only the finished module can tell its task: a function that makes one does not show it.
            self.task = _task(module)
            if self.task == "auto":
                self.task = _task_of_targets(source)
                self.notes.append(f"The targets are taken for {self.task}; model.task overrides that.")
            if self.task and getattr(source, "width", None):
                raise SettingError(
                    f"{type(data).__name__} gives pairs of items, which need the model Ranking"
                )
            self.labels = _class_labels(source, self.task)
            #: All that the module has been told of the data.
            self.sizes: dict[str, Any] = {
                "features": features,
                "classes": None if self.labels is None else len(self.labels),
                "shape": [*source.examples().features.shape[1:]],
                "task": self.task,
            }
            build_for(module, self.sizes)
        refuse_gradient_hooks(module)

        own_dtype = FlatModel(module, loss).dtype
        self.dtype = dtype or own_dtype
        # Measure at the model's own precision even where training uses less.
        self.evaluated = FlatModel(module, loss).for_evaluation(torch.promote_types(own_dtype, self.dtype))
        self.model = FlatModel(module.to(self.dtype), loss)
        precise = given.converted(partial(_coded, self.task, self.labels, torch.float64))
        self.source = (
            precise
            if self.dtype == torch.float64
            else given.converted(partial(_coded, self.task, self.labels, self.dtype))
        )
        self.process = precise if isinstance(precise, Dependent) else None
        self.precise = precise.law if isinstance(precise, Dependent) else precise
        self.habits = check_model(self.model, self.evaluated, self.precise.examples())
        self.data_class = type(data)
        self.start, self._loss = self.model.weights(), loss

    @property
    def row_work(self) -> int:
        """About how many multiplications the model makes for each row."""
        return max(
            self.model.size, self.evaluated.row_workload(self.precise.examples().features).multiplications
        )

    @property
    def measuring_work(self) -> int:
        """The same where all rows are measured at once, which is less if they are sparse."""
        return self.risk.row_work(self.row_work) if isinstance(self.precise, Rows) else self.row_work

    def suits(self, sampler: Sampler) -> bool:
        """Prepare another sampler, and say whether it weighs the rows in the same way."""
        sampler.prepare(self.source.sizes if isinstance(self.source, Rows) else None)
        law, own = sampler.row_law(), self.row_law
        return law is own or (law is not None and own is not None and law.equal(own))

    def for_training(self) -> Self:
        """A twin with its own model and notes. What either works out about the risk, the other recalls."""
        twin = copy.copy(self)
        twin.model, twin.notes = FlatModel(copy_of(self.model.module), self._loss), list(self.notes)
        return twin

    def recall[T](self, key: Hashable, work_out: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = work_out()
        return self._known[key]

    def risk_on(self, rows: Rows) -> Risk:
        agent_weights = self.weights if rows.agents > 1 else torch.ones(1, dtype=torch.float64)
        if self.row_law is None:
            weights = (agent_weights / rows.sizes).repeat_interleave(rows.sizes)
        elif len(self.row_law) == len(rows.targets):
            weights = agent_weights.repeat_interleave(rows.sizes) * self.row_law
        else:
            weights = torch.outer(agent_weights, self.row_law.double()).flatten()
        return Risk(self.evaluated, rows.features, rows.targets, weights)

    def _stand_in(self, stream: Endless, variant: int = 0) -> Rows:
        return stream.stand_in(min(_STAND_IN_ROWS, _STAND_IN_VALUES // stream.normals), self.seed + variant)

    @property
    def rows(self) -> Rows:
        """All rows in float64, or a large sample of endless data, in which alike agents count as one."""
        source = self.precise
        return source if isinstance(source, Rows) else self.recall("rows", lambda: self._stand_in(source))

    @property
    def is_exact(self) -> bool:
        """Whether `risk` is the true one. For endless data, that is so if the loss is quadratic in it."""

        def agrees(stream: Endless) -> bool:
            first, second = (self.risk_on(stream.cubature(variant)) for variant in (0, 1))
            points, tolerance = probes(first, 6), 1e-10 if self.evaluated.dtype == torch.float64 else 1e-5
            return torch.allclose(
                first.for_each(first, points), second.for_each(second, points), rtol=tolerance, atol=0
            )

        if self.process and self.process.second_law:
            return False
        return isinstance(self.precise, Rows) or self.recall("is_exact", partial(agrees, self.precise))

    @cached_property
    def risk(self) -> Risk:
        if isinstance(self.precise, Endless) and self.is_exact:
            return self.risk_on(self.recall("cubature", partial(self.precise.cubature, 0)))
        return self.risk_on(self.rows)

    @cached_property
    def test_risk(self) -> Risk | None:
        test = getattr(self.precise, "test", None)
        return test and Risk(self.evaluated, *test)

    @property
    def is_convex(self) -> bool:
        return not self.habits.changes_buffers and self.recall("is_convex", lambda: looks_convex(self.risk))

    def optimum(self, constraint: Constraint | None) -> Optimum:
        if self.process and self.process.no_risk:
            return Optimum(reason=self.process.no_risk)
        if self.habits.changes_buffers:
            return Optimum(reason="the model's buffers change in training, and its risk with them")
        return self.recall(("optimum", constraint), partial(solve, self.risk, constraint, self.is_convex))

    def optimum_error(self, constraint: Constraint | None) -> float | None:
        """About the MSD between the true optimum and that of a sample which stands in for the data."""
        if self.is_exact or (first := self.optimum(constraint).weights) is None:
            return None
        second = self.recall(
            ("second optimum", constraint), lambda: solve(self.risk_on(self._second_sample()), constraint)
        )
        return None if second.weights is None else (second.weights - first).square().sum().item() / 2

    def _second_sample(self) -> Rows:
        if isinstance(self.precise, Endless):
            return self._stand_in(self.precise, variant=1)
        assert self.process
        assert self.process.second_law
        return self.process.second_law()

    def report(self, w: Tensor) -> dict[str, Any]:
        """The weights in the data's own terms, if it has any."""
        report = getattr(self.precise, "report", None)
        with torch.no_grad():
            return report(self.evaluated, w.to(self.evaluated.dtype)) if report else {}
