"""An optimizer of your own, AdaBelief (Zhuang et al., 2020): `python examples/optimizer_rule.py [torch|tf]`."""

import sys
from dataclasses import dataclass

from sklearn.datasets import load_digits

from polytrain import Trainer, losses, metrics, nn, ops, optim


@dataclass(frozen=True, kw_only=True)
class AdaBelief(optim.Optimizer):
    """Adam, where a step shrinks with the gradient's distance from its mean, and not with its size."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-16
    slots = ("mean", "variance")  # kept for each parameter, as zeros at first
    decoupled = True  # weight decay shrinks the weight, as in AdamW

    def update(self, weight, gradient, slots, context):
        first, second = self.betas
        mean = first * slots["mean"] + (1 - first) * gradient
        variance = second * slots["variance"] + (1 - second) * ops.square(gradient - mean) + self.eps
        spread = ops.sqrt(variance / (1 - second**context.step)) + self.eps
        direction = mean / (1 - first**context.step) / spread
        return weight - context.lr * direction, {"mean": mean, "variance": variance}


def main(backend=None):
    x, y = load_digits(return_X_y=True)
    trainer = Trainer(
        nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
        loss=losses.CrossEntropy(),
        optimizer=AdaBelief(5e-3, weight_decay=0.01, groups=[optim.Group("*.bias", weight_decay=0.0)]),
        metrics={"accuracy": metrics.Accuracy()},
        backend=backend,
    )
    result = trainer.fit((x[::2] / 16, y[::2]), val=(x[1::2] / 16, y[1::2]), epochs=10, batch_size=32)
    return result.metrics["val/accuracy"]


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
