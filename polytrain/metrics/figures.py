"""Values of a metric that are drawn, and not logged as numbers."""

from typing import NamedTuple

import numpy as np


class Matrix(NamedTuple):
    """A confusion matrix. A metric may put one in the dict that `compute` returns, and trackers draw it."""

    counts: np.ndarray
    """The counts, with a row for each true class and a column for each predicted one."""
    labels: list[str]
    """The names of the classes."""


class Curves(NamedTuple):
    """Precision-recall curves. A metric may put them in the dict that `compute` returns, and trackers draw
    them.
    """

    precision: np.ndarray
    """A row for each curve, which holds the precision at evenly spaced recalls from 0 to 1."""
    labels: list[str]
    """The name of each curve in the legend."""
    title: str
    """The text above the plot."""
