"""What the core needs to know of torch's generators, tensors and modules, which a user's data and code hold."""

from collections.abc import Callable, Hashable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils.data import TensorDataset

from polytrain.data.loading.frameworks import FrameworkObjects, RandomSource, UnseededDraw
from polytrain.utils import tree
from polytrain.utils.origins import package_of

_DRAWS = (
    "rand", "bernoulli", "binomial", "multinomial", "normal", "poisson", "uniform_", "exponential_", "cauchy_",
    "geometric_", "log_normal_", "dropout", "alpha_dropout", "feature_", "rrelu", "gumbel", "_standard_gamma", "_sample_",
)  # fmt: skip


class _RefusingDraws(TorchFunctionMode):
    """Acts in one thread, and before the draw, which would take numbers from a step's dropout."""

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: tuple = (), kwargs: Mapping | None = None
    ) -> object:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name.startswith(_DRAWS) and name != "normalize" and kwargs.get("generator") is None:
            raise UnseededDraw
        return function(*args, **kwargs)


def _source(generator: torch.Generator) -> RandomSource:
    return RandomSource(
        lambda: generator.get_state().numpy(),
        lambda state: generator.set_state(torch.tensor(state)),
        generator.manual_seed,
        _RefusingDraws,
        generator=generator,
    )


class TorchTensors:
    TYPE = Tensor

    def is_dense(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and not tensor.is_nested

    def is_on_device(self, tensor: Tensor) -> bool:
        return tensor.is_cuda and self.is_dense(tensor) and not tensor.is_complex()

    def converted(self, tensor: Tensor, float_type: np.dtype) -> Tensor:
        if tensor.is_floating_point():
            return tensor.detach().to(getattr(torch, float_type.name))
        return tensor if tensor.dtype.is_signed or tensor.element_size() == 1 else tensor.long()

    def copied(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def start_download(self, tensor: Tensor) -> tuple[np.ndarray, torch.cuda.Event]:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").pin_memory()
        pinned.copy_(tensor, non_blocking=True)
        return pinned.numpy(), torch.cuda.current_stream(tensor.device).record_event()

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
        return (tensor.detach().float() if is_narrow else tensor).numpy(force=True)

    def from_numpy(self, array: np.ndarray, like: object) -> Tensor:
        return torch.tensor(array).to(like.device) if isinstance(like, Tensor) else torch.tensor(array)

    def version(self, tensor: Tensor) -> Hashable:
        return None if tensor.is_cpu else (tensor.data_ptr(), tensor._version)


class TorchObjects(FrameworkObjects):
    packages = "torch", "torchdata", "keras", "datasets"
    model_packages = "torch", "keras", "transformers", "peft"
    pass_attributes = ("_iterator",)
    plain_datasets = (TensorDataset,)
    tensors = TorchTensors()

    def global_generators(self) -> dict[str, RandomSource]:
        return {"torch": _source(torch.default_generator)}

    def adopt_generator(self, value: object) -> RandomSource | None:
        return _source(value) if issubclass(type(value), torch.Generator) else None

    def fails_on_text(self, collate: object) -> bool:
        return package_of(type(collate)) == "transformers"

    def is_model(self, kind: type) -> bool:
        return issubclass(kind, torch.nn.Module)

    def weight_ids(self, model: torch.nn.Module) -> set[int]:
        """FSDP swaps the parameters in the dicts that hold them."""
        holders = [module._parameters for module in model.modules()]
        return {id(part) for holder in holders for part in (holder, *holder.values())}

    def frozen_weights(self, model: torch.nn.Module) -> list[object]:
        return [weight for weight in model.parameters() if not weight.requires_grad]

    def is_made_by_first_call(self, kind: type) -> bool:
        """Keras's, which run on torch too."""
        return hasattr(kind, "assign_add") or hasattr(kind, "trainable_variables")


def _count_rows(batch: object) -> int | None:
    """Of packed sequences, or of PyTorch Geometric's graphs."""
    return (
        int(batch.batch_sizes[0]) if isinstance(batch, PackedSequence) else getattr(batch, "num_graphs", None)
    )


OBJECTS = TorchObjects()
tree.row_counters.append(_count_rows)
