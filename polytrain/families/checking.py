"""Reads all of a recipe's data, and reports what is wrong with it."""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypedDict

import numpy as np

from polytrain.data.loading.prefetch import prefetch
from polytrain.errors import PolytrainError, PolytrainWarning
from polytrain.families.common.recipe import Recipe
from polytrain.families.common.samples import View
from polytrain.families.splits.counts import counted

_SHEET_SAMPLES = 6


class SplitCounts(TypedDict):
    samples: int
    labels: dict[str, int]


class DataCheck:
    """Making one runs the check."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._data = recipe, recipe.data
        self.splits: dict[str, SplitCounts] = {}
        self.classes: list[str] = []
        self.pictures: list[np.ndarray] = []
        self.stopping: list[str] = []
        """The problems that would stop a run. Samples in two splits, and the faults of the test split, do not."""
        self._harmless: list[str] = []
        self.notes: list[str] = []
        self._seen: dict[bytes, tuple[str, str]] = {}
        self._data.kept_split.shows_copies = True
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", PolytrainWarning)
            self._check_all()
        warned = (str(warning.message) for warning in caught if warning.category is PolytrainWarning)
        self.notes += dict.fromkeys(warned)
        self.problems = list(dict.fromkeys(self.stopping + self._harmless))

    @contextmanager
    def _collecting(self, problems: list[str]) -> Iterator[list[str]]:
        self._data.kept_split.on_fault = lambda error: problems.append(str(error))
        try:
            yield problems
        except PolytrainError as error:
            problems.append(str(error))

    def _check_all(self) -> None:
        for split in ("train", "val", "test"):
            if split != "test" or (self._data.has_test_split and "val" in self.splits):
                with self._collecting(self._harmless if split == "test" else self.stopping) as problems:
                    self._check_split(split, problems)
        if not self.stopping:
            with self._collecting(self.stopping):
                self._data.require_labels()

    def _check_split(self, split: str, problems: list[str]) -> None:
        if not len(samples := self._data.open_all(split)) and split == "test":
            return
        if split == "test" and samples.names() == self._data.open_all("val").names():
            self.splits[split] = self.splits["val"]
            self.notes.append("The test split serves as the validation split, so it gives no final score.")
            return
        self.classes = self.classes or list(getattr(samples, "classes", None) or self._data.classes)
        self._data.config.data.classes = self.classes
        counts, good = dict.fromkeys(self.classes, 0), []
        read = prefetch(lambda index: self._read(samples, index), range(len(samples)), 2 * self._data.workers)
        for index, (found, name) in enumerate(zip(read, samples.names(), strict=True)):
            if isinstance(found, str):
                problems.append(found)
                continue
            other_split, other = self._seen.setdefault(found[0], (split, name))
            if other_split != split:
                self._harmless.append(
                    f"{name} in {split} is the same as {other} in {other_split}. Take one out."
                )
            for label, count in found[1]:
                counts[self.classes[label]] += count
            good.append(index)
        self.splits[split] = {"samples": len(samples), "labels": counts}
        if not len(samples):
            problems.append(f"The {split} split is empty. Add samples, or change data.val_share.")
        elif absent := [name for name, count in counts.items() if not count]:
            self.notes.append(f"{len(absent)} of the classes have no label in {split}, such as {absent[0]}.")
        as_validation = replace(samples, is_training=False)
        for index in good[:: max(1, len(good) // _SHEET_SAMPLES)][: _SHEET_SAMPLES * (split != "test")]:
            shown = self._recipe.transform(training=False)(as_validation[index], np.random.default_rng(0))
            self.pictures.append(self._recipe.predictor.draw(shown.image, self._data.targets(shown)))

    def _read(self, samples: View, index: int) -> tuple[bytes, list[tuple[int, int]]] | str:
        """A digest of the sample's pixels and the counts of its labels, or what is wrong with it."""
        try:
            sample = samples[index]
            if hasattr(samples, "mask"):
                samples.mask(index)
        except PolytrainError as error:
            return str(error)
        digest = hashlib.sha256(np.ascontiguousarray(sample.image).data).digest()
        return digest, counted(self._data.labels_of(sample), len(self.classes), self._data.ignore_index)
