"""Writes a trained model as a file that needs no polytrain."""

import copy
import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from polytrain import backends
from polytrain.checkpoint import tensors
from polytrain.data.loading import device_tensors
from polytrain.data.loading.batch import to_array
from polytrain.errors import PolytrainError, require_choice
from polytrain.export import checking, files
from polytrain.export.files import FACTS_KEY as FACTS_KEY
from polytrain.export.pipeline import Pipeline
from polytrain.native.models import NativeModel, adopt, interface_of
from polytrain.nn.twins import Built
from polytrain.step.options import Device, Precision
from polytrain.step.program import Program
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.utils import tree
from polytrain.utils.tree import Tree

WEIGHTS_ALONE = "safetensors"
FACTS_FILE = "assets.extra/polytrain.json"
"""Where a format that is a folder keeps the facts."""


@dataclass(frozen=True)
class Export:
    strategy: FullStrategy
    program: Program
    phase: str | None
    format: str
    example: Tree
    facts: Mapping[str, Any]
    unstable_outputs: Collection[str] = ()
    pipeline: Pipeline | None = None

    def write(self, out: Path) -> None:
        adapters = backends.adapters()
        writers = {format: name for name, adapter in adapters.items() for format in adapter.EXPORTS}
        require_choice("format", self.format, [WEIGHTS_ALONE, *writers])
        if self.pipeline and not any(self.format in adapter.END_TO_END for adapter in adapters.values()):
            raise PolytrainError(
                f"{self.format} cannot run end to end. Choose onnx or savedmodel, or leave the option out."
            )
        if self.format != WEIGHTS_ALONE and re.search("[\ud800-\udfff]", str(out.resolve())):
            raise PolytrainError(
                f"{out.resolve()} is not UTF-8, which {self.format} needs. Choose another path."
            )
        try:
            files.require_replaceable(out)
            files.put(out, self._writer(writers.get(self.format)))
        except OSError as error:
            raise PolytrainError(f"Cannot write {out}: {error.strerror}. Choose another path.") from None

    def _writer(self, backend: str | None) -> Callable[[Path], None]:
        example, facts = device_tensors.on_host(self.example), self.facts
        if example is not None:
            if not isinstance(self.program.model, NativeModel):
                example = tree.map_leaves(lambda array: to_array(array, np.dtype(np.float32)), example)
            # Two rows, as a tracer takes a size of 1 for a constant.
            example = tree.map_leaves(lambda array: np.resize(array, (2, *array.shape[1:])), example)
            shapes = [
                {"dtype": array.dtype.name, "shape": [None, *array.shape[1:]]} for array in tree.leaves(example)
            ]
            facts = {**facts, "inputs": dict(zip(tree.names(example, "input"), shapes, strict=True))}
        if backend is None:
            return partial(
                _write_weights, interface_of(self.program.model).saved_weights(self.strategy.weights), facts
            )
        if example is None:
            raise PolytrainError(f"{self.format} needs to see a batch of inputs. Pass one as example.")
        model, runner = _built_on(backend, self.format, self.strategy, self.program, self.phase, example)
        adapter = backends.adapters()[backend]
        if self.pipeline is not None:
            shape = {"dtype": self.pipeline.dtype, "shape": [None, None, self.pipeline.bands]}
            facts = {**facts, "inputs": {"image": shape}, "end_to_end": True}

        def write(path: Path) -> None:
            adapter.export(self.format, model, example, path, facts, self.pipeline)
            self._check(adapter, path, runner, example)

        return write

    def _check(self, adapter: backends.Adapter, path: Path, runner: FullStrategy, example: Tree) -> None:
        """`runner` is the strategy that holds the model which was written."""
        try:
            cause = self._difference(adapter.open_export(self.format, path), runner, example)
        except ImportError as error:
            raise PolytrainError(
                f"The export is not written, as it cannot be checked here: {_brief(error)}. Install that package."
            ) from None
        except Exception as error:  # each runtime has errors of its own
            cause = f"it does not run ({_brief(error)})"
        if cause is not None:
            raise PolytrainError(
                f"The export is not written, as {cause}. Export another format, or its safetensors."
            )

    def _difference(self, run: backends.ExportRunner, runner: FullStrategy, example: Tree) -> str | None:
        if self.pipeline is not None:
            return self.pipeline.differences(lambda image: run({"image": image}))
        example = tree.map_leaves(checking.with_noise, example)
        expected, again = (
            _named(runner.predict_step([copy.deepcopy(example)], self.phase)[0], "output") for _ in range(2)
        )
        is_half = runner is self.strategy and self.program.precision.half_type is not None
        return checking.difference(
            run(_named(example, "input")), expected, again, self.unstable_outputs, is_half
        )


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:200]


def _named(arrays: Tree, default: str) -> dict[str, Any]:
    return dict(zip(tree.names(arrays, default), tree.leaves(arrays), strict=True))


def _write_weights(weights: Mapping[str, np.ndarray], facts: Mapping[str, Any], path: Path) -> None:
    with path.open("wb") as stream:
        stream.writelines(tensors.to_chunks(weights, {FACTS_KEY: json.dumps(facts)}))
    with path.open("rb") as written:
        for name, entry in tensors.read_layout(written, path.stat().st_size).items():
            if tensors.read_array(written, entry.shape, entry).tobytes() != weights[name].tobytes():
                raise OSError(0, f"{name} does not read back as it was written")


def _built_on(
    backend: str, format: str, strategy: FullStrategy, program: Program, phase: str | None, example: Tree
) -> tuple[Built, FullStrategy]:
    """The model and its strategy. A description is built afresh, on the CPU and in float32, by the format's backend."""
    model = program.model
    if isinstance(model, NativeModel):
        if not model.runs_on(backend):
            raise PolytrainError(
                f"The backend {backend!r} writes {format}, and this model runs on {model.backend!r}. "
                f"Choose another format, or {model.way_to(backend)} and load the run there."
            )
        strategy.native  # noqa: B018  (finishes the deferred steps)
        if backend in (strategy.backend, model.backend) and not strategy.is_sharded:
            built = strategy.built if backend == strategy.backend else model
            built.set_mode(False, phase)
            return built, strategy
        # The user's own object stays on its device.
        model = adopt(strategy.unsharded_model() if strategy.is_sharded else copy.deepcopy(model.root))
    if backend not in backends.installed():
        raise PolytrainError(
            f"{backends.adapters()[backend].FRAMEWORK} writes {format}. "
            f'Run `pip install ".[{backend}]"` in polytrain\'s folder.'
        )
    twin = backends.adapters()[backend].strategy("single")
    precision = (
        program.precision if isinstance(model, NativeModel) and program.dtype == np.float64 else Precision()
    )
    twin.setup(Program(model, None, None, {}, 0, precision, 1, None, Device("cpu"), None))
    twin.set_weights(strategy.weights())
    if twin.traces_steps:
        twin.verify(example, None, None, phase)
    built = twin.built
    built.set_mode(False, phase)
    return built, twin
