"""A run on a loader of the user's own goes on with the batches of an unbroken run, or says that it does not."""

import random
import warnings

import numpy as np
import pytest

from polytrain.data import Loader
from polytrain.errors import PolytrainWarning
from tests.support.models import Reports, assert_identical, make, rows

X, Y = rows(16)
# Of four steps an epoch: inside the first, at its end, inside the second, at its end, and inside the third.
STOPS = (2, 4, 7, 8, 10)


def train(backend, loader, steps, out=None, seed=0, **options):
    """Returns each step's loss, the weights and the warnings. `loader` makes one, as a script does at its start."""
    random.seed(seed), np.random.seed(seed)
    if backend == "torch":
        pytest.importorskip("torch").manual_seed(seed)
    trainer = make(backend, out=out, hooks=[reports := Reports()], metrics={}, **options.pop("trainer", {}))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        trainer.fit(loader(), steps=steps, resume=bool(out), checkpoint_every=None, **options)
    messages = [str(own.message) for own in warned if own.category is PolytrainWarning]
    return [own.loss for own in reports.seen], trainer.weights(), messages


def assert_resumes_exactly(backend, loader, out, stops=STOPS, **options):
    expected, weights, _ = train(backend, loader, 14, **options)
    parts = [train(backend, loader, steps, out, number, **options) for number, steps in enumerate((*stops, 14))]
    assert [loss for losses, _, _ in parts for loss in losses] == expected
    assert_identical(parts[-1][1], weights)
    assert not [message for _, _, messages in parts for message in messages]


class Augmented:
    """Draws from each global generator and from one of its own, and counts its reads."""

    def __init__(self, noise=1):
        self.noise, self.rng, self.reads = noise, np.random.default_rng(np.random.randint(99)), 0

    def __len__(self):
        return 16

    def __getitem__(self, index):
        import torch

        self.reads += 1
        draws = random.random() + np.random.rand() + torch.rand(()).item() + self.rng.random()
        return X[index] + self.noise * draws, Y[index]


class InPlaceSampler:
    def __init__(self):
        self.rows, self.passes = list(range(16)), 0

    def __len__(self):
        return 4

    def __iter__(self):
        self.passes += 1
        random.shuffle(self.rows)
        return iter([self.rows[(start + self.passes) % 4 :: 4] for start in range(4)])


@pytest.mark.parametrize("kind", ["shuffled", "workers", "persistent", "generator", "sampler", "accumulated"])
def test_data_loader_resumes_exactly(torch, tmp_path, kind):
    def loader():
        options = {
            "workers": {"num_workers": 2},
            "persistent": {"num_workers": 1, "persistent_workers": True},
            "generator": {"generator": torch.Generator().manual_seed(np.random.randint(99))},
            "accumulated": {"batch_size": 2},
        }.get(kind, {})
        options = (
            {"batch_sampler": InPlaceSampler()}
            if kind == "sampler"
            else {"batch_size": 4, "shuffle": True} | options
        )
        return torch.utils.data.DataLoader(Augmented(kind != "persistent"), **options)

    options = {"trainer": {"accumulate": 2}} if kind == "accumulated" else {}
    assert_resumes_exactly("torch", loader, tmp_path, (4, 7) if kind == "workers" else STOPS, **options)


def test_numbers_that_are_drawn_between_two_batches_leave_the_resume_exact(torch, tmp_path):
    def loader():
        return torch.utils.data.DataLoader(Augmented(), 4, shuffle=True)

    # Each pass over a DataLoader draws a seed.
    val = torch.utils.data.DataLoader(list(zip(X, Y, strict=True)), 16)
    assert_resumes_exactly("torch", loader, tmp_path / "each", (3, 6), val=val, eval_every=1)
    assert_resumes_exactly("torch", loader, tmp_path / "closing", (3, 4, 6), val=val, eval_every="2ep")


def test_persistent_workers_that_augment_are_exact_up_to_the_first_epochs_end_and_then_warned_of(
    torch, tmp_path
):
    def loader():
        return torch.utils.data.DataLoader(Augmented(), 4, shuffle=True, num_workers=1, persistent_workers=True)

    assert_resumes_exactly("torch", loader, tmp_path, (2, 4))
    for steps in (16, 17):
        (message,) = train("torch", loader, steps, tmp_path)[2]
        assert "persistent_workers=False" in message


