"""Seeded random trainings, for holding the theory against simulation."""

import numpy as np

from fedsgd.cooperation import Alone, Centralized, Federated, TokenWalk
from fedsgd.datamodules import SyntheticClasses, SyntheticLinear
from fedsgd.models import LinearModel, LinearRegression, LogisticRegression, SoftmaxRegression
from fedsgd.samplers import Bernoulli, FullBatch, Markov, MiniBatch


class LogCosh(LinearModel):
    """A user's smooth loss, which states its curvature but not its slope."""

    max_curvature = 1.0

    def loss(self, output, target):
        return (output - target).logaddexp(target - output).mean()


def pick(random, *options):
    return options[random.integers(len(options))]


def covariance(random, features):
    root = random.normal(size=(features, features))
    return pick(
        random,
        random.uniform(0.5, 2),
        random.uniform(0.3, 3, features),
        root @ root.T + 0.3 * np.eye(features),
    )


def independent_sampler(random):
    batch_size = pick(random, 1, 1, 3)
    return pick(random, MiniBatch(batch_size), Bernoulli(random.uniform(0.2, 0.9), batch_size))


def synthetic_settings(random, agents):
    features = int(random.integers(1, 6))
    return {
        "features": features,
        "covariance": covariance(random, features),
        "agents": agents,
        "weights": pick(random, "equal", list(random.uniform(0.5, 2, agents))),
        "heterogeneity": pick(random, 0, 0.3, 1),
        "seed": int(random.integers(1000)),
    }


def gaussian_training(seed):
    """Least squares on an endless Gaussian stream, where the prediction is exact."""
    random = np.random.default_rng(seed)
    return {
        "model": LinearRegression(l2=pick(random, 0, 0.05, 0.7), bias=pick(random, True, False)),
        "data": SyntheticLinear(
            noise_variance=random.uniform(0.01, 1), **synthetic_settings(random, pick(random, 1, 3))
        ),
        "sampler": independent_sampler(random),
        "cooperation": pick(random, Centralized(), Centralized(), Alone(), Federated()),
    }


def smooth_training(seed, *, bounded):
    """Any smooth model on a few rows. If `bounded`, the parts are those that the bounds cover."""
    random = np.random.default_rng(seed)
    agents, rows = pick(random, 1, 2, 5), pick(random, 6, 30)
    kind = pick(random, LinearRegression, LogisticRegression, SoftmaxRegression, LogCosh)
    settings = synthetic_settings(random, agents) | {"rows": rows}
    if kind.task == "regression":
        data = SyntheticLinear(noise_variance=random.uniform(0.01, 1), **settings)
    else:
        data = SyntheticClasses(classes=2 + (kind.task == "multiclass"), **settings)
    samplers = [independent_sampler(random), independent_sampler(random), Bernoulli(0.6, source=FullBatch())]
    cooperations = [Centralized()]
    if not bounded:
        stay = pick(random, 0, 0.5, 0.9)
        chain = Markov(
            stay * np.eye(rows) + (1 - stay) * random.dirichlet(np.full(rows, 0.5), rows), pick(random, 1, 3)
        )
        samplers += [chain, Bernoulli(0.5, source=chain)]
        federated = Federated(pick(random, 1, 4), pick(random, 1, 0.5), server_lr=pick(random, 1, 1, 0.7))
        cooperations += [Alone(), federated, TokenWalk("path", pick(random, "lazy", "plain"))]
    return {
        "model": kind(l2=pick(random, 0.03, 0.3), bias=pick(random, True, False)),
        "data": data,
        "sampler": pick(random, *samplers),
        "cooperation": pick(random, *cooperations),
    }
