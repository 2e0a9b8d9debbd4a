"""Sharding changes how much memory a run takes and nothing else."""

import itertools
import warnings

import numpy as np
import pytest

from polytrain import PolytrainError, hooks, losses, metrics, optim
from polytrain.errors import RunFailed
from tests.distributed import native_scenarios, scenarios
from tests.sharding.jobs import Net, fsdp, gpt2, net, on_processes, sentences, torch, trainer_of
from tests.support.models import At, assert_close, assert_identical, rows
from tests.support.processes import in_new_process

_LOOP_RULES = [
    scenarios.accumulation_clipping_ignored_pixels_short_batch_and_synchronised_norm,
    scenarios.phases_with_unused_parameters_and_a_function_as_loss,
    scenarios.precise_norm_and_moving_average,
    scenarios.stop_request_and_nan_on_one_replica_alone,
    scenarios.full_disk_reaches_every_replica,
    *native_scenarios.SCENARIOS,
]


def _loop_rules(folder, strategy):
    return {
        f"{scenario.__name__}: {key}": value
        for scenario in _LOOP_RULES
        for key, value in scenario("torch", strategy, folder / strategy).items()
    }


@pytest.mark.slow
def test_rules_of_the_loop_hold_on_three_processes(tmp_path):
    expected = _loop_rules(tmp_path, "single")
    for numbers in on_processes(3, _loop_rules, tmp_path, "fsdp"):
        assert_close(numbers, expected, 1e-9)


def _by_hand():
    model = net().double()
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    x, y = map(torch.tensor, rows(30))
    for start in (0, 10, 20, 0, 10, 20):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[start : start + 10]), y[start : start + 10]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        scheduler.step()
    val = torch.tensor(rows(5, 1)[0])
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()} | {
        "out": model(val).detach().numpy()
    }


def _with_options(folder):
    from polytrain import NativeOptimizer
    from polytrain.distributed import cluster

    results = []
    for options in (
        {},
        {"shard_over": 2, "activation_checkpointing": True},
        {"shard_over": "host", "blocks": ["blocks.*.up", "Block"]},
    ):
        model = net()
        # The chief's weights count.
        with torch.no_grad():
            model.first.weight += cluster.detect().rank
        optimizer = torch.optim.AdamW(model.parameters(), 0.02)
        given = NativeOptimizer(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), every=1)
        trainer = trainer_of(model, fsdp(**options), optimizer=given, clip_norm=0.3, accumulate=2)
        trainer.fit(rows(30), val=rows(3), epochs=2, batch_size=10, shuffle=False)
        numbers = trainer.weights() | {"out": trainer.predict(rows(5, 1)[0], batch_size=8)}
        results.append((numbers, tuple(model.blocks[0].up.weight.to_local().shape)))
    return results


@pytest.mark.slow
def test_four_processes_equal_plain_torch_however_they_shard(tmp_path):
    results = on_processes(4, _with_options, tmp_path)
    for numbers, _ in (outcome for by_rank in results for outcome in by_rank):
        assert_close(numbers, _by_hand(), 1e-9)
    assert [[shape[0] for _, shape in shapes] for shapes in results] == [
        [2, 4, 2],
        [2, 3, 2],
        [2, 4, 2],
        [1, 3, 1],
    ]


def _unequal_needs(folder, strategy):
    seen = {}

    def look(state):
        if state.is_chief:
            seen.update(state.trainer.weights(), out=state.strategy.predict_step([rows(2)[0]], None)[0])

    def penalised(model, batch):
        hidden = model.first(batch[0])
        return (
            torch.nn.functional.cross_entropy(model.head(model.blocks[0](hidden)), batch[1])
            + hidden.square().mean()
        )

    trainer = trainer_of(net(), strategy, hooks=[At(2, look)], metrics={"accuracy": metrics.Accuracy()})
    curve = trainer.find_lr(rows(), steps=10, batch_size=8)
    trainer.fit(rows(), steps=4, batch_size=8)
    trainer.export("safetensors", folder / f"{strategy}.safetensors")
    other = trainer_of(net(), strategy, loss=penalised)
    other.fit(rows(), steps=3, batch_size=8)
    return seen, other.weights() | trainer.evaluate(rows(1)) | {"curve": curve.losses}


