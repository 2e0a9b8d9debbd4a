"""Training on one device, and the step that the other strategies extend."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polytrain.data.loading.batch import Batch, DeviceCache, Shard
from polytrain.errors import PolytrainError
from polytrain.losses.base import Weights
from polytrain.losses.model_loss import ModelLoss
from polytrain.step.manual import manual_losses
from polytrain.step.program import CUDA_GRAPHS, Program
from polytrain.step.splitting import OutOfMemory
from polytrain.step.values import ScoredStep, StepValues
from polytrain.step.weighing import NO_GRADIENT, normalise
from polytrain.step.whole_batch.calls import SplitCalls
from polytrain.step.whole_batch.plan import Split
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_torch import arrays, updates
from polytrain_torch.graphs.capturing import Graphed
from polytrain_torch.native.freezing import Freezing
from polytrain_torch.step import placement, users_code
from polytrain_torch.step.broadcasting import BroadcastCheck
from polytrain_torch.strategies.base import NO_SCOPE, BaseStrategy

Terms = dict[str, Tensor]
Unread = tuple[Terms, Tensor, Tensor | None]
"""A step's terms, gradient norm and loss scale."""

_ONE_ROW = (
    "A micro-batch has one row, as an epoch's short last batch may. Pass drop_last=True, or a batch size that gives each "
    "micro-batch of each replica at least two rows."
)


