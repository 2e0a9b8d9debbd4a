"""Tries the model and the loss on one batch, and leaves no trace."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from polytrain.data.loading.batch import Shard
from polytrain.data.loading.sample_weights import split
from polytrain.errors import PolytrainError
from polytrain.losses.base import divided, weight_of
from polytrain.losses.functions import FunctionLoss, UserLoss
from polytrain.losses.model_loss import ModelLoss
from polytrain.step.program import Program
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.utils import tree
from polytrain.utils.tree import Tree

_IGNORED = -100

TermSums = dict[str, np.ndarray]
"""Each term's sum and weight."""


@dataclass(frozen=True)
class Prober:
    strategy: FullStrategy
    program: Program
    phase: str | None

    @property
    def replicas(self) -> int:
        return self.strategy.processes * self.strategy.local_replicas

    @property
    def is_split(self) -> bool:
        """Whether a step has several parts."""
        return self.program.micro_batches * self.replicas > 1

    def outputs(self, inputs: Tree) -> Tree:
        """In evaluation mode."""
        return self.strategy.probe(_with_labels(inputs), self.phase)

    def rehearse(self, pair: Tree) -> Tree:
        """In training mode, with the model's loss or the user's step."""
        return self.strategy.rehearse(Shard(*_with_labels(pair)), self.phase)

    def sums(self, outputs: Tree, targets: Tree) -> TermSums | None:
        """A loss that fails here is left to fail in the step, with its own traceback."""
        with suppress(Exception), self.program.preserving_buffers(), self.program.whole_batch.trying():
            sums, weights, _ = self.strategy.score(_with_labels(outputs), _with_labels(targets))
            return {term: np.array([np.mean(sums[term]), weight_of(term, weights)], float) for term in sums}
        return None

    def are_same(self, first: TermSums, second: TermSums) -> bool:
        tolerance = {"fp64": 1e-10, "fp32": 2e-5}.get(self.program.precision.name, 2e-3)
        return first.keys() == second.keys() and all(
            math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance * 1e-3)
            or not (math.isfinite(a) or math.isfinite(b))
            for a, b in ((divided(*first[term]), divided(*second[term])) for term in first)
        )

    @contextmanager
    def watching(self, kind: type[UserLoss] = ModelLoss) -> Iterator[None]:
        """Inside, each loss of that kind that was not yet seen notes what it divides by."""
        losses = [loss for loss in self.program.objective.user_losses if isinstance(loss, kind)]
        try:
            for loss in losses:
                loss.is_watching = loss.counts is None
            yield
        finally:
            for loss in losses:
                loss.is_watching = False

    def choose_argument_order(self, outputs: Tree, targets: Tree) -> None:
        """A loss whose arguments' names do not tell is taken in the order that works, or where both give the same."""
        for loss in self.program.objective.user_losses:
            if not (isinstance(loss, FunctionLoss) and loss.is_order_open):
                continue
            # A new model's outputs may be all alike, and hide a difference.
            tried, results = [outputs, tree.map_leaves(_perturbed, outputs)], []
            for targets_first in (True, False):
                loss.targets_first = targets_first
                results.append([self.sums(scores, split(targets)[0]) for scores in tried])
            works_swapped, works_plain = (sums[0] is not None for sums in results)
            pairs = [(a, b) for a, b in zip(*results, strict=True) if a is not None and b is not None]
            # It may take nothing less than the whole batch.
            is_untried = self.is_split and not (works_swapped or works_plain)
            if is_untried or not all(self.are_same(*pair) for pair in pairs):
                raise PolytrainError(
                    f"The loss {loss.name} may give another value with its arguments swapped, and their names do not "
                    "tell which comes first. Name them (y_true, y_pred) if it takes the targets first, or else "
                    "(outputs, targets)."
                )
            loss.targets_first = works_swapped and (not works_plain or loss.wrapped is not None)
            loss.is_order_open = False


def _with_labels(batch: Tree) -> Tree:
    """A copy, as a model may change its inputs. Labels that are all ignored would not show which of them count."""

    def copied(leaf: object) -> object:
        if not isinstance(leaf, np.ndarray):
            return leaf
        return np.zeros_like(leaf) if leaf.dtype.kind == "i" and np.all(leaf == _IGNORED) else leaf.copy()

    return tree.map_leaves(copied, batch)


def _perturbed(leaf: object) -> object:
    """It keeps each value's sign, and probabilities stay below 1."""
    if not (isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"):
        return leaf
    rng = np.random.default_rng(0)
    return (np.where(leaf == 0, 0.5, leaf) * rng.uniform(0.2, 0.9, leaf.shape)).astype(leaf.dtype)
