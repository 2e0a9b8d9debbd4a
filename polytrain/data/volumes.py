"""Volumes with their masks, from NIfTI or TFRecord files, on a disk or an object store."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from polytrain.data import documents, files, nifti, splits, tfrecords
from polytrain.data.pairing import pair_up, stem_of
from polytrain.data.samples import Sample
from polytrain.errors import DamagedFile, PolytrainError, listing
from polytrain.labels import describe_classes, find_bad_label, remapped
from polytrain.runs.places import Place

_MOST_CLASSES = 255


@dataclass(frozen=True)
class Preparation:
    """What is done to a volume once. Each channel is standardised, or with `window` that range becomes -1 to 1."""

    window: tuple[float, float] | None = None
    spacing: Sequence[float] | None = None
    binary: bool = False
    remap: Mapping[int, int] = field(default_factory=dict)

    def __call__(self, image: np.ndarray, mask: np.ndarray | None, spacing: np.ndarray | None) -> Sample:
        if self.window is None:
            moments = {"axis": (0, 1, 2), "dtype": np.float64}
            middle, spread = image.mean(**moments), image.std(**moments)  # type: ignore[call-overload]
        else:
            image, middle, spread = image.clip(*self.window), np.mean(self.window), np.ptp(self.window) / 2
        image = (image - np.float32(middle)) / np.where(spread > 0, spread, 1).astype(np.float32)
        if self.binary and mask is not None:
            mask = (mask > 0).astype(np.uint8)
        if self.spacing is not None:
            if spacing is None:
                raise PolytrainError("TFRecords hold no voxel spacing to resample from. Set data.spacing=null.")
            sides = np.maximum(1, np.round(image.shape[:3] * spacing / self.spacing)).astype(int)
            image = resampled(image, sides)
            mask = None if mask is None else resampled(mask[..., None], sides, order=0)[..., 0]
        return Sample(image, mask=mask)


def resampled(voxels: np.ndarray, sides: Sequence[int], order: int = 1) -> np.ndarray:
    if tuple(sides) == voxels.shape[:3]:
        return voxels
    from scipy.ndimage import zoom

    factors = np.divide(sides, voxels.shape[:3])
    channels = np.moveaxis(voxels, -1, 0)
    return np.stack([zoom(own, factors, order=order, mode="nearest", grid_mode=True) for own in channels], -1)


class _Scan(NamedTuple):
    images: list[Place]
    file: Place

    def read(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        first, *others, mask = volumes = [nifti.read_volume(file) for file in (*self.images, self.file)]
        for volume, file in zip([*others, mask], [*self.images[1:], self.file], strict=True):
            nifti.require_same_grid(first, volume, (self.images[0], file))
        if mask.voxels.shape[-1] > 1:
            raise PolytrainError(
                f"{self.file} has {mask.voxels.shape[-1]} channels. Save one of class indices."
            )
        image = np.concatenate([volume.voxels for volume in volumes[:-1]], -1)
        # Tools that scale their values store a label 1 as 0.99999.
        return image, mask.voxels[..., 0].round(2), first.spacing

    def count_classes(self, remap: Mapping[int, int]) -> int:
        return int(remapped(nifti.read_volume(self.file).voxels.round(), remap).max()) + 1


class _Record(NamedTuple):
    file: Place
    start: int

    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        example: dict = dict(tfrecords.read_example(self.file, self.start))
        try:
            sides = [example[key] for key in ("height", "width", "depth")]
            image = np.frombuffer(example["image_raw"], "<f4").reshape(*sides, 1)
            return image, np.frombuffer(example["label_raw"], "<i2").reshape(*sides, example["num_channels"])
        except (KeyError, ValueError, TypeError) as error:
            cause = (
                f"has no {error}" if isinstance(error, KeyError) else "holds arrays that do not have its sizes"
            )
            raise PolytrainError(f"A record of {self.file} {cause}. Write it as docs/data.md says.") from None

    def read(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        image, flags = self._arrays()
        return (
            np.nan_to_num(image, posinf=0, neginf=0),
            flags.argmax(-1) if flags.shape[-1] > 1 else flags[..., 0],
            None,
        )

    def count_classes(self, remap: Mapping[int, int]) -> int:
        return int(remapped(np.arange(max(self._arrays()[1].shape[-1], 2)), remap).max()) + 1


class Volumes:
    """One split of NIfTI images and labels, or of TFRecords in `train_3d/` and `valid_3d/`.

    Classes are those of `dataset.json` or `class_names.txt`, else `classes`, else numbers. Prepared volumes are kept
    in memory, up to `cache_bytes`.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        split: str = "train",
        *,
        classes: Sequence[str] | None = None,
        preparation: Preparation | None = None,
        val_share: float = 0.2,
        cache_bytes: float = 2**31,
    ) -> None:
        place = Place.of(root)
        if place.is_local:
            files.require_folder(root)
        paths = [path for path in place.files() if not any(map(files.is_hidden, path.split("/")))]
        entries, names, parts = _records(place, paths) or _scans(place, paths)
        groups = [splits.source_of(name) for name in names]
        chosen, self.is_split_made = splits.pick(parts, groups, [0] * len(names), split, val_share)
        self.entries, self.names = [entries[index] for index in chosen], [names[index] for index in chosen]
        self.preparation = preparation or Preparation()
        remap = self.preparation.remap
        named = None if remap and classes else _class_names(place, paths)
        self._label_count = len(named) if named else _MOST_CLASSES
        self.classes = (
            ["background", "foreground"]
            if self.preparation.binary
            else named or list(classes or _numbers(entries, remap))
        )
        if classes is not None and self.classes != list(classes):
            raise PolytrainError(
                f"{place} has the classes {listing(self.classes)}, but the run's are {listing(classes)}. Use data with "
                "the same classes, or for a new run set data.classes=null."
            )
        self._cache: dict[int, Sample] = {}
        self._room = cache_bytes

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Sample:
        if index in self._cache:
            return self._cache[index]
        entry = self.entries[index]
        image, mask, spacing = entry.read()
        mask = remapped(mask, self.preparation.remap)
        classes = min(self._label_count if self.preparation.binary else len(self.classes), _MOST_CLASSES)
        if (label := find_bad_label(mask, classes, None)) is not None:
            raise PolytrainError(
                f"{entry.file} holds the label {label:g}, but there are {describe_classes(classes, None)}. Add the "
                "class to dataset.json or class_names.txt, or mend the labels."
            )
        sample = self.preparation(image, mask.astype(np.uint8), spacing)
        if (size := sample.image.nbytes + sample.image.size) <= self._room:
            self._cache[index], self._room = sample, self._room - size
        return sample


