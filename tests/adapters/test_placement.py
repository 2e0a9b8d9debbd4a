"""Whatever the user gave reaches the GPU, and gives the CPU's numbers there."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from polytrain import Device, PolytrainError, Trainer, losses, metrics, nn, optim, pick
from tests.support.models import At, assert_close, make, rows
from tests.support.processes import in_fresh_interpreter

torch = pytest.importorskip("torch")
functional = torch.nn.functional
EXACT = Device("cuda", tf32=False)


def net(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(
        torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8), torch.nn.Tanh(), torch.nn.Linear(8, 3)
    )


def teacher():
    return net(1).requires_grad_(False).eval()


def class_weights():
    return torch.tensor([1.0, 2.0, 3.0])


class Distillation(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher, self.unregistered, self.scale = teacher(), [teacher()], class_weights()

    def forward(self, model, batch):
        targets = self.teacher(batch[0]) + self.unregistered[0](batch[0]) * self.scale
        return functional.mse_loss(model(batch[0]), targets)


def closure_with_teachers():
    teachers = {"a": teacher()}

    def average(x):
        return sum(teachers[name](x) for name in "a")

    return lambda model, batch: functional.mse_loss(model(batch[0]), average(batch[0]))


def closure_with_weights():
    weights = class_weights()
    return lambda outputs, targets: functional.cross_entropy(outputs * (weights / weights.sum())[None], targets)


def teacher_and_prior_in_an_object():
    parts = SimpleNamespace(
        teacher=teacher(), prior=torch.distributions.Normal(torch.zeros(3), class_weights(), False)
    )
    return lambda model, batch: -parts.prior.log_prob(model(batch[0]) - parts.teacher(batch[0])).mean()


def one_hot(targets):
    return functional.one_hot(targets, 3).float()


LOSSES = {
    "buffer": lambda: pick(torch.nn.BCEWithLogitsLoss(pos_weight=class_weights()), target=one_hot),
    "class weights": lambda: torch.nn.CrossEntropyLoss(class_weights()),
    "partial": lambda: losses.Sum(a=partial(functional.cross_entropy, weight=class_weights())),
    "teacher": Distillation,
    "closure with teachers": closure_with_teachers,
    "closure with weights": closure_with_weights,
    "object": teacher_and_prior_in_an_object,
}


def numbers(device, model=None, steps=6, **options):
    trainer = make("torch", model or net(), device=device, **{"metrics": {}} | options)
    result = trainer.fit(rows(32), val=rows(16, 1), steps=steps, batch_size=8, resume="out" in options)
    return trainer.weights() | result.metrics


@pytest.mark.parametrize("compile", [None, "cuda-graphs"])
@pytest.mark.parametrize("name", LOSSES)
def test_loss_with_tensors_of_its_own(gpu, name, compile):
    assert_close(
        numbers(EXACT, loss=LOSSES[name](), compile=compile), numbers("cpu", loss=LOSSES[name]()), 1e-3
    )


def test_portable_model_shares_its_loss_with_a_trainer_on_the_cpu(gpu):
    loss = LOSSES["buffer"]()
    trainers = [make("torch", loss=loss, device=device) for device in (EXACT, "cpu")]
    on_gpu, on_cpu = (trainer.fit(rows(), steps=3).metrics for trainer in trainers)
    assert_close(on_gpu, on_cpu, 1e-4)


def test_what_a_loss_keeps_on_the_host_stays_there(gpu):
    data, history, judge = torch.ones(100, 6), torch.zeros(1), teacher()

    def loss(model, batch):
        value = functional.mse_loss(model(batch[0]), judge(batch[0].cpu()).to(batch[0].device)) / len(data)
        history[:] = value.detach()
        return value

    numbers(gpu, loss=loss)
    assert data.is_cpu and history.is_cpu and history > 0 and judge[0].weight.is_cpu


@pytest.mark.parametrize("compile", [None, "cuda-graphs"])
def test_host_tensor_stays_joined_to_what_shares_its_memory(gpu, compile):
    def run(device, compile):
        array, total = np.ones(3, np.float32), torch.zeros(3)
        weights = torch.from_numpy(array)

        def loss(outputs, targets):
            total.lerp_(outputs.detach().mean(0), 0.1)
            return functional.cross_entropy(outputs * weights - total, targets)

        return numbers(device, steps=10, loss=loss, compile=compile, hooks=[At(5, lambda state: array.fill(3))])

    assert_close(run(EXACT, compile), run("cpu", None), 1e-3)


def test_write_into_a_view_on_the_host_is_refused(gpu):
    table = torch.zeros(2, 3)
    with pytest.raises(PolytrainError, match="add_ writes values from cuda:0 into a view"):
        numbers(
            gpu, loss=lambda outputs, targets: (outputs - table[0].add_(outputs[0].detach())).square().mean()
        )


def test_step_and_metric_with_tensors_of_their_own(gpu):
    class Weighed:
        def __init__(self):
            self.weights, self.network = class_weights(), teacher()

        def reduce(self, outputs, targets):
            return (self.network[3](outputs.repeat(1, 3)[:, :8]) * self.weights).sum()

        def empty(self):
            return 0.0

        def update(self, state, reduced):
            return state + float(reduced)

        merge = update

        def compute(self, state):
            return state

    def run(device):
        judge = teacher()

        def step(models, inputs, targets):
            yield "student", functional.mse_loss(models.student(inputs), judge(inputs))

        options = {"optimizer": {"student": optim.SGD(0.1)}, "metrics": {"sum": Weighed()}}
        return numbers(device, {"student": net()}, loss=None, step=step, **options)

    assert_close(run(EXACT), run("cpu"), 1e-3)


def test_metric_that_serves_as_the_loss_too(gpu):
    torchmetrics = pytest.importorskip("torchmetrics")

    def run(device):
        error = pick(torchmetrics.MeanSquaredError(), target=one_hot)
        return numbers(device, loss=error, metrics={"error": error})

    assert_close(run(EXACT), run("cpu"), 1e-3)


@pytest.mark.parametrize("move", ["cpu", "cpu and back", "another trainer", "hook"])
def test_model_that_was_moved_trains_on_and_a_skipped_step_is_still_undone(gpu, move):
    x, y = rows(32)
    x[-1] = np.nan

    def run(move):
        model = net()
        hooks = [At(2, lambda state: model.cpu())] if move == "hook" else []
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        trainer = make("torch", model, optimizer=optimizer, device=EXACT, hooks=hooks)
        trainer.fit((x, y), steps=3 if hooks else 2, batch_size=8, shuffle=False)
        if move == "another trainer":
            Trainer(model, device="cpu").predict(x)
        elif move in ("cpu", "cpu and back"):
            model.cpu().to("cpu" if move == "cpu" else gpu)
        assert trainer.fit((x, y), steps=6, batch_size=8, shuffle=False).metrics["train/skipped_steps"] == 1
        return trainer.weights() | {"outputs": trainer.predict(x[:4])}

    assert_close(run(move), run(None), 1e-4)


class Centred(torch.nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(6, 3)
        self.centre, self.seen, self.generator = None, [], torch.Generator().manual_seed(0)

    def forward(self, x):
        if self.training:
            self.centre = x.mean(0) if self.centre is None else 0.9 * self.centre + 0.1 * x.mean(0)
            self.seen = [torch.stack([*self.seen, x[0].cpu()]).mean(0)] if self.keeps_on_host else []
            x = x * torch.rand((), generator=self.generator)
        return super().forward(x if self.centre is None else x - self.centre)

    def get_extra_state(self):
        return {"centre": self.centre, "seen": self.seen, "generator": self.generator.get_state()}

    def set_extra_state(self, state):
        self.centre, self.seen = state["centre"], state["seen"]
        self.generator.set_state(state["generator"])


@pytest.mark.parametrize(("first", "second"), [(EXACT, EXACT), ("cpu", EXACT), (EXACT, "cpu")])
def test_extra_state_comes_back_where_it_is_used(gpu, tmp_path, first, second):
    Centred.keeps_on_host = first == EXACT
    numbers(first, Centred(), 4, out=tmp_path)
    found, expected = numbers(second, Centred(), 8, out=tmp_path), numbers("cpu", Centred(), 8)
    assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_binary_cross_entropy_inside_autocast(gpu, precision):
    def loss(model, batch):
        return functional.binary_cross_entropy(model(batch[0]).sigmoid(), one_hot(batch[1]))

    found, expected = (numbers(device, loss=loss, precision=precision) for device in (gpu, "cpu"))
    assert_close(found, expected, 0.05)
    with pytest.raises(RuntimeError, match="unsafe to autocast"), torch.autocast("cuda"):
        functional.binary_cross_entropy(*torch.rand(2, 3, device=gpu))


def _settings_after(options):
    torch.backends.fp32_precision, cudnn = "tf32", torch.backends.cudnn
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    make("torch", device=Device("cuda", **options)).fit(rows(), steps=1)
    found = [kernels.fp32_precision for kernels in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)]
    return [*found, cudnn.benchmark, options and cudnn.allow_tf32]


def _settings():
    return [_settings_after(options) for options in ({}, {"tf32": False, "tune": True})]


def test_tf32_and_cudnn_are_left_alone_unless_asked_for(gpu):
    assert in_fresh_interpreter(_settings) == [
        ["ieee", "tf32", "tf32", False, {}],
        ["ieee"] * 3 + [True, False],
    ]


def _keras_losses():
    import keras

    def final_loss(device):
        model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(3, kernel_initializer="ones")])
        model.compile(keras.optimizers.Adam(0.1), "mse", metrics=["mae"])
        x = rows()[0]
        return (
            Trainer(model, device=device, progress=False).fit((x, x[:, :3]), val=(x, x[:, :3]), steps=3).metrics
        )

    return [
        final_loss(device) for device in ("cpu", Device(f"cuda:{torch.cuda.device_count() - 1}", tf32=False))
    ]


def test_keras_follows_the_trainers_device(gpu, monkeypatch):
    from importlib.util import find_spec

    if not find_spec("keras"):
        pytest.skip("needs Keras")
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    assert_close(*in_fresh_interpreter(_keras_losses), 1e-3)


def test_trainers_on_two_gpus_each_seed_their_own(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")

    def weights(device, other):
        model = nn.Sequential(nn.Dropout(0.5), nn.Linear(6, 3))
        helper = At(1, lambda state: make("torch", model, device=other, seed=1).fit(rows(), steps=1))
        trainer = make("torch", model, device=device, hooks=[helper] if other else [], compile="cuda-graphs")
        torch.rand(3, device=device)
        trainer.fit(rows(32), steps=6, batch_size=8)
        return trainer.weights()

    assert_close(weights("cuda:0", "cuda:1"), weights("cuda:0", None), 1e-6)
    assert_close(weights("cuda:1", "cuda:0"), weights("cuda:1", None), 1e-6)
    assert torch.cuda.current_device() == 0


def test_process_that_trains_alone_takes_the_gpu_of_its_local_rank(gpu, monkeypatch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    launcher = {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
    for name, value in launcher.items():
        monkeypatch.setenv(name, str(value))
    numbers("auto", model := net(), strategy="single", steps=1)
    assert model[0].weight.device == torch.device("cuda:1")


def test_only_a_wrapper_that_picks_may_hold_code_of_the_users():
    """Watching that code's operations slows each step on a GPU."""
    from polytrain.metrics.base import WrappedMetric
    from polytrain_torch.step.placement import _is_users

    assert not _is_users(WrappedMetric())
    assert _is_users(pick(metrics.Accuracy(), output=0))
