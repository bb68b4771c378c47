"""A long file that Arrow splits gives what it gives when Python reads it line by line."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsgd import SettingError
from fedsgd.datamodules import Table
from fedsgd.datamodules.sheets import Column, Layout, Markers, delimited, formats, open_sheet

ROWS = 130
CELLS = [
    *["", " ", "NA", "?", "nan", "inf", "none", "north", "Total", "\ufeff1", "\0", "\xa0", "x", "y"],
    *["01", "1.50", "+2", "−3", "-0", "1e400", "1E-7", "5.", ".5", " 7 ", "٣", "1_0", "0x1F", "1 000"],
    *["1,234", "1.234", "2,5", '"4"', ' "4"', '"4" ', '""', '"a,b"', '"a;b"', '"a""b"', '"a\nb"', '"', 'a"b'],
    *["0.1234567890123456789012", "9007199254740993", "1" * 400, "\n"],
]


@pytest.fixture(autouse=True, scope="module")
def short_files_count_as_long():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_LONG_LINES", 110)
        yield


def grid(mark="."):
    values = np.random.default_rng(0).normal(size=(ROWS, 2)).round(4)
    return [
        [str(a).replace(".", mark), "ab"[row % 2], str(row % 7), str(b).replace(".", mark)]
        for row, (a, b) in enumerate(values)
    ]


def outcome(action):
    try:
        return action()
    except SettingError as error:
        return str(error)


def all_that_is_read(path, layout):
    sheet = open_sheet("data.path", path, layout)
    columns = [Column(sheet, place, Markers()) for place in range(len(sheet.columns))]
    return (
        (sheet.header, sheet.numbers.tolist(), sheet.remark, sheet.ends_empty, outcome(sheet.refuse_totals)),
        [(x.labels().tolist(), x.markers_found(), x.has_numbers()) for x in columns],
        [outcome(lambda x=x: x.numbers().tobytes()) for x in columns],
    )


def both_ways(action):
    quick = outcome(action)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "split_in_bulk", lambda *arguments: None)
        return quick, outcome(action)


@settings(max_examples=150)
@given(
    form=st.sampled_from([(",", "."), (", ", "."), (";", ","), ("\t", ".")]),
    top=st.sampled_from(
        ["", "x|kind|n|y\n", '"x"|"kind"|"n"|"y"|\n', "A title\n\nx|kind|n|y\n", "0|1|2|3\n"]
    ),
    slips=st.lists(
        st.tuples(
            st.sampled_from([3, *range(96, 102), 120, ROWS - 1]), st.integers(0, 3), st.sampled_from(CELLS)
        ),
        max_size=2,
    ),
    line=st.sampled_from([None] * 6 + ["", "|||", "x|kind|n|y", "1|a|2", "1|a|2|3|"]),
    ending=st.sampled_from(["\n", "\r\n", "\n", "|\n"]),
    layout=st.sampled_from([Layout(), Layout(), Layout(skip_lines=2), Layout(decimal="point")]),
)
def test_any_slip_is_read_alike(tmp_path_factory, form, top, slips, line, ending, layout):
    rows = grid(form[1])
    for row, column, cell in slips:
        rows[row][column] = cell
    if line is not None:
        rows[115] = [line]
    path = tmp_path_factory.getbasetemp() / "slips.csv"
    path.write_bytes((top + "".join("|".join(row) + ending for row in rows)).replace("|", form[0]).encode())
    quick, slow = both_ways(lambda: all_that_is_read(path, layout))
    assert quick == slow


def test_an_ordinary_file_goes_through_arrow_and_gives_the_same_rows(tmp_path):
    lines = [f'{a},"{kind}",{"NA" if n == "3" else n},{y}' for a, kind, n, y in grid()]
    (path := tmp_path / "a.csv").write_text("\n".join(["x,kind,n,y", *lines, "", ""]))
    assert not isinstance(open_sheet("data.path", path, Layout()).columns[0], np.ndarray)
    quick, slow = both_ways(lambda: Table(path).create(None, 0))
    assert quick.features.equal(slow.features)
    assert quick.targets.equal(slow.targets)
    assert quick.notes == slow.notes
