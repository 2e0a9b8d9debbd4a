"""Columns of text, which reach the model where its framework has strings, and are never dropped if it reads them."""

import sys
from collections.abc import Collection, Hashable
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from polytrain.data.loading import frameworks
from polytrain.errors import PolytrainError, listing
from polytrain.utils.origins import PACKAGES
from polytrain.utils.tree import Tree

# These handle a batch without knowing what is in it, as the frameworks do.
_LIBRARIES = {*PACKAGES, *sys.stdlib_module_names}


class TextUse(NamedTuple):
    """What the model does with text. By default it cannot be given any, and is stopped if it looks for some."""

    is_given: bool = False
    read: Collection[str] | None = None
    """The keys that the model reads, if it declares them."""
    is_unseen: bool = False
    """Whether the model gets a copy of a dict, so that a look for a column would go unnoticed."""
    arguments: Collection[str] = ()
    """The names of the model's arguments, which a column of that name is meant for."""

    def given_columns(self, columns: dict[Hashable, Tree]) -> dict[Hashable, Tree]:
        """The columns that the model is given."""
        text = tuple(key for key, column in columns.items() if is_text(column))
        if not text:
            return columns
        wanted = text if self.read is None else tuple(key for key in text if key in self.read)
        is_read = self.is_unseen or self.read is not None
        if not self.is_given and (refused := [key for key in wanted if is_read or key in self.arguments]):
            raise _refusal(refused)
        kept = {
            key: column
            for key, column in columns.items()
            if key not in text or (self.is_given and key in wanted)
        }
        return WithoutText(kept, text=text) if wanted and not self.is_given else kept


class WithoutText(dict[Hashable, Tree]):
    """A batch whose columns of text, such as file names, were left out. It refuses code that asks for them."""

    def __init__(self, *columns: Tree, text: tuple[Hashable, ...] = ()) -> None:
        super().__init__(*columns)
        self.text = text

    def _check(self, key: Hashable) -> None:
        if key in self.text:
            raise _refusal([key])

    def __missing__(self, key: Hashable) -> Tree:
        self._check(key)
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        self._check(key)
        return super().__contains__(key)

    def get(self, key: Hashable, default: Tree = None) -> Tree:
        self._check(key)
        return super().get(key, default)

    def pop(self, key: Hashable, *default: Tree) -> Tree:
        self._check(key)
        return super().pop(key, *default)

    def require_text(self) -> None:
        """For code that takes every column."""
        if self.text:
            raise _refusal(self.text)

    def _check_caller(self) -> None:
        """The user's code that goes through all columns would have met the text."""
        package = str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0]
        if package not in _LIBRARIES and not any(
            package in known.model_packages for known in frameworks.loaded()
        ):
            self.require_text()

    def items(self) -> Tree:
        self._check_caller()
        return super().items()

    def values(self) -> Tree:
        self._check_caller()
        return super().values()

    def __iter__(self) -> Tree:
        self._check_caller()
        return super().__iter__()


def _refusal(keys: Collection[Hashable]) -> PolytrainError:
    return PolytrainError(
        f"The data has text under {listing(map(repr, keys))}, which the model or the loss may read, but only a Keras "
        "model or a tf.Module on TensorFlow, without compile=True, can be given text. Turn it into numbers in the "
        "data set or the collate function, or take it out of the data if it is not needed."
    )


def is_text(value: Tree) -> bool:
    first = value[0] if isinstance(value, (list, tuple)) and value else value
    if isinstance(first, (str, bytes, PurePath)):
        return True
    dtype = getattr(value, "dtype", None)
    if getattr(dtype, "kind", None) == "O":
        return isinstance(next(iter(np.asarray(value).flat), None), (str, bytes))
    return getattr(dtype, "kind", None) in ("U", "S", "T") or getattr(dtype, "name", "") == "string"


def as_array(text: Tree) -> np.ndarray:
    """Of Python's strings, so that its type does not depend on their lengths."""
    array = np.array(text.numpy() if hasattr(text, "numpy") else text, dtype=object)
    return array.astype(str).astype(object) if isinstance(next(array.flat, None), PurePath) else array
