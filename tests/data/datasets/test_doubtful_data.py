"""Data that could be learnt wrongly is read rightly, or refused with the way out."""

import errno
import gzip
import json
import os
import tracemalloc
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

from polytrain import PolytrainError
from polytrain.data.datasets import decoding
from polytrain.data.io import cache, images, nifti
from polytrain.families.assembly import Training
from polytrain.families.common import synthetic
from polytrain.families.loading import load_recipe, open_run
from polytrain.storage.paths import AnyPath
from tests.support import layouts
from tests.support.layouts import put
from tests.support.recipes import EAGER, flags, small_recipe

pytestmark = pytest.mark.filterwarnings("ignore::polytrain.errors.PolytrainWarning")


@pytest.fixture
def check(cli):
    return lambda recipe, *keys, status=0: json.loads(
        cli("data", "check", recipe, "--data", "set", "--json", *keys, status=status).out
    )


def total(report, name):
    return sum(split["labels"][name] for split in report["splits"].values())


def masked(*values):
    for number, row in enumerate(values):
        put(Path(f"set/images/{number}.png"), layouts.pixels(str(number))[:4, :4])
        put(Path(f"set/masks/{number}.png"), np.tile(np.resize(np.uint8(row), 4), (4, 1)))


@pytest.mark.parametrize("others", [[0, 1], [1, 2]])
def test_masks_that_mix_1_and_255_need_the_key_that_decides(others, check):
    masked(*[others] * 5, [0, 255])
    assert "5.png holds only 0 and 255" in check("segmentation", status=2)["problems"][0]
    assert total(check("segmentation", "data.remap={255: 1}"), "1") == 48
    assert total(check("segmentation", "data.remap={255: 255}"), "1") == 40


@pytest.mark.parametrize("masks", [[[0, 255], [1, 255]], [[255], [0, 1]]])
def test_255_is_ignored_where_the_masks_show_that(masks, check):
    masked(*[[0, 1]] * 4, *masks)
    assert total(check("segmentation"), "1") == 40


def test_the_advice_for_grey_levels_keeps_white(check):
    masked(*[[0, 128, 255]] * 4)
    assert "data.remap={128: 1, 255: 2}" in check("segmentation", status=2)["problems"][0]


def test_classes_that_contradict_the_legend_are_refused(check):
    layouts.voc_masks(root := Path("set"))
    (root / "class_names.txt").unlink(missing_ok=True)
    put(root / "classes.txt", "background\ncat\ndog")
    problems = check("segmentation", "data.classes=[background,dog,cat]", status=2)["problems"]
    assert "other labels than data.classes" in problems[0]


def volumes(labels, values):
    for number in range(4):
        put(Path(f"set/imagesTr/c{number}_0000.nii.gz"), layouts.voxels(str(number), "t1"))
        put(Path(f"set/labelsTr/c{number}.nii.gz"), np.resize(np.int16(values), (6, 8, 10)))
    put(Path("set/dataset.json"), {"labels": labels})


@pytest.mark.parametrize("keys", [[], ["data.binary=true"], ["data.remap={1: 1}"]])
def test_a_volumes_label_to_ignore_is_no_class(keys, check):
    volumes({"background": 0, "liver": 1, "ignore": 2}, [0, 1, 2, 2])
    report = check("volume", *keys)
    assert [total(report, name) for name in report["classes"]] == [480, 480]


@pytest.mark.sampled("torch")
def test_ignored_voxels_count_in_no_score(cli, backend):
    volumes({"background": 0, "liver": 1, "ignore": 2}, [0, 1, 2, 2])
    cli(
        "train",
        "volume",
        "--data",
        "set",
        "--out",
        "run",
        "--backend",
        backend,
        *flags("volume"),
        EAGER,
        "steps=1",
    )
    recipe, trainer = open_run("run")
    truth = recipe.data.split("val")[0].mask[None]
    logits = np.eye(2, dtype=np.float32)[np.where(truth == 0, 0, 1)] * 40
    _, perfect = recipe.predictor.mistake(truth[0], logits[0])[:2]
    assert perfect == "mean IoU 1.00" and recipe.metrics()[""].ignore_index == truth.max()
    image = recipe.data.split("val")[0].image[None, :, :, :]
    scores = [trainer.evaluate((image, mask))["loss"] for mask in (truth, np.full_like(truth, truth.max()))]
    assert scores[0] > 0.1 and scores[1] == pytest.approx(0, abs=1e-6)


def test_a_part_of_a_region_is_not_named_as_the_whole(check):
    volumes({"background": 0, "tumour": [1, 2, 3], "core": [2, 3], "enhancing": 3}, [0, 1, 2, 3])
    assert check("volume")["classes"][1:] == ["tumour without core", "core without enhancing", "enhancing"]
    check("volume", "data.classes=[background,tumour,core,enhancing]")


