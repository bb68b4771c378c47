"""What a function costs, counted from the ATen operations that it calls."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fedsgd.engines.recorder import DispatchMode, tensors_in


class Workload(NamedTuple):
    multiplications: int
    #: How many elements its intermediate results have.
    values: int


class _Counter(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.multiplications = self.values = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        outputs, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        is_new = not func.is_view and not name.endswith("_")
        self.values += is_new * sum(output.numel() for output in tensors_in(outputs))
        if name == "convolution":
            self.multiplications += outputs.numel() * args[1][0].numel()
        elif name in ("mm", "bmm", "mv", "addmm", "addmv", "baddbmm"):
            self.multiplications += outputs.numel() * args[-2].shape[-1]
        return outputs


def workload_of(function: Callable[[], Any]) -> Workload:
    with _Counter() as counter:
        function()
    return Workload(counter.multiplications, counter.values)
