"""How steps run on TensorFlow. Pass one as `Trainer(strategy=...)`, by name or as an object with options."""

from polytrain.distributed import cluster
from polytrain.errors import PolytrainError, require_choice, require_count
from polytrain_tf.strategies.mirrored import Mirrored
from polytrain_tf.strategies.multi_worker import MultiWorker
from polytrain_tf.strategies.single import SingleDevice
from polytrain_tf.strategies.tpu import TPU

__all__ = ["TPU", "Mirrored", "MultiWorker", "SingleDevice"]


def by_name(name: str) -> SingleDevice:
    """ "mirrored:N" takes N devices, and "tpu:NAME" names the TPU."""
    kind, _, detail = name.partition(":")
    if name == "fsdp":
        raise PolytrainError(
            'The strategy "fsdp" belongs to torch. On TensorFlow, set strategy=auto, which opens its runs too.'
        )
    if kind == "tpu":
        return TPU(detail)
    if kind == "mirrored":
        return Mirrored(
            require_count("The N of mirrored:N", int(detail) if detail.isdecimal() else detail)
            if detail
            else None
        )
    require_choice("strategy for tf", name, ["auto", "single", "mirrored", "multi-worker", "tpu:NAME"])
    return (
        MultiWorker()
        if name == "multi-worker" or (name == "auto" and cluster.detect().size > 1)
        else SingleDevice()
    )
