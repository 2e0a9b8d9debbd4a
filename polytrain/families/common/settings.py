"""Reads settings from KEY=VALUE, merges them, and checks them against a recipe's keys."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from polytrain.data.io.plain_yaml import MOST_DEPTH, is_plain_integer, parse_yaml
from polytrain.errors import PolytrainError, suggest

Settings = dict[str, Any]
AnyConfig = TypeVar("AnyConfig", bound=BaseModel)
AUTO = "auto"
"""As the value of a planned key, this is the same as leaving the key out."""


@dataclass(frozen=True)
class Implies:
    """Annotates a key that only one network has. Giving it chooses that network, unless `key` is given too."""

    key: str
    value: str


def nested(flat: Mapping[Any, Any]) -> Settings:
    """Dotted keys as sections."""
    settings: Settings = {}
    for key, value in flat.items():
        for part in reversed(str(key).split(".", MOST_DEPTH)):
            value = {part: value}
        settings = merged(settings, value)
    return settings


def flat(values: Mapping[str, Any]) -> Settings:
    """Sections as dotted keys."""
    sections = {name: keys for name, keys in values.items() if isinstance(keys, dict)}
    inner = {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}
    return {key: value for key, value in values.items() if key not in sections} | inner


def without_auto(values: Settings, planned: Collection[str]) -> Settings:
    """Leaves out the `planned` keys, and those of the network and its loss, where they are `auto`."""
    may_be_auto = (key for key in flat(values) if key in planned or key.startswith(("model.", "loss.")))
    left_out = {(key, AUTO) for key in may_be_auto}
    return nested({key: value for key, value in flat(values).items() if (key, str(value)) not in left_out})


def parse_overrides(overrides: Iterable[str]) -> Settings:
    flat = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise PolytrainError(f"{override!r} is not a setting. Write KEY=VALUE, such as lr=0.01.")
        if text.startswith(("[", "{", '"', "'")) or text.lower() in ("true", "false", "null", ""):
            flat[key] = parse_yaml(text.lower() if text.isalpha() else text, f"The value of {key}")
        else:
            # Any other text stays as it is typed, so that a path may hold `#` or `:`.
            flat[key] = None if text.lower() == "none" else int(text) if is_plain_integer(text) else text
    return nested(flat)


def merged(base: Mapping[str, Any], *others: Mapping[str, Any]) -> Settings:
    result = dict(base)
    for other in others:
        for key, value in other.items():
            is_section = isinstance(result.get(key), dict)
            # A section's heading with nothing under it changes nothing.
            if is_section and (value is None or isinstance(value, dict)):
                value = merged(result[key], value or {})
            result[key] = value
    return result


def validate(model: type[AnyConfig], settings: Settings) -> AnyConfig:
    try:
        return model.model_validate(merged(model().model_dump(), settings))
    except ValidationError as error:
        problem = error.errors()[0]
    keys = list(all_keys(model))
    path = [str(part) for part in problem["loc"]]
    value = problem["input"]
    if problem["type"] == "extra_forbidden":
        while isinstance(value, dict) and value and len(path) < MOST_DEPTH:
            part, value = next(iter(value.items()))
            path.append(str(part))
        same_name = [key for key in keys if key.rpartition(".")[2] == path[-1]]
        advice = f"Did you mean {same_name[0]!r}?" if same_name else suggest(".".join(path), keys)
        raise PolytrainError(f"Unknown key {'.'.join(path)!r}. {advice}")
    key = next((key for size in range(len(path), 0, -1) if (key := ".".join(path[:size])) in keys), None)
    if key is None:
        raise PolytrainError(
            f"{path[0]} is a section. Set its keys, such as {next(k for k in keys if k.startswith(path[0]))}."
        )
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    raise PolytrainError(f"{key} cannot be {value!r:.80}: {cause}.")


def all_keys(model: type[BaseModel], prefix: str = "") -> dict[str, FieldInfo]:
    """The fields of a configuration and of its sections, by their dotted keys."""
    keys: dict[str, FieldInfo] = {}
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            keys |= all_keys(field.annotation, f"{prefix}{name}.")
        else:
            keys[prefix + name] = field
    return keys


def implications(model: type[BaseModel]) -> dict[str, Implies]:
    """By the dotted key that is annotated."""
    notes = ((key, note) for key, field in all_keys(model).items() for note in field.metadata)
    return {key: note for key, note in notes if isinstance(note, Implies)}


def description(field: FieldInfo) -> str:
    """A key's description as one line. It is empty for a user's key that has none."""
    return " ".join((field.description or "").split())
