"""What `data check` and `train` make of folders as people have them."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image
from sklearn.metrics import average_precision_score, f1_score

import polytrain
from polytrain.data.io import cache, images
from polytrain.families.assembly import Training
from polytrain.families.backbones import for_bands
from polytrain.families.loading import load_recipe
from tests.support import layouts
from tests.support.layouts import put
from tests.support.recipes import EAGER, flags

pytestmark = pytest.mark.filterwarnings("ignore::polytrain.errors.PolytrainWarning")


@pytest.fixture
def check(cli):
    return lambda recipe, *keys, data="set", status=0: json.loads(
        cli("data", "check", recipe, "--data", data, "--json", *keys, status=status).out
    )


def train(cli, recipe, backend):
    cli(
        "train", recipe, "--data", "set", "--out", "run", "--backend", backend, *flags(recipe), EAGER, "steps=2"
    )


def names(recipe, root, split):
    return {
        path.stem for path in load_recipe(recipe, {"data": {"root": str(root)}}).data.split(split).samples.paths
    }


def test_check_and_train_account_for_every_file(cli, check, tmp_path):
    layouts.yolo_boxes(root := tmp_path / "set")
    shutil.copytree(root / "labels", root / "labels_old")
    put(root / "extra/z9.png", layouts.pixels("z9"))
    report = check("detection")
    assert report["layout"] == "YOLO text"
    assert {split: counts["samples"] for split, counts in report["splits"].items()} == {
        "train": 4,
        "val": 2,
        "test": 2,
    }
    assert {role: sum(places.values()) for role, places in report["used"].items()} == {
        "images": 8,
        "labels": 8,
        "classes": 1,
    }
    assert sum(group["files"] for group in report["left_out"]) == 9
    said = cli("train", "detection", "--data", root, "--out", "run", *flags("detection"), EAGER, "steps=1").out
    assert "Layout: YOLO text" in said
    assert "labels_old/train/a0.txt and 3 more like it, as that folder is a copy" in said


@pytest.mark.parametrize("name", layouts.EACH)
def test_no_file_of_a_clean_folder_is_said_to_be_left_out(name, check, tmp_path):
    recipe, write = layouts.EACH[name]
    write(tmp_path / "set")
    assert bool(check(recipe)["left_out"]) == (write is layouts.cityscapes)


def test_numbered_parts_beside_a_table_are_no_classes(check, tmp_path):
    for at, (_, name) in enumerate(layouts.EVERY):
        put(tmp_path / f"set/images_part_{at % 2}/{name}.png", layouts.pixels(name))
    put(
        tmp_path / "set/metadata.csv",
        "image_id,dx\n" + "".join(f"{name},{name[0]}\n" for _, name in layouts.EVERY),
    )
    assert "metadata.csv has no headings" in check("classification", status=2)["problems"][0]
    assert check("classification", "data.columns={label: dx}")["classes"] == ["a", "b", "c"]


def test_classes_may_be_called_yes_and_no(check, tmp_path):
    layouts.yolo_boxes(tmp_path / "set")
    put(tmp_path / "set/data.yaml", "names: {0: yes, 1: no}")
    assert check("detection")["classes"] == ["no", "yes"]


def test_two_formats_that_differ_need_the_key_that_decides(check, tmp_path):
    layouts.labelme_boxes(root := tmp_path / "set")
    for split, name in layouts.EVERY:
        put(root / split / f"{name}.txt", "0 .5 .5 .2 .2")
    assert "data.format=yolo or data.format=labelme" in check("detection", status=2)["problems"][0]
    assert check("detection", "data.format=labelme")["classes"] == layouts.CLASSES


def test_a_table_and_folders_that_differ_need_the_key_that_decides(check, tmp_path):
    layouts.class_folders(root := tmp_path / "set")
    rows = [f"{name}.png,{'old' if name < 'a2' else 'young'},{split}" for split, name in layouts.EVERY]
    put(root / "labels.csv", "\n".join(["image,label,split", *rows]))
    assert "data.format=folders" in check("classification", status=2)["problems"][0]
    assert check("classification", "data.format=csv")["classes"] == ["old", "young"]
    assert check("classification", "data.format=folders")["classes"] == layouts.CLASSES


def test_a_sample_that_two_splits_name_is_refused(check, tmp_path):
    layouts.class_table(tmp_path / "set")
    put(tmp_path / "set/val.csv", "image,label\nb0.png,cat\na1.png,dog")
    assert "a1.png is in the train split by" in check("classification", status=2)["problems"][0]


@pytest.mark.parametrize(
    ("recipe", "write"), [("detection", layouts.voc_boxes), ("segmentation", layouts.voc_masks)]
)
def test_a_training_list_with_held_out_samples_gives_them_up(recipe, write, tmp_path):
    write(tmp_path)
    put(next(tmp_path.rglob("train.txt")), "\n".join(name for _, name in layouts.EVERY))
    with pytest.warns(match="left out of training: 4"):
        assert layouts.found(recipe, tmp_path) == layouts.expected(recipe)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("a1.png,0", "a1.png,n/a", "line 3: its cat is 'n/a'"),
        ("cat,dog", "Cat,Dog", "'Cat' is spelled 'cat' earlier"),
        ("image,", "photo,", "train.csv gives no labels"),
    ],
)
def test_a_faulty_table_is_not_passed_over(check, tmp_path, old, new, cause):
    layouts.one_hot_table(tmp_path / "set")
    put(path := tmp_path / "set/train.csv", path.read_text().replace(old, new))
    assert cause in check("classification", status=2)["problems"][0]


def test_unknown_headings_are_asked_for(check, tmp_path):
    layouts.class_table(root := tmp_path / "set")
    for path in root.glob("*.csv"):
        path.write_text(path.read_text().replace("image,label", "photo,breed"))
    assert "data.columns" in check("classification", status=2)["problems"][0]
    assert layouts.found(
        "classification", root, columns={"image": "photo", "label": "breed"}
    ) == layouts.expected("classification")


@pytest.mark.parametrize("recipe", ["classification", "detection"])
def test_a_made_split_keeps_copies_on_one_side(recipe, tmp_path):
    for number in range(20):
        photo = Image.fromarray(layouts.pixels(f"p{number}")[:5, :8]).resize(
            (128, 80), Image.Resampling.BICUBIC
        )
        folder = tmp_path / ("images" if recipe == "detection" else layouts.CLASSES[number % 2])
        folder.mkdir(exist_ok=True)
        for ending, version in {"a.png": photo, "b.png": photo, "c.jpg": photo.resize((96, 60))}.items():
            version.save(folder / f"{number}{ending}", quality=70)
            if recipe == "detection":
                put(tmp_path / f"labels/{number}{ending[0]}.txt", "0 .5 .5 .4 .4")
    train, val = ({name[:-1] for name in names(recipe, tmp_path, split)} for split in ("train", "val"))
    assert (len(train), len(val), train & val) == (16, 4, set())


TAGS = [{"rust"}, {"scab"}, {"rust", "scab"}, {"spot"}, {"scab", "spot"}, set()] * 4
TAG_TABLES = {
    "semicolons": ("image,labels", ";".join, []),
    "spaces": ("image,labels", " ".join, ["data.multi_label=true"]),
    "lists": ("image,labels", lambda tags: f'"{tags}"', []),
    "columns": (
        "image,rust,scab,spot",
        lambda tags: ",".join(str(int(tag in tags)) for tag in ("rust", "scab", "spot")),
        [],
    ),
}


def tagged(root, kind):
    head, cell, keys = TAG_TABLES[kind]
    for number in range(len(TAGS)):
        put(root / f"images/{number}.png", layouts.pixels(f"p{number}"))
    for split, numbers in {"train": range(12), "val": range(12, 24)}.items():
        put(root / f"{split}.csv", "\n".join([head, *(f"{at}.png,{cell(sorted(TAGS[at]))}" for at in numbers)]))
    return keys


@pytest.mark.parametrize("kind", TAG_TABLES)
def test_tags_are_classes_of_their_own(kind, check, tmp_path):
    report = check("classification", *tagged(tmp_path / "set", kind))
    assert report["classes"] == ["rust", "scab", "spot"]
    assert report["splits"]["train"]["samples"] == 12


def test_words_that_may_be_tags_are_asked_about(check, tmp_path):
    tagged(tmp_path / "set", "spaces")
    assert "may be one class or several" in check("classification", status=2)["problems"][0]


def test_multi_label_scores_are_scikit_learns(cli, backend, tmp_path):
    tagged(tmp_path / "set", "semicolons")
    train(cli, "classification", backend)
    scores = json.loads(cli("eval", "run", "--json").out)
    found = polytrain.predict("run", [f"set/images/{at}.png" for at in range(12, 24)])
    chances = np.stack([prediction.probabilities for prediction in found])
    truth = np.array([[tag in tags for tag in ("rust", "scab", "spot")] for tags in TAGS[12:]])
    assert scores["val/map"] == pytest.approx(average_precision_score(truth, chances), abs=1e-6)
    assert scores["val/micro_f1"] == pytest.approx(f1_score(truth, chances > 0.5, average="micro"))
    assert scores["val/loss"] == pytest.approx(-np.log(np.where(truth, chances, 1 - chances)).mean(), abs=1e-5)
    assert [sorted(prediction.labels) for prediction in found] == [
        list(np.flatnonzero(row > 0.5)) for row in chances
    ]


DEEP = {
    "11 bits": (np.uint16, 1, {}),
    "float": (np.float32, 4, {"photometric": "minisblack", "planarconfig": "contig"}),
    "planes": (np.int16, 13, {"photometric": "minisblack", "planarconfig": "separate", "compression": "lzw"}),
    "16-bit colour": (np.uint16, 3, {"photometric": "rgb"}),
    "five bytes": (np.uint8, 5, {"photometric": "minisblack", "planarconfig": "contig"}),
}


def deep(root, kind):
    dtype, bands, options = DEEP[kind]
    every = (
        np.random.default_rng(0)
        .uniform(5, 250 if dtype is np.uint8 else 2047, (8, 40, 64, bands))
        .astype(dtype)
    )
    for (split, name), values in zip(layouts.EVERY, every, strict=True):
        put(root / split / f"masks/{name}.png", layouts.mask(name))
        (root / split / "images").mkdir(exist_ok=True)
        stored = values.transpose(2, 0, 1) if kind == "planes" else values.squeeze()
        tifffile.imwrite(root / split / f"images/{name}.tif", stored, **options)
    return every.astype(float)


@pytest.mark.parametrize("kind", DEEP)
def test_deep_images_are_standardised_by_the_training_data(kind, tmp_path):
    every = deep(tmp_path, kind)
    recipe = load_recipe("segmentation", {"data": {"root": str(tmp_path)}})
    mean, std = every[:4].mean((0, 1, 2)), every[:4].std((0, 1, 2))
    np.testing.assert_allclose(recipe.data.split("val")[1].image, (every[5] - mean) / std, atol=1e-5)
    np.testing.assert_allclose(
        [recipe.predictor.preprocessing()[key] for key in ("mean", "std")], [mean, std], rtol=1e-6
    )


@pytest.mark.slow
@pytest.mark.sampled("tf")
def test_a_run_on_bands_predicts_and_exports_without_its_data(cli, backend, tmp_path):
    import onnxruntime

    deep(tmp_path / "set", "float")
    train(cli, "segmentation", backend)
    (tmp_path / "set").rename("moved")
    (found,) = polytrain.predict("run", "moved/val/images/b0.tif", out="found")
    assert found.mask.shape == (40, 64)
    assert (
        "3 bands of uint8, and the run's images have 4 of float32"
        in cli(
            "predict",
            "run",
            put(tmp_path / "rgb.png", layouts.pixels("a0")) or "rgb.png",
            "--out",
            "p",
            status=2,
        ).err
    )
    if backend == "torch":
        cli("export", "run", "--format", "onnx", "--out", "m.onnx", "--end-to-end")
        (mask,) = onnxruntime.InferenceSession("m.onnx").run(
            None, {"image": tifffile.imread("moved/val/images/b0.tif")}
        )
        assert (mask == found.mask).mean() > 0.999


@pytest.mark.parametrize("bands", [1, 2, 5])
def test_an_adapted_stem_answers_a_grey_picture_as_it_did(bands, torch):
    weight, grey = torch.randn(8, 3, 7, 7), torch.randn(1, 1, 9, 9)
    found = torch.conv2d(grey.repeat(1, bands, 1, 1), torch.tensor(for_bands(weight.numpy(), bands)))
    np.testing.assert_allclose(found, torch.conv2d(grey.repeat(1, 3, 1, 1), weight), atol=1e-4)


def test_names_in_greek_and_cyrillic_are_told_apart(check, tmp_path):
    layouts.yolo_boxes(root := tmp_path / "set")
    sheets = set()
    for pair in ["кошка", "γάτα"], ["птица", "γάτα"], ["кошка", "ψάρι"], ["猫", "犬"]:
        put(root / "data.yaml", f"names: {pair}")
        assert check("detection")["classes"] == sorted(pair)
        sheets.add(images.read_image("detection-samples.png").tobytes())
    assert len(sheets) == 4


def test_the_cap_on_detections_follows_the_data(tmp_path):
    layouts.yolo_boxes(tmp_path)
    put(
        tmp_path / "labels/train/a0.txt",
        "\n".join(f"0 {(x + 0.5) / 12} {(y + 0.5) / 12} .08 .08" for x in range(12) for y in range(12)),
    )
    Training(recipe := load_recipe("detection", {"data": {"root": str(tmp_path)}}))
    assert recipe.config.eval.max_detections >= 144
    with pytest.warns(match="144 objects, and eval.max_detections is 50"):
        Training(load_recipe("detection", {"data": {"root": str(tmp_path)}, "eval": {"max_detections": 50}}))


def test_memory_does_not_grow_with_samples_times_classes(tmp_path):
    count = 800
    put(tmp_path / "one.png", layouts.pixels("a0")[:4, :4])
    for number in range(count):
        (folder := tmp_path / f"set/train/{number}").mkdir(parents=True)
        (folder / "a.png").hardlink_to(tmp_path / "one.png")
    put(tmp_path / "set/val/0/a.png", layouts.pixels("b0"))
    recipe = load_recipe(
        "classification", {"data": {"root": str(tmp_path / "set"), "balanced": True}, "loss": {"balance": 1}}
    )
    recipe.data.split("train")
    tracemalloc.start()
    weights = recipe.data.class_weights, recipe.data.label_counts.balanced_weights()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(map(len, weights)) == [count, count]
    assert peak < count * count


def test_a_second_start_reads_only_the_files_that_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_FEWEST_SAVED", 1)
    monkeypatch.setattr(cache, "_CLOCK_NANOSECONDS", 0)
    layouts.class_folders(root := tmp_path / "set")
    opened, original = [], images._opened
    monkeypatch.setattr(images, "_opened", lambda path: opened.append(path.stem) or original(path))

    def start():
        opened.clear()
        recipe = load_recipe("classification", {"data": {"root": str(root), "pixels": "rgb"}})
        recipe.data.scan(recipe.data.split("train"))
        return set(opened) - {"a0"}

    assert (start(), start()) == ({"a1", "a2", "a3", "b0", "b1"}, set())
    put(root / "train/dog/a3.png", layouts.pixels("z9")[:9])
    assert start() == {"a3"}


@pytest.mark.parametrize("shape", [(1, 300_000), (300_000, 2)])
def test_a_long_thin_image_takes_little_memory(shape):
    recipe = load_recipe("classification", {})
    tracemalloc.start()
    assert recipe.predictor.prepare_image(np.zeros((*shape, 3), np.uint8)).shape == (160, 160, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25
