"""A run's split stays as it was recorded, whatever becomes of the data's files."""

import json
import shutil
import warnings
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from polytrain.cli import main
from polytrain.data import Transformed
from polytrain.families.loading import open_run
from polytrain.families.splits.split_changes import SplitComparison
from polytrain.families.splits.split_record import SplitEntry, SplitRecord
from tests.support.drawing import leave_charts_blank
from tests.support.models import assert_identical, read_log
from tests.support.recipes import SMALL_RECIPES, flags, small_recipe

QUICK = ["batch_size=4", "pictures.count=0", "log_every=1", "data.workers=0"]


def image(path, seed=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list(str(seed or path).encode()))
    Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(path)


def folders(root, classes="ab", count=10):
    for name in classes:
        for number in range(count):
            image(f"{root}/{name}/{number:03d}.png")


def recorded(run="run"):
    return json.loads(Path(run, "split.json").read_text())


def as_0_1_0_stored_it():
    Path("run/split.json").write_text(
        json.dumps({side: recorded()[side] for side in ("train", "val")}, indent=0)
    )


def pixels(samples):
    return [samples[index].image.tobytes() for index in range(len(samples))]


def scored(**data):
    return open_run("run", overrides={"data": data})[0].data.split("val")


@pytest.fixture
def train(cli):
    def run(*more, recipe="classification", out="run", **options):
        return cli("train", recipe, *flags(recipe), *QUICK, "--out", out, *more, **options)

    return run


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        leave_charts_blank(patch.setattr)
        folders("data")
        keys = [*flags("classification"), *QUICK, "steps=2"]
        assert main(["train", "classification", "--data", "data", "--out", "run", *keys]) == 0
    return folder


@pytest.fixture
def first(cli, first_run, tmp_path):
    """The split of `run`, which has trained on `data`."""
    shutil.copytree(first_run, tmp_path, dirs_exist_ok=True)
    settings = Path("run/config.yaml")
    settings.write_text(settings.read_text().replace(str(first_run), str(tmp_path)))
    return recorded()


@pytest.mark.parametrize("is_old", [False, True])
def test_new_files_only_train_and_leave_the_score_and_the_schedule_alone(cli, train, first, is_old):
    if is_old:
        as_0_1_0_stored_it()
    before = cli("eval", "run", "--json")
    assert not before.err
    shutil.copytree("run", "unchanged")
    train("--resume", "steps=6", out="unchanged")
    folders("data", count=15)
    after = cli("eval", "run", "--json")
    assert after.out == before.out and "New, and left out: 10 (" in after.err
    assert "New, and added to training: 10 (" in train("--resume", "steps=6").err
    assert recorded()["val"] == first["val"] and len(recorded()["train"]) == 26
    steps = [
        [(line["step"], line["epoch"], line["lr"]) for line in read_log(Path(run))]
        for run in ("run", "unchanged")
    ]
    assert steps[0] == steps[1]
    assert "has changed" not in train("--resume", "steps=7").err


def test_a_resumed_epoch_draws_from_all_the_samples_that_there_are():
    rng = np.random.default_rng(0)
    longer, shorter = (Transformed(range(count), epoch_length=6) for count in (9, 4))
    assert len(longer) == 6 and {index for _ in range(9) for index in longer.order(rng)} == set(range(9))
    assert sorted(np.bincount(shorter.order(rng))) == [1, 1, 2, 2]


def test_a_moved_folder_of_renamed_files_resumes_exactly(train, first):
    shutil.copytree("run", "unchanged")
    train("--resume", "steps=6", out="unchanged")
    Path("data").rename("moved")
    for path in list(Path("moved").glob("*/*.png")):
        path.rename(path.with_stem(f"{9 - int(path.stem)}"))
    assert "Renamed or moved: 20 (" in train("--resume", "steps=6", "--data", "moved").err
    assert_identical(*(open_run(run)[1].weights() for run in ("run", "unchanged")))


