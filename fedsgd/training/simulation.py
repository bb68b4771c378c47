"""All runs of one training: sets them up, picks the engine, and advances them block by block."""

import math
import time
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import networkx as nx
import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.cooperation import Centralized, Cooperation, Federated
from fedsgd.data import AgentData, Endless
from fedsgd.engines.base import EagerEngine, Engine
from fedsgd.engines.fused import FusedEngine
from fedsgd.engines.refusal import Untraceable
from fedsgd.errors import DivergenceError, SettingError
from fedsgd.objective import Loss
from fedsgd.optim import GradientDescent, Optimizer
from fedsgd.samplers import MiniBatch, Sampler
from fedsgd.theory.step_size import safe_step_size
from fedsgd.training.curves import Curves, Metrics, choose_metrics
from fedsgd.training.learner import StreamLearner
from fedsgd.training.optimizers import as_factory, example_optimizer
from fedsgd.training.problem import Model, Problem
from fedsgd.training.program import Program
from fedsgd.training.schedule import TABLE_STEPS, Schedule, SchedulerFactory

DTYPES = {"float32": torch.float32, "float64": torch.float64}
MAX_POINTS = 100_000
_BLOCK_SECONDS = 0.5
_SNAPSHOT_BYTES = 2**26
_DIVERGED = 1e10  # Times the size of the starting weights or of the optimum.


@dataclass
class Recipe:
    """The parts and settings of a training, apart from its data.

    Args:
        model: An nn.Module, which is copied and left as it is. Or a callable that makes one, and
            is given `features` and `classes` if it takes them.
        sampler: Which samples an agent sees. By default one random row an update.
        optimizer: An optimizer class, a callable that makes one from parameters, or an optimizer
            built on the model's parameters.
        cooperation: Who exchanges what. By default `Centralized`.
        scheduler: A callable that makes a torch LR scheduler from an optimizer.
        loss: `loss(output, target)`, a mean over the batch. By default the model's own method.
        steps: Steps of each run: rounds for Federated, hops for TokenWalk.
        runs: Monte-Carlo repeats on the same problem.
        seed: Fixes the problem and every draw.
        points: How many evenly spaced steps are logged, besides step 0.
        engine: auto takes fused, unless the step cannot be compiled faithfully.
        dtype: By default the model's own.
        metrics: Names of standard metrics, or (name, metric) pairs. By default all that apply.
    """

    model: Model
    sampler: Sampler = field(default_factory=MiniBatch)
    optimizer: Any = GradientDescent
    cooperation: Cooperation = field(default_factory=Centralized)
    scheduler: SchedulerFactory | None = None
    loss: Loss | None = None
    steps: int = 1000
    runs: int = 1
    seed: int = 0
    points: int = 100
    engine: Literal["auto", "fused", "eager"] = "auto"
    dtype: Any = None
    metrics: Metrics | None = None

    def __post_init__(self) -> None:
        for name, kind in (("sampler", Sampler), ("cooperation", Cooperation)):
            if not isinstance(part := getattr(self, name), kind):
                raise SettingError(f"{name} must be an instance of fedsgd's {kind.__name__}, got {part!r}")
        if not callable(self.model):
            raise SettingError(f"model must be a torch.nn.Module, got {self.model!r}")
        self.steps, self.runs, self.points = (
            checks.count(name, getattr(self, name)) for name in ("steps", "runs", "points")
        )
        self.seed = checks.count("seed", self.seed, least=0)
        if min(self.points, self.steps) > MAX_POINTS:
            raise SettingError(f"points must be at most {MAX_POINTS:,}, got {self.points:,}")
        checks.choice("engine", self.engine, ("auto", "fused", "eager"))
        if self.dtype is not None:
            self.dtype = checks.choice("dtype", str(self.dtype).removeprefix("torch."), DTYPES)


