"""Values of a metric that are drawn, and not logged as numbers."""

from typing import NamedTuple

import numpy as np


class Matrix(NamedTuple):
    """Counts with the truth in rows and the prediction in columns. Trackers draw it."""

    counts: np.ndarray
    labels: list[str]


class Curves(NamedTuple):
    """Precision at evenly spaced recalls from 0 to 1, in a row for each label."""

    precision: np.ndarray
    labels: list[str]
    title: str
