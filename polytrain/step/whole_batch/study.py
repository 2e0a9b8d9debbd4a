"""Before a `fit` or an evaluation, finds out how the loss is to be called. All processes come to the same plan."""

from contextlib import suppress
from enum import IntEnum

import numpy as np

from polytrain.data.loading.batch import Shard
from polytrain.errors import PolytrainError, warn
from polytrain.losses.counts import Confidence, Counts
from polytrain.losses.functions import FunctionLoss, Separable
from polytrain.losses.model_loss import ModelLoss
from polytrain.step.program import CUDA_GRAPHS, Program
from polytrain.step.splitting import rows_of, some_rows
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.step.whole_batch import pieces, rows
from polytrain.step.whole_batch.probing import Prober
from polytrain.step.whole_batch.rows import MOST_ROWS, Dependence
from polytrain.step.whole_batch.users_calls import noting_calls
from polytrain.utils import tree
from polytrain.utils.tree import Tree


def before_evaluation(prober: Prober, shard: Shard, outputs: Tree, is_given: bool) -> None:
    """The model has just given `outputs` for `shard`. With `is_given`, the user's code has made that."""
    program, plan = prober.program, prober.program.whole_batch
    plan.evaluates_whole = _is_opaque(program) or (_may_mix(prober, is_given) and _mixes(prober, shard))
    if prober.replicas > 1 and program.objective.user_losses and outputs is not None:
        with noting_calls() as calls:
            if isinstance(program.loss, ModelLoss):
                prober.outputs(shard.inputs)
            else:
                prober.sums(outputs, shard.targets)
        plan.evaluates_together = "collective" in calls


def before_training(prober: Prober, shard: Shard) -> None:
    if not prober.is_split:
        return
    strategy, program = prober.strategy, prober.program
    plan, loss = program.whole_batch, program.loss
    # A function is tried only where the step may depend on it.
    may_split = plan.has_given_parts or (
        isinstance(loss, ModelLoss) and (program.conventions.computes_loss or not loss.has_function)
    )
    with noting_calls(prober.replicas > 1 or plan.has_given_parts) as calls:
        if may_split or prober.replicas > 1 or program.conventions.has_penalties:
            _rehearse(prober, shard)
    if program.step is not None:
        plan.is_opaque, plan.communicates = not isinstance(program.step, Separable), "collective" in calls
    else:
        _classify_loss(prober, shard, may_split, "collective" in calls)
    if plan.shares_draws:
        calls = set().union(*strategy.gather(calls))
        plan.differentiates = "grad" in calls
        if "backward" in calls and prober.replicas > 1:
            raise PolytrainError(
                "The loss calls backward itself, so each replica would add that gradient once more. Return the value "
                "as a term of the loss, or use autograd.grad."
            )
    elif not plan.communicates and _may_mix(prober, plan.has_given_parts):
        plan.is_opaque = _mixes(prober, shard) or any(strategy.gather(_mixes_in_training(prober, shard)))
    if plan.is_opaque and program.compile == CUDA_GRAPHS and strategy.rank == 0:
        warn(f"The loss sees the whole batch, so the steps run eagerly and not as a graph. {pieces.BY_PARTS}")


def _rehearse(prober: Prober, shard: Shard) -> None:
    """Calls the loss once, as training will. It may take nothing less than the whole batch, or fail in the step too."""
    program, loss = prober.program, prober.program.loss
    if isinstance(loss, ModelLoss):
        if loss.is_stated:
            return
        loss.counts = None
    runs_model = program.step is not None or isinstance(loss, ModelLoss)
    if prober.strategy.splits_calls and (runs_model or program.conventions.has_penalties):
        with prober.watching(), suppress(Exception):
            prober.rehearse(shard[:2])
    if not runs_model and program.objective.is_opaque:
        with prober.watching(FunctionLoss):
            prober.sums(prober.outputs(shard.inputs), shard.targets)


class _Parts(IntEnum):
    """What uneven parts of a shard show of its loss."""

    DIFFER = 0
    CANNOT_BE_CUT = 1
    ONE_ROW_ADDS_UP = 2
    """The shard has one row, which was tried beside itself."""
    ADD_UP = 3


def _classify_loss(prober: Prober, shard: Shard, may_split: bool, communicates: bool) -> None:
    gather, program = prober.strategy.gather, prober.program
    plan, loss = program.whole_batch, program.loss
    watched = [part for part in program.objective.user_losses if part.is_opaque]
    found = [part.counts or Counts({}) for part in watched]
    reports = gather((_is_opaque(program), communicates, [counts.summary() for counts in found]))
    plan.is_opaque, plan.communicates = (any(report[at] for report in reports) for at in (0, 1))
    is_possible = all(counts.confidence for counts in found) and all(other == reports[0] for other in reports)
    parts = _Parts.DIFFER
    if plan.shares_draws and may_split and is_possible:
        parts = _Parts(min(gather(int(_try_parts(prober, shard)))))
    is_in_forward = isinstance(loss, ModelLoss) and not loss.has_function
    if is_in_forward and found and found[0].confidence >= Confidence.CERTAIN_AFTER_TRIAL:
        is_counted = parts is not _Parts.DIFFER and bool(found[0].by_term)
        plan.is_opaque &= not (parts is _Parts.ADD_UP or is_counted)
    plan.may_go_by_parts = parts >= _Parts.ONE_ROW_ADDS_UP
    for part in watched:
        if isinstance(part, FunctionLoss) and not plan.may_go_by_parts:
            part.counts = None


