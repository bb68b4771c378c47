"""How fast the samples of a training mix, counted in its steps."""

from collections.abc import Callable

from fedsgd.chains import Mixing, mixing_of
from fedsgd.cooperation import Cooperation, TokenWalk
from fedsgd.errors import SettingError
from fedsgd.parts import is_current
from fedsgd.samplers import Bernoulli, FullBatch, MiniBatch, Sampler, Sequential
from fedsgd.theory.problem import Problem
from fedsgd.theory.scheme import NoTheory


def _of_sampler(sampler: Sampler, problem: Problem) -> Mixing:
    if type(sampler) is Bernoulli:
        return _of_sampler(sampler.inner, problem)
    if problem.process and (type(sampler) is MiniBatch or type(sampler) is Sequential):
        if problem.process.mixing is None:
            raise NoTheory("the process states no mixing time")
        return problem.process.mixing().in_batches(sampler.batch_size)
    if problem.process:  # A sampler knows how its row numbers mix, and a process ignores those.
        raise NoTheory(f"the mixing time of {type(sampler).__name__} over a process is not known")
    if type(sampler) in (MiniBatch, FullBatch):
        return Mixing.exactly_after(1)
    if is_current(sampler, "mixing", after=("advance", "estimate")) and (mixing := sampler.mixing()):
        return mixing
    raise NoTheory(f"{type(sampler).__name__} states no mixing time")


def mixing(
    sampler: Sampler, cooperation: Cooperation, problem: Problem, of_walk: Callable[..., Mixing] = mixing_of
) -> Mixing:
    """Raises `NoTheory` where it is not known."""
    try:
        found = _of_sampler(sampler, problem)
        if isinstance(cooperation, TokenWalk) and cooperation.agents > 1:
            if not is_current(cooperation, "step", after=("hop",)):
                raise NoTheory(f"{type(cooperation).__name__} does not take one hop a step")
            if found.time(0) > 1:
                raise NoTheory("the mixing time of a token over dependent samples is not known")
            found = of_walk(cooperation.chain)
    except SettingError as error:
        raise NoTheory(f"the mixing time cannot be worked out ({error})") from error
    if not (found.times[found.distances < 1] < 1e300).any():
        raise NoTheory("the chain is periodic, or mixes too slowly to tell")
    return found
