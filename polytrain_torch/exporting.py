"""Writes ONNX."""

import json
import logging
import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from polytrain import tree
from polytrain.errors import PolytrainError
from polytrain.exporting import FACTS_KEY
from polytrain.nn.twins import Built
from polytrain.tree import Tree


class _Flat(torch.nn.Module):
    """ONNX knows only lists of tensors."""

    def __init__(self, network: torch.nn.Module, form: Tree) -> None:
        super().__init__()
        self.network, self._form = network, tree.map_leaves(lambda _: 0, form)

    def forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return tree.leaves(self.network(tree.with_leaves(self._form, inputs)))


def write(model: Built, example: Tree, path: Path, facts: Mapping[str, Any]) -> None:
    if not find_spec("onnxscript"):
        raise PolytrainError('ONNX needs onnxscript. Run `pip install ".[onnx]"` in polytrain\'s folder.')
    device = next((tensor.device for tensor in model.tensors.values()), "cpu")
    inputs = [torch.tensor(array, device=device) for array in tree.leaves(example)]
    with torch.no_grad():
        outputs = model.network(tree.with_leaves(example, inputs))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program: Any = torch.onnx.export(
                _Flat(model.network, example).eval(),
                (inputs,),
                input_names=tree.names(example, "input"),
                output_names=tree.names(outputs, "output"),
                dynamic_shapes=([{0: "batch"}] * len(inputs),),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise PolytrainError(
                f"torch cannot write this model as ONNX: {cause} Export its safetensors."
            ) from error
    program.model.metadata_props[FACTS_KEY] = json.dumps(facts)
    program.save(path)