def test_relabelled_and_swapped_files_keep_their_sides(train, first):
    held = pixels(scored())
    trained, validated = (Path("data", first[side][0]) for side in ("train", "val"))
    trained.rename("spare"), validated.rename(trained), Path("spare").rename(validated)
    Path("data", first["val"][1]).rename("data/b/other name.png")
    Path("data", first["train"][1]).rename("data/b/another.png")
    assert "Relabelled: 2 (" in train("--resume", "steps=3").err
    assert pixels(scored()) == held and scored()[1].label == 1


def test_copies_and_kin_of_validation_files_never_train(train):
    for number in range(10):
        image(f"data/{'ab'[number % 2]}/patient{number}_0.png")
        image(f"data/{'ab'[number % 2]}/patient{number}_1.png")
    train("--data", "data", "steps=1")
    first = recorded()
    shutil.copy(Path("data", first["val"][0]), "data/a/copy.png")
    for side in ("train", "val"):
        image(Path("data", first[side][0].replace("_0", "_2")))
    train("--resume", "steps=2")
    assert recorded()["train"] == [*first["train"], first["train"][0].replace("_0", "_2")]


def test_a_file_that_comes_back_takes_its_old_side(train, first):
    for side in ("train", "val"):
        Path("data", first[side][0]).rename(f"{side}.png")
    told = train("--resume", "steps=3").err
    assert f"Gone from validation: 1 ({first['val'][0]})" in told and "Gone from training: 1" in told
    for side in ("train", "val"):
        Path(f"{side}.png").rename(f"data/a/{side}.png")
    train("--resume", "steps=4")
    assert all(recorded()[side] == [*first[side][1:], f"a/{side}.png"] for side in ("train", "val"))


def test_without_digests_no_new_file_trains_while_a_validation_file_is_missing(train, first):
    as_0_1_0_stored_it()
    Path("data", first["val"][0]).rename("data/b/renamed.png")
    train("--resume", "steps=3")
    assert recorded()["train"] == first["train"] and recorded()["val"] == first["val"][1:]


@pytest.mark.parametrize("is_old", [False, True])
def test_other_data_is_scored_on_its_own_split_and_not_resumed_on(cli, train, first, is_old):
    if is_old:
        as_0_1_0_stored_it()
    folders("other", count=20)
    others = small_recipe("classification", data__root="other").data.split("val")
    shutil.copy(Path("data", first["train"][0]), others.names()[0])
    told = cli("eval", "run", "--data", "other").err
    assert (
        "The 7 validation samples are those of" in told and "was trained on them or on their source: 1" in told
    )
    with pytest.warns(match="as it is split now"):
        assert pixels(scored(root="other")) == pixels(others)[1:]
    assert "weights=run" in train("--resume", "--data", "other", status=2).err


def test_a_new_run_does_not_validate_on_what_its_weights_were_trained_on(train, first):
    folders("data", "abc", count=13)
    assert set(small_recipe("classification", data__root="data").data.split("val").names()) & {
        str(Path("data", name).resolve()) for name in first["train"]
    }
    train("--data", "data", "steps=1", "weights=run", out="second")
    second = recorded("second")
    assert set(first["train"]) < set(second["train"]) and set(first["val"]) < set(second["val"])
    assert any(name.startswith("c/") for name in second["val"])


def test_classes_that_come_or_go_shift_no_label(cli, train, first):
    before = cli("eval", "run", "--json").out
    cli("export", "run", "--format", "safetensors", "--out", "w.safetensors")
    folders("data", ["0"])
    after = cli("eval", "run", "--json")
    assert after.out == before and "0 is not one of the classes" in after.err
    Path("data/a").rename("data/c")
    assert "is not one of the classes" in cli("eval", "run", status=2).err
    shutil.rmtree("data/0")
    for weights in (["run"], ["w.safetensors", "--recipe", "classification", *flags("classification")]):
        told = cli("eval", *weights, "--data", "data", "data.classes=null", status=2).err
        assert "an output for each of a, b, in that order" in told
    assert "now stand for b, c" in train("--data", "data", "steps=1", "weights=run", out="second").err
    shutil.rmtree("data/c")
    with pytest.warns(match="Gone from validation: 2"):
        assert [sample.label for sample in map(scored().__getitem__, range(2))] == [1, 1]


