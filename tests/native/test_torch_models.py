"""torch's own models, losses, optimizers and loaders, beside loops written by hand."""

import copy

import numpy as np
import pytest

from polytrain import (
    Device,
    NativeOptimizer,
    PolytrainError,
    Trainer,
    data,
    hooks,
    losses,
    metrics,
    optim,
    pick,
)
from tests.support.models import DEVICE, assert_close, assert_identical, mlp, rows

torch = pytest.importorskip("torch")
from torch.optim import lr_scheduler  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset  # noqa: E402


def make(model, **options):
    options = {"loss": torch.nn.CrossEntropyLoss(), "optimizer": optim.SGD(0.1), "device": DEVICE} | options
    return Trainer(model, progress=False, **options)


def small(dropout=0.0):
    torch.manual_seed(0)
    layers = torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(dropout), torch.nn.Linear(8, 3)
    return torch.nn.Sequential(*layers)


def loader(x=None, y=None, **options):
    x, y = rows(32) if x is None else (x, y)
    return DataLoader(TensorDataset(torch.tensor(x).float(), torch.tensor(y)), batch_size=8, **options)


def state(model):
    return {name: tensor.cpu().numpy().copy() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_model_with_its_own_shuffling_loader_ends_as_the_hand_written_loop(library):
    package = pytest.importorskip(library)
    model = (
        package.create_model("test_resnet", num_classes=3)
        if library == "timm"
        else package.models.resnet18(num_classes=3)
    )
    batches = loader(np.random.default_rng(0).normal(size=(16, 3, 32, 32)), rows(16)[1], shuffle=True)

    def parts(net):
        optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9, weight_decay=1e-3)
        return optimizer, lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=6)

    twin = copy.deepcopy(model)
    optimizer, scheduler = parts(twin)
    torch.manual_seed(1)
    for x, y in (batch for _ in range(3) for batch in batches):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(twin(x), y).backward()
        last_lr = optimizer.param_groups[0]["lr"]
        optimizer.step()
        scheduler.step()

    torch.manual_seed(1)
    trainer = make(model, optimizer=parts(model))
    result = trainer.fit(batches, epochs=3)
    assert trainer.native is model and not model.training and result.metrics["lr"] == last_lr
    assert_close(state(model), state(twin), 1e-5)
    assert_identical(trainer.weights(), state(model))


SCHEDULED = {
    "one cycle": lambda optimizer: (optimizer, lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20)),
    "by epoch": lambda optimizer: NativeOptimizer(
        optimizer, lr_scheduler.MultiStepLR(optimizer, [1, 3]), every="1ep"
    ),
    "plateau": lambda optimizer: NativeOptimizer(
        optimizer, lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0, threshold=1), watch="val/loss"
    ),
    "chained": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)], [3]
    ),
}


@pytest.mark.parametrize("scheduled", SCHEDULED)
def test_resume_at_an_epochs_end_is_exact_with_dropout_a_scheduler_and_a_shuffling_loader(scheduled, tmp_path):
    def fit(epochs, out):
        model = small(0.3)
        trainer = make(
            model, optimizer=SCHEDULED[scheduled](torch.optim.Adam(model.parameters(), 0.05)), out=out
        )
        result = trainer.fit(loader(shuffle=True), val=rows(8), epochs=epochs, resume=True)
        return state(model) | {"lr": result.metrics["lr"]}

    fit(2, tmp_path / "parts")
    whole = fit(5, tmp_path / "whole")
    assert_identical(fit(5, tmp_path / "parts"), whole)
    assert whole["lr"] < 0.04


def test_torchs_cross_entropy_gives_one_update_however_the_batch_is_split():
    x, y = rows(24)
    y[:7] = -100

    def fit(accumulate):
        torch.manual_seed(0)
        loss = torch.nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 3.0]))
        trainer = make(torch.nn.Linear(6, 3), loss=loss, accumulate=accumulate, precision="fp64")
        trainer.fit((x, y), steps=3, batch_size=24, shuffle=False)
        expected = loss.cpu().double()(trainer.native.cpu()(torch.tensor(x)), torch.tensor(y)).item()
        assert trainer.evaluate((x, y), batch_size=5)["loss"] == pytest.approx(expected, abs=1e-12)
        return trainer.weights()

    assert_close(fit(3), fit(1), 1e-12)


