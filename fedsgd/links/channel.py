"""Messages that are lost, or that arrive with noise."""

from fedsgd import checks
from fedsgd.parts import as_call


class Channel:
    """Each message is lost, or else gets Gaussian noise, independently of all others.

    Args:
        drop: The chance that a message is lost.
        noise: The standard deviation of the noise on each number.
    """

    __repr__ = as_call

    def __init__(self, drop: float = 0.0, noise: float = 0.0) -> None:
        self.drop = checks.below_one("channel.drop", drop)
        self.noise = checks.non_negative("channel.noise", noise)
