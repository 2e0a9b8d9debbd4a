"""Volumes with their masks, from NIfTI or TFRecord files, on a disk or an object store."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from polytrain.data.formats import volume_files
from polytrain.data.formats.pairing import is_decathlon_test
from polytrain.data.formats.volume_files import IGNORED, MOST_CLASSES, ListedVolume, RawVolume, RecordCase
from polytrain.data.listing.context import SAME_CLASSES, recipe_context
from polytrain.data.listing.fingerprints import SampleDigests
from polytrain.data.listing.folders import data_files, require_folder
from polytrain.data.listing.selection import select
from polytrain.data.samples import Sample
from polytrain.data.transforms.volumes import Preparation
from polytrain.errors import DamagedFile, PolytrainError, listing
from polytrain.storage.paths import AnyPath, Location
from polytrain.utils.labels import describe_classes, find_bad_label, remapped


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
        root: Location,
        split: str = "train",
        *,
        classes: Sequence[str] | None = None,
        preparation: Preparation | None = None,
        val_share: float = 0.2,
        cache_bytes: float = 2**31,
        fold: int = 0,
        ignore_index: int | None = None,
    ) -> None:
        folder, context, self.modalities = AnyPath.of(root), recipe_context(), None
        if folder.is_local:
            require_folder(root)
        if listed := volume_files.find_records(folder, paths := data_files(folder), context):
            context = replace(context, keep_copies=True)  # records share their files
        else:
            listed, modalities = volume_files.find_scans(folder, paths, fold, context)
            self.modalities = modalities or None
        # The Decathlon's test cases are for a final score, and validation is held out of the others.
        if any(map(is_decathlon_test, paths)):
            context = replace(context, test_validates=False)
        chosen, self.is_split_made = select(listed, split, val_share, context, lambda: [0] * len(listed))
        self.entries, self.names = [sample.label for sample in chosen], [sample.label.name for sample in chosen]
        self.preparation, self.ignore_index = preparation or Preparation(), ignore_index
        named = None if self.preparation.remap and classes else volume_files.class_names(folder, paths, context)
        self.classes = self._resolve_classes(named or [], list(classes or ()), listed)
        if classes is not None and self.classes != list(classes):
            found = f"{folder} has the classes {listing(self.classes)}"
            raise PolytrainError(f"{found}, but the run's are {listing(classes)}. {SAME_CLASSES}")
        self._cache: dict[int, Sample] = {}
        self._room = self._cache_bytes = cache_bytes

    def _resolve_classes(self, named: list[str], given: list[str], listed: list[ListedVolume]) -> list[str]:
        if len(named) == len(given) and not self.preparation.binary:
            # A part of a region may be given the name of the whole.
            pairs = zip(given, named, strict=True)
            named = [whole if part.startswith(f"{whole} without ") else part for whole, part in pairs]
        if named and named[-1].lower() == "ignore" and named[-1] not in given:
            named = named[:-1]
            self.ignore_index = len(named) if self.ignore_index is None else self.ignore_index
        self._label_count = len(named) or MOST_CLASSES
        if self.preparation.binary:
            return ["background", "foreground"]
        return named or given or _numbers(listed, self._changes)

    @property
    def _changes(self) -> dict[int, int]:
        """What becomes of the files' labels. A label may be remapped to the ignored one."""
        changes = {} if self.ignore_index is None else {self.ignore_index: self.ignore_index}
        changes |= self.preparation.remap
        return {old: IGNORED if new == self.ignore_index else new for old, new in changes.items()}

    def prepare_by(self, preparation: Preparation) -> None:
        """Changes what is done to each volume once it is read."""
        if preparation != self.preparation:
            self.preparation, self._cache, self._room = preparation, {}, self._cache_bytes

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Sample:
        if index in self._cache:
            return self._cache[index]
        image, mask, spacing = self.entries[index].read()
        mask, ignored = remapped(mask, self._changes), None if self.ignore_index is None else IGNORED
        classes = min(self._label_count if self.preparation.binary else len(self.classes), MOST_CLASSES)
        if (label := find_bad_label(mask, classes, ignored)) is not None:
            raise PolytrainError(
                f"{self.entries[index].file} holds the label {label:g}, but there are "
                f"{describe_classes(classes, self.ignore_index)}. Add the class to dataset.json or class_names.txt or, if "
                f"it marks unlabelled voxels, set data.ignore_index={label:g}."
            )
        preparation = self.preparation if ignored is None else replace(self.preparation, ignored=ignored)
        sample = preparation(image, mask.astype(np.uint8), spacing)
        if (size := sample.image.nbytes + sample.image.size) <= self._room:
            self._cache[index], self._room = sample, self._room - size
        return sample

    def fingerprint(self, index: int) -> SampleDigests:
        """Returns digests of the sample at `index`, by which a run knows it after its files were renamed."""
        return self.entries[index].fingerprint()

    def preview(self, index: int) -> bytes:
        """Returns a small part of the sample at `index`, in which most samples differ already."""
        return self.entries[index].preview()

    def unprepared(self, index: int) -> RawVolume:
        """Returns the voxels, the labels and the spacing at `index` as they are stored, but with 0 for what is ignored."""
        image, mask, spacing = self.entries[index].read()
        if self.ignore_index is not None:
            mask = np.where(mask == self.ignore_index, 0, mask)
        return image, mask, spacing


def _numbers(listed: list[ListedVolume], remap: Mapping[int, int]) -> list[str]:
    count = 2
    for case in (sample.label for sample in listed):
        with suppress(DamagedFile):  # reported or skipped when it is read as a sample
            count = max(count, case.count_classes(remap))
            if isinstance(case, RecordCase):
                break  # one-hot labels have all classes
    return ["background", *map(str, range(1, min(count, MOST_CLASSES)))]
