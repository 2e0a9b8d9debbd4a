"""Strategies that users write: with the least members, after version 0.1.0's protocol, or derived from a public one."""

import copy
import runpy
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from polytrain import PolytrainError, Trainer, hooks, losses, metrics, nn, optim, protocols
from tests.support.models import assert_close, assert_identical, make, rows

MEMBERS_OF_0_1_0 = """backend rank processes local_replicas static_shapes built native setup build_for native_rates
train_step read_steps eval_step predict_step score probe batch_moments weights set_weights optimizer_state
set_optimizer_state new_average gather broadcast profile peak_memory is_out_of_memory describe""".split()  # noqa: SIM905
REQUIRED = [name for name in vars(protocols.Strategy) if not name.startswith("_")]


class LeastSquares:
    """Gradient descent on one linear layer, with no framework."""

    def setup(self, program):
        self.arrays = {name: np.zeros(entry.shape) for name, entry in program.entries.items()}

    def errors(self, shard):
        return shard.inputs @ self.arrays["weight"].T - shard.targets

    def train_step(self, batch, rates, phase):
        shards = [shard for (shard,) in batch.shards]
        gradient = sum(2 * self.errors(shard).T @ shard.inputs for shard in shards) / batch.rows
        loss = sum(np.sum(self.errors(shard) ** 2) for shard in shards) / batch.rows
        self.arrays["weight"] -= rates[0] * gradient
        return protocols.StepValues({"": loss}, np.linalg.norm(gradient))

    def eval_step(self, shards, phase):
        return [
            protocols.Scored({"": np.sum(self.errors(shard) ** 2)}, len(shard.inputs), {}) for shard in shards
        ]

    def weights(self, names=None):
        return {name: self.arrays[name].copy() for name in names or self.arrays}

    def set_weights(self, arrays):
        self.arrays |= {name: np.array(array) for name, array in arrays.items()}

    def optimizer_state(self):
        return {}

    def set_optimizer_state(self, arrays):
        pass

    def gather(self, value):
        return [value]


def line():
    x, _ = rows()
    return x, x[:, :1] - 2 * x[:, 1:2]


def regression(strategy="auto", **options):
    options = {"loss": losses.MSE(), "optimizer": optim.SGD(0.1), "precision": "fp64"} | options
    return Trainer(nn.Linear(6, 1, bias=False), strategy=strategy, progress=False, **options)


def test_eight_members_train_evaluate_and_resume_as_the_built_in_strategy_does(backend, tmp_path):
    assert len(REQUIRED) == 8
    built_in = regression(backend=backend, accumulate=2)
    built_in.load({"weight": np.zeros((1, 6))})
    expected = built_in.fit(line(), val=line(), epochs=4, batch_size=16)
    for epochs in (2, 4):
        custom = regression(LeastSquares(), accumulate=2, out=tmp_path)
        found = custom.fit(line(), val=line(), epochs=epochs, batch_size=16, resume=True)
    assert_close(custom.weights(), built_in.weights(), 1e-12)
    for key in ("train/loss", "train/grad_norm", "val/loss"):
        assert found.metrics[key] == pytest.approx(expected.metrics[key], abs=1e-12)


@pytest.mark.parametrize("member", REQUIRED)
def test_a_missing_member_is_named(member):
    lacking = type("Lacking", (), {name: getattr(LeastSquares, name) for name in REQUIRED if name != member})
    with pytest.raises(PolytrainError, match=f"Lacking lacks .?{member}"):
        regression(lacking())


@pytest.mark.parametrize(
    ("hook", "capability"),
    [
        (hooks.MovingAverage(), "Averaging"),
        (hooks.Profiler(), "Profiling"),
        (hooks.PreciseBatchNorm(line()), "BatchMoments"),
    ],
)
def test_a_hook_that_needs_an_absent_capability_fails_before_the_first_step(hook, capability, tmp_path):
    trainer = regression(LeastSquares(), hooks=[hook], out=tmp_path)
    with pytest.raises(
        PolytrainError, match=f"LeastSquares has no .*hooks.{type(hook).__name__}.*protocols.{capability}"
    ):
        trainer.fit(line(), epochs=9)
    assert not trainer.weights()["weight"].any()


def test_calls_that_need_an_absent_capability_name_it(tmp_path):
    trainer = regression(LeastSquares(), hooks=[hooks.Throughput()])
    trainer.fit(line(), epochs=1)
    with pytest.raises(PolytrainError, match=r"protocols\.Predicting"):
        trainer.predict(line()[0])
    with pytest.raises(PolytrainError, match=r"protocols\.Building"):
        trainer.native  # noqa: B018
    trainer.export("safetensors", tmp_path / "weights.safetensors")
    assert (tmp_path / "weights.safetensors").exists()


def test_a_step_that_reports_nothing_is_refused():
    class Silent(LeastSquares):
        def train_step(self, batch, rates, phase):
            super().train_step(batch, rates, phase)

    with pytest.raises(PolytrainError, match=r"Silent\.train_step gave None"):
        regression(Silent()).fit(line(), epochs=1)


