"""A recipe: a family's data, network, loss and metrics, under a configuration."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from polytrain import losses, nn, optim, schedules
from polytrain.data.files import find_files
from polytrain.data.prefetch import prefetch, usable_cores
from polytrain.data.samples import Sample, Transform, mask_or_label
from polytrain.data.windows import Windows
from polytrain.durations import Duration
from polytrain.errors import PolytrainError, listing
from polytrain.families import config, settings
from polytrain.families.backbones import hub_name
from polytrain.families.samples import View, undamaged
from polytrain.nn.module import named_weights
from polytrain.protocols import Hook, LRSchedule, Metric, Tracker, Trainer
from polytrain.state import Result
from polytrain.tree import Tree

_USUAL_SIZE = 480, 640


class Recipe:
    """Derive from a built-in recipe, and override what should differ."""

    name: ClassVar[str]
    headline: ClassVar[str]
    """The metric that `stop` watches, and that picks the best checkpoint unless `best` names another."""
    best: ClassVar[str | None] = None
    best_phase: ClassVar[str | None] = None
    Config: ClassVar[type[config.Config]] = config.Config
    defaults: ClassVar[dict[str, Any]] = {}
    """Dotted keys. They add to the defaults of the base classes."""

    def __init__(self, values: settings.Settings | None = None) -> None:
        defaults = [settings.nested(vars(base).get("defaults", {})) for base in reversed(type(self).__mro__)]
        self.config: Any = settings.validate(
            self.Config, settings.merged({}, *defaults, settings.nested(values or {}))
        )
        self.script: str | None = None
        self.skipped_files = 0
        self._splits: dict[str, View] = {}

    # What a family defines.

    def dataset(self, split: str) -> Any:
        """The `Sample`s of "train" or "val", with the names of their classes as `classes`."""
        raise NotImplementedError

    def synthetic(self, size: int, seed: int) -> Any:
        """Made-up samples in memory, which a network can learn."""
        raise NotImplementedError

    def write_synthetic(self, folder: Path, size: int) -> None:
        """Made-up samples, in the family's file format."""
        raise NotImplementedError

    def transform(self, training: bool) -> Transform:
        raise NotImplementedError

    def network(self) -> nn.Module:
        """Pretrained weights and `optimizer.backbone_lr_scale` apply to its attribute `backbone`."""
        raise NotImplementedError

    def metrics(self) -> dict[str, Metric]:
        raise NotImplementedError

    def draw(self, image: np.ndarray, targets: Tree, outputs: Tree | None = None) -> np.ndarray:
        """A picture of one sample, with what the network made of it if that is given."""
        raise NotImplementedError

    def predict_files(self, trainer: Trainer, paths: Sequence[Path], out: Path) -> list[str]:
        """Write the predictions for `paths` into `out`, and give a line to show for each."""
        raise NotImplementedError

    # What families share.

    targets = staticmethod(mask_or_label)
    ignore_index: int | None = None
    windows: Windows | None = None
    """How evaluation cuts up inputs that are too large for the network."""

    @property
    def class_weights(self) -> list[float] | None:
        options = self.config.loss
        if options.class_weights is None and options.balance:
            options.class_weights = _class_weights(self.class_counts.sum(0), options.balance)
        if options.class_weights is not None and len(options.class_weights) != len(self.classes):
            raise PolytrainError(
                f"There are {len(options.class_weights)} loss.class_weights and {len(self.classes)} classes. Give one "
                "for each, or set it to null."
            )
        return options.class_weights

    def loss(self) -> Any:
        return losses.CrossEntropy(
            ignore_index=self.ignore_index,
            class_weights=self.class_weights,
            label_smoothing=self.config.loss.label_smoothing,
        )

    def schedule(self, length: int) -> LRSchedule:
        """`length` is the run's, in steps."""
        options, lr = self.config.schedule, self.config.lr
        decays: dict[str, LRSchedule] = {
            "cosine": schedules.Cosine(lr, length),
            "polynomial": schedules.Polynomial(lr, length, power=options.power),
            "multistep": schedules.MultiStep(lr, options.milestones, gamma=options.gamma),
            "constant": schedules.Constant(lr),
        }
        return schedules.Warmup(
            schedules.Floor(decays[options.name], options.floor), options.warmup, start=options.warmup_start
        )

    def optimizer(self, network: nn.Module, length: int) -> optim.Optimizer:
        options = self.config.optimizer
        groups = [optim.Group(pattern, frozen=True) for pattern in options.freeze]
        for group in options.groups:
            scale = schedules.MultiStep(group.lr_scale, group.milestones, gamma=group.gamma)
            groups.append(optim.Group(group.pattern, lr_scale=scale, weight_decay=group.weight_decay))
        trained = [name for name, weight in named_weights(network).items() if weight.trainable]
        rest = [
            name
            for own in optim.SGD(groups=groups).resolve(trained)
            if own.log_key == "lr"
            for name in own.parameters
        ]
        if any(name.startswith("backbone.") for name in rest):
            groups.append(optim.Group("backbone.*", lr_scale=options.backbone_lr_scale))
        if options.head_lr_scale != 1 and not all(name.startswith("backbone.") for name in rest):
            groups.append(optim.Group("*", lr_scale=options.head_lr_scale, name="head"))
        shared = {
            "weight_decay": options.weight_decay,
            "groups": groups,
            "base_batch_size": options.base_batch_size,
        }
        if options.name == "sgd":
            return optim.SGD(
                self.schedule(length), momentum=options.momentum, nesterov=options.nesterov, **shared
            )
        return (optim.AdamW if options.name == "adamw" else optim.Adam)(self.schedule(length), **shared)

    def hooks(self) -> list[Hook | Tracker]:
        """Hooks of your own, beside those that the configuration asks for."""
        return []

    def own_hooks(self, steps_per_epoch: int) -> list[Hook]:
        """Those that the family's own keys ask for."""
        return []

    def check_training_data(self) -> None:
        """Raise for data that cannot be trained on, and fill in the keys that follow from it."""
        if not len(self.split("train")):
            raise PolytrainError("There are no training samples. Add some, or lower data.val_share.")
        if not self.class_counts.any():
            ignored = f"Every training label is {self.ignore_index}, which is ignored"
            raise PolytrainError(
                f"{'Nothing is labelled' if self.ignore_index is None else ignored}. Check the labels."
            )

    def phases(self) -> dict[str, Duration]:
        return {}

    def load_pretrained(self, trainer: Any) -> None:
        if not hasattr(trainer.program.model, "backbone"):
            return
        source = (
            hub_name(self.config.model.backbone) if self.config.pretrained is True else self.config.pretrained
        )
        try:
            report = trainer.load(source, strict=False, add_prefix="backbone.")
        except PolytrainError as error:
            raise PolytrainError(f"pretrained: {error}\nTo train from scratch, set pretrained=false.") from None
        if odd := [name for name in [*report.mismatched, *report.missing] if name.startswith("backbone.")]:
            raise PolytrainError(
                f"The weights of {source} do not fit {listing(odd)}. Restore model.backbone and model.width, give "
                "other weights, or set pretrained=false."
            )

    def finish(self, trainer: Any, result: Result, out: str) -> None:
        """After a run that did not fail, on every replica."""

    def find_inputs(self, folder: Path) -> list[Path]:
        """What `predict` takes from a folder."""
        return find_files(folder)

    def labels_of(self, sample: Sample) -> np.ndarray:
        """Each label that counts towards class weights and balanced sampling."""
        return self.targets(sample) if sample.box_labels is None else sample.box_labels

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
            self._splits[name] = View(samples, indices, is_training=name == "train")
        return self._splits[name]

    def open_all(self, name: str) -> View:
        """A split with its damaged samples too, none of which has been read."""
        if not (size := self.config.data.synthetic):
            samples = self.dataset(name)
        else:
            samples = self.synthetic(size, 0) if name == "train" else self.synthetic(max(size // 4, 1), 1)
        return View(samples, range(len(samples)), is_training=name == "train")

    @property
    def classes(self) -> list[str]:
        if self.config.data.classes is None:
            if not hasattr(samples := self.split("train"), "classes"):
                raise PolytrainError(
                    "The data set has no `classes`. Give it that list of names, or set data.classes."
                )
            self.config.data.classes = list(samples.classes)
        return self.config.data.classes

    @property
    def root(self) -> str:
        if self.config.data.root is None:
            raise PolytrainError(
                f"The recipe {self.name} needs data. Pass --data DIR, or try it on made-up data with data.synthetic=64."
            )
        return self.config.data.root

    @property
    def workers(self) -> int:
        given = self.config.data.workers
        return min(max(usable_cores() // 2, 1), 8) if given is None else given

    @cached_property
    def class_counts(self) -> np.ndarray:
        """The labels of each class in each training sample."""
        return self.scan(self.split("train"))

    def count(self, labels: np.ndarray) -> np.ndarray:
        labels, classes = np.ravel(labels), len(self.classes)
        return np.bincount(labels[(labels >= 0) & (labels != self.ignore_index)], minlength=classes)[:classes]

    def scan(self, samples: Any) -> np.ndarray:
        """Count each sample's labels, which also finds bad files before training starts."""
        classes = len(self.classes)

        def count(start: int) -> np.ndarray:
            indices = range(start, min(start + 64, len(samples)))
            read = samples.check if hasattr(samples, "check") else lambda index: self.labels_of(samples[index])
            return np.array([self.count(read(index)) for index in indices], np.int32)

        parts = list(prefetch(count, range(0, len(samples), 64), 2 * self.workers))
        return np.concatenate(parts) if parts else np.zeros((0, classes), np.int32)

    def example(self, size: Sequence[int] | None) -> np.ndarray:
        """One input of an exported network. `size` counts where the network takes any."""
        if size is None and self.config.data.root is not None and Path(self.config.data.root).exists():
            size = self.split("val")[0].image.shape[:2]
        return self.prepare_image(np.zeros((*(size or _USUAL_SIZE), 3), np.uint8))

    def preprocessing(self) -> dict[str, Any]:
        """What a file needs before an exported network sees it, which normalises by itself."""
        transform = self.transform(training=False)
        steps = [
            {"name": getattr(step, "__name__", type(step).__name__), **getattr(step, "__dict__", {})}
            for step in getattr(transform, "transforms", [transform])
        ]
        return {"pixels": "RGB from 0 to 255, upright, channels last", "steps": steps}

    def prepare_image(self, image: np.ndarray) -> np.ndarray:
        """An image, or a video's frames, as evaluation would give it to the network."""
        return self.transform(training=False)(Sample(image), np.random.default_rng(0)).image


def _class_weights(counts: np.ndarray, balance: float) -> list[float]:
    """share ** -balance, scaled so that the average label weighs 1. A class without labels weighs 1."""
    if not counts.any():
        return [1.0] * len(counts)
    shares = counts / counts.sum()
    weights = np.where(counts > 0, shares, 1.0) ** -balance
    return np.where(counts > 0, weights / (weights @ shares), 1.0).round(6).tolist()
