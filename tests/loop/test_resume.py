"""A run that was stopped goes on as if nothing had happened."""

import os
import random
import signal
import time
from functools import cache

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from polytrain import Hook, PolytrainError, hooks, nn, ops, optim
from polytrain.data import Loader
from polytrain.errors import PolytrainWarning
from tests.support.models import (
    At,
    Noisy,
    Reports,
    Slope,
    assert_close,
    assert_identical,
    changing_lr,
    make,
    mlp,
    read_log,
    read_summary,
    rows,
    saved_steps,
)
from tests.support.places import start_python
from tests.support.processes import CONTEXT, in_new_process
from tests.support.runs import hard_run


@cache
def unbroken(backend, **options):
    return in_new_process(hard_run, backend, **options)


@settings(max_examples=1)
@given(step=st.integers(1, 11), by_signal=st.booleans())
@example(step=3, by_signal=True).via("before an epoch's last batch")
@example(step=4, by_signal=True).via("just after validation")
@example(step=5, by_signal=False).via("mid-epoch")
@pytest.mark.slow
def test_stop_at_any_step_and_resume_in_a_new_process_is_bit_identical(
    backend, tmp_path_factory, step, by_signal
):
    out = tmp_path_factory.mktemp("run")
    in_new_process(hard_run, backend, out, **{"signal_at" if by_signal else "steps": step})
    assert saved_steps(out)[-1] == step
    tensors, result = in_new_process(hard_run, backend, out)
    expected, whole = unbroken(backend)
    assert result.step == 12
    assert_identical(tensors, expected)
    if by_signal:
        assert read_log(out) == result.history == whole.history


def test_run_goes_on_under_the_other_backend_and_back(both_backends, tmp_path):
    options = {"precision": "fp64", "dropout": 0.0, "checkpoint_every": None}
    for backend, steps in (("torch", 37), ("tf", 70), ("torch", 100)):
        tensors, _ = hard_run(backend, tmp_path, steps=steps, **options)
    assert_close(tensors, hard_run("torch", steps=100, **options)[0], 1e-9)


def _run_until_killed(backend, out, entered, stepped):
    class Announce(Hook):
        def after_step(self, state, report):
            stepped.release()

    entered.release()
    hard_run(backend, out, steps=10**6, checkpoint_every=1, extra=[Announce(), hooks.Checkpoints(keep=1)])


@pytest.mark.slow
def test_run_survives_sigkill_at_random_moments(backend, tmp_path):
    """POLYTRAIN_KILLS=100 runs the long version."""
    rng, in_a_save = random.Random(0), 0
    kills = int(os.environ.get("POLYTRAIN_KILLS", 4))
    for kill in range(kills):
        entered, stepped = CONTEXT.Semaphore(0), CONTEXT.Semaphore(0)
        process = CONTEXT.Process(target=_run_until_killed, args=(backend, tmp_path, entered, stepped))
        process.start()
        # Every fourth kill falls while the run is still being opened.
        assert (entered if kill % 4 == 3 else stepped).acquire(timeout=120)
        time.sleep(rng.uniform(0, 0.3))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        in_a_save += any((tmp_path / "checkpoints").glob(".partial-*"))
    end = saved_steps(tmp_path)[-1] + 5
    print(f"{kills} kills, {in_a_save} of them left a save half done; the run ends at step {end}")
    tensors, _ = in_new_process(hard_run, backend, tmp_path, steps=end)
    expected, whole = in_new_process(hard_run, backend, steps=end)
    assert_identical(tensors, expected)
    assert read_log(tmp_path) == whole.history
    assert not any((tmp_path / "checkpoints").glob(".partial-*"))


@pytest.mark.parametrize("workers", [0, 2])
def test_resume_reads_the_next_samples_and_replays_none(tmp_path, workers):
    class Watched(Noisy):
        def sample(self, index, rng):
            read.append(index)
            return super().sample(index, rng)

    def batches(out, steps):
        trainer, seen = make(None, out=out), []
        take_step = trainer.strategy.train_step
        trainer.strategy.train_step = lambda batch, *rest: (
            seen.append(batch.shards[0][0].inputs),
            take_step(batch, *rest),
        )
        trainer.fit(Loader(Watched(*rows(400)), workers=workers), steps=steps, batch_size=4, resume=bool(out))
        return seen

    read = []
    before = batches(tmp_path, 90)
    read.clear()
    after = batches(tmp_path, 92)
    assert len(read) <= 4 * 9
    np.testing.assert_array_equal(before + after, batches(None, 92))


@pytest.mark.parametrize("trigger", [5, "1ep", "0s"])
def test_applied_lr_follows_the_schedule_whichever_trigger_saved(backend, tmp_path, trigger):
    weights = {0: 0.0}

    class Watch(Hook):
        def after_step(self, state, report):
            weights[state.step] = state.trainer.weights()["w"]

    def fit(*extra):
        options = {
            "loss": lambda y, _: ops.mean(y),
            "optimizer": optim.SGD(changing_lr(1.0, 12)),
            "metrics": {},
        }
        trainer = make(backend, Slope(), out=tmp_path, precision="fp64", hooks=[Watch(), *extra], **options)
        trainer.fit((np.ones(12), np.ones(12)), epochs=3, batch_size=3, checkpoint_every=trigger, resume=True)

    with pytest.raises(ZeroDivisionError):
        fit(At(7, lambda state: 1 / 0))
    assert read_summary(tmp_path)["status"] == "failed"
    assert saved_steps(tmp_path)[-1] == {5: 5, "1ep": 4, "0s": 6}[trigger]
    fit()
    np.testing.assert_allclose(
        -np.diff(list(weights.values())), [changing_lr(1.0, 12)(step) for step in range(12)], atol=1e-14
    )


