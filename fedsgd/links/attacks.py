"""Byzantine agents. They train as the others do, and lie in what they send."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.engines import Draw
from fedsgd.errors import SettingError
from fedsgd.parts import as_call


class Attack:
    """The base of the attacks, whose agents lie in what they send. A subclass writes `forge`.

    Args:
        agents: How many attack, counted from agent 0, or a list of their numbers.
        scale: The attack's strength.
    """

    __repr__ = as_call

    def __init__(self, agents: int | Sequence[int] = 1, scale: float = 1.0) -> None:
        self.agents = checks.one_or_each(partial(checks.count, least=0), "attack.agents", agents)
        self.scale = checks.non_negative("attack.scale", scale)

    def attackers(self, agents: int) -> Tensor:
        """Whether each agent attacks."""
        numbers = self.agents if isinstance(self.agents, list) else range(min(self.agents, agents))
        if len(set(numbers)) == agents or max(numbers, default=0) >= agents:
            raise SettingError(
                f"attack.agents must leave an honest agent, among those numbered 0 to {agents - 1}; "
                f"got {self.agents!r:.80}"
            )
        return torch.isin(torch.arange(agents), torch.tensor(numbers))

    def forge(self, messages: Tensor, honest: Tensor, draw: Draw) -> Tensor:
        """What attackers send: one vector for all, or a row in place of each row of `messages`.

        `honest @ messages` is the mean of the honest agents' messages.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forge(messages, honest, draw)")


class SignFlip(Attack):
    """Each attacker sends −scale times its own message."""

    def forge(self, messages: Tensor, honest: Tensor, draw: Draw) -> Tensor:
        return -self.scale * messages


class RandomMessages(Attack):
    """Each attacker sends Gaussian noise, with scale as its standard deviation."""

    def forge(self, messages: Tensor, honest: Tensor, draw: Draw) -> Tensor:
        return self.scale * draw.normal(tuple(messages.shape))


class InnerProduct(Attack):
    """All attackers send −scale times the honest mean.

    Assumes: attackers that know the round's honest messages.
    Source: Xie, Koyejo and Gupta (2019), "Fall of empires: Breaking Byzantine-tolerant SGD by inner product
        manipulation".
    """

    def forge(self, messages: Tensor, honest: Tensor, draw: Draw) -> Tensor:
        return -self.scale * (honest @ messages)


class ALIE(Attack):
    """All attackers send the honest mean less scale standard deviations, in each coordinate.

    Assumes: attackers that know the round's honest messages.
    Source: Baruch, Baruch and Goldberg (2019), "A little is enough: Circumventing defenses for distributed
        learning".
    """

    def forge(self, messages: Tensor, honest: Tensor, draw: Draw) -> Tensor:
        mean = honest @ messages
        return mean - self.scale * (honest @ (messages - mean).square()).sqrt()
