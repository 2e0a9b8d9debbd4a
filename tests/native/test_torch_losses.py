"""A torch loss means what it means in torch, however its batch is split."""

from dataclasses import dataclass

import pytest

from polytrain import PolytrainError, Trainer, losses, optim
from tests.support.models import assert_close, assert_identical, mlp, rows

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from tests.native.test_random_torch_runs import LOSSES, Plan, Uncertain, make_loader  # noqa: E402
from tests.native.test_torch_models import loader, make, state  # noqa: E402


def linear(inputs=6, outputs=3):
    torch.manual_seed(0)
    return nn.Linear(inputs, outputs)


@pytest.mark.parametrize("name", sorted(LOSSES.keys() - {"broadcasting"}))
def test_uneven_micro_batches_give_the_whole_batchs_update_and_value(name):
    kind, make_loss = LOSSES[name]
    x, y = make_loader(Plan(*[None] * 10)._replace(loss=name, batch_size=1)).dataset.tensors
    (loss, by_hand), (model, twin) = (
        make_loss(),
        (linear(4, 1 if kind == "values" else 3).double() for _ in "ab"),
    )
    (value := by_hand(twin(x), y)).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    trainer = make(model, loss=loss, accumulate=3, precision="fp64")
    assert trainer.evaluate((x, y), batch_size=5)["loss"] == pytest.approx(value.item(), abs=1e-12)
    trainer.fit((x, y), steps=1, batch_size=len(x))
    assert_close(state(model), state(twin), 1e-12)


def test_loss_trains_its_own_parameters_which_are_resumed_and_not_exported(tmp_path):
    def fit(epochs, out):
        trainer = make(linear(), loss=(loss := Uncertain()), optimizer=optim.Adam(0.05), out=out)
        trainer.fit((rows()[0], rows()[0][:, :3]), epochs=epochs, resume=True)
        assert trainer.weights().keys() == {"weight", "bias"}
        return trainer.weights() | state(loss)

    fit(1, tmp_path / "parts")
    assert_identical(whole := fit(2, tmp_path / "whole"), fit(2, tmp_path / "parts"))
    assert whole["log_variance"].all()
    make(linear()).load(tmp_path / "whole")


def test_loss_parameters_that_the_optimizer_lacks_are_named():
    model = linear()
    with pytest.warns(UserWarning, match="not in the optimizer.*log_variance"):
        make(model, loss=Uncertain(), optimizer=torch.optim.SGD(model.parameters(), 0.1))


def test_loss_with_parameters_is_refused_beside_a_portable_model():
    with pytest.raises(PolytrainError, match="Uncertain has weights of its own"):
        Trainer(mlp(), loss=Uncertain(), backend="torch")


@pytest.mark.parametrize("loss", [lambda out, y: (out - y).abs().mean(), lambda out, y: nn.MSELoss()(out, y)])
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_function_that_broadcasts_is_refused_before_an_update(loss):
    before = state(model := linear(6, 1))
    with pytest.raises(PolytrainError, match=r"outputs of shape \(8, 1\) against targets of shape \(8,\)"):
        make(model, loss=loss).fit(loader(), epochs=1)
    assert_identical(state(model), before)


def test_loss_over_all_pairs_of_rows_is_trained_when_it_writes_both_axes_out():
    def ranking(outputs, targets):
        return ((outputs - outputs.T) * (targets[None] - targets[:, None])).sigmoid().mean()

    assert make(linear(6, 1), loss=ranking).fit(loader(), epochs=1).step == 4


@pytest.mark.parametrize("loss", [nn.L1Loss(), losses.MSE()])
def test_elementwise_loss_refuses_targets_of_another_size(loss):
    with pytest.raises(PolytrainError, match="shape"):
        make(linear(), loss=loss).fit((rows()[0], rows()[0][:, :1]), epochs=1)


@dataclass
class Output:
    logits: torch.Tensor


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_class_of_the_outputs_reaches_the_loss_in_every_precision(precision):
    seen = set()

    def loss(outputs, targets):
        seen.add((type(outputs), outputs.logits.dtype))
        return nn.functional.cross_entropy(outputs.logits, targets)

    (model := linear()).register_forward_hook(lambda module, inputs, logits: Output(logits))
    make(model, loss=loss, precision=precision).fit(loader(), val=rows(8), epochs=1)
    assert seen == {(Output, torch.float32)}


def test_network_in_a_loss_is_not_trained_on_a_guess():
    class Perceptual(torch.nn.Sequential):
        def forward(self, outputs, targets):
            return super().forward(outputs).square().mean()

    loss = Perceptual(*(torch.nn.Linear(3, 3) for _ in range(3)))
    with pytest.raises(PolytrainError, match="holds a network"):
        make(linear(), loss=loss)
    make(linear(), loss=loss.requires_grad_(False))
