"""All runs of one training: sets them up, picks the engine, and advances them block by block."""

import math
import time
from bisect import bisect_right
from contextlib import ExitStack

import networkx as nx
from torch import Tensor

from fedsgd import checks
from fedsgd.data import AgentData
from fedsgd.engines.base import EagerEngine
from fedsgd.errors import SettingError
from fedsgd.optim import Simplex
from fedsgd.ranks import ALONE, Ranks
from fedsgd.training import failures
from fedsgd.training.buffers import buffers_for, mean_of
from fedsgd.training.curves import Curves
from fedsgd.training.division import adopt_first_start, divide
from fedsgd.training.engine_choice import Watched
from fedsgd.training.forecast import PREDICTED, Forecast
from fedsgd.training.heap import trim_heap
from fedsgd.training.learner import Fault, StreamLearner
from fedsgd.training.metrics import with_buffers
from fedsgd.training.recipe import Recipe
from fedsgd.training.regret import SAMPLED_ROWS
from fedsgd.training.schedule import TABLE_STEPS, Schedule
from fedsgd.training.setup import Problems, Setup
from fedsgd.training.standard_metrics import choose_metrics, standard_names

_BLOCK_SECONDS = 0.5
_GROUP_SECONDS, _FEWEST_GROUPS = 0.05, 10
_GROUP_BYTES = 2**22  # Metrics on more weights than this would miss the caches, and wait for fresh pages.
_EAGER_BLOCK_UPDATES = 300
_SNAPSHOT_BYTES, _LARGE_MODEL_BYTES = 2**26, 2**20
_DIVERGED = 1e10  # Times the size that sound weights could have.


