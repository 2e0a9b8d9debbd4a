"""Reads YAML within limits, as plain values."""

from collections.abc import Hashable
from typing import Any

import yaml

from polytrain.data.io.documents import DataFile
from polytrain.errors import PolytrainError
from polytrain.storage.paths import as_any_path

MOST_BYTES, MOST_DEPTH, MOST_ALIASES = 2**20, 16, 16


class _Loader(yaml.SafeLoader):
    """Leaves numbers and dates as text for the key's own type to read, so that `010` is not 8 nor a class `1.10` 1.1."""

    def construct_number(self, node: yaml.ScalarNode) -> int | str:
        return int(node.value) if is_plain_integer(node.value) else node.value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value} is given twice", key.start_mark)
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


def is_plain_integer(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 20 and str(int(text)) == text


def read_yaml(path: DataFile) -> Any:
    return parse_yaml(as_any_path(path).read(limit=MOST_BYTES + 1), str(path))
