"""Every example in the manual runs."""

import re
import shlex
from pathlib import Path

import pytest

from fedsgd.cli.main import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(code, namespace)
        elif language == "yaml":
            Path("example.yaml").write_text(code)
            main(["train", "--config", "example.yaml"])
        else:
            lines = code.replace("\\\n", "").replace("python scripts/train.py", "fedsgd train")
            for command in re.findall(r"^fedsgd (.*)", lines, re.M):
                main(shlex.split(command, comments=True))
    shown = capsys.readouterr().out
    assert "on the fused engine" in shown
    assert "on the eager engine" not in shown
