"""Tables in every format, and as people save them, against values worked out here."""

import bz2
import gzip
import json
import lzma
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import train
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch.utils.data import IterableDataset, Subset, TensorDataset

import fedsgd
from fedsgd import SettingError
from fedsgd.cli.main import main
from fedsgd.datamodules import Preprocessing, Table, TimeSeries
from fedsgd.models import LinearRegression, LogisticRegression

# From the way that pandas calls calamine.
pytestmark = pytest.mark.filterwarnings("ignore:The default load_merged_cells")

CLEAN = "dose,site,age,ill\n1.5,north,30,no\n-2.25,south,41,yes\n0.1,north,52,yes\n4,south,63,no\n"
FRAME = pd.DataFrame(
    {
        "dose": [1.5, -2.25, 0.1, 4],
        "site": ["north", "south"] * 2,
        "age": [30, 41, 52, 63],
        "ill": ["no", "yes", "yes", "no"],
    }
)
EXPECTED = ([[1.5, 1, 0, 30], [-2.25, 0, 1, 41], [0.1, 1, 0, 52], [4, 0, 1, 63]], [0, 1, 1, 0])
BODY = CLEAN.partition("\n")[2]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(text, name="table.csv"):
    Path(name).write_bytes(text.encode())
    return name


def values(table, *arguments, **chosen):
    rows = Table(table, *arguments, standardize=False, **chosen).source()
    return rows.features.tolist(), rows.targets.tolist()


def said(rows):
    return " ".join(rows.notes)


def stored(rows):
    return Preprocessing(**json.loads(json.dumps(rows.report(None, None), allow_nan=False))["preprocessing"])


def zipped(path, **members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)


def workbook(path, **sheets):
    with pd.ExcelWriter(path) as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, index=False, startrow=2, startcol=1)
            writer.sheets[name]["B1"] = "A title"


WRITERS = {
    "a.csv": lambda path: FRAME.to_csv(path),
    "a.tsv": lambda path: FRAME.to_csv(path, sep="\t", index=False),
    "A.CSV.GZ": lambda path: path.write_bytes(gzip.compress(CLEAN.encode())),
    "a.csv.bz2": lambda path: path.write_bytes(bz2.compress(CLEAN.encode())),
    "a.csv.xz": lambda path: path.write_bytes(lzma.compress(CLEAN.encode())),
    "a.zip": lambda path: zipped(path, table=CLEAN),
    "odd [name]*.txt": lambda path: path.write_text(CLEAN),
    "a.parquet": lambda path: FRAME.astype({"site": "category", "age": "Int8"}).to_parquet(path),
    "a.parquet.gz": lambda path: path.write_bytes(gzip.compress(FRAME.to_parquet())),
    "a.xlsx": lambda path: FRAME.to_excel(path),
    "titled.xlsx": lambda path: workbook(path, notes=pd.DataFrame({"read me": ["soon"]}), data=FRAME),
    "bare.xlsx": lambda path: FRAME.to_excel(path, header=False, index=False),
    "a.npz": lambda path: np.savez_compressed(path, **{name: FRAME[name].tolist() for name in FRAME}),
    "a.npy": lambda path: np.save(path, FRAME.to_records(False, column_dtypes={"site": "S5", "ill": "U3"})),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format(name):
    WRITERS[name](Path(name))
    assert values(name) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace(".", ","),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", "   "),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("ill", "ill,"),
        CLEAN.replace("\n", "\n\n , ,,\n"),
        CLEAN.replace("dose", " DOSE ").replace("ill", '"Ill"'),
        CLEAN.replace("-2.25", "−225E-2").replace("30", "30.0"),
        CLEAN.replace("1.5", '"1,5"').replace("-2.25", '"-2,25"').replace("0.1", '"0,1"'),
        "Trial 7; first arm\n\n" + CLEAN,
        "Trial 7,,,\nExported,2024,,\n,,,\n" + CLEAN,
        "patient,,,outcome\n" + CLEAN,
    ],
)
@pytest.mark.parametrize(
    "chosen", [{}, {"target": "ill", "columns": ["dose", "site", "age"]}], ids=["plain", "named"]
)
def test_a_table_as_people_save_it(text, chosen):
    assert values(saved(text), **chosen) == EXPECTED


