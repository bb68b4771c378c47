"""Published tables, against optima that SciPy and scikit-learn agree on."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import train

from fedsgd.cli.main import main
from fedsgd.datamodules import Table
from fedsgd.models import LinearRegression

HEART = "heart-disease/processed.*.data --data.ignore [10,11,12] --data.positive [1,2,3,4]"
PENGUINS = "penguins.csv --data.target species --data.agent_column island --data.ignore [sex,year]"


def summary_of(path, flags, out):
    main(["train", "--data", "Table", "--data.path", str(path), *flags, "--out", str(out)])
    return json.loads((out / "summary.json").read_text())


@pytest.mark.parametrize(
    ("model", "table", "risk", "accuracy"),
    [
        ("LogisticRegression", HEART, 0.4392252267, 0.8054),
        ("LogisticRegression", f"{HEART} --data.weights equal", 0.4050465194, None),
        ("LinearRegression", "winequality-red.csv --data.target quality", 0.3665140528, None),
        ("SoftmaxRegression", PENGUINS, 0.14064267, 0.9854),
        ("LogisticRegression", "german.csv", 0.4799124812, 0.7850),
    ],
    ids=["heart", "heart equal", "wine", "penguins", "german"],
)
def test_one_command_trains_to_the_reference(shared, tmp_path, model, table, risk, accuracy):
    name, *flags = table.split()
    flags += f"--model {model} --model.l2 0.01 --sampler FullBatch".split()
    flags += ["--optimizer.lr", "0.5", "--steps", "2000", "--points", "2"]
    summary = summary_of(shared / "tables" / name, flags, tmp_path)
    assert summary["optimum"]["risk"] == pytest.approx(risk, abs=5e-9 if "penguins" in name else 1e-10)
    assert summary["final"]["risk"] == pytest.approx(risk, abs=1e-8)
    assert accuracy is None or summary["final"]["accuracy"] == pytest.approx(accuracy, abs=5e-5)


@pytest.mark.parametrize(
    ("weights", "risk", "best"),
    [
        ("rows", 0.2885985708, [-0.557544, 0.684177, 1.433381]),
        ("equal", 0.3049509536, [-0.534098, 0.626975, 1.472944]),
    ],
)
def test_radon_from_a_data_frame(shared, weights, risk, best):
    frame = pd.read_csv(shared / "tables" / "radon.csv").assign(log_uranium=lambda x: np.log(x["Uppm"]))
    data = Table(frame, "log_radon", ["floor", "log_uranium"], "county", standardize=False, weights=weights)
    result = train(LinearRegression(l2=0.01), data, steps=1, engine="eager", metrics=["msd"])
    assert data.source().agents == 85
    assert result.summary["optimum"]["risk"] == pytest.approx(risk, abs=1e-10)
    assert result.optimum.tolist() == pytest.approx(best, abs=1e-6)


def test_one_command_finds_the_reference_optimum_of_mnist(shared, tmp_path):
    flags = "--data.scale 255 --model SoftmaxRegression --model.l2 0.01 --model.bias false"
    flags += " --steps 2000 --points 2 --metrics [risk,excess_risk]"
    summary = summary_of(shared / "images" / "mnist_5k.csv.gz", flags.split(), tmp_path)
    assert summary["optimum"]["risk"] == pytest.approx(0.51694430, abs=5e-9)
    assert summary["final"]["risk"] < np.log(10) / 2


def test_air_quality_as_a_table(shared):
    path, columns = shared / "timeseries" / "AirQualityUCI.csv", ["CO(GT)", "PT08.S1(CO)", "RH", "AH"]
    frame = pd.read_csv(path, sep=";", decimal=",", na_values=[-200, "-200,0"])[[*columns, "T"]].dropna()
    rows = Table(path, "T", columns, missing=-200, standardize=False).source()
    np.testing.assert_allclose(np.column_stack([rows.features, rows.targets]), frame, rtol=1e-15)