def _detached(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


class SingleDevice(BaseStrategy):
    """Trains on one CPU or accelerator. This is what `strategy="auto"` gives a process that was started alone."""

    undoes_steps = True
    _can_undo = False
    """Whether this step would be undone if memory ran out now."""
    _is_in_loss = False
    """Whether the user's code is running, and not the backward pass that follows it."""
    _calls: SplitCalls | None = None
    """Set in a step whose loss sees the whole batch."""

    def setup(self, program: Program) -> None:
        self._unread: list[Unread] = []
        self._scores: list[ScoredStep] = []
        self._fit_stack = ExitStack()
        self._freezing: Freezing | None = None
        super().setup(program)

    def _build(self) -> None:
        super()._build()
        program = self.program
        if program.auto_accumulate is not None and not self._update.keeps_gradients:
            raise PolytrainError('accumulate="auto" works with neither apex nor an NPU. Give a number.')
        self._structure, self._constraints = program.structure(), program.constraints()
        self._is_random = self._built.is_random()
        self._sums = torch.compile(program.loss_sums) if program.compile is True else self._placed_sums
        self._captures_update = self._can_capture_update()
        if self._is_graphed and not self._captures_update and program.step is not None:
            raise PolytrainError(
                f'compile="{CUDA_GRAPHS}" must capture a step of your own with its updates, which needs one device and '
                "the optimizers of polytrain.optim. Leave compile out."
            )
        rules = [part.optimizer for part in program.parts.values()] if self._captures_update else []
        self._training_graph = self._graphed(
            self._captured_step if self._captures_update else self._captured_gradients,
            [("step", program.step), ("optimizer", rules)],
            keep=1,
        )
        self._randomness.follow_model()
        self._times = operator.mul if self._is_graphed else arrays.times
        self._trained_phase: str | None = None
        self._was_loss_checked = False
        self._repeated = DeviceCache(self._on_device)

    @property
    def _replays(self) -> bool:
        """A call that is made again cannot repeat its random draws inside a graph."""
        return self._is_graphed and not self.program.whole_batch.is_opaque

    @property
    def _overlaps(self) -> bool:
        """Whether gradients may be sent while the backward pass goes on. One that joins calls communicates itself."""
        program = self.program
        joins_calls = program.whole_batch.is_opaque and isinstance(program.loss, ModelLoss)
        return not (self._is_graphed or joins_calls) and program.auto_accumulate is None

    @contextmanager
    def model_scope(self, training: bool) -> Iterator[None]:
        """Surrounds a call of the Trainer, and takes back whatever a `fit` did to the user's objects."""
        with self._device_scope():
            self._follow_structure()
            is_complete = False
            try:
                with self._fit_stack:
                    if training:
                        self._update.start()
                        self._enter_fit(self._fit_stack)
                    yield
                is_complete = training
            finally:
                self._update.finish(is_complete)

    def _enter_fit(self, stack: ExitStack) -> None:
        """At the start of a `fit`. What it leaves in `stack` is undone at its end."""
        # Seeding Python's and NumPy's generators costs a tenth of a small step.
        self.runs_python = users_code.is_in_step(self.program, self._built.root, self)
        if isinstance(self._training_graph, Graphed):
            self._training_graph.doubt()
        if not self._native:
            return
        self._native.require_buffers_in_place()
        self._sparse = set(map(id, self._native.sparse_parameters()))
        self._freezing = stack.enter_context(Freezing(self.program, self._built.tensors))
        stack.callback(setattr, self, "_freezing", None)
        if not self._is_graphed:
            self._statistics = self._native.backup()
        if self._update.keeps_gradients:
            stack.callback(self._update.zero_grad)

    def _follow_structure(self) -> None:
        """Build the step again if the user has frozen, unfrozen, replaced or moved parameters."""
        structure = self.program.structure()
        if structure == self._structure and (
            not self._native or placement.is_on(self._built.root, self.device)
        ):
            return self._placement.apply()
        if self._update.casts_model:
            raise PolytrainError(
                "apex's AMP sets a model up once, and this one has changed. Make a new Trainer."
            )
        self._update.set_training(False)
        state = structure.carried(self._update.carried_state(), self._structure)
        self._build()
        self._update.set_carried_state(state)

    def _follow_hook(self) -> None:
        """A hook has frozen, unfrozen or moved parameters in the middle of a `fit`."""
        self._fit_stack.close()
        self.program.refresh()
        if not self.program.groups:
            raise PolytrainError("A hook has frozen all of the model's parameters. Leave some to train.")
        self._follow_structure()
        self._update.start()
        self._enter_fit(self._fit_stack)

    def train_step(self, batch: Batch, rates: Sequence[float], phase: str | None) -> None:
        if self._freezing is not None and self._freezing.has_changed():
            self._follow_hook()
        if self.program.auto_accumulate is None:
            return self._train(batch, rates, phase)
        self._statistics.take()
        self._can_undo = True
        try:
            return self._train(batch, rates, phase)
        except OutOfMemory:
            is_own = False
        except Exception as error:
            if not (is_own := self._can_undo and self.is_out_of_memory(error)):
                raise
        finally:
            self._can_undo = False
        # The error held the step's tensors until here.
        if is_own:
            self.gather(True)
        self._undo_step()
        raise OutOfMemory

    def _vote(self) -> None:
        """Comes before each collective of a step that may be undone, so that none is left waiting for a failed process."""
        if self._can_undo and any(self.gather(False)):
            raise OutOfMemory

    def _undo_step(self) -> None:
        self._update.zero_grad()
        self._statistics.restore()
        if self._native:
            # A pass that was cut short does not show which buffers change.
            self._statistics = self._native.backup()

    def _train(self, batch: Batch, rates: Sequence[float], phase: str | None) -> None:
        shards = self._repeated(batch) if batch.repeats else self._on_device(batch)
        self._set_mode(True, phase)
        self._trained_phase = phase
        # A user's loader shuffles and augments with the generator that a step seeds.
        with torch.random.fork_rng([]) if self._native else NO_SCOPE, self._chosen_kernels():
            plan = self.program.whole_batch
            split = plan.split_of(batch, self._gather_in_step)
            self._prepare(shards, batch, split)
            if self._is_random or plan.is_opaque:
                self._randomness.seed(batch.step, is_shared=split is not None and plan.shares_draws)
            try:
                step = self._step if split is None else partial(self._joined_step, split)
                self._unread.append(step(shards, batch, rates))
            except ValueError as error:
                if "more than 1 value per channel" in str(error):
                    error.add_note(_ONE_ROW)
                raise
        if self.program.logs_as_keras and not self._replays:
            self._scores.append(ScoredStep.of(batch, self._reduced))

    def read_scores(self) -> list[ScoredStep]:
        scores, self._scores = self._scores, []
        return arrays.all_to_host(scores)

    def native_rates(self, optimizer: str) -> list[float]:
        update: Any = self._update
        return (update.parts[optimizer] if optimizer else update).last_rates

    def _on_device(self, batch: Batch) -> list[Shard]:
        return [Shard(*self._put_pair(inputs, targets), valid) for ((inputs, targets, valid),) in batch.shards]

    def _gather_in_step(self, value: Any) -> list[Any]:
        self._vote()
        return self.gather(value)

    def _joined_step(self, split: Split, shards: list[Shard], batch: Batch, rates: Sequence[float]) -> Unread:
        with self._joining(split, shards, batch) as whole:
            return self._whole_step(whole, self._totals(whole, None), rates)

    @contextmanager
    def _joining(self, split: Split, shards: list[Shard], batch: Batch) -> Iterator[list[Shard]]:
        """Gives the whole batch as one shard. Inside, the model's calls are split."""
        self._calls = calls = SplitCalls(self.program, self._replica, self._verdicts, split, batch.step)
        try:
            with self._replica.intercepting(), calls.active():
                yield [calls.joined(shards)]
        finally:
            self._calls = None

    def _step(self, shards: list[Shard], batch: Batch, rates: Sequence[float]) -> Unread:
        if not self._replays:
            return self._whole_step(shards, self._totals(shards, batch), rates)
        if not self._captures_update:
            gradient = partial(self._replayed_gradient, shards, self._totals(shards, batch))
            return self._finish(gradient(), rates, gradient)
        # A number would be frozen into the graph.
        arguments = [shard[:2] for shard in shards], self._put(np.array(rates, np.float32))
        return tree.map_leaves(torch.clone, self._training_graph(self._trained_phase, arguments))

    def _totals(self, shards: list[Shard], batch: Batch | None) -> Weights:
        with self._placement.on_use():
            return self._weight_totals(shards, batch)

    def _captured_step(self, phase: str | None, arguments: Tree) -> Tree:
        pairs, rates = arguments
        shards = [Shard(*pair) for pair in pairs]
        return self._whole_step(shards, self._totals(shards, None), rates)

    def _replayed_gradient(self, shards: list[Shard], totals: Weights) -> Terms:
        """The collectives and a framework's own optimizer stay outside the graph."""
        terms, gradients, self._statistics.saved = self._training_graph(
            (self._trained_phase, tuple(shard.valid for shard in shards)),
            ([shard[:2] for shard in shards], tree.map_leaves(self._widened, totals)),
        )
        self._add_up([gradient for gradient in gradients if gradient is not None])
        for parameter, gradient in zip(self._update.parameters.values(), gradients, strict=True):
            parameter.grad = gradient
        return tree.map_leaves(torch.clone, terms)

    def _captured_gradients(self, static: Any, arguments: Tree) -> Tree:
        pairs, totals = arguments
        terms = self._accumulate(
            [Shard(inputs, targets, valid) for (inputs, targets), valid in zip(pairs, static[1], strict=True)],
            totals,
        )
        return terms, [parameter.grad for parameter in self._update.parameters.values()], self._statistics.saved

    def _widened(self, weight: Any) -> Tensor:
        if isinstance(weight, Tensor):
            return weight.to(self._accelerator.widest_type)
        return torch.full((), weight, dtype=self._accelerator.widest_type, device=self.device)

    def _whole_step(self, shards: list[Shard], totals: Weights, rates: Sequence[Any]) -> Unread:
        if not isinstance(self._update, updates.SeveralUpdates):
            return self._finish(
                self._accumulate(shards, totals), rates, partial(self._accumulate, shards, totals)
            )
        self._statistics.take()
        note_update = self._calls.note_update if self._calls else None
        shares = manual_losses(self.program, self._built.root, shards, totals, self._manual_scope, note_update)
        terms, (norm, applied, scale) = self._update.manual_step(shares, rates, self._sum_gradients)
        self._after_update(applied)
        return terms, norm, scale

    @contextmanager
    def _manual_scope(self, shard: Shard) -> Iterator[None]:
        self._valid, self._is_in_loss = shard.valid, True
        with self._half_precision(), self._placement.on_use():
            yield
        self._is_in_loss = False

    def _accumulate(
        self, shards: list[Shard], totals: Weights, backward: Callable[[Tensor, bool], None] | None = None
    ) -> dict[str, Tensor]:
        """Leaves the gradient in the parameters, and returns this replica's part of each term."""
        self._statistics.take()
        self._update.zero_grad()
        terms: dict[str, Tensor] = {}
        self._reduced: list[Tree] = []
        for number, (inputs, targets, valid) in enumerate(shards):
            self._valid, self._is_in_loss, is_last = valid, True, number == len(shards) - 1
            with self._reducing(is_last and self._overlaps):
                outputs = self._run(self._training_model(), inputs)
                sums = (
                    self._sums(outputs, targets) if self._was_loss_checked else self._checked(outputs, targets)
                )
                parts = normalise(sums, totals, valid, self._times)
                first, *others = parts.values()
                loss: Tensor = sum(others, first)
                if not loss.requires_grad:
                    raise PolytrainError(NO_GRADIENT)
                # The chief's loss reaches the calls of all replicas.
                self._valid = valid or self._calls is not None
                self._is_in_loss = False
                (backward or self._backward)(loss, is_last)
            if self.program.training_metric is not None and not self._replays and (valid or not self._calls):
                with torch.no_grad():
                    scores = self.program.training_scores(outputs, targets)
                self._reduced.append(tree.map_leaves(_detached, scores))
            for term, part in parts.items():
                terms[term] = terms[term] + part.detach() if number else part.detach()
        if self._can_undo:
            self._vote()
            self._can_undo = False
        return terms

    def _checked(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        # One row cannot show it.
        self._was_loss_checked = tree.count_rows(targets) > 1 or self.program.compile is not None
        with BroadcastCheck(targets):
            return self._placed_sums(outputs, targets)

    def _placed_sums(self, outputs: Tree, targets: Tree) -> dict[str, Tensor]:
        with self._placement.on_use():
            return self.program.loss_sums(outputs, targets)

    def _finish(self, terms: Terms, rates: Sequence[Any], again: Callable[[], Terms]) -> Unread:
        """`again` computes the gradient anew, for an optimizer's closure."""
        self._update.loss_of_step = lambda is_stale: self._whole_loss(again() if is_stale else terms)
        try:
            norm, applied, scale = self._update.step(rates)
        finally:
            self._update.loss_of_step = None
        self._after_update(applied)
        return terms, norm, scale

    def _after_update(self, applied: Tensor) -> None:
        self._statistics.restore(unless=applied)
        for name, constrain in self._constraints.items():
            weight = self._built.tensors[name].detach()
            weight.copy_(constrain(weight))

    def read_steps(self) -> list[StepValues]:
        self._built.require_buffers_in_place()
        unread, self._unread = self._unread, []
        if not unread:
            return []
        if not self._is_graphed:
            self._statistics.narrow()
        flat = [
            value
            for terms, norm, scale in unread
            for value in (*terms.values(), norm, norm if scale is None else scale)
        ]
        values, steps = iter(torch.stack(flat).tolist()), []
        for terms, _, scale in unread:
            parts, norm, scale_read = {term: next(values) for term in terms}, next(values), next(values)
            steps.append(StepValues(parts, norm, None if scale is None else scale_read))
        return steps

    # What a strategy with several replicas replaces, beside `_join`.

    def _can_capture_update(self) -> bool:
        # A fused kernel takes a rate that is a tensor only in float32.
        return self._update.on_device and (self.program.dtype == np.float32 or self.program.step is not None)

    def _weight_totals(self, shards: list[Shard], batch: Batch | None) -> Weights:
        return self.program.total_weights(shards)

    def _add_up(self, gradients: list[Tensor]) -> None:
        """Sum over the replicas, in place."""

    def _prepare(self, shards: list[Shard], batch: Batch, split: Split | None) -> None:
        """Before each step."""

    def _reducing(self, enabled: bool) -> AbstractContextManager[Any]:
        """Inside, a backward pass ends with summed gradients if `enabled`, and else communicates nothing."""
        return NO_SCOPE

    def _sum_gradients(self, parameters: list[Tensor]) -> None:
        """Over the replicas."""

    def _whole_loss(self, terms: dict[str, Tensor]) -> Tensor:
        """The step's loss over all replicas."""
        return torch.stack(list(terms.values())).sum()

    def _training_model(self) -> Any:
        return self._model if self._calls is None else self._eager_model

    def _backward(self, loss: Tensor, is_last: bool) -> None:
        self._update.backward(loss, is_last)
