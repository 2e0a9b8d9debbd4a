"""Before training, finds out whether a loss of unknown inside gives the same update however its batch is split."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from polytrain.errors import warn
from polytrain.losses import denominators
from polytrain.losses.base import divided, weight_of
from polytrain.losses.functions import FunctionLoss
from polytrain.losses.own import ModelLoss
from polytrain.native.keras import KerasModel
from polytrain.native.loss_weights import reachable
from polytrain.step.abilities import FullStrategy
from polytrain.step.program import Program
from polytrain.utils import tree
from polytrain.utils.tree import Tree

_IGNORED = -100


def _opaque_losses(program: Program) -> list[FunctionLoss | ModelLoss]:
    return [own for _, own, _ in reachable(program.loss) if isinstance(own, (FunctionLoss, ModelLoss))]


@contextmanager
def watching(program: Program) -> Iterator[None]:
    """Inside, each such loss that was not yet seen notes what it divides by."""
    new = [own for own in _opaque_losses(program) if own.finding is None]
    try:
        for own in new:
            own.is_watching = True
        yield
    finally:
        for own in new:
            own.is_watching = False


def telling(batch: Tree) -> Tree:
    """A copy, as a model may change its inputs. Labels that are all ignored would not show which of them count."""

    def copied(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        return np.zeros_like(leaf) if leaf.dtype.kind == "i" and np.all(leaf == _IGNORED) else leaf.copy()

    return tree.map_leaves(copied, batch)


def _score(strategy: FullStrategy, program: Program, outputs: Tree, targets: Tree) -> dict[str, Any] | None:
    """Each term's sum and weight. A loss that fails here is left to fail in the step, with its own traceback."""
    with suppress(Exception), program.preserving_buffers():
        scored = strategy.score(telling(outputs), telling(targets))
        return {
            term: np.array([own, weight_of(term, scored.weights)], float) for term, own in scored.sums.items()
        }
    return None


def settle(strategy: FullStrategy, program: Program, outputs: Tree, targets: Tree) -> None:
    """All processes call this before training, as they must count alike."""
    found = _opaque_losses(program)
    # Only a batch that is split needs this, and a function may keep count of its calls.
    if not found or program.micro_batches * strategy.processes * strategy.local_replicas == 1:
        return
    if not isinstance(program.loss, ModelLoss):
        with watching(program):
            _score(strategy, program, outputs, targets)
    summaries = strategy.gather([own.finding and own.finding.summary() for own in found])
    for own, *seen in zip(found, *summaries, strict=True):
        if any(other != seen[0] for other in seen):
            own.finding = denominators.Finding({}, is_exact=False)
        own.finding = own.finding or denominators.NOTHING
    if isinstance(loss := program.loss, ModelLoss):
        if loss.finding and not loss.finding.is_exact and not loss.is_stated:
            _warn("Say what it is a mean over, with loss=losses.OwnLoss(mean_over=...).")
    elif _changes_when_split(strategy, program, outputs, targets):
        _warn("Pass the framework's loss itself, or derive from losses.Loss and give its sums and weights.")


def study_keras(
    strategy: FullStrategy, program: Program, inputs: Tree, outputs: Tree, targets: Tree, phase: str | None
) -> None:
    """Some of Keras's losses couple the rows of a batch, as Dice does, and a layer may add a sum over them."""
    model, shards = program.model, program.micro_batches * strategy.processes * strategy.local_replicas
    if shards == 1 or not isinstance(model, KerasModel) or outputs is None or _opaque_losses(program):
        return
    if _changes_when_split(strategy, program, outputs, targets):
        _warn("Return one value for each row, or derive from losses.Loss and give its sums and weights.")
    if (half := tree.count_rows(inputs) // 2) and model.last_pass.losses:
        try:
            whole, first, second = (
                _penalty(strategy, model, tree.map_leaves(lambda leaf, rows=rows: leaf[rows], inputs), phase)
                for rows in (slice(2 * half), slice(half), slice(half, 2 * half))
            )
        except Exception:  # the model may have a fixed batch size
            return
        if not math.isclose(
            whole, (first + second) / 2, rel_tol=0.3 if model.is_random() else 1e-2, abs_tol=1e-7
        ):
            _warn("Give add_loss a mean over the rows, and not a sum.")


def _penalty(strategy: FullStrategy, model: KerasModel, inputs: Tree, phase: str | None) -> float:
    strategy.probe(telling(inputs), phase)
    return float(model.penalty())


def _warn(way_out: str) -> None:
    warn(
        "The loss is not a plain mean over rows or over labels, so with accumulation or replicas the update differs "
        f"from that of one big batch. {way_out}"
    )


def _changes_when_split(strategy: FullStrategy, program: Program, outputs: Tree, targets: Tree) -> bool:
    lengths = {np.shape(leaf)[:1] for leaf in tree.leaves((outputs, targets))}
    if len(lengths) != 1 or lengths <= {(), (0,), (1,)}:
        return False
    half = lengths.pop()[0] // 2
    whole, first, second = (
        _score(strategy, program, *tree.map_leaves(lambda leaf, rows=rows: leaf[rows], (outputs, targets)))
        for rows in (slice(None), slice(half), slice(half, None))
    )
    if not (whole and first and second) or not whole.keys() == first.keys() == second.keys():
        return False
    pairs = [(divided(*whole[term]), divided(*(first[term] + second[term]))) for term in whole]
    return any(math.isfinite(a + b) and not math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-7) for a, b in pairs)
