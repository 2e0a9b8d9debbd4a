"""Changes the calls that `torch.export` would record wrongly, or for one length only."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from polytrain.nn.graph import Untranslatable

_RECURRENT = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}
_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


@torch.library.custom_op("polytrain::recurrent", mutates_args=())
def recurrent(
    kind: str,
    x: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """The outputs and the last states. torch's own operators are unrolled as they are traced."""
    function = next(candidate for candidate, name in _RECURRENT.items() if name == kind)
    state = states if kind == "lstm" else states[0]
    return list(function(x, state, weights, has_biases, layers, dropout, True, bidirectional, batch_first))


@recurrent.register_fake
def _(kind: str, x: Tensor, states: list[Tensor], *options: Any) -> list[Tensor]:
    width = states[0].shape[-1] * (2 if options[-2] else 1)
    return [x.new_empty(*x.shape[:2], width), *(state.new_empty(state.shape) for state in states)]


class Rewriting(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._draw: Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        attribute = getattr(function.__self__, "__name__", "") if name in ("__get__", "__set__") else None
        if name == "register_hook":
            raise Untranslatable(
                "The model or its loss registers a hook on a tensor, which cannot be translated. Leave it out, or train "
                'with backend="torch".'
            )
        if attribute == "data":
            return (
                args[0].detach() if name == "__get__" else (args[0].detach().copy_(args[1].detach()), None)[1]
            )
        # The graph does not keep `no_grad`. The forward of an autograd.Function turns off both kinds of gradient.
        if not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled() and attribute in (None, "T", "mT"):
            kept = int(name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")))
            others, kwargs = tree_map_only(Tensor, _detached, (args[kept:], kwargs))
            args = (*args[:kept], *others)
        if function in _RECURRENT and isinstance(args[3], bool):
            x, state, weights, has_biases, layers, dropout, training, *layout = args
            states = [state] if isinstance(state, Tensor) else list(state)
            options = has_biases, layers, dropout * training, *layout
            return tuple(recurrent(_RECURRENT[function], x, states, list(weights), *options))
        # Transformers draws whether to drop each layer, even at a rate of 0.
        if (
            name in ("lt", "__lt__")
            and args[0] is self._draw
            and isinstance(args[1], (int, float))
            and not args[1]
        ):
            return False
        result = function(*args, **kwargs)
        if function is torch.rand and not result.ndim:
            self._draw = result
        return result


@contextmanager
def assignments_in_place(root: torch.nn.Module) -> Iterator[None]:
    """Export records a buffer that is changed, and not one that is replaced."""
    held = [
        (module._buffers, key, buffer)
        for module in root.modules()
        for key, buffer in module._buffers.items()
        if buffer is not None and key not in module._non_persistent_buffers_set
    ]
    yield
    replaced = [
        (buffers, key, old, buffers[key].detach().clone())
        for buffers, key, old in held
        if buffers[key] is not old
    ]
    for buffers, key, old, new in replaced:
        buffers[key] = old.copy_(new)


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.is_floating_point() else tensor
