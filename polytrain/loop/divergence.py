"""Fails a run whose steps keep being skipped, and names the samples behind them."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NoReturn, TypeVar

import numpy as np

from polytrain.data.indexed.plan import BatchPlan, ShardRows
from polytrain.data.indexed.source import PlannedSource
from polytrain.data.loading import device_tensors
from polytrain.data.loading.source import BatchSource
from polytrain.errors import TrainingDiverged, listing
from polytrain.hooks.base import Hook
from polytrain.loop.step_statistics import StepStatistics
from polytrain.state import RunState
from polytrain.utils import tree

K = TypeVar("K")

# The other processes of a job wait only briefly for one that has yet to fail.
_SEARCH_SECONDS = 3
_MOST_STEPS, _NAMED = 20, 8
_OTHER_CAUSES = "Lower the LR, set clip_norm, or look for a logarithm, a root or a division of 0."


class DivergenceCheck(Hook):
    """Keeps the rules that `NaNGuard` describes."""

    def __init__(self, patience: int, statistics: StepStatistics, train: BatchSource) -> None:
        self._patience, self._statistics, self._train = patience, statistics, train
        self._checked: list[int] = []

    def before_eval(self, state: RunState) -> None:
        skipped, streak = self._statistics.skipped, state.non_finite_streak
        if streak >= self._patience:
            self._fail(state, f"for {streak} steps in a row", skipped[-streak:])
        if skipped is not self._checked:
            self._checked, count = skipped, max(self._patience, 10)
            for at, (first, last) in enumerate(zip(skipped, skipped[count - 1 :], strict=False)):
                if last - first < 10 * count:
                    self._fail(state, f"in {count} of {last - first + 1} steps", skipped[at:])

    def after_sync(self, state: RunState) -> None:
        self.before_eval(state)
        skipped, steps = self._statistics.skipped, state.step - self._statistics.counted_from
        is_end = state.due.finish or (state.due.stop is not None and not state.due.pause)
        if is_end and 0 < min(steps, max(2, steps / 3)) <= len(skipped):
            self._fail(state, f"in {len(skipped)} of {steps} steps", skipped)

    def _fail(self, state: RunState, how_often: str, steps: Sequence[int]) -> NoReturn:
        cause = _explain(self._train, state, steps)
        raise TrainingDiverged(
            f"The loss or its gradient was not finite {how_often}, by step {state.step}. {cause}"
        )


def _explain(train: BatchSource, state: RunState, steps: Sequence[int]) -> str:
    """What went wrong in `steps`, which count from 0, and the way out."""
    if isinstance(train, PlannedSource) and steps:
        draws = [rows for step in steps[-_MOST_STEPS:] for rows in _draws(train.plan, state, step)]
        if bad := _not_finite(draws, lambda rows: tuple(train.reader.train_shard(rows)[:2])):
            return _holding("samples", _names(state, sorted({int(rows.indices[0]) for rows in bad})))
        counts = Counter(int(rows.indices[0]) for rows in draws)
        most = [index for index, count in counts.most_common() if 2 * count > max(counts.values())]
        return (
            "No NaN or inf was found in the data. The samples that were most often in those steps are "
            f"{listing(_names(state, most), _NAMED)}. {_OTHER_CAUSES}"
        )
    if (items := train.dataset) is not None and (indices := _not_finite(range(len(items)), items.__getitem__)):
        return _holding("batches" if items is train.loader else "samples", map(str, indices))
    where = f"Look for NaN or inf in the batches of the steps {listing([str(step + 1) for step in steps], _NAMED)}. "
    return (where if steps else "") + _OTHER_CAUSES


def _draws(plan: BatchPlan, state: RunState, step: int) -> list[ShardRows]:
    """Each sample of an earlier step, as it was drawn."""
    taken = state.epoch * plan.steps_per_epoch + state.position - (state.step - step)
    epoch, position = divmod(taken, plan.steps_per_epoch)
    start = position * plan.batch_size
    indices = plan.indices(max(epoch, 0))[start : start + plan.batch_size]
    return [ShardRows(indices[at : at + 1], epoch, start + at) for at in range(len(indices))]


def _not_finite(keys: Iterable[K], read: Callable[[K], object]) -> list[K]:
    found, deadline = [], time.monotonic() + _SEARCH_SECONDS
    with suppress(Exception):  # the run's own error matters more
        for key in keys:
            leaves = tree.leaves(device_tensors.on_host(read(key)))
            arrays = (
                device_tensors.as_numpy(leaf)
                for leaf in leaves
                if isinstance(leaf, float) or hasattr(leaf, "__array__")
            )
            if any(array.dtype.kind in "fc" and not np.isfinite(array).all() for array in arrays):
                found.append(key)
            if time.monotonic() > deadline:
                break
    return found


def _names(state: RunState, indices: Sequence[int]) -> list[str]:
    if (sample_names := state.trainer.description.sample_names) is None:
        return list(map(str, indices))
    names = sample_names()
    # An epoch may be longer than the data, which is then drawn again.
    return [names[index % len(names)].removeprefix("sample ") for index in indices]


def _holding(kind: str, names: Iterable[str]) -> str:
    return f"These {kind} of the training data hold NaN or inf: {listing(names, _NAMED)}. Mend them, or take them out."
