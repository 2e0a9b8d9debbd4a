"""No step makes the host wait for the device, and an evaluation waits once. The simulated GPU counts the waits."""

from collections import Counter

import numpy as np
import pytest

from polytrain import Device, Hook, Trainer, hooks, metrics, optim
from polytrain.families.assembly import Training
from tests.support.models import assert_close, make, rows
from tests.support.recipes import SMALL_RECIPES, small_recipe
from tests.support.transformers import tokens, transformer

torch = pytest.importorskip("torch")
precisions = pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])


class Waits(Hook):
    """Those of the steps after `start`, without the ones in the libraries that a model is written in."""

    waits = False

    def __init__(self, simulator, start=1):
        self.simulator, self.start, self.found = simulator, start, None

    def after_step(self, state, report):
        if state.step == self.start:
            self.simulator.clear_counts()
        counts = self.simulator.waits.items()
        self.found = Counter({key: count for key, count in counts if "transformers/" not in key[1]})


class EvaluationWaits(Hook):
    def __init__(self, simulator):
        self.simulator = simulator

    def before_eval(self, state):
        self.simulator.clear_counts()

    def after_eval(self, state, scores):
        self.count, self.scores = sum(self.simulator.waits.values()), scores


def fit(trainer, data, steps, batch_size, val=None):
    return trainer.fit(data, val=val, steps=steps, batch_size=batch_size, eval_every=None, log_every=100)


@precisions
@pytest.mark.parametrize("name", SMALL_RECIPES)
def test_family(simulator, name, precision):
    settings = {"precision": precision, "accumulate": 2, "clip_norm": 1.0, "model__dropout": 0.1}
    training = Training(small_recipe(name, data__synthetic=16, batch_size=4, device="cuda", **settings))
    trainer = training.trainer(backend="torch", progress=False)
    trainer.hooks[:0] = [waits := Waits(simulator), evaluation := EvaluationWaits(simulator)]
    # A volume's windows are blended on the host.
    evaluates = precision == "fp32" and name != "volume"
    fit(trainer, training.data, 3, 4, training.validation if evaluates else None)
    assert waits.found == {} and (not evaluates or evaluation.count == len(training.validation))


@precisions
def test_timm_resnet(simulator, precision):
    model = pytest.importorskip("timm").create_model("test_resnet", num_classes=3, drop_path_rate=0.1)
    options = {
        "loss": torch.nn.CrossEntropyLoss(torch.ones(3)),
        "optimizer": torch.optim.AdamW(model.parameters()),
    }
    given = [hooks.MovingAverage(), waits := Waits(simulator)]
    trainer = make("torch", model, device="cuda", precision=precision, hooks=given, **options)
    fit(trainer, (np.ones((8, 3, 16, 16)), rows(8)[1]), 3, 2)
    assert waits.found == {}


@precisions
def test_gpt2_under_graphs(simulator, precision):
    pytest.importorskip("transformers")
    options = {"device": "cuda", "precision": precision, "compile": "cuda-graphs", "progress": False}
    trainer = Trainer(
        transformer("gpt2"), optimizer=optim.AdamW(), hooks=[waits := Waits(simulator, 4)], **options
    )
    fit(trainer, tokens("gpt2", 32), 7, 4)
    assert waits.found == {} and simulator.launches["replay"] == 3


@precisions
@pytest.mark.parametrize("compile", [None, "cuda-graphs"])
def test_lora_with_torchs_adamw(simulator, precision, compile):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, fan_in_fan_out=True)
    model = peft.get_peft_model(transformer("gpt2"), config)
    options = {
        "device": "cuda",
        "precision": precision,
        "compile": compile,
        "clip_norm": 1.0,
        "progress": False,
    }
    waits = Waits(simulator, 4 if compile else 1)
    fit(
        Trainer(model, optimizer=torch.optim.AdamW(model.parameters()), hooks=[waits], **options),
        tokens("gpt2", 32),
        6,
        4,
    )
    assert waits.found == {} and simulator.launches["replay"] == (2 if compile else 0)


