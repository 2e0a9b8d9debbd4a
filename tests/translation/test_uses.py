"""Translated models on several replicas, in exports and in recipes."""

import json

import numpy as np
import pytest

from polytrain import Trainer, optim
from polytrain.families.assembly import Training
from polytrain.families.loading import load_recipe
from tests.distributed.engines import run_on
from tests.export.test_export import run_litert, run_onnx, run_saved_model
from tests.support.models import assert_close, rows
from tests.support.places import REPOSITORY, python
from tests.support.recipes import flags

torch, tf = pytest.importorskip("torch"), pytest.importorskip("tensorflow")
from torch import nn  # noqa: E402

from tests.translation.models import made, state, trainer_of  # noqa: E402

pytestmark = pytest.mark.slow


def _trained(backend, strategy, folder):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 5, bias=False), nn.SyncBatchNorm(5), nn.ReLU(), nn.Linear(5, 3)).double()
    optimizer, loss = torch.optim.AdamW(model.parameters(), 0.05), nn.CrossEntropyLoss(ignore_index=1)
    trainer = trainer_of(
        model, loss=loss, optimizer=optimizer, backend=backend, strategy=strategy, clip_norm=1.0
    )
    scores = trainer.fit(rows(23), val=rows(23), epochs=2, batch_size=9).metrics
    return state(model) | {"loss": scores["val/loss"]}


@pytest.mark.parametrize("engine", ["mirrored", "multi-worker"])
def test_two_replicas_end_as_torch_does_on_one_device(engine, tmp_path):
    for found in run_on(engine, 2, _trained, tmp_path):
        assert_close(found, _trained("torch", "single", tmp_path), 1e-9)


@pytest.mark.parametrize(
    ("kind", "backend_name", "format", "run"),
    [
        ("convnext", "torch", "savedmodel", run_saved_model),
        ("lstm", "tf", "savedmodel", run_saved_model),
        ("unet", "tf", "onnx", run_onnx),
        *((kind, "torch", "tflite", run_litert) for kind in ("unet", "convnext", "vit", "lstm", "bert")),
    ],
)
@pytest.mark.sampled("lstm-*", "unet-*", "bert-*")
def test_a_torch_model_exports_for_any_number_of_rows(kind, backend_name, format, run, tmp_path):
    model, batch = made(kind)
    inputs = batch["input_ids"] if type(batch) is dict else batch[0]
    inputs = inputs.astype(np.float32) if inputs.dtype.kind == "f" else inputs
    trainer = Trainer(model.float(), backend=backend_name, device="cpu")
    for _ in range(2):
        trainer.export(format, tmp_path / "model", example=inputs[:2], classes=["a"])
    assert model.training
    for count in (1, 3):
        found, facts = run(tmp_path / "model", {"input": inputs[:count]})
        expected = model.eval()(torch.tensor(inputs[:count]))
        np.testing.assert_allclose(*found.values(), getattr(expected, "logits", expected).detach(), atol=1e-4)
    assert facts["classes"] == ["a"]


@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        ("classification", "test_vit"),
        ("segmentation", "test_efficientnet"),
        ("detection", "test_convnext"),
        ("detection", "test_vit"),
    ],
)
@pytest.mark.sampled("classification-*", "detection-test_convnext")
def test_a_model_of_timm_is_a_backbone_with_the_same_numbers_on_both_backends(cli, recipe, name):
    pytest.importorskip("timm")
    settings = [*flags(recipe), f"model.backbone=timm/{name}", "batch_size=4", "data.synthetic=8", "steps=2"]
    assert "agree to" in cli("parity", recipe, *settings, "--tolerance", "1e-7").out


def test_a_backbone_has_its_own_weights_and_normalisation_and_its_run_opens_anywhere(cli, tmp_path):
    timm = pytest.importorskip("timm")
    from safetensors.torch import save_file

    theirs = timm.create_model("test_vit").eval()
    save_file(theirs.state_dict(), tmp_path / "own.safetensors")
    settings = [
        "model.backbone=timm/test_vit",
        "pretrained=own.safetensors",
        "data.size=160",
        "data.synthetic=8",
        "batch_size=4",
    ]
    cli(
        "train",
        "classification",
        *settings,
        "steps=1",
        "optimizer.freeze=[backbone.*]",
        "--backend",
        "tf",
        "--out",
        "run",
    )
    trainer, images = (
        Trainer.from_run("run", backend="torch"),
        np.random.default_rng(0).integers(256, size=(2, 160, 160, 3)),
    )
    features = theirs.forward_head(
        theirs.forward_features(torch.tensor(images / 127.5 - 1).float().movedim(-1, 1)), True
    )
    head = trainer.weights()
    expected = features.detach().numpy() @ head["head.weight"].T + head["head.bias"]
    np.testing.assert_allclose(trainer.predict(images.astype(np.uint8)), expected, atol=1e-4)
    assert json.loads(cli("eval", "run", "--json").out)
    assert (
        "timm has no model"
        in cli("train", "classification", "model.backbone=timm/nothing", "data.synthetic=8", status=2).err
    )


def test_a_frozen_stage_keeps_its_weights_and_statistics():
    pytest.importorskip("timm")
    model = {"backbone": "timm/test_resnet", "stages": 3, "trainable_stages": 1}
    values = {"model": model, "data": {"classes": ["a"]}}
    backbone = load_recipe("detection", values).network().backbone
    trainer = Trainer(
        backbone, loss=lambda out, y: out[-1].square().mean(), optimizer=optim.SGD(0.1), progress=False
    )
    before, images = trainer.weights(), np.random.default_rng(0).normal(size=(2, 32, 32, 3))
    trainer.fit((images, images), steps=1)
    changed = {
        name.split(".")[1] for name, weight in trainer.weights().items() if (weight != before[name]).any()
    }
    assert changed == {"layer3"}


@pytest.mark.parametrize("freeze", [[], ["backbone.model.patch_embed.*"]])
def test_a_plan_trains_the_later_blocks_of_a_classifier(freeze):
    pytest.importorskip("timm")
    values = {"model": {"backbone": "timm/test_vit"}, "data": {"synthetic": 8}, "optimizer": {"freeze": freeze}}
    trained = (
        Training(load_recipe("classification", values, {"pretrained": True}))
        .trainer(load_start=False)
        .program.trained
    )
    assert {name.split(".")[3] for name in trained if ".blocks." in name} == set("12345")
    assert not any("patch_embed" in name for name in trained)


def test_parity_takes_a_recipe_whose_network_is_a_torch_model(cli, tmp_path):
    (tmp_path / "own.py").write_text(
        "import torch\n"
        "from polytrain.families.classification import Classification\n"
        "class Net(torch.nn.Sequential):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x.movedim(-1, 1).to(self[0].weight) / 255).mean((2, 3))\n"
        "class Own(Classification):\n"
        "    def network(self):\n"
        "        return Net(torch.nn.Conv2d(3, len(self.classes), 3), torch.nn.Dropout(0.5))\n"
    )
    assert (
        "agree to 1e-09"
        in cli("parity", "own.py", "data.synthetic=8", "data.size=16", "batch_size=4", "steps=2").out
    )


@pytest.mark.exhaustive
def test_the_survey_agrees_on_a_sample_of_families():
    names = "timm/convnext_zepto_rms", "timm/cs3darknet_focus_s", "torchvision/shufflenet_v2_x0_5"
    assert "3 of 3 agree" in python(REPOSITORY / "scripts/survey.py", *names).stdout
