"""What becomes of a run whose folder is tampered with."""

import shutil

import pytest

from polytrain import PolytrainError
from polytrain.errors import PolytrainWarning
from polytrain.storage import writing
from tests.support.models import At, assert_identical, make, read_log, read_summary, rows, saved_steps


def fit(out, *chosen, steps=6):
    make(None, out=out, hooks=chosen).fit(rows(), steps=steps, log_every=1, checkpoint_every=None)


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(writing, "RETRY_SECONDS", (0,))


@pytest.mark.filterwarnings("ignore:.*curves.png is not as polytrain wrote it")
@pytest.mark.parametrize("fate", ["deleted", "replaced"])
def test_a_run_that_has_lost_its_folder_fails_and_writes_nothing_in_that_place(tmp_path, fate):
    run, other = tmp_path / "run", tmp_path / "other"
    fit(other, steps=1)

    def take(state):
        shutil.rmtree(run)
        if fate == "replaced":
            other.rename(run)

    with (
        pytest.warns(PolytrainWarning, match="kept in memory"),
        pytest.raises(PolytrainError, match="was moved"),
    ):
        fit(run, At(3, take))
    if fate == "replaced":
        assert (saved_steps(run), len(read_log(run)), read_summary(run)["step"]) == ([1], 1, 1)
    else:
        assert not run.exists()


@pytest.mark.filterwarnings("ignore:.*kept in memory")
def test_the_trainer_can_still_save_a_run_that_has_lost_its_folder(tmp_path):
    trainer = make(None, out=tmp_path / "run", hooks=[At(3, lambda state: shutil.rmtree(state.out))])
    with pytest.raises(PolytrainError, match="still holds the trained weights"):
        trainer.fit(rows(), steps=6, log_every=1, checkpoint_every=None)
    trainer.out = str(new := tmp_path / "new")
    trainer.fit(rows(), steps=6, log_every=1)
    assert ([line["step"] for line in read_log(new)], saved_steps(new)) == ([1, 2, 3, 4, 5, 6], [6])
    (unbroken := make(None)).fit(rows(), steps=6)
    assert_identical(trainer.weights(), unbroken.weights())


def test_a_folder_that_is_moved_back_loses_no_line(tmp_path):
    run, away = tmp_path / "run", tmp_path / "away"
    with pytest.warns(PolytrainWarning, match="was moved"):
        fit(run, At(2, lambda state: run.rename(away)), At(4, lambda state: away.rename(run)))
    assert ([line["step"] for line in read_log(run)], saved_steps(run)) == ([1, 2, 3, 4, 5, 6], [6])


def test_a_deleted_lock_is_taken_again(tmp_path):
    def intrude(state):
        with pytest.raises(PolytrainError, match="Another run is writing"):
            fit(tmp_path)

    fit(tmp_path, At(2, lambda state: (tmp_path / ".lock").unlink()), At(4, intrude))
    assert saved_steps(tmp_path) == [6]
