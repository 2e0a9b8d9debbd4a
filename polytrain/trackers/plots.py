"""Draws a run's curves and confusion matrices, and keeps its pictures as PNG files."""

import io
import math
import re
import threading
import warnings
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from polytrain.errors import printable, require_package
from polytrain.metrics.figures import Curves, Matrix
from polytrain.state import RunState
from polytrain.trackers.base import Tracker

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELLED_CLASSES = 40
_MOST_NAMED_CURVES = 20
_MOST_PANELS = 12
_MOST_NAME_BYTES, _MOST_LABEL_CHARACTERS = 200, 40
# Trackers close side by side, and matplotlib is not made for threads.
_drawing = threading.Lock()


def can_draw() -> bool:
    return find_spec("matplotlib") is not None


class DrawsMatrices(Tracker):
    """Draws only the last value of each confusion matrix, at the end, as a drawing takes longer than many steps."""

    _matrices: Mapping[str, tuple[int, Matrix]] = {}

    def log_matrix(self, step: int, name: str, matrix: Matrix) -> None:
        self._matrices = {**self._matrices, name: (step, matrix)}

    def draw_matrices(self) -> list[tuple[int, str, np.ndarray]]:
        """Returns the step, the name and the picture of each matrix that was logged since the last call."""
        matrices, self._matrices = self._matrices if can_draw() else {}, {}
        with _drawing:
            return [(step, name, draw_matrix(matrix)) for name, (step, matrix) in matrices.items()]


class PictureFiles(DrawsMatrices):
    """Writes `pictures/NAME-STEP.png`, and at the end `curves.png` and the last of each matrix."""

    def start(self, state: RunState) -> None:
        assert state.folder is not None
        self._folder, self._history = state.folder, state.history

    def log_image(self, step: int, name: str, image: np.ndarray) -> None:
        self._save(f"{name}-{step:08d}", image)

    def close(self) -> None:
        for _, name, picture in self.draw_matrices():
            self._save(name, picture)
        if self._history and can_draw():
            self._write("curves.png", draw_curves(self._history))

    def _save(self, name: str, image: np.ndarray) -> None:
        stem = re.sub(r"[^\w-]", "-", name).encode()[-_MOST_NAME_BYTES:].decode(errors="ignore")
        self._write(f"pictures/{stem}.png", image)

    def _write(self, name: str, image: np.ndarray) -> None:
        from PIL import Image

        Image.fromarray(image).save(content := io.BytesIO(), "PNG", compress_level=3)
        self._folder.write(name, content.getvalue())


def _figure(width: float, height: float) -> "Figure":
    require_package("matplotlib", "Drawing a picture", "recipes")
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=100)


def _pixels(figure: "Figure") -> np.ndarray:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        (canvas := FigureCanvasAgg(figure)).draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def _literal(text: str) -> str:
    """Keeps matplotlib from reading a name as a formula."""
    return printable(text)[:_MOST_LABEL_CHARACTERS].replace("$", r"\$")


def draw_curves(history: Sequence[Mapping[str, float]]) -> np.ndarray:
    """One panel for each quantity, with a line for each split."""
    panels: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for line in history for key in line):
        split, _, quantity = key.partition("/")
        is_detail = "/" in quantity or split == "time" or quantity == "skipped_steps"
        if split == "lr" or (quantity and not is_detail):
            panels.setdefault("lr" if split == "lr" else quantity, []).append(key)
    shown = list(panels.items())[:_MOST_PANELS]
    columns = max(1, min(len(shown), 3))
    rows = max(1, math.ceil(len(shown) / columns))
    figure = _figure(4.2 * columns, 3 * rows)
    figure.subplots_adjust(0.17 / columns, 0.16 / rows, 0.98, 1 - 0.1 / rows, wspace=0.26, hspace=0.4)
    for number, (title, keys) in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, number, title=_literal(title), xlabel="step")
        for key in keys:
            steps, values = zip(*((line["step"], line[key]) for line in history if key in line), strict=True)
            axes.plot(steps, values, label=_literal(key), marker="." if len(steps) < 30 else None)
        axes.legend(fontsize=8)
    return _pixels(figure)


def draw_precision(curves: Curves) -> np.ndarray:
    figure = _figure(7.5, 4.5)
    axes = figure.add_axes(
        (0.08, 0.11, 0.58, 0.81), xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02)
    )
    axes.set_title(printable(curves.title))
    recall, is_named = np.linspace(0, 1, curves.precision.shape[1]), len(curves.labels) <= _MOST_NAMED_CURVES
    colour = None if is_named else "silver"
    lines = axes.plot(recall, curves.precision.T, linewidth=1, color=colour) if curves.labels else []
    if lines:
        named = dict(zip(lines, map(_literal, curves.labels), strict=True)) if is_named else {}
        named[axes.plot(recall, curves.precision.mean(0), color="black", linewidth=2)[0]] = "mean"
        axes.legend(named, named.values(), fontsize=8, loc="upper left", bbox_to_anchor=(1.02, 1))
    return _pixels(figure)


def draw_matrix(matrix: Matrix) -> np.ndarray:
    """Each row is divided by its total, so the diagonal is each class's recall."""
    totals = matrix.counts.sum(1, keepdims=True)
    recall = matrix.counts / np.where(totals, totals, 1)
    classes = len(recall)
    side = min(4 + 0.3 * classes, 12)
    figure = _figure(side, side)
    axes = figure.add_axes((0.24, 0.24, 0.72, 0.72), xlabel="predicted", ylabel="true")
    axes.imshow(recall, cmap="Blues", vmin=0, vmax=1)
    if classes <= _MOST_LABELLED_CLASSES:
        labels = [_literal(label[:20]) for label in matrix.labels]
        axes.set_xticks(range(classes), labels, rotation=90)
        axes.set_yticks(range(classes), labels)
        for row, column in np.argwhere(recall >= 0.005):
            value = recall[row, column]
            colour = "white" if value > 0.5 else "black"
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", fontsize=7, color=colour)
    return _pixels(figure)


def draw_sweep(rates: np.ndarray, losses: np.ndarray, smoothed: np.ndarray, chosen: float | None) -> np.ndarray:
    """The loss against the learning rate. A loss that explodes leaves the frame, so that its fall stays in view."""
    figure = _figure(7, 4.5)
    axes = figure.add_axes(
        (0.11, 0.12, 0.86, 0.84), xscale="log", xlabel="learning rate", ylabel="training loss"
    )
    low, high = losses.min(), losses[: smoothed.argmin() + 1].max()
    margin = (high - low) or abs(high) or 1
    top = min(losses.max() + 0.05 * margin, high + 0.5 * margin)
    axes.set_ylim(low - 0.05 * margin, top)
    axes.plot(rates, np.minimum(losses, top + 100 * margin), color="silver", linewidth=1, label="each step")
    axes.plot(rates, np.minimum(smoothed, top + 100 * margin), linewidth=2, label="smoothed")
    if chosen is not None:
        axes.axvline(chosen, color="tab:red", linestyle="--", label=f"suggested: {chosen:g}")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    return _pixels(figure)
