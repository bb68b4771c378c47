"""Finds, on the CPU, the tensors that were left behind when work moved to a GPU."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from fedsgd.engines.recorder import tensors_in

CARD = torch.device("cpu", 1)


class PretendCard(TorchDispatchMode):
    """A tensor is on the card if it was asked to be, or made from those that are. Only copies may mix."""

    def __init__(self):
        super().__init__()
        self._storages, self.operations = set(), 0

    def holds(self, tensor):
        return StorageWeakRef(tensor.untyped_storage()) in self._storages

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        outputs = func(*args, **kwargs)
        if func is torch.ops.aten.copy_.default:
            return outputs
        places = {self.holds(x) for x in tensors_in([*args, *kwargs.values()])}
        assert len(places) < 2, f"{func} takes tensors from both the CPU and the card"
        if kwargs.get("device") == CARD or (places == {True} and kwargs.get("device") is None):
            self._storages.update(StorageWeakRef(x.untyped_storage()) for x in tensors_in(outputs))
            self.operations += 1
        return outputs
