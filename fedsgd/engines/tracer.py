"""The machine that records the primitives as `ir` instead of doing them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fedsgd.engines import trees
from fedsgd.engines.ir import Graph, Node, NonZeros, Shape, unshaped
from fedsgd.engines.primitives import Column, Index, Machine, Memory, running_on, when
from fedsgd.engines.recorder import Recorder
from fedsgd.engines.refusal import Untraceable, unswallowed
from fedsgd.engines.scalars import (
    Number,
    call_with_numbers,
    has_numbers,
    math_on_numbers,
    number_from,
    tensor_of,
)
from fedsgd.engines.watch import Watch

MAX_BRANCHES = 100
_EXPOSES_DATA = frozenset(
    {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage"}
    | {"__repr__", "__format__", "__reduce_ex__", "apply_", "map_", "__index__", "__int__", "__float__"}
)


class _Fork(BaseException):
    """Unwinds to `branching`, which then traces both ways. It passes an `except Exception`."""


class _Path:
    """The answers given so far to one call's `if`s, and the condition that had none."""

    def __init__(self, answers: tuple[bool, ...], depth: int) -> None:
        self.answers, self.depth = iter(answers), depth
        self.known: dict[Node, bool] = {}
        self.open_question: Tensor | None = None
        self.has_written = False


class Tracer(Machine):
    tracing = True

    def __init__(self, watch: Watch, recorder: Recorder) -> None:
        super().__init__(Memory(0))
        self.watch = watch
        self.recorder = recorder
        self.graph = self.recorder.graph
        self._path: _Path | None = None
        self._branches = 0
        #: Each write so far: its column, and the `scalar` of its row.
        self.writes: list[tuple[Column, Node]] = []

    def node(self, value: Any) -> Node:
        return self.recorder.node(tensor_of(value))

    def scalar(self, number: Index) -> Node:
        return self.graph.reshape(self.node(number), ())

    def _index(self) -> Tensor:
        return self.recorder.placeholder(self.graph.add("index", (), (), torch.int64))

    def _results(self, owner: Node, like: Any, shapes: list[Shape]) -> Any:
        leaves = zip(trees.flatten(like).values(), shapes, strict=True)
        nodes = [
            self.graph.add("result", (owner,), shape, leaf.dtype, place)
            for place, (leaf, shape) in enumerate(leaves)
        ]
        return trees.rebuild(like, map(self.recorder.placeholder, nodes))

    def loop[T](self, count: Index, body: Callable[[Tensor, T], T], carry: T) -> T:
        turns = self.scalar(count)
        if turns.op == "constant" and turns.detail <= 1:
            return super().loop(turns.detail, body, carry)

        def tree(nodes: Iterable[Node]) -> T:
            return trees.rebuild(carry, map(self.recorder.placeholder, nodes))

        def turn(index: Node, *carries: Node) -> list[Node]:
            after = body(self.recorder.placeholder(index), tree(carries))
            self.watch.check()
            return [self.node(leaf) for leaf in trees.flatten(after).values()]

        return tree(self.graph.loop(turns, [self.node(leaf) for leaf in trees.flatten(carry).values()], turn))

    def each(self, ids: Tensor, body: Callable[[Tensor], Any], is_summed: Callable[[str], bool]) -> Any:
        if len(ids) == 1:
            return super().each(ids, body, is_summed)
        all_ids = self.node(ids)
        with self.graph.nested() as region:
            index = self._index()
            own = index if all_ids.op == "iota" else self._picked(all_ids, self.node(index))
            result = body(own)
            shapes = []
            for place, (path, leaf) in enumerate(trees.flatten(result).items()):
                value, summed = self.node(leaf), is_summed(path)
                self.graph.add("emit", (unshaped(value),), (), value.dtype, (place, summed))
                shapes.append(value.shape if summed else (len(ids), *value.shape))
            self.watch.check()
        owner = self.graph.add("each", (self.scalar(len(ids)),), (), torch.bool, region)
        return self._results(owner, result, shapes)

    def _picked(self, base: Node, row: Node) -> Tensor:
        return self.recorder.placeholder(self.graph.gather(base, row, (), ()))

    def _row(self, row: Index, rows: int) -> Node:
        return self.graph.checked_index(self.scalar(row), rows)

    def read(self, column: Column, row: Index) -> Tensor:
        node = self.graph.add("read", (self._row(row, column.rows),), column.shape, column.dtype, column)
        return self.recorder.placeholder(node)

    def write(self, column: Column, row: Index, value: Tensor) -> None:
        if self._path:
            self._path.has_written = True
        self.writes.append((column, self.scalar(row)))
        arguments = self._row(row, column.rows), unshaped(self.node(value))
        self.graph.add("write", arguments, (), column.dtype, column)

    def read_shared(self, values: Tensor, row: Index) -> Tensor:
        return self.recorder.placeholder(self.recorder.memory(values))[row].clone()

    def require(self, value: Tensor, condition: Tensor, message: str) -> Tensor:
        return self.recorder.placeholder(self.node(value).require(self.node(condition), message))

    def by_operators(self, function: Callable[[Any], Any], value: Tensor) -> Tensor:
        """Recording through torch takes several times as long, and hashing is a large part of each trace."""
        if not self.recorder.is_traced(value):
            return function(value)
        return self.recorder.placeholder(function(self.node(value)))

    def note_non_zeros(self, matrix: Tensor, starts: Tensor, ends: Tensor, *entries: Tensor) -> None:
        if (node := self.node(matrix)).op == "scatter":
            self.graph.non_zeros[node] = NonZeros(
                unshaped(self.node(starts)), unshaped(self.node(ends)), *entries
            )

    def decide(self, condition: Tensor) -> bool:
        """The answer to an `if` on a traced value, along the path being traced."""
        path = self._path
        if path is None or path.depth != self.depth or path.has_written:
            raise Untraceable("it branches with `if` on a tensor's value, where torch.where would compile")
        condition = condition.reshape(()).bool()
        node = self.node(condition)
        if node not in path.known:
            answer = next(path.answers, None)
            if answer is None:
                path.open_question = condition
                raise _Fork
            path.known[node] = answer
        return path.known[node]

    def follow[T](
        self, function: Callable[[T], T], carry: T, answers: tuple[bool, ...] = ()
    ) -> tuple[T, Tensor | None]:
        """Trace one path. Gives its result, or the carry and the first condition left unanswered."""
        outer, self._path = self._path, (path := _Path(answers, self.depth))
        try:
            result = function(carry)
        except _Fork:
            result = carry
        finally:
            self._path = outer
        self.watch.check()
        return (result, None) if path.open_question is None else (carry, path.open_question)

    def branching[T](self, function: Callable[[T], T], carry: T, answers: tuple[bool, ...] = ()) -> T:
        carry, condition = self.follow(function, carry, answers)
        if condition is None:
            return trees.copied(carry)
        self._branches += 1
        if self._branches > MAX_BRANCHES or len(answers) > 20:
            raise Untraceable("it branches on tensors' values too many times, perhaps in a `while` loop")
        carry = when(condition, lambda value: self.branching(function, value, (*answers, True)), carry)
        return when(~condition, lambda value: self.branching(function, value, (*answers, False)), carry)


