"""`polytrain score`, and how scores are printed."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from polytrain.cli.messages import say
from polytrain.data.formats.coco import read_coco, read_results
from polytrain.errors import printable
from polytrain.metrics.coco import COCO, NAMES
from polytrain.runs.record import plain


def of_files(truth: str, results: str, engine: str) -> dict[str, float]:
    annotations = read_coco(Path(truth))
    metric = COCO(annotations.images, annotations.classes, engine=engine)
    values = metric.compute(
        list(zip(annotations.images, read_results(Path(results), annotations), strict=True))
    )
    return {name: values[key] for key, name in NAMES.items()}


def show(scores: Mapping[str, float], as_json: bool, classes: Sequence[str] = ()) -> None:
    """With `classes`, their own scores come as a table."""
    if as_json:
        say(json.dumps(plain(dict(scores))))
        return
    columns: dict[str, dict[str, float]] = {}
    if classes:
        from polytrain.families.report import by_class

        scores, columns = by_class(scores, classes)
    width = max(len(printable(key)) for key in scores)
    say(*(f"{printable(key):<{width}}  {value:.4f}" for key, value in scores.items()))
    if columns:
        width = max(len(printable(name)) for name in classes)
        say("", " " * width + "".join(f"{kind:>11}" for kind in columns))
        say(
            *(
                printable(name).ljust(width) + "".join(f"{own[name]:>11.4f}" for own in columns.values())
                for name in classes
            )
        )
