"""What TensorBoard is told, and what it then shows in a real browser."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from selenium import webdriver
from selenium.common import TimeoutException
from selenium.webdriver.support.wait import WebDriverWait
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedsgd
from fedsgd.datamodules import SyntheticLinear
from fedsgd.models import LinearRegression
from fedsgd.optim import GradientDescent

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1500,1500",
]
# TensorBoard's dashboards lie in nested shadow roots, which a selector does not enter.
DEEP = """
const deep = (root, selector) => [...root.querySelectorAll('*')].flatMap(element => [
    ...(element.matches(selector) ? [element] : []),
    ...(element.shadowRoot ? deep(element.shadowRoot, selector) : []),
]);
"""
CHARTS = """
return Object.fromEntries(deep(document, arguments[0]).map(card => [
    card.shadowRoot.querySelector('tf-card-heading').displayName,
    [...card.shadowRoot.querySelectorAll('.match-list-entry')].map(entry => entry.textContent),
]));
"""
ROWS = """
return deep(document, 'tf-hparams-table-view')
    .flatMap(view => deep(view.shadowRoot, 'vaadin-grid-cell-content'))
    .map(cell => cell.textContent.trim());
"""


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder, parts = tmp_path_factory.mktemp("logs"), (LinearRegression(), SyntheticLinear(3))
    settings = {"steps": 200, "points": 10, "runs": 20, "verbose": False, "metrics": ["risk", "msd"]}
    fedsgd.train(*parts, optimizer=GradientDescent(lr=0.03), out=folder / "run", **settings)
    fedsgd.sweep(*parts, sweep={"optimizer.lr": [0.01, 0.02]}, out=folder / "study", **settings)
    return folder


def test_the_charts_hold_the_curves_their_bands_and_the_theory(logs):
    table, events = fedsgd.load(logs / "run").table(), EventAccumulator(str(logs / "run")).Reload()
    expected = {
        "msd": table["msd"],
        "stderr/msd": table["msd_stderr"],
        "view/msd_db": 10 * np.log10(table["msd"]),
        "view/msd_db/high": 10 * np.log10(table["msd"] + 2 * table["msd_stderr"]),
        "view/msd_db/theory_exact": 10 * np.log10(table["msd_exact"]),
        "view/risk/low": table["risk"] - 2 * table["risk_stderr"],
    }
    for tag, values in expected.items():
        assert [event.step for event in events.Scalars(tag)] == table["step"].tolist()
        np.testing.assert_allclose([event.value for event in events.Scalars(tag)], values, 1e-6, 1e-12)


@pytest.fixture
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("chromium and chromedriver are not both on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in FLAGS + ["--no-sandbox"] * is_root:  # It does not start as root otherwise.
        options.add_argument(flag)
    with webdriver.Chrome(options=options, service=webdriver.ChromeService(driver)) as started:
        yield started


@pytest.fixture
def address(browser, logs):
    command = [
        sys.executable,
        "-m",
        "tensorboard.main",
        "--logdir",
        logs,
        "--host",
        "127.0.0.1",
        "--port",
        "0",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+/", line) for line in server.stderr)
            yield next(filter(None, found))[0]
        finally:
            server.terminate()


def wait_for(browser, page, is_shown):
    """The server reads the runs while it serves, so a page that was opened too soon is opened again."""
    for attempts_left in reversed(range(6)):
        browser.get("about:blank")
        browser.get(page)
        try:
            return WebDriverWait(browser, 10, poll_frequency=0.2).until(lambda _: is_shown())
        except TimeoutException:
            if not attempts_left:
                raise


def test_a_browser_shows_a_run_and_a_sweep(browser, address):
    def has_series(card, title, *endings):
        names = " ".join(browser.execute_script(DEEP + CHARTS, card).get(title, ()))
        return all(f"{ending} ({run})" in names for ending in endings for run in runs)

    def has_charts():
        return (
            has_series("tf-custom-scalar-multi-line-chart-card", "msd (dB)", "msd_db", "exact", "bound")
            and has_series("tf-custom-scalar-margin-chart-card", "msd (dB)", "msd_db")
            and has_series("tf-custom-scalar-margin-chart-card", "risk", "risk")
        )

    def has_settings():
        cells = set(browser.execute_script(DEEP + ROWS))
        return cells >= {*runs, "optimizer.lr", "0.010000", "0.020000", "0.030000", "msd"}

    runs = ["run", "study/1_lr=0.01", "study/2_lr=0.02"]
    wait_for(browser, f"{address}#custom_scalars", has_charts)
    wait_for(browser, f"{address}#hparams", has_settings)
