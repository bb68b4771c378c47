"""What surrounds a GPU kernel: the choice of device, refusals, barriers, and Triton's real compiler."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import user_rules as rules
from helpers import assert_same_weights, train

from fedsgd import SettingError
from fedsgd.cooperation import Centralized, Federated
from fedsgd.datamodules import SyntheticClasses, SyntheticLinear
from fedsgd.engines import Table, fused
from fedsgd.engines.batched import BatchedEngine
from fedsgd.engines.gpu import choice, memory
from fedsgd.engines.gpu.memory import MirroredMemory
from fedsgd.engines.gpu.source import Source, Value
from fedsgd.engines.primitives import SharedTable
from fedsgd.models import ConvNet, LinearRegression, SoftmaxRegression
from fedsgd.optim import GradientDescent
from fedsgd.samplers import MiniBatch
from fedsgd.training import engine_choice
from fedsgd.training.recipe import Recipe
from fedsgd.training.simulation import Simulation

jit = pytest.importorskip("fedsgd.engines.gpu.jit")


def in_a_new_process(code, **variables):
    root = Path(__file__).resolve().parents[1]
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": f"{root}:{root / 'tests'}:{os.environ.get('PYTHONPATH', '')}", **variables}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def a_card(monkeypatch):
    if not choice.has_gpu():
        card = SimpleNamespace(multi_processor_count=132, total_memory=80 * 10**9)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: card)
        monkeypatch.setattr(choice, "has_gpu", lambda: True)


@pytest.mark.parametrize(
    ("job", "device"),
    [
        ({"steps": 1000}, "cpu"),
        ({"steps": 1000, "runs": 1000}, "cpu"),
        ({"steps": 10**10}, "cpu"),
        ({"steps": 10**7, "runs": 1000}, "cuda"),
        ({"steps": 10**6, "runs": 50, "agents": 200}, "cuda"),
    ],
)
def test_auto_takes_the_gpu_only_for_long_and_wide_jobs(job, device, a_card):
    agents = job.get("agents", 1)
    recipe = Recipe(
        LinearRegression(),
        cooperation=Federated(5) if agents > 1 else Centralized(),
        steps=job["steps"],
        runs=job.get("runs", 1),
        metrics=[],
    )
    engine = Simulation(recipe, SyntheticLinear(10, agents=agents)).engine
    assert (engine.name, engine.device) == ("fused", device)


@pytest.mark.parametrize(
    ("model", "steps", "device", "chosen"),
    [
        (SoftmaxRegression, 10, "auto", ("fused", "cpu")),
        (SoftmaxRegression, 30_000, "auto", ("batched", "cuda")),
        (SoftmaxRegression, 30_000, "cuda", ("batched", "cuda")),
        (ConvNet, 1, "auto", ("batched", "cpu")),
        (ConvNet, 1, "cuda", ("batched", "cuda")),
        (ConvNet, 100, "auto", ("batched", "cuda")),
    ],
)
def test_large_products_and_convolutions_go_to_the_batched_engine(
    model, steps, device, chosen, a_card, monkeypatch
):
    for engine in (BatchedEngine, fused.FusedEngine):
        monkeypatch.setattr(engine, "_compile", lambda *_: None)
    parts = {"sampler": MiniBatch(32), "optimizer": GradientDescent(lr=0.01), "cooperation": Federated(5)}
    recipe = Recipe(model(), steps=steps, device=device, dtype="float32", metrics=[], **parts)
    engine = Simulation(recipe, SyntheticClasses(784, classes=10, rows=2, agents=100)).engine
    assert (engine.name, engine.device) == chosen


@pytest.mark.parametrize(
    ("engine", "error", "reason"),
    [
        ("fused", torch.OutOfMemoryError(), "do not fit"),
        ("fused", RuntimeError("it is busy"), "it is busy"),
        ("batched", torch.OutOfMemoryError(), "do not fit"),
    ],
)
def test_what_the_gpu_refuses_is_an_error_or_runs_on_the_cpu(engine, error, reason, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(MirroredMemory, "lend", fail)
    monkeypatch.setattr(engine_choice, "is_worth_a_gpu", lambda *_: True)
    monkeypatch.setattr(engine_choice, f"{engine}_seconds_on_gpu", lambda *_: 0)
    with pytest.raises(SettingError, match=f"cannot run on a GPU, because .* {reason}"):
        train(device="cuda")
    result = train(steps=20)
    assert_same_weights(result, train(steps=20, engine="eager"))
    assert (result.summary["engine"], result.summary["device"]) == ("fused", "cpu")
    assert any("runs on the CPU" in note and reason in note for note in result.summary["notes"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "tpu"}, "device must be one of"),
        ({"device": "cuda", "engine": "eager"}, "eager engine runs on the CPU"),
        (
            {"device": "cuda", "optimizer": rules.PythonRandom},
            "cannot run on a GPU, because only the eager engine.*random",
        ),
    ],
)
def test_settings_that_cannot_use_a_gpu_are_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        train(**settings)


def test_inputs_changed_between_calls_are_seen(monkeypatch):
    monkeypatch.setattr(memory, "_ALWAYS_COPIED_BYTES", 8)
    small, large, output = SharedTable(torch.ones(1)), SharedTable(torch.ones(9)), Table("output", 1)
    engine = fused.FusedEngine(
        lambda: output.write(0, small.read(0) + large.read(4)), 1, 0, {}, device="cuda"
    )
    engine()
    small.values.numpy()[0], large.values[4] = 10, 20
    engine()
    assert output.contents(engine.memory).item() == 30


class TestBarriers:
    @staticmethod
    def written(script):
        """r and w touch one memory, R and W another. Round brackets are a loop, and square ones an `if`."""
        source, value, blocks = Source(), Value("x", torch.int64), []
        for letter in script:
            if letter in "([":
                blocks.append(source.counting(value) if letter == "(" else source.only_if(value))
                blocks[-1].__enter__()
            elif letter in ")]":
                blocks.pop().__exit__(None, None, None)
            elif letter in "rR":
                source.load(letter.isupper(), value, [])
            else:
                source.store(letter.isupper(), value, value, [])
        marks = {"barrier": "|", "load": "r", "store": "w", "for ": "(", "if ": "["}
        return "".join(mark for line in source.lines for word, mark in marks.items() if word in line)

    @pytest.mark.parametrize(
        ("script", "expected"),
        [
            ("rrW", "rrw"),
            ("wr", "w|r"),
            ("rw", "r|w"),
            ("ww", "w|w"),
            ("wWrR", "ww|rr"),
            ("(rw)", "(r|w|"),
            ("w(r)w", "w|(r|w"),
            ("w[r]r", "w[|r|r"),
            ("(r[Ww])", "(r[w|w|"),
        ],
    )
    def test_accesses_that_could_race_are_kept_apart(self, script, expected):
        assert self.written(script) == expected


WITHOUT_A_GPU = """
import sys

