"""The recipes `video` and `ucf101-c3d`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from polytrain import metrics, nn
from polytrain.data import Sample, Videos
from polytrain.data.datasets.decoding import FrameCache, decode
from polytrain.data.datasets.videos import find_videos
from polytrain.data.samples import Samples, SampleSet, Transform
from polytrain.data.transforms.clips import EvenClips, RandomClip
from polytrain.errors import PolytrainError, warn
from polytrain.families.common import drawing, synthetic
from polytrain.families.common.data import RecipeData
from polytrain.families.common.lifecycle import Lifecycle
from polytrain.families.common.predicting import ClassPredictor, Predict, Predictions
from polytrain.families.common.recipe import Recipe
from polytrain.families.video.config import VideoConfig
from polytrain.families.video.network import C3D
from polytrain.families.video.planning import VideoPlanner
from polytrain.metrics.base import Metric
from polytrain.trainer import Trainer
from polytrain.utils.tree import Tree

_DIRECTIONS = ("down", "still", "up")


class _VideoData(RecipeData):
    config: VideoConfig

    def synthetic(self, size: int, seed: int) -> Samples:
        """A rectangle that moves down, stays or moves up."""
        rng, data, samples = np.random.default_rng(seed), self.config.data, []
        for number in range(size):
            mask = synthetic.blocks(rng, (data.side, data.side + data.side // 3), [int(rng.integers(1, 4))])
            label, times = number % len(_DIRECTIONS), range(data.frames * data.interval + 2)
            masks = np.stack([np.roll(mask, (1 - label) * time, 0) for time in times])
            samples.append(Sample(synthetic.painted(rng, masks), label))
        return Samples(samples, _DIRECTIONS)

    def write_synthetic(self, folder: Path, size: int) -> None:
        (lists := folder / "ucfTrainTestlist").mkdir(parents=True, exist_ok=True)
        (lists / "classInd.txt").write_text("".join(f"{n} {name}\n" for n, name in enumerate(_DIRECTIONS, 1)))
        for seed, split in enumerate(("train", "test")):
            samples = self.synthetic(size, seed)
            names = [f"{_DIRECTIONS[at % len(_DIRECTIONS)]}/{split}{at:05d}.avi" for at in range(size)]
            (lists / f"{split}list01.txt").write_text("\n".join(names) + "\n")
            for name, sample in zip(names, samples, strict=True):
                synthetic.write_video(folder / "videos" / name, sample.image)


class _VideoPredictor(ClassPredictor):
    config: VideoConfig

    def draw(self, image: np.ndarray, targets: Tree, outputs: Tree | None = None) -> np.ndarray:
        clip = image if image.ndim == 4 else image[len(image) // 2]
        frames = clip[np.linspace(0, len(clip) - 1, 4).round().astype(int)]
        strip = drawing.sheet([drawing.fitted(frame, 96, 128) for frame in frames], 4)
        return drawing.captioned(strip, *self.captions(targets, outputs))

    def example(self, size: Sequence[int] | None) -> np.ndarray:
        return self.prepare_image(np.zeros((1, self.config.data.side, self.config.data.side, 3), np.uint8))

    def find_inputs(self, folder: Path) -> list[Path]:
        return find_videos(folder)

    def predict_files(self, predict: Predict, paths: Sequence[Path]) -> Predictions:
        for path in paths:
            (prediction,) = self.predict_images(predict, [decode(path, self.config.data.side)])
            yield None, replace(prediction, file=path)


class _VideoLifecycle(Lifecycle):
    def load_pretrained(self, trainer: Trainer, network: nn.Module, source: bool | str) -> None:
        if not isinstance(source, str):
            raise PolytrainError(
                "C3D has no weights to download. Give a file as pretrained, or set it to false."
            )
        report = trainer.load(source, strict=False, add_prefix="backbone.")
        if report.mismatched or any(name.startswith("backbone.") for name in report.missing):
            warn(f"Of the weights in {source}: {report}.")


class Video(Recipe):
    """The recipe `video`, which plans a C3D that classifies its videos."""

    name = "video"
    headline = "val/top1"
    splits = ("train", "val", "test")
    config: VideoConfig
    Config = VideoConfig
    Data = _VideoData
    Planner = VideoPlanner
    Predictor = _VideoPredictor
    Lifecycle = _VideoLifecycle
    defaults: ClassVar[dict[str, Any]] = {
        "effort": "default",
        "epochs": 26,
        "batch_size": 8,
        "pretrained": False,
        "log_every": "1ep",
        "loss.label_smoothing": 0.1,
        "schedule.name": "polynomial",
        "eval": {"batch_size": 4, "precise_batch_norm": 25},
    }

    @cached_property
    def _cache(self) -> FrameCache:
        return FrameCache(self.config.data.cache, self.config.data.cache_gb * 2**30)

    def dataset(self, split: str) -> SampleSet:
        options = self.config.data.model_dump(include={"classes", "side", "fold", "val_share"})
        return Videos(self.data.root, split, **options, cache=self._cache)

    def transform(self, training: bool) -> Transform:
        data, augment = self.config.data, self.config.augment
        shape = data.frames, data.interval, data.size
        if training:
            return RandomClip(*shape, augment.scale, augment.transform())
        return EvenClips(*shape, self.config.eval.clips, sum(augment.scale) / 2)

    def network(self) -> nn.Module:
        data = self.config.data
        return C3D(len(self.classes), data.frames, data.size, **self.config.model.model_dump())

    def metrics(self) -> dict[str, Metric]:
        matrix = metrics.ConfusionMatrix(self.classes, per_class=("recall",))
        return {"top1": metrics.Accuracy(), "top5": metrics.TopK(5), "classes": matrix}


class UCF101C3D(Video):
    """The recipe `ucf101-c3d`, which trains the published C3D on UCF101."""

    name = "ucf101-c3d"
    defaults: ClassVar[dict[str, Any]] = {
        "effort": None,
        "epochs": 45,
        "batch_size": 30,
        "lr": 1e-3,
        "log_every": 50,
        "data": {"frames": 16, "interval": 1, "size": 112, "side": 128},
        "model": {
            "width": 64,
            "depths": [1, 1, 2, 2, 2],
            "batch_norm": False,
            "strided": False,
            "hidden": 4096,
            "dropout": 0.5,
            "motion": False,
        },
        "augment": {"scale": [0.875, 0.875], "brightness": 0, "contrast": 0, "saturation": 0},
        "loss.label_smoothing": 0,
        "optimizer": {"name": "sgd", "weight_decay": 5e-4, "head_lr_scale": 10},
        "schedule": {"name": "multistep", "milestones": [6400, 12800]},
        "eval": {"every": "5ep", "clips": 10, "precise_batch_norm": 200},
    }