_Found = tuple[list[_Scan] | list[_Record], list[str], list[str | None]]
"""The entries, their names, and the split that the files give each."""


def _records(root: Place, paths: Sequence[str]) -> _Found | None:
    own = [path for path in paths if path.startswith(("train_3d/", "valid_3d/")) or ".tfrec" in path.lower()]
    found = [(path, start) for path in own for start in tfrecords.record_starts(root / path)]
    parts = [splits.split_named_in(PurePosixPath(path)) for path, _ in found]
    names = [f"{path}:{start}" for path, start in found]
    return ([_Record(root / path, start) for path, start in found], names, parts) if found else None


def _scans(root: Place, paths: Sequence[str]) -> _Found:
    pairs = pair_up([path for path in paths if path.lower().endswith(nifti.SUFFIXES)], root)
    if not pairs:
        raise PolytrainError(
            f"{root} holds no labelled volumes. Put NIfTI files of the same names in images/ and labels/ (or imagesTr/ "
            "and labelsTr/), or TFRecords in train_3d/ and valid_3d/."
        )
    parts = [splits.split_named_in(PurePosixPath(pair.mask).parent) for pair in pairs]
    if lists := {split: root / f"{split}.txt" for split in ("train", "val") if f"{split}.txt" in paths}:
        listed = splits.listed(lists, {pair.name: number for number, pair in enumerate(pairs)}, stem_of)
        pairs, parts = [pairs[number] for number, _ in listed], [part for _, part in listed]
    scans = [_Scan([root / image for image in pair.images], root / pair.mask) for pair in pairs]
    return scans, [pair.name for pair in pairs], parts


def _class_names(root: Place, paths: Sequence[str]) -> list[str] | None:
    if "class_names.txt" in paths:
        return files.read_class_names(root / "class_names.txt")
    if "dataset.json" not in paths:
        return None
    try:
        labels = documents.read_json(root / "dataset.json")["labels"]
        # Decathlon maps numbers to names, and nnU-Net names to numbers.
        names = {int(b): a for a, b in labels.items()} if isinstance(labels.get("background"), int) else labels
        by_label = {int(label): str(name) for label, name in names.items()}
        if not 0 < max(by_label) < _MOST_CLASSES:
            raise ValueError
        return [by_label.get(label, str(label)) for label in range(max(by_label) + 1)]
    except (KeyError, TypeError, ValueError, AttributeError):
        raise PolytrainError(
            f'{root / "dataset.json"} has no usable "labels". Write them as {{"0": "background", "1": "liver"}}, with '
            f"numbers below {_MOST_CLASSES}."
        ) from None


def _numbers(entries: Sequence[_Scan | _Record], remap: Mapping[int, int]) -> list[str]:
    count = 2
    for entry in entries:
        try:
            count = max(count, entry.count_classes(remap))
        except DamagedFile:
            continue  # reported or skipped when it is read as a sample
        if isinstance(entry, _Record):
            break
    return ["background", *map(str, range(1, min(count, _MOST_CLASSES)))]
