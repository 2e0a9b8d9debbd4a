"""A run at one step, in a form that no framework owns."""

import io
import math
import zipfile
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from polytrain.checkpoint import format
from polytrain.errors import PolytrainError
from polytrain.utils.sharding import ArrayShard


@dataclass
class Snapshot:
    """All that is needed to resume a run from one step, on either backend.

    A store can keep the result of `to_bytes`, or keep the four attributes in its own way and pass them to this class
    again. It must not change them.

    Attributes:
        step: The number of updates made so far.
        state: Counters, settings and the state of hooks, as plain JSON values. It refers to `training` by name.
        weights: The model's parameters and buffers, as they are evaluated.
        training: Every other array, such as the optimizer's state.

    Examples:
        >>> import numpy as np
        >>> content = Snapshot(5, {"step": 5}, {"bias": np.ones(2)}, {}).to_bytes()
        >>> Snapshot.from_bytes(content).weights
        {'bias': array([1., 1.])}
    """

    step: int
    state: dict[str, Any]
    weights: dict[str, np.ndarray]
    training: dict[str, np.ndarray]

    def to_bytes(self) -> bytes:
        """Return the snapshot as an uncompressed ZIP archive of the files that a checkpoint's folder holds."""
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:

            def write_file(name: str, chunks: format.Chunks) -> None:
                with archive.open(name, "w", force_zip64=True) as stream:
                    stream.writelines(chunks)

            format.write(write_file, self.state, self.weights, self.training)
        return buffer.getvalue()

    @staticmethod
    def from_bytes(content: bytes) -> "Snapshot":
        """Read what `to_bytes` gave, and verify its checksums. This runs no code from the content.

        Args:
            content: The result of `to_bytes`, from this version of polytrain or an earlier one.

        Raises:
            DamagedCheckpoint: If the content is not as it was written.
        """

        def open_file(name: str) -> tuple[IO[bytes], int]:
            if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
                raise ValueError(f"{name} is compressed")
            return archive.open(name), archive.getinfo(name).file_size

        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                return Snapshot(*format.read(open_file, "The checkpoint"))
        except (zipfile.BadZipFile, EOFError, OverflowError, RuntimeError, ValueError) as error:
            raise format.DamagedCheckpoint(f"The checkpoint is damaged: {error!r}.") from None


def encode(value: Any, path: str, arrays: dict[str, Any]) -> Any:
    """A copy of `value` as strict JSON. Its arrays are put in `arrays`, under their paths."""
    if isinstance(value, ArrayShard) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
        while path in arrays:
            path += "'"
        arrays[path] = value
        return {"$array": path}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (list, tuple)):
        items = [encode(item, f"{path}/{index}", arrays) for index, item in enumerate(value)]
        return {"$tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, dict):
        pairs = [
            [encode(key, path, arrays), encode(item, f"{path}/{key}", arrays)] for key, item in value.items()
        ]
        is_plain = all(isinstance(key, str) and not key.startswith("$") for key in value)
        return dict(pairs) if is_plain else {"$dict": pairs}
    raise PolytrainError(
        f"{path} is of type {type(value).__name__}, which a checkpoint cannot hold. Use numbers, text, NumPy "
        "arrays, and lists, tuples and dicts of them."
    )


def decode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    match value:
        case {"$array": path}:
            return arrays[path]
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(decode(items, arrays))
        case {"$dict": pairs}:
            return dict(decode(pairs, arrays))
        case dict():
            return {key: decode(item, arrays) for key, item in value.items()}
        case list():
            return [decode(item, arrays) for item in value]
    return value