class Segmenter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.LazyConv2d(3, 3, padding=1)

    def forward(self, x):
        return {"out": self.conv(x), "aux": x}


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            image = torch.randn(2, 4, 4)
            yield {"image": image, "mask": (image[0] > 0).long(), "file": "a.png"}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_lazy_model_learns_from_endless_dict_batches_through_picked_parts(precision):
    torch.manual_seed(0)
    model, batches = Segmenter(), DataLoader(Endless(), batch_size=8)
    trainer = make(
        model,
        loss=pick(losses.CrossEntropy(class_axis=1), output="out", target="mask"),
        metrics={"accuracy": pick(metrics.Accuracy(class_axis=1), output="out", target="mask")},
        optimizer=optim.Adam(0.1),
        device=Device(DEVICE, channels_last=True),
        precision=precision,
    )
    result = trainer.fit(
        data.Loader(batches, inputs="image"),
        val=data.Loader(iter([next(iter(batches))]), inputs="image"),
        steps=60,
        eval_every=None,
    )
    assert result.metrics["val/accuracy"] > 0.9
    assert (
        model.conv.weight.is_contiguous(memory_format=torch.channels_last)
        and model.conv.weight.dtype == torch.float32
    )


def test_precise_batch_norm_sets_the_datas_statistics():
    model, (x, y) = small(), rows(32)
    make(model, hooks=[hooks.PreciseBatchNorm((x, y), batch_size=8)]).fit((x, y), val=(x, y), steps=2)
    seen = model.cpu()[0](torch.tensor(x).float()).detach()
    torch.testing.assert_close((model[1].running_mean, model[1].running_var), (seen.mean(0), seen.var(0)))


def test_errors_from_inside_the_model_gain_the_likely_cause():
    with pytest.raises(ValueError, match="drop_last=True"):
        make(small(), accumulate=2).fit(rows(13), epochs=1, batch_size=8)
    with pytest.raises(Exception, match="Leave out any targets"):
        make(small()).predict(rows())


def test_step_that_is_not_finite_changes_nothing_under_a_native_optimizer():
    model, (x, y) = small(), rows(8)
    before = state(model)
    trainer = make(model, optimizer=torch.optim.Adam(model.parameters()))
    with pytest.raises(PolytrainError, match="not finite in 1 of 1 steps"):
        trainer.fit((x * np.nan, y), steps=1)
    assert_identical(state(model), before)


def test_own_step_with_native_parts_ends_as_the_hand_written_gan():
    def parts():
        torch.manual_seed(0)
        models = {"generator": torch.nn.Linear(6, 6), "critic": torch.nn.Linear(6, 1)}
        return models, {name: torch.optim.Adam(model.parameters(), 0.05) for name, model in models.items()}

    def step(models, noise, real):
        softplus, fake = torch.nn.functional.softplus, models["generator"](noise)
        yield "critic", (softplus(-models["critic"](real)) + softplus(models["critic"](fake.detach()))).mean()
        yield "generator", softplus(-models["critic"](fake)).mean()

    batches = loader(rows(32)[0], rows(32, 1)[0].astype(np.float32))
    expected, optimizers = parts()
    for batch in batches:
        for name, loss in step(expected, *batch):
            optimizers[name].zero_grad()
            loss.backward()
            optimizers[name].step()
    models, optimizers = parts()
    result = make(models, loss=None, step=step, optimizer=optimizers).fit(batches, epochs=1)
    assert {"train/loss/critic", "train/loss/generator", "lr/critic"} <= result.metrics.keys()
    for name, model in models.items():
        assert_close(state(model), state(expected[name]), 1e-6)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (
            lambda: make(small(), optimizer=torch.optim.SGD(small().parameters())),
            "6 parameters are not the model's",
        ),
        (lambda: make(mlp(), optimizer=torch.optim.SGD(small().parameters())), "such as optim.Adam"),
        (lambda: make(small().double()), "float64 weights"),
        (
            lambda: make(
                small(), optimizer=lr_scheduler.ReduceLROnPlateau(torch.optim.SGD(small().parameters()))
            ),
            "watch=",
        ),
        (
            lambda: make(small(), loss=pick(losses.CrossEntropy(), output="out")).fit(rows(), steps=1),
            "output='out' is no part",
        ),
        (lambda: make(small()).fit((rows()[0], rows()[1] + 1), steps=1), "hold the label 3"),
        (lambda: make(Segmenter()).weights(), "no weights yet"),
    ],
)
def test_mistakes_say_what_to_do(attempt, message):
    with pytest.raises(PolytrainError, match=message):
        attempt()
