"""The seed and the statistics that a step hands to the layers of its model."""

import threading
from collections.abc import Callable

import tensorflow as tf

PooledMoments = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor, tf.Tensor]]


class ForwardPass(threading.local):
    """What the strategy tells the layers of one model about the forward pass that it is tracing.

    Each replica is traced in a thread of its own.
    """

    seed: tf.Tensor | None = None
    draws = 0
    pool: PooledMoments | None = None
    """Takes the statistics of synchronised batch norm over the replicas."""
    observe: Callable[[tf.Module, tf.Tensor], tuple[tf.Tensor, tf.Tensor]] | None = None
    """Replaces batch norm's statistics, and keeps it from learning."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ForwardPass, ()
