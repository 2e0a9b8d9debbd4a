"""A small GAN on scikit-learn's digits, with a step of its own: `python examples/gan.py [torch|tf] [EPOCHS]`."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from polytrain import Trainer, nn, ops, optim

NOISE = 16


class NoiseAndDigits:
    """Fresh noise comes with each sample, from polytrain's generator, so a resumed run draws the same."""

    images = load_digits().data / 8 - 1

    def __len__(self) -> int:
        return len(self.images)

    def sample(self, index: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return rng.normal(size=NOISE), self.images[index]


def adversarial_step(models: Any, noise: Any, real: Any) -> Iterator[tuple[str, Any]]:
    """Each yield updates the model of that name, and the step goes on with its new weights."""
    fake = models.generator(noise)
    doubt = ops.softplus(-models.critic(real)) + ops.softplus(models.critic(ops.stop_gradient(fake)))
    yield "critic", ops.mean(doubt)
    yield "generator", ops.mean(ops.softplus(-models.critic(fake)))


def make_trainer(backend: str | None, **options: Any) -> Trainer:
    models = {
        "generator": nn.Sequential(nn.Linear(NOISE, 128), nn.ReLU(), nn.Linear(128, 64), nn.Tanh()),
        "critic": nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 1)),
    }
    optimizers = {name: optim.Adam(2e-3, betas=(0.5, 0.999)) for name in models}
    return Trainer(models, step=adversarial_step, optimizer=optimizers, backend=backend, **options)


def main(backend: str | None = None, epochs: str = "100") -> None:
    trainer = make_trainer(backend)
    trainer.fit(NoiseAndDigits(), epochs=int(epochs), batch_size=64, log_every="10ep")
    digits = trainer.predict(np.random.default_rng(0).normal(size=(64, NOISE)))
    sheet = digits.reshape(8, 8, 8, 8).transpose(0, 2, 1, 3).reshape(64, 64)
    Image.fromarray((127.5 * (sheet + 1)).astype(np.uint8).repeat(6, 0).repeat(6, 1)).save("gan.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
