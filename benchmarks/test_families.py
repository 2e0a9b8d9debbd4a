"""The laptop recipes' steps beside the same networks written by hand, and how long they wait for data."""

from importlib import import_module

import numpy as np
import pytest

from benchmarks import workloads
from benchmarks.timing import Comparison, fit_rounds, interleave, timed
from polytrain import backends, hooks
from polytrain.families.assembly import Training
from polytrain.families.loading import load_recipe
from tests.support.places import SHARED_DATA

DATA = {"volume": "hippocampus", "video": "ucf10", "weak-segmentation": "pets", "detection": "bccd"}
STEPS = 6

pytestmark = pytest.mark.parametrize("backend", backends.installed())


@pytest.mark.parametrize("name", ["volume", "video", "weak-segmentation"])
def test_step(record, backend, name):
    training, batches = workloads.family(name, STEPS, effort=None)
    trainer = training.trainer(backend=backend, device="cpu", progress=False)
    step, parameters = import_module(f"benchmarks.peers.by_hand_{backend}").step_of(training.recipe)
    weights = trainer.weights()
    assert parameters == sum(
        weights[name].size for group in trainer.program.groups for name in group.parameters
    )
    peer = timed(lambda: [step(*batch) for batch in batches], STEPS)
    record(
        f"{name} step, {backend}",
        "written by hand",
        interleave(fit_rounds(trainer, batches, None, STEPS), peer, 15),
        1.05,
    )


@pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="needs the real data sets")
@pytest.mark.filterwarnings("ignore:Boxes of zero size")
@pytest.mark.parametrize("name", DATA)
def test_wait_for_data(record, backend, name):
    settings = {
        "data": {"root": str(SHARED_DATA / DATA[name])},
        "pretrained": False,
        "effort": None,
        "eval": {"enabled": False},
    }
    training = Training(load_recipe(name, settings))
    trainer = training.trainer(backend=backend, device="cpu", progress=False, hooks=[hooks.Throughput()])
    lines = trainer.fit(training.data, steps=60, batch_size=training.plan.batch_size, log_every=10).history[1:]
    waited, worked = (np.array([line[f"time/{part}"] for line in lines]) / 10 for part in ("data", "steps"))
    record(f"{name}, wait for data, {backend}", "the whole step", Comparison.of(waited, waited + worked), 0.05)
