"""Keeps TensorFlow from taking all of a GPU's memory, whoever starts it."""

import os

GROWTH_VARIABLE = "TF_FORCE_GPU_ALLOW_GROWTH"


def allow_growth() -> None:
    """TensorFlow reads this at its first operation, which a user's model or data set makes before any Trainer exists.

    The user's own value stands, and so does a memory limit, within which the memory then grows.
    """
    os.environ.setdefault(GROWTH_VARIABLE, "true")
