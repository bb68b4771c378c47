"""`fedsgd train`, from a checkout. Run it with --help."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # The root takes the place of this folder, and goes last so that it hides none of the user's modules.
    sys.path[:] = [*sys.path[1:], str(Path(__file__).resolve().parents[1])]
    from fedsgd.cli.main import main

    main(["train", *sys.argv[1:]])
