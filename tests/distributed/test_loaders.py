"""Loaders of the user's own on two processes: each row counts once, however they divide the data."""

import signal
import warnings
from unittest import mock

import numpy as np
import pytest

from polytrain import PolytrainError, losses
from polytrain.data import Loader
from tests.distributed.engines import BACKENDS, run_on
from tests.loop.test_cancelling import Signalling
from tests.loop.test_cancelling import fit as fit_signalling
from tests.support.models import Batches, assert_close, make, read_log, rows, saved_steps

X, Y = rows(21)


def _loaders(backend, rank):
    """By name, with whether they train on the rows in their own order."""
    batches = [(X[start : start + 4], Y[start : start + 4]) for start in range(0, 21, 4)]
    found = {
        "whole": (Batches(batches), True),
        "said to be whole": (Loader(Batches(batches), sharded=False), True),
        "split": (Batches(batches[rank::2]), True),
    }
    if backend == "tf":
        import tensorflow as tf

        pipeline = tf.data.Dataset.from_tensor_slices((X, Y)).batch(4)
        return found | {"no length": (pipeline.filter(lambda x, y: True), True)}
    import torch
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    dataset = TensorDataset(torch.tensor(X), torch.tensor(Y))
    return found | {
        "DataLoader": (DataLoader(dataset, 4), True),
        "padded": (DataLoader(dataset, 4, sampler=DistributedSampler(dataset, 2, rank, shuffle=False)), False),
        "halves": (DataLoader(dataset, 4, sampler=[range(13), range(13, 21)][rank]), False),
    }


def _rows_of_a_shuffled_epoch(strategy, rank):
    import torch

    torch.manual_seed(rank)
    seen = []

    def loss(outputs, targets):
        seen.extend(targets.tolist() if outputs.requires_grad else [])
        return outputs.mean()

    loader = torch.utils.data.DataLoader(list(zip(X[:16], range(16), strict=True)), 4, shuffle=True)
    make("torch", strategy=strategy, loss=losses.Separable(loss), metrics={}).fit(loader, epochs=1)
    return seen


def _job(backend, strategy, folder):
    found = {}
    rank = (untrained := make(backend, strategy=strategy, precision="fp64")).strategy.rank
    for name, (loader, trains_in_order) in _loaders(backend, rank).items():
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            found[name] = untrained.evaluate(loader) | {"predictions": untrained.predict(loader)}
        assert any("in turn" in str(warning.message) for warning in warned) == (name == "split"), name
        if trains_in_order:
            trainer = make(backend, strategy=strategy, precision="fp64")
            found[name] |= {"steps": trainer.fit(loader, epochs=2).step} | trainer.weights()
    seen = _rows_of_a_shuffled_epoch(strategy, rank) if backend == "torch" else None
    with mock.patch("polytrain.distributed.cancellation._VOTE_SECONDS", 0), pytest.raises(SystemExit) as stop:
        fit_signalling(backend, folder / "run", Signalling(4 if rank else None), [], strategy=strategy)
    return found, seen, stop.value.code


@pytest.mark.parametrize("engine", ["ddp", "horovod", "multi-worker"])
@pytest.mark.processes
def test_each_row_counts_once_and_a_signal_to_one_process_cuts_the_evaluation_of_all(engine, tmp_path):
    results = run_on(engine, 2, _job, tmp_path)
    alone = make(BACKENDS[engine], precision="fp64")
    expected = alone.evaluate((X, Y)) | {"predictions": alone.predict(X)}
    trained = {"steps": alone.fit((X, Y), epochs=2, batch_size=8, shuffle=False).step} | alone.weights()
    for found, _, status in results:
        for numbers in found.values():
            assert_close(numbers, expected | (trained if "steps" in numbers else {}), 1e-12)
        assert status == 128 + signal.SIGTERM
    if BACKENDS[engine] == "torch":
        # A step's rehearsal shows the loss some rows again.
        first, second = (np.unique(seen).tolist() for _, seen, _ in results)
        assert sorted(first + second) == list(range(16))
    assert saved_steps(tmp_path / "run") == [4] and not read_log(tmp_path / "run")


class Noisy:
    """Its draws come from a generator that is seeded alike on each process, or from one that cannot be found."""

    def __init__(self, is_seeded=True, labels=Y):
        self.rng, self.labels, self.draws = np.random.default_rng(0) if is_seeded else None, labels, []

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.draws.append((self.rng or np.random.default_rng()).random())
        return X[index] + self.draws[-1], self.labels[index]


def _doubtful_loaders(backend, strategy, folder):
    from torch.utils.data import DataLoader

    rank = make(backend, strategy=strategy).strategy.rank
    batches = [rows(4, seed) for seed in range(6)]
    for loader, message in (
        (Batches(batches[rank:] + batches[:rank]), "each row 2 times"),
        (Batches([batches[0], *batches[1 + rank : 5 + rank]]), "starts alike"),
        (DataLoader(Noisy(False, [0] * 16), 4), "cannot tell"),
    ):
        with pytest.raises(PolytrainError, match=message):
            make(backend, strategy=strategy).fit(loader, epochs=2)
    assert make(backend, strategy=strategy).fit(DataLoader(Noisy(False), 4), epochs=1).step == 2
    make(backend, strategy=strategy).fit(DataLoader(data := Noisy(), 4), epochs=1)
    return data.draws[-8:]


@pytest.mark.processes
def test_loader_whose_division_is_in_doubt_is_refused_and_replicas_draw_apart(tmp_path):
    first, second = run_on("ddp", 2, _doubtful_loaders, tmp_path)
    assert len({*first, *second}) == 16
