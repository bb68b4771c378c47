"""fedsgd beside the JAX baselines, in one process."""

import inspect
import math
import tempfile
from functools import cache, partial

from benchmarks import baselines, stream_baselines, stream_workloads
from benchmarks import workloads as main_workloads
from benchmarks.report import Cases, Options, Row, Unavailable, versus
from benchmarks.timing import REPEATS, Job, empty_cache, train
from fedsgd import Result
lazy from benchmarks.convnet import compare

BASELINES = baselines.WORKLOADS | stream_baselines.WORKLOADS
WORKLOADS = main_workloads.WORKLOADS | stream_workloads.WORKLOADS
TARGETS = {"stream": 1.8, "montecarlo": 2, "token": 2, "fedavg": 2, "diffusion": 2, "softmax": 1.5}
ON_GPU = ("montecarlo", "token", "fedavg", "diffusion", "softmax")  # The others are small single runs.
MANY_RUNS = 1000
OTHER_SIZES = {
    "stream": (
        "features=2",
        "features=7 runs=3",
        "features=123",
        "features=1000 rows=2000",
        "features=10000 rows=500",
        "features=37 runs=500",
    ),
    "montecarlo": (
        "features=2 runs=10000",
        "runs=1",
        "features=5 runs=13",
        "features=77 runs=100",
        "features=1000 runs=7",
    ),
    "token": (
        "features=3",
        "features=20 runs=1",
        "agents=7 rows=11 features=61 runs=1000",
        "agents=10 rows=20 features=10000 runs=3",
        "agents=100000 rows=2 features=17 runs=10",
    ),
    "fedavg": (
        "features=3",
        "features=123",
        "agents=1 cohort=1 runs=100",
        "agents=37 cohort=5 local_steps=3 features=11 runs=1",
        "agents=100000 rows=3 cohort=1000 local_steps=1 runs=1",
        "agents=50 rows=10 cohort=10 features=2000 runs=2",
        "agents=20 cohort=4 local_steps=2 features=5 runs=10000",
    ),
    "diffusion": (
        "features=3",
        "features=123",
        "agents=5 features=9 runs=1",
        "agents=11 features=2 runs=2000",
        "agents=100000 rows=2 features=6 runs=1",
        "agents=13 rows=20 features=3000 runs=2",
    ),
    "softmax": (
        "agents=20 batch=1",
        "agents=2 rows=1000 batch=512 local_steps=2",
        "features=123 agents=20",
        "features=4 classes=3 batch=8 agents=10 runs=50",
        "features=57 classes=26 batch=19 agents=7 runs=3",
        "features=300 classes=100 batch=64 agents=2 rows=2000",
        "features=10000 classes=5 batch=4 agents=3 rows=100",
    ),
}
# A trial reads about this many numbers, to find how many steps fill the time.
_TRIAL_NUMBERS = 3e7


def _sizes_of(name: str) -> dict[str, int]:
    return {key: entry.default for key, entry in inspect.signature(BASELINES[name]).parameters.items()}


def _in_points(steps: float) -> int:
    return max(1, round(steps / baselines.POINTS)) * baselines.POINTS


def _baseline(name: str, sizes: dict[str, int], options: Options) -> tuple[int, Row]:
    """Unless `steps` is given, it is raised until the baseline takes about the given time."""
    measure = partial(baselines.measure, BASELINES[name], **sizes)
    if "steps" in options.sizes:
        return sizes["steps"], measure()
    updates_a_step = BASELINES[name](**sizes | {"steps": 1})[2]
    numbers_a_step = updates_a_step * (sizes["features"] + 20) * sizes.get("batch", 1)
    # A GPU takes as long for one update as for thousands.
    tried = sizes["steps"] if options.device == "cuda" else _in_points(_TRIAL_NUMBERS / numbers_a_step)
    trial = measure(steps=tried)
    steps = _in_points(options.seconds * 1e9 / (trial["ns_per_update"] * updates_a_step))
    return steps, trial if steps == tried else measure(steps=steps)


