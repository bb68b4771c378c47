"""The batched engine: whole operations in lanes, lanes that sit out, chunks, and when it is chosen."""

from functools import partial

import networkx as nx
import pytest
import torch
from helpers import assert_batches_right, assert_same_weights, run_on, train
from torch import nn
from torch.func import functional_call
from torch.nn import functional as F

import fedsgd
from fedsgd.cooperation import Diffusion, Federated, PerFedAvg
from fedsgd.datamodules import SyntheticClasses, SyntheticLinear
from fedsgd.engines import Table, each, loop, when
from fedsgd.engines.batched import BatchedEngine, schedule
from fedsgd.engines.primitives import machine
from fedsgd.engines.refusal import Untraceable
from fedsgd.engines.workload import workload_of
from fedsgd.models import MLP, ConvNet
from fedsgd.optim import GradientDescent
from fedsgd.samplers import MiniBatch
from fedsgd.training.recipe import Recipe
from fedsgd.training.simulation import Simulation


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


# Each takes two real matrices of shape (6, 6). The fused engine has no rule for most of them.
WHOLE = {
    "ordering": lambda x, y: (
        *x.sort(1, descending=True),
        *x.topk(2, 0),
        *x.median(0),
        x.median(),
        *x.kthvalue(2),
        x.cumsum(1),
        *x.cummax(0),
        torch.searchsorted(x.sort().values, y),
    ),
    "distances": lambda x, y: (
        torch.cdist(x, y),
        torch.cdist(x, y, 1),
        torch.cdist(x.repeat(5, 1), y),
        F.pdist(x),
    ),
    "linear algebra": lambda x, y: (
        torch.linalg.solve(x, y),
        torch.linalg.inv(x),
        torch.linalg.cholesky(x @ x.T),
        torch.linalg.svdvals(x),
        torch.linalg.eigvalsh(x + x.T),
        torch.linalg.qr(x).R,
        x.det(),
    ),
    "scalars beside vectors": lambda x, y: (
        x.float().lerp(y.float(), y[0, 0].float()),
        x.float().abs() ** y[0, 0],
        x.float().clamp(max=y[0, 0]),
        (x * 5).int().clamp(min=0) ** 7,
        x.round(decimals=1),
    ),
    "narrow dtypes": lambda x, y: (
        x.half().double(),
        x.bfloat16()[y.argmax(0)] * 3,
        (x * 20).to(torch.int8) + 1,
    ),
}


@pytest.mark.parametrize("name", WHOLE)
def test_whole_operations_match_torch(name):
    tolerance = 1e-6 if name == "scalars beside vectors" else 1e-9
    assert_batches_right(WHOLE[name], *normal(2, 6, 6), rtol=tolerance, atol=tolerance)


class Tokens(nn.Embedding):
    def forward(self, x):
        return super().forward(x.argmax(-1)) * x.sum()


def channels_last(layer):
    layer.register_forward_pre_hook(lambda _, x: x[0].contiguous(memory_format=torch.channels_last))
    return layer


