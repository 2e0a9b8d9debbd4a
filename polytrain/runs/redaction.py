"""Keeps secrets out of what a run records, as people share its folder and trackers upload it.

What may hold any secret is not recorded at all: the script, the environment and the values on the command line. Only
a configuration and an error's text, which a run cannot do without, are searched.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote

from polytrain.errors import without_credentials
from polytrain.storage.values import Json

HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|webhook|connection_?string"
    r"|(token|(api|access|account|private|license)_?key(_id)?|(^|_)(pass|pw|pwd|auth|authorization|cookie|dsn|sas|pat))$"
)
# As Python, JSON, a shell and an HTTP header write a name and its value.
_NAMED_VALUE = re.compile(
    r"""(?<![\w-])([\w-]+)(?=["']?\]?\s*(?::\s*str\s*)?[=:]\s*(?:["']([^"'\n]+)|(?:Bearer |Basic )?([^\s"',;)]+)))"""
)
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:(\S+)@")
_OPTION = re.compile(r"--[a-z][a-z_.-]*")
# A shorter value would be found in text that it has nothing to do with.
_SHORTEST = 8


def command() -> str:
    """The program and the names of its long options."""
    main = sys.modules.get("__main__")
    module = getattr(getattr(main, "__spec__", None), "name", "").removesuffix(".__main__")
    words = [sys.executable, *(["-m", module] if module else [getattr(main, "__file__", HIDDEN)])]
    for name, equals, _ in (argument.partition("=") for argument in sys.argv[1:]):
        words.append(name + (equals and f"={HIDDEN}") if _OPTION.fullmatch(name) else HIDDEN)
    return " ".join(words)


def redacted(value: Json) -> Json:
    """Plain values, without credentials in addresses, values under a secret's name, and known secrets."""
    known = sorted(filter(_is_distinctive, {*_known_secrets(), *_secrets_in(value)}), key=len, reverse=True)

    def clean(name: str, value: Json) -> Json:
        if _is_secret(name, value):
            return HIDDEN
        if isinstance(value, Mapping):
            return {without_credentials(key): clean(key, item) for key, item in value.items()}
        if isinstance(value, list):
            return [clean(name, item) for item in value]
        if isinstance(value, str):
            value = without_credentials(value)
            for secret in known:
                value = value.replace(secret, HIDDEN)
        return value

    return clean("", value)


def redacted_error(text: str, config: Mapping[str, object]) -> str:
    """An error may repeat any argument of the command, so only those stay that name a file or a setting."""
    values = {argument.partition("=")[2] if _OPTION.match(argument) else argument for argument in sys.argv[1:]}
    settings = str(redacted(config))
    for value in sorted(filter(_is_distinctive, values), key=len, reverse=True):
        text = text if value.rpartition("=")[2] in settings else text.replace(value, HIDDEN)
    return redacted([text, config])[0]


def _is_secret(name: str, value: Json) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()
    if isinstance(value, str) and value:
        # Most keys are those of a dict, and a tokenizer's tokens are short.
        is_long = len(value) >= 2 * _SHORTEST and " " not in value
        is_special = bool(re.search(r"(pad|[be]os|unk|sep|cls|mask)_token$", name))
        return not is_special and bool(_SECRET_NAME.search(name) or (is_long and re.search("(^|_)key$", name)))
    return type(value) is int and bool(re.search("passw(or)?d$", name))


def _is_distinctive(value: str) -> bool:
    return len(value) >= _SHORTEST and not os.path.lexists(value)


def _secrets_in(value: Json, name: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets_in(item, str(key))
    elif isinstance(value, list):
        for item in value:
            yield from _secrets_in(item, name)
        for option, item in pairwise(value):
            if isinstance(option, str) and option.startswith("-") and _is_secret(option, item):
                yield str(item)
    elif isinstance(value, str):
        yield from [value] * _is_secret(name, value)
        for password in _URL_PASSWORD.findall(value):
            yield from (password, unquote(password))
        pairs = _NAMED_VALUE.findall(value)
        yield from (quoted or bare for key, quoted, bare in pairs if _is_secret(key, quoted or bare))


def _known_secrets() -> Iterator[str]:
    yield from _secrets_in([dict(os.environ), sys.argv])
    with suppress(OSError, AttributeError, TypeError):
        source = Path(sys.modules["__main__"].__file__ or "").read_text(errors="replace")
        yield from _URL_PASSWORD.findall(source)
        yield from (quoted for key, quoted, _ in _NAMED_VALUE.findall(source) if _is_secret(key, quoted))
