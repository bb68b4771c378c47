"""Sparse rows against their dense copy: as a tensor, in a risk, and in whole trainings."""

import copy
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same_weights, run_on, train
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from torch import nn
from torch.func import grad, vmap

from fedsgd import SettingError, objective
from fedsgd.cooperation import Diffusion, Federated, LeastSquaresFusion, PerFedAvg, TokenWalk
from fedsgd.datamodules import Arrays
from fedsgd.links import TopK
from fedsgd.models import MLP, LinearRegression, LinearSVM, LogisticRegression, SoftmaxRegression
from fedsgd.objective import FlatModel, Risk
from fedsgd.optim import GradientDescent, ProjectedSubgradient
from fedsgd.samplers import Bernoulli, FullBatch, MiniBatch
from fedsgd.sparse import SparseRows
from fedsgd.theory.newton import Curvature
from fedsgd.training import per_agent

assert_close = partial(torch.testing.assert_close, rtol=1e-11, atol=1e-12)


def random_matrix(rows, width, share, seed=0):
    """About a fifth of its rows and of its columns are empty."""
    random = np.random.default_rng(seed)
    chances = share * np.outer(random.random(rows) > 0.2, random.random(width) > 0.2)
    return np.where(random.random((rows, width)) < chances, random.normal(size=(rows, width)), 0)


def matrices():
    sizes = st.sampled_from([1, 2, 17, 40]), st.integers(1, 12)
    return st.builds(random_matrix, *sizes, st.sampled_from([0.3, 0.05, 1, 0]), st.integers(0, 999))


def both(matrix):
    return SparseRows(sparse.csr_array(matrix)), torch.from_numpy(matrix)


def ramp(*shape):
    return torch.arange(np.prod(shape), dtype=torch.float64).cos().view(shape)


FROM_NON_ZEROS = [
    lambda x: x @ ramp(x.shape[1]),
    lambda x: torch.mm(x.view(len(x), -1), ramp(x.size(1), 3)),
    lambda x: nn.functional.linear(x.flatten(1), ramp(2, x.shape[1]), bias=ramp(2)),
    lambda x: vmap(x.matmul, 1)(ramp(x.shape[1], 4, 2)),
    lambda x: vmap(x.mv)(ramp(3, x.shape[1])),
    lambda x: grad(lambda w: (x.float() @ w.float()).double().sum())(ramp(x.shape[1])).round(decimals=2),
    lambda x: x.float().double().norm(dim=1),
    lambda x: copy.deepcopy(x).norm(),
    lambda x: x.square().sum(1) + x.abs().amax(-1) + (-2 * x).amax(1) + x.square().mean(),
]
OTHERS = [
    lambda x: x[0] + x[-1],
    lambda x: x[1:30] @ ramp(x.shape[1]),
    lambda x: x[::2] + 1,
    lambda x: x[torch.arange(20) % len(x) - 1] + 1,
    lambda x: x[torch.arange(6).view(2, 3) % len(x)],
    lambda x: x[torch.arange(len(x)) % 2 == 0],
    lambda x: x[:, :1],
    lambda x: x.T @ x,
    lambda x: torch.autograd.grad(((y := copy.deepcopy(x).requires_grad_()) @ ramp(x.shape[1])).sum(), y)[0],
    lambda x: torch.cat([x, x**0]).std(0) + x.sum(0) + x.norm(1) + x.norm(dim=0),
    lambda x: x.reshape(-1, 1).long(),
    lambda x: torch.from_numpy(np.asarray(x)),
]


@given(matrices())
def test_sparse_rows_act_as_the_dense_tensor(matrix):
    rows, reference = both(matrix)
    for function in FROM_NON_ZEROS:
        assert_close(function(rows), function(reference))
    assert not rows.uses["copies"]
    for function in OTHERS:
        assert_close(function(rows), function(reference))
    with pytest.raises(IndexError):
        rows[len(matrix)]
    with pytest.raises(SettingError, match="in place"):
        rows.sub_(1)


