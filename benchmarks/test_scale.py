"""Ten times the job beside the job, where a ratio of 10 is linear growth, and memory over a long run."""

import time
import tracemalloc

import numpy as np
import pytest

from benchmarks import workloads
from benchmarks.test_detection import coco_work, scoring
from benchmarks.timing import Comparison, interleave, megabytes, timed
from polytrain import Hook, backends, metrics, nn
from polytrain.families.assembly import Training
from polytrain.families.loading import load_recipe
from tests.support.processes import in_new_process


def start_up(size, folder):
    load_recipe("detection", {"data": {"size": [32, 32]}}).data.write_synthetic(
        folder := folder / str(size), 300 * size
    )
    return lambda: Training(load_recipe("detection", {"data": {"root": str(folder)}}))


def steps(size, folder):
    data = workloads.data(10, 32, 64)
    return lambda: workloads.trainer(workloads.mlp(), None).fit(data, steps=500 * size, log_every=5)


def classes(size, folder):
    trainer = workloads.trainer(
        nn.Linear(64, 100 * size), None, metrics={"top5": metrics.TopK(5), "iou": metrics.IoU(100 * size)}
    )
    data = workloads.data(100, 32, 64)
    return lambda: trainer.evaluate(data)


def detections(size, folder):
    return scoring(*coco_work(500 * size))


def peak(work):
    tracemalloc.start()
    work()
    found = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [found / 2**20]


@pytest.mark.filterwarnings("ignore:.*fit no anchor well")
@pytest.mark.parametrize(
    ("name", "job"),
    [
        ("samples, start-up", start_up),
        ("steps", steps),
        ("classes, evaluation", classes),
        ("detections, scoring", detections),
    ],
)
def test_ten_times(record, tmp_path, name, job):
    large, small = job(10, tmp_path), job(1, tmp_path)
    record(f"10× the {name}", "1×", interleave(timed(large), timed(small), 5), 10)
    record(f"10× the {name}, Python's memory", "1×", Comparison.of(peak(large), peak(small)), 10, unit="MB")


def _memory_at_steps(backend, out):
    class Memory(Hook):
        every, waits = 10_000, False

        def after_step(self, state, report):
            seen.append((megabytes("VmRSS"), time.perf_counter()))

    seen = []
    workloads.trainer(workloads.mlp(), backend, hooks=[Memory()], out=out).fit(
        workloads.data(5000, 32, 64), steps=100_000
    )
    return seen


@pytest.mark.parametrize("backend", backends.installed())
def test_memory_over_100_000_steps(record, backend, tmp_path):
    memory, times = np.transpose(in_new_process(_memory_at_steps, backend, tmp_path))
    record(
        f"Memory at step 100,000, {backend}",
        "at step 10,000",
        Comparison.of(memory[-1:], memory[:1]),
        1.02,
        unit="MB",
    )
    record(
        f"Last 10,000 steps, {backend}",
        "the second 10,000",
        Comparison.of(np.diff(times)[-1:], np.diff(times)[:1]),
    )
