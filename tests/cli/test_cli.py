"""The command, as a user runs it."""

import csv
import json
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image

from polytrain import Trainer, backends
from polytrain.data import read_mask
from polytrain.families.classification import Classification, Digits
from polytrain.families.segmentation import Segmentation
from tests.support.models import assert_identical, read_log, read_summary, saved_steps
from tests.support.places import REPOSITORY, python
from tests.support.recipes import EAGER

TINY = ["pretrained=false", "model.width=8", "model.stages=2"]
TINY_SEGMENTATION = [
    "segmentation",
    *TINY,
    "augment.crop=32",
    "model.aspp_width=8",
    "model.head_width=8",
    "batch_size=4",
]
TINY_CLASSIFICATION = ["classification", *TINY, "data.size=16"]


@pytest.fixture
def voc(tmp_path):
    Segmentation({"augment.crop": 32}).data.write_synthetic(tmp_path / "voc", 12)
    return tmp_path / "voc"


def test_digits_reaches_096_and_its_run_opens_on_any_backend(backend, cli, tmp_path):
    output = cli("train", "digits", "--backend", backend)
    [run] = (tmp_path / "runs").iterdir()
    summary = read_summary(run)
    assert summary["status"] == "finished" and summary["metrics"]["val/accuracy"] >= 0.96
    assert str(run.relative_to(tmp_path)) in output.out and "steps/s" in output.err and "left" in output.err
    assert {"step", "epoch", "train/loss", "val/accuracy", "lr", "time/data", "time/eval"} <= read_log(run)[
        -1
    ].keys()
    for other in backends.installed():
        scores = json.loads(cli("eval", run, "--backend", other, "--json").out)
        assert scores["val/loss"] == pytest.approx(summary["metrics"]["val/loss"], abs=1e-5)

    sample = next(sample for sample in Digits().data.split("val") if sample.label == 4)
    Image.fromarray(255 - sample.image[..., 0]).resize((64, 64), Image.NEAREST).save("=four.png")
    cli("predict", run, "=four.png", "--out", "found")
    [row] = csv.DictReader((tmp_path / "found/predictions.csv").read_text().splitlines())
    assert (row["file"], row["class"]) == ("'=four.png", "4")
    assert Trainer.from_run(run).predict(sample.image[None]).argmax() == 4


@pytest.mark.slow
@pytest.mark.sampled("torch")
def test_segmentation_learns_draws_and_predicts(backend, charts, cli, voc, tmp_path):
    options = ["epochs=25", "lr=0.02", "eval.every=null", "eval.at_start=true", "checkpoint_every=null"]
    cli("train", *TINY_SEGMENTATION, *options, "--data", voc, "--backend", backend, "--out", "run")
    log = read_log(run := tmp_path / "run")
    assert log[0]["step"] == 0 and log[0]["val/miou"] < 0.3 < 0.6 < log[-1]["val/miou"]
    assert {"val/iou/red", "val/accuracy", "train_eval/miou", "lr/backbone"} <= log[-1].keys()
    assert {"val-confusion.png", "val-predictions-00000075.png"} <= {
        path.name for path in (run / "pictures").iterdir()
    }

    (tmp_path / "other").mkdir()
    Image.open(voc / "JPEGImages/val00000.jpg").crop((0, 0, 37, 29)).save("other/val00000.png")
    cli("predict", run, voc / "JPEGImages/val00000.jpg", "other", "--out", "found")
    truth = read_mask(voc / "SegmentationClass/val00000.png")
    assert (read_mask("found/val00000.png") == truth).mean() > 0.8
    assert read_mask("found/val00000-2.png").shape == (29, 37)
    cli("predict", run, "other", "--out", "found")
    truths = voc / "SegmentationClass"
    assert "no earlier result" in cli("predict", run, "other", "--out", truths, status=2).err
    assert "would replace the input" in cli("predict", run, "other", "--out", "other", status=2).err


@pytest.mark.sampled("torch")
def test_classification_learns_from_class_folders_and_scores_a_bare_weights_file(backend, cli, tmp_path):
    Classification({"data.size": 16}).data.write_synthetic(tmp_path / "photos", 48)
    data = ["--data", "photos", "--backend", backend]
    options = [
        "epochs=15",
        "batch_size=16",
        "lr=0.02",
        "optimizer.backbone_lr_scale=1",
        "augment.area=[0.9,1]",
        "data.balanced=true",
    ]
    cli("train", *TINY_CLASSIFICATION, *options, "eval.every=5ep", *data, "--out", "run")
    found = read_summary(tmp_path / "run")["metrics"]
    assert found["val/accuracy"] > 0.8 and "val/classes/recall/red" in found
    shutil.copy(tmp_path / "run/checkpoints/step-00000045/weights.safetensors", "bare.safetensors")
    scores = cli("eval", "bare.safetensors", "--recipe", *TINY_CLASSIFICATION, *data, "--json").out
    assert json.loads(scores)["val/accuracy"] == found["val/accuracy"]


