"""The built-in parts as their source files describe them. Importing them takes seconds, because of torch."""

import ast
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from fedsgd.parts import ABSTRACT, HOMES, SUPPLIED, home_of_base


class _Import(NamedTuple):
    module: str
    name: str


class _Class(NamedTuple):
    module: str
    node: ast.ClassDef


class Entry(NamedTuple):
    home: str
    #: The first line of the docstring.
    summary: str
    arguments: list[str]


def _file_of(module: str) -> Path | None:
    package, *inner = module.split(".")
    if not (spec := find_spec(package)) or not spec.origin:
        return None
    folder = Path(spec.origin).parent
    if inner[:1] in (["models"], ["datamodules"]) and not (folder / inner[0]).is_dir():
        folder = folder.parent  # A checkout holds them beside the package.
    path = folder.joinpath(*inner)
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None)


@cache
def _members(module: str) -> dict[str, _Class | _Import]:
    """The module's classes and their aliases, and what it imports from its own package."""
    if not (file := _file_of(module)):
        return {}
    members: dict[str, _Class | _Import] = {}
    parents = module.split(".") + [""] * (file.stem == "__init__")
    for node in ast.parse(file.read_bytes()).body:
        match node:
            case ast.ClassDef():
                members[node.name] = _Class(module, node)
            case ast.Assign(targets=[ast.Name(alias)], value=ast.Name(name)) if name in members:
                members[alias] = members[name]
            case ast.ImportFrom(str(source), names, int(level)) if level or source.startswith(parents[0]):
                source = ".".join([*parents[:-level], source]) if level else source
                members |= {item.asname or item.name: _Import(source, item.name) for item in names}
    return members


def _lineage(module: str, name: str) -> Iterator[_Class]:
    """The class of this name, and then its bases, as far as they are in the same package."""
    match _members(module).get(name):
        case _Import(source, original) if source != module:
            yield from _lineage(source, original)
        case _Class(home, node):
            yield _Class(home, node)
            for base in node.bases:
                yield from _lineage(home, ast.unparse(base))


def _arguments(lineage: list[_Class]) -> Iterator[str]:
    for _, node in lineage:
        for method in node.body:
            if isinstance(method, ast.FunctionDef) and method.name == "__init__":
                yield from (entry.arg for entry in [*method.args.args[1:], *method.args.kwonlyargs])
                if not method.args.kwarg:
                    return


def entry(kind: str, name: str) -> Entry | None:
    for home in HOMES[kind] if name not in ABSTRACT and not name.startswith("_") else ():
        lineage = list(_lineage(home, name))
        ancestors = {node.name for _, node in lineage} | {
            ast.unparse(base).rpartition(".")[2] for _, node in lineage for base in node.bases
        }
        if home_of_base(kind)[1] in ancestors:
            arguments = [
                one for one in dict.fromkeys(_arguments(lineage)) if one not in SUPPLIED.get(kind, ())
            ]
            return Entry(home, (ast.get_docstring(lineage[0].node) or "").partition("\n")[0], arguments)
    return None


def entries(kind: str) -> dict[str, Entry]:
    """By short name. It is empty where the source files are not installed."""
    names = [name for home in HOMES[kind] for name in _members(home)]
    return {name: found for name in names if (found := entry(kind, name))}
