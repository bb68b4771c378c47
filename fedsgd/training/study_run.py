"""Trains the cells of a study, and keeps its folder."""

import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from torch import nn

from fedsgd import checks
from fedsgd.errors import DivergenceError, RankError, ResumeError, SettingError
from fedsgd.objective import copy_of
from fedsgd.parts import UNRECORDED
from fedsgd.plot_settings import PlotSettings
from fedsgd.ranks import Group, Ranks, join
from fedsgd.theory.problem import Problem
from fedsgd.training import dealing
from fedsgd.training.division import adopt_first_start
from fedsgd.training.experiment import Experiment
from fedsgd.training.folder import RunFolder
from fedsgd.training.identity import identity_of_data, identity_of_recipe, require_same_everywhere
from fedsgd.training.run import CHECKPOINT_SECONDS, Training, kept_in
from fedsgd.training.setup import Problems
from fedsgd.training.standard_metrics import metric_names
from fedsgd.training.study import Cell, Study


def _run_cell(
    cell: Cell,
    experiment: Experiment,
    out: Path | None,
    on_accepted: Callable[[], None],
    ranks: Ranks,
    **options: Any,
) -> None:
    try:
        with ranks.together():
            training = Training(
                experiment, cell.arguments["data"], out=out, config=cell.config, ranks=ranks, **options
            )
    except ResumeError as error:
        raise ResumeError(f"In {cell.name}: {error.args[0]}") from None
    except SettingError as error:
        cell.status, cell.error = "refused", str(error)
        cell.folder = None
        return
    cell.default_lr = experiment.simulation.rule.chosen_lr
    try:
        with ranks.together():
            on_accepted()
            cell.status, cell.result = "finished", training.run()
        if cell.result.has_blown_up:
            cell.status, cell.error = "diverged", "It counts as diverged: its error grew over a hundredfold."
    except DivergenceError as error:
        cell.status, cell.error, cell.result = "diverged", str(error), experiment.result()
    except KeyboardInterrupt, SystemExit, RankError:
        with suppress(RankError):
            cell.status, cell.result = "interrupted", experiment.result()
        raise
    finally:
        training.log_hparams(cell.labels | {"status": cell.status})


def _folder_name(number: str, label: str) -> str:
    """Whole words only, since a number that is cut short would mislead."""
    words = [number, *(re.sub(r"[^\w.=+-]+", "_", word) for word in label.split(", "))]
    while len("_".join(words).encode()) > 120:
        words.pop()
    return "_".join(words)


def _require_same_cells(folder: RunFolder, study: Study) -> None:
    """Each cell compares its own settings and data."""
    stored = [entry["name"] for entry in (folder.summary() or study.summary).get("cells", ())]
    if stored != (names := [cell.name for cell in study.cells]):
        old, new = next(pair for pair in zip_longest(stored, names) if pair[0] != pair[1])
        raise ResumeError(
            f"The sweep has changed: it had {old or 'no cell'} where it now has {new or 'none'}."
        )


class _Work:
    """The cells' trainings, which any process may be asked for."""

    def __init__(self, study: Study, verbose: bool, options: dict[str, Any]) -> None:
        self._study, self._verbose, self._options, self._problems = study, verbose, options, Problems()
        self._pending = dict(enumerate(map(self._experiment, study.cells)))
        for place, cell in enumerate(study.cells):
            cell.steps = self._pending[place].recipe.steps

    @staticmethod
    def _experiment(cell: Cell) -> Experiment:
        return Experiment(**{key: value for key, value in cell.arguments.items() if key != "data"})

    def train(
        self,
        path: Path | None,
        on_accepted: Callable[[], None],
        place: int,
        ranks: Ranks,
        *,
        is_dealt: bool = False,
    ) -> None:
        cell = self._study.cells[place]
        if self._verbose and ranks.is_first:
            print(
                f"[{place + 1}/{len(self._study.cells)}] {cell.name}",
                flush=True,
                file=sys.stderr if is_dealt else None,
            )
        is_followed = self._verbose and not is_dealt
        prefix = "  " if is_followed else f"{cell.name}: "
        options = self._options | {"problems": self._problems, "progress": is_followed, "note_prefix": prefix}
        options["resume"] = path is not None and options["resume"]
        _run_cell(
            cell, self._pending.pop(place), path and path / str(cell.folder), on_accepted, ranks, **options
        )
        if cell.error and ranks.is_first:
            print(f"{prefix}{'Refused: ' * (cell.status == 'refused')}{cell.error}", file=sys.stderr)

    def _problem(self, place: int) -> Problem:
        cell = self._study.cells[place]
        recipe, data = self._experiment(cell).recipe, cell.arguments["data"]
        recipe.fit_to(data)
        return self._problems.of(recipe, data)

    def blank_model(self, place: int) -> nn.Module:
        return copy_of(self._problem(place).model.module).eval()

    def align(self, ranks: Ranks) -> None:
        """Cells that different processes train must still be comparable."""
        models = [cell.arguments["model"] for cell in self._study.cells]
        for model in {id(model): model for model in models}.values():
            adopt_first_start(model, ranks)
        identity = {
            f"{key} of cell {place + 1}": value
            for place, one in self._pending.items()
            for key, value in identity_of_recipe(
                one.recipe, self._study.cells[place].arguments["data"]
            ).items()
        }
        with suppress(SettingError):  # The cell itself will report it.
            identity = identity_of_data(self._problem(0)) | identity
        require_same_everywhere(ranks, identity)


