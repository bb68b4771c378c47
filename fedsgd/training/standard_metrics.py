"""The metrics that can be asked for by name, and those that a training has by default."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.cooperation import Alone
from fedsgd.data import Rows
from fedsgd.errors import SettingError
from fedsgd.samplers import FullBatch
from fedsgd.theory.problem import Problem
from fedsgd.training.costs import COSTS
from fedsgd.training.metrics import MSD, Accuracy, CurveMetric, Disagreement, ExcessRisk, MeanLoss, MeanRisk
from fedsgd.training.per_agent import AgentMeasures, OverAgents
from fedsgd.training.regret import Regret, StepExcess
from fedsgd.training.setup import Setup

Metrics = Sequence[str | tuple[str, CurveMetric]] | Mapping[str, CurveMetric]

_COMMON = ("risk", "excess_risk", "msd", "accuracy", "test_loss", "test_accuracy")
_PERSONAL = ("local_risk", "local_test_accuracy")
STANDARD = (*_COMMON, "disagreement", *_PERSONAL)
# Regret is measured at every step, which slows training, so it has to be asked for.
ON_REQUEST = ("regret", "worst_msd", "test_accuracy_spread", "worst_test_accuracy")
_ONE_AGENT = re.compile(r"agent_(\d+)_msd")
_OF_ACCURACIES: dict[str, Callable[..., Tensor]] = {
    "local_test_accuracy": torch.mean,
    "worst_test_accuracy": torch.amin,
    "test_accuracy_spread": partial(torch.std, correction=0),
}


class _Missing(Exception):
    """The message can follow the word "because"."""


def _predictor(problem: Problem) -> Callable[[Tensor], Tensor] | None:
    predict = getattr(problem.evaluated.module, "predict", None)
    if problem.task == "binary":
        return predict or (lambda output: torch.where(output > 0, 1, -1))
    if problem.task == "multiclass":
        return predict or partial(torch.argmax, dim=-1)
    if problem.task or problem.risk.targets.is_floating_point() or problem.risk.targets.dim() > 1:
        return None
    # Whole-number targets beside one score for each class are class indices.
    scores = problem.evaluated.output(problem.evaluated.weights(), problem.risk.features[:1])
    return predict or (
        partial(torch.argmax, dim=-1) if isinstance(scores, Tensor) and scores.numel() > 1 else None
    )


def _of_distances(name: str, setup: Setup) -> CurveMetric:
    if (best := setup.optimum().weights) is None:
        raise _Missing(setup.optimum().reason)
    if name == "msd":
        return MSD(best)
    if name == "worst_msd":
        return OverAgents(MSD(best).measure, partial(torch.amax, dim=-1))
    agent, cooperation = int(name.split("_")[1]), setup.recipe.cooperation
    if not cooperation.stacked or agent >= cooperation.agents:
        raise _Missing(f"no agent {agent} keeps a model of its own")
    return OverAgents(MSD(best).measure, lambda values: values[:, min(agent, values.shape[1] - 1)])


def _of_own_rows(name: str, setup: Setup) -> OverAgents:
    problem, measures = setup.problem, AgentMeasures(setup)
    # Costs are counted for each model, and here each of them meets only its share of the rows.
    models = measures.agents if setup.recipe.cooperation.stacked else 1
    if name == "local_risk":
        if not measures.has_rows:
            raise _Missing("the agents hold no rows of their own; synthetic data takes data.rows")
        rows = -(-4 * len(problem.rows.targets) // models)
        return OverAgents(measures.risks, lambda values: values.double() @ problem.weights, rows)
    accuracy = _standard("test_accuracy", setup)
    assert isinstance(accuracy, Accuracy)
    if measures.test_owners is None:
        raise _Missing("the held-out rows belong to no agents")
    tested, combine = measures.held_out.sizes > 0, _OF_ACCURACIES[name]
    values = partial(measures.test_accuracies, accuracy.predict)
    return OverAgents(values, lambda x: combine(x[:, tested], dim=-1), -(-4 * accuracy.rows // models))


def _standard(name: str, setup: Setup) -> CurveMetric:
    problem, optimum = setup.problem, setup.optimum
    if name == "disagreement":
        if not setup.recipe.cooperation.stacked:
            raise _Missing("its agents share one model")
        return Disagreement()
    if problem.process and problem.process.no_risk:
        raise _Missing(problem.process.no_risk)
    if name.endswith("msd"):
        return _of_distances(name, setup)
    if name in _OF_ACCURACIES or name == "local_risk":
        return _of_own_rows(name, setup)
    if name == "regret" and (best := optimum().point) is not None:
        return Regret(StepExcess(problem.risk, best, in_full=isinstance(setup.recipe.sampler, FullBatch)))
    if name == "excess_risk" and (least := optimum().risk) is not None:
        return ExcessRisk(problem.risk, least)
    if name in ("regret", "excess_risk"):
        raise _Missing(optimum().reason)
    if (risk := problem.test_risk if name.startswith("test_") else problem.risk) is None:
        raise _Missing("there are no held-out rows; see data.test_fraction")
    if not name.endswith("accuracy"):
        return MeanRisk(risk) if name == "risk" else MeanLoss(risk)
    if (predict := _predictor(problem)) is None:
        raise _Missing("the model is no classifier")
    return Accuracy(risk, predict)


def metric_names(asked: Metrics | str | None) -> list[str]:
    """Those that a setting may give."""
    entries = STANDARD if asked is None else asked.split(",") if isinstance(asked, str) else asked
    return [entry if isinstance(entry, str) else entry[0] for entry in entries]


def standard_names(asked: Metrics | None) -> list[str]:
    """Those of `metric_names` that stand for fedsgd's own metrics."""
    if asked is None:
        return list(STANDARD)
    return [] if isinstance(asked, Mapping) else [entry for entry in asked if isinstance(entry, str)]


