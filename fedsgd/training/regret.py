"""Regret: the excess risk, summed over every step and not just the logged ones."""

from scipy import sparse
from torch import Tensor

from fedsgd.chains.categorical import Categorical
from fedsgd.engines import draw, each, loop
from fedsgd.engines.primitives import machine
from fedsgd.engines.watch import Unwatched
from fedsgd.objective import Risk
from fedsgd.sparse import SparseRows
from fedsgd.training.metrics import CurveMetric

_EXACT_UP_TO = 2**15  # Rows × weights.
SAMPLED_ROWS = 16


class Regret(CurveMetric):
    """Σ J(w_i) − J° over the steps so far. The step adds it up, so `update` takes the totals as weights."""

    higher_is_better = False

    def __init__(self, excess: StepExcess) -> None:
        super().__init__()
        self.excess = excess

    def measure(self, weights: Tensor) -> Tensor:
        return weights[:, 0]


class StepExcess(Unwatched):
    """J(w) − J(best), inside the step.

    On large data, unless `in_full`, it is estimated without bias from a few fresh rows.
    """

    def __init__(self, risk: Risk, best: Tensor, *, in_full: bool) -> None:
        self._risk, self._best = risk, best.to(risk.model.dtype)
        self.is_exact = in_full or risk.rows * risk.model.size <= _EXACT_UP_TO
        self._least = risk(self._best).item()
        if not self.is_exact and risk.weights is not None:
            self._rows = Categorical(sparse.csr_array(risk.weights.double().numpy()[None]))

    def __call__(self, output: Tensor, step: Tensor) -> Tensor:
        """The mean over the models in the rows of `output`, or its value for a single one."""
        if output.dim() == 1:
            return self._of(output, 0, step)
        return each(len(output), lambda k: self._of(output[k], k, step), summed=True) / len(output)

    def _in_full(self, w: Tensor) -> Tensor:
        risk = self._risk
        if not (isinstance(risk.features, SparseRows) and machine().tracing):
            return risk(w)
        # No engine has sparse products, and a trace would hold every dense chunk at once.
        shares = risk.row_shares()

        def add(row: Tensor, total: Tensor) -> Tensor:
            return total + shares[row] * risk.on_rows(row[None]).mean_loss(w)

        return loop(risk.rows, add, risk.penalty(w))

    def _of(self, w: Tensor, model: Tensor | int, step: Tensor) -> Tensor:
        risk, w = self._risk, w.to(self._best.dtype)
        if self.is_exact:
            return self._in_full(w).double() - self._least
        source = draw("regret", model, step)
        if risk.weights is None:
            rows = source.integers(risk.rows, SAMPLED_ROWS)
        else:
            rows = each(SAMPLED_ROWS, lambda place: self._rows.sample(0, source.at(place)))
        sample = risk.on_rows(rows)
        # On the same rows, the two losses share most of their noise.
        return (sample(w) - sample(self._best)).double()
