"""Code with Python-side state is either fused and right, or run eagerly with the reason given."""

import time

import pytest
import torch
import user_rules as rules
from helpers import assert_same_weights, train
from lightning import Callback
from torch import nn

import fedsgd
from fedsgd.cooperation import SCAFFOLD, Alone, Centralized, DIGing, Federated, TokenWalk
from fedsgd.datamodules import SyntheticLinear
from fedsgd.engines import loop
from fedsgd.models import LinearRegression
from fedsgd.optim import GradientDescent
from fedsgd.samplers import Sampler

LIFTED = [
    *(
        rules.AttributeCounter,
        rules.HandWrittenAdam,
        rules.ReplacesData,
        rules.WritesItsOwnRate,
        rules.Clipped,
    ),
    *(rules.NumPyScalars, rules.ImportedSqrt, rules.ShortMemory, rules.Anchored, rules.Lookahead),
    *(rules.ClosureCounter, rules.ReadsGlobals, rules.NotesOnTheParameter, rules.FlagByIdentity),
    *(rules.CoordinateDescent, rules.TorchUtilities, rules.TorchNoise),
]
STEPS_DOWN = {
    rules.PythonRandom: "the generator of `random`",
    rules.RareRandom: "the generator of `numpy.random`",
    rules.OwnGenerator: "keeps changing in form, at /optimizer/generator",
    rules.PoissonNoise: "torch's own generators (poisson) (user_rules.py:",
    rules.SeededNoise: "torch's own generators (randn_like) (user_rules.py:",
    rules.GlobalCounter: "the global CALLS",
    rules.GlobalToggle: "the global SETTINGS.flip",
    rules.GlobalTensor: "outside the step's state (user_rules.py:",
    rules.GlobalIterator: "the global TICKS",
    rules.ClassCounter: "ClassCounter.calls",
    rules.ReadsTheClock: "time.time",
    rules.GrowingHistory: "history",
    rules.ThroughNumPy: "out of PyTorch (numpy) (user_rules.py:",
    rules.SwallowsErrors: "out of PyTorch (__float__)",
    rules.MasterWeights: "keeps a .grad",
    rules.TestsTheType: "type()",
    rules.LegacyConstructor: "out of PyTorch",
    rules.AliasesItsParameter: "share memory",
}


def both(make=dict, **settings):
    """With the automatic engine and with the eager one, each from the same Python state."""
    results = []
    for engine in ("auto", "eager"):
        rules.reset()
        results.append(train(engine=engine, **{"steps": 120, **settings, **make()}))
    assert_same_weights(*results)
    return results[0].summary["engine"], " ".join(results[0].summary["notes"])


@pytest.mark.parametrize("cooperation", [Alone(), Federated(3, 0.6)], ids=["alone", "federated"])
@pytest.mark.parametrize("rule", LIFTED)
def test_state_is_lifted_into_the_kernel(rule, cooperation):
    engine, notes = both(optimizer=rule, cooperation=cooperation, steps=60)
    assert engine == "fused", notes


@pytest.mark.parametrize(
    ("heading", "factor", "expected"),
    [
        ("lazy import math", "1 / math.sqrt(group['step'])", "fused"),
        ("lazy from math import sqrt", "1 / sqrt(group['step'])", "fused"),
        ("lazy from time import time", "(time() > 0)", "eager"),
        ("lazy import random", "random.random()", "eager"),
        ("KNOWN = frozendict(factor=0.5, missing=sentinel('missing'))", "KNOWN['factor']", "fused"),
        ("KNOWN = frozendict(calls=[])", "(KNOWN['calls'].append(1) or 1 / len(KNOWN['calls']))", "eager"),
    ],
)
def test_lazy_imports_and_frozen_dicts_are_seen_into(heading, factor, expected):
    source = f"""{heading}
from datetime import date

class Rule(Optimizer):
    begun: date

    def update(self, param, grad, state, group):
        param -= 0.02 * {factor} * grad
"""

    def fresh():
        exec(source, names := {"__name__": "own_rule", "Optimizer": fedsgd.optim.Optimizer})
        return {"optimizer": names["Rule"](lr=1)}

    engine, notes = both(fresh, steps=10)
    assert engine == expected, notes


def test_a_helper_that_reads_the_clock_is_noticed_though_setting_up_uses_it_too():
    def now():
        return time.time()

    class Timed(rules.Rule):
        def update(self, param, grad, state, group):
            param -= 0.02 * (now() > self.begun) * grad

        def __init__(self, params):
            super().__init__(params)
            self.begun = now() * 0

    engine, notes = both(optimizer=Timed, steps=10)
    assert engine == "eager" and "time.time" in notes


@pytest.mark.parametrize("rule", [rules.LateBranch, rules.LateSwitch])
def test_a_branch_first_taken_at_step_1000_is_taken(rule):
    engine, notes = both(optimizer=rule, cooperation=TokenWalk(), steps=1100)
    assert engine == "fused", notes


@pytest.mark.parametrize("rule", STEPS_DOWN)
def test_other_state_steps_down_with_the_reason(rule):
    engine, notes = both(optimizer=rule, cooperation=TokenWalk())
    assert engine == "eager"
    assert STEPS_DOWN[rule] in notes


def test_python_state_shared_by_runs_still_repeats():
    assert both(optimizer=rules.PythonRandom, runs=3, steps=200)[0] == "eager"


