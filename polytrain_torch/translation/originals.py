"""The torch side of `nn.from_torch`, and of a torch loss beside a portable model."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polytrain import backends
from polytrain.data.loading.batch import to_array
from polytrain.native.calling import Caller
from polytrain.nn.graph import OriginalWeight, specs_of
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_torch import arrays
from polytrain_torch.native.models import TorchModel
from polytrain_torch.translation.capturing import ExportCapturer


class TorchOriginal:
    """Keeps a copy of the model, as `polytrain.nn.graph.Original` describes."""

    def __init__(self, model: torch.nn.Module, example: Tree) -> None:
        self._model = TorchModel(copy.deepcopy(getattr(model, "_orig_mod", model)).cpu())
        self._defaults = Caller(model).defaults
        self._copies: dict[Any, TorchModel] = {}
        self._capturers: dict[np.dtype, ExportCapturer] = {}
        floats = (parameter.dtype for parameter in model.parameters() if parameter.dtype == torch.float64)
        dtype = np.dtype(np.float32 if next(floats, None) is None else np.float64)
        example = tree.map_leaves(lambda leaf: to_array(leaf, dtype), example)
        if example is not None and not self._model.is_built:
            self._model.build(example)
        kernels = self._model.kernels()
        found: dict[int, OriginalWeight] = {}
        self._tensors = {
            name: found.setdefault(
                id(tensor),
                OriginalWeight(
                    partial(arrays.to_host, tensor),
                    not isinstance(tensor, torch.nn.Parameter),
                    tensor.requires_grad,
                    name in kernels,
                ),
            )
            for name, tensor in self._model.current_tensors().items()
        }
        if example is not None:
            known = [backend.operators() for backend in backends.imported() if backend.INTERPRETS]
            arguments = (
                ((), example)
                if isinstance(example, dict)
                else (example if type(example) is tuple else (example,), {})
            )
            capturer, specs = self.capturer(dtype, True), specs_of(arguments)
            capturer.graph(
                "forward" if known else "example", self.function(dtype), specs, known[0] if known else None
            )

    def tensors(self) -> Mapping[str, OriginalWeight]:
        return self._tensors

    def synchronised(self) -> Sequence[str]:
        return self._model.synchronised()

    def remove_dropout(self) -> None:
        for module in self._model.root.modules():
            is_dropout = "Drop" in type(module).__name__ or type(module).__name__ == "StochasticDepth"
            for key, value in vars(module).items():
                if type(value) is float and ("drop" in key or (is_dropout and key == "p")):
                    vars(module)[key] = 0.0
        self._copies, self._capturers = {}, {}

    def _copy(self, dtype: torch.dtype, device: torch.device, training: bool | None = None) -> TorchModel:
        """With constants of that type on that device. Parts that were given in evaluation mode stay in it."""
        if (dtype, device) not in self._copies:
            model = self._copies[dtype, device] = TorchModel(copy.deepcopy(self._model.root).to(device, dtype))
            model.keep_scope([name for name, stored in self._tensors.items() if stored.trainable])
        model = self._copies[dtype, device]
        if training is not None and model.mode != (training, None):
            model.set_mode(training, None)
        return model

    def capturer(self, dtype: np.dtype, training: bool) -> ExportCapturer:
        model = self._copy(getattr(torch, dtype.name), torch.device("cpu"), training)
        if dtype not in self._capturers:
            self._capturers[dtype] = model.capturer()
        return self._capturers[dtype]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_copies": {}, "_capturers": {}}

    def function(self, dtype: np.dtype) -> Any:
        root = self._copy(getattr(torch, dtype.name), torch.device("cpu")).root
        return lambda arguments, keywords: root(*arguments, **self._defaults | keywords)

    def run(
        self, tensors: dict[str, Tensor], training: bool, arguments: Sequence[Tree], keywords: dict[str, Tree]
    ) -> Tree:
        """On torch itself, with these tensors in place of the model's own."""
        like = next(
            (tensor for tensor in (*tensors.values(), *tree.leaves(arguments)) if tensor.is_floating_point()),
            torch.ones(()),
        )
        model = self._copy(like.dtype, like.device, training)
        swapped = dict(tensors)
        outputs = torch.func.functional_call(model.root, swapped, tuple(arguments), self._defaults | keywords)
        # A forward pass may assign to a buffer.
        for name, assigned in swapped.items():
            if assigned is not tensors[name]:
                tensors[name].detach().copy_(assigned.detach())
        return outputs


def loss_capturer(parts: Sequence[Any], always: bool) -> ExportCapturer | None:
    functions = [part.func if isinstance(part, partial) else part for part in parts if callable(part)]
    modules = [part for part in parts if isinstance(part, torch.nn.Module)]
    is_torchs = modules or any(
        (getattr(function, "__module__", None) or "").startswith("torch.") for function in functions
    )
    return ExportCapturer(modules, dict, parts) if always or is_torchs else None
