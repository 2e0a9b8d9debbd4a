"""Hides the number of replicas from the losses of Keras and `tf.nn`, which would divide by it.

polytrain weighs each replica's loss itself, so a function that calls one of them would get too small a gradient.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from tensorflow.python.ops import nn_impl_distribute

_WITHOUT_STRATEGY = SimpleNamespace(
    has_strategy=lambda: False,
    get_replica_context=lambda: None,
    get_strategy=lambda: SimpleNamespace(num_replicas_in_sync=1),
)


@contextmanager
def hidden() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patch.object(nn_impl_distribute, "distribute_lib", _WITHOUT_STRATEGY))
        if keras_losses := sys.modules.get("keras.src.losses.loss"):
            for name in ("scale_loss_for_distribution", "unscale_loss_for_distribution"):
                stack.enter_context(patch.object(keras_losses, name, lambda value: value))
        yield
