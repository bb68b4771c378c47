"""Who takes part in a round, and the weights that make their sum unbiased for that over all agents."""

import torch
from scipy import sparse
from torch import Tensor

from fedsgd.chains.categorical import Categorical
from fedsgd.engines import Table, draw, each, loop
from fedsgd.links import Cohort
from fedsgd.samplers.subsets import independent_picks, room_for


class Uniform:
    """m agents without replacement, with the weights p_k·K/m. It is also the base of the other rules."""

    #: Whether an agent fills each of the cohort's places in each round.
    is_full = True

    def __init__(self, weights: Tensor, shares: Tensor) -> None:
        """`shares` is the participation of all agents, or of each."""
        self.agents = len(weights)
        self.places = max(1, round(shares.mean().item() * self.agents))
        #: Each agent's chance to take part, and its weight if it does.
        self.chances = torch.full((self.agents,), self.places / self.agents, dtype=torch.float64)
        self.weights = weights * (self.agents / self.places)
        self._order = Table("cohort order", self.agents)

    def heaviest_cohort(self) -> float:
        """About the most that one round's weights add up to."""
        return self.weights.topk(min(self.agents, round(self.chances.sum().item()) or 1)).values.sum().item()

    def start(self) -> None:
        if self.places < self.agents:
            each(self.agents, lambda k: self._order.write(k, k))

    def _members(self, step: Tensor) -> Tensor:
        """The head of a lasting list, shuffled only as far as is needed."""
        if self.places == self.agents:
            return torch.arange(self.agents)

        def swap(place: Tensor, _: None) -> None:
            other = place + draw("cohort", 0, step).at(place).integers(self.agents - place)
            chosen, displaced = self._order.read(other), self._order.read(place)
            self._order.write(other, displaced)
            self._order.write(place, chosen)

        loop(self.places, swap, None)
        return each(self.places, self._order.read)

    def cohort(self, step: Tensor) -> Cohort:
        members = self._members(step)
        return Cohort(members, self.weights[members])


class Cyclic(Uniform):
    """The next m agents in order. It is unbiased over a whole cycle."""

    def start(self) -> None:
        pass

    def _members(self, step: Tensor) -> Tensor:
        return ((step - 1) * self.places + torch.arange(self.places)) % self.agents


class Weighted(Uniform):
    """m draws from p with replacement, each worth 1/m. An agent that is drawn twice works once."""

    is_full = False

    def __init__(self, weights: Tensor, shares: Tensor) -> None:
        super().__init__(weights, shares)
        self.chances = 1 - (1 - weights.double()) ** self.places
        self.weights = torch.ones_like(weights)  # At the most.
        self._law = Categorical(sparse.csr_array(weights.double().numpy()[None]))
        self._counts, self._drawn = Table("cohort draws", self.agents), Table("cohort", self.places)

    def heaviest_cohort(self) -> float:
        return 1.0

    def start(self) -> None:
        each(self.agents, lambda k: self._counts.write(k, 0))
        each(self.places, lambda place: self._drawn.write(place, 0))

    def cohort(self, step: Tensor) -> Cohort:
        members = each(self.places, lambda place: self._law.sample(0, draw("cohort", place, step)))

        def count(place: Tensor, _: None) -> None:
            self._counts.write(members[place], self._counts.read(members[place]) + 1)

        def claim(place: Tensor, _: None) -> None:
            self._drawn.write(place, self._counts.read(members[place]))
            self._counts.write(members[place], 0)

        loop(self.places, count, None)
        loop(self.places, claim, None)
        return Cohort(members, each(self.places, self._drawn.read).to(self.weights.dtype) / self.places)


class Independent(Uniform):
    """Each agent with its own chance π_k, and the weight p_k/π_k."""

    is_full = False

    def __init__(self, weights: Tensor, shares: Tensor) -> None:
        self.agents, self.chances = len(weights), shares.expand(len(weights)).contiguous()
        self.weights, self._top = weights / self.chances.to(weights), shares.max()
        self.places = room_for(self._top.item() * self.agents, self.agents)

    def start(self) -> None:
        pass

    def cohort(self, step: Tensor) -> Cohort:
        source = draw("cohort", 0, step)
        picks = independent_picks(self._top, self.places, source)
        members = picks.clamp(max=self.agents - 1)
        is_kept = source.bernoulli(self.chances[members] / self._top, self.places)
        return Cohort(members, self.weights[members] * ((picks < self.agents) & is_kept))


class Spells(Independent):
    """The same chances, but in spells: each agent keeps its last state with the chance `persistence`."""

    def __init__(self, weights: Tensor, shares: Tensor, persistence: float) -> None:
        super().__init__(weights, shares)
        self.places, self.persistence, self._present = self.agents, persistence, Table("available", 1)

    def start(self) -> None:
        self._present.write(0, draw("cohort", 0, 0).bernoulli(self.chances, self.agents))

    def cohort(self, step: Tensor) -> Cohort:
        chances = self.persistence * self._present.read(0).double() + (1 - self.persistence) * self.chances
        self._present.write(0, present := draw("cohort", 0, step).bernoulli(chances, self.agents))
        return Cohort(torch.arange(self.agents), self.weights * present)
