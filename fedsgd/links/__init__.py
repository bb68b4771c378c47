"""What happens to messages on their way: attacks, compression, loss and noise, privacy, robust fusion."""

from fedsgd.links.accounting import epsilon_spent, noise_for
from fedsgd.links.attacks import ALIE, Attack, InnerProduct, RandomMessages, SignFlip
from fedsgd.links.channel import Channel
from fedsgd.links.compression import QSGD, Compression, RandK, TopK
from fedsgd.links.fusion import Fusion, GeometricMedian, Krum, Median, TrimmedMean
from fedsgd.links.link import EFFECTS, Cohort, Link
from fedsgd.links.privacy import PerAgent, PerSample, Privacy

__all__ = [
    "ALIE",
    "EFFECTS",
    "QSGD",
    "Attack",
    "Channel",
    "Cohort",
    "Compression",
    "Fusion",
    "GeometricMedian",
    "InnerProduct",
    "Krum",
    "Link",
    "Median",
    "PerAgent",
    "PerSample",
    "Privacy",
    "RandK",
    "RandomMessages",
    "SignFlip",
    "TopK",
    "TrimmedMean",
    "epsilon_spent",
    "noise_for",
]
