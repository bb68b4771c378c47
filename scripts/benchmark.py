"""Times fedsgd beside hand-written JAX, and a user's optimizer beside a plain PyTorch loop.

python scripts/benchmark.py                        # everything, on one core
python scripts/benchmark.py token features=64      # one workload, at other sizes
python scripts/benchmark.py --device cuda          # both sides on the GPU
python scripts/benchmark.py --scaling              # how time and memory grow with the job
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

STREAMS = ("queue", "sticky", "age", "series", "autoregression", "process", "ranking")
NAMES = ("stream", "montecarlo", "token", "fedavg", "diffusion", "softmax", *STREAMS, "user_rule")
GPU_NAMES = ("montecarlo", "token", "fedavg", "diffusion")  # The others are single runs.
MANY_RUNS = 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("items", nargs="*", help=f"any of {', '.join(NAMES)}, and SIZE=NUMBER")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="where both sides run")
    parser.add_argument("--cores", type=int, help="how many cores both sides may use: 1, or all with a GPU")
    parser.add_argument("--seconds", type=float, default=5, help="about how long each baseline should take")
    parser.add_argument(
        "--graph", type=Path, help="only time a token and diffusion on this graph file, and on a ring"
    )
    parser.add_argument("--scaling", action="store_true", help="only measure how time and memory grow")
    options = parser.parse_args()
    sizes = {
        key: int(float(value)) for key, _, value in (item.partition("=") for item in options.items) if value
    }
    on_gpu = options.device == "cuda"
    names = [item for item in options.items if "=" not in item] or list(GPU_NAMES if on_gpu else NAMES)
    if unknown := set(names) - set(NAMES):
        parser.error(f"there is no workload {unknown.pop()}")

    # The libraries size their thread pools when they are imported.
    if cores := options.cores or int(not on_gpu):
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        os.environ["OMP_NUM_THREADS"] = str(cores)
    os.environ["JAX_PLATFORMS"] = options.device
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would take most of the card for itself.
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    import pandas as pd
    import torch

    if options.scaling:
        from benchmarks import scaling

        print(scaling.compare().to_string(index=False, float_format="{:.3g}".format))
        return
    try:
        from benchmarks import compare, user_rule
    except ModuleNotFoundError as error:
        parser.exit(1, f"{error}. Install the extra: pip install -e '.[benchmark]'\n")

    if options.graph:
        print(compare.graph_costs(options.graph).to_string(index=False, float_format="{:.3g}".format))
        return
    workloads = [name for name in names if name != "user_rule"]
    if unknown := set(sizes).difference(*map(compare.sizes_of, workloads)):
        parser.error(f"the chosen workloads have no size {unknown.pop()}")
    jobs = [(name, sizes) for name in workloads]
    if on_gpu:
        if not torch.cuda.is_available():
            parser.exit(1, "torch finds no GPU.\n")
        print(torch.cuda.get_device_name(), flush=True)
        if "runs" not in sizes:
            few = [name for name in workloads if compare.sizes_of(name)["runs"] < MANY_RUNS]
            jobs += [(name, sizes | {"runs": MANY_RUNS}) for name in few]
    with tempfile.TemporaryDirectory() as os.environ["FEDSGD_CACHE"]:  # So that compiling is timed cold.
        tables = [[compare.compare(name, options.seconds, chosen, options.device) for name, chosen in jobs]]
        tables.append(list(user_rule.compare(options.seconds)) if "user_rule" in names else [])
    for rows in filter(None, tables):
        print(
            pd.DataFrame(rows).sort_values("ratio").to_string(index=False, float_format="{:.4g}".format),
            end="\n\n",
        )


if __name__ == "__main__":
    main()
