"""Scores for items, learned from pairs in which one is preferred."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsgd import checks
from fedsgd.errors import SettingError


class Ranking(nn.Module):
    """The mean over a sample's pairs of ln(1 + exp(w_worse − w_better)), for `Preferences` or `Comparisons`.

    A sample's features are its pairs, as (better, worse) item numbers, and its targets their weights.

    Args:
        l2: The penalty is (l2/2)·‖w‖². It is not part of `loss`.
        features: The number of items. Training takes it from the data.
    """

    def __init__(self, l2: float = 0.0, features: int | None = None) -> None:
        super().__init__()
        self.l2, self.features = checks.non_negative("model.l2", l2), features
        self.weight: nn.Parameter | None = None
        if features is not None:
            self.build(checks.count("model.features", features), None)

    def build(self, features: int, classes: int | None) -> None:
        if self.features not in (None, features):
            raise SettingError(f"model.features is {self.features}, but the data has {features} items")
        if self.weight is None:
            self.weight = nn.Parameter(torch.zeros(features, dtype=torch.float64))

    def forward(self, pairs: Tensor) -> Tensor:
        """By how much each pair's better item leads."""
        if self.weight is None or pairs.shape[2:] != (2,):
            raise SettingError("Ranking takes pairs of items, as Preferences and Comparisons give them")
        scores = self.weight[pairs.long()]
        return scores[..., 0] - scores[..., 1]

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return (target * functional.softplus(-output, threshold=40)).sum(-1).mean()

    def gradient_limits(self, pairs: Tensor, target: Tensor) -> Tensor:
        """For each sample, the most that each coordinate of its gradient can be in size."""
        limits = target.new_zeros(len(pairs), len(self.weight))  # type: ignore[arg-type]
        return limits.scatter_add(1, pairs.flatten(1).long(), target.repeat_interleave(2, dim=1))
