"""A run on a loader of the user's own goes on with the batches of an unbroken run, or is refused."""

import random
import warnings

import numpy as np
import pytest

from polytrain import Hook
from polytrain.data import Loader
from polytrain.errors import PolytrainError, PolytrainWarning
from tests.support.models import Batches, Reports, assert_identical, make, rows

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
    messages = [str(warning.message) for warning in warned if warning.category is PolytrainWarning]
    return [report.loss for report in reports.seen], trainer.weights(), messages


def assert_resumes_exactly(backend, loader, out, stops=STOPS, **options):
    """It goes on into the epoch after that of the last stop."""
    end = stops[-1] // 4 * 4 + (5 if stops[-1] % 4 else 2)
    expected, weights, _ = train(backend, loader, end, **options)
    parts = [
        train(backend, loader, steps, out, number, **options) for number, steps in enumerate((*stops, end))
    ]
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
    stops = {"shuffled": STOPS, "sampler": STOPS, "workers": (3, 4)}.get(kind, (2, 7, 8))
    assert_resumes_exactly("torch", loader, tmp_path, stops, **options)


def test_numbers_that_are_drawn_between_two_batches_leave_the_resume_exact(torch, tmp_path):
    def loader():
        return torch.utils.data.DataLoader(Augmented(), 4, shuffle=True)

    # Each pass over a DataLoader draws a seed.
    val = torch.utils.data.DataLoader(list(zip(X, Y, strict=True)), 16)
    assert_resumes_exactly("torch", loader, tmp_path / "each", (3, 6), val=val, eval_every=1)
    assert_resumes_exactly("torch", loader, tmp_path / "closing", (3, 4, 6), val=val, eval_every="2ep")


def test_persistent_workers_that_augment_are_exact_up_to_the_first_epochs_end_and_then_refused(torch, tmp_path):
    def loader():
        return torch.utils.data.DataLoader(Augmented(), 4, shuffle=True, num_workers=1, persistent_workers=True)

    assert_resumes_exactly("torch", loader, tmp_path, (2, 4))
    with pytest.raises(PolytrainError, match="persistent_workers=False"):
        train("torch", loader, 16, tmp_path)


@pytest.mark.parametrize(("workers", "noise"), [(0, 1), (1, 0), (1, 1)])
def test_stateful_data_loader_resumes_exactly(torch, tmp_path, workers, noise):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    made = []

    def loader():
        made.append(Augmented(noise))
        return stateful.StatefulDataLoader(made[-1], 4, shuffle=True, num_workers=workers)

    assert_resumes_exactly("torch", loader, tmp_path, (3, 4) if workers else STOPS)
    if not workers:
        # A look at the first batch, the last one again, and the step itself.
        assert train("torch", loader, 14, tmp_path)[2] == [] and made[-1].reads == 3 * 4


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


def test_seeded_pipeline_resumes_exactly_and_an_unseeded_one_is_refused(tmp_path):
    tf = pytest.importorskip("tensorflow")
    tf.random.set_seed(None)

    def pipeline(seed=1):
        return (
            tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(16, seed).shuffle(4, seed).batch(4).prefetch(1)
        )

    assert_resumes_exactly("tf", pipeline, tmp_path / "seeded", (2, 4, 8, 10), trainer={"compile": False})
    for stop in (2, 4):
        train("tf", lambda: pipeline(None), stop, tmp_path / str(stop))
        with pytest.raises(PolytrainError, match="shuffles a seed"):
            train("tf", lambda: pipeline(None), 5, tmp_path / str(stop))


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


class Counting:
    """Its order follows from a counter, and from the rows that each pass shuffles further."""

    def __init__(self, counts_first=False):
        self.laps, self.counts_first = 0, counts_first
        self.fold, self.log = [row for row in range(16) if row % 4], []

    def __iter__(self):
        self.laps += self.counts_first
        np.random.default_rng(self.laps).shuffle(self.fold)
        for start in range(4):
            self.log.append(len(self.log))
            yield X[self.fold[start::4]], Y[self.fold[start::4]]
        self.laps += not self.counts_first


@pytest.mark.parametrize("counts_first", [False, True])
def test_counters_and_orders_that_reading_changes_are_kept_by_any_name(torch, tmp_path, counts_first):
    assert_resumes_exactly("torch", lambda: Counting(counts_first), tmp_path, (2, 5, 8))


def test_resume_leaves_a_loaders_settings_and_records_alone(torch, tmp_path):
    first, second = Counting(), Counting()
    first.setting, second.setting, log = 1, 2, second.log
    train("torch", lambda: first, 3, tmp_path)
    train("torch", lambda: second, 4, tmp_path)
    assert second.setting == 2 and second.log is log


class Oversampling(Counting):
    def __init__(self):
        super().__init__()
        self.fold += self.fold[:4]


def test_indices_with_repeats_are_kept(torch, tmp_path):
    assert_resumes_exactly("torch", Oversampling, tmp_path, (6, 8))


class Packing:
    """Of its two numbers, its state leaves one out. It also holds what is no whole number."""

    def __init__(self):
        self.read, self.laps, self.rest = 0, 0, 0.0

    def __len__(self):
        return 4

    def __iter__(self):
        for _ in range(4):
            self.read += 1
            x, y = rows(4, self.read)
            yield x + self.laps + self.rest, y
        self.laps, self.rest = self.laps + 1, self.rest + 0.5

    def state_dict(self):
        return {"read": self.read, "rest": self.rest}

    def load_state_dict(self, saved):
        vars(self).update(saved)