@pytest.mark.sampled("tf")
def test_config_yaml_repeats_the_run_and_resume_goes_on_with_its_settings(backend, cli, tmp_path):
    options = ["epochs=1", "lr=3e-3", "seed=5", "model.dropout=0.2", "pictures.count=0", "--backend", backend]
    cli("train", "digits", *options, "data.synthetic=128", "--out", "whole")
    cli("train", "whole/config.yaml", "steps=2", "--out", "parts")
    assert "already holds a run" in cli("train", "digits", "--out", "parts", status=2).err
    assert (
        "seed was 5, and is now 6"
        in cli("train", "digits", "seed=6", "--out", "parts", "--resume", status=2).err
    )
    cli("train", "digits", "--out", "parts", "--resume")
    assert_identical(Trainer.from_run("parts").weights(), Trainer.from_run("whole").weights())
    (tmp_path / "parts/notes.txt").write_text("mine")
    cli("train", "digits", "steps=1", "--out", "parts", "--overwrite")
    assert saved_steps(tmp_path / "parts") == [1] and (tmp_path / "parts/notes.txt").exists()


@pytest.mark.sampled("torch")
def test_dry_run_leaves_a_sheet_and_no_run(backend, cli, tmp_path):
    options = ["model.stages=1", "model.rates=[2]", "data.synthetic=8", "--backend", backend]
    cli("train", *TINY_SEGMENTATION, *options, "--out", "run", "--dry-run")
    assert [path.name for path in tmp_path.iterdir()] == ["segmentation-samples.png"]
    assert np.asarray(Image.open("segmentation-samples.png")).std() > 20


def test_python_recipe_swaps_parts_and_runs_only_when_it_is_named(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from pathlib import Path\n"
        "from polytrain import nn, ops\n"
        "from polytrain.families.classification import Digits\n"
        "Path('ran').touch()\n"
        "class Flat(nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(ops.reshape(ops.astype(x, 'float32'), (-1, 64)) / 255)\n"
        "class Mine(Digits):\n"
        "    defaults = {'steps': 3}\n"
        "    def network(self):\n"
        "        return Flat(64, 10)\n"
    )
    cli("train", "mine.py", "--out", "run")
    (tmp_path / "ran").unlink()
    for command in (("eval", "run"), ("train", "run/config.yaml")):
        assert "never runs code" in cli(*command, status=2).err
    assert not (tmp_path / "ran").exists()
    assert list(Trainer.from_run("run", recipe="mine.py").weights()) == ["weight", "bias"]


@pytest.mark.parametrize(
    "recipe", [["digits"], [*TINY_SEGMENTATION, "model.dropout=0.5"], TINY_CLASSIFICATION], ids=lambda r: r[0]
)
@pytest.mark.sampled("digits", "classification")
def test_parity_passes(both_backends, cli, recipe):
    assert "agree to 1e-09" in cli("parity", *recipe, "data.synthetic=32", EAGER).out


def test_parity_names_the_first_tensor_that_differs(both_backends, cli, monkeypatch):
    from polytrain_tf.updates.rule import FusedUpdate

    update = FusedUpdate._update_one

    def faulty(self, name, gradient, *rest):
        update(self, name, -gradient if name.startswith("features.2") else gradient, *rest)

    monkeypatch.setattr(FusedUpdate, "_update_one", faulty)
    assert "first at step 1 in features.2.weight" in cli("parity", "digits", EAGER, status=1).out


@pytest.mark.slow
@pytest.mark.exhaustive
def test_full_size_deeplab_takes_steps_and_the_backends_agree(both_backends, cli):
    options = ["pretrained=false", "data.synthetic=4", "augment.crop=33", "batch_size=4", "steps=1", "lr=1e-6"]
    assert (
        "agree" in cli("parity", "voc-deeplabv3", *options, EAGER, "precision=fp32", "--tolerance", "0.01").out
    )


def test_recipes_prints_yaml_that_train_takes(cli, tmp_path):
    for line in cli("recipes").out.splitlines():
        keys = yaml.safe_load(cli("recipes", line.split()[0]).out)
        assert {
            "epochs",
            "steps",
            "batch_size",
            "lr",
            "seed",
            "precision",
            "accumulate",
            "pretrained",
        } <= keys.keys()
    (tmp_path / "digits.yaml").write_bytes(
        ("\ufeff" + cli("recipes", "digits").out).replace("\n", "\r\n").encode()
    )
    assert "at step 1" in cli("train", "digits.yaml", "steps=1").out


def test_yaml_numbers_are_read_by_their_keys_type(cli, tmp_path):
    (tmp_path / "a.yaml").write_text(
        "recipe: classification\nsteps: 010\nlr: 1e-3\ndata: {classes: [010, 1.10]}"
    )
    found = yaml.safe_load(cli("recipes", "a.yaml").out)
    assert (found["steps"], found["lr"], found["data"]["classes"]) == (10, 0.001, ["010", "1.10"])


