"""What the libraries behind torch's models expect of a loss, and which of torch's calls a loss is watched for."""

from collections.abc import Mapping

from polytrain.errors import PolytrainError
from polytrain.losses.conventions import Conventions
from polytrain.losses.model_loss import is_pair
from polytrain.native.calling import call_style
from polytrain.native.models import NativeModel
from polytrain.step.whole_batch.users_calls import WatchedCalls
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain_keras import is_a

WATCHED_CALLS = WatchedCalls(
    packages=("torch", "horovod", "keras"),
    engines=("torch.distributed", "horovod"),
    layers=(
        "torch.distributed.fsdp",
        "torch.distributed.tensor",
        "torch.nn.modules.batchnorm",
        "keras.src.layers",
    ),
    gradients={("torch.autograd", name): name for name in ("grad", "backward")},
)


class TransformersConventions(Conventions):
    computes_loss = True

    def __init__(self, model: NativeModel) -> None:
        self._model, self._defaults = model, call_style(model.root).defaults

    def as_keywords(self, batch: Tree) -> dict[str, Tree]:
        if is_pair(batch):
            inputs, labels = batch
            inputs = inputs if isinstance(inputs, Mapping) else {self._model.root.main_input_name: inputs}
            batch = {**inputs, "labels": labels}
        if not isinstance(batch, Mapping):
            raise PolytrainError(
                f"A Transformers model needs a dict of its arguments, or the pair (inputs, labels), and the batch is "
                f"{tree.describe(batch)}. Give it one of those."
            )
        # Its data sets call the labels "label".
        keywords = {**self._defaults, **batch}
        if "label" in batch and "labels" not in batch:
            keywords["labels"] = keywords.pop("label")
        return keywords

    def is_channels_last(self, rank: int) -> bool:
        return rank == 3


def of(model: NativeModel) -> Conventions | None:
    if is_a(model.root, "Layer"):
        from polytrain_keras.conventions import KerasConventions

        return KerasConventions(model)  # type: ignore[arg-type]
    return TransformersConventions(model) if call_style(model.root).is_transformer else None
