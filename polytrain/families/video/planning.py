"""The plan of the recipe `video`."""

import numpy as np

from polytrain.data import Videos
from polytrain.data.datasets.decoding import frame_rate
from polytrain.families.common.image_planning import choose_flip
from polytrain.families.common.planning import SHARED_KEYS, Planner, counted, spread

_CELLS = 1.125e8
"""The pixels of all frames that the default effort has time to train on."""
_CLIP_SECONDS, _USUAL_RATE = 1.28, 25
_MOST_MEASURED = 24


class VideoPlanner(Planner):
    """A small C3D on motion scored 0.64 on ten classes of UCF101, and a pretrained image network's features 0.48."""

    keys = (
        *SHARED_KEYS,
        *("data.size", "data.side", "data.frames", "data.interval"),
        *("model.width", "model.depths", "model.motion", "eval.clips", "augment.flip"),
    )

    def fill(self) -> None:
        samples = self.data.split("train")
        size = self.choose("data.size", self.by_effort(32, 32, 112), "Motion shows in small frames too.")
        side = self.choose("data.side", round(1.25 * size), "It leaves room for random crops.")
        for reader in self.data.kept_split.readers(Videos):
            reader.side = side
        self.data.require_labels()
        measured = spread(len(samples), _MOST_MEASURED)
        short, usual = np.quantile([len(samples[at].image) for at in measured], [0.25, 0.5])
        paths = list(map(samples.video_file, measured)) if hasattr(samples, "video_file") else []
        rate = float(np.median([float(frame_rate(path)) for path in paths if path.is_file()] or [_USUAL_RATE]))
        videos = counted(len(samples), "training video")
        self.facts.append(f"{videos}, typically of {usual:.0f} frames at {rate:.3g} a second")
        self.describe_classes("video")

        frames = max(min(self.by_effort(8, 8, 16), int(short)), 2)
        frames = self.choose("data.frames", frames, "More frames cost time, and most videos must have so many.")
        interval = max(min(round(_CLIP_SECONDS * rate / frames), int((short - 1) // max(frames - 1, 1))), 1)
        reason = f"A clip then lasts {frames * interval / rate:.1f} seconds, and fits into most of the videos."
        interval = self.choose("data.interval", interval, reason)
        clips = min(max(round(2 * usual / (frames * interval)), 1), self.by_effort(3, 5, 10))
        self.choose("eval.clips", clips, "Overlapping by half, they cover a video as far as there is time.")
        width = self.choose("model.width", self.by_effort(16, 16, 64), "More pays only in a long run.")
        depths = self.by_effort([1] * 4, [1] * 4, [1, 1, 2, 2, 2])
        self.choose("model.depths", depths, "Each stage halves the frames' sides.")
        if usual > 1 and frames > 1:
            self.choose("model.motion", True, "A network that sees only what moves learns no backgrounds.")
        else:
            self.choose("model.motion", False, "A single frame shows no motion.")
        self.choose_synchronised_norm()
        choose_flip(self)

        self.choose_batch(8, self.by_effort(3e-3, 3e-3, 1e-3), "It suits AdamW and a network of this width.")
        cells = frames * size**2
        steps = self.choose_length(_CELLS * self.by_effort(1, 1, 5) / cells, most_epochs=100, evaluations=2)
        self.seconds = 30 + self.samples_seen(steps) * cells * (width / 16) ** 1.7 / 6e5
