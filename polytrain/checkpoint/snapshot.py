"""A run at one step, in a form that no framework owns."""

import io
from dataclasses import dataclass
from typing import IO

import numpy as np

from polytrain.checkpoint import format
from polytrain.storage.values import Json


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
    state: dict[str, Json]
    weights: dict[str, np.ndarray]
    training: dict[str, np.ndarray]

    def to_bytes(self) -> bytes:
        """Return the snapshot as an uncompressed ZIP archive of the files that a checkpoint's folder holds."""
        import zipfile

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
        import zipfile

        def open_file(name: str) -> tuple[IO[bytes], int]:
            if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
                raise ValueError(f"{name} is compressed")
            return archive.open(name), archive.getinfo(name).file_size

        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                return Snapshot(*format.read(open_file, "The checkpoint"))
        except (zipfile.BadZipFile, EOFError, OverflowError, RuntimeError, ValueError) as error:
            raise format.DamagedCheckpoint(f"The checkpoint is damaged: {error!r}.") from None
