"""The command line, and the folder that it writes."""

import json
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedsgd
from fedsgd.cli.build import built_in
from fedsgd.cli.main import main
from fedsgd.cooperation import Federated
from fedsgd.datamodules import Arrays, SyntheticLinear
from fedsgd.models import LinearRegression, LogisticRegression
from fedsgd.samplers import Bernoulli, Markov

ROOT = Path(__file__).resolve().parents[1]
SMALL = "--model LinearRegression --data SyntheticLinear --data.features 3 --data.rows 2 --steps 50"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def run(flags):
    main(["train", *shlex.split(flags)])


def curves(folder):
    return pd.DataFrame(
        np.genfromtxt(Path(folder) / "curves.csv", delimiter=",", names=True, ndmin=1)
    ).astype({"step": int})


def test_the_demonstration_writes_a_whole_run():
    done = subprocess.run(
        [sys.executable, ROOT / "scripts" / "train.py"], capture_output=True, text=True, check=True
    )
    (folder,) = Path("runs").iterdir()
    assert f"tensorboard --logdir {folder}" in done.stdout
    assert "\r" not in done.stderr and "%" not in done.stderr
    assert "Warning" not in done.stderr and "leak" not in done.stderr

    summary, table = json.loads((folder / "summary.json").read_text()), curves(folder)
    assert (summary["format"], summary["engine"], summary["updates"]) == (1, "fused", 10_000 * 20 * 5 * 5)
    assert set(summary["seconds"]) == {"setup", "compile", "train"}
    assert (
        summary["final"]["risk"]
        == table["risk"].iloc[-1]
        == pytest.approx(summary["optimum"]["risk"], abs=2e-3)
    )
    assert summary["final"]["test_accuracy"] > 0.93
    assert list(table.columns[:5]) == ["step", "risk", "risk_stderr", "excess_risk", "excess_risk_stderr"]

    events = EventAccumulator(str(folder)).Reload().Scalars("msd")
    assert [event.step for event in events] == table["step"].tolist() == list(range(0, 10_001, 100))
    np.testing.assert_allclose([event.value for event in events], table["msd"], rtol=1e-6)
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")

    model = LogisticRegression(features=30)
    model.load_state_dict(torch.load(folder / "model.pt", weights_only=True))
    state = torch.load(folder / "checkpoint.ckpt", weights_only=True)["fedsgd"]
    assert (state["format"], state["step"]) == (1, 10_000)
    assert torch.equal(state["weights"][0, 0, :30], model.weight)


def test_an_eager_checkpoint_holds_the_optimizers_state():
    run(f"{SMALL} --optimizer Adam --engine eager --out a")
    state = torch.load("a/checkpoint.ckpt", weights_only=True)["fedsgd"]
    assert state["optimizers"][0, 0]["/state/0/step"] == 50


def test_the_saved_config_repeats_the_run_from_anywhere(monkeypatch):
    Path("chain.txt").write_text("0.5 0.5\n0.1 0.9\n")
    stacked = (
        "--sampler Bernoulli --sampler.p 0.5 --sampler.source Markov --sampler.source.transition chain.txt"
    )
    run(
        f"{SMALL} {stacked} --data.agents 3 --cooperation TokenWalk "
        "--scheduler StepLR --scheduler.step_size 9 --runs 3 --out a"
    )
    assert yaml.safe_load(Path("a/config.yaml").read_text())["optimizer.lr"] > 0
    monkeypatch.chdir("a")
    run("--config config.yaml --out b")
    assert curves(".").equals(curves("b"))


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(torch.optim.Adam, lr=0.01, betas=(0.5, 0.9)),
        lambda params: torch.optim.Adam(params, 0.01, (0.5, 0.9)),
    ],
)
def test_python_and_the_command_line_do_the_same(optimizer):
    result = fedsgd.train(
        model=LinearRegression(l2=0.001),
        data=SyntheticLinear(3, rows=2, agents=4),
        sampler=Bernoulli(0.5, source=Markov(np.array([[0.5, 0.5], [0.1, 0.9]]))),
        optimizer=optimizer,
        cooperation=Federated(local_steps=2),
        steps=50,
        runs=2,
        out="python",
    )
    run(
        f"{SMALL} --model.l2=1e-3 --data.agents 4 --sampler Bernoulli --sampler.p .5 --sampler.source Markov "
        "--sampler.source.transition [[0.5,0.5],[0.1,0.9]] --optimizer torch.optim.Adam --optimizer.lr 0.01 "
        "--optimizer.betas [0.5,0.9] --cooperation Federated --cooperation.local_steps 2 --runs 2 --out flags"
    )
    run("--config python/config.yaml --out again")
    assert result.curves.equals(curves("flags"))
    assert result.curves.equals(curves("again"))


