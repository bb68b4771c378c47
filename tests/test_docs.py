"""Every example in the manual runs, its links lead somewhere, and its reference is current."""

import inspect
import re
import runpy
import shlex
from importlib import import_module
from pathlib import Path

import pytest

from fedsgd.cli.main import main
from fedsgd.parts import HOMES, base_of

ROOT = Path(__file__).resolve().parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
BLOCK = re.compile(r"(?:`([\w.]+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
REFERENCE = runpy.run_path(str(ROOT / "scripts" / "reference.py"))


def name_of(page):
    return str(page.relative_to(ROOT))


def commands_in(code):
    lines = code.replace("\\\n", "").replace("python scripts/train.py", "fedsgd train")
    return [shlex.split(command, comments=True) for command in re.findall(r"^fedsgd (.*)", lines, re.M)]


def has_examples(page):
    blocks = BLOCK.findall(PAGES[page])
    return any(language in ("python", "yaml") or commands_in(code) for _, language, code in blocks)


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=name_of)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for file, language, code in BLOCK.findall(PAGES[page]):
        if language == "python":
            exec(code, namespace)
        elif language == "yaml":
            Path("example.yaml").write_text(code)
            main(["train", "--config", "example.yaml"])
        elif language == "text" and file:
            Path(file).write_text(code)
        else:
            for command in commands_in(code):
                main(command)
    shown = capsys.readouterr()
    assert "on the fused engine" in shown.out
    assert "on the eager engine" not in shown.out
    if page.name == "start.md":
        assert namespace["study"].final["msd_exact"].notna().tolist() == [True, False]
        assert 0 < namespace["experiment"].step < 100_000
        assert "theory/msd_exact" in next(Path("logs").rglob("metrics.csv")).read_text()
        assert "\n0,Oslo," in Path("runs/roads/agents.csv").read_text()


def test_each_first_job_takes_under_30_lines():
    assert all(code.count("\n") < 30 for *_, code in BLOCK.findall(PAGES[ROOT / "docs" / "start.md"]))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", PAGES[page]), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", BLOCK.sub("", PAGES[page])):
        file, _, anchor = target.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


def test_all_links_resolve():
    broken = [
        f"{name_of(page)}: {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    assert {path for path, _ in links_of(ROOT / "README.md")} >= {*ROOT.glob("docs/**/*.md")}


@pytest.mark.parametrize("name", REFERENCE["PAGES"])
def test_the_reference_is_current(name):
    written = PAGES[ROOT / "docs" / "reference" / f"{name}.md"]
    assert written == REFERENCE["text_of"](REFERENCE["PAGES"][name]), "run `make docs`"


@pytest.mark.parametrize("kind", [kind for kind in HOMES if kind != "scheduler"])
def test_the_reference_has_every_built_in_part(kind):
    home, base = import_module(HOMES[kind][0]), base_of(kind)
    (page,) = (page for page in REFERENCE["PAGES"].values() if page.module == home.__name__)
    exported = [getattr(home, name) for name in home.__all__]
    parts = {x.__name__ for x in exported if inspect.isclass(x) and issubclass(x, base) and x is not base}
    assert parts <= set(" ".join(page.groups.values()).split())