def _label_out_of_range(voc):
    Image.new("L", (40, 32), 4).save(voc / "SegmentationClass/val00003.png")


def _mask_of_another_size(voc):
    Image.new("L", (9, 9)).save(voc / "SegmentationClass/train00007.png")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (
            _label_out_of_range,
            "val00003.png holds the label 4, but there are 4 classes (0 to 3; 255 is ignored)",
        ),
        (_mask_of_another_size, "train00007.png is 9x9 pixels"),
        (lambda voc: (voc / "ImageSets/Segmentation/train.txt").write_text("\n"), "train.txt is empty"),
        (lambda voc: (voc / "JPEGImages/train00002.jpg").unlink(), "names 'train00002'"),
        (lambda voc: (voc / "JPEGImages/train00002.jpg").write_text("<html>"), "train00002.jpg: it is damaged"),
    ],
)
def test_bad_data_is_named_before_a_run_is_made(cli, voc, tmp_path, damage, message):
    damage(voc)
    assert message in cli("train", *TINY_SEGMENTATION, "--data", voc, status=2).err
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train digit", "Did you mean 'digits'?"),
        ("train digits epoch=3", "Unknown key 'epoch'. Did you mean 'epochs'?"),
        ("train digits modle.width=3", "Did you mean 'model.width'?"),
        ("train digits weight_decay=0", "Did you mean 'optimizer.weight_decay'?"),
        ("train digits lr=fast", "lr cannot be 'fast'"),
        ("train digits lr=nan", "lr cannot be 'nan'"),
        ("train digits epochs=true", "epochs cannot be True"),
        ("train digits batch_size=0", "batch_size cannot be 0"),
        ("train digits model=3", "model is a section"),
        ("train digits eval.every=soon", "eval.every cannot be 'soon'"),
        ("train digits checkpoints.best=val/acuracy", "Did you mean 'val/accuracy'?"),
        ("train digits lr", "Write KEY=VALUE"),
        ("train digits --backend jax", "Unknown backend 'jax'"),
        ("train digits --resume", "Add --out RUN"),
        ("train digits --colour", "--colour"),
        ("train segmentation", "Pass --data DIR"),
        ("train classification --data .", "holds no images in class folders"),
        ("train none.yaml", "none.yaml does not exist"),
        ("eval nowhere", "nowhere does not exist"),
        ("predict nowhere a.jpg --out x", "a.jpg does not exist"),
    ],
)
def test_mistake_gets_one_message_and_status_2(cli, tmp_path, arguments, message):
    errors = cli(*arguments.split(), status=2).err
    assert message in errors and errors.count("error:") == 1
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("recipe: !!python/object/apply:os.system ['touch ran']", "line 1 is not plain YAML"),
        ("recipe: evil.py", "Unknown recipe"),
        ("lr: 0.1", "names no recipe"),
        ("recipe: digits\nlr: 1\nlr: 2", "line 3 is not plain YAML in UTF-8: lr is given twice"),
        ("a: " + "[" * 5000, "nests over 16 deep"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "over 16 aliases",
        ),
        ("#" * 2**21, "over 1 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_yaml_runs_no_code_and_is_bounded(cli, tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    (tmp_path / "evil.py").write_text("open('ran', 'w')")
    assert message in cli("train", "a.yaml", status=2).err
    assert not (tmp_path / "ran").exists()


@pytest.mark.sampled("torch")
@pytest.mark.processes
def test_real_process_exits_with_2_and_one_line(backend, tmp_path):
    done = python(
        "-m", "polytrain", "train", "digits", "device=cuda:99", "--backend", backend, status=2, cwd=tmp_path
    )
    assert done.stderr.startswith("error: There is no GPU 99") and done.stderr.count("\n") == 1


def test_diverged_run_exits_with_1(cli, tmp_path):
    errors = cli("train", "digits", "lr=1e30", "optimizer.name=sgd", "--out", "run", status=1).err
    assert "not finite" in errors and read_summary(tmp_path / "run")["status"] == "failed"


def test_python_recipe_is_executed_once(cli, tmp_path):
    script = "from polytrain.families.classification import Digits as recipe\nprint('executed')\n"
    (tmp_path / "once.py").write_text(script)
    assert cli("train", "once.py", "steps=1", "--out", "run").out.count("executed") == 1


def test_the_manuals_python_recipe_trains(cli, tmp_path):
    page = (REPOSITORY / "docs/recipes.md").read_text(encoding="utf-8")
    (tmp_path / "manual.py").write_text(page.partition("```python\n")[2].partition("```")[0])
    cli("train", "manual.py", "--out", "run")
    assert json.loads(cli("eval", "run", "--recipe", "manual.py", "--json").out)["val/accuracy"] == 1
