"""What a `torch.nn.Module` keeps beside its dense tensors: sparse buffers, and what `get_extra_state` gives."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.nn import Module

from polytrain.utils.weight_names import plain_name
from polytrain_torch import arrays


def read(root: Module, prefix: str, dense: bool = False) -> dict[str, Any]:
    """With `dense`, the other buffers too."""
    found = {}
    for name, module in _modules(root, prefix):
        if type(module).get_extra_state is not Module.get_extra_state:
            found[name] = module.get_extra_state()
        for key, buffer in module._buffers.items():
            is_saved = buffer is not None and key not in module._non_persistent_buffers_set
            if is_saved and (dense or not arrays.is_dense(buffer)):
                found[name + key] = buffer
    return arrays.nested_to_host(found)


def write(root: Module, prefix: str, saved: Mapping[str, Any]) -> None:
    for name, module in _modules(root, prefix):
        if name in saved:
            module.set_extra_state(arrays.nested_from_host(saved[name]))
        for key, like in list(module._buffers.items()):
            if name + key in saved:
                value = arrays.nested_from_host(saved[name + key])
                if like is not None:
                    value = (value if arrays.is_dense(like) else value.to_sparse(layout=like.layout)).to(like)
                module._buffers[key] = value


def _modules(root: Module, prefix: str) -> Iterator[tuple[str, Module]]:
    return ((plain_name(f"{path}."), module) for path, module in root.named_modules(prefix=prefix))