@pytest.mark.parametrize("name", ["segmentation", "volume"])
def test_masks_with_nothing_to_learn_are_refused(name, cli):
    masked(*[[0]] * 4) if name == "segmentation" else volumes({"background": 0, "liver": 1}, [0])
    with pytest.raises(PolytrainError, match="All training masks hold"):
        Training(load_recipe(name, {"data": {"root": "set"}}))


def test_a_class_in_two_spellings_is_asked_about(check):
    layouts.labelme_polygons(Path("set"))
    put(path := Path("set/train/a1.json"), path.read_text().replace('"cat"', '"Cat"'))
    assert "'Cat' and 'cat' may be one class" in check("segmentation", status=2)["problems"][0]
    assert "data.remap={cat: Cat}" in check("detection", status=2)["problems"][0]
    assert check("detection", "data.remap={cat: Cat}")["classes"] == ["Cat", "dog"]
    assert len(check("detection", "data.classes=[Cat,cat,dog]")["classes"]) == 3


def test_labels_with_a_semicolon_are_asked_about(check):
    for number in range(4):
        put(Path(f"set/{number}.png"), layouts.pixels(str(number)))
    put(Path("set/labels.csv"), "image,label\n0.png,rust;scab\n1.png,rust;scab\n2.png,spot\n3.png,spot")
    assert "may be one class or several" in check("classification", status=2)["problems"][0]


def test_no_image_is_passed_over_for_its_suffix(check):
    layouts.class_folders(Path("set"))
    Image.fromarray(layouts.pixels("z1")).save("set/train/cat/z1.jfif", "JPEG")
    for unread in ("cat/a0.dng", "dog/z2.heic"):
        put(Path("set/train", unread), "raw")
    report = check("classification", status=2)
    assert report["splits"]["train"]["samples"] == 6
    assert len(report["problems"]) == 1 and "z2.heic: polytrain does not read .heic" in report["problems"][0]
    assert len(small_recipe("classification", data__root="set", data__damaged="skip").data.split("train")) == 5


def test_an_image_that_would_be_black_is_refused_unless_rgb_is_asked_for(check):
    layouts.class_folders(Path("set"))
    put(Path("set/val/cat/z1.png"), layouts.pixels("z1")[..., 0].astype(np.uint16) * 15)
    assert "z1.png uses at most 12 of its 16 bits" in check("classification", status=2)["problems"][0]
    check("classification", "data.pixels=rgb")


@pytest.mark.parametrize("name", ["large.nii", "large.nii.gz"])
def test_a_volume_past_the_limit_is_refused_by_its_header(name, tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((1100,) * 3), header.set_data_dtype("uint8"), header.set_data_offset(352)
    content = header.binaryblock + bytes(4) + np.random.default_rng(0).bytes(2**22)
    (tmp_path / name).write_bytes(gzip.compress(content, 0) if name.endswith("gz") else content)
    tracemalloc.start()
    with pytest.raises(PolytrainError, match="the limit for a volume"):
        nifti.read_volume(AnyPath.of(tmp_path / name))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21


def test_a_video_or_a_tiff_past_the_limit_is_refused_by_its_header(tmp_path, monkeypatch):
    synthetic.write_video(tmp_path / "long.avi", np.zeros((30, 16, 16, 3), np.uint8))
    tifffile.imwrite(tmp_path / "large.tif", np.zeros((20, 20), np.uint8))
    decoded, frames_of = [], decoding.frames_of
    monkeypatch.setattr(decoding, "MOST_DECODED_BYTES", 20 * 16 * 16 * 3)
    monkeypatch.setattr(
        decoding, "frames_of", lambda *given: (decoded.append(0) or frame for frame in frames_of(*given))
    )
    with pytest.raises(PolytrainError, match="the limit for a video"):
        decoding.decode(tmp_path / "long.avi", 16)
    assert len(decoded) == 1
    monkeypatch.setattr(images, "MOST_PIXELS", 399)
    with pytest.raises(PolytrainError, match="the limit for an image"):
        images.read_bands(tmp_path / "large.tif")


@pytest.mark.parametrize("name", ["detection", "video"])
def test_a_check_needs_no_folder_that_can_be_written(name, check, monkeypatch):
    small_recipe(name).data.write_synthetic(Path("set"), 4)

    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(cache, "_FEWEST_SAVED", 1)
    monkeypatch.setattr(cache, "_CLOCK_NANOSECONDS", 0)
    monkeypatch.setattr(Path, "mkdir", refuse)
    report = check(name)
    assert report["splits"]["train"]["samples"] == 4 and report["sheet"] is None
    assert "--sheet" in report["notes"][-1]
