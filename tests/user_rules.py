"""Optimizers as users write them, each with a habit that a naive trace would get wrong."""

import itertools
import math
import random
import time
from collections import deque
from math import sqrt

import numpy as np
import torch

from fedsgd.optim import Optimizer

RATE = 0.02
CALLS = 0
TICKS = itertools.count()
SETTINGS = {"rate": 0.02, "flip": False}
TOTAL = torch.zeros((), dtype=torch.float64)


def reset():
    global CALLS, RATE, TICKS
    CALLS, RATE, TICKS, ClassCounter.calls = 0, 0.02, itertools.count(), 0
    SETTINGS.update(rate=0.02, flip=False)
    TOTAL.zero_()
    random.seed(1)
    np.random.seed(1)


class SignMomentum(Optimizer):
    def __init__(self, params, lr=0.01, beta=0.9):
        super().__init__(params, lr, beta=beta)

    def update(self, param, grad, state, group):
        if not state:
            state["momentum"] = torch.zeros_like(param)
        state["momentum"].lerp_(grad, 1 - group["beta"])
        param -= group["lr"] * state["momentum"].sign()


class Rule(Optimizer):
    def __init__(self, params, lr=0.02):
        super().__init__(params, lr)
        self.t = 0


class AttributeCounter(Rule):
    def update(self, param, grad, state, group):
        self.t += 1
        param -= group["lr"] / self.t**0.3 * grad


