"""One HTML file that shows a run's scores by class, its confusions and its worst samples."""

import base64
import heapq
import io
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

import numpy as np
from PIL import Image

from polytrain.errors import PolytrainError, printable
from polytrain.families.common.recipe import Recipe
from polytrain.storage.paths import replace_text, starts_with
from polytrain.trainer import Trainer

Columns = dict[str, dict[str, float]]
"""Scores by their kind, and then by class."""
_Confusions = Counter[tuple[int, int]]
_WORST, _MOST_MATRIX_CLASSES, _MOST_PAIRS = 24, 40, 30
_START = '<!doctype html><meta charset="utf-8"><meta name="generator" content="polytrain report">'
_STYLE = """body{font:15px system-ui,sans-serif;margin:2em}table{border-collapse:collapse}
td,th{padding:.2em .6em;text-align:right;border-bottom:1px solid #ddd}th:first-child{text-align:left}
figure{display:inline-block;vertical-align:top;margin:0 1em 1em 0}
figcaption{font-size:12px;overflow-wrap:anywhere;width:0;min-width:100%}"""


def by_class(scores: Mapping[str, float], classes: Sequence[str]) -> tuple[dict[str, float], Columns]:
    """The scores of all the data, and by kind those whose keys end in a class's name."""
    overall: dict[str, float] = {}
    columns: Columns = {}
    known = set(classes)
    for key, value in scores.items():
        parts = key.split("/")
        at = next((at for at in range(2, len(parts)) if "/".join(parts[at:]) in known), None)
        if at is not None:
            columns.setdefault("/".join(parts[:at]), {})["/".join(parts[at:])] = value
        else:
            overall[key] = value
    # A class may be called as a score is.
    for kind in [kind for kind, column in columns.items() if len(column) < len(known)]:
        overall |= {f"{kind}/{name}": value for name, value in columns.pop(kind).items()}
    return overall, {kind.rpartition("/")[2]: column for kind, column in columns.items()}


def class_rows(columns: Columns, classes: Sequence[str], digits: int) -> list[list[str]]:
    return [[name, *(f"{column[name]:.{digits}f}" for column in columns.values())] for name in classes]


def require_free(path: Path) -> None:
    if path.is_dir() or (path.exists() and not starts_with(path, _START.encode())):
        raise PolytrainError(
            f"The report would replace {path}, which is no earlier report. Give another file, such as report.html."
        )


def write_report(path: Path, title: str, recipe: Recipe, trainer: Trainer, scores: Mapping[str, float]) -> None:
    """All processes call this."""
    confusions: _Confusions = Counter()
    worst: list[tuple[float, int, str]] = []
    samples, classes = recipe.data.for_scoring(recipe.data.split("val")), recipe.classes
    names, width = samples.names(), len(classes) + 1
    for number, (image, targets, outputs) in enumerate(recipe.predictor.outputs(trainer.predict, samples)):
        error, remark, truth, predicted = recipe.predictor.mistake(targets, outputs)
        if truth is not None and predicted is not None:
            cells, counts = np.unique((truth + 1) * width + predicted + 1, return_counts=True)
            for cell, count in zip(cells.tolist(), counts.tolist(), strict=True):
                confusions[cell // width - 1, cell % width - 1] += count
        if error > 0 and (len(worst) < _WORST or error > worst[0][0]):
            figure = _figure(recipe.predictor.draw(image, targets, outputs), f"{names[number]}: {remark}")
            (heapq.heappush if len(worst) < _WORST else heapq.heapreplace)(worst, (error, -number, figure))
    if trainer.strategy.rank:
        return
    overall, columns = by_class(scores, classes)
    columns = columns or _from_confusions(confusions, classes)
    parts = [
        f"{_START}<title>{_text(title)}</title><style>{_STYLE}</style><h1>{_text(title)}</h1>",
        _table(["", "score"], ([key, f"{value:.4f}"] for key, value in overall.items())),
        "<h2>By class</h2>",
        _table(["", *columns], class_rows(columns, classes, 3)),
        *_confusions(confusions, classes),
        "<h2>The worst samples</h2>",
        *(figure for _, _, figure in sorted(worst, reverse=True)),
    ]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, "\n".join(parts))
    except OSError as error:
        raise PolytrainError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


def _from_confusions(confusions: _Confusions, classes: Sequence[str]) -> Columns:
    true, found = np.zeros((2, len(classes) + 1))
    for (truth, predicted), count in confusions.items():
        true[truth] += count
        found[predicted] += count
    return {
        kind: {
            name: confusions[at, at] / totals[at] if totals[at] else np.nan for at, name in enumerate(classes)
        }
        for kind, totals in {"recall": true, "precision": found}.items()
    }


def _confusions(confusions: _Confusions, classes: Sequence[str]) -> list[str]:
    if not confusions:
        return []
    names = dict(enumerate(classes)) | ({-1: "(nothing)"} if min(map(min, confusions)) < 0 else {})
    if len(classes) > _MOST_MATRIX_CLASSES:
        wrong = [[names[a], names[b], f"{count:,}"] for (a, b), count in confusions.most_common() if a != b]
        return [
            "<h2>The most frequent confusions</h2>",
            _table(["true", "predicted", "count"], wrong[:_MOST_PAIRS]),
        ]
    rows = []
    for truth, name in names.items():
        counts = [confusions[truth, predicted] for predicted in names]
        shade = 0.7 / max(sum(counts), 1)
        cells = (f'<td style="background:rgba(70,130,220,{shade * count:.2f})">{count:,}' for count in counts)
        rows.append(f"<tr><th>{_text(name)}{''.join(cells)}")
    head = "".join(f"<th>{_text(name)}" for name in ["", *names.values()])
    title = "<h2>Confusion matrix</h2><p>Each row is a true class, and each column a predicted one.</p>"
    return [title, f"<table><tr>{head}", *rows, "</table>"]


def _text(text: str) -> str:
    return escape(printable(text))


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (f"<tr><th>{_text(row[0])}" + "".join(f"<td>{_text(cell)}" for cell in row[1:]) for row in rows)
    return "\n".join(["<table><tr>" + "".join(f"<th>{_text(cell)}" for cell in head), *lines, "</table>"])


def _figure(picture: np.ndarray, caption: str) -> str:
    Image.fromarray(picture).save(content := io.BytesIO(), "JPEG", quality=90)
    source = base64.b64encode(content.getvalue()).decode()
    return f'<figure><img alt="" src="data:image/jpeg;base64,{source}"><figcaption>{_text(caption)}</figcaption></figure>'
