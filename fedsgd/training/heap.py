"""Gives freed memory back to the system."""

import ctypes
import platform


def trim_heap() -> None:
    """glibc seldom reuses the room of a freed tensor for one of equal size, so large ones leave holes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
