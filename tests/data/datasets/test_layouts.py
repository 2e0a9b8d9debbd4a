"""Each layout that a labelling tool writes is found without flags, and gives the same samples."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from polytrain import PolytrainError
from polytrain.data import BoxedImages, ClassFolders, ListedImages, MaskedImages, VOCSegmentation, read_image
from polytrain.families.loading import load_recipe
from tests.support.recipes import EAGER, flags

MASK = np.array([[0, 0, 1, 1], [0, 2, 2, 1]], np.uint8).repeat(4, 0).repeat(4, 1)
COLOURS = np.array([[0, 0, 0], [200, 10, 10], [10, 200, 10]], np.uint8)


def picture(path, pixels=None, mode=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list(str(path.parts[-3:]).encode()))
    image = Image.fromarray(rng.integers(256, size=(8, 16, 3), dtype=np.uint8) if pixels is None else pixels)
    if mode == "P":
        image.putpalette(COLOURS.tobytes())
    image.save(path)


def text(path, content):
    """As Windows saves it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, "utf-8-sig", newline="\r\n")


def opened(recipe, root, split="train", **data):
    return load_recipe(recipe, {"data": {"root": str(root), **data}}).data.split(split)


MASK_LAYOUTS = {
    "folders": ("images/{}.JPG", "masks/{}.png", MASK, {}),
    "palette": ("img/{}.jpg", "labels/{}_mask.PNG", "P", {}),
    "16 bits": ("images/{}.tif", "annotations/{}.png", MASK.astype(np.uint16), {}),
    "roboflow": (
        "train/{}.jpg",
        "train/{}_mask.png",
        MASK * 3,
        {"train/_classes.csv": "Pixel Value, Class\n0, background\n3, 1\n6, 2\n"},
    ),
    "cvat": (
        "JPEGImages/{}.jpg",
        "SegmentationClass/{}.png",
        COLOURS[MASK],
        {"labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\n1:200,10,10::\n2:10,200,10::\n"},
    ),
    "camvid": (
        "train/{}.png",
        "train_labels/{}_L.png",
        COLOURS[MASK],
        {"class_dict.csv": "name,r,g,b\nbackground,0,0,0\nVoid,9,9,9\n1,200,10,10\n2,10,200,10\n"},
    ),
    "csv": (
        "a/{}.jpg",
        "b/{}.png",
        MASK,
        {"list.csv": "Image;Mask\n" + "".join(f"a/é {n}.jpg;b\\é {n}.png\n" for n in range(5))},
    ),
}


