"""Picks the predictions and the bounds that hold for one problem, sampler and cooperation."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import torch

from fedsgd.data import Endless, Rows
from fedsgd.objective import Risk
from fedsgd.sparse import SparseRows, dense
from fedsgd.theory.approximation import Approximation
from fedsgd.theory.bounds import Constants
from fedsgd.theory.constants import row_constants
from fedsgd.theory.forms import linear_form, probes, squares
from fedsgd.theory.landscape import require_affordable
from fedsgd.theory.lms import LMS
from fedsgd.theory.network.agent_risks import GaussianAgents, RowAgents
from fedsgd.theory.network.prediction import NetworkPrediction, require_small
from fedsgd.theory.network.recursions import Recursion
from fedsgd.theory.newton import Curvature
from fedsgd.theory.optimum import Optimum, has_pieces
from fedsgd.theory.problem import Problem
from fedsgd.theory.scheme import NoTheory, Pooling, Sampling, probing, step_constants
from fedsgd.theory.small_step import SteadyState

#: Multiplications for one matrix, which keeps the theory of a training to a second or two.
WORK = 1e10
_DENSE_COPY = 2**24  # The most values for which sparse rows are made dense, as the predictions need them.


def _once[T](function: Callable[[], T]) -> Callable[[], T]:
    """Remembers the result, or the reason why there is none."""

    @cache
    def outcome() -> T | NoTheory:
        try:
            with probing():
                return function()
        except NoTheory as refusal:
            return refusal

    def recalled() -> T:
        if isinstance(found := outcome(), NoTheory):
            raise found
        return found

    return recalled


def _few_rows(problem: Problem) -> Risk:
    rows = problem.precise.examples()
    everything = Risk(problem.evaluated, rows.features, rows.targets)
    return everything.on_rows(everything.spread_rows(64)).in_float64()


def require_same_in_training(problem: Problem) -> None:
    trial, sample = problem.model.for_evaluation(torch.float64), _few_rows(problem)
    for copied, layer in zip(trial.module.modules(), problem.model.module.modules(), strict=True):
        copied.training = layer.training
    w = probes(sample, 1)[0]
    with torch.random.fork_rng(devices=[]):
        if Risk(trial, sample.features, sample.targets)(w) != sample(w):
            raise NoTheory(
                "the model behaves otherwise in training than when it is measured, as with dropout"
            )


class Outlook:
    """What the theory can say of gradient descent at a constant step, whatever its size.

    Its methods raise `NoTheory`, with the reason, where their assumptions fail.
    """

    def __init__(
        self, problem: Problem, optimum: Optimum, sampling: Sampling, pooling: Pooling, work: float = WORK
    ) -> None:
        self.problem, self.sampling, self.pooling, self._work = problem, sampling, pooling, work
        sample = _few_rows(problem)
        if has_pieces(sample):
            raise NoTheory("the loss is not smooth")
        if optimum.weights is None or optimum.risk is None:
            raise NoTheory("no single optimum is known")
        require_same_in_training(problem)
        self.optimum, self.least, self.start = optimum.weights, optimum.risk, problem.start.double()
        self._lms = self._as_lms(sample)
        self._risk = cache(self._on_all_rows)
        self._residual = cache(
            lambda: Curvature(problem.risk.in_float64(), self.optimum).gradient.norm().item()
        )
        self.row_constants, self.predictor = _once(self._row_constants), _once(self._predictor)

    def _on_all_rows(self) -> Risk:
        source = self.problem.precise
        if isinstance(source, Endless) and source.least_stand_in() * source.normals > self._work / 500:
            raise NoTheory("a sample of the endless data that is large enough would take too long")
        rows = self.problem.rows
        if isinstance(rows.features, SparseRows) and rows.features.numel() > _DENSE_COPY:
            raise NoTheory(
                "it needs dense rows, and {:,} of {:,} features are too many".format(*rows.features.shape)
            )
        return self.problem.risk_on(replace(rows, features=dense(rows.features))).in_float64()

    def _as_lms(self, sample: Risk) -> LMS | None:
        law, pooling = self.problem.gaussian, self.pooling
        if law is None:
            return None
        # Gaussian features are unbounded, so the model must be linear far out too.
        far = Risk(sample.model, 1e3 * sample.features, 1e3 * sample.targets)
        form = squares(sample, linear_form(sample))
        if form is None or squares(far, linear_form(far)) is None:
            return None
        return LMS(
            law.colour,
            law.truths[:1] if self.problem.precise.alike else law.truths,  # type: ignore[union-attr]
            law.noise_variance,
            int(self.sampling.batch_size),
            self.sampling.p,
            l2=sample.model.l2,
            bias=form.bias,
            agent_weights=self.problem.weights,
            alone=pooling.alone,
            scale=form.scale,
        )

    def _row_constants(self) -> Constants:
        if self._lms:
            return self._lms.row_constants
        risk = self._risk()
        width = risk.features[0].numel()
        if (risk.rows + 10 * width) * width**2 > self._work:
            raise NoTheory(f"the constants of {risk.rows:,} rows of {width:,} features would take too long")
        if (form := linear_form(risk)) is None:
            raise NoTheory("constants that hold at every w are known only for linear models")
        return row_constants(risk, form, self.optimum, rows_are_all=isinstance(self.problem.precise, Rows))

    def constants(self) -> Constants:
        """With the noise of a whole step."""
        source, pooling = self.problem.precise, self.pooling
        if self.sampling.chains or pooling.walk:
            raise NoTheory("the bounds need independent samples, and these follow a Markov chain")
        if pooling.network:
            raise NoTheory("the bounds cover no network")
        if not pooling.is_direct:
            raise NoTheory("the bounds cover no local steps, partial participation or server_lr")
        are_alike = source.agents == 1 or getattr(source, "alike", False)
        weights = self.problem.weights.numpy()
        return step_constants(self.row_constants(), self.sampling, weights, are_alike, pooling.alone)

    def _on_network(self, recursion: Recursion) -> NetworkPrediction:
        if self.sampling.chains:
            raise NoTheory("on a network it needs independent samples, and these follow a Markov chain")
        # Each step size is solved anew, and a plan tries several.
        size, work = len(self.optimum), min(self._work, 2 * WORK)
        require_small(recursion, *((size, 1) if self._lms else (1, size)), work)
        if self._lms:
            return NetworkPrediction(GaussianAgents(self._lms), recursion, True, work)
        risk, sizes = self._risk(), self.problem.rows.sizes
        risks = RowAgents(risk, self.optimum, sizes, len(recursion.law), self.sampling, work)
        return NetworkPrediction(risks, recursion, isinstance(self.problem.precise, Rows), work)

    def _predictor(self) -> LMS | Approximation | NetworkPrediction:
        if self.pooling.network:
            return self._on_network(self.pooling.network)
        if self._lms and self.pooling.is_direct:
            return self._lms
        require_affordable(len(self.optimum), self._work)
        risk, sizes, weights = self._risk(), self.problem.rows.sizes, self.problem.weights
        return Approximation(risk, self.optimum, sizes, weights, self.sampling, self.pooling, self._work)

    @property
    def initial_msd(self) -> float:
        return (self.start - self.optimum).square().sum().item()

    def kind(self, lr: float) -> str:
        """Whether the steady state is exact or approximate."""
        predictor = self.predictor()
        return predictor.kind_at(lr) if isinstance(predictor, NetworkPrediction) else predictor.kind

    def steady_state(self, lr: float) -> SteadyState:
        return self.predictor().steady_state(lr)

    def curve(self, lr: float, steps: np.ndarray) -> pd.DataFrame:
        return self.predictor().curve(lr, steps, self.start)

    def _bounding(self, lr: float) -> Constants:
        if lr >= (constants := self.constants()).safe_step_limit:
            raise NoTheory(f"lr is {lr:g}, and the bounds hold only below {constants.safe_step_limit:.3g}")
        return constants

    def steady_bounds(self, lr: float) -> SteadyState:
        constants = self._bounding(lr)
        return SteadyState(constants.steady_msd_bound(lr), constants.steady_excess_risk_bound(lr))

    def bounds(self, lr: float, steps: np.ndarray) -> pd.DataFrame:
        constants, initial = self._bounding(lr), self.initial_msd
        return pd.DataFrame(
            {
                "step": steps,
                "msd": constants.msd_bound(lr, initial, steps),
                "excess_risk": constants.excess_risk_bound(lr, initial, steps),
                "regret": constants.regret_bound(lr, initial, steps),
            }
        )

    def curvature_range(self) -> tuple[float, float]:
        """The extreme eigenvalues of the Hessian at the optimum, or else limits on them."""
        with suppress(NoTheory):
            if isinstance(predictor := self.predictor(), Approximation):
                return predictor.landscape.curvatures[0].item(), predictor.landscape.curvatures[-1].item()
            if isinstance(predictor, NetworkPrediction):
                return float(predictor.curvatures.min()), float(predictor.curvatures.max())
        return self.row_constants().nu, self.row_constants().delta

    def resolution(self, lr: float, steady_msd: float) -> SteadyState:
        """The least errors that rounding, in training and in the reference optimum, lets a run show."""
        (least, greatest), risk = self.curvature_range(), self.problem.risk
        grain = 10 * torch.finfo(self.problem.dtype).eps * self.optimum.norm().item()
        shrink = float(np.clip(lr * least, 1e-100, 1))
        # Noise keeps the weights moving. Without it they stall, once a step is under their last digit.
        rounding = grain**2 / shrink if steady_msd > grain**2 / shrink else (grain / shrink) ** 2
        msd = rounding + (10 * self._residual() / least) ** 2
        return SteadyState(msd, greatest / 2 * msd + 30 * torch.finfo(risk.model.dtype).eps * abs(self.least))
