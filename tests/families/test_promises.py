"""What holds for every family: equal numbers on both backends and any replicas, exact resume, and half precision."""

import math

import numpy as np
import pytest

from polytrain import Trainer
from polytrain.families.assembly import Training
from polytrain.families.loading import load_recipe
from polytrain.nn.module import named_weights
from tests.distributed.engines import run_on
from tests.support.models import assert_close, assert_identical, read_log
from tests.support.recipes import EAGER, flags, small_recipe

FAMILIES = ["detection", "weak-segmentation", "video", "volume"]


def settings(name):
    return [*flags(name), "batch_size=4", "log_every=1", *(["masks.start=3"] if "weak" in name else [])]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.sampled("detection", "video", "volume")
def test_parity(both_backends, cli, name):
    # Weak supervision changes its phase at step 3.
    keys = [*settings(name), "data.synthetic=8", "steps=4" if "weak" in name else "steps=2"]
    assert "agree to 1e-09" in cli("parity", name, *keys, *([] if name == "volume" else [EAGER])).out


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.sampled("torch-*", "tf-video")
def test_trains_from_files_in_bf16_resumes_exactly_and_predicts(backend, cli, name, tmp_path):
    recipe = small_recipe(name)
    recipe.data.write_synthetic(tmp_path / "data", 8)
    common = ["--data", "data", "--backend", backend, *settings(name), "precision=bf16", "model.dropout=0.2"]
    cli("train", name, *common, "steps=5", "--out", "whole")
    # Weak supervision changes its phase at step 3.
    for steps in (2, 4, 5) if "weak" in name else (3, 5):
        cli(
            "train", name, *common, f"steps={steps}", f"eval.enabled={steps == 5}", "--out", "parts", "--resume"
        )
    assert_identical(Trainer.from_run("parts").weights(), Trainer.from_run("whole").weights())
    last = read_log(tmp_path / "whole")[-1]
    assert math.isfinite(last["train/loss"]) and 0 <= last[recipe.headline] <= 1
    assert list((tmp_path / "whole/pictures").rglob("*.png"))

    file = recipe.predictor.find_inputs(tmp_path / "data")[0]
    assert str(file) in cli("predict", "whole", file, "--out", "predicted").out
    assert list((tmp_path / "predicted").iterdir())


def _all_families(backend, strategy, folder):
    numbers = {}
    for name in FAMILIES:
        options = {
            "precision": "fp64",
            "sync_batch_norm": True,
            "batch_size": 3,
            "steps": 3,
            "pictures__count": 0,
        }
        recipe = small_recipe(
            name, backend=backend, strategy=strategy, data__synthetic=12, model__dropout=0, **options
        )
        scores = Training(recipe).run(str(folder / name)).metrics
        numbers |= {
            f"{name} {key}": value for key, value in scores.items() if key.startswith(("val/", "train/loss"))
        }
    return numbers


@pytest.mark.parametrize(("engine", "backend_name"), [("ddp", "torch"), ("multi-worker", "tf")])
@pytest.mark.slow
@pytest.mark.sampled("ddp-*")
def test_two_processes_give_one_devices_numbers(engine, backend_name, tmp_path):
    found = run_on(engine, 2, _all_families, tmp_path)[0]
    assert_close(found, _all_families(backend_name, "single", tmp_path / "alone"), 1e-8)


FULL_SIZE = {
    "openimages-retinanet": {"data": {"size": [64, 64]}},
    "voc-weak": {"data": {"size": 33}, "masks": {"start": 0}},
    "ucf101-c3d": {"data": {"frames": 4, "size": 16, "side": 20}},
    "knee-vnet": {"augment": {"crop": [16, 16, 16]}},
}


@pytest.mark.filterwarnings("ignore:.*fit no anchor well")
@pytest.mark.parametrize("name", FULL_SIZE)
@pytest.mark.slow
@pytest.mark.sampled("torch-*", "tf-ucf101-c3d")
def test_full_size_recipe_takes_a_step_on_small_crops(backend, name):
    small = {"data": {"synthetic": 2}, "batch_size": 2, "pretrained": False, "eval": {"enabled": False}}
    training = Training(load_recipe(name, FULL_SIZE[name], small))
    result = training.trainer(backend=backend, progress=False).fit(training.data, steps=1, batch_size=2)
    assert result.metrics["train/loss"] > 0 and result.metrics["train/grad_norm"] > 0


def test_full_size_networks_have_their_published_sizes():
    classes = {"data": {"classes": [str(number) for number in range(101)]}}
    weights = named_weights(load_recipe("ucf101-c3d", classes).network()).values()
    assert round(sum(np.prod(weight.shape) for weight in weights if weight.trainable) / 1e6, 1) == 78.4
    assert load_recipe("openimages-retinanet", classes).network().anchors.shape == (120_087, 4)
