"""Arrays nested in tuples, lists, dicts and dataclasses, which is what samples, batches and outputs are."""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import fields
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from polytrain.errors import PolytrainError

Tree = Any
Part = str | int | Callable[[Tree], Tree] | None

row_counters: list[Callable[[object], int | None]] = []
"""An adapter adds one, which gives the rows of its framework's own kinds of batch, and None for anything else."""


class WholeBatch(NamedTuple):
    """A shard's inputs, where the model or a function computes the loss from all of the batch."""

    batch: Tree


class Items(list[Tree]):
    """A list with one item for each row, such as a detector's images of several sizes."""


def map_leaves(function: Callable[..., Tree], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to the leaves that stand at the same place in each tree. None stays None.

    Containers keep their classes, so that a model's own kind of output reaches the loss.
    """
    if isinstance(tree, (tuple, list)):
        parts = [map_leaves(function, *branches) for branches in zip(tree, *others, strict=True)]
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    if isinstance(tree, dict):
        # A subclass may have any constructor, so it is copied.
        mapped = {} if type(tree) is dict else copy.copy(tree)
        for key in tree:
            mapped[key] = map_leaves(function, tree[key], *(other[key] for other in others))
        return mapped
    if _is_record(tree):
        record = copy.copy(tree)
        for key, branch in map_leaves(function, *map(_attributes, (tree, *others))).items():
            object.__setattr__(record, key, branch)
        return record
    return None if tree is None else function(tree, *others)


def leaves(tree: Tree) -> list[Tree]:
    if isinstance(tree, (tuple, list)):
        return [leaf for branch in tree for leaf in leaves(branch)]
    if isinstance(tree, dict):
        return [leaf for branch in tree.values() for leaf in leaves(branch)]
    return leaves(_attributes(tree)) if _is_record(tree) else [] if tree is None else [tree]


def _is_record(tree: Tree) -> bool:
    return type(tree) is not np.ndarray and (
        hasattr(type(tree), "__dataclass_fields__") or type(tree) is SimpleNamespace
    )


def _attributes(record: Tree) -> dict[str, Tree]:
    keys = vars(record) if type(record) is SimpleNamespace else [field.name for field in fields(record)]
    return {key: getattr(record, key, None) for key in keys}


def with_leaves(tree: Tree, values: Iterable[Tree]) -> Tree:
    """A tree of the same form that holds `values`, in the order of `leaves`."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), tree)


def split_rows(tree: Tree) -> list[Tree]:
    return [with_leaves(tree, row) for row in zip(*leaves(tree), strict=True)]


def count_rows(tree: Tree) -> int:
    first = first_with_rows(tree)
    if hasattr(first, "shape"):
        return int(first.shape[0])
    return _declared_rows(first) or (len(first) if hasattr(first, "__len__") else 1)


def _declared_rows(batch: object) -> int | None:
    if type(batch) in (tuple, list, dict):
        return None
    return next(filter(None, (count(batch) for count in row_counters)), None)


def first_with_rows(tree: Tree) -> Tree:
    """An array, a list of `Items`, or a framework's own kind of batch."""
    is_one = hasattr(tree, "shape") or isinstance(tree, Items) or _declared_rows(tree)
    if is_one or not (isinstance(tree, (tuple, list, dict)) or _is_record(tree)):
        return tree
    named = _attributes(tree) if not isinstance(tree, (tuple, list, dict)) else tree
    branches = named.values() if isinstance(named, dict) else named
    with_rows = (
        branch for branch in branches if any(len(getattr(leaf, "shape", "?")) for leaf in leaves(branch))
    )
    return first_with_rows(next(with_rows))


def signature(tree: Tree) -> Hashable:
    """A hashable value that is equal for trees of one form, with leaves of equal shapes and types."""
    if isinstance(tree, (tuple, list)):
        return tuple([signature(branch) for branch in tree])
    if isinstance(tree, Mapping):
        return tuple([(key, signature(branch)) for key, branch in tree.items()])
    if hasattr(tree, "shape"):
        return tree.shape, tree.dtype
    return signature(_attributes(tree)) if _is_record(tree) else tree


def describe(tree: Tree) -> str:
    """Types and shapes, for messages: `(float32[32, 64], int64[32])`."""

    def leaf_text(leaf: Tree) -> str:
        if not hasattr(leaf, "shape"):
            return type(leaf).__name__
        return f"{getattr(leaf.dtype, 'name', str(leaf.dtype).split('.')[-1])}{list(leaf.shape)}"

    return str(map_leaves(leaf_text, tree.batch if type(tree) is WholeBatch else tree)).replace("'", "")


def part(tree: Tree, which: Part, option: str) -> Tree:
    if which is None or callable(which):
        return tree if which is None else which(tree)
    if isinstance(tree, (Mapping, tuple, list)):
        try:
            return getattr(tree, which) if isinstance(which, str) and hasattr(tree, "_fields") else tree[which]  # type: ignore[index]
        except (LookupError, TypeError, AttributeError):
            pass
    elif isinstance(which, str) and not hasattr(tree, "shape") and hasattr(tree, which):
        return getattr(tree, which)
    raise PolytrainError(f"{option}={which!r} is no part of {describe(tree)}. Give one of its keys or indices.")


def names(tree: Tree, default: str) -> list[str]:
    """One for each leaf: its keys and indices, joined by underscores."""
    if not isinstance(tree, dict) and _is_record(tree):
        return names(_attributes(tree), default)
    if isinstance(tree, dict):
        prefix = "" if default in ("input", "output") else f"{default}_"
        return [name for key, branch in tree.items() for name in names(branch, f"{prefix}{key}")]
    if isinstance(tree, (tuple, list)):
        return [name for index, branch in enumerate(tree) for name in names(branch, f"{default}_{index}")]
    return [] if tree is None else [default]
