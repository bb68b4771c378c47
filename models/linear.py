"""Linear models, which differ only in their loss. Below, h is a row of features and y its target."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsgd import checks
from fedsgd.errors import SettingError


def check_sizes(model: nn.Module, **found: int | None) -> None:
    """Refuse data whose sizes are not those that the model was given."""
    for name, size in found.items():
        if (given := getattr(model, name)) not in (None, size):
            raise SettingError(f"model.{name} is {given}, but the data has {size}")


class LinearModel(nn.Module):
    """The score hᵀw + b, in float64 and zero at first. A subclass adds `loss`, and may set `task`.

    Args:
        l2: The penalty is (l2/2)·‖w‖² over all weights, the bias too. It is not part of `loss`.
        bias: Whether there is an intercept.
        features: The number of features. Training takes it from the data.
        classes: The number of classes of a multiclass model. Training takes it from the data.
    """

    task = "regression"

    def __init__(
        self, l2: float = 0.0, bias: bool = True, features: int | None = None, classes: int | None = None
    ) -> None:
        super().__init__()
        self.l2 = checks.non_negative("model.l2", l2)
        self.bias, self.features, self.classes = checks.switch("model.bias", bias), features, classes
        # So that .float() on a model with no weights yet is not lost.
        self._zero: Tensor
        self.register_buffer("_zero", torch.zeros((), dtype=torch.float64), persistent=False)
        self.weight: nn.Parameter | None = None
        self.intercept: nn.Parameter | None = None
        if features is not None and (classes is not None or self.task != "multiclass"):
            self.build(checks.count("model.features", features), classes)

    def build(self, features: int, classes: int | None) -> None:
        """Create the weights, unless they exist already."""
        check_sizes(self, features=features, classes=classes)
        if self.weight is None:
            outputs = (classes,) if classes and self.task == "multiclass" else ()
            self.weight = nn.Parameter(self._zero.new_zeros((*outputs, features)))
            if self.bias:
                self.intercept = nn.Parameter(self._zero.new_zeros(outputs))

    def forward(self, features: Tensor) -> Tensor:
        if self.weight is None:
            raise SettingError(f"To use {type(self).__name__} outside fedsgd's training, give it `features`")
        scores = features @ self.weight.t()
        return scores if self.intercept is None else scores + self.intercept

    def predict(self, output: Tensor) -> Tensor:
        """The target that the scores stand for: a number, ±1 (with 0 giving −1), or a class's index."""
        if self.task == "binary":
            return torch.where(output > 0, 1, -1).to(output.dtype)
        return output.argmax(-1) if self.task == "multiclass" else output


class LinearRegression(LinearModel):
    """Least squares, ½(y − hᵀw)². With `l2` it is ridge regression."""

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).square().mean() / 2


class LogisticRegression(LinearModel):
    """ln(1 + exp(−y·hᵀw)) for y = ±1. Training codes the larger of two labels as +1."""

    task = "binary"
    max_slope, max_curvature = 1.0, 0.25

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        # At torch's default threshold of 20, softplus is off by 2e-9.
        return functional.softplus(-target * output, threshold=40).mean()

    def probabilities(self, output: Tensor) -> Tensor:
        return torch.stack([-output, output], -1).sigmoid()


class SoftmaxRegression(LinearModel):
    """The cross-entropy of softmax(Wh), with one row of weights for each class."""

    task = "multiclass"
    max_slope, max_curvature = 2**0.5, 0.5

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(output, target)

    def probabilities(self, output: Tensor) -> Tensor:
        return output.softmax(-1)


class LinearSVM(LinearModel):
    """The hinge loss max(0, 1 − y·hᵀw) for y = ±1. Training codes the larger of two labels as +1."""

    task = "binary"

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return functional.relu(1 - target * output).mean()

    def pieces(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Two smooth functions whose maximum is each row's loss. The reference solver needs them."""
        return 1 - target * output, torch.zeros_like(output)


class RobustRegression(LinearModel):
    """Least absolute deviations, |y − hᵀw|."""

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).abs().mean()

    def pieces(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Two smooth functions whose maximum is each row's loss. The reference solver needs them."""
        return output - target, target - output
