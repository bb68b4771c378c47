"""The fused engine's GPU target against the eager engine.

On a GPU the tables run in full. Elsewhere a part of each runs, for a few steps, in Triton's interpreter.
"""

import itertools
from functools import partial

import helpers
import numpy as np
import pytest
import test_engine_table as table
import test_operations as operations
import test_primitives as primitives
import torch
import user_rules as rules
from helpers import assert_compiles_right, assert_same_weights, run_on, train
from hypothesis import HealthCheck, given, settings
from lightning import Callback
from sanitizer import sanitize
from test_operations import CASES, random_pair
from test_python_state import LIFTED

from fedsgd import DivergenceError, links
from fedsgd.cooperation import (
    MCSAG,
    Alone,
    Centralized,
    Diffusion,
    DIGing,
    FedAdam,
    Federated,
    PerFedAvg,
    TokenWalk,
)
from fedsgd.datamodules import Autoregression, Preferences, SyntheticClasses
from fedsgd.engines import Table, draw, each, loop, when
from fedsgd.engines.fused import FusedEngine
from fedsgd.engines.gpu import function
from fedsgd.engines.gpu.choice import has_gpu
from fedsgd.engines.gpu.layout import Team, team_of_each
from fedsgd.engines.gpu.source import Source
from fedsgd.engines.primitives import machine
from fedsgd.errors import FedSGDError
from fedsgd.models import LinearRegression, Ranking, SoftmaxRegression
from fedsgd.optim import GradientDescent, MirrorDescent
from fedsgd.samplers import Bernoulli, MiniBatch, Queue, Shuffled
from fedsgd.training import engine_choice

jit = pytest.importorskip("fedsgd.engines.gpu.jit")

REAL = has_gpu()
ROWS = table.all_pairs()
STEPS = 200 if REAL else 3
on_gpu_only = pytest.mark.skipif(not REAL, reason="too slow for the interpreter")

# The team of the runs, and that of each `each`. With "tiles", few elements fit in registers.
LAYOUTS = {
    "runs": (Team(8, 4), None),
    "agents": (Team(1, 128), Team(4, 32)),
    "threads": (Team(1, 64), Team(64, 1)),
    "tiles": (Team(1, 64), Team(2, 32)),
    "tiled runs": (Team(32, 2), None),
}


def some(cases, one_in):
    return list(cases)[:: 1 if REAL else one_in]


def in_layouts(cases, names):
    """Each case in every layout on a GPU, and in one of them elsewhere."""
    return list(itertools.product(cases, names) if REAL else zip(cases, itertools.cycle(names)))


@pytest.fixture(autouse=True)
def fused_means_gpu(monkeypatch):
    monkeypatch.setattr(helpers, "FusedEngine", partial(FusedEngine, device="cuda"))
    monkeypatch.setattr(engine_choice, "batched_seconds_on_gpu", lambda *_: torch.inf)
    if jit.triton.knobs.runtime.interpret:
        sanitize(monkeypatch, jit.Kernel)


@pytest.fixture
def layout(request, monkeypatch):
    """Imposes a layout that only a larger job would be given."""
    if request.param == "chosen":
        return
    runs, agents = LAYOUTS[request.param]
    monkeypatch.setattr(jit, "team_of_runs", lambda *_: runs)
    monkeypatch.setattr(function, "team_of_each", lambda *given: team_of_each(*given) and agents)
    if "tile" in request.param:
        monkeypatch.setattr(Team, "capacity", 4 if request.param == "tiles" else 8)


def assert_gpu_agrees(make=dict, **settings):
    results = []
    for choice in ({"device": "cuda"}, {"engine": "eager"}):
        rules.reset()
        results.append(train(**{"steps": STEPS, "points": 1, **settings, **make(), **choice}))
    assert_same_weights(*results)


def assert_right_in_every_lane(program, *inputs, **tolerances):
    """Three runs, each on inputs of its own."""

    def varied(first, *others):
        return program(first * (1 + machine().run * 0.25), *others)

    expected, actual = (run_on(engine, varied, *inputs, runs=3) for engine in ("eager", "fused"))
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