class Simulation:
    def __init__(
        self, recipe: Recipe, data: AgentData, problems: Problems | None = None, ranks: Ranks = ALONE
    ) -> None:
        started = time.perf_counter()
        adopt_first_start(recipe.model, ranks)
        self.setup = setup = Setup(recipe, data, problems)
        self.recipe, cooperation = recipe, recipe.cooperation
        self.problem, self.rule = problem, rule = setup.problem, setup.rule
        self.notes = problem.notes
        self.updates = round(recipe.steps * recipe.runs * cooperation.updates)
        self._models = cooperation.agents if cooperation.stacked else 1
        buffers = buffers_for(setup)
        model_bytes = problem.model.size * problem.dtype.itemsize + sum(x.nbytes for x in buffers.start)
        snapshot_bytes = recipe.runs * self._models * model_bytes
        checks.fits_in_memory(
            f"The weights of {recipe.runs:,} runs", 4 * snapshot_bytes, "Lower runs or the number of agents."
        )

        self.curves = Curves(choose_metrics(setup), recipe.steps, recipe.points)
        self._budget_metrics()
        self._note_references()
        # A user's own metric may bear a standard name, and the theory says nothing of that.
        standard = standard_names(recipe.metrics)
        predicted = [name for name in PREDICTED if name in self.curves.metrics and name in standard]
        self.forecast = Forecast(setup, predicted, self.curves.steps)
        self.notes += self.forecast.notes
        self.learner = cooperation.learner = StreamLearner(
            problem,
            setup.sampler,
            rule.factory,
            chosen=rule.chosen,
            constraint=rule.constraint,
            slots=cooperation.slots,
            server=rule.server,
            buffers=buffers,
        )
        steps = {
            "learner": self.learner,
            "cooperation": cooperation,
            "schedule": Schedule(recipe.scheduler, rule.example) if recipe.scheduler else None,
            "averaged": rule.averaged,
            "excess": self.curves.excess,
            "norm_limit": _DIVERGED * self._weight_scale() * math.sqrt(self._models),
            "most_stops": min(max(2, _SNAPSHOT_BYTES // snapshot_bytes), 128),
        }
        compiling, is_large = time.perf_counter(), model_bytes > _LARGE_MODEL_BYTES
        if is_large:
            trim_heap()
        self.share, self.program, self.engine = divide(steps, recipe, ranks, self.watched(), self.notes)
        if is_large:
            trim_heap()
        self.seconds = {
            "setup": compiling - started,
            "compile": time.perf_counter() - compiling,
            "train": 0.0,
        }
        self.step, self.block_steps = 0, 0
        #: Whether a block has begun and not ended, so that the state is of no one step.
        self.is_torn = False
        self.curves.group = self._points_in_a_group(snapshot_bytes)
        self.start = problem.model.weights()
        #: Of this process's runs, as (runs, models, size).
        self.weights = self.start.expand(self.share.runs, self._models, -1)
        #: Beside `weights`, each buffer that the model changes.
        self.buffers = [x.expand(self.share.runs, self._models, *x.shape) for x in buffers.start]
        self._output = self.start, buffers.start

    def _expected_seconds(self) -> float:
        work = self.problem.row_work * self.recipe.sampler.nominal_batch_size(1)
        return self.updates * (10 + 0.2 * work) * 1e-9

    def _points_in_a_group(self, snapshot_bytes: int) -> int:
        """The rounding of a metric depends on the points that are measured with it, so the clock must not."""
        schedule = self.program.schedule
        if self.engine.name != "fused" or (schedule and not schedule.compiled):
            return 1
        affordable = _GROUP_SECONDS * len(self.curves.steps) / max(self._expected_seconds(), 1e-9)
        fitting = min(_GROUP_BYTES // snapshot_bytes, self.program.most_stops - 1)
        return max(1, min(int(affordable), fitting, len(self.curves.steps) // _FEWEST_GROUPS))

    def _budget_metrics(self) -> None:
        sizes = self.recipe.runs, self._models, self.problem.measuring_work
        if (sampled := self.curves.thin_out(*sizes, self._expected_seconds())) < self._models:
            self.notes.append(
                f"Metrics that read all the data are means over {sampled:,} agents, picked at random."
            )
        if (stride := self.curves.stride) > 1:
            points = (
                "the first and the last point"
                if stride >= len(self.curves.steps) - 1
                else f"one logged point in {stride}"
            )
            self.notes.append(f"Metrics that read all the data are measured at {points}.")
        if self.curves.excess and not self.curves.excess.is_exact:
            self.notes.append(f"Each step's share of the regret is estimated from {SAMPLED_ROWS} fresh rows.")
        if any(metric.rows for metric in self.curves.metrics.values()) and not self.problem.is_exact:
            rows = self.problem.risk.rows
            self.notes.append(
                f"The endless data is measured on a fixed sample{f' of {rows:,} rows' * (rows > 1)}."
            )

    def _note_references(self) -> None:
        if self.recipe.metrics is None and (optimum := self.setup.optimum()).weights is None:
            lost = "msd" if optimum.risk is not None else "excess_risk or msd"
            lost = lost if "risk" in self.curves.metrics else "risk to measure"
            self.notes.append(f"There is no {lost}, because {optimum.reason}.")
        domain = self.rule.constraint
        if domain and not isinstance(domain, Simplex) and "excess_risk" in self.curves.metrics:
            best = self.setup.optimum().point
            if best is not None and domain.slack(best).min() < 1e-6:
                self.notes.append(
                    "The optimum is on the edge of the domain, so a larger one may allow a lower risk."
                )
        if "msd" in self.curves.metrics and (error := self.problem.optimum_error(self.rule.constraint)):
            self.notes.append(
                f"The optimum is that of a fixed sample, so an msd below about {error:.1g} is its error."
            )

    def _weight_scale(self) -> float:
        """How large sound weights could be, which depends on the units of the data."""
        rows = self.problem.source.examples()
        ratio = rows.targets.double().norm() / rows.features.double().norm().clamp(min=1e-100)
        return max(1.0, self.problem.model.weights().norm().item(), ratio.item())

    def watched(self) -> Watched:
        recipe, source = self.recipe, self.problem.source
        parts = {
            "model": self.problem.model.module,
            "loss": recipe.loss,
            "data": getattr(source, "transform", None) or getattr(source, "advance", None),
            "sampler": recipe.sampler,
            "optimizer": self.rule.factory,
            "cooperation": recipe.cooperation,
            "privacy": recipe.privacy,
            "server_optimizer": self.rule.server,
        }
        # Buffers that the step changes are in its tables. The module's own only show the latest output.
        return parts, (nx.Graph, *(self.problem.model.buffers() if self.learner.buffers.start else ()))

    @property
    def is_done(self) -> bool:
        return len(self.curves.rows) == len(self.curves.steps)

    def _next_stops(self) -> tuple[list[int], int]:
        """The next block's logged steps, in whole groups, and its last step."""
        logged, first, schedule = self.curves.steps, len(self.curves.rows), self.program.schedule
        is_tabled, group = schedule and not schedule.compiled, self.curves.group if first else 1
        end = min(
            self.step + (min(self.block_steps, TABLE_STEPS) if is_tabled else self.block_steps), logged[-1]
        )
        groups, most = (
            -(-(bisect_right(logged, end) - first) // group),
            (self.program.most_stops - 1) // group,
        )
        points = logged[first : first + min(groups, most) * group]
        return points, points[-1] if groups >= most else max([end, *points])

    def go_on_from(self, step: int, rows: list[dict[str, float]], block_steps: int) -> None:
        """Once the tables hold the state after this step."""
        self.step, self.curves.rows = step, rows
        self.curves.steps = [int(row["step"]) for row in rows] + [x for x in self.curves.steps if x > step]
        if (schedule := self.program.schedule) and not schedule.compiled:
            for done in range(0, step, TABLE_STEPS):
                schedule.fill(done, min(TABLE_STEPS, step - done))
        self.block_steps = 0
        self.advance()  # A block of no steps shows the weights.
        self.block_steps = block_steps
        self.show_output()

    def advance(self) -> list[dict[str, float]]:
        """Run one block, and give the rows of the logged points in it. The first block is step 0."""
        started = time.perf_counter()
        if self.recipe.cooperation.learner is not self.learner:
            raise SettingError("Another training is using this cooperation object; give each its own")
        points, end = self._next_stops()
        self.is_torn = True
        self._run_block([*points, end])
        seconds, failure = self._outcome(time.perf_counter() - started)
        self.block_steps = self._next_block(end - self.step, seconds)
        self.step = end

        snapshots = self.program.snapshots(self.engine.memory, len(points) + 1)
        sound = len(points) if failure is None else bisect_right(points, failure[0] - 1)
        regrets = self.program.regrets(self.engine.memory, sound)
        buffers = self.program.buffers(self.engine.memory, len(points) + 1)
        packed = self.problem.evaluated.packed(buffers, 3)[:, :sound] if buffers else None
        rows = []
        for first in range(0, sound, self.curves.group):
            group = slice(first, min(sound, first + self.curves.group))
            rows += self.curves.record(
                self.share, snapshots[:, group], *(x if x is None else x[:, group] for x in (regrets, packed))
            )
        if failure:
            raise failures.divergence(self.setup, *failure, self._fault(*failure))
        self.weights, self.buffers = snapshots[:, -1].clone(), [x[:, -1].clone() for x in buffers]
        self._output = self.share.of_first((self.weights[0].mean(0), mean_of([x[0] for x in self.buffers])))
        self.is_torn = False
        return rows

    def _outcome(self, seconds: float) -> tuple[float, tuple[int, int] | None]:
        """The block's time in the slowest process, and the step and the run of the first divergence."""
        own = self.program.divergence(self.engine.memory)
        times, found = zip(
            *self.share.ranks.gather((seconds, own and (own[0], self.share.first + own[1]))), strict=True
        )
        return max(times), min(filter(None, found), default=None)

    def _fault(self, step: int, run: int) -> Fault | None:
        own = self.program.fault(self.engine.memory, step, run - self.share.first)
        return next(filter(None, self.share.gather(own)), None)

    def _run_block(self, stops: list[int]) -> None:
        with ExitStack() as guards:
            if isinstance(self.engine, EagerEngine):
                guards.enter_context(failures.keeping_buffers(self.problem.model))
                if self.step:  # The first step may set up constants.
                    guards.enter_context(failures.sharing_no_state(self.recipe, self.watched()[1]))
            self.program.run(self.engine, self.step, stops)

    def _next_block(self, steps: int, seconds: float) -> int:
        if isinstance(self.engine, EagerEngine):
            # Runs take turns block by block and may share Python state, so the clock must have no say.
            return max(1, _EAGER_BLOCK_UPDATES * self.recipe.steps // max(1, self.updates)) if steps else 1
        return max(1, int(steps * min(30, _BLOCK_SECONDS / seconds)))

    def output(self) -> Tensor:
        """The first run's model, or the mean of its agents' models."""
        return self._output[0]

    def show_output(self) -> None:
        """Put it into the module, with its buffers."""
        self.problem.model.load(*self._output)

    def measurable(self, weights: Tensor) -> Tensor:
        """The `weights` of all runs, followed by the buffers that belong to them."""
        packed = (
            self.share.of_all_runs(self.problem.evaluated.packed(self.buffers, 2)) if self.buffers else None
        )
        return with_buffers(weights, packed)
