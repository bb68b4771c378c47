"""Sweeps, from Python and from the command line, and the figures of runs and studies."""

import json
import shlex
from functools import partial
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

import fedsgd
from fedsgd.cli.main import main
from fedsgd.cooperation import SCAFFOLD, Alone, Centralized, DIGing, Federated, TokenWalk
from fedsgd.datamodules import SyntheticLinear
from fedsgd.models import LinearRegression
from fedsgd.optim import GradientDescent
from fedsgd.samplers import MLMC, Bernoulli, FullBatch, MiniBatch, Sampler

LMS = "--model LinearRegression --data SyntheticLinear --data.features 3 --steps 60 --runs 4 --points 6"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(flags, command="train"):
    main([command, *shlex.split(flags)])


def sweep(swept, **settings):
    parts = {"model": LinearRegression(l2=0.01), "data": SyntheticLinear(3, rows=[5, 9, 6])}
    return fedsgd.sweep(
        sweep=swept, **{**parts, "steps": 30, "runs": 3, "points": 3, "verbose": False, **settings}
    )


def table(folder):
    return pd.read_csv(f"{folder}/curves.csv")


def test_each_cell_is_the_training_that_it_names():
    swept = {"optimizer.lr": np.array([0.03, 0.1]), "sampler.batch_size": [1, 3], "model.l2": [0.01, 0.3]}
    study = sweep(swept, sampler=Bernoulli(0.6))
    assert len(study.cells) == 8
    for cell in study.cells:
        lr, batch_size, l2 = cell.labels.values()
        alone = train(
            LinearRegression(l2=l2),
            SyntheticLinear(3, rows=[5, 9, 6]),
            sampler=Bernoulli(0.6, batch_size),
            optimizer=GradientDescent(lr=lr),
            steps=30,
            runs=3,
            metrics=None,
        )
        assert torch.equal(cell.result.weights, alone.weights)
        assert torch.equal(cell.result.model.weight, alone.model.weight)
        pd.testing.assert_frame_equal(cell.result.table(), alone.table())
        rows = study.curves[study.curves["cell"] == cell.name]
        assert rows["msd"].tolist() == alone.curves["msd"].tolist()


def test_all_cells_see_the_same_draws():
    """With one local step and all agents, these two are the same recursion."""
    study = sweep({"cooperation": [Centralized, Federated()]}, optimizer=GradientDescent(lr=0.05))
    first, second = study.results.values()
    torch.testing.assert_close(first.weights, second.weights, rtol=0, atol=1e-14)


