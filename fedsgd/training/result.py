"""What a training gives back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from torch import Tensor, nn
lazy from matplotlib.figure import Figure

from fedsgd import checks
from fedsgd.cooperation import TokenWalk
from fedsgd.cooperation.on_graph import OnGraph
from fedsgd.data import Rows
from fedsgd.data.row_data import unless_numbers
from fedsgd.errors import SettingError
from fedsgd.links.accounting import worst_epsilon
from fedsgd.links.privacy import PrivateBatches
from fedsgd.objective import copy_of
from fedsgd.parts import is_current
from fedsgd.plot_settings import PlotSettings
from fedsgd.samplers import Sequential
from fedsgd.training import division
from fedsgd.training.costs import COSTS, costs
from fedsgd.training.forecast import KINDS, lines_of
from fedsgd.training.prediction import predictions
from fedsgd.training.progress import Announced
from fedsgd.training.simulation import Simulation
from fedsgd.training.standard_metrics import agent_table
from fedsgd.training.storage import FORMAT
lazy from fedsgd.training import plot, visits  # Matplotlib is slow to import.


def _risen(first: dict[str, float], final: dict[str, float]) -> str | None:
    """The name of the most telling error that was measured, if it has more than doubled."""
    name = next((name for name in ("risk", "excess_risk", "msd") if name in final), None)
    return name if name and final[name] > first[name] + abs(first[name]) else None


class _Walked(NamedTuple):
    visits: np.ndarray
    links: sparse.csr_array
    labels: list[Any]


def _walked(simulation: Simulation) -> _Walked | None:
    walk = simulation.recipe.cooperation
    if (
        not isinstance(walk, TokenWalk)
        or not simulation.step
        or not is_current(walk, "visit", after=("start", "step"))
    ):
        return None
    visits = (
        simulation.share.of_all_runs(walk.visits.contents(simulation.engine.memory)).double().mean(0).numpy()
    )
    return _Walked(visits, walk.links, walk.agent_labels())


def _with_names(agents: pd.DataFrame, simulation: Simulation) -> pd.DataFrame:
    """With what the data and a user's graph call each agent, unless that is its number."""
    source, cooperation = simulation.problem.source, simulation.recipe.cooperation
    if isinstance(cooperation, OnGraph) and (nodes := unless_numbers(cooperation.agent_labels())):
        agents.insert(1, "node", nodes)
    if isinstance(source, Rows) and source.agent_names:
        agents.insert(1, "name", source.agent_names)
    return agents


def _privacy(simulation: Simulation) -> dict[str, Any]:
    """What the most exposed sample or agent of any run has spent."""
    privacy, sampler = simulation.recipe.privacy, simulation.setup.sampler
    if privacy is None or not simulation.step:
        return {}
    memory = simulation.engine.memory
    if isinstance(sampler, PrivateBatches):
        releases = simulation.learner.estimates(memory).amax(0)
        exposures = list(zip(sampler.rates.tolist(), releases.tolist(), strict=True))
    else:
        exposures = simulation.recipe.cooperation.link.exposures(memory)
    spent = worst_epsilon(
        privacy.noise, privacy.delta, [x for own in simulation.share.gather(exposures) for x in own]
    )
    unit = "sample" if isinstance(sampler, PrivateBatches) else "agent"
    return {
        "privacy": dict(
            zip(("epsilon", "rate", "releases"), spent, strict=True), delta=privacy.delta, unit=unit
        )
    }


def about_output(simulation: Simulation) -> dict[str, Any]:
    """The entries of the summary that a later use of the model needs."""
    problem = simulation.problem
    labels = {} if problem.labels is None else {"labels": problem.label_names or problem.labels.tolist()}
    return {**problem.report(simulation.output()), **labels, "sizes": problem.sizes}


