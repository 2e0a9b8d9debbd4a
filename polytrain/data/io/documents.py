"""Reads lists, JSON and XML within limits, and spells names alike on every system."""

import io
import json
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from polytrain.data.io.libraries import library
from polytrain.errors import PolytrainError
from polytrain.storage.paths import AnyPath, as_any_path

MOST_LIST_BYTES, MOST_JSON_BYTES, MOST_XML_BYTES, MOST_XML_DEPTH = 2**28, 2**31, 2**24, 32

DataFile = Path | AnyPath


def same_spelling(name: str) -> str:
    """macOS stores an accent as a character of its own, and text files mostly do not."""
    return unicodedata.normalize("NFC", name)


def class_name(name: str) -> str:
    """A folder's name as text that any file can hold, whatever the locale. Bytes that are not UTF-8 are escaped."""
    return same_spelling(name.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def by_numbers(name: object) -> str:
    """A key that sorts the numbers in names by their value, so that 10 follows 9."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name))


def _read_bytes(path: DataFile, limit: int, kind: str) -> bytes:
    try:
        if (file := as_any_path(path)).size() > limit:
            raise PolytrainError(f"{path} is over {limit // 2**20:,} MB, the limit for {kind}. Split it.")
        return file.read()
    except OSError as error:
        raise PolytrainError(f"Cannot read {path}: {error.strerror or 'it does not exist'}.") from None


def read_text(path: DataFile) -> str:
    try:
        if "\0" in (text := _read_bytes(path, MOST_LIST_BYTES, "a list").decode("utf-8-sig")):
            raise UnicodeError
    except UnicodeError:
        raise PolytrainError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return same_spelling(text.replace("\r\n", "\n").replace("\r", "\n"))


def read_lines(path: DataFile) -> list[str]:
    """The lines that are not blank, without the spaces round them."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def read_class_names(path: DataFile) -> list[str]:
    # labelme's lists start with a name for the ignored label, which is no class.
    names = [line for line in read_lines(path) if line != "__ignore__" and not line.startswith("# ")]
    if not names:
        raise PolytrainError(f"{path} is empty. Write one class a line, in the order of the labels.")
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise PolytrainError(f"{path} names {name!r} {times} times. Give each class a name of its own.")
    return names


def read_json(path: DataFile, errors: str = "surrogatepass") -> Any:
    content = _read_bytes(path, MOST_JSON_BYTES, "a JSON file")
    try:
        return json.loads(content.decode(json.detect_encoding(content), errors))
    except RecursionError:
        raise PolytrainError(f"{path} nests hundreds of levels deep. Is it the right file?") from None
    except ValueError as error:
        raise PolytrainError(f"{path} is not JSON in UTF-8: {error}. Mend it, or export it again.") from None


def read_xml(path: Path, limit: int = MOST_XML_BYTES) -> Element:
    """Tags lose their namespaces. Entities are refused, as they can fill the memory, or read other files."""
    xml, depth = library("defusedxml.ElementTree"), 0
    try:
        for event, node in xml.iterparse(io.BytesIO(_read_bytes(path, limit, "an XML file")), ("start", "end")):
            node.tag, depth = node.tag.rpartition("}")[2], depth + (1 if event == "start" else -1)
            if depth > MOST_XML_DEPTH:
                raise PolytrainError(f"{path} nests over {MOST_XML_DEPTH} deep. Is it the right file?")
    except xml.EntitiesForbidden:
        raise PolytrainError(f"{path} declares an entity, which is never expanded. Write it out.") from None
    except (xml.ParseError, LookupError, ValueError) as error:
        raise PolytrainError(f"{path} is not XML in UTF-8: {error}. Mend it, or export it again.") from None
    return node
