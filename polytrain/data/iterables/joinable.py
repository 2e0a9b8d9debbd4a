# UNTIL losses: evaluation/preflight.py calls source.require_joinable(), and this file goes
from polytrain.data.loading.source import BatchSource


def require_joinable(source: BatchSource, name: str) -> None:
    source.require_joinable()
