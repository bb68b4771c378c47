"""A model as a function of one vector of weights, and its risk on weighted rows."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from fedsgd.engines import trees
from fedsgd.engines.workload import Workload, workload_of
from fedsgd.errors import SettingError
from fedsgd.recompute import recomputed
from fedsgd.sparse import SparseRows, chunks, dense

Loss = Callable[[Tensor, Tensor], Tensor]

_LIMB_SHIFTS = torch.arange(0, 64, 16)  # A whole number as four parts, each exact in float32.
_CHUNK = 2**19  # Rows times models that are evaluated at once.
_CHUNK_VALUES = 2**23  # And the most intermediate values that they may have.
# In dense multiplications: one with a sparse matrix, and all else that an output and a weight cost.
_SPARSE_COST, _OUTPUT_COST, _WEIGHT_COST = 4, 50, 20
_EXPANDING_COST = 10  # And making one value of a sparse row dense.
# Of a chunk of sparse rows made dense. glibc keeps freed blocks of up to 32 MiB in its heap, where
# the small results between them would stop it from using them again.
_DENSE_BYTES = 36 * 2**20


def split(w: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Views of w in these shapes."""
    pieces = w.split([shape.numel() for shape in shapes]) if len(shapes) > 1 else [w]
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def join(pieces: Sequence[Tensor]) -> Tensor:
    return torch.cat([piece.reshape(-1) for piece in pieces])


