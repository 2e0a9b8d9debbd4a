"""What a finished run's scores say about how to do better."""

import math
import shlex
from collections.abc import Sequence

import numpy as np

from polytrain.errors import listing
from polytrain.families.common.planning import counted
from polytrain.families.common.recipe import Recipe
from polytrain.state import Result, Status

_RISE = 0.01
_FEWEST_TO_TRUST = 50
_BY_CLASS = ("val/ap/", "val/iou/", "val/dice/", "val/recall/", "val/classes/recall/")


def advice(recipe: Recipe, result: Result, command: Sequence[str]) -> list[str]:
    """`command` is the one that started the run, without its folder. Each line is a finding, or a command under one."""
    config, data, headline = recipe.config, recipe.data, recipe.headline
    if result.status != Status.FINISHED or headline not in result.metrics or config.data.synthetic:
        return []

    def with_keys(*keys: str) -> str:
        changed = tuple(key.partition("=")[0] + "=" for key in keys)
        return "  " + shlex.join([*(word for word in command if not word.startswith(changed)), *keys])

    lines = []
    longer = f"epochs={2 * config.epochs}" if config.steps is None else f"steps={4 * config.steps}"
    if rise := _last_rise(headline, result):
        lines += [f"{headline} was still rising, {rise}. A longer run should score higher:", with_keys(longer)]
    if missed := _missed_classes(recipe, result):
        counts = dict(zip(recipe.classes, data.label_counts.by_class().tolist(), strict=True))
        if absent := [name for name in missed if not counts[name]]:
            lines.append(f"The training data has no {listing(absent)}, so it was never predicted. Add some.")
        if missed := [name for name in missed if counts[name]]:
            keys = [longer] if config.data.balanced or len(counts) == 1 else ["data.balanced=true", longer]
            finding = f"The network never predicted {listing(missed)} correctly."
            lines += [f"{finding} More samples help most, or else:", with_keys(*keys)]
    if (count := len(data.split("val"))) < _FEWEST_TO_TRUST:
        finding = f"The validation split has only {counted(count, 'sample')}, too few to trust the score."
        would_do = 0.4 * (count + len(data.split("train"))) >= _FEWEST_TO_TRUST
        if getattr(data.split("val"), "is_split_made", False) and would_do:
            lines += [f"{finding} Label more, or hold out more:", with_keys("data.val_share=0.4")]
        else:
            way_out = "Add samples to it. Another seed shows how much of the score is chance:"
            lines += [f"{finding} {way_out}", with_keys(f"seed={config.seed + 1}")]
    return lines


def _last_rise(key: str, result: Result) -> str | None:
    scores = {
        line.get("step", 0): line[key] for line in result.history if not math.isnan(line.get(key, math.nan))
    }
    # A rise from one evaluation to the next is mostly noise where they are many.
    earlier = [step for step in scores if 0 < step <= 0.85 * result.step]
    if not earlier:
        return None
    before, last = max(scores[step] for step in earlier), scores[max(scores)]
    # A score always gains from the second half of its schedule.
    needed = _RISE if earlier[-1] > 0.6 * result.step else 3 * _RISE
    return f"from {before:.3f} by step {earlier[-1]:.0f} to {last:.3f}" if last - before > needed else None


def _missed_classes(recipe: Recipe, result: Result) -> list[str]:
    """Those that the validation data has, and whose score is zero."""
    prefix = next((start for start in _BY_CLASS if any(key.startswith(start) for key in result.metrics)), None)
    missed = np.flatnonzero([result.metrics.get(f"{prefix}{name}") == 0 for name in recipe.classes])
    present = recipe.data.scan(recipe.data.split("val")).by_class() if len(missed) else ()
    return [recipe.classes[label] for label in missed if present[label]]
