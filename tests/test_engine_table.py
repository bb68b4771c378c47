"""The central test: the three engines agree, over a table that crosses all the parts."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, train
from torch import nn, optim
from torch.optim import lr_scheduler

from fedsgd.cooperation import SCAFFOLD, Alone, Centralized, DIGing, Federated, TokenWalk
from fedsgd.datamodules import SyntheticClasses, SyntheticLinear
from fedsgd.engines.fused import FusedEngine
from fedsgd.models import LinearRegression, LinearSVM, LogisticRegression, RobustRegression, SoftmaxRegression
from fedsgd.optim import GradientDescent, ProjectedSubgradient
from fedsgd.samplers import MLMC, Bernoulli, FullBatch, Markov, MiniBatch, Sequential
from fedsgd.training.recipe import Recipe
from fedsgd.training.simulation import Simulation


class Network(nn.Module):
    task = "multiclass"

    def __init__(self, features, classes):
        super().__init__()
        self.l1, self.l2 = nn.Linear(features, 4).double(), nn.Linear(4, classes).double()

    def forward(self, x):
        return self.l2(self.l1(x).tanh())

    def loss(self, output, target):
        return nn.functional.cross_entropy(output, target)


CHAIN = np.random.default_rng(0).dirichlet(np.ones(5), 5)
MODELS = {
    "linear": (
        LinearRegression(l2=0.01),
        partial(SyntheticLinear, covariance=[[1, 0.3, 0], [0.3, 1, 0], [0, 0, 0.5]]),
    ),
    "logistic": (LogisticRegression(bias=False), SyntheticClasses),
    "softmax": (SoftmaxRegression(l2=0.01), partial(SyntheticClasses, classes=3)),
    "network": (Network, partial(SyntheticClasses, classes=3)),
}
KINKED = {"svm": (LinearSVM(l2=0.01), SyntheticClasses), "robust": (RobustRegression(), SyntheticLinear)}
# Each with the rows that it runs on.
SAMPLERS = {
    "minibatch": (MiniBatch(3), [4, 9, 6]),
    "endless": (Bernoulli(0.8, 2), None),
    "full": (FullBatch(), [3, 4, 3]),
    "bernoulli": (Bernoulli(0.6), [4, 9, 6]),
    "markov": (Markov(CHAIN, 2), 5),
    "sequential": (Sequential(2), [4, 9, 6]),
    "mlmc": (MLMC(2, Markov(CHAIN)), 5),
}
OPTIMIZERS = {
    "descent": GradientDescent(lr=0.02),
    "projected": ProjectedSubgradient(lr=0.1, radius=0.6),
    "box": ProjectedSubgradient(lr=0.1, box=(-0.1, 0.3), schedule="inverse", average=False),
    "momentum": partial(optim.SGD, lr=0.005, momentum=0.8, dampening=0.1),
    "adam": partial(optim.Adam, lr=0.003, eps=1e-4),
    "rmsprop": partial(optim.RMSprop, lr=0.002, eps=1e-4, momentum=0.3, centered=True),
}
COOPERATIONS = {
    "alone": Alone,
    "centralized": Centralized,
    "federated": partial(Federated, 2, 0.6),
    "keeping": partial(Federated, 1, 0.6, server_lr=0.8, keep_state=True),
    "token": partial(TokenWalk, "path", "plain"),
    "scaffold": partial(SCAFFOLD, 2, 0.6),
    "diging": partial(DIGing, "path"),
}


def all_pairs():
    """Few rows, among which every two parts of different kinds meet."""
    allowed = [
        row
        for row in itertools.product(MODELS, SAMPLERS, OPTIMIZERS, COOPERATIONS)
        if not (row[2] in ("projected", "box") and row[3] in ("scaffold", "diging"))
    ]
    pairs = {row: set(itertools.combinations(row, 2)) for row in allowed}
    missing, rows = set().union(*pairs.values()), []
    while missing:
        rows.append(max(allowed, key=lambda row: len(pairs[row] & missing)))
        missing -= pairs[rows[-1]]
    return rows


def parts(model, sampler, optimizer, cooperation):
    (module, data), (stream, rows) = (MODELS | KINKED)[model], SAMPLERS[sampler]
    settings = {
        "sampler": stream,
        "optimizer": OPTIMIZERS[optimizer],
        "cooperation": COOPERATIONS[cooperation](),
    }
    return {"model": module, "data": data(3, rows=rows, agents=3, heterogeneity=0.5), **settings}


def assert_engines_agree(**settings):
    expected = train(engine="eager", **settings)
    for engine in ("fused", "batched"):
        assert_same_weights(train(engine=engine, **settings), expected)


@pytest.mark.parametrize("row", all_pairs(), ids="-".join)
def test_smooth_combinations_agree_over_200_steps(row):
    assert_engines_agree(steps=200, **parts(*row))


KINKED_ROWS = [
    (model, *others)
    for model in KINKED
    for others in [
        ("minibatch", "projected", "alone"),
        ("endless", "box", "centralized"),
        ("full", "descent", "federated"),
        ("bernoulli", "projected", "token"),
        ("markov", "descent", "scaffold"),
        ("sequential", "descent", "diging"),
        ("mlmc", "box", "keeping"),
    ]
]


def assert_agree_step_by_step(row, steps, device, engine="fused"):
    def simulation(engine, device):
        settings = parts(*row)
        data = settings.pop("data")
        return Simulation(Recipe(steps=steps, metrics=[], engine=engine, device=device, **settings), data)

    eager, fused = simulation("eager", "cpu"), simulation(engine, device)
    for step in range(steps + 1):
        for each in (eager, fused):
            each.program.plan(max(0, step - 1), [step])
            each.engine()
        for column, values in eager.engine.memory.items():
            torch.testing.assert_close(fused.engine.memory[column], values, rtol=0, atol=1e-9)
            fused.engine.memory[column].copy_(values)
    assert eager.program.snapshots(eager.engine.memory, 1).abs().max() > 0.01


@pytest.mark.parametrize("row", KINKED_ROWS, ids="-".join)
def test_kinked_combinations_agree_step_by_step_from_equal_states(row):
    assert_agree_step_by_step(row, 100, "cpu")


@pytest.mark.parametrize("row", KINKED_ROWS[::4], ids="-".join)
def test_kinked_combinations_agree_step_by_step_when_batched(row):
    assert_agree_step_by_step(row, 40, "cpu", "batched")


STOCK = [
    "ASGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
]


@pytest.mark.parametrize("name", STOCK)
def test_each_of_torchs_optimizers_is_fused_and_right(name):
    model = LinearRegression(features=3)
    nn.init.constant_(model.weight, 0.3)  # Adafactor's steps are relative to the weights.
    optimizer = partial(getattr(optim, name), lr=0.01)
    assert_engines_agree(model=model, optimizer=optimizer, cooperation=TokenWalk(), steps=150, runs=2)


def warm_then_decay(optimizer):
    stages = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20),
        lr_scheduler.ExponentialLR(optimizer, 0.99),
    ]
    return lr_scheduler.SequentialLR(optimizer, stages, [20])


SCHEDULERS = [
    (partial(lr_scheduler.StepLR, step_size=30, gamma=0.5), True),
    (partial(lr_scheduler.ExponentialLR, gamma=0.99), True),
    (partial(lr_scheduler.CosineAnnealingLR, T_max=70), True),
    (partial(lr_scheduler.LambdaLR, lr_lambda=lambda t: min(1, (t + 1) / 20) / (1 + t) ** 0.5), True),
    (partial(lr_scheduler.PolynomialLR, total_iters=100), True),
    (partial(lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=150), None),
    (partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=20, T_mult=2), None),
    (warm_then_decay, None),
    (partial(lr_scheduler.MultiStepLR, milestones=[10, 120]), False),
]


@pytest.mark.parametrize(("scheduler", "compiled"), SCHEDULERS)
def test_schedulers_are_right_whether_compiled_or_tabulated(scheduler, compiled):
    settings = {
        "optimizer": partial(optim.Adam, lr=0.01),
        "scheduler": scheduler,
        "sampler": Bernoulli(0.7),
        "steps": 150,
    }
    # The batched engine tabulates all schedulers, so a few of them tell.
    engines = ("fused", "eager") if compiled else ("fused", "eager", "batched")
    fused, *others = (train(engine=engine, **settings) for engine in engines)
    for result in others:
        assert_same_weights(fused, result)
    assert compiled in (None, not fused.summary["notes"]), fused.summary["notes"]


def test_float32_agrees_to_its_own_rounding():
    fused, eager = (
        train(engine=engine, dtype="float32", steps=200, optimizer=OPTIMIZERS["adam"])
        for engine in ("fused", "eager")
    )
    assert fused.weights.dtype == fused.model.weight.dtype == torch.float32
    torch.testing.assert_close(fused.weights, eager.weights, rtol=0, atol=1e-5)


def kernel(*, agents=9, steps=100, local_steps=3, lr=0.013, seed=0, device="cpu"):
    recipe = Recipe(
        LogisticRegression(),
        optimizer=GradientDescent(lr=lr),
        cooperation=Federated(local_steps),
        steps=steps,
        seed=seed,
        device=device,
        metrics=[],
    )
    engine = Simulation(recipe, SyntheticClasses(rows=7, agents=agents)).engine
    assert isinstance(engine, FusedEngine)
    return engine.kernel.text


def test_numeric_settings_share_one_kernel():
    assert kernel() == kernel(lr=0.027, seed=5, steps=10**9)


def test_the_kernel_does_not_grow_with_the_job():
    assert kernel(agents=9001, local_steps=500).count("\n") < 1.2 * kernel(agents=101).count("\n")
