"""Makes what a step draws follow from the run's seed, the step and the replica."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from polytrain.native.models import NativeModel
from polytrain.step.program import Program
from polytrain.utils import seeding
from polytrain_torch import accelerators

_HOST, _DEVICE = "torch_generator", "cuda_generator"


class Randomness:
    """Each seeding makes cuDNN build an RNN's dropout state again, with a wait. So for a model with such a layer, the GPU
    is seeded once, and its generator is saved. `deterministic` pays the wait, as cuDNN's own state cannot be saved.
    """

    def __init__(self, program: Program, accelerator: accelerators.CPU, rank: int, processes: int) -> None:
        self._seed, self._accelerator, self._rank = program.seed, accelerator, rank
        self._native: Any = program.model if isinstance(program.model, NativeModel) else None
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
