"""What can be read, stored and set of the state of a user's loader."""

import math
import pickle
from collections.abc import Callable, Iterable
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
_CHECKED, _LONGEST_WITH_REPEATS = 1024, 2**20


class PassStart(TypedDict):
    """All that is known to decide what a pass gives."""

    random: Saved
    attributes: Saved
    passes: int | None
    """For a pipeline, how many were started before."""
    starts_workers: bool


class Assigned(TypedDict):
    """What other code than the loader's, such as a hook, has set in the loader or its data set."""

    now: dict[str, float]
    """The numbers."""
    at_origin: dict[str, int]
    """Those of them that are known from when the latest pass began."""
    others: list[str]
    """The other attributes, which a checkpoint does not hold."""


class LoaderState:
    """A loader's random generators, its counters and orders, and what its `state_dict` gives.

    Its other attributes may be its data or its settings, of which a part must not be put back without the rest. So a
    counter is a whole number that reading has changed, and an order is what at first looked like a list of indices. All
    of a sampler's whole numbers and lists of them count.
    """

    def __init__(self, loader: UserLoader, is_confirmed: bool) -> None:
        """Without `is_confirmed`, no checksum would show that a counter is wrong, so none is set."""
        self._loader, self._sources, self._is_confirmed = loader, generators.in_use(loader.data), is_confirmed
        self._attributes = {
            number: vars(holder)
            for number, holder in enumerate([loader.data, loader.dataset, *loader.samplers])
            if hasattr(holder, "__dict__") and holdings.may_be_configured(type(holder))
        }
        self._watched = {number: held for number, held in self._attributes.items() if number < _FIRST_SAMPLER}
        # A data set that is read by index counts nothing.
        is_stream = not hasattr(loader.dataset, "__getitem__") or hasattr(loader.dataset, "__iter__")
        self._iterated = self._watched.keys() & ({0, 1} if is_stream else {0})
        self._changed_by_reading: set[str] = set()
        self._counters: set[str] = set()
        self._orders = {
            f"{number}.{name}"
            for number, held in self._watched.items()
            for name, value in held.items()
            if _has_distinct_numbers(value) or (number in self._iterated and _is_lone_list(value, held))
        }
        self._at_first, self._identities_at_first = self.attributes(), self._identities()

    def random(self) -> Saved:
        return {name: source.state() for name, source in self._sources.items() if source.is_storable}

    def set_random(self, saved: Saved | None) -> None:
        generators.set_states(self._sources, unpacked(saved or {}))

    def counting(self, read: Callable[..., Tree], *arguments: object) -> Tree:
        """Calls the loader's code, and notes which of its attributes that sets."""
        before = [(number, held, held.copy()) for number, held in self._watched.items()]
        result = read(*arguments)
        for number, held, earlier in before:
            for name, value in held.copy().items():
                if earlier.get(name) is not value:
                    self._changed_by_reading.add(key := f"{number}.{name}")
                    if type(value) is int and number in self._iterated:
                        self._counters.add(key)
        return result

    def _identities(self) -> dict[str, object]:
        return {
            key: repr(value) if type(value) in (int, float) else id(value)
            for key, value in self._items()
            if not _is_samplers(key)
        }

    def _set_since_start(self) -> set[str]:
        return {key for key, _ in self._identities().items() - self._identities_at_first.items()}

    def assigned(self, origin: PassStart) -> Assigned:
        keys = self._set_since_start() - self._changed_by_reading - self._counters - self._orders
        now = {key: value for key, value in self._items() if key in keys and _is_number(value)}
        at_origin = {key: value for key, value in origin["attributes"].items() if key in now}
        return {"at_origin": at_origin, "now": now, "others": sorted(keys - now.keys())}

    def unassigned(self, keys: Iterable[str]) -> set[str]:
        """Those that nothing has set since the run began or was resumed."""
        return set(keys) - self._set_since_start()

    def _items(self) -> list[tuple[str, Tree]]:
        holders = self._attributes.items()
        return [
            (f"{number}.{name}", value) for number, attributes in holders for name, value in attributes.items()
        ]

    def attributes(self) -> Saved:
        """Copies of the orders, and of all that may turn out to be counters."""
        return {
            key: packed(value)
            for key, value in self._items()
            if type(value) is int or ((_is_samplers(key) or key in self._orders) and _is_integral(value))
        }

    def set_attributes(self, saved: Saved) -> None:
        now = self.attributes()
        for key, value in saved.items():
            number, _, name = key.partition(".")
            is_set = self._is_confirmed or type(value) is not int or _is_samplers(key)
            # What is right already stays the same object, which the user's code may hold too.
            if is_set and int(number) in self._attributes and not generators.are_equal(value, now.get(key)):
                attributes = self._attributes[int(number)]
                attributes[name] = unpacked(value, attributes.get(name))

    def only_moved(self, *starts: PassStart) -> list[PassStart]:
        """Without the attributes that reading has left alone. They are settings, which a resume may change."""
        moved = self._counters | {
            key
            for start in starts
            for key, value in start["attributes"].items()
            if (type(value) is not int or _is_samplers(key))
            and not generators.are_equal(value, self._at_first.get(key))
        }
        return [
            {**start, "attributes": {key: value for key, value in start["attributes"].items() if key in moved}}
            for start in starts
        ]

    def completed(self, stored: PassStart, only_samplers: bool) -> PassStart:
        """With the attributes that `only_moved` has left out. Those that it has kept will be kept again."""
        self._counters |= stored["attributes"].keys()
        at_first = {
            key: value for key, value in self._at_first.items() if _is_samplers(key) or not only_samplers
        }
        return {**stored, "attributes": at_first | stored["attributes"]}

    def follow(self, earlier: "LoaderState") -> None:
        """`earlier` has known the same loader for longer."""
        self._at_first, self._orders = earlier._at_first, earlier._orders
        self._identities_at_first = earlier._identities_at_first
        self._counters |= earlier._counters
        self._changed_by_reading |= earlier._changed_by_reading

    def copied_state(self) -> bytes | None:
        """What its `state_dict` gives, in a copy that is quick to take at each step. These bytes stay in memory."""
        try:
            return pickle.dumps(self._loader.data.state_dict()) if self._loader.has_state else None
        except Exception:  # the loader is then resumed as one that has no state
            self._loader.has_state = False
            return None

    def stored_state(self, copy: bytes | None) -> Saved | None:
        with suppress(TypeError):
            if copy is not None:
                return {"workers": self._loader.workers, "state": packed(pickle.loads(copy))}
        return None

    def as_copied(self, stored: Saved | None) -> bytes | None:
        return pickle.dumps(unpacked(stored["state"])) if stored and self.can_load(stored) else None

    def can_load(self, stored: Saved | None) -> bool:
        return stored is not None and self._loader.has_state and stored["workers"] == self._loader.workers

    def load(self, stored: Saved) -> None:
        self.counting(self._loader.data.load_state_dict, unpacked(stored["state"]))

    def lacks(self, stored: Saved | None) -> bool:
        """Whether the user's own `state_dict` tells of more than the counters and orders have brought back."""
        if not (stored and self.can_load(stored) and self._iterated) or self._loader.workers:
            return False
        now, wanted = tree.leaves(self.stored_state(self.copied_state())), tree.leaves(stored)
        return len(now) != len(wanted) or not all(map(np.array_equal, now, wanted))


