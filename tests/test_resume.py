import errno
import multiprocessing
import os
import random
import shutil
import signal
import time
from collections import deque
from functools import partial
from pathlib import Path

import lightning
import networkx as nx
import numpy as np
import pytest
import torch
from helpers import train
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import fedsgd
from fedsgd import ResumeError, SettingError, StorageError, cooperation, links, samplers
from fedsgd.cli.main import main
from fedsgd.datamodules import Arrays, Autoregression, SyntheticClasses, SyntheticLinear
from fedsgd.engines.traced import TracedEngine
from fedsgd.models import MLP, LinearRegression
from fedsgd.optim import GradientDescent, MirrorDescent, ProjectedSubgradient
from fedsgd.training import simulation

SCHEDULERS = torch.optim.lr_scheduler


class Crash(lightning.Callback):
    """Ends the training in its n-th block, after that has been logged and before it is saved."""

    def __init__(self, block, act=None):
        self.block, self.act = block, act

    def on_train_batch_end(self, trainer, experiment, outputs, batch, index):
        if index == self.block:
            trainer.loggers[0].experiment.flush()
            (self.act or partial(divmod, 1, 0))()


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(simulation, "_BLOCK_SECONDS", 1e-9)
    monkeypatch.setattr(simulation, "_EAGER_BLOCK_UPDATES", 7)


def logged_steps(folder):
    events = (
        event for file in sorted(folder.glob("events.*")) for event in LegacyEventFileLoader(str(file)).Load()
    )
    return sorted(event.step for event in events for value in event.summary.value if value.tag == "risk")


def assert_identical(left, right):
    assert torch.equal(left.weights, right.weights)
    assert left.curves.equals(right.curves)
    torch.testing.assert_close(left.model.state_dict(), right.model.state_dict(), rtol=0, atol=0)


