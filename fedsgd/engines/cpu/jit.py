"""Compiles a graph for this processor, keeps the machine code on disk, and calls it."""

import contextlib
import ctypes
import hashlib
import os
import tempfile
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import pairwise

import llvmlite
import llvmlite.binding as llvm
import torch

from fedsgd import checks
from fedsgd.engines.cpu.function import Function
from fedsgd.engines.interface import cache_folder
from fedsgd.engines.ir import Graph
from fedsgd.engines.primitives import Column, Memory

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3, ctypes.c_int64, ctypes.c_int64)
_DIGEST_BYTES = hashlib.sha256().digest_size
# For each thread. Whichever is free takes the next, so that a slow or busy core holds up no other.
_SHARES = 16


def host_processor() -> tuple[str, str]:
    """Its name and its features, as LLVM writes them."""
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _vector_bytes(features: str) -> int:
    return 64 if "+avx512dq" in features else 32 if "+avx2" in features else 16


def _target(processor: tuple[str, str]) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*processor, opt=2, jit=True)


def _compile(text: str, target: llvm.TargetMachine) -> bytes:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    # The code is already vectorised and unrolled where that pays.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.loop_unrolling = options.loop_interleaving = False
    options.slp_vectorization = False
    passes = llvm.create_pass_builder(target, options)
    passes.getModulePassManager().run(module, passes)
    return target.emit_object(module)


def _cached_code(text: str, processor: tuple[str, str]) -> bytes:
    """The cache only saves time: a damaged or unwritable one is passed over."""
    key = hashlib.sha256("\n".join((llvmlite.__version__, *processor, text)).encode()).hexdigest()
    path = cache_folder() / f"{key}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    code = _compile(text, _target(processor))
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)
    return code


@lru_cache(maxsize=32)
def _load(text: str, processor: tuple[str, str]) -> llvm.ExecutionEngine:
    library = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target(processor))
    library.add_object_file(llvm.ObjectFileRef.from_data(_cached_code(text, processor)))
    library.finalize_object()
    return library


class Kernel:
    """The compiled program, bound to its tables. A call shares the runs out among `threads` threads."""

    def __init__(self, graph: Graph, memory: Memory, threads: int) -> None:
        processor = host_processor()
        function = Function(graph, memory, _vector_bytes(processor[1]), memory.runs // threads)
        self.text, self._interface, self._threads = function.text, function.interface, threads
        groups = -(-memory.runs // function.runs_together)
        shares = min(groups, _SHARES * threads) if threads > 1 else 1
        starts = (function.runs_together * (groups * share // shares) for share in range(shares))
        # Neighbouring runs share cache lines, so they are kept apart in time.
        numbered = enumerate(pairwise([*starts, memory.runs]))
        self._shares = sorted(numbered, key=lambda share: share[0] % -(-shares // threads))
        checks.fits_in_memory(
            "The working values of one step",
            self._interface.scratch_bytes,
            "Lower the batch size or the cohort.",
        )
        self._library = _load(self.text, processor)
        self._call = _SIGNATURE(self._library.get_function_address("kernel"))
        sources = self._interface.inputs.values()
        self.columns = self._interface.columns
        self._inputs = [memory[source] if isinstance(source, Column) else source for source in sources]
        self._addresses = torch.tensor([tensor.data_ptr() for tensor in self._inputs], dtype=torch.int64)
        self._constants = self._interface.constant_values()

    def __call__(self) -> None:
        codes, left = [0] * len(self._shares), deque(self._shares)

        def work(_: int = 0) -> None:
            scratch = torch.empty(self._interface.scratch_bytes, dtype=torch.uint8)
            pointers = self._addresses.data_ptr(), self._constants.data_ptr(), scratch.data_ptr()
            with contextlib.suppress(IndexError):  # None is left.
                while True:
                    place, runs = left.popleft()
                    codes[place] = self._call(*pointers, *runs)

        if self._threads == 1:
            work()
        else:
            with ThreadPoolExecutor(self._threads) as pool:
                list(pool.map(work, range(self._threads)))
        self._interface.check(next(filter(None, codes), 0))
