"""Whether there is a GPU, what it offers, and how long the fused engine would take with and without it."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fedsgd.engines.gpu.layout import Team, team_of_each, team_of_runs
from fedsgd.engines.ir import Graph, Region, is_repeated
from fedsgd.engines.refusal import Unsuited

# Seconds, fitted to a Hopper GPU and the cores beside it, and erring on the side of the CPU.
_CPU_OPERATION, _CPU_ELEMENT = 0.1e-9, 0.05e-9
_GPU_OPERATION, _GPU_ELEMENT = 5e-9, 4e-9
GPU_START = 4.0  # Waking the driver, and compiling.
_UNHINDERED_THREADS = 64  # On one multiprocessor. Beyond this they share its arithmetic units.


def has_gpu() -> bool:
    return torch.version.cuda is not None and torch.cuda.is_available()


@contextmanager
def refusing_on_failure() -> Iterator[None]:
    """A card may be full, taken or too old, and a forked process cannot use one."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise Unsuited("the data and the state of all runs do not fit in its memory") from error
    except RuntimeError as error:
        raise Unsuited(f"torch could not use it: {error!s:.200}") from error


def processors() -> int:
    """The current GPU's multiprocessors. The interpreter stands for an H100."""
    with refusing_on_failure():
        return torch.cuda.get_device_properties().multi_processor_count if has_gpu() else 132


def memory_bytes() -> int:
    """All of the current GPU's memory, whether free or not."""
    with refusing_on_failure():
        return torch.cuda.get_device_properties().total_memory if has_gpu() else 80 * 10**9


def require_triton() -> None:
    if importlib.util.find_spec("triton") is None:
        raise Unsuited("Triton is not installed (pip install triton)")


def gpu_device() -> torch.device:
    """Where kernels run: on the current GPU, or on the CPU under Triton's interpreter."""
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not is_interpreted and not has_gpu():
        build = "" if torch.version.cuda else ", which was built without CUDA,"
        raise Unsuited(f"torch {torch.__version__}{build} finds no NVIDIA GPU")
    return torch.device("cpu" if is_interpreted else "cuda")


def _work(region: Region, team: Team | None) -> tuple[float, float]:
    """The operations that one thread does in turn, and their elements. With no team, on the CPU.

    A loop of unknown length counts as one turn, and what lies in no loop counts as nothing.
    """
    operations = elements = 0.0
    for node in region.nodes:
        if node.op in ("loop", "each"):
            turns = node.args[0].detail if node.args[0].op == "constant" else 1
            spread = team_of_each(node, team) if team and node.op == "each" else None
            turns = -(-turns // spread.lanes) if spread else turns
            inner = _work(node.detail, spread or team)
            operations, elements = operations + turns * inner[0], elements + turns * inner[1]
        elif node.op in ("pointwise", "gather", "reduce", "scatter", "read", "write") and is_repeated(node):
            size = node.args[-1].size if node.op in ("reduce", "scatter", "write") else node.size
            operations, elements = operations + 1, elements + size / (team.threads if team else 1)
    return operations, elements


def fused_seconds_on_cpu(graph: Graph, runs: int, steps: int, threads: int) -> float:
    operations, elements = _work(graph.root, None)
    return steps * -(-runs // threads) * (operations * _CPU_OPERATION + elements * _CPU_ELEMENT)


def fused_seconds_on_gpu(graph: Graph, runs: int, steps: int) -> float:
    team = team_of_runs(graph, runs, processors())
    operations, elements = _work(graph.root, team)
    crowding = max(1.0, -(-runs // processors()) * team.threads / _UNHINDERED_THREADS)
    return GPU_START + steps * (operations * _GPU_OPERATION + crowding * elements * _GPU_ELEMENT)


def is_worth_a_gpu(seconds_on_cpu: float) -> bool:
    """A small job does not even wake the driver."""
    return seconds_on_cpu >= GPU_START and has_gpu()