# Each with the shape of its input.
LAYERS = {
    "convolution": lambda: (nn.Conv2d(2, 4, 3, stride=2, padding=1, groups=2), (3, 2, 5, 6)),
    "channels last": lambda: (
        nn.Sequential(channels_last(nn.Conv2d(2, 4, 2)), nn.GroupNorm(2, 4)),
        (3, 2, 4, 4),
    ),
    "transposed": lambda: (
        nn.Sequential(nn.ConvTranspose1d(2, 3, 2), nn.Upsample(scale_factor=2)),
        (3, 2, 4),
    ),
    "pooling": lambda: (
        nn.Sequential(nn.Conv2d(1, 2, 1), nn.MaxPool2d(2), nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d(2)),
        (2, 1, 8, 8),
    ),
    "batch norm": lambda: (nn.BatchNorm2d(2), (3, 2, 2, 3)),
    "frozen batch norm": lambda: (nn.BatchNorm1d(4).eval(), (3, 4)),
    "instance norm": lambda: (nn.InstanceNorm1d(2, affine=True, track_running_stats=True), (3, 2, 4)),
    "layer norm": lambda: (nn.Sequential(nn.LayerNorm(4), nn.RMSNorm(4), nn.PReLU(), nn.GELU()), (3, 2, 4)),
    "embedding": lambda: (Tokens(4, 3, padding_idx=1), (5, 4)),
    "lstm": lambda: (nn.LSTM(3, 2, bidirectional=True), (2, 2, 3)),
    "gru": lambda: (nn.GRU(3, 2), (2, 2, 3)),
    "attention": lambda: (nn.TransformerEncoderLayer(4, 2, 5, dropout=0), (3, 2, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_and_their_first_two_derivatives_match_torch(name):
    torch.manual_seed(0)
    layer, shape = LAYERS[name]()
    starts = {key: value.detach() for key, value in layer.double().named_parameters()}

    def derivatives(x, *weights):
        x, *weights = leaves = [value.detach().requires_grad_() for value in (x, *weights)]
        buffers = {key: value.clone() for key, value in layer.named_buffers()}
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            output = functional_call(layer, (dict(zip(starts, weights, strict=True)), buffers), x)
        loss = (output[0] if isinstance(output, tuple) else output).sin().sum()
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        second = torch.autograd.grad(sum(slope.cos().sum() for slope in first), leaves, allow_unused=True)
        return [value.detach() for value in (loss, *first, *second, *buffers.values()) if value is not None]

    assert_batches_right(derivatives, normal(*shape), *starts.values(), rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.nonzero().sum(), "shape that varies"),
        (lambda x: x[x > 0].sum(), "mask"),
        (lambda x: torch.fft.fft(x).real, "complex"),
    ],
)
def test_what_cannot_be_batched_is_refused(function, reason):
    with pytest.raises(Untraceable, match=reason):
        run_on("batched", function, torch.eye(2))


def test_a_lane_that_sits_out_neither_writes_nor_fails_nor_spreads_nan():
    table = Table("table", 4)

    def program(x):
        each(4, lambda k: table.write(k, -1.0))

        def work(k, _):
            # For k = 0 the index, the divisor, the matrix and the requirement are all unusable.
            table.write(k, machine().require(x[3 - k], k > 0, "it came in") + 6 // k)
            return torch.linalg.inv(k * x[:1].diag())[0, 0] + (x[0] * k).log()

        total = each(4, lambda k: when(k > 0, partial(work, k), 0.0), summed=True)
        return total, each(4, table.read)

    total, rows = run_on("batched", program, torch.tensor([1.0, 10, 100], dtype=torch.float64), runs=2)
    assert total.tolist() == pytest.approx([1 + 1 / 2 + 1 / 3 + torch.tensor(6.0).log().item()] * 2)
    assert rows.tolist() == [[-1, 106, 13, 3]] * 2


def test_a_lane_that_takes_part_does_fail():
    with pytest.raises(fedsgd.FedSGDError, match="out of range for a dimension of size 3"):
        run_on("batched", lambda x: each(4, lambda k: F.embedding(k, x * k)), torch.ones(3, 2))
    with pytest.raises(RuntimeError, match="not positive-definite"):
        run_on("batched", lambda x: each(3, lambda k: torch.linalg.cholesky(x - k)), 3 * torch.eye(2))


@pytest.mark.parametrize("chunk_bytes", [1, 700, 2**26])
def test_ragged_loops_in_nested_each_are_right_in_any_chunks(chunk_bytes, monkeypatch):
    monkeypatch.setattr(schedule, "CHUNK_BYTES", chunk_bytes)

    def program(x):
        rows = x * (1 + machine().run)

        def partial_sum(i, j):
            return loop(i - j, lambda turn, total: total + rows[turn], rows[4] * 0)

        return each(5, lambda i: each(3, partial(partial_sum, i), summed=True))

    x = normal(5, 2)
    expected = torch.stack([sum(x[: max(0, i - j)].sum(0) for j in range(3)) for i in range(5)])
    torch.testing.assert_close(
        run_on("batched", program, x, runs=3), torch.stack([expected * n for n in (1, 2, 3)])
    )


def simulation_of(model, data, engine="auto", **settings):
    settings = {"optimizer": GradientDescent(lr=0.01), "metrics": [], **settings}
    return Simulation(Recipe(model, engine=engine, **settings), data)


def values_made_by_a_step(data, cooperation):
    """How many elements all of the engine's operations give, with what they write in place left out."""
    model = fedsgd.models.LinearRegression()
    simulation = simulation_of(model, data, "batched", cooperation=cooperation, runs=2)
    simulation.advance()
    simulation.program.plan(0, [1])
    return workload_of(simulation.engine.kernel).values


def test_a_round_costs_the_same_whatever_the_number_of_agents():
    few, many = (
        values_made_by_a_step(SyntheticLinear(3, agents=agents), Federated(2, 10 / agents, keep_state=True))
        for agents in (100, 100_000)
    )
    assert few == many


def test_a_step_on_a_star_costs_its_edges():
    small, large = (
        values_made_by_a_step(SyntheticLinear(3), Diffusion(nx.star_graph(leaves))) for leaves in (30, 120)
    )
    assert large < 4.1 * small


def test_hessian_vector_products_of_a_convolution_agree():
    settings = {
        "model": ConvNet(2, 3, l2=0.01),
        "data": SyntheticClasses(16, classes=3, rows=8, agents=3),
        "sampler": MiniBatch(3),
        "optimizer": GradientDescent(lr=0.05),
        "dtype": "float64",
        "steps": 5,
        "runs": 2,
    }
    assert_same_weights(*(train(cooperation=PerFedAvg(), engine=x, **settings) for x in ("batched", "eager")))


def test_a_convnet_agrees_in_float32_and_repeats_whatever_the_logged_points():
    def weights(engine, points):
        return train(
            ConvNet((3, 4), 3, batch_norm=True, dropout=0.2),
            SyntheticClasses(49, classes=3, rows=8, agents=3),
            sampler=MiniBatch(4),
            optimizer=GradientDescent(lr=0.05),
            cooperation=Federated([1, 2, 2]),
            engine=engine,
            steps=4,
            points=points,
            runs=2,
        ).weights

    batched = weights("batched", 1)
    assert batched.equal(weights("batched", 4))
    torch.testing.assert_close(batched, weights("eager", 1), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "batch_size", "engine", "reason"),
    [
        (MLP(8), 4, "fused", ""),
        (MLP((512, 512)), 256, "fused", ""),
        (MLP((2048, 2048)), 1024, "batched", "matrix products are large"),
        (ConvNet(2), 4, "batched", "no rule for aten.convolution"),
    ],
)
def test_auto_takes_the_engine_that_suits_the_model(model, batch_size, engine, reason):
    simulation = simulation_of(model, SyntheticClasses(64, rows=9), sampler=MiniBatch(batch_size))
    assert simulation.engine.name == engine
    assert [reason in note for note in simulation.notes if "engine" in note] == [True] * bool(reason)


def test_asking_for_batched_gives_an_error_where_auto_steps_down():
    class Masked(fedsgd.models.LinearRegression):
        def loss(self, output, target):
            return super().loss(output, target) + 0 * output[output > 0].sum()

    with pytest.raises(fedsgd.SettingError, match=r"batched engine cannot run this step.*test_batched.py"):
        train(Masked(), engine="batched")
    assert train(Masked(), steps=3).summary["engine"] == "eager"


def test_a_change_between_blocks_is_followed():
    factor, output = [2.0], Table("output", 1)

    def program():
        output.write(0, factor[0] * machine().run)

    engine = BatchedEngine(program, 2, 0, {"program": program})
    engine()
    factor[0] = 3.0
    engine()
    assert output.contents(engine.memory).flatten().tolist() == [0, 3]
