"""Tells which split a file belongs to, and makes a split where the data has none."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np

from polytrain.data import faults
from polytrain.data.files import read_lines
from polytrain.errors import PolytrainError
from polytrain.runs.places import Place

_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
}


def require_split(split: str) -> None:
    if split not in ("train", "val"):
        raise PolytrainError(f'The split is {split!r}. Choose "train" or "val".')


def split_named_in(path: PurePath) -> str | None:
    """ "train", "val" or "test", by a word in the path, as in `valid/a.json` or `instances_val2017.json`."""
    return next(
        (_WORDS[word] for word in re.findall("[a-z]+", path.as_posix().lower()) if word in _WORDS), None
    )


def hold_out(groups: Sequence[str], strata: Sequence[Hashable], share: float) -> np.ndarray:
    """Marks about `share` of each stratum's samples for validation, and keeps each group on one side.

    The choice follows from the groups' names alone. A stratum of two groups or more is on both sides.
    """
    sizes, members = Counter(groups), defaultdict(list)
    for group, stratum in dict(zip(groups, strata, strict=True)).items():
        members[stratum].append(group)
    if all(len(own) == 1 for own in members.values()):
        members = defaultdict(list, {None: list(sizes)})
    held = set()
    for own in members.values():
        wanted, taken = share * sum(sizes[group] for group in own), 0
        for group in sorted(own, key=_lot)[share < 1 :]:
            if share and (not taken or taken + sizes[group] / 2 <= wanted):
                held.add(group)
                taken += sizes[group]
    return np.array([group in held for group in groups], bool)


def _lot(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="replace")).digest()


def rarest_labels(labels: Sequence[np.ndarray]) -> list[int]:
    """A stratum for samples with several labels each: the one that fewest samples have, or -1."""
    sets = [set(own.tolist()) for own in labels]
    counts = Counter(label for own in sets for label in own)
    return [min(own, key=lambda label: (counts[label], label), default=-1) for own in sets]


class Choice(NamedTuple):
    indices: list[int]
    is_made: bool
    """Whether the files had no split of their own."""


def is_made(parts: Sequence[str | None]) -> bool:
    return len({part in (None, "train") for part in parts}) < 2


def pick(
    parts: Sequence[str | None], groups: Sequence[str], strata: Sequence[Hashable], split: str, share: float
) -> Choice:
    """The samples of `split`, where `parts` is the split that the files give each sample, if any.

    Test samples validate where there are no others. Without both sides, `share` is held out of all that is there.
    """
    require_split(split)
    train, val, test = (
        [index for index, part in enumerate(parts) if (part or "train") == name]
        for name in ("train", "val", "test")
    )
    if not is_made(parts):
        return Choice(train if split == "train" else val or test, False)
    pool = train or val or test
    is_held = hold_out([groups[index] for index in pool], [strata[index] for index in pool], share)
    return Choice([index for index, held in zip(pool, is_held, strict=True) if held == (split == "val")], True)


def lists_in(root: Path) -> dict[str, Path]:
    """Text files such as `train.txt` and `valid.txt`, by their split."""
    found = (path for path in sorted(root.glob("*.[tT][xX][tT]")) if path.stem.lower() in _WORDS)
    return {_WORDS[path.stem.lower()]: path for path in found}


def stem_of_line(line: str) -> str:
    return PurePath(line.replace("\\", "/")).stem


def listed(
    lists: Mapping[str, Path | Place], known: Mapping[str, int], key: Callable[[str], str]
) -> list[tuple[int, str]]:
    """The sample and the split of each line of the lists. `key` gives the name that a line may be `known` by."""
    found = []
    for split, path in lists.items():
        for line in read_lines(path):
            if (number := known.get(line, known.get(key(line)))) is None:
                faults.report(
                    PolytrainError(
                        f"{path} names {line!r:.200}, but there is no such file. Add it, or take the line out."
                    )
                )
            else:
                found.append((number, split))
    return found


def source_of(name: str) -> str:
    """What a file was cut from, by its name: a UCF101 video, a BIDS or Decathlon subject, or a Roboflow original."""
    stem = PurePath(name).name
    found = re.match(
        r"(.+_g\d+)_c\d+|((?:sub|patient|pat|case|subject)[-_]?[a-z]?\d+)|(.+)\.rf\.\w+", stem, re.I
    )
    return next(part for part in found.groups() if part) if found else name
