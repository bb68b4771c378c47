"""Two processes on loopback give the results of one."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import rank_cases
import torch
from rank_cases import BY_COHORT, BY_RUNS, CASES, FAILING, RESUMED, halved, job, outcome

import fedsgd
from fedsgd.cli.main import main
from fedsgd.ranks import Ranks
from fedsgd.training.share import Share

ROOT = Path(__file__).resolve().parents[1]
TRAIN = [str(ROOT / "scripts" / "train.py")]
FLAGS = [
    "--model",
    "LogisticRegression",
    "--model.l2",
    "0.01",
    "--data",
    "SyntheticClasses",
    "--data.features",
    "3",
    "--data.rows",
    "6",
    "--data.agents",
    "5",
    "--sampler",
    "Sticky",
    "--cooperation",
    "Federated",
    "--optimizer.lr",
    "0.1",
    "--metrics",
    "[msd]",
    "--points",
    "5",
]


def start(*arguments, **variables):
    variables |= {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    try:
        output, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def assert_same(found, expected):
    assert isinstance(found, fedsgd.Result), found
    assert expected.weights.abs().max() > 1e-3
    torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=1e-9)
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict(), rtol=0, atol=1e-9)
    pd.testing.assert_frame_equal(found.agents, expected.agents, rtol=1e-8)
    assert found.summary["final"] == pytest.approx(expected.summary["final"], rel=1e-8)
    # The last bits of the accountant's sums depend on the number of threads.
    for key, value in expected.summary.get("privacy", {}).items():
        assert found.summary["privacy"][key] == (
            pytest.approx(value, rel=1e-13) if key == "epsilon" else value
        )


def test_a_script_in_two_processes_gives_what_it_gives_in_one(tmp_path):
    """One test, since each start of two processes takes seconds."""
    for name in RESUMED:
        fedsgd.train(**halved(name), out=tmp_path / f"begun in one {name}")
    finish(start(rank_cases.__file__, tmp_path))
    first, second = (pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(2))
    expected = {name: fedsgd.train(**case()) for name, case in CASES.items()}

    for found in (first, second):
        for name, result in expected.items():
            assert_same(found[name], result)
            pd.testing.assert_frame_equal(found[name].curves, result.curves, rtol=1e-8, atol=1e-15)
            assert found[name].summary["processes"]["shared"] == ("cohort" if name in BY_COHORT else "runs")
            is_idle = any("can help" in note for note in found[name].summary["notes"])
            assert is_idle == (name not in BY_RUNS | BY_COHORT)
        assert (found["token"].visits == expected["token"].visits).all()
        assert found["eager"].summary["engine"] == "eager"
        assert "may not be its own" in "".join(found["gossiping"].summary["notes"])
        for name in RESUMED:
            assert_same(found[f"resumed {name}"], expected[name])
        for name, case in FAILING.items():
            error = outcome(**case())
            assert isinstance(error, fedsgd.DivergenceError)
            assert (str(found[name]), vars(found[name])) == (str(error), vars(error))
        assert 0 < found["stopped"].summary["steps"] == first["stopped"].summary["steps"] < 10**9
        assert "only here" in str(found["failed"])
        assert "seed was 0, and is now 1" in str(found["unlike"])
        assert "already holds a run" in str(found["taken"])
        assert_same(found["alone"], expected["lone"])
        assert found["unseeded"].summary["finished"]
        assert "The data is not" in str(found["unlike study"])
    assert first["diverging"].run >= 3 and first["broken"].agent == 3, "they must lie in the second process"

    # The sum of 4 weights and a flag; then for each of 3 places 4 momenta and a few whole numbers.
    assert 33 + 3 * 32 < first["markov"].summary["processes"]["bytes_a_round"] < 33 + 3 * 64
    for name in RESUMED:
        resumed = fedsgd.train(**CASES[name](), out=tmp_path / f"begun in two {name}", resume=True)
        assert "resumed at step" in "".join(resumed.summary["notes"])
        assert_same(resumed, expected[name])

    study, stored = rank_cases.study(), fedsgd.load(tmp_path / "study")
    assert [cell.status for cell in stored.cells] == ["finished", "diverged", "finished"]
    for name, result in study.results.items():
        for results in (first["study"], second["study"], stored.results):
            pd.testing.assert_frame_equal(results[name].curves, result.curves)
        for results in (first["study"], second["study"]):
            torch.testing.assert_close(results[name].model.state_dict(), result.model.state_dict())
    assert all(any((tmp_path / "study" / cell.folder).glob("events.*")) for cell in stored.cells)


def assert_as_in_one_process(folder, *flags):
    main(["train", *FLAGS, *flags, "--out", f"{folder}.one"])
    found, expected = fedsgd.load(folder), fedsgd.load(f"{folder}.one")
    torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=1e-9)
    assert found.summary["final"] == pytest.approx(expected.summary["final"], rel=1e-9)
    return found.summary


def test_torchrun_as_two_nodes_shares_out_runs_that_do_not_divide(tmp_path):
    torchrun = f"-m torch.distributed.run --nnodes 2 --nproc_per_node 1 --master_port {free_port()}".split()
    torchrun += ["--master_addr", "127.0.0.1", "--local_addr", "127.0.0.1"]
    nodes = [
        start(*torchrun, "--node_rank", node, *TRAIN, *FLAGS, "--runs", 3, "--out", tmp_path / str(node))
        for node in range(2)
    ]
    assert ["in 2 processes" in finish(node) for node in nodes] == [True, False]
    assert assert_as_in_one_process(tmp_path / "0", "--runs", "3")["processes"]["shared"] == "runs"
    assert not (tmp_path / "1").exists()


def test_a_lightning_trainer_with_ddp_under_slurm(tmp_path):
    script = """if True:
        import sys, lightning, torch, fedsgd, rank_cases
        from fedsgd.cooperation import Federated
        settings = rank_cases.job(cooperation=Federated(2))
        data, _ = settings.pop("data"), settings.pop("verbose")
        experiment = fedsgd.Experiment(**settings)
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, default_root_dir=sys.argv[1]
        )
        trainer.fit(experiment, data)
        if trainer.is_global_zero:
            torch.save(experiment.result().weights, sys.argv[1] + "/weights.pt")
        fedsgd.train(**rank_cases.job(runs=3), devices=2, out=sys.argv[1] + "/after")
    """
    slurm = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_STEP_NUM_TASKS": "2"}
    slurm |= {"SLURM_NODELIST": "127.0.0.1", "SLURM_NODEID": "0", "MASTER_PORT": free_port()}
    for task in [start("-c", script, tmp_path, **slurm, SLURM_PROCID=x, SLURM_LOCALID=x) for x in "01"]:
        finish(task)
    expected = fedsgd.train(**job(cooperation=fedsgd.cooperation.Federated(2))).weights
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), expected, rtol=0, atol=1e-9)
    after = fedsgd.load(tmp_path / "after")
    assert after.summary["processes"]["count"] == 2
    torch.testing.assert_close(after.weights, fedsgd.train(**job(runs=3)).weights, rtol=0, atol=1e-9)


def saved_step(out):
    try:
        return torch.load(out / "checkpoint.ckpt")["fedsgd"]["step"]
    except FileNotFoundError:
        return 0


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the second process through /proc")
@pytest.mark.parametrize(("victim", "runs"), [(1, "1"), (0, "3")])
def test_when_a_process_is_killed_the_other_stops_and_the_run_resumes_in_one(tmp_path, victim, runs):
    out, flags = tmp_path / "run", ["--runs", runs]
    first = start(
        *TRAIN, *FLAGS, *flags, "--steps", "1e12", "--devices", 2, "--checkpoint_seconds", 0, "--out", out
    )
    try:
        while saved_step(out) < 20:
            assert first.poll() is None, first.communicate()[1]
            time.sleep(0.05)
        second = int(Path(f"/proc/{first.pid}/task/{first.pid}/children").read_text())
        os.kill((first.pid, second)[victim], signal.SIGKILL)
        errors = first.communicate(timeout=60)[1]  # The pipes close when both have ended.
    finally:
        first.kill()
    assert first.returncode != 0
    assert "Traceback" not in errors
    assert "Another process of the job has ended" in errors
    reached = saved_step(out)
    steps = ["--steps", str(reached + 50)]
    main(["train", "--resume", str(out), *steps])
    assert f"resumed at step {reached:,}" in "".join(assert_as_in_one_process(out, *flags, *steps)["notes"])


@pytest.mark.parametrize(("runs", "size"), [(5, 2), (7, 3), (2, 4), (8, 8), (1, 3)])
def test_each_run_is_counted_once_and_the_shares_are_even(runs, size):
    shares = [Share(type("Some", (Ranks,), {"rank": rank, "size": size})(), runs) for rank in range(size)]
    assert [run for share in shares[: shares[0].holders] for run in share.own(range(runs))] == [*range(runs)]
    assert {share.runs for share in shares} <= {runs // size, -(-runs // size)} - {0}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": 0}, "devices must be a whole number"),
        ({"num_nodes": 2}, "start it with torchrun or srun"),
    ],
)
def test_a_job_that_cannot_start_says_why(settings, message):
    with pytest.raises(fedsgd.SettingError, match=message):
        fedsgd.train(**job(), **settings)


def test_a_notebook_cannot_be_run_again(monkeypatch):
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    monkeypatch.setattr(sys, "argv", ["kernel"])
    with pytest.raises(fedsgd.SettingError, match="notebook"):
        fedsgd.train(**job(), devices=2)