@pytest.mark.parametrize(
    ("trainer", "fit", "message"),
    [
        ({"seed": 1}, {}, "seed was 0, and is now 1"),
        ({}, {"batch_size": 4}, "batch_size was 8, and is now 4"),
        ({}, {"data": rows(41)}, "data length was 40, and is now 41"),
        ({"optimizer": optim.Adam()}, {}, "optimizer was SGD, and is now Adam"),
        ({"model": nn.Sequential(*mlp(), nn.Linear(3, 3))}, {}, "model has changed, at 3.weight"),
        ({}, {"resume": False}, "already holds a run"),
    ],
)
def test_changed_run_is_refused_by_name_and_nothing_is_touched(tmp_path, trainer, fit, message):
    make(None, out=tmp_path).fit(rows(), steps=2, batch_size=8)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(PolytrainError, match=message):
        make(None, out=tmp_path, **trainer).fit(
            **{"data": rows(), "steps": 4, "batch_size": 8, "resume": True} | fit
        )
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_resuming_a_finished_run_changes_nothing_and_more_epochs_go_on(tmp_path):
    first, again, longer = (
        make(None, out=tmp_path).fit(rows(), val=rows(), epochs=n, resume=True) for n in (2, 2, 3)
    )
    assert again == first
    assert [line["step"] for line in read_log(tmp_path)] == [2, 4, 6] and longer.history[:2] == first.history


def test_resume_from_an_earlier_checkpoint_keeps_the_later_ones_aside(tmp_path):
    def fit(out, **options):
        trainer = make(None, out=out)
        trainer.fit(rows(), val=rows(), epochs=3, **options)
        return trainer.weights()

    expected, earlier = fit(tmp_path / "a"), tmp_path / "a/checkpoints/step-00000004"
    assert_identical(fit(tmp_path / "b", resume=earlier), expected)
    assert_identical(fit(None, resume=earlier), expected)
    with pytest.warns(PolytrainWarning, match="step 6 is moved"):
        assert_identical(fit(tmp_path / "a", resume=earlier), expected)
    assert (tmp_path / "a/checkpoints/step-00000006.set-aside-1/manifest.json").exists()
    assert [line["step"] for line in read_log(tmp_path / "a")] == [2, 4, 6]


def test_own_loader_resumes_mid_epoch(backend, torch, tmp_path):
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*map(torch.tensor, rows())), 4)
    whole, reports = Reports(), Reports()
    make(backend, accumulate=2, hooks=[whole]).fit(loader, steps=12)
    for steps in (3, 7, 12):
        make(backend, accumulate=2, out=tmp_path, hooks=[reports]).fit(loader, steps=steps, resume=True)
    assert reports.seen == whole.seen


@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"resume": True}])
def test_users_own_files_under_a_runs_names_are_never_replaced(tmp_path, options):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/cat.jpg").write_text("mine")
    with pytest.raises(PolytrainError, match="holds no run, but has a pictures"):
        make(None, out=tmp_path).fit(rows(), steps=1, **options)
    assert (tmp_path / "pictures/cat.jpg").read_text() == "mine"


def test_two_runs_cannot_write_to_one_folder(tmp_path):
    def intrude(state):
        for options in ({"resume": True}, {"overwrite": True}):
            with pytest.raises(PolytrainError, match="Another run is writing"):
                make(None, out=tmp_path).fit(rows(), steps=9, **options)

    assert make(None, out=tmp_path, hooks=[At(3, intrude)]).fit(rows(), steps=4).step == 4
    assert saved_steps(tmp_path) == [2, 4]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_signal_saves_and_says_how_to_go_on(tmp_path, capsys, number):
    before = signal.getsignal(number)
    with pytest.raises(SystemExit) as stop:
        make(None, out=tmp_path, hooks=[At(3, lambda state: signal.raise_signal(number))]).fit(rows(), epochs=9)
    assert (stop.value.code, saved_steps(tmp_path)[-1], read_summary(tmp_path)["status"]) == (
        128 + number,
        3,
        "interrupted",
    )
    assert "To go on, call fit(..., resume=True)." in capsys.readouterr().err
    assert signal.getsignal(number) is before


@pytest.mark.processes
def test_second_ctrl_c_exits_at_once(tmp_path):
    code = (
        "import sys, time; from tests.support.models import *\n"
        "def stuck(state): print('stuck', flush=True); time.sleep(300)\n"
        "make(None, out=sys.argv[1], hooks=[At(1, stuck)]).fit(rows(), epochs=9)"
    )
    with start_python("-c", code, tmp_path) as process:
        assert process.stdout.readline() == "stuck\n"
        process.send_signal(signal.SIGINT)
        time.sleep(0.5)
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