class Simulation:
    def __init__(self, recipe: Recipe, data: AgentData) -> None:
        started = time.perf_counter()
        if not isinstance(data, AgentData):
            raise SettingError(
                f"data must be one of fedsgd's datamodules, such as Arrays(features, targets); got {data!r:.80}"
            )
        self.recipe, cooperation = recipe, recipe.cooperation
        self.problem = problem = Problem(
            recipe.model, recipe.loss, data, recipe.sampler,
            agents=cooperation.named_agents(), dtype=DTYPES.get(recipe.dtype), seed=recipe.seed,
        )  # fmt: skip
        self.notes = problem.notes
        cooperation.prepare(problem.weights.to(problem.dtype))
        self.updates = recipe.steps * recipe.runs * cooperation.updates
        self._models = cooperation.agents if cooperation.stacked else 1
        snapshot_bytes = recipe.runs * self._models * problem.model.size * problem.dtype.itemsize
        checks.fits_in_memory(
            f"The weights of {recipe.runs:,} runs", 4 * snapshot_bytes, "Lower runs or the number of agents."
        )

        self._set_up_optimizer()
        self.optimum = cache(lambda: problem.optimum(self.constraint))
        self.curves = Curves(
            choose_metrics(recipe.metrics, problem, self.optimum), recipe.steps, recipe.points
        )
        self._budget_metrics()
        self.learner = cooperation.learner = StreamLearner(
            problem,
            recipe.sampler,
            self._factory,
            lr=self.chosen_lr,
            constraint=self.constraint,
            slots=cooperation.slots,
        )
        self.program = Program(
            self.learner,
            cooperation,
            Schedule(recipe.scheduler, self.example_optimizer) if recipe.scheduler else None,
            averaged=self._is_ours and bool(self.example_optimizer.defaults.get("average")),
            norm_limit=_DIVERGED * self._weight_scale() * math.sqrt(self._models),
            most_stops=min(max(2, _SNAPSHOT_BYTES // snapshot_bytes), 128),
        )
        compiling = time.perf_counter()
        self.engine = self._choose_engine()
        self.seconds = {
            "setup": compiling - started,
            "compile": time.perf_counter() - compiling,
            "train": 0.0,
        }
        self.step, self._block_steps = 0, 0
        self.weights = problem.model.weights().expand(recipe.runs, self._models, -1)

    def _set_up_optimizer(self) -> None:
        recipe, model = self.recipe, self.problem.model
        self._factory = as_factory(recipe.optimizer, recipe.model)
        self.example_optimizer = example = example_optimizer(self._factory, model.weights(), model.shapes)
        self._is_ours = isinstance(example, Optimizer)
        self.constraint = example.constraint() if isinstance(example, Optimizer) else None
        if self.constraint and not recipe.cooperation.suits_constraints:
            raise SettingError(
                f"{type(recipe.cooperation).__name__} does not find the optimum when {type(example).__name__} "
                "projects on a set; drop the constraint, or choose another cooperation"
            )
        if self.constraint:
            start = model.weights()
            self.constraint.project_([start])
            model.load(start)
        self.chosen_lr = None
        if self._is_ours and (unset := [group for group in example.param_groups if group["lr"] is None]):
            self.chosen_lr = self._safe_lr()
            self.notes.append(
                f"No lr was given, so it is {self.chosen_lr:g}, from the problem's curvature and gradients."
            )
            for group in unset:
                group["lr"] = self.chosen_lr
        cooperation = recipe.cooperation
        if isinstance(cooperation, Federated) and type(example) is not GradientDescent:
            kept = (
                "kept by each agent between rounds"
                if cooperation.keep_state
                else "reset each round; cooperation.keep_state keeps it"
            )
            self.notes.append(f"Optimizer state is {kept}.")

    def _safe_lr(self) -> float:
        recipe, problem, cooperation = self.recipe, self.problem, self.recipe.cooperation
        variance, pooled = (
            recipe.sampler.variance,
            isinstance(cooperation, Centralized) or cooperation.agents == 1,
        )
        # An agent that steps on its own data alone meets that data's curvature, and its own optimum's pull.
        variance = variance * problem.weights.square().sum().item() if pooled else max(variance, 0.01)
        decays = self.example_optimizer.defaults.get("schedule", "constant") != "constant"
        return safe_step_size(
            problem.risk,
            problem.model.weights().to(problem.evaluated.dtype),
            variance=variance,
            worst_rows=min(1.0, variance) if pooled else 1.0,
            amplification=recipe.sampler.amplification * cooperation.amplification,
            horizon=1 if decays else recipe.steps,
            reach=self.constraint.reach(problem.model.size) if self.constraint else math.inf,
        )

    def _budget_metrics(self) -> None:
        size, batch = self.problem.model.size, getattr(self.recipe.sampler, "batch_size", 1)
        self.curves.thin_out(
            self.recipe.runs * self._models, size, self.updates * (10 + 0.2 * size * batch) * 1e-9
        )
        if self.curves.stride > 1:
            self.notes.append(
                f"Metrics that read all the data are measured at one logged point in {self.curves.stride}."
            )
        if any(metric.rows for metric in self.curves.metrics.values()) and not self.problem.is_exact:
            self.notes.append(
                f"The data is endless, so it is measured on a fixed sample of {self.problem.risk.rows:,} rows."
            )

    def _weight_scale(self) -> float:
        """How large sound weights could be, which depends on the units of the data."""
        source = self.problem.source
        rows = source.stand_in(1, 0) if isinstance(source, Endless) else source
        ratio = rows.targets.double().norm() / rows.features.double().norm().clamp(min=1e-100)
        return max(1.0, self.problem.model.weights().norm().item(), ratio.item())

    def _choose_engine(self) -> Engine:
        recipe, schedule, source = self.recipe, self.program.schedule, self.problem.source
        parts = {
            "model": self.problem.model.module,
            "loss": recipe.loss,
            "data": source.transform if isinstance(source, Endless) else None,
            "sampler": recipe.sampler,
            "optimizer": self._factory,
            "cooperation": recipe.cooperation,
        }

        def fused(parts: dict[str, Any]) -> Engine:
            return FusedEngine(self.program, recipe.runs, recipe.seed, parts, ignored=(nx.Graph,))

        if recipe.engine != "eager":
            reason = None
            if schedule:
                try:
                    schedule.compiled = True
                    return fused(parts | {"scheduler": recipe.scheduler})
                except Untraceable as refusal:
                    schedule.compiled, reason = False, refusal
            try:
                engine = fused(parts)
            except Untraceable as refusal:
                if recipe.engine == "fused":
                    raise SettingError(
                        f"The fused engine cannot run this step, because {refusal}."
                    ) from refusal
                self.notes.append(f"The step runs on the slow eager engine, because {refusal}.")
            else:
                self.notes += [
                    f"The scheduler runs in Python, at microseconds a step, because {reason}."
                ] * bool(reason)
                return engine
        return EagerEngine(self.program, recipe.runs, recipe.seed)

    @property
    def is_done(self) -> bool:
        return len(self.curves.rows) == len(self.curves.steps)

    def advance(self) -> list[dict[str, float]]:
        """Run one block, and give the rows of the logged points in it. The first block is step 0."""
        started = time.perf_counter()
        if self.recipe.cooperation.learner is not self.learner:
            raise SettingError("Another training is using this cooperation object; give each its own")
        logged, first, schedule = self.curves.steps, len(self.curves.rows), self.program.schedule
        length = (
            min(self._block_steps, TABLE_STEPS) if schedule and not schedule.compiled else self._block_steps
        )
        last_point = min(len(logged), first + self.program.most_stops - 1) - 1
        end = min(self.step + length, logged[last_point])
        points = logged[first : bisect_right(logged, end)]
        self.program.plan(self.step, [*points, end])
        self.engine()
        elapsed = time.perf_counter() - started
        # Blocks grow until one takes about _BLOCK_SECONDS. Their sizes never affect a result.
        self._block_steps = max(1, int((end - self.step) * min(30, _BLOCK_SECONDS / elapsed)))
        self.step = end

        snapshots = self.program.snapshots(self.engine.memory, len(points) + 1)
        failure = self.program.divergence(self.engine.memory)
        sound = len(points) if failure is None else bisect_right(points, failure[0] - 1)
        rows = self.curves.record(snapshots[:, :sound]) if sound else []
        if failure:
            raise self._diverged(*failure)
        self.weights = snapshots[:, -1].clone()
        self.seconds["train"] += time.perf_counter() - started
        return rows

    def _diverged(self, step: int, run: int) -> DivergenceError:
        lr = self.example_optimizer.param_groups[0].get("lr")
        smaller = f"a smaller optimizer.lr than {lr:g}" if isinstance(lr, int | float) else "smaller steps"
        if self._is_ours and self.chosen_lr is None:
            smaller += ", or leave it out to have a safe one chosen"
        return DivergenceError(
            f"Training diverged at step {step:,}{f' of run {run}' * (self.recipe.runs > 1)}: the weights became "
            f"huge or NaN. Try {smaller}. Features of unlike sizes also call for standardising.",
            step,
            run,
        )

    def output(self) -> Tensor:
        """The first run's model, or the mean of its agents' models."""
        return self.weights[0].mean(0)
