"""A recipe: a family's data, network, loss and metrics, under a configuration."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from polytrain import losses, nn, optim
from polytrain.data.datasets.decoding import VIDEO_SUFFIXES
from polytrain.data.io.bands import Bands
from polytrain.data.io.files import find_files, read_image
from polytrain.data.listing import account, index
from polytrain.data.loading.prefetch import usable_cores
from polytrain.data.loading.windows import Windows
from polytrain.data.samples import Sample, Transform, mask_or_label
from polytrain.data.transforms.images import GREY
from polytrain.distributed.replicas import on_chief
from polytrain.errors import PolytrainError, listing
from polytrain.families.backbones import TimmBackbone, for_bands, hub_name
from polytrain.families.common import config, predicting, settings
from polytrain.families.common.end_to_end import ImagePipeline
from polytrain.families.common.mistakes import Judgement
from polytrain.families.common.optimizers import make_optimizer, make_schedule
from polytrain.families.common.planning import Plan, Planner
from polytrain.families.common.predicting import Found, Prediction
from polytrain.families.common.samples import Shrunk, View, undamaged
from polytrain.families.splits import opening
from polytrain.families.splits.counts import LabelCounts
from polytrain.families.splits.kept_split import KeptSplit
from polytrain.hooks.base import Hook
from polytrain.metrics.base import Metric
from polytrain.nn.translated import Translated
from polytrain.schedules import LRSchedule
from polytrain.state import Result, Trainer
from polytrain.trackers.base import Tracker
from polytrain.utils import lettering
from polytrain.utils.durations import Duration
from polytrain.utils.tree import Tree
from polytrain.weights import reading

_USUAL_SIZE = 480, 640
_RESIZING = (
    "Sides are rounded. OpenCV's INTER_AREA is used if a side shrinks to less than half, and else INTER_LINEAR."
)
_RULES = {
    "LimitAspect": "Crop the centre, so that no side is over `ratio` times the other.",
    "Resize": f"Resize to `size`. {_RESIZING}",
    "ResizeShorterSide": f"Resize so that the shorter side is `size`. {_RESIZING}",
    "FitInside": f"Resize by the largest factor that fits `size` (height, width), or with `stretch` to it. {_RESIZING}",
    "CenterCrop": "Crop `size` from the offset (side - size) // 2.",
    "PadTo": "Pad the bottom and the right with `fill`, up to `size` (height, width).",
    "PadToMultiple": "Pad the bottom and the right with `fill`, up to a multiple of `multiple`. Crop the output back.",
}


class Recipe:
    """What all recipes share. To write your own, derive from a built-in recipe and override what should differ.

    Args:
        values: Keys that override the recipe's defaults, dotted or nested. The methods read the result as
            `self.config`.
    """

    name: ClassVar[str]
    headline: ClassVar[str]
    """The metric that `stop` watches, and that picks the best checkpoint unless `best` names another."""
    best: ClassVar[str | None] = None
    best_phase: ClassVar[str | None] = None
    Config: ClassVar[type[config.Config]] = config.Config
    defaults: ClassVar[dict[str, Any]] = {}
    """Defaults for keys, dotted or nested. They are laid over the defaults of the base classes."""
    splits: ClassVar[tuple[str, ...]] = ("train", "val")
    """The splits that `dataset` knows. A class with a `dataset` of its own has a test split only if it says so here."""
    _planner: ClassVar[Planner | None] = None

    def __init__(self, values: settings.Settings | None = None) -> None:
        given = settings.nested(values or {})
        given = self._planner.without_auto(given) if self._planner else given
        bases = type(self).__mro__[::-1]
        defaults = [settings.nested(vars(base).get("defaults", {})) for base in bases]
        self.config: Any = settings.validate(self.Config, settings.merged({}, *defaults, given))
        family = max(at for at, base in enumerate(bases) if "_planner" in vars(base))
        # By dotted key. A class that derives from a family's recipe chooses its defaults as a user does.
        self._chosen = settings.flat(settings.merged({}, *defaults[family + 1 :], given))
        self._given, self._old_key = given, self._planner and self._planner.old_key_in(self._chosen)
        if "effort" not in self._chosen and self._planner and type(self) is bases[family] and not self._old_key:
            self.config.effort = "default"
        self._plan: Plan | None = None
        self.account = account.Account()
        self.script: str | None = None
        self.skipped_files = 0
        self._splits: dict[str, View] = {}
        self.kept_split = KeptSplit(self)

    # What a family defines.

    def dataset(self, split: str) -> Any:
        """Returns a sequence of `data.Sample`s, with the names of their classes in the attribute `classes`.

        Args:
            split: `"train"` or `"val"`, or `"test"` if `splits` has it.
        """
        raise NotImplementedError

    def synthetic(self, size: int, seed: int) -> Any:
        """Made-up samples in memory, which a network can learn."""
        raise NotImplementedError

    def write_synthetic(self, folder: Path, size: int) -> None:
        """Made-up samples, in the family's file format."""
        raise NotImplementedError

    def transform(self, training: bool) -> Transform:
        """Returns the function of a sample and a NumPy generator that prepares the sample for the network.

        Args:
            training: Whether the samples are for training, and so should be augmented.
        """
        raise NotImplementedError

    def network(self) -> nn.Module:
        """Returns the portable model, or a torch model, which then takes its images channels-last.

        Pretrained weights and `optimizer.backbone_lr_scale` apply to its attribute `backbone`.
        """
        raise NotImplementedError

    def metrics(self) -> dict[str, Metric]:
        """Returns the metrics by name. One of them must give the recipe's headline metric."""
        raise NotImplementedError

    def draw(self, image: np.ndarray, targets: Tree, outputs: Tree | None = None) -> np.ndarray:
        """A picture of one sample, with what the network made of it if that is given."""
        raise NotImplementedError

    def judge(self, targets: Tree, outputs: Tree) -> Judgement:
        """How wrong the network was on one sample."""
        raise NotImplementedError

    def predict_images(self, trainer: Trainer, images: Sequence[np.ndarray]) -> list[Prediction]:
        """The final results for images of any sizes."""
        raise NotImplementedError

    def write_predictions(self, found: Found, paths: Sequence[Path], out: Path) -> list[str]:
        """Write what `predictions` gives into `out`, and give a line to show for each input."""
        raise NotImplementedError

    def pipeline(self) -> ImagePipeline:
        """What an end-to-end export holds round the network."""
        raise PolytrainError(
            f"The recipe {self.name} has no end-to-end export, as only the image recipes do. Leave the option out."
        )

    # What families share.

    targets = staticmethod(mask_or_label)
    ignore_index: int | None = None
    windows: Windows | None = None
    """How evaluation cuts up inputs that are too large for the network."""
    unstable_outputs: tuple[str, ...] = ()
    """The network's outputs that rounding may tip, and that the check of an export therefore leaves out."""

    def is_given(self, key: str) -> bool:
        """Whether the user, a stored run or a recipe's own defaults have set it."""
        section, _, name = key.partition(".")
        layers = [
            self._given,
            *(settings.nested(vars(base).get("defaults", {})) for base in type(self).__mro__),
        ]
        return any(name in (layer.get(section) or {}) for layer in layers)

    def _make_plan(self) -> None:
        """Fit the keys that were left out to the training data, once."""
        if self.config.effort is None or self._plan is not None:
            return
        if self._planner is None:
            raise PolytrainError(f"The recipe {self.name} makes no plan. Leave effort out, and set epochs.")
        if not len(self.split("train")):
            self._require_labels()
        plan = Plan(
            self.config,
            self._chosen,
            keeps_network=bool(self._old_key) or not self._is_built_in("network", "loss"),
        )
        self._planner.fill(plan, self)
        if self.config.data.synthetic:
            # Made-up samples have the sizes of the keys.
            self._splits.clear()
            vars(self).pop("label_counts", None)
        self._plan = plan

    @property
    def _planned_keys(self) -> set[str]:
        """Those whose values are not known before the data is."""
        if self._planner is None or self.config.effort is None:
            return set()
        return {*self._planner.keys, *self._planner.old_keys} - self._chosen.keys()

    def _is_built_in(self, *methods: str) -> bool:
        return all(getattr(type(self), own).__module__.startswith("polytrain.") for own in methods)

    _shrinking: Callable[[Sequence[int]], float] | None = None
    """The factor by which a training image of some size may be shrunk ahead of its augmentation."""

    @cached_property
    def _training_samples(self) -> Any:
        if self._shrinking is None:
            return self.split("train")
        # Each process has a memory of its own.
        room = self.config.data.cache_gb * 2**30 / (max(self.workers, 1) if self.config.data.processes else 1)
        return Shrunk(self.split("train"), self._shrinking, room)

    def predictions(self, trainer: Trainer, paths: Sequence[Path]) -> Found:
        if self.bands is not None and (video := next(filter(predicting.is_video, paths), None)):
            raise PolytrainError(
                f"{video} is a video in RGB, and the run was trained on other bands. Give images like those."
            )
        opening.require_visible(self.config.data, paths)
        predict = partial(self.predict_images, trainer)
        return predicting.in_images(paths, self.bands or read_image, predict, self.config.batch_size)

    def predict_files(self, trainer: Trainer, paths: Sequence[Path], out: Path) -> list[str]:
        """Write the predictions for `paths` into `out`, and give a line to show for each."""
        return self.write_predictions(self.predictions(trainer, paths), paths, out)

    def for_scoring(self, samples: View) -> Any:
        return samples

    @cached_property
    def shown_classes(self) -> list[str]:
        """As pictures name them."""
        return lettering.legible(self.classes)

    def portable_network(self) -> nn.Module:
        return own if isinstance(own := self.network(), nn.Module) else nn.from_torch(own)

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

    def loss(self) -> Any:
        """Returns the loss. By default it is the cross-entropy, with the recipe's class weights and label
        smoothing.
        """
        return losses.CrossEntropy(
            ignore_index=self.ignore_index,
            class_weights=self.class_weights,
            label_smoothing=self.config.loss.label_smoothing,
            class_axis=-1,
        )

    def schedule(self, length: int) -> LRSchedule:
        """Returns the learning-rate schedule. By default the keys under `schedule` describe it.

        Args:
            length: The length of the run, in steps.
        """
        return make_schedule(self.config.schedule, self.config.lr, length)

    def optimizer(self, network: nn.Module, length: int) -> optim.Optimizer:
        return make_optimizer(self.config.optimizer, network, self.schedule(length))

    def hooks(self) -> list[Hook | Tracker]:
        """Returns hooks and trackers of your own, which are added to those that the keys ask for."""
        return []

    def own_hooks(self, steps_per_epoch: int) -> list[Hook]:
        """Those that the family's own keys ask for."""
        return []

    def check_training_data(self) -> None:
        """Raise for data that cannot be trained on, and fill in the keys that follow from it."""
        self._require_labels()

    def _require_labels(self) -> None:
        if not len(self.split("train")):
            raise PolytrainError("There are no training samples. Add some, or lower data.val_share.")
        if not len(self.label_counts.counts):
            ignored = f"Every training label is {self.ignore_index}, which is ignored"
            raise PolytrainError(
                f"{'Nothing is labelled' if self.ignore_index is None else ignored}. Check the labels."
            )

    def phases(self) -> dict[str, Duration]:
        return {}

    def load_pretrained(self, trainer: Any) -> None:
        if not hasattr(trainer.program.model, "backbone") or isinstance(trainer.program.model, Translated):
            return
        if isinstance(backbone := trainer.program.model.backbone, TimmBackbone):
            trainer.load(backbone.pretrained(self.config.pretrained), strict=False, add_prefix="backbone.")
            return
        source = (
            hub_name(self.config.model.backbone) if self.config.pretrained is True else self.config.pretrained
        )
        try:
            is_rgb = getattr(backbone, "bands", None) in (None, 3)
            weights = source if is_rgb else on_chief(trainer.strategy, lambda: _with_stem_for(source, backbone))
            report = trainer.load(weights, strict=False, add_prefix="backbone.")
        except PolytrainError as error:
            raise PolytrainError(f"pretrained: {error} To train from scratch, set pretrained=false.") from None
        if odd := [name for name in [*report.mismatched, *report.missing] if name.startswith("backbone.")]:
            raise PolytrainError(
                f"The weights of {source} do not fit {listing(odd)}. Restore model.backbone and model.width, give "
                "other weights, or set pretrained=false."
            )

    def _start_head(self, trainer: Trainer, loader_of: Callable[[Any], Any]) -> None:
        """Before the first step of a new run. `loader_of` gives the batches of some samples, without augmentation."""

    def finish(self, trainer: Any, result: Result, out: str) -> None:
        """After a run that did not fail, on every replica."""

    def find_inputs(self, folder: Path) -> list[Path]:
        """What `predict` takes from a folder."""
        return find_files(folder, with_copies=True) + find_files(folder, VIDEO_SUFFIXES, with_copies=True)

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
            self._splits[name] = replace(whole, indices=indices)
        return self._splits[name]

    def open_all(self, name: str) -> View:
        """A split with its damaged samples too, none of which has been read."""
        if not (size := self.config.data.synthetic):
            with opening.reading(self.config.data, self.account):
                samples = self.kept_split.dataset(name)
        else:
            samples = self.synthetic(size, 0) if name == "train" else self.synthetic(max(size // 4, 1), 1)
        if getattr(self.config.data, "pixels", "rgb") != "rgb":
            self._keep_bands(samples if name == "train" else None)
        if hasattr(samples, "image_file"):
            opening.require_visible(self.config.data, map(samples.image_file, range(len(samples))))
        return View(samples, range(len(samples)), name == "train", self.bands is not None)

    def _keep_bands(self, training: Any) -> None:
        data = self.config.data
        if training is None and (data.pixels == "auto" or data.mean is None):
            training = self.open_all("train").samples
        # A network or a transform of the user's own expects RGB.
        opening.settle_pixels(self.config, training, self._is_built_in("network", "transform"))
        if (bands := self.bands) is not None:
            for reader in self.kept_split.readers():
                reader._read_image = bands

    @property
    def bands(self) -> Bands | None:
        """What reads the images, if they keep their depth and bands."""
        data = self.config.data
        return (
            Bands(data.dtype, data.mean, data.std)
            if getattr(data, "pixels", None) == "bands" and data.mean
            else None
        )

    @property
    def has_test_split(self) -> bool:
        owner = next(kind for kind in type(self).__mro__ if "dataset" in vars(kind))
        declared = next(kind for kind in type(self).__mro__ if "splits" in vars(kind))
        return "test" in self.splits and issubclass(declared, owner) and not self.config.data.synthetic

    def score_test_split(self) -> None:
        """From here on, the test split stands where the validation split did."""
        if not self.has_test_split or not len(self.split("test")):
            raise PolytrainError(
                f"{self.config.data.root or self.name} has no labelled test split. Put one in a folder or a list that is "
                "called test, or score other data with --data."
            )
        self._splits["val"] = self.split("test")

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
    def label_counts(self) -> LabelCounts:
        """The labels of each class in each training sample."""
        return self.scan(self.split("train"))

    @property
    def class_counts(self) -> np.ndarray:
        """The same as a table, with a row for each sample."""
        return self.label_counts.dense()

    def scan(self, samples: Any) -> LabelCounts:
        """Count each sample's labels, which also finds bad files before training starts."""
        read = samples.check if hasattr(samples, "check") else lambda at: self.labels_of(samples[at])
        counts = LabelCounts.scan(read, (len(samples), len(self.classes)), self.ignore_index, 2 * self.workers)
        index.save()
        return counts

    def example(self, size: Sequence[int] | None) -> np.ndarray:
        """One input of an exported network. `size` counts where the network takes any."""
        if size is None and self.config.data.root is not None and Path(self.config.data.root).exists():
            # An export needs no data, so nothing that has become of it stops one.
            with suppress(PolytrainError, IndexError):
                size = self.split("val")[0].image.shape[:2]
        return self.prepare_image(self.blank_image(size or _USUAL_SIZE))

    def blank_image(self, size: Sequence[int]) -> np.ndarray:
        return (
            np.zeros((*size, 3), np.uint8)
            if self.bands is None
            else np.zeros((*size, len(self.bands.mean)), np.float32)
        )

    def preprocessing(self) -> dict[str, Any]:
        """What a file needs before an exported network sees it, which normalises by itself."""
        transform = self.transform(training=False)
        steps = [
            {"name": getattr(step, "__name__", type(step).__name__), **getattr(step, "__dict__", {})}
            for step in getattr(transform, "transforms", [transform])
        ]
        facts = {"pixels": "RGB from 0 to 255, upright, channels last", "fill": list(GREY)}
        if (bands := self.bands) is not None:
            pixels = "float32, upright, bands last: (value - mean) / std, and 0 for a missing value"
            facts = {
                "pixels": pixels,
                "mean": list(bands.mean),
                "std": list(bands.std),
                "fill": [0] * len(bands.mean),
            }
        return facts | {
            "steps": steps,
            "rules": {own["name"]: _RULES[own["name"]] for own in steps if own["name"] in _RULES},
        }

    def prepare_image(self, image: np.ndarray) -> np.ndarray:
        """An image, or a video's frames, as evaluation would give it to the network."""
        sample = Sample(image, is_standardised=self.bands is not None)
        return self.transform(training=False)(sample, np.random.default_rng(0)).image


def _with_stem_for(source: str, backbone: Any) -> dict[str, np.ndarray]:
    arrays, name = reading.read(source).arrays, backbone.stem_kernel
    is_rgb = name in arrays and arrays[name].shape[1] == 3
    return arrays | ({name: for_bands(arrays[name], backbone.bands)} if is_rgb else {})


def _class_weights(counts: np.ndarray, balance: float) -> list[float]:
    """share ** -balance, scaled so that the average label weighs 1. A class without labels weighs 1."""
    if not counts.any():
        return [1.0] * len(counts)
    shares = counts / counts.sum()
    weights = np.where(counts > 0, shares, 1.0) ** -balance
    return np.where(counts > 0, weights / (weights @ shares), 1.0).round(6).tolist()
