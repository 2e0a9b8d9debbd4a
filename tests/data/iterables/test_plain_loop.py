"""Data is read as a loop that is written by hand would read it."""

import gc
import multiprocessing
import os
import signal

import numpy as np
import pytest

from polytrain import Hook, PolytrainError
from polytrain.data import Loader, Subset
from polytrain.data.loading.source import Reading, ReplicaLayout
from polytrain.data.sources import open_source
from tests.support.models import make, rows

X, Y = rows(8)


class Calling(Hook):
    def __init__(self, function, every=1):
        self.function, self.every = function, every

    def after_step(self, state, report):
        self.function(state)


class Noting:
    def __init__(self, events):
        self.events = events

    def __iter__(self):
        for _ in range(3):
            self.events.append("read")
            yield X, Y
        self.events.append("end")


class Sized(Noting):
    length = 3

    def __len__(self):
        return self.length


def noting_trainer(backend, events, **options):
    hooks = [Calling(lambda state: events.append("step")), Calling(lambda state: events.append("epoch"), "1ep")]
    return make(backend, hooks=hooks, **options)


@pytest.mark.parametrize("kind", [Noting, Sized, lambda events: iter(Noting(events))])
def test_batch_is_read_for_its_step_and_only_then(backend, kind, tmp_path):
    trainer = noting_trainer(backend, events := [], out=tmp_path)
    loader = kind(events)
    for steps in (1, 2):
        trainer.fit(loader, steps=steps)
        assert events == ["read", "step"] * steps


@pytest.mark.parametrize("length", [None, 2, 4])
@pytest.mark.parametrize("log_every", [1, 50])
def test_epoch_ends_with_the_loader_whatever_length_it_claims(torch, length, log_every):
    loader = (Sized if length else Noting)(events := [])
    loader.length = length
    result = noting_trainer("torch", events).fit(loader, val=(X, Y), epochs=2, log_every=log_every)
    assert [event for event in events if event != "read"] == (["step"] * 3 + ["end", "epoch"]) * 2
    assert [(line["step"], line["epoch"]) for line in result.history if "val/loss" in line] == [(3, 1), (6, 2)]
    assert length or len({line["step"] for line in result.history}) == len(result.history)


def test_first_batch_is_read_again_if_a_hook_changes_the_loader_at_the_start(torch):
    class Scaled:
        factor = 0

        def __iter__(self):
            yield X * self.factor, Y

    class Starting(Hook):
        def on_start(self, state):
            loader.factor = 1

    loader = Scaled()
    found = make("torch", hooks=[Starting()]).fit(loader, epochs=1).metrics["train/loss"]
    assert found == make("torch").fit((X, Y), epochs=1, shuffle=False).metrics["train/loss"]


class Told:
    """A data set, a sampler or a transform."""

    def __init__(self, items=(), transform=None):
        self.items, self.transform, self.epochs, self.reads = items, transform, [], []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        item = self.items[index]
        self.reads.append(self.epochs[-1])
        return item


class Forwarding(Told):
    def set_epoch(self, epoch):
        super().set_epoch(epoch)
        self.items.set_epoch(epoch)


@pytest.mark.parametrize("in_loader", [False, True])
def test_set_epoch_reaches_whatever_has_it_once(torch, in_loader):
    outer = Forwarding(inner := Told(list(zip(X, Y, strict=True)), transform := Told()))
    data, told = Subset(torch.utils.data.ConcatDataset([outer]), 8), [outer, inner, transform]
    if in_loader:
        told.append(sampler := Told(range(8)))
        data = torch.utils.data.DataLoader(data, 4, sampler=sampler)
    make("torch").fit(data, epochs=3, batch_size=None if in_loader else 4)
    assert [part.epochs for part in told] == [[0, 1, 2]] * len(told)
    assert inner.reads[0 if in_loader else -24 :] == [0] * 8 + [1] * 8 + [2] * 8


class Changing:
    shift = 0

    def __init__(self):
        self.values, self.fate = np.zeros(8), None

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        if index == 5 and self.fate == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if index == 5 and self.fate == "exits":
            os._exit(3)
        return self.values[index] + self.shift, 0


def opened(data):
    return open_source(data, Reading("The data", ReplicaLayout(), 0, np.dtype(float), 4, epoch=0))


@pytest.mark.parametrize("way", ["thread", "process", "persistent"])
def test_change_at_an_epochs_end_holds_from_the_next_batch(torch, way, monkeypatch):
    def epoch(steps=2):
        found = [next(batches) for _ in range(steps)]
        assert found[-1].ends_epoch or way == "persistent"
        return {value for batch in found for value in batch.shards[0][0].inputs}

    data = Changing()
    persistent = torch.utils.data.DataLoader(data, 4, num_workers=1, persistent_workers=True)
    batches = opened(persistent if way == "persistent" else Loader(data, processes=way == "process")).batches(
        0, 0, 0
    )
    assert epoch() == epoch() == {0}
    data.values += 1
    assert epoch() == {1}
    monkeypatch.setattr(Changing, "shift", 2)
    data.values = np.ones(12)
    assert epoch(3) == {3}
    batches.close()


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_end_in_order_and_not_by_a_timeout(torch, tmp_path, monkeypatch, persistent):
    def fit():
        loader = torch.utils.data.DataLoader(
            list(zip(X, Y, strict=True)), 4, num_workers=1, persistent_workers=persistent
        )
        make("torch", out=tmp_path).fit(loader, steps=1, resume=True)
        return set(multiprocessing.active_children()) - others

    others = set(multiprocessing.active_children())
    workers = fit() | fit()  # the second takes no step
    assert bool(workers) == persistent
    # torch terminates a worker that it has waited for in vain.
    terminated = []
    monkeypatch.setattr(multiprocessing.Process, "terminate", lambda worker: terminated.append(worker))
    gc.collect()
    assert not terminated
    assert not any(worker.is_alive() for worker in workers)


@pytest.mark.parametrize(
    ("fate", "workers", "message"), [("killed", 1, "SIGKILL.*memory"), ("exits", 2, "status 3")]
)
def test_dead_worker_is_named(fate, workers, message):
    data = Changing()
    data.fate = fate
    with pytest.raises(PolytrainError, match=f"worker process.*{message}"):
        list(opened(Loader(data, workers=workers, processes=True)).batches(0, 0, 0))
