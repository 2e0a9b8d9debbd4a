"""The plan of the recipe `volume`, after nnU-Net's rules (Isensee et al., 2021)."""

import math
from typing import Any, NamedTuple

import numpy as np

from polytrain.data import Volumes
from polytrain.errors import PolytrainError
from polytrain.families.common import planning
from polytrain.families.common.planning import Plan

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
    spacing: Any
    is_ct: bool
    foreground: np.ndarray
    """Some of the labelled voxels' intensities."""
    counts: np.ndarray
    """The voxels of each label above 0 that the case has."""


def _fill(plan: Plan, recipe: Any) -> None:
    config, samples = recipe.config, recipe.split("train")
    cases = _measure(samples)
    shape = np.median([own.shape for own in cases], 0)
    plan.facts.append(
        f"{planning.counted(len(samples), 'training volume')}, typically of {_sides(shape)} voxels"
    )
    # A recipe's own data set is prepared already.
    if hasattr(samples, "unprepared"):
        shape = _choose_spacing(plan, cases) if cases[0].spacing is not None else shape
        _choose_window(plan, cases)
        for reader in recipe.kept_split.readers(Volumes):
            reader._prepare_by(recipe._preparation)
    recipe._require_labels()
    crop = _choose_patch(plan, shape)

    counts = recipe.label_counts.by_class()
    share = counts[1:].sum() / counts.sum()
    plan.facts.append(f"{planning.counted(len(counts) - 1, 'labelled class')}, in {share:.2%} of the voxels")
    if not share:
        raise PolytrainError(
            "All training masks hold only background, so there is nothing to learn. Check the masks and data.remap."
        )
    if crop.prod() < shape.prod() / 8 or share < 0.01:
        chance = 0.33 if share > 0.02 else 0.66
        plan.choose("augment.foreground", chance, "A block that is placed at random would often hold no label.")
    else:
        plan.choose("augment.foreground", 0.0, "A block holds much of a volume, wherever it is placed.")
    if planning.names_a_side(recipe.classes):
        plan.choose("augment.flips", (0.0, 0.0, 0.0), "The classes tell left from right.")
    else:
        plan.choose("augment.flips", (0.5, 0.0, 0.0), "A body is nearly the same with left and right swapped.")

    plan.choose_synchronised_norm()
    # nnU-Net keeps to 2 as well, and spends the memory on the block.
    size = plan.choose("batch_size", min(2, len(samples)), "The memory is better spent on a large block.")
    lr = plan.by_effort(1e-2, 1e-2, 2e-3) * (
        1 if config.optimizer.base_batch_size else math.sqrt(max(size, 2) / 2)
    )
    plan.choose("lr", float(f"{lr:.2g}"), "It suits AdamW and a network of this width.")
    blocks = min(max(shape.prod() / crop.prod() / 4, 1), 10)
    budget = _VOXELS * plan.by_effort(1, 1, 10) / crop.prod()
    seen = plan.choose_length(len(samples), budget, round(150 * blocks), evaluations=2)
    plan.seconds = 60 + seen * crop.prod() * (config.model.width / 8) ** 1.7 / 3e5