@pytest.mark.parametrize(
    ("text", "chosen"),
    [
        (BODY, {}),
        ("0,1,2,3\n" + BODY, {}),
        ("0,1,2,label\n" + BODY, {"header": True}),
        ("dose,site,2024,ill\n" + BODY, {"target": "ill"}),
        ("Trial 7\nof 2024\n" + BODY, {"skip_lines": 2}),
        ("-,north,7,no\n" + BODY, {"missing": "-"}),
        (CLEAN + "9,north,-200.0,no\n9,?,1,no\n9,north,1,\nNone,north,1,no\n", {"missing": [-200]}),
        (CLEAN + "9,north,4,no\n", {"missing": ["age=4"]}),
    ],
)
def test_settings_settle_what_a_file_does_not(text, chosen):
    assert values(saved(text), **chosen) == EXPECTED


@pytest.mark.parametrize(
    ("text", "decimal", "number"),
    [
        ("x;y\n1.234;1\n980;2\n", "point", 1.234),
        ("x;y\n1.234;1\n980;2\n", "comma", 1234),
        ("x;y\n1 234,5;1\n980;2\n", "comma", 1234.5),
        ('x,y\n"1,234.5",1\n980,2\n', "point", 1234.5),
        ("x;y\n1,234;1\n980;2\n", None, 1.234),
        ("x;y\n1.234;1.5\n980;2\n", None, 1.234),
        ("x\ty\n1,234\t1,5\n980\t2\n", None, 1.234),
    ],
)
def test_decimal_marks(text, decimal, number):
    assert values(saved(text), decimal=decimal)[0] == [[number], [980]]


