"""Tries a loss on one batch, and leaves no trace."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from polytrain.data.loading.sample_weights import split
from polytrain.errors import PolytrainError
from polytrain.losses.base import divided, weight_of
from polytrain.losses.functions import FunctionLoss
from polytrain.losses.model_loss import ModelLoss
from polytrain.native.loss_weights import reachable
from polytrain.step.capabilities import FullStrategy
from polytrain.step.program import Program
from polytrain.utils import tree
from polytrain.utils.tree import Tree

_IGNORED = -100

Scores = dict[str, np.ndarray]
"""Each term's sum and weight."""


def functions_of(program: Program) -> list[FunctionLoss | ModelLoss]:
    """The parts of the loss that are the user's own code."""
    return [part for _, part, _ in reachable(program.loss) if isinstance(part, (FunctionLoss, ModelLoss))]


@contextmanager
def watching(program: Program, kind: Any = ModelLoss) -> Iterator[None]:
    """Inside, each loss of that kind that was not yet seen notes what it divides by."""
    new = [loss for loss in functions_of(program) if loss.counts is None and isinstance(loss, kind)]
    try:
        for loss in new:
            loss.is_watching = True
        yield
    finally:
        for loss in new:
            loss.is_watching = False


def with_labels(batch: Tree) -> Tree:
    """A copy, as a model may change its inputs. Labels that are all ignored would not show which of them count."""

    def copied(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        return np.zeros_like(leaf) if leaf.dtype.kind == "i" and np.all(leaf == _IGNORED) else leaf.copy()

    return tree.map_leaves(copied, batch)


def scores_of(strategy: FullStrategy, program: Program, outputs: Tree, targets: Tree) -> Scores | None:
    """A loss that fails here is left to fail in the step, with its own traceback."""
    with suppress(Exception), program.preserving_buffers(), program.whole_batch.trying():
        scored = strategy.score(with_labels(outputs), with_labels(targets))
        return {
            term: np.array([np.mean(total), weight_of(term, scored.weights)], float)
            for term, total in scored.sums.items()
        }
    return None


def are_same(first: Scores, second: Scores, program: Program) -> bool:
    tolerance = {"fp64": 1e-10, "fp32": 2e-5}.get(program.precision.name, 2e-3)
    pairs = [(divided(*first[term]), divided(*second[term])) for term in first.keys() & second.keys()]
    return first.keys() == second.keys() and all(
        math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance * 1e-3)
        or not (math.isfinite(a) or math.isfinite(b))
        for a, b in pairs
    )


def settle_order(strategy: FullStrategy, program: Program, outputs: Tree, targets: Tree) -> None:
    """A loss whose arguments' names do not tell is taken in the one order that works, or where both give the same."""
    functions = [
        loss for loss in functions_of(program) if isinstance(loss, FunctionLoss) and loss.is_order_open
    ]
    # A new model's outputs may be all alike, and hide a difference.
    tried = [outputs, tree.map_leaves(_shaken, outputs)] if functions else []
    for loss in functions:
        scores = {}
        for targets_first in (True, False):
            loss.set_order(targets_first)
            scores[targets_first] = [scores_of(strategy, program, each, split(targets)[0]) for each in tried]
        pairs = [(a, b) for a, b in zip(*scores.values(), strict=True) if a is not None and b is not None]
        # It may take nothing less than the whole batch.
        is_untried = scores[True][0] is scores[False][0] is None and _splits(strategy, program)
        if is_untried or not all(are_same(*pair, program) for pair in pairs):
            raise PolytrainError(
                f"The loss {loss.name} may give another value with its arguments swapped, and their names do not tell "
                "which comes first. Name them (y_true, y_pred) if it takes the targets first, or else (outputs, targets)."
            )
        loss.set_order(scores[True][0] is not None and (scores[False][0] is None or loss.is_on_keras))
        loss.is_order_open = False


def _splits(strategy: FullStrategy, program: Program) -> bool:
    return program.micro_batches * strategy.processes * strategy.local_replicas > 1


def _shaken(leaf: Any) -> Any:
    """It keeps each value's sign, and probabilities stay below 1."""
    if not (isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"):
        return leaf
    rng = np.random.default_rng(0)
    return (np.where(leaf == 0, 0.5, leaf) * rng.uniform(0.2, 0.9, leaf.shape)).astype(leaf.dtype)
