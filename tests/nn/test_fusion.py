"""Layers that are joined give what they give one after the other. Plain torch is the oracle."""

import numpy as np
import pytest

from polytrain import Trainer, losses, nn, optim
from polytrain.nn import fusion
from tests.support.models import assert_close

RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(2, 48, 48, 4)).astype(np.float32)


def block(conv=nn.Conv2d, **options):
    return nn.Sequential(
        conv(4, 8, 3, padding=1), nn.BatchNorm2d(8, **options), nn.ReLU(), nn.Linear(8, 8), nn.GELU()
    )


def loaded(model, backend, **options):
    trainer = Trainer(model, backend=backend, progress=False, **options)
    rng = np.random.default_rng(1)
    trainer.load(
        {
            name: rng.uniform(0.2, 1, weight.shape) * weight
            for name, weight in trainer.weights().items()
            if weight.ndim
        }
        | {"1.running_mean": rng.normal(size=8), "1.bias": rng.normal(size=8)},
        strict=False,
    )
    return trainer


def by_hand(torch, weights, images):
    tensors, functional = {name: torch.tensor(value) for name, value in weights.items()}, torch.nn.functional
    x = functional.conv2d(
        torch.tensor(images).movedim(-1, 1), tensors["0.weight"], tensors["0.bias"], padding=1
    )
    x = functional.batch_norm(
        x, tensors["1.running_mean"], tensors["1.running_var"], tensors["1.weight"], tensors["1.bias"]
    )
    return functional.gelu(
        functional.linear(x.relu().movedim(1, -1), tensors["3.weight"], tensors["3.bias"])
    ).numpy()


def test_prediction_folds_batch_norm_and_follows_new_weights(backend, torch, monkeypatch):
    trainer = loaded(block(), backend, loss=losses.MSE(), optimizer=optim.SGD(0.1))
    before = trainer.predict(IMAGES)
    np.testing.assert_allclose(before, by_hand(torch, trainer.weights(), IMAGES), atol=1e-5)
    trainer.fit((IMAGES, before + 1), steps=1)
    monkeypatch.setattr(type(trainer.native[1]), "forward", None)
    after = trainer._strategy.predict_step([IMAGES.repeat(2, 0)], None)[0][::2]
    np.testing.assert_allclose(after, by_hand(torch, trainer.weights(), IMAGES), atol=1e-5)
    assert np.abs(after - before).max() > 1e-3


class Residual(nn.Module):
    def __init__(self):
        self.block, self.last, self.scale = (
            block(frozen=True),
            nn.Conv2d(8, 8, 1),
            nn.Parameter(np.arange(8) / 4),
        )

    def forward(self, x):
        x = self.block(x)
        return fusion.product(self.last, x, scale=self.scale, residual=x, activation="relu")


def test_training_through_folded_factors_changes_nothing(backend, monkeypatch):
    def trained():
        trainer = Trainer(
            Residual(),
            loss=losses.MSE(),
            optimizer=optim.SGD(0.1),
            backend=backend,
            precision="fp64",
            progress=False,
        )
        trainer.fit((IMAGES, np.concatenate([IMAGES] * 2, -1)), steps=3)
        return trainer.weights()

    joined = trained()
    monkeypatch.setattr(fusion, "_FEWEST_OUTPUTS", np.inf)
    assert_close(joined, trained(), 1e-12)


def test_a_layer_of_the_users_own_and_a_hook_still_run(torch):
    class Doubled(nn.Conv2d):
        def forward(self, x):
            return 2 * super().forward(x)

    plain, subclassed = loaded(block(), "torch"), loaded(block(Doubled), "torch")
    weights = plain.weights()
    doubled = weights | {name: 2 * weights[name] for name in ("0.weight", "0.bias")}
    np.testing.assert_allclose(subclassed.predict(IMAGES), by_hand(torch, doubled, IMAGES), atol=1e-5)
    plain.native[1].register_forward_hook(lambda layer, inputs, output: 0 * output)
    assert np.ptp(plain.predict(IMAGES), (0, 1, 2)).max() < 1e-6


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_on_tensorflow_activations_stay_in_half_precision_between_layers(precision):
    tf = pytest.importorskip("tensorflow")
    model = nn.Sequential(
        *(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.1)),
        *(nn.Conv2d(8, 8, 3), nn.GELU(), nn.Flatten(), nn.Linear(32, 3)),
    )
    trainer = Trainer(
        model,
        loss=losses.CrossEntropy(),
        optimizer=optim.SGD(0.1),
        backend="tf",
        precision=precision,
        progress=False,
    )
    assert np.isfinite(trainer.fit((IMAGES[:, :10, :10], np.arange(2)), steps=1).metrics["train/loss"])
    [(graph, _)] = trainer._strategy._step.advance._traces.values()
    casts = [
        operation.outputs[0]
        for operation in graph.graph.get_operations()
        if operation.type == "Cast" and "gradient" not in operation.name
    ]
    widened = [cast for cast in casts if cast.dtype == tf.float32 and cast.op.inputs[0].dtype.size == 2]
    assert [tuple(cast.shape) for cast in widened if cast.consumers()] == [(2, 3)]
