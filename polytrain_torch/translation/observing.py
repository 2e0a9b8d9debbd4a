"""Runs a function for real, without chance, so that its translation can be compared with it."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from polytrain.nn.graph import CHECK_QUANTILE, Observed, Untranslatable, cotangent
from polytrain.utils import tree
from polytrain.utils.tree import Tree
from polytrain.utils.weight_names import plain_name
from polytrain_torch import arrays

_MOST_COPIED_BYTES = 2**28
_NORMAL = NormalDist().inv_cdf(CHECK_QUANTILE)


class _WithoutChance(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in function.tags:
            return result
        schema = function._schema.arguments
        given = {argument.name: argument.default_value for argument in schema} | kwargs
        given |= {argument.name: value for argument, value in zip(schema, args, strict=False)}
        match function.overloadpacket.__name__.rstrip("_").removesuffix("_like"):
            case "bernoulli":
                value = given.get("p", args[0]) > CHECK_QUANTILE
            case "rand" | "uniform":
                value = given.get("from", 0) + CHECK_QUANTILE * (given.get("to", 1) - given.get("from", 0))
            case "randn" | "normal":
                value = given.get("mean", 0) + _NORMAL * given.get("std", 1)
            case "randint":
                value = given.get("low", 0) + int(CHECK_QUANTILE * (given["high"] - given.get("low", 0)))
            case "randperm":
                value = torch.arange(len(result))
            case _:
                return result
        return result.copy_(value) if isinstance(value, Tensor) else result.fill_(value)


def observe(
    function: Callable[..., Tree],
    arguments: Tree,
    inputs: int | None,
    read_weights: Callable[[], Mapping[str, Tensor]],
    traced: torch.nn.Module | None,
) -> Observed:
    """`arguments` are tensors of the caller's own, and the caller puts the buffers back."""
    leaves = [leaf for leaf in tree.leaves(arguments) if isinstance(leaf, Tensor)]
    sources = {
        str(at): leaf.requires_grad_()
        for at, leaf in enumerate(leaves[: inputs or 0])
        if leaf.is_floating_point()
    }
    weights = read_weights()
    sources |= {name: weight for name, weight in weights.items() if weight.requires_grad and inputs is not None}
    before = {name: _checksum(weight) for name, weight in weights.items()}
    with torch.enable_grad(), _WithoutChance(), _tracing(traced) as by_module:
        # A model may change its inputs in place.
        result = function(
            *tree.map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, arguments)
        )
        outputs = [leaf for leaf in tree.leaves(result) if isinstance(leaf, Tensor)]
        scalars = [
            (output * torch.tensor(cotangent(output.shape)).to(output)).sum()
            for output in outputs
            if output.requires_grad
        ]
        changes = {
            name: arrays.to_host(weight)
            for name, weight in read_weights().items()
            if _checksum(weight) != before[name]
        }
        gradients = _gradients(scalars, sources) if scalars and sources else {}
    return Observed(list(map(arrays.to_host, outputs)), changes, gradients, by_module)


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(arrays.for_numpy(tensor.detach()).numpy(force=True).ravel("K").data)


def _gradients(scalars: list[Tensor], sources: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """By `backward`, as reentrant checkpointing refuses `torch.autograd.grad`."""
    _refuse_own_gradients(scalars)
    held = [(source, source.grad) for source in sources.values()]
    try:
        for leaf, _ in held:
            leaf.grad = None
        torch.autograd.backward(scalars)
        return {
            name: (torch.zeros_like(source) if source.grad is None else source.grad.to_dense()).numpy(
                force=True
            )
            for name, source in sources.items()
        }
    finally:
        for leaf, gradient in held:
            leaf.grad = gradient


def _refuse_own_gradients(results: list[Tensor]) -> None:
    """One batch cannot show that a rule of the user's own equals the derivative of its `forward`."""
    waiting, seen = [result.grad_fn for result in results], set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [parent for parent, _ in node.next_functions]
        kind = getattr(node, "_forward_cls", None)
        if kind is not None and kind.__module__ != "torch.utils.checkpoint":
            raise Untranslatable(
                f"The model or its loss uses {kind.__name__}, a torch.autograd.Function, whose backward cannot be "
                'translated. Write it with detach, as in x + (x.round() - x).detach(), or train with backend="torch".'
            )


def refuse_gradient_hooks(holder: torch.nn.Module) -> None:
    kinds = "_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks"
    for path, part in (*holder.named_modules(), *holder.named_parameters()):
        if any(getattr(part, kind, None) for kind in kinds):
            raise Untranslatable(
                f"{plain_name(path.partition('.')[2]) or 'The model'} has a hook on its gradient, which cannot be "
                'translated. Remove it, as by giving the Trainer clip_norm, or train with backend="torch".'
            )


@contextmanager
def kept(holder: torch.nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Puts back the saved buffers, and the parameters that are small enough to copy."""
    saved = set(map(id, weights.values()))
    slots = [
        (module._buffers, key, buffer)
        for module in holder.modules()
        for key, buffer in module._buffers.items()
        if id(buffer) in saved
    ]
    is_small = sum(weight.nbytes for weight in weights.values()) <= _MOST_COPIED_BYTES
    copies = [
        (weight, weight.detach().clone()) for weight in weights.values() if is_small or not weight.requires_grad
    ]
    try:
        yield
    finally:
        for buffers, key, original in slots:
            buffers[key] = original
        for original, values in copies:
            arrays.fill(original.detach(), values)


@contextmanager
def _tracing(root: torch.nn.Module | None) -> Iterator[list[tuple[str, np.ndarray]]]:
    seen: list[tuple[str, np.ndarray]] = []

    def note(path: str, module: Any, inputs: Any, outputs: Tree) -> None:
        seen.extend((path, arrays.to_host(leaf)) for leaf in tree.leaves(outputs) if isinstance(leaf, Tensor))

    with ExitStack() as stack:
        for path, module in list(root.named_modules())[1:] if root is not None else ():
            stack.enter_context(module.register_forward_hook(partial(note, plain_name(f"{path}.")[:-1])))
        yield seen
