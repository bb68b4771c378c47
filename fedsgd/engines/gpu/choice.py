"""Whether there is a GPU, and whether a job would finish sooner on it."""

import importlib.util
import os

import torch

from fedsgd.engines.ir import Graph
from fedsgd.engines.refusal import Unsuited


def has_gpu() -> bool:
    return torch.version.cuda is not None and torch.cuda.is_available()


def gpu_device() -> torch.device:
    """Where kernels run: on the current GPU, or on the CPU under Triton's interpreter."""
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not is_interpreted and not has_gpu():
        build = "" if torch.version.cuda else ", which was built without CUDA,"
        raise Unsuited(f"torch {torch.__version__}{build} finds no NVIDIA GPU")
    if importlib.util.find_spec("triton") is None:
        raise Unsuited("Triton is not installed (pip install triton)")
    return torch.device("cpu") if is_interpreted else torch.device("cuda", torch.cuda.current_device())


def is_faster_on_gpu(graph: Graph, runs: int, repeats: int, threads: int) -> bool:
    return False
