"""The start of a run on a million images in 10,000 classes, beside a tenth of them."""

import io
import os
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image

from benchmarks.timing import Comparison
from polytrain.data import ClassFolders
from polytrain.data.io.cache import FileCache
from polytrain.data.listing import duplicates
from polytrain.families.assembly import Training
from polytrain.families.loading import load_recipe
from tests.support.processes import in_new_process
from tests.support.recipes import flags

pytestmark = pytest.mark.timeout(3600)

IMAGES, CLASSES = 1_000_000, 10_000
_TRAIN = """import sys, polytrain.cli
assert not polytrain.cli.main(sys.argv[1:])
print(open("/proc/self/status").read())"""


def _write(root, images, classes):
    """No two are alike, and one in twenty validates."""
    Image.new("RGB", (8, 8)).save(blank := io.BytesIO(), "BMP")
    header, rng = blank.getvalue()[: -8 * 8 * 3], np.random.default_rng(0)
    for label in range(classes):
        for split, count in ("train", images // classes * 19 // 20), ("val", images // classes // 20):
            (folder := root / split / str(label)).mkdir(parents=True)
            for number in range(count):
                (folder / f"{number}.bmp").write_bytes(header + rng.bytes(8 * 8 * 3))
    return root


@pytest.fixture(scope="module")
def folders(request, tmp_path_factory):
    if not request.config.getoption("--benchmark", default=False):
        pytest.skip("benchmarks run only with --benchmark")
    root = tmp_path_factory.mktemp("images")
    yield [_write(root / str(share), IMAGES // share, CLASSES // share) for share in (1, 10)]
    shutil.rmtree(root)


def _start(root, cache):
    """All that `polytrain train` does before it loads a framework."""
    os.environ["XDG_CACHE_HOME"] = str(cache)
    start = time.perf_counter()
    training = Training(recipe := load_recipe("classification", {"data": {"root": str(root)}}))
    recipe.data.kept_split.file_report()
    recipe.data.kept_split.record(training.plan.length)
    return [time.perf_counter() - start]


def test_start_up(record, folders, tmp_path):
    whole, tenth, again = (in_new_process(_start, folder, tmp_path) for folder in (*folders, folders[1]))
    record("Start on a million images", "a tenth of them", Comparison.of(whole, tenth), 11)
    record("Second start on 100,000 images", "the first", Comparison.of(again, tenth))


def test_peak_memory_of_the_command(record, folders, tmp_path):
    """With torch, and a tiny network that takes one step and scores one batch."""
    keys = [*flags("classification"), "steps=1", "eval.max_batches=1", "--backend", "torch"]
    command = [
        sys.executable,
        "-c",
        _TRAIN,
        "train",
        "classification",
        "--data",
        folders[0],
        "--out",
        tmp_path / "run",
    ]
    said = subprocess.check_output(
        [*command, *keys], env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, text=True
    )
    peak = int(re.search(r"VmHWM:\s+(\d+)", said)[1]) / 1024
    record("Peak memory of a run on a million images", "1 GB", Comparison.of([peak], [1024]), 1, unit="MB")


def _search(root, step):
    paths = ClassFolders(root).paths[::step]
    start = time.perf_counter()
    duplicates.joined(list(map(str, paths)), [0] * len(paths), paths, FileCache())
    return [time.perf_counter() - start]


def test_search_for_duplicates(record, folders):
    whole, tenth = (in_new_process(_search, folders[1], step) for step in (1, 10))
    record("Search for duplicates in 95,000 images", "a tenth of them", Comparison.of(whole, tenth))
