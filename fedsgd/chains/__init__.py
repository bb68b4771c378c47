"""Markov chains."""

from fedsgd.chains.finite import Chain, read_transition

__all__ = ["Chain", "read_transition"]
