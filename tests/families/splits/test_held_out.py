"""Nothing that a model has seen is scored as held out."""

import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image

from polytrain import PolytrainError
from polytrain.data import read_image
from polytrain.families.loading import load_recipe, open_run
from tests.support import layouts
from tests.support.layouts import put
from tests.support.recipes import flags, small_recipe

pytestmark = pytest.mark.filterwarnings("ignore::polytrain.errors.PolytrainWarning")


def photo(name, size=(96, 64)):
    return Image.fromarray(layouts.pixels(name)[:5, :8]).resize(size, Image.Resampling.BICUBIC)


def folders(root, count=5):
    for name in "ab":
        for number in range(count):
            put(path := Path(root, name, f"{number}.png"), np.asarray(photo(str(path))))


def names(recipe, split):
    root = recipe.data.root
    return {Path(root, name).relative_to(root).as_posix() for name in recipe.data.split(split).names()}


def recorded():
    return json.loads(Path("run/split.json").read_text())


@pytest.fixture
def train(cli):
    quick = ["--data", "data", "batch_size=4", "pictures.count=0", "data.workers=0", *flags("classification")]
    return lambda *more, **options: cli("train", "classification", *quick, "--out", "run", *more, **options)


def test_copies_of_held_out_pictures_are_found_in_any_form(tmp_path):
    for split in ("train", "val", "test"):
        folders(tmp_path / split)
    clean = load_recipe("classification", {"data": {"root": str(tmp_path)}})
    expected = {split: names(clean, split) for split in ("train", "val", "test")}
    held = [Image.fromarray(read_image(tmp_path / f"val/a/{number}.png")) for number in range(5)]
    shutil.copy(tmp_path / "val/a/0.png", tmp_path / "train/b/relabelled.png")
    held[1].save(tmp_path / "train/a/converted.bmp")
    held[2].save(tmp_path / "train/a/compressed.jpg", quality=70)
    held[3].resize((72, 48)).save(tmp_path / "train/a/shrunk.png")
    held[4].paste((255, 255, 255), (10, 10, 13, 13))
    held[4].save(tmp_path / "train/a/with an object.png")
    Image.open(tmp_path / "train/b/0.png").save(tmp_path / "test/b/trained.jpg")
    expected["train"].add("train/a/with an object.png")
    recipe = load_recipe("classification", {"data": {"root": str(tmp_path)}})
    assert {split: names(recipe, split) for split in expected} == expected


@pytest.mark.parametrize("name", ["detection", "segmentation", "weak-segmentation", "video", "volume"])
def test_no_family_trains_on_a_validation_sample(name, tmp_path):
    small_recipe(name).data.write_synthetic(tmp_path, 4)
    clean = small_recipe(name, data__root=str(tmp_path))

    def first_file(samples):
        if name == "volume":
            return next(tmp_path.glob(f"*/images/{samples.names()[0]}.nii.gz"))
        return samples.video_file(0) if name == "video" else samples.image_file(0)

    trained, held = (first_file(clean.data.split(side)) for side in ("train", "val"))
    shutil.copy(held, trained)
    recipe = small_recipe(name, data__root=str(tmp_path))
    assert (len(recipe.data.split("train")), len(recipe.data.split("val"))) == (3, 4)
    assert recipe.data.split("val")[0].image.tobytes() not in {
        sample.image.tobytes() for sample in recipe.data.split("train")
    }


def test_volumes_are_compared_by_all_their_voxels(tmp_path):
    for number, split in enumerate(["train"] * 3 + ["val"]):
        voxels = np.zeros((40, 40, 40), np.float32)
        voxels[number % 3, 0, 5] = 1
        for kind in ("images", "labels"):
            (tmp_path / split / kind).mkdir(parents=True, exist_ok=True)
            file = tmp_path / split / kind / f"{number}.nii{'.gz' * (number == 0)}"
            nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), file)
    assert small_recipe("volume", data__root=str(tmp_path)).data.split("train").names() == ["1", "2"]


def test_splits_that_are_copies_of_each_other_are_refused(train):
    folders("data/train")
    shutil.copytree("data/train", "data/val")
    assert "Take the validation split out" in train("steps=1", status=2).err
    train("steps=1", "eval.enabled=false")


def test_a_copy_stays_out_of_a_resumed_run(train):
    folders("data/train"), folders("data/val")
    Image.open("data/val/a/0.png").save("data/train/a/copy.jpg")
    train("steps=1")
    first = recorded()
    assert "has changed" not in train("--resume", "steps=2").err
    assert recorded() == first and len(first["train"]) == 10


def test_a_run_that_has_trained_on_a_copy_is_not_scored_on_it(train):
    folders("data/train"), folders("data/val")
    shutil.copy("data/val/a/0.png", "data/train/a/copy.png")
    train("steps=1", "data.repeats=keep")
    first = recorded()
    train("--resume", "steps=2", "data.repeats=check")
    assert recorded() == first and len(first["train"]) == 11
    assert names(open_run("run")[0], "val") == set(first["val"]) - {"val/a/0.png"}


