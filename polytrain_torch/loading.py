"""What the core needs to know of torch's generators, its DataLoader and its tensors on a GPU."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, IterableDataset, default_collate

from polytrain.data.loading.generators import RandomSource, UnseededDraw

TENSOR_TYPE = torch.Tensor
_DRAWS = (
    "rand", "bernoulli", "binomial", "multinomial", "normal", "poisson", "uniform_", "exponential_", "cauchy_",
    "geometric_", "log_normal_", "dropout", "alpha_dropout", "feature_", "rrelu", "gumbel", "_standard_gamma", "_sample_",
)  # fmt: skip


class _RefusingDraws(TorchFunctionMode):
    """Acts in one thread, and before the draw, which would take numbers from a step's dropout."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name.startswith(_DRAWS) and name != "normalize" and kwargs.get("generator") is None:
            raise UnseededDraw
        return function(*args, **kwargs)


def _source(generator: torch.Generator) -> RandomSource:
    return RandomSource(
        lambda: generator.get_state().numpy(),
        lambda state: generator.set_state(torch.tensor(state)),
        generator.manual_seed,
        _RefusingDraws,
        generator=generator,
    )


def random_sources() -> dict[str, RandomSource]:
    return {"torch": _source(torch.default_generator)}


def as_source(value: Any) -> RandomSource | None:
    return _source(value) if issubclass(type(value), torch.Generator) else None


def as_tensor(array: Any) -> torch.Tensor:
    return torch.tensor(array)


def is_on_device(tensor: torch.Tensor) -> bool:
    """Whether it can stay where it is, as a leaf of a batch."""
    return tensor.is_cuda and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_complex())


def converted(tensor: torch.Tensor, float_type: np.dtype) -> torch.Tensor:
    if tensor.is_floating_point():
        return tensor.detach().to(getattr(torch, float_type.name))
    return tensor if tensor.dtype.is_signed or tensor.element_size() == 1 else tensor.long()


def start_download(tensor: torch.Tensor) -> tuple[np.ndarray, torch.cuda.Event]:
    """The array has the tensor's values once the event has passed."""
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").pin_memory()
    pinned.copy_(tensor, non_blocking=True)
    return pinned.numpy(), torch.cuda.current_stream(tensor.device).record_event()


def worker_data() -> tuple[Any, int] | None:
    """In a worker of a DataLoader, its copy of the data set and its seed.

    Not for a stream, whose workers may shuffle alike on purpose, and each take a part.
    """
    worker = torch.utils.data.get_worker_info()
    return (
        None if worker is None or isinstance(worker.dataset, IterableDataset) else (worker.dataset, worker.seed)
    )


def is_pipeline(loader: Any) -> bool:
    return False


def makes_new_batches(loader: Any) -> bool:
    """Whether each batch is sure to have memory of its own, as it is stacked anew or comes from another process."""
    is_plain = isinstance(loader, DataLoader) and loader.__iter__.__module__.startswith(
        ("torch.", "torchdata.")
    )
    return is_plain and (loader.num_workers > 0 or loader.collate_fn is default_collate)


def is_endless(loader: Any) -> bool:
    return False


def batch_sampler(loader: Any) -> Any:
    """What gives the indices of each batch of `loader.dataset`, or None for a loader that has no such thing."""
    reads_by_index = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    return loader.batch_sampler if reads_by_index and type(loader).__iter__ is DataLoader.__iter__ else None


def with_batches(loader: DataLoader, batches: Sequence[Sequence[int]]) -> DataLoader:
    """A copy that reads these. A subclass may have any constructor, and a made one refuses a new sampler."""
    reader = copy.copy(loader)
    vars(reader).update(batch_sampler=batches, persistent_workers=False, _iterator=None)
    return reader
