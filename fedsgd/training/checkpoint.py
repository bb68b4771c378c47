"""What fedsgd adds to a Lightning checkpoint, and how a training goes on from it."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedsgd.engines import trees
from fedsgd.engines.base import EagerEngine
from fedsgd.engines.primitives import DISPENSABLE, Column
from fedsgd.engines.refusal import Untraceable
from fedsgd.errors import ResumeError
from fedsgd.training.identity import identity_of, require_same
from fedsgd.training.optimizers import Stepper
from fedsgd.training.program import PASSING
from fedsgd.training.python_state import Decoder, Encoder, PartsState
from fedsgd.training.result import about_output
from fedsgd.training.simulation import Simulation
from fedsgd.training.storage import FORMAT

#: Tensors and plain values only, so that it loads with `weights_only=True`.
State = dict[str, Any]
#: By the run and the slot.
ByRun = dict[tuple[int, int], Any]


def _plain_state(stepper: Stepper) -> dict[str, Any]:
    """The tensors and plain values of a real optimizer, by path."""
    optimizer = stepper.optimizer
    attributes = {
        name: value
        for name, value in vars(optimizer).items()
        if name not in ("state", "param_groups", "defaults")
    }
    leaves = trees.flatten({**optimizer.state_dict(), "attributes": attributes})
    return {
        path: leaf.detach() if isinstance(leaf, Tensor) else leaf
        for path, leaf in leaves.items()
        if isinstance(leaf, Tensor) or type(leaf) in (int, float, bool, str)
    }


def _is_lasting(name: str) -> bool:
    """Snapshots are written anew in each block. A fault ends the run, so a checkpoint holds none."""
    return "snapshots" not in name.partition("/")[0] and not name.startswith(("fault/", PASSING))


def _merged(states: list[State]) -> State:
    """Those of several stretches of runs, as one process with all the runs would have it."""
    whole, *others = states
    if not others:
        return whole
    tables = [{(name, x.shape[1:], x.dtype): x for name, x in state["tables"]} for state in states]
    whole["tables"] = [
        # The eager engine makes a column when it is first used, which not all runs may have done.
        (
            name,
            torch.cat(
                [
                    own[name, shape, dtype]
                    if (name, shape, dtype) in own
                    else torch.zeros(len(state["weights"]), *shape, dtype=dtype)
                    for own, state in zip(tables, states, strict=True)
                ]
            ),
        )
        for name, shape, dtype in dict.fromkeys(key for own in tables for key in own)
    ]
    whole["weights"] = torch.cat([state["weights"] for state in states])
    for other in others if "generators" in whole else ():
        whole["generators"] += other["generators"]
        whole["optimizers"] |= other["optimizers"]
        if "unresumable" in other:
            whole["unresumable"] = other["unresumable"]
        elif "python" in whole:
            for live, more in zip(whole["python"]["live"], other["python"]["live"], strict=True):
                live |= more
    return whole


class Checkpointer:
    """Made before the first step, since it notes how the parts were then."""

    def __init__(self, simulation: Simulation, data: Any) -> None:
        self.simulation, self.identity = simulation, identity_of(simulation, data)
        self._parts = (
            PartsState(*simulation.watched()) if isinstance(simulation.engine, EagerEngine) else None
        )
        self._optimizers = [one for one in (simulation.learner.optimizers, simulation.learner.server) if one]

    def state(self) -> State:
        """All processes must ask for it, and only in the first is it whole."""
        return _merged(self.simulation.share.to_first(self._own_state()))

    def _own_state(self) -> State:
        simulation = self.simulation
        engine = simulation.engine
        optimum = simulation.setup.optimum() if simulation.setup.optimum.cache_info().currsize else None
        state = {
            "format": FORMAT,
            "engine": engine.name,
            "device": engine.device,
            "seed": engine.seed,
            "step": simulation.step,
            "chosen_lr": simulation.rule.chosen_lr,
            "curves": [dict(row) for row in simulation.curves.rows],
            "weights": simulation.weights.clone(),
            "optimum": optimum and optimum.weights,
            "seconds": simulation.seconds["train"],
            "about": json.loads(json.dumps(about_output(simulation))),  # Without any NumPy numbers.
            "identity": self.identity,
            # One name can stand for several columns, when a number starts as an int and becomes a float.
            "tables": [
                (column.name, x.clone()) for column, x in engine.memory.items() if _is_lasting(column.name)
            ],
        }
        if isinstance(engine, EagerEngine):
            live = simulation.learner.optimizers.live
            state["optimizers"] = self._renumbered(live, _plain_state)
            state["generators"] = list(engine.generator_states)
            state |= self._objects()
            warning = f"The run cannot be resumed, because {state.get('unresumable')}."
            simulation.notes += [warning] * ("unresumable" in state and warning not in simulation.notes)
        if simulation.is_torn:
            state["unresumable"] = "it was saved in the middle of a block"
        return state

    def _renumbered(self, live: ByRun, encode: Callable[[Any], Any]) -> ByRun:
        """By the run's number among all runs, and the slot."""
        return {(self.simulation.share.first + run, slot): encode(x) for (run, slot), x in live.items()}

    def _objects(self) -> State:
        assert self._parts
        shared = self._parts.watch
        try:
            live = [self._renumbered(one.live, lambda x: Encoder(shared)(x)) for one in self._optimizers]
            return {
                "python": {"live": live, "parts": self._parts.encoded(), "block": self.simulation.block_steps}
            }
        except Untraceable as refusal:
            return {"unresumable": str(refusal)}

    def restore(self, state: State) -> None:
        simulation = self.simulation
        if simulation.curves.rows:
            raise ResumeError("This Experiment has already begun; make a new one.")
        if "identity" in state:
            require_same(state["identity"], self.identity)
        else:
            simulation.notes.append(
                "The checkpoint has no record of its data, so make sure that it is the same."
            )
        if state["step"] > simulation.recipe.steps:
            raise ResumeError(
                f"It has taken {state['step']:,} steps, and steps is {simulation.recipe.steps:,}."
            )
        if state["engine"] != simulation.engine.name:
            raise ResumeError(f"engine was {state['engine']}, and is now {simulation.engine.name}.")
        if "unresumable" in state or (self._parts and "python" not in state):
            reason = state.get("unresumable", "the eager engine's objects were not stored in full")
            raise ResumeError(f"Its checkpoint holds the weights, but not all that the steps need: {reason}.")
        if state["curves"]:
            simulation.advance()  # Step 0 gives every table its form.
            self._restore_tables(state["tables"])
            if isinstance(simulation.engine, EagerEngine):
                simulation.engine.generator_states = list(simulation.share.own(state["generators"]))
                self._restore_objects(state["python"])
            simulation.go_on_from(state["step"], state["curves"], state.get("python", {}).get("block", 1))
            simulation.seconds["train"] = state.get("seconds", 0.0)

    def _restore_tables(self, tables: list[tuple[str, Tensor]]) -> None:
        memory = self.simulation.engine.memory
        own = ((name, self.simulation.share.own(x)) for name, x in tables if _is_lasting(name))
        stored = {(name, tuple(x.shape), x.dtype): x for name, x in own}
        columns = {
            (column.name, (memory.runs, column.rows, *column.shape), column.dtype): column
            for column in memory
            if _is_lasting(column.name)
        }
        # Only the eager engine makes columns as it goes.
        unmatched = columns.keys() - stored.keys() if self._parts else columns.keys() ^ stored.keys()
        if strange := [name for name, *_ in unmatched if not name.startswith(DISPENSABLE)]:
            raise ResumeError(f"The state '{min(strange)}' has another form. Has the code changed?")
        for (name, shape, dtype), values in stored.items():
            memory[columns.get((name, shape, dtype)) or Column(name, shape[1], shape[2:], dtype)].copy_(
                values
            )

    def _restore_objects(self, saved: State) -> None:
        assert self._parts
        share = self.simulation.share
        for replicas, live in zip(self._optimizers, saved["live"], strict=True):
            with torch.random.fork_rng(devices=[]):
                replicas.live = {
                    (run - share.first, slot): Decoder()(x, replicas.build(self.simulation.start))
                    for (run, slot), x in live.items()
                    if 0 <= run - share.first < share.runs
                }
        self._parts.restore(saved["parts"])
