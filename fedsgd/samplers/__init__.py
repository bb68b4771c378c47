"""Which samples an agent sees at each update."""

from fedsgd.samplers.base import Feed, Gradient, Sampler
from fedsgd.samplers.markov import Markov
from fedsgd.samplers.plain import FullBatch, MiniBatch, Sequential
from fedsgd.samplers.stacked import MLMC, Bernoulli

__all__ = [
    "MLMC",
    "Bernoulli",
    "Feed",
    "FullBatch",
    "Gradient",
    "Markov",
    "MiniBatch",
    "Sampler",
    "Sequential",
]
