"""torch's DistributedDataParallel."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from polytrain.data.loading.batch import Batch, Shard
from polytrain.errors import PolytrainError, require_choice
from polytrain.losses.base import Weights
from polytrain.step.whole_batch.plan import Split
from polytrain.utils import tree
from polytrain.utils.weight_names import LOSS_PREFIX
from polytrain_torch.strategies.replicated import InProcessGroup

_OPTIONS = inspect.signature(DistributedDataParallel.__init__).parameters
# Buffers are shared before each step, so a broadcast at each forward pass would be wasted. The option was renamed.
_NO_BUFFER_SYNC = {"forward_sync_buffers" if "forward_sync_buffers" in _OPTIONS else "broadcast_buffers": False}


class DDP(InProcessGroup):
    """Trains one replica in each process, with torch's `DistributedDataParallel`.

    This is what `strategy="auto"` gives a process that `--nproc`, `torchrun` or Slurm started. A process group that
    exists already is used as it is.

    Args:
        process_group_backend: The library for collectives. By default it is NCCL on a GPU, HCCL on an NPU, and gloo
            on a CPU.
        timeout: The seconds that a collective may wait for the other processes.
        comm_hook: A pair `(state, hook)` for `register_comm_hook`, for instance to compress gradients.
        **options: Further keywords for `DistributedDataParallel`, such as `bucket_cap_mb`. With
            `broadcast_buffers=False`, each replica trains with buffers of its own.
    """

    def __init__(
        self,
        *,
        process_group_backend: str | None = None,
        timeout: float = 1800,
        comm_hook: tuple[Any, Any] | None = None,
        **options: Any,
    ) -> None:
        for name in options:
            require_choice("option of DDP", name, list(_OPTIONS)[2:])
        super().__init__(process_group_backend, timeout)
        given = {options.pop(name, True) for name in ("broadcast_buffers", *_NO_BUFFER_SYNC)}
        self._shares_buffers = False not in given
        self._comm_hook, self._options = comm_hook, options
        self._ddp: Any = None
        self._wrapped_phase: str | None = None

    def _build(self) -> None:
        super()._build()
        if self._comm_hook is not None and self.program.auto_accumulate is not None:
            raise PolytrainError(
                'accumulate="auto" sums the gradients itself, so comm_hook would not run. Give a number.'
            )

    def _enter_fit(self, stack: ExitStack) -> None:
        super()._enter_fit(stack)
        if self._native:
            # The wrapper's hooks go with it, and the next fit may train other parameters.
            stack.callback(setattr, self, "_ddp", None)

    @property
    def _overlaps(self) -> bool:
        """A `comm_hook` runs only then."""
        return super()._overlaps or (self._comm_hook is not None and not self._is_graphed)

    def _may_branch(self) -> bool:
        is_ddps_job = self._options.get("find_unused_parameters") or self._options.get("static_graph")
        return super()._may_branch() and not is_ddps_job

    def _prepare(self, shards: list[Shard], batch: Batch, split: Split | None) -> None:
        sums_by_itself = not self._overlaps or self.program.step is not None
        if not sums_by_itself and (self._ddp is None or self._trained_phase != self._wrapped_phase):
            self._wrap(shards, batch, split)

    def _wrap(self, shards: list[Shard], batch: Batch, split: Split | None) -> None:
        """Wrap the parameters that this phase uses, which spares DDP its search for unused ones at every step."""
        self._ddp, self._wrapped_phase = None, self._trained_phase
        parameters = self._update.parameters.values()
        if not self._options.get("find_unused_parameters") and not self._follows_branches:
            for parameter in parameters:
                parameter.requires_grad_(True)
            self._dry_run(shards, batch, split)
            for parameter in parameters:
                parameter.requires_grad_(parameter.grad is not None)
        self._update.zero_grad()
        options = {"gradient_as_bucket_view": self._update.keeps_gradients, **_NO_BUFFER_SYNC} | self._options
        model = self._eager_model if self.program.whole_batch.is_opaque else self._model
        self._ddp = DistributedDataParallel(model, **options)
        if self._comm_hook is not None:
            self._ddp.register_comm_hook(*self._comm_hook)
        # DDP regroups gradients after its first pass. Sums round by their grouping, and a resume must be exact.
        self._dry_run(shards, batch, split)

    def _dry_run(self, shards: list[Shard], batch: Batch, split: Split | None) -> None:
        # Nothing may reach a loss scaler that has state of its own.
        backward = None if self._follows_branches else lambda loss, _: loss.backward()
        # A model may change its inputs in place.
        shards = tree.map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, shards)
        if split is not None:
            self._randomness.seed(batch.step, is_shared=True)
        with (
            self.program.preserving_buffers(self._built.root),
            nullcontext(shards[:1]) if split is None else self._joining(split, shards, batch) as tried,
        ):
            self._accumulate(tried, self._totals(tried, batch if split is None else None), backward=backward)
        if not self._native:
            self._statistics.restore()

    def _accumulate(
        self, shards: list[Shard], totals: Weights, backward: Callable[[Tensor, bool], None] | None = None
    ) -> dict[str, Tensor]:
        terms = super()._accumulate(shards, totals, backward)
        if self._native and self._ddp is not None:
            self._average_loss_gradients()
        return terms

    def _average_loss_gradients(self) -> None:
        """A loss's own parameters are outside the module that DDP wraps."""
        if own := [tensor for name, tensor in self._update.parameters.items() if name.startswith(LOSS_PREFIX)]:
            self._sum_gradients(own)
            for gradient in (parameter.grad for parameter in own if parameter.grad is not None):
                gradient /= self.processes

    def _training_model(self) -> Any:
        return super()._training_model() if self._ddp is None else self._ddp

    def _backward(self, loss: Tensor, is_last: bool) -> None:
        # DDP averages, and each replica's loss is its share of the whole already.
        super()._backward(loss if self._ddp is None else loss * self.processes, is_last)

    def _reducing(self, enabled: bool) -> AbstractContextManager[Any]:
        return nullcontext() if enabled or self._ddp is None else self._ddp.no_sync()
