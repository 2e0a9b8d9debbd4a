"""TFRecord files of `tf.train.Example`s, without TensorFlow."""

import struct
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import google_crc32c

from polytrain.errors import DamagedFile, PolytrainError, require_package
from polytrain.storage.paths import AnyPath

MOST_RECORD_BYTES = 2**31

Example = Mapping[str, int | bytes]
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
# The part of the message that holds bytes and integers. A map is a list of entries on the wire.
_SCHEMA = """name: "example" syntax: "proto3"
message_type {name: "Bytes" field {name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED}}
message_type {name: "Integers" field {name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED}}
message_type {name: "Feature" field {name: "bytes" number: 1 type_name: ".Bytes"}
                              field {name: "integers" number: 3 type_name: ".Integers"}}
message_type {name: "Entry" field {name: "key" number: 1 type: TYPE_STRING}
                            field {name: "feature" number: 2 type_name: ".Feature"}}
message_type {name: "Features" field {name: "entries" number: 1 type_name: ".Entry" label: LABEL_REPEATED}}
message_type {name: "Example" field {name: "features" number: 1 type_name: ".Features"}}"""


@cache
def _example_type() -> Any:
    require_package("google.protobuf", "Reading TFRecords", "recipes")
    from google.protobuf import descriptor_pb2, message_factory, text_format

    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([schema])["Example"]


def _checksum(content: bytes) -> int:
    value = google_crc32c.value(content)
    return ((value >> 15 | value << 17) + 0xA282EAD8) & 0xFFFFFFFF


def record_starts(file: AnyPath) -> Iterator[int]:
    """Where each record starts. A damaged one is the last, and `read_example` reports it."""
    with file.reading() as stream:
        start = 0
        while header := stream.read(_HEADER.size):
            yield start
            if (length := _length(header)) is None or length > MOST_RECORD_BYTES:
                return
            start = stream.seek(start + _HEADER.size + length + _FOOTER.size)


def _length(header: bytes) -> int | None:
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if checksum == _checksum(header[:8]) else None


def record_range(file: AnyPath, start: int) -> tuple[int, int] | None:
    """Where a record's content starts, and its size with the checksum that follows it."""
    with file.reading() as stream:
        stream.seek(start)
        length = _length(stream.read(_HEADER.size))
    return None if length is None else (start + _HEADER.size, length + _FOOTER.size)


def read_example(file: AnyPath, start: int) -> Example:
    """The first value of each feature."""
    example_type = _example_type()
    from google.protobuf.message import DecodeError

    with file.reading() as stream:
        stream.seek(start)
        if (length := _length(stream.read(_HEADER.size))) is None:
            raise DamagedFile(file, f"at byte {start} it is damaged, compressed or no TFRecord file")
        if length > MOST_RECORD_BYTES:
            raise PolytrainError(f"{file} has a record of over 2 GB, the limit for one. Crop its volumes.")
        content, footer = stream.read(length), stream.read(_FOOTER.size)
    if footer != _FOOTER.pack(_checksum(content)):
        raise DamagedFile(file, f"its record at byte {start} is cut short or damaged")
    try:
        entries = example_type.FromString(content).features.entries
    except DecodeError:
        raise DamagedFile(file, f"its record at byte {start} is no tf.train.Example") from None
    lists = {entry.key: entry.feature.bytes.value or entry.feature.integers.value for entry in entries}
    return {key: values[0] for key, values in lists.items() if values}


def write_examples(path: Path, examples: Iterable[Example]) -> None:
    with path.open("wb") as stream:
        for values in examples:
            example = _example_type()()
            for key, value in values.items():
                feature = example.features.entries.add(key=key).feature
                (feature.bytes if isinstance(value, bytes) else feature.integers).value.append(value)
            content = example.SerializeToString()
            stream.write(_HEADER.pack(len(content), _checksum(struct.pack("<Q", len(content)))))
            stream.write(content + _FOOTER.pack(_checksum(content)))
