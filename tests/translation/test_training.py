"""A torch model on TensorFlow ends where torch's own loop does, and stays the user's object."""

import copy

import numpy as np
import pytest

from polytrain import Hook, PolytrainError, hooks, losses, metrics, optim
from polytrain import nn as portable
from tests.support.models import At, assert_close, assert_identical, rows

torch, tf = pytest.importorskip("torch"), pytest.importorskip("tensorflow")
from torch import nn  # noqa: E402
from torch.optim import lr_scheduler  # noqa: E402

from tests.translation.models import KINDS, Tagger, by_hand, made, state, trainer_of  # noqa: E402

X, Y = rows(16)
BATCHES = [(X[:8], Y[:8]), (X[8:], Y[8:])]
IN_ORDER = {"batch_size": 8, "shuffle": False}


def small(dropout=0.0):
    torch.manual_seed(0)
    layers = nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3)
    return nn.Sequential(*layers).double()


@pytest.mark.parametrize(
    "kind", [kind if kind in ("unet", "gpt2") else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS]
)
def test_five_steps_with_momentum_end_as_in_torch(kind):
    model, batch = made(kind)
    twin = copy.deepcopy(model)
    expected = by_hand(twin, [batch] * 5, torch.optim.SGD(twin.parameters(), 0.01, momentum=0.9))
    trainer = trainer_of(
        model, optimizer=optim.SGD(0.01, momentum=0.9), **({"loss": None} if type(batch) is dict else {})
    )
    trainer.fit(batch, steps=5, shuffle=False)
    assert_close(state(model), expected, 1e-8)
    assert_identical(trainer.weights(), state(model))
    assert trainer.backend == "tf" and trainer.native is model


def grouped(model, kind, **options):
    return kind(
        [{"params": model[0].parameters(), "lr": 0.02, "weight_decay": 0.1}, {"params": model[4].parameters()}],
        0.05,
        **options,
    )


OPTIMIZERS = {
    "SGD": lambda model: grouped(model, torch.optim.SGD, momentum=0.9, nesterov=True),
    "Adam": lambda model: grouped(model, torch.optim.Adam, betas=(0.8, 0.9)),
    "AdamW": lambda model: grouped(model, torch.optim.AdamW),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_torchs_optimizer_and_scheduler_go_on_across_backends(name, tmp_path):
    def parts():
        optimizer = OPTIMIZERS[name](model := small())
        # This one moves the momentum too.
        return model, optimizer, lr_scheduler.OneCycleLR(optimizer, [0.05, 0.1], total_steps=8)

    twin, theirs, scheduler = parts()
    expected = by_hand(twin, BATCHES * 3, theirs, scheduler)
    for backend, steps in (("tf", 1), ("torch", 3), ("tf", 6)):
        model, ours, scheduler = parts()
        trainer_of(model, optimizer=(ours, scheduler), backend=backend, out=tmp_path).fit(
            (X, Y), steps=steps, resume=True, **IN_ORDER
        )
    assert_close(state(model), expected, 1e-10)
    assert_close(by_hand(model, BATCHES, ours), by_hand(twin, BATCHES, theirs), 1e-10)


def test_a_data_loader_accumulation_and_ignored_labels_give_one_big_batchs_update():
    torch.manual_seed(0)
    model, labels = nn.Linear(6, 3).double(), np.where(np.arange(16) < 6, -100, Y)
    twin, loss = copy.deepcopy(model), nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 3.0]).double())
    loader = torch.utils.data.DataLoader(list(zip(X, labels, strict=True)), 6)
    given = {
        "accuracy": metrics.Accuracy(ignore_index=-100),
        "top": metrics.Mean(lambda out, y: torch.amax(out, 1)),
    }
    result = trainer_of(model, loss=loss, optimizer=optim.SGD(0.5), accumulate=3, metrics=given).fit(
        loader, val=loader, epochs=2
    )
    assert_close(
        state(model),
        by_hand(twin, [(X, labels)] * 2, torch.optim.SGD(twin.parameters(), 0.5), loss=loss),
        1e-12,
    )
    outputs = twin(torch.tensor(X))
    assert result.metrics["val/loss"] == pytest.approx(loss(outputs, torch.tensor(labels)).item())
    assert result.metrics["val/top"] == pytest.approx(outputs.amax(1).mean().item())


