"""The base of the methods in which every agent keeps a model and mixes it with its neighbours'."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fedsgd import checks, files, graphs
from fedsgd.cooperation.base import Usage
from fedsgd.cooperation.on_graph import OnGraph
from fedsgd.engines import each, loop
from fedsgd.errors import SettingError
from fedsgd.links import EFFECTS, Link
from fedsgd.links.fusion import one_vector
from fedsgd.samplers import Gradient


class NetworkMethod(OnGraph):
    """The base of the methods on a graph. A subclass writes `start` and `step` on agents stacked in rows.

    Args:
        rule: How the graph gives the combination matrix W. By default metropolis, or uniform if directed.
        matrix: In place of `graph` and `rule`, W itself or its file. Row k holds agent k's weights.
    """

    stacked = True
    #: What W must be. `symmetric` also means fixed in time.
    needs: Literal["stochastic", "doubly stochastic", "symmetric", "column stochastic"] = "stochastic"
    #: How many vectors of the model's size cross a link in a step. A class that writes `step` states it anew.
    vectors_sent = 1
    link_effects = EFFECTS - {"privacy"}

    def __init__(
        self,
        graph: graphs.Graphs = "ring",
        reweight: bool = True,
        *,
        rule: Literal["metropolis", "uniform", "laplacian"] | None = None,
        matrix: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(graph, reweight, **kwargs)
        self.rule = None if rule is None else checks.choice("cooperation.rule", rule, graphs.RULES)
        self._by_columns, name = self.needs == "column stochastic", "cooperation.matrix"
        self.matrix = files.existing(name, matrix) if isinstance(matrix, str | Path) else matrix
        self._given = None if matrix is None else graphs.Combination.given(name, matrix, self._by_columns)
        if self._given and (graph, rule) != ("ring", None):
            raise SettingError(f"{name} fixes the links and their weights, so it takes no graph or rule")

    def named_agents(self) -> int | None:
        return self._given.agents if self._given else super().named_agents()

    def connect(self) -> tuple[sparse.csr_array, np.ndarray]:
        self.combination = combination = self._given or graphs.Combination.by_rule(
            self.topology.phases(self.agents, self.seed), self.rule, self._by_columns
        )
        if combination.agents != self.agents:
            raise SettingError(f"cooperation.matrix has {combination.agents} rows, for {self.agents} agents")
        name, advice = type(self).__name__, "Use an undirected graph with the metropolis or laplacian rule"
        if self.needs == "symmetric" and combination.period > 1:
            raise SettingError(f"{name} can diverge on a graph that varies in time. DIGing takes one.")
        if self.needs == "symmetric" and not combination.is_symmetric:
            raise SettingError(f"{name} can diverge unless its matrix is symmetric. {advice}.")
        if self.needs == "doubly stochastic" and not combination.is_doubly_stochastic:
            raise SettingError(
                f"{name} keeps a sum over the agents, so the columns of its matrix must sum to 1 too. "
                f"{advice}, or PushSum."
            )
        return combination.links, combination.law

    def stability_limit(self) -> float:
        """lr·δ below this is stable, where δ is the largest curvature. It guides the default step size."""
        return 2.0

    def prepare(self, weights: Tensor) -> None:
        super().prepare(weights)
        self.amplification *= 2 / self.stability_limit()
        # A row for each step of the period and each listener, without the listener's own weight.
        matrices = self.combination.matrices
        heard = sparse.vstack([one - sparse.diags_array(one.diagonal()) for one in matrices], format="csr")
        bounds = torch.tensor(heard.indptr, dtype=torch.int64)
        #: Row r has the links from `starts[r]`, `lengths[r]` in all. Each has a sender and a share.
        self.starts, self.lengths = bounds[:-1], bounds.diff()
        self.senders = torch.tensor(np.pad(heard.indices, (0, 1)), dtype=torch.int64)  # Never empty.
        self.shares = torch.tensor(np.pad(heard.data, (0, 1)), dtype=weights.dtype)
        self.row_sums = torch.tensor(np.concatenate([one.sum(axis=1) for one in matrices])).to(weights)

    def attach(self, link: Link) -> None:
        super().attach(link)
        name, needs = type(self).__name__, self.needs
        if needs == "column stochastic":
            link.refuse({*EFFECTS}, f"with {name}, whose agents must receive exactly what is sent")
        if needs == "symmetric":
            link.refuse({"compression"}, f"with {name}, which it makes diverge. AugDGM takes it")
        if self.combination.period > 1:
            link.refuse(
                {"compression"}, "on a graph that varies in time, where neighbours would miss messages"
            )
        if needs != "stochastic":
            link.refuse({"fusion"}, f"with {name}, which keeps a sum over the agents. Diffusion takes it")
        if needs != "stochastic" and not self.combination.is_symmetric:
            link.refuse({"channel.drop"}, f"with {name} on a directed graph, where it would change a sum")
        link.mesh(
            fewest_heard=1 + int(self.lengths.min()),
            is_regular=0 < int(self.lengths.min()) == int(self.lengths.max()),
        )
        self._most_heard = int(self.lengths.max())

    def _links_of(self, agent: Tensor) -> Tensor:
        """The agent's row of this step's W."""
        period = self.combination.period
        return agent + ((self.learner.step - 1) % period * self.agents if period > 1 else 0)

    def _heard(self, sent: Tensor, agent: Tensor, link: Tensor, vector: int) -> tuple[Tensor, Tensor]:
        """What the agent receives on this link, and its share, which is 0 if the message is lost."""
        sender, share = self.senders[link], self.shares[link]
        if self.link.delivery < 1:
            # The two directions fail together, which keeps a symmetric W symmetric.
            pair = torch.minimum(agent, sender) * self.agents + torch.maximum(agent, sender)
            share = share * self.link.arrives(pair if self.combination.is_symmetric else link)
        return self.link.disturbed(sent[sender], link, vector), share

    def _weighted(self, sent: Tensor, own: Tensor, agent: Tensor, vector: int) -> Tensor:
        row = self._links_of(agent)

        # Differences leave equal rows exactly as they are. Rounded weights would scale them a
        # little at each step, and the methods that sum their corrections would drift.
        def add(place: Tensor, total: Tensor) -> Tensor:
            heard, share = self._heard(sent, agent, self.starts[row] + place, vector)
            return total + share * (heard - own)

        return loop(self.lengths[row], add, self.row_sums[row] * own if self._by_columns else own)

    def _fused(self, sent: Tensor, own: Tensor, agent: Tensor, vector: int) -> Tensor:
        """The link's fusion rule, on the agent's own row and those that it hears."""
        assert self.link.fusion
        row = self._links_of(agent)

        def hear(place: Tensor) -> tuple[Tensor, Tensor]:
            is_link = place < self.lengths[row]
            heard, share = self._heard(sent, agent, (self.starts[row] + place) * is_link, vector)
            return torch.where(share * is_link > 0, heard, 0), share * is_link

        rows, shares = each(max(1, self._most_heard), hear)
        # An agent that W gives no weight of its own is present all the same.
        own_share = (1 - shares.sum(0, keepdim=True)).clamp(min=torch.finfo(shares.dtype).tiny)
        return one_vector(self.link.fusion.fuse, torch.cat([own[None], rows]), torch.cat([own_share, shares]))

    def mix(self, rows: Tensor) -> Tensor:
        """W·rows with this step's W and over the links, at a cost in proportion to the edges."""
        if not self.link.effects:
            return each(self.agents, lambda k: self._weighted(rows, rows[k], k, 0))
        combine = self._fused if self.link.fusion else self._weighted
        return self.link.exchange(rows.reshape(self.agents, -1), combine).view(rows.shape)

    def _for_each(self, body: Callable[[Tensor], Tensor]) -> Tensor:
        rows = each(self.agents, body)
        self.learner.inspect(rows, torch.arange(self.agents))
        return rows

    def local_gradient(self, w: Tensor, agent: Tensor) -> Gradient:
        """One agent's gradient, as `gradient` and `adapt` take it."""
        return self.scaled_gradient(w, agent)

    def gradient(self, w: Tensor) -> Tensor:
        """Each agent's gradient at its own row of w, on its next batch. It is zero if none arrived."""
        return self._for_each(lambda k: self.local_gradient(w[k], k).value)

    def adapt(self, w: Tensor, at: Tensor | None = None) -> Tensor:
        """Each row of w after one update on its agent's next batch. It stays if none arrived.

        The gradients are taken `at` these rows, by default those of w.
        """
        points = w if at is None else at
        return self._for_each(lambda k: self.learner.apply(w[k], self.local_gradient(points[k], k), k))

    def apply(self, w: Tensor, directions: Tensor) -> Tensor:
        """Each row of w after its agent's optimizer has taken that row of `directions` as a gradient."""
        return self._for_each(lambda k: self.learner.apply(w[k], Gradient(directions[k]), k))

    def messages(self, steps: np.ndarray) -> np.ndarray:
        """How many times a link has been used after each of `steps`, each direction counting."""
        links = self.lengths.view(self.combination.period, -1).sum(1).numpy()
        periods, rest = np.divmod(steps, len(links))
        return periods * links.sum() + (links.cumsum() - links)[rest.astype(int)]

    def scalars_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return self.messages(steps) * self.vectors_sent * usage.weights

    def second_singular_value(self) -> float:
        return self.combination.second_singular_value
