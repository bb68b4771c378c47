"""The studies in experiments/ run, and show what the gallery says of them."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).resolve().parents[1]
STUDIES = sorted(path.stem for path in ROOT.glob("experiments/*.yaml"))
PAGE = (ROOT / "docs" / "gallery.md").read_text(encoding="utf-8")


def assert_claims(name, curves):
    final = curves.groupby("cell", sort=False).last()
    if name.startswith("lms"):
        rows = curves.query("step > 0")
        assert ((rows["msd"] - rows["msd_exact"]).abs() < 4 * rows["msd_stderr"]).all()
    if name == "network_bias":
        assert (final["msd"] > 1e-3).tolist() == [True] * 3 + [False] * 3
        np.testing.assert_allclose(final["msd"], final["msd_approximate"], rtol=0.1)
    if name == "network_connectivity":
        assert final["msd"].is_monotonic_decreasing
        assert ((final["msd"] - final["msd_exact"]).abs() < 4 * final["msd_stderr"]).all()
    if name == "regret":
        ends = final.query("steps >= 1e4").groupby("rule", sort=False)
        slopes = [np.polyfit(np.log(rows["steps"]), np.log(rows["regret"]), 1)[0] for _, rows in ends]
        assert slopes == pytest.approx([0.5, 0.98], abs=0.005)
    if name == "heterogeneity":
        msd = final["msd"].to_numpy().reshape(3, 3, 2)  # Local steps, method, heterogeneity.
        assert (msd[..., 1] > 100 * msd[..., 0]).all()
        assert (msd[2, 1] > 8 * msd[0, 1]).all()
        assert (msd[2, 2] < msd[0, 2]).all()
    if name == "compression":
        whole, alone, feedback, ef21 = final["excess_risk"][:4]
        assert (alone > 0.01, feedback < 3e-4 * alone, ef21 < 3 * whole) == (True, True, True)
        assert final["bits"].iloc[3] == pytest.approx(0.1 * final["bits"].iloc[0], rel=0.1)
    if name == "federated_mnist":
        assert final.loc["FedAvgM", "test_accuracy"] > 0.95 > final.loc["FedAvg", "test_accuracy"]
    if name == "attacks":
        honest, flipped, subtle = final["excess_risk"].to_numpy().reshape(5, 3).T
        assert flipped[0] > 1 > 0.1 > flipped[1:].max()
        assert honest.argmin() == subtle.argmin() == 0
    if name == "system_identification":
        assert final["excess_risk"].tolist() == pytest.approx([0.02, 0.7, 0.13, 0.2, 0.4], rel=0.4)
    if name == "distributed_svm":
        assert final["excess_risk"].tolist() == pytest.approx([0.40, 0.23, 0.02, 0.006], rel=0.25)
    if name.startswith("steps_"):
        shown = np.array(
            [re.findall(r"0\.\d+", line) for line in PAGE.split("|---|\n")[-1].split("\n")[:5]], float
        )
        columns = {"steps_identification": [0], "steps_svm": [1], "steps_mixing": [2, 3, 4, 5]}[name]
        measured = final["excess_risk"].to_numpy().reshape(5, -1)
        # Runs with a kink in the loss part ways with the rounding of another processor.
        assert (
            abs(measured - shown[:, columns])
            < 0.05 * measured + 3 * final["excess_risk_stderr"].to_numpy().reshape(5, -1)
        ).all()
        assert final["samples"].tolist() == pytest.approx([1e5] * len(final), rel=1e-3)
    if "excess_risk_bound" in curves:
        assert not (
            curves["excess_risk"] - 4 * curves["excess_risk_stderr"] > curves["excess_risk_bound"]
        ).any()


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_of_the_gallery(name, tmp_path, monkeypatch, request):
    flags = [f"--gallery={tmp_path}", f"--out={tmp_path}"]
    if name == "federated_mnist":
        flags.append(f"--mnist={request.getfixturevalue('shared') / 'images' / 'mnist_5k.csv.gz'}")
    monkeypatch.setattr(sys, "argv", ["reproduce.py", name, *flags])
    runpy.run_path(str(ROOT / "scripts" / "reproduce.py"), run_name="__main__")
    curves = pd.read_csv(tmp_path / name / "curves.csv")
    assert set(curves["status"]) == {"finished"}
    assert (tmp_path / f"{name}.png").exists()
    assert_claims(name, curves)


def test_the_page_shows_every_study():
    assert sorted(re.findall(r"gallery/(\w+)\.png", PAGE)) == STUDIES
    assert sorted(path.stem for path in ROOT.glob("docs/gallery/*")) == STUDIES