def test_several_processes_need_a_rank():
    class Pair(LeastSquares):
        def gather(self, value):
            return [value, value]

    with pytest.raises(PolytrainError, match=r"protocols\.Distributed"):
        regression(Pair())


def single_device(backend):
    return import_module(f"polytrain_{backend}.strategies").SingleDevice


def after_0_1_0(inner):
    """Has exactly the members that version 0.1.0 asked for."""
    members = {name: property(lambda _, name=name: getattr(inner, name)) for name in MEMBERS_OF_0_1_0}
    return type("Wrapper", (), members)()


def test_earlier_and_derived_strategies_train_as_the_built_in_one(backend):
    seen = []

    class Counting(single_device(backend)):
        def train_step(self, batch, rates, phase):
            seen.append(batch.shards[0][0].valid)
            super().train_step(batch, rates, phase)

    outcomes = []
    for strategy in ("auto", Counting(), after_0_1_0(single_device(backend)())):
        trainer = make(backend, strategy=strategy, hooks=[hooks.MovingAverage(0.5)])
        result = trainer.fit(rows(), val=rows(), epochs=2)
        outcomes.append(
            trainer.weights() | {"loss": result.metrics["val/loss"], "y": trainer.predict(rows()[0])}
        )
        assert strategy == "auto" or trainer.strategy is strategy
    assert seen == [True] * 4
    assert_identical(outcomes[1], outcomes[0])
    assert_identical(outcomes[2], outcomes[0])


def test_an_earlier_strategy_trains_a_torch_model(torch):
    start, outcomes = torch.nn.Sequential(torch.nn.Linear(6, 3), torch.nn.BatchNorm1d(3)), []
    for strategy in ("auto", after_0_1_0(single_device("torch")())):
        model = copy.deepcopy(start)
        trainer = make("torch", model, strategy=strategy, optimizer=torch.optim.Adam(model.parameters()))
        trainer.fit(rows(), val=rows(), epochs=2, batch_size=8)
        outcomes.append(trainer.weights())
    assert_identical(*outcomes)


def test_the_example_equals_sharpness_aware_minimisation_by_hand(torch, tmp_path):
    from examples.strategy import SharpnessAware

    x, y = rows(20)
    start, loss = torch.nn.Linear(6, 3).double(), torch.nn.CrossEntropyLoss(weight=torch.rand(3).double())
    for steps in (2, 5):
        model = copy.deepcopy(start)
        trainer = Trainer(
            model,
            loss=loss,
            optimizer=torch.optim.Adam(model.parameters(), 0.1),
            metrics={"accuracy": metrics.Accuracy()},
            strategy=SharpnessAware(),
            precision="fp64",
            accumulate=3,
            out=tmp_path,
            progress=False,
        )
        result = trainer.fit((x, y), val=(x, y), steps=steps, batch_size=20, resume=True)

    x, y, optimizer = torch.tensor(x), torch.tensor(y), torch.optim.Adam(start.parameters(), 0.1)
    for _ in range(5):
        uphill = copy.deepcopy(start)
        gradients = torch.autograd.grad(loss(start(x), y), list(start.parameters()))
        for parameter, gradient in zip(uphill.parameters(), gradients, strict=True):
            parameter.data += 0.05 * gradient / torch.cat([gradient.flatten() for gradient in gradients]).norm()
        start.weight.grad, start.bias.grad = torch.autograd.grad(loss(uphill(x), y), list(uphill.parameters()))
        optimizer.step()
    assert_close(
        trainer.weights(), {name: tensor.numpy() for name, tensor in start.state_dict().items()}, 1e-10
    )
    assert result.metrics["val/loss"] == pytest.approx(loss(start(x), y).item())
    assert result.metrics["val/accuracy"] == pytest.approx((start(x).argmax(1) == y).double().mean().item())


def test_dropout_resumes_exactly_under_a_strategy_that_seeds_nothing(torch, tmp_path):
    from examples.strategy import SharpnessAware

    def weights(*stops, out=None):
        for steps in stops:
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(6, 3))
            optimizer = torch.optim.Adam(model.parameters(), 0.1)
            trainer = make("torch", model, optimizer=optimizer, strategy=SharpnessAware(), out=out)
            trainer.fit(rows(), steps=steps, resume=bool(out))
        return trainer.weights()

    assert_identical(weights(2, 4, out=tmp_path), weights(4))


def test_a_loss_of_the_model_and_the_batch_is_refused_by_a_strategy_that_cannot_call_it():
    with pytest.raises(PolytrainError, match="derive the strategy from a built-in one"):
        regression(LeastSquares(), loss=lambda model, batch: model(batch[0]))


def test_the_example_runs_as_a_script(torch, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "strategy.py"), run_name="__main__")
    assert "loss" in "".join(capsys.readouterr())
