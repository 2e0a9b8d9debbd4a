"""Tries the model, the loss and the metrics on the first rows of the data, so that a mistake shows before any step."""

import copy
from contextlib import AbstractContextManager, ExitStack, nullcontext

import numpy as np

from polytrain.data.loading.batch import Shard
from polytrain.data.loading.device_tensors import Downloads
from polytrain.data.loading.sample_weights import TO_DROP, Weighted, check_weights, split
from polytrain.data.loading.source import BatchSource
from polytrain.errors import PolytrainError
from polytrain.evaluation.data_sources import model_inputs
from polytrain.evaluation.passes import SourcePass
from polytrain.evaluation.scoring import TargetCheck
from polytrain.evaluation.tally import Tally
from polytrain.losses.model_loss import ModelLoss
from polytrain.metrics.base import WrappedMetric
from polytrain.native.loss_weights import reachable
from polytrain.native.models import NativeModel
from polytrain.selectors import PickedMetric
from polytrain.step import rollback
from polytrain.step.program import Program
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.step.whole_batch import study
from polytrain.step.whole_batch.plan import Split
from polytrain.step.whole_batch.probing import Prober
from polytrain.utils import tree
from polytrain.utils.labels import LAST_AXIS, EarlierScores, fitting_axes
from polytrain.utils.tree import Tree, WholeBatch

Passed = set[tuple[str | None, str]]
"""The phases, and the types and shapes of inputs, that the model has been tried on."""


def try_source(
    strategy: FullStrategy,
    program: Program,
    source: BatchSource,
    phase: str | None,
    training: bool,
    passed: Passed | None = None,
) -> TargetCheck:
    """Try the model on the first rows of `source`, and return the check that its later targets need.

    Prediction gives `passed`, as a trial at each call would double the work for a single image.
    """
    if not training:
        source.require_end(
            "Pass it without repeating, or cut it to a number of batches, as take(n) does in tf.data."
        )
    if (shard := source.first_shard(training)) is None:
        return _no_check
    preflight = _Preflight(Prober(strategy, program, phase), source, training, passed)
    with source.advising():
        check = preflight.try_weighted(shard) if type(shard.targets) is Weighted else preflight.try_shard(shard)
    return check if check is _no_check else Downloads(check)


