"""What a plan makes of the data and the keys, and whom it leaves alone."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from polytrain import Trainer, nn
from polytrain.data import Sample
from polytrain.data.io import nifti
from polytrain.data.samples import Samples
from polytrain.errors import PolytrainError, PolytrainWarning
from polytrain.families.advice import advice
from polytrain.families.assembly import Training
from polytrain.families.catalogue import RECIPES
from polytrain.families.classification import Classification
from polytrain.families.common import settings, synthetic
from polytrain.families.common.optimizers import make_optimizer
from polytrain.families.detection import Detection, OpenImagesRetinaNet, RetinaNet
from polytrain.families.detection.data import write_coco
from polytrain.families.loading import built_in, load_recipe
from polytrain.families.segmentation import DeepLabV3, Segmentation
from polytrain.nn.layers import BatchNorm
from polytrain.nn.module import walk
from polytrain.state import Result, Status

pytestmark = pytest.mark.usefixtures("private_cache")

PLANNED = ["classification", "segmentation", "detection", "weak-segmentation", "video", "volume"]


def planned(name, root, **keys):
    recipe = load_recipe(name, settings.nested({"data.root": str(root), **keys}))
    recipe.planner.plan()
    return recipe.config


def boxed(folder, side, box, count=8):
    """Images of 4 by 3, each with one square of the side `box`."""
    rng = np.random.default_rng(0)
    for split in ("train", "val"):
        images = (np.full((side * 3 // 4, side, 3), rng.integers(256, size=3), np.uint8) for _ in range(count))
        samples = [
            Sample(image, boxes=np.array([[2.0, 2, 2 + box, 2 + box]]), box_labels=np.array([0]))
            for image in images
        ]
        write_coco(folder, split, Samples(samples, ["thing"]))
    return folder


@pytest.mark.parametrize("name", PLANNED)
def test_every_effort_plans_valid_keys_that_a_stored_run_repeats(cli, name, tmp_path):
    built_in(name)().data.write_synthetic(tmp_path / "data", 8)
    work = []
    for effort in ("quick", "default", "thorough"):
        recipe = load_recipe(name, {"effort": effort, "data": {"root": "data"}})
        recipe.planner.plan()
        assert recipe.planner.choices.keys() <= set(recipe.planner.keys)
        stored = recipe.config.model_dump(mode="json")
        again = load_recipe(name, stored)
        again.planner.plan()
        assert again.config.model_dump(mode="json") == stored
        work.append(recipe.planner.seconds)
    assert work == sorted(set(work))
    on_torch, on_tf = (
        cli("plan", name, "--data", "data", "--backend", backend).out for backend in ("torch", "tf")
    )
    assert on_torch == on_tf and "epochs=" in on_torch and "estimated time" in on_torch
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "pretrained"),
    [*((name, True) for name in (*PLANNED, "digits")), ("classification", False), ("detection", False)],
)
def test_no_planned_network_takes_statistics_over_one_replicas_rows(name, pretrained, tmp_path):
    keys = {}
    if name != "digits":
        built_in(name)().data.write_synthetic(tmp_path / "data", 8)
        keys = {"data": {"root": str(tmp_path / "data")}}
    recipe = load_recipe(name, keys | ({} if pretrained else {"pretrained": False}))
    recipe.planner.plan()
    norms = [part for _, part in walk(recipe.network()) if isinstance(part, BatchNorm) and not part.frozen]
    assert recipe.config.sync_batch_norm == bool(norms)


def test_given_keys_win_and_the_rest_follows_them(cli, tmp_path):
    def keys(*given):
        return json.loads(cli("plan", "detection", "--data", "data", "--json", *given).out)["keys"]

    boxed(tmp_path / "data", 320, 30, count=16)
    free, given = keys(), keys("data.size=[96,128]", "batch_size=16", "epochs=3")
    assert [given[key]["value"] for key in ("data.size", "batch_size", "epochs")] == [[96, 128], 16, 3]
    assert given["lr"]["value"] == pytest.approx(2 * free["lr"]["value"])
    assert given["model.strides"]["value"][-1] <= free["model.strides"]["value"][-1]
    assert keys("lr=0.5")["lr"] == {"value": 0.5, "reason": "It was given."}


def test_the_input_follows_the_objects_and_not_the_files(tmp_path):
    usual, huge, large, tiny = (
        planned("detection", boxed(tmp_path / f"{side}-{box}", side, box))
        for side, box in ((480, 32), (1920, 128), (480, 280), (32, 12))
    )
    assert usual.data.size == huge.data.size and usual.data.size[0] < usual.data.size[1]
    assert large.data.size[1] < usual.data.size[1] and large.model.strides[0] > usual.model.strides[0]
    assert usual.augment.mosaic > 0 == large.augment.mosaic
    assert 64 <= min(tiny.data.size) <= max(tiny.data.size) <= 128


def synthetic_plan(kind, **keys):
    return Training(kind({"data.synthetic": 8, **keys})).recipe.config


@pytest.mark.parametrize(
    ("kind", "keys", "network"),
    [
        (Detection, {"model.detector": "retinanet"}, RetinaNet),
        (Detection, {"model.anchor_sizes": [40, 80, 160]}, RetinaNet),
        (Segmentation, {"model.decoder": "aspp"}, DeepLabV3),
        (Segmentation, {"model.skip_width": 0}, DeepLabV3),
    ],
)
def test_a_model_key_chooses_its_network_and_the_rest_is_still_planned(kind, keys, network):
    training = Training(kind({"data.synthetic": 8, **keys}))
    config, choices = training.recipe.config, training.recipe.planner.choices
    assert isinstance(training.network, network)
    assert (config.effort, config.model.backbone, config.model.stages) == ("default", "resnet18", 3)
    assert {"lr", "batch_size", "schedule.warmup"} <= choices.keys()


def test_a_key_of_resnets_chooses_one_unless_the_backbone_is_given():
    narrow = synthetic_plan(Detection, **{"model.width": 8}).model
    assert (narrow.backbone, narrow.detector) == ("resnet18", "anchor-free")
    assert Detection({"model.width": 8, "model.backbone": "resnet50"}).config.model.backbone == "resnet50"


@pytest.mark.parametrize(
    "keys",
    [
        {"optimizer.freeze": ["backbone.layer2.*"]},
        {"optimizer.groups": [{"pattern": "head.0*"}]},
        {"pretrained": "a.pt"},
    ],
)
def test_no_other_key_changes_the_network_or_switches_the_plan_off(keys):
    usual, given = synthetic_plan(Detection), synthetic_plan(Detection, **keys)
    assert (given.effort, given.model, given.lr) == ("default", usual.model, usual.lr)


def test_a_key_of_retinanets_loss_does_not_choose_it_and_is_not_passed_over_in_silence():
    with pytest.warns(PolytrainWarning, match="loss.gamma has no effect without model.detector=retinanet"):
        assert synthetic_plan(Detection, **{"loss.gamma": 1.5}).model.detector == "anchor-free"


@pytest.mark.parametrize("name", PLANNED)
def test_a_subclass_is_planned_like_its_parent(name):
    class Mine(built_in(name)):
        def loss(self):
            return super().loss()

    assert synthetic_plan(Mine) == synthetic_plan(built_in(name))


def test_a_subclasss_defaults_win_over_the_plan_and_one_of_a_full_size_recipe_has_none():
    class Mine(Detection):
        defaults = {"lr": 0.5, "model": {"stages": 3}}  # noqa: RUF012

    class Large(OpenImagesRetinaNet):
        pass

    config = synthetic_plan(Mine, lr="auto")
    assert (config.lr, config.model.stages, config.model.backbone) == (0.5, 3, "convnext_atto")
    assert Large().config == OpenImagesRetinaNet().config and Large().config.effort is None


def test_the_plan_names_no_weights_of_a_network_that_the_user_wrote():
    class Mine(Classification):
        def network(self):
            return nn.Sequential(nn.Flatten(), nn.Linear(3 * self.config.data.size**2, len(self.classes)))

    training = Training(Mine({"data.synthetic": 8}))
    config = training.recipe.config
    assert config.effort == "default"
    assert not make_optimizer(config.optimizer, training.network, training.recipe.schedule(1)).groups


def test_a_users_data_set_is_read_anew_each_time():
    class Noise(Samples):
        def __getitem__(self, index):
            return Sample(np.random.default_rng().integers(256, size=(8, 8, 3), dtype=np.uint8), index % 2)

    class Mine(Classification):
        def dataset(self, split):
            return Noise([None] * 4, ["a", "b"])

    samples = Training(Mine()).recipe.data.training_samples
    assert (samples[0].image != samples[0].image).any()


@pytest.mark.parametrize("name", RECIPES)
def test_the_printed_recipe_means_what_its_name_does(cli, name):
    Path("mine.yaml").write_text(cli("recipes", name).out)
    printed, named = load_recipe("mine.yaml"), load_recipe(name)
    assert printed.config == named.config and printed.planner.open_keys == named.planner.open_keys


def test_weights_of_an_earlier_run_bring_their_network(cli, tmp_path):
    common = ["--data", boxed(tmp_path / "data", 64, 20), "steps=1", "eval.enabled=false"]
    shape = ["model.stages=2", "model.pyramid_width=8", "pretrained=false"]
    cli("train", "detection", *common, *shape, "--out", "new")
    cli("export", "new", "--format", "safetensors", "--out", "new.safetensors")
    for source in ("new", "new.safetensors"):
        model = planned("detection", "data", weights=source).model
        assert (model.detector, model.backbone, model.stages, model.pyramid_width) == (
            "anchor-free",
            "resnet18",
            2,
            8,
        )
    scores = [
        json.loads(cli("eval", *source, "--json").out)["val/loss"]
        for source in (["new"], ["new.safetensors", "--recipe", "detection", "--data", "data"])
    ]
    assert scores[0] == pytest.approx(scores[1])
    assert yaml.safe_load(Path("new/config.yaml").read_text())["effort"] == "default"
    assert "locate.weight" in Trainer.from_run("new").weights()

    Classification().data.write_synthetic(tmp_path / "folders", 8)
    tiny = ["--data", "folders", "steps=1", "data.size=8", "pretrained=false", "model.backbone=convnext_atto"]
    cli("train", "classification", *tiny, "--out", "classifier")
    assert (
        "model.backbone=convnext_atto" in cli("plan", "detection", "--data", "data", "weights=classifier").out
    )

    cli("train", "detection", *common, *shape, "model.width=4", "model.head_groups=2", "--out", "retina")
    config = planned("detection", "data", weights="retina")
    assert config.effort == "default"
    assert (config.model.detector, config.model.width, config.model.head_groups) == ("retinanet", 4, 2)


@pytest.mark.parametrize(
    ("classes", "faces_one_way", "flip"), [("ab", True, 0), ("ab", False, 0.5), (["left", "up"], False, 0)]
)
def test_what_has_a_side_is_not_flipped(classes, faces_one_way, flip, tmp_path):
    rng = np.random.default_rng(0)
    for split, count in (("train", 20), ("val", 1)):
        for label, name in enumerate(classes):
            (folder := tmp_path / split / name).mkdir(parents=True)
            for number in range(count):
                image = rng.integers(100, size=(16, 16), dtype=np.uint8)
                image[8 * label : 8 * label + 8, :5] += 150
                Image.fromarray(image if faces_one_way or number % 2 else image[:, ::-1]).save(
                    folder / f"{split}{number}.png"
                )
    assert planned("classification", tmp_path).augment.flip == flip


def test_more_data_than_there_is_time_for_is_cut_into_parts():
    class Many(Classification):
        def dataset(self, split):
            image = np.zeros((200, 200, 3), np.uint8)
            return Samples([Sample(image, number % 2) for number in range(40_000)], ["a", "b"])

    (recipe := Many({"effort": "quick"})).planner.plan()
    assert recipe.config.epochs >= 3 and recipe.config.epochs / recipe.config.data.epoch_parts < 0.5


def test_ct_gets_a_window_and_a_common_spacing(tmp_path):
    rng = np.random.default_rng(0)
    for part in ("images", "labels"):
        (tmp_path / part).mkdir()
    for number, spacing in enumerate([(1, 1, 2), (1, 1, 2), (1, 1, 2), (2, 2, 2), (0.5, 0.5, 2)]):
        sides = np.round(np.divide(40, spacing)).astype(int)
        mask = np.zeros(sides, np.uint8)
        mask[tuple(slice(side // 4, side // 2) for side in sides)] = 1
        image = np.where(mask, rng.uniform(100, 500, sides), -1000).astype(np.float32)
        for part, voxels in (("images", image), ("labels", mask)):
            nifti.write_volume(tmp_path / part / f"case{number}.nii.gz", voxels, np.diag([*spacing, 1]), b"")
    recipe = Training(load_recipe("volume", {"data": {"root": str(tmp_path)}})).recipe
    assert recipe.config.data.spacing == (1, 1, 2)
    assert recipe.config.data.window == pytest.approx((100, 500), abs=5)
    samples = [sample for split in ("train", "val") for sample in recipe.data.split(split)]
    assert {(sample.image.shape, sample.image.min()) for sample in samples} == {((40, 40, 20, 1), -1)}


@pytest.mark.parametrize("length", [6, 20, 60])
def test_a_clip_fits_into_the_videos(length, tmp_path):
    rng = np.random.default_rng(0)
    for name in ("train/a/1", "train/b/2", "val/a/3"):
        synthetic.write_video(
            tmp_path / "set" / f"{name}.avi", rng.integers(256, size=(length, 16, 16, 3), dtype=np.uint8)
        )
    data = planned("video", tmp_path / "set").data
    assert min(length, 29) / 2 < (data.frames - 1) * data.interval + 1 <= length


def test_advice_names_each_finding_with_a_command_that_runs(cli, tmp_path):
    Classification().data.write_synthetic(tmp_path / "my data", 8)
    recipe = load_recipe("classification", {"data": {"root": "my data"}, "epochs": 4})
    first, second, *_ = recipe.classes
    command = ["polytrain", "train", "classification", "--data", "my data", "epochs=4"]

    def given(scores, recall):
        history = [{"step": 10 * number, "val/accuracy": score} for number, score in enumerate(scores, 1)]
        metrics = {
            "val/accuracy": scores[-1],
            f"val/classes/recall/{first}": 1.0,
            f"val/classes/recall/{second}": recall,
        }
        return advice(recipe, Result(40, metrics, history, Status.FINISHED), command)

    lines = given([0.2, 0.4, 0.5, 0.6], 0.0)
    assert "still rising" in lines[0] and shlex.split(lines[1]) == [*command[:-1], "epochs=8"]
    assert f"never predicted {second}" in lines[2].replace("'", "") and "only 8 samples" in lines[4]
    for line in lines[1::2]:
        cli("plan", *shlex.split(line)[2:])
    assert given([0.2, 0.6, 0.55, 0.6], 0.5) == lines[4:]


def test_a_bare_weights_file_is_planned_as_its_run_was(cli, tmp_path):
    keys = ["--data", boxed(tmp_path / "data", 64, 20), "model.stages=2", "pretrained=false"]
    cli("train", "detection", *keys, "steps=1", "eval.enabled=false", "eval.average_decay=null", "--out", "run")
    Path("bare.safetensors").write_bytes(next(Path("run").rglob("weights.safetensors")).read_bytes())
    bare = cli("eval", "bare.safetensors", "--recipe", "detection", *keys)
    assert "holds no settings" in bare.err and bare.out == cli("eval", "run").out


def test_a_python_recipe_that_builds_a_retinanet_is_told_to_name_it():
    class Mine(Detection):
        def network(self):
            return RetinaNet(
                self.config.model.build(), len(self.classes), self.config.data.size, pyramid_width=4
            )

    keys = {"data.synthetic": 4, "data.size": [64, 64], "model.width": 4, "pretrained": False}
    with pytest.raises(PolytrainError, match=r'Add "model\.detector": "retinanet"'):
        Training(Mine(keys)).run("run")
