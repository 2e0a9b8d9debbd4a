"""One data set gives the same samples in every layout, whatever lies about in its folder."""

import json
import shutil
from itertools import count

import numpy as np
import pytest
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st
from pycocotools import mask as coco

from polytrain import PolytrainError
from polytrain.data.formats import outlines
from tests.support import layouts
from tests.support.layouts import put

pytestmark = pytest.mark.filterwarnings("ignore::polytrain.errors.PolytrainWarning")


@pytest.mark.parametrize("name", layouts.EACH)
def test_each_layout_gives_the_samples_that_were_written(name, tmp_path):
    recipe, write = layouts.EACH[name]
    write(tmp_path)
    assert layouts.found(recipe, tmp_path) == layouts.expected(recipe)


@pytest.mark.parametrize("name", layouts.EACH)
def test_folders_may_be_links(name, tmp_path):
    recipe, write = layouts.EACH[name]
    write(tmp_path / "disk")
    (root := tmp_path / "set").mkdir()
    for path in (tmp_path / "disk").iterdir():
        (root / path.name).symlink_to(path)
    (root / "loop").symlink_to(root)
    assert layouts.found(recipe, root) == layouts.expected(recipe)


@pytest.mark.parametrize("recipe", ["detection", "segmentation"])
@pytest.mark.parametrize(
    ("write", "file"), [(layouts.yolo_polygons, "data.yaml"), (layouts.cvat_polygons, "annotations.xml")]
)
def test_a_file_may_stand_for_its_folder(recipe, write, file, tmp_path):
    write(tmp_path)
    assert layouts.found(recipe, tmp_path / file) == layouts.expected(recipe)


def test_a_coco_file_gives_only_its_own_images(tmp_path):
    layouts.coco_polygons(tmp_path)
    found = layouts.found("detection", tmp_path / "annotations/instances_train2017.json")
    assert sorted(found["train"] + found["val"]) == layouts.expected("detection")["train"]


_POINTS = st.lists(
    st.tuples(*[st.floats(-20, 70).map(lambda value: round(value, 2))] * 2), min_size=3, max_size=9
)


@given(st.lists(_POINTS, min_size=1, max_size=3), st.integers(20, 50), st.integers(20, 50))
def test_polygons_are_drawn_as_pycocotools_draws_them(parts, height, width):
    wanted = coco.decode(
        coco.merge(coco.frPyObjects([np.ravel(part).tolist() for part in parts], height, width))
    )
    np.testing.assert_array_equal(outlines.drawn(list(map(outlines.polygon, parts)), height, width), wanted)


def _copy(path, name):
    if not (target := path.parent / name).exists():
        (shutil.copytree if path.is_dir() else shutil.copy)(path, target)
    return target


def _marked(path, mark):
    stem, dot, suffix = path.name.partition(".")
    return _copy(path, f"{stem}{mark}{dot}{suffix}")


def _stray(root, kind, number):
    """Adds one, and gives its path."""
    paths = sorted(root.rglob("*"))
    files, folders = ([path for path in paths if path.is_dir() == is_dir] for is_dir in (False, True))
    file, folder = files[number % len(files)], folders[number % len(folders)]
    names = [name for _, name in layouts.EVERY]
    if kind in (" (1)", " - Copy", "_old"):
        return _marked(file, kind)
    if kind in ("_backup", " copy"):
        return _marked(folder, kind)
    if kind == "unlabelled":
        put(
            path := root / ["unlabeled", "new", "examples", "predict"][number % 4] / "z9.png",
            layouts.pixels("z9"),
        )
        return path.parent
    place = [root, file.parent][number % 2]
    if kind == "lists":
        # As a script that joins the splits leaves them.
        listed = [path for path in files if path.suffix in (".csv", ".json") and "train" in path.name]
        return (
            _copy(listed[0], listed[0].name.replace("train", ["all", "trainval", "val2"][number % 3]))
            if listed
            else root
        )
    content = {
        "all.txt": "\n".join(names),
        "trainval.txt": "\n".join(names[:6]),
        "notes.txt": "to do: relabel a1",
        "sample_submission.csv": "image,label\nc0.png,dog\nc1.png,cat",
        "metadata.csv": "image,camera\na0.png,north",
        "info.json": json.dumps({"version": 2}),
        "results.json": json.dumps([{"image_id": 0, "category_id": 1, "bbox": [0, 0, 1, 1], "score": 0.5}]),
        "workspace.xml": "<project/>",
    }[kind]
    put(place / kind, content)
    return place / kind


_KINDS = [
    " (1)",
    " - Copy",
    "_old",
    "_backup",
    " copy",
    "unlabelled",
    "lists",
    "all.txt",
    "trainval.txt",
    "notes.txt",
]
_KINDS += ["sample_submission.csv", "metadata.csv", "info.json", "results.json", "workspace.xml"]


@pytest.mark.parametrize("name", layouts.EACH)
def test_strays_change_nothing_or_are_named(name, tmp_path):
    recipe, write = layouts.EACH[name]
    write(clean := tmp_path / "clean")
    expected, roots = layouts.expected(recipe), (tmp_path / str(number) for number in count())

    # Each layout meets other strays.
    @seed(name)
    @settings(max_examples=4)
    @example([("unlabelled", 0), ("unlabelled", 1)])
    @example([("_backup", 15), (" (1)", 9)])
    @given(st.lists(st.tuples(st.sampled_from(_KINDS), st.integers(0, 99)), min_size=1, max_size=4))
    def check(strays):
        root = shutil.copytree(clean, next(roots))
        added = [_stray(root, *stray) for stray in strays]
        try:
            outcome = layouts.found(recipe, root)
        except PolytrainError as error:
            outcome = str(error)
        if isinstance(outcome, str):
            assert any(path.name in outcome for path in added if path != root), outcome
        else:
            assert outcome == expected

    check()