def _defaults(setup: Setup) -> tuple[str, ...]:
    cooperation = setup.recipe.cooperation
    mixes = cooperation.agents > 1 and not isinstance(cooperation, Alone)
    return _COMMON + ("disagreement",) * mixes + _PERSONAL * cooperation.is_personal


def choose_metrics(setup: Setup) -> dict[str, CurveMetric]:
    """By default, all standard metrics that apply. The optimum is solved for only if one needs it."""
    asked: Metrics | None = setup.recipe.metrics
    chosen = {}
    for entry in (
        _defaults(setup) if asked is None else asked.items() if isinstance(asked, Mapping) else asked
    ):
        if isinstance(entry, str):
            if not _ONE_AGENT.fullmatch(entry):
                checks.choice("metrics", entry, (*STANDARD, *ON_REQUEST, "agent_0_msd"))
            try:
                chosen[entry] = _standard(entry, setup)
            except _Missing as reason:
                if asked is not None:
                    raise SettingError(f"metrics: this problem has no {entry}, because {reason}") from None
        else:
            name, chosen[entry[0]] = entry
            if not isinstance(chosen[name], CurveMetric) or name in ("step", *COSTS):
                raise SettingError(
                    f"metrics: {name!r} must be a CurveMetric, not named step, {', '.join(COSTS)}"
                )
    return chosen


def agent_table(setup: Setup, measured: Mapping[str, CurveMetric], weights: Tensor) -> pd.DataFrame:
    """A row for each agent, with its own value of what was measured for all, as the mean over runs."""
    problem, measures = setup.problem, AgentMeasures(setup)
    names = measured.keys() & set(standard_names(setup.recipe.metrics)) if measures.agents > 1 else set()
    columns = {"agent": torch.arange(measures.agents), "weight": problem.weights}
    if isinstance(problem.source, Rows):
        columns["rows"] = problem.source.sizes
    if setup.recipe.cooperation.stacked and any(name.endswith("msd") for name in names):
        columns["msd"] = _of_distances("msd", setup).measure(weights).mean(0)
    if names & {"risk", "local_risk"} and isinstance(problem.source, Rows):
        columns["local_risk"] = measures.risks(weights).mean(0)
    if names & {"test_accuracy", *_OF_ACCURACIES} and measures.test_owners is not None:
        columns["test_rows"] = measures.held_out.sizes
        columns["local_test_accuracy"] = (
            _of_own_rows("local_test_accuracy", setup).for_each_agent(weights).mean(0)
        )
    return pd.DataFrame({name: values.numpy() for name, values in columns.items()})
