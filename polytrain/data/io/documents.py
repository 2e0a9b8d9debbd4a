"""Reads JSON and XML within limits."""

import json
from pathlib import Path
from typing import Any, NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from polytrain.data.io.files import read_bytes
from polytrain.errors import PolytrainError
from polytrain.storage.paths import AnyPath

MOST_JSON_BYTES, MOST_XML_BYTES, MOST_XML_DEPTH = 2**31, 2**24, 32


def read_json(path: Path | AnyPath, errors: str = "surrogatepass") -> Any:
    content = read_bytes(path, MOST_JSON_BYTES, "a JSON file")
    try:
        return json.loads(content.decode(json.detect_encoding(content), errors))
    except RecursionError:
        raise PolytrainError(f"{path} nests hundreds of levels deep. Is it the right file?") from None
    except UnicodeError:
        raise PolytrainError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise PolytrainError(f"{path} is not JSON: {error}. Mend it there, or export it again.") from None


def read_xml(path: Path, limit: int = MOST_XML_BYTES) -> Element:
    """Entities are refused, as a few lines of them can grow to fill the memory, or read other files."""
    parser, builder, open_tags = expat.ParserCreate(), TreeBuilder(), []

    def start(tag: str, attributes: dict[str, str]) -> None:
        open_tags.append(tag)
        if len(open_tags) > MOST_XML_DEPTH:
            raise PolytrainError(f"{path} nests over {MOST_XML_DEPTH} deep. Is it the right file?")
        builder.start(tag, attributes)

    def refuse_entity(*_: Any) -> NoReturn:
        raise PolytrainError(
            f"{path} declares an XML entity, and those are never expanded. Write its text out."
        )

    parser.StartElementHandler, parser.EntityDeclHandler = start, refuse_entity
    parser.EndElementHandler, parser.CharacterDataHandler = lambda _: builder.end(open_tags.pop()), builder.data
    try:
        parser.Parse(read_bytes(path, limit, "an XML file"), True)
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise PolytrainError(
            f"{path} is not XML in UTF-8: {error}. Mend it there, or export it again."
        ) from None
    return builder.close()