import torch, triton
from helpers import train
from test_engine_table import parts
from test_operations import CASES, random_pair
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

import fedsgd

train(steps=3)
assert "fedsgd.engines.gpu.jit" not in sys.modules
try:
    train(device="cuda")
except fedsgd.SettingError as error:
    print(error)

from fedsgd.engines import fused
from fedsgd.engines.gpu import jit


def build(kernel):
    signature = dict(zip(kernel.function.arg_names, map(mangle_type, kernel.arguments())))
    target = GPUTarget("cuda", 90, 32)
    assert triton.compile(ASTSource(kernel.function, signature), target, kernel.options).asm["cubin"]
    print("built")


fused.gpu_device, jit.Kernel.__call__ = lambda: torch.device("cpu"), build
cases = [CASES[name] for name in ("functions", "arithmetic", "powers", "rounding", "division", "reductions")]
x, y = random_pair((2, 3))
output = fedsgd.engines.Table("output", 1)
inputs = fedsgd.engines.primitives.SharedTable(torch.stack([x, y]))


def program():
    x, y = inputs.read(0), inputs.read(1)
    output.write(0, [(case(x, y), case(x.float(), y.float())) for case in cases])


fused.FusedEngine(program, 2, 0, {}, device="cuda")()
train(device="cuda", steps=1, points=1, runs=2, **parts("linear", "bernoulli", "momentum", "federated"))
"""


def test_without_a_gpu_cuda_is_refused_but_kernels_still_compile_for_one(tmp_path):
    shown = in_a_new_process(WITHOUT_A_GPU, CUDA_VISIBLE_DEVICES="", TRITON_CACHE_DIR=str(tmp_path))
    assert "finds no NVIDIA GPU" in shown
    assert shown.count("built\n") >= 2
