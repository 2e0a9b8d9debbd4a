"""Both backends against a hand-written torch loop, and so against each other."""

import numpy as np
import pytest

from polytrain import optim
from tests.support.models import assert_close, changing_lr, convnet, images, make, mlp, rows

torch = pytest.importorskip("torch")

OPTIMIZERS = {
    "sgd": ("SGD", {"weight_decay": 0.01}),
    "momentum": ("SGD", {"momentum": 0.9, "weight_decay": 0.01}),
    "nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "adam": ("Adam", {"weight_decay": 0.01, "betas": (0.8, 0.99)}),
    "adamw": ("AdamW", {"weight_decay": 0.1}),
}


def torch_mlp():
    return torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Tanh(), torch.nn.Linear(12, 3))


def torch_convnet():
    tn = torch.nn
    first = [tn.Conv2d(2, 4, 3, 2, 1, bias=False), tn.BatchNorm2d(4), tn.ReLU(), tn.MaxPool2d(3, 2, 1)]
    return tn.Sequential(*first, tn.Flatten(), tn.Identity(), tn.Linear(16, 3))


MODELS = {"mlp": (mlp, torch_mlp, rows), "convnet": (convnet, torch_convnet, images)}


def by_hand(net, weights, data, make_optimizer, schedule, steps, clip_norm=None):
    dtype = torch.tensor(weights["0.weight"]).dtype
    net.to(dtype).load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    optimizer = make_optimizer(net)
    scales = [group.get("scale", 1) for group in optimizer.param_groups]
    batches = list(
        zip(
            torch.tensor(data[0], dtype=dtype).movedim(-1, 1).split(16),
            torch.tensor(data[1]).split(16),
            strict=True,
        )
    )
    for step in range(steps):
        x, y = batches[step % len(batches)]
        for group, scale in zip(optimizer.param_groups, scales, strict=True):
            group["lr"] = schedule(step) * scale
        net.zero_grad()
        torch.nn.functional.cross_entropy(net(x), y).backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(net.parameters(), clip_norm)
        optimizer.step()
    return {name: value.numpy() for name, value in net.state_dict().items()}


@pytest.mark.parametrize(
    ("model", "optimizer", "precision", "steps", "tolerance"),
    [
        *(("mlp", optimizer, "fp64", 200, 1e-9) for optimizer in OPTIMIZERS),
        ("convnet", "momentum", "fp64", 200, 1e-9),
        ("convnet", "adamw", "fp64", 200, 1e-9),
        ("mlp", "nesterov", "fp32", 10, 1e-4),
        ("convnet", "adam", "fp32", 10, 1e-4),
    ],
)
def test_weights_equal_a_hand_written_loops(backend, model, optimizer, precision, steps, tolerance):
    portable, native, data = MODELS[model]
    kind, options = OPTIMIZERS[optimizer]
    trainer = make(
        backend, portable(), optimizer=getattr(optim, kind)(changing_lr(), **options), precision=precision
    )
    start = trainer.weights()
    trainer.fit(data(), steps=steps, batch_size=16, shuffle=False)
    expected = by_hand(
        native(),
        start,
        data(),
        lambda net: getattr(torch.optim, kind)(net.parameters(), 1, **options),
        changing_lr(),
        steps,
    )
    # Half of the promise for each backend bounds the difference between the two.
    assert_close(trainer.weights(), expected, tolerance / 2)
    assert np.abs(expected["0.weight"] - start["0.weight"]).max() > 10 * tolerance


def test_groups_freezing_and_clipping_equal_torchs(backend):
    groups = [optim.Group("0.bias", frozen=True), optim.Group("0.*", lr_scale=0.1, weight_decay=0.0)]
    optimizer = optim.AdamW(changing_lr(), weight_decay=0.2, groups=groups)
    trainer = make(backend, optimizer=optimizer, precision="fp64", clip_norm=0.3)
    start = trainer.weights()
    result = trainer.fit(rows(), steps=50, batch_size=16, shuffle=False)

    def make_optimizer(net):
        net[0].bias.requires_grad_(False)
        first = {"params": [net[0].weight], "scale": 0.1, "weight_decay": 0.0}
        return torch.optim.AdamW([first, {"params": net[2].parameters()}], weight_decay=0.2)

    assert_close(
        trainer.weights(), by_hand(torch_mlp(), start, rows(), make_optimizer, changing_lr(), 50, 0.3), 1e-10
    )
    assert result.metrics["train/grad_norm"] > 0.3
    assert result.metrics["lr/0"] == pytest.approx(0.1 * changing_lr()(49))


def test_backends_start_equal_and_stay_equal_with_shuffling(both_backends):
    model = convnet()
    trainers = [
        make(name, model, optimizer=optim.Adam(changing_lr()), precision="fp64", seed=3)
        for name in ("torch", "tf")
    ]
    assert_close(trainers[0].weights(), trainers[1].weights(), 0)
    results = [trainer.fit(images(), val=images(9, 1), steps=200, batch_size=16) for trainer in trainers]
    assert_close(trainers[0].weights(), trainers[1].weights(), 1e-9)
    for first, second in zip(*(result.history for result in results), strict=True):
        assert_close(first, second, 1e-9)
