"""Settings of earlier releases name today's networks, by the version that the run recorded."""

import json

import pytest
from safetensors.numpy import save_file

from polytrain.errors import PolytrainWarning
from polytrain.families.assembly import make_trainer
from polytrain.families.loading import load_recipe, open_run, read_settings, resumed_settings, run_settings
from polytrain.migration.settings import assumed_by_export
from polytrain.storage.paths import AnyPath

KEYS = """\
recipe: segmentation
compile: true
model: {backbone: resnet18, aspp_width: 8}
data: {pad_to_multiple: 16}
"""


def stored_by(folder, *versions, more=""):
    (folder / "config.yaml").write_text(KEYS + more)
    (folder / "environment.json").write_text(
        json.dumps([{"polytrain": version, "started": "", "step": 0} for version in versions])
    )
    return AnyPath.of(folder)


def test_a_run_of_the_first_release_opens_unplanned_and_reads_its_files_as_it_did(tmp_path):
    run = stored_by(tmp_path, "0.1.0")
    config = load_recipe("segmentation", under=run_settings(run)).config
    assert (config.effort, config.model.decoder, config.eval.tile) == (None, "aspp", None)
    assert (config.data.repeats, config.data.pixels) == ("keep", "rgb")
    assert resumed_settings(run, {"backend": None})["compile"] is None


def test_its_settings_repeat_the_network_and_leave_no_copies_in_a_new_run(tmp_path):
    config = load_recipe("segmentation", read_settings(stored_by(tmp_path, "0.1.0") / "config.yaml")).config
    assert (config.effort, config.model.decoder, config.data.repeats) == (None, "aspp", "check")


def test_absent_keys_say_nothing_of_a_runs_age(tmp_path):
    run = stored_by(tmp_path, "0.1.0", "0.2.0", more="effort: quick\n")
    config = load_recipe("segmentation", under=run_settings(run)).config
    assert (config.effort, config.data.repeats, config.eval.tile) == ("quick", "check", 2048)
    assert resumed_settings(run, {"backend": None})["compile"] is True


@pytest.mark.parametrize(("keys", "stages"), [({}, 3), ({"model": {"stages": 2}}, 2)])
def test_an_export_without_settings_has_the_network_of_its_time(keys, stages):
    model = load_recipe("detection", keys, assumed=assumed_by_export({"recipe": "detection"})).config.model
    assert (model.detector, model.backbone, model.stages) == ("retinanet", "resnet18", stages)


@pytest.mark.parametrize(
    ("family", "network"),
    [
        ("classification", {}),
        ("segmentation", {"decoder": "aspp", "stages": 3}),
        ("detection", {"detector": "retinanet", "stages": 3}),
    ],
)
def test_a_file_that_names_no_family_is_known_by_its_weights(tmp_path, family, network):
    keys, file = {"data": {"synthetic": 4}, "model": {"width": 4}}, str(tmp_path / "bare.safetensors")
    made = load_recipe(family, keys, {"model": network})
    save_file(make_trainer(made, made.network()).weights(), file)
    with pytest.warns(PolytrainWarning, match="keep their defaults"):
        opened, _ = open_run(file, recipe=family, overrides=keys)
    assert opened.config.model == made.config.model
    started = load_recipe(family, {"weights": file})
    assert {"model.backbone", *(f"model.{key}" for key in network)} <= started.planner.given.keys()
    assert started.config.model.model_dump(include={"backbone", *network}) == {
        "backbone": "resnet18",
        **network,
    }
