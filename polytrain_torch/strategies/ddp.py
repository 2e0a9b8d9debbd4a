"""torch's DistributedDataParallel."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from polytrain.data.loading.batch import Batch, Shard
from polytrain.errors import PolytrainError, require_choice
from polytrain.losses.base import Weights
from polytrain.step.whole_batch.plan import Split
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import LOSS_PREFIX
from polytrain_torch.step.forward import Forward
from polytrain_torch.step.replicated import ReplicatedStep
from polytrain_torch.step.training import Backward, Terms
from polytrain_torch.strategies.replicated import InProcessGroup

CommHook = tuple[object, Callable[..., object]]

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
        comm_hook: CommHook | None = None,
        **options: object,
    ) -> None:
        for name in options:
            require_choice("option of DDP", name, list(_OPTIONS)[2:])
        super().__init__(process_group_backend, timeout)
        given = {options.pop(name, True) for name in ("broadcast_buffers", *_NO_BUFFER_SYNC)}
        self._shares_buffers = False not in given
        self._comm_hook, self._options = comm_hook, options

    def _new_step(self, forward: Forward) -> "_DDPStep":
        if self._comm_hook is not None and self.program.auto_accumulate is not None:
            raise PolytrainError(
                'accumulate="auto" sums the gradients itself, so comm_hook would not run. Give a number.'
            )
        step = _DDPStep(forward, self._randomness, self, self._peers)
        step.comm_hook, step.options = self._comm_hook, self._options
        return step


class _DDPStep(ReplicatedStep):
    comm_hook: CommHook | None
    options: Mapping[str, object]
    _ddp: DistributedDataParallel | None = None
    _wrapped_phase: str | None = None

    def enter_fit(self, stack: ExitStack) -> None:
        super().enter_fit(stack)
        if self._native:
            # The wrapper's hooks go with it, and the next fit may train other parameters.
            stack.callback(setattr, self, "_ddp", None)

    @property
    def _overlaps(self) -> bool:
        """A `comm_hook` runs only then."""
        return super()._overlaps or (self.comm_hook is not None and not self._forward.is_graphed)

    def _may_branch(self) -> bool:
        is_ddps_job = self.options.get("find_unused_parameters") or self.options.get("static_graph")
        return super()._may_branch() and not is_ddps_job

    def _prepare(self, shards: list[Shard], batch: Batch, split: Split | None) -> None:
        sums_by_itself = not self._overlaps or self._program.step is not None
        if not sums_by_itself and (self._ddp is None or self.phase != self._wrapped_phase):
            self._wrap(shards, batch, split)

    def _wrap(self, shards: list[Shard], batch: Batch, split: Split | None) -> None:
        """Wrap the parameters that this phase uses, which spares DDP its search for unused ones at every step."""
        self._ddp, self._wrapped_phase = None, self.phase
        parameters = self._update.parameters.values()
        if not self.options.get("find_unused_parameters") and not self._follows_branches:
            for parameter in parameters:
                parameter.requires_grad_(True)
            self._dry_run(shards, batch, split)
            for parameter in parameters:
                parameter.requires_grad_(parameter.grad is not None)
        self._update.zero_grad()
        options = {"gradient_as_bucket_view": self._update.keeps_gradients, **_NO_BUFFER_SYNC, **self.options}
        model = self._forward.eager_model if self._program.whole_batch.is_opaque else self._forward.model
        self._ddp = DistributedDataParallel(model, **options)
        if self.comm_hook is not None:
            self._ddp.register_comm_hook(*self.comm_hook)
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
            self._program.preserving_buffers(self._forward.built.root),
            nullcontext(shards[:1]) if split is None else self._joining(split, shards, batch) as tried,
        ):
            self.accumulate(tried, self.totals(tried, batch if split is None else None), backward)
        if not self._native:
            self.buffers.restore()

    def accumulate(self, shards: list[Shard], totals: Weights, backward: Backward | None = None) -> Terms:
        terms = super().accumulate(shards, totals, backward)
        if self._native and self._ddp is not None:
            self._average_loss_gradients()
        return terms

    def _average_loss_gradients(self) -> None:
        """A loss's parameters are outside the module that DDP wraps."""
        if outside := [
            tensor for name, tensor in self._update.parameters.items() if name.startswith(LOSS_PREFIX)
        ]:
            self._sum_gradients(outside)
            for gradient in (parameter.grad for parameter in outside if parameter.grad is not None):
                gradient /= self._strategy.processes

    def _reducing(self, is_last: bool) -> AbstractContextManager[object]:
        return nullcontext() if self._ddp is None or (is_last and self._overlaps) else self._ddp.no_sync()

    def _outputs(self, inputs: Tree) -> Tree:
        return super()._outputs(inputs) if self._ddp is None else self._forward.run(self._ddp, inputs)

    def _backward(self, loss: Tensor, is_last: bool) -> None:
        # DDP averages, and each replica's loss is its share of the whole already.
        super()._backward(loss if self._ddp is None else loss * self._strategy.processes, is_last)
