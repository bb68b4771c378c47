"""Help and mistyped flags are answered without torch, from a catalogue that matches the classes."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest

from fedsgd.cli import catalogue, spelling
from fedsgd.cli.build import built_in, parser_for
from fedsgd.cli.main import main
from fedsgd.cli.settings import gather
from fedsgd.parts import HOMES, SUPPLIED, parameters

ROOT = Path(__file__).resolve().parents[1]
ANSWERS = {
    "--help": "--num_nodes",
    "--help cooperation": "SCAFFOLD",
    "train --optimizer --help": "Adam",
    "train --stepz 3": "Did you mean --steps?",
    "train --target 3": "There is no flag --target.",
    "train --lr 3": "--optimizer.lr belongs to",
    "train --cooperation Federatd": "Did you mean Federated?",
    "train --model.l3 1": "Did you mean --model.l2?",
    "train --sampler.batchsize 4": "Did you mean --sampler.batch_size?",
    "train --optimizer Adam --optimizer.beta 1": "Did you mean --optimizer.betas?",
    "analyze --engine fusd": "fused",
}
_ASK = """
import sys
from fedsgd.cli.main import main
for flags in sys.argv[1:]:
    try:
        main(flags.split())
    except SystemExit as stop:
        print(stop.code)
    print("=====")
print(*{"torch", "lightning", "scipy", "pandas", "matplotlib"} & sys.modules.keys())
"""


def test_help_and_slips_are_answered_without_the_large_libraries():
    done = subprocess.run(
        [sys.executable, "-c", _ASK, *ANSWERS], cwd=ROOT, capture_output=True, text=True, check=True
    )
    *answers, imported = done.stdout.split("=====")
    for expected, answer in zip(ANSWERS.values(), answers, strict=True):
        assert expected in answer
    assert not imported.strip()


@pytest.mark.parametrize("kind", HOMES)
def test_the_catalogue_has_every_built_in_with_all_that_it_takes(kind):
    entries, classes = catalogue.entries(kind), built_in(kind)
    assert entries.keys() == classes.keys()
    for name, cls in classes.items():
        taken = parameters(cls).keys() - {*SUPPLIED.get(kind, ())}
        assert set(entries[name].arguments) == taken
        flags = parser_for(cls, kind).get_defaults(skip_validation=True).keys()
        assert {flag.split(".")[1] for flag in flags if "." in flag} <= taken
        if cls.__module__.startswith("fedsgd"):
            assert entries[name].summary == inspect.cleandoc(cls.__doc__).partition("\n")[0]


@pytest.mark.parametrize("kind", ["", *HOMES])
def test_each_page_of_help_fits_a_screen(kind, capsys):
    main(["--help", *kind.split()])
    page = capsys.readouterr().out
    assert len(page.splitlines()) <= 30
    assert max(map(len, page.splitlines())) <= 100
    assert all(name in page for name in (built_in(kind) if kind else HOMES))


@pytest.mark.parametrize(
    "flags",
    [
        "--devices 2 --num_nodes 1 --checkpoint_seconds 5 --plot.x bits --out a",
        "--optimizer my_rules.Rule --optimizer.anything 1",
        "--sampler Bernoulli --sampler.source Markov --sampler.source.transition a.csv",
        "--channel.drop 0.1 --compression none",
        "--sweep cooperation=Federated,FedProx --cooperation.proximal 1",
    ],
)
def test_the_early_check_lets_good_flags_through(flags):
    spelling.check("train", gather(flags.split()))
