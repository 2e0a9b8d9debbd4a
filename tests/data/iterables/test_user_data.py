"""Data of the user's own that never ends, draws from a global generator, or fails."""

import random
import threading
import traceback
from itertools import count, cycle

import numpy as np
import pytest

from polytrain import PolytrainError
from polytrain.data import Loader
from polytrain.data.loading.source import Reading, ReplicaLayout
from polytrain.data.sources import open_source
from polytrain.errors import PolytrainWarning
from tests.data.indexed.test_plan import stream
from tests.support.models import assert_identical, make, rows


def endless_loaders(backend):
    x, y = rows(8)
    if backend == "torch":
        from torch.utils.data import DataLoader

        return [cycle([(x, y)]), DataLoader(list(zip(x, y, strict=True)), 4, sampler=cycle(range(8)))]
    import keras
    import tensorflow as tf

    class Endless(keras.utils.PyDataset):
        num_batches = None

        def __getitem__(self, index):
            return x, y

    return [tf.data.Dataset.from_tensor_slices((x, y)).repeat().batch(4), Endless()]


def test_endless_data_needs_steps_and_cannot_be_evaluated(backend):
    trainer = make(backend)
    for number, loader in enumerate(endless_loaders(backend), 1):
        with pytest.raises(PolytrainError, match=r"training data is endless.*steps in place of epochs"):
            trainer.fit(loader, epochs=1)
        with pytest.raises(PolytrainError, match="val data is endless"):
            trainer.fit(rows(), val=loader, steps=99)
        for use in (trainer.evaluate, trainer.predict):
            with pytest.raises(PolytrainError, match="is endless"):
                use(loader)
        with pytest.warns(PolytrainWarning, match="Give eval_every a number of steps"):
            assert trainer.fit(loader, val=rows(), steps=3 * number).step == 3 * number


def test_loader_that_may_be_endless_is_named_while_it_runs(torch, monkeypatch):
    monkeypatch.setattr("polytrain.data.iterables.passes._LONG_PASS", 5)
    with pytest.warns(PolytrainWarning, match="no length, and has given 5 batches"):
        assert make("torch").fit((rows(4) for _ in range(7)), epochs=1).step == 7


class Drawing:
    """Each sample is its index, with a draw from `start` on."""

    def __init__(self, draw, start=0):
        self.draw, self.start = draw, start

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return float(self.draw()) if index >= self.start else 0.0, index


@pytest.fixture(params=["random", "numpy", "torch", "tensorflow"])
def generator(request):
    """A draw from a global generator, and what seeds it."""
    library = pytest.importorskip(request.param)
    return {
        "random": lambda: (library.random, library.seed),
        "numpy": lambda: (library.random.rand, library.random.seed),
        "torch": lambda: (lambda: library.rand(()), library.manual_seed),
        "tensorflow": lambda: (lambda: library.random.uniform(()), library.random.set_seed),
    }[request.param]()


def drawn(data, steps=6, shuffle=True, seed=0, start=(0, 0)):
    """As `fit` reads them, after a look at the first batch."""
    source = open_source(data, Reading("data", ReplicaLayout(), seed, np.dtype(float), 4, shuffle))
    source.first_shard(training=True)
    batches = source.batches(0, *start)
    found = [value for _ in range(steps) for value in next(batches).shards[0][0].inputs]
    batches.close()
    return found


def test_global_draws_follow_from_the_seed_and_position_and_leave_the_generator_alone(generator):
    draw, seed = generator
    seed(1)
    following = float(draw())
    seed(1)
    expected = drawn(Drawing(draw))
    assert float(draw()) == following
    assert len({*expected, *drawn(Drawing(draw), seed=1)}) == 48
    assert drawn(Drawing(draw), 2, start=(1, 1)) == expected[16:]
    with pytest.warns(PolytrainWarning, match="processes=True"):
        assert drawn(Loader(Drawing(draw), workers=3)) == expected


