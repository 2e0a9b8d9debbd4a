# UNTIL losses: evaluation/preflight.py calls source.require_joinable(), and this file goes
import numpy as np

from polytrain.data.loading.source import Reading, ReplicaLayout
from polytrain.data.sources import open_source


def require_joinable(loader: object, name: str) -> None:
    if hasattr(loader, "collate_fn"):
        open_source(loader, Reading(name, ReplicaLayout(), 0, np.dtype(float))).require_joinable()
