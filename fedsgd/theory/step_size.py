"""A safe step size for a problem, from its curvature and its gradients at the starting point."""

import math
import statistics

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedsgd.engines import trees
from fedsgd.errors import SettingError
from fedsgd.objective import Risk, join
from fedsgd.theory.newton import Curvature

_TRIAL_BATCHES, _LARGEST_TRIAL_BATCH = 4, 64


@torch.no_grad()
def _is_normalised_away(batch: Risk, w: Tensor) -> Tensor:
    """For each weight, whether the outputs ignore the size of its tensor, as before a BatchNorm."""

    def output(point: Tensor) -> Tensor:
        torch.default_generator.manual_seed(0)
        return join(list(trees.flatten(batch.output(point)).values()))

    owners = torch.repeat_interleave(torch.tensor([shape.numel() for shape in batch.model.shapes]))
    before = output(w)
    verdicts = []
    for place in range(len(batch.model.shapes)):
        # At two large sizes, where the eps of the normalisation has no say.
        larger, largest = (output(torch.where(owners == place, factor * w, w)) for factor in (8, 16))
        verdicts.append(bool(w[owners == place].any() and (largest - larger).norm() < 1e-3 * before.norm()))
    return torch.tensor(verdicts)[owners]


def batch_curvature(risk: Risk, w: Tensor, batch_size: float, *, pooled: bool, normalised: bool) -> float:
    """The largest curvature on a few batches. It serves a neural network, for which all rows cost too much.

    Unless the rows are `pooled`, a batch holds neighbouring ones, as an agent's does. If layers are
    `normalised`, the weights before them do not count: a long step makes them grow, which flattens the loss.
    """
    size = int(min(batch_size, _LARGEST_TRIAL_BATCH, risk.rows))
    offsets = torch.arange(size) * (risk.rows // size if pooled else 1)
    sample = risk.spread_rows(4096)
    longest = sample[risk.features[sample].flatten(1).double().norm(dim=1).argmax()]
    firsts = [longest, *risk.spread_rows(_TRIAL_BATCHES)[:-1]]
    # Only the plain form of attention can be differentiated twice.
    with torch.random.fork_rng(devices=[]), sdpa_kernel(SDPBackend.MATH):
        torch.default_generator.manual_seed(0)
        batches = [risk.on_rows((first + offsets) % risk.rows) for first in firsts]
        is_held = _is_normalised_away(batches[0], w) if normalised else torch.tensor(False)

        def largest(batch: Risk) -> float:
            return Curvature(lambda x: batch(torch.where(is_held, w, x)), w).largest_eigenvalue()

        try:
            return max(map(largest, batches))
        except RuntimeError as error:
            raise SettingError(
                f"The model cannot be differentiated twice ({error!s:.100}), so give optimizer.lr"
            ) from error


def safe_step_size(
    risk: Risk,
    w: Tensor,
    *,
    samples: Risk,
    variance: float,
    worst_rows: float,
    amplification: float,
    horizon: float,
    reach: float,
) -> float:
    """The smaller of a step that is stable, and one that balances progress against noise.

    The stable one is 1/(2·amplification·L), where L runs from the risk's curvature to the steepest
    single row's as `worst_rows` goes from 0 to 1. The balanced one is distance/(noise·√horizon).
    The noise is `variance` times that of one of the `samples`, and for a loss with no curvature
    the gradient counts too.
    The distance to go is estimated from the slope, and is at most `reach`.
    """
    whole = Curvature(risk, w)
    curvature, slope = whole.largest_eigenvalue(), whole.gradient.norm().item()
    longest = risk.features.flatten(1).double().norm(dim=1).topk(min(3, risk.rows)).indices
    steepest = max(Curvature(risk.on_rows(row[None]), w).largest_eigenvalue() for row in longest)
    smoothness = curvature + worst_rows * max(0.0, steepest - curvature)

    singles = (Curvature(samples.on_rows(row[None]), w).gradient for row in samples.spread_rows(48))
    # As Python numbers: small tensors among the large ones would stop the allocator from reusing those.
    row_noise = statistics.fmean((single - whole.gradient).square().sum().item() for single in singles)
    is_kinked = curvature <= 1.001 * risk.model.l2
    noise = math.sqrt(variance * row_noise + is_kinked * slope**2)
    distance = min(reach, 2 * abs(whole.value) / slope) if slope else reach

    stable = 1 / (2 * amplification * smoothness) if smoothness else math.inf
    balanced = distance / (noise * math.sqrt(horizon)) if noise and distance else math.inf
    if noise and not is_kinked and horizon > 1:
        # Where there is little to gain, the noise's floor must still stay well below that.
        balanced = min(balanced, max(slope**2 / (2 * noise**2), 1 / horizon) / curvature)
    step = min(stable, balanced)
    if not 0 < step < math.inf:
        raise SettingError("The problem's curvature and gradients suggest no step size; give optimizer.lr")
    return float(f"{step:.2g}")