@pytest.mark.parametrize(
    ("row", "layout"),
    [
        *zip(some(ROWS, 11), itertools.repeat("chosen")),
        *zip(some(ROWS[1:], 8), itertools.cycle(["runs", "agents", "runs", "tiled runs"])),
    ],
    indirect=["layout"],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_smooth_combinations_agree(row, layout):
    assert_gpu_agrees(partial(table.parts, *row), runs=2, steps=60 if REAL else 2)


@pytest.mark.parametrize("row", some(table.KINKED_ROWS, 10), ids="-".join)
def test_kinked_combinations_agree_step_by_step_from_equal_states(row):
    table.assert_agree_step_by_step(row, 100 if REAL else 4, "cuda")


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"data": Autoregression(3, agents=3), "sampler": Bernoulli(0.6, 2), "metrics": ["regret"]},
        lambda: {
            "model": Ranking(),
            "data": Preferences(pairs=[(1, 2), (3, 4)]),
            "optimizer": MirrorDescent(radius=1),
        },
        lambda: {
            "sampler": Queue(),
            "cooperation": MCSAG(),
            "optimizer": MirrorDescent(domain="l1_ball", radius=0.1),
        },
    ],
    ids=["process", "ranking", "mcsag"],
)
def test_dependent_data_agrees(make):
    assert_gpu_agrees(make, runs=2)


LINKED = {
    "server": lambda: {
        "cooperation": FedAdam(participation=0.7, selection="weighted", staleness=1),
        "compression": links.TopK(2),
        "fusion": links.Median(),
    },
    "graph": lambda: {
        "cooperation": Diffusion(),
        "channel": links.Channel(0.3, 0.01),
        "fusion": links.Median(),
    },
    "private": lambda: {
        "cooperation": Federated(participation=0.7, selection="bernoulli"),
        "privacy": links.PerSample(),
        "compression": links.QSGD(),
    },
    "central": lambda: {"privacy": links.PerAgent(), "compression": links.RandK(2), "sampler": Shuffled(2)},
    "choco": lambda: {"cooperation": DIGing(), "compression": links.TopK(2), "attack": links.ALIE()},
    "meta": lambda: {
        "cooperation": PerFedAvg(selection="markov", participation=0.9),
        "fusion": links.Krum(0),
    },
}


@pytest.mark.parametrize(
    ("name", "layout"), in_layouts(LINKED, ["agents", "runs", "tiles"]), indirect=["layout"]
)
def test_links_agree(name, layout):
    assert_gpu_agrees(LINKED[name], runs=2, steps=40 if REAL else 2)


