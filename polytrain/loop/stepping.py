"""Hands a batch to the strategy, in smaller parts if it runs out of memory."""

import gc
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from polytrain.data.loading import device_tensors
from polytrain.data.loading.batch import Batch, Shard
from polytrain.data.loading.global_draws import SeededStep
from polytrain.distributed import progress
from polytrain.errors import PolytrainError, warn
from polytrain.step import splitting
from polytrain.step.abilities import FullStrategy
from polytrain.step.program import Program
from polytrain.step.whole_batch import on_host
from polytrain.utils import seeding, tree
from polytrain.utils.tree import Tree


def take_step(
    strategy: FullStrategy, program: Program, batch: Batch, rates: Sequence[float], phase: str | None
) -> None:
    """The strategy seeds its framework's generators. Those of Python and NumPy matter only if Python runs."""
    is_seeded = phase is not None or getattr(strategy, "runs_python", True)
    rank = 0 if program.whole_batch.shares_draws else strategy.rank
    with SeededStep(seeding.step_seed(program.seed, batch.step, rank)) if is_seeded else nullcontext():
        if program.whole_batch.is_opaque and not getattr(strategy, "rehearse", None):
            batch = on_host.joined(batch, program.whole_batch, strategy.gather)
        if program.auto_accumulate is not None:
            _step_in_parts(strategy, program, batch, rates, phase)
        elif strategy.processes == 1:
            strategy.train_step(batch, rates, phase)
        else:
            _watched_step(strategy, program, batch, rates, phase)


def _watched_step(
    strategy: FullStrategy, program: Program, batch: Batch, rates: Sequence[float], phase: str | None
) -> None:
    progress.mark()
    with patience_to_compile(strategy, program, ("train", phase), batch.shards):
        strategy.train_step(batch, rates, phase)


def patience_to_compile(
    strategy: FullStrategy, program: Program, kind: tuple[str, str | None], data: Tree
) -> AbstractContextManager[None]:
    follows_shapes = strategy.processes > 1 and (program.compile or hasattr(strategy, "traced_shapes"))
    return progress.patience_at_first((id(program), kind, tree.signature(data) if follows_shapes else None))


def _step_in_parts(
    strategy: FullStrategy, program: Program, batch: Batch, rates: Sequence[float], phase: str | None
) -> None:
    auto, replicas = program.auto_accumulate, strategy.processes * strategy.local_replicas
    assert auto is not None
    most_rows = max(strategy.gather(max(map(splitting.rows_of, batch.shards[0]))))
    while True:
        parts = auto.split(batch, most_rows, pads=replicas > 1)
        try:
            # A model may change its inputs in place, and another try needs them as they were.
            copies = tree.map_leaves(device_tensors.copied, parts.shards)
            return _watched_step(strategy, program, parts._replace(shards=copies, repeats=False), rates, phase)
        except splitting.OutOfMemory:
            pass
        gc.collect()
        is_first, auto.size = auto.size is None, splitting.halved(-(-most_rows // len(parts.shards)))
        if is_first:
            _require_separate_rows(strategy, device_tensors.on_host(batch.shards[0][0]), phase)
        if strategy.rank == 0:
            warn(
                f"Memory ran out in step {batch.step + 1}, so each replica now takes at most {auto.size} samples at a "
                "time. The update stays that of the whole batch, but batch norm sees fewer samples at once, and "
                "dropout draws other masks."
            )


def _require_separate_rows(strategy: FullStrategy, shard: Shard, phase: str | None) -> None:
    """A loader's batch may have time on its first axis, and cutting that would give no error."""
    if (rows := splitting.rows_of(shard)) < 2:
        return
    parts = [
        splitting.some_rows(shard.inputs, own, rows) for own in (slice(2), slice(2), slice(1), slice(1, 2))
    ]
    try:
        outputs = [tree.leaves(strategy.probe(tree.map_leaves(np.copy, own), phase)) for own in parts]
    except Exception:  # the step itself will tell what is wrong
        return
    for both, again, first, second in zip(*outputs, strict=False):
        is_rows = isinstance(both, np.ndarray) and both.shape[:1] == (2,) and both.dtype.kind == "f"
        # A model that draws random numbers in evaluation cannot be judged so.
        if not (is_rows and np.array_equal(both, again) and first.shape == second.shape == both[:1].shape):
            continue
        if np.abs(both - np.concatenate([first, second])).max(initial=0) > 0.05 * np.abs(both).max(initial=0):
            raise PolytrainError(
                "The device ran out of memory, and the batch cannot be cut: the model's output for one row depends on "
                "the others, as when the first axis is time. Make the batches smaller, and set accumulate to a number."
            )
