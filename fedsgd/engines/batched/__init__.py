"""The batched engine: the traced step as real torch operations, on all runs and agents at once."""

from fedsgd.engines.batched.kernel import Kernel
from fedsgd.engines.batched.recorder import WholeRecorder
from fedsgd.engines.ir import Graph
from fedsgd.engines.traced import TracedEngine


class BatchedEngine(TracedEngine):
    name = "batched"
    recorder = WholeRecorder

    def _compile(self, graph: Graph) -> None:
        self.kernel = Kernel(graph, self.memory)