def _train_cells(
    study: Study, work: _Work, path: Path | None, on_accepted: Callable[[], None], ranks: Ranks
) -> None:
    """Whole cells are dealt out if there are enough, since their set-up is then shared out too."""
    is_dealt = isinstance(ranks, Group) and len(study.cells) >= ranks.size
    if isinstance(ranks, Group) and is_dealt and (path is None or dealing.all_see(ranks, path)):
        work.align(ranks)
        dealing.deal(
            ranks, study.cells, partial(work.train, path, on_accepted, is_dealt=True), work.blank_model
        )
    else:
        for place in range(len(study.cells)):
            work.train(path, on_accepted, place, ranks)


def _report(study: Study, verbose: bool) -> None:
    if len(rates := {cell.default_lr for cell in study.cells} - {None}) > 1:
        advice = "Give optimizer.lr to compare them at one."
        print(f"The cells have {len(rates)} different default step sizes. {advice}", file=sys.stderr)
    if verbose:
        summaries = [result.summary for result in study.results.values()]
        updates, seconds = sum(s["updates"] for s in summaries), sum(s["seconds"]["train"] for s in summaries)
        engines = " and the ".join(sorted({summary["engine"] for summary in summaries}))
        print(f"{updates:,} updates in {seconds:.2f} s on the {engines} engine")
        study.announce()


def _keep_and_train(
    study: Study,
    work: _Work,
    folder: RunFolder | None,
    config: dict[str, Any],
    draw: Callable[[RunFolder], None],
    ranks: Ranks,
) -> None:
    path = ranks.of_first(folder.path.absolute() if folder else None)
    for number, cell in enumerate(study.cells if path else (), start=1):
        cell.folder = _folder_name(f"{number:0{len(str(len(study.cells)))}}", study.label(cell, study.keys))
    if folder and folder.is_resumed:
        _require_same_cells(folder, study)
        folder.lock()
    elif folder:
        folder.claim(config)

    @cache
    def write_plan() -> None:
        """Only now is a resumed study known to be the same one. If it is killed, this says what is left."""
        if folder:
            folder.write_config(config)
            folder.write_summary(study.summary)

    try:
        with ranks.together():
            _train_cells(study, work, path, write_plan, ranks)
    except KeyboardInterrupt as interrupt:
        kept = f" The study so far is in {folder.path}." if folder and study.results else ""
        raise KeyboardInterrupt(f"{str(interrupt) or 'Interrupted.'}{kept}") from None
    finally:
        if folder:
            folder.unlock()
        if folder and study.results:
            write_plan()
            folder.write_study(study.curves, study.summary)
            draw(folder)
        elif folder and not write_plan.cache_info().currsize:
            folder.release()


def run_study(
    cells: list[Cell],
    *,
    out: str | Path | None,
    verbose: bool,
    plot: Mapping[str, Any] | None,
    config: dict[str, Any] | None = None,
    resume: bool = False,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    devices: int | None = None,
    num_nodes: int | None = None,
) -> Study:
    """Train all cells. One that diverges or is refused is reported, and the others go on."""
    study, plot = Study(cells), dict(plot or {})
    figure = checks.filled(PlotSettings, plot, "plot.")
    checks.choice("plot.x", figure.x, study.abscissas)
    figure.chosen({name for cell in cells for name in metric_names(cell.arguments.get("metrics"))})
    # What suits the comparison may not suit each cell, whose own figure shows all that it has.
    own_figure = {name: value for name, value in plot.items() if name in ("y", "log_x", "theory")}
    options = {"plot": own_figure, "resume": resume, "checkpoint_seconds": checkpoint_seconds}
    work, ranks = _Work(study, verbose, options), join(devices, num_nodes)

    def draw(folder: RunFolder) -> None:
        folder.write_figure(lambda path: study.plot(path, **plot), figure.format)

    with ranks.watched():
        require_same_everywhere(ranks, {f"cell {place + 1}": cell.name for place, cell in enumerate(cells)})
        folder = RunFolder.of(**kept_in(out, resume)) if ranks.is_first else None
        _keep_and_train(study, work, folder, config or {"sweep": UNRECORDED}, draw, ranks)
    if not study.results:
        raise SettingError(f"No cell of the sweep could be trained. {cells[0].error}")
    if ranks.is_first:
        _report(study, verbose)
    return study
