"""Tells a list of several inputs or targets from a list of rows."""

import numpy as np

from polytrain.data.loading.device_tensors import as_numpy
from polytrain.data.loading.source import ModelProbe
from polytrain.utils import tree
from polytrain.utils.tree import Tree


def read_pair(inputs: Tree, targets: Tree, trial: ModelProbe) -> tuple[Tree, Tree]:
    """The pair, with each list that holds several arrays as a tuple. The lengths decide, and else the model."""
    choices = []
    for form in _readings(inputs):
        if fitting := [other for other in _readings(targets) if len(_lengths((form, other))) == 1]:
            choices.append((form, fitting))
    if sum(len(fitting) for _, fitting in choices) > 1:
        for form, fitting in choices:
            if _is_one_row(outputs := trial(_first_row(form))):
                gives_several = isinstance(outputs, (tuple, list)) and len(outputs) == len(targets)
                return form, fitting[-1 if gives_several else 0]
    return (choices[0][0], choices[0][1][0]) if choices else (_readings(inputs)[0], _readings(targets)[0])


def read_weights(weights: Tree, targets: Tree) -> Tree:
    """A list of sample weights holds several arrays only where the targets are several."""
    return _as_several(weights) if isinstance(targets, (tuple, dict)) else weights


def read_inputs(inputs: Tree, trial: ModelProbe) -> Tree:
    """The same for inputs alone, where the rows of a list may differ in shape."""
    readings = _readings(inputs, ragged=True)
    if len(readings) == 1 or len(_lengths(readings[1])) != 1:
        return readings[0]
    return next((form for form in readings if _is_one_row(trial(_first_row(form)))), inputs)


def _readings(part: Tree, ragged: bool = False) -> list[Tree]:
    """As rows first, where its lists can be that."""
    several = _as_several(part)
    if several is part:
        return [part]
    return [part, several] if ragged or all(map(_is_stackable, _arrays(part))) else [several]


def _as_several(part: Tree) -> Tree:
    """`part` itself, if it has no list of arrays."""
    if isinstance(part, dict):
        found = {key: _as_several(branch) for key, branch in part.items()}
        return part if all(found[key] is part[key] for key in part) else found
    if isinstance(part, tuple):
        branches = tuple(map(_as_several, part))
        return part if all(new is old for new, old in zip(branches, part, strict=True)) else branches
    if isinstance(part, list) and part and all(map(_holds_arrays, part)):
        branches = tuple(map(_as_several, part))
        return branches if len(_lengths(branches)) == 1 else part
    return part


def _holds_arrays(part: Tree) -> bool:
    if isinstance(part, (dict, tuple, list)):
        return bool(part) and all(map(_holds_arrays, part.values() if isinstance(part, dict) else part))
    return len(getattr(part, "shape", ())) > 0


def _is_stackable(array: Tree) -> bool:
    return not isinstance(array, list) or len({tuple(getattr(row, "shape", ())) for row in array}) == 1


def _arrays(part: Tree) -> list[Tree]:
    """The leaves, of which a list is one."""
    if isinstance(part, (dict, tuple)):
        branches = part.values() if isinstance(part, dict) else part
        return [array for branch in branches for array in _arrays(branch)]
    return [] if part is None else [part]


def _lengths(part: Tree) -> set[int]:
    return {
        len(array) if isinstance(array, list) else next(iter(np.shape(array)), -1) for array in _arrays(part)
    }


def _first_row(part: Tree) -> Tree:
    if isinstance(part, dict):
        return {key: _first_row(branch) for key, branch in part.items()}
    if isinstance(part, tuple):
        return tuple(map(_first_row, part))
    return None if part is None else as_numpy(part[:1])


def _is_one_row(outputs: Tree) -> bool:
    if isinstance(outputs, list) and len(outputs) == 1:
        return True
    return any(np.shape(leaf)[:1] == (1,) for leaf in tree.leaves(outputs) if isinstance(leaf, np.ndarray))
