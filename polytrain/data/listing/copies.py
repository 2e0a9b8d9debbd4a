"""Tells the copies and backups that a file manager or a careful person leaves beside the data."""

import filecmp
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

_MARK = re.compile(
    r"(?:[-_. ]+(?:copy|kopie|copie|copia|копия|副本|old|backup|bak|orig)(?: ?\(?\d+\)?)?| ?\(\d+\))+$|^copy of ",
    re.IGNORECASE,
)
_BARE = ("backup", "backups", "copy", "old")
_STRUCTURE = re.compile(
    r"(train|training|val|valid|validation|test|images|labels|masks|annotations|jpegimages|segmentationclass)(tr|ts)?",
    re.IGNORECASE,
)


def original_of(folder: str, name: str, siblings: Collection[str]) -> str | None:
    """The name of the file beside it of which this is an unchanged copy, by its name and its content."""
    stem, dot, suffix = re.fullmatch(r"(.*?)(?:(\.)((?:nii\.)?\w+))?", name, re.DOTALL).groups("")  # type: ignore[union-attr]
    plain = _MARK.sub("", stem) + dot + suffix
    return (
        plain
        if plain != name and plain in siblings and _is_same(Path(folder, name), Path(folder, plain))
        else None
    )


def is_copied_folder(folder: Path) -> bool:
    """A class may be called `man_old`, so only a folder of the layout itself is judged by its name alone."""
    plain = "" if folder.name.lower() in _BARE else _MARK.sub("", folder.name)
    if plain == folder.name or not (original := folder.parent / plain).is_dir():
        return False
    if _STRUCTURE.fullmatch(plain):
        return True
    found = [
        Path(parent, name) for parent, _, names in os.walk(folder) for name in names if not name.startswith(".")
    ]
    # One of the two may have been worked on since.
    return 2 * sum(_is_same(path, original / path.relative_to(folder)) for path in found) > len(found)


def _is_same(a: Path, b: Path) -> bool:
    with suppress(OSError):
        return filecmp.cmp(a, b, shallow=False)
    return False
