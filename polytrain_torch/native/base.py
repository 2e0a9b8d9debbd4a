"""What torch's strategies ask of a native model."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from polytrain.native.models import NativeModel
from polytrain_torch.copies import Backup


class ModelOnTorch(NativeModel):
    backend = "torch"
    device = torch.device("cpu")
    """Where the strategy runs it."""

    def backup(self) -> Backup:
        """Of what a skipped step puts back."""
        return Backup(self.tensors[name] for name in self.changing_buffers())

    def sparse_parameters(self) -> list[Tensor]:
        """Those whose gradients are sparse."""
        return []

    def has_rnn_dropout(self) -> bool:
        return False

    def seed(self, seed: int) -> None:
        """For the layers that do not draw from torch's own generators."""

    def observing(self, observe: Callable[[str, Tensor], None]) -> AbstractContextManager[None]:
        """Batch norm goes by each batch, unless it is frozen, and `observe(name, x)` sees its input channels-last."""
        raise NotImplementedError