@pytest.mark.parametrize(("workers", "noise"), [(0, 1), (1, 0), (1, 1)])
def test_stateful_data_loader_resumes_exactly(torch, tmp_path, workers, noise):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    made = []

    def loader():
        made.append(Augmented(noise))
        return stateful.StatefulDataLoader(made[-1], 4, shuffle=True, num_workers=workers)

    assert_resumes_exactly("torch", loader, tmp_path, (4, 7) if workers else STOPS)
    if not workers:
        # A look at the first batch, the step itself, and the one that is read ahead.
        assert train("torch", loader, 15, tmp_path)[2] == [] and made[-1].reads == 3 * 4


class Cursor:
    """A stream that only its own state can bring back."""

    def __init__(self):
        self.read = 0

    def __iter__(self):
        while True:
            self.read += 1
            yield rows(4, self.read)
            if self.read % 4 == 0:
                return

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, saved):
        self.read = saved["read"]


def test_loader_with_a_state_of_its_own_resumes_by_it(backend, tmp_path):
    assert_resumes_exactly(backend, Cursor, tmp_path, (4, 7))


@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.slow
def test_stream_of_hugging_face_resumes_exactly(torch, tmp_path, shuffles, wrapped):
    datasets = pytest.importorskip("datasets")
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def loader():
        stream = datasets.Dataset.from_dict({"x": X, "y": Y}).to_iterable_dataset(2)
        stream = (stream.shuffle(seed=1, buffer_size=6) if shuffles else stream).with_format("numpy")
        return Loader(stateful.StatefulDataLoader(stream, 4) if wrapped else stream, inputs="x", targets="y")

    assert_resumes_exactly("torch", loader, tmp_path, (2, 4, 7), **({} if wrapped else {"batch_size": 4}))


def test_seeded_pipeline_resumes_exactly_and_an_unseeded_one_is_warned_of(tmp_path):
    tf = pytest.importorskip("tensorflow")
    tf.random.set_seed(None)

    def pipeline(seed=1):
        return (
            tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(16, seed).shuffle(4, seed).batch(4).prefetch(1)
        )

    assert_resumes_exactly("tf", pipeline, tmp_path / "seeded", (2, 4, 8, 10), trainer={"compile": False})
    found = [train("tf", lambda: pipeline(None), steps, tmp_path / "unseeded")[2] for steps in (2, 4, 5)]
    assert list(map(len, found)) == [0, 1, 1]
    assert "some samples twice" in found[1][0] and "shuffles a seed" in found[2][0]


class Reordering:
    """As a Keras PyDataset does it."""

    def __init__(self):
        self.ix = np.arange(16)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[self.ix[index::4]], Y[self.ix[index::4]]

    def on_epoch_end(self):
        np.random.shuffle(self.ix)


def test_batches_that_are_reordered_after_each_epoch_resume_exactly(torch, tmp_path):
    assert_resumes_exactly("torch", Reordering, tmp_path)


def test_batches_are_told_of_each_epochs_start_and_end(torch):
    class Told(Reordering):
        def on_epoch_begin(self):
            calls.append("begin")

        def on_epoch_end(self):
            calls.append("end")

    calls = []
    make("torch").fit(Told(), epochs=2)
    assert calls == ["begin", "end"] * 2


def test_loader_that_cannot_repeat_itself_is_warned_of_once(torch, tmp_path):
    class Unseeded:
        def __iter__(self):
            return (rows(4, None) for _ in range(4))

    assert [len(train("torch", Unseeded, steps, tmp_path)[2]) for steps in (2, 4, 13, 13)] == [0, 1, 1, 0]


def test_second_fit_goes_on_within_the_epoch(torch):
    def weights(*stops):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        trainer, loader = make("torch"), torch.utils.data.DataLoader(Augmented(), 4, shuffle=True)
        for steps in stops:
            trainer.fit(loader, steps=steps)
        return trainer.weights()

    assert_identical(weights(2, 7, 10), weights(10))


def test_loader_that_refills_one_buffer_trains_on_each_batch(backend):
    class Refilling:
        def __iter__(self):
            x, y = X[:4].astype(np.float32), Y[:4].copy()
            for start in range(0, 16, 4):
                x[:], y[:] = X[start : start + 4], Y[start : start + 4]
                yield x, y

    refilled, whole = make(backend, accumulate=2), make(backend, accumulate=2)
    refilled.fit(Refilling(), epochs=2)
    whole.fit((X, Y), epochs=2, batch_size=8, shuffle=False)
    assert_identical(refilled.weights(), whole.weights())
