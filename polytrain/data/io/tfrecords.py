"""TFRecord files of `tf.train.Example`s, without TensorFlow."""

import struct
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from polytrain.data.listing.fingerprints import file_digest
from polytrain.errors import DamagedFile, PolytrainError
from polytrain.storage.paths import AnyPath

MOST_RECORD_BYTES = 2**31

Example = Mapping[str, int | bytes]
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")


@cache
def _example_type() -> Any:
    """The part of the message that holds bytes and integers. A map is a list of entries on the wire."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    messages = {
        "Bytes": [("value", 1, field.TYPE_BYTES, True)],
        "Integers": [("value", 1, field.TYPE_INT64, True)],
        "Feature": [("bytes", 1, "Bytes", False), ("integers", 3, "Integers", False)],
        "Entry": [("key", 1, field.TYPE_STRING, False), ("feature", 2, "Feature", False)],
        "Features": [("entries", 1, "Entry", True)],
        "Example": [("features", 1, "Features", False)],
    }
    file, pool = (
        descriptor_pb2.FileDescriptorProto(name="example", syntax="proto3"),
        descriptor_pool.DescriptorPool(),
    )
    for title, fields in messages.items():
        message = file.message_type.add(name=title)
        for name, number, kind, is_list in fields:
            types = (
                {"type": field.TYPE_MESSAGE, "type_name": f".{kind}"}
                if isinstance(kind, str)
                else {"type": kind}
            )
            message.field.add(
                name=name,
                number=number,
                label=field.LABEL_REPEATED if is_list else field.LABEL_OPTIONAL,
                **types,
            )
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _checksum(content: bytes) -> int:
    import google_crc32c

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


def record_digest(file: AnyPath, start: int) -> str | None:
    with file.reading() as stream:
        stream.seek(start)
        length = _length(stream.read(_HEADER.size))
    # The last bytes are the checksum of all the others.
    return None if length is None else file_digest(file, start + _HEADER.size, length + _FOOTER.size)


def read_example(file: AnyPath, start: int) -> Example:
    """The first value of each feature."""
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
        entries = _example_type().FromString(content).features.entries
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
