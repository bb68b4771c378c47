import bz2
import gzip

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import train
from hypothesis import given
from hypothesis import strategies as st

from fedsgd import SettingError
from fedsgd.datamodules import Arrays, BreastCancer, LibSVM, SyntheticClasses, SyntheticLinear
from fedsgd.models import LinearRegression, LogisticRegression, SoftmaxRegression

CLEAN = "+1 1:0.5 3:-2\n-1 2:1e-3\n"


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("clean", CLEAN.encode()),
        ("windows", b"\xef\xbb\xbf" + CLEAN.replace("\n", " \r\n").encode()),
        ("untidy", b"# a title\n\n1.0\t1:.5  3:-2 # a remark\n\n-1 2:0.001"),
        ("from_zero", b"1 0:0.5 2:-2\n-1 1:0.001\n"),
        ("packed.gz", gzip.compress(CLEAN.encode())),
        ("packed.bz2", bz2.compress(CLEAN.encode())),
        ("odd [name]::*.txt", CLEAN.encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_libsvm_files_as_people_save_them(tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    rows = LibSVM(tmp_path / name).source()
    assert rows.features.tolist() == [[0.5, 0, -2], [0, 0.001, 0]]
    assert rows.targets.tolist() == [1, -1]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "holds no line"),
        (b"a,b\n1,2\n", "not a LIBSVM file"),
        (b"1 1:nan\n", "missing or infinite"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (b"1 2000000000:1\n" * 99, "GB"),
    ],
    ids=["empty", "csv", "nan", "utf-16", "huge"],
)
def test_bad_libsvm_files_are_refused(tmp_path, contents, message):
    (tmp_path / "file").write_bytes(contents)
    with pytest.raises(SettingError, match=message):
        LibSVM(tmp_path / "file").source()


@given(
    rows=st.integers(4, 60),
    share=st.floats(0, 1),
    partition=st.sampled_from(["iid", "contiguous", "sorted"]),
    held=st.sampled_from([0, 0.3]),
)
def test_a_partition_uses_each_row_once_in_near_equal_shares(rows, share, partition, held):
    numbers = np.arange(rows, dtype=float)
    agents = 1 + int(share * (rows // 2 - 1))
    source = Arrays(
        numbers[:, None], -numbers, agents=agents, partition=partition, test_fraction=held
    ).source()
    assert (
        sorted([*source.features[:, 0].tolist(), *(source.test[0][:, 0].tolist() if held else [])])
        == numbers.tolist()
    )
    assert torch.equal(source.targets, -source.features[:, 0])
    assert len(source.sizes) == agents
    assert source.sizes.max() - source.sizes.min() <= 1
    assert all((own.diff() > 0).all() for own in source.features[:, 0].split(source.sizes.tolist()))


def test_the_seed_fixes_the_partition():
    first, again, other = (BreastCancer(agents=5).source(seed).targets for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_standardising_sees_only_training_rows():
    rows = BreastCancer(test_fraction=0.3).source()
    assert rows.features.mean(0).abs().max() < 1e-12 < rows.test[0].mean(0).abs().min()


@pytest.mark.parametrize("labels", [(0, 1), (1, 2), (-1.0, 1.0), (False, True), ("no", "yes")])
def test_the_larger_label_is_positive(labels):
    frame = pd.DataFrame({"h": [-1.0, 1.0, -2.0, 2.0], "y": labels * 2, "site": list("bbaa")})
    result = train(
        LogisticRegression(l2=0.1),
        Arrays(frame[["h"]], frame["y"], agent_ids=frame["site"]),
        metrics=["accuracy"],
    )
    assert result.model.weight.item() > 0
    assert result.summary["final"]["accuracy"] == 1
    assert result.summary["labels"] == list(labels)


def test_labels_are_coded_for_a_model_that_a_function_makes():
    data = Arrays([[-1.0], [1.0], [-2.0]], [0, 1, 0])
    made, given = (
        train(model, data, metrics=None)
        for model in (lambda: LogisticRegression(0.1), LogisticRegression(0.1))
    )
    assert made.curves.equals(given.curves)


def test_class_labels_need_not_count_from_zero():
    result = train(SoftmaxRegression(l2=0.01), Arrays(np.eye(3), [10, 30, 20]), metrics=["accuracy"])
    assert result.model(torch.eye(3).double()).argmax(1).tolist() == [0, 2, 1]


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (LogisticRegression, lambda: Arrays(np.eye(3), [0, 1, 2]), "has 3: 0, 1, 2; SoftmaxRegression"),
        (LogisticRegression, lambda: Arrays(np.eye(3), [1, 1, 1]), "needs two classes"),
        (SoftmaxRegression, SyntheticLinear, "real numbers"),
        (LinearRegression, lambda: Arrays(np.eye(2), ["a", "b"]), "targets are text"),
        (LinearRegression, lambda: Arrays(np.eye(2), [1.0, np.nan]), r"targets holds a missing .* \[1\]"),
        (LogisticRegression, lambda: Arrays(np.eye(3), ["a", None, "b"]), "missing value at index 1"),
        (LinearRegression, lambda: Arrays(np.eye(2), [1.0]), "has 2 rows"),
        (LinearRegression, lambda: Arrays(np.eye(2), [1, 2], agent_ids=[0, 0], agents=2), "names 1 agents"),
        (LinearRegression, lambda: SyntheticLinear(covariance=[[1, 2], [2, 1]]), "positive semidefinite"),
        (LinearRegression, lambda: SyntheticLinear(3, truth=[1, 2]), "different widths"),
        (LinearRegression, lambda: SyntheticLinear(agents=2, weights=[1, 0]), "2 positive numbers"),
    ],
)
def test_data_that_does_not_fit_is_refused(model, data, message):
    with pytest.raises(SettingError, match=message):
        train(model(), data())


def test_synthetic_data_has_the_stated_law():
    covariance = [[2, -0.8], [-0.8, 1]]
    rows = SyntheticLinear(truth=[1, 2], covariance=covariance, noise_variance=0.3, rows=100_000).source()
    np.testing.assert_allclose(np.cov(rows.features.T), covariance, atol=0.03)
    assert (rows.targets - rows.features @ torch.tensor([1.0, 2]).double()).var() == pytest.approx(
        0.3, rel=0.02
    )

    rows = SyntheticClasses(classes=3, separation=2, covariance=covariance, rows=90_000).source()
    for label in range(3):
        cloud = rows.features[rows.targets == label]
        assert len(cloud) == pytest.approx(30_000, rel=0.02)
        assert cloud.mean(0).norm() == pytest.approx(2, abs=0.03)
        np.testing.assert_allclose(np.cov(cloud.T), covariance, atol=0.06)


def test_heterogeneity_is_the_agents_root_mean_square_distance():
    rows = SyntheticLinear(truth=[1, 2], agents=6, rows=4, heterogeneity=0.7, noise_variance=0).source()
    own = torch.linalg.lstsq(rows.features.view(6, 4, 2), rows.targets.view(6, 4)).solution
    np.testing.assert_allclose(own.mean(0), [1, 2])
    assert (own - own.mean(0)).square().sum(1).mean() == pytest.approx(0.7**2)