class HandWrittenAdam(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                state, grad = self.state[p], p.grad.data
                if len(state) == 0:
                    state.update(step=0, m=torch.zeros_like(p.data), v=torch.zeros_like(p.data))
                state["step"] += 1
                state["m"].mul_(0.9).add_(grad, alpha=0.1)
                state["v"].mul_(0.99).addcmul_(grad, grad, value=0.01)
                size = group["lr"] * math.sqrt(1 - 0.99 ** state["step"]) / (1 - 0.9 ** state["step"])
                p.data.addcdiv_(state["m"], state["v"].sqrt().add_(1e-6), value=-size)


class ReplacesData(Rule):
    def update(self, param, grad, state, group):
        param.data = param.data - group["lr"] * grad


class WritesItsOwnRate(Rule):
    def update(self, param, grad, state, group):
        group["lr"] *= 0.999
        param.add_(grad, alpha=-group["lr"])


class LateBranch(Rule):
    def update(self, param, grad, state, group):
        state["n"] = state.get("n", 0) + 1
        if state["n"] >= 1000:
            state["late"] = 0.5 * state.get("late", 0) + grad
            grad = -0.01 * state["late"].tanh()
        param -= group["lr"] * grad


class LateSwitch(Rule):
    mode = "warm"

    def update(self, param, grad, state, group):
        if group["step"] == 1000:
            self.mode = "cool"
        param -= {"warm": 0.02, "cool": 0.001}[self.mode] * grad


class Clipped(Rule):
    def update(self, param, grad, state, group):
        norm = grad.norm().item()
        if norm > 0.5:
            grad = grad * (0.5 / norm)
        param -= min(1, group["step"] / 30) * group["lr"] * grad


class NumPyScalars(Rule):
    def update(self, param, grad, state, group):
        self.t += 1
        assert isinstance(self.t, int)
        param -= group["lr"] / np.sqrt(self.t) * np.float64(3) * grad


class ImportedSqrt(Rule):
    def update(self, param, grad, state, group):
        param -= 0.1 / sqrt(group["step"]) * grad


class ShortMemory(Rule):
    def update(self, param, grad, state, group):
        state.setdefault("recent", deque(maxlen=3)).append(grad.clone())
        param -= group["lr"] * sum(state["recent"]) / len(state["recent"])


class Anchored(Rule):
    def __init__(self, params):
        super().__init__(params)
        self.anchors = {p: p.detach().clone() for p in self.param_groups[0]["params"]}

    def update(self, param, grad, state, group):
        param -= group["lr"] * (grad + 0.5 * (param - self.anchors[param]))


class Lookahead(torch.optim.Optimizer):
    def __init__(self, params):
        self.inner = torch.optim.SGD(params, lr=0.02, momentum=0.5)
        super().__init__(self.inner.param_groups, {})
        self.slow, self.count = [p.detach().clone() for p in self.param_groups[0]["params"]], 0

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        self.count += 1
        if self.count % 5 == 0:
            for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
                fast.copy_(slow.lerp_(fast, 0.5))


class ClosureCounter(Rule):
    def __init__(self, params):
        super().__init__(params)
        count = 0

        def tick():
            nonlocal count
            count += 1
            return count

        self.tick = tick

    def update(self, param, grad, state, group):
        param -= grad / (20 + self.tick())


class ReadsGlobals(Rule):
    def update(self, param, grad, state, group):
        param -= (RATE + SETTINGS["rate"] + TOTAL) / 2 * grad


class PythonRandom(Rule):
    def update(self, param, grad, state, group):
        param -= group["lr"] * random.random() * grad


class RareRandom(Rule):
    def update(self, param, grad, state, group):
        param -= group["lr"] * (5 if np.random.rand() < 0.02 else 1) * grad


class OwnGenerator(Rule):
    def __init__(self, params):
        super().__init__(params)
        self.generator = np.random.default_rng(0)

    def update(self, param, grad, state, group):
        param -= group["lr"] * (5 if self.generator.random() < 0.02 else 1) * grad


class TorchNoise(Rule):
    def update(self, param, grad, state, group):
        param -= group["lr"] * (grad + 0.1 * torch.randn_like(grad))


class PoissonNoise(Rule):
    def update(self, param, grad, state, group):
        param -= group["lr"] * grad * torch.poisson(torch.ones_like(grad))


class SeededNoise(Rule):
    """It draws the same direction twice, as zeroth-order methods do to save memory."""

    def update(self, param, grad, state, group):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(3)
            slope = (grad * torch.randn_like(grad)).sum()
            torch.manual_seed(3)
            param -= 0.2 * group["lr"] * slope * torch.randn_like(grad)


class GlobalCounter(Rule):
    def update(self, param, grad, state, group):
        global CALLS
        CALLS += 1
        param -= (0.02 if CALLS < 100 else 0.001) * grad


class GlobalToggle(Rule):
    def step(self, closure=None):
        SETTINGS["flip"] = not SETTINGS["flip"]
        super().step()

    def update(self, param, grad, state, group):
        param -= (0.02 if SETTINGS["flip"] else 0.001) * grad


class GlobalTensor(Rule):
    def update(self, param, grad, state, group):
        TOTAL.add_(grad.square().sum())
        param -= 0.1 * grad / (1 + TOTAL).sqrt()


class GlobalIterator(Rule):
    def update(self, param, grad, state, group):
        param -= (0.02 if next(TICKS) < 100 else 0.001) * grad


class ClassCounter(Rule):
    calls = 0

    def update(self, param, grad, state, group):
        type(self).calls += 1
        param -= (0.02 if self.calls < 100 else 0.001) * grad


class ReadsTheClock(Rule):
    def update(self, param, grad, state, group):
        param -= (0.02 if time.time() > 0 else 0) * grad


class GrowingHistory(Rule):
    def update(self, param, grad, state, group):
        state.setdefault("history", []).append(grad.clone())
        param -= group["lr"] * state["history"][len(state["history"]) * 9 // 10]


class ThroughNumPy(Rule):
    def update(self, param, grad, state, group):
        param -= group["lr"] * torch.from_numpy(np.tanh(grad.numpy()[...]).reshape(-1)).view_as(grad)


class SwallowsErrors(Rule):
    def update(self, param, grad, state, group):
        try:
            scale = 1 / (1 + float(grad.norm()))
        except Exception:
            scale = 1
        param -= group["lr"] * scale * grad


class AliasesItsParameter(Rule):
    def update(self, param, grad, state, group):
        previous = state.setdefault("previous", param.data)
        param -= group["lr"] * (grad + previous)


class NotesOnTheParameter(Rule):
    def update(self, param, grad, state, group):
        param.calls = getattr(param, "calls", 0) + 1
        param -= grad / (20 + param.calls)


class FlagByIdentity(Rule):
    def update(self, param, grad, state, group):
        self.is_warm = group["step"] > 10
        param -= (0.001 if self.is_warm is False else 0.03) * grad


class CoordinateDescent(Rule):
    def update(self, param, grad, state, group):
        steepest = grad.view(-1).abs().argmax()
        param.view(-1)[steepest] -= group["lr"] * grad.view(-1)[steepest]


class TorchUtilities(torch.optim.Adam):
    def __init__(self, params):
        super().__init__(params, lr=0.01, foreach=True)

    def step(self, closure=None):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.5)
        super().step()


class MasterWeights(Rule):
    def update(self, param, grad, state, group):
        master = state.setdefault("master", param.clone())
        master.grad = grad.clone() if master.grad is None else 0.5 * master.grad + grad
        param -= group["lr"] * master.grad


class TestsTheType(Rule):
    def update(self, param, grad, state, group):
        param -= (0.02 if type(group["step"]) is int else 0) * grad


class LegacyConstructor(Rule):
    def update(self, param, grad, state, group):
        param -= group["lr"] * grad.view(-1)[torch.LongTensor([grad.argmax()])].sum()
