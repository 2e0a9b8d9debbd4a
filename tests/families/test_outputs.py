"""What commands write may lie below the data's folder, and never takes the place of data."""

import json
from pathlib import Path

import pytest

from tests.support.recipes import SMALL_RECIPES, flags, small_recipe


@pytest.mark.parametrize("name", [name for name in SMALL_RECIPES if name != "digits"])
def test_readers_pass_over_a_run_below_the_data(cli, name, monkeypatch):
    Path("data").mkdir()
    monkeypatch.chdir("data")
    if name == "classification":
        small_recipe(name).data.write_synthetic(Path("all"), 8)
        for folder in list(Path("all/train").iterdir()):
            folder.rename(folder.name)
        Path("all").rename(".all")
    else:
        small_recipe(name).data.write_synthetic(Path(), 8)
    check = ["data", "check", name, "--data", ".", *flags(name), "--json"]
    inputs, before = small_recipe(name).predictor.find_inputs(Path()), json.loads(cli(*check).out)
    cli(
        "train",
        name,
        "--data",
        ".",
        "--out",
        "out/x",
        *flags(name),
        "steps=0",
        "batch_size=2",
        "pictures.count=1",
        "eval.max_batches=1",
    )
    for source in inputs[:2]:
        Path("out/x", source.name).write_bytes(source.read_bytes())
    Path("out/x/coco.json").write_text("{}")
    assert json.loads(cli(*check).out) == before
    assert small_recipe(name).predictor.find_inputs(Path()) == inputs
    assert not cli("eval", "out/x").err


def test_an_output_that_would_take_the_place_of_data_is_refused(cli):
    small_recipe("detection").data.write_synthetic(Path("data"), 4)
    files = {path: path.read_bytes() for path in Path().rglob("*.*")}
    train = ["train", "detection", "--data", "data", *flags("detection"), "steps=1"]
    for out in ("data", "data/val"):
        assert "is part of the data" in cli(*train, "--out", out, "--overwrite", status=2).err
    assert "would replace" in cli(*train, "eval.results=data/instances_val.json", status=2).err
    check = ["data", "check", "detection", "--data", "data", "--sheet", "data/val/val00000.jpg"]
    assert "no earlier sheet" in cli(*check, status=2).err
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == files
