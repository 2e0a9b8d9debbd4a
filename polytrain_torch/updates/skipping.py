"""Steps an optimizer of `torch.optim` on a GPU, where only the device knows whether the update counts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks

from polytrain_torch import accelerators, arrays
from polytrain_torch.copies import Backup

_FUSABLE = (
    torch.optim.Adam,
    torch.optim.AdamW,
    torch.optim.SGD,
    *[torch.optim.Adagrad] * (torch.__version__ >= (2, 14)),
)
_COUNTERS = ("step", "mu_product")
"""The slots that torch keeps on the host, unless an optimizer is fused or capturable."""
# Undoing an update takes three copies of all that it writes. Beside a step of that size, a wait costs little.
_MOST_UNDONE_SHARE = 1 / 32


class DeviceSkipping:
    """A fused kernel takes the flag itself, and any other update is made and then undone.

    The optimizer's options are changed only for the length of its `step`, and only rounding depends on them.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, accelerator: accelerators.CUDA, has_sparse: bool
    ) -> None:
        self._optimizer, self._accelerator, self._has_sparse = optimizer, accelerator, has_sparse
        self._prepared: tuple[object, int] = None, 0
        self._option: str | None = None
        self._stepped: set[Tensor] = set()

    def step(self, finite: Tensor) -> None:
        optimizer = self._optimizer
        # `load_state_dict` replaces the state.
        if self._prepared[0] is not optimizer.state or self._prepared[1] != len(optimizer.param_groups):
            self._prepare()
        used = [parameter for parameter in self._parameters() if parameter.grad is not None]
        with self._option_set():
            if self._option == "fused":
                self._step_fused(finite)
            elif (written := self._undoable(used)) is not None:
                (backup := Backup(written)).take()
                optimizer.step()
                backup.restore(unless=finite)
            elif finite:
                optimizer.step()
                self._stepped.update(used)

    def release(self) -> None:
        """Leave the counters where the user's own loop expects them."""
        if self._prepared[0] is not None:
            groups = [group for group in self._optimizer.param_groups if not group.get(self._option)]
            self._move_counters(groups, lambda values: values.cpu(), from_host=False)
            self._prepared = None, 0

    def _parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self._optimizer.param_groups for parameter in group["params"])

    def _prepare(self) -> None:
        optimizer = self._optimizer
        self._prepared, self._option = (optimizer.state, len(optimizer.param_groups)), self._choose_option()
        self._stepped = {parameter for parameter in self._parameters() if optimizer.state.get(parameter)}
        if self._option is not None:
            self._move_counters(optimizer.param_groups, self._accelerator.put, from_host=True)
            # torch would advise against an option that the user has not set.
            optimizer._warned_capturable_if_run_uncaptured = True
        # A fused kernel reads all its tensors in one order, and a loaded slot may have another than its parameter.
        for parameter in self._stepped if self._option == "fused" else ():
            for name, slot in (slots := optimizer.state[parameter]).items():
                if isinstance(slot, Tensor) and slot.ndim and slot.stride() != parameter.stride():
                    slots[name] = torch.empty_like(parameter).copy_(slot)

    def _choose_option(self) -> str | None:
        groups, parameters = self._optimizer.param_groups, list(self._parameters())
        if any(group.get("differentiable") or group.get("dampening") for group in groups) or self._has_sparse:
            return None
        if all(group.get("fused") for group in groups):
            return "fused"
        if any(group.get("fused") for group in groups):
            return None
        is_open = all(group.get("fused") is None and group.get("foreach") is None for group in groups)
        is_plain = all(tensor.is_floating_point() and arrays.is_one_run(tensor) for tensor in parameters)
        if type(self._optimizer) in _FUSABLE and is_open and is_plain:
            return "fused"
        # A capturable optimizer computes its corrections in float32.
        is_single = all(parameter.dtype != torch.float64 for parameter in parameters)
        return "capturable" if is_single and all("capturable" in group for group in groups) else None

    def _move_counters(
        self, groups: list[dict[str, Any]], move: Callable[[Tensor], Tensor], from_host: bool
    ) -> None:
        states = [self._optimizer.state.get(parameter, {}) for group in groups for parameter in group["params"]]
        for name in _COUNTERS:
            if found := [slots for slots in states if getattr(slots.get(name), "is_cpu", None) is from_host]:
                values = move(torch.stack([slots[name] for slots in found]).float())
                for slots, value in zip(found, values, strict=True):
                    slots[name] = value.clone()

    @contextmanager
    def _option_set(self) -> Iterator[None]:
        given = [(group, group[self._option]) for group in self._optimizer.param_groups if self._option]
        for group, _ in given:
            group[self._option] = True
        try:
            yield
        finally:
            for group, value in given:
                group[self._option] = value

    def _step_fused(self, finite: Tensor) -> None:
        optimizer = self._optimizer
        # Fused SGD would leave the momentum of a skipped first step unset.
        for group in (group for group in optimizer.param_groups if group.get("momentum")):
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                if optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        optimizer.found_inf = finite.logical_not().float()
        try:
            optimizer.step()
        finally:
            del optimizer.found_inf

    def _undoable(self, used: list[Tensor]) -> list[Tensor] | None:
        """All that the update will write, if that exists already, is on the device and is small enough."""
        slots = [slot for parameter in used for slot in self._optimizer.state.get(parameter, {}).values()]
        written = [*used, *(slot for slot in slots if slot is not None)]
        is_on_device = all(
            isinstance(slot, Tensor) and slot.is_cuda and arrays.is_one_run(slot) for slot in written
        )
        # A hook would see the update before it is undone.
        has_hooks = self._optimizer._optimizer_step_post_hooks or _global_optimizer_post_hooks
        if has_hooks or not is_on_device or not self._stepped.issuperset(used):
            return None
        is_small = sum(tensor.nbytes for tensor in written) <= _MOST_UNDONE_SHARE * self._accelerator.memory
        return written if is_small else None


def for_optimizer(
    optimizer: torch.optim.Optimizer, accelerator: accelerators.CPU, has_sparse: bool
) -> DeviceSkipping | None:
    """None where the host decides. Another library's optimizer may count its steps in Python, which cannot be undone."""
    is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
    return (
        DeviceSkipping(optimizer, accelerator, has_sparse)
        if is_torchs and isinstance(accelerator, accelerators.CUDA)
        else None
    )
