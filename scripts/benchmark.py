"""Times fedsgd beside hand-written JAX, and a user's optimizer beside a plain PyTorch loop.

python scripts/benchmark.py                        # everything, on one core
python scripts/benchmark.py token features=64      # one workload, at other sizes
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

NAMES = ("stream", "montecarlo", "token", "fedavg", "user_rule")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("items", nargs="*", help=f"any of {', '.join(NAMES)}, and SIZE=NUMBER")
    parser.add_argument("--cores", type=int, default=1, help="how many cores both sides may use")
    parser.add_argument("--seconds", type=float, default=5, help="about how long each baseline should take")
    options = parser.parse_args()
    sizes = {
        key: int(float(value)) for key, _, value in (item.partition("=") for item in options.items) if value
    }
    names = [item for item in options.items if "=" not in item] or list(NAMES)
    if unknown := set(names) - set(NAMES):
        parser.error(f"there is no workload {unknown.pop()}")

    # The libraries size their thread pools when they are imported.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    os.environ["OMP_NUM_THREADS"] = str(options.cores)
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    import pandas as pd

    try:
        from benchmarks import compare, user_rule
    except ModuleNotFoundError as error:
        parser.exit(1, f"{error}. Install the extra: pip install -e '.[benchmark]'\n")

    workloads = [name for name in names if name != "user_rule"]
    if unknown := set(sizes).difference(*map(compare.sizes_of, workloads)):
        parser.error(f"the chosen workloads have no size {unknown.pop()}")
    with tempfile.TemporaryDirectory() as os.environ["FEDSGD_CACHE"]:  # So that compiling is timed cold.
        tables = [[compare.compare(name, options.seconds, sizes) for name in workloads]]
        tables.append(list(user_rule.compare(options.seconds)) if "user_rule" in names else [])
    for rows in filter(None, tables):
        print(
            pd.DataFrame(rows).sort_values("ratio").to_string(index=False, float_format="{:.4g}".format),
            end="\n\n",
        )


if __name__ == "__main__":
    main()
