"""`fedsgd.analyze`: what the theory says of a training, without running it."""

from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from typing import Any

from fedsgd import checks
from fedsgd.data import AgentData
from fedsgd.theory import LMS, Constants, NoTheory, Plan, SteadyState
from fedsgd.theory.network.prediction import NetworkPrediction
from fedsgd.theory.outlook import WORK, Outlook
from fedsgd.theory.planning import predicted_plan
from fedsgd.theory.problem import Model
from fedsgd.theory.scheme import probing
from fedsgd.training import assumptions
from fedsgd.training.recipe import Recipe
from fedsgd.training.setup import Setup

_PATIENCE = 30  # There is no training to hold up, so larger problems are worth the wait.
_DEFAULT_REDUCTION = 1e-3


@dataclass(repr=False)
class Analysis:
    """The theory of plain gradient descent at a constant step. Where a field is None, `notes` say why.

    Attributes:
        weights: How many the model has.
        least_risk: J°.
        initial: The MSD and the excess risk at the start.
        row_constants: ν, δ and the noise of one row's gradient, valid at every w.
        constants: The same, with the noise of a whole step.
        curvatures: The least and the greatest eigenvalue of the Hessian at the optimum.
        optimum_noise: The long-run variance of a step's gradient at the optimum.
        safe_lr: Every smaller step is sure to keep the mean square error bounded.
        stability_limit: The exact such limit, for LMS.
        small_step_limit: About the largest step for which small-step predictions hold.
        lr: That of the settings, or the one that training would choose.
        kind: Whether the predictions are exact or approximate.
        steady: The predicted steady state at `lr`.
        network: For a network method, the `steady_squared_bias` within it, and the `small_step_msd`.
        steady_bound: The bounds on it.
        target: The value that `target_metric` is to reach.
        guaranteed: A step size and a number of steps that are sure to reach it.
        predicted: Ones that are predicted to, which are usually far fewer steps.
    """

    weights: int
    target_metric: str
    target: float | None
    least_risk: float | None = None
    initial: SteadyState | None = None
    row_constants: Constants | None = None
    constants: Constants | None = None
    curvatures: tuple[float, float] | None = None
    optimum_noise: float | None = None
    safe_lr: float | None = None
    stability_limit: float | None = None
    small_step_limit: float | None = None
    lr: float | None = None
    kind: str | None = None
    steady: SteadyState | None = None
    network: dict[str, float] = field(default_factory=dict)
    steady_bound: SteadyState | None = None
    guaranteed: Plan | None = None
    predicted: Plan | None = None
    notes: list[str] = field(default_factory=list)

    def _sections(self) -> dict[str, dict[str, Any]]:
        def noise(constants: Constants | None) -> str | None:
            return constants and "α² {:.6g}, β² {:.6g}, γ² {:.6g}, σ² {:.6g}".format(
                *astuple(constants.noise)
            )  # type: ignore[return-value]

        def errors(state: SteadyState | None) -> str | None:
            return None if state is None else "msd {:.6g}, excess_risk {:.6g}".format(*state)

        def plan(found: Plan | None) -> str | None:
            return None if found is None else f"lr {found.lr:.6g} for {found.steps:,} steps"

        row, step = self.row_constants, self.constants
        return {
            "Problem": {
                "weights": f"{self.weights:,}",
                "least risk J°": None if self.least_risk is None else f"{self.least_risk:.10g}",
                "at the start": errors(self.initial),
            },
            "Constants, valid at every w": {
                "strong convexity ν": row and row.nu,
                "smoothness δ": row and row.delta,
                "noise of one row": noise(row),
                "noise of one step": noise(step),
                "C": step and step.c,
            },
            "Estimated at the optimum": {
                "curvature": self.curvatures and "from {:.6g} to {:.6g}".format(*self.curvatures),
                "noise of one step": None if self.optimum_noise is None else f"σ² {self.optimum_noise:.6g}",
            },
            "Largest safe step": {
                "exact stability limit": self.stability_limit,
                "guaranteed": self.safe_lr,
                "classical, 2ν/C": step and step.step_limit,
                "for small-step theory": self.small_step_limit and f"about {self.small_step_limit:.2g}",
            },
            f"Steady state at lr {self.lr or 0:g}": {
                str(self.kind): errors(self.steady),
                "squared bias in the msd": self.network.get("steady_squared_bias"),
                "msd to first order": self.network.get("small_step_msd"),
                "bound": errors(self.steady_bound),
            },
            f"To bring {self.target_metric} down to {self.target or 0:.6g}": {
                f"predicted ({self.kind})": plan(self.predicted),
                "guaranteed": plan(self.guaranteed),
            },
        }

    def __repr__(self) -> str:
        lines = []
        for heading, entries in self._sections().items():
            known = {name: value for name, value in entries.items() if value is not None}
            lines += [heading] * bool(known)
            lines += [
                f"  {name:<25}{value:{'' if isinstance(value, str) else '.6g'}}"
                for name, value in known.items()
            ]
        return "\n".join(lines + self.notes)


