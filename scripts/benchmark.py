"""Times fedsgd beside what a user would otherwise run. A ratio above 1 means that fedsgd is faster.

python scripts/benchmark.py --seconds 0.3          # a first look at all the usual groups, on one core
python scripts/benchmark.py sizes --only token     # some rows of one group
python scripts/benchmark.py token features=64      # one workload against JAX, at other sizes
python scripts/benchmark.py --device cuda          # both sides on the GPU
"""

import argparse
import os
import sys
from pathlib import Path


def main() -> None:
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from benchmarks.report import GROUPS, USUAL, Options, Unavailable, report

    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="groups:\n" + "\n".join(f"  {name:11}{about}" for name, (_, about) in GROUPS.items()),
        formatter_class=argparse.RawTextHelpFormatter,
    )
    add = parser.add_argument
    add("items", nargs="*", help="groups, or workloads and SIZE=NUMBER")
    add("--seconds", type=float, default=5, help="about how long each timed call should take")
    add("--only", default="", metavar="PATTERN", help="only the rows whose names match")
    add("--csv", type=Path, metavar="FILE", help="also write the rows here, as they finish")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="where both sides of the workloads run")
    add("--cores", type=int, help="how many cores both sides may use: 1, or all with a GPU")
    add("--data", type=Path, metavar="FOLDER", help="a folder that holds libsvm/news20.bz2")
    add("--pfl", metavar="PYTHON", help="a Python 3.12 that has pfl and torch")
    add("--graph", type=Path, metavar="FILE", help="run the group graph on this file")
    add("--scaling", action="store_true", help="run the group scaling")
    given = parser.parse_intermixed_args()

    on_gpu = given.device == "cuda"
    pairs = [item.partition("=") for item in given.items]
    sizes = {key: int(float(value)) for key, _, value in pairs if value}
    workloads = [key for key, _, value in pairs if not value and key not in GROUPS]
    asked = {"workloads": workloads or sizes, "scaling": given.scaling, "graph": given.graph}
    groups = [name for name in GROUPS if name in given.items or asked.get(name)]
    can_pin = hasattr(os, "sched_setaffinity")
    processors = sorted(os.sched_getaffinity(0)) if can_pin else []

    # The libraries size their thread pools when they are imported.
    if cores := given.cores or int(not on_gpu):
        if can_pin:
            os.sched_setaffinity(0, processors[:cores])
        os.environ["OMP_NUM_THREADS"] = str(cores)
    os.environ["JAX_PLATFORMS"] = given.device
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would take most of the card for itself.
    if on_gpu:
        import torch

        if not torch.cuda.is_available():
            parser.exit(1, "torch finds no GPU.\n")
        print(torch.cuda.get_device_name(), flush=True)

    options = Options(
        given.seconds, given.device, workloads, sizes, given.data, given.pfl, given.graph, processors
    )
    try:
        rows = report(groups or (["workloads"] if on_gpu else USUAL), options, given.only, given.csv)
    except Unavailable as error:
        parser.error(str(error))
    sys.exit(any("failed" in row for row in rows))


if __name__ == "__main__":
    main()