@pytest.mark.parametrize("layout", some(["runs", "tiles"], 2), indirect=True)
def test_ordering_agrees(layout):
    x = torch.randn(34, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    assert_right_in_every_lane(
        lambda x: (*x.sort(), *x.topk(3), x[:32].view(4, 8).sort(0).values, x.cumsum(0)), x
    )


@pytest.mark.parametrize("name", some(table.STOCK, 7))
def test_torchs_optimizers_agree(name):
    model = LinearRegression(features=3)
    torch.nn.init.constant_(model.weight, 0.3)
    assert_gpu_agrees(
        model=model, optimizer=partial(getattr(torch.optim, name), lr=0.01), cooperation=Alone()
    )


@pytest.mark.parametrize(
    "cooperation", some([Federated(3, 0.6), TokenWalk()], 2), ids=lambda x: type(x).__name__
)
@pytest.mark.parametrize("rule", some(LIFTED, 7))
def test_users_optimizers_agree(rule, cooperation):
    assert_gpu_agrees(optimizer=rule, cooperation=cooperation, steps=60 if REAL else 2)


@pytest.mark.parametrize("scheduler", some([scheduler for scheduler, _ in table.SCHEDULERS], 8))
def test_schedulers_agree_whether_compiled_or_tabulated(scheduler):
    optimizer = partial(torch.optim.Adam, lr=0.01)
    assert_gpu_agrees(optimizer=optimizer, scheduler=scheduler, sampler=Bernoulli(0.7), steps=min(STEPS, 150))


def test_float32_agrees_to_its_own_rounding():
    run = partial(train, dtype="float32", steps=STEPS, optimizer=table.OPTIMIZERS["adam"])
    torch.testing.assert_close(run(device="cuda").weights, run(engine="eager").weights, rtol=0, atol=1e-5)


@on_gpu_only
@pytest.mark.parametrize(
    ("cooperation", "agents", "features", "batch", "runs"),
    [
        (Federated(3, 0.3), 2000, 20, 1, 5),
        (Federated(2, 0.5), 90, 123, 5, 1100),
        (DIGing(), 300, 70, 2, 3),
        (Centralized(), 700, 9, 3, 40),
        (TokenWalk(), 9, 3000, 4, 7),
        (TokenWalk(), 9, 5, 1, 50_001),
    ],
)
def test_large_jobs_agree_with_the_cpu_and_repeat_exactly(cooperation, agents, features, batch, runs):
    run = partial(
        train,
        SoftmaxRegression(l2=0.01),
        SyntheticClasses(features, rows=6, classes=3, agents=agents),
        sampler=MiniBatch(batch),
        optimizer=partial(torch.optim.SGD, lr=0.1 / features, momentum=0.5),
        cooperation=cooperation,
        runs=runs,
        steps=40,
    )
    first = run(device="cuda")
    assert_same_weights(first, run(device="cpu"))
    assert torch.equal(first.weights, run(device="cuda", points=17).weights)


@pytest.mark.parametrize(
    ("name", "layout"), in_layouts(CASES, ("agents", "runs", "tiled runs")), indirect=["layout"]
)
@pytest.mark.parametrize("shape", some([(3, 5), (1, 33), (11, 70)], 3), ids=str)
def test_operations_match_torch(name, shape, layout):
    tolerance = 1e-6 if name == "conversion" else 1e-11
    assert_right_in_every_lane(CASES[name], *random_pair(shape), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "name", some(["functions", "arithmetic", "reductions", "products", "loss gradients"], 2)
)
def test_operations_match_torch_in_float32(name):
    assert_compiles_right(CASES[name], *random_pair((5, 37), torch.float32), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_arithmetic_is_exactly_rounded_down_to_subnormals(dtype):
    x, y = random_pair((1, 999), dtype)
    x = torch.cat([x, x * torch.finfo(dtype).tiny, x * 0])
    assert_compiles_right(lambda x, y: (x / y, x * 0.1 + y, 1 / -x), x, y, rtol=0, atol=0)
    # On some processors torch's own square root is not exactly rounded.
    assert np.array_equal(run_on("fused", torch.sqrt, x.abs())[0].numpy(), np.sqrt(x.abs().numpy()))


def test_a_nan_survives_extremes():
    x = torch.tensor([[1, torch.nan, 3], [-torch.inf, -2, -1]])
    assert_compiles_right(lambda x: (x.amax(1), x.amin(0), x.maximum(x[1]), x[1].minimum(x)), x)


@pytest.mark.parametrize("layout", LAYOUTS, indirect=True)
@settings(max_examples=15 if REAL else 2, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(**primitives.PROGRAMS)
def test_random_programs_agree(layout, moves, kept, size):
    program, start, turns = primitives.program_of(moves, kept, size if REAL else 5)
    assert_right_in_every_lane(program, start, turns if REAL else turns // 2, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("layout", LAYOUTS, indirect=True)
class TestLanes:
    def test_lanes_keep_their_own_counts_rows_and_sums(self, layout):
        state = Table("state", 5)

        def agent(x, k):
            state.write(k, x * k)
            loop((k + machine().run) % 3, lambda i, _: state.write(k, state.read(k).flip(0) + i), None)
            a, b = loop(k - 1, lambda _, pair: (pair[1], pair[0] + pair[1].roll(1)), (x, state.read(k)))
            return when(k % 2 == 0, lambda c: c + each(2, lambda j: b * j, summed=True), a), k == 3

        def program(x):
            return each(5, partial(agent, x)), each(5, partial(agent, -x), summed=True), state.read(4)

        assert_right_in_every_lane(program, torch.linspace(1, 2, 11, dtype=torch.float64))

    def test_a_loop_with_draws_and_swaps_keeps_its_order(self, layout):
        order = Table("order", 9)

        def swap(place, total):
            other = draw("test", 0, place).integers(9)
            first, second = order.read(place), order.read(other)
            order.write(other, first)
            order.write(place, second)
            return total * 3 + other

        def program(x):
            each(9, lambda k: order.write(k, x[k]))
            return loop(9, swap, 0), each(9, order.read)

        assert_right_in_every_lane(program, torch.arange(9.0))

    def test_turns_that_write_one_row_keep_their_order(self, layout):
        last = Table("last", 1)
        assert run_on("fused", lambda: (each(7, lambda k: last.write(0, k)), last.read(0))[1]).item() == 6

    def test_draws_are_those_of_the_cpu(self, layout):
        def sample(agent):
            source = draw("test", agent, 3)
            return source.words(3), source.integers(1000, 3), source.uniform(), source.normal(5)

        expected, actual = (run_on(e, lambda: each(2, sample), runs=3, seed=5) for e in ("eager", "fused"))
        torch.testing.assert_close(actual[:3], expected[:3], rtol=0, atol=0)
        torch.testing.assert_close(actual[3], expected[3], rtol=0, atol=1e-14)

    def test_an_assertion_counts_only_where_it_is_reached(self, layout):
        operations.test_an_assertion_counts_only_where_it_is_reached("fused")

    def test_the_first_failure_is_reported_and_idle_lanes_have_none(self, layout):
        def program(x, limit):
            def agent(k):
                places = machine().require(k + torch.arange(3), k + torch.arange(3) < limit, "it is too far")
                return x[places].sum()

            return each(6, lambda k: when(k + machine().run < 5, lambda _: agent(k), x[0]))

        x = torch.arange(7.0)
        assert_right_in_every_lane(program, x, torch.tensor(7))
        with pytest.raises(FedSGDError, match="stopped because it is too far"):
            run_on("fused", program, x[:6], torch.tensor(6), runs=3)
        with pytest.raises(FedSGDError, match="out of range for a dimension of size 6"):
            run_on("fused", program, x[:6], torch.tensor(7), runs=3)


@pytest.mark.skipif(REAL, reason="it checks the interpreter's sanitizer")
def test_a_missing_barrier_is_noticed(monkeypatch):
    monkeypatch.setattr(Source, "_barrier", lambda self: None)
    with pytest.raises(Exception, match="no barrier follows"):
        run_on("fused", lambda x: x.sin().flip(0), torch.arange(5.0))


def test_divergence_is_reported_as_on_the_cpu():
    reports = []
    for device in ("cpu", "cuda"):
        with pytest.raises(DivergenceError) as caught:
            train(device=device, optimizer=GradientDescent(lr=1e4), runs=3, steps=5)
        reports.append(str(caught.value))
    assert reports[0] == reports[1]


def test_a_global_changed_between_blocks_is_followed():
    class Change(Callback):
        def on_train_batch_end(self, trainer, experiment, *_):
            rules.RATE = 0.06 if experiment.step else rules.RATE

    assert_gpu_agrees(optimizer=rules.ReadsGlobals, callbacks=[Change()], steps=3)


def test_the_checkpoint_holds_the_cpus_tables(tmp_path):
    states = []
    for device in ("cpu", "cuda"):
        train(device=device, optimizer=table.OPTIMIZERS["adam"], steps=3, runs=2, out=tmp_path / device)
        (file,) = (tmp_path / device).rglob("*.ckpt")
        states.append(torch.load(file, weights_only=True)["fedsgd"])
    assert [state["device"] for state in states] == ["cpu", "cuda"]
    # This compares the tensors' devices too.
    torch.testing.assert_close(dict(states[1]["tables"]), dict(states[0]["tables"]), rtol=0, atol=1e-9)


def test_numeric_settings_share_one_kernel_which_does_not_grow_with_the_job():
    kernel = partial(table.kernel, device="cuda")
    assert kernel() == kernel(lr=0.027, seed=5, steps=10**9)
    assert kernel(agents=90_001, local_steps=500).count("\n") < 1.2 * kernel(agents=1001).count("\n")
