"""Imports torch and Lightning in the least time, for a process that is ours alone."""

import gc
import sys
from importlib import import_module


def import_libraries() -> None:
    """Their many objects last to the end. Looking for garbage among them, now and at exit, costs seconds."""
    if "lightning" not in sys.modules:
        gc.disable()
        try:
            import_module("fedsgd.training.run")
        finally:
            gc.freeze()
            gc.enable()
