"""Deals the cells of a study out to processes, and brings their results together."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from fedsgd.errors import RankError
from fedsgd.ranks import Group, Ranks
lazy from fedsgd.training.study import Cell

_OUTCOME = ("status", "error", "folder", "default_lr")


def all_see(ranks: Ranks, folder: Path) -> bool:
    """Whether the first process's folder is on a file system that the others share."""
    probe = ranks.of_first(folder / f".probe-{uuid.uuid4().hex}")
    if ranks.is_first:
        probe.touch()
    try:
        ranks.gather(None)
        return all(ranks.gather(probe.exists()))
    finally:
        if ranks.is_first:
            probe.unlink()


def _packed(cell: Cell) -> tuple[dict[str, Any], dict[str, Any]]:
    """Without the user's classes, which may not bear pickling."""
    outcome = {name: getattr(cell, name) for name in _OUTCOME}
    if cell.result is None:
        return outcome, {}
    return outcome | {"result": replace(cell.result, model=nn.Identity(), _data=None)}, dict(
        cell.result.model.state_dict()
    )


def deal(
    ranks: Group,
    cells: list[Cell],
    train: Callable[[int, Ranks], None],
    blank_model: Callable[[int], nn.Module],
) -> None:
    """`train(place, ranks)` each cell in one process. Then all have all outcomes, also if one has failed."""
    apart, own, failure = ranks.apart(), [], None
    try:
        for place in ranks.share_of(len(cells)):
            if not apart.is_halted:
                own.append(place)
                train(place, apart)
    except BaseException as error:
        # A process that was only told to stop leaves it to the one that failed to say why.
        failure = None if isinstance(error, RankError) and apart.is_halted else error
        apart.halt()
    for outcomes in ranks.gather({place: _packed(cells[place]) for place in own}):
        for place in sorted(outcomes.keys() - own):
            outcome, weights = outcomes[place]
            vars(cell := cells[place]).update(outcome)
            if cell.result:
                cell.result.model, cell.result._data = blank_model(place), type(cell.arguments["data"])
                cell.result.model.load_state_dict(weights)
    with ranks.together():
        if failure:
            raise failure
