"""One HTML file that shows a run's scores by class, its confusions and its worst samples."""

import base64
import heapq
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from polytrain.data import Loader, Transformed
from polytrain.errors import PolytrainError, printable
from polytrain.families.common import predicting
from polytrain.families.common.recipe import Recipe
from polytrain.state import Trainer
from polytrain.storage import legacy
from polytrain.storage.paths import AnyPath, replace_text
from polytrain.utils import lettering, tree

_WORST, _MOST_MATRIX_CLASSES, _MOST_CONFUSIONS = 24, 40, 30
_START = '<!doctype html><meta charset="utf-8"><meta name="generator" content="polytrain report">'
_STYLE = """body{font:15px system-ui,sans-serif;margin:2em}table{border-collapse:collapse}
td,th{padding:.2em .6em;text-align:right;border-bottom:1px solid #ddd}th:first-child{text-align:left}
figure{display:inline-block;vertical-align:top;margin:0 1em 1em 0}
figcaption{font-size:12px;overflow-wrap:anywhere;width:0;min-width:100%}"""


def by_class(
    scores: Mapping[str, float], classes: Sequence[str]
) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    """The scores of all the data, and by kind those whose keys end in a class's name."""
    overall: dict[str, float] = {}
    columns: dict[str, dict[str, float]] = {}
    known = set(classes)
    for key, value in scores.items():
        parts = key.split("/")
        at = next((at for at in range(2, len(parts)) if "/".join(parts[at:]) in known), None)
        if at is not None:
            columns.setdefault("/".join(parts[:at]), {})["/".join(parts[at:])] = value
        else:
            overall[key] = value
    # A class may be called as a score is.
    for kind in [kind for kind, own in columns.items() if len(own) < len(known)]:
        overall |= {f"{kind}/{name}": value for name, value in columns.pop(kind).items()}
    return overall, {kind.rpartition("/")[2]: own for kind, own in columns.items()}


def require_free(path: Path) -> None:
    if path.is_dir() or (path.exists() and not legacy.starts_with(AnyPath(str(path)), _START.encode())):
        raise PolytrainError(
            f"The report would replace {path}, which is no earlier report. Give another file, such as report.html."
        )


def write(path: Path, title: str, recipe: Recipe, trainer: Trainer, scores: Mapping[str, float]) -> None:
    """All processes call this."""
    confusions: Counter[tuple[int, int]] = Counter()
    worst: list[tuple[float, int, str]] = []
    samples = recipe.for_scoring(recipe.split("val"))
    names = samples.names()
    for number, (image, targets, outputs) in enumerate(_outputs(recipe, trainer, samples)):
        error, remark, truth, predicted = recipe.judge(targets, outputs)
        if truth is not None and predicted is not None:
            width = len(recipe.classes) + 1
            cells, counts = np.unique((truth + 1) * width + predicted + 1, return_counts=True)
            confusions.update(
                {
                    (cell // width - 1, cell % width - 1): n
                    for cell, n in zip(cells.tolist(), counts.tolist(), strict=True)
                }
            )
        if error > 0 and (len(worst) < _WORST or error > worst[0][0]):
            figure = _figure(recipe.draw(image, targets, outputs), f"{names[number]}: {remark}")
            (heapq.heappush if len(worst) < _WORST else heapq.heapreplace)(worst, (error, -number, figure))
    if trainer.strategy.rank:
        return
    overall, columns = by_class(scores, recipe.classes)
    columns = columns or _from_confusions(confusions, recipe.classes)
    parts = [
        f"{_START}<title>{_text(title)}</title><style>{_STYLE}</style><h1>{_text(title)}</h1>",
        _table(["", "score"], ([key, f"{value:.4f}"] for key, value in overall.items())),
        "<h2>By class</h2>",
        _table(
            ["", *columns],
            ([name, *(f"{own[name]:.3f}" for own in columns.values())] for name in recipe.classes),
        ),
        *_confusions(confusions, recipe.classes),
        "<h2>The worst samples</h2>",
        *(f"<p>{_text(line)}</p>" for line in lettering.legend(recipe.classes)),
        *(figure for _, _, figure in sorted(worst, reverse=True)),
    ]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, "\n".join(parts))
    except OSError as error:
        raise PolytrainError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


def _outputs(recipe: Recipe, trainer: Trainer, samples: Any) -> Iterator[tuple[np.ndarray, Any, Any]]:
    plain = Transformed(samples, recipe.transform(training=False), recipe.targets)
    for batch in predicting.batches(map(plain.__getitem__, range(len(plain))), lambda own: own[0], 64):
        outputs = trainer.predict(
            Loader(batch, batch_size=1 if recipe.windows else 16, windows=recipe.windows, batched=False)
        )
        rows = outputs if isinstance(outputs, list) else tree.split_rows(outputs)
        yield from ((*pair, own) for pair, own in zip(batch, rows, strict=True))


def _from_confusions(
    confusions: Counter[tuple[int, int]], classes: Sequence[str]
) -> dict[str, dict[str, float]]:
    totals: list[Counter[int]] = [Counter(), Counter()]
    for pair, count in confusions.items():
        for own, label in zip(totals, pair, strict=True):
            own[label] += count
    return {
        kind: {name: confusions[at, at] / own[at] if own[at] else np.nan for at, name in enumerate(classes)}
        for kind, own in zip(("recall", "precision"), totals, strict=True)
    }


def _confusions(confusions: Counter[tuple[int, int]], classes: Sequence[str]) -> list[str]:
    if not confusions:
        return []
    names = dict(enumerate(classes)) | ({-1: "(nothing)"} if min(map(min, confusions)) < 0 else {})
    if len(classes) > _MOST_MATRIX_CLASSES:
        wrong = [[names[a], names[b], f"{count:,}"] for (a, b), count in confusions.most_common() if a != b]
        return [
            "<h2>The most frequent confusions</h2>",
            _table(["true", "predicted", "count"], wrong[:_MOST_CONFUSIONS]),
        ]
    rows = []
    for truth, name in names.items():
        counts = [confusions[truth, predicted] for predicted in names]
        cells = (
            f'<td style="background:rgba(70,130,220,{0.7 * own / max(sum(counts), 1):.2f})">{own:,}'
            for own in counts
        )
        rows.append(f"<tr><th>{_text(name)}{''.join(cells)}")
    head = "".join(f"<th>{_text(name)}" for name in ["", *names.values()])
    return [
        "<h2>Confusion matrix</h2><p>Each row is a true class, and each column a predicted one.</p>",
        f"<table><tr>{head}",
        *rows,
        "</table>",
    ]


def _text(text: str) -> str:
    return escape(printable(text))


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (f"<tr><th>{_text(row[0])}" + "".join(f"<td>{_text(cell)}" for cell in row[1:]) for row in rows)
    return "\n".join(["<table><tr>" + "".join(f"<th>{_text(cell)}" for cell in head), *lines, "</table>"])


def _figure(picture: np.ndarray, caption: str) -> str:
    Image.fromarray(picture).save(content := io.BytesIO(), "JPEG", quality=90)
    source = base64.b64encode(content.getvalue()).decode()
    return f'<figure><img alt="" src="data:image/jpeg;base64,{source}"><figcaption>{_text(caption)}</figcaption></figure>'