OPTIMIZERS = {
    "AdamW": {},
    "Adam": {"amsgrad": True, "foreach": True},
    "SGD": {"momentum": 0.9, "weight_decay": 0.1},
    "SGD dampened": {"momentum": 0.9, "dampening": 0.5},
    "RMSprop": {"momentum": 0.5},
    "NAdam": {},
    "RAdam": {},
    "Adamax": {},
    "Adadelta": {},
    "Adagrad": {},
    "Adafactor": {},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_torch_optimizer_skips_on_the_device_as_a_plain_loop_does_on_the_host(simulator, name, tmp_path):
    x, y = (torch.tensor(part) for part in rows(64))
    x = x.float().view(64, 1, 2, 3).repeat(1, 2, 1, 1)
    x[0] = x[25] = torch.inf

    def parts():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, (2, 3)), torch.nn.Flatten())
        return model, getattr(torch.optim, name.split()[0])(model.parameters(), 0.05, **OPTIMIZERS[name])

    expected, plain = parts()
    for inputs, targets in zip(x.split(8), y.split(8), strict=True):
        plain.zero_grad()
        if (loss := torch.nn.functional.cross_entropy(expected(inputs), targets)).isfinite():
            loss.backward()
            plain.step()
    for start, steps in ((2, 5), (6, 8)):
        (model, optimizer), waits = parts(), Waits(simulator, start)
        device = Device("cuda", channels_last=True)
        given = [waits, hooks.NaNGuard(None)]
        trainer = make("torch", model, optimizer=optimizer, device=device, hooks=given, out=tmp_path)
        trainer.fit((x, y), steps=steps, batch_size=8, shuffle=False, resume=True)
        # Adafactor counts its steps on the host, whatever its options.
        assert bool(waits.found) == (name == "Adafactor" or (name == "Adagrad" and torch.__version__ < (2, 14)))
    assert_close(trainer.weights(), {key: value.numpy() for key, value in expected.state_dict().items()}, 1e-5)
    # It is handed back as the user's own loop would have left it.
    state, wanted = optimizer.state_dict(), plain.state_dict()
    assert state["param_groups"] == wanted["param_groups"]
    assert state["state"][0].get("step") == wanted["state"][0].get("step")
    assert state["state"][0].get("step", torch.zeros(())).is_cpu


class Recurrent(torch.nn.Module):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.dropout, self.lstm = torch.nn.Dropout(0.3), torch.nn.LSTM(2, 3, 2, dropout=0.3, batch_first=True)

    def forward(self, x):
        return self.lstm(self.dropout(x).view(-1, 3, 2))[0][:, -1]


@pytest.mark.parametrize("compile", [None, "cuda-graphs"])
def test_lstm_with_dropout_is_seeded_once_and_its_generator_is_resumed(simulator, tmp_path, compile):
    def run(steps, out=None):
        trainer = make("torch", Recurrent(), device="cuda", compile=compile, out=out, hooks=[waits])
        trainer.fit(rows(64), steps=steps, batch_size=8, resume=bool(out))
        return trainer.weights()

    waits = Waits(simulator, 4 if compile else 1)
    expected = run(7)
    assert waits.found == {} and not simulator.seedings
    run(3, tmp_path)
    assert_close(run(7, tmp_path), expected, 1e-6)


@pytest.mark.parametrize("compile", [None, "cuda-graphs"])
def test_evaluation_waits_once(simulator, compile):
    def run(device, compile):
        torch.manual_seed(0)
        scores = {"accuracy": metrics.Accuracy(), "auroc": metrics.AUROC()}
        options = {"loss": torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0])), "metrics": scores}
        trainer = make(
            "torch",
            torch.nn.Linear(6, 3),
            device=device,
            compile=compile,
            hooks=[hook := EvaluationWaits(simulator)],
            **options,
        )
        trainer.fit(rows(8), val=rows(60, 1), epochs=2, batch_size=8)
        return hook

    hook = run("cuda", compile)
    assert hook.count == 1
    assert_close(hook.scores, run("cpu", None).scores, 1e-5)


def test_evaluation_reads_early_what_would_take_too_much_room(simulator, monkeypatch):
    from polytrain.evaluation import scoring as evaluation

    trainer = make("torch", device="cuda", metrics={"auroc": metrics.AUROC()})
    expected = trainer.evaluate(rows(64), batch_size=8)
    monkeypatch.setattr(evaluation, "_MOST_UNREAD_BYTES", 1)
    simulator.clear_counts()
    assert trainer.evaluate(rows(64), batch_size=8) == expected
    # One is for the trial of the first rows.
    assert sum(simulator.waits.values()) == 1 + 8
