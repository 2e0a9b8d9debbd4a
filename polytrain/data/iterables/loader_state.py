"""What can be read, stored and set of the state of a user's loader."""

import pickle
import re
from contextlib import suppress
from typing import Any

import numpy as np

from polytrain.data.loading import generators
from polytrain.utils.arrays import as_numpy

Saved = dict[str, Any]

# Other attributes of a loader may be its data, of which a part must not be put back without the rest.
_ORDERING = re.compile("epoch|seed|index|indices|idx|order|perm")
_KIND = "stored as"


def samplers_of(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    found = getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)
    return [own for own in found if own is not None]


class LoaderState:
    """What can be read and set of a loader: generators, counters and orders, and what its `state_dict` gives."""

    def __init__(self, loader: Any, reads_in_order: bool) -> None:
        self._loader, self._sources = loader, generators.in_use(loader)
        holders = [loader, getattr(loader, "dataset", None)]
        self.hub_stream: Any = next(filter(_is_hub_stream, holders), None)
        """The streaming data set of Hugging Face that the loader is or reads, if any."""
        self.has_epoch_calls = hasattr(loader, "on_epoch_end")
        self._holders = [*holders, *samplers_of(loader)]
        self.at_first = self.attributes()
        self.has_own = (
            reads_in_order
            and all(hasattr(loader, name) for name in ("state_dict", "load_state_dict"))
            and not _has_shuffle_buffer(getattr(self.hub_stream, "_ex_iterable", None))
        )
        """Whether the loader can tell its own place."""
        self.workers = getattr(loader, "num_workers", 0)

    def random(self) -> Saved:
        return {name: own.state() for name, own in self._sources.items() if own.is_storable}

    def set_random(self, saved: Saved) -> None:
        generators.set_states(self._sources, saved)

    def attributes(self) -> Saved:
        """Copies of the whole numbers and lists of them that a sampler has, or that order a loader's data."""
        return {
            f"{number}.{name}": packed(value)
            for number, holder in enumerate(self._holders)
            if not type(holder).__module__.startswith(("torch.", "tensorflow.", "datasets."))
            for name, value in getattr(holder, "__dict__", {}).items()
            if (number > 1 or _ORDERING.search(name) or self._is_epochal(value)) and _is_order(value)
        }

    def _is_epochal(self, value: Any) -> bool:
        """A counter or a permutation, by whatever name, of a loader that is told of each epoch's end."""
        if not self.has_epoch_calls or not _is_order(value):
            return False
        is_flat = (type(value) is list and set(map(type, value)) == {int}) or getattr(value, "ndim", 0) == 1
        return type(value) is int or (is_flat and np.array_equal(np.sort(value), np.arange(len(value))))

    def set_attributes(self, saved: Saved) -> None:
        for key, value in saved.items():
            number, _, name = key.partition(".")
            if int(number) < len(self._holders) and hasattr(holder := self._holders[int(number)], "__dict__"):
                device, value = getattr(vars(holder).get(name), "device", None), unpacked(value)
                vars(holder)[name] = value.to(device) if device and hasattr(value, "to") else value

    def changed(self, *standings: Saved) -> list[Saved]:
        """Without the attributes that reading has left alone. They are settings, which a resume may change."""
        names = {
            name
            for own in standings
            for name, value in own["attributes"].items()
            if not generators.are_equal(value, self.at_first.get(name))
        }
        return [
            own | {"attributes": {name: value for name, value in own["attributes"].items() if name in names}}
            for own in standings
        ]

    def own(self) -> bytes | None:
        """A copy that is quick to take at each step. These bytes stay in memory, and `stored_own` makes data of them."""
        try:
            return pickle.dumps(self._loader.state_dict()) if self.has_own else None
        except Exception:  # the loader is then resumed as one that has no state
            self.has_own = False
            return None

    def stored_own(self, copy: bytes | None) -> Saved | None:
        with suppress(TypeError):
            return None if copy is None else {"workers": self.workers, "state": packed(pickle.loads(copy))}
        return None

    def can_take(self, own: Saved | None) -> bool:
        return own is not None and self.has_own and own["workers"] == self.workers

    def set_own(self, own: Saved) -> None:
        self._loader.load_state_dict(unpacked(own["state"]))

    def settle_own(self) -> None:
        """torchdata applies a state only when it is next asked, and Hugging Face again at each pass of that epoch."""
        self._loader.state_dict()
        if self.hub_stream is not None:
            self.hub_stream.load_state_dict({})


def _is_hub_stream(data: Any) -> bool:
    return any(
        kind.__name__ == "IterableDataset" and kind.__module__.startswith("datasets.")
        for kind in type(data).__mro__
    )


def _has_shuffle_buffer(stage: Any) -> bool:
    """The state of Hugging Face's streams leaves out the samples that wait in such a buffer."""
    inner = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return hasattr(stage, "buffer_size") or any(_has_shuffle_buffer(own) for own in inner if own is not None)


def _is_order(value: Any) -> bool:
    if type(value) is list:
        return all(map(_is_order, value))
    return type(value) is int or (
        hasattr(value, "__array__")
        and str(getattr(value, "dtype", "")).removeprefix("torch.").startswith("int")
    )


def packed_standing(standing: Saved) -> Saved:
    return standing | {"random": packed(standing["random"])}


def unpacked_standing(standing: Saved) -> Saved:
    return standing | {"random": unpacked(standing["random"])}


def packed(value: Any) -> Any:
    """A copy that a checkpoint can hold, with long lists as arrays. Raises TypeError if there is none."""
    if value is None or isinstance(value, (bool, int, float, str, np.number, np.bool_)):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.copy()
    if isinstance(value, bytes):
        return {_KIND: "bytes", "values": np.frombuffer(value, np.uint8)}
    if hasattr(value, "detach"):
        return {_KIND: "tensor", "values": as_numpy(value).copy()}
    if type(value) in (list, tuple):
        if len(value) > 16 and set(map(type, value)) == {int}:
            with suppress(OverflowError):
                return {_KIND: type(value).__name__, "values": np.array(value, np.int64)}
        return type(value)(map(packed, value))
    if isinstance(value, dict) and all(isinstance(key, (str, int)) for key in value):
        return {key: packed(item) for key, item in value.items()}
    raise TypeError(f"a checkpoint cannot hold a {type(value).__name__}")


def unpacked(value: Any) -> Any:
    if isinstance(value, dict) and _KIND in value:
        kind, values = value[_KIND], value["values"]
        if kind == "tensor":
            able = [own for own in generators.loading_modules() if hasattr(own, "as_tensor")]
            return able[0].as_tensor(values) if able else values.copy()
        return values.tobytes() if kind == "bytes" else (tuple if kind == "tuple" else list)(values.tolist())
    if isinstance(value, dict):
        return {key: unpacked(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(unpacked, value))
    return value.copy() if isinstance(value, np.ndarray) else value