@pytest.mark.slow
def test_dropout_follows_from_the_seed_and_the_step(tmp_path):
    def weights(*stops, seed=0, out=None):
        for steps in stops:
            trainer = trainer_of(small(0.5), optimizer=optim.SGD(0.1), seed=seed, out=out)
            trainer.fit((X, Y), steps=steps, resume=bool(out), **IN_ORDER)
        return trainer.weights()

    assert_identical(weights(1, 3, out=tmp_path), whole := weights(3))
    assert np.abs(weights(3, seed=1)["0.weight"] - whole["0.weight"]).max() > 1e-3


@pytest.mark.slow
def test_what_the_user_does_to_the_model_between_fits_and_in_hooks_is_followed():
    class Clip(Hook):
        every = 1

        def after_step(self, state, report):
            state.trainer.model_of_test[4].weight.data.clamp_(-0.2, 0.2)

    def ends(backend):
        model = small()
        model[1].eval()
        model[0].requires_grad_(False)
        switch = At(3, lambda state: model[1].train().requires_grad_(False))
        trainer = trainer_of(model, optimizer=optim.Adam(0.05), backend=backend, hooks=[Clip(), switch])
        trainer.model_of_test = model
        trainer.fit((X, Y), steps=2, **IN_ORDER)
        model[0].requires_grad_(True)
        model[1].momentum = 0.5
        model[4].bias.data.zero_()
        trainer.fit((X, Y), steps=5, **IN_ORDER)
        return state(model) | {"predicted": trainer.predict(X)}

    assert_close(ends("tf"), ends("torch"), 1e-10)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.slow
def test_constraints_replaced_buffers_checkpointing_and_annealed_values_are_as_on_torch():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(6, 4), nn.Linear(4, 3)
            self.options, self.heat = {"gain": np.float32(1)}, torch.ones(())
            self.register_buffer("mean", torch.zeros(4))

        def forward(self, x):
            with torch.no_grad():
                self.first.weight.clamp_(-0.2, 0.2)
            self.second.weight.data *= torch.arange(4) > 0
            hidden = self.first(x)
            self.mean = 0.5 * self.mean + hidden.detach().mean(0)
            y = torch.utils.checkpoint.checkpoint(self.second, hidden - self.mean, use_reentrant=True)
            return torch.distributions.Normal(y, self.heat).log_prob(x[:, :3]) * float(self.options["gain"])

    def ends(backend):
        def anneal(state):
            nonlocal factor
            factor, model.options["gain"] = 0.5, np.float32(2)

        torch.manual_seed(0)
        model, factor = Odd().double(), 1.0
        given = [At(1, anneal), At(2, lambda state: model.heat.mul_(2))]
        options = {"optimizer": optim.SGD(0.3), "backend": backend, "hooks": given}
        trainer_of(model, loss=lambda out, y: factor * nn.functional.cross_entropy(out, y), **options).fit(
            (X, Y), steps=3, **IN_ORDER
        )
        return state(model)

    assert_close(ends("tf"), ends("torch"), 1e-7)


def test_averages_precise_statistics_and_the_losss_own_weights_are_as_on_torch():
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, outputs, targets):
            return nn.functional.cross_entropy(outputs * self.scale, targets)

    def ends(backend):
        given = [hooks.MovingAverage(0.5), hooks.PreciseBatchNorm((X, Y))]
        trainer = trainer_of(
            model := small(), loss=(loss := Tempered()), optimizer=optim.SGD(0.1), backend=backend, hooks=given
        )
        scores = trainer.fit((X, Y), val=(X, Y), epochs=2, **IN_ORDER).metrics
        return state(model) | state(loss) | {"loss": scores["val/loss"]}

    assert_close(found := ends("tf"), ends("torch"), 1e-10)
    assert found["scale"] != 1


