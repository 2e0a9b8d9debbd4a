"""Before a `fit` or an evaluation, finds out how the loss is to be called."""

from contextlib import suppress
from enum import IntEnum

import numpy as np

from polytrain.data.loading.batch import Shard
from polytrain.errors import PolytrainError, warn
from polytrain.losses import counts
from polytrain.losses.functions import FunctionLoss
from polytrain.losses.model_loss import ModelLoss
from polytrain.losses.separable import Separable
from polytrain.step.capabilities import FullStrategy, SplittingCalls
from polytrain.step.loss_trials import Scores, are_same, functions_of, scores_of, watching, with_labels
from polytrain.step.program import CUDA_GRAPHS, Program
from polytrain.step.splitting import rows_of, some_rows
from polytrain.step.whole_batch import pieces
from polytrain.step.whole_batch.trials import MOST_ROWS, depends_on_other_rows, relative_error, tolerance_of
from polytrain.step.whole_batch.users_calls import noting_calls
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_keras.models import KerasModel


def _replicas(strategy: FullStrategy) -> int:
    return strategy.processes * strategy.local_replicas


def before_evaluation(
    strategy: FullStrategy, program: Program, shard: Shard, outputs: Tree, phase: str | None, is_given: bool
) -> None:
    """The model has just given `outputs` for `shard`. With `is_given`, the user's code has made that."""
    plan = program.whole_batch
    plan.evaluates_whole = _is_opaque(program) or _has_mixing_model(strategy, program, shard, phase, is_given)
    if _replicas(strategy) > 1 and functions_of(program) and outputs is not None:
        with noting_calls() as calls:
            if isinstance(program.loss, ModelLoss):
                strategy.probe(with_labels(shard.inputs), phase)
            else:
                scores_of(strategy, program, outputs, shard.targets)
        plan.evaluates_together = "collective" in calls


def before_training(strategy: FullStrategy, program: Program, shard: Shard, phase: str | None) -> None:
    """All processes call this, and come to the same plan."""
    plan, loss = program.whole_batch, program.loss
    if program.micro_batches * _replicas(strategy) == 1:
        return
    is_in_forward = isinstance(loss, ModelLoss) and not loss.has_function
    # A function is tried only where the step may depend on it.
    may_split = is_in_forward or plan.has_given_parts or (isinstance(loss, ModelLoss) and loss.is_transformer)
    with noting_calls(_replicas(strategy) > 1 or plan.has_given_parts) as calls:
        if may_split or _replicas(strategy) > 1 or isinstance(program.model, KerasModel):
            _rehearse(strategy, program, shard, phase)
    if program.step is not None:
        plan.is_opaque, plan.communicates = not isinstance(program.step, Separable), "collective" in calls
    else:
        _judge_loss(strategy, program, shard, phase, may_split, "collective" in calls)
    if plan.is_opaque and not plan.communicates:
        calls = set().union(*strategy.gather(calls))
        plan.differentiates = "grad" in calls
        if "backward" in calls and _replicas(strategy) > 1:
            raise PolytrainError(
                "The loss calls backward itself, so each replica would add that gradient once more. Return the value "
                "as a term of the loss, or use autograd.grad."
            )
    elif not plan.communicates:
        plan.is_opaque = _has_mixing_model(strategy, program, shard, phase, plan.has_given_parts)
        if not plan.is_opaque and _may_mix(strategy, program, plan.has_given_parts):
            plan.is_opaque = any(strategy.gather(_mixes_in_training(strategy, program, shard, phase)))
    if plan.is_opaque and program.compile == CUDA_GRAPHS and strategy.rank == 0:
        warn(f"The loss sees the whole batch, so the steps run eagerly and not as a graph. {pieces.BY_PARTS}")


def _judge_loss(
    strategy: FullStrategy,
    program: Program,
    shard: Shard,
    phase: str | None,
    may_split: bool,
    communicates: bool,
) -> None:
    plan, loss = program.whole_batch, program.loss
    watched = [part for part in functions_of(program) if part._is_opaque]
    found = [part.counts or counts.UNKNOWN for part in watched]
    report = _is_opaque(program), communicates, [each.summary() for each in found]
    reports = strategy.gather(report)
    plan.is_opaque, plan.communicates = (any(other[at] for other in reports) for at in (0, 1))
    trial = _Parts.DIFFER
    is_possible = all(each.is_possible for each in found) and all(other == reports[0] for other in reports)
    if plan.is_opaque and may_split and is_possible and not plan.communicates:
        trial = _Parts(min(strategy.gather(int(_try_parts(strategy, program, shard, phase)))))
    if isinstance(loss, ModelLoss) and not loss.has_function and found and found[0].is_certain:
        is_counted = trial is not _Parts.DIFFER and bool(found[0].by_term)
        plan.is_opaque &= not (trial is _Parts.ADD_UP or is_counted)
    plan.may_go_by_parts = trial >= _Parts.ONE_ROW_ADDS_UP
    for part in watched:
        if isinstance(part, FunctionLoss) and not plan.may_go_by_parts:
            part.counts = None


def _is_opaque(program: Program) -> bool:
    """What Keras's layers add to the loss may be anything."""
    model, is_stated = program.model, any(not part._is_opaque for part in functions_of(program))
    return program.has_opaque_loss or (isinstance(model, KerasModel) and model.adds_losses and not is_stated)


def _may_mix(strategy: FullStrategy, program: Program, is_given: bool) -> bool:
    """Beside a known loss. Micro-batches that the user has made are the model's as they are, and may be time first."""
    is_split = program.micro_batches * _replicas(strategy) > 1
    return is_split and not (is_given or program.step is not None or functions_of(program))


