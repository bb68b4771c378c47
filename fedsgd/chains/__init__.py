"""Markov chains: their structure, how fast they mix, and drawing from them."""

from fedsgd.chains.estimates import autocorrelation_time, estimate_mixing_time
from fedsgd.chains.finite import Chain, read_transition, structure
from fedsgd.chains.hitting import hitting_times, longest_hitting_time
from fedsgd.chains.mixing import Mixing, mixing_bounds, mixing_of, mixing_time
from fedsgd.chains.orders import PartialOrder, wilson_bound
from fedsgd.chains.spectrum import second_singular_value, spectral_gap

__all__ = [
    "Chain",
    "Mixing",
    "PartialOrder",
    "autocorrelation_time",
    "estimate_mixing_time",
    "hitting_times",
    "longest_hitting_time",
    "mixing_bounds",
    "mixing_of",
    "mixing_time",
    "read_transition",
    "second_singular_value",
    "spectral_gap",
    "structure",
    "wilson_bound",
]
