"""A run and an export delete and replace what polytrain wrote, and nothing else."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from polytrain import PolytrainError, hooks, trackers
from polytrain.errors import PolytrainWarning
from polytrain.storage.paths import AnyPath
from tests.support.models import assert_identical, make, read_log, rows, saved_steps
from tests.support.places import REPOSITORY


def fit(out, steps, *chosen, **options):
    options = {"log_every": 1, "checkpoint_every": 1} | options
    return make(None, out=out, hooks=chosen).fit(rows(), steps=steps, **options)


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")
    return {name: f"my {name}".encode() for name in names}


USERS_FILES = (
    "notes.txt", "results.csv", "pictures/cats/1.png", "tensorboard/events.out.tfevents.1.host", "profile/mine.json",
    "checkpoints/best.safetensors", "checkpoints/step-00000005/notes.txt", "checkpoints/step-00000077/model.pt",
)  # fmt: skip


@pytest.mark.parametrize("kind", ["current", "0.1.0", "0.1.0, copied without its environment"])
def test_overwrite_deletes_all_of_the_run_and_none_of_the_users_files(tmp_path, kind):
    run, fresh = tmp_path / "run", tmp_path / "fresh"
    if kind == "0.1.0, copied without its environment":
        shutil.copytree(REPOSITORY / "tests/fixtures/0.1.0/plain", run)
        (run / "environment.json").unlink()
    else:
        fit(run, 5, trackers.CSV())
    if kind == "0.1.0":
        (run / ".polytrain-run").unlink()
    mine = plant(run, *USERS_FILES)
    fit(run, 1, overwrite=True)
    fit(fresh, 1)
    assert contents(run).items() >= mine.items() and read_log(run) == read_log(fresh)
    # An event file has the time in its name.
    names = [
        sorted(name.partition("tfevents")[0] for name in files)
        for files in (contents(run), contents(fresh) | mine)
    ]
    assert names[0] == names[1]


@pytest.mark.parametrize(
    "name", ["environment.json", "config.yaml", "summary.json", "metrics.jsonl", "checkpoints/a"]
)
def test_a_common_file_name_makes_no_folder_a_run(tmp_path, name):
    mine = plant(tmp_path, name, "images/1.png")
    with pytest.raises(PolytrainError, match="holds no run"):
        fit(tmp_path, 1, overwrite=True)
    assert contents(tmp_path) == mine


def test_pruning_leaves_the_users_files_in_a_checkpoint(tmp_path):
    fit(tmp_path, 1)
    mine = plant(tmp_path / "checkpoints/step-00000001", "notes.txt", "onnx/model.onnx")
    fit(tmp_path, 3, hooks.Checkpoints(keep=1), resume=True)
    assert contents(tmp_path / "checkpoints/step-00000001") == mine
    assert fit(tmp_path, 4, resume=True).step == 4


def test_a_file_that_the_user_has_edited_is_kept_and_the_run_takes_another_name(tmp_path):
    fit(tmp_path, 2)
    mine = plant(tmp_path, "curves.png")
    with pytest.warns(PolytrainWarning, match=r"curves-2\.png"):
        fit(tmp_path, 2, overwrite=True)
    assert contents(tmp_path).items() >= mine.items() and (tmp_path / "curves-2.png").exists()


def test_nothing_is_deleted_through_a_link_or_a_strangers_inventory(tmp_path):
    run, other = tmp_path / "run", tmp_path / "other"
    fit(run, 1), fit(other, 3)
    before = contents(other)
    (run / "checkpoints/step-00000003").symlink_to(other / "checkpoints/step-00000003")
    (run / "linked").symlink_to(other)
    listed = json.loads((run / ".polytrain-run").read_text())
    listed["files"] |= dict.fromkeys(["../other/train.log", str(other / "config.yaml"), "linked/summary.json"])
    (run / ".polytrain-run").write_text(json.dumps(listed))
    with pytest.warns(PolytrainWarning, match="step-00000003.set-aside-1"):
        fit(run, 4, overwrite=True)
    shutil.rmtree(run / "checkpoints")
    (run / "checkpoints").symlink_to(other / "checkpoints")
    with pytest.raises(PolytrainError, match="link to the checkpoints of the run"):
        fit(run, 1, overwrite=True)
    assert contents(other) == before


def test_checkpoints_may_be_a_link_to_another_disk(tmp_path):
    run, scratch = tmp_path / "run", tmp_path / "scratch"
    run.mkdir(), scratch.mkdir()
    (run / "checkpoints").symlink_to(scratch)
    fit(run, 3)
    mine = plant(scratch, "mine.bin")
    fit(run, 1, overwrite=True)
    assert (
        (run / "checkpoints").is_symlink()
        and saved_steps(run) == [1]
        and contents(scratch).items() >= mine.items()
    )


def test_a_tracker_replaces_no_file_of_the_users(tmp_path):
    mine = plant(tmp_path, "labels.csv")
    with pytest.raises(PolytrainError, match=r"would replace .*labels\.csv"):
        fit(None, 1, trackers.CSV(tmp_path / "labels.csv"))
    assert contents(tmp_path) == mine


def test_a_stores_marker_for_a_folder_is_none_of_its_files():
    class LikeGcsfs:
        def find(self, path):
            return ["bucket/run/", "bucket/run", "bucket/run/state.json"]

        def ls(self, path, detail):
            return [{"name": key} for key in self.find(path)]

        def _strip_protocol(self, path):
            return path.removeprefix("gs://")

    folder = AnyPath("gs://bucket/run", LikeGcsfs())
    assert folder.names() == folder.files() == ["state.json"]


def test_export_replaces_an_earlier_export_and_no_other_file(tmp_path):
    fit(tmp_path / "run", 1)
    trainer = make(None, seed=1)
    plant(tmp_path, "labels.csv")
    save_file(trainer.weights(), tmp_path / "pretrained.safetensors")
    (tmp_path / "link").symlink_to(tmp_path / "run/checkpoints/step-00000001/weights.safetensors")
    before = contents(tmp_path)
    for name in (
        "labels.csv",
        "pretrained.safetensors",
        "link",
        "run",
        "run/checkpoints/step-00000001/state.json",
    ):
        with pytest.raises(PolytrainError, match=r"would replace|part of a checkpoint|holds other files"):
            trainer.export("safetensors", tmp_path / name)
    assert contents(tmp_path) == before
    make(None).export("safetensors", tmp_path / "model")
    trainer.export("safetensors", tmp_path / "model")
    assert_identical(load_file(tmp_path / "model"), trainer.weights())


@pytest.mark.parametrize("is_old", [False, True])
def test_saved_model_is_replaced_round_the_users_files(tmp_path, is_old):
    tf = pytest.importorskip("tensorflow")
    out, trainer, x = tmp_path / "served", make("tf", seed=1), rows(2)[0].astype("float32")
    make("tf").export("savedmodel", out, example=x)
    if is_old:
        (out / ".polytrain-export").unlink()
    mine = plant(out, "serve.py", "variables/notes.txt", "assets.extra/warmup")
    trainer.export("savedmodel", out, example=x)
    served = tf.saved_model.load(str(out)).signatures["serving_default"](input=x)["output"]
    assert (
        served.numpy() == pytest.approx(trainer.predict(x), abs=1e-5) and contents(out).items() >= mine.items()
    )
    with pytest.raises(PolytrainError, match="holds other files"):
        trainer.export("safetensors", out)
    plant(out, "assets.extra/polytrain.json")
    before = contents(tmp_path)
    with pytest.raises(PolytrainError, match=r"would replace .*polytrain\.json"):
        trainer.export("savedmodel", out, example=x)
    assert contents(tmp_path) == before
