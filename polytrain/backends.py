"""Finds adapters by name."""

import os
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from polytrain.errors import PolytrainError, require_choice
from polytrain.protocols import Backend, Strategy

_DEFAULT = "torch"


@cache
def adapters() -> dict[str, Backend]:
    from importlib.metadata import entry_points

    found = {entry.name: entry.module for entry in entry_points(group="polytrain.backends")}
    if not found:
        # Run from a checkout that was never installed, where the adapters lie beside this package.
        beside = Path(__file__).parents[1].glob("polytrain_*/__init__.py")
        found = {path.parent.name.removeprefix("polytrain_"): path.parent.name for path in sorted(beside)}
    return {name: cast(Backend, import_module(module)) for name, module in found.items()}


def installed() -> list[str]:
    return [name for name, adapter in adapters().items() if find_spec(adapter.FRAMEWORK)]


def imported() -> list[Backend]:
    """The adapters whose framework this process has loaded."""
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


def choose_strategy(strategy: str | Strategy, backend: str | None, model: Any) -> Strategy:
    if not isinstance(strategy, str):
        if isinstance(strategy, type) or not hasattr(strategy, "train_step"):
            raise PolytrainError(f'strategy is {strategy!r}. Give a name such as "auto", or a strategy object.')
        if backend not in (None, strategy.backend):
            raise PolytrainError(
                f"The strategy {type(strategy).__name__} belongs to the backend {strategy.backend!r}, not "
                f'{backend!r}. Use strategy="auto", or change the backend.'
            )
        backend = strategy.backend
    own = model.backend if hasattr(model, "require_backend") else None
    if own is not None and backend is not None:
        require_choice("backend", backend, adapters())
        model.require_backend(backend)
    return adapters()[choose(backend or own)].strategy(strategy) if isinstance(strategy, str) else strategy
