"""A recipe's keys with their descriptions, for `polytrain recipes NAME` and for the manual."""

import textwrap
from collections.abc import Collection, Iterator

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from polytrain.families.common.planning import AUTO
from polytrain.runs.record import config_text

_WIDTH = 100


def description(field: FieldInfo) -> str:
    """A key's description as one line. It is empty for a user's own key that has none."""
    return " ".join((field.description or "").split())


def described_yaml(config: BaseModel, planned: Collection[str] = (), indent: str = "") -> Iterator[str]:
    """The lines of `config` as YAML, with each key's description in a comment above it. `planned` keys are dotted."""
    values, comment = config.model_dump(mode="json"), f"{indent}# "
    for name, field in type(config).model_fields.items():
        if isinstance(section := getattr(config, name), BaseModel):
            inner = [key.removeprefix(f"{name}.") for key in planned if key.startswith(f"{name}.")]
            yield from ("", f"{indent}{name}:", *described_yaml(section, inner, f"{indent}  "))
            continue
        yield from textwrap.wrap(
            description(field),
            _WIDTH,
            initial_indent=comment,
            subsequent_indent=comment,
            break_on_hyphens=False,
        )
        yield from (
            indent + line
            for line in config_text({name: AUTO if name in planned else values[name]}).splitlines()
        )
