"""Imports torch and Lightning in the least time, for a process that is ours alone."""

import atexit
import gc
import os
import sys
from importlib import import_module


def _hide_leak_reports() -> None:
    """Triton's C++ lists frozen objects as leaks once Python has ended. Python's own messages still show."""
    sys.stderr.flush()
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, closefd=False)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def import_libraries() -> None:
    """Their many objects last to the end. Looking for garbage among them, now and at exit, costs seconds."""
    if "lightning" not in sys.modules:
        atexit.register(_hide_leak_reports)  # It runs after the handlers of the libraries.
        gc.disable()
        try:
            import_module("fedsgd.training.run")
        finally:
            gc.freeze()
            gc.enable()
