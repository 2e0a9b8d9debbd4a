"""Checks that a saved PEFT adapter means in the model what it meant when it was trained."""

import json
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from polytrain.errors import PolytrainError
from polytrain.native.loading import Adapter
from polytrain.storage.paths import AnyPath
from polytrain.weights import reading

# No output depends on these settings, or else the names of the weights show them.
_HARMLESS = re.compile(
    "dropout|init|inference_mode|version|revision|mapping|path|tokenizer|task_type|modules|layers_"
)
# These ways of starting a LoRA leave the base model's weights as they are.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
_WAY_OUT = "Load it with peft.PeftModel.from_pretrained, and give the Trainer that model."


def saved_config(source: reading.Source) -> dict[str, Any]:
    """Empty unless the source is an adapter that has its configuration beside it."""
    files = reading.files_of(source) if isinstance(source, (str, os.PathLike)) else []
    if not files or not files[0].name.startswith("adapter_model."):
        return {}
    file = AnyPath.of(str(files[0]).removesuffix(files[0].name) + reading.ADAPTER_CONFIG)
    try:
        return dict(json.loads(file.read(2**24))) if file.is_file() else {}
    except (OSError, ValueError, TypeError, RecursionError):
        raise PolytrainError(f"{file} cannot be read. Save the adapter again.") from None


def require_same(
    adapter: Adapter | None, config: Mapping[str, Any], names: Collection[str], source: str
) -> None:
    """`names` are those in the source, and `config` is what `saved_config` gave."""
    if adapter is None:
        if config:
            raise PolytrainError(f"{source} holds a PEFT adapter, and the model has none. {_WAY_OUT}")
        return
    for name in names:
        if name in adapter.names and adapter.names[name] is None:
            raise PolytrainError(f"{source} holds {name}, which PEFT computed from other weights. {_WAY_OUT}")
    now = json.loads(json.dumps(adapter.config, default=list))
    for key in (key for key in config if key in now and config[key] != now[key]):
        is_start = key == "init_lora_weights" and not (
            config[key] in _PLAIN_STARTS and now[key] in _PLAIN_STARTS
        )
        if is_start or not _HARMLESS.search(key):
            raise PolytrainError(
                f"{source} was trained with {key}={config[key]!r}, and the model's adapter has {now[key]!r}. {_WAY_OUT}"
            )
