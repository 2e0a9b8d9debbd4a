"""The batch plan and the loader: what a step sees depends on the seed, the epoch and the position alone."""

import threading
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polytrain.data import Loader, Sample, Subset, Transformed
from polytrain.data.loading.source import Reading, ReplicaLayout
from polytrain.data.sources import open_source
from polytrain.families.splits.counts import LabelCounts
from tests.support.models import assert_identical, make, rows


class Draws:
    """Each sample is a random draw and its own index."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def sample(self, index, rng):
        return rng.random(), index


def stream(data, steps, batch_size=4, layout=None, start=(0, 0), seed=0):
    """For each step and micro-batch, the (draw, index) pairs of this process."""
    source = open_source(data, Reading("data", layout or ReplicaLayout(), seed, np.dtype(float), batch_size))
    with closing(source.batches(0, *start)) as batches:
        return [
            [
                [
                    pair
                    for shard in micro
                    if shard.valid
                    for pair in zip(shard.inputs, shard.targets, strict=True)
                ]
                for micro in batch.shards
            ]
            for batch in islice(batches, steps)
        ]


@given(st.integers(1, 23), st.integers(1, 9), st.integers(1, 4), st.integers(1, 3), st.integers(1, 2))
def test_every_split_of_a_step_holds_the_same_rows(length, batch_size, accumulate, processes, local):
    data = Loader(Draws(length), workers=0)
    whole = stream(data, 7, batch_size)
    ranks = [
        stream(data, 7, batch_size, ReplicaLayout(accumulate, rank, processes, local))
        for rank in range(processes)
    ]
    for step, parts in zip(whole, zip(*ranks, strict=True), strict=True):
        assert [pair for micro in zip(*parts, strict=True) for part in micro for pair in part] == step[0]
        assert all(parts[0]), "the first replica has rows in every micro-batch"


def test_draws_differ_by_sample_epoch_and_seed_and_each_epoch_covers_the_data():
    pairs = [pair for seed in (0, 1) for step in stream(Draws(10), 6, seed=seed) for pair in step[0]]
    assert len({draw for draw, _ in pairs}) == 40
    epochs = np.reshape([index for _, index in pairs], (4, 10))
    assert (np.sort(epochs) == np.arange(10)).all() and len(np.unique(epochs, axis=0)) == 4


def test_stream_is_the_same_with_any_workers_and_from_any_position():
    expected = stream(Loader(Draws(10), workers=0), 8)
    assert stream(Loader(Draws(10), workers=2), 8) == expected
    for processes in (False, True):
        assert stream(Loader(Draws(10), workers=2, processes=processes), 4, start=(1, 1)) == expected[4:]


def test_error_in_a_worker_reaches_the_caller_and_no_thread_is_left(torch):
    class Broken(list):
        def __getitem__(self, index):
            if index == 30:
                raise KeyError("row 30")
            return super().__getitem__(index)

    with pytest.raises(KeyError, match="row 30"):
        make("torch").fit(
            Loader(Broken(zip(*rows(), strict=True)), workers=2), epochs=1, batch_size=4, shuffle=False
        )
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("polytrain")]


def test_arrays_data_sets_and_ready_loaders_train_alike(backend, torch):
    x, y = rows()
    dataset = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    forms = [(x, y), (x.tolist(), y.astype(">u2")), dataset, torch.utils.data.DataLoader(dataset, 16)]
    trainers = [make(backend) for _ in forms]
    for trainer, data in zip(trainers, forms, strict=True):
        trainer.fit(data, epochs=2, batch_size=16, shuffle=False)
        assert_identical(trainer.weights(), trainers[0].weights())


def test_balanced_sampling_gives_a_rare_class_half_of_the_draws():
    labels = np.array([0] * 190 + [1] * 10)
    samples = [Sample(np.zeros(()), label) for label in labels]
    weights = LabelCounts.scan(np.array(labels).__getitem__, (len(labels), 2), None, 0).balanced_weights()
    drawn = stream(Transformed(samples, weights=weights), 5, 200)
    assert np.mean([label for step in drawn for _, label in step[0]]) == pytest.approx(0.5, abs=0.05)


def test_subset_spans_the_whole_data_set():
    assert list(Subset(range(100), 4)) == [0, 25, 50, 75]
    assert list(Subset(range(2), 4)) == [0, 1]
