"""What goes round a network in an export that runs end to end, written once for ONNX and TensorFlow."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np


class GraphBuilder(Protocol):
    """An adapter's way to add operations to the graph that it writes. Sizes are known only when it runs."""

    def constant(self, array: np.ndarray) -> Any: ...

    def apply(self, operation: str, *inputs: Any, **options: Any) -> Any:
        """One of the operations that `GraphValue` uses."""


class GraphValue:
    """A tensor in a `GraphBuilder`."""

    def __init__(self, graph: GraphBuilder, raw: Any, dtype: str) -> None:
        self.graph, self.raw, self.dtype = graph, raw, dtype

    def like(self, other: Any) -> "GraphValue":
        return (
            other
            if isinstance(other, GraphValue)
            else GraphValue(self.graph, self.graph.constant(np.array(other, self.dtype)), self.dtype)
        )

    def apply(self, operation: str, *others: Any, dtype: str | None = None, **options: Any) -> "GraphValue":
        raw = self.graph.apply(operation, self.raw, *(self.like(other).raw for other in others), **options)
        return GraphValue(self.graph, raw, dtype or self.dtype)

    def __add__(self, other: Any) -> "GraphValue":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "GraphValue":
        return self.apply("subtract", other)

    def __mul__(self, other: Any) -> "GraphValue":
        return self.apply("multiply", other)

    def __truediv__(self, other: Any) -> "GraphValue":
        return self.apply("divide", other)

    def __matmul__(self, other: Any) -> "GraphValue":
        return self.apply("matmul", other)

    def __abs__(self) -> "GraphValue":
        return self.apply("abs")

    def minimum(self, other: Any) -> "GraphValue":
        return self.apply("minimum", other)

    def maximum(self, other: Any) -> "GraphValue":
        return self.apply("maximum", other)

    def round(self) -> "GraphValue":
        """Halves go to the even number, as in Python."""
        return self.apply("round")

    def below(self, other: Any) -> "GraphValue":
        """1 where this is less than `other`, and else 0."""
        return self.apply("less", other, dtype="bool").astype(self.dtype)

    def astype(self, dtype: str) -> "GraphValue":
        return self.apply("cast", dtype=dtype, to=dtype)

    def reshape(self, *shape: int) -> "GraphValue":
        return self.apply("reshape", shape=shape)

    def transpose(self, *axes: int) -> "GraphValue":
        return self.apply("transpose", axes=axes)

    def take(self, indices: "GraphValue | int") -> "GraphValue":
        """Along the first axis."""
        return self.apply(
            "take",
            indices if isinstance(indices, GraphValue) else GraphValue(self.graph, None, "int64").like(indices),
        )

    def sides(self) -> list["GraphValue"]:
        """The sizes of the first two axes, in float64."""
        shape = self.apply("shape", dtype="int64").astype("float64")
        return [shape.take(0), shape.take(1)]

    def arange(self) -> "GraphValue":
        return self.astype("int64").apply("arange")


def stack(values: Sequence[GraphValue]) -> GraphValue:
    """Of scalars."""
    first, *others = (value.reshape(1) for value in values)
    return first.apply("concat", *others)


class Pipeline(Protocol):
    dtype: str
    bands: int
    """The type and the last axis of the input `image`, whose height and width are free."""
    has_free_sides: bool
    """Whether the network itself is given any height and width."""

    def before(self, image: GraphValue) -> GraphValue:
        """The network's input, as a batch of one."""

    def after(self, outputs: Mapping[str, GraphValue], image: GraphValue) -> dict[str, GraphValue]:
        """The final results, by name. `outputs` are the network's, for a batch of one."""

    def differences(self, run: Callable[[np.ndarray], Mapping[str, np.ndarray]]) -> str | None:
        """How the written file, which `run` runs, differs from the run, if it does."""
