"""Serves the top-level folders of a checkout as subpackages of fedsgd. A wheel holds them inside it."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path


def forward(name: str) -> None:
    """Replace the module `fedsgd.X` by the package in the checkout's folder `X`."""
    spec = spec_from_file_location(name, Path(__file__).parents[1] / name.rpartition(".")[2] / "__init__.py")
    assert spec and spec.loader
    sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
