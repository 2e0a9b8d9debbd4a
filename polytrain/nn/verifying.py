"""Compares a translated function with the original on one batch, and names the place where they part."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from polytrain.nn.graph import Capturer, Interpreter, Observed, Untranslatable, is_tensor, specs_of
from polytrain.utils import tree
from polytrain.utils.tree import Tree

# Rounding grows through a deep network, and a model in float64 may still compute parts in float32.
_VALUES, _GRADIENTS = {False: 1e-3, True: 1e-4}, {False: 1e-2, True: 1e-3}
_WAY_OUT = 'Train this model with backend="torch", or write that part in another way.'


class Differences(NamedTuple):
    """Each is relative to the size of the original's values."""

    outputs: float
    changes: dict[str, float]
    gradients: dict[str, float]


@dataclass(frozen=True)
class Comparison:
    """`function(*arguments)`, with NumPy's arguments. `inputs` is as for `Capturer.observe`."""

    capturer: Capturer
    interpreter: Interpreter
    key: Hashable
    function: Callable[..., Tree]
    arguments: Tree
    inputs: int | None

    def verify(self, what: str) -> None:
        """Raises `Untranslatable` if the two differ by more than rounding."""
        is_wide = any(weight.dtype == np.float64 for weight in self.capturer.weights().values())
        if (fault := self._fault(is_wide)) is None:
            return
        # In float32, a value near a kink may fall on its other side. Not every model runs in float64.
        with suppress(RuntimeError, Untranslatable), self.capturer.in_float64():
            fault = (
                fault
                if is_wide
                else replace(self, arguments=tree.map_leaves(_wide, self.arguments))._fault(True)
            )
        if fault is not None:
            raise Untranslatable(f"{what} does not translate faithfully: {fault} {_WAY_OUT}")

    def differences(self) -> Differences:
        theirs, ours = self._both(traces=False)
        # A gradient that should be zero is all rounding, so it is measured against the others.
        floor = 1e-2 * max(map(_size, theirs.gradients.values()), default=0)
        return Differences(
            max(map(_difference, ours.outputs, theirs.outputs), default=0),
            _by_name(ours.changes, theirs.changes, 1e-3),
            _by_name(ours.gradients, theirs.gradients, floor),
        )

    def _both(self, traces: bool) -> tuple[Observed, Observed]:
        theirs = self.capturer.observe(self.function, self.arguments, self.inputs, traces)
        graph = self.capturer.graph(
            self.key, self.function, specs_of(self.arguments), self.interpreter.OPERATORS
        )
        arrays, weights = list(filter(is_tensor, tree.leaves(self.arguments))), self.capturer.weights()
        ours = self.interpreter.observe(graph, weights, arrays, theirs.gradients.keys(), traces)
        changed = theirs.changes.keys() | ours.changes.keys()
        theirs, ours = (
            observed._replace(changes={name: observed.changes.get(name, weights[name]) for name in changed})
            for observed in (theirs, ours)
        )
        return theirs, ours

    def _fault(self, is_wide: bool) -> str | None:
        found, tolerance = self.differences(), _VALUES[is_wide]
        if found.outputs > tolerance:
            module = self._first_different_module(tolerance)
            return f"its outputs differ from torch's by {found.outputs:.2g}, first in {module}."
        if odd := [name for name, error in found.changes.items() if error > tolerance]:
            return f"a pass changes {min(odd)} otherwise than in torch."
        if odd := [name for name, error in found.gradients.items() if error > _GRADIENTS[is_wide]]:
            name = "its input" if odd[-1].isdecimal() else odd[-1]
            return f"the gradient of {name} differs from torch's by {found.gradients[odd[-1]]:.2g}."
        return None

    def _first_different_module(self, tolerance: float) -> str:
        """The first to end whose output is among none of the values that the graph computes inside it."""
        theirs, ours = self._both(traces=True)
        for path, expected in theirs.by_module:
            inside = [value for at, value in ours.by_module if f"{at}.".startswith(f"{path}.")]
            alike = [value for value in inside if value.shape == expected.shape]
            if alike and min(_difference(value, expected) for value in alike) > tolerance:
                return f"the module {path!r}"
        return "the code between or after its modules"


def _wide(leaf: Tree) -> Tree:
    return leaf.astype(np.float64) if is_tensor(leaf) and leaf.dtype.kind == "f" else leaf


def _size(array: np.ndarray) -> float:
    return float(
        np.linalg.norm(array[np.isfinite(array)].astype(np.complex128 if array.dtype.kind == "c" else float))
    )


def _difference(ours: np.ndarray, theirs: np.ndarray, floor: float = 1e-30) -> float:
    if ours.shape != theirs.shape or (np.isfinite(ours) != (finite := np.isfinite(theirs))).any():
        return np.inf
    gap = ours[finite] * 1.0 - theirs[finite]
    return _size(gap) / max(_size(theirs), floor, 1e-30)


def _by_name(
    ours: Mapping[str, np.ndarray], theirs: Mapping[str, np.ndarray], floor: float
) -> dict[str, float]:
    return {name: _difference(ours[name], expected, floor) for name, expected in theirs.items()}
