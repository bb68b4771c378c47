"""The parts that act on messages, stacked in their order."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedsgd.engines import Draw, draw, each, when
from fedsgd.engines.primitives import Column, Memory, machine
from fedsgd.engines.watch import Unwatched
from fedsgd.errors import SettingError
from fedsgd.links.attacks import Attack
from fedsgd.links.channel import Channel
from fedsgd.links.compression import Compression
from fedsgd.links.fusion import Fusion, one_vector, require_blind_to_gaps
from fedsgd.links.privacy import PerAgent, Privacy
from fedsgd.samplers import Gradient

#: What a link can do to messages. Privacy for each sample acts before them, and suits any cooperation.
EFFECTS = frozenset({"attack", "compression", "channel.drop", "channel.noise", "privacy", "fusion"})

_RELEASES = Column("private releases", 1, (), torch.int64)


class Cohort(NamedTuple):
    """Those who send to a server, and their weights in its sum. An empty place has the weight 0."""

    agents: Tensor
    weights: Tensor


@dataclass
class _Progress(Unwatched):
    step: Tensor
    #: How deep in the primitives the step itself lies, and how many vectors each agent has sent in it.
    depth: int = 0
    sent: int = 0


class Link:
    """A message is forged, perhaps lost, compressed, disturbed, clipped and fused, in that order."""

    def __init__(
        self,
        agents: int,
        size: int,
        *,
        attack: Attack | None = None,
        compression: Compression | None = None,
        channel: Channel | None = None,
        privacy: Privacy | None = None,
        fusion: Fusion | None = None,
        may_miss: bool = False,
    ) -> None:
        """`may_miss` says whether an agent can be left without a sample."""
        self._may_miss = may_miss
        self.agents, self.size, self.channel = agents, size, channel or Channel()
        self.attack, self.compression, self.fusion = attack, compression, fusion
        self.privacy = privacy if isinstance(privacy, PerAgent) else None
        self.attackers = attack.attackers(agents) if attack else torch.tensor(False)
        present = {"attack": self.attackers.any(), "channel.drop": self.channel.drop, "fusion": fusion}
        present |= {"compression": compression, "channel.noise": self.channel.noise, "privacy": self.privacy}
        self.effects = frozenset(name for name, part in present.items() if part)
        #: Whether any part was given, even one that does nothing.
        self.is_given = any((attack, compression, channel, privacy, fusion))
        self._has_idle_channel = channel is not None and not (channel.drop or channel.noise)
        self.delivery = 1 - self.channel.drop
        self.quality = compression.quality(size) if compression else 1.0
        if not 0 < self.quality <= 1:
            raise SettingError(f"{type(compression).__name__}.quality must be above 0 and at most 1")
        self._progress = _Progress(torch.tensor(0))
        if self.privacy and (clash := self.effects & {"attack", "fusion"}):
            raise SettingError(
                f"PerAgent privacy needs a sum of independent messages, so it takes no {min(clash)}. "
                "PerSample privacy does."
            )

    def notes(self) -> list[str]:
        aim = "A fusion other than the weighted sum need not reach the optimum, even without an attack."
        liars, faulty = int(self.attackers.sum()), getattr(self.fusion, "faulty", math.inf)
        outnumbered = f"There are {liars} attackers, and the fusion withstands {faulty} in one place."
        idle = "The channel changes no message; give channel.drop or channel.noise."
        return [aim] * bool(self.fusion) + [outnumbered] * (liars > faulty) + [idle] * self._has_idle_channel

    def refuse(self, effects: set[str], reason: str) -> None:
        if clash := self.effects & effects:
            raise SettingError(f"{min(clash).replace('privacy', 'PerAgent privacy')} cannot be used {reason}")

    def require_senders(self, count: float, where: str, *, is_full: bool) -> None:
        if self.fusion and not (is_full and self.delivery == 1):
            require_blind_to_gaps(copy.deepcopy(self.fusion), self.size, max(5, self.fusion.fewest()))
        if self.fusion and count < self.fusion.fewest():
            raise SettingError(
                f"{type(self.fusion).__name__} needs {self.fusion.fewest()} messages, "
                f"but {where} has {count:.0f}"
            )

    def serve(
        self, weights: Tensor, chances: Tensor, *, is_full: bool = True, is_poisson: bool = False
    ) -> None:
        """Prepare to `collect` from agents with these chances to take part, and at most these weights."""
        self.require_senders(
            round(chances.sum().item() * self.delivery), "a round", is_full=is_full and not self._may_miss
        )
        if self.compression and self.compression.consensus_step:
            raise SettingError("compression.consensus_step is for methods on a graph")
        if self.compression and self.compression.feedback == "ef21":
            self.refuse({"channel.noise"}, "with ef21, since noise would pile up in the server's copies")
        self._heaviest = weights.max().item() / self.delivery
        self._rate = chances.max().item() * self.delivery if is_poisson else 1.0

    def mesh(self, fewest_heard: int, *, is_regular: bool) -> None:
        """Prepare to `exchange` on a graph, where each agent has at least this many vectors, with its own."""
        self.require_senders(fewest_heard, "an agent with its neighbours", is_full=is_regular)
        if self.compression and self.compression.feedback != "error":
            raise SettingError("On a graph, compression works by CHOCO, so leave compression.feedback out")
        if self.compression:
            reason = "with compression on a graph, where all neighbours must hold the same copy of an agent"
            self.refuse({"channel.drop", "channel.noise"}, reason)

    def begin(self, step: Tensor) -> None:
        self._progress.step, self._progress.depth, self._progress.sent = step, machine().depth, 0

    def end(self, owner: object) -> None:
        if self.effects and not self._progress.sent:
            raise SettingError(
                f"The step of {type(owner).__name__} sends nothing over its link, so the {min(self.effects)} "
                "would be ignored"
            )

    def draw(self, purpose: str, sender: Tensor | int) -> Draw:
        return draw(purpose, sender, self._progress.step)

    def next_vector(self) -> int:
        """Numbers the vectors of a step, each of which has its own draws and memory."""
        if machine().depth != self._progress.depth:
            raise SettingError(
                f"With a {min(self.effects)}, a step must send outside `loop`, `when` and `each`. "
                "A Python for loop serves."
            )
        self._progress.sent += 1
        return self._progress.sent

    def forged(self, messages: Tensor, senders: Tensor, present: Tensor, vector: int) -> Tensor:
        if self.attack is None or "attack" not in self.effects:
            return messages
        lies = self.attackers[senders] & present
        honest = (present & ~lies).to(messages.dtype)
        false = self.attack.forge(messages, honest / honest.sum().clamp(min=1), self.draw("attack", vector))
        false = false.to(messages.dtype)
        if self.fusion:  # To a robust rule, NaN should be just another outlier.
            false = torch.where(false.isfinite(), false, torch.finfo(false.dtype).max ** 0.4)
        return torch.where(lies[:, None], false, messages)

    def compressed(self, x: Tensor, sender: Tensor, vector: int, feedback: str) -> Tensor:
        """What the receiver has of x. With ef21 that is a lasting copy, as in CHOCO."""
        assert self.compression
        compress = partial(one_vector, self.compression.compress)
        source = self.draw("compression", sender).at(vector)
        if feedback == "none":
            return compress(x, source) / (self.quality if self.compression.is_scalable else 1)
        column = Column(f"compression memory {vector}", self.agents, tuple(x.shape), x.dtype)
        memory = machine().read(column, sender)
        if feedback == "error":
            received = compress(x + memory, source)
            machine().write(column, sender, x + memory - received)
        else:
            received = memory + compress(x - memory, source)
            machine().write(column, sender, received)
        return received

    def disturbed(self, x: Tensor, message: Tensor, vector: int) -> Tensor:
        if not self.channel.noise:
            return x
        return x + self.channel.noise * self.draw("noise", message).at(vector).normal(tuple(x.shape)).to(
            x.dtype
        )

    def arrives(self, message: Tensor) -> Tensor:
        """All of a step's vectors on one link arrive together, or not at all."""
        return self.draw("loss", message).bernoulli(self.delivery)

    def delivered(self, cohort: Cohort) -> Cohort:
        """Those whose messages will be lost count as absent, and the others' weights make up for them."""
        if self.delivery == 1:
            return cohort
        return Cohort(cohort.agents, cohort.weights * each(cohort.agents, self.arrives) / self.delivery)

    def _received(self, messages: Tensor, cohort: Cohort, vector: int) -> Tensor:
        present = cohort.weights > 0
        messages = self.forged(messages, cohort.agents, present, vector)

        def receive(place: Tensor, _: Tensor) -> Tensor:
            x, sender = messages[place], cohort.agents[place]
            if self.compression:
                x = self.compressed(x, sender, vector, self.compression.feedback)
            x = self.disturbed(x, sender, vector)
            return self.privacy.clipped(x) if self.privacy else x

        nothing = torch.zeros_like(messages[0])
        return each(len(messages), lambda place: when(present[place], lambda x: receive(place, x), nothing))

    def collect(
        self,
        messages: Tensor,
        cohort: Cohort,
        fuse: Callable[[Tensor, Tensor], Tensor],
        discounts: Tensor | None = None,
    ) -> Gradient:
        """What a server makes of the messages of a `delivered` cohort, and whether it has anything.

        It multiplies what it receives by `discounts`, which are at most 1.
        """
        if self.effects:
            messages = self._received(messages, cohort, vector := self.next_vector())
        messages = messages if discounts is None else discounts[:, None] * messages
        fused = one_vector(self.fusion.fuse if self.fusion else fuse, messages, cohort.weights)
        if self.privacy:
            machine().write(_RELEASES, 0, machine().read(_RELEASES, 0) + 1)
        if self.privacy and self.privacy.noise:  # Also in an empty round, which would otherwise show.
            return Gradient(
                fused + self._heaviest * self.privacy.noise_like(fused, self.draw("privacy", vector))
            )
        return Gradient(fused, (cohort.weights > 0).any())

    def exchange(self, rows: Tensor, combine: Callable[[Tensor, Tensor, Tensor, int], Tensor]) -> Tensor:
        """All agents' `combine(what each has sent, the agent's own row, the agent, the vector's number)`."""
        vector, agents = self.next_vector(), torch.arange(self.agents)
        sent = self.forged(rows, agents, agents >= 0, vector)
        if self.compression is None:
            return each(agents, lambda k: combine(sent, rows[k], k, vector))
        # CHOCO: agents mix public copies, which they keep correcting.
        copies = each(agents, lambda k: self.compressed(sent[k], k, vector, "ef21"))
        own = torch.where(self.attackers[:, None], rows, copies) if self.attack else copies
        pace = self.compression.consensus_step or self.quality / (2 - self.quality)
        return rows + pace * (each(agents, lambda k: combine(copies, own[k], k, vector)) - own)

    def exposures(self, memory: Memory) -> list[tuple[float, int]]:
        """Under `PerAgent`, the highest sampling rate and the releases so far."""
        return [(self._rate, int(memory[_RELEASES].max()))]

    def traffic(self, precision: int) -> dict[str, Any]:
        """The scalars and the bits that stand for one number of a message."""
        if self.compression is None:
            return {"scalars": 1, "bits": precision}
        sent = {
            "scalars": self.compression.scalars(self.size),
            "bits": self.compression.bits(self.size, precision),
        }
        return {name: count / self.size if count else math.nan for name, count in sent.items()}