def over_rows(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`function` on each row. Python's `if` on a tensor defeats vmap, and then a plain loop serves."""
    if len(tensors[0]) > 1:
        with contextlib.suppress(RuntimeError):
            return vmap(function)(*tensors)
    return torch.stack([function(*rows) for rows in zip(*tensors, strict=True)])


def copy_of(module: nn.Module) -> nn.Module:
    """A deep copy that keeps what users have noted on the parameters, such as `p.lr_scale`."""
    twin = copy.deepcopy(module)
    for old, new in zip(module.parameters(), twin.parameters(), strict=True):
        vars(new).update(vars(old))
    return twin


class _Scope(nn.Module):
    """Lets `functional_call` swap a module's parameters for the length of any function."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward[T](self, function: Callable[[], T]) -> T:
        return function()


def _holders(module: nn.Module, members: Callable[..., Any], tensors: list[Any]) -> dict[str, int]:
    """Each name that holds one of the tensors, once. torch's tying fails to restore a layer used twice."""
    places = {id(tensor): place for place, tensor in enumerate(tensors)}
    return {
        f"module.{name}": places[id(tensor)]
        for prefix, layer in module.named_modules()
        for name, tensor in members(layer, prefix, recurse=False, remove_duplicate=False)
        if id(tensor) in places
    }


class FlatModel:
    """Calls `module` with its trainable parameters taken from a vector w, in their own order.

    For measuring, w may go on with the values of the buffers, as `packed` gives them.
    """

    def __init__(self, module: nn.Module, loss: Loss | None) -> None:
        self.module, self._loss, self._scope = module, loss, _Scope(module)
        self.has_own_loss = loss is None
        if loss is None and not callable(getattr(module, "loss", None)):
            raise SettingError(
                f"{type(module).__name__} has no method loss(output, target); add one, or give `loss`"
            )
        trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        if not trainable:
            raise SettingError(f"{type(module).__name__} has no trainable parameters")
        self.names, self.shapes = tuple(trainable), tuple(p.shape for p in trainable.values())
        self._holders = _holders(module, nn.Module.named_parameters, list(trainable.values()))
        self._buffer_names = tuple(name for name, buffer in module.named_buffers() if buffer.numel())
        self._buffer_holders = _holders(module, nn.Module.named_buffers, self.buffers())
        self.attributes = tuple(dict(vars(p)) for p in trainable.values())
        self.size = sum(shape.numel() for shape in self.shapes)
        self.dtype = next(iter(trainable.values())).dtype
        self._row_workloads: dict[torch.Size, Workload] = {}
        self._product_columns: dict[int, int | None] = {}

    @property
    def l2(self) -> float:
        value = getattr(self.module, "l2", 0.0)
        return float(value) if isinstance(value, Real) else 0.0  # `l2` is also a common name for a layer.

    def weights(self) -> Tensor:
        return join([self.module.get_parameter(name).detach() for name in self.names])

    def buffers(self) -> list[Tensor]:
        return [self.module.get_buffer(name) for name in self._buffer_names]

    def packed(self, buffers: Sequence[Tensor], rank: int) -> Tensor:
        """Buffers with `rank` leading dimensions, as one vector each. Whole numbers stay exact."""
        parts = [
            x if x.is_floating_point() else x.long()[..., None] >> _LIMB_SHIFTS & 0xFFFF for x in buffers
        ]
        return torch.cat([x.reshape(*x.shape[:rank], -1).to(self.dtype) for x in parts], dim=-1)

    def _unpacked(self, vector: Tensor) -> list[Tensor]:
        own = self.buffers()
        pieces = split(vector.detach(), [x.shape + (() if x.is_floating_point() else (4,)) for x in own])
        return [
            piece.clone()
            if like.is_floating_point()
            else (piece.long() << _LIMB_SHIFTS).sum(-1).to(like.dtype)
            for piece, like in zip(pieces, own, strict=True)
        ]

    @torch.no_grad()
    def load(self, w: Tensor, buffers: Sequence[Tensor] = ()) -> None:
        for own, value in zip(self.buffers(), buffers, strict=False):
            own.copy_(value)
        for name, piece in zip(self.names, split(w, self.shapes), strict=True):
            self.module.get_parameter(name).copy_(piece)

    def copy(self, dtype: torch.dtype) -> FlatModel:
        loss = copy.deepcopy(self._loss).to(dtype) if isinstance(self._loss, nn.Module) else self._loss
        twin = FlatModel(copy_of(self.module).to(dtype), loss)
        twin._row_workloads = self._row_workloads
        return twin

    def for_evaluation(self, dtype: torch.dtype) -> FlatModel:
        """A copy in this dtype, with dropout and the like switched off."""
        twin = self.copy(dtype)
        twin.module.eval()
        return twin

    def holding[T](
        self, parameters: Sequence[Tensor], function: Callable[[], T], buffers: list[Tensor] | None = None
    ) -> T:
        """`function()`, while the module has these parameters. A loss may use them, as well as `forward`.

        If `buffers` are given, it has those too, and the list then holds what they have become.
        """
        for parameter, attributes in zip(parameters, self.attributes, strict=True):
            vars(parameter).update(attributes)
        values = {name: parameters[place] for name, place in self._holders.items()}
        if not buffers:
            return functional_call(self._scope, values, (function,), tie_weights=False)
        values |= {name: buffers[place] for name, place in self._buffer_holders.items()}
        result, after = functional_call(
            self._scope, values, (lambda: (function(), self.buffers()),), tie_weights=False
        )
        for name, old, new in zip(self._buffer_names, buffers, after, strict=True):
            if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise SettingError(f"The model's buffer {name} must keep its shape and dtype in `forward`")
        buffers[:] = [new.detach() for new in after]
        return result

    def at[T](self, w: Tensor, function: Callable[[], T]) -> T:
        if len(w) == self.size:
            return self.holding(split(w, self.shapes), function)
        return self.holding(split(w[: self.size], self.shapes), function, self._unpacked(w[self.size :]))

    def output(self, w: Tensor, features: Tensor) -> Any:
        return self.at(w, lambda: self.module(features))

    def row_workload(self, features: Tensor) -> Workload:
        """What one more of these rows adds to the cost of `forward`."""
        if (shape := features.shape[1:]) not in self._row_workloads:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                two, three = (workload_of(partial(self.module, features[[0] * n])) for n in (2, 3))
            self._row_workloads[shape] = Workload(*(b - a for a, b in zip(two, three, strict=True)))
        return self._row_workloads[shape]

    def product_columns(self, features: SparseRows) -> int | None:
        """By how many columns `forward` multiplies sparse features. None if it needs them dense."""
        if (width := features.shape[1]) not in self._product_columns:
            self._product_columns[width] = self._tried_on(SparseRows(features.matrix[:2], features.dtype))
        return self._product_columns[width]

    def _tried_on(self, trial: SparseRows) -> int | None:
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                copy_of(self.module)(trial)
        except Exception:  # What a model cannot do with sparse rows, it may with dense ones.
            return None
        return None if trial.uses["copies"] else trial.uses["columns"]

    def loss(self, output: Any, targets: Tensor) -> Tensor:
        return (self._loss or self.module.loss)(output, targets)  # type: ignore[operator]

    def loss_gradient(
        self,
        w: Tensor,
        features: Tensor,
        targets: Tensor,
        buffers: list[Tensor] | None = None,
        direction: Tensor | None = None,
    ) -> Tensor:
        """The gradient of the batch's mean loss, without the penalty, or its derivative along `direction`."""
        parameters = [piece.detach().requires_grad_() for piece in split(w, self.shapes)]

        def gradient_of(value: Tensor, again: bool = False) -> Tensor:
            slopes = torch.autograd.grad(value, parameters, allow_unused=True, create_graph=again)
            pairs = zip(parameters, slopes, strict=True)
            return join([torch.zeros_like(p) if slope is None else slope for p, slope in pairs])

        def differentiate() -> Tensor:
            loss = self.loss(self.module(features), targets)
            if direction is None:
                return gradient_of(loss)
            along = gradient_of(loss, again=True) @ direction
            return gradient_of(along) if along.requires_grad else torch.zeros_like(w)

        with torch.enable_grad():
            # All inside `holding`, since a checkpointed layer calls its `forward` again on the way back.
            return self.holding(parameters, differentiate, buffers)


class Risk:
    """J(w) = Σ weight_n·loss_n(w) + (l2/2)·‖w‖². Without `weights`, all rows count equally."""

    def __init__(
        self, model: FlatModel, features: Tensor, targets: Tensor, weights: Tensor | None = None
    ) -> None:
        self.model = model
        self.features, self.targets = (
            x.to(model.dtype) if x.is_floating_point() else x for x in (features, targets)
        )
        equal = weights is None or bool(weights.max() - weights.min() <= 1e-14 * weights.max())
        self.weights = None if weights is None or equal else weights.to(model.dtype)
        self.rows = len(targets)
        if isinstance(self.features, SparseRows):
            model.product_columns(self.features)  # Now, since a model cannot be tried out under vmap.

    def on_rows(self, rows: Tensor) -> Risk:
        """The same risk on some of the rows, which then count equally."""
        return Risk(self.model, self.features[rows], self.targets[rows])

    def within(self, rows: Tensor | slice) -> Risk:
        """The same risk on some of the rows, which keep their weights relative to each other."""
        shares = self.row_shares()[rows]
        return Risk(self.model, self.features[rows], self.targets[rows], shares / shares.sum())

    def in_float64(self) -> Risk:
        return Risk(self.model.for_evaluation(torch.float64), self.features, self.targets, self.weights)

    def row_shares(self) -> Tensor:
        equal = torch.full((self.rows,), 1 / self.rows, dtype=self.model.dtype)
        return equal if self.weights is None else self.weights

    def spread_rows(self, count: int) -> Tensor:
        """Up to `count` row numbers, evenly spaced."""
        return torch.linspace(0, self.rows - 1, min(count, self.rows), dtype=torch.float64).long()

    @property
    def row_values(self) -> int:
        """How many numbers the model holds for each row."""
        return max(self.features.shape[1:].numel(), self.model.row_workload(self.features).values)

    @property
    def _needs_dense_chunks(self) -> bool:
        return isinstance(self.features, SparseRows) and self.model.product_columns(self.features) is None

    def row_work(self, if_dense: int) -> int:
        """The cost of a row, in multiplications, given what it would be if the rows were dense."""
        features = self.features
        if not isinstance(features, SparseRows):
            return if_dense
        if (columns := self.model.product_columns(features)) is None:
            return if_dense + _EXPANDING_COST * features.shape[1]
        saved = columns * (features.shape[1] - _SPARSE_COST * features.matrix.nnz / self.rows - _OUTPUT_COST)
        return min(if_dense, max(1, round(if_dense - saved + _WEIGHT_COST * self.model.size / self.rows)))

    @property
    def rows_at_once(self) -> int:
        rows = _CHUNK_VALUES // max(1, self.model.row_workload(self.features).values)
        if self._needs_dense_chunks:
            rows = min(rows, -(-_DENSE_BYTES // (self.features.shape[1] * self.features.itemsize)))
        return max(1, rows)

    def _by_chunks[T](self, function: Callable[[slice, Tensor], T], w: Tensor, parts: list[slice]) -> list[T]:
        """For sparse rows, a derivative must not keep what all the chunks made of them."""
        if isinstance(self.features, SparseRows) and len(parts) > 1:
            return [recomputed(partial(function, rows), w) for rows in parts]
        return [function(rows, w) for rows in parts]

    def _inputs(self, features: Tensor) -> Tensor:
        return dense(features) if self._needs_dense_chunks else features

    def _chunk_output(self, rows: slice, w: Tensor) -> Any:
        return self.model.output(w, self._inputs(self.features[rows]))

    def output(self, w: Tensor) -> Any:
        outputs = self._by_chunks(self._chunk_output, w, chunks(self.features.shape, self.rows_at_once))
        if len(outputs) == 1:
            return outputs[0]
        leaves = zip(*(trees.flatten(output).values() for output in outputs), strict=True)
        return trees.rebuild(outputs[0], map(torch.cat, leaves))

    def mean(self, values: Tensor) -> Tensor:
        """The weighted mean of one value for each row."""
        return values.mean() if self.weights is None else values @ self.weights

    def loss_of(self, w: Tensor, output: Any) -> Tensor:
        return self.model.at(w, lambda: self._loss_of(output))

    def _loss_of(self, output: Any) -> Tensor:
        if self.weights is None:
            return self.model.loss(output, self.targets)
        return self.mean(over_rows(self.model.loss, output[:, None], self.targets[:, None]))

    def mean_loss(self, w: Tensor) -> Tensor:
        if self.rows <= self.rows_at_once:
            features = self._inputs(self.features)
            return self.model.at(w, lambda: self._loss_of(self.model.module(features)))
        shares = self.row_shares()
        parts = [rows for rows in chunks(self.features.shape, self.rows_at_once) if shares[rows].any()]
        losses = self._by_chunks(lambda rows, w: self.within(rows).mean_loss(w), w, parts)
        return torch.stack([shares[rows].sum() * x for rows, x in zip(parts, losses, strict=True)]).sum()

    def penalty(self, w: Tensor) -> Tensor:
        return self.model.l2 / 2 * w[..., : self.model.size].square().sum(-1)

    def __call__(self, w: Tensor) -> Tensor:
        return self.mean_loss(w) + self.penalty(w)

    @torch.no_grad()
    def for_each(self, function: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
        """A function of w for every row of `stack`, a few rows at a time to bound memory."""
        at_once = max(1, min(_CHUNK, self.rows_at_once) // self.rows)
        parts = (over_rows(function, chunk.to(self.model.dtype)) for chunk in stack.split(at_once))
        # Small results that are kept among large temporaries would stop the allocator from reusing those.
        first = next(parts)
        values = first.new_empty((len(stack), *first.shape[1:]))
        for room, part in zip(values.split(at_once), chain([first], parts), strict=True):
            room.copy_(part)
        return values
