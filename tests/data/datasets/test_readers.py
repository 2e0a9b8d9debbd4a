import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from polytrain import PolytrainError
from polytrain.data import ClassFolders, VOCSegmentation, read_image, read_mask
from polytrain.data.io import cache, images
from polytrain.families.classification import Classification
from polytrain.families.segmentation import Segmentation


@pytest.fixture
def voc(tmp_path):
    Segmentation({"augment.crop": 16}).data.write_synthetic(tmp_path / "voc", 3)
    return tmp_path / "voc"


def test_real_voc_palette_masks_give_indices(shared_data):
    root = shared_data / "exports/voc2012_original"
    assert set(np.unique(read_mask(root / "SegmentationClass/2007_000032.png"))) == {0, 1, 15, 255}
    camvid = VOCSegmentation(shared_data / "camvid", "val")
    assert (len(camvid), len(camvid.classes), camvid[0].mask.shape) == (101, 11, (240, 320))


def test_colour_mask_needs_a_table_that_lists_all_its_colours(tmp_path):
    Image.fromarray(np.array([[[0, 0, 0], [128, 0, 0], [9, 9, 200]]], np.uint8)).save(
        path := tmp_path / "m.png"
    )
    with pytest.raises(PolytrainError, match=r"m\.png is a colour image.*data\.colours"):
        read_mask(path)
    table = {(128, 0, 0): 0, (0, 0, 0): 1}
    with pytest.raises(PolytrainError, match=r"m\.png holds the colour \[9, 9, 200\]"):
        read_mask(path, table)
    assert read_mask(path, table | {(9, 9, 200): 255}).tolist() == [[1, 0, 255]]


@pytest.mark.parametrize("mode", ["L", "P", "LA", "RGB", "RGBA", "I;16"])
def test_index_mask_reads_alike_in_every_mode(tmp_path, mode):
    labels = np.array([[0, 1, 255]], np.uint8)
    Image.fromarray(labels).convert(mode).save(tmp_path / "m.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "m.png"), labels)


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "png"), ("P", "png"), ("RGBA", "png"), ("CMYK", "tif"), ("I;16", "png")]
)
def test_image_reads_alike_in_every_mode(tmp_path, mode, suffix):
    grey = np.array([[0, 100, 255]], np.uint8)
    image = (
        Image.fromarray(grey.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(grey).convert(mode)
    )
    image.save(tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(read_image(tmp_path / f"a.{suffix}"), np.dstack([grey] * 3))


def test_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(path := tmp_path / "a.jpg", exif=exif)
    assert read_image(path).shape[:2] == images.image_size(path, cache.FileCache()) == (8, 4)


def test_truncated_and_oversized_images_are_named(voc, tmp_path):
    path = voc / "JPEGImages/train00000.jpg"
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(PolytrainError, match=r"train00000\.jpg: it is damaged"):
        read_image(path)
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    with pytest.raises(PolytrainError, match="80,000,000 pixels"):
        read_image(tmp_path / "huge.png")


def test_voc_as_windows_and_macos_save_it_reads_like_the_clean_one(voc):
    clean = VOCSegmentation(voc)
    expected = [clean[index] for index in range(3)]
    (voc / "JPEGImages/train00001.jpg").rename(voc / "JPEGImages/cafe\u0301 v1.2.JPG")
    (voc / "SegmentationClass/train00001.png").rename(voc / "SegmentationClass/cafe\u0301 v1.2.PNG")
    (voc / "JPEGImages/._train00000.jpg").write_bytes(b"\0")
    names = "\ufefftrain00000 \r\ncaf\u00e9 v1.2\r\n\r\ntrain00002.jpg"
    (voc / "ImageSets/Segmentation/train.txt").write_bytes(names.encode())
    (voc / "class_names.txt").write_bytes(("\ufeff" + "\r\n".join(clean.classes)).encode())
    messy = VOCSegmentation(voc)
    assert messy.classes == clean.classes
    np.testing.assert_equal([messy[index] for index in range(len(messy))], expected)


def test_sbd_joins_in_without_vocs_validation_images_or_repeats(voc, tmp_path):
    sbd = tmp_path / "sbd/benchmark_RELEASE/dataset"
    for folder in ("img", "cls"):
        (sbd / folder).mkdir(parents=True)
    mask = np.arange(12, dtype=np.uint8).reshape(3, 4) % 4
    for name in ("train00000", "val00001", "new1", "new2"):
        Image.new("RGB", (4, 3)).save(sbd / f"img/{name}.jpg")
        savemat(sbd / f"cls/{name}.mat", {"GTcls": {"Segmentation": mask, "CategoriesPresent": [1, 2, 3]}})
    (sbd / "train.txt").write_text("train00000\nnew1\nval00001\n")
    (sbd / "val.txt").write_text("new2\n")
    joined = VOCSegmentation(voc, sbd=tmp_path / "sbd")
    assert [image.stem for image, _ in joined.pairs] == [
        "train00000",
        "train00001",
        "train00002",
        "new1",
        "new2",
    ]
    np.testing.assert_array_equal(joined[4].mask, mask)
    (sbd / "cls/new2.mat").write_bytes(b"no")
    with pytest.raises(PolytrainError, match=r"new2\.mat"):
        joined[4]


def test_class_folders_use_their_splits_or_hold_out_a_share_of_each_class(tmp_path):
    Classification({"data.size": 8}).data.write_synthetic(tmp_path, 40)
    (tmp_path / "train/.ipynb_checkpoints").mkdir()
    (tmp_path / "train/red/Thumbs.db").write_text("x")
    train, val = ClassFolders(tmp_path), ClassFolders(tmp_path, "val")
    assert (train.classes, len(train), len(val)) == (["blue", "green", "grey", "red"], 40, 40)
    assert all(
        path.parent.name == val.classes[label] for path, label in zip(val.paths, val.labels, strict=True)
    )
    kept, held = (ClassFolders(tmp_path / "train", split) for split in ("train", "val"))
    assert np.bincount(held.labels).tolist() == [2] * 4
    assert sorted(kept.paths + held.paths) == sorted(train.paths)
    (tmp_path / "val/red").rename(tmp_path / "val/rot")
    with pytest.raises(PolytrainError, match="rot is not one of the classes"):
        ClassFolders(tmp_path, "val")
