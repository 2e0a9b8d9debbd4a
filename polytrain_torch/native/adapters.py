"""How PEFT names an adapter's weights when it saves them, and which of its settings change what they mean."""

import json
import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Module

from polytrain.utils.weight_names import plain_name

_WRAPPER = "base_model.model."
# No output depends on these settings, or else the names of the weights show them.
_HARMLESS = re.compile(
    "dropout|init|inference_mode|version|revision|mapping|path|tokenizer|task_type|modules|layers_"
)
# These ways of starting a LoRA leave the base model's weights as they are.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


@dataclass
class ActiveAdapter:
    names: Mapping[str, str | None]
    config: Mapping[str, object]

    def difference(self, config: Mapping[str, object], names: Collection[str]) -> str | None:
        for name in names:
            if self.names.get(name, "") is None:
                return f"holds {name}, which PEFT computed from other weights"
        now = json.loads(json.dumps(self.config, default=list))
        for key in (key for key in config if key in now and config[key] != now[key]):
            is_plain = config[key] in _PLAIN_STARTS and now[key] in _PLAIN_STARTS
            if (key == "init_lora_weights" and not is_plain) or not _HARMLESS.search(key):
                return f"was trained with {key}={config[key]!r}, and the model's adapter has {now[key]!r}"
        return None


def active(root: Module, tensors: Mapping[str, Tensor]) -> ActiveAdapter | None:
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
    return ActiveAdapter(
        {start + key: entry for key, entry in names.items() for start in starts}, config.to_dict()
    )
