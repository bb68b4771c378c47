"""The kinds of part, where their built-in classes live, and what each class takes."""

import inspect
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

# The parts that act on messages.
LINKS = ("attack", "compression", "channel", "privacy", "fusion")
# Short names are looked up in these modules, in order.
HOMES = {
    "model": ("fedsgd.models",),
    "data": ("fedsgd.datamodules",),
    "sampler": ("fedsgd.samplers",),
    "optimizer": ("fedsgd.optim", "torch.optim"),
    "scheduler": ("torch.optim.lr_scheduler",),
    "cooperation": ("fedsgd.cooperation",),
    **dict.fromkeys(LINKS, ("fedsgd.links",)),
}
# Classes there that flags cannot name: bases, and those that need Python objects.
ABSTRACT = frozenset(
    {
        "Optimizer",
        "LRScheduler",
        "Sampler",
        "Cooperation",
        "NetworkMethod",
        "LinearModel",
        "Arrays",
        "Process",
        "Averaging",
        "Attack",
        "Compression",
        "Privacy",
        "Fusion",
    }
)
OPTIONAL = ("scheduler", *LINKS)
# Arguments that are parts themselves, and their kinds.
NESTED = {"source": "sampler", "server_optimizer": "optimizer"}
# Training calls these itself, with what only it knows: the data's sizes, the parameters.
FACTORIES = ("model", "optimizer", "scheduler")
# Arguments that training fills in.
SUPPLIED = {"optimizer": ("params",), "scheduler": ("optimizer",)}
# Stands in config.yaml for a Python object that text cannot hold.
UNRECORDED = "<given from Python>"


def kind_of(key: str) -> str:
    """Of the part under a key such as sampler or cooperation.server_optimizer."""
    first, *inner = key.split(".")
    return NESTED.get(inner[-1], first) if inner else first


def home_of_base(kind: str) -> tuple[str, str]:
    """The module and the name of the class that all parts of this kind derive from."""
    return {
        "model": ("torch.nn", "Module"),
        "data": ("fedsgd.data", "AgentData"),
        "optimizer": ("torch.optim", "Optimizer"),
        "scheduler": ("torch.optim.lr_scheduler", "LRScheduler"),
    }.get(kind, (HOMES[kind][0], kind.capitalize()))


def base_of(kind: str) -> type:
    module, name = home_of_base(kind)
    return getattr(import_module(module), name)


def built_in_class(kind: str, name: Any) -> type | None:
    """By its short name. It imports nothing that the name itself chooses."""
    found = (getattr(import_module(home), str(name), None) for home in HOMES[kind])
    return next((cls for cls in found if inspect.isclass(cls) and issubclass(cls, base_of(kind))), None)


def parameters(cls: Any) -> dict[str, inspect.Parameter]:
    """The constructor's named arguments, with those of the base classes that its **kwargs reach."""
    found: dict[str, inspect.Parameter] = {}
    for owner in cls.__mro__[:-1]:
        if "__init__" in vars(owner):
            _, *entries = inspect.signature(owner.__init__).parameters.values()
            named = [
                entry for entry in entries if entry.kind not in (entry.VAR_POSITIONAL, entry.VAR_KEYWORD)
            ]
            found |= {entry.name: entry for entry in named if entry.name not in found}
            if not any(entry.kind is entry.VAR_KEYWORD for entry in entries) or owner.__module__.startswith(
                "fedsgd.optim"
            ):
                break
    return found


def _brief(value: Any) -> str:
    """Data is only named, however small."""
    if isinstance(value, list | tuple):
        return f"[{', '.join([*map(_brief, value[:6]), *['…'] * (len(value) > 6)])}]"
    if shape := getattr(value, "shape", None):
        return f"<{type(value).__name__} of shape {tuple(shape) if isinstance(shape, tuple) else shape}>"
    if isinstance(value, dict):
        return "<dict>"
    if hasattr(value, "edges"):
        return f"<{value}>"
    return repr(str(value) if isinstance(value, Path) else value)


def as_call(part: Any) -> str:
    """A part's repr: its class, with the arguments that it keeps under their names, unless at the default."""
    shown = [
        f"{name}={text}"
        for name, entry in parameters(type(part)).items()
        if name in vars(part) and (text := _brief(value := vars(part)[name])) != _brief(entry.default)
        if not (isinstance(value, float) and value == entry.default)
    ]
    return f"{type(part).__name__}({', '.join(shown)})"


def is_current(part: Any, name: str, after: tuple[str, ...]) -> bool:
    """Whether the part has this attribute, and no subclass has since replaced a method that it describes."""
    for owner in (part, *type(part).__mro__):
        if name in vars(owner):
            return True
        if any(method in vars(owner) for method in after):
            break
    return False


def wants(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def called_with(function: Callable[..., Any], *arguments: Any, **offered: Any) -> Any:
    """The function's value, given those of the offered arguments that it names."""
    return function(*arguments, **{name: value for name, value in offered.items() if wants(function, name)})
