"""Optimizers in a hand-written loop, and the same optimizers in training."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import train
from torch.optim import lr_scheduler

from fedsgd import SettingError
from fedsgd.cooperation import SCAFFOLD, Alone, Centralized, DIGing, Federated, TokenWalk
from fedsgd.datamodules import Arrays, SyntheticClasses, SyntheticLinear
from fedsgd.models import LinearRegression, LinearSVM, LogisticRegression, RobustRegression, SoftmaxRegression
from fedsgd.optim import GradientDescent, Optimizer, ProjectedSubgradient
from fedsgd.samplers import Bernoulli, FullBatch

H = np.random.default_rng(0).normal(size=(9, 2))
Y = H @ [2, -1] + 1


def by_hand(model, optimizer, steps, scheduler=None):
    for _ in range(steps):
        optimizer.zero_grad()
        model.loss(model(torch.from_numpy(H)), torch.from_numpy(Y)).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return torch.cat([model.weight, model.intercept[None]]).detach()


def in_training(model, **settings):
    return train(model, Arrays(H, Y), sampler=FullBatch(), **settings).weights[0, 0]


@pytest.mark.parametrize(("schedule", "power"), [("inverse_sqrt", 0.5), ("inverse", 1), ("constant", 0)])
@pytest.mark.parametrize(
    ("constraint", "project"),
    [
        ({"radius": 0.8}, lambda w: w / max(1, np.linalg.norm(w) / 0.8)),
        ({"box": (-0.2, 0.5)}, lambda w: w.clip(-0.2, 0.5)),
    ],
    ids=["ball", "box"],
)
def test_projected_subgradient_is_its_formula(constraint, project, schedule, power):
    design, iterates = np.c_[H, np.ones(9)], [np.zeros(3)]
    for t in range(1, 21):
        gradient = design.T @ np.sign(design @ iterates[-1] - Y) / 9
        iterates.append(project(iterates[-1] - 0.5 / t**power * gradient))
    average, settings = np.mean(iterates[:-1], axis=0), {"lr": 0.5, "schedule": schedule, **constraint}

    model = RobustRegression(features=2)
    np.testing.assert_allclose(
        in_training(model, optimizer=ProjectedSubgradient(**settings), steps=20), average
    )
    np.testing.assert_allclose(
        in_training(model, optimizer=ProjectedSubgradient(**settings, average=False), steps=20), iterates[-1]
    )
    optimizer = ProjectedSubgradient(model.parameters(), **settings)
    np.testing.assert_allclose(by_hand(model, optimizer, 20), iterates[-1])
    np.testing.assert_allclose(np.hstack(optimizer.averages()), average)


@pytest.mark.parametrize("engine", ["eager", "fused"])
@pytest.mark.parametrize(
    "rule", [GradientDescent, partial(torch.optim.SGD, momentum=0.9), torch.optim.Adam, torch.optim.RMSprop]
)
def test_training_equals_a_plain_loop_with_groups_and_a_scheduler(rule, engine):
    model = LinearRegression(features=2)
    optimizer = rule([{"params": [model.intercept], "lr": 0.03}, {"params": [model.weight]}], lr=0.01)
    scheduler = partial(lr_scheduler.StepLR, step_size=7, gamma=0.6)
    trained = in_training(model, optimizer=optimizer, scheduler=scheduler, steps=30, engine=engine)
    assert not model.weight.any(), "the caller's model must be left as it was"
    torch.testing.assert_close(
        trained, by_hand(model, optimizer, 30, scheduler(optimizer)), rtol=0, atol=1e-12
    )


def test_one_cycle_moves_the_momentum_too():
    model, scheduler = (
        LinearRegression(features=2),
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=30),
    )
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.95)
    trained = in_training(model, optimizer=optimizer, scheduler=scheduler, steps=30)
    torch.testing.assert_close(
        trained, by_hand(model, optimizer, 30, scheduler(optimizer)), rtol=0, atol=1e-12
    )


def test_an_optimizer_sees_notes_on_parameters_and_the_schedulers_initial_lr():
    class Decoupled(Optimizer):
        def update(self, param, grad, state, group):
            param -= getattr(param, "scale", 1) * group["lr"] * (grad + param / group["initial_lr"] / 10)

    model, scheduler = LinearRegression(features=2), partial(lr_scheduler.ExponentialLR, gamma=0.9)
    model.weight.scale = 3
    trained = in_training(model, optimizer=Decoupled(lr=0.05), scheduler=scheduler, steps=20, engine="fused")
    optimizer = Decoupled(model.parameters(), lr=0.05)
    torch.testing.assert_close(
        trained, by_hand(model, optimizer, 20, scheduler(optimizer)), rtol=0, atol=1e-12
    )


def test_federated_resets_optimizer_state_unless_told_to_keep_it():
    model, momentum = LinearRegression(features=2), partial(torch.optim.SGD, lr=0.05, momentum=0.9)
    reset, kept = (
        in_training(model, optimizer=momentum, cooperation=Federated(keep_state=keep), steps=9)
        for keep in (False, True)
    )
    torch.testing.assert_close(reset, in_training(model, optimizer=GradientDescent(lr=0.05), steps=9))
    torch.testing.assert_close(kept, by_hand(model, momentum(model.parameters()), 9))


def test_the_server_stays_in_the_set_when_a_large_agent_is_drawn():
    data = SyntheticLinear(truth=[3, 3], rows=[50, 1, 1])
    optimizer = ProjectedSubgradient(lr=1, radius=0.5, average=False)
    result = train(data=data, optimizer=optimizer, cooperation=Federated(participation=0.3), steps=5, runs=50)
    assert result.weights.norm(dim=-1).max() == pytest.approx(0.5)


def test_an_update_that_returns_new_weights_is_refused():
    class Functional(Optimizer):
        def update(self, param, grad, state, group):
            return param - group["lr"] * grad

    with pytest.raises(SettingError, match="in place"):
        train(optimizer=Functional(lr=0.1))


@pytest.mark.parametrize("scale", [1e-3, 1e3])
@pytest.mark.parametrize("optimizer", [GradientDescent, ProjectedSubgradient])
@pytest.mark.parametrize(
    ("model", "data", "cooperation"),
    [
        (LinearRegression, SyntheticLinear, Centralized),
        (LinearRegression, SyntheticLinear, DIGing),
        (LinearRegression, SyntheticLinear, Alone),
        (RobustRegression, SyntheticLinear, TokenWalk),
        (LogisticRegression, SyntheticClasses, partial(Federated, 5, 0.5)),
        (SoftmaxRegression, SyntheticClasses, partial(SCAFFOLD, 5, 0.5)),
        (LinearSVM, SyntheticClasses, Centralized),
    ],
)
def test_the_default_step_size_learns_whatever_the_units(model, data, cooperation, optimizer, scale):
    rows = data(5, rows=200, agents=4).source()
    result = train(
        model(bias=False),
        Arrays(scale * rows.features, rows.targets, agents=4),
        sampler=Bernoulli(0.5),
        optimizer=optimizer,
        cooperation=cooperation(),
        steps=3_000_000 if cooperation is DIGing else 50_000,
        metrics=["excess_risk"],
    )
    excess = result.curves["excess_risk"]
    assert excess.iloc[-1] < 0.1 * excess.iloc[0]
    assert "No lr was given" in result.summary["notes"][0]
