"""A checkpoint store of the user's own does all that the folder does."""

import copy
import io
import sqlite3
import zipfile

import numpy as np
import pytest

from examples import checkpoint_store
from examples.checkpoint_store import SQLiteStore
from polytrain import Hook, PolytrainError, hooks, optim, trackers
from polytrain.errors import PolytrainWarning
from polytrain.protocols import DamagedCheckpoint, Snapshot
from tests.distributed.engines import run_on
from tests.support.models import Reports, assert_close, assert_identical, make, read_log, rows, saved_steps
from tests.support.runs import hard_run

METHODS = ["steps", "save", "load", "delete", "set_aside"]


class InMemory(dict):
    """Is falsy while empty, keeps the very snapshots that it is given, and lists them newest first."""

    def steps(self):
        return sorted(self, reverse=True)

    def save(self, snapshot):
        self[snapshot.step] = snapshot

    def load(self, step):
        return self[step]

    def delete(self, step):
        del self[step]

    set_aside = delete


@pytest.fixture
def store(tmp_path):
    return SQLiteStore(tmp_path / "run.db")


def fit(store, epochs, *chosen, out=None, backend=None, strategy="auto", **options):
    given = {"optimizer": optim.Adam(0.01), "precision": "fp64", "strategy": strategy}
    trainer = make(backend, checkpoint=store, out=out, hooks=chosen, **given)
    trainer.fit(rows(8), val=rows(8), epochs=epochs, **options)
    return trainer


def test_example_resumes_to_the_weights_of_an_unbroken_run(tmp_path):
    train = checkpoint_store.train
    train(tmp_path / "resumed.db", 1)
    resumed = train(tmp_path / "resumed.db", 2)
    assert SQLiteStore(tmp_path / "resumed.db").steps() == [57, 114]
    assert_identical(resumed.weights(), train(tmp_path / "unbroken.db", 2).weights())


def test_signal_saves_and_the_resumed_run_has_the_whole_log_in_a_new_folder(store, tmp_path, capsys):
    assert hard_run(None, checkpoint=store, signal_at=7) == 143
    assert store.steps() == [4, 7] and "To go on, call fit" in capsys.readouterr().err
    steps = Reports()
    tensors, result = hard_run(None, tmp_path / "run", checkpoint=store, extra=[steps])
    expected, whole = hard_run(None)
    assert steps.seen[0].step == 8
    assert_identical(tensors, expected)
    assert read_log(tmp_path / "run") == result.history == whole.history
    assert (store.steps(), saved_steps(tmp_path / "run")) == ([8, 12], [])


def test_run_goes_on_under_the_other_backend(both_backends, store):
    fit(store, 2, backend="tf")
    resumed = fit(store, 4, steps := Reports(), backend="torch", resume=True)
    assert len(steps.seen) == 2
    assert_close(resumed.weights(), fit(None, 4, backend="tf").weights(), 1e-9)


def test_training_leaves_a_snapshot_in_memory_as_it_was(backend):
    fit(store := InMemory(), 1, backend=backend)
    before = copy.deepcopy(vars(store[1]))
    fit(store, 3, hooks.Checkpoints(keep=None), backend=backend, resume=True)
    np.testing.assert_equal(vars(store[1]), before)
    assert sorted(store) == [1, 2, 3]


def test_best_is_kept_across_a_resume_and_can_be_loaded():
    class Scores(Hook):
        def after_eval(self, state, metrics):
            state.log({"val/score": -abs(state.step - 2)})

    store = InMemory()
    for epochs in (3, 5):
        trainer = fit(
            store, epochs, Scores(), hooks.Checkpoints(keep=1, best="val/score", mode="max"), resume=True
        )
    assert sorted(store) == [2, 5]
    for best, epochs in ((True, 2), (False, 5)):
        trainer.load(store, best=best)
        assert_identical(trainer.weights(), fit(None, epochs).weights())
    del store[2]
    with pytest.raises(PolytrainError, match="does not hold its best checkpoint, of step 2"):
        trainer.load(store, best=True)


def test_a_trackers_own_file_keeps_its_lines_on_a_resume(store, tmp_path):
    for epochs in (2, 3):
        fit(store, epochs, trackers.JSONL(tmp_path / "metrics.jsonl"), resume=True)
    assert [line["step"] for line in read_log(tmp_path)] == [1, 2, 3]


def test_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(store):
    expected = fit(store, 3)
    store.execute("UPDATE checkpoints SET content = substr(content, 1, 500) WHERE step = 3")
    with pytest.warns(PolytrainWarning) as caught:
        assert_identical(fit(store, 3, resume=True).weights(), expected.weights())
    assert "SQLiteStore.load(3): The checkpoint is damaged" in str(caught[0].message)
    assert store.execute("SELECT old_step FROM checkpoints WHERE step IS NULL") == [3]