def test_draws_that_begin_after_the_first_batch_are_repeatable_too(torch):
    for draw in (random.random, np.random.rand, lambda: torch.rand(())):
        assert drawn(Drawing(draw, 9), shuffle=False)[9:12] == drawn(Drawing(draw), shuffle=False)[9:12]


def test_draw_in_another_thread_leaves_the_workers_at_work():
    threads, once = [], count()

    class Plain(Drawing):
        def __getitem__(self, index):
            threads.append(threading.current_thread())
            if len(threads) > 8 and not next(once):
                # As a hook's would, while this sample is read.
                random.random()
            return super().__getitem__(index)

    assert stream(Plain(float), 12) == stream(Loader(Drawing(float), workers=0), 12)
    assert threading.main_thread() not in threads


def test_shuffling_data_loader_resumes_to_the_same_weights(backend, torch, tmp_path):
    def fit(out, steps):
        torch.manual_seed(0)
        dataset = torch.utils.data.TensorDataset(*map(torch.tensor, rows(16)))
        trainer = make(backend, out=out)
        trainer.fit(torch.utils.data.DataLoader(dataset, 4, shuffle=True), steps=steps, resume=bool(out))
        return trainer.weights()

    resumed = [fit(tmp_path, steps) for steps in (2, 4, 6)][-1]
    assert_identical(resumed, fit(None, 6))


def test_loaders_shuffle_as_in_a_loop_by_hand_over_two_fits(backend, torch):
    class Noting(torch.utils.data.DataLoader):
        def __iter__(self):
            for number, batch in enumerate(super().__iter__()):
                # A look at the first batch is no pass.
                seen.extend(batch[0].tolist() if number else [])
                yield batch

    dataset = torch.utils.data.TensorDataset(*map(torch.tensor, rows(12)))
    train, validation, seen = Noting(dataset, 4, shuffle=True), Noting(dataset, 4), []
    torch.manual_seed(0)
    for _ in range(4):
        list(train), list(validation)
    expected, seen, trainer = seen, [], make(backend)
    torch.manual_seed(0)
    for epochs in (2, 4):
        trainer.fit(train, val=validation, epochs=epochs)
    assert seen == expected


def test_list_of_batches_is_read_on_request_and_the_error_says_how(backend):
    x, y = rows(10)
    batches, listed, whole = [(x[:6], y[:6]), (x[6:], y[6:])], make(backend), make(backend)
    for mistaken in (batches, [(x[:, :2], y)]):
        with pytest.raises(Exception, match=r"data\.Loader\(batches, batched=True\)"):
            listed.fit(mistaken, epochs=1)
    listed.fit(Loader(batches, batched=True), epochs=2)
    whole.fit((x, y), epochs=2, batch_size=6, shuffle=False)
    assert_identical(listed.weights(), whole.weights())


class Failing:
    def __init__(self, error):
        self.error, self.paths = error, [f"{index}.png" for index in range(40)]

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 37:
            raise self.error
        return np.zeros(6), 0


@pytest.mark.parametrize("error", [OSError, StopIteration, PolytrainError])
@pytest.mark.parametrize("workers", [0, 2])
def test_error_in_a_sample_names_the_sample_and_its_file(torch, error, workers):
    trainer = make("torch")
    for use, name in ((lambda data: trainer.fit(data, epochs=1), "training"), (trainer.evaluate, "evaluation")):
        with pytest.raises(RuntimeError if error is StopIteration else error) as raised:
            use(Loader(Failing(error("truncated")), workers=workers))
        assert f"sample 37 of the {name} data (37.png)" in "".join(traceback.format_exception(raised.value))


def test_error_in_a_loader_names_the_batch(torch):
    with pytest.raises(ZeroDivisionError, match="batch 2 of the training data"):
        make("torch").fit((rows(4 // size) for size in (2, 1, 0)), epochs=1)
