"""Every entry of the table of operations, and the composites built on it, against torch itself."""

import math

import pytest
import torch
from helpers import assert_batches_right, assert_compiles_right, run_on
from hypothesis import given, settings
from hypothesis import strategies as st
from test_ordering import everything as ordered
from torch.nn import functional as F

from fedsgd.engines import each, recorder, when
from fedsgd.engines.operations import FUNCTIONS, RULES
from fedsgd.engines.refusal import Untraceable
from fedsgd.errors import FedSGDError

aten = torch.ops.aten


def whole(x):
    return (x * 5).long()


def in_place(x, y):
    z = x.clone()
    row = z[0]
    z[:, ::2] *= 2
    z.t()[-1].addcmul_(y[:, 0], y[:, -1], value=0.3)
    z[z > 1] = 7
    torch.add(z, y, out=z)
    return z, row, x.clone().fill_(y[0, 0]), x.clone().zero_(), torch.zeros_like(x).copy_(y[0])


def gradient(function):
    def differentiated(x, y):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x, y).sum(), x)

    return differentiated


# Each takes two real matrices of one shape.
CASES = {
    "functions": lambda x, y: [getattr(torch, name)(x) for name in FUNCTIONS],
    "arithmetic": lambda x, y: (
        x + y,
        x.sub(y, alpha=3),
        2 - x,
        x * y,
        x / y,
        -x,
        x.abs(),
        x.atan2(y),
        x.add(2, alpha=3),
    ),
    "powers": lambda x, y: [
        x.abs() ** y,
        2**x,
        0.9 ** (5000 * x.abs()),
        x.rsqrt(),
        x.reciprocal(),
        *(x**p for p in (0, 1, 2, 3, 0.5, -0.5, -2, 1.7)),
    ],
    "rounding": lambda x, y: (
        x.floor(),
        x.ceil(),
        x.trunc(),
        x.round(),
        x.sign(),
        x.sgn(),
        whole(x).floor(),
        x.frac(),
    ),
    "division": lambda x, y: (
        x % y,
        x.fmod(y),
        x // y,
        x.div(y, rounding_mode="floor"),
        x.div(y, rounding_mode="trunc"),
    ),
    "integers": lambda x, y: (
        whole(x) // (2 * whole(y) + 1),
        whole(x) % -3,
        whole(x).fmod(3),
        whole(x) / 2,
        whole(x).abs() ** 2,
    ),
    "bits": lambda x, y: (
        whole(x) & whole(y),
        whole(x) | 5,
        whole(x) ^ whole(y),
        ~whole(x),
        whole(x) << 3,
        whole(x) >> whole(y).abs(),
        whole(x).bitwise_left_shift(2),
        whole(x).bitwise_right_shift(70),
    ),
    "comparisons": lambda x, y: (
        x < y,
        x <= 0,
        x > y[0],
        x >= y,
        whole(x) == whole(y),
        whole(x) != 0,
        whole(x) < 0.5,
    ),
    "logic": lambda x, y: (
        (x > 0).logical_and(y),
        x.logical_or(y > 0),
        (x > 0).logical_xor(y > 0),
        whole(x).logical_not(),
        ~(x > 0),
        (x > 0).any(0),
        (x > -1).all(),
        (x > 0) + (y > 0),
        x.log().isnan(),
        x.log().isfinite(),
        (x > 0).sum(1),
    ),
    "selection": lambda x, y: (
        torch.where(x > 0, x, y[0]),
        x.maximum(y),
        x.log().minimum(y),
        y.maximum(x.log()),
        x.clamp(-0.5, 0.5),
        x.clamp(min=y),
        x.clamp_min(0),
        x.clamp_max(0),
        x.relu(),
        x.masked_fill(y > 0, 3),
        x.lerp(y, 0.3),
        x.lerp(y, 0.9),
        x.log().nan_to_num(),
    ),
    "conversion": lambda x, y: (
        x.float(),
        x.int(),
        whole(x).bool(),
        x.float() + y,
        whole(x) * 0.5,
        x.float() * y[0, 0].double(),
    ),
    "reductions": lambda x, y: (
        x.sum(),
        x.sum(0),
        x.mean(1, keepdim=True),
        x.mean(),
        x.tanh().prod(1),
        x.amax(0),
        x.amin(),
        x.max(),
    ),
    "places": lambda x, y: (
        *x.max(1),
        *whole(x).min(0, keepdim=True),
        x.argmax(),
        x.argmin(1),
        x.log().argmax(0),
    ),
    "norms": lambda x, y: [
        x.norm(),
        x.var(0, correction=0),
        x.std(correction=0),
        *(x.norm(p, dim=1) for p in (0, 1, 3, math.inf)),
    ],
    "products": lambda x, y: (
        x @ y.t(),
        x.t() @ y,
        x @ y[0],
        x[:, 0] @ y,
        x[0] @ y[0],
        torch.stack([x, y]) @ torch.stack([y.t(), x.t()]),
        F.linear(x, y, y[:, 0]),
        torch.addmv(x[:, 0], x, y[0], beta=2, alpha=3),
        torch.outer(x[0], y[:, 0]),
        torch.einsum("ij,kj->ki", x, y),
    ),
    "views": lambda x, y: (
        (x * y).t().flatten(),
        (x + 1).flatten()[1::3].sum() if x.numel() > 1 else x,
        x.diagonal(),
        x.flip(0, 1),
    ),
    "joining": lambda x, y: (
        torch.cat([x, y.exp()], 1),
        torch.stack([x, y], -1),
        x.repeat(2, 1),
        F.pad(x, (1, 2)),
        x.roll(1, 1),
    ),
    "indexing": lambda x, y: (
        x[y.argmax(0)],
        x[:, y.argmax(1)],
        x[y.argmax(0), y.argmin(0) % x.shape[1]],
        x[y[:, 0].argmax()],
        x[-1 - y.argmax(0)],
        x.t()[y.argmax(1)],
        x.index_select(1, y.argmax(1)),
        x.gather(1, y.argmax(1, keepdim=True)),
        F.embedding(y.argmax(0), x),
        torch.stack([x, y], 1)[y.argmax(0), :, y.argmin(0) % x.shape[1]],
        F.one_hot(x.argmax(1), x.shape[1]),
    ),
    "scattering": lambda x, y: (
        x.scatter(1, y.argmax(1, keepdim=True), 2.0),
        x.scatter_add(0, (y > 0).long() % len(x), y),
        x.index_add(0, y.argmax(1) % len(x), y),
        x.index_put((y.argmax(0),), y[0], accumulate=True),
        x.slice_scatter(y[:, :1], 1, -1),
        aten._index_put_impl_(x.clone(), [y.argmax(0)], y[0]),
    ),
    "in place": in_place,
    "activations": lambda x, y: [
        f(x) for f in (F.softplus, F.gelu, F.silu, F.elu, F.leaky_relu, F.logsigmoid, torch.sigmoid)
    ],
    "normalising": lambda x, y: (
        x.softmax(1),
        x.log_softmax(0),
        x.logsumexp(1),
        F.layer_norm(x, x.shape[1:]),
        F.normalize(x),
    ),
    "loss gradients": gradient(
        lambda x, y: (
            F.mse_loss(x, y)
            + F.l1_loss(x, y)
            + F.huber_loss(x, y)
            + F.cross_entropy(x, y.argmax(1))
            + F.smooth_l1_loss(x, y)
            + F.binary_cross_entropy_with_logits(x, y.sigmoid())
            + F.soft_margin_loss(x, y.sign())
            + F.binary_cross_entropy(x.sigmoid(), y.sigmoid())
        )
    ),
    "layer gradients": gradient(
        lambda x, y: (
            F.gelu(x)
            + x.tanh()
            + x.relu()
            + F.silu(x)
            + F.logsigmoid(x)
            + F.layer_norm(x, x.shape[1:]) * y
            + x[0, -1]
            + x.norm()
            + x.softmax(1) * y
            + x.clamp(-1, 1)
            + x.max()
            + x[y.argmax(0)].sum()
        )
    ),
}
shapes = st.tuples(st.integers(1, 12), st.integers(1, 80))


