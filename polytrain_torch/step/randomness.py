"""Makes what a step draws follow from the run's seed, the step and the replica."""

from collections.abc import Mapping

import numpy as np
import torch

from polytrain.native.loss_weights import reachable
from polytrain.nn.translated import Translated
from polytrain.step.program import Program
from polytrain.utils import seeding
from polytrain.utils.origins import is_polytrains
from polytrain_torch import accelerators
from polytrain_torch.native.base import ModelOnTorch

_HOST, _DEVICE = "torch_generator", "cuda_generator"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Randomness:
    """Each seeding makes cuDNN build an RNN's dropout state again, with a wait. So for a model with such a layer, the GPU
    is seeded once, and its generator is saved. `deterministic` pays the wait, as cuDNN's own state cannot be saved.
    """

    def __init__(self, program: Program, accelerator: accelerators.CPU, rank: int, processes: int) -> None:
        self._seed, self._accelerator, self._rank = program.seed, accelerator, rank
        self._native = program.model if isinstance(program.model, ModelOnTorch) else None
        self._is_saved = self._native is not None and processes == 1
        self._may_run_on = isinstance(accelerator, accelerators.CUDA) and not program.device.deterministic
        self._runs_on = False
        """Whether the GPU's generator goes on from where the last step left it."""
        self.follow_model()

    def follow_model(self) -> None:
        self._seeds_once = self._may_run_on and self._native is not None and self._native.has_rnn_dropout()

    def seed(self, step: int, is_shared: bool) -> None:
        """With `is_shared`, all replicas draw alike from torch's generators."""
        seed = seeding.model_seed(self._seed, step, 0, self._rank)
        first = seeding.model_seed(self._seed, step, 0, 0) if is_shared else seed
        if self._runs_on and not is_shared:
            torch.default_generator.manual_seed(first)
        else:
            self._accelerator.seed(first)
        self._runs_on = self._seeds_once
        if self._native is not None:
            self._native.seed(seed)

    def state(self) -> dict[str, np.ndarray]:
        """With the host's generator, a DataLoader shuffles the epochs after a resume as it would have."""
        if not self._is_saved:
            return {}
        on_device = (
            {_DEVICE: torch.cuda.get_rng_state(self._accelerator.device).numpy()} if self._runs_on else {}
        )
        return {_HOST: torch.get_rng_state().numpy()} | on_device

    def set_state(self, saved: Mapping[str, np.ndarray]) -> None:
        if self._is_saved and _HOST in saved:
            torch.set_rng_state(torch.tensor(saved[_HOST]))
        self._runs_on = self._is_saved and self._seeds_once and _DEVICE in saved
        if self._runs_on:
            torch.cuda.set_rng_state(torch.tensor(saved[_DEVICE]), self._accelerator.device)


def runs_users_code(program: Program, root: torch.nn.Module, strategy: object) -> bool:
    """Whether a step runs any code but torch's and polytrain's, neither of which draws from Python's generators."""
    modules = list(root.modules())
    losses = [part for _, part, _ in reachable(program.loss) if callable(part) or hasattr(part, "sums")]
    optimizer = getattr(program.optimizer, "optimizer", program.optimizer)
    kinds = map(type, (*modules, *losses, optimizer, strategy))
    is_known = all(
        is_polytrains(kind) or kind.__module__.startswith(("torch.nn.", "torch.optim.")) for kind in kinds
    )
    return program.step is not None or not is_known or any(map(_is_changed, modules))


def _is_changed(module: torch.nn.Module) -> bool:
    is_replaced = "forward" in vars(module) or isinstance(module, Translated)
    return is_replaced or any(getattr(module, name) for name in _HOOKS)
