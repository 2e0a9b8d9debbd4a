"""The names of weights: shared ones, a compiled model's, and a loss's own."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")

LOSS_PREFIX = "loss/"
"""Starts the names of a loss's own weights, as it can start none of a model's."""


def by_first_name(named: Iterable[tuple[str, T]]) -> dict[str, tuple[T, tuple[str, ...]]]:
    """Each object once, with its other names."""
    found: dict[int, tuple[T, list[str]]] = {}
    for name, value in named:
        found.setdefault(id(value), (value, []))[1].append(name)
    return {names[0]: (value, tuple(names[1:])) for value, names in found.values()}


def plain_name(name: str) -> str:
    """Without what `torch.compile` puts before the names of the module that it wraps."""
    return name.replace("_orig_mod.", "")


def of_model(named: Mapping[str, T]) -> dict[str, T]:
    """Without a loss's own."""
    return {name: value for name, value in named.items() if not name.startswith(LOSS_PREFIX)}
