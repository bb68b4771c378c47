"""How one learner uses a gradient. Any `torch.optim.Optimizer` works too."""

from fedsgd.optim.base import GradientDescent, Optimizer
from fedsgd.optim.constraints import Ball, Box, Constraint
from fedsgd.optim.projected import ProjectedSubgradient

__all__ = ["Ball", "Box", "Constraint", "GradientDescent", "Optimizer", "ProjectedSubgradient"]
