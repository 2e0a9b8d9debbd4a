"""Images in one folder for each class."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from polytrain.data.datasets.base import ImageReader
from polytrain.data.formats.sample_tables import require_distinct
from polytrain.data.io.documents import class_name, same_spelling
from polytrain.data.io.images import IMAGE_SUFFIXES
from polytrain.data.listing import duplicates, splits
from polytrain.data.listing.context import DataContext, recipe_context
from polytrain.data.listing.fingerprints import digest
from polytrain.data.listing.folders import find_names, require_folder, subfolders, walk
from polytrain.data.listing.selection import Listed, does_test_validate, hold_out, select
from polytrain.data.listing.splits import split_named_in
from polytrain.data.samples import Sample
from polytrain.errors import PolytrainError, require_choice
from polytrain.storage.contents import is_output
from polytrain.storage.paths import Location

# "train" and "valid" are likely enough as classes.
_NO_CLASSES = ("val", "validation", "test", "testing")
_MOST_PATH_OBJECTS = 50_000


class LabelledImages(ImageReader):
    """What the readers of images with their classes share."""

    labels: Sequence[int | np.ndarray]

    def __getitem__(self, index: int) -> Sample:
        return Sample(self.decode(self.paths[index]), self.labels[index])

    def check(self, index: int) -> np.ndarray:
        """Returns the labels at `index` as an array, without decoding the image. It raises if the file is no image."""
        self.image_size(index)
        return np.ravel(self.labels[index])

    def _label_digest(self, index: int) -> str:
        return digest(str(self.labels[index]))


class ClassFolders(LabelledImages):
    """Reads images from a folder for each class, as a sequence of `Sample`s with a `label`.

    The attribute `classes` holds the names of the classes.

    Args:
        root: A folder that holds `train/CLASS/` and `val/CLASS/`, or only `CLASS/`.
        split: `"train"`, `"val"` or `"test"`.
        classes: The names of the classes, in the order of their labels. By default they are the folders' names,
            sorted.
        val_share: The share of each class that is held out if there is no folder for validation. Which files
            those are does not depend on a run's seed. Files that look the same stay on one side.
        keep_groups: Whether files whose names tell of one patient, video or original are then kept on the same
            side.
    """

    def __init__(
        self,
        root: Location,
        split: str = "train",
        *,
        classes: Sequence[str] | None = None,
        val_share: float = 0.2,
        keep_groups: bool = False,
    ) -> None:
        super().__init__(context := recipe_context())
        require_choice("split", split, splits.NAMES)
        tree = _Tree(root := require_folder(root), classes, context)
        train, val, test = tree.split_folders
        lists = {} if val or test else splits.split_lists(root, context)
        folders = tree.named_subfolders(train) if train else tree.classes_at_the_top()
        self.classes = list(classes or require_distinct(folders, "Join their folders"))
        val = val or (test if does_test_validate(val_share, context) else None)
        self.is_split_made, self.paths, self.labels = not (val or lists), [], []
        context.usage.layout = "a folder for each class"
        context.usage.use("images", [*filter(None, tree.split_folders), *(() if train else folders.values())])
        if split_folder := {"val": val, "test": test}.get(split):
            folders = tree.named_subfolders(split_folder)
        elif split == "test" and not lists:
            return
        names, labels = tree.images(folders, self.classes, split_folder or train or root)
        chosen: Sequence[int] = range(len(names))
        if not (val or split_folder):
            paths = _Paths(root, names)
            groups = list(map(splits.source_of, names)) if keep_groups else names
            if lists:
                chosen, self.is_split_made = _listed_split(
                    paths, labels, groups, lists, split, val_share, context
                )
            else:
                is_held = _made_split(paths, labels, groups, val_share, context)
                chosen = np.flatnonzero(is_held == (split == "val")).tolist()
        paths, self.labels = _Paths(root, [names[at] for at in chosen]), [labels[at] for at in chosen]
        self.paths = paths if len(paths) > _MOST_PATH_OBJECTS else list(paths)


class _Paths(Sequence[Path]):
    """A million `Path`s would take five times the memory of their names."""

    def __init__(self, root: Path, names: list[str]) -> None:
        self._root, self.names = root, names

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> Any:
        found = self.names[index]
        return [self._root / name for name in found] if isinstance(index, slice) else self._root / found


def _listed_split(
    paths: _Paths,
    labels: list[int],
    groups: list[str],
    lists: Mapping[str, Path],
    split: str,
    share: float,
    context: DataContext,
) -> tuple[list[int], bool]:
    known = {_class_and_name(name): at for at, name in enumerate(paths.names)}
    stems = Counter(key.partition("/")[2] for key in known)
    known |= {f"/{stem}": at for key, at in known.items() if stems[stem := key.partition("/")[2]] == 1}
    lines = splits.look_up_lines(lists, known, _class_and_name, context)
    listed = [Listed(paths[at], at, part, groups[at], source) for at, part, source in lines]
    context.usage.leave_out({*paths} - {sample.file for sample in listed}, "no list names them")
    chosen, is_made = select(listed, split, share, context, lambda: [labels[sample.label] for sample in listed])
    return [sample.label for sample in chosen], is_made


def _class_and_name(line: str) -> str:
    """CLASS/NAME, of a path or of a list's line, which may end in the class's number."""
    path = PurePath(re.sub(r"\s+\d+$", "", same_spelling(line)).replace("\\", "/").lower())
    return f"{path.parent.name}/{re.sub(r'[.][a-z][a-z0-9]{1,3}$', '', path.name)}"


def _made_split(
    paths: _Paths, labels: list[int], groups: Sequence[str], share: float, context: DataContext
) -> np.ndarray:
    if share and not context.keep_copies:
        groups = duplicates.joined(groups, labels, paths, context.cache)
    if len(set(groups)) < len(groups):
        return hold_out(groups, labels, share)
    sizes = np.diff(np.flatnonzero(np.diff(labels, prepend=-1, append=-1))).tolist()
    return np.concatenate([np.zeros(0, bool), *(held_out(size, share) for size in sizes)])


def held_out(size: int, share: float) -> np.ndarray:
    """Marks the samples of one class that go to validation. A class of two or more is on both sides."""
    count = min(max(round(size * share), 1), size - 1) if share else 0
    return np.random.default_rng(size).permutation(size) < count


class _Tree:
    """Tells the folders of splits and of classes from the others."""

    def __init__(self, root: Path, classes: Sequence[str] | None, context: DataContext) -> None:
        self._root, self._classes, self._context = root, classes, context
        self._top = self.named_subfolders(self._unwrapped(root))
        found = list(map(self._find_split, splits.NAMES.values()))
        if not any(found):
            # A longer name, such as `seg_train`, counts if another split has one too.
            named = ([name for name in self._top if split_named_in(name) == split] for split in splits.NAMES)
            loose = [self._find_split(names) if len(names) == 1 else None for names in named]
            found = loose if loose[0] and any(loose[1:]) else found
        self.split_folders = [folder and self._unwrapped(folder) for folder in found]

    def named_subfolders(self, folder: Path) -> dict[str, Path]:
        found = (path for path in subfolders(folder, self._context) if not self._is_for_outputs(path))
        return dict(sorted((class_name(path.name), path) for path in found))

    def classes_at_the_top(self) -> dict[str, Path]:
        found = {name: path for name, path in self._top.items() if path not in self.split_folders}
        for name in sorted({name for name in found if name.lower() in _NO_CLASSES} - {*(self._classes or ())}):
            if self._classes is not None:
                self._context.usage.leave_out([found.pop(name)], "data.classes does not name that folder")
            elif len(found) > 2:
                raise PolytrainError(
                    f"{found[name]} may be a class, or images without labels. List the classes with data.classes=[...], "
                    "or move the folder away."
                )
        return found

    def images(self, folders: Mapping[str, Path], classes: list[str], top: Path) -> tuple[list[str], list[int]]:
        """Their paths within the root, and their labels."""
        label_of, names, labels = {name: label for label, name in enumerate(classes)}, [], []
        for name, folder in folders.items():
            prefix, found = folder.relative_to(self._root).as_posix(), find_names(folder, context=self._context)
            if name in label_of:
                names += [f"{prefix}/{image}" for image in found]
                labels += [label_of[name]] * len(found)
            elif found:
                self._context.report_class(folder, classes)
        if not names and not any(map(self._holds_images, folders.values())):
            raise PolytrainError(
                f"{top} holds no images in class folders. Lay the data out as CLASS/IMAGE.jpg, or as "
                "train/CLASS/IMAGE.jpg and val/CLASS/IMAGE.jpg."
            )
        return names, labels

    def _holds_images(self, folder: Path, folders: int | None = None) -> bool:
        found = islice(walk(folder, self._context), folders)
        return any(name.lower().endswith(IMAGE_SUFFIXES) for _, names in found for name in names)

    def _is_for_outputs(self, folder: Path) -> bool:
        """Any other folder without images is a class without samples."""
        below = (Path(parent, name) for parent, names, _ in os.walk(folder) for name in names)
        return not self._holds_images(folder) and (folder.name == "runs" or any(map(is_output, below)))

    def _unwrapped(self, folder: Path) -> Path:
        """An archive often unpacks to one more folder, which is no class."""
        inner = subfolders(folder, self._context)
        if not any(split_named_in(path.name) for path in inner):
            inner = [path for path in inner if path.name.lower() in ("images", "jpegimages")] or inner
        if len(filled := list(islice(filter(self._holds_images, inner), 2))) != 1:
            return folder
        name = (only := filled[0]).name
        is_split = name != folder.name and any(name.lower() in names for names in splits.NAMES.values())
        holds_only_folders = len(subfolders(only, self._context)) > 1 and not self._holds_images(only, 1)
        is_wrapper = holds_only_folders and not is_split and class_name(name) not in (self._classes or ())
        return self._unwrapped(only) if is_wrapper else folder

    def _find_split(self, names: Sequence[str]) -> Path | None:
        folders = {name.lower(): path for name, path in self._top.items()}
        for path in filter(None, (folders.get(name.lower()) for name in names)):
            # A class may be called "train" too, and then holds no folders.
            if not all(map(self._is_for_outputs, subfolders(path, self._context))):
                return path
        return None