def _results(arguments: Job) -> list[Result]:
    with empty_cache(), tempfile.TemporaryDirectory() as folder:  # So that TensorBoard is timed too.
        return [train(arguments, seed=seed, out=f"{folder}/{seed}") for seed in range(REPEATS)]


def _seconds(results: list[Result]) -> float:
    return min(result.summary["seconds"]["train"] for result in results)


@cache
def _fixed_seconds() -> float:
    """What Lightning and the logged points cost a training of any length."""
    return _seconds(_results(main_workloads.stream(features=2, rows=10) | {"steps": baselines.POINTS}))


def _compare(name: str, changes: dict[str, int], options: Options, target: float) -> Row:
    """`net ratio` leaves out fedsgd's fixed cost, so that a short timing foretells a long one."""
    sizes = {key: changes.get(key, value) for key, value in _sizes_of(name).items()}
    steps, baseline = _baseline(name, sizes, options)
    runs, device = sizes.pop("runs"), options.device
    del sizes["steps"]
    engine = "auto" if name == "softmax" else "fused"
    results = _results(
        WORKLOADS[name](**sizes) | {"steps": steps, "runs": runs, "engine": engine, "device": device}
    )
    first, curves = results[0].summary, results[0].curves
    if first["updates"] != baseline["updates"]:
        raise RuntimeError(f"fedsgd made {first['updates']} updates, and the baseline {baseline['updates']}")
    own = _seconds(results) / first["updates"] * 1e9
    net = own - _fixed_seconds() / first["updates"] * 1e9
    # With few runs, the scatter of the curve's second half stands in for the error of its last point.
    late, last = curves[len(curves) // 2 :], first["final"]["distance"]
    error = late["distance_stderr"].iloc[-1] if runs >= 10 else late["distance"].std()
    return versus("JAX", baseline["ns_per_update"], own, target=target) | {
        "net ratio": baseline["ns_per_update"] / net if net > own / 2 else math.nan,
        "cold s": first["seconds"]["compile"],
        "gap": abs(baseline["last_point"] - last) / (2**0.5 * error),
        "baseline last": baseline["last_point"],
        "fedsgd last": last,
        "set-up s": first["seconds"]["setup"],
        "steps": steps,
        "engine": first["engine"],
    }


def _cases(chosen: list[tuple[str, dict[str, int]]], options: Options) -> Cases:
    cases: Cases = {}
    for name, changes in chosen:
        target = math.nan if options.device == "cuda" else 1 if changes else TARGETS.get(name, 1)
        label = " ".join([name, *(f"{key}={value}" for key, value in changes.items())])
        cases[label] = partial(_compare, name, changes, options, target)
    return cases


def _convnet(options: Options) -> Row:
    found = compare(options.seconds, options.device)
    return versus("PyTorch loop", found["baseline ns"], found["fedsgd ns"]) | {"note": found["workload"]}


def workloads(options: Options) -> Cases:
    on_gpu = options.device == "cuda"
    asked = options.workloads or ([*ON_GPU, "convnet"] if on_gpu else list(BASELINES))
    if unknown := set(asked) - {*BASELINES, "convnet"}:
        raise Unavailable(f"there is no group or workload {unknown.pop()}; try {', '.join(BASELINES)}")
    defaults = {name: _sizes_of(name) for name in asked if name != "convnet"}
    if unknown := set(options.sizes).difference(*defaults.values()):
        raise Unavailable(f"the chosen workloads have no size {unknown.pop()}")
    chosen = [
        (name, {key: value for key, value in options.sizes.items() if key in known})
        for name, known in defaults.items()
    ]
    if on_gpu and "runs" not in options.sizes:
        chosen += [
            (name, changes | {"runs": MANY_RUNS})
            for name, changes in chosen
            if 1 < defaults[name]["runs"] < MANY_RUNS
        ]
    return _cases(chosen, options) | ({"convnet": partial(_convnet, options)} if "convnet" in asked else {})


def sizes(options: Options) -> Cases:
    chosen = [
        (name, {key: int(value) for key, value in (item.split("=") for item in text.split())})
        for name, texts in OTHER_SIZES.items()
        for text in texts
    ]
    return _cases(chosen, options)
