"""Puts a pipeline round a network in ONNX."""

from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from polytrain.export.pipeline import GraphValue, Pipeline

_SAME = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "matmul": "MatMul", "abs": "Abs",
    "minimum": "Min", "maximum": "Max", "round": "Round", "floor": "Floor", "ceil": "Ceil", "less": "Less",
    "power": "Pow", "sigmoid": "Sigmoid", "softmax": "Softmax", "shape": "Shape", "take": "Gather",
}  # fmt: skip


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._numbers = count()

    def node(self, kind: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or f"pipeline_{next(self._numbers)}"
        self.nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def constant(self, array: np.ndarray) -> str:
        return self.node("Constant", value=numpy_helper.from_array(array))

    def _ints(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))

    def _row(self, *scalars: str) -> str:
        return self.node(
            "Concat", *(self.node("Reshape", scalar, self._ints(-1)) for scalar in scalars), axis=0
        )

    def apply(self, operation: str, *inputs: str, **options: Any) -> str:
        x, *others = inputs
        match operation:
            case "cast":
                return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(options["to"])))
            case "reshape":
                return self.node("Reshape", x, self._ints(*options["shape"]))
            case "transpose":
                return self.node("Transpose", x, perm=options["axes"])
            case "batch":
                return self.node("Unsqueeze", x, self._ints(0))
            case "concat":
                return self.node("Concat", *inputs, axis=0)
            case "arange":
                return self.node("Range", self.constant(np.array(0)), x, self.constant(np.array(1)))
            case "where":
                return self.node("Where", others[0], x, others[1])
            case "argmax":
                return self.node("ArgMax", x, axis=-1, keepdims=0)
            case "pad":
                return self.node("Pad", x, self._row(self._ints(0, 0, 0), *others, self._ints(0)))
            case "crop":
                return self.node("Slice", x, self._ints(0, 0), self._row(*others))
            case "nms":
                limits = [self.constant(np.array([limit], np.float32)) for limit in (options["iou"], 0)]
                boxes, scores = self.apply("batch", x), self.node("Reshape", others[0], self._ints(1, 1, -1))
                kept = self.node("NonMaxSuppression", boxes, scores, self._ints(options["limit"]), *limits)
                return self.node("Gather", kept, self.constant(np.array(2)), axis=1)
        return self.node(_SAME[operation], *inputs)


def wrap(model: onnx.ModelProto, pipeline: Pipeline) -> None:
    """The network's own input and outputs get other names, which the results may need."""
    from onnx import compose

    network, graph = compose.add_prefix_graph(model.graph, "network/"), _Graph()
    image = GraphValue(graph, "image", pipeline.dtype)
    graph.node("Identity", pipeline.before(image).raw, output=network.input[0].name)
    graph.nodes += network.node
    outputs = {
        output.name.removeprefix("network/"): GraphValue(
            graph, output.name, helper.tensor_dtype_to_np_dtype(output.type.tensor_type.elem_type).name
        )
        for output in network.output
    }
    results = pipeline.after(outputs, image)
    for name, value in results.items():
        graph.node("Identity", value.raw, output=name)

    def described(name: str, dtype: str, shape: list[Any]) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    shapes: dict[str, list[Any]] = {
        "label": [],
        "probabilities": ["classes"],
        "mask": ["height", "width"],
        "boxes": ["objects", 4],
    }
    model.graph.CopyFrom(
        helper.make_graph(
            graph.nodes,
            network.name,
            [described("image", pipeline.dtype, ["height", "width", pipeline.bands])],
            [described(name, result.dtype, shapes.get(name, ["objects"])) for name, result in results.items()],
            network.initializer,
        )
    )
