"""Scores and predicts, with each sample counted once whatever the number of replicas."""

import copy
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial, reduce
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np

from polytrain.data.iterables.source import IterableSource
from polytrain.data.loading.batch import Shard
from polytrain.data.loading.collation import empty_error
from polytrain.data.loading.device_tensors import Downloads
from polytrain.data.loading.sources import Source
from polytrain.distributed import progress
from polytrain.distributed.cancellation import NEVER, Cancellation
from polytrain.distributed.replicas import share_buffers
from polytrain.errors import PolytrainError
from polytrain.evaluation import lockstep, predictions
from polytrain.loop.stepping import patience_to_compile
from polytrain.losses.base import divided, loss_values, weight_of
from polytrain.metrics.adoption import packed
from polytrain.metrics.figures import Curves, Matrix
from polytrain.step.capabilities import DeferredScores, FullStrategy
from polytrain.step.program import Program
from polytrain.step.values import Scored
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_keras.compiled_loss import CompiledLoss
from polytrain_keras.logs import BatchMeans

_MOST_UNREAD_BYTES = 2**26
T = TypeVar("T")
TargetCheck = Callable[[Tree], None]
Deferred = dict[str, Callable[[], Any]]
"""By a metric's name, what computes it."""


class Tally:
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

    def sendable(self, strategy: FullStrategy) -> dict[str, Any]:
        if strategy.processes == 1:
            return self.states
        return {name: packed(metric, self.states[name]) for name, metric in self.metrics.items()}

    def result(self, strategy: FullStrategy, processes: int, deferred: Deferred | None) -> dict[str, Any]:
        parts = strategy.gather((self.terms, self.sendable(strategy)))[:processes]
        pairs: dict[str, np.ndarray] = {}
        for terms, _ in parts:
            pairs |= {term: pairs.get(term, 0) + pair for term, pair in terms.items()}
        values: dict[str, Any] = loss_values(
            {
                term: float(total / weight if weight > 0 else divided(total, weight))
                for term, (total, weight) in pairs.items()
            }
        )
        for name, metric in self.metrics.items():
            compute = partial(metric.compute, reduce(metric.merge, [states[name] for _, states in parts]))
            if deferred is not None and getattr(metric, "background", False):
                deferred[name] = compute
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


def computed(jobs: Deferred) -> dict[str, Any]:
    return flat_values("", {key: job() for key, job in jobs.items()})


def parts_of_batch(program: Program, source: Source) -> int:
    """As many as in training."""
    if isinstance(source, IterableSource) or not source.evaluates_whole:
        return 1
    layout = source.reading.layout
    return layout.replicas * (1 if source.loader.batch_size else layout.accumulate)


def _in_parts(
    strategy: FullStrategy,
    program: Program,
    group: list[tuple[int, Shard]],
    work: Callable[[list[Shard]], list[T]],
    kind: tuple[str, str | None],
) -> list[tuple[int, Shard, T]]:
    """Each numbered shard with its result. Under `accumulate="auto"`, one that is too large comes in parts."""
    shards, auto = [shard for _, shard in group], program.auto_accumulate
    with patience_to_compile(strategy, program, kind, shards):
        if auto is None:
            done = [(*numbered, own) for numbered, own in zip(group, work(shards), strict=True)]
        elif kind[0] == "evaluate" and program.whole_batch.evaluates_whole:
            done = [
                (number, shard, auto.as_a_whole(shard, program.whole_batch, work, strategy.is_out_of_memory))
                for number, shard in group
            ]
        else:
            done = [
                (number, *own)
                for number, shard in group
                for own in auto.in_parts(
                    shard, lambda part: work([copy.deepcopy(part)])[0], strategy.is_out_of_memory
                )
            ]
    progress.tick()
    return done


def score_once(strategy: FullStrategy, source: Source, shard: Shard, phase: str | None) -> Scored:
    return _on_host(strategy, _scored(strategy, source, [shard], phase))[0]


def _scored(
    strategy: FullStrategy,
    source: Source,
    shards: Sequence[Shard],
    phase: str | None,
    cancellation: Cancellation = NEVER,
) -> list[Scored]:
    if source.windows is None:
        return strategy.eval_step(shards, phase)
    outputs = (_outputs(strategy, source, [shard], phase, cancellation)[0] for shard in shards)
    return [strategy.score(own, shard.targets) for own, shard in zip(outputs, shards, strict=True)]


def _on_host(strategy: FullStrategy, scores: list[Scored]) -> list[Scored]:
    return strategy.to_host(scores) if isinstance(strategy, DeferredScores) else scores


