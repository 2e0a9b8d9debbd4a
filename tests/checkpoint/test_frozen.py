"""Frozen weights that a run stores once, which is format 2."""

import json
import shutil

import numpy as np
import pytest

from polytrain import PolytrainError, hooks, optim
from tests.support.models import At, assert_identical, make, rows


def tuned(backend, out, once=True, others=(), **options):
    optimizer = optim.Adam(0.01, groups=[optim.Group("0.*", frozen=True)])
    given = [*others, hooks.Checkpoints(frozen_once=once)]
    return make(backend, optimizer=optimizer, out=out, hooks=given, **options)


def frozen_files(out):
    return sorted((out / "checkpoints").glob("frozen-*"))


def manifest(out):
    return json.loads(max((out / "checkpoints").glob("step-*/manifest.json")).read_text())


def test_a_resumed_run_writes_the_file_once_and_ends_as_one_with_whole_checkpoints(backend, tmp_path):
    (whole := tuned(backend, tmp_path / "whole", once=None)).fit(rows(), epochs=4)
    assert manifest(tmp_path / "whole")["format"] == 1 and not frozen_files(tmp_path / "whole")
    out, written = tmp_path / "run", set()
    for epochs in (1, 4):
        trainer = tuned(backend, out)
        if epochs == 4:
            trainer.load({"0.bias": np.zeros(12)}, strict=False)
        trainer.fit(rows(), epochs=epochs, resume=True)
        written |= {(file.name, file.stat().st_mtime_ns) for file in frozen_files(out)}
    assert_identical(trainer.weights(), whole.weights())
    assert manifest(out)["format"] == 2 and [name for name, _ in written] == list(manifest(out)["needs"])
    (loaded := make(backend, seed=1)).load(out)
    assert_identical(loaded.weights(), whole.weights())


def test_a_frozen_weight_that_changes_is_stored_anew_and_the_old_file_goes_with_its_checkpoints(tmp_path):
    change = At(3, lambda state: state.strategy.set_weights({"0.bias": np.ones(12, np.float32)}))
    trainer = tuned("torch", tmp_path, others=[change])
    trainer.fit(rows(), epochs=2)
    assert len(frozen_files(tmp_path)) == 2
    (loaded := make("torch")).load(tmp_path / "checkpoints/step-00000002")
    assert not (loaded.weights()["0.bias"] == 1).any()
    trainer.fit(rows(), epochs=3)
    assert len(frozen_files(tmp_path)) == 1
    loaded.load(tmp_path)
    assert_identical(loaded.weights(), trainer.weights())


def test_a_copy_names_the_file_that_it_needs_and_overwrite_deletes_only_the_runs_own(tmp_path):
    out, copy = tmp_path / "run", tmp_path / "copy"
    (trainer := tuned("torch", out)).fit(rows(), epochs=1)
    shutil.copytree(out / "checkpoints/step-00000002", copy)
    (file,) = frozen_files(out)
    with pytest.raises(PolytrainError, match=f"{file.name}.*Copy that file too"):
        make("torch").load(copy)
    shutil.copy(file, copy)
    (loaded := make("torch")).load(copy)
    assert_identical(loaded.weights(), trainer.weights())
    (copy / file.name).write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(PolytrainError, match="checksum"):
        make("torch").load(copy)

    (users := file.with_name("frozen-0123456789abcdef.safetensors")).write_text("mine")
    make("torch", out=out).fit(rows(), epochs=1, overwrite=True)
    assert frozen_files(out) == [users]


def test_a_file_that_was_deleted_during_the_run_is_written_again(tmp_path):
    trainer = tuned("torch", tmp_path)
    trainer.fit(rows(), epochs=1)
    frozen_files(tmp_path)[0].unlink()
    trainer.fit(rows(), epochs=2)
    (loaded := make("torch", seed=1)).load(tmp_path)
    assert_identical(loaded.weights(), trainer.weights())


def test_it_works_on_an_object_store():
    out = "memory://frozen/run"
    for epochs in (1, 4):
        (trainer := tuned("torch", out)).fit(rows(), epochs=epochs, resume=True)
    (loaded := make("torch", seed=1)).load(f"{out}/checkpoints/step-00000008")
    assert_identical(loaded.weights(), trainer.weights())
