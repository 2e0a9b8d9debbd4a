"""A run's `split.json`, and which of today's samples are the ones that it names."""

import io
import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple, TypedDict

from polytrain.data.io.documents import same_spelling
from polytrain.data.listing.fingerprints import digest

SIDES = ("train", "val")
_SUMMARISED = 16
_SCALARS = ("test_is_apart", "scores_copies", "format", "epoch_length")
_SUFFIX = re.compile(r"\.[a-zA-Z]\w{1,3}$")


class SplitEntry(NamedTuple):
    name: str
    side: str
    content: str | None = None
    """A digest, as `label` is, where that is known."""
    label: str | None = None
    group: str | None = None


class SplitSummary(TypedDict):
    """For an export: the digests of a few training samples, and one of the validation split."""

    train: list[str]
    val: str
    test_is_apart: bool
    is_selected: bool


@dataclass
class SplitRecord:
    entries: Iterable[SplitEntry]
    """Without any, the split is the one that the data gives."""
    absent: Sequence[SplitEntry] = ()
    """Samples that were once in the split. One that comes back takes its old side."""
    epoch_length: int = 0
    test_is_apart: bool = True
    """If not, the test split stands in for a missing validation split."""
    scores_copies: bool = False
    """Whether the run's scores include the copies of training samples among its validation samples."""
    format: str | None = None
    """The one that is read where the run's folder holds several, and `data.format` names none."""
    on_disk: Sequence[str] = ()
    """Validation samples that are known not to be gone, and that the readers must therefore list. It is not saved."""

    def contents(self, side: str) -> set[str | None]:
        return {entry.content for entry in (*self.entries, *self.absent) if entry.side == side} - {None}

    def summary(self, is_selected: bool = False) -> SplitSummary:
        train, val = (
            sorted({entry.content or "" for entry in self.entries if entry.side == side}) for side in SIDES
        )
        some = list(filter(None, train[:_SUMMARISED]))
        return SplitSummary(
            train=some, val=digest(*val), test_is_apart=self.test_is_apart, is_selected=is_selected
        )

    def to_bytes(self) -> bytes:
        """In one pass over the entries, and with no object kept for each."""
        lists = {key: io.BytesIO() for key in (*SIDES, "digests", "absent")}

        def add(key: str, row: object) -> None:
            lists[key].write(b"%b\n%b" % (b"," * bool(lists[key].tell()), json.dumps(row).encode()))

        for entry in self.entries:
            add(entry.side, entry.name)
            add("digests", [entry.name, entry.content, entry.label])
        for entry in self.absent:
            add("absent", entry[:4])
        rest = json.dumps({key: getattr(self, key) for key in _SCALARS}, indent=0)
        parts: list[bytes | memoryview] = [b"{"]
        for key, rows in lists.items():
            parts += [b'\n"%b": [' % key.encode(), rows.getbuffer(), b"\n],"]
        return b"".join([*parts, rest.removeprefix("{").encode(), b"\n"])

    @staticmethod
    def of(saved: dict[str, Any]) -> "SplitRecord":
        digests: dict[str, deque[list[str]]] = defaultdict(deque)
        for name, *pair in saved["digests"]:
            digests[name].append(pair)
        entries = [
            SplitEntry(str(name), side, *(digests[name].popleft() if digests[name] else ()))
            for side in SIDES
            for name in saved[side]
        ]
        absent = [SplitEntry(*row) for row in saved.get("absent", ())]
        return SplitRecord(
            entries, absent, **{key: saved[key] for key in (*_SCALARS, "on_disk") if key in saved}
        )


def match(record: SplitRecord, now: Sequence[SplitEntry]) -> dict[int, int]:
    """For each of `now` that the record knows, its index among the record's entries and then its absent ones.

    Contents count before names, as a file may have taken another's name.
    """
    earlier = [*record.entries, *record.absent]
    found: dict[int, int] = {}

    def pair(key: Callable[[SplitEntry], Hashable], indices: Sequence[int]) -> None:
        taken = set(found.values())
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for index in indices:
            if index not in taken and (value := key(earlier[index])):
                waiting[value].append(index)
        for number, entry in enumerate(now if waiting else ()):
            if number not in found and (queue := waiting.get(key(entry))):
                found[number] = queue.popleft()

    every = range(len(earlier))
    pair(lambda entry: entry.content and (entry.content, entry.name, entry.side), every)
    pair(lambda entry: entry.content and (entry.content, entry.name), every)
    pair(lambda entry: entry.content, every)
    undigested = [index for index in every if earlier[index].content is None]
    named = sorted({*range(len(earlier) - len(record.absent)), *undigested})
    pair(lambda entry: (same_spelling(entry.name), entry.side), named)
    pair(lambda entry: same_spelling(entry.name), named)
    pair(lambda entry: _SUFFIX.sub("", same_spelling(entry.name)), named)
    pair(lambda entry: same_spelling(PurePosixPath(entry.name).name), undigested)
    return found
