"""Trainings that must not depend on the number of processes. As a script, it runs them in two."""

import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from lightning import Callback
from torch import nn

import fedsgd
from fedsgd.cooperation import SCAFFOLD, Diffusion, FedAdam, Federated, TokenWalk
from fedsgd.datamodules import Arrays, Autoregression, SyntheticClasses, SyntheticLinear
from fedsgd.engines import Table
from fedsgd.links import Channel, Median, PerSample, SignFlip, TopK
from fedsgd.models import LinearRegression, LogisticRegression
from fedsgd.optim import GradientDescent, ProjectedSubgradient
from fedsgd.samplers import Bernoulli, Markov, MiniBatch, Sequential

CHAIN = np.random.default_rng(0).dirichlet(np.ones(6), 6)


class Normed(nn.Sequential):
    task = "binary"

    def __init__(self, features):
        super().__init__(nn.Linear(features, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))
        self.double()

    def loss(self, output, target):
        return nn.functional.softplus(-output[:, 0] * target).mean()


class Noisy(torch.optim.SGD):
    """This distribution needs the eager engine, and each run's own state of torch's generator."""

    def step(self):
        for param in self.param_groups[0]["params"]:
            param.grad += torch.empty_like(param).cauchy_().clamp(-1, 1)
        super().step()


class Gossiping(Federated):
    """Each agent leaves its change for the next one, who may be in another process."""

    def start(self, w):
        super().start(w)
        self.left.write(0, 0 * w)

    def prepare(self, weights):
        super().prepare(weights)
        self.left = Table("left", self.agents + 1)

    def work(self, w, state, agent, slot):
        change = super().work(w, state, agent, slot)
        self.left.write(agent + 1, change)
        return change


class StopInOne(Callback):
    def on_train_batch_end(self, trainer, experiment, *args):
        trainer.should_stop |= experiment.step > 0 and trainer.global_rank == 1


class FailInOne(Callback):
    def on_train_batch_end(self, trainer, experiment, *args):
        if experiment.step and not trainer.is_global_zero:
            raise KeyError("only here")


def job(**changes):
    return {
        "model": LogisticRegression(l2=0.01),
        "data": SyntheticClasses(3, rows=6, agents=7, heterogeneity=0.5),
        "optimizer": GradientDescent(lr=0.1),
        "steps": 40,
        "points": 4,
        "metrics": ["risk"],
        "verbose": False,
    } | changes


def with_a_broken_agent():
    features = np.random.default_rng(0).normal(size=(8, 2))
    data = Arrays(features, np.where(np.arange(8) // 2 == 3, 7.0, 1.0), agent_ids=np.arange(8) // 2)

    def loss(output, target):
        return ((output.flatten() - target).square() / (target != 7)).mean()

    return job(model=nn.Linear(2, 1).double(), loss=loss, data=data, cooperation=Federated(), metrics=[])


BY_RUNS = {
    "token": lambda: job(
        cooperation=TokenWalk("ring"),
        sampler=Markov(CHAIN),
        runs=5,
        metrics=["msd", "risk", "excess_risk", "regret"],
    ),
    "private": lambda: job(
        cooperation=Diffusion("ring"),
        privacy=PerSample(clip=1, noise=1),
        sampler=MiniBatch(2),
        runs=3,
        engine="batched",
    ),
    "eager": lambda: job(optimizer=partial(Noisy, lr=0.05, momentum=0.5), runs=3, steps=8),
}
BY_COHORT = {
    "markov": lambda: job(
        cooperation=Federated(3, 5 / 7, keep_state=True, staleness=2, staleness_discount=0.5),
        sampler=Markov(CHAIN),
        optimizer=partial(torch.optim.SGD, lr=0.05, momentum=0.5),
        scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.97),
    ),
    "scaffold": lambda: job(
        cooperation=SCAFFOLD(2, 0.6, selection="weighted"), sampler=Bernoulli(0.7), channel=Channel(drop=0.3)
    ),
    "robust": lambda: job(
        cooperation=FedAdam(local_steps=2), sampler=Bernoulli(0.7), attack=SignFlip(agents=1), fusion=Median()
    ),
    "compressed": lambda: job(
        model=LinearRegression(),
        data=Autoregression(3, agents=4),
        sampler=Sequential(),
        cooperation=Federated(2, 0.5, selection="bernoulli"),
        compression=TopK(2),
        optimizer=ProjectedSubgradient(lr=0.05, radius=2),
    ),
    "buffers": lambda: job(
        model=Normed, sampler=MiniBatch(4), cooperation=Federated(2, 3 / 7), engine="batched"
    ),
}
UNSHARED = {"gossiping": lambda: job(cooperation=Gossiping(2, 0.6)), "lone": job}
CASES = BY_RUNS | BY_COHORT | UNSHARED
# These stop half way in two processes, and end in one. They also do the reverse.
RESUMED = ("token", "eager", "markov", "buffers")
FAILING = {
    "diverging": lambda: job(
        model=LinearRegression(),
        data=SyntheticLinear(3),
        optimizer=GradientDescent(lr=3),
        runs=5,
        steps=400,
        seed=5,
    ),
    "broken": with_a_broken_agent,
}


def halved(name):
    settings = CASES[name]()
    return settings | {"steps": settings["steps"] // 2}


def study(**settings):
    return fedsgd.sweep(
        **job(model=LinearRegression(), data=SyntheticLinear(3), runs=2, steps=200, metrics=["msd"]),
        sweep={"optimizer.lr": [0.01, 5, 0.1]},
        **settings,
    )


def outcome(**settings):
    try:
        return fedsgd.train(**settings)
    except (fedsgd.FedSGDError, KeyError) as error:
        return error


def main(folder):
    found = {name: outcome(**case(), devices=2) for name, case in (CASES | FAILING).items()}
    rank = torch.distributed.get_rank()
    for name in RESUMED:
        outcome(**halved(name), devices=2, out=folder / f"begun in two {name}")
        found[f"resumed {name}"] = outcome(
            **CASES[name](), devices=2, out=folder / f"begun in one {name}", resume=True
        )
    found["stopped"] = outcome(**job(runs=2, steps=10**9), devices=2, callbacks=[StopInOne()])
    found["failed"] = outcome(**job(runs=2), devices=2, callbacks=[FailInOne()])
    found["unlike"] = outcome(**job(runs=2, seed=rank), devices=2)
    torch.manual_seed(rank)
    found["unseeded"] = outcome(
        **job(model=Normed(3), sampler=MiniBatch(4), runs=2, engine="batched"), devices=2
    )
    try:
        fedsgd.sweep(**job(data=SyntheticClasses(3, rows=6, seed=rank)), sweep={"runs": [1, 2]}, devices=2)
    except fedsgd.SettingError as error:
        found["unlike study"] = error
    found["taken"] = outcome(**job(runs=2), devices=2, out=folder / "begun in two token")
    found["alone"] = outcome(**job(), out=folder / "alone")
    found["study"] = study(devices=2, out=folder / "study").results
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    import rank_cases  # So that its classes have the same names here as in the tests.

    rank_cases.main(Path(sys.argv[1]))
