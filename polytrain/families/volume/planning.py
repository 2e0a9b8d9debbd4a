"""The plan of the recipe `volume`, after nnU-Net's rules (Isensee et al., 2021)."""

import math
from typing import NamedTuple

import numpy as np

from polytrain.data import Volumes
from polytrain.errors import PolytrainError
from polytrain.families.common.planning import SHARED_KEYS, Planner, counted, multiple, names_a_side, spread
from polytrain.families.common.samples import View
from polytrain.families.volume.config import VolumeConfig

_VOXELS = 9.7e7
"""What the default effort has time to train on."""
_MOST_MEASURED, _MOST_VALUES = 20, 10_000
_ANISOTROPY, _SAME_SPACING = 3, 0.05
_AIR = -500
"""Only CT, in Hounsfield units, has many values below this."""
_SMALLEST_CLASS = 100
"""The voxels that the smallest class keeps when volumes are made coarser."""


class _Case(NamedTuple):
    shape: tuple[int, ...]
    spacing: np.ndarray | None
    is_ct: bool
    foreground: np.ndarray
    """Some of the labelled voxels' intensities."""
    counts: np.ndarray
    """The voxels of each label above 0 that the case has."""


class VolumePlanner(Planner):
    config: VolumeConfig
    keys = (
        *SHARED_KEYS,
        *("data.spacing", "data.window", "model.depths", "model.width", "eval.window", "eval.overlap"),
        *("augment.crop", "augment.foreground", "augment.flips"),
    )

    def fill(self) -> None:
        config, samples = self.config, self.data.split("train")
        cases = [_measure(samples, at) for at in spread(len(samples), _MOST_MEASURED)]
        shape = np.median([case.shape for case in cases], 0)
        self.facts.append(f"{counted(len(samples), 'training volume')}, typically of {_sides(shape)} voxels")
        # A user's data set is prepared already.
        if hasattr(samples, "unprepared"):
            shape = shape if cases[0].spacing is None else self._choose_spacing(cases, shape)
            self._choose_window(cases)
            for reader in self.data.kept_split.readers(Volumes):
                reader.prepare_by(config.data.preparation())
        self.data.require_labels()
        block, whole = self._choose_block(shape).prod(), shape.prod()

        counts = self.data.label_counts.by_class()
        share = counts[1:].sum() / counts.sum()
        self.facts.append(f"{counted(len(counts) - 1, 'labelled class')}, in {share:.2%} of the voxels")
        if not share:
            raise PolytrainError(
                "All training masks hold only background, so there is nothing to learn. Check the masks and data.remap."
            )
        if block < whole / 8 or share < 0.01:
            chance = 0.33 if share > 0.02 else 0.66
            self.choose("augment.foreground", chance, "A block at a random place would often hold no label.")
        else:
            self.choose("augment.foreground", 0.0, "A block holds much of a volume, wherever it is placed.")
        if names_a_side(self.data.classes):
            self.choose("augment.flips", (0.0, 0.0, 0.0), "The classes tell left from right.")
        else:
            self.choose("augment.flips", (0.5, 0.0, 0.0), "A body's left and right are nearly the same.")

        self.choose_synchronised_norm()
        size = self.choose("batch_size", min(2, len(samples)), "The memory is better spent on a large block.")
        factor = 1 if config.optimizer.base_batch_size else math.sqrt(max(size, 2) / 2)
        lr = float(f"{self.by_effort(1e-2, 1e-2, 2e-3) * factor:.2g}")
        self.choose("lr", lr, "It suits AdamW and a network of this width.")
        most_epochs = round(150 * min(max(whole / block / 4, 1), 10))
        steps = self.choose_length(_VOXELS * self.by_effort(1, 1, 10) / block, most_epochs, evaluations=2)
        self.seconds = 60 + self.samples_seen(steps) * block * (config.model.width / 8) ** 1.7 / 3e5

    def _choose_spacing(self, cases: list[_Case], shape: np.ndarray) -> np.ndarray:
        """Returns the typical shape at the chosen spacing."""
        spacings = np.array([case.spacing for case in cases], np.float64)
        extent, target = np.median(spacings * [case.shape for case in cases], 0), np.median(spacings, 0)
        self.facts.append(f"a spacing of typically {' x '.join(f'{step:.3g}' for step in target)} mm")
        why = "The volumes differ in spacing, and this is the median."
        if target.max() > _ANISOTROPY * np.sort(target)[1]:
            target[target.argmax()] = np.quantile(spacings[:, target.argmax()], 0.1)
            why = "It is the median, with the finest usual distance between the thick slices."

        sizes = [case.counts.min() * np.prod(np.asarray(case.spacing)) for case in cases if len(case.counts)]
        coarsest = np.median(sizes) / _SMALLEST_CLASS if sizes else np.inf
        most = self.by_effort(64, 80, 256) ** 3
        while (voxels := (extent / target).prod()) > most and (target.prod() < coarsest or voxels > 8 * most):
            target = np.maximum(target, 1.05 * target.min())
            why = "At a finer one, this effort would see too little of each volume."
        if np.abs(spacings / target - 1).max() < _SAME_SPACING:
            chosen = self.choose("data.spacing", None, "The volumes have one spacing already.")
        else:
            chosen = self.choose("data.spacing", tuple(float(f"{step:.3g}") for step in target), why)
        return shape if chosen is None else extent / chosen

    def _choose_window(self, cases: list[_Case]) -> None:
        values = np.concatenate([case.foreground for case in cases])
        if sum(case.is_ct for case in cases) > len(cases) / 2 and len(values):
            low, high = np.quantile(values, [0.005, 0.995]).tolist()
            # A narrower window would hide what surrounds the labels.
            margin = max(100 - (high - low) / 2, 0)
            window = float(math.floor(low - margin)), float(math.ceil(high + margin))
            self.choose("data.window", window, "CT has fixed units, and this holds 99% of the labelled voxels.")
        else:
            self.choose("data.window", None, "The intensities have no unit, so each volume is standardised.")

    def _choose_block(self, shape: np.ndarray) -> np.ndarray:
        """The block has the proportions of a volume, and the network halves it while its sides stay at 4 or more."""
        config, fixed = self.config, self.config.model.predicted_axis
        halved = [axis for axis in range(3) if axis != fixed]
        most = min(max(shape.prod() / 8, 19_000), 48**3) if config.effort != "thorough" else 128**3
        sides = np.minimum(
            np.maximum(shape * min((most / shape.prod()) ** (1 / 3), 1), 16), np.maximum(shape, 8)
        )
        sides = np.array(config.augment.crop) if "augment.crop" in self.given else sides
        blocks = {"augment.crop": config.augment.crop, "eval.window": config.eval.window}
        given = [block[axis] for key, block in blocks.items() if block and key in self.given for axis in halved]
        levels = min(max(int(math.log2(max(sides[halved].min(), 4) / 4)), 1), self.by_effort(3, 3, 4))
        while levels and any(side % 2**levels for side in given):
            levels -= 1
        depths = self.choose("model.depths", [1, *[2] * levels], f"The block can be halved {levels} times.")
        self.choose("model.width", self.by_effort(8, 8, 32), "A wider network pays only in a long run.")

        unit = 2 ** (len(depths) - 1)
        crop = tuple(5 if axis == fixed else multiple(side, unit) for axis, side in enumerate(sides))
        crop = self.choose("augment.crop", crop, f"It has the proportions of {_sides(shape)} voxels.")
        step = max(unit, 8)
        window = step * np.minimum(np.ceil(1.1 * shape / step), np.maximum(crop, 96) // step)
        self.choose("eval.window", tuple(map(int, window)), "Few large ones are quicker than many small ones.")
        overlap = 0.5 if (window >= shape).all() else self.by_effort(0.25, 0.25, 0.5)
        self.choose("eval.overlap", overlap, "More overlap costs more windows.")
        return np.array(crop)


def _measure(samples: View, index: int) -> _Case:
    if hasattr(samples, "unprepared"):
        image, mask, spacing = samples.unprepared(index)
    else:
        image, mask, spacing = (sample := samples[index]).image, sample.mask, None
    values, labels = image[mask > 0], mask[mask > 0]
    is_ct = image.shape[-1] == 1 and bool((image < _AIR).mean() > 0.01) and image.max() < 2**15
    some = values[:: len(values) // _MOST_VALUES + 1].ravel()
    return _Case(image.shape[:3], spacing, is_ct, some, np.unique(labels, return_counts=True)[1])


def _sides(shape: np.ndarray) -> str:
    return "x".join(f"{side:.0f}" for side in shape)