def _has_mixing_model(
    strategy: FullStrategy, program: Program, shard: Shard, phase: str | None, is_given: bool
) -> bool:
    plan = program.whole_batch
    if not _may_mix(strategy, program, is_given):
        return False
    if plan.mixes_rows is None:
        plan.mixes_rows = any(strategy.gather(mixes_rows(strategy, program, shard, phase, MOST_ROWS)))
    return plan.mixes_rows


def mixes_rows(
    strategy: FullStrategy, program: Program, shard: Shard, phase: str | None, most_rows: int
) -> bool:
    """Whether the model's outputs for a few rows differ from those for their halves."""
    if (count := min(rows := rows_of(shard), most_rows)) < 2:
        return False
    try:
        parts = [slice(count), slice(count), slice(count // 2), slice(count // 2, count)]
        given = [with_labels(some_rows(shard.inputs, part, rows)) for part in parts]
        outputs = [tree.leaves(strategy.probe(inputs, phase)) for inputs in given]
    except Exception:  # the step itself will tell what is wrong
        return False
    for both, again, first, second in zip(*outputs, strict=False):
        is_rows = isinstance(both, np.ndarray) and both.shape[:1] == (count,) and both.dtype.kind == "f"
        # A model that draws random numbers in evaluation cannot be judged so, nor one that squeezes a single row.
        if not (is_rows and np.array_equal(both, again) and np.ndim(first) == np.ndim(second) == both.ndim):
            continue
        if not pieces.can_join([[part.shape] for part in (both, first, second)]):
            return True
        joined = np.concatenate([first, second])
        if joined.shape == both.shape and relative_error(joined, both) > tolerance_of(program.precision):
            return True
    return False


def _mixes_in_training(strategy: FullStrategy, program: Program, shard: Shard, phase: str | None) -> bool:
    count = min(rows := rows_of(shard), MOST_ROWS)
    if count < 2 or program.has_buffers or not isinstance(strategy, SplittingCalls):
        return False

    def outputs(some: list[int]) -> Tree:
        return strategy.rehearse(Shard(*with_labels(some_rows(shard[:2], some, rows))), phase)

    try:
        return depends_on_other_rows(outputs, count, tolerance_of(program.precision))
    except Exception:  # the step itself will tell what is wrong
        return False


def _rehearse(strategy: FullStrategy, program: Program, shard: Shard, phase: str | None) -> None:
    """Calls the loss once, as training will. It may take nothing less than the whole batch, or fail in the step too."""
    loss = program.loss
    if isinstance(loss, ModelLoss) and not loss.is_stated:
        loss.counts = None
    is_model_run = program.step or isinstance(program.model, KerasModel) or isinstance(loss, ModelLoss)
    if is_model_run and isinstance(strategy, SplittingCalls) and not getattr(loss, "is_stated", False):
        with watching(program), suppress(Exception):
            strategy.rehearse(Shard(*with_labels(shard[:2])), phase)
    if program.step is None and not isinstance(loss, ModelLoss) and program.has_opaque_loss:
        with watching(program, FunctionLoss):
            scores_of(strategy, program, strategy.probe(with_labels(shard.inputs), phase), shard.targets)


class _Parts(IntEnum):
    DIFFER = 0
    CANNOT_BE_CUT = 1
    ONE_ROW_ADDS_UP = 2
    """The shard has one row, which was tried beside itself."""
    ADD_UP = 3


def _try_parts(strategy: FullStrategy, program: Program, shard: Shard, phase: str | None) -> _Parts:
    """Whether uneven parts of the shard give its loss."""
    pair, rows = shard[:2], tree.count_rows(shard.inputs)
    if any(form is not None and form[0] != rows for form in pieces.forms(pair)):
        return _Parts.CANNOT_BE_CUT

    def score(part: Tree) -> Scores | None:
        return scores_of(strategy, program, strategy.probe(with_labels(part[0]), phase), part[1])

    try:
        if rows == 1:
            parts = [
                tree.map_leaves(lambda leaf: leaf.repeat(2, 0) if pieces.form_of(leaf) else leaf, pair),
                pair,
                pair,
            ]
        else:
            cut = -(-rows // 3)
            parts = [some_rows(pair, some, rows) for some in (slice(None), slice(cut), slice(cut, None))]
        whole, first, second = map(score, parts)
        if not _is_alike_in_evaluation(strategy, program, shard, phase):
            return _Parts.DIFFER
    except Exception:  # the model may take only batches as the loader makes them
        return _Parts.CANNOT_BE_CUT
    if not (whole and first and second and first.keys() == second.keys()):
        return _Parts.DIFFER
    if not are_same(whole, {term: first[term] + second[term] for term in first}, program):
        return _Parts.DIFFER
    return _Parts.ONE_ROW_ADDS_UP if rows == 1 else _Parts.ADD_UP


def _is_alike_in_evaluation(strategy: FullStrategy, program: Program, shard: Shard, phase: str | None) -> bool:
    """Parts are tried without dropout, which says nothing of a term that only training adds."""
    if not isinstance(loss := program.loss, ModelLoss) or loss.counts is None:
        return True
    in_training, loss.counts = loss.counts, None
    try:
        with watching(program):
            strategy.probe(with_labels(shard.inputs), phase)
        return loss.counts is not None and loss.counts.scalars == in_training.scalars
    finally:
        loss.counts = in_training
