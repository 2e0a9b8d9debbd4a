"""Drawing its charts takes longer than all the rest of a small run, so only tests that ask for `charts` do."""

import numpy as np

from polytrain.trackers import plots


def leave_charts_blank(replace):
    """`replace` is `setattr`, or a monkeypatch's."""
    for name in ("draw_curves", "draw_matrix"):
        replace(plots, name, lambda values: np.full((8, 8, 3), 255, np.uint8))
