"""The passes before the CPU's back end change no result, and leave a sparse step no dense work."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import assert_compiles_right, assert_same_weights, run_on, train
from scipy import sparse
from torch import nn

from fedsgd import DivergenceError
from fedsgd.cooperation import Diffusion, Federated, TokenWalk
from fedsgd.datamodules import Arrays
from fedsgd.engines import fused, loop
from fedsgd.engines.batched.static import step_loops
from fedsgd.engines.rewrite import for_cpu
from fedsgd.models import MLP, LinearRegression, LinearSVM, LogisticRegression, SoftmaxRegression
from fedsgd.optim import GradientDescent, ProjectedSubgradient
from fedsgd.samplers import Bernoulli, FullBatch, MiniBatch
from fedsgd.sparse import SparseRows

WIDTH = 61
ROWS = sparse.random_array((24, WIDTH), density=0.04, rng=1).tocsr()  # Some rows are empty.


def rows(classes=2, agents=1, is_sparse=True):
    features = ROWS if is_sparse else ROWS.toarray()
    return Arrays(features, np.arange(24) % classes, agents=agents, sparse=is_sparse)


class Transposed(nn.Module):
    """Its matrix lies the other way round, and after its bias."""

    task = "multiclass"

    def __init__(self):
        super().__init__()
        self.bias, self.weight = (nn.Parameter(torch.zeros(*x, 3).double()) for x in ((), (WIDTH,)))

    def forward(self, x):
        return x @ self.weight + self.bias

    def loss(self, output, target):
        return nn.functional.cross_entropy(output, target)


class Shrinking(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for w in self.param_groups[0]["params"]:
            w.copy_(-(w.grad / 3 - 0.9 * w))


def logistic(**settings):
    return {"model": LogisticRegression(l2=0.1), "optimizer": GradientDescent(lr=0.5)} | settings


ONLY_NON_ZEROS = {
    "logistic": logistic,
    "token": lambda: logistic(data=rows(agents=3), cooperation=TokenWalk()),
    "softmax": lambda: logistic(model=SoftmaxRegression(l2=0.1), data=rows(3)),
    "transposed": lambda: logistic(model=Transposed(), data=rows(3), sampler=MiniBatch(3)),
    "network": lambda: logistic(model=MLP(hidden=3), dtype="float64", sampler=MiniBatch(4)),
    "user's rule": lambda: logistic(optimizer=Shrinking),
    "torch's rule": lambda: logistic(optimizer=partial(torch.optim.SGD, lr=0.3, weight_decay=0.2)),
    "fast decay": lambda: logistic(model=LogisticRegression(l2=1.99, bias=False)),
    "total decay": lambda: logistic(model=LogisticRegression(l2=2.0, bias=False)),
    "ball": lambda: {
        "model": LinearSVM(),
        "optimizer": ProjectedSubgradient(lr=1, radius=0.3, average=False),
    },
}
PARTLY_DENSE = {
    "bernoulli": lambda: logistic(sampler=Bernoulli(0.5, 2)),
    "average": lambda: {"model": LinearSVM(), "optimizer": ProjectedSubgradient(lr=1, radius=0.3)},
    "adam": lambda: logistic(optimizer=partial(torch.optim.Adam, lr=0.1), sampler=MiniBatch(3)),
    "full": lambda: logistic(sampler=FullBatch(), data=rows(agents=5), cooperation=Diffusion()),
    "federated": lambda: logistic(data=rows(agents=3), cooperation=Federated(4)),
}


@pytest.mark.parametrize("name", ONLY_NON_ZEROS | PARTLY_DENSE)
def test_sparse_steps_are_those_of_the_eager_engine(name, monkeypatch):
    graphs = []
    monkeypatch.setattr(fused, "for_cpu", lambda graph: graphs.append(for_cpu(graph)) or graphs[-1])
    make = (ONLY_NON_ZEROS | PARTLY_DENSE)[name]
    fast, slow = (train(**{"data": rows(), "steps": 30} | make(), engine=x) for x in ("fused", "eager"))
    assert_same_weights(fast, slow)

    def dense_work(region):
        for node in region.nodes:
            if node.op == "loop" and node.args[0].detail != (
                "xor",
            ):  # Such conditions guard the rare passes.
                yield from dense_work(node.detail)
            elif node.op in ("pointwise", "gather") and node.size >= WIDTH:
                yield node

    (step,) = step_loops(graphs[-1])
    assert any(dense_work(step.detail)) == (name in PARTLY_DENSE)


def test_a_small_decay_is_not_lost_in_float32():
    """The last column is in no row, so its weight only decays."""
    model = LinearRegression(features=2, l2=1e-5, bias=False).float()
    nn.init.ones_(next(model.parameters()))
    data = Arrays(sparse.csr_array([[1.0, 0]] * 20), np.ones(20), sparse=True)
    result = train(model, data, optimizer=GradientDescent(lr=1e-3), steps=10**6, dtype="float32")
    assert float(result.weights[0, 0, 1]) == pytest.approx((1 - 1e-8) ** 10**6, rel=1e-6)


def test_the_norm_survives_a_collapse():
    matrix = SparseRows(sparse.csr_array(np.eye(2)))

    def program(w, slopes):
        def step(turn, carry):
            after = carry[0] + slopes[turn] * matrix.dense_rows(0 * turn[None])[0]
            return after, after.square().sum()

        return loop(3, step, (w, w.sum()))[1]

    w, slopes = torch.tensor([0, 1e-3]).double(), torch.tensor([1e9, 0.5, -1e9]).double()
    assert float(run_on("fused", program, w, slopes)) == pytest.approx(0.25 + float(w[1]) ** 2, rel=1e-14)


def test_divergence_is_found_at_the_same_step():
    steps = []
    for is_sparse in (True, False):
        with pytest.raises(DivergenceError) as caught:
            train(data=rows(is_sparse=is_sparse), optimizer=GradientDescent(lr=30), steps=5000)
        steps.append(caught.value.step)
    assert steps[0] == steps[1] > 5


def test_rounding_depends_on_neither_points_nor_resuming(tmp_path):
    job = partial(train, **logistic(data=rows(), runs=2))
    whole = job(steps=900, points=1)
    job(steps=317, points=300, out=tmp_path / "run")
    assert job(steps=900, points=300, out=tmp_path / "run", resume=True).weights.equal(whole.weights)


def test_the_kept_scale_is_passed_over_if_it_is_missing_or_stale(tmp_path):
    job = partial(train, **logistic(data=rows()))
    whole = job(steps=40)
    for name in ("missing", "stale"):
        job(steps=20, out=tmp_path / name)
        checkpoint = torch.load(path := tmp_path / name / "checkpoint.ckpt")
        tables = checkpoint["fedsgd"]["tables"]
        kept = [(key, 2 * x) for key, x in tables if key.startswith("dispensable")]
        assert kept
        tables[:] = [x for x in tables if x[0] not in dict(kept)] + kept * (name == "stale")
        torch.save(checkpoint, path)
        assert_same_weights(job(steps=40, out=tmp_path / name, resume=True), whole)


def test_joined_vectors_are_right_however_they_are_cut():
    def program(x):
        def step(_, w):
            w = torch.cat([w[:3].sin(), w[3:4] * w.max(), w[4:] + w[:2]]) * x
            other = torch.cat([w[2:], w[:2]])
            return torch.where(w > other, w.flip(0), other) + w[2:4].sum() + w[::2].prod() + (w > 0).sum() / 8

        return loop(3, step, x)

    assert_compiles_right(program, torch.linspace(-1, 1, 6).double())


def test_the_code_of_several_sparse_updates_grows_in_proportion(monkeypatch):
    graphs, matrix = [], SparseRows(ROWS)
    monkeypatch.setattr(fused, "for_cpu", lambda graph: graphs.append(for_cpu(graph)) or graphs[-1])

    def step(turn, w):
        for place in range(8):
            (x,) = matrix.dense_rows((turn + place)[None])
            w = w - 0.1 * ((x @ w - 1) * x + 0.1 * w)
        return w

    assert_compiles_right(lambda w: loop(10, step, w), torch.linspace(-1, 1, WIDTH).double())
    assert sum(node.op == "loop" for node in graphs[-1].root.walk()) < 8 * 8
