"""Whatever Python changes, in a step or between two, a run under CUDA graphs gives the weights of an eager one."""

import itertools
import os
import random
import warnings

import numpy as np
import pytest

from polytrain import Hook, Trainer, losses, nn, optim
from polytrain.errors import PolytrainWarning
from tests.support.models import At, assert_close, rows

torch = pytest.importorskip("torch")
FACTOR = 1.0


class Net(torch.nn.Sequential):
    """Applies `inside(self, x)` to its hidden layer."""

    def __init__(self, inside=None):
        torch.manual_seed(0)
        layers = torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 3)
        super().__init__(*layers)
        self.inside, self.factor, self.calls, self.carried = inside, 1.0, 0, None
        self.rng, self.counter, self.table = np.random.default_rng(0), itertools.count(), np.ones(3)
        self.on_host = torch.tensor(1.0)

    def forward(self, x):
        x = self[2](self[1](self[0](x)).tanh())
        return self[3](self.inside(self, x) if self.inside and self.training else x)


@pytest.fixture
def compare(graph_device):
    """Runs `program(make_trainer)` eagerly and graphed. Gives the graph of each replay, and the warnings."""
    device, replays = graph_device

    def weights(program, compile):
        random.seed(0)
        np.random.seed(0)
        trainers = []

        def make_trainer(model, **options):
            defaults = {"loss": torch.nn.CrossEntropyLoss(), "optimizer": optim.SGD(0.1), "progress": False}
            trainers.append(Trainer(model, device=device, compile=compile, **defaults | options))
            return trainers[-1]

        program(make_trainer)
        return trainers[-1].weights()

    def run(program, tolerance=1e-4):
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert_close(weights(program, "cuda-graphs"), weights(program, None), tolerance)
        return replays, [str(warning.message) for warning in caught if warning.category is PolytrainWarning]

    return run


def train(trainer, steps=16):
    trainer.fit(rows(32), steps=steps, batch_size=8)


def _counted(model, x):
    model.calls += 1
    return x * 2 if model.calls > 10 else x


def _carried(model, x):
    model.carried = x.detach() if model.carried is None else 0.5 * model.carried + x.detach()
    return x + model.carried


@pytest.mark.parametrize(
    ("inside", "cause"),
    [
        (lambda model, x: x * np.random.beta(1, 1), "random generator"),
        (lambda model, x: -x if random.random() < 0.3 else x, "random generator"),
        (lambda model, x: -x if model.rng.random() < 0.05 else x, "random generator"),
        (lambda model, x: -x if torch.rand(()) < 0.2 else x, "on the host"),
        (lambda model, x: x + x[torch.randperm(len(x))], "on the host"),
        (lambda model, x: -x if next(model.counter) > 10 else x, "Net.counter"),
        (lambda model, x: -x if model.on_host.add_(1) > 10 else x, "Net.on_host"),
        (_counted, "Net.calls"),
        (_carried, "Net.carried"),
    ],
    ids=["numpy", "branch", "generator", "torch", "index", "iterator", "host tensor", "counter", "carried"],
)
def test_step_that_changes_python_stays_eager_and_says_why(compare, inside, cause):
    replays, said = compare(lambda make_trainer: train(make_trainer(Net(inside))))
    assert not replays and len(said) == 1 and cause in said[0]


def _scaled(model, x):
    return x * (model.factor * FACTOR * model.table[1] * float(os.environ["FACTOR"])) * model.on_host


