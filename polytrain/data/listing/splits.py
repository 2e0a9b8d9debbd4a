"""Tells which split a file belongs to, and makes a split where the data has none."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from polytrain.data.io.files import read_lines, same_spelling, subfolders
from polytrain.data.listing import account, choices, duplicates, faults
from polytrain.errors import PolytrainError, listing, warn
from polytrain.storage.paths import AnyPath

NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_WORDS = {word: split for split, words in NAMES.items() for word in words}
_SOURCE = re.compile(
    r"(.+_g\d+)_c\d+|((?:sub|patient|pat|case|subject)[-_]?[a-z]?\d+)|(.+)\.rf\.\w+"
    r"|(brats-[a-z]+-\d+)-\d+|(tcga[-_]\w\w[-_][a-z0-9]{4})",
    re.IGNORECASE,
)


def require_split(split: str) -> None:
    if split not in ("train", "val", "test"):
        raise PolytrainError(f'The split is {split!r}. Choose "train", "val" or "test".')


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


class Mentions(NamedTuple):
    """For each of the samples that lists and annotations name, by which those that are named twice are found."""

    paths: Sequence[Path | AnyPath]
    sources: Sequence[object]
    label: Callable[[int], Any] = bool


def does_test_validate(share: float) -> bool:
    """Whether the test split stands in for a missing validation split: only where nothing may be held out."""
    return not share or choices.current().test_validates


def pick(
    parts: Sequence[str | None],
    groups: Sequence[str],
    strata: Sequence[Hashable],
    split: str,
    share: float,
    mentions: Mentions | None = None,
    *,
    test_validates: bool | None = None,
) -> Choice:
    """The samples of `split`, where `parts` is the split that the files give each sample, if any.

    Without both sides, `share` is held out of the training samples, or else of all that is there.
    """
    require_split(split)
    if choices.current().keeps_repeats:
        mentions = None
    counted = range(len(parts)) if mentions is None else _once_each(parts, mentions)
    train, val, test = (
        [at for at in counted if (parts[at] or "train") == name] for name in ("train", "val", "test")
    )
    if test_validates is None:
        test_validates = does_test_validate(share)
    if train and (val or (test and test_validates)):
        return Choice({"train": train, "val": val or test, "test": test}[split], False)
    pool = train or val or test
    if split == "test":
        return Choice([] if pool is test else test, False)
    sources: Sequence[str] = [groups[at] for at in pool]
    strata = [strata[at] for at in pool]
    if mentions is not None and 0 < share < 1:
        sources = duplicates.joined(sources, strata, [mentions.paths[at] for at in pool])
    is_held = hold_out(sources, strata, share)
    return Choice([at for at, held in zip(pool, is_held, strict=True) if held == (split == "val")], True)


def _once_each(parts: Sequence[str | None], mentions: Mentions) -> list[int]:
    """Validation counts before the test, that before training, and all before a list that names no split."""
    paths, sources, label = mentions
    firsts: dict[object, int] = {}
    repeated: list[int] = []
    held: list[int] = []
    for at in sorted(range(len(parts)), key=lambda at: ("val", "test", "train", None).index(parts[at])):
        if (first := firsts.setdefault(paths[at], at)) == at:
            continue
        is_leak = parts[at] == "train" != parts[first]
        # Plain lists are called by their split. Of two files of labels, either may be a stray.
        if is_leak and sources[first] != sources[at] and not str(sources[first]).endswith(".txt"):
            cause = (
                f"is in the train split by {sources[at]}, and in the {parts[first]} split by {sources[first]}"
            )
        elif label(first) != label(at):
            cause = f"has other labels in {sources[first]} than in {sources[at]}"
        else:
            (held if is_leak else repeated).append(at)
            continue
        way_out = "Take it out of one, or name the files that count with data.labels=[...]."
        faults.report(PolytrainError(f"{paths[at]} {cause}. {way_out}"))
    if held and all(parts[at] != "train" for at in firsts.values()):
        faults.report(
            PolytrainError(
                f"Every training sample, such as {paths[held[0]]}, is in another split too. Mend the lists."
            )
        )
    warn_of_held_out([paths[at] for at in held])
    if repeated:
        warn(
            f"{len(repeated)} samples are named twice, and count once, such as "
            f"{paths[repeated[0]]} in {sources[repeated[0]]}."
        )
    counted = sorted(firsts.values())
    if "train" in parts and len(set(parts) - {None}) > 1:
        account.leave_out((paths[at] for at in counted if parts[at] is None), "no split takes them")
        return [at for at in counted if parts[at] is not None]
    return counted


def warn_of_held_out(paths: Sequence[object]) -> None:
    if paths:
        warn(
            f"Samples that are listed for validation or the test too are left out of training: {len(paths)} "
            f"({listing(map(str, paths), 3)})."
        )


def lists_in(root: Path) -> dict[str, Path]:
    """Text files such as `train.txt` and `valid.txt`, by their split."""
    found = (path for path in sorted(root.glob("*.[tT][xX][tT]")) if path.stem.lower() in _WORDS)
    return {_WORDS[path.stem.lower()]: path for path in found}


def split_lists(root: Path) -> dict[str, Path]:
    """Lists of both sides of a split, in `root` or in a folder just below it."""
    if choices.current().keeps_repeats:
        return {}
    found = (lists_in(folder) for folder in (root, *subfolders(root)))
    return next((own for own in found if "train" in own and len(own) > 1), {})


def class_and_name(line: str) -> str:
    """CLASS/NAME, of a path or of a list's line, which may end in the class's number."""
    path = PurePath(re.sub(r"\s+\d+$", "", same_spelling(line)).replace("\\", "/").lower())
    return f"{path.parent.name}/{re.sub(r'[.][a-z][a-z0-9]{1,3}$', '', path.name)}"


def stem_of_line(line: str) -> str:
    return PurePath(line.replace("\\", "/")).stem


def listed(
    lists: Mapping[str, Path | AnyPath], known: Mapping[str, int], key: Callable[[str], str]
) -> list[tuple[int, str]]:
    """The sample and the split of each line of the lists. `key` gives the name that a line may be `known` by."""
    found = []
    account.use("split", lists.values())
    for split, path in lists.items():
        for line in read_lines(path):
            if (number := known.get(line, known.get(key(line)))) is None:
                faults.report(
                    faults.MissingFile(
                        f"{path} names {line!r:.200}, but there is no such file. Add it, or take the line out."
                    )
                )
            else:
                found.append((number, split))
    return found


def source_of(name: str) -> str:
    """What a file was cut from, by its name: a UCF101 video, a patient, or a Roboflow original."""
    found = _SOURCE.match(PurePath(name).name)
    return next(part for part in found.groups() if part) if found else name
