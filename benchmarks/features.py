"""Every built-in part against a plain job, so that a slow one stands out."""

from functools import cache, partial

from benchmarks.report import Cases, Options, Row, versus
from benchmarks.timing import Speed, job, speed
from fedsgd.cli.build import built_in
from fedsgd.parts import LINKS

_LINEAR = "--data SyntheticLinear --data.features 20 --data.rows 50"
_AGENTS = "--data.agents 50 --steps 10000"
_ROUNDS = "--cooperation.local_steps 5 --cooperation.participation 0.2"
_PAIRS = [[item, item + 3] for item in range(17)]
# All are logistic regression with 20 features at batch 1, in one run.
PLAIN = {
    "SGD": "--steps 1000000",
    "Federated": f"{_AGENTS} --cooperation Federated {_ROUNDS}",
    "Diffusion": f"{_AGENTS} --cooperation Diffusion",
}
# What a part needs besides its name.
FLAGS = {
    "LinearRegression": _LINEAR,
    "RobustRegression": _LINEAR,
    "SoftmaxRegression": "--data.classes 5",
    "MLP": "--model.hidden 16 --steps 100000",
    "ConvNet": "--data.features 64 --model.channels [4] --model.kernel_size 3 --steps 100",
    "Ranking": f"--data Preferences --data.pairs '{_PAIRS}' --steps 100000",
    "Markov": f"--sampler.transition '{[[0.02] * 50] * 50}'",
    "Bernoulli": "--sampler.p 0.5",
    "FullBatch": "--steps 100000",
    "ProjectedSubgradient": "--optimizer.radius 5",
    "MirrorDescent": "--optimizer.mirror entropic --optimizer.domain l1_ball",
    "StepLR": "--scheduler.step_size 100000 --scheduler.gamma 0.999",
    "CosineAnnealingLR": "--scheduler.T_max 100000",
    "FedSGD": "--cooperation.local_steps 1",
    "Channel": "--channel.drop 0.1 --channel.noise 0.001",
    "Krum": "--fusion.faulty 2",
    "TrimmedMean": "--fusion.faulty 2",
}
# Another name for Federated, and a method without steps, which the group `studies` times.
_LEFT_OUT = ("FedAvg", "LeastSquaresFusion")
# torch's own are many, so one stands for each family.
_OF_TORCH = {
    "optimizer": ("SGD", "Adam", "RMSprop", "Adagrad", "Adadelta", "Rprop"),
    "scheduler": ("StepLR", "CosineAnnealingLR"),
}
VARIANTS = {
    "SGD": {
        "MiniBatch of 32": "--sampler.batch_size 32 --steps 100000",
        "SGD with momentum": "--optimizer SGD --optimizer.momentum 0.9",
        "MirrorDescent, lq": "--optimizer MirrorDescent --optimizer.mirror lq --steps 100000",
        "an ℓ₁ ball": "--optimizer ProjectedSubgradient --optimizer.domain l1_ball --steps 100000",
    },
    "Diffusion": {
        "TopK on a graph": "--compression TopK",
        "Channel on a graph": f"--channel Channel {FLAGS['Channel']}",
        "Median on a graph": "--fusion Median",
    },
}


def rows() -> dict[str, tuple[str, str]]:
    """By name, the plain job and the flags that change it."""
    found = {}
    federated = built_in("cooperation")["Federated"]
    for kind in ("model", "sampler", "optimizer", "scheduler", "cooperation", *LINKS):
        for name, cls in built_in(kind).items():
            if name in _LEFT_OUT or (cls.__module__.startswith("torch") and name not in _OF_TORCH[kind]):
                continue
            shared = f"{_AGENTS} {_ROUNDS * issubclass(cls, federated)}" * (kind == "cooperation")
            plain = "Federated" if kind in LINKS else "SGD"
            found[f"{kind} {name}"] = plain, f"{shared} --{kind} {name} {FLAGS.get(name, '')}"
    return found | {name: (plain, x) for plain, named in VARIANTS.items() for name, x in named.items()}


@cache
def _plain(name: str, seconds: float) -> Speed:
    return speed(job(PLAIN[name]), seconds)


def _compare(plain: str, flags: str, seconds: float) -> Row:
    found = speed(job(f"{PLAIN[plain]} {flags}"), seconds)
    engine = found.summary["engine"]
    row = versus(f"plain {plain}", _plain(plain, seconds).ns, found.ns) | found.compiling()
    return row if engine == "fused" else row | {"note": engine}


def features(options: Options) -> Cases:
    return {name: partial(_compare, *row, options.seconds) for name, row in rows().items()}
