"""Starts the other processes of a job, or finds those that torchrun or SLURM has started."""

import atexit
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from fedsgd import checks
from fedsgd.errors import RankError, SettingError
from fedsgd.ranks.group import ALONE, Group, Ranks

# A process that fedsgd has started finds in these the id of its starter, and on one machine where they meet.
_STARTER, _MEETING_FILE = "FEDSGD_STARTER", "FEDSGD_MEETING_FILE"
_ARRIVAL = timedelta(minutes=10)
_LEAVING_SECONDS = 20

Children = list[subprocess.Popen[bytes]]

_job: Group | None = None


def is_follower() -> bool:
    """Whether this process was started to repeat another one's script."""
    return os.environ.get(_STARTER) == str(os.getppid())


def _own_command() -> list[str]:
    if sys.argv[0] != "-c" and not Path(getattr(sys.modules["__main__"], "__file__", "")).is_file():
        raise SettingError(
            "With devices, each process runs your script again, so it cannot be used from a notebook or a "
            "prompt. One process already uses all cores for its runs."
        )
    return [sys.executable, *sys.orig_argv[1:]]


def _start_others(
    command: list[str], given: bytes, first: int, devices: int, cleanup: ExitStack, variables: dict[str, str]
) -> Children:
    """They print nothing but errors, and share this machine's cores."""
    if "OMP_NUM_THREADS" not in os.environ:
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(max(1, torch.get_num_threads() // devices))
    variables = variables | {_STARTER: str(os.getpid()), "OMP_NUM_THREADS": str(torch.get_num_threads())}
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    children = []
    for local in range(1, devices):
        with tempfile.TemporaryFile() as stdin:
            stdin.write(given)
            stdin.seek(0)
            place = {"RANK": str(first + local), "LOCAL_RANK": str(local)}
            children.append(
                subprocess.Popen(
                    command, env=os.environ | variables | place, stdin=stdin, stdout=subprocess.DEVNULL
                )
            )
    return children


def _meet_on_this_machine(path: str, rank: int, size: int, children: Children) -> None:
    """Through a file and the loopback interface, so that nothing can be reached from outside."""
    store = dist.FileStore(path, size)
    store.add("arrived", 1)
    while store.add("arrived", 0) < size:
        if any(child.poll() is not None for child in children) or (rank and not is_follower()):
            raise RankError("A process ended before it had joined the job. Each must reach the same call.")
        time.sleep(0.02)
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, loopback)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_ARRIVAL)


def _meet_over_the_network(rank: int, size: int) -> None:
    try:
        dist.init_process_group("gloo", rank=rank, world_size=size, timeout=_ARRIVAL)
    except RuntimeError as error:
        place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise RankError(f"The {size} processes did not meet at {place}: {error}") from error


def _cluster() -> TorchElasticEnvironment | SLURMEnvironment | None:
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    try:
        return SLURMEnvironment() if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 else None
    except RuntimeError as error:
        raise SettingError(f"devices: {error}") from error


def _first_rank(devices: int, nodes: int) -> int:
    node = os.environ.get("NODE_RANK", "")
    if nodes > 1 and not ({"MASTER_ADDR", "MASTER_PORT"} <= {*os.environ} and node in map(str, range(nodes))):
        raise SettingError(
            f"num_nodes is {nodes}, so start it with torchrun or srun. Or start it on each machine with "
            f"MASTER_ADDR and MASTER_PORT set to a port of the first, and NODE_RANK from 0 to {nodes - 1}."
        )
    return int(node) * devices if nodes > 1 else 0


def _see_off(children: Children, seconds: float | None) -> None:
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(seconds)
        child.kill()


def _connect(
    devices: int | None, nodes: int | None, command: list[str] | None, given: bytes, cleanup: ExitStack
) -> Group:
    size, children = (devices or 1) * (nodes or 1), Children()
    if cluster := None if is_follower() else _cluster():
        rank, local, started = cluster.global_rank(), cluster.local_rank(), cluster.world_size()
        if (devices and nodes and started != size) or started % size:
            raise SettingError(f"devices times num_nodes is {size}, but {started} processes were started")
        size, path = started, None
        os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
    elif is_follower():
        rank, local = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
        path = os.environ.get(_MEETING_FILE)
    else:
        rank, local, command = _first_rank(devices or 1, nodes or 1), 0, command or _own_command()
        path = None if (nodes or 1) > 1 else f"{cleanup.enter_context(tempfile.TemporaryDirectory())}/meeting"
        children = _start_others(
            command, given, rank, devices or 1, cleanup, {_MEETING_FILE: path} if path else {}
        )
        cleanup.callback(_see_off, children, _LEAVING_SECONDS)
    if path:
        _meet_on_this_machine(path, rank, size, children)
    elif not dist.is_initialized():
        _meet_over_the_network(rank, size)
    cleanup.callback(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    if torch.cuda.device_count() > 1:
        torch.cuda.set_device(local % torch.cuda.device_count())
    return Group()


@contextmanager
def launched(
    devices: int | None, num_nodes: int | None, command: list[str] | None = None, given: bytes = b""
) -> Iterator[Ranks]:
    """The job's processes. Any that have to be started run `command`, with `given` as their input.

    Under torchrun, both numbers may be None. Elsewhere None is 1.
    """
    global _job
    devices, num_nodes = (
        None if count is None else checks.count(name, count)
        for name, count in (("devices", devices), ("num_nodes", num_nodes))
    )
    size = (devices or 1) * (num_nodes or 1)
    is_implied = TorchElasticEnvironment.detect() and int(os.environ["WORLD_SIZE"]) > 1
    if size == 1 and not (is_implied and None in (devices, num_nodes)):
        yield ALONE
    elif _job:
        if not is_implied and size != _job.size and not _cluster():
            raise SettingError(
                f"This program already runs as {_job.size} processes, and cannot become {size}"
            )
        yield _job
    else:
        with ExitStack() as cleanup:
            _job = _connect(devices, num_nodes, command, given, cleanup)
            try:
                yield _job
            finally:
                _job.close()
                _job = None


def join(devices: int | None, num_nodes: int | None) -> Ranks:
    """The same, where each process runs the user's script, and the job lasts until that ends."""
    is_new, lasting = _job is None, ExitStack()
    ranks = lasting.enter_context(launched(devices, num_nodes))
    if is_new and _job:
        atexit.register(lasting.close)
    else:
        lasting.close()
    return ranks
