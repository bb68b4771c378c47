"""Stands for the checkout's `models/` folder. In a wheel the real package takes precedence."""

from typing import TYPE_CHECKING

from fedsgd._checkout import forward

if TYPE_CHECKING:
    from models import *  # noqa: F403, TID251

forward(__name__)
