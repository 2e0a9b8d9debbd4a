"""Weights go in and out through a torch module's own `state_dict` and `load_state_dict`."""

from collections import deque

import numpy as np
import pytest

from polytrain import PolytrainError, Trainer, optim
from tests.support.models import assert_close, assert_identical, rows
from tests.support.transformers import tensors, tokens, transformer

torch = pytest.importorskip("torch")
from safetensors.torch import load_file  # noqa: E402
from torch import nn  # noqa: E402

from tests.native.test_torch_models import loader, make  # noqa: E402
from tests.sharding.jobs import on_processes  # noqa: E402


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.last(self.first(x).tanh())


class Cached(Plain):
    """Its scale is derived from a buffer, and only a hook keeps the two in step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("spread", torch.rand(()) + 1)
        self.register_load_state_dict_post_hook(Cached.derive)
        self.derive()

    def derive(self, keys=None):
        self.scale = 1 / self.spread.item()

    def forward(self, x):
        return super().forward(x * self.scale)


class Bank(Plain):
    """Remembers each batch."""

    def __init__(self, start=lambda: torch.zeros(1, 6)):
        super().__init__()
        if start is not None:
            self.register_buffer("bank", start())

    def forward(self, x):
        if self.training:
            seen = getattr(self, "bank", None)
            self.register_buffer("bank", x[:1] if seen is None else torch.cat([seen, x[:1]]))
        return super().forward(x if getattr(self, "bank", None) is None else x - self.bank.sum(0))


class ResizedByHook(Bank):
    def _load_from_state_dict(self, state, prefix, *rest):
        self.bank = torch.empty_like(state[prefix + "bank"])
        super()._load_from_state_dict(state, prefix, *rest)


class Transposed(Plain):
    def state_dict(self):
        state = super().state_dict()
        return state | {"first.weight": state["first.weight"].T.contiguous()}

    def load_state_dict(self, state):
        return super().load_state_dict(state | {"first.weight": state["first.weight"].T})


class Nested(Plain):
    def state_dict(self, *arguments, **options):
        return {"body": self.first.state_dict(), "head": self.last.state_dict()}

    def load_state_dict(self, state, strict=True):
        self.first.load_state_dict(state["body"])
        self.last.load_state_dict(state["head"])


class Renamed(Plain):
    def __init__(self):
        super().__init__()
        self.register_state_dict_post_hook(lambda _, state, *rest: self.move(state, "last.bias", "offset"))
        self.register_load_state_dict_pre_hook(lambda _, state, *rest: self.move(state, "offset", "last.bias"))

    def move(self, state, old, new):
        state[new] = state.pop(old)


class Counting(Plain):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * (1 + self.calls)

    def get_extra_state(self):
        return {"calls": torch.tensor(self.calls)}

    def set_extra_state(self, state):
        self.calls = int(state["calls"])


class Versioned(Plain):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state["last.bias"] = -state["last.bias"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


KINDS = {
    "post hook": Cached,
    "resized by hook": ResizedByHook,
    "empty buffer": lambda: Bank(lambda: torch.zeros(0, 6)),
    "buffer of None": lambda: Bank(lambda: None),
    "converted": Transposed,
    "nested": Nested,
    "renamed": Renamed,
    "extra state": Counting,
    "versioned": Versioned,
    "grown": Bank,
    "registered late": lambda: Bank(None),
}


def new(kind, seed):
    torch.manual_seed(seed)
    return KINDS[kind]()


def by_hand(model, epochs):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in [*loader()] * epochs:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def outputs(model):
    return {"": model.cpu().eval()(torch.tensor(rows(4)[0]).float()).detach().numpy()}


@pytest.mark.parametrize("kind", KINDS)
def test_resumed_and_loaded_run_is_the_plain_loops(kind, tmp_path):
    expected = outputs(by_hand(new(kind, 0), 2))
    for epochs in (1, 2):
        make(model := new(kind, epochs - 1), out=tmp_path).fit(loader(), epochs=epochs, resume=True)
    assert_close(outputs(model), expected, 1e-4)
    make(model := new(kind, 2)).load(tmp_path)
    assert_close(outputs(model), expected, 1e-4)


@pytest.mark.parametrize("kind", list(KINDS)[:-2])
def test_torch_file_and_state_dict_load_as_in_torch(kind, tmp_path):
    torch.save((trained := by_hand(new(kind, 0), 1)).state_dict(), tmp_path / "a.pt")
    for source in (tmp_path / "a.pt", trained.state_dict()):
        make(model := new(kind, 1)).load(source)
        assert_identical(outputs(model), outputs(trained))


def test_export_and_weights_are_what_the_state_dict_gives(tmp_path):
    trainer = make(model := new("converted", 0))
    trainer.export("safetensors", tmp_path / "a")
    expected = {name: tensor.cpu().numpy() for name, tensor in model.state_dict().items()}
    assert_identical(trainer.weights(), expected)
    assert_identical({name: tensor.numpy() for name, tensor in load_file(tmp_path / "a").items()}, expected)


def test_refused_load_undoes_what_hooks_did_and_a_constant_buffer_does_not_grow():
    source = by_hand(new("resized by hook", 0), 1).state_dict()
    trainer = make(model := new("resized by hook", 1))
    before = trainer.weights()
    with pytest.raises(PolytrainError, match=r"1 of another shape: last\.bias"):
        trainer.load(source | {"last.bias": torch.zeros(5)})
    assert_identical(trainer.weights(), before)
    report = trainer.load(source | {"last.bias": torch.zeros(5)}, strict=False)
    assert list(report.mismatched) == ["last.bias"] and len(model.bank) == 5
    with pytest.raises(PolytrainError, match="another shape: bank"):
        make(new("grown", 1)).load(source)


@pytest.mark.parametrize("kind", ["extra state", "grown"])
def test_run_loads_into_a_part_of_a_larger_model(kind, tmp_path):
    make(trained := new(kind, 0), out=tmp_path).fit(loader(), epochs=1)
    make(nn.Sequential(model := new(kind, 1))).load(tmp_path, add_prefix="0.")
    assert_identical(outputs(model), outputs(trained))


def test_what_the_state_dict_drops_is_saved_only_if_it_is_trained(tmp_path):
    class HeadOnly(Plain):
        def state_dict(self, **options):
            return self.last.state_dict(prefix="last.")

    def fit(epochs):
        torch.manual_seed(0)
        (model := HeadOnly()).first.weight.requires_grad_(False)
        make(model, out=tmp_path).fit(loader(), epochs=epochs, resume=True)
        return model

    torch.manual_seed(0)
    (twin := Plain()).first.weight.requires_grad_(False)
    fit(1)
    assert_close(outputs(fit(2)), outputs(by_hand(twin, 2)), 1e-5)
    saved = load_file(tmp_path / "checkpoints/step-00000008/weights.safetensors")
    assert saved.keys() == {"first.bias", "last.weight", "last.bias"}


def test_parameter_that_a_hook_resizes_is_trained():
    class Widening(Plain):
        def _load_from_state_dict(self, state, *rest):
            for name in ("weight", "bias"):
                setattr(self.last, name, nn.Parameter(torch.empty_like(state[f"last.{name}"])))
            super()._load_from_state_dict(state, *rest)

    (twin := Plain()).last = nn.Linear(6, 5)
    (trainer := make(model := Widening(), optimizer=optim.SGD(0.1))).load(twin.state_dict())
    trainer.fit(loader(), epochs=1)
    assert_close(outputs(model), outputs(by_hand(twin, 1)), 1e-5)


def _on_two_processes(folder, strategy):
    found = {}
    for kind in ("post hook", "extra state"):
        for epochs in (1, 2):
            trainer = make(new(kind, epochs - 1), out=folder / kind, strategy=strategy, device="cpu")
            trainer.fit(rows(32), epochs=epochs, batch_size=8, shuffle=False, resume=True)
        trainer = make(new(kind, 2), strategy=strategy, device="cpu")
        trainer.load(folder / kind)
        found[kind] = trainer.predict(rows(4)[0])
    return found


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.slow
def test_hooks_run_on_each_process(strategy, tmp_path):
    for found in on_processes(2, _on_two_processes, tmp_path, strategy):
        assert_close(found, {kind: outputs(by_hand(new(kind, 0), 2))[""] for kind in found}, 1e-4)


def test_compiled_part_with_hooks_loads():
    source = nn.Sequential(new("post hook", 0))
    make(nn.Sequential(torch.compile(model := new("post hook", 1), backend="eager"))).load(source.state_dict())
    assert_identical(outputs(model), outputs(source))


def test_translated_model_runs_its_hooks():
    pytest.importorskip("tensorflow")
    source, trainer = new("post hook", 0), Trainer(new("post hook", 1), backend="tf", progress=False)
    trainer.predict(x := rows(4)[0])
    trainer.load(source.state_dict())
    assert_close({"": trainer.predict(x)}, outputs(source), 1e-5)


def test_tied_weights_that_differ_in_the_source_are_refused():
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    source = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model[1].weight = model[0].weight
    with pytest.raises(PolytrainError, match="one of them would be lost"):
        make(model).load(source, strict=False)


class Lookahead:
    """Keeps slow weights by parameter, and a history of bounded length."""

    def __init__(self, inner, layout):
        self.inner, self.layout, self.param_groups = inner, layout, inner.param_groups
        self.slow = {weight: weight.detach().clone() for weight in inner.param_groups[0]["params"]}
        self.norms = deque(maxlen=2)

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.norms.append(np.array([weight.norm().item() for weight in self.slow]))
        for weight, slow in self.slow.items():
            slow.data = slow.to(weight.device)
            weight.copy_(slow.lerp_(weight, 0.9 / (1 + 0.01 * sum(self.norms).mean())))

    def state_dict(self):
        if self.layout == "nested":
            return {"inner": self.inner.state_dict(), "slow": self.slow, "norms": self.norms}
        slow = {id(weight): slow for weight, slow in self.slow.items()}
        return self.inner.state_dict() | {"slow": slow, "norms": self.norms}

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved.get("inner", saved))
        self.param_groups, self.norms = self.inner.param_groups, saved["norms"]
        self.slow = {weight: saved["slow"][weight if "inner" in saved else id(weight)] for weight in self.slow}


@pytest.mark.parametrize("layout", ["nested", "extra keys"])
def test_optimizer_of_any_layout_resumes_exactly(layout, tmp_path):
    def fit(epochs, out):
        torch.manual_seed(0)
        optimizer = Lookahead(torch.optim.Adam((model := Plain()).parameters(), 0.05), layout)
        make(model, optimizer=optimizer, out=out).fit(loader(), epochs=epochs, resume=True)
        return outputs(model)

    fit(1, tmp_path / "parts")
    assert_identical(fit(2, tmp_path / "parts"), fit(2, tmp_path / "whole"))


def adapted(method, seed, **options):
    peft = pytest.importorskip("peft")
    base, options = transformer("gpt2"), {"task_type": "CAUSAL_LM"} | options
    torch.manual_seed(seed)
    return peft.get_peft_model(base, getattr(peft, method)(**options))


def logits(model):
    return {"": model.cpu().eval()(**tensors(tokens("gpt2"))).logits.detach().numpy()}


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("LoraConfig", {"fan_in_fan_out": True, "use_dora": True, "modules_to_save": ["ln_f"]}),
        ("IA3Config", {"fan_in_fan_out": True}),
        ("PromptTuningConfig", {"num_virtual_tokens": 2}),
    ],
)
def test_adapter_folder_loads_strictly(method, options, tmp_path):
    trained = adapted(method, 0, **options)
    Trainer(trained, optimizer=optim.Adam(0.1), progress=False).fit(tokens("gpt2"), steps=2)
    trained.save_pretrained(tmp_path)
    Trainer(model := adapted(method, 1, **options), progress=False).load(tmp_path)
    assert_identical(logits(model), logits(trained))
    Trainer(nn.Sequential(model := adapted(method, 1, **options)), progress=False).load(
        tmp_path, add_prefix="0."
    )
    assert_identical(logits(model), logits(trained))


def test_adapter_that_would_mean_something_else_is_refused(tmp_path):
    adapted("LoraConfig", 0, fan_in_fan_out=True, lora_alpha=32).save_pretrained(tmp_path)
    with pytest.raises(PolytrainError, match="trained with lora_alpha=32"):
        Trainer(adapted("LoraConfig", 0, fan_in_fan_out=True)).load(tmp_path, strict=False)
    with pytest.raises(PolytrainError, match="the model has none"):
        Trainer(transformer("gpt2")).load(tmp_path, strict=False)
