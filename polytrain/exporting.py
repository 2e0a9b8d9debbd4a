"""Writes a trained model as a file that needs no polytrain."""

import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from polytrain import backends, tree
from polytrain.checkpoint import tensors
from polytrain.data.batch import to_array
from polytrain.errors import PolytrainError, require_choice
from polytrain.native.models import NativeModel
from polytrain.program import Program
from polytrain.protocols import Strategy
from polytrain.tree import Tree

WEIGHTS_ALONE = "safetensors"
FACTS_KEY = "polytrain"
FACTS_FILE = "assets.extra/polytrain.json"
"""Where a format that is a folder keeps the facts."""


def export(
    strategy: Strategy,
    program: Program,
    phase: str | None,
    format: str,
    out: Path,
    example: Tree,
    facts: Mapping[str, Any],
) -> None:
    writers = {
        own: name for name, adapter in backends.adapters().items() for own in getattr(adapter, "EXPORTS", ())
    }
    require_choice("format", format, [WEIGHTS_ALONE, *writers])
    if out.is_dir() and any(out.iterdir()) and not (out / FACTS_FILE).exists():
        raise PolytrainError(
            f"{out} is a folder that holds other files. Give a path of its own, such as {out}/model."
        )
    if example is not None:
        if not isinstance(program.model, NativeModel):
            example = tree.map_leaves(lambda array: to_array(array, np.dtype(np.float32)), example)
        # Two rows, as a tracer takes a size of 1 for a constant.
        example = tree.map_leaves(lambda array: np.resize(array, (2, *array.shape[1:])), example)
        shapes = [{"dtype": own.dtype.name, "shape": [None, *own.shape[1:]]} for own in tree.leaves(example)]
        facts = {**facts, "inputs": dict(zip(tree.names(example, "input"), shapes, strict=True))}
    if format == WEIGHTS_ALONE:
        chunks = tensors.to_chunks(strategy.weights(), {FACTS_KEY: json.dumps(facts)})
        return _put(out, lambda path: _write_chunks(path, chunks))
    if example is None:
        raise PolytrainError(f"{format} needs to see a batch of inputs. Pass one as example.")
    model = _built_on(writers[format], format, strategy, program, phase)
    return _put(
        out, lambda path: backends.adapters()[writers[format]].export(format, model, example, path, facts)
    )


def _write_chunks(path: Path, chunks: Any) -> None:
    with path.open("wb") as stream:
        stream.writelines(chunks)


def _built_on(backend: str, format: str, strategy: Strategy, program: Program, phase: str | None) -> Any:
    """A description is built afresh, on the CPU and in float32, by the backend that writes the format."""
    from polytrain.trainer import Trainer

    if isinstance(program.model, NativeModel):
        if program.model.backend != backend:
            raise PolytrainError(
                f"The backend {backend!r} writes {format}, and this model runs on {program.model.backend!r}. "
                f"Choose another format, or {program.model.way_to(backend)} and load the run there."
            )
        strategy.native  # noqa: B018  (finishes the steps that were put off)
        program.model.set_mode(False, phase)
        return program.model
    if backend not in backends.installed():
        raise PolytrainError(
            f"{backends.adapters()[backend].FRAMEWORK} writes {format}. "
            f'Run `pip install ".[{backend}]"` in polytrain\'s folder.'
        )
    twin = Trainer(program.model, backend=backend, device="cpu", strategy="single", progress=False).strategy
    twin.set_weights(strategy.weights())
    built = twin.built
    built.set_mode(False, phase)
    return built


def _put(out: Path, write: Callable[[Path], None]) -> None:
    """An earlier export stays until the new one is whole."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
            write(Path(scratch, out.name))
            if out.is_dir():
                shutil.rmtree(out)
            # A large ONNX model has its weights in a second file.
            for path in Path(scratch).iterdir():
                path.replace(out.parent / path.name)
    except OSError as error:
        raise PolytrainError(f"Cannot write {out}: {error.strerror}. Choose another path.") from None