def test_a_split_of_the_datas_own_is_kept_too(cli, train):
    folders("data/train", count=4), folders("data/val", count=2)
    train("--data", "data", "steps=1")
    before, first = cli("eval", "run", "--json").out, recorded()
    Path("data/train/a/003.png").rename("data/val/a/003.png")
    image("data/val/b/new.png")
    assert cli("eval", "run", "--json").out == before
    assert "The 5 validation samples" in cli("eval", "run", "data.split=current").err
    train("--resume", "steps=2")
    assert recorded()["val"] == first["val"] and "val/a/003.png" in recorded()["train"]
    shutil.rmtree("data/val")
    assert "Put those back" in cli("eval", "run", status=2).err


_FOLDER = st.lists(
    st.tuples(st.sampled_from("abcdefgh"), st.sampled_from(["train", "val"]), st.sampled_from("01234567")),
    unique_by=lambda file: file[0],
)


@given(_FOLDER, st.lists(_FOLDER, max_size=4))
def test_no_content_ever_changes_sides_over_any_series_of_resumes(start, later):
    sides_of = {content: side for _, side, content in start}
    record = SplitRecord(
        [SplitEntry(name, sides_of[content], content, group=name) for name, _, content in start]
    )
    for files in later:
        now = [SplitEntry(*file, group=file[0]) for file in files]
        sides = (comparison := SplitComparison(record, now, is_made=True)).as_recorded()
        entries = [now[number]._replace(side=side) for side in sides for number in sides[side]]
        assert all(sides_of.setdefault(entry.content, entry.side) == entry.side for entry in entries)
        record = SplitRecord(entries, comparison.absent(sides))


def test_a_python_recipe_may_use_one_split_to_open_the_other(cli, first):
    Path("mine.py").write_text(
        "from polytrain.families.classification import Classification\n"
        "class Mine(Classification):\n"
        "    def dataset(self, split):\n"
        "        assert split == 'train' or len(self.data.split('train'))\n"
        "        return super().dataset(split)\n"
    )
    folders("data", count=13)
    cli(
        "train",
        "mine.py",
        *flags("classification"),
        *QUICK,
        "--data",
        "data",
        "--out",
        "b",
        "weights=run",
        "steps=0",
    )
    assert set(first["train"]) < set(recorded("b")["train"])


def test_a_damaged_record_is_refused(cli, first):
    Path("run/split.json").write_text('{"train": [')
    assert "split.json is damaged" in cli("eval", "run", status=2).err


def _without_lists(name, root):
    """The family's synthetic files, with nothing left that tells their split."""
    small_recipe(name).data.write_synthetic(root, 8)
    for lists in ("ucfTrainTestlist", "ImageSets/Segmentation", "val", "instances_val.json", "valid"):
        path = root / lists
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


@pytest.mark.parametrize("name", [name for name in SMALL_RECIPES if name not in ("digits", "classification")])
def test_every_family_keeps_its_split_when_files_go(cli, train, name):
    if name == "weak-segmentation":
        small_recipe(name).data.write_synthetic(Path("data"), 8)
    else:
        _without_lists(name, Path("data"))
    train("--data", "data", "steps=1", recipe=name)
    first, held = recorded(), pixels(scored())
    for gone in (first["train"][0], first["val"][0]):
        for path in list(Path("data").rglob(f"{Path(gone).stem}.*")):
            path.unlink()
    assert "Gone from training: 1" in train("--resume", "steps=2", recipe=name).err
    assert all(recorded()[side] == first[side][1:] for side in ("train", "val"))
    with warnings.catch_warnings(action="ignore"):  # of the lists that still name the files
        assert pixels(scored()) == held[1:]
