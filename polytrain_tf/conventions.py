"""What TensorFlow's models expect of a loss, and which of TensorFlow's calls a loss is watched for."""

from polytrain.losses.conventions import Conventions
from polytrain.native.models import NativeModel
from polytrain.step.whole_batch.users_calls import WatchedCalls
from polytrain_keras import is_a

_GRADIENTS = ("gradient", "jacobian", "batch_jacobian")

WATCHED_CALLS = WatchedCalls(
    packages=("tensorflow", "keras"),
    engines=("tensorflow.python.distribute",),
    layers=("keras.src.layers",),
    gradients={("tensorflow.python.eager.backprop", name): "grad" for name in _GRADIENTS},
)


class ModuleConventions(Conventions):
    may_pass_targets_first = True


def of(model: NativeModel) -> Conventions:
    if not is_a(model.root, "Layer"):
        return ModuleConventions()
    from polytrain_keras.conventions import KerasConventions

    return KerasConventions(model)  # type: ignore[arg-type]
