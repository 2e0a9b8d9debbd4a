"""Arrays to and from the safetensors format."""

import json
import struct
from collections.abc import Iterator, Mapping

import numpy as np

_TYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1",
    "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1", "BOOL": "?",
}  # fmt: skip
_CODES = {np.dtype(name): code for code, name in _TYPES.items()}


def to_chunks(
    arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str] | None = None
) -> Iterator[bytes | memoryview]:
    """The file, piece by piece.

    The library's writer takes a local path or builds the whole file in memory. Pieces can be hashed and sent to any
    store as they go, by calls that release the GIL, so that training goes on meanwhile.
    """
    # Wider types first keeps every array aligned.
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    header, offset = {}, 0
    for name, array in ordered:
        span = [offset, offset + array.nbytes]
        header[name] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": span}
        offset += array.nbytes
    text = json.dumps(header | ({"__metadata__": metadata} if metadata else {}), separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for _, array in ordered:
        yield np.ravel(array).view(np.uint8).data


def from_bytes(content: bytes) -> dict[str, np.ndarray]:
    """Raises ValueError for what is not a safetensors file."""
    import safetensors

    try:
        entries = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        raise ValueError(str(error)) from None
    arrays = {}
    for name, entry in entries:
        if entry["dtype"] == "BF16":
            flat = (np.frombuffer(entry["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        elif entry["dtype"] in _TYPES:
            flat = np.frombuffer(entry["data"], _TYPES[entry["dtype"]])
        else:
            raise ValueError(f"{name} has the type {entry['dtype']}, which NumPy lacks")
        arrays[name] = flat.reshape(entry["shape"])
    return arrays