def _is_samplers(key: str) -> bool:
    return int(key.partition(".")[0]) >= _FIRST_SAMPLER


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_integral(value: Tree) -> bool:
    if type(value) is list:
        return all(map(_is_integral, value))
    is_array = isinstance(value, (np.ndarray, np.generic)) or device_tensors.is_dense(value)
    return type(value) is int or (is_array and str(value.dtype).rpartition(".")[2].startswith("int"))


def _is_lone_list(value: Tree, held: dict[str, Tree]) -> bool:
    """Indices may repeat, where samples are drawn several times. Labels do too, but have inputs of the same length."""
    if isinstance(value, np.memmap) or not (
        isinstance(value, (list, np.ndarray)) or device_tensors.is_dense(value)
    ):
        return False
    length = _length(value)
    is_flat = 1 < length <= _LONGEST_WITH_REPEATS and not _length(value[0]) and _is_integral(value)
    return is_flat and list(map(_length, held.values())).count(length) == 1


def _length(value: Tree) -> int:
    with suppress(Exception):  # any object may be asked
        return len(value)
    return 0


def _has_distinct_numbers(value: Tree) -> bool:
    """It may be cut into batches. Data soon repeats a number, and may be large, so only the start is checked."""
    start = value[:_CHECKED] if type(value) is list else value
    if not _is_integral(start) or isinstance(value, (int, np.memmap)):
        return False
    parts = [
        as_numpy(part.reshape(-1)[:_CHECKED]) if np.ndim(part) else [int(part)] for part in tree.leaves(start)
    ]
    numbers = np.concatenate([[], *parts])
    return 1 < len(numbers) == len(np.unique(numbers))
