"""A recipe's data: its splits, their classes, and the batches that are made of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from polytrain.data import Loader, Transformed
from polytrain.data.io.bands import Bands
from polytrain.data.loading.prefetch import usable_cores
from polytrain.data.loading.windows import Windows
from polytrain.data.samples import Sample, Samples, SampleSet, Transform, mask_or_label
from polytrain.errors import PolytrainError
from polytrain.families.common.config import Config, ImageConfig
from polytrain.families.common.samples import Shrunk, Tiled, View, undamaged
from polytrain.families.splits.counts import LabelCounts
from polytrain.families.splits.kept_split import KeptSplit
from polytrain.utils.tree import Tree


class RecipeData:
    """Opens each split once, with the recipe's `dataset`. `overridden` names the recipe's methods that are the user's."""

    def __init__(
        self,
        config: Config,
        dataset: Callable[[str], SampleSet],
        transform: Callable[[bool], Transform],
        overridden: set[str],
        has_test_split: bool,
    ) -> None:
        self.config, self.dataset, self.transform, self.overridden = config, dataset, transform, overridden
        self.has_test_split = has_test_split and not config.data.synthetic
        workers = config.data.workers
        self.workers = min(max(usable_cores() // 2, 1), 8) if workers is None else workers
        self.kept_split, self.skipped_files = KeptSplit(self), 0
        self._splits: dict[str, View] = {}

    # What a family defines.

    def synthetic(self, size: int, seed: int) -> Samples:
        """Made-up samples in memory, which a network can learn."""
        raise NotImplementedError

    def write_synthetic(self, folder: Path, size: int) -> None:
        """Made-up samples, in the family's file format."""
        raise NotImplementedError

    def targets(self, sample: Sample) -> Tree:
        return mask_or_label(sample)

    def labels_of(self, sample: Sample) -> np.ndarray:
        """Each label that counts towards class weights and balanced sampling."""
        return mask_or_label(sample) if sample.box_labels is None else sample.box_labels

    def for_scoring(self, samples: View) -> View | Tiled:
        return samples

    @property
    def ignore_index(self) -> int | None:
        return None

    @property
    def windows(self) -> Windows | None:
        """How evaluation cuts up inputs that are too large for the network."""
        return None

    @property
    def bands(self) -> Bands | None:
        """What reads the images, if they keep their depth and bands."""
        return None

    @cached_property
    def training_samples(self) -> SampleSet:
        return self.split("train")

    # What families share.

    @property
    def root(self) -> str:
        if self.config.data.root is None:
            raise PolytrainError(
                "The recipe needs data. Pass --data DIR, or try it on made-up data with data.synthetic=64."
            )
        return self.config.data.root

    def split(self, name: str) -> View:
        if name not in self._splits:
            whole = self.open_all(name)
            samples, indices = whole.samples, whole.indices
            if self.config.data.damaged == "skip":
                indices = undamaged(samples, name, 2 * self.workers)
                self.skipped_files += len(samples) - len(indices)
            if indices and not isinstance(first := samples[indices[0]], Sample):
                raise PolytrainError(
                    f"dataset() gives a {type(first).__name__} for each item. Give "
                    "polytrain.data.Sample(image, label=..., mask=... or boxes=...)."
                )
            self._splits[name] = replace(whole, indices=indices)
        return self._splits[name]

    def open_all(self, name: str) -> View:
        """A split with its damaged samples too, none of which has been read."""
        samples: SampleSet
        if size := self.config.data.synthetic:
            samples = self.synthetic(size, 0) if name == "train" else self.synthetic(max(size // 4, 1), 1)
        else:
            samples = self.kept_split.dataset(name)
        return View(samples, range(len(samples)), name == "train")

    def remake_synthetic(self) -> None:
        """Made-up samples have the sizes of the keys, which a plan changes."""
        if self.config.data.synthetic:
            self._splits.clear()
            vars(self).pop("label_counts", None)

    def score_test_split(self) -> None:
        """From here on, the test split stands where the validation split did."""
        if not self.has_test_split or not len(self.split("test")):
            raise PolytrainError(
                f"{self.config.data.root or 'The data'} has no labelled test split. Put one in a folder or a list that "
                "is called test, or score other data with --data."
            )
        self._splits["val"] = self.split("test")

    @property
    def classes(self) -> list[str]:
        if self.config.data.classes is None:
            if not hasattr(samples := self.split("train"), "classes"):
                raise PolytrainError("The data set has no `classes`. Give it their names, or set data.classes.")
            self.config.data.classes = list(samples.classes)
        return self.config.data.classes

    @cached_property
    def label_counts(self) -> LabelCounts:
        """The labels of each class in each training sample."""
        return self.scan(self.split("train"))

    def scan(self, samples: View) -> LabelCounts:
        """Count each sample's labels, which also finds bad files before training starts."""
        read = samples.check if hasattr(samples, "check") else lambda at: self.labels_of(samples[at])
        counts = LabelCounts.scan(read, (len(samples), len(self.classes)), self.ignore_index, 2 * self.workers)
        self.kept_split.save_cache()
        return counts

    def require_labels(self) -> None:
        if not len(self.split("train")):
            raise PolytrainError("There are no training samples. Add some, or lower data.val_share.")
        if not len(self.label_counts.counts):
            ignored = f"Every training label is {self.ignore_index}, which is ignored"
            cause = "Nothing is labelled" if self.ignore_index is None else ignored
            raise PolytrainError(f"{cause}. Check the labels.")

    @property
    def class_weights(self) -> list[float] | None:
        options = self.config.loss
        if options.class_weights is None and options.balance:
            options.class_weights = _class_weights(self.label_counts.by_class(), options.balance)
        if options.class_weights is not None and len(options.class_weights) != len(self.classes):
            raise PolytrainError(
                f"There are {len(options.class_weights)} loss.class_weights and {len(self.classes)} classes. Give one "
                "for each, or set it to null."
            )
        return options.class_weights


class ImageData(RecipeData):
    """Images, which are read as RGB or with all their bands."""

    config: ImageConfig

    @property
    def bands(self) -> Bands | None:
        data = self.config.data
        if data.pixels == "bands" and data.mean:
            return Bands(data.dtype or "", data.mean, data.std or ())
        return None

    def open_all(self, name: str) -> View:
        view, data = super().open_all(name), self.config.data
        if data.pixels != "rgb":
            training = view.samples if name == "train" else None
            if training is None and (data.pixels == "auto" or data.mean is None):
                training = self.open_all("train").samples
            # A user's network or transform expects RGB.
            self.kept_split.resolve_pixels(training, self.overridden <= {"dataset"})
        if (bands := self.bands) is not None:
            self.kept_split.read_with(bands)
        if hasattr(view, "image_file"):
            self.kept_split.require_visible(map(view.image_file, range(len(view))))
        return replace(view, is_standardised=bands is not None)

    def shrink_factor(self, size: Sequence[int]) -> float | None:
        """By which a training image of this size may be shrunk ahead of its augmentation. None holds for all sizes."""
        return None

    @cached_property
    def training_samples(self) -> SampleSet:
        if "transform" in self.overridden or self.shrink_factor((1, 1)) is None:
            return self.split("train")
        # Each process has a memory of its own. A user's data set may give another sample at each reading.
        processes = max(self.workers, 1) if self.config.data.processes else 1
        room = 0 if "dataset" in self.overridden else self.config.data.cache_gb * 2**30 / processes
        return Shrunk(self.split("train"), self.shrink_factor, room)


def unaugmented(data: RecipeData, samples: SampleSet) -> Transformed:
    return Transformed(samples, data.transform(False), data.targets)


def evaluation_loader(data: RecipeData, samples: SampleSet) -> Loader:
    config = data.config
    return Loader(
        unaugmented(data, samples),
        batch_size=config.eval.batch_size or config.batch_size,
        windows=data.windows,
        workers=data.workers,
        processes=config.data.processes,
    )


def _class_weights(counts: np.ndarray, balance: float) -> list[float]:
    """share ** -balance, scaled so that the average label weighs 1. A class without labels weighs 1."""
    if not counts.any():
        return [1.0] * len(counts)
    shares = counts / counts.sum()
    weights = np.where(counts > 0, shares, 1.0) ** -balance
    return np.where(counts > 0, weights / (weights @ shares), 1.0).round(6).tolist()
