"""One replica's training step, from a batch on the host to the update."""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from polytrain.data.loading.batch import Batch, DeviceCache, Shard
from polytrain.errors import PolytrainError
from polytrain.losses.base import Weights
from polytrain.step.manual import manual_losses
from polytrain.step.splitting import OutOfMemory
from polytrain.step.strategies.capabilities import FullStrategy, T
from polytrain.step.weighing import NO_GRADIENT, normalise
from polytrain.step.whole_batch.calls import SplitCalls, Verdicts
from polytrain.step.whole_batch.plan import Split
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_torch import arrays, updates
from polytrain_torch.step.broadcasting import BroadcastCheck
from polytrain_torch.step.forward import Forward
from polytrain_torch.step.placement import NO_SCOPE
from polytrain_torch.step.randomness import Randomness
from polytrain_torch.step.whole_batch import ReplicaCallbacks, TorchReplica

Terms = dict[str, Tensor]
DeviceResults = tuple[Terms, Tensor, Tensor | None]
"""A step's terms, gradient norm and loss scale, still on the device."""
Backward = Callable[[Tensor, bool], None]
GraphReplay = Callable[[list[Shard], Batch, Sequence[float]], DeviceResults]

_ONE_ROW = (
    "A micro-batch has one row, as an epoch's short last batch may. Pass drop_last=True, or a batch size that gives each "
    "micro-batch of each replica at least two rows."
)