def test_state_and_counters_are_both_kept_over_an_epochs_end(torch, tmp_path):
    assert_resumes_exactly("torch", Packing, tmp_path, (4, 5, 8))


class Shifting:
    shift = scale = 0

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return X[index] * (1 + self.scale) + self.shift, Y[index]


class StatefulShifting(Cursor):
    shift = 0

    def __len__(self):
        return 4

    def __iter__(self):
        return ((x + self.shift, y) for x, y in super().__iter__())


def fit_with_hook(data, change, out, steps, at_start=False):
    class Setting(Hook):
        def on_start(self, state):
            if at_start:
                change(data, state)

        def after_step(self, state, report):
            change(data, state)

    from torch.utils.data import DataLoader

    trainer = make("torch", out=out, hooks=[Setting()])
    trainer.fit(DataLoader(data, 4) if isinstance(data, Shifting) else data, steps=steps, resume=bool(out))
    return trainer.weights()


@pytest.mark.parametrize(
    ("kind", "unit"), [(Shifting, "epoch"), (Shifting, "step"), (StatefulShifting, "epoch")]
)
def test_number_that_only_a_hook_sets_is_kept(torch, tmp_path, kind, unit):
    def change(data, state):
        data.shift = state.epoch if unit == "epoch" else state.step / 8

    resumed = [fit_with_hook(kind(), change, tmp_path, steps) for steps in (4, 6, 8, 10)][-1]
    assert_identical(resumed, fit_with_hook(kind(), change, None, 10))


def test_number_that_a_hook_sets_with_more_is_refused_until_it_does_so_at_the_start_too(torch, tmp_path):
    def change(data, state):
        data.shift, data.scale = state.epoch, np.full(1, state.epoch)

    fit_with_hook(Shifting(), change, tmp_path, 4)
    with pytest.raises(PolytrainError, match=r"changed 'scale'.*'shift'.*on_start"):
        fit_with_hook(Shifting(), change, tmp_path, 6)
    resumed = fit_with_hook(Shifting(), change, tmp_path, 6, at_start=True)
    assert_identical(resumed, fit_with_hook(Shifting(), change, None, 6))


def test_counter_that_only_evaluation_changes_is_no_obstacle(torch, tmp_path):
    for steps in (2, 3):
        loader = torch.utils.data.DataLoader(data := Augmented(0), 4, num_workers=1)
        result = make("torch", out=tmp_path).fit(loader, val=data, eval_every=1, steps=steps, resume=True)
        assert result.step == steps


def test_batches_are_told_of_each_epochs_start_and_end(torch):
    class Told(Reordering):
        def on_epoch_begin(self):
            calls.append("begin")

        def on_epoch_end(self):
            calls.append("end")

    calls = []
    make("torch").fit(Told(), epochs=2)
    assert calls == ["begin", "end"] * 2


@pytest.mark.parametrize("stop", [2, 4])
def test_loader_that_cannot_repeat_itself_resumes_only_on_request(torch, tmp_path, stop):
    class Unseeded:
        def __iter__(self):
            return (rows(4, None) for _ in range(4))

    train("torch", Unseeded, stop, tmp_path)
    with pytest.raises(PolytrainError, match="repeatable=False"):
        train("torch", Unseeded, 9, tmp_path)
    assert len(train("torch", lambda: Loader(Unseeded(), repeatable=False), 9, tmp_path)[0]) == 9 - stop


@pytest.mark.parametrize("stop", [2, 4])
def test_other_batches_of_the_same_number_are_refused(torch, tmp_path, stop):
    train("torch", lambda: Batches([rows(4, seed) for seed in range(4)]), stop, tmp_path)
    with pytest.raises(PolytrainError, match="other data"):
        train("torch", lambda: Batches([rows(4, seed) for seed in range(4, 8)]), 9, tmp_path)


@pytest.mark.parametrize("stop", [4, 6])
def test_data_set_that_a_hook_changes_after_an_epoch_resumes_exactly(torch, tmp_path, stop):
    def weights(out, steps):
        class Calming(Hook):
            def on_start(self, state):
                data.noise = 1 / (1 + state.epoch)

            def after_step(self, state, report):
                self.on_start(state)

        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        trainer, data = make("torch", out=out, hooks=[Calming()]), Augmented()
        trainer.fit(torch.utils.data.DataLoader(data, 4, shuffle=True), steps=steps, resume=bool(out))
        return trainer.weights()

    weights(tmp_path, stop)
    assert_identical(weights(tmp_path, 10), weights(None, 10))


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


@pytest.mark.slow
def test_stream_of_hugging_face_gives_samples_if_a_batch_size_is_given(torch):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"x": X, "y": Y})
    stream, trainer = table.to_iterable_dataset().with_format("numpy"), make("torch")
    expected = pytest.approx(trainer.evaluate((X, Y)))
    assert trainer.evaluate(Loader(stream, inputs="x", targets="y"), batch_size=4) == expected
    assert trainer.evaluate(Loader(stream.batch(4), inputs="x", targets="y")) == expected
    with pytest.raises(PolytrainError, match=r"several splits.*data\['train'\]"):
        trainer.evaluate(datasets.DatasetDict(train=table))
