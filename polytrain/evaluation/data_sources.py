"""Opens data for a model, which is built from it if need be."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from polytrain.data.iterables.source import IterableSource
from polytrain.data.loading import generators
from polytrain.data.loading.batch import Shard, to_array
from polytrain.data.loading.collation import Parts
from polytrain.data.loading.loader import Loader
from polytrain.data.loading.plan import Layout
from polytrain.data.loading.sample_weights import Absent, Weighted
from polytrain.data.loading.sources import Reading, Source, open_source
from polytrain.data.loading.text import TextUse
from polytrain.distributed.replicas import share_start
from polytrain.losses.model_loss import ModelLoss
from polytrain.native.calling import Caller
from polytrain.native.models import NativeModel
from polytrain.step.capabilities import FullStrategy
from polytrain.step.program import Program
from polytrain.utils import tree
from polytrain.utils.tree import Tree, Whole
from polytrain_keras.compiled_loss import CompiledLoss
from polytrain_keras.models import KerasModel


def open_data(
    strategy: FullStrategy,
    program: Program,
    phase: str | None,
    data: Any,
    name: str,
    batch_size: int | None,
    **options: Any,
) -> Source:
    needs_build, given = not program.is_built, data

    def build(inputs: Tree) -> None:
        nonlocal needs_build
        if needs_build:
            strategy.build_for(inputs)
            share_start(strategy, program)
            needs_build = False

    def trial(inputs: Tree) -> Tree:
        try:
            inputs = tree.map_leaves(lambda array: to_array(array, program.dtype), inputs)
            build(inputs)
            return strategy.probe(inputs, phase)
        except Exception:  # each model has its own way to refuse
            return None

    layout = Layout(program.accumulate, strategy.rank, strategy.processes, strategy.local_replicas)
    whole = None
    if isinstance(program.loss, ModelLoss) and options.get("needs_targets", True):
        whole = Mapping if program.loss.dicts_only else object
    options["parts"] = Parts(whole=whole, text=_text_use(program, whole is not None))
    if isinstance(program.model, NativeModel):
        options["collate"] = program.model.collate()
    # A prediction's outputs go to the host anyway, and are told apart by trials on its inputs.
    options["keeps_tensors"] = getattr(strategy, "takes_tensors", False) and options.get("needs_targets", True)
    code = getattr(program.model, "root", program.model), getattr(program.loss, "__dict__", None), program.step
    options["step_generators"] = lambda: generators.held_by(code)
    reading = Reading(
        name, layout, program.seed, program.dtype, batch_size, trial=trial, gather=strategy.gather, **options
    )
    if isinstance(program.loss, CompiledLoss) and not program.loss.needs_targets and reading.needs_targets:
        data = _with_optional_targets(data)
    source = open_source(data, reading)
    is_reopenable = not isinstance(data, (tuple, Loader, Iterator))
    if isinstance(program.model, KerasModel) and not reading.needs_targets and is_reopenable:
        parts = getattr(source.first_shard(training=False), "inputs", None)
        # Three parts are three inputs, unless the model takes only the first.
        if type(parts) is tuple and len(parts) == 3 and trial(parts) is None and trial(parts[0]) is not None:
            source = open_source(Loader(data, inputs=0), reading)
    if isinstance(source, IterableSource):
        source.opened_from = given
    if needs_build and (shard := source.first_shard(training=False)):
        build(model_inputs(shard))
    return source


def _text_use(program: Program, is_whole: bool) -> TextUse:
    model = program.model
    is_given = isinstance(model, NativeModel) and model.takes_text and not program.compile
    if not isinstance(model, KerasModel) or is_whole:
        return TextUse(
            is_given, arguments=tuple(Caller(model.root)._names[1:]) if isinstance(model, NativeModel) else ()
        )
    declared = getattr(model.root, "_inputs_struct", None)
    is_flat = isinstance(declared, dict) and all(hasattr(part, "shape") for part in declared.values())
    return TextUse(is_given, tuple(declared or ()) if is_flat else None, is_unseen=True)


def _with_optional_targets(data: Any) -> Any:
    """For a Keras model that computes its loss itself, whose data may be inputs alone."""
    loader = data if isinstance(data, Loader) else Loader(data)
    own = loader.data
    if isinstance(own, (tuple, dict)) or hasattr(own, "__array__"):
        if isinstance(own, tuple) and len(own) > 1 and own[1] is not None:
            return data
        inputs = _inputs(own)
        pair = inputs, Absent(np.zeros(len(tree.leaves(inputs)[0]), np.float32))
        return replace(data, data=pair) if data is loader else pair
    if loader.targets is not None:
        return data
    return replace(loader, inputs=_inputs if loader.inputs is None else loader.inputs, targets=_targets)


def _inputs(item: Any) -> Any:
    return item[0] if isinstance(item, (tuple, list)) else item


def _targets(item: Any) -> Any:
    if not isinstance(item, (tuple, list)) or len(item) == 1 or item[1] is None:
        return Absent(_inputs(item))
    return item[1] if len(item) == 2 else Weighted(*item[1:])


def model_inputs(shard: Shard) -> Tree:
    """What the model predicts from. Of a whole batch, that is a pair's first part, or all but the labels."""
    if not isinstance(shard.inputs, Whole):
        return shard.inputs
    batch = shard.inputs.batch
    if isinstance(batch, dict):
        return {key: own for key, own in batch.items() if key not in ("label", "labels")}
    return batch[0] if isinstance(batch, tuple) and len(batch) == 2 else batch