@contextmanager
def _without_onednn() -> Iterator[None]:
    enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = enabled


class _PythonBoundary(TorchFunctionMode):
    """Catches the calls by which a traced value would leave PyTorch, and those that bring Numbers in."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer, self.recorder = tracer, tracer.recorder

    def _traced(self, value: Any) -> bool:
        if type(value) in (tuple, list):
            return any(map(self._traced, value))
        return type(value) is Number or (isinstance(value, Tensor) and self.recorder.is_traced(value))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__getitem__", "__setitem__") and self._traced(args[1]):
            return self._subscript(*args)
        if (
            func is torch.autograd.grad
            and kwargs.get("grad_outputs") is None
            and not kwargs["materialize_grads"]
        ):
            # Given edges and not tensors, it leaves this mode on for users' hooks and backward functions.
            outputs, inputs = (
                [get_gradient_edge(x) if isinstance(x, Tensor) else x for x in xs] for xs in args
            )
            with self:
                return func(outputs, inputs, **kwargs)
        if name == "lstm":  # oneDNN's kernel hands its backward pass a workspace that cannot be batched.
            with _without_onednn():
                return func(*args, **kwargs)
        if name.startswith("_foreach_"):
            return self._for_each(name.removeprefix("_foreach_"), args, kwargs)
        if has_numbers(*args, *kwargs.values()):
            return call_with_numbers(func, args, kwargs)
        if name == "__set__" and func.__self__.__name__ == "data" and not self.recorder.is_local(args[0]):
            raise Untraceable("it replaces the data of a tensor that lives outside the step's state")
        if name in ("tensor", "new_tensor", "as_tensor", "asarray") and self._traced(args[-1]):
            if not isinstance(args[-1], Tensor):
                raise Untraceable(f"it calls {name} on a list of tensors, where torch.stack would compile")
        elif args and isinstance(args[0], Tensor) and self._traced(args[0]):
            if name == "item" and args[0].numel() == 1:
                return number_from(args[0])
            if name == "__deepcopy__" and type(args[0]) is Tensor and not args[0].requires_grad:
                return args[0].clone()
            if name == "__bool__" and args[0].numel() == 1:
                return self.tracer.decide(args[0])
            if name in _EXPOSES_DATA:
                raise Untraceable(f"it takes a tensor's values out of PyTorch ({name})")
            if name == "one_hot":  # torch's own reads the values, to check their range.
                classes = kwargs.get("num_classes", args[-1])
                return torch.eye(classes, dtype=torch.int64)[args[0].unsqueeze(0)].squeeze(0)
        return func(*args, **kwargs)

    def _for_each(self, name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor] | None:
        """An operation on lists of tensors, as one operation for each."""
        operation = torch.linalg.vector_norm if name == "norm" else getattr(Tensor, name)
        rows = zip(*(x if isinstance(x, list | tuple) else [x] * len(args[0]) for x in args), strict=True)
        with self:
            if name.startswith("addc") and len(args) == 4:
                results = [operation(*row[:3], value=row[3]) for row in rows]
            else:
                results = [operation(*row, **kwargs) for row in rows]
        return None if name.endswith("_") else results

    def _subscript(self, base: Tensor, index: Any, *value: Any) -> Any:
        """torch would turn a scalar tensor index into a Python int. Index with the tensor itself."""
        is_mask = getattr(index, "dtype", None) == torch.bool and index.shape == base.shape
        if is_mask and value and tensor_of(value[0]).dim() == 0:
            return base.masked_fill_(index, tensor_of(value[0]).to(base.dtype))
        entries = index if isinstance(index, tuple) else (index,)
        if any(type(x) is list and self._traced(x) for x in entries):
            raise Untraceable("it indexes with a list of tensors, where torch.stack would compile")
        indices = [None if isinstance(x, slice) and x == slice(None) else x for x in entries]
        if None in [x for x in entries if not isinstance(x, Tensor | Number)] or not all(
            x is None or isinstance(x, Tensor | int) for x in indices
        ):
            return base.__setitem__(index, *value) if value else base[index]
        tensors = [x if x is None else tensor_of(x) for x in indices]
        scalars = [x.dim() == 0 and x.dtype != torch.bool for x in tensors if x is not None]
        if any(scalars) and not all(scalars) and len(scalars) < len(tensors):
            raise Untraceable("it indexes with a mix of scalar tensors, slices and vectors")
        if value:
            return torch.ops.aten.index_put_(base, tensors, tensor_of(value[0]).to(base.dtype))
        picked = torch.ops.aten.index(base, tensors)
        if all(scalars):
            self.recorder.mark_row_of(picked, base, [x if x is None else x.clone() for x in tensors])
        return picked


@contextmanager
def _recording(tracer: Tracer) -> Iterator[None]:
    with (
        sdpa_kernel(SDPBackend.MATH),  # Attention as ordinary operations.
        torch.random.fork_rng(devices=[]),
        unswallowed(),
        running_on(tracer),
        math_on_numbers(tracer.watch.math_imports),
        _PythonBoundary(tracer),
        tracer.recorder,
    ):
        yield


def trace(program: Callable[[], None], seed: Tensor, watch: Watch, recorder: Recorder) -> Graph:
    """Record one call of `program`. Whatever it did to the watched Python state is undone."""
    tracer = Tracer(watch, recorder)
    try:
        with _recording(tracer):
            tracer.seed = tracer.read_shared(seed, 0)
            tracer.run = tracer.recorder.placeholder(tracer.graph.add("run", (), (), torch.int64))
            program()
            watch.check()
    finally:
        watch.restore()
    return tracer.graph
