"""The recipe `classification`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image
from pydantic import Field

from polytrain import metrics, nn
from polytrain.data import ClassFolders, ListedImages, Sample, read_image, transforms
from polytrain.data.samples import Samples, Transform
from polytrain.families import config, drawing, results, synthetic
from polytrain.families.classification.network import Classifier
from polytrain.families.recipe import Recipe
from polytrain.protocols import Metric, Trainer

# Past this, a matrix is too large to read, and a key for each class floods the log.
_MOST_LISTED_CLASSES = 100
_CENTRE_SHARE = 0.875


class _Data(config.Data):
    size: config.Count = 160
    val_share: config.Fraction = 0.2
    keep_groups: bool = True


class _Augment(config.Augment):
    area: config.Range = (0.35, 1.0)


class ClassificationConfig(config.Config):
    data: _Data = Field(default_factory=_Data)
    model: config.Backbone = Field(default_factory=config.Backbone)
    augment: _Augment = Field(default_factory=_Augment)


class Classification(Recipe):
    name = "classification"
    headline = "val/accuracy"
    Config: ClassVar[type[config.Config]] = ClassificationConfig
    defaults: ClassVar[dict[str, Any]] = {
        "epochs": 5,
        "batch_size": 16,
        "lr": 3e-3,
        "optimizer.backbone_lr_scale": 0.1,
        "schedule.warmup": "0.5ep",
        "pictures.count": 12,
    }

    def dataset(self, split: str) -> Any:
        data = self.config.data
        if ListedImages.lists(self.root):
            return ListedImages(self.root, split, classes=data.classes, val_share=data.val_share)
        return ClassFolders(
            self.root, split, classes=data.classes, val_share=data.val_share, keep_groups=data.keep_groups
        )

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

    def transform(self, training: bool) -> Transform:
        size, augment = self.config.data.size, self.config.augment
        if not training:
            shrink = transforms.ResizeShorterSide(round(size / _CENTRE_SHARE))
            return transforms.Compose(shrink, transforms.CenterCrop(size))
        return transforms.Compose(transforms.RandomResizedCrop(size, augment.area), augment.transform())

    def network(self) -> nn.Module:
        return Classifier(self.config.model.build(), len(self.classes), self.config.model.dropout)

    def metrics(self) -> dict[str, Metric]:
        chosen: dict[str, Metric] = {"accuracy": metrics.Accuracy()}
        if len(self.classes) > 5:
            chosen["top5"] = metrics.TopK(5)
        if len(self.classes) <= _MOST_LISTED_CLASSES:
            chosen["classes"] = metrics.ConfusionMatrix(self.classes, per_class=("precision", "recall"))
        return chosen

    def draw(self, image: np.ndarray, targets: Any, outputs: np.ndarray | None = None) -> np.ndarray:
        lines = [f"true: {self.classes[targets]}"]
        if outputs is not None:
            lines.append("predicted: {} {:.0%}".format(*results.best_class(outputs, self.classes)))
        return drawing.captioned(drawing.fitted(image), *lines)

    def predict_files(self, trainer: Trainer, paths: Sequence[Path], out: Path) -> list[str]:
        found: list[tuple[str, float]] = []
        for start in range(0, len(paths), self.config.batch_size):
            images = [
                self.prepare_image(read_image(path)) for path in paths[start : start + self.config.batch_size]
            ]
            found += (results.best_class(logits, self.classes) for logits in trainer.predict(np.stack(images)))
        return results.save_classes(out, paths, found)
