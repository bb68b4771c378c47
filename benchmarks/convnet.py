"""Times a federated ConvNet beside a plain PyTorch loop over the agents, on the same device."""

import copy
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

import fedsgd
from fedsgd.cooperation import Federated
from fedsgd.datamodules import Arrays
from fedsgd.models import ConvNet
from fedsgd.optim import GradientDescent
from fedsgd.samplers import MiniBatch
from fedsgd.training.result import Result

AGENTS, ROWS, SIDE, CLASSES = 100, 200, 28, 10
BATCH, LOCAL_STEPS, LR = 32, 5, 0.01
# On a GPU fedsgd takes this many times the rounds, so that the start of its libraries counts for little.
GPU_LENGTH = 100


def problem(agents: int = AGENTS, rows: int = ROWS, side: int = SIDE) -> tuple[nn.Module, Tensor, Tensor]:
    """The model, and each agent's flat images and labels."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        images = torch.randn(agents, rows, side**2)
        labels = torch.arange(agents * rows).remainder(CLASSES).view(agents, rows)
        model = ConvNet(features=side**2, classes=min(CLASSES, labels.numel()))
        return model, images + torch.randn(CLASSES, side**2)[labels], labels


def plain_rounds(model: nn.Module, images: Tensor, labels: Tensor, rounds: int) -> nn.Module:
    """FedAvg on a copy of the model, where the data lies, with no DataLoader and no waiting for a value."""
    model = copy.deepcopy(model).to(images.device)
    weights, (agents, rows) = list(model.parameters()), labels.shape
    optimizer = torch.optim.SGD(weights, lr=LR)
    for _ in range(rounds):
        server = [weight.detach().clone() for weight in weights]
        totals = [torch.zeros_like(weight) for weight in weights]
        picks = torch.randint(rows, (agents, LOCAL_STEPS, BATCH), device=images.device)
        for agent in range(agents):
            for batch in picks[agent]:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images[agent, batch]), labels[agent, batch]).backward()
                optimizer.step()
            with torch.no_grad():
                for total, weight, start in zip(totals, weights, server, strict=True):
                    total += weight
                    weight.copy_(start)
        with torch.no_grad():
            for weight, total in zip(weights, totals, strict=True):
                weight.copy_(total / agents)
    return model


def trained(model: nn.Module, images: Tensor, labels: Tensor, rounds: int, device: str) -> Result:
    return fedsgd.train(
        copy.deepcopy(model),
        Arrays(images.flatten(0, 1), labels.flatten(), agents=len(labels), partition="contiguous"),
        sampler=MiniBatch(BATCH),
        optimizer=GradientDescent(lr=LR),
        cooperation=Federated(LOCAL_STEPS),
        steps=rounds,
        points=1,
        device=device,
        metrics=[],
        verbose=False,
    )


def compare(seconds: float, device: str) -> dict[str, Any]:
    """Nanoseconds an update. The plain loop runs for about `seconds`, with torch's default settings."""
    model, images, labels = problem()
    on_device = images.to(device), labels.to(device)

    def seconds_a_round(rounds: int) -> float:
        started = time.perf_counter()
        parameters_to_vector(plain_rounds(model, *on_device, rounds).parameters()).sum().item()
        return (time.perf_counter() - started) / rounds

    plain_rounds(model, on_device[0][:2], on_device[1][:2], 1)  # The libraries start up.
    trial = seconds_a_round(1)
    rounds = max(1, round(seconds / trial))
    baseline = min(trial, seconds_a_round(rounds)) / (AGENTS * LOCAL_STEPS) * 1e9
    summary = trained(model, images, labels, rounds * (GPU_LENGTH if device == "cuda" else 1), device).summary
    nanoseconds = summary["seconds"]["train"] / summary["updates"] * 1e9
    return {
        "workload": "convnet",
        "baseline ns": baseline,
        "fedsgd ns": nanoseconds,
        "ratio": baseline / nanoseconds,
    }