@pytest.mark.parametrize(
    ("text", "chosen", "message"),
    [
        ("", {}, "is empty"),
        ("x,y\n", {}, "no rows of data"),
        ("x;y\n1.234;1\n980;2\n", {}, "decimals or thousands"),
        ("x\ty\n1.234\t1,5\n980\t2\n", {}, "decimals or thousands"),
        ("x;y\n1,234;1.5\n980;2\n", {}, "decimals or thousands"),
        ('x,y\n"1,234",1\n980,2\n', {}, "decimals or thousands"),
        ("x;y\n1.5;1\n2,5;2\n", {}, "line 2 .* one decimal mark"),
        ("x,y\n1,5,1\n2,5,2\n", {}, "decimal commas"),
        (CLEAN.replace("south,41", "41"), {"target": "dose", "columns": "site"}, "line 3 .* lacks a value"),
        (CLEAN.replace("\n", ",\n").replace("-2.25", "-2,25"), {"target": "ill"}, "line 3 .* too many"),
        (CLEAN.replace("south,41", '"south,41'), {}, "unclosed quote from line 3"),
        (CLEAN.replace("52", "about 52"), {}, "line 4 .* 'about 52' in column 'age'"),
        (CLEAN.replace("52", "1e999"), {}, "line 4 .* not a number"),
        (CLEAN.replace("52", "5_2"), {}, "line 4 .* not a number"),
        (CLEAN.replace("ill\n", "ill\nmg,,years,\n"), {}, "line 2 .* 'mg'"),
        (CLEAN + "3.35,Total,186,\n", {}, "line 6 .* total"),
        (CLEAN + CLEAN, {}, "line 6 .* repeats the header"),
        (CLEAN.replace("0.1,north", "0.1,North"), {}, "'north' and 'North' look like one"),
        (CLEAN.replace("0.1,north", "0.1,North"), {"agent_column": "site"}, "look like one"),
        ("dose,site,2024,ill\n" + BODY, {}, "may be a header or a row of data"),
        ("site,2023,2024\n" + "a,1,2\nb,3,4\n" * 5, {}, "may be a header or a row of data"),
        ("0,1\n1,1\n0,0\n", {}, "may be a header or a row of data"),
        ("Trial 7\n" + BODY, {}, "title above"),
        ("x,y\n12 mg,1\n3 mg,2\n", {}, "numbers with units"),
        ("x,y\n$12,1\n$3.50,2\n", {}, "numbers with units"),
        ("x,y\n01/02/2024,1\n03/02/2024,2\n", {}, "dates or times"),
        ("x,y\n" + "".join(f"p{row},1\n" for row in range(30)), {}, "30 different texts in 30 rows"),
        ("x,x,y\n1,2,3\n", {}, "several columns named 'x'"),
        ("1,2,y\n5,6,7\n", {"target": "y", "columns": [1]}, "Count from the end: they are -3 and -2"),
        (CLEAN, {"target": "sick"}, "no column named 'sick'"),
        (BODY, {"target": "ill"}, "no header, so its columns are 0 to 3"),
        (CLEAN, {"columns": "dose,age"}, "list in brackets"),
        (CLEAN, {"target": 4}, "none at position 4"),
        (CLEAN, {"columns": ["dose", "ill"]}, "as the target, and also"),
        (CLEAN, {"columns": ["dose", 0]}, "asked for twice"),
        (CLEAN, {"ignore": [0, 1, 2]}, "no column left"),
        (CLEAN, {"ignore": 0, "columns": 1}, "not both"),
        (CLEAN, {"scale": 2, "standardize": True}, "undoes a scale"),
        (CLEAN, {"positive": "maybe"}, "labels are 'no', 'yes'"),
        (CLEAN, {"positive": ["no", "yes"]}, "none negative"),
        (CLEAN, {"sheet": "data"}, "for spreadsheets"),
        (CLEAN, {"agent_column": "site", "partition": "dirichlet"}, "takes no data.partition"),
        (CLEAN, {"agent_column": "site", "agents": 3}, "names 2 agents"),
        (CLEAN, {"agent_column": "age", "test_fraction": 0.5}, "holds out no row"),
        (CLEAN, {"test_path": "table.csv"}, "twice"),
        (
            CLEAN,
            {"test_path": FRAME.replace("yes", "y"), "positive": "yes"},
            "label 'y', which data.path lacks",
        ),
        ("a,b,y\n1,?,1\n,2,1\n", {}, r"no complete row.* 1 in column 'b' \(as '\?'\)"),
    ],
)
def test_a_doubtful_table_is_refused(text, chosen, message):
    with pytest.raises(SettingError, match=message):
        Table(saved(text), **chosen).source()


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.npy", lambda path: np.save(path, np.array([[Trap(), 1]])), "cannot read"),
        ("a.npz", lambda path: np.savez(path, x=np.array([[Trap(), 1]])), "cannot read"),
        ("b.npy", lambda path: path.write_bytes(pickle.dumps(Trap())), "cannot read"),
        ("a.pkl", lambda path: path.write_bytes(pickle.dumps(Trap())), "UTF-8"),
        ("a.csv", lambda path: path.write_bytes(CLEAN.encode("utf-16")), "UTF-8"),
        ("a.csv.gz", lambda path: path.write_bytes(gzip.compress(CLEAN.encode())[:-9]), "cannot read"),
        ("a.parquet", lambda path: path.write_text(CLEAN), "as Parquet"),
        ("a.xlsx", lambda path: path.write_text(CLEAN), "as a spreadsheet"),
        ("b.xlsx", lambda path: workbook(path, one=FRAME, two=FRAME), "Choose one with data.sheet"),
        ("a.zip", lambda path: zipped(path, test=CLEAN, train=CLEAN), "must hold one file"),
        ("b.zip", lambda path: path.write_text(CLEAN), "cannot read"),
        ("b.npz", lambda path: np.savez(path, x=np.eye(3), y=[1, 2]), "their lengths are"),
        ("c.npz", lambda path: np.savez(path, y=[1, 2, 3], x=np.eye(3)), "Name the array of targets"),
        ("folder", Path.mkdir, "is a folder"),
        ("*.csv", lambda path: None, "there is no file"),
    ],
)
def test_a_bad_file_is_refused_and_never_unpickled(name, write, message):
    write(Path(name))
    with pytest.raises(SettingError, match=message):
        Table(name).source()
    assert not Path("sprung").exists()


