"""Reports a run to Weights & Biases."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from polytrain.errors import printable
from polytrain.integrations.trackers.relay import ServiceTracker
from polytrain.state import RunState, Status
from polytrain.storage.values import plain

_RECEIPT = "wandb.json"
# W&B shows 255 as "killed".
_EXIT_CODES = {Status.FAILED: 1, Status.INTERRUPTED: 255}
# W&B would collect the command line, the script, the git remote and diff, and all that the program prints.
_PRIVATE = {"x_disable_meta": True, "save_code": False, "disable_git": True, "console": "off"}


class WandB(ServiceTracker):
    """Reports a run's configuration, scalars, pictures and final status to Weights & Biases. It needs the extra
    `wandb`.

    A resumed run goes on in the same W&B run. If you have called `wandb.init` yourself, the tracker reports to
    that run and leaves it open. In a run that the tracker opens, W&B collects neither the command line, the code nor
    the console's output, as they may hold secrets, unless its `settings` ask for them.

    Args:
        project: The project of the run. By default it is `WANDB_PROJECT`, or else "polytrain".
        name: The run's name. By default it is `WANDB_NAME`, or else that of the run's folder.
        **options: Further arguments of `wandb.init`, such as `entity`, `tags` and `mode`.

    Attributes:
        run: The W&B run, once `fit` has started and the server has answered.
    """

    def __init__(self, project: str | None = None, name: str | None = None, **options: Any) -> None:
        super().__init__("wandb", name)
        self.project, self.options = project, options
        self.run: Any = None
        self._is_open = False
        self._receipt: dict[str, Any] = {}

    def start(self, state: RunState) -> None:
        import wandb

        self._state, self._defined, self._last_step = state, {"step"}, -1
        if not self._is_open:
            self._owns_run, self._server = wandb.run is None, self._chosen_server()
            self.run = wandb.init(**self._arguments(state)) if self._owns_run else wandb.run
            self._is_open, settings = True, self.run.settings
            self._server = _server(settings.mode, settings.base_url)
        config = plain(state.config)
        self.run.config.update(config if self._owns_run else {"polytrain": config}, allow_val_change=True)
        self.run.summary["polytrain/status"] = str(Status.RUNNING)
        self.run.define_metric("step", hidden=True)
        if self._owns_run and state.history:
            self._last_step = received = self._last_step_received(state)
            for line in state.history:
                if line["step"] > received:
                    self.log_scalars(line)

    def _given_settings(self) -> Mapping[str, Any]:
        given = self.options.get("settings") or {}
        if isinstance(given, Mapping):
            return given
        return {name: getattr(given, name) for name in given.model_fields_set}

    def _chosen_server(self) -> str | None:
        import wandb

        usual, given = wandb.setup().settings, self._given_settings()
        mode = self.options.get("mode") or given.get("mode") or usual.mode
        return _server(mode, given.get("base_url") or usual.base_url)

    def _last_step_received(self, state: RunState) -> int:
        """A killed client loses what it had not yet written. Offline, only a receipt tells what is safe."""
        if self.run.resumed:
            return self.run.summary.get("step", -1)
        if state.folder is not None:
            with suppress(OSError, ValueError):
                self._receipt = json.loads((state.folder.root / _RECEIPT).read())
        return self._receipt["step"] if self._receipt.get("id") == self.run.id else -1

    def _arguments(self, state: RunState) -> dict[str, Any]:
        # A sweep's agent chooses the run through these variables.
        usual = {
            "project": self.project or os.environ.get("WANDB_PROJECT") or "polytrain",
            "name": self.name or os.environ.get("WANDB_NAME") or self._run_name(state),
            "id": os.environ.get("WANDB_RUN_ID") or state.run_id,
            "resume": "allow",
        }
        private = _PRIVATE | {"disable_code": not self.options.get("save_code")}
        return usual | self.options | {"settings": private | dict(self._given_settings())}

    def log_scalars(self, line: Mapping[str, float]) -> None:
        values = {printable(key).replace("*", "_"): value for key, value in line.items()}
        # W&B drops what is logged for an earlier step of its own count, as it is after a kill and for late scores.
        for key in values.keys() - self._defined:
            self.run.define_metric(key, step_metric="step")
            self._defined.add(key)
        self.run.log(values)
        self._last_step = max(self._last_step, int(line["step"]))

    def log_image(self, step: int, name: str, image: np.ndarray) -> None:
        import wandb
        from PIL import Image

        picture = wandb.Image(Image.fromarray(image), caption=f"step {step}")
        self.run.log({"step": step, printable(name): picture})

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open, status = False, self._state.status
        try:
            self._log_matrices()
            self.run.summary["polytrain/status"] = str(status)
        finally:
            if self._owns_run:
                self.run.finish(exit_code=_EXIT_CODES.get(status, 0))
        self._receipt = {"id": self.run.id, "step": self._last_step}
        if self._state.folder is not None:
            self._state.folder.write(_RECEIPT, json.dumps(self._receipt).encode())


def _server(mode: str, base_url: str) -> str | None:
    return None if mode in ("offline", "dryrun", "disabled") else base_url