def test_a_numeric_sweep_compiles_once(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSGD_CACHE", str(tmp_path / "kernels"))
    swept = {"optimizer.lr": [0.003, 0.01, 0.05], "sampler.p": [0.3, 0.5]}
    sweep(swept, sampler=Bernoulli(0.9), data=SyntheticLinear(7, rows=11))
    assert len([path for path in (tmp_path / "kernels").rglob("*") if path.is_file()]) == 1


def test_an_argument_goes_to_the_parts_that_take_it():
    study = sweep({"cooperation": [Alone(), Federated(participation=0.5)], "cooperation.local_steps": [1, 4]})
    assert list(study.results) == [
        "Alone",
        "Federated(participation=0.5), cooperation.local_steps=1",
        "Federated(participation=0.5), cooperation.local_steps=4",
    ]
    assert [result.summary["updates"] for result in study.results.values()] == [270, 180, 720]


def test_named_groups_change_together_and_their_names_stay_text():
    groups = {
        "_slow $a$": {"optimizer.lr": 0.01},
        "$\\frac$/../x": {"optimizer": partial(torch.optim.Adam, lr=0.2), "cooperation": TokenWalk()},
    }
    study = sweep({"method": groups}, out="out")
    assert study.final[["method", "lr"]].values.tolist() == [["_slow $a$", 0.01], ["$\\frac$/../x", 0.2]]
    assert [text.get_text() for text in study.plot().legends[0].get_texts()][:2] == list(groups)
    assert all(
        (Path("out") / cell.folder / "model.pt").exists() and "/" not in cell.folder for cell in study.cells
    )


def test_a_diverging_cell_is_reported_while_the_others_finish(capsys):
    run(f"{LMS} --sweep optimizer.lr=0.01,30,0.03 --out out")
    assert "Training diverged at step" in capsys.readouterr().err
    cells = json.loads(Path("out/summary.json").read_text())["cells"]
    assert [cell["status"] for cell in cells] == ["finished", "diverged", "finished"]
    last = table("out").groupby("optimizer.lr")["step"].max()
    assert last[0.01] == last[0.03] == 60 > last[30]


def test_a_diverged_cell_has_no_final_values_and_leaves_the_axes_alone():
    study = sweep({"optimizer.lr": [0.01, 9]}, points=30)
    assert study.final["msd"].isna().tolist() == [False, True]
    assert all(axes.get_ylim()[1] < 100 for axes in study.plot().axes)


def test_a_refused_cell_is_reported_and_fails_the_command():
    with pytest.raises(SystemExit, match=r"refused.*LeastSquaresFusion"):
        run(f"{LMS} --sweep cooperation=LeastSquaresFusion,Alone --out out")
    assert table("out").groupby("cooperation")["status"].first().to_dict() == {
        "Alone": "finished",
        "LeastSquaresFusion": "refused",
    }
    with pytest.raises(SystemExit, match="No cell"):
        run(f"{LMS} --metrics [nothing] --sweep seed=1,2 --out other")
    assert not Path("other").exists()


def test_a_study_writes_its_files_and_its_config_repeats_it(monkeypatch):
    Path("rows").write_text("1 1:1 2:3\n-1 1:2\n2 2:1\n0.5 1:-1\n")
    run(
        "--model LinearRegression --data LibSVM --data.path rows --data.agents 2 --steps 20 "
        "--sweep cooperation=Alone,Federated,TokenWalk --cooperation.local_steps 3 --sweep model.l2=0.1,1e-2 "
        "--optimizer.lr 1e-2 --plot.format pdf --plot.x samples --plot.y db --out out"
    )
    assert Path("out/curves.png").read_bytes().startswith(b"\x89PNG")
    pdf = Path("out/curves.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert b"/Type3" not in pdf
    first = table("out")
    assert first.groupby("cooperation")["samples"].max().to_dict() == {
        "Alone": 40,
        "Federated": 120,
        "TokenWalk": 20,
    }

    cell = json.loads(Path("out/summary.json").read_text())["cells"][3]
    events = EventAccumulator(f"out/{cell['folder']}").Reload()
    start = parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG])
    assert (start.hparams["cooperation"].string_value, start.hparams["model.l2"].number_value) == (
        "Federated",
        0.01,
    )
    assert events.Scalars("msd")[-1].value == pytest.approx(cell["summary"]["final"]["msd"])

    monkeypatch.chdir("out")
    run("--config config.yaml --out again")
    assert table("again").equals(first)
    run(f"--config {cell['folder']}/config.yaml --out one")
    assert table("one").equals(table(cell["folder"]))


def test_a_flag_ends_a_files_sweep_over_its_key():
    Path("study.yaml").write_text("sweep:\n  optimizer.lr: [1e-2, 2e-2]\n  data.covariance: [[1, 2, 3], 2]\n")
    run(f"{LMS} --config study.yaml --optimizer.lr 0.03 --out out")
    assert table("out")["cell"].nunique() == 2
    assert yaml.safe_load(Path("out/config.yaml").read_text())["sweep"] == {"data.covariance": [[1, 2, 3], 2]}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sweep optimizer.lr", "KEY=A,B,C"),
        ("--sweep optimizer.lr=0.1,,0.2", "KEY=A,B,C"),
        ("--sweep lr=0.1,0.2", "optimizer.lr"),
        ("--sweep optimizer.rl=0.1,0.2", "no flag --optimizer.rl"),
        ("--sweep optimizer.lr=0.1,fast", "optimizer.lr"),
        ("--sweep optimizer.lr=0.1,0.1", "twice"),
        ("--sweep optimizer.lr=0.1,1e-1", "twice"),
        ("--sweep seed=1,2 --seed 3", "swept as well"),
        ("--sweep seed=1 --sweep seed=2", "twice"),
        ("--sweep cooperation=Alone,TokenWalk --cooperation.local_steps 2", "belongs to"),
        ("--sweep seed=1,2 --plot.x runs", "plot.x"),
        (f"--sweep seed={','.join(map(str, range(1001)))}", "limit is 1,000"),
        ("--plot.y loud", "plot.y"),
        ("--plot.metrics [accuracy]", "plot.metrics"),
    ],
    ids=lambda text: text[:40],
)
def test_mistakes_are_named_before_anything_is_written(flags, message):
    with pytest.raises(SystemExit, match=message):
        run(f"{LMS} {flags} --out out")
    assert not Path("out").exists()


