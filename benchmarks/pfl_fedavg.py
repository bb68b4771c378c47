"""The `fedavg` workload in pfl. It needs no fedsgd, so that it can run in an interpreter of its own.

python -m benchmarks.pfl_fedavg ROUNDS    # prints the seconds and the last squared distance
"""

import json
import sys
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.problems import table

SIZES = {"agents": 1000, "rows": 50, "features": 20, "cohort": 100, "local_steps": 10}


class Logistic(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(SIZES["features"]))

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        return torch.nn.functional.softplus(-labels * (features @ self.weight)).mean()

    def metrics(self, *batch: Tensor, **settings: Any) -> dict[str, Any]:
        return {}


def federated_averaging(rounds: int) -> tuple[float, float]:
    """In float32, to which pfl turns its data."""
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.data import FederatedDataset, get_user_sampler
    from pfl.data.dataset import Dataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.model.pytorch import PyTorchModel

    *arrays, truth = table(SIZES["agents"], SIZES["rows"], SIZES["features"])
    features, labels = (torch.from_numpy(array).float() for array in arrays)
    generator, module = np.random.default_rng(0), Logistic()

    def rows_of(agent: int) -> Dataset:  # pfl takes an agent's rows in order, so they are drawn here.
        rows = torch.from_numpy(generator.integers(SIZES["rows"], size=SIZES["local_steps"]))
        return Dataset((features[agent, rows], labels[agent, rows]))

    agents = FederatedDataset(rows_of, get_user_sampler("random", list(range(SIZES["agents"]))))
    model = PyTorchModel(
        module,
        local_optimizer_create=lambda params, lr: torch.optim.SGD(params, lr, weight_decay=0.01),
        central_optimizer=torch.optim.SGD(module.parameters(), lr=1.0),
    )
    started = time.perf_counter()
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, rounds + 1, SIZES["cohort"], val_cohort_size=0),
        SimulatedBackend(agents, agents),
        model,
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=0.01, local_batch_size=1),
        NNEvalHyperParams(local_batch_size=None),
        send_metrics_to_platform=False,
    )
    return time.perf_counter() - started, float(((module.weight.detach().numpy() - truth) ** 2).sum())


if __name__ == "__main__":
    federated_averaging(1)  # To warm up.
    print(json.dumps(federated_averaging(int(sys.argv[1]))))
