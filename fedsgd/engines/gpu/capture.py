"""Records a function's kernels as a CUDA graph, which then launches them all at once."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """An operation that waits for the GPU raises here, before it can leave a recording half made."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def captured(function: Callable[[], None]) -> Callable[[], None]:
    """The function must have been called before, and is called again here. Its tensors must stay alive."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    gc.collect()  # Freeing an earlier graph in the middle of the recording would spoil it.
    torch.cuda.synchronize()
    try:
        # `torch.cuda.graph` alone would stay on its stream if the recording failed.
        with torch.cuda.stream(stream):
            with _refusing_to_wait():
                function()  # Libraries set up their workspace for each stream.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                function()
    finally:
        torch.cuda.synchronize()
    return graph.replay
