"""Folders that release 0.1.0 read by other rules than today's."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from polytrain import PolytrainError
from polytrain.families.loading import load_recipe
from polytrain.families.splits.earlier_run import EarlierRun
from polytrain.storage.paths import AnyPath
from tests.support import layouts
from tests.support.layouts import put

pytestmark = pytest.mark.filterwarnings("ignore:The data has changed since")


@pytest.fixture
def root(tmp_path):
    return tmp_path / "set"


def opened(family, root, record=None, sides=("train", "val"), use="score", old_root=None, **keys):
    """The names in each split, as they are opened for a run of 0.1.0."""
    run = root.with_name("run")
    put(run / "config.yaml", f"recipe: {family}")
    put(run / "environment.json", [{"polytrain": "0.1.0", "started": "", "step": 0}])
    if record:
        put(run / "split.json", json.dumps(record))
    recipe = load_recipe(family, {"data": {"root": str(root), "repeats": "keep", **keys}})
    then = recipe.config.data.model_dump() | {"root": str(old_root or root)}
    recipe.data.kept_split.earlier = EarlierRun(AnyPath.of(run), then, use)
    names = [[Path(name).stem for name in recipe.data.split(side).names()] for side in sides]
    if use == "resume":
        (run / "split.json").write_bytes(recipe.data.kept_split.record(len(names[0])).to_bytes())
    return names


def test_images_that_it_passed_over_are_not_scored(root):
    layouts.class_folders(root)
    Image.fromarray(layouts.pixels("z1")).save(root / "val/cat/z1.jfif", "JPEG")
    assert opened("classification", root) == [["a0", "a2", "a1", "a3"], ["b0", "b1"]]


def test_folders_give_the_classes_whatever_a_table_says(root):
    layouts.class_folders(root)
    put(root / "labels.csv", "image,label\n" + "".join(f"{name}.png,{name}\n" for _, name in layouts.EVERY))
    assert opened("classification", root)[1] == ["b0", "b1"]


def test_yolo_is_split_by_its_folders_and_read_before_other_formats(root):
    layouts.yolo_boxes(root)
    put(root / "data.yaml", "train: images/train\nval: images/test\ntest: images/val\nnames: [cat, dog]")
    put(root / "boxes.csv", "file,class,xmin,ymin,xmax,ymax\na0.png,cat,1,1,5,5\n")
    assert opened("detection", root) == [layouts.SPLITS["train"], layouts.SPLITS["val"]]


def test_a_split_that_it_made_is_found_in_todays_test_split_too(root):
    layouts.nnunet(root)
    record = {"train": ["a0", "a1", "a2", "b0", "b1", "c0"], "val": ["a3", "c1"]}
    assert opened("volume", root, record) == list(record.values())


def test_a_validation_sample_that_is_no_longer_read_is_refused(root):
    layouts.yolo_boxes(root)
    put(root / "images/val/unlabelled/z1.png", layouts.pixels("z1"))
    with pytest.raises(
        PolytrainError, match=r"validated on images/val/unlabelled/z1\.png.*data\.split=current"
    ):
        opened("detection", root)
    with pytest.warns(match="as it is split now"):
        assert opened("detection", root, split="current")[1] == ["b0", "b1"]


def test_a_folder_that_it_trained_on_gives_no_final_score(root):
    layouts.ade20k_masks(root)
    with pytest.raises(PolytrainError, match="was trained on all 2 test samples"):
        opened("segmentation", root, sides=["test"])


@pytest.mark.filterwarnings("error:The data has changed since")
def test_it_goes_on_training_on_a_folder_called_testing(root):
    layouts.ade20k_masks(root)
    expected = [["c0", "c1", *layouts.SPLITS["train"]], layouts.SPLITS["val"]]
    for use in "resume", "resume", "score":
        assert opened("segmentation", root, use=use) == expected


@pytest.mark.parametrize(
    ("family", "write"), [("classification", layouts.class_folders), ("segmentation", layouts.mask_folders)]
)
def test_its_data_is_scored_with_its_copies_wherever_that_is_now(root, family, write):
    write(root)
    images = (path for path in root.rglob("b0.png") if path.parent.name != "masks")
    put(next(images), layouts.pixels("a0"))
    old_root = root.with_name("old")
    with pytest.warns(match="recorded scores include 1 copies"):
        assert opened(family, root, old_root=old_root)[1] == ["b0", "b1"]
    shutil.copytree(root, old_root)
    with pytest.warns(match="recorded scores include 1 copies"):
        assert opened(family, root, old_root=old_root)[1] == ["b0", "b1"]
    put(next(old_root.rglob("a1.png")).with_name("z1.png"), layouts.pixels("z1"))
    with pytest.warns(match="1 samples of the val split are left out"):
        assert opened(family, root, old_root=old_root)[1] == ["b1"]
