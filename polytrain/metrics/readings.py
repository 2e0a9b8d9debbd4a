"""UNTIL loop: trainer.py calls `assemble`."""

from typing import Any

from polytrain.metrics.adoption import as_metrics


def reading_as(loss: Any, metrics: Any) -> Any:
    return as_metrics(metrics, loss and loss.single_score_is_logit)