def _is_opaque(program: Program) -> bool:
    """What the model's layers add to the loss may be anything."""
    is_stated = any(not part.is_opaque for part in program.objective.user_losses)
    return program.objective.is_opaque or (program.conventions.has_added_losses() and not is_stated)


def _try_parts(prober: Prober, shard: Shard) -> _Parts:
    pair, count = shard[:2], rows_of(shard)
    if any(form is not None and form[0] != count for form in pieces.forms(pair)):
        return _Parts.CANNOT_BE_CUT
    try:
        if count == 1:
            doubled = tree.map_leaves(lambda leaf: leaf.repeat(2, 0) if pieces.form_of(leaf) else leaf, pair)
            parts = [doubled, pair, pair]
        else:
            cut = -(-count // 3)
            parts = [some_rows(pair, some, count) for some in (slice(None), slice(cut), slice(cut, None))]
        whole, first, second = (prober.sums(prober.outputs(inputs), targets) for inputs, targets in parts)
        if not _is_alike_in_evaluation(prober, shard):
            return _Parts.DIFFER
    except Exception:  # the model may take only batches as the loader makes them
        return _Parts.CANNOT_BE_CUT
    if not (whole and first and second and first.keys() == second.keys()):
        return _Parts.DIFFER
    if not prober.are_same(whole, {term: first[term] + second[term] for term in first}):
        return _Parts.DIFFER
    return _Parts.ONE_ROW_ADDS_UP if count == 1 else _Parts.ADD_UP


def _is_alike_in_evaluation(prober: Prober, shard: Shard) -> bool:
    """Parts are tried without dropout, which says nothing of a term that only training adds."""
    if not isinstance(loss := prober.program.loss, ModelLoss) or loss.counts is None:
        return True
    in_training, loss.counts = loss.counts, None
    try:
        with prober.watching():
            prober.outputs(shard.inputs)
        return loss.counts is not None and loss.counts.scalars == in_training.scalars
    finally:
        loss.counts = in_training


def _may_mix(prober: Prober, is_given: bool) -> bool:
    """Beside a known loss. Micro-batches that the user has made are the model's as they are, and may be time first."""
    program = prober.program
    return prober.is_split and not (is_given or program.step is not None or program.objective.user_losses)


def _mixes(prober: Prober, shard: Shard) -> bool:
    strategy, program, plan = prober.strategy, prober.program, prober.program.whole_batch
    if plan.mixes_rows is None:
        plan.mixes_rows = any(strategy.gather(mixes_rows(strategy, program, shard, prober.phase, MOST_ROWS)))
    return plan.mixes_rows


def mixes_rows(
    strategy: FullStrategy, program: Program, shard: Shard, phase: str | None, most_rows: int
) -> bool:
    """Whether the model's outputs for a few rows differ from those for their halves."""
    if (count := min(rows_of(shard), most_rows)) < 2:
        return False

    def outputs(some: list[int]) -> list[Tree]:
        inputs = some_rows(shard.inputs, some, rows_of(shard))
        return tree.leaves(Prober(strategy, program, phase).outputs(inputs))

    try:
        results = list(map(outputs, rows.whole_and_parts(count, count // 2)))
    except Exception:  # the step itself will tell what is wrong
        return False
    for whole, again, *parts in zip(*results, strict=False):
        is_rows = isinstance(whole, np.ndarray) and whole.shape[:1] == (count,) and whole.dtype.kind == "f"
        # A model that draws random numbers in evaluation cannot be tried so, nor one that squeezes a single row.
        if is_rows and np.array_equal(whole, again) and all(np.ndim(part) == whole.ndim for part in parts):
            found = rows.dependence([[whole], [again], *([part] for part in parts)], program.precision)
            if found is Dependence.NOT_KEPT or (found is Dependence.COUPLED and sum(map(len, parts)) == count):
                return True
    return False


def _mixes_in_training(prober: Prober, shard: Shard) -> bool:
    count, program = min(rows_of(shard), MOST_ROWS), prober.program
    if count < 2 or program.parameters.has_buffers or not prober.strategy.splits_calls:
        return False
    try:
        return rows.depends_on_other_rows(
            lambda some: prober.rehearse(some_rows(shard[:2], some, rows_of(shard))), count, program.precision
        )
    except Exception:  # the step itself will tell what is wrong
        return False
