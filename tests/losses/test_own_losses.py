"""Models that compute their own loss, functions of a model and a batch, and models with several inputs."""

import copy
import warnings

import numpy as np
import pytest

from polytrain import PolytrainError, Trainer, data, losses, metrics, nn, ops, optim
from tests.support.models import assert_close, make, mlp, rows
from tests.support.places import python


def squares(outputs, targets):
    return ops.mean((outputs - targets) ** 2)


def regression():
    x = rows(21)[0]
    return x, np.tanh(x[:, :3])


def test_a_function_of_the_model_equals_a_loss_of_its_outputs(backend):
    def loss(model, batch):
        return {"error": squares(model(batch[0]), batch[1]), "size": 0.1 * ops.mean(model(batch[0]) ** 2)}

    options, outcomes = {"precision": "fp64", "metrics": {"mse": metrics.Mean(squares)}}, []
    plain = {"loss": lambda out, y: {"error": squares(out, y), "size": 0.1 * ops.mean(out**2)}}
    for variant in (plain, {"loss": loss, "accumulate": 3}):
        trainer = make(backend, mlp(), **options | variant)
        result = trainer.fit(regression(), val=regression(), epochs=2, batch_size=8)
        scores = {key: value for key, value in result.metrics.items() if "loss" in key or "mse" in key}
        outcomes.append(trainer.weights() | scores | {"y": trainer.predict(regression()[0])})
    assert "val/loss/size" in outcomes[1]
    assert_close(*outcomes, 1e-12)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_stated_count_makes_any_split_exact(backend, reduction):
    x, y = regression()
    mask = (np.arange(21) % 4 > 1) * (np.arange(21) > 2) * 1.0

    def loss(model, batch):
        x, y, mask = batch
        total = ops.sum(ops.sum((model(x) - y) ** 2, -1) * mask)
        return total if reduction == "sum" else total / ops.clip(ops.sum(mask), min=1.0)

    stated = {"reduction": "sum"} if reduction == "sum" else {"mean_over": lambda batch: ops.sum(batch[2])}
    outcomes = []
    for accumulate in (1, 7):
        options = {"optimizer": optim.SGD(0.01), "precision": "fp64", "accumulate": accumulate, "metrics": {}}
        trainer = make(backend, mlp(), loss=losses.OwnLoss(loss, **stated), **options)
        trainer.fit((x, y, mask), epochs=3, batch_size=21, shuffle=False)
        outcomes.append(trainer.weights())
    assert_close(*outcomes, 1e-12)


class Pair(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(6, 3)

    def forward(self, x, scale=None):
        return self.layer(x if scale is None else x * scale)


def test_a_portable_model_takes_several_arguments_or_keywords(backend):
    (x, y), outcomes = rows(), []
    for inputs in (
        2 * x,
        (x, np.full_like(x, 2)),
        {"scale": np.full_like(x, 2), "x": x, "index": np.arange(40)},
    ):
        trainer = make(backend, Pair(), precision="fp64")
        trainer.fit((inputs, y), epochs=1)
        outcomes.append(trainer.weights() | {"y": trainer.predict(inputs)})
    assert_close(outcomes[1], outcomes[0], 1e-12)
    assert_close(outcomes[2], outcomes[0], 1e-12)


def test_a_model_that_unpacks_its_own_inputs_still_gets_them_whole(torch):
    class Unpacking(torch.nn.Linear):
        def forward(self, x, verbose=False):
            return super().forward(x["x"] + x["verbose"])

    x, model = rows()[0].astype(np.float32), Unpacking(6, 3)
    found = Trainer(model).predict({"x": x, "verbose": x})
    np.testing.assert_allclose(
        found, model.cpu()({"x": torch.tensor(x), "verbose": torch.tensor(x)}).detach(), atol=1e-6
    )


def by_hand(torch, model, loss_of, steps=2):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    return {name: weight.numpy() for name, weight in model.state_dict().items()}


def sequences():
    rng = np.random.default_rng(0)
    x, y = rng.integers(5, size=(2, 9, 6))
    return x, np.where(np.arange(6) < rng.integers(1, 7, (9, 1)), y, -1)


def test_a_model_that_returns_logits_and_loss_is_exact_by_token(torch):
    class Bigram(torch.nn.Embedding):
        def forward(self, x, targets=None):
            logits = super().forward(x)
            if targets is None:
                return logits, None
            return logits, torch.nn.functional.cross_entropy(
                logits.view(-1, 5), targets.view(-1), ignore_index=-1
            )

    model, (x, y) = Bigram(5, 5), map(torch.tensor, sequences())
    expected = by_hand(torch, model, lambda net: net(x, y)[1])
    given = {"accuracy": metrics.Accuracy(ignore_index=-1)}
    trainer = Trainer(model, optimizer=optim.SGD(0.1), accumulate=3, metrics=given, progress=False)
    result = trainer.fit(sequences(), val=sequences(), epochs=2)
    assert_close(trainer.weights(), expected, 1e-6)
    assert result.metrics["val/accuracy"] == pytest.approx(
        (model.cpu()(x)[0].argmax(-1) == y)[y >= 0].double().mean().item()
    )


@pytest.mark.parametrize("options", [{"ignore_index": -1}, {"ignore_index": -1, "reduction": "sum"}])
def test_one_of_torchs_losses_inside_a_module_is_exact_when_split(torch, options):
    class Wrapped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.CrossEntropyLoss(torch.arange(1.0, 6.0), **options)

        def forward(self, logits, labels):
            return self.inner(logits.flatten(0, 1), labels.flatten())

    model, (x, y) = torch.nn.Embedding(5, 5), map(torch.tensor, sequences())
    expected = by_hand(torch, model, lambda net: Wrapped()(net(x), y))
    trainer = Trainer(model, loss=Wrapped(), optimizer=optim.SGD(0.1), accumulate=3, progress=False)
    with warnings.catch_warnings(action="error", category=UserWarning):
        trainer.fit(sequences(), epochs=2, batch_size=9)
    assert_close(trainer.weights(), expected, 1e-5)
    found = Trainer(model, loss=Wrapped()).evaluate(sequences(), batch_size=2)
    assert found["loss"] == pytest.approx(Wrapped()(model.cpu()(x), y).item(), rel=1e-5)


def test_a_keras_model_in_a_function_is_in_the_right_mode_and_keeps_its_penalty():
    keras = pytest.importorskip("keras")
    outcomes = []
    for loss in (
        lambda outputs, y: squares(outputs, y),
        lambda model, batch: squares(model(batch[0]), batch[1]),
    ):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(3, activity_regularizer="l2"), keras.layers.BatchNormalization()]
        trainer = Trainer(keras.Sequential(layers), loss=loss, optimizer=optim.SGD(0.1), progress=False)
        result = trainer.fit(regression(), val=regression(), epochs=2)
        outcomes.append(
            trainer.weights() | {key: result.metrics[key] for key in ("val/loss", "train/loss/penalty")}
        )
    assert_close(*outcomes, 1e-6)


