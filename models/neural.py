"""Small neural networks, in float32."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsgd import checks
from fedsgd.errors import SettingError

from .linear import check_sizes

Task = Literal["auto", "multiclass", "regression"]


def _widths(name: str, value: int | Sequence[int]) -> tuple[int, ...]:
    listed = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    return tuple(checks.count(name, width) for width in listed)


class _Network(nn.Module):
    """A subclass writes `_body`. A linear layer follows that, and all start with torch's own draws."""

    task = "auto"

    def __init__(
        self,
        l2: float,
        bias: bool,
        dropout: float,
        batch_norm: bool,
        task: str,
        features: int | None,
        classes: int | None,
    ) -> None:
        super().__init__()
        self.l2, self.bias = checks.non_negative("model.l2", l2), checks.switch("model.bias", bias)
        self.dropout = checks.below_one("model.dropout", dropout)
        self.batch_norm = checks.switch("model.batch_norm", batch_norm)
        task = checks.choice("model.task", task, ("auto", "multiclass", "regression"))
        self.task = "multiclass" if task == "auto" and classes is not None else task
        self.features = None if features is None else checks.count("model.features", features)
        self.classes = None if classes is None else checks.count("model.classes", classes, least=2)
        # So that .double() on a model with no weights yet is not lost.
        self._zero: Tensor
        self.register_buffer("_zero", torch.zeros(()), persistent=False)
        self.layers = nn.Sequential()

    def _build_if_sized(self) -> None:
        if self.features is not None and (self.classes is not None or self.task == "regression"):
            self.build(self.features, self.classes)

    def _body(self, shape: tuple[int, ...]) -> tuple[list[nn.Module], int]:
        """The layers for rows of this shape, and how many values they give."""
        raise NotImplementedError

    def build(self, features: int, classes: int | None, shape: tuple[int, ...] | None = None) -> None:
        """Create the layers, unless they exist already. `shape` is that of one row."""
        check_sizes(self, features=features, classes=classes)
        if len(self.layers):
            return
        body, width = self._body(shape or (features,))
        self.layers.extend([*body, nn.Linear(width, classes or 1, self.bias)]).to(self._zero.dtype)

    def _activation(self) -> list[nn.Module]:
        return [nn.ReLU(), nn.Dropout(self.dropout)] if self.dropout else [nn.ReLU()]

    def forward(self, features: Tensor) -> Tensor:
        if not len(self.layers):
            raise SettingError(
                f"To use {type(self).__name__} outside fedsgd's training, give it `features`, "
                "and `classes` or task='regression'"
            )
        scores = self.layers(features.flatten(1))
        return scores[:, 0] if self.task == "regression" else scores

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """The cross-entropy, or for regression ½(output − target)²."""
        if self.task == "regression":
            return (output - target).square().mean() / 2
        return functional.cross_entropy(output, target)

    def predict(self, output: Tensor) -> Tensor:
        return output if self.task == "regression" else output.argmax(-1)

    def probabilities(self, output: Tensor) -> Tensor:
        return output.softmax(-1)


class MLP(_Network):
    """Fully connected layers with ReLU, for classification or regression.

    Args:
        hidden: The width of each hidden layer.
        l2: The penalty is (l2/2)·‖w‖² over all weights, the biases too. It is not part of `loss`.
        bias: Whether the layers have biases.
        dropout: The chance that a hidden unit is dropped in training.
        batch_norm: Whether each hidden layer is normalised over the batch.
        task: `auto` takes text, or a few whole numbers, as class labels, and the run says which it chose.
        features: The number of features. Training takes it from the data.
        classes: The number of classes. Training takes it from the data.
    """

    def __init__(
        self,
        hidden: int | Sequence[int] = 64,
        l2: float = 0.0,
        bias: bool = True,
        dropout: float = 0.0,
        batch_norm: bool = False,
        task: Task = "auto",
        features: int | None = None,
        classes: int | None = None,
    ) -> None:
        super().__init__(l2, bias, dropout, batch_norm, task, features, classes)
        self.hidden = _widths("model.hidden", hidden)
        self._build_if_sized()

    def _body(self, shape: tuple[int, ...]) -> tuple[list[nn.Module], int]:
        layers: list[nn.Module] = []
        inputs = math.prod(shape)
        for width in self.hidden:
            layers.append(nn.Linear(inputs, width, self.bias))
            layers += [nn.BatchNorm1d(width)] if self.batch_norm else []
            layers += self._activation()
            inputs = width
        return layers, inputs


class _AsImages(nn.Unflatten):
    """Channels last in memory, with which pooling and convolution are several times faster on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        return (
            super()
            .forward(input)
            .permute(0, 2, 3, 1)
            .clone(memory_format=torch.contiguous_format)
            .permute(0, 3, 1, 2)
        )


class ConvNet(_Network):
    """Blocks of a convolution, 2 × 2 max-pooling and ReLU, and then one linear layer.

    A row is an image of shape (channels, height, width) or (height, width), or a flat square one.

    Args:
        channels: How many each block gives.
        kernel_size: The side of each filter, an odd number. Images are padded with zeros to keep their size.
        l2: The penalty is (l2/2)·‖w‖² over all weights, the biases too. It is not part of `loss`.
        bias: Whether the layers have biases.
        dropout: The chance that a value is dropped after each block in training.
        batch_norm: Whether each convolution is normalised over the batch.
        task: `auto` takes text, or a few whole numbers, as class labels, and the run says which it chose.
        image: (channels, height, width), for flat rows that are not one square channel.
        features: The number of values in a row. Training takes it from the data.
        classes: The number of classes. Training takes it from the data.
    """

    def __init__(
        self,
        channels: int | Sequence[int] = (16, 32),
        kernel_size: int = 5,
        l2: float = 0.0,
        bias: bool = True,
        dropout: float = 0.0,
        batch_norm: bool = False,
        task: Task = "auto",
        image: Sequence[int] | None = None,
        features: int | None = None,
        classes: int | None = None,
    ) -> None:
        self.image = None if image is None else _widths("model.image", image)
        features = math.prod(self.image) if self.image and features is None and classes else features
        super().__init__(l2, bias, dropout, batch_norm, task, features, classes)
        self.channels = _widths("model.channels", channels)
        self.kernel_size = checks.count("model.kernel_size", kernel_size)
        if not self.kernel_size % 2:
            raise SettingError(f"model.kernel_size must be odd, got {kernel_size!r}")
        self._build_if_sized()

    def _image_of(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        size, side = math.prod(shape), math.isqrt(math.prod(shape))
        image = self.image or (shape if len(shape) > 1 else (side, side))
        if math.prod(image) != size or len(image) not in (2, 3):
            raise SettingError(
                f"ConvNet cannot take rows of shape {shape} as images of shape {image}. "
                "Give model.image as [channels, height, width]."
            )
        return (1, *image)[-3:]

    def _body(self, shape: tuple[int, ...]) -> tuple[list[nn.Module], int]:
        inputs, height, width = image = self._image_of(shape)
        layers: list[nn.Module] = [_AsImages(1, image)]
        for outputs in self.channels:
            layers.append(
                nn.Conv2d(inputs, outputs, self.kernel_size, 1, self.kernel_size // 2, bias=self.bias)
            )
            layers += [nn.BatchNorm2d(outputs)] if self.batch_norm else []
            layers += [nn.MaxPool2d(2, ceil_mode=True), *self._activation()]
            inputs, height, width = outputs, -(-height // 2), -(-width // 2)
        return [*layers, nn.Flatten()], inputs * height * width
