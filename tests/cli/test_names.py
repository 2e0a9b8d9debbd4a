"""The names of files and classes are text, whatever they hold."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from polytrain.errors import PolytrainError, printable
from tests.support.recipes import EAGER, flags, small_recipe

pytestmark = pytest.mark.usefixtures("private_cache")

CONTROL = "\x1b[2J\x07\x9b\x7f\u202e\nx"
LATIN = os.fsdecode(b"caf\xe9")
NAMES = [CONTROL, LATIN, "=$\\frac{a$ %s {0} [bold] 猫", "l" * 245]
RAW = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e\ud800-\udfff]|\nx")


@pytest.fixture
def shown(cli):
    def run(*arguments, **options):
        output = cli(*arguments, **options)
        assert not RAW.search(output.out + output.err) and "is dropped" not in output.err, output
        return output

    return run


def test_printable_escapes_only_what_a_terminal_would_act_on():
    assert printable(CONTROL + LATIN + " é猫") == r"\x1b[2J\x07\x9b\x7f\u202e\nxcaf\xe9 é猫"
    assert str(PolytrainError(f"{CONTROL} is odd.")) == printable(printable(CONTROL)) + " is odd."


@pytest.mark.sampled("torch")
def test_odd_names_of_classes_files_and_folders_go_through_every_command(backend, charts, shown):
    data, run, rng = Path(LATIN + CONTROL), Path("run" + LATIN + CONTROL), np.random.default_rng(0)
    for label in NAMES:
        (data / label).mkdir(parents=True)
        for name in NAMES:
            Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(
                data / label / f"{name}.png"
            )
    shown("data", "check", "classification", "--data", data)
    train = [
        "train",
        "classification",
        "--out",
        run,
        "--backend",
        backend,
        *flags("classification"),
        EAGER,
        "model.stages=1",
    ]
    shown(*train, "--data", data, "steps=1", "batch_size=4", "trackers.csv=true")
    (data / CONTROL / f"{LATIN}.png").unlink()
    assert "has changed" in shown(*train, "--resume", "steps=2").err
    assert r"recall/caf\xe9" in shown("eval", run).out
    shown("recipes", run / "config.yaml")
    shown("export", run, "--format", "safetensors", "--out", f"{LATIN}{CONTROL}.safetensors")
    assert len(shown("predict", run, data / LATIN, "--out", LATIN).out.splitlines()) == len(NAMES)
    assert f"val/classes/recall/{CONTROL}" in json.loads((run / "summary.json").read_bytes())["metrics"]
    assert all((data / name).exists() for name in json.loads((run / "split.json").read_bytes())["train"])
    for table in (run / "metrics.csv", Path(LATIN, "predictions.csv")):
        with table.open(encoding="utf-8", newline="") as stream:
            cells = [cell for row in csv.reader(stream) for cell in row]
        assert all(cell.isprintable() and not cell.startswith("=") for cell in cells)
    (data / CONTROL / f"{CONTROL}.png").write_text("no image")
    shown("data", "check", "classification", "--data", data, status=2)
    shown(*train, "--resume", "steps=3", status=2)
    shown("train", "--" + CONTROL, status=2)


@pytest.mark.parametrize("recipe", ["segmentation", "detection", "video", "volume"])
def test_every_kind_of_file_is_read_and_predicted_under_odd_names(charts, shown, recipe):
    small_recipe(recipe).data.write_synthetic(Path(LATIN), 4)
    classes = small_recipe(recipe, data__root=LATIN).classes
    for file in (*Path(LATIN).glob("*.json"), *Path(LATIN).glob("class_names.txt")):
        odd = json.dumps("[/x]$" + CONTROL + LATIN)[1:-1] if file.suffix == ".json" else "[/x]$\x1b"
        file.write_text(file.read_text().replace(classes[-1], odd))
    shown("train", recipe, "--data", LATIN, "--out", "run", *flags(recipe), "steps=0", "batch_size=2")
    source = small_recipe(recipe).predictor.find_inputs(Path(LATIN))[0]
    Path("new").mkdir()
    for name in NAMES:
        Path("new", name + "".join(source.suffixes)).write_bytes(source.read_bytes())
    assert len(shown("predict", "run", "new", "--out", LATIN + "out").out.splitlines()) >= len(NAMES)


def command(*arguments, **options):
    variables = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    return subprocess.run(
        [sys.executable, "-m", "polytrain", *arguments], env=variables, timeout=120, **options
    )


def test_an_ascii_terminal_shows_names_escaped(tmp_path):
    for name in ("a", "é猫"):
        (tmp_path / name).mkdir()
        for number in range(2):
            Image.new("RGB", (8 + number, 8)).save(tmp_path / name / f"{number}.png")
    done = command("data", "check", "classification", "--data", ".", cwd=tmp_path, capture_output=True)
    assert done.returncode == 0 and rb"\xe9\u732b" in done.stdout, done


@pytest.mark.parametrize(("arguments", "status"), [(["recipes"], 0), (["recipes", "none"], 2)])
def test_a_closed_pipe_changes_no_exit_status(arguments, status):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        assert command(*arguments, stdout=pipe, stderr=pipe).returncode == status