class _Preflight:
    def __init__(self, prober: Prober, source: BatchSource, training: bool, passed: Passed | None) -> None:
        self._prober, self._source, self._training, self._passed = prober, source, training, passed
        self._strategy, self._program = prober.strategy, prober.program
        self._is_given = source.has_ready_batches or source.reading.collate is not None
        """Whether the user's code makes each batch."""
        self._in_windows = not training and source.windows is not None

    def try_weighted(self, shard: Shard) -> TargetCheck:
        if self._training and self._program.step is not None:
            raise PolytrainError(
                "The data has three parts, and a step of your own takes two. Give it the sample weights with its "
                f"targets, as in (x, (y, w)). {TO_DROP}"
            )
        known, takes_integers = self._source.all_targets, self._program.conventions.takes_integer_weights
        check_weights(split(shard.targets if known is None else known)[1], takes_integers)
        check = self.try_shard(shard)

        def check_both(weighted: Tree) -> None:
            targets, sample_weight = split(weighted)
            check_weights(sample_weight, takes_integers)
            check(targets)

        return check_both

    def try_shard(self, shard: Shard) -> TargetCheck:
        strategy, program, source, training = self._strategy, self._program, self._source, self._training
        source.example = tree.map_leaves(_first_rows, model_inputs(shard))
        has_function = isinstance(program.loss, ModelLoss) and program.loss.has_function
        # The first step shows whether the user's function works. Only a backend that traces needs to know before.
        if training and (program.step is not None or (has_function and not strategy.traces_steps)):
            self._plan_training(shard)
            return _no_check
        # A native model may have a fixed batch size, or take a list of images.
        is_native = isinstance(program.model, NativeModel)
        keeps_rows = is_native or type(shard.inputs) is WholeBatch
        tried = shard if keeps_rows else Shard(*tree.map_leaves(_first_rows, shard[:2]))
        tried = tried if self._in_windows else probeable(strategy, program, tried, self._prober.phase)
        inputs = source.windows.first(tried.inputs) if self._in_windows and source.windows else tried.inputs
        try:
            outputs = self._try_loss(inputs, tried.targets)
        except Exception:
            # The function may take nothing less than the whole batch.
            if not (has_function and self._is_part_of_batch()):
                raise
            if training:
                self._plan_training(tried)
                return _no_check
            source.evaluates_whole = True
            return self.try_shard(source.first_shard(False) or shard)
        if training:
            self._plan_training(
                tried if keeps_rows else probeable(strategy, program, shard, self._prober.phase)
            )
        elif tried.targets is not None and not self._in_windows:
            self._plan_evaluation(tried, outputs)
        if strategy.traces_steps:
            strategy.verify(inputs, outputs if training else None, tried.targets, self._prober.phase)
        self._require_clear_class_axis(outputs, tried.targets)
        return self._target_check(outputs, (tried if is_native else shard).targets)

    def _try_loss(self, inputs: Tree, targets: Tree) -> Tree:
        """The outputs, or None if such inputs have passed. Processes may have seen other shapes, and all try together."""
        program, kind = self._program, (self._prober.phase, tree.describe(inputs))
        if self._passed is not None and kind in self._passed and self._strategy.processes == 1:
            return None
        with ExitStack() as trial:
            with rollback.postponed_to(trial), self._prober.watching(), _in_fitting_parts(program, inputs):
                outputs = self._prober.outputs(inputs)
            if self._passed is not None:
                self._passed.add(kind)
            if targets is not None and outputs is not None and not self._in_windows:
                self._prober.choose_argument_order(outputs, targets)
                # Keras's losses and metrics make variables at their first call, which therefore must not be traced.
                metrics = () if self._training else program.metrics.values()
                has_new = any(isinstance(metric, WrappedMetric) and metric.needs_example for metric in metrics)
                if (has_new or program.objective.logs_epoch_means) and self._strategy.can_score:
                    Tally(program).add(self._strategy.score(outputs, targets))
        return outputs

    def _target_check(self, outputs: Tree, targets: Tree) -> TargetCheck:
        loss, known = self._program.loss, self._source.all_targets
        if loss is None or targets is None or outputs is None or self._program.whole_batch.mixes_rows:
            return _no_check
        loss.check(outputs, split(targets if known is None else known)[0])
        if known is not None:
            return _no_check
        earlier = tree.map_leaves(lambda x: x.view(EarlierScores) if type(x) is np.ndarray else x, outputs)
        return lambda later: loss.check(earlier, later)

    def _is_part_of_batch(self) -> bool:
        source, layout = self._source, self._source.reading.layout
        is_whole = not self._training and (source.has_ready_batches or source.evaluates_whole)
        return layout.accumulate * layout.replicas > 1 and not is_whole

    def _plan_training(self, shard: Shard) -> None:
        program, source = self._program, self._source
        plan, layout = program.whole_batch, source.reading.layout
        plan.has_given_parts, plan.whole_split = self._is_given, None
        study.before_training(self._prober, shard)
        if not plan.shares_draws or not plan.has_given_parts:
            return
        if program.auto_accumulate is not None and layout.replicas == 1:
            # The batch comes whole, and is joined again as it was.
            plan.has_given_parts = False
        elif source.has_ready_batches:
            source.require_joinable()
        elif program.auto_accumulate is None:
            rows = ((1,) * layout.replicas,) * layout.accumulate
            plan.has_given_parts, plan.whole_split = False, Split(rows, False, True, is_whole=True)
            source.trains_whole = True

    def _plan_evaluation(self, shard: Shard, outputs: Tree) -> None:
        """An opaque loss gets whole batches, and so gives the same on any number of replicas."""
        program, source, plan = self._program, self._source, self._program.whole_batch
        study.before_evaluation(self._prober, shard, outputs, self._is_given)
        if plan.evaluates_whole and not (plan.evaluates_together or source.has_ready_batches):
            source.evaluates_whole = True
            if source.parts_of_batch > 1 or program.auto_accumulate is not None:
                with plan.evaluating_in(2), _in_fitting_parts(program, shard.inputs):
                    self._prober.outputs(shard.inputs)

    def _require_clear_class_axis(self, outputs: Tree, targets: Tree) -> None:
        """If the first batch shows where the classes are, a later one whose shape fits two ways is no guess."""
        program = self._program
        users = [held.value for held in reachable(program.loss)]
        for metric in () if self._training else program.metrics.values():
            users.append(metric.metric if isinstance(metric, PickedMetric) else metric)
        user = next((user for user in users if getattr(user, "class_axis", None) is LAST_AXIS), None)
        labels = [leaf for leaf in tree.leaves(targets) if getattr(leaf, "ndim", 0) > 1]
        for scores in tree.leaves(outputs) if user is not None else ():
            if (rank := getattr(scores, "ndim", 0)) <= 2 or scores.shape[1] <= 1:
                continue
            is_open = any({1, rank - 1} <= set(fitting_axes(scores, leaf)) for leaf in labels)
            is_native = isinstance(program.model, NativeModel)
            if is_open and not (program.conventions.is_channels_last(rank) if is_native else program.entries):
                raise PolytrainError(
                    f"The classes could be on the second or the last axis of scores whose rows have the shape "
                    f"{scores.shape[1:]}. Give {type(user).__name__} class_axis=1 for torch's order, or class_axis=-1."
                )


