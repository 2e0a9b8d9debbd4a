"""The plan of the recipe `video`."""

from typing import Any

import numpy as np

from polytrain.data import Videos
from polytrain.data.datasets.decoding import frame_rate
from polytrain.families.common import image_planning, planning
from polytrain.families.common.planning import Plan

_CELLS = 1.125e8
"""The pixels of all frames that the default effort has time to train on."""
_CLIP_SECONDS, _USUAL_RATE = 1.28, 25
_MOST_MEASURED = 24


def _fill(plan: Plan, recipe: Any) -> None:
    samples = recipe.split("train")
    size = plan.choose(
        "data.size", plan.by_effort(32, 32, 112), "Motion shows in small frames, and they leave time for many."
    )
    side = plan.choose("data.side", round(1.25 * size), "It leaves room for random crops.")
    for reader in recipe.kept_split.readers(Videos):
        reader.side = side
    recipe._require_labels()
    measured = planning.spread(len(samples), _MOST_MEASURED)
    short, usual = np.quantile([len(samples[at].image) for at in measured], [0.25, 0.5])
    paths = list(map(samples.video_file, measured)) if hasattr(samples, "video_file") else []
    rate = float(np.median([float(frame_rate(path)) for path in paths if path.is_file()] or [_USUAL_RATE]))
    plan.facts.append(
        f"{planning.counted(len(samples), 'training video')}, typically of {usual:.0f} frames at {rate:.3g} a second"
    )
    plan.describe_classes(recipe.label_counts.by_class(), "video")

    frames = max(min(plan.by_effort(8, 8, 16), int(short)), 2)
    frames = plan.choose("data.frames", frames, "More frames cost time, and most videos must have so many.")
    interval = max(min(round(_CLIP_SECONDS * rate / frames), int((short - 1) // max(frames - 1, 1))), 1)
    reason = f"A clip then lasts {frames * interval / rate:.1f} seconds, and fits into most of the videos."
    interval = plan.choose("data.interval", interval, reason)
    clips = min(max(round(2 * usual / (frames * interval)), 1), plan.by_effort(3, 5, 10))
    plan.choose(
        "eval.clips", clips, "Clips that overlap by half cover a typical video, as far as there is time."
    )
    width = plan.choose("model.width", plan.by_effort(16, 16, 64), "A wider network pays only in a long run.")
    depths = plan.by_effort([1] * 4, [1] * 4, [1, 1, 2, 2, 2])
    plan.choose("model.depths", depths, "Each stage halves the frames' sides.")
    if usual > 1 and frames > 1:
        plan.choose(
            "model.motion", True, "Seeing only what moves keeps a network from learning the backgrounds."
        )
    else:
        plan.choose("model.motion", False, "A single frame shows no motion.")
    plan.choose_synchronised_norm()
    image_planning.choose_flip(plan, recipe.classes)

    plan.choose_batch(
        len(samples), 8, plan.by_effort(3e-3, 3e-3, 1e-3), "It suits AdamW and a network of this width."
    )
    cells = frames * size**2
    seen = plan.choose_length(
        len(samples), _CELLS * plan.by_effort(1, 1, 5) / cells, most_epochs=100, evaluations=2
    )
    plan.seconds = 30 + seen * cells * (width / 16) ** 1.7 / 6e5


PLANNER = planning.Planner(
    _fill,
    keys=(
        *planning.SHARED_KEYS,
        *(f"data.{key}" for key in ("size", "side", "frames", "interval")),
        *("model.width", "model.depths", "model.motion", "eval.clips", "augment.flip"),
    ),
)
