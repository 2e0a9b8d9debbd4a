"""Columns of text, which reach the model where its framework has strings, and are never dropped if it reads them."""

import sys
from collections.abc import Callable, Collection, Hashable
from functools import cache
from pathlib import PurePath
from typing import NamedTuple, NoReturn

import numpy as np

from polytrain.data.loading import frameworks
from polytrain.errors import PolytrainError, listing
from polytrain.utils.origins import PACKAGES
from polytrain.utils.tree import Tree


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


def _checking_key(method: Callable[..., Tree]) -> Callable[..., Tree]:
    def checked(columns: "WithoutText", key: Hashable, *default: Tree) -> Tree:
        if key in columns.text:
            raise _refusal([key])
        return method(columns, key, *default)

    return checked


def _checking_caller(method: Callable[..., Tree]) -> Callable[..., Tree]:
    def checked(columns: "WithoutText") -> Tree:
        # The user's code that goes through all columns would have met the text.
        if not _passes_batches_on(sys._getframe(1).f_globals.get("__name__")):
            columns.require_text()
        return method(columns)

    return checked


@cache
def _passes_batches_on(module: str | None) -> bool:
    known = (package for framework in frameworks.loaded() for package in framework.model_packages)
    return str(module).partition(".")[0] in {*PACKAGES, *sys.stdlib_module_names, *known}


class WithoutText(dict[Hashable, Tree]):
    """A batch whose columns of text, such as file names, were left out. It refuses code that asks for them."""

    __contains__ = _checking_key(dict.__contains__)
    get, pop = _checking_key(dict.get), _checking_key(dict.pop)
    __iter__, items, values = map(_checking_caller, (dict.__iter__, dict.items, dict.values))

    def __init__(self, *columns: Tree, text: tuple[Hashable, ...] = ()) -> None:
        super().__init__(*columns)
        self.text = text

    def __missing__(self, key: Hashable) -> NoReturn:
        raise _refusal([key]) if key in self.text else KeyError(key)

    def require_text(self) -> None:
        """For code that takes every column."""
        if self.text:
            raise _refusal(self.text)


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
