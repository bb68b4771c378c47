"""Stands for the checkout's `datamodules/` folder. In a wheel the real package takes precedence."""

from typing import TYPE_CHECKING

from fedsgd._checkout import forward

if TYPE_CHECKING:
    from datamodules import *  # noqa: F403, TID251

forward(__name__)
