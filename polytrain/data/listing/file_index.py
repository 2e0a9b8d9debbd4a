"""Finds files by the names that lists and annotations give them."""

from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path, PurePosixPath

from polytrain.data.io.documents import same_spelling
from polytrain.data.listing.context import DataContext, MissingFile
from polytrain.data.listing.folders import find_files
from polytrain.errors import PolytrainError


class FileIndex:
    """Of `paths`, or else of the images below `folder`."""

    def __init__(self, folder: Path, context: DataContext, paths: list[Path] | None = None) -> None:
        self.folder = folder
        self.paths = find_files(folder, context=context, with_copies=True) if paths is None else paths
        self._by_stem: dict[str, list[Path]] = {}
        self._known: set[Path] = set()
        self.add(self.paths)

    def add(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path not in self._known:
                self._known.add(path)
                self._by_stem.setdefault(same_spelling(path.stem), []).append(path)

    def find(self, name: str, named_in: Path) -> Path:
        """`name` may lack its suffix or have another, and its folders may be another machine's."""
        given = PurePosixPath(same_spelling(name.replace("\\", "/")))
        # Thousands of folders may each hold a file of this name.
        is_exact = len(given.parts) > 1 and self.folder / given in self._known
        if is_exact and named_in.parent / given not in self._known:
            return self.folder / given
        if not (found := self._by_stem.get(given.name) or self._by_stem.get(given.stem)):
            raise MissingFile(
                f"{named_in} names {given.stem if given.suffix == '.xml' else name!r}, but {self.folder} has no such "
                "file. Add the file, take the entry out, or say where images are with data.images=DIR."
            )

        def likeness(path: Path) -> tuple[int, bool, int, bool]:
            folders = _common_start(path.parts[-2::-1], given.parts[-2::-1])
            nearness = _common_start(path.parts, named_in.parts)
            # As val2017/ is in instances_val2017.json, or labels/val/ for images/val/.
            nearness += path.parent.name.lower() in f"{named_in.parent.name}/{named_in.name}".lower()
            return folders, path.name == given.name, nearness, "images" in path.parent.name.lower()

        *others, best = sorted(found, key=likeness) if len(found) > 1 else found
        if others and likeness(others[-1]) == likeness(best):
            raise PolytrainError(f"{named_in} names {name!r}, which may be {best} or {others[-1]}. Rename one.")
        return best


def _common_start(a: tuple[str, ...], b: tuple[str, ...]) -> int:
    return len(list(takewhile(bool, map(str.__eq__, a, b))))
