"""What both adapters' replicas do for Keras's tensors and layers. It may be imported before Keras is."""

from __future__ import annotations

from typing import TYPE_CHECKING

from polytrain.nn.twins import Built
from polytrain.ops import Tensor
from polytrain.step.whole_batch.replica import Replica
from polytrain_keras import is_a, mask_of

if TYPE_CHECKING:
    from polytrain_keras.calls import LayerCalls


class ReplicaWithMasks(Replica):
    def is_variable(self, x: Tensor) -> bool:
        return hasattr(x, "assign")

    def mask_of(self, leaf: object) -> Tensor | None:
        return mask_of(leaf)

    def set_mask(self, x: Tensor, mask: Tensor) -> None:
        x._keras_mask = mask


def layer_calls(built: Built) -> LayerCalls | None:
    """None for any model but Keras's."""
    if not is_a(built.root, "Layer"):
        return None
    from polytrain_keras.calls import LayerCalls

    return LayerCalls(built)  # type: ignore[arg-type]
