"""From NIfTI files to their masks, and pictures of volumes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from polytrain.data import Loader
from polytrain.data.formats import cases
from polytrain.data.io import nifti
from polytrain.data.listing.folders import find_files
from polytrain.data.transforms.volumes import resampled
from polytrain.families.common import drawing, results
from polytrain.families.common.predicting import MaskPredictor, Predict, Predictions
from polytrain.families.common.results import Prediction
from polytrain.families.volume.config import VolumeConfig
from polytrain.families.volume.data import VolumeData
from polytrain.families.volume.network import middle_slice
from polytrain.storage.paths import AnyPath
from polytrain.utils.tree import Tree


class VolumePredictor(MaskPredictor):
    config: VolumeConfig
    data: VolumeData

    def draw(self, image: np.ndarray, targets: Tree, outputs: Tree | None = None) -> np.ndarray:
        if targets.shape != image.shape[:3]:
            image = middle_slice(image, self.config.model.slice_axis)
        return _slices(
            image, ({} if outputs is None else {"prediction": outputs.argmax(-1)}) | {"truth": targets}
        )

    def example(self, size: Sequence[int] | None) -> np.ndarray:
        return np.zeros((*(size or self.data.windows.size), self.data.channels), np.float32)

    def preprocessing(self) -> dict[str, object]:
        data = self.config.data
        clipped = f"clipped to {data.window}, which becomes -1 to 1"
        return {
            "axes": "RAS, then channels",
            "intensity": clipped if data.window else "standardised for each channel",
            "spacing": data.spacing,
            "modalities": data.modalities,
            "windows": vars(self.data.windows),
        }

    def find_inputs(self, folder: Path) -> list[Path]:
        return find_files(folder, nifti.SUFFIXES)

    def _cases(self, paths: Sequence[Path]) -> list[tuple[str, list[int]]]:
        """A run that names no modalities joins files by nnU-Net's endings."""
        numbered = [f"{number:04d}" for number in range(self.data.channels)] if self.data.channels > 1 else []
        return cases.to_predict(paths, self.config.data.modalities or numbered)

    def predict_files(self, predict: Predict, paths: Sequence[Path]) -> Predictions:
        for _, numbers in self._cases(paths):
            volume = nifti.read_modalities([AnyPath.of(paths[at]) for at in numbers])
            self.data.require_channels(volume.voxels, paths[numbers[0]])
            image = self.config.data.preparation()(volume.voxels, None, volume.spacing).image
            logits = predict(Loader(image[None], windows=self.data.windows))[0]
            mask = resampled(logits, volume.voxels.shape[:3]).argmax(-1).astype(np.uint8)
            yield volume, Prediction(paths[numbers[0]], mask=mask)

    def write(self, found: Predictions, paths: Sequence[Path], out: Path) -> list[str]:
        named = [paths[numbers[0]].with_name(f"{name}.nii.gz") for name, numbers in self._cases(paths)]
        stems, lines = results.stems(named, out, [".nii.gz", "-slices.jpg"], paths), []
        for (volume, prediction), stem in zip(found, stems, strict=True):
            nifti.write_volume(out / f"{stem}.nii.gz", mask := np.asarray(prediction.mask), volume.affine)
            results.save_picture(out / f"{stem}-slices.jpg", _slices(volume.voxels, {"prediction": mask}))
            lines.append(f"{prediction.file}  {out / stem}.nii.gz")
        return lines


def _slices(image: np.ndarray, masks: Mapping[str, np.ndarray]) -> np.ndarray:
    """For each mask: a slice along each axis through the last mask's middle, and the whole volume from the side."""
    low, high = np.percentile(image[::2, ::2, ::2, 0], [1, 99])
    grey = (255 * ((image[..., 0] - low) / max(high - low, 1e-6)).clip(0, 1)).astype(np.uint8)
    inside = np.argwhere([*masks.values()][-1])
    centre = np.median(inside, 0).astype(int) if len(inside) else np.array(grey.shape) // 2
    tiles = []
    for title, mask in masks.items():
        views = {f"{title}, axis {a}": (grey.take(at, a), mask.take(at, a)) for a, at in enumerate(centre)}
        views[f"{title}, whole"] = grey.mean(0).astype(np.uint8), _first_seen(mask)
        tiles += [
            drawing.captioned(drawing.fitted(np.rot90(_overlaid(*view)), 96, 128), name)
            for name, view in views.items()
        ]
    return drawing.sheet(tiles, 4)


def _first_seen(mask: np.ndarray) -> np.ndarray:
    return np.take_along_axis(mask, (mask > 0).argmax(0)[None], 0)[0]


def _overlaid(grey: np.ndarray, mask: np.ndarray) -> np.ndarray:
    image = np.repeat(grey[..., None], 3, -1)
    return np.where(mask[..., None] > 0, drawing.tinted(image, mask), image)
