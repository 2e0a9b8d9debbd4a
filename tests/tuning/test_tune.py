"""`tune`, `precision="auto"` and the line about a run's time. No test depends on which way is faster here."""

import os
import re
import shlex
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import yaml

from polytrain import Device, PolytrainError, Trainer, backends, losses, nn, optim, tune
from polytrain.tuning import search, trial
from polytrain.tuning.trial import Trial
from tests.support.models import assert_identical
from tests.support.processes import in_fresh_interpreter

DATA = np.linspace(-1, 1, 64, dtype=np.float32).reshape(-1, 1), np.ones((64, 1), np.float32)


def small(**options):
    return Trainer(nn.Linear(1, 1), loss=losses.MSE(), optimizer=optim.SGD(0.01), **options)


@pytest.mark.parametrize(("steps", "chosen"), [(100, {}), (100_000, {"compile": True})])
def test_the_choice_counts_the_start_and_passes_over_a_wrong_loss(monkeypatch, steps, chosen):
    def timed(folder, options, timeout):
        step = 0.1 * (0.5 if "compile" in options else 1) * (0.1 if "precision" in options else 1)
        step *= 0.99 if "threads" in options else 1
        changes = [{"compile": True}, {"precision": "bf16"}, {"threads": 1}]
        return Trial(
            options,
            step,
            60 * ("compile" in options),
            None,
            [3.0 if "precision" in options else 2.0],
            None,
            changes,
        )

    monkeypatch.setattr(
        trial, "TrialProcess", lambda *arguments: SimpleNamespace(trial=timed(*arguments), close=lambda: None)
    )
    name = backends.choose(None)
    found = search.search(small, {"backend": name}, steps, 100, progress=False)
    assert found.options == {"backend": name, **chosen}
    assert "Its loss is 3, and the plain step's is 2." in str(found)


def test_a_machine_that_slows_down_does_not_mislead_the_choice(monkeypatch):
    running = []

    class Drifting:
        """The machine takes half as long again with each trial, and one thread saves a fifth."""

        def __init__(self, folder, options, timeout):
            running.append(True)
            self.number, self.cost = len(running) - 1, 0.8 if "threads" in options else 1.0
            self.trial = Trial(
                options, self.time_again(0), 0, None, [1.0], None, [{"threads": 1}], may_stay=True
            )

        def time_again(self, timeout):
            return self.cost * 1.5 ** len(running)

        def close(self):
            running[self.number] = False

    monkeypatch.setattr(trial, "TrialProcess", Drifting)
    found = search.search(small, {"backend": backends.choose(None)}, 100, 100, progress=False)
    assert found.options["threads"] == 1 and running == [False, False]
    assert found.trials[1].step_seconds / found.trials[0].step_seconds == pytest.approx(0.8)


@pytest.mark.slow
def test_a_torch_model_is_timed_on_both_backends_beside_a_crash(both_backends, torch):
    def make(**options):
        if options.get("compile"):
            os.abort()
        model = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Linear(8, 1))
        return Trainer(model, loss=torch.nn.MSELoss(), optimizer=optim.SGD(0.01), **options)

    found = tune(make, DATA, batch_size=8, precision="fp32", device=Device(threads=1), progress=False)
    plain = [way for way in found.trials if list(way.options) == ["backend"]]
    assert [way.problem for way in plain] == [None, None]
    np.testing.assert_allclose(plain[0].losses, plain[1].losses, rtol=1e-4)
    assert ["crashed" in way.problem for way in found.trials if way.options.get("compile")] == [True, True]
    assert make(**found.options).fit(DATA, steps=2).step == 2


def test_a_trial_that_hangs_is_ended(tmp_path):
    (tmp_path / "job").write_bytes(pytest.importorskip("cloudpickle").dumps(lambda options: time.sleep(600)))
    with closing(trial.TrialProcess(tmp_path, {}, 1)) as runner:
        assert "had not finished" in runner.trial.problem


def test_a_generator_is_refused():
    with pytest.raises(PolytrainError, match="cannot copy the model or the data"):
        tune(small, (DATA for _ in range(3)))
    with pytest.raises(PolytrainError, match="takes a function"):
        tune(small(), DATA)


PLAIN = {"precision": "fp32", "compile": False, "threads": 1, "channels_last": False, "progress": False}


@pytest.mark.slow
def test_a_loader_that_shuffles_gives_each_trial_the_same_batches(both_backends, torch):
    def make(**options):
        return Trainer(torch.nn.Linear(1, 1), loss=torch.nn.MSELoss(), optimizer=optim.SGD(0.01), **options)

    rows = torch.utils.data.TensorDataset(*(torch.tensor(DATA[0] * scale) for scale in (1, 9)))
    first, second = tune(make, torch.utils.data.DataLoader(rows, 4, shuffle=True), **PLAIN).trials
    np.testing.assert_allclose(first.losses, second.losses, rtol=1e-4)