def test_bytes_are_a_checkpoints_folder_and_no_changed_byte_goes_unnoticed(store, tmp_path):
    expected = fit(store, 1).weights()
    zipfile.ZipFile(io.BytesIO(store.load(1).to_bytes())).extractall(tmp_path / "unpacked")
    (other := fit(None, 0)).load(tmp_path / "unpacked")
    assert_identical(other.weights(), expected)
    small = Snapshot(1, {"step": 1}, {"w": np.ones(2)}, {"m": np.zeros(1)})
    content = small.to_bytes()
    for at in range(len(content)):
        try:
            found = Snapshot.from_bytes(content[:at] + bytes([content[at] ^ 0xFF]) + content[at + 1 :])
        except DamagedCheckpoint:
            continue
        np.testing.assert_equal(vars(found), vars(small))


def test_store_that_holds_a_run_needs_resume_or_overwrite(store, tmp_path):
    trainer = fit(store, 2)
    trainer.fit(rows(8), epochs=3)
    with pytest.raises(PolytrainError, match="SQLiteStore already holds a run, up to step 3"):
        fit(store, 1)
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(PolytrainError, match="holds no run"):
        fit(store, 1, out=tmp_path, overwrite=True)
    assert store.steps() == [2, 3]
    fit(store, 1, overwrite=True)
    assert store.steps() == [1]


def test_trainer_leaves_alone_a_run_that_has_replaced_its_own_in_the_store(store):
    first = fit(store, 2)
    first.fit(rows(8), epochs=3)
    fit(store, 3, overwrite=True)
    with pytest.raises(PolytrainError, match="holds another run"):
        first.fit(rows(8), epochs=9)
    assert store.steps() == [2, 3]


def test_run_moves_from_its_folder_to_a_store_and_is_never_resumed_from_the_wrong_one(store, tmp_path):
    fit(None, 2, out=(out := tmp_path / "run"))
    with pytest.raises(PolytrainError, match="keeps its checkpoints in its own folder"):
        fit(store, 3, out=out, resume=True)
    fit(store, 3, out=out, resume=out)
    for wrong in (None, InMemory()):
        with pytest.raises(PolytrainError, match=r"class SQLiteStore|own folder"):
            fit(wrong, 4, out=out, resume=True)
    assert_identical(fit(store, 4, out=out, resume=True).weights(), fit(None, 4).weights())
    assert [line["step"] for line in read_log(out)] == [1, 2, 3, 4]
    fit(store, 1, out=out, overwrite=True)
    with pytest.raises(PolytrainError, match="class SQLiteStore, which this Trainer was not given"):
        fit(InMemory(), 2, out=out, resume=True)


@pytest.mark.parametrize("method", METHODS)
def test_missing_method_is_named(method):
    lacking = type("Lacking", (), {name: getattr(InMemory, name) for name in METHODS if name != method})
    with pytest.raises(PolytrainError, match=f"Lacking lacks {method}"):
        make(None, checkpoint=lacking())


@pytest.mark.parametrize("given", ["runs/first", InMemory])
def test_path_or_class_is_no_store(given):
    with pytest.raises(PolytrainError, match="is not a checkpoint store"):
        make(None, checkpoint=given)


def test_store_that_is_bound_to_one_thread_fails_before_training():
    connection, steps = sqlite3.connect(":memory:"), Reports()
    bound = type("Bound", (InMemory,), {"steps": lambda self: list(connection.execute("SELECT 1 WHERE 0"))})
    with pytest.raises(PolytrainError, match=r"Bound failed in steps\(\).*same thread"):
        fit(bound(), 1, steps)
    connection.close()
    assert not steps.seen


@pytest.mark.parametrize(
    ("method", "faulty", "message"),
    [
        ("save", lambda self, snapshot: 1 / 0, r"save\(\) at step 3: ZeroDivisionError"),
        ("save", lambda self, snapshot: "nowhere", "does not list that step"),
        ("load", lambda self, step: 1 / 0, r"load\(2\): ZeroDivisionError"),
        ("load", lambda self, step: b"", "gave a bytes"),
        ("load", lambda self, step: self[1], "another step"),
        ("load", lambda self, step: Snapshot(step, self[step].state, self[step].weights, {}), "KeyError"),
        ("delete", lambda self, step: None, "still lists that step"),
        ("steps", lambda self: ["1"], r"steps\(\): TypeError"),
    ],
)
def test_faulty_store_is_named_and_loses_no_checkpoint(method, faulty, message):
    fit(sound := InMemory(), 2)
    store = type("Faulty", (InMemory,), {method: faulty})(sound)
    with pytest.raises(PolytrainError, match=f"Faulty failed in .*{message}"):
        fit(store, 4, resume=True)
    assert {1, 2} <= set(store)


def _on_replicas(backend, strategy, folder):
    options, store = {"backend": backend, "strategy": strategy, "resume": True}, InMemory()
    fit(store, 2, **options)
    weights = fit(store, 4, steps := Reports(), **options).weights()
    with pytest.raises(PolytrainError, match="Full failed in save"):
        fit(type("Full", (InMemory,), {"save": lambda self, snapshot: 1 / 0})(), 4, **options)
    return sorted(store), len(steps.seen), weights


@pytest.mark.processes
def test_the_chief_alone_calls_the_store_and_its_errors_reach_every_process(tmp_path):
    results = run_on("ddp", 2, _on_replicas, tmp_path)
    assert [result[:2] for result in results] == [([3, 4], 2), ([], 2)]
    for _, _, weights in results:
        assert_close(weights, fit(None, 4).weights(), 1e-9)
