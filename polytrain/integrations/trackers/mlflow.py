"""Reports a run to MLflow."""

import os
import re
import time
from collections.abc import Collection, Iterator, Mapping
from itertools import count
from typing import TYPE_CHECKING
from urllib.parse import urlparse

import numpy as np

from polytrain.errors import printable, warn
from polytrain.integrations.trackers.relay import ServiceTracker
from polytrain.runs.record import config_text
from polytrain.state import RunState, Status
from polytrain.storage.values import plain

if TYPE_CHECKING:
    from mlflow.entities import Experiment, Run

_STATUSES = {Status.FINISHED: "FINISHED", Status.STOPPED: "FINISHED", Status.FAILED: "FAILED"}
_LONGEST_KEY, _LONGEST_VALUE = 240, 6000
# MLflow takes few characters in a key, and reads it as a path: no part may be empty or end in a dot or a space.
_FORBIDDEN = re.compile(r"[^\w./ -]|[. ](?=/|$)|^/|/(?=/|$)")


class MLflow(ServiceTracker):
    """Reports a run's configuration, scalars, pictures and final status to MLflow. It needs the extra `mlflow`.

    A resumed run goes on in the same MLflow run. If you have called `mlflow.start_run` yourself, or set
    `MLFLOW_RUN_ID`, the tracker reports to that run and leaves it open.

    Args:
        experiment: The name of the experiment, which is made if it does not exist. By default it is the one that
            MLflow's own variables name, or else "polytrain". If it was deleted, "-2" is added to the name.
        name: The run's name. By default it is that of the run's folder.
        tracking_uri: The server or the store. By default MLflow chooses, from `MLFLOW_TRACKING_URI`.
        tags: Tags for the run.

    Attributes:
        run_id: MLflow's id of the run, once `fit` has started and the server has answered.
    """

    start_seconds, longest_call_seconds = 5.0, 60.0

    def __init__(
        self,
        experiment: str | None = None,
        name: str | None = None,
        *,
        tracking_uri: str | os.PathLike[str] | None = None,
        tags: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__("mlflow", name)
        self.experiment, self.tags = experiment, dict(tags or {})
        self.tracking_uri = None if tracking_uri is None else os.fspath(tracking_uri)
        self.run_id: str | None = None

    @property
    def client_key(self) -> object:
        return self

    def prepare(self) -> None:
        import mlflow

        # The jitter is drawn from Python's global generator, which training uses meanwhile.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
        # Each thread has an active run of its own.
        active = mlflow.active_run()
        self._given_run = active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID")
        self._server = self.tracking_uri or mlflow.get_tracking_uri()

    def start(self, state: RunState) -> None:
        import mlflow

        self._state, self.run_id, self._owns_run = state, None, not self._given_run
        self._client = mlflow.MlflowClient(self.tracking_uri)
        self._in_files = urlparse(self._client.tracking_uri).scheme in ("", "file")
        run = self._find_or_create_run(state) if self._owns_run else self._client.get_run(self._given_run)
        self.run_id = run.info.run_id
        self._log_config(run.data.params)
        # Every line has an epoch, so that tells which steps the run has.
        known = {point.step for point in self._client.get_metric_history(self.run_id, "epoch")}
        self._repeated_until = max(known, default=-1)
        self._logged: dict[str, dict[int, float]] = {}
        self._keys = set(run.data.metrics)
        for line in state.history if self._owns_run else ():
            if line["step"] not in known:
                self.log_scalars(line)

    def _find_or_create_run(self, state: RunState) -> "Run":
        client, experiment = self._client, self._experiment_id()
        if found := client.search_runs([experiment], f"tags.`polytrain.run_id` = '{state.run_id}'"):
            client.update_run(found[0].info.run_id, status="RUNNING")
            return found[0]
        return client.create_run(
            experiment, tags={"polytrain.run_id": state.run_id}, run_name=self._run_name(state) or state.run_id
        )

    def _experiment_id(self) -> str:
        # mlflow.set_experiment sets this variable too.
        if self.experiment is None and (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return chosen
        name = self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "polytrain"
        # A deleted experiment takes no runs, and keeps its name.
        names = (name if number == 1 else f"{name}-{number}" for number in count(1))
        found = next(
            experiment for experiment in map(self._experiment, names) if experiment.lifecycle_stage == "active"
        )
        if found.name != name:
            warn(f"The MLflow experiment {name!r} was deleted, so this run goes to {found.name!r}.")
        return found.experiment_id

    def _experiment(self, name: str) -> "Experiment":
        from mlflow import MlflowException

        if (found := self._client.get_experiment_by_name(name)) is None:
            try:
                return self._client.get_experiment(self._client.create_experiment(name))
            except MlflowException:
                # Another job may just have made it.
                if (found := self._client.get_experiment_by_name(name)) is None:
                    raise
        return found

    def _log_config(self, logged: Mapping[str, str]) -> None:
        """A parameter cannot change in MLflow, so a new value, such as more epochs, becomes a tag."""
        from mlflow.entities import Param, RunTag

        config = self._state.config
        values = {
            _key(key).replace("/", "."): printable(str(value))[:_LONGEST_VALUE]
            for key, value in _dotted(plain(config))
        }
        changed = {f"polytrain.{key}": new for key, new in values.items() if logged.get(key, new) != new}
        tags = changed | self.tags | {"polytrain.status": Status.RUNNING}
        self._client.log_batch(
            self.run_id,
            params=[Param(key, value) for key, value in values.items() if key not in logged],
            tags=[RunTag(key, str(value)) for key, value in tags.items()],
        )
        self._client.log_text(self.run_id, config_text(config), "polytrain/config.yaml")

    def log_scalars(self, line: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        step, now = int(line["step"]), int(time.time() * 1000)
        values = {_key(key): float(value) for key, value in line.items() if key != "step"}
        if self._in_files:
            self._keys |= values.keys()
            values = {_beside_its_parent(key, self._keys): value for key, value in values.items()}
        points = [
            Metric(key, value, now, step) for key, value in values.items() if not self._has(key, step, value)
        ]
        self._client.log_batch(self.run_id, metrics=points)

    def _has(self, key: str, step: int, value: float) -> bool:
        """A killed run has logged steps that its resume takes again."""
        if step > self._repeated_until:
            return False
        if key not in self._logged:
            points = sorted(
                self._client.get_metric_history(self.run_id, key), key=lambda point: point.timestamp
            )
            self._logged[key] = {point.step: point.value for point in points}
        return self._logged[key].get(step) == value

    def log_image(self, step: int, name: str, image: np.ndarray) -> None:
        key = re.sub(r"[^A-Za-z0-9_./ -]", "_", name)[: _LONGEST_KEY // 2]
        self._client.log_image(self.run_id, image, key=key, step=step, synchronous=True)

    def close(self) -> None:
        if self.run_id is None:
            return
        status = self._state.status
        try:
            self._log_matrices()
            self._client.set_tag(self.run_id, "polytrain.status", str(status))
        finally:
            if self._owns_run:
                self._client.set_terminated(self.run_id, _STATUSES.get(status, "KILLED"))


def _dotted(config: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Nested keys as a recipe's command line writes them."""
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _key(key: str) -> str:
    """Each character that MLflow refuses is written as its code, so that keys stay apart."""
    return _FORBIDDEN.sub(lambda found: f"_{ord(found[0]):02x}", key)[:_LONGEST_KEY]


def _beside_its_parent(key: str, keys: Collection[str]) -> str:
    """A store of files cannot hold `val/loss`, a file, and `val/loss/dice`, in a folder of that name."""
    return re.sub("/", lambda slash: "." if key[: slash.start()] in keys else "/", key)
