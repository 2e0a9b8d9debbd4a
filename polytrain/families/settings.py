"""Reads settings from YAML and from KEY=VALUE, and checks them against a recipe's keys."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from polytrain.errors import PolytrainError, suggest

MOST_BYTES, MOST_DEPTH, MOST_ALIASES = 2**20, 16, 16

Settings = dict[str, Any]
Model = TypeVar("Model", bound=BaseModel)


class _Loader(yaml.SafeLoader):
    """Leaves numbers and dates as text for the key's own type to read, so that `010` is not 8 nor a class `1.10` 1.1."""

    def construct_number(self, node: yaml.ScalarNode) -> int | str:
        return int(node.value) if _is_plain_integer(node.value) else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _kind in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_number)


def parse_yaml(content: bytes | str, name: str) -> Any:
    if len(content) > MOST_BYTES:
        raise PolytrainError(f"{name} is over 1 MB, the limit for a configuration. Is it the right file?")
    try:
        _require_small(content, name)
        return yaml.load(content, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise PolytrainError(f"{name}{where} is not plain YAML in UTF-8: {cause}. Mend it there.") from None


def _require_small(content: bytes | str, name: str) -> None:
    """Checked on the parser's events, as building a deep or self-multiplying document is what takes long."""
    depth = aliases = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > MOST_DEPTH or aliases > MOST_ALIASES:
            raise PolytrainError(
                f"{name} nests over {MOST_DEPTH} deep or has over {MOST_ALIASES} aliases. Write the values out."
            )


def nested(flat: Mapping[Any, Any]) -> Settings:
    """Dotted keys as sections."""
    settings: Settings = {}
    for key, value in flat.items():
        for part in reversed(str(key).split(".", MOST_DEPTH)):
            value = {part: value}
        settings = merged(settings, value)
    return settings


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
            flat[key] = None if text.lower() == "none" else int(text) if _is_plain_integer(text) else text
    return nested(flat)


def _is_plain_integer(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 20 and str(int(text)) == text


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


def validate(model: type[Model], settings: Settings) -> Model:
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


def all_keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from all_keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name
