"""Stored runs: those of earlier formats, `load`, `predict` and `plot`."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import train
from sklearn.linear_model import LogisticRegression as Reference
from torch import nn

import fedsgd
from fedsgd.cli.main import main
from fedsgd.cooperation import Diffusion
from fedsgd.datamodules import Arrays, SyntheticLinear
from fedsgd.models import MLP

FIRST = Path(__file__).parent / "stored" / "format_1"


def test_a_run_of_the_first_format_opens_whole():
    result, checkpoint = fedsgd.load(FIRST / "run"), torch.load(FIRST / "run" / "checkpoint.ckpt")
    assert result.summary == json.loads((FIRST / "run" / "summary.json").read_text())
    assert result.curves.to_dict("records") == checkpoint["fedsgd"]["curves"]
    assert result.weights.shape == (2, 1, 4)
    assert torch.equal(nn.utils.parameters_to_vector(result.model.parameters()), result.weights[0, 0])
    assert "0.552242" in repr(result)
    assert result.plot().axes


def test_a_study_of_the_first_format_opens_whole():
    study, stored = fedsgd.load(FIRST / "study"), pd.read_csv(FIRST / "study" / "curves.csv")
    assert [cell.status for cell in study.cells] == ["finished", "diverged"]
    pd.testing.assert_frame_equal(study.curves[stored.columns], stored, check_dtype=False)
    assert study.plot(x="samples").axes


def test_a_run_of_the_first_format_can_be_extended(tmp_path):
    run = shutil.copytree(FIRST / "run", tmp_path / "run")
    with pytest.raises(SystemExit, match=r"cooperation.staleness was the default"):
        main(["train", "--resume", str(run), "--cooperation.staleness", "1"])
    main(["train", "--resume", str(run), "--steps", "80"])
    main(
        [
            "train",
            "--config",
            str(FIRST / "run" / "config.yaml"),
            "--steps",
            "80",
            "--out",
            str(tmp_path / "new"),
        ]
    )
    torch.testing.assert_close(
        fedsgd.load(run).weights, fedsgd.load(tmp_path / "new").weights, rtol=0, atol=1e-12
    )


def test_load_gives_back_the_result(tmp_path):
    result = train(cooperation=Diffusion(), metrics=None, steps=30, runs=3, out=tmp_path)
    loaded = fedsgd.load(tmp_path)
    for name in ("curves", "theory", "costs", "agents"):
        pd.testing.assert_frame_equal(
            getattr(loaded, name), getattr(result, name), check_dtype=False, check_exact=True
        )
    assert torch.equal(loaded.weights, result.weights)
    assert torch.equal(loaded.optimum, result.optimum)
    assert (repr(loaded), loaded.title, loaded.lr) == (repr(result), result.title, result.lr)


class Own(nn.Linear):
    def __init__(self, features):
        super().__init__(features, 1)

    def loss(self, output, target):
        return (output[:, 0] - target).square().mean()


class Payload:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_nothing_in_a_folder_is_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = np.random.default_rng(0).normal(size=(9, 2))
    result = train(Own, Arrays(rows, rows[:, 0]), steps=3, engine="eager", out="run")
    assert fedsgd.load("run").model is None
    with pytest.raises(fedsgd.SettingError, match="not built in"):
        fedsgd.load("run").predict(rows)
    expected = result.model(torch.tensor(rows).float()).detach()[:, 0]
    np.testing.assert_array_equal(fedsgd.load("run", Own).predict(rows)["prediction"], expected)
    with pytest.raises(fedsgd.SettingError, match="must have the shape"):
        result.predict(rows[:, :1])
    torch.save({"weight": Payload()}, "run/model.pt")
    with pytest.raises(fedsgd.StorageError, match="more than tensors"):
        fedsgd.load("run")
    assert not Path("ran").exists()
    Path("run/summary.json").write_text('{"format": 2}')
    with pytest.raises(fedsgd.SettingError, match="format 2"):
        fedsgd.load("run")


@pytest.fixture
def patients(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    table = pd.DataFrame({"age": random.normal(50, 9, 80), "ward": random.choice(["a", "b"], 80)})
    table["outcome"] = np.where(table["age"] + random.normal(0, 5, 80) > 50, "=ill()", "well")
    table[:60].to_csv("old.csv", index=False)
    table[60:][["ward", "age"]].to_csv("new.csv", index=False, sep=";", decimal=",")
    return table


def test_predict_agrees_with_scikit_learn(patients, capsys):
    flags = "--model.l2 0.1 --model.bias false --data.path old.csv --sampler FullBatch --out run"
    main(f"train --model LogisticRegression --data Table {flags}".split())
    Path("old.csv").unlink()
    capsys.readouterr()
    main(["predict", "run", "new.csv"])
    found = pd.read_csv(io.StringIO(capsys.readouterr().out))
    ages = (patients["age"] - patients["age"][:60].mean()) / patients["age"][:60].std(ddof=0)
    features = np.column_stack([ages, pd.get_dummies(patients["ward"])])
    reference = Reference(alpha=6, fit_intercept=False, tol=1e-12).fit(
        features[:60], patients["outcome"][:60]
    )
    np.testing.assert_allclose(found.iloc[:, 1:], reference.predict_proba(features[60:]), atol=1e-7)
    assert list(found) == ["prediction", "probability_=ill()", "probability_well"]
    assert found["prediction"].tolist() == [x.replace("=", "'=") for x in reference.predict(features[60:])]
    with pytest.raises(SystemExit, match="exists"):
        main(["predict", "run", "new.csv", "--out", "new.csv"])


def test_a_network_predicts_the_same_after_loading(patients):
    data = fedsgd.datamodules.Table("old.csv")
    sampler = fedsgd.samplers.MiniBatch(8)
    result = train(
        MLP(4, dropout=0.5, batch_norm=True), data, sampler=sampler, steps=5, engine="eager", out="run"
    )
    pd.testing.assert_frame_equal(fedsgd.load("run").predict(patients), result.predict(patients))


def test_plot_compares_runs_and_studies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(data=SyntheticLinear(2), metrics=["msd"], steps=9, engine="eager", out="$x_$")
    main(["plot", "$x_$", str(shutil.copytree(FIRST / "study", "study")), "--plot.format", "svg"])
    drawing = Path("comparison.svg").read_text()
    assert all(f"<!-- {label}" in drawing for label in ("$x_$", "study: optimizer.lr=0.1"))
    with pytest.raises(SystemExit, match="There is no run in"):
        main(["plot", "missing"])


def test_new_rows_are_never_shifted_or_silently_unknown(patients, capsys):
    result = train(
        fedsgd.models.LogisticRegression(), fedsgd.datamodules.Table("old.csv"), engine="eager", steps=2
    )
    Path("gap.csv").write_text("age,ward\n1,a\n,\n2,b\n")
    with pytest.raises(fedsgd.SettingError, match=r"line 3 of .* is empty"):
        result.predict("gap.csv")
    assert len(result.predict(pd.DataFrame({"age": [1, 2], "ward": ["a", "c"]}))) == 2
    assert "ward=c" in capsys.readouterr().err


def test_a_class_is_not_given_default_arguments_in_place_of_lost_ones(tmp_path):
    class Scaled(Own):
        def __init__(self, features, gain=1.0):
            super().__init__(features)

    train(Scaled(3, gain=2.0), steps=2, engine="eager", out=tmp_path)
    with pytest.raises(fedsgd.SettingError, match=r"could not record model\.gain"):
        fedsgd.load(tmp_path, Scaled)
    assert fedsgd.load(tmp_path, Scaled(3, gain=2.0)).model


def test_yaml_keeps_words_and_names_as_they_are_written(patients):
    patients.assign(outcome=np.where(patients["age"] > 50, "yes", "no")).to_csv("old.csv", index=False)
    lines = "model: LogisticRegression|model.bias: no|data: Table|data.path: old.csv|data.positive: no"
    Path("a.yaml").write_text(f"{lines}|seed: 010|out: 1.10|steps: 2|engine: eager".replace("|", "\n"))
    main(["train", "--config", "a.yaml"])
    result = fedsgd.load("1.10")
    assert (result.summary["labels"], result.model.intercept) == (["yes", "no"], None)
    assert "seed: 10\n" in Path("1.10/config.yaml").read_text()


def test_a_sweep_over_the_servers_optimizer(tmp_path):
    flags = "--sweep cooperation.server_optimizer=Adam,null --cooperation.server_optimizer.lr 0.1"
    main(["train", *flags.split(), "--steps=2", "--runs=1", "--engine=eager", "--out", str(tmp_path)])
    assert fedsgd.load(tmp_path).final["risk"].nunique() == 2
