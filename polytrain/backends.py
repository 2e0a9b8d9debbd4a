"""Finds the backends by name, and asks those that are loaded. `backend_base.py` declares what each provides."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from polytrain.errors import PolytrainError, require_choice
from polytrain.utils.tree import Tree

T = TypeVar("T")
Adapter = Any
"""A `Backend`. That class names the types of the layers that import this module, so it cannot be named here."""
ExportRunner = Callable[[Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]

_DEFAULT = "torch"
GPU_GUIDE = "docs/guides/install-gpu.md"


class Finding(NamedTuple):
    """A line of `polytrain doctor`, which says whether one thing works on this machine."""

    what: str
    """The thing that was checked, such as a framework or a kind of device."""
    works: bool
    """Whether it works."""
    detail: str
    """What was found if it works, and else how to get it."""

    @staticmethod
    def of(what: str, works: bool, advice: str, detail: str = "") -> "Finding":
        """Returns a finding that shows `detail` if the thing works, and else `advice`."""
        return Finding(what, works, detail if works else advice)


class CallStyle(NamedTuple):
    """How a module wants to be called."""

    forward: Callable[..., Tree]
    """The function whose signature names its arguments."""
    is_transformer: bool = False
    """Whether it is a model of Hugging Face's Transformers, which takes a dict as keywords."""
    defaults: Mapping[str, object] = {}
    """Keywords that it is given unless the batch has them."""


@cache
def adapters() -> dict[str, Adapter]:
    from importlib.metadata import entry_points

    found = {entry.name: entry.module for entry in entry_points(group="polytrain.backends")}
    if not found:
        # Run from a checkout that was never installed, where the adapters lie beside this package.
        beside = [path.parent.name for path in Path(__file__).parents[1].glob("polytrain_*/strategies")]
        found = {package.removeprefix("polytrain_"): package for package in sorted(beside)}
    return {name: import_module(module).BACKEND for name, module in found.items()}


def installed() -> list[str]:
    return [name for name, adapter in adapters().items() if find_spec(adapter.FRAMEWORK)]


def imported() -> list[Adapter]:
    """The backends whose framework this process has loaded."""
    return [adapter for adapter in adapters().values() if adapter.FRAMEWORK in sys.modules]


def choose(name: str | None) -> str:
    """`name`, else POLYTRAIN_BACKEND, else the only backend installed, else the default."""
    available = installed()
    name = name or os.environ.get("POLYTRAIN_BACKEND") or (available[0] if len(available) == 1 else _DEFAULT)
    require_choice("backend", name, adapters())
    if name not in available:
        other = f", or use the backend {available[0]!r}" if available else ""
        raise PolytrainError(
            f"The backend {name!r} needs {adapters()[name].FRAMEWORK}, which is not installed. "
            f'Run `pip install ".[{name}]"` in polytrain\'s folder{other}.'
        )
    return name


def ask(question: Callable[[Adapter], T | None]) -> T | None:
    """The first answer other than None from a backend whose framework is loaded."""
    return next((answer for answer in map(question, imported()) if answer is not None), None)