def test_a_part_that_cannot_be_made_again_is_refused():
    model = LinearRegression(features=3)
    torch.nn.init.ones_(model.weight)
    with pytest.raises(fedsgd.SettingError, match="cannot be made again"):
        sweep({"model.l2": [0.1, 0.2]}, model=model)
    model = LinearRegression()
    model.loss = torch.nn.functional.huber_loss
    with pytest.raises(fedsgd.SettingError, match="cannot be made again"):
        sweep({"model.l2": [0.1, 0.2]}, model=model)
    with pytest.raises(fedsgd.SettingError, match="cannot be made again"):
        sweep({"optimizer.lr": [0.1, 0.2]}, optimizer=lambda params: torch.optim.SGD(params, 0.1))


def test_theory_shares_a_chart_with_the_measured_curve():
    run(f"{LMS} --optimizer.lr 0.02 --out out")
    lines, events = pd.read_csv("out/theory.csv"), EventAccumulator("out").Reload()
    for column in ("msd_exact", "msd_bound", "excess_risk_exact", "excess_risk_bound"):
        logged = events.Scalars(f"theory/{column}")
        assert [event.step for event in logged] == lines["step"].tolist() == table("out")["step"].tolist()
        assert [event.value for event in logged] == pytest.approx(lines[column].tolist(), rel=1e-6)
    layout = layout_pb2.Layout.FromString(
        events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0]
    )
    charts = {chart.title: list(chart.multiline.tag) for chart in layout.category[0].chart}
    assert charts["msd (dB)"] == ["^view/msd_db$", "^view/msd_db/theory_.*"]
    # With four weights of unit variance, the constant one among them.
    assert json.loads(Path("out/summary.json").read_text())["theory"]["steady_msd"] == pytest.approx(
        0.02 * 4 * 0.01 / 2, rel=0.1
    )


def test_a_figure_shows_what_was_asked():
    result = train(data=SyntheticLinear(3, agents=2), sampler=MiniBatch(5), steps=30, runs=2, metrics=None)
    (axes,) = result.plot(x="samples", y="db", metrics=["msd"]).axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["msd", "exact", "bound"]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("samples used", "msd (dB)")
    np.testing.assert_array_equal(axes.lines[0].get_xdata(), [0, 100, 200, 300])
    np.testing.assert_allclose(axes.lines[1].get_ydata(), 10 * np.log10(result.theory["msd_exact"]))
    (axes,) = result.plot(log_x=True, metrics="msd", theory="none").axes
    assert (axes.get_xscale(), axes.get_yscale(), len(axes.lines)) == ("log", "log", 1)


def test_final_values_against_a_swept_number():
    study = sweep({"sampler.batch_size": [1, 2], "optimizer.lr": [0.03, 0.01, 0.02]})
    (axes,) = study.plot(x="optimizer.lr", metrics=["msd"], theory="none").axes
    expected = study.final[study.final["sampler.batch_size"] == 2].sort_values("optimizer.lr")
    np.testing.assert_array_equal(axes.lines[1].get_xydata(), expected[["optimizer.lr", "msd"]])


class Pairs(Sampler):
    def advance(self, state, rows, draw):
        return state, draw.integers(rows, 2)


class Clipped(Federated):
    def fuse(self, changes, weights):
        return weights @ changes.clamp(-1, 1)


class Idle(Federated):
    def step(self, w, state):
        return w, state


@pytest.mark.parametrize(
    ("settings", "samples", "scalars"),
    [
        ({"cooperation": Alone(), "sampler": FullBatch()}, 10 * 20, 0),
        ({"sampler": Bernoulli(0.5, 4)}, 10 * 3 * 2, 20 * 4),
        ({"sampler": Pairs(), "data": SyntheticLinear(3, rows=4)}, 10 * 2, 0),
        ({"data": SyntheticLinear(3, agents=2)}, 10 * 2, 10 * 2 * 4),
        ({"cooperation": Clipped(5, 0.6), "sampler": MLMC(2)}, 10 * 2 * 5 * 2.25, 10 * 2 * 4),
        ({"cooperation": SCAFFOLD()}, 10 * 3, 10 * 3 * 8),
        ({"cooperation": TokenWalk()}, 10, 10 * 4 / 2),
        (
            {"cooperation": TokenWalk("path", "plain"), "sampler": FullBatch()},
            10 * (5 + 2 * 9 + 6) / 4,
            10 * 4,
        ),
        ({"cooperation": DIGing(nx.path_graph(3))}, 11 * 3, 10 * 4 * 2 * 4),
        ({"cooperation": Idle()}, 10 * 3, np.nan),
    ],
)
def test_samples_and_scalars_are_counted(settings, samples, scalars):
    """Three agents hold 5, 9 and 6 rows of 3 features, and the model has 4 weights."""
    found = train(steps=10, **settings).summary["costs"]
    assert [found["samples"], found["scalars"]] == pytest.approx([samples, scalars], nan_ok=True)


