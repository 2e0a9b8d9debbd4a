"""Writes TensorBoard's event files, without TensorFlow."""

import io
import os
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from polytrain.errors import printable, require_package
from polytrain.runs.record import config_text
from polytrain.state import RunState
from polytrain.trackers.files import FileTracker
from polytrain.trackers.plots import DrawsMatrices


class TensorBoard(FileTracker, DrawsMatrices):
    """Writes TensorBoard's event files, without needing TensorFlow. It needs the extra `recipes`.

    They hold the scalars, the pictures, the configuration and the last value of each confusion matrix.

    Args:
        path: The folder for the event files. By default it is `tensorboard/` in the run's folder.
    """

    default_name = "tensorboard"

    def __init__(self, path: str | Path | None = None) -> None:
        require_package("tensorboard", "The TensorBoard log", "recipes")
        super().__init__(path)

    def start(self, state: RunState) -> None:
        # EventFileWriter would import TensorFlow wherever it is installed.
        from tensorboard.compat.proto import event_pb2, types_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        super().start(state)
        self._record = io.BytesIO()
        self._framer, self._event = RecordWriter(self._record), event_pb2.Event
        self._write(0, file_version="brain.Event:2")
        # Tells readers to drop what a killed run logged after its last checkpoint.
        self._write(state.step + bool(state.step), session_log={"status": event_pb2.SessionLog.START})
        # Indented, so that Markdown shows it as it is.
        text = textwrap.indent(config_text(state.config), "    ").encode()
        tensor = {"dtype": types_pb2.DT_STRING, "string_val": [text]}
        value = {"tag": "config", "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
        self._write(state.step, summary={"value": [value]})

    def _inside(self, path: Path) -> Path:
        # Files are read in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        return path / f"events.out.tfevents.{seconds}.{nanoseconds:09d}.{os.getpid()}"

    def log_scalars(self, line: Mapping[str, float]) -> None:
        values = [
            {"tag": printable(key), "simple_value": value} for key, value in line.items() if key != "step"
        ]
        self._write(int(line["step"]), summary={"value": values})

    def log_image(self, step: int, name: str, image: np.ndarray) -> None:
        from PIL import Image

        # The records' checksum is computed in Python, so a JPEG is written ten times as fast as a PNG.
        encoded = io.BytesIO()
        Image.fromarray(image).save(encoded, "JPEG", quality=90, subsampling=0)
        size = {"height": image.shape[0], "width": image.shape[1], "colorspace": 3}
        picture = size | {"encoded_image_string": encoded.getvalue()}
        self._write(step, summary={"value": [{"tag": printable(name), "image": picture}]})

    def close(self) -> None:
        for step, name, picture in self.draw_matrices():
            self.log_image(step, name, picture)

    def _write(self, step: int, **fields: object) -> None:
        self._record.seek(0)
        self._record.truncate()
        self._framer.write(self._event(wall_time=time.time(), step=step, **fields).SerializeToString())
        self._writer.append(self._target, self._record.getvalue())
