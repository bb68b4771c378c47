"""Turns a table, in a file or in memory, into titled columns of numbers or labels."""

from .cells import Column, Markers, refuse_look_alikes, spelling, text_of
from .formats import open_sheet
from .sheet import Layout, Sheet, listed, position

__all__ = [
    "Column",
    "Layout",
    "Markers",
    "Sheet",
    "listed",
    "open_sheet",
    "position",
    "refuse_look_alikes",
    "spelling",
    "text_of",
]