def test_a_users_setting_may_share_a_name_with_a_built_in_one():
    class Halved(fedsgd.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, 0.04, average=0.5)

        def update(self, param, grad, state, group):
            param -= group["lr"] * group["average"] * grad

    assert_same_weights(train(optimizer=Halved), train(optimizer=GradientDescent(lr=0.02)))


def test_asking_for_fused_gives_an_error_instead():
    with pytest.raises(fedsgd.SettingError, match=r"fused engine cannot run this step.*random"):
        train(optimizer=rules.PythonRandom, engine="fused")


@pytest.mark.parametrize("cooperation", [Alone, Centralized, Federated, SCAFFOLD, TokenWalk, DIGing])
def test_a_ten_line_rule_is_fused_under_every_cooperation(cooperation):
    assert both(optimizer=rules.SignMomentum, cooperation=cooperation(), steps=20)[0] == "fused"


def test_a_global_changed_between_trainings_is_seen():
    rules.reset()
    rules.RATE = 0.06
    assert_same_weights(train(optimizer=rules.ReadsGlobals), train(optimizer=GradientDescent(lr=0.04)))


@pytest.mark.parametrize(
    "change",
    [
        lambda experiment: setattr(rules, "RATE", 0.05),
        lambda experiment: rules.SETTINGS.update(rate=0.05),
        lambda experiment: rules.TOTAL.data.fill_(0.03),
        lambda experiment: setattr(experiment.model, "l2", 0.5),
    ],
)
def test_a_change_made_by_a_callback_is_followed(change):
    class AfterFirstStep(Callback):
        def on_train_batch_end(self, trainer, experiment, *_):
            if experiment.step == 1:
                change(experiment)

    assert both(optimizer=rules.ReadsGlobals, callbacks=[AfterFirstStep()], steps=30)[0] == "fused"


class Huber(LinearRegression):
    def loss(self, output, target):
        errors = [
            (o - t) ** 2 / 2 if (o - t).abs() < 1 else (o - t).abs() - 0.5
            for o, t in zip(output, target, strict=True)
        ]
        return sum(errors) / len(errors)


def test_a_loss_with_python_branches_is_fused():
    assert both(model=Huber(), metrics=["risk", "msd"])[0] == "fused"


def test_a_custom_backward_that_leaves_pytorch_steps_down():
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, grad):
            return grad * torch.from_numpy(abs(grad.numpy()) < 1)

    class Gated(LinearRegression):
        def forward(self, features):
            return Gate.apply(super().forward(features))

    assert "out of PyTorch" in both(model=Gated(), optimizer=GradientDescent(lr=0.02))[1]


def test_changing_a_carry_in_place_does_not_reach_the_servers_weights():
    class InPlace(Federated):
        def work(self, w, state, agent, slot):
            def descend(_, x):
                x -= 0.02 * self.learner.gradient(x, agent).value
                return x

            return loop(self.local_steps, descend, w) - w

    expected = train(cooperation=Federated(3), optimizer=GradientDescent(lr=0.02), steps=30)
    for engine in ("eager", "fused"):
        assert_same_weights(train(cooperation=InPlace(3), steps=30, engine=engine), expected)


def test_a_model_that_counts_its_calls_steps_down():
    class Annealed(LinearRegression):
        calls = 0

        def forward(self, features):
            self.calls += 1
            return super().forward(features) * (1 if self.calls < 100 else 0.5)

    engine, notes = both(model=Annealed())
    assert engine == "eager"
    assert "model.calls" in notes


def test_dropout_is_fused_and_repeats_with_the_seed():
    model = nn.Sequential(nn.Dropout(0.3), nn.Linear(3, 1), nn.Flatten(0)).double()
    assert (
        both(model=model, loss=nn.MSELoss(), optimizer=GradientDescent(lr=0.02), runs=2, steps=30)[0]
        == "fused"
    )


def test_a_users_sampler_is_fused_with_tensor_state_and_not_with_python_state():
    class Drifting(Sampler):
        def start(self, rows, draw):
            return draw.integers(rows)

        def advance(self, state, rows, draw):
            return (state + draw.integers(3) - 1) % rows, state.view(1)

    class Counting(Sampler):
        position = 0

        def advance(self, state, rows, draw):
            self.position += 1
            return state, torch.tensor([self.position]) % rows

    assert both(sampler=Drifting())[0] == "fused"
    assert "sampler.position" in both(lambda: {"sampler": Counting()})[1]


def test_an_integer_that_outgrows_64_bits_stops_the_kernel():
    class Doubling(rules.Rule):
        def update(self, param, grad, state, group):
            self.t = 2 * self.t + 1
            param -= (self.t % 7) * 0.001 * grad

    with pytest.raises(fedsgd.FedSGDError, match="outgrew 64 bits"):
        train(optimizer=Doubling, steps=100)


def test_adam_counts_past_the_end_of_float32():
    experiment = fedsgd.Experiment(
        LinearRegression(bias=False), optimizer=torch.optim.Adam, steps=2**24 + 5, metrics=[]
    )
    simulation = experiment.prepare(SyntheticLinear(1, rows=2))
    while not simulation.is_done:
        simulation.advance()
    counts = [
        values for column, values in simulation.engine.memory.items() if column.name.endswith("params.0/step")
    ]
    assert [count.item() for count in counts] == [2**24 + 5]
