"""Names the samples behind steps that were skipped."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from polytrain.data.loading import device_tensors
from polytrain.data.loading.plan import Rows
from polytrain.data.loading.sources import PlannedSource, Source
from polytrain.errors import listing
from polytrain.state import RunState
from polytrain.utils import tree
from polytrain.utils.arrays import as_numpy

# The other processes of a job wait only briefly for one that has yet to fail.
_SEARCH_SECONDS = 3
_MOST_STEPS, _NAMED = 20, 8
_OTHER_CAUSES = "Lower the LR, set clip_norm, or look for a logarithm, a root or a division of 0."


def explain(train: Source, state: RunState, steps: Sequence[int]) -> str:
    """What went wrong in `steps`, which count from 0, and the way out."""
    if isinstance(train, PlannedSource):
        return _in_plan(train, state, steps[-_MOST_STEPS:])
    loader = train.loader
    items: Any = loader if isinstance(loader, (list, tuple)) else getattr(loader, "dataset", None)
    is_indexed = hasattr(items, "__len__") and hasattr(items, "__getitem__")
    if is_indexed and (bad := _not_finite(range(len(items)), items.__getitem__)):
        return _holding("batches" if items is loader else "samples", map(str, bad))
    where = f"Look for NaN or inf in the batches of the steps {listing([str(step + 1) for step in steps], _NAMED)}. "
    return (where if steps else "") + _OTHER_CAUSES


def _in_plan(train: PlannedSource, state: RunState, steps: Sequence[int]) -> str:
    plan, draws = train.plan, []
    for step in steps:
        epoch, position = divmod(
            state.epoch * plan.steps_per_epoch + state.position - (state.step - step), plan.steps_per_epoch
        )
        start = position * plan.batch_size
        indices = plan.indices(max(epoch, 0))[start : start + plan.batch_size]
        draws.append([Rows(indices[at : at + 1], epoch, start + at) for at in range(len(indices))])
    if bad := _not_finite(chain(*draws), lambda rows: tuple(train.reader.train_shard(rows)[:2])):
        return _holding("samples", _names(train, sorted({int(rows.indices[0]) for rows in bad})))
    counts = Counter(int(rows.indices[0]) for rows in chain(*draws))
    if not counts:
        return _OTHER_CAUSES
    most = [index for index, count in counts.most_common() if 2 * count > max(counts.values())]
    return (
        f"No NaN or inf was found in the data. The samples that were most often in those steps are "
        f"{listing(_names(train, most), _NAMED)}. {_OTHER_CAUSES}"
    )


def _not_finite(keys: Iterable[Any], read: Callable[[Any], Any]) -> list[Any]:
    found, deadline = [], time.monotonic() + _SEARCH_SECONDS
    with suppress(Exception):  # the run's own error matters more
        for key in keys:
            leaves = tree.leaves(device_tensors.on_host(read(key)))
            arrays = (
                as_numpy(leaf) for leaf in leaves if isinstance(leaf, float) or hasattr(leaf, "__array__")
            )
            if any(array.dtype.kind in "fc" and not np.isfinite(array).all() for array in arrays):
                found.append(key)
            if time.monotonic() > deadline:
                break
    return found


def _names(train: PlannedSource, indices: Sequence[int]) -> list[str]:
    """Those of their files, where a recipe's samples have them."""
    with suppress(AttributeError, TypeError):
        known = train.loader.data.samples.names()
        return [known[index % len(known)].removeprefix("sample ") for index in indices]
    return list(map(str, indices))


def _holding(kind: str, names: Iterable[str]) -> str:
    return f"These {kind} of the training data hold NaN or inf: {listing(names, _NAMED)}. Mend them, or take them out."
