"""Which samples an agent sees at each update."""

from fedsgd.samplers.base import Feed, Gradient, Sampler
from fedsgd.samplers.markov import AgeChain, Markov, Queue, Sticky
from fedsgd.samplers.plain import FullBatch, MiniBatch, Sequential, Shuffled
from fedsgd.samplers.stacked import MLMC, Bernoulli

__all__ = [
    "MLMC",
    "AgeChain",
    "Bernoulli",
    "Feed",
    "FullBatch",
    "Gradient",
    "Markov",
    "MiniBatch",
    "Queue",
    "Sampler",
    "Sequential",
    "Shuffled",
    "Sticky",
]
