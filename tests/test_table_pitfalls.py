"""Tables and new rows that could be misread without a word."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import train

from fedsgd import SettingError
from fedsgd.datamodules import Arrays, Table
from fedsgd.models import LinearRegression, LogisticRegression, SoftmaxRegression

ROWS = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=[*"aby"])


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def file(text, name="new.csv"):
    Path(name).write_text(text)
    return name


def fit(data, model=LinearRegression):
    return train(model(), data, steps=3, engine="eager")


def test_new_rows_have_no_header_if_the_training_rows_had_none():
    result = fit(Table(file("red,big,p\nblue,small,e\n" * 20, "old.csv")), LogisticRegression)
    assert len(result.predict(file("red,big\nblue,small\n"))) == 2


def test_an_empty_last_cell_does_not_shift_the_columns():
    ROWS.to_csv("old.csv", header=False, index=False)
    result = fit(Table("old.csv", target=0, impute=True))
    assert result.predict(file("1,2\n")).equals(result.predict(file("NA,1,2\n")))
    with pytest.raises(SettingError, match="one column too few"):
        result.predict(file("50,1,\n"))


def test_the_trainings_decimal_comma_does_not_reach_a_comma_separated_file():
    ROWS.to_csv("old.csv", sep=";", decimal=",", index=False)
    result = fit(Table("old.csv", decimal="comma"))
    assert result.predict(file("a,b\n2.125,1\n")).equals(result.predict(file("a;b\n2,125;1\n")))


def test_the_columns_of_frames_go_by_their_titles():
    features, turned = ROWS[["a", "b"]], ROWS[["b", "a"]]
    result = fit(Table((features, ROWS["y"])))
    assert result.predict(turned).equals(result.predict(features.to_numpy()))
    result = fit(Arrays(features, ROWS["y"]))
    assert result.predict(features[::-1])["prediction"].tolist() == pytest.approx(
        result.predict(features)["prediction"][::-1].tolist()
    )
    for act in (lambda: result.predict(turned), Arrays(features, ROWS["y"], None, turned, ROWS["y"]).source):
        with pytest.raises(SettingError, match="columns, in their order"):
            act()


def test_booleans_come_back_as_booleans():
    rows = ROWS.assign(y=ROWS["a"] > 0)
    assert fit(Table(rows), LogisticRegression).predict(rows)["prediction"].dtype == bool


def test_infinity_can_mark_a_missing_value():
    assert (
        len(Table(ROWS.assign(a=ROWS["a"].where(ROWS.index > 0, np.inf)), missing="inf").source().targets)
        == 59
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: Table([ROWS.assign(s="01"), ROWS.assign(s=1)], target="y", agent_column="s"),
            "'01' in one file",
        ),
        (lambda: Table([ROWS[["a", "y"]], ROWS]), "has the column 'b'"),
        (lambda: Table([ROWS[[*"yab"]], ROWS]), "give data.target by title"),
        (lambda: Table(file("smoker,sex,y\n" + "smoker,f,ill\nnever,m,well\n" * 20)), "may be a header"),
        (lambda: Table(file("id,a,y\np,1,2\nq,2,3\nTotal (n=2),3,5\n"), ignore="id"), "looks like a total"),
        (
            lambda: Table(ROWS.assign(y=ROWS.index % 3), test_path=ROWS.assign(y=1 + ROWS.index % 3)),
            "other labels",
        ),
    ],
)
def test_a_doubtful_table_is_refused(make, message):
    with pytest.raises(SettingError, match=message):
        fit(make(), SoftmaxRegression)


def test_a_model_that_would_overwrite_the_data_is_refused():
    model = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Linear(3, 1), torch.nn.Flatten(0))
    with pytest.raises(SettingError, match="changes the data in place"):
        train(model, loss=torch.nn.MSELoss())