def test_a_worksheet_is_chosen_by_name_and_its_numbers_need_no_decimal_mark():
    workbook("a.xlsx", one=FRAME.iloc[:2], two=FRAME)
    assert values("a.xlsx", sheet="two", decimal="comma") == EXPECTED


WORDS = st.text('abcxyzé中 ;,"|=<$\n', min_size=1, max_size=6).map(lambda text: f"k{text}k")


@settings(max_examples=60)
@given(
    rows=st.lists(
        st.tuples(st.floats(-1e100, 1e100), st.integers(-9999, 9999), st.integers(0, 2)),
        min_size=3,
        max_size=20,
    ),
    words=st.lists(WORDS, min_size=3, max_size=3, unique_by=lambda text: tuple(text.split())),
    marks=st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("\t", ",")]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    title=st.sampled_from(["", "\ufeff", "Results\n\n"]),
)
def test_what_pandas_writes_is_read_back_exactly(rows, words, marks, line_end, title):
    frame = pd.DataFrame(
        [(x, words[kind], y) for x, y, kind in [*rows, (0.5, 0, 0)]], columns=["x", "kind", "y"]
    )
    text = frame.to_csv(sep=marks[0], decimal=marks[1], lineterminator=line_end, index=False)
    expected = np.column_stack([frame["x"], pd.get_dummies(frame["kind"])])
    assert values(saved(title + text)) == (expected.tolist(), frame["y"].tolist())


def test_a_table_of_text_alone():
    body = "red,None,average\nblue,mild,good\nred,mild,average\n"
    expected = ([[0, 1, 1, 0], [1, 0, 0, 1], [0, 1, 0, 1]], [0, 1, 0])
    for top in ("", "colour,pain,grade\n", "Survey,,\ncolour,pain,grade\n"):
        assert values(saved(top + body)) == expected


def test_names_stay_text():
    rows = Table(
        saved("id,x,y\n007,1,NA\n7,2,EU\n10,3,=1+1\n"), agent_column="id", usual_missing=False
    ).source()
    assert (rows.sizes.tolist(), rows.label_names, rows.targets.tolist()) == (
        [1] * 3,
        ["=1+1", "EU", "NA"],
        [2, 1, 0],
    )


def test_numbers_as_levels_and_merged_labels():
    text = "x,y\n10,0\n9.0,3\n2,1\n9,2.0\n"
    found = values(saved(text), categorical="x", positive=[2, "3"])
    assert found == ([[0, 0, 1], [0, 1, 0], [1, 0, 0], [0, 1, 0]], [0, 1, 0, 1])


def test_the_positive_label_gets_the_positive_score():
    frame = pd.DataFrame({"x": [-1, 1, -2, 2], "y": ["well", "ill"] * 2})
    result = train(LogisticRegression(l2=0.1), Table(frame, positive="ill"), engine="eager", steps=5)
    assert (result.model.weight.item() > 0, result.summary["labels"]) == (True, ["well", "ill"])


