"""The predictions and bounds that are drawn beside one training's curves."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from fedsgd.theory import LMS, NoTheory
from fedsgd.theory.approximation import Approximation
from fedsgd.theory.network.prediction import NetworkPrediction
from fedsgd.theory.outlook import Outlook
from fedsgd.theory.scheme import probing
from fedsgd.training import assumptions
from fedsgd.training.guarantees import COVERED, guarantees
from fedsgd.training.setup import Setup

PREDICTED = ("excess_risk", "msd", "regret")
#: A line's column is METRIC_KIND. These are the kinds, and what a legend calls them.
KINDS = {
    "exact": "exact",
    "approximate": "approximate",
    "steady_exact": "exact steady state",
    "steady_approximate": "approximate steady state",
    "bound": "bound",
    "bound_95": "bound on 95% of runs",
    "bound_spectral": "bound from the spectral gap",
}
_MOST_POINTS = 1000


def lines_of(metric: str, columns: Collection[str]) -> dict[str, str]:
    """The columns that hold a metric's lines, by kind."""
    return {kind: column for kind in KINDS if (column := f"{metric}_{kind}") in columns}


class Forecast:
    """`lines` is indexed by step, `summary` goes into summary.json, and `notes` say what is missing."""

    def __init__(self, setup: Setup, metrics: Collection[str], logged: list[int]) -> None:
        stride = max(1, len(logged) // _MOST_POINTS)
        self._steps, self._metrics = np.unique([*logged[::stride], logged[-1]]), metrics
        self.lines = pd.DataFrame(index=pd.Index(self._steps, name="step"))
        self.summary: dict[str, Any] = {}
        self._reasons: dict[str, str] = {}
        self._remarks: list[str] = []
        if metrics and (reason := setup.beyond_theory):
            self._reasons["theory"] = reason
        elif metrics and type(setup.rule.example) in COVERED:
            with self._noting("theory"):
                if "excess_risk" not in metrics:
                    raise NoTheory("its bounds are on excess_risk, which is not measured")
                lines, self.summary["constants"] = guarantees(setup, self._steps)
                for kind, values in lines.items():
                    self._add(kind, {"excess_risk": values})
        elif metrics:
            with self._noting("theory"):
                lr = assumptions.constant_lr(setup.recipe, setup.rule)
                outlook = setup.outlook()
                with self._noting("prediction"):
                    self._predict(outlook, lr)
                with self._noting("bound"):
                    self._bound(outlook, lr)
                if self.summary:
                    self._hide_rounding(outlook, lr)
        self.notes = [f"No {what} is drawn, because {reason}." for what, reason in self._reasons.items()]
        self.notes += self._remarks

    @contextmanager
    def _noting(self, what: str) -> Iterator[None]:
        try:
            with probing():
                yield
        except NoTheory as reason:
            if self._reasons.get("prediction") == str(reason):
                self._reasons, what = {}, "theory"
            self._reasons[what] = str(reason)

    def _add(self, kind: str, values: Any) -> None:
        for metric in self._metrics:
            if metric in values:
                self.lines[f"{metric}_{kind}"] = np.broadcast_to(values[metric], len(self._steps))

    def _predict(self, outlook: Outlook, lr: float) -> None:
        predictor = outlook.predictor()
        if isinstance(predictor, LMS):
            self.summary["stability_limit"] = predictor.stability_limit
        steady = outlook.steady_state(lr)._asdict()
        if isinstance(predictor, Approximation) and predictor.is_sampled:
            self._remarks.append("The prediction is worked out on a sample of the rows.")
        kind = outlook.kind(lr)
        self.summary |= {"kind": kind} | {f"steady_{name}": value for name, value in steady.items()}
        if isinstance(predictor, NetworkPrediction):
            self.summary |= predictor.parts(lr)
        with self._noting("predicted transient"):
            curve = outlook.curve(lr, self._steps)
            return self._add(curve.attrs.get("kind", kind), curve)
        self._add(f"steady_{kind}", steady)

    def _bound(self, outlook: Outlook, lr: float) -> None:
        constants = outlook.constants()
        self.summary["constants"] = {"nu": constants.nu, "delta": constants.delta, **asdict(constants.noise)}
        self._add("bound", outlook.bounds(lr, self._steps))
        steady = outlook.steady_bounds(lr)._asdict()
        self.summary |= {f"steady_{name}_bound": value for name, value in steady.items()}

    def _hide_rounding(self, outlook: Outlook, lr: float) -> None:
        """Errors stop falling at the arithmetic's precision, where a line that goes on would mislead."""
        steady = self.summary.get("steady_msd", self.summary.get("steady_msd_bound"))
        for metric, least in outlook.resolution(lr, steady)._asdict().items() if steady is not None else ():
            for column in lines_of(metric, self.lines.columns).values():
                self.lines[column] = self.lines[column].where(self.lines[column] > least)
        self.lines = self.lines.dropna(axis="columns", how="all")
        if self.lines.columns.empty and not self._reasons:
            raise NoTheory("its errors are below the arithmetic's precision")

    def at(self, step: int) -> dict[str, float]:
        """The lines' values at a logged step, by their tags for TensorBoard."""
        if self.lines.empty or step not in self.lines.index:
            return {}
        return {f"theory/{column}": value for column, value in self.lines.loc[step].dropna().items()}
