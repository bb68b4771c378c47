"""Users' modules, against plain PyTorch loops: buffers, frozen and tied weights, and random layers."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, run_on, train
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fedsgd
from fedsgd import cooperation
from fedsgd.datamodules import Arrays, SyntheticClasses
from fedsgd.engines import draw, each
from fedsgd.engines.torch_draws import drawing_from
from fedsgd.links import PerAgent
from fedsgd.models import MLP, ConvNet
from fedsgd.optim import GradientDescent
from fedsgd.samplers import Bernoulli, FullBatch, MiniBatch, Sequential
from fedsgd.theory.problem import Problem

ENGINES = ["eager", "batched", "fused"]
SIZES, BATCH, LR = [8, 12, 20], 4, 0.1
SHARES = np.array(SIZES) / sum(SIZES)
FEATURES = torch.randn(40, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
FEATURES += torch.arange(3).repeat_interleave(torch.tensor(SIZES))[:, None]
TARGETS = (FEATURES[:, 0] > FEATURES[:, 1]).long()


def data():
    return Arrays(FEATURES, TARGETS, np.repeat(range(3), SIZES), FEATURES[::3] + 1, TARGETS[::3])


class Everything(nn.Module):
    task = "multiclass"

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.frozen, self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)
        self.norm, self.last, self.dropout = nn.BatchNorm1d(3), nn.Linear(3, 2), nn.Dropout(dropout)
        self.frozen.requires_grad_(False)
        self.second.weight = self.first.weight
        self.register_buffer("positives", torch.tensor(-(2**60)))
        self.register_buffer("lowest", torch.tensor(math.inf))
        self.register_buffer("constant", torch.tensor([0.1, 0.7, -math.inf]))
        self.double()

    def forward(self, x):
        if self.training:
            self.positives += (x > 0).sum()
            self.lowest = self.lowest.minimum(x.min())
        x = self.dropout(self.norm(self.first(self.frozen(x))).tanh())
        return self.last(self.second(x) * self.constant.exp()) * (1 + self.positives % 3 / 10)

    def loss(self, output, target):
        return F.cross_entropy(output, target)


class Plain:
    """The methods as one writes them by hand, with a copy of the module for each learner."""

    def __init__(self):
        self.read = [0, 0, 0]

    def backward(self, model, agent):
        rows = sum(SIZES[:agent]) + (self.read[agent] + torch.arange(BATCH)) % SIZES[agent]
        self.read[agent] += BATCH
        model.loss(model(FEATURES[rows]), TARGETS[rows]).backward()

    def descend(self, model, agent, steps=1):
        optimizer = torch.optim.SGD(model.parameters(), LR)
        for _ in range(steps):
            self.backward(model, agent)
            optimizer.step()
            optimizer.zero_grad()
        return model

    @staticmethod
    def merged(start, models, shares, gain=1):
        """The weights move by `gain` times the mean change. Buffers take the mean, or the maximum."""
        result, shares = copy.deepcopy(start), torch.tensor(shares / shares.sum())
        for name, value in result.state_dict().items():
            rows = torch.stack([model.state_dict()[name] for model in models])
            if not value.is_floating_point():
                value.copy_(rows.amax(0))
            elif name in dict(start.named_buffers()):
                value.copy_(torch.tensordot(shares, rows, 1))
            else:
                before = start.state_dict()[name]
                value.copy_(before + gain * torch.tensordot(shares, rows - before, 1))
        return result

    def centralized(self, models, step):
        (model,) = models
        return [self.merged(model, [self.descend(copy.deepcopy(model), k) for k in range(3)], SHARES)]

    def federated(self, models, step):
        (model,), cohort = models, [(2 * step + place) % 3 for place in range(2)]
        workers = [self.descend(copy.deepcopy(model), k, steps=k + 1) for k in cohort]
        return [self.merged(model, workers, SHARES[cohort], gain=SHARES[cohort].sum() * 3 / 2)]

    def in_turn(self, models, step):
        return [self.descend(models[0], step % 3)]

    def alone(self, models, step):
        return [self.descend(copy.deepcopy(models[k % len(models)]), k) for k in range(3)]


class InTurn(cooperation.Cooperation):
    """A user's cooperation, in which the model goes from agent to agent."""

    def step(self, w, state):
        return self.learner.apply(w, self.learner.gradient(w, (self.learner.step - 1) % 3)), state