def probeable(strategy: FullStrategy, program: Program, shard: Shard, phase: str | None) -> Shard:
    """The shard, or under `accumulate="auto"` as many of its rows as fit in memory."""
    if (auto := program.auto_accumulate) is None:
        return shard

    def probe(part: Shard) -> None:
        Prober(strategy, program, phase).outputs(part.inputs)

    if not _takes_all_rows(program):
        return next(auto.in_parts(shard, probe, strategy.is_out_of_memory))[0]
    auto.as_a_whole(shard, program.whole_batch, lambda parts: [*map(probe, parts)], strategy.is_out_of_memory)
    return shard


def dry_run(strategy: FullStrategy, program: Program, source: BatchSource, phase: str | None) -> None:
    """Score one shard and drop the result, so that a metric that does not fit fails before training."""
    if shard := source.first_shard(training=False):
        with program.preserving_buffers(), program.whole_batch.evaluating_in(source.parts_of_batch):
            shard = shard if source.windows else probeable(strategy, program, shard, phase)
            with _in_fitting_parts(program, shard.inputs):
                scores = SourcePass(strategy, program, source, phase).scores([copy.deepcopy(shard)])
                (tally := Tally(program)).add(strategy.to_host(scores)[0])
        tally.packed_states(strategy)


def _takes_all_rows(program: Program) -> bool:
    return isinstance(program.loss, ModelLoss) and program.loss.has_function and program.objective.is_opaque


def _in_fitting_parts(program: Program, inputs: Tree) -> AbstractContextManager[None]:
    """For a shard that `probeable` has left whole."""
    if (auto := program.auto_accumulate) is None or not _takes_all_rows(program):
        return nullcontext()
    return program.whole_batch.evaluating_in(auto.evaluation_parts(tree.count_rows(inputs)))


def _first_rows(leaf: object) -> object:
    return leaf[:2].copy() if isinstance(leaf, np.ndarray) and leaf.ndim else leaf


def _no_check(targets: Tree) -> None:
    """For targets that were all checked at once, or that no loss will see."""
