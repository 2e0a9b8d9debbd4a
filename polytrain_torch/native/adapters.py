"""How PEFT names an adapter's weights when it saves them."""

import sys
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import Module

from polytrain.native.loading import Adapter
from polytrain.utils.weight_names import plain_name

_WRAPPER = "base_model.model."


def active(root: Module, tensors: Mapping[str, Tensor]) -> Adapter | None:
    """PEFT itself picks and renames stand-ins for `tensors`, so this holds for each of its methods."""
    holders = ((path, module) for path, module in root.named_modules() if hasattr(module, "peft_config"))
    path, holder = next((found for found in holders if not hasattr(found[1], "_orig_mod")), ("", None))
    if holder is None or (peft := sys.modules.get("peft")) is None:
        return None
    prefix = plain_name(f"{path}.").lstrip(".")
    chosen = getattr(holder, "active_adapters", None) or list(holder.peft_config)
    name = (chosen() if callable(chosen) else chosen)[0]
    stand_ins = {
        key.removeprefix(prefix): torch.empty(tensor.shape, device="meta")
        for key, tensor in tensors.items()
        if key.startswith(prefix)
    }
    keys = {id(tensor): prefix + key for key, tensor in stand_ins.items()}
    config = holder.peft_config[name]
    names: dict[str, str | None]
    if config.is_prompt_learning:
        # What is saved is the encoder's output, from which only a plain table can be had back.
        encoder = [key for key in stand_ins if key.startswith(f"prompt_encoder.{name}.")]
        table = f"prompt_encoder.{name}.embedding.weight"
        names = {"prompt_embeddings": prefix + table if encoder == [table] else None}
        copy = f".modules_to_save.{name}."
        names |= {key.replace(copy, "."): prefix + key for key in stand_ins if copy in key}
    else:
        saved = peft.get_peft_model_state_dict(holder, stand_ins, name, save_embedding_layers=False)
        names = {key: keys.get(id(tensor)) for key, tensor in saved.items()}
    # Transformers' own add_adapter leaves the wrapper out, and its files have it.
    is_wrapped = isinstance(holder, (peft.PeftModel, peft.PeftMixedModel))
    starts = {"", prefix} if is_wrapped else {"", prefix, _WRAPPER, prefix + _WRAPPER}
    return Adapter({start + key: entry for key, entry in names.items() for start in starts}, config.to_dict())