def _read_late(strategy: FullStrategy, results: Iterable[tuple[T, Scored]]) -> Iterator[tuple[T, Scored]]:
    """Scores that are on a device are read together: at the end, or when they take too much room there."""
    results = iter(results)
    while True:
        keys, scores, size = [], [], 0
        for key, scored in results:
            keys.append(key)
            scores.append(scored)
            unread = (leaf for leaf in tree.leaves(scored) if not isinstance(leaf, (np.ndarray, np.generic)))
            size += sum(getattr(leaf, "nbytes", 0) for leaf in unread)
            if not 0 < size < _MOST_UNREAD_BYTES:
                break
        if not keys:
            return
        yield from zip(keys, _on_host(strategy, scores), strict=True)


def _outputs(
    strategy: FullStrategy,
    source: Source,
    shards: Sequence[Shard],
    phase: str | None,
    cancellation: Cancellation = NEVER,
) -> list[Tree]:
    if source.windows is None:
        return strategy.predict_step([shard.inputs for shard in shards], phase)

    def network(window: np.ndarray) -> np.ndarray:
        cancellation.check()
        return strategy.predict_step([window], phase)[0]

    return [source.windows.run(network, shard.inputs) for shard in shards]


def _rounds(source: Source, size: int) -> Generator[list[tuple[int, Shard]], None, None]:
    with closing(source.eval_shards()) as shards:
        while group := list(islice(shards, size)):
            yield group


def evaluate(
    strategy: FullStrategy,
    program: Program,
    source: Source,
    phase: str | None,
    check: TargetCheck,
    deferred: Deferred | None = None,
    cancellation: Cancellation = NEVER,
) -> dict[str, Any]:
    """Given `deferred`, metrics that ask for the background are left in it."""
    share_buffers(strategy, program)
    tally, means = Tally(program), BatchMeans()
    work = partial(_scored, strategy, source, phase=phase, cancellation=cancellation)

    def score(group: list[tuple[int, Shard]]) -> Iterator[tuple[tuple[int, int], Scored]]:
        cancellation.check()
        for _, shard in group:
            check(shard.targets)
        for number, shard, scored in _in_parts(strategy, program, group, work, ("evaluate", phase)):
            yield (number, tree.count_rows(shard.targets) if is_compiled else 0), scored

    is_compiled = isinstance(program.loss, CompiledLoss)
    with (
        cancellation.possible(),
        program.whole_batch.evaluating_in(parts_of_batch(program, source)),
        closing(_rounds(source, strategy.local_replicas)) as rounds,
    ):
        if program.whole_batch.evaluates_together:
            results = lockstep.scores(strategy, source, rounds, phase, check)
        else:
            results = _read_late(strategy, chain.from_iterable(map(score, rounds)))
        for (number, rows), scored in results:
            tally.add(scored)
            if is_compiled:
                # Arrays and data sets come in parts of a batch, which are numbered by their first rows.
                batch = (
                    (strategy.rank, number) if isinstance(source, IterableSource) else source.batch_of(number)
                )
                means.add(batch, scored, rows)
    if isinstance(check, Downloads):
        check.finish()
    values = tally.result(strategy, processes := source.counted_processes(), deferred)
    if isinstance(program.loss, CompiledLoss):
        whole = BatchMeans()
        for batches in strategy.gather(means.batches)[:processes]:
            whole.merge(batches)
        values |= whole.values(program.loss)
    return values


def predict(strategy: FullStrategy, program: Program, source: Source, phase: str | None) -> Tree:
    """The outputs for all rows in the data's order; a list with each sample's, where their shapes differ."""
    share_buffers(strategy, program)
    own: list[tuple[int, Tree]] = []
    rows = None if source.windows is None else predictions.Rows()
    for group in _rounds(source, strategy.local_replicas):
        work = partial(_outputs, strategy, source, phase=phase)
        for number, shard, outputs in _in_parts(strategy, program, group, work, ("predict", phase)):
            rows = rows or predictions.find_rows(shard.inputs, outputs, source.reading.trial)
            own.append((number, outputs))
    counted = source.counted_processes()
    gathered = [part for part in strategy.gather((rows, own if strategy.rank < counted else [])) if part[1]]
    if not gathered:
        raise empty_error(source.reading.name)
    numbered = sorted((pair for _, part in gathered for pair in part), key=lambda pair: pair[0])
    return predictions.concatenate([outputs for _, outputs in numbered], gathered[0][0], source.row_indices)