@pytest.mark.parametrize("engine", ["eager", "fused", "batched"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_every_engine_picks_the_same_rows(engine, share):
    rows, reference = both(random_matrix(30, 21, share, seed=3))
    picked = torch.arange(33) % 30
    assert run_on(engine, lambda places: rows.dense_rows(places), picked)[0].equal(reference[picked])


@pytest.mark.filterwarnings("ignore:Sparse")
@given(matrices(), st.sampled_from(["coo", "csc", "lil", "torch_coo", "torch_csr"]))
def test_arrays_take_any_sparse_form(matrix, form):
    values = torch.from_numpy(matrix)
    forms = {"torch_coo": values.to_sparse, "torch_csr": values.to_sparse_csr}
    features = forms[form]() if form in forms else sparse.coo_matrix(matrix).asformat(form)
    settings = {"targets": np.arange(len(matrix)), "agents": min(3, len(matrix))}
    expected = Arrays(matrix, **settings).source().features
    for choice in (None, True):
        assert Arrays(features, sparse=choice, **settings).source().features.equal(expected)


def test_arrays_add_repeated_entries_and_leave_the_users_matrix_alone():
    given = sparse.csr_array(([1.0, 2, 0, 4], [2, 2, 1, 0], [0, 4] + [4] * 19), (20, 3))
    rows = Arrays(given, np.arange(20), sparse=True).source()
    assert rows.features[0].tolist() == [4, 0, 3]
    assert given.data.tolist() == [1, 2, 0, 4]
    given.data[3] = np.inf
    with pytest.raises(SettingError, match=r"infinite value at index \[0, 0\]"):
        Arrays(given, np.arange(20)).source()


class Stock(nn.Module):
    """A user's linear model, which only multiplies its features."""

    task, l2 = "binary", 0.05

    def __init__(self, features):
        super().__init__()
        self.layer = nn.Linear(features, 1).double()

    def forward(self, x):
        return self.layer(x.to(self.layer.weight.dtype).flatten(1))[:, 0]

    def loss(self, output, target):
        return nn.functional.softplus(-target * output).mean()


class Mapped(Stock):
    """It maps zeros to something else."""

    def forward(self, x):
        return super().forward(x.cos())


class Moody(Stock):
    """It only multiplies its features until its weights have grown."""

    def forward(self, x):
        return super().forward(x + 1 if self.layer.weight.norm() > 1.2 else x)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(objective, "_DENSE_BYTES", 1600)
    monkeypatch.setattr(objective, "_CHUNK_VALUES", 60)
    monkeypatch.setattr(per_agent, "_DENSE_HOLDING", 0)


@pytest.mark.parametrize("kind", [Stock, Mapped, Moody])
@given(matrices())
def test_a_risk_has_the_derivatives_of_the_dense_one(kind, matrix):
    model = FlatModel(kind(matrix.shape[1]), None)
    targets, shares = ramp(len(matrix)).sign(), ramp(len(matrix)).exp()
    w, found = 2 * ramp(model.size), []
    with pytest.MonkeyPatch.context() as patch:
        for features in reversed(both(matrix)):
            risk = Risk(model, features, targets, shares / shares.sum())
            points = Curvature(risk, w), Curvature(lambda w, risk=risk: risk.output(w).sin().sum(), w)
            found.append([(x.value, x.gradient, x.times(w.flip(0))) for x in points])
            found[-1].append(risk.for_each(risk, torch.stack([w, w / 9])))
            patch.setattr(objective, "_CHUNK_VALUES", 30)
            patch.setattr(objective, "_DENSE_BYTES", 800)
    assert_close(*found)


def test_no_dense_chunk_is_kept_for_a_derivative(small_chunks):
    rows, _ = both(random_matrix(200, 10, 0.3))
    risk, saved = Risk(FlatModel(Mapped(10), None), rows, torch.ones(200).double()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        risk(ramp(11).requires_grad_())
    assert not [shape for shape in saved if len(shape) > 1]


def data_of(is_sparse, classes=2):
    matrix = random_matrix(150, 9, 0.4)
    targets = np.argsort(matrix @ ramp(9).numpy() + ramp(150).numpy()).argsort() * classes // 150
    features = sparse.csr_array(matrix) if is_sparse else matrix
    return Arrays(features, targets, sizes=[2, 3, 4], test_fraction=0.3, sparse=is_sparse)


REGRET = ["risk", "regret", "local_risk", "worst_test_accuracy"]
TRAININGS = {
    "theory": lambda: {"model": LogisticRegression(l2=0.05), "sampler": Bernoulli(0.7, 2), "engine": "fused"},
    "softmax": lambda: {
        "model": SoftmaxRegression(l2=0.05),
        "cooperation": Federated(2, 0.6),
        "compression": TopK(0.5),
        "sampler": MiniBatch(20),
        "engine": "batched",
        "runs": 2,
    },
    "regret": lambda: {"model": Mapped, "sampler": FullBatch(), "metrics": REGRET, "engine": "fused"},
    "kinks": lambda: {"model": LinearSVM(l2=0.05), "optimizer": ProjectedSubgradient(radius=9)},
    "token": lambda: {"model": Stock, "cooperation": TokenWalk(target="importance"), "metrics": REGRET},
    "meta": lambda: {"model": Stock, "cooperation": PerFedAvg()},
    "network": lambda: {"model": MLP(hidden=4, dropout=0.2), "cooperation": Diffusion(), "dtype": "float64"},
    "fusion": lambda: {"model": LinearRegression(l2=0.05), "cooperation": LeastSquaresFusion()},
}


def assert_trains_as_dense(name):
    classes = 3 if name == "softmax" else 2
    actual, expected = (
        train(
            data=data_of(is_sparse, classes), **{"steps": 6, "metrics": None, "engine": "eager"} | settings()
        )
        for is_sparse, settings in ((True, TRAININGS[name]), (False, TRAININGS[name]))
    )
    assert "held sparse" in " ".join(actual.summary["notes"])
    assert actual.lr == expected.lr
    assert_same_weights(actual, expected)
    for table in ("curves", "agents", "theory"):
        pd.testing.assert_frame_equal(getattr(actual, table), getattr(expected, table), rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("name", TRAININGS)
def test_a_training_is_that_of_the_dense_copy(name):
    assert_trains_as_dense(name)


def test_sparse_rows_are_predicted_as_dense_ones():
    result, new = (
        train(LogisticRegression(), data_of(True), steps=9, engine="eager"),
        random_matrix(5, 9, 0.5),
    )
    pd.testing.assert_frame_equal(result.predict(sparse.coo_array(new)), result.predict(new))


def test_so_it_is_in_chunks_and_agent_by_agent(small_chunks):
    assert_trains_as_dense("meta")


def test_a_linear_model_never_makes_many_rows_dense(monkeypatch):
    """The dense copy of these rows would take 16 GB."""
    monkeypatch.setattr(SparseRows, "to_dense", lambda rows: pytest.fail(f"{rows.shape}"))
    features = sparse.random_array((100_000, 20_000), density=1e-4, rng=0)
    data = Arrays(features, np.arange(100_000) % 2, agents=3, test_fraction=0.1)
    result = train(Stock, data, steps=2, points=1, metrics=None, engine="eager")
    assert {"msd", "test_accuracy"} <= result.summary["final"].keys()


def test_full_batches_of_wide_rows_come_in_small_chunks():
    batches = []

    class Spy(LinearRegression):
        def forward(self, features):
            batches.append(0 if isinstance(features, SparseRows) else len(features))
            return super().forward(features)

    features = sparse.random_array((203, 2**17), density=1e-4, rng=0).tocsr()
    data, optimizer = Arrays(features, ramp(203)), GradientDescent(lr=1)
    result = train(Spy(bias=False), data, sampler=FullBatch(), optimizer=optimizer, steps=1, engine="eager")
    assert max(batches) <= 32
    assert_close(result.weights[0, 0], torch.from_numpy(features.T @ ramp(203).numpy() / 203))
