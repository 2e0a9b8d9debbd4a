"""Reads all of a recipe's data, and reports what is wrong with it."""

import hashlib
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from polytrain.data.listing import faults
from polytrain.data.loading.prefetch import prefetch
from polytrain.errors import PolytrainError, PolytrainWarning
from polytrain.families.common import drawing, outputs
from polytrain.families.common.recipe import Recipe
from polytrain.families.common.samples import View
from polytrain.families.splits.counts import counted
from polytrain.utils import lettering

_SHEET_SAMPLES = 6


@dataclass
class DataCheck:
    recipe: Recipe
    splits: dict[str, dict[str, Any]] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """What would stop a run."""
    shared: list[str] = field(default_factory=list)
    """What stops no run: samples in two splits, and the faults of the test split."""
    notes: list[str] = field(default_factory=list)
    _copies: dict[str, str] = field(default_factory=dict)
    _pictures: list[np.ndarray] = field(default_factory=list)
    _seen: dict[bytes, tuple[str, str]] = field(default_factory=dict)

    def run(self) -> dict[str, Any]:
        self.recipe.kept_split.copies = self._copies
        with faults.collecting(self.problems), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", PolytrainWarning)
            faults.each(self._check_split, ("train", "val"))
            self._check_test_split()
            if not self.problems:
                faults.each(Recipe.check_training_data, [self.recipe])
        self.notes += [str(own.message) for own in caught if own.category is PolytrainWarning]
        self.notes += lettering.legend(self.classes)
        self.notes += [sentence for sentence in self._copies.values() if sentence not in self.shared]
        problems, notes = list(dict.fromkeys(self.problems + self.shared)), list(dict.fromkeys(self.notes))
        files = self.recipe.kept_split.file_report()
        return {"splits": self.splits, "classes": self.classes, "problems": problems, "notes": notes} | files

    def _check_test_split(self) -> None:
        """Its faults stop no run."""
        if not self.recipe.has_test_split or "val" not in self.splits:
            return
        stopping, self.problems = self.problems, []
        with faults.collecting(self.problems):
            faults.each(self._check_split, ["test"])
        self.problems, self.shared = (
            stopping,
            self.shared + [own for own in self.problems if own not in stopping],
        )

    def save_sheet(self, path: Path) -> bool:
        if self._pictures:
            outputs.save_sheet(path, drawing.sheet(self._pictures))
        return bool(self._pictures)

    def _check_split(self, split: str) -> None:
        samples = self.recipe.open_all(split)
        if split == "test" and not len(samples):
            return
        if split == "test" and samples.names() == self.recipe.open_all("val").names():
            self.splits[split] = self.splits["val"]
            self.notes.append(
                "The test split serves as the validation split, so it gives no final score for the best checkpoint."
            )
            return
        self.classes = self.classes or list(getattr(samples, "classes", None) or self.recipe.classes)
        self.recipe.config.data.classes = self.classes
        counts, good = np.zeros(len(self.classes), np.int64), []
        read = prefetch(lambda index: self._read(samples, index), range(len(samples)), 2 * self.recipe.workers)
        for index, (found, name) in enumerate(zip(read, samples.names(), strict=True)):
            if isinstance(found, str):
                self.problems.append(found)
                continue
            other_split, other = self._seen.setdefault(found[0], (split, name))
            if other_split != split:
                advice = f"{name} in {split} is the same as {other} in {other_split}. Take one out."
                self.shared.append(self._copies.get(name, advice))
            for label, count in found[1]:
                counts[label] += count
            good.append(index)
        self.splits[split] = {
            "samples": len(samples),
            "labels": dict(zip(self.classes, counts.tolist(), strict=True)),
        }
        if not len(samples):
            self.problems.append(f"The {split} split is empty. Add samples, or change data.val_share.")
        elif absent := [name for name, count in zip(self.classes, counts, strict=True) if not count]:
            self.notes.append(f"{len(absent)} of the classes have no label in {split}, such as {absent[0]}.")
        as_validation = replace(samples, is_training=False)
        for index in good[:: max(1, len(good) // _SHEET_SAMPLES)][: _SHEET_SAMPLES * (split != "test")]:
            shown = self.recipe.transform(training=False)(as_validation[index], np.random.default_rng(0))
            self._pictures.append(self.recipe.draw(shown.image, self.recipe.targets(shown)))

    def _read(self, samples: View, index: int) -> tuple[bytes, list[tuple[int, int]]] | str:
        """A digest of the sample's pixels and the counts of its labels, or what is wrong with it."""
        try:
            sample = samples[index]
            if hasattr(samples, "mask"):
                samples.mask(index)
        except PolytrainError as error:
            return str(error)
        digest = hashlib.sha256(np.ascontiguousarray(sample.image).data).digest()
        return digest, counted(self.recipe.labels_of(sample), len(self.classes), self.recipe.ignore_index)
