"""Tells for which shapes of its inputs an exported program holds."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

Shape = Sequence[int | None]

# A condition on a size that may be any is tried for each of these.
_TRIED = (*range(2, 130), 255, 256, 257, 1000, 1024, 4097)


class Conditions:
    """What tracing assumed of the sizes that it left open. torch takes each of them to be at least 2."""

    def __init__(self, program: ExportedProgram) -> None:
        names = set(program.graph_signature.user_inputs)
        shapes = [node.meta["val"].shape for node in program.graph.nodes if node.name in names]
        self._sizes = [[size if type(size) is int else size.node.expr for size in own] for own in shapes]
        symbolic = [size for own in shapes for size in own if isinstance(size, torch.SymInt)]
        self._guards: list[Any] = []
        self._ranges: dict[Any, tuple[Any, Any]] = {}
        if symbolic:
            environment = symbolic[0].node.shape_env
            deferred = [own for each in environment.deferred_runtime_asserts.values() for own in each]
            self._guards = list({environment.replace(own.expr) for own in (*environment.guards, *deferred)})
            self._ranges = {symbol: (own.lower, own.upper) for symbol, own in environment.var_to_range.items()}

    def limits_for(self, shapes: Sequence[Shape]) -> list[tuple[int, int, int]] | None:
        """None unless the program holds for these shapes. Else the largest size of each open axis that has one."""
        axes = [
            (number, axis, size, expected)
            for number, (shape, sizes) in enumerate(zip(shapes, self._sizes, strict=True))
            for axis, (size, expected) in enumerate(zip(shape, sizes, strict=True))
        ]
        bound = {own: size for *_, size, own in axes if isinstance(own, sympy.Symbol) and size is not None}
        free = {own: (number, axis) for number, axis, size, own in axes if size is None and own not in bound}
        if not all(isinstance(own, sympy.Symbol) and self._ranges[own][0] <= 2 for own in free):
            return None
        if any(size is not None and _value(own, bound) != size for *_, size, own in axes):
            return None
        if any(not max(self._ranges[own][0], 2) <= size <= self._ranges[own][1] for own, size in bound.items()):
            return None
        # A condition on a size that depends on the data is the model's own assertion.
        guards = [_value(own, bound) for own in self._guards if own.free_symbols <= {*bound, *free}]
        guards = [own for own in guards if own != sympy.true]
        for values in self._trials(list(free)) if guards else ():
            if any(_value(own, values) != sympy.true for own in guards):
                return None
        highest = {place: self._ranges[own][1] for own, place in free.items()}
        return [(*place, int(size)) for place, size in highest.items() if size < 2**30]

    def _trials(self, free: list[Any]) -> list[dict[Any, int]]:
        """All sizes equal, and then all different."""
        return [
            {own: int(min(size + gap * at, self._ranges[own][1])) for at, own in enumerate(free)}
            for size in (_TRIED if free else [0])
            for gap in (0, 1)
        ]


def _value(expression: Any, values: dict[Any, int]) -> Any:
    if type(expression) is int:
        return expression
    return expression.xreplace({symbol: sympy.Integer(size) for symbol, size in values.items()})