COOPERATIONS = {
    "centralized": cooperation.Centralized,
    "federated": partial(cooperation.Federated, [1, 2, 3], 2 / 3, selection="cyclic"),
    "in_turn": InTurn,
    "alone": cooperation.Alone,
}


@torch.no_grad()
def loss_of(model, features, targets):
    model = copy.deepcopy(model).eval()
    return model.loss(model(features), targets).item()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", COOPERATIONS)
def test_weights_buffers_and_metrics_match_a_plain_loop(name, engine, tmp_path):
    plain, history = Plain(), [[Everything()]]
    for step in range(4):
        history.append(getattr(plain, name)(copy.deepcopy(history[-1]), step))
    result = train(
        Everything(),
        data(),
        sampler=Sequential(BATCH),
        optimizer=GradientDescent(lr=LR),
        cooperation=COOPERATIONS[name](),
        metrics=["risk", "test_loss"],
        engine=engine,
        steps=4,
        points=4,
        runs=2,
        out=tmp_path if (name, engine) == ("federated", "batched") else None,
    )
    expected = Plain.merged(Everything(), history[-1], np.ones(len(history[-1]))).state_dict()
    for state in [result.model.state_dict(), *map(torch.load, tmp_path.glob("model.pt"))]:
        torch.testing.assert_close(state, expected, rtol=0, atol=1e-10)
        assert state["constant"].equal(Everything().constant)
    for metric, rows in {"risk": (FEATURES, TARGETS), "test_loss": (FEATURES[::3] + 1, TARGETS[::3])}.items():
        curve = [np.mean([loss_of(model, *rows) for model in models]) for models in history]
        assert result.curves[metric].tolist() == pytest.approx(curve, rel=1e-10)


def test_each_run_and_each_agent_is_measured_with_its_own_buffers():
    settings = {"sampler": MiniBatch(BATCH), "optimizer": GradientDescent(lr=LR), "steps": 5}
    one, two = (
        train(Everything(), data(), metrics=["risk", "local_risk"], runs=runs, **settings) for runs in (1, 2)
    )
    first = loss_of(one.model, FEATURES, TARGETS)
    assert one.summary["final"] == pytest.approx({"risk": first, "local_risk": first})
    # With two runs, the standard error is each one's distance from their mean.
    last = two.curves.iloc[-1]
    assert abs(last["risk"] - first) == pytest.approx(last["risk_stderr"])
    assert last["risk_stderr"] > 1e-3


@pytest.mark.parametrize(
    "make",
    [
        partial(cooperation.SCAFFOLD, local_steps=2, participation=0.5, selection="bernoulli"),
        cooperation.FedProx,
        partial(cooperation.TokenWalk, tokens=2),
        cooperation.DIGing,
    ],
    ids=["scaffold", "fedprox", "token", "diging"],
)
def test_the_engines_agree_with_dropout_buffers_and_missing_batches(make):
    settings = {
        "sampler": Bernoulli(0.6, BATCH),
        "optimizer": GradientDescent(lr=0.03),
        "steps": 8,
        "runs": 2,
    }
    expected, *others = (
        train(Everything(0.3), data(), cooperation=make(), engine=x, **settings) for x in ENGINES
    )
    for result in others:
        assert_same_weights(result, expected)
        torch.testing.assert_close(result.model.state_dict(), expected.model.state_dict(), rtol=0, atol=1e-9)