@pytest.mark.filterwarnings("ignore:The loss did not clearly fall")
@pytest.mark.processes
def test_one_process_alone_may_predict_and_read_weights_and_a_loss_may_call_any_part(tmp_path):
    from safetensors.numpy import load_file

    (seen, numbers), (unseen, others) = on_processes(2, _unequal_needs, tmp_path, "fsdp")
    expected = _unequal_needs(tmp_path, "single")
    assert not unseen
    for found, wanted in zip((seen, numbers, others), (*expected, expected[1]), strict=True):
        assert_close(found, wanted, 1e-9)
    assert_close(load_file(tmp_path / "fsdp.safetensors"), load_file(tmp_path / "single.safetensors"), 1e-9)


def _recomputed(folder):
    results = []
    for is_recomputed in (False, True):
        model = net(norm=lambda width: torch.nn.Sequential(torch.nn.BatchNorm1d(width), torch.nn.Dropout(0.3)))
        calls = []
        model.blocks[0].up.register_forward_pre_hook(
            lambda module, _, calls=calls: calls.append(module.training)
        )
        trainer = trainer_of(model, fsdp(activation_checkpointing=is_recomputed))
        trainer.fit(rows(), steps=3, batch_size=8)
        results.append((trainer.weights(), sum(calls)))
    halves = [
        trainer_of(net(norm=torch.nn.BatchNorm1d), "fsdp", precision=precision)
        for precision in ("fp32", "bf16")
    ]
    return results, [trainer.fit(rows(), steps=5, batch_size=8).metrics["train/loss"] for trainer in halves]


@pytest.mark.processes
def test_recomputing_keeps_statistics_and_masks_and_bf16_stays_near_fp32(tmp_path):
    ((plain, calls), (recomputed, more_calls)), (full, half) = on_processes(2, _recomputed, tmp_path)[0]
    assert_identical(recomputed, plain)
    assert (calls, more_calls) == (3, 6)
    assert 0 < abs(full - half) < 0.03


def _adapted(folder, strategy, epochs):
    import peft

    model = peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    chosen = fsdp(activation_checkpointing=True) if strategy == "fsdp" else strategy
    trainer = trainer_of(
        model, chosen, loss=losses.OwnLoss(), out=folder / "run", hooks=[hooks.Checkpoints(keep=3)]
    )
    trainer.fit(sentences(), val=sentences(3), epochs=epochs, batch_size=8, resume=True)
    return trainer.weights()


@pytest.mark.slow
def test_lora_stores_each_frozen_shard_once_and_resumes_on_one_device(tmp_path):
    pytest.importorskip("peft")
    on_processes(2, _adapted, tmp_path, "fsdp", 2)
    assert len(list((tmp_path / "run/checkpoints").glob("frozen-*"))) == 2
    # Transformers computes its loss in float32.
    assert_close(_adapted(tmp_path, "single", 3), _adapted(tmp_path / "alone", "single", 3), 1e-6)


class _Skipping(Net):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        x = self.first(x)
        skipped = 1 if self.calls >= self.from_call and torch.distributed.get_rank() else None
        for block in (candidate for number, candidate in enumerate(self.blocks) if number != skipped):
            x = block(x)
        return self.head(x)


def _skip_a_block(folder, from_call):
    model = net(_Skipping)
    model.from_call = from_call
    trainer_of(model, "fsdp").fit(rows(), steps=5, batch_size=8)


