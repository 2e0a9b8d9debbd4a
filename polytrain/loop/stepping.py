"""Hands a batch to the strategy, in smaller parts if it runs out of memory."""

import gc
from collections.abc import Sequence
from contextlib import nullcontext

from polytrain.data.loading import device_tensors
from polytrain.data.loading.batch import Batch
from polytrain.data.loading.global_draws import SeededStep
from polytrain.distributed import progress
from polytrain.errors import PolytrainError, warn
from polytrain.evaluation.passes import excused_to_compile
from polytrain.step import splitting
from polytrain.step.program import Program
from polytrain.step.strategies.capabilities import FullStrategy
from polytrain.step.whole_batch import on_host, study
from polytrain.utils import seeding, tree


def take_step(
    strategy: FullStrategy, program: Program, batch: Batch, rates: Sequence[float], phase: str | None
) -> None:
    """The strategy seeds its framework's generators. Those of Python and NumPy matter only if Python runs."""
    is_seeded = phase is not None or strategy.runs_python
    rank = 0 if program.whole_batch.shares_draws else strategy.rank
    with SeededStep(seeding.step_seed(program.seed, batch.step, rank)) if is_seeded else nullcontext():
        if program.whole_batch.is_opaque and not strategy.splits_calls:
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
    with excused_to_compile(strategy, program, ("train", phase), batch.shards):
        strategy.train_step(batch, rates, phase)


def _step_in_parts(
    strategy: FullStrategy, program: Program, batch: Batch, rates: Sequence[float], phase: str | None
) -> None:
    auto, replicas = program.auto_accumulate, strategy.processes * strategy.local_replicas
    assert auto is not None
    most_rows = max(strategy.gather(max(map(splitting.rows_of, batch.shards[0]))))
    size = sum(getattr(leaf, "nbytes", 0) for leaf in tree.leaves(batch.shards))
    while True:
        # The user's code may have moved a teacher or a queue by the time that memory runs out.
        rollback = program.rollback() if size > auto.proven_bytes else None
        parts = auto.split(batch, most_rows, pads=replicas > 1)
        try:
            # A model may change its inputs in place, and another try needs them as they were.
            copies = tree.map_leaves(device_tensors.copied, parts.shards)
            _watched_step(strategy, program, parts._replace(shards=copies, repeats=False), rates, phase)
        except splitting.OutOfMemory:
            pass
        else:
            auto.proven_bytes = max(auto.proven_bytes, size)
            return
        if rollback is not None:
            rollback.restore()
        gc.collect()
        is_first, auto.size = auto.size is None, splitting.halved(-(-most_rows // len(parts.shards)))
        shard = (
            device_tensors.on_host(batch.shards[0][0])
            if is_first and not program.whole_batch.is_opaque
            else None
        )
        if shard is not None and study.mixes_rows(strategy, program, shard, phase, most_rows=2):
            raise PolytrainError(
                "The device ran out of memory, and the batch cannot be cut: the model's output for one row depends on "
                "the others, as when the first axis is time. Make the batches smaller, and set accumulate to a number."
            )
        if strategy.rank == 0:
            warn(
                f"Memory ran out in step {batch.step + 1}, so each replica now takes at most {auto.size} samples at a "
                "time. The update stays that of the whole batch, but batch norm sees fewer samples at once, and "
                "dropout draws other masks."
            )
