"""Writes TensorBoard's event files, without TensorFlow."""

import io
import os
import textwrap
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from polytrain.metrics import Matrix
from polytrain.runs.record import config_text
from polytrain.state import RunState
from polytrain.trackers.files import FileTracker
from polytrain.trackers.plots import draw_matrix


class TensorBoard(FileTracker):
    """Scalars, pictures, the last of each confusion matrix, and the configuration."""

    default_name = "tensorboard"

    def start(self, state: RunState) -> None:
        # EventFileWriter would import TensorFlow wherever it is installed.
        from tensorboard.compat.proto import event_pb2, types_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        super().start(state)
        self._target.mkdir(exist_ok=True)
        # Files are read in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds}.{nanoseconds:09d}.{os.getpid()}"
        self._writer, self._event = RecordWriter((self._target / name).open("wb")), event_pb2.Event
        self._matrices: dict[str, tuple[int, Matrix]] = {}
        self._write(0, file_version="brain.Event:2")
        # Tells readers to drop what a killed run logged after its last checkpoint.
        self._write(state.step + bool(state.step), session_log={"status": event_pb2.SessionLog.START})
        # Indented, so that Markdown shows it as it is.
        text = textwrap.indent(config_text(state.config), "    ").encode()
        tensor = {"dtype": types_pb2.DT_STRING, "string_val": [text]}
        self._summary(
            state.step, tag="config", tensor=tensor, metadata={"plugin_data": {"plugin_name": "text"}}
        )

    def log_scalars(self, line: Mapping[str, float]) -> None:
        values = [{"tag": key, "simple_value": value} for key, value in line.items() if key != "step"]
        self._write(int(line["step"]), summary={"value": values})

    def log_image(self, step: int, name: str, image: np.ndarray) -> None:
        from PIL import Image

        # The records' checksum is computed in Python, so a JPEG is written ten times as fast as a PNG.
        encoded = io.BytesIO()
        Image.fromarray(image).save(encoded, "JPEG", quality=90, subsampling=0)
        height, width = image.shape[:2]
        picture = {
            "height": height,
            "width": width,
            "colorspace": 3,
            "encoded_image_string": encoded.getvalue(),
        }
        self._summary(step, tag=name, image=picture)

    def log_matrix(self, step: int, name: str, matrix: Matrix) -> None:
        self._matrices[name] = step, matrix

    def close(self) -> None:
        try:
            for name, (step, matrix) in self._matrices.items():
                self.log_image(step, name, draw_matrix(matrix))
        finally:
            self._writer.close()

    def _summary(self, step: int, **value: Any) -> None:
        self._write(step, summary={"value": [value]})

    def _write(self, step: int, **fields: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), step=step, **fields).SerializeToString())
        self._writer.flush()
