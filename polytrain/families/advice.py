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
    if (
        result.status != Status.FINISHED
        or recipe.headline not in result.metrics
        or recipe.config.data.synthetic
    ):
        return []

    def with_keys(*keys: str) -> str:
        changed = tuple(own.partition("=")[0] + "=" for own in keys)
        return "  " + shlex.join([*(own for own in command if not own.startswith(changed)), *keys])

    config, lines = recipe.config, []
    longer = f"epochs={2 * config.epochs}" if config.steps is None else f"steps={4 * config.steps}"
    if rise := _last_rise(recipe.headline, result):
        lines += [
            f"{recipe.headline} was still rising, {rise}. A longer run should score higher:",
            with_keys(longer),
        ]
    if missed := _missed_classes(recipe, result):
        counts = dict(zip(recipe.classes, recipe.label_counts.by_class().tolist(), strict=True))
        if absent := [name for name in missed if not counts[name]]:
            lines.append(
                f"The training data has no {listing(absent)}, so it was never predicted. Add samples of it."
            )
        if missed := [name for name in missed if counts[name]]:
            keys = [longer] if config.data.balanced or len(counts) == 1 else ["data.balanced=true", longer]
            lines.append(
                f"The network never predicted {listing(missed)} correctly. More samples help most, or else:"
            )
            lines.append(with_keys(*keys))
    if (count := len(recipe.split("val"))) < _FEWEST_TO_TRUST:
        lines.append(
            f"The validation split has only {counted(count, 'sample')}, which is too few to trust the score."
        )
        would_do = 0.4 * (count + len(recipe.split("train"))) >= _FEWEST_TO_TRUST
        if getattr(recipe.split("val"), "is_split_made", False) and would_do:
            lines[-1] += " Label more, or hold out more:"
            lines.append(with_keys("data.val_share=0.4"))
        else:
            lines[-1] += " Add samples to it. Another seed shows how much of the score is chance:"
            lines.append(with_keys(f"seed={config.seed + 1}"))
    return lines


def _last_rise(key: str, result: Result) -> str | None:
    scores = {own.get("step", 0): own[key] for own in result.history if key in own and not math.isnan(own[key])}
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
    prefix = next((own for own in _BY_CLASS if any(key.startswith(own) for key in result.metrics)), None)
    missed = np.flatnonzero([result.metrics.get(f"{prefix}{name}") == 0 for name in recipe.classes])
    present = recipe.scan(recipe.split("val")).by_class() if len(missed) else ()
    return [recipe.classes[label] for label in missed if present[label]]
