"""Run the studies in experiments/, and put their figures in the gallery."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from fedsgd.cli import commands, settings  # noqa: E402
from fedsgd.errors import FedSGDError  # noqa: E402


def main() -> None:
    studies = {path.stem: path for path in sorted(ROOT.glob("experiments/*.yaml"))}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(studies)}")
    parser.add_argument(
        "--gallery", type=Path, default=ROOT / "docs" / "gallery", help="where the figures go"
    )
    parser.add_argument("--out", type=Path, help="keep each study's folder here")
    parser.add_argument("--mnist", help="a table of MNIST digits, without which federated_mnist is left out")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in studies]:
        parser.error(f"there is no study {unknown[0]}; the choices are {', '.join(studies)}")
    options.gallery.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.names or studies:
            print(f"\n{name}", flush=True)
            needed = ["--data.path", options.mnist] if name == "federated_mnist" else []
            if None in needed:
                print("It is left out, since there is no --mnist.")
                continue
            folder = Path(options.out or scratch) / name
            try:
                study = commands.study(settings.gather(["--config", str(studies[name]), *needed]), folder)
            except FedSGDError as error:
                sys.exit(f"error: {error}")
            if failed := [cell.name for cell in study.cells if cell.status == "refused"]:
                sys.exit(f"error: {name} is incomplete without {failed[0]}")
            shutil.copyfile(folder / "curves.png", options.gallery / f"{name}.png")


if __name__ == "__main__":
    main()