@pytest.mark.parametrize("from_call", [1, 3])
@pytest.mark.processes
def test_replicas_that_run_different_blocks_are_refused(from_call, tmp_path):
    with pytest.raises(PolytrainError, match=r"went on to blocks\.[12], where .* on to blocks\.[12]") as raised:
        on_processes(2, _skip_a_block, tmp_path, from_call)
    assert not isinstance(raised.value, RunFailed)


class _Reaching(Net):
    def forward(self, x):
        return super().forward(x) + self.blocks[0].up.weight[:3, 0]


class _Measuring(Net):
    def forward(self, x):
        return super().forward(x) / self.blocks[0].up.weight.data.abs().sum().item()


def _refusals():
    def with_optimizer(make):
        return lambda: trainer_of(model := net(), "fsdp", optimizer=make(model.parameters()))

    def twice():
        trainer_of(model := net(), "fsdp")
        trainer_of(model, "fsdp")

    def tied():
        model = net()
        model.blocks[1].up.weight = model.blocks[0].up.weight
        trainer_of(model, fsdp(blocks=["blocks.*"]))

    def penalty():
        model = net()
        held = model.head.weight
        loss = lambda outputs, targets: outputs.square().mean() + held.square().sum()  # noqa: E731
        trainer_of(model, "fsdp", loss=loss).fit(rows(), steps=1)

    def gradient_hook():
        (model := net()).head.weight.register_hook(torch.zeros_like)
        trainer_of(model, "fsdp")

    def step_hook(parameters):
        (optimizer := torch.optim.SGD(parameters, 0.1)).register_step_post_hook(print)
        return optimizer

    def assigned():
        trainer = trainer_of(model := net(), "fsdp")
        model.head.weight.data = model.head.weight.data.clamp(0, 0.1)
        trainer.weights()

    def stale_write():
        held = (model := net()).first.weight
        trainer_of(model, "fsdp")
        assert held.numel() == 30
        held.data.clamp_(0, 0.1)

    @torch.enable_grad()
    def second_order(model, batch):
        x = batch[0].clone().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    cases = {
        "head.weight has a gradient hook": gradient_hook,
        "A step hook of SGD": with_optimizer(step_hook),
        "head.weight was assigned to": assigned,
        "first.weight through a reference": stale_write,
        "only some of its rows are at hand": lambda: trainer_of(net(_Measuring), "fsdp").fit(rows(), steps=1),
        "gradient of a gradient": lambda: trainer_of(net(), "fsdp", loss=second_order).fit(rows(), steps=1),
        "LAMB may need whole": with_optimizer(lambda _: optim.LAMB()),
        "Muon may need whole": with_optimizer(lambda _: optim.Muon()),
        "Adafactor may need whole": with_optimizer(torch.optim.Adafactor),
        "LBFGS may need whole": with_optimizer(torch.optim.LBFGS),
        "is sharded already": twice,
        "shares a weight with": tied,
        "'Blok', which is no module": lambda: trainer_of(net(), fsdp(blocks=["Blok"])),
        "blocks cannot be one of": lambda: trainer_of(net(), fsdp(blocks=["blocks"])),
        "divides the 1 processes": lambda: trainer_of(net(), fsdp(shard_over=2)),
        "outside the forward pass of its block": lambda: trainer_of(net(_Reaching), "fsdp").fit(
            rows(), steps=1
        ),
        "head.weight through a reference": penalty,
        'Use strategy="fsdp"': lambda: trainer_of(net().to("meta"), "single"),
    }
    for message, attempt in cases.items():
        with pytest.raises(PolytrainError, match=message):
            attempt()
    return len(cases)


def test_what_cannot_be_sharded_correctly_is_refused():
    assert in_new_process(_refusals) == 18


_CHANGES = {
    "in place": torch.no_grad()(lambda layer: layer.weight.clamp_(-0.1, 0.1)),
    "through data": lambda layer: layer.weight.data[0].zero_(),
    "data assigned": lambda layer: setattr(layer.weight, "data", layer.weight.data / 2),
    "replaced": lambda layer: setattr(layer, "weight", torch.nn.Parameter(layer.weight.detach() / 2)),
    "max_norm": lambda layer: torch.nn.functional.embedding(torch.tensor([0]), layer.weight, max_norm=0.01),
}


