"""A run's `split.json`, and which of today's samples are the ones that it names."""

import io
import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from polytrain.data.io.files import same_spelling
from polytrain.data.listing.fingerprints import digest
from polytrain.errors import PolytrainError
from polytrain.storage.paths import AnyPath

SIDES = ("train", "val")
_SUMMARISED = 16
_SUFFIX = re.compile(r"\.[a-zA-Z]\w{1,3}$")


class Entry(NamedTuple):
    name: str
    side: str
    content: str | None = None
    """A digest, as `label` is. Runs of 0.1.0 recorded neither."""
    label: str | None = None
    group: str | None = None


@dataclass
class SplitRecord:
    entries: list[Entry]
    absent: list[Entry] = field(default_factory=list)
    """Samples that were once in the split. One that comes back takes its old side."""
    epoch_length: int = 0
    is_test_apart: bool = True
    """Before version 0.3.0, a test split stood in for a missing validation split."""

    def summary(self) -> dict[str, Any]:
        """For an export: a digest of the validation split, and those of a few training samples."""
        train, val = (
            sorted({entry.content or "" for entry in self.entries if entry.side == side}) for side in SIDES
        )
        return {
            "train": list(filter(None, train[:_SUMMARISED])),
            "val": digest(*val),
            "test_is_apart": self.is_test_apart,
        }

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
        parts = [
            part
            for key, own in lists.items()
            for part in (b'"%b": [' % key.encode(), own.getbuffer(), b"\n],\n")
        ]
        apart = b'"test_is_apart": true,\n' * self.is_test_apart
        return b"".join([b"{\n", *parts, apart, b'"epoch_length": %d\n}\n' % self.epoch_length])

    @staticmethod
    def read(file: AnyPath) -> "SplitRecord":
        try:
            saved = json.loads(file.read())
            digests: dict[str, deque[list[str]]] = defaultdict(deque)
            for name, *own in saved.get("digests", ()):
                digests[name].append(own)
            entries = [
                Entry(str(name), side, *(digests[name].popleft() if digests[name] else ()))
                for side in SIDES
                for name in saved[side]
            ]
            absent = [Entry(*row) for row in saved.get("absent", ())]
            length = int(saved.get("epoch_length", len(saved["train"])))
            return SplitRecord(entries, absent, length, bool(saved.get("test_is_apart")))
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            raise PolytrainError(
                f"{file} is damaged, so the run's split is not known. Restore it. Only if no file of the data has "
                "changed since the run began can it be deleted, and the split be made again."
            ) from None


def match(record: SplitRecord, now: Sequence[Entry]) -> dict[int, int]:
    """For each of `now` that the record knows, its index among the record's entries and then its absent ones.

    Contents count before names, as a file may have taken another's name.
    """
    earlier = [*record.entries, *record.absent]
    found: dict[int, int] = {}

    def pair(key: Callable[[Entry], Hashable], indices: Sequence[int]) -> None:
        taken = set(found.values())
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for index in indices:
            if index not in taken and (own := key(earlier[index])):
                waiting[own].append(index)
        for number, entry in enumerate(now if waiting else ()):
            if number not in found and (queue := waiting.get(key(entry))):
                found[number] = queue.popleft()

    every = range(len(earlier))
    pair(lambda entry: entry.content and (entry.content, entry.name, entry.side), every)
    pair(lambda entry: entry.content and (entry.content, entry.name), every)
    pair(lambda entry: entry.content, every)
    undigested = [index for index in every if earlier[index].content is None]
    named = sorted({*range(len(record.entries)), *undigested})
    pair(lambda entry: (same_spelling(entry.name), entry.side), named)
    pair(lambda entry: same_spelling(entry.name), named)
    pair(lambda entry: _SUFFIX.sub("", same_spelling(entry.name)), named)
    pair(lambda entry: same_spelling(PurePosixPath(entry.name).name), undigested)
    return found
