"""Images in one folder for each class."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from polytrain.data.io import files, tables
from polytrain.data.listing import account, choices, duplicates, faults, splits
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.fingerprints import Fingerprint, digest, file_digest
from polytrain.data.samples import Sample
from polytrain.errors import PolytrainError
from polytrain.storage.contents import is_output

# "train" and "valid" are likely enough as classes.
_NO_CLASSES = ("val", "validation", "test", "testing")
_MOST_PATH_OBJECTS = 50_000


class LabelledImages(files.ImageReader):
    """What the readers of images with their classes share."""

    paths: Sequence[Path]
    labels: list[Any]
    classes: list[str]
    _groups: Mapping[Path, str | None] = {}

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        return Sample(self._read_image(self.paths[index]), self.labels[index])

    def check(self, index: int) -> np.ndarray:
        """Returns the labels at `index` as an array, without decoding the image. It raises if the file is no image."""
        files.image_size(self.paths[index])
        return np.ravel(self.labels[index])

    def fingerprint(self, index: int) -> Fingerprint:
        """Returns digests of the sample at `index`, by which a run knows it after its file was renamed."""
        path = self.paths[index]
        return Fingerprint(
            file_digest(path), digest(str(self.labels[index])), self._groups.get(path) if self._groups else None
        )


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
        root: str | os.PathLike[str],
        split: str = "train",
        *,
        classes: Sequence[str] | None = None,
        val_share: float = 0.2,
        keep_groups: bool = False,
        context: DataContext | None = None,
    ) -> None:
        splits.require_split(split)
        root = files.require_folder(root)
        top = _subfolders(_unwrapped(root, classes))
        train, val, test = given = [own and _unwrapped(own, classes) for own in _split_folders(top)]
        lists = {} if val or test else splits.split_lists(root)
        own = _subfolders(train) if train else _classes_at_the_top(top, given, classes)
        self.classes = list(classes or tables.require_distinct(own, "Join their folders"))
        stand_in = test if splits.does_test_validate(val_share) else None
        self.is_split_made = not (val or stand_in or lists)
        account.layout("a folder for each class")
        account.use("images", [*filter(None, given), *(() if train else own.values())])
        held_out_folder = {"train": None, "val": val or stand_in, "test": test}[split]
        if held_out_folder:
            own = _subfolders(held_out_folder)
        elif split == "test" and not lists:
            self.paths, self.labels = [], []
            return
        names, self.labels = _by_class(root, own, self.classes)
        if not names and not any(map(files.find_files, own.values())):
            raise PolytrainError(
                f"{held_out_folder or train or root} holds no images in class folders. Lay the data out as "
                "CLASS/IMAGE.jpg, or as train/CLASS/IMAGE.jpg and val/CLASS/IMAGE.jpg."
            )
        if not (val or stand_in or held_out_folder):
            paths = _Paths(root, names)
            if lists:
                chosen, self.is_split_made = _listed_split(
                    paths, self.labels, lists, split, val_share, keep_groups
                )
            else:
                chosen = _made_split(paths, self.labels, split, val_share, keep_groups)
            names, self.labels = [names[at] for at in chosen], [self.labels[at] for at in chosen]
        self.paths = _Paths(root, names) if len(names) > _MOST_PATH_OBJECTS else list(_Paths(root, names))


class _Paths(Sequence[Path]):
    """A million `Path`s would take five times the memory of their names."""

    def __init__(self, root: Path, names: list[str]) -> None:
        self._root, self.names = root, names

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> Any:
        return (
            list(_Paths(self._root, self.names[index]))
            if isinstance(index, slice)
            else self._root / self.names[index]
        )


def _listed_split(
    paths: _Paths, labels: list[int], lists: Mapping[str, Path], split: str, share: float, keep_groups: bool
) -> splits.Choice:
    known = {splits.class_and_name(name): at for at, name in enumerate(paths.names)}
    stems = Counter(own.partition("/")[2] for own in known)
    known |= {f"/{stem}": at for own, at in known.items() if stems[stem := own.partition("/")[2]] == 1}
    numbers, parts = zip(*splits.listed(lists, known, splits.class_and_name) or [(0, "train")], strict=True)
    account.leave_out((paths[at] for at in {*range(len(paths))} - {*numbers}), "no list names them")
    mentions = splits.Mentions([paths[at] for at in numbers], [lists[part] for part in parts])
    groups = [splits.source_of(paths.names[at]) if keep_groups else paths.names[at] for at in numbers]
    chosen, is_made = splits.pick(parts, groups, [labels[at] for at in numbers], split, share, mentions)
    return splits.Choice([numbers[at] for at in chosen], is_made)


def _made_split(paths: _Paths, labels: list[int], split: str, share: float, keep_groups: bool) -> list[int]:
    groups: Sequence[str] = list(map(splits.source_of, paths.names)) if keep_groups else paths.names
    if share and not choices.current().keeps_repeats:
        groups = duplicates.joined(groups, labels, paths)
    if len(set(groups)) < len(groups):
        return splits.pick([None] * len(paths), groups, labels, split, share).indices
    sizes = np.diff(np.flatnonzero(np.diff(labels, prepend=-1, append=-1))).tolist()
    is_held = np.concatenate([np.zeros(0, bool), *(held_out(size, share) for size in sizes)])
    return np.flatnonzero(is_held == (split == "val")).tolist()


def held_out(size: int, share: float) -> np.ndarray:
    """Marks the samples of one class that go to validation. A class of two or more is on both sides."""
    count = min(max(round(size * share), 1), size - 1) if share else 0
    return np.random.default_rng(size).permutation(size) < count


def _subfolders(folder: Path) -> dict[str, Path]:
    found = (path for path in files.subfolders(folder) if not _is_for_outputs(path))
    return dict(sorted((files.class_name(path.name), path) for path in found))


def _is_for_outputs(folder: Path) -> bool:
    """Any other folder without images is a class without samples."""
    if any(files.find_names(folder, first_only=True)):
        return False
    return folder.name == "runs" or any(is_output(path) for path in _folders_below(folder))


def _folders_below(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, names, _ in os.walk(folder) for name in names)


def _unwrapped(folder: Path, classes: Sequence[str] | None) -> Path:
    """An archive often unpacks to one more folder, which is no class."""
    if choices.current().keeps_repeats:
        return folder
    inner = files.subfolders(folder)
    named = [own for own in inner if own.name.lower() in ("images", "jpegimages")]
    if named and not any(splits.split_named_in(Path(own.name)) for own in inner):
        inner = named
    filled = list(islice((own for own in inner if files.find_names(own, first_only=True)), 2))
    if (
        len(filled) != 1
        or files.class_name(filled[0].name) in (classes or ())
        or not _holds_only_folders(filled[0])
    ):
        return folder
    is_split = filled[0].name != folder.name and any(
        filled[0].name.lower() in own for own in splits.NAMES.values()
    )
    return folder if is_split else _unwrapped(filled[0], classes)


def _holds_only_folders(folder: Path) -> bool:
    _, names = next(files.walk(folder))
    return len(files.subfolders(folder)) > 1 and not any(
        own.lower().endswith(files.IMAGE_SUFFIXES) for own in names
    )


def _split_folders(top: Mapping[str, Path]) -> list[Path | None]:
    """A longer name, such as `seg_train`, counts if another split has one too."""
    found = [_find_split(top, names) for names in splits.NAMES.values()]
    if any(found) or choices.current().keeps_repeats:
        return found
    named = {
        split: [name for name in top if splits.split_named_in(Path(name)) == split] for split in splits.NAMES
    }
    loose = [_find_split(top, tuple(map(str.lower, own))) if len(own) == 1 else None for own in named.values()]
    return loose if loose[0] and any(loose[1:]) else found


def _find_split(top: Mapping[str, Path], names: tuple[str, ...]) -> Path | None:
    folders = {name.lower(): path for name, path in top.items()}
    # A class may be called "train" too, and then holds no folders.
    found = (folders[name] for name in names if name in folders)
    return next(
        (path for path in found if any(not _is_for_outputs(own) for own in files.subfolders(path))), None
    )


def _classes_at_the_top(
    top: Mapping[str, Path], given: Sequence[Path | None], classes: Sequence[str] | None
) -> dict[str, Path]:
    if choices.current().keeps_repeats:
        return dict(top)
    found = {name: path for name, path in top.items() if path not in given}
    for name in [name for name in found if name.lower() in _NO_CLASSES and name not in (classes or ())]:
        if classes is None and len(found) > 2:
            raise PolytrainError(
                f"{found[name]} may be a class, or images without labels. List the classes with data.classes=[...], or "
                "move the folder away."
            )
        if classes is not None:
            account.leave_out([found.pop(name)], "data.classes does not name that folder")
    return found


def _by_class(root: Path, folders: Mapping[str, Path], classes: Sequence[str]) -> tuple[list[str], list[int]]:
    """The images' paths within `root`, and their labels."""
    label_of, names, labels = {name: label for label, name in enumerate(classes)}, [], []
    for name, folder in folders.items():
        prefix = f"{folder.relative_to(root).as_posix()}/"
        found = [prefix + own for own in files.find_names(folder)]
        if name in label_of:
            names += found
            labels += [label_of[name]] * len(found)
        elif found:
            faults.report_class(folder, classes)
    return names, labels
