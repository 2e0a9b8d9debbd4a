"""Tries the model, the loss and the metrics on the first rows of the data, so that a mistake shows before any step."""

import copy
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import numpy as np

from polytrain.data.iterables.joinable import require_joinable
from polytrain.data.iterables.source import IterableSource
from polytrain.data.loading.batch import Shard
from polytrain.data.loading.device_tensors import Downloads
from polytrain.data.loading.sample_weights import TO_DROP, Weighted, check_weights, split
from polytrain.data.loading.sources import Source
from polytrain.errors import PolytrainError
from polytrain.evaluation.data_sources import model_inputs
from polytrain.evaluation.scoring import Tally, TargetCheck, parts_of_batch, score_once
from polytrain.losses.model_loss import ModelLoss
from polytrain.metrics.readings import require_clear_class_axis
from polytrain.native.models import NativeModel
from polytrain.step import loss_trials, rollback
from polytrain.step.capabilities import FullStrategy
from polytrain.step.program import Program
from polytrain.step.whole_batch import study
from polytrain.step.whole_batch.plan import Split
from polytrain.utils import tree
from polytrain.utils.labels import EarlierScores
from polytrain.utils.tree import Tree, Whole
from polytrain_keras.models import KerasModel

Passed = set[tuple[str | None, str]]
"""The phases, and the types and shapes of inputs, that the model has been tried on."""


def try_source(
    strategy: FullStrategy,
    program: Program,
    source: Source,
    phase: str | None,
    training: bool,
    passed: Passed | None = None,
) -> TargetCheck:
    """Try the model on the first rows of `source`, and return the check that its later targets need.

    Prediction gives `passed`, as a trial at each call would double the work for a single image.
    """
    if not training and isinstance(source, IterableSource):
        source.require_end(
            "Pass it without repeating, or cut it to a number of batches, as take(n) does in tf.data."
        )
    shard = source.first_shard(training)
    if shard is None:
        return _no_check
    with source.advising() if isinstance(source, IterableSource) else source.reader.advising():
        if type(shard.targets) is Weighted:
            check = _try_weighted(strategy, program, source, shard, phase, training)
        else:
            check = _try_shard(strategy, program, source, shard, phase, training, passed)
    return check if check is _no_check else Downloads(check)


def _try_weighted(
    strategy: FullStrategy, program: Program, source: Source, shard: Shard, phase: str | None, training: bool
) -> TargetCheck:
    if training and program.step is not None:
        raise PolytrainError(
            "The data has three parts, and a step of your own takes two. Give it the sample weights with its targets, "
            f"as in (x, (y, w)). {TO_DROP}"
        )
    on_keras = isinstance(program.model, KerasModel)
    check_weights(split(shard.targets if source.all_targets is None else source.all_targets)[1], on_keras)
    check = _try_shard(strategy, program, source, shard, phase, training)

    def check_both(weighted: Tree) -> None:
        targets, sample_weight = split(weighted)
        check_weights(sample_weight, on_keras)
        check(targets)

    return check_both


def _try_shard(
    strategy: FullStrategy,
    program: Program,
    source: Source,
    shard: Shard,
    phase: str | None,
    training: bool,
    passed: Passed | None = None,
) -> TargetCheck:
    source.example = tree.map_leaves(_first_rows, model_inputs(shard))
    loss = program.loss
    has_function = isinstance(loss, ModelLoss) and loss.has_function
    # The first step shows whether the user's function works. Only a backend that traces needs to know before.
    if training and (program.step is not None or (has_function and not hasattr(strategy, "verify"))):
        _plan_training(strategy, program, source, shard, phase)
        return _no_check
    tried = shard
    # A native model may have a fixed batch size, or take a list of images.
    if not isinstance(program.model, NativeModel) and type(shard.inputs) is not Whole:
        tried = Shard(*tree.map_leaves(_first_rows, shard[:2]))
    if training or source.windows is None:
        tried = probeable(strategy, program, tried, phase)
    inputs, targets = tried.inputs, tried.targets
    if not training and source.windows is not None:
        inputs = source.windows.first(inputs)
    try:
        with ExitStack() as trial:
            with rollback.postponed_to(trial):
                outputs = _probed(strategy, program, inputs, phase, passed)
            if targets is not None and outputs is not None and (training or source.windows is None):
                loss_trials.settle_order(strategy, program, outputs, targets)
                _show_example(strategy, program, outputs, targets, training)
    except Exception:
        # The function may take nothing less than the whole batch.
        if not (has_function and _is_part_of_batch(source, training)):
            raise
        if training:
            _plan_training(strategy, program, source, tried, phase)
            return _no_check
        source.evaluates_whole = True  # type: ignore[union-attr]
        return _try_shard(strategy, program, source, source.first_shard(False) or shard, phase, False)
    if training:
        is_whole = isinstance(program.model, NativeModel) or type(shard.inputs) is Whole
        _plan_training(
            strategy, program, source, tried if is_whole else probeable(strategy, program, shard, phase), phase
        )
    elif targets is not None and source.windows is None:
        study.before_evaluation(strategy, program, tried, outputs, phase, _is_given(source))
        _keep_batches_whole(strategy, program, source, inputs, phase)
    if hasattr(strategy, "verify"):
        strategy.verify(inputs, outputs if training else None, targets, phase)
    require_clear_class_axis(program.model, loss, {} if training else program.metrics, outputs, targets)
    if loss is None or shard.targets is None or outputs is None or program.whole_batch.mixes_rows:
        return _no_check
    if source.all_targets is not None:
        loss.check(outputs, split(source.all_targets)[0])
        return _no_check
    loss.check(outputs, split((tried if isinstance(program.model, NativeModel) else shard).targets)[0])
    earlier = tree.map_leaves(lambda own: own.view(EarlierScores) if type(own) is np.ndarray else own, outputs)
    return lambda targets: loss.check(earlier, targets)


