"""Volumes with their masks, from NIfTI or TFRecord files, on a disk or an object store."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from polytrain.data.formats import cases
from polytrain.data.formats.pairing import is_decathlon_test, pair_up, split_of, stem_of
from polytrain.data.io import documents, files, nifti, tfrecords
from polytrain.data.listing import account, choices, faults, splits
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.fingerprints import Fingerprint, digest, file_digest
from polytrain.data.samples import Sample
from polytrain.errors import DamagedFile, PolytrainError, listing, warn
from polytrain.storage.paths import AnyPath
from polytrain.utils.labels import describe_classes, find_bad_label, remapped

IGNORED = 255
"""The label of voxels that count neither in the loss nor in the scores."""
_MOST_CLASSES = 255
_FOLDS = "splits_final.json"


@dataclass(frozen=True)
class Preparation:
    """What is done to a volume once. Each channel is standardised, or with `window` that range becomes -1 to 1."""

    window: tuple[float, float] | None = None
    spacing: Sequence[float] | None = None
    binary: bool = False
    remap: Mapping[int, int] = field(default_factory=dict)
    ignored: int | None = None
    """A label that `binary` leaves as it is."""

    def __call__(self, image: np.ndarray, mask: np.ndarray | None, spacing: np.ndarray | None) -> Sample:
        if self.window is None:
            moments = {"axis": (0, 1, 2), "dtype": np.float64}
            middle, spread = image.mean(**moments), image.std(**moments)  # type: ignore[call-overload]
        else:
            image, middle, spread = image.clip(*self.window), np.mean(self.window), np.ptp(self.window) / 2
        image = (image - np.float32(middle)) / np.where(spread > 0, spread, 1).astype(np.float32)
        if self.binary and mask is not None:
            mask = np.where(mask == self.ignored, mask, mask > 0).astype(np.uint8)
        if self.spacing is not None:
            if spacing is None:
                raise PolytrainError(
                    "TFRecords hold no voxel spacing to resample from. Use NIfTI files, or set "
                    "data.spacing=null if the records already have that spacing."
                )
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
    images: list[AnyPath]
    file: AnyPath

    def read(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        image, mask = nifti.read_modalities(self.images), nifti.read_volume(self.file)
        nifti.require_same_grid(image, mask, (self.images[0], self.file))
        if mask.voxels.shape[-1] > 1:
            raise PolytrainError(
                f"{self.file} has {mask.voxels.shape[-1]} channels. Save one of class indices."
            )
        # Tools that scale their values store a label 1 as 0.99999.
        return image.voxels, mask.voxels[..., 0].round(2), image.spacing

    def count_classes(self, remap: Mapping[int, int]) -> int:
        labels = remapped(nifti.read_volume(self.file).voxels.round(), remap)
        return int(labels.max(initial=0, where=(labels != IGNORED) | (IGNORED not in remap.values()))) + 1

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(digest(*map(file_digest, self.images)), file_digest(self.file))

    def glance(self) -> bytes:
        return nifti.glance(self.images[0])


class _Record(NamedTuple):
    file: AnyPath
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
            raise PolytrainError(
                f"A record of {self.file} {cause}. Write it as docs/guides/data.md says."
            ) from None

    def read(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        image, flags = self._arrays()
        return (
            np.nan_to_num(image, posinf=0, neginf=0),
            flags.argmax(-1) if flags.shape[-1] > 1 else flags[..., 0],
            None,
        )

    def count_classes(self, remap: Mapping[int, int]) -> int:
        return int(remapped(np.arange(max(self._arrays()[1].shape[-1], 2)), remap).max()) + 1

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(tfrecords.record_digest(self.file, self.start))

    def glance(self) -> bytes:
        return self._arrays()[0].tobytes()


class Volumes:
    """Reads volumes with their masks, as a sequence of `Sample`s with a `mask`.

    The attribute `classes` holds the names of the classes: those in `class_names.txt` or `dataset.json`, or
    else the argument `classes`, or else numbers. If the last of those is called `ignore`, as in nnU-Net, it is no
    class: the attribute `ignore_index` holds its label, and its voxels become 255.

    Args:
        root: A folder or an `s3://` or `gs://` address. It holds NIfTI files in `images/` and `labels/` or in a folder for
            each patient, or TFRecords in `train_3d/` and `valid_3d/`.
        split: `"train"`, `"val"` or `"test"`.
        classes: The names of the classes, in the order of their labels.
        preparation: What is done to each volume once it is read, which the volume recipes make from their keys.
            By default each channel is standardised.
        val_share: The share of the volumes that is held out if the files make no split.
        cache_bytes: The most memory in which prepared volumes are kept.
        fold: Which split of nnU-Net's `splits_final.json` is used, counted from 0.
        ignore_index: The label of voxels that belong to no class, if the names of the classes do not say.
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
        fold: int = 0,
        ignore_index: int | None = None,
        context: DataContext | None = None,
    ) -> None:
        folder = AnyPath.of(root)
        if folder.is_local:
            files.require_folder(root)
        paths = files.data_files(folder)
        entries, names, parts, mentions, self.modalities = _records(folder, paths) or _scans(
            folder, paths, fold
        )
        groups = [splits.source_of(name) for name in names]
        # The Decathlon's test cases are for a final score, and validation is held out of the others.
        test_validates = False if any(map(is_decathlon_test, paths)) else None
        chosen, self.is_split_made = splits.pick(
            parts, groups, [0] * len(names), split, val_share, mentions, test_validates=test_validates
        )
        self.entries, self.names = [entries[index] for index in chosen], [names[index] for index in chosen]
        self.preparation = preparation or Preparation()
        remap = self.preparation.remap
        named = None if remap and classes else _class_names(folder, paths)
        self.ignore_index = ignore_index
        if named and classes and len(named) == len(classes) and not self.preparation.binary:
            # Runs before version 0.3.0 gave a part of a region the name of the whole.
            named = [
                old if new.startswith(f"{old} without ") else new
                for old, new in zip(classes, named, strict=True)
            ]
        if named and named[-1].lower() == "ignore" and named[-1] not in (classes or ()):
            named, self.ignore_index = named[:-1], len(named) - 1 if ignore_index is None else ignore_index
        self._label_count = len(named) if named else _MOST_CLASSES
        self.classes = (
            ["background", "foreground"]
            if self.preparation.binary
            else named or list(classes or _numbers(entries, self._changes))
        )
        if classes is not None and self.classes != list(classes):
            raise PolytrainError(
                f"{folder} has the classes {listing(self.classes)}, but the run's are {listing(classes)}. "
                + faults.SAME_CLASSES
            )
        self._cache: dict[int, Sample] = {}
        self._room = self._cache_bytes = cache_bytes

    @property
    def _changes(self) -> dict[int, int]:
        """What becomes of the files' labels. A label may be remapped to the ignored one."""
        changes = {} if self.ignore_index is None else {self.ignore_index: self.ignore_index}
        changes |= self.preparation.remap
        return {old: IGNORED if new == self.ignore_index else new for old, new in changes.items()}

    def prepare_by(self, preparation: Preparation) -> None:
        if preparation != self.preparation:
            self.preparation, self._cache, self._room = preparation, {}, self._cache_bytes

    _prepare_by = prepare_by  # UNTIL recipes: call prepare_by

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Sample:
        if index in self._cache:
            return self._cache[index]
        entry = self.entries[index]
        image, mask, spacing = entry.read()
        mask, ignored = remapped(mask, self._changes), None if self.ignore_index is None else IGNORED
        classes = min(self._label_count if self.preparation.binary else len(self.classes), _MOST_CLASSES)
        if (label := find_bad_label(mask, classes, ignored)) is not None:
            raise PolytrainError(
                f"{entry.file} holds the label {label:g}, but there are {describe_classes(classes, self.ignore_index)}. "
                "Add the class to dataset.json or class_names.txt or, if it marks unlabelled voxels, set "
                f"data.ignore_index={label:g}."
            )
        preparation = self.preparation if ignored is None else replace(self.preparation, ignored=ignored)
        sample = preparation(image, mask.astype(np.uint8), spacing)
        if (size := sample.image.nbytes + sample.image.size) <= self._room:
            self._cache[index], self._room = sample, self._room - size
        return sample

    def fingerprint(self, index: int) -> Fingerprint:
        """Returns digests of the sample at `index`, by which a run knows it after its files were renamed."""
        return self.entries[index].fingerprint()

    def unprepared(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Returns the voxels, the labels and the spacing at `index` as they are stored, but with 0 for what is ignored."""
        image, mask, spacing = self.entries[index].read()
        return (
            image,
            mask if self.ignore_index is None else np.where(mask == self.ignore_index, 0, mask),
            spacing,
        )

    def _glance(self, index: int) -> bytes:
        return self.entries[index].glance()


_Found = tuple[
    list[_Scan] | list[_Record], list[str], list[str | None], splits.Mentions | None, list[str] | None
]
"""The entries, their names, the split that the files give each, where they are named, and their modalities."""


def _records(root: AnyPath, paths: Sequence[str]) -> _Found | None:
    own = [path for path in paths if path.startswith(("train_3d/", "valid_3d/")) or ".tfrec" in path.lower()]
    found = [(path, start) for path in own for start in tfrecords.record_starts(root / path)]
    parts = [splits.split_named_in(PurePosixPath(path)) for path, _ in found]
    names = [f"{path}:{start}" for path, start in found]
    if not found:
        return None
    account.layout("TFRecords")
    account.use("records", (root / path for path in own))
    return [_Record(root / path, start) for path, start in found], names, parts, None, None


def _scans(root: AnyPath, paths: Sequence[str], fold: int) -> _Found:
    scans = [path for path in paths if path.lower().endswith(nifti.SUFFIXES)]
    if root.is_local and not choices.current().keeps_repeats:
        scans = files.find_names(Path(root.path), nifti.SUFFIXES, with_predictions=True)
    account.layout("volumes and masks that are paired by their names")
    if not (pairs := pair_up(scans, root)):
        account.layout("a folder for each patient")
        pairs = cases.in_folders(scans, root)
    if not pairs:
        raise PolytrainError(
            f"{root} holds no labelled volumes. Put NIfTI files of the same names in images/ and labels/ (or imagesTr/ "
            "and labelsTr/), give each patient a folder with a file NAME_seg, or put TFRecords in train_3d/ and valid_3d/."
        )
    pairs, modalities = cases.with_all_modalities(pairs, root)
    parts, sources = list(map(split_of, pairs)), [root / pair.mask for pair in pairs]
    known = {pair.name: number for number, pair in enumerate(pairs)}
    lists = {split: root / f"{split}.txt" for split in ("train", "val", "test") if f"{split}.txt" in paths}
    listed = splits.listed(lists, known, stem_of) if lists.keys() - {"test"} else []
    if not listed and _FOLDS in paths and not choices.current().keeps_repeats:
        lists, listed = dict.fromkeys(("train", "val"), root / _FOLDS), _fold(root / _FOLDS, fold, known)
    if listed:
        listed += [
            (at, "test")
            for at, pair in enumerate(pairs)
            if is_decathlon_test(pair.mask) and "test" not in lists
        ]
        sources = [lists.get(part, sources[at]) for at, part in listed]
        pairs, parts = [pairs[at] for at, _ in listed], [part for _, part in listed]
    account.use("volumes", (root / image for pair in pairs for image in pair.images))
    account.use("masks", (root / pair.mask for pair in pairs))
    entries = [_Scan([root / image for image in pair.images], root / pair.mask) for pair in pairs]
    mentions = splits.Mentions([own.images[0] for own in entries], sources)
    return entries, [pair.name for pair in pairs], parts, mentions, modalities


def _fold(file: AnyPath, fold: int, known: Mapping[str, int]) -> list[tuple[int, str]]:
    account.use("split", [file])
    try:
        own = documents.read_json(file)[fold]
        return [(known[name], part) for part in ("train", "val") for name in own[part]]
    except (LookupError, TypeError) as error:
        cause = f"names {error}, which is no case" if isinstance(error, KeyError) else f"has no fold {fold}"
        raise PolytrainError(f"{file} {cause}. Mend it there, or set data.fold.") from None


def _by_label(labels: Mapping[str, Any], file: AnyPath) -> Mapping[Any, str]:
    """nnU-Net maps names to numbers, or to lists of them for regions that overlap."""
    regions = {name: set(map(int, np.ravel(members))) for name, members in labels.items()}
    if any(len(members) > 1 for members in regions.values()):
        warn(f"{file} has regions that overlap. Each label is learnt and scored as a class of its own.")
    smallest = {
        label: name for name in sorted(regions, key=lambda name: -len(regions[name])) for label in regions[name]
    }

    def part_name(label: int, name: str) -> str:
        if [*smallest.values()].count(name) > 1:
            return f"{name} {label}"
        inner = [other for other, members in regions.items() if members < regions[name]]
        outermost = [other for other in inner if not any(regions[other] < regions[rest] for rest in inner)]
        return f"{name} without {' or '.join(outermost)}" if inner else name

    return {label: part_name(label, name) for label, name in smallest.items()}


def _class_names(root: AnyPath, paths: Sequence[str]) -> list[str] | None:
    account.use("classes", [root / ("class_names.txt" if "class_names.txt" in paths else "dataset.json")])
    if "class_names.txt" in paths:
        return files.read_class_names(root / "class_names.txt")
    if "dataset.json" not in paths:
        return None
    try:
        labels = documents.read_json(root / "dataset.json")["labels"]
        names = (
            _by_label(labels, root / "dataset.json") if isinstance(labels.get("background"), int) else labels
        )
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
