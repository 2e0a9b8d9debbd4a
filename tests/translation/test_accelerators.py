"""A translation is checked with the branches that its device runs. Here the CPU is made to take an accelerator's."""

import numpy as np
import pytest

from polytrain import PolytrainError, Trainer, optim
from polytrain import nn as portable
from polytrain.nn.verifying import Comparison

torch, tf = pytest.importorskip("torch"), pytest.importorskip("tensorflow")
from tensorflow.python.eager import context  # noqa: E402
from torch import nn  # noqa: E402

from polytrain_tf import devices, kernels  # noqa: E402
from polytrain_tf.translation import interpreter  # noqa: E402
from polytrain_tf.translation.observer import Observer  # noqa: E402
from polytrain_torch.translation.capturing import ExportCapturer  # noqa: E402
from tests.translation.models import trainer_of  # noqa: E402


def comparison(layer, shape, device):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    capturer = ExportCapturer([layer], lambda: dict(layer.named_parameters()))
    return Comparison(capturer, Observer(device), "layer", layer, (x,), 1)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(4, 6, 1), (2, 4, 5, 5)),
        (lambda: nn.Conv2d(4, 6, 3, padding=1, groups=2), (2, 4, 5, 5)),
        (lambda: nn.Conv1d(4, 6, 3, stride=2, groups=2), (2, 4, 7)),
        (lambda: nn.Conv3d(2, 3, 3, padding=1), (2, 2, 4, 4, 4)),
        (lambda: nn.ConvTranspose3d(2, 3, 2, stride=2), (2, 2, 3, 3, 3)),
    ],
    ids=["pointwise", "groups", "line", "volume", "transposed volume"],
)
def test_accelerators_convolutions_are_torchs(make, shape):
    torch.manual_seed(0)
    found = comparison(make(), shape, "/device:TPU:0").differences()
    assert len(found.gradients) == 3 and max(found.outputs, *found.gradients.values()) < 1e-5


@pytest.mark.parametrize("part", ["model", "module", "loss"])
def test_fault_in_an_accelerators_branch_is_found_before_training(monkeypatch, part):
    def faulty(x, kernel, layer, on_accelerator, convolve=kernels.convolve):
        return convolve(x, kernel, layer, on_accelerator) * (2 if on_accelerator else 1)

    def smoothed(outputs, targets):
        return nn.functional.conv2d(outputs - targets, outputs.new_ones(1, 1, 2, 2)).square().mean()

    monkeypatch.setattr(kernels, "convolve", faulty)
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)
    x = np.random.default_rng(0).normal(size=(4, 1, 3, 3))
    model = nn.Linear(3, 3) if part == "loss" else nn.Conv2d(1, 1, 1)
    with pytest.raises(PolytrainError, match="does not translate faithfully"):
        if part == "module":
            Trainer(portable.from_torch(model, example=x), backend="tf", device="cpu").predict(x)
        else:
            loss = smoothed if part == "loss" else nn.MSELoss()
            trainer_of(model.double(), loss=loss, optimizer=optim.SGD(0.1)).fit((x, x), steps=1)


def test_check_runs_on_the_gpu_without_tf32_and_on_the_cpu_if_that_has_no_room(monkeypatch):
    seen = []

    def run(*arguments, run=interpreter._run):
        seen.append(
            (context.context().device_name[-5:], tf.config.experimental.tensor_float_32_execution_enabled())
        )
        if "GPU" in seen[-1][0]:
            raise tf.errors.ResourceExhaustedError(None, None, "no room")
        return run(*arguments)

    monkeypatch.setattr(interpreter, "_run", run)
    with devices.without_tf32():
        tf.config.experimental.enable_tensor_float_32_execution(True)
        comparison(nn.Linear(3, 2), (2, 3), "/device:GPU:0").verify("The layer")
        assert seen == [("GPU:0", False), ("CPU:0", False)]
        assert tf.config.experimental.tensor_float_32_execution_enabled()
