"""`polytrain score`, and how scores are printed."""

import json
from collections.abc import Mapping
from pathlib import Path

from polytrain.data.coco import read_coco, read_results
from polytrain.metrics.coco import COCO, NAMES
from polytrain.runs.record import plain


def of_files(truth: str, results: str, engine: str) -> dict[str, float]:
    annotations = read_coco(Path(truth))
    metric = COCO(annotations.images, annotations.classes, engine=engine)
    values = metric.compute(
        list(zip(annotations.images, read_results(Path(results), annotations), strict=True))
    )
    return {name: values[key] for key, name in NAMES.items()}


def show(scores: Mapping[str, float], as_json: bool) -> None:
    lines = [f"{key:<{max(map(len, scores))}}  {value:.4f}" for key, value in scores.items()]
    print(json.dumps(plain(dict(scores))) if as_json else "\n".join(lines))
