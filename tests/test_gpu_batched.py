"""The batched engine's GPU form against the eager engine.

On a GPU the tables run in full, compiled and replayed. Elsewhere the CPU stands in for the card, a part of
each table runs, and most traced pieces run without being compiled.
"""

from functools import partial

import pytest
import test_batched as batched
import test_engine_table as table
import torch
import user_rules as rules
from helpers import assert_same_weights, run_on, train
from pretend_card import CARD, PretendCard
from test_gpu import LINKED, REAL, some
from test_operations import CASES, random_pair
from test_python_state import LIFTED
from torch.func import functional_call

from benchmarks import convnet
from fedsgd import FedSGDError
from fedsgd.cooperation import Federated
from fedsgd.datamodules import SyntheticClasses
from fedsgd.engines import Table, draw, each, loop, trees, when
from fedsgd.engines import batched as engine_module
from fedsgd.engines.batched import BatchedEngine, gpu_kernel, indexing, pieces
from fedsgd.engines.batched.calls import Call
from fedsgd.engines.gpu.numerics import exact_float32, fixed_order
from fedsgd.engines.primitives import SharedTable, machine
from fedsgd.models import ConvNet
from fedsgd.optim import GradientDescent
from fedsgd.samplers import MiniBatch
from fedsgd.training import engine_choice

INDUCTOR = pieces.compiled
# The first three turns are checked against the uncompiled step, and the others are not.
TURNS = 5


@pytest.fixture(autouse=True)
def always_batched_and_compiled(monkeypatch):
    monkeypatch.setattr(engine_choice, "batched_seconds_on_gpu", lambda *_: 0)
    monkeypatch.setattr(engine_module, "is_worth_compiling", lambda *_: True)
    if not REAL:
        monkeypatch.setattr(pieces, "compiled", lambda module: module)


def lanes_at_once(monkeypatch, count):
    monkeypatch.setattr(gpu_kernel.GpuKernel, "_lanes_at_once", lambda *_: count)


def on_gpu(step, start, *inputs, runs=2):
    """`carry = step(turn, carry, *inputs)` for some turns. Gives each run's last carry, and the notes."""
    given = [SharedTable(value[None].contiguous()) for value in (torch.tensor(TURNS), *inputs)]
    output, notes = Table("output", 1), []

    def program():
        turns, *values = (value.read(0) for value in given)
        output.write(0, loop(turns, lambda turn, carry: step(turn, carry, *values), start))

    engine = BatchedEngine(program, runs, 0, {}, device="cuda", note=notes.append)
    engine()
    return trees.map_tree(lambda _, leaf: leaf[:, 0], output.contents(engine.memory)), notes


def assert_replays_right(step, start, *inputs, runs=2, reason=None, tolerance=1e-9):
    def program(*values):
        return loop(TURNS, lambda turn, carry: step(turn, carry, *values), start)

    expected = run_on("eager", program, *inputs, runs=runs)
    actual, notes = on_gpu(step, start, *inputs, runs=runs)
    assert len(notes) == bool(reason) and all(reason in note for note in notes), notes
    torch.testing.assert_close(actual, expected, equal_nan=True, rtol=tolerance, atol=tolerance)


def assert_right_in_lanes(function, *inputs, **options):
    def step(turn, _, first, *others):
        return function(first * (1 - (turn + machine().run) / 16), *others)

    assert_replays_right(step, function(*inputs), *inputs, **options)


def assert_training_agrees(make, is_replayed=True, **settings):
    results = []
    for choice in ({"device": "cuda"}, {"engine": "eager"}):
        rules.reset()
        results.append(train(**{"steps": 60 if REAL else TURNS, "runs": 2, **settings, **make(), **choice}))
    summary = results[0].summary
    assert (summary["engine"], summary["device"]) == ("batched", "cuda")
    reasons = [note for note in summary["notes"] if "one operation at a time" in note]
    assert ["length is known only" in reason for reason in reasons] == [True] * (not is_replayed), reasons
    assert_same_weights(*results)


