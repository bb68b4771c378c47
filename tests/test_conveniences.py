"""Parts that are used twice, files that exist, agents' names, and what a notebook shows."""

import itertools
import sys
from pathlib import Path
from types import SimpleNamespace

import lightning
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same_weights, train

import fedsgd
from fedsgd.cli.main import main
from fedsgd.cooperation import Centralized, Diffusion, Federated
from fedsgd.datamodules import Arrays, SyntheticLinear, Table
from fedsgd.links import Channel, SignFlip, TopK
from fedsgd.models import LinearRegression
from fedsgd.optim import GradientDescent
from fedsgd.ranks import Ranks
from fedsgd.samplers import Bernoulli, MiniBatch, Sampler
from fedsgd.training import study_run
from fedsgd.training.study import Cell, Study

STORED = Path(__file__).parent / "stored"
QUICK = {"engine": "eager", "steps": 4, "optimizer": GradientDescent(lr=0.05)}


class Wandering(Sampler):
    def __init__(self, stride=1):
        self.stride, self.position, self.seen = stride, 0, []
        self.random, self.total = np.random.default_rng(0), torch.zeros((), dtype=torch.int64)

    def advance(self, state, rows, draw):
        self.position += self.stride
        self.total += int(self.random.integers(5))
        self.seen.append(self.position)
        return state, ((self.position + len(self.seen) + self.total) % rows).view(1)


class Fading(Centralized):
    rounds = 0

    def step(self, w, state):
        self.rounds += 1
        return w + (super().step(w, state)[0] - w) / self.rounds, state


class Growing(SignFlip):
    calls = 0

    def forge(self, messages, honest, draw):
        self.calls += 1
        return messages * self.calls


@pytest.mark.parametrize(
    "parts",
    [
        {"sampler": Wandering()},
        {"sampler": Bernoulli(0.9, source=Wandering())},
        {"cooperation": Fading()},
        {"attack": Growing(1)},
    ],
    ids=["sampler", "source", "cooperation", "link"],
)
def test_a_part_with_state_on_self_gives_the_same_result_twice(parts):
    assert_same_weights(train(**QUICK, **parts), train(**QUICK, **parts))


def test_a_part_shows_its_state_after_training_and_keeps_what_is_set_then():
    train(**QUICK, sampler=(sampler := Wandering()))
    assert (sampler.position, sampler.seen) == (12, [*range(1, 13)])
    sampler.stride = 2
    assert_same_weights(train(**QUICK, sampler=sampler), train(**QUICK, sampler=Wandering(2)))


def test_asking_for_the_result_midway_does_not_move_a_sampler_on():
    class Peek(lightning.Callback):
        def on_train_batch_end(self, trainer, experiment, *_):
            experiment.result()

    peeked = train(**QUICK, sampler=Wandering(), callbacks=[Peek()])
    assert_same_weights(peeked, train(**QUICK, sampler=Wandering()))


def test_a_part_starts_afresh_after_a_failure():
    with pytest.raises(fedsgd.DivergenceError):
        train(**QUICK | {"optimizer": GradientDescent(lr=1e9)}, cooperation=(cooperation := Fading()))
    assert_same_weights(train(**QUICK, cooperation=cooperation), train(**QUICK, cooperation=Fading()))


def test_a_part_starts_afresh_under_a_plain_trainer():
    def fit(cooperation, **changes):
        experiment = fedsgd.Experiment(LinearRegression(), cooperation=cooperation, **QUICK | changes)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
        trainer.fit(experiment, SyntheticLinear(3))
        return experiment.result()

    first = fit(cooperation := Fading())
    assert cooperation.rounds == 4
    assert_same_weights(fit(cooperation), first)
    with pytest.raises(fedsgd.DivergenceError):
        fit(cooperation, optimizer=GradientDescent(lr=1e9))
    assert_same_weights(fit(cooperation), first)


@pytest.mark.parametrize("state", [itertools.count(), torch.zeros(2**19)], ids=["iterator", "large"])
def test_state_that_cannot_be_put_back_is_refused(state):
    class Ticking(MiniBatch):
        def advance(self, state, rows, draw):
            self.ticks.add_(1) if torch.is_tensor(self.ticks) else next(self.ticks)
            return super().advance(state, rows, draw)

    (sampler := Ticking()).ticks = state
    train(**QUICK, sampler=sampler)
    with pytest.raises(fedsgd.SettingError, match=r"sampler\.ticks.*new Ticking"):
        train(**QUICK, sampler=sampler)