@dataclass(repr=False)
class Result(Announced):
    """What `train` gives back.

    Attributes:
        curves: `step`, then each metric's mean over runs and its `_stderr`.
        theory: `step`, then the predictions and bounds that apply, such as `msd_exact` and `msd_bound`.
        costs: `step`, the `samples` that a run has used by then, and the `scalars`, `messages` and
            `bits` that its agents have sent.
        agents: A row for each agent, with its weight, its rows, its own final metrics, and any
            `name` that the data gives it or `node` that a graph does.
        model: The first run's output: the server's model, the averaged iterate, or the agents' mean.
            It is in evaluation mode.
        weights: Every final output as (runs, models, size), the parameters flattened in their order.
        optimum: The reference optimum as such a vector, if there is one and a metric needed it.
        summary: The contents of summary.json.
        title: The parts' names.
        lr: The optimizer's first step size, whether given or chosen.
    """

    curves: pd.DataFrame
    theory: pd.DataFrame
    costs: pd.DataFrame
    agents: pd.DataFrame
    model: nn.Module
    weights: Tensor
    optimum: Tensor | None
    summary: dict[str, Any]
    title: str
    lr: float | None
    _walk: _Walked | None
    _data: type | None

    @classmethod
    def of(cls, simulation: Simulation) -> Result:
        recipe, problem, curves = simulation.recipe, simulation.problem, simulation.curves
        setup, forecast = simulation.setup, simulation.forecast
        spent = costs(setup, [*curves.steps[: len(curves.rows)], simulation.step])
        final = {name: row[name] for row in curves.rows[-1:] for name in curves.metrics if name in row}
        optimum = setup.optimum() if setup.optimum.cache_info().currsize else None
        best = {} if optimum is None or optimum.weights is None else problem.report(optimum.weights)
        about = about_output(simulation)
        best = {
            name: value for name, value in best.items() if name not in ("preprocessing", "libsvm", "columns")
        }
        weights, processes = (
            simulation.share.of_all_runs(simulation.weights),
            division.summary(simulation.share, simulation.program),
        )
        notes = simulation.notes + division.advice(processes, simulation.seconds["train"])
        if not simulation.is_done:
            logged = curves.rows[-1]["step"] if curves.rows else simulation.step
            earlier = f" The final values are those of step {logged:,}." * (logged < simulation.step)
            notes.append(f"Training stopped at step {simulation.step:,} of {recipe.steps:,}.{earlier}")
        elif risen := _risen(curves.rows[0], final):
            cause = "privacy.clip times privacy.noise" if recipe.privacy else "the step size"
            cause = "the attack" if recipe.attack else cause
            notes.append(f"The {risen} ended far above where it began, so {cause} is probably too large.")
        elif recipe.steps > 1 and bool((weights == simulation.start).all()):
            notes.append("The weights never moved. An optimizer must change its parameters in place.")
        used, rows = (
            spent["samples"].iloc[-1],
            len(problem.source.targets) if isinstance(problem.source, Rows) else 0,
        )
        if isinstance(recipe.sampler, Sequential) and simulation.is_done and 0 < used < rows:
            notes.append(f"The steps read only {used:,.0f} of the {rows:,} rows, in order; give more steps.")
        summary = {
            "format": FORMAT,
            "engine": simulation.engine.name,
            "device": simulation.engine.device,
            **({"processes": processes} if processes else {}),
            "finished": simulation.is_done,
            "steps": simulation.step,
            "runs": recipe.runs,
            "updates": round(simulation.step * recipe.runs * recipe.cooperation.updates),
            "seconds": dict(simulation.seconds),
            "final": final,
            **({"optimum": {"risk": optimum.risk, **best}} if optimum and optimum.risk is not None else {}),
            **about,
            **({"theory": forecast.summary} if forecast.summary else {}),
            "costs": spent.iloc[-1][list(COSTS)].to_dict(),
            **recipe.cooperation.summary(),
            **_privacy(simulation),
            "notes": notes,
        }
        parts = problem.model.module, recipe.sampler, simulation.rule.example, recipe.cooperation
        names = [type(part).__name__ for part in parts]
        title = " · ".join([names[0], problem.data_class.__name__, *names[1:]])
        agents = agent_table(
            setup, curves.metrics if simulation.is_done else {}, simulation.measurable(weights)
        )
        return cls(
            curves.frame(),
            forecast.lines.loc[: simulation.step].reset_index(),
            spent.iloc[:-1],
            _with_names(agents, simulation),
            copy_of(problem.model.module).eval(),
            weights,
            optimum.weights if optimum else None,
            summary,
            title,
            simulation.rule.lr,
            _walked(simulation),
            problem.data_class,
        )

    @property
    def metrics(self) -> list[str]:
        return list(self.curves.columns[1::2])

    @property
    def is_finished(self) -> bool:
        return bool(self.summary.get("finished", True))

    @property
    def visits(self) -> np.ndarray | None:
        """How often a token was at each agent, as the mean over runs."""
        return None if self._walk is None else self._walk.visits

    @property
    def has_blown_up(self) -> bool:
        """Whether the error ended a hundred times above its start, and above the problem's own scale."""
        first, final, least = (
            self.curves.iloc[0],
            self.curves.iloc[-1],
            self.summary.get("optimum", {}).get("risk", 0),
        )
        scales = {
            "risk": 0,
            "excess_risk": least,
            "msd": 0 if self.optimum is None else self.optimum.square().sum().item(),
        }
        name = next((name for name in scales if name in self.metrics), None)
        return bool(name and final[name] > 100 * max(abs(first[name]), abs(scales[name])) > 0)

    def table(self) -> pd.DataFrame:
        """`costs`, `curves` and `theory` side by side."""
        return self.costs.merge(self.curves, on="step").merge(self.theory, on="step", how="left")

    def plot(self, path: str | Path | None = None, **settings: Any) -> Figure:
        """The curves with bands of two standard errors, and the theory's lines. See `PlotSettings`.

        They are saved if a path is given, in the format that its ending names.
        """
        return plot.saved(plot.of_run(self, checks.filled(PlotSettings, settings, "plot.")), path)

    def predict(self, rows: Any, **layout: Any) -> pd.DataFrame:
        """The `prediction` for each new row, and each label's probability where the model gives one.

        The rows are in the form of the training data, whose preprocessing they get. For a `Table`, `layout`
        takes `header`, `skip_lines`, `decimal` and `sheet`.
        """
        if self.model is None:
            raise SettingError(
                "The run stored no weights, or its model is not built in: name that by --model, or to load"
            )
        if (features_of := getattr(self._data, "features_of", None)) is None:
            raise SettingError(
                "Only a run on Table, LibSVM or Arrays can prepare new rows; call its model yourself"
            )
        return predictions(self.model, self.summary.get("labels"), features_of(self.summary, rows, **layout))

    def plot_visits(self, path: str | Path | None = None) -> Figure:
        """The graph, with how often the token was at each agent."""
        if self._walk is None:
            raise SettingError("Only a TokenWalk that has just run has visits to draw")
        return plot.saved(visits.of_walk(*self._walk), path)

    def _theory_of(self, metric: str) -> str:
        last = self.theory[self.theory["step"] == self.summary["steps"]].dropna(axis="columns")
        lines = lines_of(metric, last.columns).items() if len(last) else ()
        values = ", ".join(f"{KINDS[kind]} {last[column].item():.4g}" for kind, column in lines)
        return values and f"  ({values})"

    def _heading(self) -> str:
        summary = self.summary
        if (seconds := summary.get("seconds")) is None:
            return f"An unfinished run, at step {summary['steps']:,}"
        shared = f" in {summary['processes']['count']} processes" if "processes" in summary else ""
        return (
            f"{summary['updates']:,} updates in {seconds['train']:.2f} s on the {summary['engine']} engine"
            f"{' on the GPU' * (summary.get('device') == 'cuda')}{shared} "
            f"(set-up {seconds['setup']:.2f} s, compiling {seconds['compile']:.2f} s)"
        )

    def __repr__(self) -> str:
        summary, lines = self.summary, [self._heading()]
        for name, value in summary["final"].items():
            error = f" ± {self.curves[f'{name}_stderr'].iloc[-1]:.2g}" if summary["runs"] > 1 else ""
            least = (
                f"  (optimum {summary['optimum']['risk']:.10g})"
                if name == "risk" and "optimum" in summary
                else ""
            )
            lines.append(f"  {name:<13} {value:.6g}{error}{least}{self._theory_of(name)}")
        if spent := summary.get("privacy"):
            lines.append(
                "  privacy       ε = {epsilon:.4g} at δ = {delta:g}, for each {unit}".format(**spent)
            )
        whose = "first run" if summary["runs"] > 1 else "output"
        for name, entries in ((whose, summary), ("optimum", summary.get("optimum", {}))):
            if ranking := entries.get("ranking_names", entries.get("ranking")):
                lines.append(
                    f"  {name:<14}best first: {', '.join(map(str, ranking[:6]))}{', …' * (len(ranking) > 6)}"
                )
            if fitted := entries.get("autoregression"):
                slopes = ", ".join(f"{slope:.6g}" for slope in fitted["coefficients"][:10])
                lines.append(f"  {name:<14}intercept {fitted['intercept']:.6g}, coefficients {slopes}")
        return "\n".join(lines)