def test_an_axis_that_was_not_counted_is_refused():
    with pytest.raises(fedsgd.SettingError, match="no scalars_sent"):
        train(cooperation=Idle(), plot={"x": "scalars"})


def test_analyze_prints_the_reference_values_and_writes_nothing(capsys):
    run(
        "--model LinearRegression --model.bias false --data SyntheticLinear --data.truth [1,-1,0.5] "
        "--data.covariance [1,2,3] --data.noise_variance 0.1 --sweep optimizer.lr=0.01,0.5 "
        "--target 1e-3 --out out",
        "analyze",
    )
    shown = capsys.readouterr().out
    for expected in (
        "β² 27",
        "0.182121",
        "msd 0.00157923",
        "lr 0.000833333 for 10,095 steps",
        "stable only below",
    ):
        assert expected in shown
    assert not list(Path().iterdir())


def test_a_flag_wins_over_a_files_groups():
    Path("study.yaml").write_text("sweep:\n  method:\n    a: {optimizer.lr: 0.1}\n    b: {optimizer: Adam}\n")
    run(f"{LMS} --config study.yaml --optimizer.lr 0.003 --out out")
    assert [
        yaml.safe_load(path.read_text())["optimizer.lr"] for path in Path("out").glob("*/config.yaml")
    ] == [0.003] * 2


def test_cells_that_weigh_the_rows_differently_have_their_own_optima():
    class Favouring(Pairs):
        def prepare(self, sizes):
            self.rows = int(sizes[0])

        def row_law(self):
            return torch.eye(self.rows)[0]

    data = fedsgd.datamodules.Arrays([[1.0], [1.0]], [0.0, 4.0])
    study = sweep({"sampler": [Pairs(), Favouring()]}, model=LinearRegression(bias=False), data=data)
    assert [result.optimum.item() for result in study.results.values()] == pytest.approx([2, 0])


def test_a_class_picked_from_a_sweep_keeps_the_arguments_that_it_had():
    swept = "--sweep optimizer=GradientDescent,Adam --sweep cooperation=Alone,Federated"
    run(f"{LMS} --optimizer.lr 0.02 --cooperation.local_steps 2 {swept} --out out")
    run("--config out/config.yaml --optimizer Adam --cooperation Alone --out one")
    assert table("one").equals(table("out/3_Adam_Alone"))


def test_an_interrupted_study_keeps_what_it_has(monkeypatch):
    advance = fedsgd.training.simulation.Simulation.advance

    def interrupted(self):
        if self.recipe.seed == 2 and self.step:
            raise KeyboardInterrupt
        return advance(self)

    monkeypatch.setattr(fedsgd.training.simulation.Simulation, "advance", interrupted)
    with pytest.raises(KeyboardInterrupt, match="so far is in out"):
        sweep({"seed": [1, 2, 3]}, out="out")
    assert table("out").groupby("seed")["status"].first().tolist() == ["finished", "interrupted", "pending"]


def test_a_cell_that_blows_up_short_of_the_limit_counts_as_diverged():
    study = sweep({"optimizer.lr": [0.01, 1.5]}, sampler=FullBatch(), steps=12)
    assert [cell.status for cell in study.cells] == ["finished", "diverged"]
    assert study.cells[1].result.summary["steps"] == 12


def test_every_cell_shows_on_an_axis_that_suits_only_some():
    cooperations = [Alone(), Centralized(), Federated(), fedsgd.cooperation.LeastSquaresFusion(), Idle()]
    plot = {"x": "scalars", "log_x": True, "metrics": ["msd"], "theory": "none"}
    study = sweep({"cooperation": cooperations}, plot=plot, out="out")
    figure = study.plot(**plot)
    assert len(figure.axes[0].lines) == 4
    assert figure.axes[0].get_ylim()[0] > 1e-6
    assert figure.legends[0].get_texts()[-1].get_text() == "Idle (not counted)"


def test_many_cells_get_a_panel_for_each_value_of_the_last_key():
    study = sweep({"optimizer.lr": np.logspace(-3, -1, 5), "seed": [1, 2, 3]}, steps=3)
    figure = study.plot(metrics=["msd"])
    assert [axes.get_title() for axes in figure.axes] == ["seed=1", "seed=2", "seed=3"]
    assert figure.legends[0].get_texts()[1].get_text() == "lr=0.003162"
