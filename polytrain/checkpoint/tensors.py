"""Arrays to and from the safetensors format."""

import io
import json
import math
import operator
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from polytrain.storage.values import Json
from polytrain.utils.sharding import ArrayShard

_TYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1",
    "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1", "BOOL": "?", "C64": "<c8",
}  # fmt: skip
_BFLOAT16 = np.dtype([("bfloat16", "<u2")])
_CODES = {np.dtype(name): code for code, name in _TYPES.items()} | {_BFLOAT16: "BF16"}
_METADATA = "__metadata__"
_PAIRED = "polytrain.complex128"
"""The format lacks that type. This metadata lists the arrays that stand for it, as pairs of F64 on a last axis."""
_MOST_HEADER_BYTES, _PIECE_BYTES, _ALIGNMENT = 10**8, 2**20, 64

RowChoice = Callable[[str, tuple[int, ...]], range | None]
"""From an array's name and shape, the rows of it to read. None stands for the whole array."""


class Mismatch(ValueError):
    """A file is not as its manifest says."""


class ArrayLocation(NamedTuple):
    """Where and how an array lies in a file."""

    start: int
    shape: tuple[int, ...]
    dtype: np.dtype
    is_bfloat16: bool
    is_paired: bool

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def to_chunks(
    arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str] | None = None
) -> Iterator[bytes | memoryview]:
    """The file, piece by piece.

    The library's writer takes a local path or builds the whole file in memory. Pieces can be hashed and sent to any
    store as they go, by calls that release the GIL, so that training goes on meanwhile.
    """
    # Wider types first keeps every array aligned.
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    paired = [name for name, array in ordered if array.dtype == np.complex128]
    header, offset = {}, 0
    for name, array in ordered:
        code, shape = ("F64", (*array.shape, 2)) if name in paired else (_CODES[array.dtype], array.shape)
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [offset, offset + array.nbytes]}
        offset += array.nbytes
    metadata = {**(metadata or {}), **({_PAIRED: json.dumps(paired)} if paired else {})}
    text = json.dumps(header | ({_METADATA: metadata} if metadata else {}), separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for _, array in ordered:
        yield np.ravel(array).view(np.uint8).data


def narrowed(array: np.ndarray) -> np.ndarray:
    """For `to_chunks`, in half precision if that loses nothing. A framework hands such weights over as float32."""
    if array.dtype != np.float32 or not array.ndim:
        return array
    bits = array.view(np.uint32)
    if not (bits & 0xFFFF).any():
        return (bits >> 16).astype(np.uint16).view(_BFLOAT16)
    with np.errstate(over="ignore"):
        if not (bits & 0x1FFF).any() and np.array_equal(half := array.astype(np.float16), array):
            return half
    return array


def read(stream: IO[bytes], size: int, select: RowChoice | None = None) -> dict[str, Any]:
    """Reads a file of `size` bytes once, in order, straight into its arrays. Raises ValueError for another format.

    The library's readers hold the file beside the arrays, or map it, which an object store cannot do.
    """
    arrays: dict[str, Any] = {}
    for name, location in read_layout(stream, size).items():
        rows = select(name, location.shape) if select and location.shape and not location.is_paired else None
        if rows is None:
            array = read_array(stream, location.shape, location)
            arrays[name] = array.view(np.complex128)[..., 0] if location.is_paired else array
            continue
        stream.seek(rows.start * location.row_bytes, io.SEEK_CUR)
        values = read_array(stream, (len(rows), *location.shape[1:]), location)
        arrays[name] = ArrayShard(values, rows.start, location.shape)
        stream.seek((location.shape[0] - rows.stop) * location.row_bytes, io.SEEK_CUR)
    return arrays


def read_layout(stream: IO[bytes], size: int) -> dict[str, ArrayLocation]:
    """From the header, in the order of the file."""
    header, left = _read_header(stream, size)
    try:
        paired = json.loads((header.pop(_METADATA, None) or {}).get(_PAIRED, "[]"))
        layout, offset = {}, 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            code, shape = entry["dtype"], tuple(map(operator.index, entry["shape"]))
            if code != "BF16" and code not in _TYPES:
                raise ValueError(f"{name} has the type {code}, which NumPy lacks")
            dtype = np.dtype(_TYPES.get(code, "<u2"))
            end = offset + math.prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [offset, end] or not offset <= end <= left:
                raise ValueError(f"{name} does not lie where the header says")
            if name in paired and (code, shape[-1]) != ("F64", 2):
                raise ValueError(f"{name} holds no pairs")
            layout[name] = ArrayLocation(size - left + offset, shape, dtype, code == "BF16", name in paired)
            offset = end
        if offset != left:
            raise ValueError("it is longer than its header says")
        return layout
    except (KeyError, TypeError, AttributeError, IndexError, OverflowError) as error:
        raise ValueError(f"its header is malformed: {error!r}") from None


def read_metadata(stream: IO[bytes], size: int) -> dict[str, str]:
    return _read_header(stream, size)[0].get(_METADATA) or {}


def _read_header(stream: IO[bytes], size: int) -> tuple[dict[str, Json], int]:
    """The header, and the number of bytes after it."""
    length = int.from_bytes(stream.read(8), "little")
    if length > min(size - 8, _MOST_HEADER_BYTES):
        raise ValueError("it has no whole header")
    try:
        header = json.loads(stream.read(length))
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise ValueError("its header is no JSON object")
    return header, size - 8 - length


def read_array(stream: IO[bytes], shape: tuple[int, ...], location: ArrayLocation) -> np.ndarray:
    """From where the stream stands: the whole array, or as many of its rows as `shape` has."""
    stored, is_bfloat16 = location.dtype, location.is_bfloat16
    dtype, count = np.dtype(np.float32) if is_bfloat16 else stored, math.prod(shape)
    # Aligned as the frameworks align their own tensors, so that they can use this memory as it is.
    memory = np.empty(count * dtype.itemsize + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    flat = memory[start : start + count * dtype.itemsize].view(dtype)
    step = _PIECE_BYTES // stored.itemsize
    for first in range(0, count, step):
        piece = flat[first : first + step]
        values = np.frombuffer(stream.read(len(piece) * stored.itemsize), stored, len(piece))
        piece[:] = (values.astype(np.uint32) << 16).view(np.float32) if is_bfloat16 else values
    return flat.reshape(shape)
