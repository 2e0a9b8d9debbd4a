"""Runs that the releases stored themselves. scripts/store_releases.py made them."""

import json
import shutil

import numpy as np
import pytest

from tests.migration import programs
from tests.support.places import REPOSITORY

FIXTURES = REPOSITORY / "tests/fixtures"
RUNS = sorted(path.relative_to(FIXTURES).with_suffix("").as_posix() for path in FIXTURES.glob("*/*.npz"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def copy_of(name, folder):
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
