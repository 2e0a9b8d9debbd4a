"""Turns a sample or a ready batch, in any of the forms that users give, into inputs and targets."""

from collections.abc import Mapping
from copy import copy
from typing import NamedTuple

import numpy as np

from polytrain.data.loading import frameworks
from polytrain.data.loading.batch import Opaque, stack, to_array
from polytrain.data.loading.sample_weights import Weighted
from polytrain.data.loading.text import TextUse, WithoutText, as_array, is_text
from polytrain.errors import PolytrainError, printable
from polytrain.utils import tree
from polytrain.utils.tree import Items, Part, Tree, WholeBatch


class Parts(NamedTuple):
    """Where a sample or a batch has its inputs and its targets."""

    inputs: Part = None
    targets: Part = None
    whole: type | None = None
    """Where the model computes its own loss: the class of the batches that it is given whole."""
    text: TextUse = TextUse()

    @property
    def are_selected(self) -> bool:
        return self.inputs is not None or self.targets is not None

    def selected(self, item: Tree) -> Tree:
        """The pair that the user has named, or else all of it."""
        if not self.are_selected:
            return item
        return tree.part(item, self.inputs, "inputs"), tree.part(item, self.targets, "targets")

    def is_whole(self, item: Tree) -> bool:
        return self.whole is object or (
            self.whole is not None and isinstance(item, self.whole) and not self.are_selected
        )


PAIR = Parts()


def as_pair(
    item: Tree, float_type: np.dtype, needs_targets: bool, name: str, parts: Parts = PAIR
) -> tuple[Tree, Tree]:
    """The inputs and targets, as arrays or as tensors on a GPU. A dict that is not selected from is both."""
    if parts.is_whole(item):
        item = parts.selected(item)
        if type(item) in (tuple, list) and any(map(is_text, item)) and not parts.text.is_given:
            item = tuple(None if is_text(column) else column for column in item)
        batch = _converted(_with_items(item), float_type, parts.text)
        return WholeBatch(batch), batch
    length = len(item) if isinstance(item, (tuple, list)) else None
    if parts.are_selected or isinstance(item, Mapping):
        inputs = tree.part(item, parts.inputs, "inputs")
        targets = tree.part(item, parts.targets, "targets") if needs_targets else None
    elif isinstance(item, Items) and not needs_targets:
        inputs, targets = item, None
    elif length == 2:
        inputs, targets = _with_items(item)
        targets = targets if needs_targets else None
    elif not needs_targets:
        inputs, targets = item[0] if length == 1 else item, None
    elif length == 3 and not is_text(item[2]):
        inputs, targets = item[0], item[1] if item[2] is None else Weighted(*item[1:])
    else:
        found = f"is of type {type(item).__name__}" if length is None else f"has {length} parts"
        raise PolytrainError(
            f"{name} {found}, but it must be a pair (inputs, targets), or have sample weights as a third part. Pick the "
            "two with data.Loader(data, inputs=0, targets=1). To give whole arrays, pass the tuple (x, y)."
        )
    # A loss may be run by NumPy or another framework, and Keras takes only a plain dict.
    for_targets = TextUse(read=()) if parts.text.is_given or parts.text.is_unseen else TextUse()
    return _converted(inputs, float_type, parts.text), _converted(targets, float_type, for_targets)


def stacked(samples: list[Tree], float_type: np.dtype, text: TextUse) -> Tree:
    """One batch of a stream's samples."""
    rows = [_converted(tuple(row) if type(row) is list else row, float_type, text) for row in samples]
    return stack(rows, range(len(samples)))


def _with_items(item: Tree) -> Tree:
    """A list of images beside as long a list of dicts is a detector's batch."""
    if not (isinstance(item, (tuple, list)) and len(item) == 2 and set(map(type, item)) <= {tuple, list}):
        return item
    images, targets = item
    are_boxes = all(isinstance(target, Mapping) and "boxes" in target for target in targets)
    return (Items(images), Items(targets)) if are_boxes and 0 < len(images) == len(targets) else item


def _converted(part: Tree, float_type: np.dtype, text: TextUse) -> Tree:
    if text.is_given and is_text(part):
        return as_array(part)
    if type(part) is np.ndarray:
        return to_array(part, float_type)
    if isinstance(part, Mapping):
        columns = text.given_columns(copy(part) if type(part) is WithoutText else dict(part))
        for key, column in columns.items():
            columns[key] = _converted(column, float_type, text)
        return columns
    if (tensors := frameworks.tensors_of(type(part))) and tensors.is_dense(part):
        if tensors.is_on_device(part):
            return tensors.converted(part, float_type)
        return to_array(tensors.to_numpy(part), float_type)
    if hasattr(part, "to") and not isinstance(part, np.ndarray):
        return Opaque(part)
    if isinstance(part, (tuple, Items)) or _is_several(part):
        branches = [_converted(branch, float_type, text) for branch in part]
        if hasattr(part, "_fields"):
            return type(part)(*branches)
        return Items(branches) if isinstance(part, Items) else tuple(branches)
    return None if part is None else to_array(part, float_type)


def _is_several(part: Tree) -> bool:
    """A list of arrays, as torch's DataLoader makes of a tuple. A list of numbers is one array."""
    return isinstance(part, list) and any(
        getattr(end, "ndim", 0) > 0 or isinstance(end, Mapping) for end in part[:1] + part[-1:]
    )


def note_origin(error: Exception, origin: str) -> None:
    if type(error) is not PolytrainError or not str(error).startswith("Sample "):
        add_note(error, printable(f"This was raised while reading {origin}."))


def add_note(error: Exception, note: str | None) -> None:
    """The error keeps its type, so that the user's own `except` still catches it."""
    if note and type(error) is PolytrainError:
        # The command line shows its message alone.
        error.args = (f"{error} {note}",)
    elif note:
        error.add_note(note)


def empty_error(name: str) -> PolytrainError:
    return PolytrainError(f"{name} is empty. Give at least one sample.")
