"""Finds volumes with their masks, in NIfTI or TFRecord files, and the names of their classes."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polytrain.data.formats import cases
from polytrain.data.formats.pairing import is_decathlon_test, pair_up, stem_of
from polytrain.data.io import nifti, tfrecords
from polytrain.data.io.documents import DataFile, read_class_names, read_json
from polytrain.data.listing import splits
from polytrain.data.listing.context import DataContext
from polytrain.data.listing.fingerprints import SampleDigests, digest, file_digest, range_digest
from polytrain.data.listing.folders import find_names
from polytrain.data.listing.selection import Listed
from polytrain.errors import PolytrainError, warn
from polytrain.storage.paths import AnyPath
from polytrain.utils.labels import remapped

IGNORED = 255
"""The label of voxels that count neither in the loss nor in the scores."""
MOST_CLASSES = 255
_FOLDS = "splits_final.json"
_RECORDS = re.compile(r"^(train|valid)_3d/|(?i:\.tfrec)")

RawVolume = tuple[np.ndarray, np.ndarray, np.ndarray | None]
"""The voxels, the labels and the spacing."""


class NiftiCase(NamedTuple):
    name: str
    file: AnyPath
    """That of the mask."""
    images: list[AnyPath]

    def read(self) -> RawVolume:
        image, mask = nifti.read_modalities(self.images), nifti.read_volume(self.file)
        nifti.require_same_grid(image, mask, (self.images[0], self.file))
        if (channels := mask.voxels.shape[-1]) > 1:
            raise PolytrainError(f"{self.file} has {channels} channels. Save one of class indices.")
        # Tools that scale their values store a label 1 as 0.99999.
        return image.voxels, mask.voxels[..., 0].round(2), image.spacing

    def count_classes(self, remap: Mapping[int, int]) -> int:
        labels = remapped(nifti.read_volume(self.file).voxels.round(), remap)
        return int(labels.max(initial=0, where=(labels != IGNORED) | (IGNORED not in remap.values()))) + 1

    def fingerprint(self) -> SampleDigests:
        return SampleDigests(digest(*map(file_digest, self.images)), file_digest(self.file))

    def preview(self) -> bytes:
        return nifti.first_slice(self.images[0])


class RecordCase(NamedTuple):
    name: str
    file: AnyPath
    start: int

    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        example: dict = dict(tfrecords.read_example(self.file, self.start))
        try:
            sides = [example[key] for key in ("height", "width", "depth")]
            image = np.frombuffer(example["image_raw"], "<f4").reshape(*sides, 1)
            return image, np.frombuffer(example["label_raw"], "<i2").reshape(*sides, example["num_channels"])
        except (KeyError, ValueError, TypeError) as error:
            cause = f"has no {error}" if isinstance(error, KeyError) else "misstates its arrays' sizes"
            raise PolytrainError(f"A record of {self.file} {cause}. See docs/guides/data.md.") from None

    def read(self) -> RawVolume:
        image, flags = self._arrays()
        mask = flags.argmax(-1) if flags.shape[-1] > 1 else flags[..., 0]
        return np.nan_to_num(image, posinf=0, neginf=0), mask, None

    def count_classes(self, remap: Mapping[int, int]) -> int:
        return int(remapped(np.arange(max(self._arrays()[1].shape[-1], 2)), remap).max()) + 1

    def fingerprint(self) -> SampleDigests:
        found = tfrecords.record_range(self.file, self.start)
        return SampleDigests(range_digest(self.file, *found) if found else None)

    def preview(self) -> bytes:
        return self._arrays()[0].tobytes()


ListedVolume = Listed[AnyPath, NiftiCase | RecordCase]


def find_records(root: AnyPath, paths: Sequence[str], context: DataContext) -> list[ListedVolume]:
    listed: list[ListedVolume] = []
    for path in filter(_RECORDS.search, paths):
        context.usage.layout = "TFRecords"
        context.usage.use("records", [file := root / path])
        for start in tfrecords.record_starts(file):
            case = RecordCase(f"{path}:{start}", file, start)
            listed.append(Listed(file, case, splits.split_named_in(path), splits.source_of(case.name), file))
    return listed


def find_scans(
    root: AnyPath, paths: Sequence[str], fold: int, context: DataContext
) -> tuple[list[ListedVolume], list[str]]:
    """The cases, and their modalities if there are several."""
    scans = [path for path in paths if path.lower().endswith(nifti.SUFFIXES)]
    if root.is_local:
        scans = find_names(Path(root.path), nifti.SUFFIXES, context=context, with_predictions=True)
    context.usage.layout = "volumes and masks that are paired by their names"
    if not (pairs := pair_up(scans, root, context)):
        context.usage.layout, pairs = "a folder for each patient", cases.in_folders(scans, root, context)
    if not pairs:
        raise PolytrainError(
            f"{root} holds no labelled volumes. Put NIfTI files of the same names in images/ and labels/ (or imagesTr/ "
            "and labelsTr/), give each patient a folder with a file NAME_seg, or put TFRecords in train_3d/ and valid_3d/."
        )
    pairs, modalities = cases.with_all_modalities(pairs, root, context)
    known = {pair.name: number for number, pair in enumerate(pairs)}
    lists = {split: root / f"{split}.txt" for split in splits.NAMES if f"{split}.txt" in paths}
    lines = list(splits.look_up_lines(lists, known, stem_of, context)) if lists.keys() - {"test"} else []
    if not lines and _FOLDS in paths:
        lists, lines = {}, _fold(root / _FOLDS, fold, known, context)
    by_folder = [(at, pair.split, root / pair.mask) for at, pair in enumerate(pairs)]
    tests = [line for line in by_folder if is_decathlon_test(pairs[line[0]].mask) and "test" not in lists]
    listed: list[ListedVolume] = []
    for at, split, source in [*lines, *tests] if lines else by_folder:
        case = NiftiCase(pairs[at].name, root / pairs[at].mask, [root / image for image in pairs[at].images])
        listed.append(Listed(case.images[0], case, split, splits.source_of(case.name), source))
        context.usage.use("volumes", case.images)
        context.usage.use("masks", [case.file])
    return listed, modalities


def _fold(
    file: AnyPath, fold: int, known: Mapping[str, int], context: DataContext
) -> list[tuple[int, str, DataFile]]:
    context.usage.use("split", [file])
    try:
        sides = read_json(file)[fold]
        return [(known[name], split, file) for split in ("train", "val") for name in sides[split]]
    except (LookupError, TypeError) as error:
        cause = f"names {error}, which is no case" if isinstance(error, KeyError) else f"has no fold {fold}"
        raise PolytrainError(f"{file} {cause}. Mend it there, or set data.fold.") from None


def class_names(root: AnyPath, paths: Sequence[str], context: DataContext) -> list[str] | None:
    name = "class_names.txt" if "class_names.txt" in paths else "dataset.json"
    context.usage.use("classes", [file := root / name])
    if name not in paths:
        return None
    if name == "class_names.txt":
        return read_class_names(file)
    try:
        labels = read_json(file)["labels"]
        names = _by_label(labels, file) if isinstance(labels.get("background"), int) else labels
        by_label = {int(label): str(name) for label, name in names.items()}
        if not 0 < max(by_label) < MOST_CLASSES:
            raise ValueError
        return [by_label.get(label, str(label)) for label in range(max(by_label) + 1)]
    except (KeyError, TypeError, ValueError, AttributeError):
        raise PolytrainError(
            f'{file} has no usable "labels". Write them as {{"0": "background", "1": "liver"}}, with numbers below '
            f"{MOST_CLASSES}."
        ) from None


def _by_label(labels: Mapping[str, int | list[int]], file: AnyPath) -> dict[int, str]:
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
