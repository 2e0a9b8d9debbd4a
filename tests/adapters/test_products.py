"""Matrix products on oneDNN, against torch's own."""

import copy

import numpy as np
import pytest

from polytrain import Device, Trainer, losses, nn, optim
from tests.support.models import At, make

torch = pytest.importorskip("torch")
products = pytest.importorskip("polytrain_torch.kernels.products")
speed = pytest.importorskip("polytrain_torch.speed")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint

pytestmark = pytest.mark.skipif(not products.HAS_ONEDNN, reason="needs oneDNN on an x86 CPU")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Small products take the path too, on any CPU."""
    seen, multiply = [], products._multiply
    monkeypatch.setattr(products, "CPU_GAINS", True)
    monkeypatch.setattr(products, "_SHORTEST_SIDE", 2)
    monkeypatch.setattr(products, "_FEWEST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(products, "_multiply", lambda *given: seen.append(1) or multiply(*given))
    torch.manual_seed(0)
    return seen


def assert_near(found, expected):
    assert found.shape == expected.shape and (found - expected).norm() < 1e-5 * expected.norm()


LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "part of a larger one": lambda x: torch.cat([x + 1, x])[len(x) :],
    "expanded": lambda x: x[:1].expand(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("shape", "outputs"), [((7, 5), 9), ((2, 3, 4, 40), 17), ((6, 6), 6)])
def test_values_and_two_derivatives(calls, layout, shape, outputs):
    values = torch.randn(shape), torch.randn(outputs, shape[-1]), torch.randn(outputs)

    def derivatives(linear, dtype):
        inputs = [value.to(dtype, copy=True).requires_grad_() for value in values]
        y = linear(*map(LAYOUTS[layout], inputs)).mul_(0.1)
        of_sum = torch.autograd.grad(y.sum(), inputs, retain_graph=True)
        first = torch.autograd.grad(y.square().sum(), inputs, create_graph=True)
        return (
            y,
            *of_sum,
            *first,
            *torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs),
        )

    found = derivatives(products.linear, torch.float32)
    for pair in zip(found, derivatives(torch.nn.functional.linear, torch.float64), strict=True):
        assert_near(*pair)
    assert calls == [1]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_all_but_plain_float32_is_left_to_torch(calls):
    x, weight = torch.randn(2, 4, 5), torch.randn(3, 5)
    assert_near(torch.vmap(lambda row: products.linear(row, weight, None))(x), x @ weight.T)
    assert_near(products.linear(x.double(), weight.double(), None), x @ weight.T)
    assert_near(products.linear(x[0].to_sparse(), weight, None), x[0] @ weight.T)
    assert_near(products.linear(x, weight, torch.ones(1)), x @ weight.T + 1)
    assert_near(products.matmul(x, x.mT), x @ x.mT)
    assert products.linear(torch.nested.nested_tensor([x[0], x[1, :2]]), weight, None).is_nested
    with torch.autocast("cpu"):
        assert products.linear(x, weight, None).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        products.linear(x[0].T, weight, None)
    assert not calls


def test_a_portable_transformer_takes_the_same_step(calls):
    x = np.random.default_rng(0).normal(size=(4, 6, 16))

    def update(precision):
        model = nn.Sequential(
            nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0), nn.Flatten(), nn.Linear(96, 4)
        )
        trainer = make(
            "torch", model, loss=losses.CrossEntropy(), optimizer=optim.SGD(1.0), precision=precision
        )
        trainer.fit((x, np.arange(4)), steps=1, batch_size=4)
        return torch.cat([torch.tensor(weight).flatten() for weight in trainer.weights().values()])

    assert_near(update("fp32"), update("fp64"))
    assert len(calls) >= 7


class Doubling(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        normed = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(8, 8))
        self.first = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.ReLU(inplace=True), normed)
        self.again, self.last = torch.nn.Linear(8, 12, bias=False), Doubling(12, 3)

    def forward(self, x):
        return self.last(checkpoint(self.again, self.first(x), use_reentrant=False))


@pytest.mark.parametrize("is_asked", [False, True])
def test_a_torch_model_trains_as_by_hand_and_is_left_as_it_was(calls, is_asked):
    model, x, y = Net(), torch.randn(6, 5), torch.randn(6, 3)
    by_hand, changed = copy.deepcopy(model), []
    torch.nn.functional.mse_loss(by_hand(x), y).backward()
    torch.optim.SGD(by_hand.parameters(), 1.0).step()

    def look(state):
        changed.append(any("forward" in vars(module) for module in model.modules()))

    options = {"device": Device("cpu", onednn_linear=is_asked), "hooks": [At(1, look)], "progress": False}
    trainer = Trainer(model, loss=torch.nn.MSELoss(), optimizer=optim.SGD(1.0), backend="torch", **options)
    trainer.fit((x.numpy(), y.numpy()), steps=1, batch_size=6)
    assert len(calls) == 4 * is_asked
    assert_near(torch.tensor(trainer.predict(x.numpy())), by_hand.eval()(x))
    look(None)
    assert len(calls) == 7 * is_asked and changed == [False, False]
    for pair in zip(model.parameters(), by_hand.parameters(), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize(
    ("width", "options", "is_offered"), [(64, {}, True), (4, {}, False), (64, {"precision": "bf16"}, False)]
)
def test_tune_tries_it_where_it_can_pay(width, options, is_offered):
    model = torch.nn.Linear(width, width)
    trainer = Trainer(
        model, loss=losses.MSE(), optimizer=optim.SGD(1.0), backend="torch", device="cpu", **options
    )
    assert ({"onednn_linear": True} in speed.ways_to_run(trainer.program)) == is_offered
