"""The benchmark runs, and keeps its rows when one of them fails. Its timings are not tested."""

import gc

import pandas as pd

from benchmarks import features
from benchmarks.report import Options, report
from benchmarks.timing import job


def test_rows_are_reported_worst_first_beside_one_that_fails(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setitem(features.FLAGS, "Sticky", "--sampler.mixing_time -1")
    chosen = "Sticky|FullBatch|Sequential|news20"
    report(["features", "peers"], Options(seconds=0.001), chosen, tmp_path / "rows.csv")
    rows = pd.read_csv(tmp_path / "rows.csv", index_col="row")
    assert "mixing_time" in rows.loc["sampler Sticky", "failed"]
    assert "--data" in rows.loc["sparse logistic, news20", "skipped"]
    table = capsys.readouterr().out
    worst, best = rows["ratio"].dropna().sort_values().index
    assert table.index(worst) < table.index(best)


def test_the_flags_of_every_feature_are_still_understood():
    for plain, flags in features.rows().values():
        job(f"{features.PLAIN[plain]} {flags}")