CHANGES = {
    "attribute": lambda model, loss: setattr(model, "factor", 0.5),
    "global": lambda model, loss: globals().update(FACTOR=0.5),
    "array": lambda model, loss: model.table.fill(0.5),
    "environment": lambda model, loss: os.environ.update(FACTOR="0.5"),
    "host tensor": lambda model, loss: model.on_host.fill_(0.5),
    "mode": lambda model, loss: model[1].eval(),
    "dropout": lambda model, loss: setattr(model[2], "p", 0.5),
    "smoothing": lambda model, loss: setattr(loss, "label_smoothing", 0.3),
    "forward hook": lambda model, loss: model[0].register_forward_hook(lambda layer, x, y: y.relu()),
    "gradient hook": lambda model, loss: model[3].weight.register_hook(lambda gradient: gradient * 0),
    "patched torch": lambda model, loss: model.patch(torch.nn.functional, "dropout", lambda x, *rest: x),
    "new memory": lambda model, loss: setattr(model[3].weight, "data", model[3].weight.data * 0.5),
    "moved and back": lambda model, loss: model.cpu().cuda(),
    "moved": lambda model, loss: model.cpu(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_hooks_change_holds_from_the_next_step_and_replays_go_on(compare, change, monkeypatch):
    def program(make_trainer):
        with monkeypatch.context() as patch:
            patch.setenv("FACTOR", "1")
            patch.setitem(globals(), "FACTOR", 1.0)
            model, loss = Net(_scaled), torch.nn.CrossEntropyLoss()
            model.patch = lambda *arguments: patch.setattr(*arguments)
            train(make_trainer(model, loss=loss, hooks=[At(6, lambda state: CHANGES[change](model, loss))]), 12)

    replays, said = compare(program)
    assert len(set(replays)) == 2 and not said


@pytest.mark.parametrize("change", ["mode", "moved and back", "attribute"])
def test_change_between_two_fits_holds(compare, change, monkeypatch):
    def program(make_trainer):
        monkeypatch.setenv("FACTOR", "1")
        train(trainer := make_trainer(model := Net(_scaled)), 6)
        CHANGES[change](model, None)
        train(trainer, 12)

    assert len(set(compare(program)[0])) == 2


def test_gradient_hook_that_counts_its_calls_stays_eager(compare):
    def program(make_trainer):
        model, calls = Net(), itertools.count()
        model[3].weight.register_hook(lambda gradient: gradient * (next(calls) < 8))
        train(make_trainer(model))

    assert not compare(program)[0]


def test_loader_that_changes_the_model_is_followed(compare):
    def program(make_trainer):
        class Loader:
            def __iter__(self):
                for start in range(0, 32, 4):
                    yield x[start : start + 4], y[start : start + 4]
                model.factor /= 2

        x, y = rows(32)
        model = Net(lambda model, x: x * model.factor)
        make_trainer(model).fit(Loader(), epochs=3)

    assert len(compare(program)[0]) >= 15


class Annealing(Hook):
    def __init__(self, every, change):
        self.every, self.change = every, change

    def after_step(self, state, report):
        self.change(1 / state.step)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 2e-2)])
def test_annealed_number_becomes_an_input_of_the_graph(compare, precision, tolerance):
    def program(make_trainer):
        model = Net(lambda model, x: (1 - model.factor) * x + x**2 * model.factor)
        annealing = Annealing(6, lambda value: setattr(model, "factor", value))
        train(make_trainer(model, hooks=[annealing], precision=precision), 30)

    replays, said = compare(program, tolerance)
    # The first change shows which numbers vary. Each later one costs one eager step.
    assert len(set(replays)) == 2 and len(replays) == 30 - 3 - 2 - 3 and not said


def test_number_that_changes_at_each_step_costs_no_capture(compare):
    def program(make_trainer):
        model = Net(lambda model, x: x * model.factor)
        train(make_trainer(model, hooks=[Annealing(1, lambda value: setattr(model, "factor", value))]))

    assert not compare(program)[0]


def test_hook_that_changes_nothing_costs_no_step(compare):
    def program(make_trainer):
        model = Net(lambda model, x: x * model.factor)
        train(make_trainer(model, hooks=[Annealing(1, lambda value: setattr(model, "factor", value / value))]))

    assert len(compare(program)[0]) == 13


def test_evaluation_follows_a_portable_models_loss(graph_device):
    device, replays = graph_device
    settings, data = {"factor": 1.0}, rows(64)
    loss = losses.Sum(error=lambda outputs, targets: settings["factor"] * (outputs**2).mean())
    trainer = Trainer(nn.Linear(6, 3), loss=loss, device=device, compile="cuda-graphs")
    before = trainer.evaluate(data, batch_size=8)["loss"]
    settings["factor"] = 3.0
    assert trainer.evaluate(data, batch_size=8)["loss"] == pytest.approx(3 * before, rel=1e-5)
    assert len(set(replays)) == 2


def test_kernel_that_no_trace_shows_is_captured_anew_after_a_change(simulator, compare):
    def foreign(model, x):
        result = torch.empty_like(x)
        with torch._C._DisableTorchDispatch():
            torch.mul(x.detach(), model.factor, out=result)
        return x + result

    def program(make_trainer):
        model = Net(foreign)
        train(make_trainer(model, hooks=[At(6, lambda state: setattr(model, "factor", 0.1))]))

    assert len(set(compare(program)[0])) == 2
