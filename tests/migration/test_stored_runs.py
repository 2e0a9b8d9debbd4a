"""Runs that the releases stored themselves. scripts/store_releases.py made them."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from polytrain import __version__
from polytrain.migration.versions import run_versions
from polytrain.protocols import Snapshot
from polytrain.storage.paths import AnyPath
from tests.migration import programs
from tests.support.places import REPOSITORY

FIXTURES = REPOSITORY / "tests/fixtures"
RUNS = sorted(path.relative_to(FIXTURES).with_suffix("").as_posix() for path in FIXTURES.glob("*/*.npz"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def copy_of(name, folder):
    if "root: /" in (FIXTURES / name / "config.yaml").read_text():
        shutil.copytree(FIXTURES / "data", folder / "data")
    run = shutil.copytree(FIXTURES / name, folder / name.partition("/")[2])
    settings = run / "config.yaml"
    settings.write_text(settings.read_text().replace(programs.ROOT, folder.as_posix()))
    return run


def assert_as_its_release_got(name, weights):
    with np.load(FIXTURES / f"{name}.npz") as expected:
        assert weights.keys() == expected.keys()
        for key, array in expected.items():
            np.testing.assert_allclose(weights[key], array, atol=1e-6, err_msg=key)


@pytest.mark.filterwarnings("ignore:The run's recorded scores include 1 copies")
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_scores_and_goes_on_as_under_its_release(name, tmp_path, monkeypatch, torch):
    if name.endswith("keras"):
        pytest.importorskip("tensorflow")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    run = copy_of(name, tmp_path)
    is_program, stored = run.name in programs.TRAINERS, contents(run)

    scores = programs.program_scores(run.name, run) if is_program else programs.recipe_scores(run)
    expected = json.loads((FIXTURES / f"{name}.json").read_text())
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-6)
    assert contents(run).items() >= stored.items()

    if is_program:
        weights = programs.train_program(run.name, run)
    else:
        weights = programs.resume_recipe(run.name.partition("-copy")[0], run)
    assert_as_its_release_got(name, weights)
    assert json.loads((run / "environment.json").read_text())[-1]["step"] >= programs.STORED_STEPS


@pytest.mark.parametrize("name", [name for name in RUNS if name.endswith("digits")])
def test_a_stored_run_goes_on_under_the_other_backend(name, tmp_path, both_backends):
    run, settings = copy_of(name, tmp_path), ("--backend", "tf", "compile=false")
    assert_as_its_release_got(name, programs.resume_recipe("digits", run, programs.RESUMED_STEPS, *settings))


def test_a_run_tells_its_releases_even_without_its_environment(tmp_path):
    run = copy_of("0.2.0/classification-copy-of-0.1.0", tmp_path)
    assert run_versions(AnyPath.of(run)) == ["0.1.0", "0.2.0"]
    (run / "environment.json").unlink()
    assert run_versions(AnyPath.of(run)) == ["0.2.0"]


class Attributes:
    """A user's store that keeps a snapshot's four attributes, and so no manifest."""

    def __init__(self, checkpoint):
        state = json.loads((checkpoint / "state.json").read_text())
        arrays = (load_file(checkpoint / f"{part}.safetensors") for part in ("weights", "training"))
        self.saved = {state["step"]: Snapshot(state["step"], state, *arrays)}
        self.load = self.saved.get
        self.delete = self.set_aside = lambda step: str(self.saved.pop(step).step)

    def steps(self):
        return sorted(self.saved)

    def save(self, snapshot):
        self.saved[snapshot.step] = snapshot


def test_a_snapshot_without_its_manifest_goes_on_and_then_records_its_version(tmp_path, torch):
    store = Attributes(FIXTURES / "0.2.0/averaged/checkpoints/step-00000003")
    assert_as_its_release_got("0.2.0/averaged", programs.train_program("averaged", tmp_path, checkpoint=store))
    assert store.load(programs.RESUMED_STEPS).state["polytrain"] == __version__
