"""Runs that report to the real clients. Only `test_services.py` starts this, with no network: SERVICE SCENARIO."""

import json
import os
import random
import signal
import sys
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from polytrain import losses, metrics, trackers
from polytrain.cli import main
from polytrain.errors import PolytrainWarning
from tests.support.models import At, assert_identical, make, rows


def _mlflow_runs():
    import mlflow

    client = mlflow.MlflowClient()
    for run in client.search_runs([experiment.experiment_id for experiment in client.search_experiments()]):
        points = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
        yield {
            "name": run.info.run_name,
            "end": run.info.status,
            "status": run.data.tags["polytrain.status"],
            "steps": run.data.tags.get("polytrain.steps", run.data.params["steps"]),
            "points": {key: [[point.step, point.value] for point in series] for key, series in points.items()},
            "pictures": sum(
                artifact.path.endswith(".png") for artifact in client.list_artifacts(run.info.run_id, "images")
            ),
        }


def _records(path):
    """An offline run is a LevelDB log: after 7 bytes, checked fragments in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""
        at += -at % 2**15 if -at % 2**15 < 7 else 0


def _items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _wandb_runs():
    runs = defaultdict(lambda: {"points": defaultdict(list), "pictures": 0})
    for path in sorted(Path("wandb").glob("offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        run, axes = runs[path.stem], {}
        for record in _records(path):
            run["name"] = record.run.display_name or run.get("name")
            axes[record.metric.name] = record.metric.step_metric
            config = _items(record.config.update)
            if steps := config.get("polytrain", config).get("steps"):
                run["steps"] = str(steps)
            if status := _items(record.summary.update).get("polytrain/status"):
                run["status"] = status
            if record.HasField("exit"):
                run["end"] = {0: "FINISHED", 1: "FAILED", 255: "KILLED"}[record.exit.exit_code]
            line = _items(record.history.item)
            run["pictures"] += "image-file" in str(line)
            for key in line.keys() & axes.keys() - {"step"}:
                run["points"][key].append([line[axes[key]], line[key]])
    return runs.values()


def _fit(out, *hooks, steps=4, **options):
    trainer = make(
        None,
        out=out,
        hooks=hooks,
        loss=losses.Sum(first=losses.CrossEntropy(), second=losses.CrossEntropy()),
        metrics={"m": metrics.ConfusionMatrix(["a+b", "a*b", "c."])},
    )
    trainer.fit(rows(), val=rows(), steps=steps, batch_size=8, log_every=1, checkpoint_every=2, **options)
    return trainer


def _tracked(tracker):
    _fit(None, tracker)
    return tracker


def _signal(step, number):
    return At(step, lambda state: os.kill(os.getpid(), number))


def killed(new):
    _fit("resumed", new(), _signal(6, signal.SIGKILL), steps=7)


def others(new):
    random.seed(5), np.random.seed(5)
    assert_identical(_fit("finished", new()).weights(), _fit(None).weights())
    assert (random.random(), np.random.random()) == (
        random.Random(5).random(),
        np.random.RandomState(5).random(),
    )
    with suppress(ZeroDivisionError):
        _fit("failed", new(), At(2, lambda state: 1 / 0))
    with suppress(SystemExit):
        _fit("interrupted", new(), _signal(2, signal.SIGTERM))
    _fit("resumed", new(), steps=8, resume=True)
    _fit("twice", new(), steps=1).fit(rows(), steps=2, batch_size=8)
    _fit("twice", new(name="replaced"), overwrite=True)

    client = __import__(SERVICE)
    with client.init(name="own") if SERVICE == "wandb" else client.start_run(run_name="own") as opened:
        _fit("other", new())
        assert (client.run if SERVICE == "wandb" else client.active_run()) is opened
    if SERVICE == "mlflow":
        client.delete_experiment(client.create_experiment("gone"))
        for _ in range(2):
            run = client.get_run(_tracked(new("gone")).run_id)
            assert client.get_experiment(run.info.experiment_id).name == "gone-2"
            client.delete_run(run.info.run_id)
    assert main(["train", "digits", "--out", "recipe", "steps=3", f"trackers.{SERVICE}=tests"]) == 0
    print(json.dumps(list(_wandb_runs() if SERVICE == "wandb" else _mlflow_runs())))


if __name__ == "__main__":
    SERVICE, scenario = sys.argv[1:]
    warnings.filterwarnings("error", "The tracker", PolytrainWarning)
    globals()[scenario]({"wandb": trackers.WandB, "mlflow": trackers.MLflow}[SERVICE])
