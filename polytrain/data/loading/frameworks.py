"""What an adapter tells the core of the framework's objects that a user's data and code hold."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from polytrain import backends
from polytrain.utils.tree import Tree


class UnseededDraw(BaseException):
    """No Exception, so that a data set that skips its own errors lets it pass."""


class RandomSource(NamedTuple):
    """A random generator of any library."""

    state: Callable[[], Tree]
    set_state: Callable[[Tree], object]
    seed: Callable[[int], object]
    refusing: Callable[[], AbstractContextManager[object]] = nullcontext
    """Inside, a draw by this thread raises `UnseededDraw`."""
    is_storable: bool = True
    generator: object = None
    """The object itself, where data may hold it."""


Sources = Mapping[str, RandomSource]


class Transfer(Protocol):
    """A copy from a device that is under way."""

    def query(self) -> bool:
        """Whether it has arrived."""

    def synchronize(self) -> None: ...


class DeviceTensors(Protocol):
    """A framework's tensors, where data may hold them on a GPU."""

    TYPE: type

    def is_dense(self, tensor: Any) -> bool: ...

    def is_on_device(self, tensor: Any) -> bool:
        """Whether it can stay where it is, as a leaf of a batch."""

    def converted(self, tensor: Any, float_type: np.dtype) -> Tree:
        """With floats of `float_type`, and integers of a type that every operation takes."""

    def copied(self, tensor: Any) -> Tree: ...

    def start_download(self, tensor: Any) -> tuple[np.ndarray, Transfer]: ...

    def to_numpy(self, tensor: Any) -> np.ndarray:
        """It may be on a device, part of a graph of gradients, or of a narrow type that NumPy lacks."""

    def from_numpy(self, array: np.ndarray, like: object) -> Tree:
        """On the device of `like`, if that is a tensor."""

    def version(self, tensor: Any) -> Hashable:
        """Differs once it was written to, and takes no wait. None on the host, where its values can be compared."""


class FrameworkObjects:
    """What `Backend.framework_objects` gives. By default it knows of none."""

    packages: tuple[str, ...] = ()
    """Those of the framework and its companions, whose classes hold no settings of the user's."""
    opaque_packages: tuple[str, ...] = ()
    """Those whose objects hold none either."""
    model_packages: tuple[str, ...] = ()
    """Those that pass a batch on to a model, without knowing what is in it."""
    pass_attributes: tuple[str, ...] = ()
    """Those in which its loaders keep their running pass, which is made anew from the rest."""
    plain_datasets: tuple[type, ...] = ()
    """Data sets that only hold their samples, and run no code of the user's."""
    tensors: DeviceTensors | None = None

    def global_generators(self) -> Sources:
        return {}

    def adopt_generator(self, value: object) -> RandomSource | None:
        return None

    def fails_on_text(self, collate: object) -> bool:
        """Whether a collate function expects the columns of text to be removed for it."""
        return False

    def is_model(self, kind: type) -> bool:
        return False

    def weight_ids(self, model: Any) -> set[int]:
        """Those of the weights of one of its models, and of whatever holds nothing else."""
        return set()

    def frozen_weights(self, model: Any) -> list[object]:
        """Those among them that are not trained, but may be changed by the user's code."""
        return []

    def is_made_by_first_call(self, kind: type) -> bool:
        """Whether it is a variable or a layer, of the kind that a model may make when it is first called."""
        return False


def loaded() -> list[FrameworkObjects]:
    """Those of the frameworks that this process has imported."""
    return [backend.framework_objects() for backend in backends.imported()]


def tensor_kinds() -> list[DeviceTensors]:
    return [framework.tensors for framework in loaded() if framework.tensors]


@cache
def _tensors_of(kind: type) -> DeviceTensors | None:
    return next((tensors for tensors in tensor_kinds() if issubclass(kind, tensors.TYPE)), None)


tensors_of: Callable[[type], DeviceTensors | None] = _tensors_of
"""The functions for a class of tensors. None for any other class."""
