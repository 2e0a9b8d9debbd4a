"""The recipe `classification`."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from PIL import Image
from pydantic import Field

from polytrain import losses, metrics, nn
from polytrain.data import ClassFolders, ListedImages, Sample, Subset, transforms
from polytrain.data.datasets.listed_images import is_folder_of_images
from polytrain.data.io import tables
from polytrain.data.samples import Samples, Transform, mask_or_label
from polytrain.data.transforms.images import LimitAspect
from polytrain.errors import PolytrainError, listing, require_choice
from polytrain.families.classification import linear_probe
from polytrain.families.classification.end_to_end import Classes
from polytrain.families.classification.multi_label import TagScores
from polytrain.families.classification.network import Classifier
from polytrain.families.classification.planning import PLANNER
from polytrain.families.common import config, drawing, mistakes, predicting, synthetic
from polytrain.families.common.end_to_end import ImagePipeline
from polytrain.families.common.mistakes import Judgement
from polytrain.families.common.planning import Planner
from polytrain.families.common.predicting import Found, Prediction
from polytrain.families.common.recipe import Recipe
from polytrain.families.common.settings import Settings
from polytrain.metrics.base import Metric
from polytrain.state import Trainer

# Past this, a matrix is too large to read, and a key for each class floods the log.
_MOST_LISTED_CLASSES = 100
_CENTRE_SHARE = 0.875


class _Data(config.Images):
    size: config.Count = 160
    """The side of the square image that the network sees, in pixels."""
    stretch: bool = False
    """Whether a whole image is stretched to the square, in place of having its centre cut out."""
    val_share: config.Fraction = 0.2
    """The share of each class that is held out for validation when the files make no split."""
    keep_groups: bool = True
    """Whether files whose names tell of one patient, video or original stay on the same side of a split that
    polytrain makes.
    """
    multi_label: bool | None = None
    """Whether an image may have any number of classes, which a CSV file lists. With `null`, the file shows that."""
    separator: str | None = Field(default=None, min_length=1)
    """What parts the classes in one cell of a CSV file. With `null`, it is found from the file."""


class _Evaluation(config.Evaluation):
    threshold: config.Chance = 0.5
    """With `data.multi_label`, the probability above which an image has a class."""


class _Augment(config.Augment):
    area: config.Range = (0.35, 1.0)
    """The smallest and the largest share of an image's area that a random crop covers."""


class ClassificationConfig(config.Config):
    head_init: Literal["random", "linear_probe"] = "random"
    """How the head starts: `random`, or `linear_probe`, fitted to the backbone's features of some training images."""
    data: _Data = Field(default_factory=_Data)
    model: config.PartlyTrainedBackbone = Field(default_factory=config.PartlyTrainedBackbone)
    augment: _Augment = Field(default_factory=_Augment)
    eval: _Evaluation = Field(default_factory=_Evaluation)


