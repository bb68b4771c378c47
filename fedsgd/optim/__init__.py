"""How one learner uses a gradient. Any `torch.optim.Optimizer` works too."""

from fedsgd.optim.base import GradientDescent, Optimizer
from fedsgd.optim.constraints import Ball, Box, Constraint, L1Ball, Simplex
from fedsgd.optim.mirror_descent import MirrorDescent
from fedsgd.optim.projected import Averaging, ProjectedSubgradient

__all__ = [
    "Averaging",
    "Ball",
    "Box",
    "Constraint",
    "GradientDescent",
    "L1Ball",
    "MirrorDescent",
    "Optimizer",
    "ProjectedSubgradient",
    "Simplex",
]
