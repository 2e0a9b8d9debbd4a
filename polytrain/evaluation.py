"""Scores and predicts, with each sample counted once whatever the number of replicas."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial, reduce
from itertools import islice
from typing import Any

import numpy as np

from polytrain import tree
from polytrain.data.batch import Shard
from polytrain.data.sources import Source
from polytrain.distributed.replicas import share_buffers
from polytrain.errors import PolytrainError
from polytrain.losses.base import loss_values, weight_of
from polytrain.metrics.figures import Curves, Matrix
from polytrain.program import Program
from polytrain.protocols import Scored, Strategy
from polytrain.tree import Tree

TargetCheck = Callable[[Tree], None]
PutOff = dict[str, Callable[[], Any]]
"""By a metric's name, what computes it."""


class _Tally:
    def __init__(self, program: Program) -> None:
        self.metrics = program.metrics
        self.terms: dict[str, np.ndarray] = {}
        self.states = {name: metric.empty() for name, metric in self.metrics.items()}

    def add(self, scored: Scored) -> None:
        for term, value in scored.sums.items():
            pair = np.array([value, weight_of(term, scored.weights)], np.float64)
            self.terms[term] = self.terms.get(term, 0) + pair
        for name, metric in self.metrics.items():
            self.states[name] = metric.update(self.states[name], scored.reduced[name])

    def result(self, strategy: Strategy, put_off: PutOff | None) -> dict[str, Any]:
        parts = strategy.gather((self.terms, self.states))
        pairs: dict[str, np.ndarray] = {}
        for terms, _ in parts:
            pairs |= {term: pairs.get(term, 0) + pair for term, pair in terms.items()}
        values: dict[str, Any] = loss_values(
            {term: float(total / weight) if weight else 0.0 for term, (total, weight) in pairs.items()}
        )
        for name, metric in self.metrics.items():
            compute = partial(metric.compute, reduce(metric.merge, [states[name] for _, states in parts]))
            if put_off is not None and getattr(metric, "background", False):
                put_off[name] = compute
            else:
                values |= flat_values(name, compute())
        return values


def flat_values(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        parts = (flat_values(f"{name}/{key}" if name else str(key), part) for key, part in value.items())
        return {key: number for part in parts for key, number in part.items()}
    if isinstance(value, (Matrix, Curves)):
        return {name: value}
    if np.ndim(value) or value is None:
        raise PolytrainError(
            f"The metric {name!r} gave {tree.describe(value)}. Return a number, or a dict of them."
        )
    return {name: float(value)}


def preflight(
    strategy: Strategy, program: Program, source: Source, phase: str | None, training: bool
) -> TargetCheck:
    """Try the model on the first rows of `source`, and return the check that its later targets need."""
    shard = source.first_shard(training)
    if shard is None:
        return _no_check
    source.example = inputs = tree.map_leaves(lambda array: array[:2].copy(), shard.inputs)
    if training and program.step is not None:
        return _no_check
    outputs = strategy.probe(
        inputs if training or source.windows is None else source.windows.first(inputs), phase
    )
    loss = program.loss
    if loss is None or shard.targets is None:
        return _no_check
    if source.all_targets is not None:
        loss.check(outputs, source.all_targets)
        return _no_check
    loss.check(outputs, shard.targets)
    return lambda targets: loss.check(outputs, targets)


def rehearse(strategy: Strategy, program: Program, source: Source, phase: str | None) -> None:
    """Score one shard and drop the result, so that a metric that does not fit fails before training."""
    if shard := source.first_shard(training=False):
        _Tally(program).add(_scored(strategy, source, [shard], phase)[0])


def _scored(strategy: Strategy, source: Source, shards: Sequence[Shard], phase: str | None) -> list[Scored]:
    if source.windows is None:
        return strategy.eval_step(shards, phase)
    return [strategy.score(_outputs(strategy, source, [shard], phase)[0], shard.targets) for shard in shards]


def _outputs(strategy: Strategy, source: Source, shards: Sequence[Shard], phase: str | None) -> list[Tree]:
    if source.windows is None:
        return strategy.predict_step([shard.inputs for shard in shards], phase)
    return [
        source.windows.run(lambda x: strategy.predict_step([x], phase)[0], shard.inputs) for shard in shards
    ]


def _no_check(targets: Tree) -> None:
    """For targets that were all checked at once, or that no loss will see."""


def _rounds(source: Source, size: int) -> Iterator[list[tuple[int, Shard]]]:
    with closing(source.eval_shards()) as shards:
        while group := list(islice(shards, size)):
            yield group


def evaluate(
    strategy: Strategy,
    program: Program,
    source: Source,
    phase: str | None,
    check: TargetCheck,
    put_off: PutOff | None = None,
) -> dict[str, Any]:
    """Given `put_off`, metrics that ask for the background are left in it."""
    share_buffers(strategy, program)
    tally = _Tally(program)
    for group in _rounds(source, strategy.local_replicas):
        shards = [shard for _, shard in group]
        for shard in shards:
            check(shard.targets)
        for scored in _scored(strategy, source, shards, phase):
            tally.add(scored)
    return tally.result(strategy, put_off)


def predict(strategy: Strategy, program: Program, source: Source, phase: str | None) -> Tree:
    """The outputs for all rows in the data's order; a list with each sample's, where their shapes differ."""
    share_buffers(strategy, program)
    own: list[tuple[int, Tree]] = []
    for group in _rounds(source, strategy.local_replicas):
        outputs = _outputs(strategy, source, [shard for _, shard in group], phase)
        own += zip([number for number, _ in group], outputs, strict=True)
    numbered = [pair for part in strategy.gather(own) for pair in part]
    parts = [outputs for _, outputs in sorted(numbered, key=lambda pair: pair[0])]
    if len({tuple(leaf.shape[1:] for leaf in tree.leaves(part)) for part in parts}) == 1:
        return tree.map_leaves(lambda *leaves: np.concatenate([np.atleast_1d(leaf) for leaf in leaves]), *parts)
    return [row for part in parts for row in tree.split_rows(part)]