def random_pair(shape, dtype=torch.float64):
    return torch.randn(2, *shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=4)
@given(shape=shapes)
def test_operations_match_torch(name, shape):
    tolerance = 1e-6 if name == "conversion" else 1e-11
    assert_compiles_right(CASES[name], *random_pair(shape), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_operations_match_torch_in_lanes(name):
    tolerance = 1e-6 if name == "conversion" else 1e-11
    assert_batches_right(CASES[name], *random_pair((4, 7)), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", ["functions", "arithmetic", "reductions", "products", "loss gradients"])
def test_operations_match_torch_in_float32(name):
    assert_compiles_right(CASES[name], *random_pair((5, 37), torch.float32), rtol=1e-4, atol=1e-4)


def test_the_cases_reach_every_rule(monkeypatch):
    reached, lower = set(), recorder.Recorder._lower
    monkeypatch.setattr(
        recorder.Recorder, "_lower", lambda self, f, name, *a: reached.add(name) or lower(self, f, name, *a)
    )
    for case in (*CASES.values(), lambda x, y: (*ordered(x, 1), torch.cdist(x, y))):
        run_on("fused", case, *random_pair((2, 3)))
    assert set(RULES) - reached == set()


@pytest.mark.parametrize("name", ["exp", "log", "log1p", "tanh", "sin", "cos"])
def test_the_series_are_accurate_everywhere(name):
    sizes = torch.cat(
        [
            torch.logspace(-320, 308, 3000, dtype=torch.float64),
            torch.linspace(0, 750, 3000, dtype=torch.float64),
        ]
    )
    special = torch.tensor(
        [0, 1, 1 - 1e-16, 1 + 3e-16, math.pi, math.pi / 2, math.inf, math.nan], dtype=torch.float64
    )
    x = torch.cat([sizes, -sizes, special, -special])
    assert_compiles_right(getattr(torch, name), x, rtol=1e-15, atol=1e-322)


def test_an_index_out_of_range_stops_the_kernel():
    with pytest.raises(FedSGDError, match="out of range for a dimension of size 3"):
        run_on("fused", lambda x, i: x[i], torch.ones(3), torch.tensor(3))


@pytest.mark.parametrize("engine", ["fused", "batched"])
def test_an_assertion_holds_though_only_the_gradient_is_used(engine):
    slope = gradient(lambda x, y: F.binary_cross_entropy(x.sigmoid(), y))
    with pytest.raises((FedSGDError, RuntimeError), match="target should be between 0 and 1"):
        run_on(engine, slope, torch.zeros(3), torch.tensor([1.0, -1, 1]))


@pytest.mark.parametrize("engine", ["fused", "batched"])
def test_an_assertion_counts_only_where_it_is_reached(engine):
    def program(x, count):
        def check(k):
            return when(k < count, lambda _: torch._assert_async(x[k] > 0, "x is positive"), None)

        each(len(x), check)
        return x.sum()

    x = torch.tensor([1.0, 2, 3, 4, -5])
    assert run_on(engine, program, x, torch.tensor(4), runs=3).tolist() == [5] * 3
    with pytest.raises(FedSGDError, match="a check failed: x is positive"):
        run_on(engine, program, x, torch.tensor(5), runs=3)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: torch.linalg.inv(x), "no rule for"),
        (lambda x: x.round(decimals=1), "decimals"),
        (lambda x: x[x > 0].sum(), "mask"),
        (lambda x: x * float(x.numpy()[0, 0] > 0), "out of PyTorch"),
        (lambda x: torch.tensor([x[0, 0], x[1, 1]]), "torch.stack"),
        (lambda x: x + torch.randn_like(x), "generators"),
        (lambda x: x[x[0].argmax()] + x.add_(1), "row picked"),
        (lambda x: x[:, [x[0].argmax()]], "list of tensors"),
    ],
)
def test_what_cannot_be_compiled_is_refused(function, reason):
    with pytest.raises(Untraceable, match=reason):
        run_on("fused", function, torch.eye(2))