class TrainingStep:
    """`run` places the batch, `accumulate` leaves its gradient in the parameters, and `finish` makes the update."""

    is_replicated = False
    is_valid = True
    """Whether the rows that the model is running on count, and are no padding."""
    phase: str | None = None
    _can_undo = False
    """Whether this step would be undone if memory ran out now."""
    _is_in_loss = False
    """Whether the user's code is running, and not the backward pass that follows it."""
    _was_loss_checked = False
    _calls: SplitCalls | None = None
    """Set in a step whose loss sees the whole batch."""

    def __init__(self, forward: Forward, randomness: Randomness, strategy: FullStrategy) -> None:
        self._forward, self._randomness, self._strategy = forward, randomness, strategy
        self._program, self._update, self._native = forward.program, forward.update, forward.native
        program, self._device = forward.program, forward.accelerator.device
        self.buffers = forward.backup()
        self.replica = TorchReplica(program, forward.built, self._device, strategy.rank, self._links())
        self.verdicts: Verdicts = {}
        self.scores: list[Tree] = []
        """What the training metrics made of each micro-batch of the last step."""
        self._constraints, self._is_random = program.parameters.constraints(), forward.built.is_random()
        self._sums = torch.compile(program.objective.sums) if program.compile is True else self._placed_sums
        self._times = operator.mul if forward.is_graphed else arrays.times
        self._repeated = DeviceCache(self._on_device)

    def enter_fit(self, stack: ExitStack) -> None:
        """What it leaves in `stack` is undone at the end of the `fit`."""
        if self._native and not self._forward.is_graphed:
            self.buffers = self._forward.backup()

    @property
    def replays(self) -> bool:
        """Whether a CUDA graph takes the step. A call that is made again cannot repeat its random draws in one."""
        return self._forward.is_graphed and not self._program.whole_batch.is_opaque

    def run(
        self, batch: Batch, rates: Sequence[float], phase: str | None, replay: GraphReplay | None = None
    ) -> DeviceResults:
        shards = self._repeated(batch) if batch.repeats else self._on_device(batch)
        self._forward.set_mode(True, phase)
        self.phase, plan = phase, self._program.whole_batch
        # A user's loader shuffles and augments with the generator that a step seeds.
        with torch.random.fork_rng([]) if self._native else NO_SCOPE, self._forward.chosen_kernels():
            split = plan.split_of(batch, self._gather)
            self._prepare(shards, batch, split)
            if self._is_random or plan.is_opaque:
                self._randomness.seed(batch.step, is_shared=split is not None and plan.shares_draws)
            try:
                if split is not None:
                    with self._joining(split, shards, batch) as whole:
                        return self.step_on(whole, self.totals(whole, None), rates)
                if replay is not None and self.replays:
                    return replay(shards, batch, rates)
                return self.step_on(shards, self.totals(shards, batch), rates)
            except ValueError as error:
                if "more than 1 value per channel" in str(error):
                    error.add_note(_ONE_ROW)
                raise

    def _on_device(self, batch: Batch) -> list[Shard]:
        return [
            Shard(*self._forward.put(inputs, targets), valid) for ((inputs, targets, valid),) in batch.shards
        ]

    def totals(self, shards: list[Shard], batch: Batch | None) -> Weights:
        """What the loss's sums are divided by."""
        with self._forward.placement.on_use():
            return self._program.total_weights(shards)

    def step_on(self, shards: list[Shard], totals: Weights, rates: Sequence[float]) -> DeviceResults:
        if not isinstance(self._update, updates.SeveralUpdates):
            return self.finish(self.accumulate(shards, totals), rates, partial(self.accumulate, shards, totals))
        self.buffers.take()
        root, note_update = self._forward.built.root, self._calls.note_update if self._calls else None
        shares = manual_losses(self._program, root, shards, totals, self._manual_scope, note_update)
        terms, (norm, applied, scale) = self._update.manual_step(shares, rates, self._sum_gradients)
        self._after_update(applied)
        return terms, norm, scale

    def accumulate(self, shards: list[Shard], totals: Weights, backward: Backward | None = None) -> Terms:
        """Leaves the gradient in the parameters, and returns this replica's part of each term."""
        self.buffers.take()
        self._update.zero_grad()
        terms: Terms = {}
        self.scores = []
        for number, (inputs, targets, valid) in enumerate(shards):
            self.is_valid, self._is_in_loss, is_last = valid, True, number == len(shards) - 1
            with self._reducing(is_last):
                outputs = self._outputs(inputs)
                sums = (self._sums if self._was_loss_checked else self._checked_sums)(outputs, targets)
                parts = normalise(sums, totals, valid, self._times)
                first, *others = parts.values()
                loss: Tensor = sum(others, first)
                if not loss.requires_grad:
                    raise PolytrainError(NO_GRADIENT)
                # The chief's loss reaches the calls of all replicas.
                self.is_valid, self._is_in_loss = valid or self._calls is not None, False
                (backward or self._backward)(loss, is_last)
            if (
                self._program.objective.training_metric is not None
                and not self.replays
                and (valid or not self._calls)
            ):
                with torch.no_grad():
                    scores = self._program.objective.training_scores(outputs, targets)
                self.scores.append(tree.map_leaves(_detached, scores))
            for term, part in parts.items():
                terms[term] = terms[term] + part.detach() if number else part.detach()
        if self._can_undo:
            self.vote()
            self._can_undo = False
        return terms

    def _outputs(self, inputs: Tree) -> Tree:
        forward = self._forward
        return forward.run(forward.model if self._calls is None else forward.eager_model, inputs)

    def _placed_sums(self, outputs: Tree, targets: Tree) -> Terms:
        with self._forward.placement.on_use():
            return self._program.objective.sums(outputs, targets)

    def _checked_sums(self, outputs: Tree, targets: Tree) -> Terms:
        # One row cannot show it.
        self._was_loss_checked = tree.count_rows(targets) > 1 or self._program.compile is not None
        with BroadcastCheck(targets):
            return self._placed_sums(outputs, targets)

    def _backward(self, loss: Tensor, is_last: bool) -> None:
        self._update.backward(loss, is_last)

    def finish(self, terms: Terms, rates: Sequence[float], again: Callable[[], Terms]) -> DeviceResults:
        """`again` computes the gradient anew, for an optimizer's closure."""
        self._update.loss_of_step = lambda is_stale: self._whole_loss(again() if is_stale else terms)
        try:
            norm, applied, scale = self._update.step(rates)
        finally:
            self._update.loss_of_step = None
        self._after_update(applied)
        return terms, norm, scale

    def _after_update(self, applied: Tensor) -> None:
        self.buffers.restore(unless=applied)
        for name, constrain in self._constraints.items():
            weight = self._forward.built.tensors[name].detach()
            weight.copy_(constrain(weight))

    @contextmanager
    def _manual_scope(self, shard: Shard) -> Iterator[None]:
        self.is_valid, self._is_in_loss = shard.valid, True
        with self._forward.half_precision(), self._forward.placement.on_use():
            yield
        self._is_in_loss = False

    # A loss that sees the whole batch.

    def _links(self) -> ReplicaCallbacks:
        return ReplicaCallbacks(
            self._gather, lambda x: x, self._part_scope, self._strategy.is_out_of_memory, is_sharded=False
        )

    @contextmanager
    def _joining(self, split: Split, shards: list[Shard], batch: Batch) -> Iterator[list[Shard]]:
        """Gives the whole batch as one shard. Inside, the model's calls are split."""
        self._calls = calls = SplitCalls(self._program, self.replica, self.verdicts, split, batch.step)
        try:
            with self.replica.intercepting(), calls.active():
                yield [calls.joined(shards)]
        finally:
            self._calls = None

    @contextmanager
    def _part_scope(self, key: Hashable, valid: bool) -> Iterator[None]:
        """The backward pass makes a call again outside the scope that it was first made in."""
        before, self.is_valid = self.is_valid, valid
        try:
            with self._forward.placement.on_use() if key is None else NO_SCOPE:
                yield
        finally:
            self.is_valid = before

    # A step that may run out of memory.

    def run_or_undo(self, batch: Batch, rates: Sequence[float], phase: str | None) -> DeviceResults:
        self.buffers.take()
        self._can_undo = True
        try:
            return self.run(batch, rates, phase)
        except OutOfMemory:
            failed_here = False
        except Exception as error:
            if not (failed_here := self._can_undo and self._strategy.is_out_of_memory(error)):
                raise
        finally:
            self._can_undo = False
        # The error held the step's tensors until here.
        if failed_here:
            self._strategy.gather(True)
        self._update.zero_grad()
        self.buffers.restore()
        # A pass that was cut short does not show which buffers change.
        self.buffers = self._forward.backup()
        raise OutOfMemory

    def vote(self) -> None:
        """Comes before each collective of such a step, so that no process is left waiting for one that has failed."""
        if self._can_undo and any(self._strategy.gather(False)):
            raise OutOfMemory

    def _gather(self, value: T) -> list[T]:
        self.vote()
        return self._strategy.gather(value)

    # What a step on several replicas replaces.

    def _prepare(self, shards: list[Shard], batch: Batch, split: Split | None) -> None:
        """Before each step."""

    def _reducing(self, is_last: bool) -> AbstractContextManager[object]:
        """Surrounds the passes of a micro-batch, of which only the last may communicate."""
        return NO_SCOPE

    def _sum_gradients(self, parameters: list[Tensor]) -> None:
        """Over the replicas."""

    def add_up(self, gradients: list[Tensor]) -> None:
        """Sum over the replicas, in place."""

    def _whole_loss(self, terms: Terms) -> Tensor:
        """The step's loss over all replicas."""
        return torch.stack(list(terms.values())).sum()


def _detached(leaf: Tree) -> Tree:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf
