"""The point that multitask diffusion aims at."""

from typing import Any

import torch
from scipy import sparse
from torch import Tensor

from fedsgd import checks
from fedsgd.data import AgentData
from fedsgd.graphs import Graph, Topology
from fedsgd.objective import over_rows
from fedsgd.sparse import dense
from fedsgd.theory.newton import Curvature, Newton, OutOfBudget
from fedsgd.theory.optimum import has_pieces, looks_convex
from fedsgd.theory.problem import Model, Problem
from fedsgd.theory.scheme import NoTheory

_PRODUCTS = 20_000


def multitask_optimum(
    model: Model,
    data: AgentData,
    graph: Graph = "ring",
    coupling: float = 1.0,
    seed: int = 0,
    **parameters: Any,
) -> Tensor:
    """The minimiser of Σ K·p_k·J_k(w_k) + (coupling/2)·Σ ‖w_k − w_l‖² over the edges.

    It has a row for each agent. The risk must be smooth and convex.
    `seed` is the training's, and `parameters` are the graph's.
    """
    coupling, topology = checks.non_negative("coupling", coupling), Topology(graph, **parameters)
    problem = Problem(model, data, agents=topology.agents, seed=seed)
    risk, sizes = problem.risk_on(problem.rows).in_float64(), problem.rows.sizes
    if has_pieces(risk) or not looks_convex(risk):
        raise NoTheory("the loss is not smooth and convex")
    agents, flat, shares = len(problem.weights), risk.model, risk.row_shares()
    edges = sparse.triu(topology.undirected(agents, seed)).nonzero()
    # Endless data whose agents are alike is held as one agent's, and they all have its minimiser.
    first, second = (torch.from_numpy(ends).long()[: None if len(sizes) > 1 else 0] for ends in edges)
    owners, features = torch.repeat_interleave(sizes), dense(risk.features)

    def row_risk(w: Tensor, features: Tensor, target: Tensor) -> Tensor:
        return flat.at(w, lambda: flat.loss(flat.module(features[None]), target[None])) + risk.penalty(w)

    def objective(stacked: Tensor) -> Tensor:
        w = stacked.view(len(sizes), -1)
        risks = shares @ over_rows(row_risk, w[owners], features, risk.targets)
        return risks + coupling / (2 * agents) * (w[first] - w[second]).square().sum()

    start = torch.zeros(len(sizes) * flat.size, dtype=torch.float64)
    newton = Newton(objective, None, definite=True, budget=_PRODUCTS)
    initial = Curvature(objective, start)
    try:
        w, last_step = newton.minimise(start, accuracy=1e-16 * abs(initial.value))
    except OutOfBudget:
        raise NoTheory("the solver could not confirm a minimum") from None
    if last_step.norm() > 1e-3 * w.norm() + 1e-9:
        raise NoTheory("the risk falls for ever as the weights grow; give a positive model.l2")
    if Curvature(objective, w).gradient.norm() > 1e-7 * initial.gradient.norm() + 1e-13 * abs(initial.value):
        raise NoTheory("the solver could not confirm a minimum")
    return w.view(len(sizes), -1).expand(agents, -1).clone()
