"""Finds, in Triton's interpreter, the faults that only a real GPU would suffer from."""

import numpy as np
import torch


def sanitize(monkeypatch, kernel_class):
    """Fail on an address outside the arguments, and on accesses that threads could do in either order."""
    from triton.runtime.interpreter import interpreter_builder as builder

    load, store, set_program = builder.create_masked_load, builder.create_masked_store, builder.set_grid_idx
    arguments, spans, read, written = kernel_class.arguments, [], set(), set()

    def noted_arguments(kernel):
        values = arguments(kernel)
        spans[:] = [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in values if isinstance(x, torch.Tensor)]
        return values

    def touched(pointers, mask):
        addresses = pointers.data[mask.data].tolist()
        assert not addresses or any(start <= min(addresses) and max(addresses) < end for start, end in spans)
        assert written.isdisjoint(addresses), "no barrier follows a store"
        return addresses

    def checked_load(pointers, mask, *others):
        read.update(touched(pointers, mask))
        return load(pointers, mask, *others)

    def checked_store(pointers, values, mask, *others):
        addresses = touched(pointers, mask)
        assert read.isdisjoint(addresses), "no barrier follows a load"
        words = np.ascontiguousarray(values.data[mask.data]).view(f"u{values.data.itemsize}").tolist()
        assert len(set(zip(addresses, words, strict=True))) == len(set(addresses)), "two threads disagree"
        written.update(addresses)
        return store(pointers, values, mask, *others)

    def barrier():
        read.clear()
        written.clear()

    monkeypatch.setattr(kernel_class, "arguments", noted_arguments)
    monkeypatch.setattr(builder, "create_masked_load", checked_load)
    monkeypatch.setattr(builder, "create_masked_store", checked_store)
    monkeypatch.setattr(builder, "create_barrier", barrier)
    monkeypatch.setattr(builder, "set_grid_idx", lambda *index: (barrier(), set_program(*index)))
