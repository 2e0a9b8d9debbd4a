"""Keeps imports quick."""

import gc
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module


def names_of(package: str, public: Sequence[str], defined_in: Mapping[str, str]) -> Callable[[str], object]:
    """A module's `__getattr__`. A public name that is defined nowhere else is a module of the package."""

    def find(name: str) -> object:
        if name in defined_in:
            return getattr(import_module(f"{package}.{defined_in[name]}"), name)
        if name in public:
            return import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find


def import_framework(name: str) -> None:
    """Without the garbage collector, which would search its millions of new objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        import_module(name)
    finally:
        if was_enabled:
            gc.enable()
