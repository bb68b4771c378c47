"""How tracing gives up, and how it tells the user where."""

import site
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from fedsgd.errors import FedSGDError

_LIBRARIES = frozenset(
    {"fedsgd", "torch", "numpy", "scipy", "networkx", "lightning", *sys.stdlib_module_names}
)
_INSTALLED = (*site.getsitepackages(), sysconfig.get_path("stdlib"))

_raised: ContextVar[list[Untraceable] | None] = ContextVar("raised", default=None)


class Untraceable(FedSGDError):
    """The step does something that a compiled kernel could not repeat faithfully."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        if (raised := _raised.get()) is not None:
            raised.append(self)


class Unsuited(FedSGDError):
    """The GPU cannot run this step, or there is none."""


@contextmanager
def unswallowed() -> Iterator[None]:
    """Raise any refusal from inside, even one that the traced code caught with its own `except`."""
    raised: list[Untraceable] = []
    token = _raised.set(raised)
    try:
        yield
    finally:
        _raised.reset(token)
    if raised:
        raise raised[0]


def is_library(module_name: str | None) -> bool:
    """Whether the module's code is trusted to keep no hidden state that changes a step."""
    top = (module_name or "builtins").partition(".")[0]
    # A user's file may share its name with a standard module that nothing has imported.
    file = getattr(sys.modules.get(top), "__file__", None)
    return top in _LIBRARIES and (
        top not in sys.stdlib_module_names or not file or file.startswith(_INSTALLED)
    )


def users_line(error: BaseException) -> str:
    """' (file:line)' for the innermost frame outside the libraries that this error passed, or ''."""
    frames = [
        f" ({Path(frame.f_code.co_filename).name}:{line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not is_library(frame.f_globals.get("__name__"))
    ]
    return frames[-1] if frames else ""
