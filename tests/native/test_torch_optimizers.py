"""torch's optimizers and schedulers: closures, sparse gradients, modes, and settings that change at a resume."""

import pytest

from polytrain import Hook, NativeOptimizer, PolytrainError, optim
from tests.support.models import assert_close, assert_identical, rows

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.optim import lr_scheduler  # noqa: E402

from tests.native.test_torch_losses import linear  # noqa: E402
from tests.native.test_torch_models import loader, make, state  # noqa: E402


def by_hand(model, optimizer, batches):
    def closure():
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(x), y)).backward()
        return loss

    for x, y in batches:  # noqa: B007
        optimizer.step(closure)
    return state(model)


def test_lbfgs_searches_along_the_loss_of_all_micro_batches():
    def parts():
        model = linear().double()
        return model, torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    model, optimizer = parts()
    make(model, optimizer=optimizer, accumulate=3, precision="fp64").fit(rows(), steps=2, batch_size=40)
    assert_close(state(model), by_hand(*parts(), [tuple(map(torch.tensor, rows()))] * 2), 1e-9)


def test_lbfgs_is_refused_with_a_changing_loss_scale():
    model = linear()
    with pytest.raises(PolytrainError, match="computes the loss several times"):
        make(model, optimizer=torch.optim.LBFGS(model.parameters()), precision="fp16")


@pytest.mark.parametrize("name", ["SparseAdam", "polytrain"])
def test_sparse_gradients_train_and_resume(name, tmp_path):
    def parts(sparse=True):
        torch.manual_seed(0)
        model = nn.EmbeddingBag(20, 3, sparse=sparse)
        return model, (torch.optim.SparseAdam if sparse else torch.optim.Adam)(model.parameters(), 0.1)

    batches = loader()
    batches.dataset.tensors = torch.arange(64).reshape(32, 2) % 19, batches.dataset.tensors[1]
    for epochs in (1, 2):
        model, optimizer = parts()
        optimizer = optimizer if name == "SparseAdam" else optim.Adam(0.1)
        make(model, optimizer=optimizer, out=tmp_path).fit(batches, epochs=epochs, resume=True)
    assert_close(state(model), by_hand(*parts(name == "SparseAdam"), [*batches] * 2), 1e-6)


def test_schedule_free_optimizer_is_evaluated_saved_and_left_at_its_average(tmp_path):
    schedulefree = pytest.importorskip("schedulefree")

    def parts():
        model = linear()
        return model, schedulefree.AdamWScheduleFree(model.parameters(), 0.1)

    twin, optimizer = parts()
    optimizer.train()
    by_hand(twin, optimizer, [*loader()] * 3)
    optimizer.eval()
    for epochs in (1, 3):
        model, optimizer = parts()
        result = make(model, optimizer=optimizer, out=tmp_path).fit(
            loader(), val=loader(), epochs=epochs, resume=True
        )
    assert_close(state(model), state(twin), 1e-6)
    assert result.metrics["val/loss"] == pytest.approx(make(twin).evaluate(loader())["loss"], abs=1e-6)
    (loaded := make(linear())).load(tmp_path)
    assert_identical(loaded.weights(), state(model))


def rates_of_epoch(epoch, out, schedule=None, hooks=(), **settings):
    model = linear()
    optimizer = torch.optim.SGD(model.parameters(), **settings)
    trainer = make(
        model, optimizer=NativeOptimizer(optimizer, schedule and schedule(optimizer)), out=out, hooks=hooks
    )
    history = trainer.fit(loader(), epochs=epoch, log_every=1, resume=True).history
    return [line["lr"] for line in history[-4:]], optimizer.param_groups[0]


def test_resume_takes_a_new_lr_and_other_new_settings(tmp_path):
    rates_of_epoch(1, tmp_path, lr=0.1, momentum=0.9)
    rates, group = rates_of_epoch(2, tmp_path, lr=0.003, momentum=0.5)
    assert (rates, group["momentum"]) == ([0.003] * 4, 0.5)


@pytest.mark.parametrize(
    ("lr", "schedule"),
    [
        (0.1, lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 30)),
        (0.02, lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 8)),
        (0.1, lambda optimizer: lr_scheduler.StepLR(optimizer, 3)),
        (0.1, lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)),
        (0.1, None),
    ],
)
def test_resume_with_another_schedule_goes_on_as_that_one_would_have(lr, schedule, tmp_path):
    rates_of_epoch(
        1, tmp_path / "parts", lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 8), lr=0.1
    )
    expected = rates_of_epoch(2, tmp_path / "whole", schedule, lr=lr)[0]
    assert rates_of_epoch(2, tmp_path / "parts", schedule, lr=lr)[0] == pytest.approx(expected)


def test_resume_keeps_an_lr_that_a_hook_has_set(tmp_path):
    class Lowering(Hook):
        def after_step(self, state, report):
            if state.step == 2:
                state.trainer.program.optimizer.optimizer.param_groups[0]["lr"] = 0.007

    rates_of_epoch(1, tmp_path, hooks=[Lowering()], lr=0.1)
    assert rates_of_epoch(2, tmp_path, hooks=[Lowering()], lr=0.1)[0] == [0.007] * 4


def test_a_counter_that_state_dict_leaves_out_is_resumed(tmp_path):
    class Decaying(torch.optim.SGD):
        def __init__(self, parameters):
            super().__init__(parameters, 0.5)
            self.steps = 0

        def step(self):
            self.steps += 1
            for parameter in self.param_groups[0]["params"]:
                parameter.grad /= self.steps
            super().step()

    def weights(steps, out):
        trainer = make(model := linear(), optimizer=Decaying(model.parameters()), out=out)
        trainer.fit(rows(), steps=steps, resume=bool(out))
        return trainer.weights()

    weights(2, tmp_path)
    assert_identical(weights(4, tmp_path), weights(4, None))


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
def test_timms_plateau_scheduler_is_given_the_metric_as_its_metric():
    plateau = pytest.importorskip("timm.scheduler").PlateauLRScheduler
    model = torch.nn.Linear(6, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    # The loss falls, which for this scheduler is never a gain.
    scheduler = plateau(optimizer, decay_rate=0.5, patience_t=0, mode="max")
    trainer = make(model, optimizer=NativeOptimizer(optimizer, scheduler, watch="val/loss"))
    trainer.fit(rows(), val=rows(), epochs=3)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * 0.5**2)