def _is_given(source: Source) -> bool:
    return isinstance(source, IterableSource) or source.reading.collate is not None


def _plan_training(
    strategy: FullStrategy, program: Program, source: Source, shard: Shard, phase: str | None
) -> None:
    plan, layout = program.whole_batch, source.reading.layout
    plan.has_given_parts, plan.whole_split = _is_given(source), None
    study.before_training(strategy, program, shard, phase)
    if not plan.shares_draws or not plan.has_given_parts:
        return
    if program.auto_accumulate is not None and layout.replicas == 1:
        # The batch comes whole, and is joined again as it was.
        plan.has_given_parts = False
    elif isinstance(source, IterableSource):
        require_joinable(source.loader, source.reading.name)
    elif program.auto_accumulate is None:
        rows = ((1,) * layout.replicas,) * layout.accumulate
        plan.has_given_parts, plan.whole_split = False, Split(rows, False, True, is_whole=True)
        source.trains_whole = True


def _is_part_of_batch(source: Source, training: bool) -> bool:
    layout = source.reading.layout
    is_whole = not training and (isinstance(source, IterableSource) or source.evaluates_whole)
    return layout.accumulate * layout.replicas > 1 and not is_whole


def _keep_batches_whole(
    strategy: FullStrategy, program: Program, source: Source, inputs: Tree, phase: str | None
) -> None:
    """A loss of unknown inside then gives the same on any number of replicas."""
    plan = program.whole_batch
    if plan.evaluates_whole and not (plan.evaluates_together or isinstance(source, IterableSource)):
        source.evaluates_whole = True
        if parts_of_batch(program, source) > 1 or program.auto_accumulate is not None:
            with plan.evaluating_in(2), _in_fitting_parts(program, inputs):
                strategy.probe(loss_trials.with_labels(inputs), phase)


def _probed(
    strategy: FullStrategy, program: Program, inputs: Tree, phase: str | None, passed: Passed | None
) -> Tree:
    """The outputs, or None if such inputs have passed. Processes may have seen other shapes, and must all try together."""
    kind = phase, tree.describe(inputs)
    if passed is not None and kind in passed and strategy.processes == 1:
        return None
    with loss_trials.watching(program), _in_fitting_parts(program, inputs):
        outputs = strategy.probe(loss_trials.with_labels(inputs), phase)
    if passed is not None:
        passed.add(kind)
    return outputs


def probeable(strategy: FullStrategy, program: Program, shard: Shard, phase: str | None) -> Shard:
    """The shard, or under `accumulate="auto"` as many of its rows as fit in memory."""
    if (auto := program.auto_accumulate) is None:
        return shard

    def probe(part: Shard) -> None:
        strategy.probe(loss_trials.with_labels(part.inputs), phase)

    if _takes_all_rows(program):
        auto.as_a_whole(
            shard, program.whole_batch, lambda shards: list(map(probe, shards)), strategy.is_out_of_memory
        )
        return shard
    return next(auto.in_parts(shard, probe, strategy.is_out_of_memory))[0]


def _takes_all_rows(program: Program) -> bool:
    return isinstance(program.loss, ModelLoss) and program.loss.has_function and program.has_opaque_loss


def _in_fitting_parts(program: Program, inputs: Tree) -> AbstractContextManager[None]:
    """For a shard that `probeable` has left whole."""
    if (auto := program.auto_accumulate) is None or not _takes_all_rows(program):
        return nullcontext()
    return program.whole_batch.evaluating_in(auto.evaluation_parts(tree.count_rows(inputs)))


def _first_rows(leaf: Any) -> Any:
    return leaf[:2].copy() if isinstance(leaf, np.ndarray) and leaf.ndim else leaf


def _show_example(
    strategy: FullStrategy, program: Program, outputs: Tree, targets: Tree, training: bool
) -> None:
    """Keras's losses and metrics make variables at their first call, which therefore must not be traced."""
    has_new = not training and any(getattr(own, "_needs_example", False) for own in program.metrics.values())
    if (has_new or program.logs_as_keras) and hasattr(strategy, "score"):
        Tally(program).add(strategy.score(outputs, targets))


def dry_run(strategy: FullStrategy, program: Program, source: Source, phase: str | None) -> None:
    """Score one shard and drop the result, so that a metric that does not fit fails before training."""
    if shard := source.first_shard(training=False):
        with program.preserving_buffers(), program.whole_batch.evaluating_in(parts_of_batch(program, source)):
            shard = shard if source.windows else probeable(strategy, program, shard, phase)
            with _in_fitting_parts(program, shard.inputs):
                (tally := Tally(program)).add(score_once(strategy, source, copy.deepcopy(shard), phase))
        tally.sendable(strategy)


def _no_check(targets: Tree) -> None:
    """For targets that were all checked at once, or that no loss will see."""
