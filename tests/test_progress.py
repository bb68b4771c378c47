"""What a training says while it runs."""

import re
import sys

import pytest

import fedsgd
from fedsgd.datamodules import SyntheticLinear
from fedsgd.links import Channel
from fedsgd.models import LinearRegression
from fedsgd.training import progress


def train(**settings):
    return fedsgd.train(LinearRegression(), SyntheticLinear(3), steps=200, **settings)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_terminal_gets_a_bar_and_a_log_gets_lines(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_BAR", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    train()
    shown = capsys.readouterr().err
    assert ("\r" in shown) == is_terminal
    assert bool(re.search(r"^step 200/200 \[.* left, risk [\d.]+\]$", shown, re.M)) != is_terminal


@pytest.mark.parametrize("drop", [0, 0.1])
def test_a_channel_that_does_nothing_says_so(drop):
    notes = train(channel=Channel(drop), verbose=False).summary["notes"]
    assert any("changes no message" in note for note in notes) == (drop == 0)
