"""What fedsgd adds to a Lightning checkpoint. All of it loads with `weights_only=True`."""

from typing import Any

from torch import Tensor

from fedsgd.engines import trees
from fedsgd.engines.base import EagerEngine
from fedsgd.training.optimizers import Stepper
from fedsgd.training.result import FORMAT
from fedsgd.training.simulation import Simulation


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
        path: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf
        for path, leaf in leaves.items()
        if isinstance(leaf, Tensor) or type(leaf) in (int, float, bool, str)
    }


def training_state(simulation: Simulation) -> dict[str, Any]:
    engine, memory = simulation.engine, simulation.engine.memory
    state = {
        "format": FORMAT,
        "engine": engine.name,
        "device": engine.device,
        "seed": engine.seed,
        "step": simulation.step,
        "chosen_lr": simulation.rule.chosen_lr,
        "curves": [dict(row) for row in simulation.curves.rows],
        "weights": simulation.weights.clone(),
        # One name can stand for several columns, when a number starts as an int and becomes a float.
        "tables": [
            (column.name, values.clone()) for column, values in memory.items() if column.name != "snapshots"
        ],
    }
    if isinstance(engine, EagerEngine):
        state["optimizers"] = {
            key: _plain_state(stepper) for key, stepper in simulation.learner.optimizers.live.items()
        }
        if server := simulation.learner.server:
            state["server"] = {run: _plain_state(stepper) for (run, _), stepper in server.live.items()}
        state["generators"] = list(engine.generator_states)
    return state