class Remembers(torch.optim.Optimizer):
    """All of its state is of kinds that only the eager engine can keep."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.02})
        self.random, self.calls = np.random.default_rng(0), np.zeros(1)

    def step(self):
        self.calls += 1
        for param in self.param_groups[0]["params"]:
            recent = self.state[param].setdefault("recent", deque(maxlen=3))
            recent.append(param.grad * self.random.uniform() * random.random())
            param.data -= 0.02 * sum(recent) / self.calls.item() ** 0.1


class Counts(samplers.Sampler):
    def __init__(self):
        self.calls = 0

    def advance(self, state, rows, draw):
        self.calls += 1
        return state, (self.calls % rows).view(1)


def adam():
    return partial(torch.optim.Adam, lr=0.02)


FAMILIES = {
    "federated": lambda: {
        "cooperation": cooperation.FedAdam(local_steps=2, participation=0.7, keep_state=True, staleness=2),
        "optimizer": adam(),
        "compression": links.TopK(1),
        "sampler": samplers.Shuffled(2),
    },
    "network": lambda: {
        "cooperation": cooperation.AugDGM(),
        "sampler": samplers.Bernoulli(0.5),
        "scheduler": partial(SCHEDULERS.LambdaLR, lr_lambda=lambda step: 1 / (1 + len(str(step)))),
    },
    "token": lambda: {
        "cooperation": cooperation.TokenWalk(),
        "optimizer": ProjectedSubgradient(radius=2),
        "sampler": samplers.Sticky(3),
    },
    "process": lambda: {
        "data": Autoregression(features=2),
        "optimizer": MirrorDescent(radius=3),
        "metrics": ["risk"],
    },
    "buffers": lambda: {
        "model": partial(MLP, hidden=3, batch_norm=True, dropout=0.2),
        "data": SyntheticClasses(3, agents=2, rows=8),
        "sampler": samplers.MiniBatch(4),
        "optimizer": adam(),
        "scheduler": partial(SCHEDULERS.ExponentialLR, gamma=0.9),
    },
    "python": lambda: {"cooperation": cooperation.Alone(), "optimizer": Remembers, "sampler": Counts()},
}


@pytest.mark.parametrize(
    ("family", "engine"),
    [
        *((family, "fused") for family in ("federated", "network", "token", "process")),
        *((family, "eager") for family in ("federated", "buffers", "python")),
        ("buffers", "batched"),
    ],
)
@pytest.mark.usefixtures("short_blocks")
def test_a_resumed_run_ends_bit_for_bit_like_an_unbroken_one(family, engine, tmp_path):
    def run(**more):
        random.seed(1)
        settings = {"steps": 12, "points": 4, "runs": 2, "engine": engine, "metrics": None} | FAMILIES[
            family
        ]()
        return train(**settings, **more)

    stored = {"out": tmp_path, "resume": True, "checkpoint_seconds": 0}
    with pytest.raises(ZeroDivisionError):
        run(callbacks=[Crash(4)], **stored)
    resumed = run(**stored)
    assert any(
        note.startswith("The run was resumed at step") and "step 0" not in note
        for note in resumed.summary["notes"]
    )
    assert_identical(resumed, run())
    assert logged_steps(tmp_path) == [0, 3, 6, 9, 12]


def long_run(folder=None, **more):
    settings = {"cooperation": cooperation.Federated(2, 0.7), "steps": 1_500_000, "points": 50, "runs": 2}
    return train(**settings | {"metrics": ["risk"], "out": folder, "resume": bool(folder)} | more)


def test_a_killed_run_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(simulation, "_BLOCK_SECONDS", 0.005)
    unbroken, chance = long_run(), random.Random(0)
    for _ in range(3):
        before = (tmp_path / "checkpoint.ckpt").exists() and (tmp_path / "checkpoint.ckpt").read_bytes()
        child = multiprocessing.get_context("fork").Process(
            target=long_run, args=(tmp_path,), kwargs={"checkpoint_seconds": 0}
        )
        child.start()
        while child.is_alive() and before == (latest_bytes(tmp_path) or before):
            time.sleep(0.005)
        time.sleep(chance.uniform(0, 0.05))
        child.kill()
        child.join()
    assert_identical(long_run(tmp_path), unbroken)
    assert logged_steps(tmp_path) == list(range(0, 1_500_001, 30_000))


def latest_bytes(folder):
    try:
        return (folder / "checkpoint.ckpt").read_bytes()
    except FileNotFoundError:
        return None


@pytest.mark.parametrize(
    ("number", "stop"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
@pytest.mark.usefixtures("short_blocks")
def test_a_signal_saves_the_run_and_fails(number, stop, tmp_path):
    handler = signal.getsignal(number)
    with pytest.raises(stop) as caught:
        long_run(
            tmp_path, steps=20, engine="eager", callbacks=[Crash(1, lambda: os.kill(os.getpid(), number))]
        )
    assert stop is KeyboardInterrupt or caught.value.code == 143
    assert signal.getsignal(number) is handler
    stopped = fedsgd.load(tmp_path)
    assert (stopped.is_finished, stopped.summary["steps"]) == (False, 1)
    assert_identical(long_run(tmp_path, steps=20), long_run(steps=20, engine="eager"))


def test_a_finished_run_is_extended_with_its_own_step_size(tmp_path):
    first = long_run(tmp_path, steps=100_000, points=2)
    longer = long_run(tmp_path, steps=400_000, points=2)
    assert longer.lr == first.lr != long_run(steps=400_000).lr
    assert torch.equal(
        longer.weights, long_run(steps=400_000, optimizer=GradientDescent(lr=first.lr)).weights
    )
    assert longer.curves["step"].tolist() == logged_steps(tmp_path) == [0, 50_000, 100_000, 200_000, 400_000]
    assert longer.costs["samples"].tolist() == [4 * step for step in longer.curves["step"]]
    assert fedsgd.load(tmp_path).curves.equals(longer.curves)


ROWS = np.random.default_rng(0).normal(size=(200, 4))


def edited(row, column):
    rows = ROWS.copy()
    rows[row, column] += 1e-6
    return Arrays(rows[:, :3], rows[:, 3])


def on_rows(folder, **changes):
    settings = {
        "data": Arrays(ROWS[:, :3], ROWS[:, 3]),
        "cooperation": cooperation.TokenWalk(nx.path_graph(4)),
    }
    settings |= {"optimizer": GradientDescent(lr=0.01), "steps": 4, "engine": "eager"}
    return train(**settings | changes, out=folder, resume=True)


def test_any_other_change_is_refused_by_name_and_changes_no_file(tmp_path):
    on_rows(tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    started = LinearRegression(l2=0.01, features=3)
    torch.nn.init.ones_(started.weight)
    for changes, message in [
        ({"optimizer": GradientDescent(lr=0.02)}, "optimizer.lr was 0.01, and is now 0.02"),
        ({"sampler": samplers.MiniBatch(2)}, "sampler.batch_size was 1, and is now 2"),
        ({"cooperation": cooperation.TokenWalk(nx.star_graph(3))}, "cooperation.graph has other contents"),
        ({"privacy": links.PerSample()}, "privacy was the default, and is now PerSample"),
        ({"data": edited(117, 1)}, "The data is not what it was"),
        ({"data": edited(5, 3)}, "The data is not what it was"),
        ({"model": started}, "model.features was None"),
        ({"seed": 1}, "seed was 0"),
        ({"engine": "batched"}, "engine was eager"),
        ({"steps": 3}, "It has taken 4 steps"),
    ]:
        with pytest.raises(ResumeError, match=message):
            on_rows(tmp_path, **changes)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_state_that_cannot_be_stored_is_never_silently_lost(tmp_path):
    class Hoards(samplers.MiniBatch):
        def __init__(self):
            super().__init__()
            self.seen = []

        def advance(self, state, rows, draw):
            self.seen.append(rows)
            return super().advance(state, rows, draw)

    assert "cannot be resumed" in on_rows(tmp_path, sampler=Hoards()).summary["notes"][-1]
    with pytest.raises(ResumeError, match=r"it changes sampler.seen"):
        on_rows(tmp_path, sampler=Hoards(), steps=8)


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b.replace(b"chosen_lr", b"chosen_lR")]
)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_serves(damage, tmp_path):
    on_rows(tmp_path, checkpoint_seconds=0)
    latest = tmp_path / "checkpoint.ckpt"
    latest.write_bytes(damage(latest.read_bytes()))
    with pytest.raises(StorageError, match=r"is damaged.*previous.ckpt takes its place"):
        on_rows(tmp_path, steps=9)
    latest.unlink()
    assert torch.equal(on_rows(tmp_path, steps=9).weights, on_rows(tmp_path / "anew", steps=9).weights)


def test_a_full_disk_leaves_the_checkpoint_whole(tmp_path, monkeypatch):
    on_rows(tmp_path)
    before, opened = latest_bytes(tmp_path), Path.open

    def filling(path, *args, **kwargs):
        return opened(Path("/dev/full") if path.name == "checkpoint.ckpt.partial" else path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", filling)
    with pytest.raises(StorageError, match=f"{os.strerror(errno.ENOSPC)}. The one before is whole"):
        on_rows(tmp_path, steps=8)
    assert latest_bytes(tmp_path) == before


def test_two_trainings_cannot_share_a_folder(tmp_path):
    with pytest.raises(SettingError, match="another training is writing"):
        on_rows(tmp_path, callbacks=[Crash(0, lambda: on_rows(tmp_path))])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("short_blocks")
def test_a_plain_trainer_resumes_from_ckpt_path(tmp_path):
    def fit(blocks=-1, **more):
        experiment = fedsgd.Experiment(LinearRegression(), steps=9, optimizer=adam(), points=3)
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, max_steps=blocks, **options)
        trainer.fit(experiment, SyntheticLinear(2), **more)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return experiment.result()

    assert fit(3).summary["steps"] < 9
    assert_identical(fit(ckpt_path=tmp_path / "last.ckpt"), fit())


STUDY = "train --model LinearRegression --data SyntheticLinear --sweep optimizer.lr=0.1,0.01 --engine eager"


def test_a_study_is_resumed_and_extended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(f"{STUDY} --steps 5 --out a --resume".split())
    shutil.rmtree("a/2_lr=0.01")
    with pytest.raises(SystemExit, match="seed was 0, and is now 3"):
        main(["train", "--resume", "a", "--seed", "3"])
    main(["train", "--resume", "a", "--steps", "8"])
    main(f"{STUDY} --steps 8 --out b".split())
    assert fedsgd.load("a").final.equals(fedsgd.load("b").final)


def test_a_folder_alone_imports_nothing(tmp_path):
    (tmp_path / "config.yaml").write_text("data: SyntheticLinear\nmodel: unknown.Model")
    with pytest.raises(SystemExit, match="imported only if you name it"):
        main(["train", "--resume", str(tmp_path)])


def test_a_folder_cannot_name_a_function_to_import(tmp_path):
    (tmp_path / "config.yaml").write_text("scheduler: LambdaLR\nscheduler.lr_lambda: unknown.function")
    with pytest.raises(SystemExit, match="imported only if you name it"):
        main(["train", "--resume", str(tmp_path)])


class Clipped(torch.optim.SGD):
    def __init__(self, params, most=1.0):
        super().__init__(params, lr=0.01)


def network(activation, **settings):
    torch.manual_seed(0)
    return {"model": torch.nn.Sequential(torch.nn.Linear(3, 1), activation, torch.nn.Flatten(0)), **settings}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: {"optimizer": partial(Clipped, most=x)}, "optimizer.most was 1, and is now 2"),
        (lambda x: {"scheduler": partial(SCHEDULERS.StepLR, step_size=x)}, "scheduler.step_size was 1"),
        (lambda x: network(torch.nn.Dropout(x / 10), loss=torch.nn.MSELoss()), "model.1.p was 0.1"),
        (lambda x: network(torch.nn.Tanh(), loss=torch.nn.HuberLoss(delta=x)), "loss.delta was the default"),
    ],
)
def test_arguments_that_a_part_hides_are_compared_too(make, message, tmp_path):
    on_rows(tmp_path, **make(1))
    on_rows(tmp_path, **make(1), steps=5)
    with pytest.raises(ResumeError, match=message):
        on_rows(tmp_path, **make(2), steps=6)


def test_an_optimizer_that_has_switched_its_method_is_not_reset(tmp_path):
    class Phases(Clipped):
        def __init__(self, params):
            super().__init__(params)
            self.act = self.first

        def first(self):
            self.act = super().step

        def step(self):
            self.act()

    on_rows(tmp_path, optimizer=Phases)
    with pytest.raises(ResumeError, match="during training"):
        on_rows(tmp_path, optimizer=Phases, steps=8)


def test_results_outlive_an_odd_callback_and_a_lost_checkpoint(tmp_path):
    class Best(lightning.Callback):
        def state_dict(self):
            return {"best": np.float64(1)}

    assert "is not saved" in on_rows(tmp_path, callbacks=[Best()]).summary["notes"][-1]
    on_rows(tmp_path, steps=5)
    (tmp_path / "checkpoint.ckpt").write_text("damaged")
    assert fedsgd.load(tmp_path).model.weight.any()
    for path in tmp_path.glob("*.ckpt"):
        path.unlink()
    with pytest.raises(ResumeError, match="no checkpoint"):
        on_rows(tmp_path, steps=6)


def test_a_study_that_breaks_off_says_which_cells_are_behind(tmp_path, monkeypatch):
    def study(steps, rates=(0.1, 0.01)):
        settings = {"steps": steps, "engine": "eager", "out": tmp_path, "resume": True, "verbose": False}
        fedsgd.sweep(LinearRegression(), SyntheticLinear(2), sweep={"optimizer.lr": rates}, **settings)

    study(3)
    before = (tmp_path / "summary.json").read_text()
    for arguments, message in (((2,), "taken 3 steps"), ((3, (0.1, 0.02)), "sweep has changed")):
        with pytest.raises(ResumeError, match=message):
            study(*arguments)
    assert (tmp_path / "summary.json").read_text() == before
    advance = simulation.Simulation.advance
    monkeypatch.setattr(
        simulation.Simulation, "advance", lambda self: advance(self) if self.rule.lr == 0.1 else 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        study(6)
    assert [cell.status for cell in fedsgd.load(tmp_path).cells] == ["finished", "interrupted"]


def test_keeping_a_run_does_not_make_it_compile_again(tmp_path, monkeypatch):
    monkeypatch.setattr(TracedEngine, "_follow", lambda self, changed: pytest.fail(f"{changed} changed"))
    assert train(data=SyntheticLinear(2), metrics=None, out=tmp_path, checkpoint_seconds=0).is_finished


def test_odd_arguments_and_buffers_do_not_stop_a_run_or_its_resuming(tmp_path):
    class Odd(LinearRegression):
        def __init__(self, home, fill=0.0, prior=None):
            super().__init__()
            self.home, self.fill, self.prior = home, fill, prior
            self.register_buffer("nothing", torch.zeros(0))

    for steps in (2, 4):
        model = Odd(tmp_path, float("nan"), torch.ones(20_000))
        assert on_rows(tmp_path, model=model, steps=steps).summary["steps"] == steps
