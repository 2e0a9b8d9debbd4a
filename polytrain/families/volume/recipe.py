"""The recipes `volume` and `knee-vnet`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from polytrain import losses, metrics, nn
from polytrain.data import Loader, Volumes, Windows, transforms
from polytrain.data.datasets.volumes import IGNORED, Preparation, resampled
from polytrain.data.formats import cases
from polytrain.data.io import files, nifti, tfrecords
from polytrain.data.samples import Sample, Samples, Transform
from polytrain.data.transforms import volumes
from polytrain.errors import PolytrainError, listing
from polytrain.families.assembly import score_best
from polytrain.families.common import mistakes, results, synthetic
from polytrain.families.common.mistakes import Judgement
from polytrain.families.common.predicting import Found, Prediction
from polytrain.families.common.recipe import Recipe
from polytrain.families.volume import pictures
from polytrain.families.volume.config import VolumeConfig
from polytrain.families.volume.network import VNet, middle_slice
from polytrain.families.volume.planning import PLANNER
from polytrain.metrics.base import Metric
from polytrain.state import Result, Trainer
from polytrain.storage.paths import AnyPath


class Volume(Recipe):
    """The recipe `volume`, which plans a V-Net that segments its volumes."""

    name = "volume"
    headline = "val/dice"
    splits = ("train", "val", "test")
    Config = VolumeConfig
    _planner = PLANNER
    defaults: ClassVar[dict[str, Any]] = {
        "epochs": 25,
        "batch_size": 2,
        "lr": 1e-2,
        "pretrained": False,
        "log_every": 200,
        "schedule.name": "polynomial",
        "schedule.warmup": "1ep",
        "eval.every": "25ep",
        "optimizer.weight_decay": 0.05,
        "eval.batch_size": 1,
        "eval.window": [40, 56, 48],
        "checkpoint_every": "4ep",
    }

    @property
    def _preparation(self) -> Preparation:
        data = self.config.data
        return Preparation(data.window, data.spacing, data.binary, data.remap or {})

    @property
    def ignore_index(self) -> int | None:  # type: ignore[override]
        return None if self.config.data.ignore_index is None else IGNORED

    @property
    def _slice_axis(self) -> int | None:
        return self.config.model.slice_axis if self.config.model.predict_slice else None

    def dataset(self, split: str) -> Any:
        data = self.config.data
        options = {
            "val_share": data.val_share,
            "cache_bytes": data.cache_gb * 2**30,
            "ignore_index": data.ignore_index,
        }
        found = Volumes(
            self.root, split, classes=data.classes, preparation=self._preparation, fold=data.fold, **options
        )
        if found.modalities and data.modalities not in (None, found.modalities):
            raise PolytrainError(
                f"{self.root} has the modalities {listing(found.modalities, 8)}, and the run has "
                f"{listing(data.modalities, 8)}. "
                "Give the same ones."
            )
        data.modalities, data.ignore_index = data.modalities or found.modalities, found.ignore_index
        return found

    def synthetic(self, size: int, seed: int) -> Samples:
        rng, sides, samples = np.random.default_rng(seed), np.add(self.config.augment.crop, [0, 4, 2]), []
        classes = synthetic.CLASSES[: 2 if self.config.data.binary else 3]
        for _ in range(size):
            mask = synthetic.blocks(rng, sides.tolist(), range(1, len(classes)))
            image = (mask + rng.normal(0, 0.2, mask.shape)).astype(np.float32)[..., None]
            samples.append(Preparation()(image, mask, None))
        return Samples(samples, ["background", *classes[1:]])

    def write_synthetic(self, folder: Path, size: int, records: bool = False) -> None:
        """As NIfTI, or with `records` as TFRecords."""
        for seed, split in enumerate(("train", "valid")):
            samples = self.synthetic(size, seed)
            parts = (
                [folder / f"{split}_3d"] if records else [folder / split / "images", folder / split / "labels"]
            )
            for part in parts:
                part.mkdir(parents=True, exist_ok=True)
            (folder / "class_names.txt").write_text("\n".join(samples.classes) + "\n")
            if records:
                tfrecords.write_examples(
                    parts[0] / "000.tfrecords", (_example(own, len(samples.classes)) for own in samples)
                )
                continue
            for number, sample in enumerate(samples):
                for part, voxels in zip(parts, (sample.image[..., 0], np.asarray(sample.mask)), strict=True):
                    nifti.write_volume(part / f"{split}{number:05d}.nii.gz", voxels, np.eye(4), b"")

    def transform(self, training: bool) -> Transform:
        augment = self.config.augment
        if not training:
            return self._checked
        block = augment.model_dump(include={"foreground", "shift", "warp", "rotate", "zoom"})
        return transforms.Compose(
            self._checked,
            volumes.RandomBlock(augment.crop, **block),
            volumes.RandomFlips(augment.flips),
            volumes.IntensityJitter(augment.brightness, augment.contrast, augment.gamma),
            self._predicted_part,
        )

    def _checked(self, sample: Sample, rng: np.random.Generator) -> Sample:
        self._require_channels(
            sample.image, f"Volume {sample.origin and max(sample.origin[0], ~sample.origin[0])}"
        )
        return sample

    def _require_channels(self, image: np.ndarray, name: object) -> None:
        if image.shape[-1] != self._channels:
            raise PolytrainError(
                f"{name} has {image.shape[-1]} modalities, and the run has {self._channels}. Give the same ones."
            )

    def _predicted_part(self, sample: Sample, rng: np.random.Generator) -> Sample:
        return (
            sample
            if self._slice_axis is None
            else sample._replace(mask=middle_slice(sample.mask, self._slice_axis))
        )

    @property
    def _channels(self) -> int:
        self.config.data.channels = self.config.data.channels or self.split("train")[0].image.shape[-1]
        return self.config.data.channels

    @property
    def windows(self) -> Windows:  # type: ignore[override]
        options, crop = self.config.eval, self.config.augment.crop
        size, margin = list(options.window or crop), [0, 0, 0]
        if (axis := self._slice_axis) is not None:
            size[axis], margin[axis] = crop[axis], crop[axis] // 2
        flips = [axis for axis, chance in enumerate(self.config.augment.flips) if chance and options.mirror]
        return Windows(size, overlap=options.overlap, flips=flips, margin=margin)

    def network(self) -> nn.Module:
        crop, axis = self.config.augment.crop, self._slice_axis
        if axis is not None and crop[axis] % 2 == 0:
            raise PolytrainError(
                f"A slab of {crop[axis]} slices has no middle. Make augment.crop odd on axis {axis}."
            )
        options = self.config.model.model_dump(exclude={"predict_slice", "slice_axis"})
        network = VNet(self._channels, len(self.classes), **options, slice_axis=axis)
        network.require_fit(crop, "augment.crop")
        network.require_fit(self.windows.size, "eval.window")
        return network

    def loss(self) -> Any:
        options = self.config.loss
        if options.overlap == "weighted_dice" and options.class_weights is None:
            options.balance = options.balance or 0.5
        shared: dict[str, Any] = {"background": False, "class_weights": self.class_weights}
        shared |= {"ignore_index": self.ignore_index, "class_axis": -1}
        overlap = {
            "tversky": losses.Tversky(options.alpha, options.beta, **shared),
            "focal_tversky": losses.Tversky(options.alpha, options.beta, gamma=options.gamma, **shared),
            "iou": losses.IoU(**shared),
        }.get(options.overlap, losses.Dice(**shared))
        parts = {options.overlap: (options.overlap_weight, overlap)}
        if options.cross_entropy_weight:
            parts["cross_entropy"] = options.cross_entropy_weight, super().loss()
        return losses.Sum(**parts)

    def metrics(self) -> dict[str, Metric]:
        return {"": metrics.SampleOverlap(self.classes, ignore_index=self.ignore_index, class_axis=-1)}

    def finish(self, trainer: Any, result: Result, out: str) -> None:
        if self.config.eval.enabled:
            step, scores = score_best(self, trainer, result, out)
            if trainer.strategy.rank == 0:
                file = (
                    AnyPath.of(self.config.eval.results)
                    if self.config.eval.results
                    else AnyPath.of(out) / "results.csv"
                )
                results.append_row(
                    file, {"run": out, "recipe": self.name, "backend": trainer.backend, "step": step} | scores
                )

    def draw(self, image: np.ndarray, targets: np.ndarray, outputs: np.ndarray | None = None) -> np.ndarray:
        if targets.shape != image.shape[:3]:
            image = middle_slice(image, self.config.model.slice_axis)
        return pictures.draw(
            image, ({} if outputs is None else {"prediction": outputs.argmax(-1)}) | {"truth": targets}
        )

    def example(self, size: Sequence[int] | None) -> np.ndarray:
        return np.zeros((*(size or self.windows.size), self._channels), np.float32)

    def preprocessing(self) -> dict[str, Any]:
        data = self.config.data
        intensity = (
            f"clipped to {data.window}, which becomes -1 to 1"
            if data.window
            else "standardised for each channel"
        )
        return {
            "axes": "RAS, then channels",
            "intensity": intensity,
            "spacing": data.spacing,
            "modalities": data.modalities,
            "windows": vars(self.windows),
        }

    def find_inputs(self, folder: Path) -> list[Path]:
        return files.find_files(folder, nifti.SUFFIXES)

    def judge(self, targets: np.ndarray, outputs: np.ndarray) -> Judgement:
        return mistakes.of_mask(targets, outputs.argmax(-1), self.ignore_index)

    def _cases(self, paths: Sequence[Path]) -> list[tuple[str, list[int]]]:
        # A run of version 0.1.0 did not record them, and read only nnU-Net's.
        usual = [f"{number:04d}" for number in range(self._channels)] if self._channels > 1 else []
        return cases.to_predict(paths, self.config.data.modalities or usual)

    def predictions(self, trainer: Trainer, paths: Sequence[Path]) -> Found:
        for _, numbers in self._cases(paths):
            volume = nifti.read_modalities([AnyPath.of(paths[at]) for at in numbers])
            self._require_channels(volume.voxels, paths[numbers[0]])
            image = self._preparation(volume.voxels, None, volume.spacing).image
            logits = trainer.predict(Loader(image[None], windows=self.windows))[0]
            mask = resampled(logits, volume.voxels.shape[:3]).argmax(-1).astype(np.uint8)
            yield volume, Prediction(paths[numbers[0]], mask=mask)

    def write_predictions(self, found: Found, paths: Sequence[Path], out: Path) -> list[str]:
        named = [paths[numbers[0]].with_name(f"{name}.nii.gz") for name, numbers in self._cases(paths)]
        stems, lines = results.stems(named, out, [".nii.gz", "-slices.jpg"], paths), []
        for (volume, own), stem in zip(found, stems, strict=True):
            assert own.mask is not None
            nifti.write_volume(out / f"{stem}.nii.gz", own.mask, volume.affine)
            results.save_picture(
                out / f"{stem}-slices.jpg", pictures.draw(volume.voxels, {"prediction": own.mask})
            )
            lines.append(f"{own.file}  {out / stem}.nii.gz")
        return lines


def _example(sample: Sample, classes: int) -> tfrecords.Example:
    sizes = dict(
        zip(("height", "width", "depth", "num_channels"), (*sample.image.shape[:3], classes), strict=True)
    )
    flags = np.eye(classes, dtype="<i2")[sample.mask]
    return sizes | {"image_raw": sample.image.astype("<f4").tobytes(), "label_raw": flags.tobytes()}


class KneeVNet(Volume):
    """The recipe `knee-vnet`, which trains the published V-Net on MRI scans of knees."""

    name = "knee-vnet"
    defaults: ClassVar[dict[str, Any]] = {
        "epochs": 50,
        "batch_size": 1,
        "lr": 3e-4,
        "log_every": 50,
        "checkpoint_every": "1ep",
        "model": {
            "width": 16,
            "depths": [1, 2, 3, 3, 3],
            "kernel": 5,
            "norm": "group",
            "prelu": True,
            "concatenate": True,
        },
        "augment": {"crop": [160, 288, 288], "flips": [0.5, 0, 0], "shift": 8, "gamma": 0.2},
        "loss": {"overlap": "tversky", "cross_entropy_weight": 0},
        "optimizer": {"name": "adam", "weight_decay": 0},
        "schedule": {
            "name": "multistep",
            "warmup": "1ep",
            "milestones": ["20ep", "30ep", "40ep"],
            "gamma": 0.3,
            "floor": 1e-5,
        },
        "eval": {"every": "1ep", "window": None, "mirror": False},
    }
