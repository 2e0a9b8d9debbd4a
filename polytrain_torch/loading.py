"""torch's DataLoader, as the core reads it."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from ctypes import c_int
from functools import partial
from importlib import import_module

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from polytrain.data.iterables import workers
from polytrain.data.iterables.user_loader import Sampling, UserLoader
from polytrain.data.loading import generators
from polytrain.integrations import hub_streams
from polytrain.utils.origins import package_of
from polytrain.utils.tree import Tree


def adopt_loader(data: object) -> UserLoader | None:
    if hasattr(data, "on_epoch_end"):
        return import_module("polytrain_keras.loading").adopt(data) if "keras" in sys.modules else None
    if stream := hub_streams.adopt(data):
        return stream
    # A wrapper, such as one that moves batches to a device, has some of a DataLoader's attributes.
    marks = "dataset", "batch_sampler", "collate_fn", "num_workers"
    is_alike = isinstance(data, Iterable) and any(hasattr(data, name) for name in marks)
    return TorchLoader(data) if is_alike or isinstance(data, IterableDataset) else None


class TorchLoader(UserLoader):
    def __init__(self, data: DataLoader) -> None:
        super().__init__(data)
        self.collate, batch_sampler = getattr(data, "collate_fn", None), getattr(data, "batch_sampler", None)
        inner_sampler = getattr(batch_sampler, "sampler", None)
        self.samplers += [sampler for sampler in (batch_sampler, inner_sampler) if sampler is not None]
        self.workers = getattr(data, "num_workers", 0)
        self.has_persistent_workers = bool(getattr(data, "persistent_workers", False))
        self.is_stream = isinstance(data, IterableDataset)
        self.stacks_samples = package_of(self.collate) == "torch"
        self._hub_stream = None if isinstance(self.dataset, dict) else hub_streams.adopt(self.dataset)
        self.has_state &= self._hub_stream is None or self._hub_stream.has_state
        if not isinstance(data, DataLoader):
            return
        if package_of(data.__iter__) in ("torch", "torchdata"):
            # Each batch is stacked anew, or comes from another process.
            self.may_refill = not self.workers and self.collate is not default_collate
        is_plain = type(data).__iter__ is DataLoader.__iter__ and not isinstance(self.dataset, IterableDataset)
        if is_plain and batch_sampler is not None:
            is_distributed = getattr(inner_sampler or batch_sampler, "num_replicas", 1) > 1
            subset = getattr(data.sampler, "indices", None)
            self.sampling = Sampling(batch_sampler, inner_sampler, is_distributed, subset, self._with_batches)

    def _with_batches(self, batches: list[list[int]]) -> UserLoader:
        """A subclass may have any constructor, and a made loader refuses a new sampler."""
        reader = copy.copy(self.data)
        vars(reader).update(batch_sampler=batches, persistent_workers=False, _iterator=None)
        return TorchLoader(reader)

    def start(self, rank: int) -> Iterator[Tree]:
        """torch sets a worker's signal handlers itself, and only then calls `worker_init_fn`."""
        if not self.workers or "worker_init_fn" not in getattr(self.data, "__dict__", ()):
            return iter(self.data)
        given = self.data.worker_init_fn
        self.data.worker_init_fn = partial(_start_worker, workers.shared_count(), rank, given)
        try:
            return iter(self.data)
        finally:
            self.data.worker_init_fn = given

    def apply_loaded_state(self) -> None:
        super().apply_loaded_state()
        if self._hub_stream is not None:
            self._hub_stream.apply_loaded_state()

    def has_running_workers(self) -> bool:
        return getattr(self.data, "_iterator", None) is not None

    def drop_workers(self) -> None:
        vars(self.data)["_iterator"] = None

    def unstarted(self) -> object:
        if "_iterator" not in getattr(self.data, "__dict__", ()):
            return self.data
        vars(loader := copy.copy(self.data)).update(_iterator=None)
        return loader


def _start_worker(saving_runs: c_int, rank: int, given: Callable[[int], None] | None, number: int) -> None:
    workers.handle_signals(saving_runs)
    worker = torch.utils.data.get_worker_info()
    # The workers of a stream may shuffle alike on purpose, and each take a part.
    if worker is not None and not isinstance(worker.dataset, IterableDataset):
        generators.set_apart(generators.held_by(worker.dataset), (worker.seed, rank))
    if given is not None:
        given(number)
