"""Runs a translation for its check against torch, as the strategy's device will run it."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import tensorflow as tf

from polytrain.nn.graph import Graph, Observed
from polytrain_tf import devices
from polytrain_tf.translation import interpreter


class Observer:
    """An `Interpreter` for one device.

    The CPU runs the device's branches in its place for a TPU, whose products are never in full float32, and for a GPU
    that has no room: unlike a step, the check keeps every value of the whole batch.
    """

    OPERATORS = interpreter.OPERATORS

    def __init__(self, device: str) -> None:
        self._device = device

    def observe(
        self,
        graph: Graph,
        weights: Mapping[str, np.ndarray],
        inputs: Sequence[np.ndarray],
        differentiated: Collection[str],
        traces: bool,
    ) -> Observed:
        observe_on = partial(interpreter.observe, graph, weights, inputs, differentiated, traces)
        on_accelerator = devices.is_accelerator(self._device)
        if "GPU" in self._device:
            with suppress(tf.errors.ResourceExhaustedError):
                return observe_on(self._device, on_accelerator)
        return observe_on(devices.CPU, on_accelerator)
