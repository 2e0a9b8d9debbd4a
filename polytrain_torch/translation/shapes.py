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
        self._sizes = [[size if type(size) is int else size.node.expr for size in shape] for shape in shapes]
        symbolic = [size for shape in shapes for size in shape if isinstance(size, torch.SymInt)]
        self._guards: list[Any] = []
        self._ranges: dict[Any, tuple[Any, Any]] = {}
        if symbolic:
            environment = symbolic[0].node.shape_env
            deferred = [check for each in environment.deferred_runtime_asserts.values() for check in each]
            self._guards = list({environment.replace(guard.expr) for guard in (*environment.guards, *deferred)})
            self._ranges = {
                symbol: (limits.lower, limits.upper) for symbol, limits in environment.var_to_range.items()
            }

    def limits_for(self, shapes: Sequence[Shape]) -> list[tuple[int, int, int]] | None:
        """None unless the program holds for these shapes. Else the largest size of each open axis that has one."""
        axes = [
            (number, axis, size, expected)
            for number, (shape, sizes) in enumerate(zip(shapes, self._sizes, strict=True))
            for axis, (size, expected) in enumerate(zip(shape, sizes, strict=True))
        ]
        bound = {
            symbol: size for *_, size, symbol in axes if isinstance(symbol, sympy.Symbol) and size is not None
        }
        free = {
            symbol: (number, axis)
            for number, axis, size, symbol in axes
            if size is None and symbol not in bound
        }
        if not all(isinstance(symbol, sympy.Symbol) and self._ranges[symbol][0] <= 2 for symbol in free):
            return None
        if any(size is not None and _value(expression, bound) != size for *_, size, expression in axes):
            return None
        if any(
            not max(self._ranges[symbol][0], 2) <= size <= self._ranges[symbol][1]
            for symbol, size in bound.items()
        ):
            return None
        # A condition on a size that depends on the data is the model's own assertion.
        guards = [_value(guard, bound) for guard in self._guards if guard.free_symbols <= {*bound, *free}]
        guards = [guard for guard in guards if guard != sympy.true]
        for values in self._trials(list(free)) if guards else ():
            if any(_value(guard, values) != sympy.true for guard in guards):
                return None
        highest = {place: self._ranges[symbol][1] for symbol, place in free.items()}
        return [(*place, int(size)) for place, size in highest.items() if size < 2**30]

    def _trials(self, free: list[Any]) -> list[dict[Any, int]]:
        """All sizes equal, and then all different."""
        return [
            {symbol: int(min(size + gap * at, self._ranges[symbol][1])) for at, symbol in enumerate(free)}
            for size in (_TRIED if free else [0])
            for gap in (0, 1)
        ]


def _value(expression: Any, values: dict[Any, int]) -> Any:
    if type(expression) is int:
        return expression
    return expression.xreplace({symbol: sympy.Integer(size) for symbol, size in values.items()})
