"""Opens data for a model, which is built from it if need be."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from polytrain.data.loading import generators
from polytrain.data.loading.batch import Shard, to_array
from polytrain.data.loading.collation import Parts
from polytrain.data.loading.loader import Loader
from polytrain.data.loading.sample_weights import Absent, Weighted
from polytrain.data.loading.source import BatchSource, Reading, ReplicaLayout
from polytrain.data.loading.text import TextUse
from polytrain.data.sources import open_source
from polytrain.distributed.replicas import share_start
from polytrain.losses.conventions import AttachedLoss
from polytrain.losses.model_loss import ModelLoss, is_pair
from polytrain.native.calling import Caller
from polytrain.native.models import interface_of
from polytrain.step.program import Program
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.utils import tree
from polytrain.utils.tree import Tree, WholeBatch


def open_data(
    strategy: FullStrategy,
    program: Program,
    phase: str | None,
    data: object,
    name: str,
    batch_size: int | None,
    **options: Any,
) -> BatchSource:
    model, needs_build, given = interface_of(program.model), not program.is_built, data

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

    layout = ReplicaLayout(program.accumulate, strategy.rank, strategy.processes, strategy.local_replicas)
    whole = None
    if isinstance(program.loss, ModelLoss) and options.get("needs_targets", True):
        whole = Mapping if program.loss.dicts_only else object
    options["parts"] = Parts(whole=whole, text=_text_use(program, whole is not None))
    options["collate"] = model.collate()
    # A prediction's outputs go to the host anyway, and are told apart by trials on its inputs.
    options["keeps_tensors"] = strategy.takes_tensors and options.get("needs_targets", True)
    code = model.root, getattr(program.loss, "__dict__", None), program.step
    options["step_generators"] = lambda: generators.held_by(code)
    reading = Reading(
        name, layout, program.seed, program.dtype, batch_size, trial=trial, gather=strategy.gather, **options
    )
    if isinstance(program.loss, AttachedLoss) and not program.loss.needs_targets and reading.needs_targets:
        data = _with_optional_targets(data)
    source = open_source(data, reading)
    is_reopenable = not isinstance(data, (tuple, Loader, Iterator))
    if program.conventions.takes_one_argument and not reading.needs_targets and is_reopenable:
        parts = getattr(source.first_shard(training=False), "inputs", None)
        # Three parts are three inputs, unless the model takes only the first.
        if type(parts) is tuple and len(parts) == 3 and trial(parts) is None and trial(parts[0]) is not None:
            source = open_source(Loader(data, inputs=0), reading)
    source.opened_from = given
    if needs_build and (shard := source.first_shard(training=False)):
        build(model_inputs(shard))
    return source


def _text_use(program: Program, is_whole: bool) -> TextUse:
    model = interface_of(program.model)
    is_given = model.takes_text and not program.compile
    if program.conventions.takes_one_argument and not is_whole:
        return TextUse(is_given, program.conventions.input_names(), is_unseen=True)
    return TextUse(is_given, arguments=tuple(Caller(model.root).names[1:]) if model.is_native else ())


def _with_optional_targets(data: Tree) -> Tree:
    """For a model whose attached loss needs no targets, whose data may be inputs alone."""
    loader = data if isinstance(data, Loader) else Loader(data)
    arrays = loader.data
    if isinstance(arrays, (tuple, dict)) or hasattr(arrays, "__array__"):
        if isinstance(arrays, tuple) and len(arrays) > 1 and arrays[1] is not None:
            return data
        inputs = _inputs(arrays)
        pair = inputs, Absent(np.zeros(len(tree.leaves(inputs)[0]), np.float32))
        return replace(data, data=pair) if data is loader else pair
    if loader.targets is not None:
        return data
    return replace(loader, inputs=_inputs if loader.inputs is None else loader.inputs, targets=_targets)


def _inputs(sample: Tree) -> Tree:
    return sample[0] if isinstance(sample, (tuple, list)) else sample


def _targets(sample: Tree) -> Tree:
    if not isinstance(sample, (tuple, list)) or len(sample) == 1 or sample[1] is None:
        return Absent(_inputs(sample))
    return sample[1] if len(sample) == 2 else Weighted(*sample[1:])


def model_inputs(shard: Shard) -> Tree:
    """What the model predicts from. Of a whole batch, that is a pair's first part, or all but the labels."""
    if not isinstance(shard.inputs, WholeBatch):
        return shard.inputs
    batch = shard.inputs.batch
    if isinstance(batch, dict):
        return {key: part for key, part in batch.items() if key not in ("label", "labels")}
    return batch[0] if is_pair(batch) else batch