def test_a_config_that_lacks_the_arrays_says_so():
    fedsgd.train(LinearRegression(), Arrays(np.eye(2), [1.0, 2.0]), steps=5, out="a")
    with pytest.raises(SystemExit, match=r"data\.features was given from Python"):
        run("--config a/config.yaml")


class Doubled(Bernoulli):
    def __init__(self, p, batch_size=1):
        super().__init__(p, 2 * batch_size)


@pytest.mark.parametrize(
    "settings",
    [
        {"sampler": Doubled(0.5, 3)},
        {"model": LinearRegression().float()},
        {"optimizer": lambda params: torch.optim.SGD(params[:1], lr=0.01)},
    ],
)
def test_a_config_that_would_repeat_another_run_is_refused(settings):
    fedsgd.train(**{"model": LinearRegression(), **settings}, data=SyntheticLinear(), steps=5, out="a")
    with pytest.raises(SystemExit, match="given from Python"):
        run("--config a/config.yaml")


def test_yaml_may_be_flat_or_nested_and_flags_win():
    Path("c.yaml").write_text(
        "\ufeffmodel:\n  class_path: LinearRegression\n  init_args: {l2: 1e-3}\ndata: SyntheticLinear\n"
        "data.truth: [1e-1, 2]\nsampler: Bernoulli\nsampler.p: 0.5\nsteps: 1e2\nruns: 2\n"
    )
    run("--runs 3 --config c.yaml --sampler Sequential --out a")
    config = yaml.safe_load(Path("a/config.yaml").read_text())
    assert [config[key] for key in ("model.l2", "data.truth", "steps", "runs", "sampler")] == [
        0.001,
        [0.1, 2],
        100,
        3,
        "Sequential",
    ]


def test_a_users_own_file_gives_a_model_and_an_optimizer():
    shutil.copy(ROOT / "tests" / "user_rules.py", "my_rules.py")
    Path("my_net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    task = 'multiclass'\n"
        "    def __init__(self, features, classes, width=4):\n"
        "        super().__init__(nn.Linear(features, width), nn.ReLU(), nn.Linear(width, classes))\n"
        "    def loss(self, output, target):\n"
        "        return nn.functional.cross_entropy(output, target)\n"
    )
    for out in "ab":
        run(
            f"--model my_net.Net --model.width 9 --optimizer my_rules.SignMomentum "
            f"--optimizer.beta 0.5 --steps 50 --runs 1 --out {out}"
        )
    summary = json.loads(Path("a/summary.json").read_text())
    assert summary["engine"] == "fused"
    assert summary["final"]["accuracy"] > 0.9
    assert curves("a").equals(curves("b"))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--sampler Bernoulli --sampler.p 0", "sampler.p must be above 0"),
        ("--sampler Bernoulli", "sampler.p"),
        ("--optimizer.lr -0.1", "optimizer.lr must be positive"),
        ("--optimizer SGD --optimizer.lr -0.1", "learning rate: -0.1"),
        ("--optimizer.lr fast", "optimizer.lr"),
        ("--optimizer.lr nan", "optimizer.lr"),
        ("--steps -5", "steps must be a whole number"),
        ("--sampler Markov --sampler.transition [[0.5,0.4],[0,1]]", "not stochastic: row 0 sums to 0.9"),
        ("--sampler Markov --sampler.transition nowhere.csv", "no file"),
        (
            "--data BreastCancer --model LinearSVM --data.agents 570",
            "data.agents is 570, but there are only 569",
        ),
        ("--data LibSVM --model LinearSVM --data.path nowhere", "data.path: there is no file"),
        ("--data BreastCancer", "--model is missing"),
        ("--config nowhere.yaml", "no file"),
        ("--lr 0.1", "--optimizer.lr belongs to"),
        ("--sampler.p 0.5", "--sampler.p belongs to Bernoulli"),
        ("--stpes 5", "Did you mean --steps?"),
        ("--cooperation.local_step 5", "Did you mean --cooperation.local_steps?"),
        ("--cooperation Fedrated", "Did you mean Federated?"),
        ("--cooperation TokenWalk --cooperation.graph rign", "cooperation.graph must be a file or one of"),
        ("--optimizer nowhere.Rule", "cannot import nowhere.Rule"),
        ("--model.bias maybe", "model.bias"),
        ("--engine gpu", "engine"),
        ("--steps", "--steps needs a value"),
    ],
)
def test_a_bad_setting_gets_a_short_error_and_leaves_no_folder(flags, named):
    with pytest.raises(SystemExit) as caught:
        run(flags)
    assert named in caught.value.code
    assert len(caught.value.code) < 300
    assert not list(Path().iterdir())


