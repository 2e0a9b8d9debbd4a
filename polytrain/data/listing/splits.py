"""Tells which split a file belongs to, by its name or by lists."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath

from polytrain.data.io.documents import DataFile, read_lines
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.folders import subfolders

NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_WORDS = {word: split for split, words in NAMES.items() for word in words}
_SOURCE = re.compile(
    r"(?i)(.+_g\d+)_c\d+|((?:sub|patient|pat|case|subject)[-_]?[a-z]?\d+)|(.+)\.rf\.\w+"
    r"|(brats-[a-z]+-\d+)-\d+|(tcga[-_]\w\w[-_][a-z0-9]{4})"
)


def split_named_in(path: object) -> str | None:
    """One of `NAMES`, by a word in the path, as in `valid/a.json` or `instances_val2017.json`."""
    return next((_WORDS[word] for word in re.findall("[a-z]+", str(path).lower()) if word in _WORDS), None)


def source_of(name: str) -> str:
    """What a file was cut from, by its name: a UCF101 video, a patient, or a Roboflow original."""
    found = _SOURCE.match(PurePath(name).name)
    return next(part for part in found.groups() if part) if found else name


def has_both_sides(splits: Sequence[str | None]) -> bool:
    return len({split in (None, "train") for split in splits}) == 2


def lists_in(root: Path) -> dict[str, Path]:
    """Text files such as `train.txt` and `valid.txt`, by their split."""
    found = (path for path in sorted(root.glob("*.[tT][xX][tT]")) if path.stem.lower() in _WORDS)
    return {_WORDS[path.stem.lower()]: path for path in found}


def split_lists(root: Path, context: DataContext) -> dict[str, Path]:
    """Lists of both sides of a split, in `root` or in a folder just below it."""
    found = map(lists_in, (root, *subfolders(root, context)))
    return next((lists for lists in found if "train" in lists and len(lists) > 1), {})


def stem_of_line(line: str) -> str:
    return PurePath(line.replace("\\", "/")).stem


def look_up_lines(
    lists: Mapping[str, DataFile], known: Mapping[str, int], key: Callable[[str], str], context: DataContext
) -> Iterator[tuple[int, str, DataFile]]:
    """The sample, the split and the list of each line. `key` gives the name that a line may be `known` by."""
    context.usage.use("split", lists.values())
    for split, path in lists.items():
        for line in read_lines(path):
            if (number := known.get(line, known.get(key(line)))) is not None:
                yield number, split, path
            else:
                context.report_missing(f"{path} names {line!r:.200}, but there is no such file. Take it out.")