@pytest.mark.slow
def test_data_that_cannot_be_copied_is_made_by_a_function():
    tf = pytest.importorskip("tensorflow")

    def batches():
        import tensorflow

        return tensorflow.data.Dataset.from_tensor_slices(DATA).batch(8)

    with pytest.raises(PolytrainError, match="a function that makes it"):
        tune(small, tf.data.Dataset.from_tensor_slices(DATA).batch(8))
    assert len(tune(small, batches, backend="tf", **PLAIN).trials[0].losses) == 4


def test_what_a_partial_holds_is_not_varied(monkeypatch):
    def timed(folder, options, timeout):
        changes = [{"precision": "bf16"}, {"threads": 1}, {"channels_last": True}]
        way = Trial(options, 0.5 ** len(options), 0, None, [1.0], None, changes)
        return SimpleNamespace(trial=way, close=lambda: None)

    monkeypatch.setattr(trial, "TrialProcess", timed)
    held = {"backend": backends.choose(None), "precision": "fp32", "device": Device("cpu", threads=2)}
    found = tune(partial(small, **held), DATA, progress=False)
    assert found.options == held | {"device": Device("cpu", threads=2, channels_last=True)}


def test_a_function_that_drops_its_keywords_is_noticed(tmp_path):
    with pytest.raises(PolytrainError, match="The Trainer has precision=fp32"):
        trial._measure(
            lambda options: trial.TrialJob(small(), DATA, {}), {"precision": "bf16"}, tmp_path / "weights"
        )


def test_the_file_keeps_the_keys_that_were_tuned_with(cli, monkeypatch):
    found = mock.MagicMock(options={"backend": backends.choose(None), "threads": 1})
    monkeypatch.setattr("polytrain.cli.tuning.search", lambda *arguments, **options: found)
    Path("mine.yaml").write_text("lr: 0.5\nmodel: {width: 4}\n")
    cli("tune", "digits", "--config", "mine.yaml", "--out", "fast.yaml", "epochs=3")
    expected = {"lr": 0.5, "model": {"width": 4}, "epochs": 3} | found.options
    assert yaml.safe_load(Path("fast.yaml").read_text()) == expected


@pytest.mark.slow
def test_train_takes_the_choice_and_a_resume_keeps_it(cli, torch):
    Path("mine.yaml").write_text("lr: 0.1\n")
    assert "did not write it" in cli("tune", "digits", "--out", "mine.yaml", status=2).err
    last = cli("tune", "digits", "--backend", "torch", "compile=false", "--out", "fast.yaml").out.splitlines()[
        -1
    ]
    assert "compile=false" in last
    cli("train", "digits", "steps=2", "--out", "flags", *shlex.split(last.partition(":")[2]))
    cli("train", "digits", "steps=2", "--out", "file", "--config", "fast.yaml")
    assert Path("flags/config.yaml").read_text() == Path("file/config.yaml").read_text()
    cli("train", "digits", "steps=2", "--out", "run", "threads=1", "compile=false")
    cli("train", "digits", "steps=4", "--out", "run", "--resume")
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (stored["threads"], stored["compile"]) == (1, False)


@pytest.mark.parametrize(
    ("has_it", "width", "name"), [(True, 1024, "bf16"), (True, 8, "fp32"), (False, 1024, "fp32")]
)
def test_auto_is_bf16_only_where_it_pays(backend, monkeypatch, has_it, width, name):
    adapter = backends.adapters()[backend]
    assert adapter.bf16_pays(Device("cpu"), None) in (True, False)
    monkeypatch.setattr(adapter, "bf16_pays", lambda device, model: has_it)
    assert Trainer(nn.Linear(width, width), backend=backend, precision="auto").program.precision.name == name


def test_a_run_records_what_auto_became(cli):
    cli("train", "digits", "precision=auto", "steps=1", "data.synthetic=8", "--out", "run")
    assert yaml.safe_load(Path("run/config.yaml").read_text())["precision"] == "fp32"


def test_the_last_line_finds_a_slow_loader(backend, capsys, monkeypatch):
    class Slow:
        def __iter__(self):
            for _ in range(4):
                time.sleep(0.1)
                yield DATA

    monkeypatch.setattr("polytrain.trackers.progress._FEWEST_SECONDS_TO_ADVISE", 0)
    monkeypatch.setattr("polytrain.trackers.progress._MOST_WAITING", 0.01)
    small(backend=backend).fit(Slow(), epochs=1, val=DATA)
    line = capsys.readouterr().err.splitlines()[-1]
    shares = [int(share) for share in re.findall(r"(\d+)%", line)]
    assert len(shares) == 4 and sum(shares) == pytest.approx(100, abs=2) and "The loader is the limit" in line


def _compiled_run():
    trainer = small(backend="tf", compile=True, progress=False)
    trainer.fit(DATA, steps=2)
    return trainer.weights()


@pytest.mark.slow
def test_xla_keeps_what_it_compiled_for_the_next_run(private_cache, tmp_path, monkeypatch):
    pytest.importorskip("tensorflow")
    monkeypatch.delenv("TF_XLA_FLAGS")
    first = in_fresh_interpreter(_compiled_run)
    kept = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.pb")}
    assert_identical(in_fresh_interpreter(_compiled_run), first)
    assert kept and kept == {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.pb")}
