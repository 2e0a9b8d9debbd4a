"""Arrays nested in tuples, lists and dicts, which is what samples, batches and outputs are."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from polytrain.errors import PolytrainError

Tree = Any
Part = str | int | Callable[[Tree], Tree] | None


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to the leaves that stand at the same place in each tree. None stays None."""
    if isinstance(tree, (tuple, list)):
        parts = [map_leaves(function, *branches) for branches in zip(tree, *others, strict=True)]
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    if isinstance(tree, dict):
        return {key: map_leaves(function, tree[key], *(other[key] for other in others)) for key in tree}
    return None if tree is None else function(tree, *others)


def leaves(tree: Tree) -> list[Any]:
    if isinstance(tree, (tuple, list)):
        return [leaf for branch in tree for leaf in leaves(branch)]
    if isinstance(tree, dict):
        return [leaf for branch in tree.values() for leaf in leaves(branch)]
    return [] if tree is None else [tree]


def with_leaves(tree: Tree, values: Iterable[Any]) -> Tree:
    """A tree of the same form that holds `values`, in the order of `leaves`."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), tree)


def split_rows(tree: Tree) -> list[Tree]:
    return [with_leaves(tree, row) for row in zip(*leaves(tree), strict=True)]


def count_rows(tree: Tree) -> int:
    return int((tree if hasattr(tree, "shape") else leaves(tree)[0]).shape[0])


def signature(tree: Tree) -> Any:
    """A hashable value that is equal for trees of one form, with leaves of equal shapes and types."""
    if isinstance(tree, (tuple, list)):
        return tuple([signature(branch) for branch in tree])
    if isinstance(tree, Mapping):
        return tuple([(key, signature(branch)) for key, branch in tree.items()])
    return (tree.shape, tree.dtype) if hasattr(tree, "shape") else tree


def describe(tree: Tree) -> str:
    """Types and shapes, for messages: `(float32[32, 64], int64[32])`."""

    def leaf_text(leaf: Any) -> str:
        if not hasattr(leaf, "shape"):
            return type(leaf).__name__
        return f"{getattr(leaf.dtype, 'name', str(leaf.dtype).split('.')[-1])}{list(leaf.shape)}"

    return str(map_leaves(leaf_text, tree)).replace("'", "")


def part(tree: Tree, which: Part, option: str) -> Tree:
    if which is None or callable(which):
        return tree if which is None else which(tree)
    if isinstance(tree, (Mapping, tuple, list)):
        try:
            return getattr(tree, which) if isinstance(which, str) and hasattr(tree, "_fields") else tree[which]  # type: ignore[index]
        except (LookupError, TypeError, AttributeError):
            pass
    raise PolytrainError(f"{option}={which!r} is no part of {describe(tree)}. Give one of its keys or indices.")


def names(tree: Tree, default: str) -> list[str]:
    """One for each leaf: its keys and indices, joined by underscores."""
    if isinstance(tree, dict):
        pairs = [(str(key), branch) for key, branch in tree.items()]
        return [
            own
            for key, branch in pairs
            for own in names(branch, key if default in ("input", "output") else f"{default}_{key}")
        ]
    if isinstance(tree, (tuple, list)):
        return [own for index, branch in enumerate(tree) for own in names(branch, f"{default}_{index}")]
    return [] if tree is None else [default]
