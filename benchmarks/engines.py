"""Whether `--engine auto` takes the fastest engine, on models about where the fused one stops winning."""

from contextlib import suppress
from functools import partial

from benchmarks.report import Cases, Options, Row, versus
from benchmarks.timing import job, speed, train
from fedsgd import SettingError

_SHARED = (
    "--data.features 784 --data.classes 10 --data.rows 100 --data.agents 10 "
    "--cooperation Federated --cooperation.local_steps 2 --steps 1"
)
_WIDE = "--data.classes 2 --data.features"
# The model, its flags and its batch sizes.
MODELS = {
    "linear, 2,000 features": (f"{_WIDE} 2000", (256,)),
    "linear, 10,000 features": (f"{_WIDE} 10000", (32,)),
    "softmax": ("--model SoftmaxRegression", (32, 512)),
    "softmax, 100 classes": ("--model SoftmaxRegression --data.classes 100", (128,)),
    "MLP(32)": ("--model MLP --model.hidden 32", (256,)),
    "MLP(128)": ("--model MLP --model.hidden 128", (32, 256)),
    "MLP(512)": ("--model MLP --model.hidden 512", (4, 64)),
    "MLP(256, 256)": ("--model MLP --model.hidden [256,256]", (128,)),
    "MLP(1024)": ("--model MLP --model.hidden 1024 --data.agents 3", (256,)),
    "ConvNet(8, 32)": ("--model ConvNet --model.channels [8,32] --data.agents 4", (8, 64)),
}


def _compare(flags: str, seconds: float) -> Row:
    """The choice is timed under its own name, so that a right one has a ratio of exactly 1."""
    arguments, times = job(flags), {}
    chosen = train(arguments, metrics=[]).summary["engine"]
    for engine in ("fused", "batched", "eager"):
        with suppress(SettingError):  # An engine may refuse the model.
            times[engine] = speed(arguments | {"engine": engine}, seconds).ns / 1000
    best = min(times, key=times.__getitem__)
    note = f"took {chosen} of " + " ".join(f"{name[0]}={time:.0f}" for name, time in times.items())
    return versus(best, times[best], times[chosen], "µs", target=1 / 1.2) | {"note": note}


def engines(options: Options) -> Cases:
    return {
        f"{name}, batch {batch}": partial(
            _compare, f"{_SHARED} {flags} --sampler.batch_size {batch}", options.seconds
        )
        for name, (flags, batches) in MODELS.items()
        for batch in batches
    }