class Late(fedsgd.models.LinearRegression):
    """It changes its buffer only on batches that the trial does not meet."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x):
        if len(x) == 7 and self.training:
            self.count += 1
        return super().forward(x)


def test_a_buffer_that_changes_unforeseen_stops_the_run_unless_declared():
    model, settings = Late(), {"sampler": MiniBatch(7), "optimizer": GradientDescent(lr=0.01), "steps": 5}
    with pytest.raises(fedsgd.SettingError, match="changes_buffers = True"):
        train(model, **settings)
    model.changes_buffers = True
    assert train(model, **settings).model.count == 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler": MiniBatch(1)}, "raise sampler.batch_size"),
        ({"sampler": FullBatch()}, "depends on how rows are batched"),
        ({"cooperation": cooperation.Federated(), "privacy": PerAgent()}, "reveal the data"),
    ],
)
def test_batch_norm_is_refused_where_it_would_be_wrong(settings, message):
    with pytest.raises(fedsgd.SettingError, match=message):
        train(
            Everything(), data(), **{"sampler": MiniBatch(4), "optimizer": GradientDescent(lr=LR), **settings}
        )


# Each gives 4,000 values, of this mean and variance.
DRAWS = {
    "dropout": (lambda x: F.dropout(x, 0.2), 1, 0.25),
    "rand": (lambda x: torch.rand(4000), 1 / 2, 1 / 12),
    "uniform_": (lambda x: x.clone().uniform_(-1, 5), 2, 3),
    "randn": (lambda x: torch.randn(40, 100).flatten(), 0, 1),
    "normal": (lambda x: torch.normal(x, 2.0), 1, 4),
    "normal_": (lambda x: torch.empty_like(x).normal_(-1, 3), -1, 9),
    "bernoulli": (lambda x: torch.bernoulli(0.3 * x), 0.3, 0.21),
    "randint": (lambda x: torch.randint(2, 8, (4000,)), 4.5, 35 / 12),
    "randint_like": (lambda x: torch.randint_like(x, 2), 1 / 2, 1 / 4),
    "randperm": (lambda x: torch.cat([torch.randperm(400) for _ in range(10)]), 199.5, 400**2 / 12),
    "exponential_": (lambda x: x.clone().exponential_(2), 1 / 2, 1 / 4),
}


def test_torchs_draws_have_their_laws_and_are_the_same_on_all_engines():
    def program(x):
        def for_agent(agent):
            with drawing_from(lambda: draw("test", agent, 0)):
                return [torch.stack([function(x), function(x)]).double() for function, *_ in DRAWS.values()]

        return each(2, for_agent)

    state = torch.get_rng_state()
    expected, *others = (run_on(x, program, torch.ones(4000, dtype=torch.float64), runs=2) for x in ENGINES)
    assert torch.get_rng_state().equal(state)
    for values in others:
        torch.testing.assert_close(values, expected, rtol=1e-6, atol=1e-12)
    for values, (_, mean, variance) in zip(expected, DRAWS.values(), strict=True):
        rows = values.flatten(0, 2)  # Two runs, two agents and two calls, which must all be independent.
        assert rows.mean() == pytest.approx(mean, abs=4 * (variance / rows.numel()) ** 0.5)
        assert rows.var() == pytest.approx(variance, rel=0.07)
        assert (rows.corrcoef() - torch.eye(8)).abs().max() < 4.5 / 4000**0.5


class Noisy(fedsgd.optim.Optimizer):
    def update(self, param, grad, state, group):
        param += torch.randn_like(param)


def test_an_optimizers_noise_is_new_for_each_agent_round_and_local_step():
    model, data = (
        fedsgd.models.LinearRegression(bias=False),
        fedsgd.datamodules.SyntheticLinear(500, agents=2),
    )
    method = cooperation.Federated(3)
    weights = train(model, data, optimizer=Noisy(lr=1), cooperation=method, steps=4, runs=20).weights
    # The mean over 2 agents of the sum of 12 standard normal values.
    assert weights.var() == pytest.approx(12 / 2, rel=0.06)


class Checkpointed(nn.Module):
    task, loss = "multiclass", staticmethod(F.cross_entropy)

    def __init__(self, saves_memory):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 6), nn.Dropout(), nn.Tanh(), nn.Linear(6, 2)).double()
        self.saves_memory = saves_memory

    def forward(self, x):
        is_saving = self.saves_memory and self.training
        return checkpoint(self.layers, x, use_reentrant=False) if is_saving else self.layers(x)


@pytest.mark.parametrize("engine", ["eager", "auto"])
def test_a_checkpointed_layer_drops_the_same_units_on_the_way_back(engine):
    settings = {"optimizer": GradientDescent(lr=LR), "steps": 5, "engine": engine}
    assert_same_weights(*(train(Checkpointed(saves), data(), **settings) for saves in (True, False)))


class Sequences(nn.Module):
    task, loss = "multiclass", staticmethod(F.cross_entropy)

    def __init__(self):
        super().__init__()
        self.recurrent = nn.LSTM(1, 4, num_layers=2, dropout=0.3, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.2, batch_first=True)

    def forward(self, x):
        return self.attention(self.recurrent(x[..., None])[0])[:, -1, :2]


@pytest.mark.filterwarnings("error")
def test_dropout_inside_recurrent_and_attention_layers_agrees_in_float32():
    settings = {"sampler": MiniBatch(3), "steps": 3, "metrics": None}
    expected, actual = (train(Sequences, data(), engine=x, **settings) for x in ("eager", "batched"))
    torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=1e-5)


def test_an_mlp_fits_what_no_linear_model_can_with_no_lr_given():
    x = torch.rand(400, 2, generator=torch.Generator().manual_seed(0)) * 2 - 1
    product, settings = x.prod(1), {"sampler": MiniBatch(16), "steps": 3000, "metrics": None}
    regression, classes = (train(MLP, Arrays(x, y), **settings) for y in (product, product > 0))
    assert regression.summary["final"]["risk"] < 0.02 * product.var() / 2
    assert classes.summary["final"]["accuracy"] > 0.95
    assert classes.weights.dtype == torch.float32
    twin = MLP(features=2, classes=2)
    twin.load_state_dict(classes.model.state_dict())
    assert (twin(x).argmax(1) == (product > 0)).float().mean() == pytest.approx(
        classes.summary["final"]["accuracy"]
    )


def test_the_default_step_of_a_normalised_layer_ignores_the_size_of_its_weights():
    def lr(scale):
        torch.manual_seed(0)
        model = MLP(8, batch_norm=True, features=3, classes=2)
        model.layers[0].weight.data *= scale
        return train(model, data(), sampler=MiniBatch(8), steps=1).lr

    # The loss is the same function of all other weights, though 100 times as curved in these.
    assert lr(0.5) == pytest.approx(lr(5), rel=0.1)


@pytest.mark.parametrize(
    ("model", "shape", "size"),
    [
        (ConvNet(4, 3), (25,), 4 * 10 + 3 * 37),
        (ConvNet((4, 2), 3, bias=False), (2, 5, 3), 4 * 18 + 2 * 36 + 3 * 4),
        (ConvNet(4, 1, image=(3, 2, 4)), (24,), 4 * 4 + 3 * 9),
        (MLP((5, 4), batch_norm=True), (2, 3), 5 * 9 + 4 * 8 + 3 * 5),
    ],
)
def test_networks_take_their_sizes_from_the_data(model, shape, size):
    rows = Arrays(np.random.default_rng(0).normal(size=(30, *shape)), np.arange(30) % 3)
    assert Problem(model, rows).model.size == size


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(ConvNet), "Give model.image"),
        (partial(ConvNet, kernel_size=4), "must be odd"),
        (partial(MLP, [4, 0]), "model.hidden"),
        (partial(MLP, dropout=1), "model.dropout"),
        (partial(MLP, features=4), "model.features is 4"),
    ],
)
def test_networks_refuse_what_does_not_fit(make, message):
    with pytest.raises(fedsgd.SettingError, match=message):
        train(make(), SyntheticClasses(5, rows=9))


def test_a_risk_measured_in_chunks_is_that_of_all_rows(monkeypatch):
    monkeypatch.setattr(fedsgd.objective, "_CHUNK_VALUES", 100)
    rows = Arrays(FEATURES, TARGETS, np.repeat(range(3), SIZES), weights="equal")
    result = train(MLP(4, l2=0.1), rows, metrics=["risk", "accuracy"], dtype="float64", steps=20)
    weights = torch.tensor(np.repeat(1 / (3 * np.array(SIZES)), SIZES))
    scores = result.model(FEATURES).detach()
    risk = weights @ F.cross_entropy(scores, TARGETS, reduction="none") + 0.05 * result.weights.square().sum()
    accuracy = weights @ (scores.argmax(1) == TARGETS).double()
    assert result.summary["final"] == pytest.approx({"risk": risk.item(), "accuracy": accuracy.item()})