def _changing(change, path, when):
    """A model that calls `change` on one layer in just one of its passes."""
    layer, passes = (model := net()).get_submodule(path), []

    def hook(module, *_):
        passes.append(module.training)
        if (sum(passes), module.training) == {"first": (1, True), "third": (3, True), "eval": (3, False)}[when]:
            change(layer)

    (layer.register_forward_hook if when == "third" else layer.register_forward_pre_hook)(hook)
    return model


def _changed_weights(folder, strategy):
    def after_step(change):
        model = net()
        trainer = trainer_of(
            model, strategy, hooks=[At(1, torch.no_grad()(lambda _: change(model.head.weight)))]
        )
        trainer.fit(rows(), steps=2, batch_size=8)
        return trainer.weights()

    kept = after_step(lambda weight: weight.data.clamp_(-0.1, 0.1).div_(weight.norm()))
    if strategy == "single":
        return kept
    places = itertools.cycle(["blocks.1.up", "head"])
    for (change, when), path in zip(
        itertools.product(_CHANGES.values(), ["first", "third", "eval"]), places, strict=False
    ):
        with pytest.raises(PolytrainError, match=rf"changes {path}\.weight while it runs"):
            trainer_of(_changing(change, path, when), "fsdp").fit(rows(), val=rows(16), steps=3, batch_size=8)

    def loss(outputs, targets):
        model.head.weight.data.mul_(0.5)
        return outputs.square().mean()

    with pytest.raises(PolytrainError, match=r"changes head\.weight while it runs"):
        trainer_of(model := net(), "fsdp", loss=loss).fit(rows(), steps=1, batch_size=8)
    for message, change in {
        "changes only a copy": lambda weight: weight.data[1].zero_(),
        "A number is read": lambda weight: weight.norm().item(),
        "or its gradient": lambda weight: float(weight.grad.abs().max()),
        "number by number": lambda weight: weight.renorm_(2, 0, 0.1),
    }.items():
        with pytest.raises(PolytrainError, match=message):
            after_step(change)

    with torch.device("meta"):
        zeroed = torch.nn.Sequential(torch.nn.Linear(6, 3))
        torch.nn.init.zeros_(zeroed[0].weight)
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(PolytrainError, match=r"initialises 0\.weight"),
    ):
        trainer_of(zeroed, "fsdp").weights()
    return kept


@pytest.mark.slow
def test_change_to_a_weight_is_kept_or_refused(tmp_path):
    for weights in on_processes(2, _changed_weights, tmp_path, "fsdp"):
        assert_close(weights, _changed_weights(tmp_path, "single"), 1e-9)


def test_blocks_are_the_items_of_lists_but_not_experts_or_shared_ones():
    from polytrain_torch.sharding import blocks

    timm = pytest.importorskip("timm")
    with torch.device("meta"):
        model = net()
        model.blocks[0].experts = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(2))
        model.head = model.blocks[2].down
        convnext = timm.create_model("convnext_atto")
    assert list(blocks.find(model, None)) == ["blocks.0", "blocks.1"]
    found = list(blocks.find(convnext, None))
    assert found.index("stages.2.blocks.5") < found.index("stages.2")
    assert sum(".blocks." in path for path in found) == 12


def _exported(folder):
    trainer = trainer_of(net(), "fsdp", precision="fp32")
    trainer.fit(rows(), steps=2)
    trainer.export("onnx", folder / "model.onnx")
    return trainer.predict(rows(3)[0])


@pytest.mark.slow
def test_sharded_model_exports_whole(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    expected = on_processes(2, _exported, tmp_path)[0]
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    found = session.run(None, {session.get_inputs()[0].name: rows(3)[0].astype(np.float32)})[0]
    np.testing.assert_allclose(found, expected, atol=1e-5)
