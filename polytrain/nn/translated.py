"""A torch model in portable form."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

from polytrain import backends
from polytrain.errors import PolytrainError
from polytrain.nn.graph import Original
from polytrain.nn.layers import Layer
from polytrain.nn.module import Buffer, Module, Parameter, Weight
from polytrain.utils.tree import Tree


class WeightHolder(Module):
    """Holds weights under the names that they have in the original."""


class Translated(Layer):
    """Each adapter's twin gives it a `forward`."""

    def __init__(self, original: Original) -> None:
        self._original = original
        self._syncs = False
        self.has_batch_norm = any(name.endswith("running_mean") for name in original.tensors())
        made: dict[int, Weight] = {}
        for name, stored in original.tensors().items():
            if id(stored) not in made:
                made[id(stored)] = (
                    Buffer(stored.read())
                    if stored.is_buffer
                    else Parameter(stored.read(), trainable=stored.trainable)
                )
                made[id(stored)].is_kernel = stored.is_kernel
            *path, last = name.split(".")
            holder: Any = self
            for key in path:
                holder = vars(holder).setdefault(key, WeightHolder())
            setattr(holder, last, made[id(stored)])

    def remove_dropout(self) -> None:
        self._original.remove_dropout()

    def _synchronised(self) -> list[str]:
        """The paths of the norm layers that take their statistics over all replicas."""
        if not self._syncs:
            return list(self._original.synchronised())
        return [name.rpartition(".")[0] for name in self._original.tensors() if name.endswith("running_mean")]

    def _held(self, read: Callable[[Any, str], Any]) -> Iterator[tuple[str, Any]]:
        """Inside a twin, each weight by its name in the original. `read` takes one from the twin that holds it."""
        for name in self._original.tensors():
            *path, last = name.split(".")
            yield name, read(reduce(getattr, path, self), last)


def from_torch(model: Any, example: Tree = None) -> Module:
    """Makes a portable module of a torch model, so that it can be a part of a larger portable model.

    The module starts from a copy of the model's weights, under the same names, and `model` is left as it is. It takes and
    gives tensors as the model does, so its images are channels-first. On TensorFlow it is translated, and torch must be
    installed. To train a whole torch model there, just give it to a Trainer with `backend="tf"`.

    Args:
        model: A `torch.nn.Module`. Its parameters that need no gradient stay frozen.
        example: A batch, as an array, a tuple of arguments or a dict of keywords. With it, lazy layers make their
            weights, and a model that cannot be captured is refused at once.

    Raises:
        PolytrainError: If the model is no torch module, or cannot be captured.
    """
    if (original := backends.ask(lambda backend: backend.original(model, example))) is None:
        raise PolytrainError(f"from_torch got a {type(model).__name__}. Give it a torch.nn.Module.")
    return Translated(original)