class Classification(Recipe):
    """The recipe `classification`, which fine-tunes a backbone on class folders or on images that a CSV file
    lists.
    """

    name = "classification"
    headline = "val/accuracy"
    splits = ("train", "val", "test")
    Config: ClassVar[type[config.Config]] = ClassificationConfig
    _planner: ClassVar[Planner | None] = PLANNER
    defaults: ClassVar[dict[str, Any]] = {
        "epochs": 5,
        "batch_size": 16,
        "lr": 3e-3,
        "optimizer.backbone_lr_scale": 0.1,
        "schedule.warmup": "0.5ep",
        "pictures.count": 12,
    }

    def __init__(self, values: Settings | None = None) -> None:
        super().__init__(values)
        self._follow_labels()

    @property
    def _is_multi_label(self) -> bool:
        return bool(getattr(self.config.data, "multi_label", False))

    def _follow_labels(self) -> None:
        if self._is_multi_label and self.headline == Classification.headline:
            vars(self)["headline"] = "val/map"

    def dataset(self, split: str) -> Any:
        data = self.config.data
        if data.format is not None:
            require_choice("data.format", data.format, ("folders", "csv"))
        if ListedImages.lists(self.root):
            options = data.model_dump(include={"classes", "val_share", "multi_label", "separator"})
            listed = ListedImages(self.root, split, **options)
            data.multi_label, data.separator = listed.multi_label, listed.separator
            self._follow_labels()
            return listed
        if data.multi_label:
            raise PolytrainError(
                f"data.multi_label needs a CSV file of the images' classes, and {self.root} has none."
            )
        folders = ClassFolders(
            self.root, split, classes=data.classes, val_share=data.val_share, keep_groups=data.keep_groups
        )
        if data.classes is None and data.repeats != "keep" and data.format is None:
            _require_true_classes(Path(self.root), folders.classes)
        return folders

    def labels_of(self, sample: Sample) -> np.ndarray:
        return np.asarray(sample.label) if self._is_multi_label else super().labels_of(sample)

    def targets(self, sample: Sample) -> Any:
        if not self._is_multi_label:
            return mask_or_label(sample)
        flags = np.zeros(len(self.classes), np.float32)
        flags[sample.label] = 1
        return flags

    def loss(self) -> Any:
        if not self._is_multi_label:
            return super().loss()
        if self.class_weights is not None or self.config.loss.label_smoothing:
            raise PolytrainError(
                "The keys under loss are for one class in each image. Leave them out, or set data.balanced=true."
            )
        return losses.BinaryCrossEntropy()

    def synthetic(self, size: int, seed: int) -> Samples:
        rng, side = np.random.default_rng(seed), self.config.data.size
        labels = [index % len(synthetic.CLASSES) for index in range(size)]
        samples = [Sample(synthetic.scene(rng, (side, side), [label]).image, label) for label in labels]
        return Samples(samples, synthetic.CLASSES)

    def write_synthetic(self, folder: Path, size: int) -> None:
        for seed, split in enumerate(("train", "val")):
            samples = self.synthetic(size, seed)
            for number, sample in enumerate(samples):
                path = folder / split / samples.classes[sample.label or 0] / f"{number:05d}.jpg"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(sample.image.squeeze()).save(path)

    @property
    def _shrinking(self) -> Any:  # type: ignore[override]
        return self._largest_factor if self.config.effort and self._is_built_in("transform") else None

    def _largest_factor(self, size: Sequence[int]) -> float:
        return self.config.data.size / min(self.config.augment.area[0] ** 0.5, _CENTRE_SHARE) / min(size)

    def transform(self, training: bool) -> Transform:
        size, augment = self.config.data.size, self.config.augment
        if self.config.data.stretch and not training:
            return transforms.Resize(size)
        if not training:
            shrink = transforms.ResizeShorterSide(round(size / _CENTRE_SHARE))
            return transforms.Compose(LimitAspect(), shrink, transforms.CenterCrop(size))
        square = [transforms.Resize(round(size / _CENTRE_SHARE))] if self.config.data.stretch else []
        return transforms.Compose(
            *square, transforms.RandomResizedCrop(size, augment.area), augment.transform()
        )

    def network(self) -> nn.Module:
        model = self.config.model
        backbone = model.partly_frozen(model.build(self.config.seed, side=self.config.data.size, pooled=True))
        return Classifier(backbone, len(self.classes), model.dropout)

    def check_training_data(self) -> None:
        super().check_training_data()
        if self._wants_probe and not self._can_probe:
            raise PolytrainError(
                "head_init=linear_probe needs the built-in classifier and one class in each image. Leave the key out."
            )

    @property
    def _wants_probe(self) -> bool:
        return getattr(self.config, "head_init", None) == "linear_probe"

    @property
    def _can_probe(self) -> bool:
        is_own = type(self).network is Classification.network and self._is_built_in("targets", "labels_of")
        return is_own and not self._is_multi_label

    def _start_head(self, trainer: Trainer, loader_of: Callable[[Any], Any]) -> None:
        if self._wants_probe:
            samples, counts = Subset(self._training_samples, linear_probe.MOST_SAMPLES), self.label_counts
            labels = np.zeros(counts.shape[0], int)
            labels[counts.samples] = counts.labels
            linear_probe.start_head(trainer, loader_of(samples), labels[samples.indices], len(self.classes))

    def metrics(self) -> dict[str, Metric]:
        if self._is_multi_label:
            return {"": TagScores(self.classes, self.config.eval.threshold)}
        chosen: dict[str, Metric] = {"accuracy": metrics.Accuracy()}
        if len(self.classes) > 5:
            chosen["top5"] = metrics.TopK(5)
        if len(self.classes) <= _MOST_LISTED_CLASSES:
            chosen["classes"] = metrics.ConfusionMatrix(self.classes, per_class=("precision", "recall"))
        return chosen

    def _top(self, logits: np.ndarray) -> Prediction:
        return predicting.top_classes(
            logits, self.classes, self.config.eval.threshold if self._is_multi_label else None
        )

    def draw(self, image: np.ndarray, targets: Any, outputs: np.ndarray | None = None) -> np.ndarray:
        names = self.shown_classes
        lines = [
            f"true: {', '.join(names[own] for own in (np.flatnonzero(targets) if self._is_multi_label else [targets]))}"
        ]
        if outputs is not None:
            top = self._top(outputs)
            found = (
                f"{names[label]} {chance:.0%}" for label, chance in zip(top.labels, top.scores, strict=True)
            )
            lines.append(f"predicted: {', '.join(found)}")
        return drawing.captioned(drawing.fitted(image), *lines)

    def judge(self, targets: Any, outputs: np.ndarray) -> Judgement:
        if not self._is_multi_label:
            return mistakes.of_class(targets, outputs)
        wrong = np.setxor1d(self._top(outputs).labels, np.flatnonzero(targets))
        return Judgement(float(np.abs(outputs[wrong]).sum()), f"{len(wrong)} wrong")

    def predict_images(self, trainer: Trainer, images: Sequence[np.ndarray]) -> list[Prediction]:
        return list(map(self._top, trainer.predict(np.stack(list(map(self.prepare_image, images))))))

    def write_predictions(self, found: Found, paths: Sequence[Path], out: Path) -> list[str]:
        return predicting.write_classes(found, paths, out, self.shown_classes)

    def preprocessing(self) -> dict[str, Any]:
        after = (
            {"output": "logits for sigmoid", "threshold": self.config.eval.threshold}
            if self._is_multi_label
            else {"output": "logits for softmax"}
        )
        return super().preprocessing() | {"postprocessing": after}

    def pipeline(self) -> ImagePipeline:
        size = self.config.data.size
        shorter_side = None if self.config.data.stretch else round(size / _CENTRE_SHARE)
        return Classes(self.bands, shorter_side, size, self._is_multi_label)


def _require_true_classes(root: Path, classes: Sequence[str]) -> None:
    """Folders such as `images`, or `part_1` and `part_2` beside a table, mean that the labels are somewhere else."""
    are_classes = len(classes) > 1 and not all(map(is_folder_of_images, classes))
    stems = {re.sub(r"\d+", "", name) for name in classes}
    if are_classes and (len(stems) > 1 or not re.search(r"(?i)part|batch|images|patient|shard", stems.pop())):
        return
    if found := tables.tables_in(root):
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
