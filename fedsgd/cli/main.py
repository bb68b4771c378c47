"""The `fedsgd` command. `fedsgd train` is also `python scripts/train.py`."""

import os
import sys
import traceback

from fedsgd.cli.libraries import import_libraries
from fedsgd.errors import FedSGDError, SettingError
lazy from fedsgd.cli import build, commands, help, on_runs, settings, spelling
lazy from fedsgd.engines.refusal import users_line

_ON_RUNS = ("predict", "plot")


def _run(command: str, arguments: list[str]) -> None:
    if asked := {"--help", "-h"} & set(arguments):
        others = [argument for argument in arguments if argument not in asked]
        print(help.text([] if command in _ON_RUNS else others), end="")
        return
    if command in _ON_RUNS:
        return getattr(on_runs, command)(arguments)
    spelling.check(command, given := settings.gather(arguments))
    build.check_run_settings(given)
    import_libraries()
    getattr(commands, command)(given)


def _explained(error: Exception) -> str:
    """An error that nobody foresaw is most often in the user's own code, so name their line."""
    cause = "".join(traceback.format_exception_only(error)).strip()
    return f"{cause}{users_line(error)}\nSet FEDSGD_TRACEBACK=1 to see the whole traceback."


def main(arguments: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if command not in ("train", "analyze", *_ON_RUNS, "--help", "-h"):
            raise SettingError(f"There is no command {command!r}. Try: fedsgd train --help")
        _run(command, [command, *rest] if command.startswith("-") else rest)
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        if os.environ.get("FEDSGD_TRACEBACK"):
            raise
        sys.exit(f"error: {error if isinstance(error, FedSGDError) else _explained(error)}")
