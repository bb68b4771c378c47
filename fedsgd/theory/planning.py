"""The step size and the number of steps that the predictions need to reach a target error."""

import math
from contextlib import suppress

import numpy as np

from fedsgd.theory.bounds import Plan
from fedsgd.theory.lms import LMS
from fedsgd.theory.network.prediction import NetworkPrediction
from fedsgd.theory.outlook import Outlook
from fedsgd.theory.scheme import NoTheory

_GRID = 200
_NETWORK_TRIALS = 12
_MOST_STEPS = 10**15


def _rounded_down(lr: float) -> float:
    unit = 10.0 ** (math.floor(math.log10(lr)) - 1)
    return float(f"{lr // unit * unit:.2g}")


def _network_step_size(outlook: Outlook, target: float, metric: str) -> float:
    """Each trial is costly, so it takes few, and may end well below the largest that would do."""
    lr = 0.5 / outlook.curvature_range()[1]
    for _ in range(_NETWORK_TRIALS):
        lr, excess = _rounded_down(lr), 16.0
        with suppress(NoTheory):
            if (excess := getattr(outlook.steady_state(lr), metric) / (target / 2)) <= 1:
                return lr
        lr *= float(np.clip(excess**-0.5, 0.02, 0.6))
    raise NoTheory(f"no step was found that leaves {metric} below half the target")


def _step_size(outlook: Outlook, target: float, metric: str) -> float:
    """About the largest one that is worth taking, and whose steady error is at most half the target."""
    predictor = outlook.predictor()
    if isinstance(predictor, NetworkPrediction):
        return _network_step_size(outlook, target, metric)
    # Past half its stability limit, LMS gets both slower and noisier.
    lr = first = predictor.stability_limit / 2 if isinstance(predictor, LMS) else predictor.largest_lr
    while (steady := getattr(outlook.steady_state(lr), metric)) > target / 2:
        # The error falls at least as fast as lr, and at most as its square, so this never overshoots far.
        lr *= min(0.99, math.sqrt(target / 2 / steady))
        if (
            lr < first / _MOST_STEPS
            or getattr(outlook.steady_state(first / _MOST_STEPS), metric) > target / 2
        ):
            raise NoTheory(f"even tiny steps leave {metric} above half the target")
    return _rounded_down(lr)


def _steps_needed(outlook: Outlook, lr: float, target: float, metric: str) -> int:
    def first_below(horizon: int) -> int | None:
        steps = np.arange(_GRID + 1) * math.ceil(horizon / _GRID)
        above = np.flatnonzero(outlook.curve(lr, steps)[metric].to_numpy() > target)
        return 0 if not len(above) else None if above[-1] == _GRID else int(steps[above[-1] + 1])

    horizon = max(_GRID, int(1 / (lr * outlook.pooling.speed * outlook.curvature_range()[0])))
    while horizon < _MOST_STEPS:
        if (rough := first_below(horizon)) is not None:
            return rough and (first_below(rough) or rough)
        horizon *= 8
    raise NoTheory(f"it would take over {_MOST_STEPS:.0e} steps")


def predicted_plan(outlook: Outlook, target: float, metric: str) -> Plan:
    lr = _step_size(outlook, target, metric)
    # The way there can be followed only at smaller steps than the steady state can.
    for _ in range(5):
        with suppress(NoTheory):
            return Plan(lr, _steps_needed(outlook, lr, target, metric))
        lr /= 2
    return Plan(lr, _steps_needed(outlook, lr, target, metric))