@pytest.mark.parametrize("layout", MASK_LAYOUTS)
def test_masks_give_the_same_labels_in_every_layout(tmp_path, layout):
    image, mask, pixels, files = MASK_LAYOUTS[layout]
    for name in (f"é {number}" for number in range(5)):
        picture(tmp_path / image.format(name))
        picture(tmp_path / mask.format(name), *((MASK, "P") if isinstance(pixels, str) else (pixels,)))
    for name, content in (files | {mask.format("._é 0"): "hidden"}).items():
        text(tmp_path / name, content)
    train, val = opened("segmentation", tmp_path), opened("segmentation", tmp_path, "val")
    assert (len(train), len(val), train.classes) == (4, 1, ["background", "1", "2"])
    np.testing.assert_array_equal(val[0].mask, MASK)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_black_and_white_masks_are_foreground_and_not_ignored(tmp_path, suffix):
    white = np.zeros((8, 16), np.uint8)
    white[:, 8:] = 255
    for name, pixels in (("a", 0 * white), ("b", white)):
        (
            picture(tmp_path / f"JPEGImages/{name}.jpg"),
            picture(tmp_path / f"SegmentationClass/{name}.{suffix}", pixels),
        )
    found = [MaskedImages(tmp_path, val_share=0)]
    if suffix == "png":
        text(tmp_path / "ImageSets/Segmentation/train.txt", "a\nb\n")
        found.append(VOCSegmentation(tmp_path))
    for samples in found:
        assert samples.classes == ["background", "foreground"]
        np.testing.assert_array_equal(samples[1].mask, white // 255)
    with pytest.raises(PolytrainError, match="Say what 255 is"):
        MaskedImages(tmp_path, classes=list("abc"))


def test_grey_levels_ask_for_a_remap_which_a_run_keeps(cli, tmp_path):
    for number in range(5):
        (
            picture(tmp_path / f"data/images/{number}.jpg"),
            picture(tmp_path / f"data/masks/{number}.png", MASK * 100),
        )
    command = [
        "train",
        "segmentation",
        "--data",
        "data",
        "--out",
        "run",
        *flags("segmentation"),
        EAGER,
        "steps=1",
    ]
    assert "data.remap={100: 1, 200: 2}" in cli(*command, status=2).err
    cli(*command, "data.remap={100: 1, 200: 2}", "batch_size=2")
    assert "val/iou/2" in cli("eval", "run").out
    recorded = json.loads((tmp_path / "run/split.json").read_text())
    assert len(recorded["val"]) == 1 and sorted(recorded["train"] + recorded["val"]) == [
        f"images/{n}.jpg" for n in range(5)
    ]


VOC_XML = """<annotation><object><name>{}</name>
<bndbox><xmin>4</xmin><ymin>2</ymin><xmax>12</xmax><ymax>6</ymax></bndbox></object></annotation>"""
BOX_LAYOUTS = {
    "yolo": (
        "images/{0}/{1}.jpg",
        {"labels/{0}/{1}.txt": "{3} 0.5 0.5 0.5 0.5\n", "data.yaml": "names:\n  0: cat\n  1: dog\n"},
    ),
    "roboflow": (
        "{0}/images/{1}.JPG",
        {"{0}/labels/{1}.txt": "{3} .25 .25 .75 .25 .75 .75", "data.yaml": "names: [cat, dog]"},
    ),
    "darknet": ("{0}/{1}.png", {"{0}/{1}.txt": "{3}\t0.5 0.5 0.5 0.5 0.9\n\n", "obj.names": "cat\ndog\n"}),
    "voc": ("{0}/{1}.jpg", {"{0}/{1}.xml": VOC_XML.format("{2}")}),
    "csv": (
        "{0}/{1}.jpg",
        {"{0}/{2}.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\n{1}.jpg,16,8,{2},4,2,12,6\n"},
    ),
}


@pytest.mark.parametrize("layout", BOX_LAYOUTS)
def test_boxes_are_the_same_in_every_layout(tmp_path, layout):
    image, files = BOX_LAYOUTS[layout]
    for split in ("train", "valid"):
        for label, name in enumerate(("cat", "dog")):
            parts = split, f"{name} ü", name, label
            picture(tmp_path / image.format(*parts))
            for file, content in files.items():
                text(tmp_path / file.format(*parts), content.format(*parts))
    val = BoxedImages(tmp_path, "val")
    assert val.classes == ["cat", "dog"] and len(val) == 2 and all("valid" in path.parts for path in val.paths)
    np.testing.assert_equal(val.boxes(1)[:2], ([[4, 2, 12, 6]], [1]))
    renamed = BoxedImages(tmp_path, remap={"cat": None, "dog": "pet"})
    assert renamed.classes == ["pet"] and [sample.box_labels.tolist() for sample in renamed] == [[], [0]]


@pytest.mark.parametrize(
    "line", ["0 4 2 12 6", "2 .5 .5 .5 .5", "cat .5 .5 .5 .5", "0 .5 .5 .5", "0 nan .5 .5 .5", "0,5 1 1 1 1"]
)
def test_bad_yolo_line_is_named(tmp_path, line):
    picture(tmp_path / "a.jpg"), text(tmp_path / "a.txt", line), text(tmp_path / "classes.txt", "cat\ndog")
    with pytest.raises(PolytrainError, match=r"a\.txt has the"):
        BoxedImages(tmp_path)


def test_csv_list_is_split_by_class_and_keeps_a_patient_on_one_side(tmp_path):
    lines = [(f"{n}, {view}.jpg", "ill" if n < 5 else "well", n) for n in range(15) for view in "ab"]
    for name, _, _ in lines:
        picture(tmp_path / "scans" / name)
    text(
        tmp_path / "labels.csv",
        "Study 4\n\nFile name,Label,Patient ID\n" + "".join('"{}",{},{}\n'.format(*line) for line in lines),
    )
    train, val = opened("classification", tmp_path), ListedImages(tmp_path / "labels.csv", "val")
    assert train.classes == ["ill", "well"] and np.bincount(val.labels).tolist() == [2, 4] and len(train) == 24
    assert not {path.name[:-6] for path in train.paths} & {path.name[:-6] for path in val.paths}


def test_class_folders_keep_a_patient_on_one_side_unless_told_not_to(tmp_path):
    for name in (
        f"{kind}/patient{n + 5 * (kind == 'b')}_{view}.jpg"
        for kind in "ab"
        for n in range(5)
        for view in range(3)
    ):
        picture(tmp_path / "data" / name)
    train, val = (
        {path.name[:-6] for path in opened("classification", tmp_path / "data", split).paths}
        for split in ("train", "val")
    )
    assert (len(val), train & val) == (2, set())
    apart = opened("classification", tmp_path / "data", "val", keep_groups=False)
    assert apart.paths == ClassFolders(tmp_path / "data", "val").paths


def test_check_lists_every_problem_with_its_file(cli, tmp_path):
    for name in ("train/a", "train/b", "train/c", "train/d", "train/e", "val/f"):
        picture(tmp_path / f"data/images/{name}.png"), picture(tmp_path / f"data/masks/{name}.png", MASK)
    assert "No problems" in cli("data", "check", "segmentation", "--data", "data").out
    assert read_image(tmp_path / "segmentation-samples.png").shape[1] > 100
    (tmp_path / "data/masks/train/a.png").unlink()
    (tmp_path / "data/images/train/b.png").write_bytes(b"broken")
    picture(tmp_path / "data/masks/train/c.png", MASK[:4])
    shutil.copy(tmp_path / "data/images/train/d.png", tmp_path / "data/images/val/f.png")
    report = json.loads(cli("data", "check", "segmentation", "--data", "data", "--json", status=2).out)
    assert report["splits"]["train"] == {"samples": 4, "labels": {"background": 96, "1": 96, "2": 64}}
    causes = [
        "a.png has no mask",
        "b.png: it is damaged",
        "c.png is 16x4 pixels",
        "f.png in val is the same as",
    ]
    assert len(report["problems"]) == 4 and all(map(str.__contains__, report["problems"], causes))


EXPORTS = {
    "coco2017_crowd": ("detection", 3),
    "converted_coco_big_ids": ("detection", 4),
    "cvat_coco_boxes": ("detection", 4),
    "labelimg_voc_xml": ("detection", 4),
    "roboflow_coco_boxes": ("detection", 6),
    "roboflow_png_masks": ("segmentation", 4),
    "voc2012_original": ("segmentation", 4),
}


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.slow
def test_real_export_passes_the_check_trains_and_predicts(shared_data, cli, tmp_path, name):
    (recipe, count), folder = EXPORTS[name], shared_data / "exports" / name
    report = json.loads(cli("data", "check", recipe, "--data", folder, "--json").out)
    assert sum(counts["samples"] for counts in report["splits"].values()) == count
    # That folder's own lists name two of its images in both splits.
    assert any("left out of training: 2" in note for note in report["notes"]) == (name == "voc2012_original")
    assert not report["problems"]
    cli("train", recipe, "--data", folder, "--out", "run", *flags(recipe), "steps=1")
    cli("predict", "run", next(folder.rglob("*.jpg")), "--out", "out")
    assert list((tmp_path / "out").glob("*.jpg"))


def test_label_in_two_spellings_is_refused(tmp_path):
    text(tmp_path / "labels.csv", "image,label\na.jpg,cat\nb.jpg,Cat\n")
    with pytest.raises(PolytrainError, match="line 3: its label 'Cat' is spelled 'cat' earlier"):
        ListedImages(tmp_path)