def test_a_diverging_run_stops_and_keeps_its_curve_so_far():
    with pytest.raises(SystemExit, match=r"diverged at step \d+: .* smaller optimizer.lr than 3"):
        run(f"{SMALL} --optimizer.lr 3 --steps 1e12 --out a")
    assert curves("a")["step"].tolist() == [0]
    assert not Path("a/model.pt").exists()


def test_a_run_is_never_overwritten():
    run(f"{SMALL} --out a")
    before = {file: file.read_bytes() for file in Path("a").iterdir()}
    with pytest.raises(SystemExit, match="already holds a run"):
        run(f"{SMALL} --seed 1 --out a")
    assert {file: file.read_bytes() for file in Path("a").iterdir()} == before


def test_a_parts_help_lists_its_arguments(capsys):
    for kind in ("model", "data", "sampler", "cooperation"):
        for name in built_in(kind):
            run(f"--{kind} {name} --help")
    shown = capsys.readouterr().out
    assert all(
        flag in shown
        for flag in ("--cooperation.local_steps", "--data.agents", "--data.covariance", "--sampler.p")
    )


def test_an_installed_wheel_runs_beside_a_users_own_models_file(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    )
    install = [
        "install",
        "--quiet",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        source,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    assert {path.name for path in site.iterdir() if "-info" not in path.name} == {"bin", "fedsgd"}
    assert (site / "fedsgd" / "py.typed").exists() and list(site.glob("*-info/licenses/LICENSE"))
    assert len(list(site.glob("fedsgd/**/__init__.py"))) == sum(
        len(list(source.glob(f"{folder}/**/__init__.py"))) for folder in ("fedsgd", "models", "datamodules")
    ), "pyproject.toml must list every subpackage"
    Path("models.py").write_text(
        "from fedsgd.models import LinearRegression\nclass Mine(LinearRegression): pass\n"
    )
    Path("datamodules.py").write_text("raise RuntimeError('this must not be imported')\n")
    code = f"import gc, sys; sys.path.insert(1, {str(site)!r}); import fedsgd.cli.main as m; "
    code += "m.main(); print(*sys.modules); assert gc.get_freeze_count(); "
    code += "print(sys.modules['fedsgd.models'].__file__)"
    flags = ["train", *SMALL.split(), "--model", "models.Mine"]
    done = subprocess.run([sys.executable, "-c", code, *flags], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == str(site / "fedsgd" / "models" / "__init__.py")
    assert not {"sklearn", "opacus", "fedsgd.engines.gpu.jit"} & {*done.stdout.split()}
    slip = subprocess.run(
        [sys.executable, "-c", code, *flags, "--data.row", "3"], capture_output=True, text=True
    )
    assert "Did you mean --data.rows?" in slip.stderr
