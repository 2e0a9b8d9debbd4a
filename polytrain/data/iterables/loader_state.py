"""What can be read, stored and set of the state of a user's loader."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import TypedDict

import numpy as np

from polytrain.data.iterables.packing import packed, unpacked
from polytrain.data.iterables.user_loader import UserLoader
from polytrain.data.loading import device_tensors, generators, holdings
from polytrain.data.loading.device_tensors import as_numpy
from polytrain.utils import tree
from polytrain.utils.tree import Tree

Saved = dict[str, Tree]

# The holders of attributes are numbered: the loader, its data set, and then its samplers.
_FIRST_SAMPLER = 2
_FIRST_CHECKED = 1024


class PassStart(TypedDict):
    """All that is known to decide what a pass gives."""

    random: Saved
    attributes: Saved
    passes: int | None
    """For a pipeline, how many were started before."""
    starts_workers: bool


class LoaderState:
    """A loader's random generators, its counters and orders, and what its `state_dict` gives.

    Its other attributes may be its data or its settings, of which a part must not be put back without the rest. So
    a counter is a whole number that reading has changed, and an order is a list of whole numbers without repeats.
    All of a sampler's whole numbers count.
    """

    def __init__(self, loader: UserLoader, is_confirmed: bool) -> None:
        """Without `is_confirmed`, no checksum would show that a counter is wrong, so none is set."""
        self._loader, self._sources, self._is_confirmed = loader, generators.in_use(loader.data), is_confirmed
        self._attributes = {
            number: vars(holder)
            for number, holder in enumerate([loader.data, loader.dataset, *loader.samplers])
            if hasattr(holder, "__dict__") and holdings.may_be_configured(type(holder))
        }
        is_stream = not hasattr(loader.dataset, "__getitem__") or hasattr(loader.dataset, "__iter__")
        counting = () if loader.has_state else (0, 1) if is_stream else (0,)
        self._counting = {number: self._attributes[number] for number in counting if number in self._attributes}
        self._counters: set[str] = set()
        self._at_first = self.attributes()

    def random(self) -> Saved:
        return {name: source.state() for name, source in self._sources.items() if source.is_storable}

    def set_random(self, saved: Saved | None) -> None:
        generators.set_states(self._sources, unpacked(saved or {}))

    def counting(self, read: Callable[..., Tree], *arguments: object) -> Tree:
        """Calls what reads from the loader, and notes which of its whole numbers that changes."""
        if not self._counting:
            return read(*arguments)
        before = {number: attributes.copy() for number, attributes in self._counting.items()}
        result = read(*arguments)
        for number, attributes in self._counting.items():
            for name, value in attributes.copy().items():
                if type(value) is int and before[number].get(name) is not value:
                    self._counters.add(f"{number}.{name}")
        return result

    def attributes(self) -> Saved:
        """Copies of all that may turn out to be counters or orders."""
        return {
            f"{number}.{name}": packed(value)
            for number, attributes in self._attributes.items()
            for name, value in attributes.items()
            if type(value) is int or (_is_integral(value) if number >= _FIRST_SAMPLER else _is_order(value))
        }

    def set_attributes(self, saved: Saved) -> None:
        for key, value in saved.items():
            number, _, name = key.partition(".")
            is_set = not _is_number(key, value) or (self._is_confirmed and key in self._counters)
            if is_set and (attributes := self._attributes.get(int(number))) is not None:
                attributes[name] = unpacked(value, attributes.get(name))

    def only_moved(self, *starts: PassStart) -> list[PassStart]:
        """Without the attributes that reading has left alone. They are settings, which a resume may change."""
        moved = {
            key
            for start in starts
            for key, value in start["attributes"].items()
            if (
                key in self._counters
                if _is_number(key, value)
                else not generators.are_equal(value, self._at_first.get(key))
            )
        }
        return [
            {**start, "attributes": {key: value for key, value in start["attributes"].items() if key in moved}}
            for start in starts
        ]

    def take_for_counters(self, stored: PassStart) -> None:
        self._counters |= stored["attributes"].keys()

    def completed(self, start: PassStart) -> PassStart:
        """The reverse of `only_moved`."""
        self.take_for_counters(start)
        return {**start, "attributes": self._at_first | start["attributes"]}

    def follow(self, earlier: "LoaderState") -> None:
        """`earlier` has known the same loader for longer."""
        self._at_first = earlier._at_first
        self._counters |= earlier._counters

    def copied_state(self) -> bytes | None:
        """What its `state_dict` gives, in a copy that is quick to take at each step. These bytes stay in memory."""
        try:
            return pickle.dumps(self._loader.data.state_dict()) if self._loader.has_state else None
        except Exception:  # the loader is then resumed as one that has no state
            self._loader.has_state = False
            return None

    def stored_state(self, copy: bytes | None) -> Saved | None:
        with suppress(TypeError):
            return (
                None if copy is None else {"workers": self._loader.workers, "state": packed(pickle.loads(copy))}
            )
        return None

    def can_load(self, stored: Saved | None) -> bool:
        return stored is not None and self._loader.has_state and stored["workers"] == self._loader.workers

    def load(self, stored: Saved) -> None:
        self._loader.data.load_state_dict(unpacked(stored["state"]))


def _is_number(key: str, value: Tree) -> bool:
    """Whether it is a whole number of the loader or its data set, which may be a setting."""
    return type(value) is int and int(key.partition(".")[0]) < _FIRST_SAMPLER


def _is_integral(value: Tree) -> bool:
    if type(value) is list:
        return all(map(_is_integral, value))
    is_array = isinstance(value, (np.ndarray, np.generic)) or device_tensors.is_dense(value)
    return type(value) is int or (is_array and str(value.dtype).rpartition(".")[2].startswith("int"))


def _is_order(value: Tree) -> bool:
    """It may be cut into batches. Data soon repeats a number, and may be large, so its start is checked first."""
    has_rows = type(value) is list or (_is_integral(value) and value.ndim in (1, 2))
    return has_rows and _has_no_repeats(value[:_FIRST_CHECKED]) and _has_no_repeats(value)


def _has_no_repeats(value: Tree) -> bool:
    if not _is_integral(value):
        return False
    is_flat = type(value) is not list or set(map(type, value)) <= {int}
    parts = [value] if is_flat else tree.leaves(value)
    numbers = np.sort(np.concatenate([[], *(as_numpy(part).ravel() for part in parts)]))
    return not (numbers[1:] == numbers[:-1]).any()