def test_a_model_that_changes_its_inputs_in_place_sees_each_batch_once(torch):
    class Scaling(torch.nn.Linear):
        def forward(self, x):
            x /= 4
            return super().forward(x)

    model, (x, y) = Scaling(6, 3).double(), map(torch.tensor, rows())
    expected = by_hand(torch, model, lambda net: torch.nn.functional.cross_entropy(net(x.clone()), y), steps=1)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 40)
    trainer = make("torch", model, optimizer=optim.SGD(0.1), precision="fp64")
    trainer.fit(loader, epochs=1)
    assert_close(trainer.weights(), expected, 1e-12)


def test_packed_sequences_reach_the_model_as_they_are(torch):
    class Reader(torch.nn.GRU):
        def forward(self, x):
            return super().forward(x)[1][0]

    def collate(samples):
        x, y = zip(*samples, strict=True)
        return torch.nn.utils.rnn.pack_sequence(x, enforce_sorted=False), torch.tensor(y)

    model, samples = Reader(2, 3), [(torch.randn(length, 2), length % 3) for length in (3, 1, 4, 2, 5)]
    x, y = collate(samples)
    expected = by_hand(torch, model, lambda net: torch.nn.functional.cross_entropy(net(x), y))
    trainer = make("torch", model, optimizer=optim.SGD(0.1), accumulate=2)
    trainer.fit(loader := torch.utils.data.DataLoader(samples, 3, collate_fn=collate), epochs=2)
    assert_close(trainer.weights(), expected, 1e-6)
    np.testing.assert_allclose(trainer.predict(loader), model.cpu()(x).detach(), atol=1e-6)


def test_a_stream_of_samples_is_batched_on_request(backend):
    class StreamDataset:
        def __iter__(self):
            return zip(*rows(), strict=True)

    streamed, whole = make(backend, accumulate=2), make(backend)
    streamed.fit(data.Loader(StreamDataset(), batched=False), epochs=2, batch_size=16)
    whole.fit(rows(), epochs=2, batch_size=16, shuffle=False)
    assert_close(streamed.weights(), whole.weights(), 1e-5)
    with pytest.raises(Exception, match="batched=False"):
        make(backend).fit(StreamDataset(), epochs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": None}, "fit needs a loss"),
        ({"loss": lambda model, batch: model(batch[0])}, r"The loss function gave float32\["),
        ({"loss": lambda model, batch: (ops.mean(batch[0]), ops.mean(batch[0]))}, "several scalars"),
        ({"loss": None, "step": lambda model, batch: 0}, "pass the function as the loss"),
        ({"loss": losses.OwnLoss(lambda m, b: ops.mean(m(b[0])), mean_over=lambda b: b[1])}, "one number"),
    ],
)
def test_what_gives_no_loss_is_refused(backend, options, message):
    with pytest.raises(PolytrainError, match=message):
        make(backend, metrics={}, **options).fit(rows(), steps=1)


_IN_A_NEW_PROCESS = """
import torch
from polytrain import Trainer, losses

class Net(torch.nn.Module):
    def forward(self, scores, labels):
        return torch.nn.functional.cross_entropy(scores, labels)

trainer = Trainer(Net(), loss=losses.OwnLoss(), progress=False)
trainer.evaluate({"scores": torch.eye(3), "labels": torch.tensor([0, 2, -100])})
print(trainer.program.loss.counts.by_term[""].part)
"""


@pytest.mark.slow
def test_a_process_that_has_used_no_portable_operation_sees_which_labels_count(torch):
    assert python("-c", _IN_A_NEW_PROCESS).stdout.split()[-1] == "labels"