@pytest.mark.parametrize("row", some(table.all_pairs(), 11), ids="-".join)
def test_smooth_combinations_agree(row):
    assert_training_agrees(partial(table.parts, *row), {"full", "mlmc", "diging"}.isdisjoint(row))


@pytest.mark.parametrize("rule", some(LIFTED, 20))
def test_users_optimizers_agree(rule):
    assert_training_agrees(lambda: {"optimizer": rule, "cooperation": Federated(3, 0.6)})


@pytest.mark.parametrize("name", some(["graph", "server", "central", "private"], 4))
def test_links_agree(name):
    assert_training_agrees(LINKED[name])


def small_convnet(**options):
    return {
        "model": ConvNet(2, 3, **options),
        "data": SyntheticClasses(16, classes=3, rows=8, agents=5),
        "sampler": MiniBatch(4),
        "optimizer": GradientDescent(lr=0.05),
        "cooperation": Federated(2),
    }


def test_a_convnet_agrees_in_chunks_of_runs_and_of_agents(monkeypatch):
    lanes_at_once(monkeypatch, 4)
    assert_training_agrees(partial(small_convnet, batch_norm=True, dropout=0.2), dtype="float64")


@pytest.mark.skipif(not REAL, reason="TF32 and atomic additions are a GPU's")
@pytest.mark.parametrize("compiles", [False, True])
def test_float32_agrees_to_its_own_rounding_and_repeats_exactly(compiles, monkeypatch):
    monkeypatch.setattr(engine_module, "is_worth_compiling", lambda *_: compiles)

    def weights(**settings):
        wide = {"model": ConvNet((32, 64), 3), "data": SyntheticClasses(64, classes=3, rows=8, agents=5)}
        return train(steps=TURNS, runs=2, **small_convnet() | wide, **settings).weights

    first = weights(device="cuda", points=1)
    assert first.equal(weights(device="cuda", points=4))
    torch.testing.assert_close(first, weights(engine="eager"), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", some(CASES, 2))
def test_operations_match_torch(name):
    assert_right_in_lanes(CASES[name], *random_pair((3, 5)), tolerance=1e-6)


def layer_and_its_gradient(name):
    torch.manual_seed(0)
    layer, shape = batched.LAYERS[name]()
    starts = {key: value.detach() for key, value in layer.double().named_parameters()}

    def gradients(x, *weights):
        x, *weights = leaves = [value.detach().requires_grad_() for value in (x, *weights)]
        buffers = {key: value.clone() for key, value in layer.named_buffers()}
        output = functional_call(layer, (dict(zip(starts, weights, strict=True)), buffers), x)
        return torch.autograd.grad((output[0] if isinstance(output, tuple) else output).sin().sum(), leaves)

    return gradients, batched.normal(*shape), *starts.values()


@pytest.mark.parametrize("name", some(batched.LAYERS, 3))
def test_layers_match_torch(name):
    assert_right_in_lanes(*layer_and_its_gradient(name))


def test_views_that_overlap_or_leave_gaps_are_right():
    def views(x):
        return x.unfold(1, 3, 2) + 1, x.diagonal() + 1, x[1:, ::2].T + 1, torch.cat([x, x[:, :2]], 1)

    assert_right_in_lanes(views, batched.normal(4, 7))


@pytest.mark.parametrize("at_once", [2, 100])
def test_an_idle_lane_neither_writes_nor_fails_nor_spreads_nan(at_once, monkeypatch):
    lanes_at_once(monkeypatch, at_once)
    state = Table("state", 3)

    def step(turn, total, x):
        def work(k, _):
            # For k = 4 the indices, the divisor and the logarithm are unusable. Odd k share rows with even k.
            picked = x[k + 1] + x.gather(0, (k + 1)[None])[0] + 6 // (4 - k) + (x[0] * (4 - k)).log()
            state.write(k // 2, loop(2, lambda i, value: value * 2 + i, picked + turn + machine().run))
            return picked

        each(3, lambda k: state.write(k, -x[0]))
        own = each(5, lambda k: when((k % 2 == 0) & (k < 4), partial(work, k), x[0]), summed=True)
        return total[0] + own, total[1] + each(3, state.read)

    x = batched.normal(5).abs()
    assert_replays_right(step, (x[0], x[:3]), x, runs=3)


def test_the_first_failure_is_reported_after_the_checked_turns():
    def step(turn, total, x):
        def agent(k):
            place = machine().require(k + turn, k + turn < 6, "it is too far")
            return x[place] + 1 // (place - k - turn + 6) + x[k + turn]

        return total + each(3, agent, summed=True)

    with pytest.raises(FedSGDError, match="stopped because it is too far"):
        on_gpu(step, 0.0, torch.arange(6.0, dtype=torch.float64))


def swap_and_add(turn, pair):
    return pair[1], pair[0] + pair[1].roll(1) * turn


PAIR = tuple(batched.normal(2, 3))


def test_compiling_does_not_grow_with_the_turns_of_a_loop_or_the_chunks(monkeypatch):
    def compiled_sizes(turns, agents):
        sizes = []
        monkeypatch.setattr(
            pieces, "compiled", lambda module: sizes.append(len(module.graph.nodes)) or module
        )

        def step(_, pair):
            return each(agents, lambda k: loop(turns, swap_and_add, (pair[0] * k, pair[1] / 9)), summed=True)

        assert_replays_right(step, PAIR)
        return sizes

    lanes_at_once(monkeypatch, 4)
    assert compiled_sizes(2, 4) == compiled_sizes(7, 10)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torchs_compiler_takes_whole_pieces(backend, monkeypatch, tmp_path):
    if backend != "inductor":
        monkeypatch.setattr(pieces, "compiled", partial(torch.compile, backend=backend, fullgraph=True))
    elif not REAL:
        monkeypatch.setattr(pieces, "compiled", INDUCTOR)
        # Vector code and its headers take the C++ compiler several times as long.
        monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
        monkeypatch.setattr("torch._inductor.config.cpp_cache_precompile_headers", False)
        monkeypatch.setattr("torch._inductor.config.compile_threads", 1)
    state = Table("state", 2)

    def step(turn, pair, x):
        state.write(0, pair[0])
        state.write(1, x[draw("test", 0, turn).integers(4)])
        when(turn == 3, lambda _: state.write(machine().run, pair[1]), None)
        pair = state.read(0) + state.read(1), pair[1]
        return swap_and_add(turn, pair) if backend == "inductor" else loop(2, swap_and_add, pair)

    assert_replays_right(step, PAIR, batched.normal(4, 3))


@pytest.mark.parametrize(("stride", "is_ordered"), [(2, False), (1, True)])
def test_only_pieces_that_add_in_no_fixed_order_are_told_to_keep_one(stride, is_ordered, monkeypatch):
    told = set()
    monkeypatch.setattr(
        pieces, "fixed_order", lambda is_wanted: told.add(is_wanted) or fixed_order(is_wanted)
    )

    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(torch.max_pool2d(x, 2, stride).square().sum(), x)

    assert_right_in_lanes(gradient, batched.normal(1, 2, 4, 4))
    assert told == {is_ordered}


def test_a_job_repeats_exactly_whatever_its_points_and_when_resumed(tmp_path):
    run = partial(train, device="cuda", optimizer=GradientDescent(lr=0.02), runs=2)
    run(steps=2, out=tmp_path)
    assert run(steps=7, points=1).weights.equal(run(steps=7, out=tmp_path, resume=True).weights)


def raise_for_want_of_a_compiler(_):
    raise RuntimeError("there is no C compiler\nand much more to say")


@pytest.mark.parametrize(
    ("module", "name", "fault", "reason"),
    [
        (pieces, "compiled", raise_for_want_of_a_compiler, "raised RuntimeError: there is no C compiler."),
        (indexing, "gather", lambda node, lanes, _: lanes[node.args[0]][:, :3] * 1, "did not match"),
    ],
)
def test_a_step_that_compiles_wrongly_or_not_at_all_runs_uncompiled(module, name, fault, reason, monkeypatch):
    monkeypatch.setattr(module, name, fault)
    state = Table("state", 1)
    state.write(0, PAIR[0])

    def step(turn, _, x):
        state.write(0, state.read(0) + x[turn])  # The faulty gather is right in the first turn.
        return state.read(0)

    assert_replays_right(step, PAIR[0], batched.normal(TURNS, 3), reason=reason)


def test_a_solver_runs_uncompiled_and_integer_products_are_refused():
    assert_right_in_lanes(torch.linalg.inv, batched.normal(3, 3), reason="checks its result on the CPU")
    with pytest.raises(FedSGDError, match="matrices of integers"):
        on_gpu(lambda _, x: x @ x, torch.eye(2, dtype=torch.int64))


@pytest.mark.skipif(REAL, reason="a real card checks this in every test")
def test_no_tensor_is_left_on_the_cpu(monkeypatch):
    card, call = PretendCard(), gpu_kernel.GpuKernel.__call__

    def build(graph, memory, _, note, build=gpu_kernel.GpuKernel):
        with card:
            return build(graph, memory, False, note)

    def run(kernel):
        with card:
            call(kernel)

    monkeypatch.setattr(engine_module, "gpu_device", lambda: CARD)
    monkeypatch.setattr(gpu_kernel.GpuKernel, "__call__", run)
    monkeypatch.setattr(gpu_kernel, "GpuKernel", build)
    train(device="cuda", steps=1, runs=2, **table.parts("softmax", "full", "adam", "diging"))
    assert_right_in_lanes(*layer_and_its_gradient("frozen batch norm"), runs=1)
    assert card.operations > 1000


def test_group_normalisation_gets_the_layout_that_a_gpu_needs():
    x = torch.empty(2, 4, 3, 3, memory_format=torch.channels_last)
    call, _ = Call.of(torch.ops.aten.native_group_norm.default, (x, None, None, 2, 4, 9, 2, 1e-5), {})
    assert call.on(torch.device("cpu"), [x.shape]).strides == [x.stride()]
    assert call.on(torch.device("cuda"), [x.shape]).strides == [x.contiguous().stride()]


def test_data_and_tables_changed_between_blocks_are_seen():
    turns, amount, total = SharedTable(torch.tensor([TURNS])), SharedTable(torch.ones(1)), Table("total", 1)
    total.write(0, torch.zeros(()))

    def program():
        loop(turns.read(0), lambda *_: total.write(0, total.read(0) + amount.read(0)), None)

    engine = BatchedEngine(program, 1, 0, {}, device="cuda")
    engine()
    total.contents(engine.memory).neg_()
    turns.values[0], amount.values[0] = 2, 10
    engine()
    assert total.contents(engine.memory).item() == 20 - TURNS


def torchs_settings():
    backends = torch.backends
    kinds = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul
    flags = (
        backends.cudnn.benchmark,
        backends.cudnn.deterministic,
        torch.are_deterministic_algorithms_enabled(),
    )
    return [kind.fp32_precision for kind in kinds], flags, torch.utils.deterministic.fill_uninitialized_memory


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch.backends.cudnn, "benchmark", True),
        (torch.backends.cuda.matmul, "allow_tf32", True),
        (torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_tf32_is_off_inside_and_the_users_settings_come_back(owner, name, value):
    default, original = torchs_settings(), getattr(owner, name)
    setattr(owner, name, value)
    try:
        before = torchs_settings()
        with exact_float32(), fixed_order(True):
            precisions, flags, _ = torchs_settings()
            assert "tf32" not in precisions[:3]
            assert flags == (False, True, True)
        assert torchs_settings() == before
        assert getattr(owner, name) == value
    finally:
        setattr(owner, name, original)
        torch.backends.cuda.matmul.fp32_precision = default[0][2]


def test_the_benchmarks_plain_loop_does_what_fedsgd_does():
    """With one row to each agent, the draws do not matter."""
    model, images, labels = convnet.problem(agents=3, rows=1, side=4)
    expected = convnet.plain_rounds(model, images, labels, 2)
    actual = convnet.trained(model, images, labels, 2, "cpu").model
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