def _attempt[T](analysis: Analysis, missing: str, work_out: Callable[[], T]) -> T | None:
    try:
        with probing():
            return work_out()
    except NoTheory as reason:
        if not any(str(reason) in note for note in analysis.notes):
            analysis.notes.append(f"There is no {missing}, because {reason}.")
        return None


def _add_bounds(analysis: Analysis, outlook: Outlook, target: float) -> None:
    analysis.row_constants = _attempt(analysis, "guarantee", outlook.row_constants)
    analysis.constants = constants = _attempt(analysis, "guarantee", outlook.constants)
    if constants:
        analysis.safe_lr = constants.safe_step_limit
        analysis.guaranteed = constants.plan(outlook.initial_msd, target, analysis.target_metric)
        if lr := analysis.lr:
            analysis.steady_bound = _attempt(analysis, "bound at this lr", lambda: outlook.steady_bounds(lr))


def _add_predictions(analysis: Analysis, outlook: Outlook, target: float) -> None:
    if (predictor := _attempt(analysis, "prediction", outlook.predictor)) is None:
        return
    if isinstance(predictor, NetworkPrediction):
        analysis.kind, analysis.curvatures = "approximate", outlook.curvature_range()
    elif isinstance(predictor, LMS):
        analysis.kind, analysis.stability_limit = predictor.kind, predictor.stability_limit
    else:
        analysis.kind = predictor.kind
        analysis.curvatures, analysis.optimum_noise = outlook.curvature_range(), predictor.noise_trace
        analysis.small_step_limit = predictor.largest_lr if predictor.is_noisy else None
    if lr := analysis.lr:
        analysis.steady = _attempt(analysis, "prediction at this lr", lambda: outlook.steady_state(lr))
        if analysis.steady and isinstance(predictor, NetworkPrediction):
            analysis.kind, analysis.network = predictor.kind_at(lr), predictor.parts(lr)
    analysis.predicted = _attempt(
        analysis,
        "predicted way to the target",
        lambda: predicted_plan(outlook, target, analysis.target_metric),
    )


def analyze(
    model: Model, data: AgentData, *, target: float | None = None, target_metric: str = "msd", **settings: Any
) -> Analysis:
    """Work out the constants, the safe steps and the way to a target error. Nothing is trained.

    Args:
        model: As for `train`.
        data: Likewise.
        target: The error to reach. By default a thousandth of the one at the start.
        target_metric: msd or excess_risk.
        settings: Those of `train`.
    """
    checks.choice("target_metric", target_metric, SteadyState._fields)
    target = None if target is None else checks.positive("target", target)
    setup = Setup(checks.filled(Recipe, {"model": model, **settings}), data)
    problem, optimum = setup.problem, setup.optimum()
    analysis = Analysis(problem.model.size, target_metric, target, optimum.risk, notes=problem.notes)
    if optimum.weights is None:
        analysis.notes.append(f"There is no single optimum, because {optimum.reason}.")
    try:
        analysis.lr = assumptions.constant_lr(setup.recipe, setup.rule)
    except NoTheory as reason:
        analysis.notes.append(f"The theory does not describe this optimizer, because {reason}.")
    if setup.rule.constraint:
        analysis.notes.append("There is no theory, because it does not cover constraints.")
    elif outlook := _attempt(analysis, "theory", lambda: setup.outlook(_PATIENCE * WORK)):
        risk = problem.risk.in_float64()
        analysis.initial = SteadyState(outlook.initial_msd, risk(outlook.start).item() - outlook.least)
        analysis.target = target or max(_DEFAULT_REDUCTION * getattr(analysis.initial, target_metric), 1e-30)
        _add_bounds(analysis, outlook, analysis.target)
        _add_predictions(analysis, outlook, analysis.target)
    return analysis