@pytest.fixture
def patients():
    """The target is the row's number."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.normal(5, 3, 80), "same": 0.1, "kind": random.choice([*"pqr"], 80)})
    return frame.assign(a=frame["a"].mask(random.random(80) < 0.2), y=np.arange(80))


@pytest.mark.parametrize("apart", [False, True])
def test_preprocessing_is_fitted_on_training_rows_as_scikit_learn_does(patients, apart):
    if apart:
        patients.loc[79, "kind"] = "new"
        rows = Table(
            patients[:60], "y", impute=True, test_path=patients[60:].iloc[:, ::-1], agents=3
        ).source()
        assert "only test rows have count as no level: 'new'" in said(rows)
    else:
        rows = Table(patients, impute=True, test_fraction=0.25, agents=3).source()
    training, test = (patients.iloc[targets.numpy()] for targets in (rows.targets, rows.test[1]))
    reference = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["a", "same"]),
        (OneHotEncoder(handle_unknown="ignore"), ["kind"]),
    ).fit(training)
    assert (len(training), len(test), len(rows.test_owners)) == (60, 20, 20)
    np.testing.assert_allclose(rows.features, reference.transform(training), atol=1e-14)
    np.testing.assert_allclose(rows.test[0], reference.transform(test), atol=1e-14)
    assert stored(rows).feature_names == ["a", "same", "kind=p", "kind=q", "kind=r"]
    test[["kind", "same", "a"]].to_csv("new.csv", index=False)
    np.testing.assert_allclose(stored(rows).apply("new.csv"), reference.transform(test), atol=1e-14)


def test_new_rows_without_a_header_may_lack_the_target():
    fitted = stored(Table(saved("1,10,a,20\n0,30,b,40\n1,50,a,60\n"), target=0, scale=10).source())
    for text in ("5,b,7\n", "1,5,b,7\n"):
        assert fitted.apply(saved(text)).tolist() == [[0.5, 0, 1, 0.7]]
    for text, message in [("5,7\n", "2 columns"), ("5,b,?\n", "line 1 .* no value"), ("5,B,7\n", "had 'b'")]:
        with pytest.raises(SettingError, match=message):
            fitted.apply(saved(text))


def test_one_file_for_each_agent():
    saved("y,x\n1,10\n", "site10.csv")
    saved("x,y\n2,0\n3,1\n", "site2.csv")
    saved("4,0\n?,1\n", "site3.csv")
    rows = Table(
        "site*.csv", "y", standardize=False, test_path=[np.array([[7, 0]] * k) for k in (1, 1, 2)]
    ).source()
    assert (rows.features.T.tolist(), rows.targets.tolist()) == ([[2, 3, 4, 10]], [0, 1, 0, 1])
    assert (rows.sizes.tolist(), rows.test_owners.tolist()) == ([2, 1, 1], [0, 1, 2, 2])
    assert "Read 4 rows" in said(rows)
    assert "Left out 1 more, with missing values: 1 in column 'x' (as '?')" in said(rows)
    for text, message in [("?,1\n", "site3.csv has no complete row"), ("1,2,3\n", "site3.csv has 3 columns")]:
        saved(text, "site3.csv")
        with pytest.raises(SettingError, match=message):
            Table("site*.csv", "y").source()


def test_held_out_rows_stay_with_the_agent_that_their_column_names():
    frame = pd.DataFrame({"site": [10, 9, 9, 2] * 5 + [30], "x": np.arange(21)}).assign(y=lambda x: x["site"])
    sites = torch.tensor([2, 9, 10, 30])
    for chosen in ({"test_fraction": 0.8}, {"test_path": frame[2:9]}):
        rows = Table(frame, agent_column="site", **chosen).source()
        assert rows.targets.equal(sites.repeat_interleave(rows.sizes))
        assert (rows.test[1].equal(sites[rows.test_owners]), rows.sizes.min() > 0) == (True, True)
    for test in (frame.assign(site=5), frame[["x", "y"]]):
        rows = Table(frame, agent_column="site", test_path=test).source()
        assert (len(rows.test[1]), rows.test_owners) == (21, None)


class Stream(IterableDataset):
    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __iter__(self):
        buffer = torch.empty_like(self.images[0])
        for image, label in zip(self.images, self.labels, strict=True):
            yield {"image": buffer.copy_(image), "label": "ab"[label]}


@pytest.mark.parametrize("make", [TensorDataset, Stream, lambda x, y: (x.numpy(), y.tolist())])
def test_images_keep_their_shape(make):
    images, labels = torch.arange(24, dtype=torch.uint8).view(4, 1, 2, 3), torch.tensor([1, 0, 0, 1])
    rows = Table(make(images, labels), scale=255).source()
    assert (rows.features.equal(images.double() / 255), rows.targets.equal(labels)) == (True, True)
    assert stored(rows).apply(images[:1]).equal(images[:1].double() / 255)


def test_tables_from_python():
    matrix = np.array([[1, -999.9, 0], [2, 3, 1], [4, 5, 0]], dtype=">f4")
    assert values(matrix, missing=-999.9) == ([[2, 3], [4, 5]], [1, 0])
    assert values(torch.ones(1, 2, dtype=torch.float16)) == ([[1]], [1])
    typed = FRAME.assign(ill=FRAME["ill"] == "yes").convert_dtypes()
    assert values(typed.reindex(range(5))) == EXPECTED
    dataset = TensorDataset(torch.eye(3), torch.arange(3))
    assert Table([Subset(dataset, [0]), Subset(dataset, [1, 2])]).source().sizes.tolist() == [1, 2]
    for table, message in [
        (TensorDataset(torch.eye(3), torch.eye(3)), "use Arrays for targets that are vectors"),
        (FRAME.assign(age=pd.date_range("2024", periods=4)), "dates or times"),
        (FRAME.assign(age=pd.to_timedelta([1, 2, 3, 4], "D")), "dates or times"),
        (FRAME.assign(age=[[1]] * 4), "one value in each cell"),
        (FRAME.assign(age=[1, np.inf, 3, 4]), "row 1 .* 'inf'"),
        (FRAME.assign(age=[1, 1e300, 3, 4]), "too large"),
        (7, "must be a file"),
    ]:
        with pytest.raises(SettingError, match=message):
            Table(table).source()


def test_the_notes_on_a_wide_table_are_short():
    frame = pd.DataFrame(np.eye(3, 800)).add_prefix("gene ").assign(empty=None, y=[1, 2, 2])
    notes = said(Table(frame).source())
    assert len(notes) < 700
    for fact in (
        "800 numeric, standardised",
        "constant in the training rows: 797",
        "not used: 'empty'",
        "2 (2)",
    ):
        assert fact in notes


def test_a_series_in_a_columnar_format():
    FRAME.to_parquet("a.parquet")
    assert TimeSeries("a.parquet", "age", standardize=False).source().targets.tolist() == [41, 52, 63]


def test_the_saved_config_repeats_the_run_and_holds_no_data():
    saved(CLEAN, "a1.csv"), saved(BODY + "1,north,-200,no\n", "a2.csv")
    flags = "--data.path a*.csv --data.target ill --data.positive [no] --data.missing -200 --data.ignore site"
    main(
        [
            "train",
            *f"--model LogisticRegression --data Table {flags} --steps 3 --engine eager --out a".split(),
        ]
    )
    main(["train", "--config", "a/config.yaml", "--out", "b"])
    first, second = (json.loads(Path(name, "summary.json").read_text()) for name in "ab")
    assert (first["final"], first["labels"]) == (second["final"], ["yes", "no"])
    assert Preprocessing(**first["preprocessing"]).mean == pytest.approx([0.8375, 46.5])
    train(LinearRegression(), Table(np.eye(3)), steps=1, engine="eager", out="c")
    assert yaml.safe_load(Path("c/config.yaml").read_text())["data.path"] == "<given from Python>"


def test_a_setting_of_a_table_can_be_swept(patients):
    study = fedsgd.sweep(
        LinearRegression(),
        Table(patients, agents=4, partition="dirichlet"),
        sweep={"data.alpha": [0.1, 9]},
        steps=1,
        engine="eager",
        metrics=["risk"],
        verbose=False,
    )
    notes = [" ".join(result.summary["notes"]) for result in study.results.values()]
    assert ("Dirichlet(0.1)" in notes[0], "Dirichlet(9)" in notes[1]) == (True, True)