@pytest.mark.parametrize("has_record", [True, False])
def test_an_older_run_keeps_its_scores_unless_the_current_split_is_asked_for(cli, train, has_record):
    folders("data/train"), folders("data/val")
    shutil.copy("data/val/a/0.png", "data/train/a/copy.png")
    train("steps=1", "data.repeats=keep")
    first = recorded()
    del first["test_is_apart"]
    Path("run/split.json").write_text(json.dumps(first))
    if not has_record:
        Path("run/split.json").unlink()
        put(Path("run/environment.json"), [{"polytrain": "0.1.0", "started": "", "step": 0}])
    assert names(open_run("run")[0], "val") == set(first["val"])
    assert "data.split=current" in cli("eval", "run").err
    current = open_run("run", overrides={"data": {"split": "current"}})[0]
    assert names(current, "val") == set(first["val"]) - {"val/a/0.png"}


def test_weights_are_not_scored_on_their_own_training_data(cli, train):
    folders("data/train"), folders("data/val")
    train("steps=1")
    assert "was trained on all" in cli("eval", "run", "--data", "data/train", status=2).err


def test_an_export_is_scored_only_on_the_split_that_it_had(cli, train):
    folders("data"), folders("other")
    train("steps=1")
    cli("export", "run", "--format", "safetensors", "--out", "w.safetensors")
    command = [
        "eval",
        "w.safetensors",
        "--recipe",
        "classification",
        *flags("classification"),
        "--json",
        "--data",
    ]
    assert cli(*command, "data") == cli("eval", "run", "--json")
    folders("data", 8)
    assert "is not split as it was" in cli(*command, "data", status=2).err
    cli(*command, "other")


_NEED_VALIDATION = (layouts.voc_masks, layouts.ade20k_masks, layouts.nnunet)


@pytest.mark.parametrize(
    "name", [name for name, (_, write) in layouts.EACH.items() if write not in _NEED_VALIDATION]
)
def test_the_test_split_never_stands_in_for_validation(name, tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "SPLITS", {"train": ["a0", "a1", "a2", "a3"], "test": ["c0", "c1"]})
    monkeypatch.setattr(
        layouts, "EVERY", [(split, key) for split, keys in layouts.SPLITS.items() for key in keys]
    )
    family, write = layouts.EACH[name]
    write(tmp_path)
    recipe = load_recipe(family, {"data": {"root": str(tmp_path)}})
    found = {
        split: {Path(file).name[:2] for file in recipe.data.split(split).names()}
        for split in ("train", "val", "test")
    }
    assert found["val"] and not found["val"] & found["train"]
    assert found["train"] | found["val"] == {"a0", "a1", "a2", "a3"} and found["test"] == {"c0", "c1"}


def test_an_older_run_goes_on_validating_on_the_test_split(cli, train):
    folders("data/train"), folders("data/test", 2)
    train("steps=1", "data.val_share=0")
    first = recorded()
    del first["test_is_apart"]
    Path("run/split.json").write_text(json.dumps(first))
    Path("run/config.yaml").write_text(
        Path("run/config.yaml").read_text().replace("val_share: 0.0", "val_share: 0.2")
    )
    assert "has changed" not in train("--resume", "steps=2").err
    assert recorded()["digests"] == first["digests"] and first["val"][0] == "test/a/0.png"
    cli("eval", "run", "--split", "test")
    assert "chosen by its scores on all 4" in cli("eval", "run", "--split", "test", "--best", status=2).err


@pytest.mark.parametrize("videos", [1, 3])
def test_a_made_split_keeps_neighbouring_frames_together(videos, tmp_path):
    rng, count = np.random.default_rng(0), 60 // videos
    for name in "ab":
        for video, frame in np.ndindex(videos, count):
            pixels = np.asarray(photo(f"{name}{video}", (32, 32))) // 2 + rng.integers(
                3, size=(32, 32, 3), dtype=np.uint8
            )
            put(tmp_path / name / f"{video * count + frame}.png", pixels)
    held = names(load_recipe("classification", {"data": {"root": str(tmp_path)}}), "val")
    frames, length = (
        [int(Path(name).stem) for name in held if name.startswith("a/")],
        6 if videos == 1 else count,
    )
    assert 0 < len(frames) == length * len({frame // length for frame in frames}) < 30


def test_copies_of_one_file_cannot_be_split(tmp_path):
    for number in range(6):
        put(tmp_path / "ab"[number % 2] / f"{number}.png", layouts.pixels("a0"))
    with pytest.raises(PolytrainError, match="copies of one file"):
        load_recipe("classification", {"data": {"root": str(tmp_path)}}).data.split("train")
