"""The volume recipes' data."""

from pathlib import Path

import numpy as np

from polytrain.data import Windows
from polytrain.data.formats.volume_files import IGNORED
from polytrain.data.io import nifti, tfrecords
from polytrain.data.samples import Sample, Samples
from polytrain.data.transforms.volumes import Preparation
from polytrain.errors import PolytrainError
from polytrain.families.common import synthetic
from polytrain.families.common.data import RecipeData
from polytrain.families.volume.config import VolumeConfig


class VolumeData(RecipeData):
    config: VolumeConfig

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
                examples = (_example(sample, len(samples.classes)) for sample in samples)
                tfrecords.write_examples(parts[0] / "000.tfrecords", examples)
                continue
            for number, sample in enumerate(samples):
                for part, voxels in zip(parts, (sample.image[..., 0], np.asarray(sample.mask)), strict=True):
                    nifti.write_volume(part / f"{split}{number:05d}.nii.gz", voxels, np.eye(4), b"")

    @property
    def ignore_index(self) -> int | None:
        return None if self.config.data.ignore_index is None else IGNORED

    @property
    def channels(self) -> int:
        self.config.data.channels = self.config.data.channels or self.split("train")[0].image.shape[-1]
        return self.config.data.channels

    @property
    def windows(self) -> Windows:
        options, crop = self.config.eval, self.config.augment.crop
        size, margin = list(options.window or crop), [0, 0, 0]
        if (axis := self.config.model.predicted_axis) is not None:
            size[axis], margin[axis] = crop[axis], crop[axis] // 2
        flips = [axis for axis, chance in enumerate(self.config.augment.flips) if chance and options.mirror]
        return Windows(size, overlap=options.overlap, flips=flips, margin=margin)

    def require_channels(self, image: np.ndarray, name: object) -> None:
        if image.shape[-1] != self.channels:
            raise PolytrainError(
                f"{name} has {image.shape[-1]} modalities, and the run has {self.channels}. Give the same ones."
            )


def _example(sample: Sample, classes: int) -> tfrecords.Example:
    height, width, depth = sample.image.shape[:3]
    sizes = {"height": height, "width": width, "depth": depth, "num_channels": classes}
    flags = np.eye(classes, dtype="<i2")[sample.mask]
    return sizes | {"image_raw": sample.image.astype("<f4").tobytes(), "label_raw": flags.tobytes()}
