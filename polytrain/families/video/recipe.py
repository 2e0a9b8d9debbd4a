"""The recipes `video` and `ucf101-c3d`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from polytrain import metrics, nn
from polytrain.data import Sample, Videos
from polytrain.data.datasets import videos
from polytrain.data.datasets.decoding import FrameCache, decode
from polytrain.data.samples import Samples, Transform
from polytrain.errors import PolytrainError, warn
from polytrain.families.common import config, drawing, mistakes, predicting, synthetic
from polytrain.families.common.mistakes import Judgement
from polytrain.families.common.predicting import Found
from polytrain.families.common.recipe import Recipe
from polytrain.families.video.network import C3D
from polytrain.families.video.planning import PLANNER
from polytrain.metrics.base import Metric
from polytrain.state import Trainer

_DIRECTIONS = ("down", "still", "up")


class _Data(config.Data):
    frames: config.Count = 8
    """The number of frames in a clip."""
    interval: config.Count = 4
    """The distance between a clip's frames: 1 takes every frame of the video, and 4 every fourth."""
    size: config.Count = 32
    """The side of the square frames that the network sees, in pixels."""
    side: config.Count = 40
    """The length of the shorter side at which videos are decoded, in pixels."""
    fold: config.Count = 1
    """Which of UCF101's pairs of training and test lists is used."""
    val_share: config.Chance = 0.2
    """The share of the videos that is held out for validation when the files make no split."""
    cache: str | None = None
    """The folder in which decoded frames are cached. With `null`, it is `~/.cache/polytrain/videos`."""
    cache_gb: config.Amount = 8.0
    """The largest size of the cache on disk, in GiB. Videos that do not fit are decoded at each use."""


class _Model(config.Section):
    width: config.Count = 16
    """The number of channels in the first stage. The later ones have 2, 4, 8 and 8 times as many."""
    depths: list[config.Count] = Field(default_factory=lambda: [1, 1, 1, 1])
    """The number of convolutions in each stage. There may be up to five stages."""
    batch_norm: bool = True
    """Whether each convolution is followed by batch norm."""
    strided: bool = True
    """Whether the first convolution has a stride in place of the first pooling, which is faster."""
    hidden: config.Natural = 0
    """The width of the fully connected layers fc6 and fc7. With 0, a global average takes their place."""
    dropout: config.Fraction = 0.3
    """The probability with which dropout zeroes a value after fc6 and fc7, or after the global average."""
    motion: bool = True
    """Whether each clip's mean frame is subtracted, which keeps a network with little data from learning the
    backgrounds.
    """


class _Augment(config.Augment):
    scale: config.Range = (0.75, 1.0)
    """The smallest and the largest side of a random square crop, as a share of the frame's shorter side.
    Evaluation crops the centre at the mean of the two.
    """


class _Evaluation(config.Evaluation):
    clips: config.Count = 5
    """The number of clips that are scored for each video, spread evenly over its length."""


class VideoConfig(config.Config):
    data: _Data = Field(default_factory=_Data)
    model: _Model = Field(default_factory=_Model)
    augment: _Augment = Field(default_factory=_Augment)
    eval: _Evaluation = Field(default_factory=_Evaluation)


class Video(Recipe):
    """The recipe `video`, which plans a C3D that classifies its videos."""

    name = "video"
    headline = "val/top1"
    splits = ("train", "val", "test")
    Config = VideoConfig
    _planner = PLANNER
    defaults: ClassVar[dict[str, Any]] = {
        "epochs": 26,
        "batch_size": 8,
        "lr": 3e-3,
        "pretrained": False,
        "log_every": "1ep",
        "loss.label_smoothing": 0.1,
        "schedule.name": "polynomial",
        "schedule.warmup": "1ep",
        "eval": {"every": "13ep", "batch_size": 4, "precise_batch_norm": 25},
    }

    @cached_property
    def _cache(self) -> FrameCache:
        return FrameCache(self.config.data.cache, self.config.data.cache_gb * 2**30)

    def dataset(self, split: str) -> Any:
        options = self.config.data.model_dump(include={"classes", "side", "fold", "val_share"})
        return Videos(self.root, split, **options, cache=self._cache)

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
            names = [
                f"{_DIRECTIONS[int(own.label or 0)]}/{split}{number:05d}.avi"
                for number, own in enumerate(samples)
            ]
            (lists / f"{split}list01.txt").write_text("\n".join(names) + "\n")
            for name, sample in zip(names, samples, strict=True):
                synthetic.write_video(folder / "videos" / name, sample.image)

    def transform(self, training: bool) -> Transform:
        data, augment = self.config.data, self.config.augment
        shape = data.frames, data.interval, data.size
        if training:
            return videos.RandomClip(*shape, augment.scale, augment.transform())
        return videos.EvenClips(*shape, self.config.eval.clips, sum(augment.scale) / 2)

    def network(self) -> nn.Module:
        data = self.config.data
        return C3D(len(self.classes), data.frames, data.size, **self.config.model.model_dump())

    def load_pretrained(self, trainer: Any) -> None:
        if (source := self.config.pretrained) is True:
            raise PolytrainError(
                "C3D has no weights to download. Give a file as pretrained, or set pretrained=false."
            )
        report = trainer.load(source, strict=False, add_prefix="backbone.")
        if report.mismatched or any(name.startswith("backbone.") for name in report.missing):
            warn(f"Of the weights in {source}: {report}.")

    def metrics(self) -> dict[str, Metric]:
        matrix = metrics.ConfusionMatrix(self.classes, per_class=("recall",))
        return {"top1": metrics.Accuracy(), "top5": metrics.TopK(5), "classes": matrix}

    def draw(self, image: np.ndarray, targets: Any, outputs: np.ndarray | None = None) -> np.ndarray:
        clip = image if image.ndim == 4 else image[len(image) // 2]
        text = f"true: {self.shown_classes[targets]}"
        if outputs is not None:
            top = predicting.top_classes(outputs, self.shown_classes)
            text += f", predicted: {top.names[0]} {top.scores[0]:.0%}"
        frames = clip[np.linspace(0, len(clip) - 1, 4).round().astype(int)]
        return drawing.captioned(drawing.sheet([drawing.fitted(frame, 96, 128) for frame in frames], 4), text)

    def example(self, size: Sequence[int] | None) -> np.ndarray:
        return self.prepare_image(np.zeros((1, self.config.data.side, self.config.data.side, 3), np.uint8))

    def find_inputs(self, folder: Path) -> list[Path]:
        return videos.find_videos(folder)

    def judge(self, targets: Any, outputs: np.ndarray) -> Judgement:
        return mistakes.of_class(targets, outputs)

    def predictions(self, trainer: Trainer, paths: Sequence[Path]) -> Found:
        for path in paths:
            logits = trainer.predict(self.prepare_image(decode(path, self.config.data.side))[None])[0]
            yield None, replace(predicting.top_classes(logits, self.classes), file=path)

    def write_predictions(self, found: Found, paths: Sequence[Path], out: Path) -> list[str]:
        return predicting.write_classes(found, [], out, self.shown_classes)


class UCF101C3D(Video):
    """The recipe `ucf101-c3d`, which trains the published C3D on UCF101."""

    name = "ucf101-c3d"
    defaults: ClassVar[dict[str, Any]] = {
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
        "schedule": {"name": "multistep", "warmup": 0, "milestones": [6400, 12800]},
        "eval": {"every": "5ep", "clips": 10, "precise_batch_norm": 200},
    }
