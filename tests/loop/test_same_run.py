"""A resume or a second fit goes on with its own run, and loses nothing that the run has."""

import shutil
import threading
from collections import namedtuple

import pytest

from polytrain import Hook, PolytrainError, hooks, optim
from polytrain.errors import RunFailed
from polytrain.storage import writing
from tests.support.models import At, Noisy, assert_identical, make, read_summary, rows, saved_steps


def fit(out, *chosen, data=None, optimizer=None, **options):
    trainer = make(None, out=out, hooks=chosen, optimizer=optimizer or optim.SGD(0.1))
    trainer.fit(data or rows(8), **{"val": rows(8, 1), "epochs": 3, "resume": True} | options)
    return trainer


def files(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


class Scores(Hook):
    """The best is at step 2."""

    def after_eval(self, state, metrics):
        state.log({"val/reward": -abs(state.step - 2), "val/cost": abs(state.step - 3)})


@pytest.mark.parametrize("form", [tuple, lambda pair: Noisy(*pair)], ids=["arrays", "data set"])
def test_other_data_of_the_same_length_is_refused(tmp_path, form):
    same = {"data": form(rows(8)), "val": form(rows(8, 1))}
    fit(tmp_path, **same)
    before = files(tmp_path)
    for part, name in (("data", "training"), ("val", "val")):
        with pytest.raises(PolytrainError, match=f"the {name} data is not what"):
            fit(tmp_path, epochs=4, **same | {part: form(rows(8, 2))})
    assert files(tmp_path) == before
    result = make(None, out=tmp_path).fit(same["data"], val={"new": rows(8, 2)}, epochs=3, resume=True)
    assert result.metrics["new/loss"] == fit(tmp_path, **same).evaluate(rows(8, 2))["loss"]


def test_recipe_without_files_resumes_with_other_augmentation_but_not_other_samples(cli, tmp_path, monkeypatch):
    from polytrain.families.classification.digits import Digits

    cli("train", "digits", "steps=1", "eval.max_batches=1", "pictures.count=0", "--out", "run")
    before = files(tmp_path / "run")
    assert "No step was left" in cli("train", "digits", "steps=1", "lr=0.5", "--out", "run", "--resume").out
    assert files(tmp_path / "run") == before
    dataset = Digits.dataset

    def turned_round(self, split):
        samples = dataset(self, split)
        samples.reverse()
        return samples

    monkeypatch.setattr(Digits, "dataset", turned_round)
    assert "training data is not" in cli("train", "digits", "steps=2", "--out", "run", "--resume", status=2).err


def test_resume_that_takes_no_step_changes_no_file(tmp_path):
    class Broken(Hook):
        def after_sync(self, state):
            raise ZeroDivisionError

    trainer = fit(tmp_path, hooks.StopAtTarget("val/loss", 0))
    before, other = files(tmp_path), optim.SGD(0.5)
    fit(tmp_path, optimizer=other, epochs=2)
    fit(tmp_path, hooks.StopAtTarget("val/loss", 99), optimizer=other, epochs=9)
    fit(tmp_path, epochs=2, resume=tmp_path / "checkpoints/step-00000002")
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, Broken(), optimizer=other, epochs=9)
    trainer.fit(rows(8), val=rows(8, 1), epochs=1)
    assert files(tmp_path) == before
    fit(tmp_path, optimizer=other, epochs=4)
    assert "0.5" in (tmp_path / "config.yaml").read_text() and read_summary(tmp_path)["step"] == 4


def test_summary_is_true_at_any_moment_of_a_kill_and_a_resume_closes_it(tmp_path):
    run = tmp_path / "run"

    class Killed(Hook):
        def close(self):
            shutil.copytree(run, tmp_path / "at the end")

    fit(run, Killed(), At(3, lambda state: shutil.copy(run / "summary.json", tmp_path)))
    assert (read_summary(tmp_path)["status"], read_summary(tmp_path)["step"]) == ("unfinished", 2)
    assert read_summary(tmp_path / "at the end")["status"] == "unfinished"
    fit(tmp_path / "at the end")
    assert read_summary(tmp_path / "at the end") == read_summary(run)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"keep": None}, None, [1, 2, 3, 4, 5, 6, 7, 8]),
        ({"keep": None}, {"keep": 1}, [1, 2, 3, 4, 8]),
        ({"keep": 4}, None, [5, 6, 7, 8]),
        ({"keep": 4}, {"best": "val/cost"}, [3, 5, 6, 7, 8]),
        ({"keep": 4}, {"keep": 1}, [8]),
        ({"keep_every": 3}, None, [3, 6, 7, 8]),
        ({"best": "val/reward"}, None, [2, 7, 8]),
        ({"best": "val/reward"}, {"best": "val/cost"}, [2, 3, 7, 8]),
    ],
)
@pytest.mark.parametrize("resumes", [True, False])
def test_what_a_run_was_told_to_keep_stays_kept(tmp_path, resumes, first, second, expected):
    trainer = fit(tmp_path, Scores(), hooks.Checkpoints(**first), epochs=4)
    later = [Scores(), *([] if second is None else [hooks.Checkpoints(**second)])]
    if resumes:
        fit(tmp_path, *later, epochs=8)
    else:
        trainer.hooks = later
        trainer.fit(rows(8), val=rows(8, 1), epochs=8)
    assert saved_steps(tmp_path) == expected
    assert read_summary(tmp_path).get("best_step") == {"val/reward": 2, "val/cost": 3}.get(
        (first | (second or {})).get("best")
    )