@pytest.mark.parametrize(
    ("kind", "options"),
    [(nn.LSTM, {"proj_size": 2}), (nn.GRU, {"bias": False}), (nn.RNN, {"nonlinearity": "relu"})],
)
@pytest.mark.sampled("GRU-*")
def test_a_recurrent_layer_takes_any_length_in_a_few_graphs(kind, options):
    torch.manual_seed(0)
    model, rng = Tagger(kind, num_layers=1, **options).double(), np.random.default_rng(0)
    batches = [(rng.integers(9, size=(4, length)), Y[:4]) for length in range(2, 10 if kind is nn.LSTM else 3)]
    twin, calls, held = copy.deepcopy(model), [], model.options
    model.register_forward_hook(lambda *_: calls.append(1))
    trainer_of(model, optimizer=optim.SGD(0.1)).fit(iter(batches), epochs=1)
    assert_close(state(model), by_hand(twin, batches, torch.optim.SGD(twin.parameters(), 0.1)), 1e-10)
    # A trial, a comparison, and a capture for each of the first two lengths and for any.
    assert len(calls) <= 5 and model.options is held


@pytest.mark.parametrize(
    "options", [{"precision": "bf16"}, {"precision": "fp16"}, {"precision": "fp32", "compile": True}]
)
def test_mixed_precision_and_xla_stay_near_float32(options):
    model, twin = small().float(), small().float()
    trainer_of(model, loss=losses.CrossEntropy(), optimizer=optim.SGD(0.1), **options).fit(
        (X, Y), steps=4, **IN_ORDER
    )
    expected = by_hand(
        twin, [(x.astype(np.float32), y) for x, y in BATCHES * 2], torch.optim.SGD(twin.parameters(), 0.1)
    )
    assert_close(state(model), expected, 1e-5 if "compile" in options else 2e-2)
    assert "compile" in options or np.abs(state(model)["0.weight"] - expected["0.weight"]).max() > 1e-6


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sampled("AdamW")
@pytest.mark.slow
def test_a_step_that_is_not_finite_changes_nothing_under_xla(name):
    def ends(batches):
        trainer = trainer_of(model := small(), optimizer=OPTIMIZERS[name](model), compile=True)
        trainer.hooks = [hooks.NaNGuard(None)]
        trainer.fit(iter(batches), epochs=1)
        return state(model)

    bad = X[:8] * np.nan, Y[:8]
    twin = small()
    assert_close(
        ends([bad, BATCHES[0], bad, BATCHES[1]]), by_hand(twin, BATCHES, OPTIMIZERS[name](twin)), 1e-10
    )


def test_a_torch_model_is_a_part_of_a_portable_one_on_either_backend(backend):
    class Whole(portable.Module):
        def __init__(self, part):
            self.first, self.part = portable.Linear(6, 6), portable.from_torch(part, X)

        def forward(self, x):
            return self.part(self.first(x))

    part = small()
    part[4].bias.requires_grad_(False)
    trainer, before = (
        trainer_of(Whole(part), optimizer=optim.SGD(0.1, momentum=0.9), backend=backend),
        state(part),
    )
    twin = nn.ModuleDict({"first": nn.Linear(6, 6).double(), "part": copy.deepcopy(part)})
    twin.load_state_dict({name: torch.tensor(weight) for name, weight in trainer.weights().items()})
    trainer.fit((X, Y), epochs=2, **IN_ORDER)
    by_hand(
        whole := nn.Sequential(*twin.values()),
        BATCHES * 2,
        torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9),
    )
    assert_close(trainer.weights(), state(twin), 1e-10)
    np.testing.assert_allclose(trainer.predict(X), whole.eval()(torch.tensor(X)).detach(), atol=1e-10)
    assert_identical(state(part), before)


def test_an_optimizer_that_has_no_translation_is_refused():
    model = small()
    for optimizer in (
        torch.optim.Adagrad(model.parameters()),
        torch.optim.Adam(model.parameters(), amsgrad=True),
    ):
        with pytest.raises(PolytrainError, match="SGD, Adam and AdamW without amsgrad"):
            trainer_of(model, optimizer=optimizer)