@pytest.mark.parametrize("flags", [[], ["--out", "comparison.png"], ["--out", "comparison"]])
def test_plot_replaces_no_file(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    Path("comparison.png").write_text("mine")
    with pytest.raises(SystemExit, match=r"comparison\.png exists"):
        main(["plot", str(next(STORED.glob("*/study"))), *flags])
    assert Path("comparison.png").read_text() == "mine"


def test_agents_names_are_text_in_the_folder_and_come_back_as_they_were(tmp_path):
    names, nodes = ["007", "=1+1", "Leeds, West"], ["NA", "-x", "1e3"]
    table = pd.DataFrame(
        {"site": ["Leeds, West", "=1+1", "007", "007"], "x": [1, 2, 4, 3], "y": [2, 1, 0.5, 3]}
    )
    data, graph = Table(table, agent_column="site"), nx.path_graph(nodes)
    result = train(data=data, cooperation=Diffusion(graph), out=tmp_path, **QUICK)
    assert result.agents[["name", "rows"]].values.tolist() == [*map(list, zip(names, [2, 1, 1], strict=True))]
    assert sorted(result.agents["node"]) == sorted(nodes)
    assert ",'=1+1," in (tmp_path / "agents.csv").read_text()
    pd.testing.assert_frame_equal(fedsgd.load(tmp_path).agents, result.agents)


def test_files_and_ids_name_the_agents(tmp_path):
    for site in ("north", "south"):
        (tmp_path / site).mkdir()
        (tmp_path / site / "rows.csv").write_text("x,y\n1,2\n3,5\n")
    assert Table(tmp_path / "*" / "rows.csv").source().agent_names == ["north/rows.csv", "south/rows.csv"]
    assert Table(tmp_path / "north" / "rows.csv", agents=2).source().agent_names is None
    assert Arrays(np.eye(2), [1, 2], agent_ids=["b", "a"]).source().agent_names == ["a", "b"]
    assert Arrays(np.eye(2), [1, 2], agent_ids=[1, 0]).source().agent_names is None


def test_a_notebook_shows_the_summary_once_in_each_cell(monkeypatch, capsys):
    shell = SimpleNamespace(execution_count=1)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    result = train(**QUICK, verbose=True)
    for _ in range(2):
        result._ipython_display_()
        assert capsys.readouterr().out.count(repr(result)) == 1
        shell.execution_count += 1


@pytest.mark.parametrize(
    ("part", "text"),
    [
        (Federated(5, participation=0.5), "Federated(local_steps=5, participation=0.5)"),
        (Bernoulli(0.3, source=MiniBatch(8)), "Bernoulli(p=0.3, source=MiniBatch(batch_size=8))"),
        (Channel(drop=0.1), "Channel(drop=0.1)"),
        (TopK(2), "TopK(k=2)"),
        (Wandering(3), "Wandering(stride=3)"),
        (SyntheticLinear(3, agents=4), "SyntheticLinear(features=3, agents=4)"),
        (Arrays(np.eye(2), [1, 2]), "Arrays(features=<ndarray of shape (2, 2)>, targets=[1, 2])"),
    ],
)
def test_a_part_shows_the_arguments_that_it_was_given(part, text):
    assert repr(part) == str(part) == text


def test_processes_do_not_share_out_a_sweep_whose_parts_differ():
    class AfterOthers(Ranks):
        def gather(self, value):
            heard.append(value)
            return heard

    def align(local_steps):
        arguments = {"model": LinearRegression(), "data": SyntheticLinear(2), **QUICK}
        cell = Cell({}, arguments | {"cooperation": Federated(local_steps)})
        study_run._Work(Study([cell]), False, {}).align(AfterOthers())

    heard = []
    align(2)
    align(2)
    with pytest.raises(fedsgd.SettingError, match=r"cooperation\.local_steps of cell 1 was 2, and is now 3"):
        align(3)