def test_second_fit_on_other_validation_data_has_its_own_best(tmp_path):
    trainer = fit(tmp_path, hooks.Checkpoints(keep=1, best="val/loss"), val=rows(8))
    x, y = rows(8)
    trainer.fit((x, y), val=(x, (y + 1) % 3), epochs=6)
    assert (read_summary(tmp_path)["best_step"], saved_steps(tmp_path)) == (4, [3, 4, 6])


def test_run_that_did_not_record_what_it_keeps_loses_no_checkpoint(tmp_path, monkeypatch):
    recorded = hooks.Checkpoints.state_dict
    with monkeypatch.context() as patch:
        patch.setattr(hooks.Checkpoints, "state_dict", lambda self: recorded(self) | {"options": None})
        fit(tmp_path, hooks.Checkpoints(keep=None))
    fit(tmp_path, epochs=6)
    assert saved_steps(tmp_path) == [1, 2, 3, 5, 6]


def test_early_stopping_keeps_its_best_checkpoint(tmp_path):
    def stopped(name, *chosen):
        stop = hooks.EarlyStopping("val/reward", patience=4)
        return fit(tmp_path / name, Scores(), stop, *chosen, epochs=9, checkpoint_every=None)

    (trainer := stopped("alone")).load(tmp_path / "alone", best=True)
    assert_identical(trainer.weights(), fit(tmp_path / "short", epochs=2).weights())
    stopped("beside", hooks.Checkpoints(keep=1, best="val/cost"))
    assert saved_steps(tmp_path / "beside") == [2, 3, 6]


@pytest.mark.parametrize("resume", [False, True])
def test_trainer_leaves_alone_a_run_that_has_replaced_its_own(tmp_path, resume):
    first = fit(tmp_path)
    fit(tmp_path, resume=False, overwrite=True)
    before = files(tmp_path)
    with pytest.raises(PolytrainError, match="holds another run"):
        first.fit(rows(8), epochs=9, resume=resume)
    assert files(tmp_path) == before
    assert first.fit(rows(8), epochs=4, overwrite=True).step == 4 and saved_steps(tmp_path) == [4]


def test_trainer_must_resume_a_run_that_another_has_trained_further(tmp_path):
    first = fit(tmp_path / "a")
    fit(tmp_path / "a", epochs=6)
    with pytest.raises(PolytrainError, match="trained further"):
        first.fit(rows(8), epochs=9)
    first.fit(rows(8), epochs=7, resume=True)
    assert first.fit(rows(8), epochs=8).step == 8
    first.out = fit(tmp_path / "b").out
    with pytest.raises(PolytrainError, match="holds another run"):
        first.fit(rows(8), epochs=9)


@pytest.mark.parametrize("from_step", [0, 1])
def test_state_that_cannot_be_stored_is_refused_at_once(tmp_path, from_step):
    class Holder(Hook):
        step = 0

        def after_step(self, state, report):
            self.step = state.step

        def state_dict(self):
            return {"seen": object() if self.step >= from_step else None}

    with pytest.raises(PolytrainError, match="hooks/Holder/seen is of type object"):
        fit(tmp_path, holder := Holder(), epochs=50, checkpoint_every=None)
    assert holder.step == from_step


@pytest.mark.parametrize(("is_made_in_a_step", "step"), [(False, 0), (True, 2)])
def test_optimizer_that_cannot_be_stored_is_refused_long_before_its_save(
    torch, tmp_path, is_made_in_a_step, step
):
    class Holder(torch.optim.SGD):
        def state_dict(self):
            return super().state_dict() | (
                {"lock": threading.Lock()} if self.state or not is_made_in_a_step else {}
            )

    model = torch.nn.Linear(6, 3)
    trainer = make("torch", model, optimizer=Holder(model.parameters(), 0.1, momentum=0.9), out=tmp_path)
    with pytest.raises(PolytrainError, match="lock"):
        trainer.fit(rows(), steps=50, log_every=2, checkpoint_every=None)
    assert read_summary(tmp_path)["step"] == step


@pytest.mark.parametrize("fault", ["lost disk", "full disk"])
def test_folder_that_can_take_no_checkpoint_is_refused_before_training(tmp_path, monkeypatch, fault):
    if fault == "lost disk":
        fit(tmp_path, epochs=1)
        shutil.rmtree(tmp_path / "checkpoints")
        (tmp_path / "checkpoints").symlink_to(tmp_path / "unmounted/checkpoints")
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "total free")(10**9, 9))
    with pytest.raises(PolytrainError, match="choose another folder"):
        fit(tmp_path, At(1, lambda state: pytest.fail("it trained")))


def test_log_that_could_never_be_written_fails_the_run_once_it_is_saved(tmp_path, monkeypatch):
    def refuse(path, content):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(writing, "append", refuse)
    with pytest.warns(match="kept in memory"), pytest.raises(RunFailed, match=r"metrics\.jsonl"):
        fit(tmp_path)
    assert (read_summary(tmp_path)["status"], saved_steps(tmp_path)) == ("failed", [2, 3])


def test_iterator_that_find_lr_has_begun_is_not_taken_for_a_whole_epoch():
    batches, trainer = iter([rows(8)] * 30), make(None)
    with pytest.warns(match="find_lr takes"):
        trainer.find_lr(batches, steps=20)
    with pytest.raises(PolytrainError, match="find_lr has taken"):
        trainer.fit(batches, epochs=1)
