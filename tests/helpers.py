import networkx as nx
import numpy as np
import torch

import fedsgd
from fedsgd.datamodules import Arrays, SyntheticLinear
from fedsgd.engines import Table, each, when
from fedsgd.engines.base import EagerEngine
from fedsgd.engines.batched import BatchedEngine
from fedsgd.engines.fused import FusedEngine
from fedsgd.engines.primitives import SharedTable, machine
from fedsgd.models import LinearRegression


def run_on(engine, function, *inputs, runs=1, seed=0):
    """`function(*inputs)` as a program, with the inputs hidden from the tracer. Gives (runs, ...)."""
    tables, output = [SharedTable(value[None].contiguous()) for value in inputs], Table("output", 1)

    def program():
        output.write(0, function(*(table.read(0) for table in tables)))

    if engine == "eager":
        runner = EagerEngine(program, runs, seed)
    else:
        runner = (FusedEngine if engine == "fused" else BatchedEngine)(program, runs, seed, {"f": function})
    runner()
    return fedsgd.engines.trees.map_tree(lambda _, leaf: leaf[:, 0], output.contents(runner.memory))


def assert_compiles_right(function, *inputs, **tolerances):
    expected, actual = (run_on(engine, function, *inputs) for engine in ("eager", "fused"))
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


def assert_batches_right(function, *inputs, **tolerances):
    """In two runs of three turns each, whose real inputs all differ. The second turn sits out."""

    def in_lanes(*values):
        def turn(k):
            own = [x * (1 - (k + 3 * machine().run) / 16) if x.is_floating_point() else x for x in values]
            alone = function(*own)
            return alone, when(k != 1, lambda _: function(*(x.flip(0) if x.dim() else x for x in own)), alone)

        return function(*values), each(3, turn)

    expected, actual = (run_on(engine, in_lanes, *inputs, runs=2) for engine in ("eager", "batched"))
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


def train(model=None, data=None, **settings):
    """A quiet training, by default of least squares on a few continuous rows."""
    model = LinearRegression(l2=0.01) if model is None else model
    data = data or SyntheticLinear(3, rows=[5, 9, 6], heterogeneity=0.5)
    return fedsgd.train(model, data, **{"verbose": False, "metrics": [], "points": 3, **settings})


def assert_same_weights(left, right):
    assert right.weights.abs().max() > 1e-3, "the weights must have moved for the comparison to mean anything"
    torch.testing.assert_close(left.weights, right.weights, rtol=0, atol=1e-9)


# Four agents with risks ½·H_k·(w − c_k)², whose mean is least at w = 0.3.
CURVATURES, CENTRES = np.array([1.0, 2, 3, 4]), np.array([3.0, -1, 2, -1])
KITE = nx.Graph([(0, 1), (1, 2), (1, 3), (2, 3)])


def train_four_agents(lr, **settings):
    features = np.sqrt(CURVATURES)
    data = Arrays(features[:, None], features * CENTRES, agent_ids=range(4))
    return train(
        LinearRegression(bias=False), data, optimizer=fedsgd.optim.GradientDescent(lr=lr), **settings
    )