def _measure(samples: Any) -> list[_Case]:
    cases = []
    for at in planning.spread(len(samples), _MOST_MEASURED):
        if hasattr(samples, "unprepared"):
            image, mask, spacing = samples.unprepared(at)
        else:
            image, mask, spacing = (own := samples[at]).image, own.mask, None
        values, labels = image[mask > 0], mask[mask > 0]
        is_ct = image.shape[-1] == 1 and bool((image < _AIR).mean() > 0.01) and image.max() < 2**15
        some = values[:: len(values) // _MOST_VALUES + 1].ravel()
        cases.append(_Case(image.shape[:3], spacing, is_ct, some, np.unique(labels, return_counts=True)[1]))
    return cases


def _choose_spacing(plan: Plan, cases: list[_Case]) -> np.ndarray:
    """Returns the typical shape at the chosen spacing."""
    spacings = np.array([own.spacing for own in cases], np.float64)
    extent, target = np.median(spacings * [own.shape for own in cases], 0), np.median(spacings, 0)
    plan.facts.append(f"a spacing of typically {' x '.join(f'{own:.3g}' for own in target)} mm")
    reason = "The volumes differ in spacing, and this is the median."
    if target.max() > _ANISOTROPY * np.sort(target)[1]:
        target[target.argmax()] = np.quantile(spacings[:, target.argmax()], 0.1)
        reason = "It is the median, with the finest usual distance between the thick slices."

    sizes = [own.counts.min() * np.prod(own.spacing) for own in cases if len(own.counts)]
    coarsest = np.median(sizes) / _SMALLEST_CLASS if sizes else np.inf
    most = plan.by_effort(64, 80, 256) ** 3
    while (extent / target).prod() > most and (target.prod() < coarsest or (extent / target).prod() > 8 * most):
        target = np.maximum(target, 1.05 * target.min())
        reason = "At a finer one, this effort would see too little of each volume."
    if np.abs(spacings / target - 1).max() < _SAME_SPACING:
        chosen = plan.choose("data.spacing", None, "The volumes have one spacing already.")
    else:
        chosen = plan.choose("data.spacing", tuple(float(f"{own:.3g}") for own in target), reason)
    return np.median([own.shape for own in cases], 0) if chosen is None else extent / chosen


def _choose_window(plan: Plan, cases: list[_Case]) -> None:
    values = np.concatenate([own.foreground for own in cases])
    if sum(own.is_ct for own in cases) > len(cases) / 2 and len(values):
        low, high = np.quantile(values, [0.005, 0.995]).tolist()
        # A narrower window would hide what surrounds the labels.
        margin = max(100 - (high - low) / 2, 0)
        window = float(math.floor(low - margin)), float(math.ceil(high + margin))
        plan.choose(
            "data.window", window, "CT has fixed units, and this range holds 99% of the labelled voxels."
        )
    else:
        plan.choose("data.window", None, "The intensities have no fixed unit, so each volume is standardised.")


def _choose_patch(plan: Plan, shape: np.ndarray) -> np.ndarray:
    """The block has the proportions of a volume, and the network halves it while its sides stay at 4 or more."""
    config = plan.config
    most = min(max(shape.prod() / 8, 19_000), 48**3) if config.effort != "thorough" else 128**3
    sides = np.minimum(np.maximum(shape * min((most / shape.prod()) ** (1 / 3), 1), 16), np.maximum(shape, 8))
    sides = np.array(config.augment.crop) if "augment.crop" in plan.given else sides
    fixed = [config.model.slice_axis] if config.model.predict_slice else []
    given = [
        own
        for key in ("augment.crop", "eval.window")
        if key in plan.given
        for own in _halved(config, key, fixed)
    ]
    levels = min(max(int(math.log2(max(np.delete(sides, fixed).min(), 4) / 4)), 1), plan.by_effort(3, 3, 4))
    while levels and any(side % 2**levels for side in given):
        levels -= 1
    reason = f"The block can be halved {levels} times."
    unit = 2 ** (len(plan.choose("model.depths", [1, *[2] * levels], reason)) - 1)
    plan.choose("model.width", plan.by_effort(8, 8, 32), "A wider network pays only in a long run.")

    crop = [5 if axis in fixed else planning.multiple(side, unit) for axis, side in enumerate(sides)]
    crop = plan.choose(
        "augment.crop", tuple(crop), f"It has the proportions of a volume of {_sides(shape)} voxels."
    )
    step = max(unit, 8)
    steps = np.minimum(np.ceil(1.1 * shape / step), np.maximum(crop, 96) // step)
    window = tuple(int(step * own) for own in steps)
    plan.choose("eval.window", window, "Few large windows are quicker to score than many small ones.")
    is_whole = bool((np.array(window) >= shape).all())
    plan.choose(
        "eval.overlap", 0.5 if is_whole else plan.by_effort(0.25, 0.25, 0.5), "More overlap costs more windows."
    )
    return np.array(crop)


def _halved(config: Any, key: str, fixed: list[int]) -> list[int]:
    sides = config.augment.crop if key == "augment.crop" else config.eval.window
    return [side for axis, side in enumerate(sides or ()) if axis not in fixed]


def _sides(shape: np.ndarray) -> str:
    return "x".join(f"{side:.0f}" for side in shape)


PLANNER = planning.Planner(
    _fill,
    keys=(
        *planning.SHARED_KEYS,
        *("data.spacing", "data.window", "model.depths", "model.width", "eval.window", "eval.overlap"),
        *(f"augment.{key}" for key in ("crop", "foreground", "flips")),
    ),
)
