"""What a graph cannot hold is refused before training, with its place."""

import random

import numpy as np
import pytest

from polytrain import PolytrainError, optim
from polytrain import nn as portable
from tests.support.models import assert_close, rows

torch, tf = pytest.importorskip("torch"), pytest.importorskip("tensorflow")
from torch import nn  # noqa: E402

from polytrain_tf.translation.table import OPERATORS  # noqa: E402
from tests.translation.models import by_hand, state, trainer_of  # noqa: E402


class Middle(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls, self.mean = function, 0, torch.zeros(())
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)

    def forward(self, x):
        return self.function(self, x)


def with_middle(function):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 4), Middle(function), nn.Linear(4, 3))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


def hooking(module, x):
    if x.requires_grad:
        x.register_hook(torch.clone)
    return x


def averaging(module, x):
    module.mean = 0.9 * module.mean + 0.1 * x.detach().mean()
    return x - module.mean


def counting(module, x):
    module.calls += 1
    return x * module.calls


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda _, x: x if x.sum() > 0 else -x,
            r"module '1' \(.*test_refusals.py, line \d+\) branches on a tensor's value",
        ),
        (
            lambda _, x: x @ torch.linalg.matrix_exp(x.T @ x / 99),
            r"module '1' \(.*py, line \d+\) uses the operator aten.linalg_m",
        ),
        (lambda _, x: Reversal.apply(x), "Reversal, a torch.autograd.Function"),
        (hooking, "hook on a tensor"),
        (averaging, r"changes the attribute self\.mean"),
        (lambda _, x: x * (random.random() < 2), "random generator of Python or NumPy"),
        (counting, r"changes the attribute self\.calls"),
        (lambda module, x: x + module.unsaved.add_(1), r"changes the attribute self\.unsaved"),
    ],
)
def test_it_is_named_and_nothing_is_changed(function, message, tmp_path):
    model = with_middle(function)
    before = state(model)
    with pytest.raises(PolytrainError, match=message):
        trainer_of(model, optimizer=optim.SGD(0.1), precision="fp32", out=tmp_path / "run").fit(rows(), steps=1)
    assert_close(state(model), before, 0)
    assert not (tmp_path / "run").exists() and model[1].calls == 0


def test_a_wrong_operator_is_found_in_its_module(monkeypatch):
    monkeypatch.setitem(OPERATORS, "tanh", OPERATORS["sigmoid"])
    model = nn.Sequential(nn.Linear(6, 4), nn.Sequential(nn.ReLU(), nn.Tanh()), nn.Linear(4, 3))
    with pytest.raises(PolytrainError, match=r"outputs differ from torch's by .*, first in the module '1\.1'"):
        trainer_of(model, precision="fp32").predict(rows()[0])


def test_a_wrong_gradient_is_found(monkeypatch):
    monkeypatch.setitem(OPERATORS, "detach", OPERATORS["alias"])
    with pytest.raises(PolytrainError, match=r"gradient of 0\.bias differs"):
        trainer_of(with_middle(lambda _, x: x * x.detach()), optimizer=optim.SGD()).fit(rows(), steps=1)


def test_a_hook_on_a_parameters_gradient_is_refused():
    model = nn.Linear(6, 3)
    model.weight.register_post_accumulate_grad_hook(lambda parameter: None)
    with pytest.raises(PolytrainError, match="weight has a hook on its gradient"):
        trainer_of(model, optimizer=optim.SGD()).fit(rows(), steps=1)


def test_a_loss_that_broadcasts_is_refused():
    trainer = trainer_of(nn.Linear(6, 1), loss=lambda out, y: (out - y).square().mean(), optimizer=optim.SGD())
    with pytest.raises(PolytrainError, match="broadcast"):
        trainer.fit((rows()[0], rows()[0][:, 0]), steps=1)


def test_from_torch_refuses_at_once_if_it_has_an_example():
    with pytest.raises(PolytrainError, match="branches on a tensor's value"):
        portable.from_torch(with_middle(lambda _, x: x if x.sum() > 0 else -x), rows()[0])


@pytest.mark.slow
def test_a_branch_on_a_size_gets_a_graph_for_each_side_and_no_free_batch(tmp_path):
    model, twin = (with_middle(lambda _, x: x if len(x) % 2 else -x).double() for _ in range(2))
    batches = [rows(count, count) for count in (4, 3, 6, 1)]
    trainer = trainer_of(model, optimizer=optim.SGD(0.1))
    trainer.fit(iter(batches), epochs=1)
    assert_close(state(model), by_hand(twin, batches, torch.optim.SGD(twin.parameters(), 0.1)), 1e-12)
    with pytest.raises(PolytrainError, match="depends on the sizes"):
        trainer.export("savedmodel", tmp_path / "model", example=np.zeros((2, 6)))
