"""Images in one folder for each class."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from polytrain.data import files, splits
from polytrain.data.samples import Sample
from polytrain.errors import PolytrainError, listing

_SPLIT_FOLDERS = {"train": ("train", "training"), "val": ("val", "valid", "validation", "test")}


class LabelledImages:
    paths: list[Path]
    labels: list[int]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Sample:
        return Sample(files.read_image(self.paths[index]), self.labels[index])

    def check(self, index: int) -> np.ndarray:
        """Raise for a file that is not an image, and give the sample's label as a list of one."""
        files.image_size(self.paths[index])
        return np.array([self.labels[index]])


class ClassFolders(LabelledImages):
    """`root/train/CLASS/` and `root/val/CLASS/`, or `root/CLASS/`.

    With no folder for validation, `val_share` of each class is held out. Which files those are depends on their
    names alone, and not on a run's seed. Classes are in the order of their names, unless `classes` gives one.
    With `keep_groups`, files whose names tell of one patient, video or original stay on one side.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        split: str = "train",
        *,
        classes: Sequence[str] | None = None,
        val_share: float = 0.2,
        keep_groups: bool = False,
    ) -> None:
        splits.require_split(split)
        root = files.require_folder(root)
        train, val = (_find_split(root, names) for names in _SPLIT_FOLDERS.values())
        folder = (val if split == "val" else None) or train or root
        by_class = _by_class(folder)
        self.classes = list(classes or (_subfolders(train) if train else by_class))
        if unknown := [name for name in by_class if name not in self.classes]:
            raise PolytrainError(
                f"{folder / unknown[0]} is not one of the classes ({listing(self.classes)}). Rename or remove it."
            )
        self.paths, self.labels, self.is_split_made = [], [], val is None
        every = [(path, name) for name, paths in by_class.items() for path in paths]
        groups = [splits.source_of(path.relative_to(root).as_posix()) for path, _ in every if keep_groups]
        if val is None and len(set(groups)) < len(groups):
            chosen = splits.pick(
                [None] * len(every), groups, [name for _, name in every], split, val_share
            ).indices
            self.paths, self.labels = (
                [every[own][0] for own in chosen],
                [self.classes.index(every[own][1]) for own in chosen],
            )
            return
        for name, paths in by_class.items():
            if val is None:
                is_held = held_out(len(paths), val_share)
                paths = [path for path, held in zip(paths, is_held, strict=True) if held == (split == "val")]
            self.paths += paths
            self.labels += [self.classes.index(name)] * len(paths)


def held_out(size: int, share: float) -> np.ndarray:
    """Marks the samples of one class that go to validation. A class of two or more is on both sides."""
    count = min(max(round(size * share), 1), size - 1) if share else 0
    return np.random.default_rng(size).permutation(size) < count


def _subfolders(folder: Path) -> dict[str, Path]:
    found = (path for path in folder.iterdir() if path.is_dir() and not files.is_hidden(path.name))
    return dict(sorted((files.same_spelling(path.name), path) for path in found))


def _find_split(root: Path, names: tuple[str, ...]) -> Path | None:
    folders = {name.lower(): path for name, path in _subfolders(root).items()}
    # A class may be called "train" too, and then holds no folders.
    return next((folders[name] for name in names if name in folders and _subfolders(folders[name])), None)


def _by_class(folder: Path) -> dict[str, list[Path]]:
    found = {name: files.find_files(path) for name, path in _subfolders(folder).items()}
    if not any(found.values()):
        raise PolytrainError(
            f"{folder} holds no images in class folders. Lay the data out as CLASS/IMAGE.jpg, or as "
            "train/CLASS/IMAGE.jpg and val/CLASS/IMAGE.jpg."
        )
    return found
