"""What goes round a network in an export that runs end to end, written once for ONNX and TensorFlow."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np


class Graph(Protocol):
    """An adapter's way to add operations to the graph that it writes. Sizes are known only when it runs."""

    def constant(self, array: np.ndarray) -> Any: ...

    def apply(self, operation: str, *inputs: Any, **options: Any) -> Any:
        """One of the operations that `Value` uses."""


class Value:
    """A tensor in a `Graph`."""

    def __init__(self, graph: Graph, raw: Any, dtype: str) -> None:
        self.graph, self.raw, self.dtype = graph, raw, dtype

    def like(self, other: Any) -> "Value":
        return (
            other
            if isinstance(other, Value)
            else Value(self.graph, self.graph.constant(np.array(other, self.dtype)), self.dtype)
        )

    def apply(self, operation: str, *others: Any, dtype: str | None = None, **options: Any) -> "Value":
        raw = self.graph.apply(operation, self.raw, *(self.like(other).raw for other in others), **options)
        return Value(self.graph, raw, dtype or self.dtype)

    def __add__(self, other: Any) -> "Value":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.apply("subtract", other)

    def __mul__(self, other: Any) -> "Value":
        return self.apply("multiply", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.apply("divide", other)

    def __matmul__(self, other: Any) -> "Value":
        return self.apply("matmul", other)

    def __abs__(self) -> "Value":
        return self.apply("abs")

    def minimum(self, other: Any) -> "Value":
        return self.apply("minimum", other)

    def maximum(self, other: Any) -> "Value":
        return self.apply("maximum", other)

    def round(self) -> "Value":
        """Halves go to the even number, as in Python."""
        return self.apply("round")

    def below(self, other: Any) -> "Value":
        """1 where this is less than `other`, and else 0."""
        return self.apply("less", other, dtype="bool").astype(self.dtype)

    def astype(self, dtype: str) -> "Value":
        return self.apply("cast", dtype=dtype, to=dtype)

    def reshape(self, *shape: int) -> "Value":
        return self.apply("reshape", shape=shape)

    def transpose(self, *axes: int) -> "Value":
        return self.apply("transpose", axes=axes)

    def take(self, indices: "Value | int") -> "Value":
        """Along the first axis."""
        return self.apply(
            "take", indices if isinstance(indices, Value) else Value(self.graph, None, "int64").like(indices)
        )

    def sides(self) -> list["Value"]:
        """The sizes of the first two axes, in float64."""
        shape = self.apply("shape", dtype="int64").astype("float64")
        return [shape.take(0), shape.take(1)]

    def arange(self) -> "Value":
        return self.astype("int64").apply("arange")


def stack(values: Sequence[Value]) -> Value:
    """Of scalars."""
    first, *others = (value.reshape(1) for value in values)
    return first.apply("concat", *others)


class Pipeline(Protocol):
    dtype: str
    bands: int
    """The type and the last axis of the input `image`, whose height and width are free."""
    has_free_sides: bool
    """Whether the network itself is given any height and width."""

    def before(self, image: Value) -> Value:
        """The network's input, as a batch of one."""

    def after(self, outputs: Mapping[str, Value], image: Value) -> dict[str, Value]:
        """The final results, by name. `outputs` are the network's, for a batch of one."""

    def differences(self, run: Callable[[np.ndarray], Mapping[str, np.ndarray]]) -> str | None:
        """How the written file, which `run` runs, differs from the run, if it does."""
