"""Small models, data and comparisons that many tests share."""

import json

import numpy as np

from polytrain import Hook, Trainer, losses, metrics, nn, optim, schedules
from tests.support import simulated_cuda

DEVICE = "cuda" if simulated_cuda.is_requested() else "cpu"
"""Where most tests train under torch. A real GPU would not give the exact numbers that they expect."""


def mlp():
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3))


def rows(count=40, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 6))
    return x, (x[:, :3] + 0.3 * rng.normal(size=(count, 3))).argmax(1)


def convnet(dropout=0.0, sync=False):
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, 2, 1, bias=False),
        nn.BatchNorm2d(4, sync=sync),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(16, 3),
    )


def images(count=40, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, 8, 8, 2)), rng.integers(3, size=count)


def pixel_net(norm=False, sync=False):
    first = [nn.Conv2d(2, 4, 3, padding=1, bias=False), *([nn.BatchNorm2d(4, sync=sync)] if norm else [])]
    return nn.Sequential(*first, nn.Tanh(), nn.Conv2d(4, 3, 1))


def pixels(count=21, seed=0):
    """Masks in which each row has its own share of ignored pixels."""
    rng = np.random.default_rng(seed)
    masks = rng.integers(3, size=(count, 4, 4))
    masks[rng.random(masks.shape) < rng.random((count, 1, 1))] = 255
    return rng.normal(size=(count, 4, 4, 2)), masks


class Noisy:
    """A data set that augments."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]

    def sample(self, index, rng):
        return self.x[index] + 0.1 * rng.normal(size=self.x.shape[1:]), self.y[index]


class At(Hook):
    """Calls `action(state)` after one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_step(self, state, report):
        if state.step == self.step:
            self.action(state)


class Reports(Hook):
    def __init__(self):
        self.seen = []

    def after_step(self, state, report):
        self.seen.append(report)


def make(backend, model=None, **options):
    defaults = {
        "loss": losses.CrossEntropy(),
        "optimizer": optim.SGD(0.1),
        "metrics": {"accuracy": metrics.Accuracy()},
        "progress": False,
        "device": "cpu" if DEVICE == "cpu" else "auto",
    }
    return Trainer(model or mlp(), backend=backend, **defaults | options)


def changing_lr(peak=0.01, length=200):
    return schedules.Warmup(schedules.Cosine(peak, length), 10, start=0.1)


def assert_close(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name in expected:
        assert np.shape(found[name]) == np.shape(expected[name]), name
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=tolerance, err_msg=name)


def assert_identical(found, expected):
    assert_close(found, expected, 0)


def read_log(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def read_summary(run):
    return json.loads((run / "summary.json").read_text())


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in (run / "checkpoints").glob("step-????????"))


class Slope(nn.Module):
    def __init__(self):
        self.w = nn.Parameter(0.0)

    def forward(self, x):
        return x * self.w


class TwoHeads(nn.Module):
    def __init__(self):
        self.first, self.late = nn.Linear(6, 3), nn.Linear(6, 3)

    def forward(self, x):
        return self.first(x) + self.late(x) if self.phase == "both" else self.first(x)


class Batches:
    """Ready ones, which are read as a loader's are."""

    def __init__(self, batches):
        self.batches = list(batches)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)
