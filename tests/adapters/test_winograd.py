"""The faster gradients of 3×3 convolutions, against torch's own in float64."""

import numpy as np
import pytest

from polytrain import losses, nn, optim
from tests.support.models import make

torch = pytest.importorskip("torch")
winograd = pytest.importorskip("polytrain_torch.kernels.winograd")


def assert_near(found, expected):
    assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 4, 8), (2, 13, 7), (1, 30, 41)])
def test_first_and_second_derivatives(monkeypatch, side, shape):
    monkeypatch.setattr(winograd, "_FEWEST_CHANNELS_FOR_INPUTS", 1)
    monkeypatch.setattr(winograd, "_CELLS_IN_THE_CACHE", 500)
    torch.manual_seed(0)
    values = torch.randn(*shape, 3).movedim(-1, 1), torch.randn(5, 3, 3, 3), torch.randn(5)

    def derivatives(convolve, dtype):
        inputs = [value.to(dtype, copy=True).requires_grad_() for value in values]
        first = torch.autograd.grad(convolve(*inputs).mul_(0.1).square().sum(), inputs, create_graph=True)
        return *first, *torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)

    found = derivatives(lambda *inputs: winograd.WinogradConvolution.apply(*inputs, side), torch.float32)
    expected = derivatives(lambda *inputs: torch.conv2d(*inputs, padding=1), torch.float64)
    for pair in zip(found, expected, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize(
    ("options", "uses"),
    [({}, 1), ({"padding": 0}, 0), ({"stride": 2}, 0), ({"dilation": 2}, 0), ({"groups": 2}, 0)],
)
def test_only_plain_convolutions_take_it(monkeypatch, options, uses):
    calls, gradient = [], winograd._kernel_gradient
    monkeypatch.setattr(winograd, "_CPU_GAINS", True)
    monkeypatch.setattr(winograd, "_kernel_gradient", lambda *given: calls.append(1) or gradient(*given))
    x = np.random.default_rng(0).normal(size=(4, 17, 18, 128))

    def update(precision):
        layers = nn.Conv2d(128, 64, 3, **{"padding": 1} | options), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        settings = {"loss": losses.CrossEntropy(), "optimizer": optim.SGD(100.0), "precision": precision}
        trainer = make("torch", nn.Sequential(*layers), **settings)
        trainer.fit((x, np.arange(4)), steps=1, batch_size=4)
        return torch.tensor(trainer.weights()["0.weight"])

    assert_near(update("fp32"), update("fp64"))
    assert len(calls) == uses
