"""Writes ONNX."""

import json
import logging
import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from polytrain.backends import ExportRunner
from polytrain.errors import PolytrainError
from polytrain.export.pipeline import Pipeline
from polytrain.export.writing import FACTS_KEY
from polytrain.nn.twins import Built
from polytrain.utils import tree
from polytrain.utils.tree import Tree


class _Flat(torch.nn.Module):
    """ONNX knows only lists of tensors."""

    def __init__(self, network: torch.nn.Module, form: Tree) -> None:
        super().__init__()
        self.network, self._form = network, tree.map_leaves(lambda _: 0, form)

    def forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return tree.leaves(self.network(tree.with_leaves(self._form, inputs)))


def write(model: Built, example: Tree, path: Path, facts: Mapping[str, Any], pipeline: Pipeline | None) -> None:
    if not find_spec("onnxscript"):
        raise PolytrainError('ONNX needs onnxscript. Run `pip install ".[onnx]"` in polytrain\'s folder.')
    device = next((tensor.device for tensor in model.tensors.values()), "cpu")
    inputs = [torch.tensor(array, device=device) for array in tree.leaves(example)]
    with torch.no_grad():
        outputs = model.network(tree.with_leaves(example, inputs))
    sides = {1: "rows", 2: "columns"} if pipeline is not None and pipeline.has_free_sides else {}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program: Any = torch.onnx.export(
                _Flat(model.network, example).eval(),
                (inputs,),
                input_names=tree.names(example, "input"),
                output_names=tree.names(outputs, "output"),
                dynamic_shapes=([{0: "batch"} | sides] * len(inputs),),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise PolytrainError(
                f"torch cannot write this model as ONNX: {cause} Export its safetensors."
            ) from error
    program.model.metadata_props[FACTS_KEY] = json.dumps(facts)
    if pipeline is None:
        return program.save(path)
    import onnx

    from polytrain_torch.exporting import onnx_graph

    onnx_graph.wrap(whole := program.model_proto, pipeline)
    return onnx.save(whole, path)


def opened(path: Path) -> ExportRunner:
    try:
        import onnxruntime
    except ImportError:
        return _by_reference(path)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        return _by_reference(path)
    inputs, outputs = ([value.name for value in part] for part in (session.get_inputs(), session.get_outputs()))
    return _running(session, inputs, outputs)


def _by_reference(path: Path) -> ExportRunner:
    """ONNX's own evaluator is slow, and has what onnxruntime lacks, such as convolutions in float64."""
    import onnx
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(onnx.load(path))
    return _running(evaluator, evaluator.input_names, evaluator.output_names)


def _running(session: Any, inputs: list[str], outputs: list[str]) -> ExportRunner:
    return lambda given: dict(
        zip(outputs, session.run(None, {name: given[name] for name in inputs}), strict=True)
    )
