"""What the engines share, and the eager one."""

from collections.abc import Callable

import torch

from fedsgd.engines.primitives import Machine, Memory, running_on
from fedsgd.engines.randomness import Draw

Program = Callable[[], None]


class Engine:
    """Calls a program once for each run. All that a program takes and gives lies in tables."""

    name: str
    #: Where the step runs: "cpu" or "cuda".
    device = "cpu"

    def __init__(self, program: Program, runs: int, seed: int) -> None:
        self.program, self.runs, self.seed = program, runs, seed
        self.memory = Memory(runs)

    def __call__(self) -> None:
        raise NotImplementedError


class EagerEngine(Engine):
    """Runs the user's real objects in Python."""

    name = "eager"

    def __init__(self, program: Program, runs: int, seed: int) -> None:
        super().__init__(program, runs, seed)
        self.seed_generators(0)

    def seed_generators(self, first_run: int) -> None:
        """Dropout and torch.randn use torch's global generator. Each run has its own state for it."""
        seeds = (int(Draw(self.seed).at("torch", first_run + run).words()) for run in range(self.runs))
        self.generator_states = [torch.Generator().manual_seed(value).get_state() for value in seeds]

    def __call__(self) -> None:
        with torch.random.fork_rng(devices=[]):
            for run, state in enumerate(self.generator_states):
                torch.set_rng_state(state)
                with running_on(Machine(self.memory, self.seed, run)):
                    self.program()
                self.generator_states[run] = torch.get_rng_state()
