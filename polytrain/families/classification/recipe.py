"""The recipe `classification`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from polytrain import losses, metrics, nn
from polytrain.data import ClassFolders, ListedImages, Sample, transforms
from polytrain.data.datasets.listed_images import is_folder_of_images
from polytrain.data.formats.sample_tables import tables_in
from polytrain.data.samples import Samples, SampleSet, Transform
from polytrain.data.transforms.images import LimitAspect
from polytrain.errors import PolytrainError, listing, require_choice
from polytrain.families.classification.config import CENTRE_SHARE, ClassificationConfig
from polytrain.families.classification.linear_probe import ProbingLifecycle
from polytrain.families.classification.network import Classifier
from polytrain.families.classification.planning import ClassificationPlanner
from polytrain.families.classification.predicting import ClassificationPredictor, TagScores
from polytrain.families.common import synthetic
from polytrain.families.common.data import ImageData
from polytrain.families.common.recipe import Recipe
from polytrain.metrics.base import Metric
from polytrain.utils.tree import Tree

# Past this, a matrix is too large to read, and a key for each class floods the log.
_MOST_LISTED_CLASSES = 100


class ClassificationData(ImageData):
    config: ClassificationConfig

    def synthetic(self, size: int, seed: int) -> Samples:
        rng, side = np.random.default_rng(seed), self.config.data.size
        labels = [index % len(synthetic.CLASSES) for index in range(size)]
        samples = [Sample(synthetic.scene(rng, (side, side), [label]).image, label) for label in labels]
        return Samples(samples, synthetic.CLASSES)

    def write_synthetic(self, folder: Path, size: int) -> None:
        for seed, split in enumerate(("train", "val")):
            for number, sample in enumerate(self.synthetic(size, seed)):
                path = folder / split / synthetic.CLASSES[sample.label or 0] / f"{number:05d}.jpg"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(sample.image).save(path)

    def targets(self, sample: Sample) -> Tree:
        if not self.config.data.multi_label:
            return super().targets(sample)
        flags = np.zeros(len(self.classes), np.float32)
        flags[sample.label] = 1
        return flags

    def shrink_factor(self, size: Sequence[int]) -> float | None:
        side = self.config.data.size / min(self.config.augment.area[0] ** 0.5, CENTRE_SHARE)
        return side / min(size) if self.config.effort else None


class Classification(Recipe):
    """The recipe `classification`, which fine-tunes a backbone on class folders or on images that a CSV file
    lists.
    """

    name = "classification"
    splits = ("train", "val", "test")
    config: ClassificationConfig
    Config = ClassificationConfig
    Data = ClassificationData
    Planner = ClassificationPlanner
    Predictor = ClassificationPredictor
    Lifecycle = ProbingLifecycle
    defaults: ClassVar[dict[str, Any]] = {
        "effort": "default",
        "epochs": 5,
        "batch_size": 16,
        "pictures.count": 12,
    }

    @property
    def headline(self) -> str:  # type: ignore[override]
        return "val/map" if self.config.data.multi_label else "val/accuracy"

    def dataset(self, split: str) -> SampleSet:
        data, root = self.config.data, self.data.root
        if data.format is not None:
            require_choice("data.format", data.format, ("folders", "csv"))
        options = data.model_dump(include={"classes", "val_share"})
        if ListedImages.lists(root):
            listed = ListedImages(
                root, split, multi_label=data.multi_label, separator=data.separator, **options
            )
            data.multi_label, data.separator = listed.multi_label, listed.separator
            return listed
        if data.multi_label:
            raise PolytrainError(
                f"data.multi_label needs a CSV file of the images' classes, and {root} has none."
            )
        folders = ClassFolders(root, split, keep_groups=data.keep_groups, **options)
        if data.classes is None and data.format is None:
            _require_true_classes(Path(root), folders.classes)
        return folders

    def transform(self, training: bool) -> Transform:
        data, augment = self.config.data, self.config.augment
        larger = round(data.size / CENTRE_SHARE)
        if training:
            square = [transforms.Resize(larger)] if data.stretch else []
            crop = transforms.RandomResizedCrop(data.size, augment.area)
            return transforms.Compose(*square, crop, augment.transform())
        if data.stretch:
            return transforms.Resize(data.size)
        shrink = transforms.ResizeShorterSide(larger)
        return transforms.Compose(LimitAspect(), shrink, transforms.CenterCrop(data.size))

    def network(self) -> nn.Module:
        model = self.config.model
        backbone = model.partly_frozen(model.build(self.config.seed, side=self.config.data.size, pooled=True))
        return Classifier(backbone, len(self.classes), model.dropout)

    def loss(self) -> losses.Loss:
        if not self.config.data.multi_label:
            return super().loss()
        if self.data.class_weights is not None or self.config.loss.label_smoothing:
            raise PolytrainError(
                "The keys under loss are for one class in each image. Leave them out, or set data.balanced=true."
            )
        return losses.BinaryCrossEntropy()

    def metrics(self) -> dict[str, Metric]:
        if self.config.data.multi_label:
            return {"": TagScores(self.classes, self.config.eval.threshold)}
        return class_metrics(self.classes)


def class_metrics(classes: list[str]) -> dict[str, Metric]:
    chosen: dict[str, Metric] = {"accuracy": metrics.Accuracy()}
    if len(classes) > 5:
        chosen["top5"] = metrics.TopK(5)
    if len(classes) <= _MOST_LISTED_CLASSES:
        chosen["classes"] = metrics.ConfusionMatrix(classes, per_class=("precision", "recall"))
    return chosen


def _require_true_classes(root: Path, classes: Sequence[str]) -> None:
    """Folders such as `images`, or `part_1` and `part_2` beside a table, mean that the labels are somewhere else."""
    are_classes = len(classes) > 1 and not all(map(is_folder_of_images, classes))
    stems = {re.sub(r"\d+", "", name) for name in classes}
    if are_classes and (len(stems) > 1 or not re.search(r"(?i)part|batch|images|patient|shard", stems.pop())):
        return
    if found := tables_in(root):
        raise PolytrainError(
            f"{found[0]} has no headings that polytrain knows, and the folder {classes[0]} is no class. Name the "
            "columns, as in 'data.columns={image: id, label: breed}', or set data.format=folders."
        )
    if are_classes:
        return
    raise PolytrainError(
        f"{root} has the classes {listing(classes)}, so there is nothing to tell apart. Give each class a folder of its "
        "own, or add a CSV file with the headings image and label."
    )
