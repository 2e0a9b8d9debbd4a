"""Large float32 matrix products on oneDNN.

torch gives them to MKL, which does not use AVX-512 on AMD's CPUs, and so takes nearly twice as long there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from polytrain_torch.kernels.fusion import HAS_ONEDNN

CPU_GAINS = (
    HAS_ONEDNN
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkl.is_available()
    and "AMD" in getattr(torch.cpu, "get_capabilities", dict[str, str])().get("cpu_name", "")
)
# Below these, the call costs more than the kernel saves.
_SHORTEST_SIDE, _FEWEST_MULTIPLICATIONS = 32, 2**24


class _Product(torch.autograd.Function):
    """`functional.linear` of a matrix. oneDNN reads a transposed weight in place, but copies a transposed input."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (wants_x, wants_weight, wants_bias) = context.saved_tensors, context.needs_input_grad
        of_weight = None
        if wants_weight and len(weight) <= x.shape[1]:
            of_weight = _Product.apply(gradient.T, x.T, None)
        elif wants_weight:
            of_weight = _Product.apply(x.T, gradient.T, None).T.contiguous()
        of_x = _Product.apply(gradient, weight.T, None) if wants_x else None
        return of_x, of_weight, gradient.sum(0) if wants_bias else None


def _is_plain(tensor: Tensor) -> bool:
    is_dense = (
        type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    )
    return is_dense and tensor.is_cpu and tensor.dtype == torch.float32


def _pays(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """It is false for whatever is not plain eager torch, and for shapes that torch should report."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not (isinstance(x, Tensor) and x.is_cpu):
        return False
    if weight.ndim != 2 or x.numel() * weight.shape[0] < _FEWEST_MULTIPLICATIONS:
        return False
    if torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active():
        return False
    given = (tensor for tensor in (x, weight, bias) if tensor is not None)
    if not (HAS_ONEDNN and torch.backends.mkldnn.enabled and all(map(_is_plain, given))):
        return False
    fits = x.shape[-1] == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1])
    return fits and min(x.numel() // x.shape[-1], *weight.shape) >= _SHORTEST_SIDE


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Product.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if CPU_GAINS and _pays(x, weight, bias):
        return _multiply(x, weight, bias)
    return functional.linear(x, weight, bias)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    if CPU_GAINS and isinstance(b, Tensor) and b.ndim == 2 and _pays(a, b.T, None):
        return _multiply(a, b.T, None)
    return torch.matmul(a, b)


def _forward(layer: torch.nn.Linear, input: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    return (_multiply if _pays(input, weight, bias) else functional.linear)(input, weight, bias)


def _plain_layers(model: torch.nn.Module) -> list[Any]:
    found = model.modules()
    return [
        layer
        for layer in found
        if type(layer).forward is torch.nn.Linear.forward and "forward" not in vars(layer)
    ]


def has_wide_layers(model: torch.nn.Module) -> bool:
    return any(
        min(layer.in_features, layer.out_features) >= 4 * _SHORTEST_SIDE for layer in _plain_layers(model)
    )


@contextmanager
def on_onednn(model: torch.nn.Module) -> Iterator[None]:
    """For a user's `torch.nn.Linear` layers. It must span the backward pass, in which checkpointing runs them again."""
    layers = _plain_layers(model)
    for layer in layers:
        vars(layer)["forward"] = MethodType(_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
