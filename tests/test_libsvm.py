"""The LIBSVM reader, against scikit-learn's and against the reference of news20."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import train
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import dump_svmlight_file, load_svmlight_files
from test_sparse import matrices

from fedsgd import SettingError
from fedsgd.datamodules import LibSVM
from fedsgd.models import LogisticRegression
from fedsgd.sparse import SparseRows


def written(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


def summary_of(data):
    return json.loads(json.dumps(data.source().report(None, None)))


@given(matrices(), matrices(), st.booleans(), st.booleans(), st.booleans())
def test_the_reader_agrees_with_scikit_learn(own, apart, zero_based, unit_length, sparse):
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(Path(folder) / name) for name in ("own", "apart")]
        for matrix, path in zip((own, apart), paths, strict=True):
            matrix[-1, -1] = 0.5  # A file of empty rows alone is refused.
            dump_svmlight_file(matrix, np.arange(len(matrix)) % 3 - 1, path, zero_based=zero_based)
        expected = load_svmlight_files(paths)
        data = LibSVM(*paths, unit_length=unit_length, sparse=sparse)
        rows, new = data.source(), torch.cat([*LibSVM.features_of(summary_of(data), paths[1])])
    for features, reference in (
        (rows.features, expected[0]),
        (rows.test[0], expected[2]),
        (new, expected[2]),
    ):
        values = reference.toarray()
        lengths = np.linalg.norm(values, axis=1, keepdims=True) if unit_length else 1
        np.testing.assert_allclose(features.numpy(), values / np.where(lengths, lengths, 1), rtol=1e-14)
    assert rows.targets.tolist() == expected[1].tolist()
    assert rows.test[1].tolist() == expected[3].tolist()


def test_rows_of_any_size_get_unit_length(tmp_path):
    path = written(tmp_path, "a", "1 1:3e200 2:-4e200\n2 1:-3e-200 2:-4e-200\n1\n2 2:0\n")
    features = LibSVM(path, unit_length=True).source().features
    np.testing.assert_allclose(features, [[0.6, -0.8], [-0.6, -0.8], [0, 0], [0, 0]])


def test_positive_labels_are_merged_and_reported(tmp_path):
    own = written(tmp_path, "own", "10 1:1\n2 2:1\n+1 1:2\n-1 2:3\n2 1:1\n")
    data = LibSVM(own, written(tmp_path, "apart", "-1 3:1\n10 1:1\n"), positive=[10, 1])
    assert data.source().targets.tolist() == [1, 0, 1, 0, 0]
    assert data.source().test[1].tolist() == [0, 1]
    summary = train(LogisticRegression(), data, steps=1).summary
    assert summary["labels"] == ["-1, 2", "1, 10"]
    assert summary["libsvm"] == {"first_index": 1, "width": 3, "unit_length": False, "positive": ["1", "10"]}
    with pytest.raises(SettingError, match="names 3, but the target's labels are '-1', '1', '2', '10'"):
        LibSVM(own, positive=3).source()
    with pytest.raises(SettingError, match=r"has the label '0', which data\.path lacks"):
        LibSVM(own, written(tmp_path, "other", "0 1:1\n"), positive=1).source()


def test_new_rows_keep_the_trained_indices(tmp_path):
    def features(trained_on, text):
        summary = summary_of(LibSVM(written(tmp_path, "own", trained_on)))
        return [*LibSVM.features_of(summary, written(tmp_path, "new", text))]

    assert features("1 0:1 2:1\n", "77 1:5\n")[0].tolist() == [[0, 5, 0]]
    assert features("1 1:1 3:1\n", "77 1:5\nnan\n")[0].tolist() == [[5, 0, 0], [0, 0, 0]]
    assert [len(chunk) for chunk in features("1 1000000:1\n", "0 1:1\n" * 5)] == [2, 2, 1]
    for index in (0, 4):
        with pytest.raises(SettingError, match=f"row 2 of .*new has the index {index}, .* indices 1 to 3"):
            features("1 1:1 3:1\n", f"0 1:1\n0 {index}:1\n")
    with pytest.raises(SettingError, match="header is for tables"):
        LibSVM.features_of({}, tmp_path / "new", header=True)
    with pytest.raises(SettingError, match="not that of a training on a LIBSVM file"):
        LibSVM.features_of({}, tmp_path / "new")


def test_a9a_stays_dense(shared):
    rows = LibSVM(shared / "libsvm/a9a", shared / "libsvm/a9a.t").source()
    assert not isinstance(rows.features, SparseRows)
    assert "held dense" in rows.notes[0]


def test_news20_gives_its_reference_optimum(shared):
    data = LibSVM(shared / "libsvm/news20.bz2", positive=range(1, 11), unit_length=True)
    result = train(LogisticRegression(l2=1e-4, bias=False), data, steps=1, engine="eager", metrics=None)
    assert "held sparse" in " ".join(result.summary["notes"])
    assert result.summary["optimum"]["risk"] == pytest.approx(0.2872739272, abs=1e-10)
    assert result.optimum.norm().item() == pytest.approx(42.308069, abs=1e-6)
    rows = data.source()
    is_right = (rows.features @ result.optimum > 0) == rows.targets
    assert is_right.double().mean().item() == pytest.approx(0.9659, abs=5e-5)
