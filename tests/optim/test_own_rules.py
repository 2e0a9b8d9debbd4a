"""Rules that users write, and all that the Trainer does round any rule."""

from dataclasses import dataclass

import numpy as np
import pytest

from examples import optimizer_rule
from polytrain import PolytrainError, Precision, nn, ops, optim
from tests.loop.test_parity import by_hand, torch_mlp
from tests.support.models import (
    TwoHeads,
    assert_close,
    assert_identical,
    changing_lr,
    convnet,
    images,
    make,
    rows,
)


def unfused(kind):
    """The same optimizer, by its rule."""
    return type(kind.__name__, (kind,), {"update": lambda self, *arguments: kind.update(self, *arguments)})


def everything(trainer):
    return trainer.weights() | trainer.strategy.optimizer_state()


def test_example_learns_the_digits(backend):
    assert optimizer_rule.main(backend) > 0.9


def test_example_equals_timms_adabelief(backend):
    timms = pytest.importorskip("timm.optim").AdaBelief
    trainer = make(
        backend, optimizer=optimizer_rule.AdaBelief(changing_lr(), weight_decay=0.1), precision="fp64"
    )
    start = trainer.weights()
    trainer.fit(rows(), steps=30, batch_size=16, shuffle=False)
    expected = by_hand(
        torch_mlp(),
        start,
        rows(),
        lambda net: timms(net.parameters(), weight_decay=0.1, rectify=False),
        changing_lr(),
        30,
    )
    assert_close(trainer.weights(), expected, 1e-9)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(optim.SGD, {}), (optim.SGD, {"momentum": 0.9, "nesterov": True}), (optim.Adam, {}), (optim.AdamW, {})],
)
def test_rule_equals_the_fused_kernel_with_groups_phases_clipping_and_skipped_steps(backend, kind, options):
    x, y = rows(48)
    x[20] = np.nan
    groups = [optim.Group("first.bias", frozen=True), optim.Group("late.b*", lr_scale=0.5, weight_decay=0.0)]
    results = []
    for rule in (kind, unfused(kind)):
        trainer = make(
            backend,
            TwoHeads(),
            optimizer=rule(changing_lr(), weight_decay=0.1, groups=groups, **options),
            phases={"first": 0, "both": 6},
            precision=Precision("fp64", loss_scale=1000),
            clip_norm=0.5,
        )
        assert trainer.fit((x, y), steps=18, batch_size=8, shuffle=False).metrics["train/skipped_steps"] == 3
        results.append(everything(trainer))
    fused, by_rule = results
    assert_close({name: by_rule[name] for name in fused}, fused, 1e-12)
    assert (by_rule["first.weight/step"], by_rule["late.weight/step"]) == (15, 10)


def _still(self, weight, gradient, slots, context):
    return weight, slots


@pytest.mark.parametrize(
    ("kind", "overrides", "factor"),
    [
        (optim.SGD, {"update": _still}, 1.0),
        (optim.Adam, {"update": _still}, 1.0),
        (optim.SGD, {"decay": lambda self, weight, gradient, context: (2 * weight, 0 * gradient)}, 2.0),
        (optim.Adam, {"decay": lambda self, weight, gradient, context: (2 * weight, 0 * gradient)}, 2.0),
    ],
)
def test_subclass_that_overrides_the_rule_does_not_get_the_fused_kernel(backend, kind, overrides, factor):
    trainer = make(backend, optimizer=type("Mine", (kind,), overrides)(0.1))
    start = trainer.weights()
    trainer.fit(rows(), steps=1)
    assert_identical(trainer.weights(), {name: factor * weight for name, weight in start.items()})


def test_sgd_with_decoupled_decay_keeps_it_out_of_the_momentum(backend):
    sgdw = type("SGDW", (optim.SGD,), {"decoupled": True})(0.5, momentum=0.9, weight_decay=0.2)
    trainer = make(backend, optimizer=sgdw, loss=lambda outputs, _: 0 * ops.mean(outputs), precision="fp64")
    start = trainer.weights()
    trainer.fit(rows(), steps=2)
    assert_close(trainer.weights(), {name: 0.81 * weight for name, weight in start.items()}, 1e-15)


@dataclass(frozen=True)
class ByFilter(optim.Optimizer):
    """Has one number for each output, and slots that hand their values on."""

    def init(self, name, shape):
        return {
            "power": np.ones(shape[:1] + (1,) * (len(shape) - 1)),
            "last": np.zeros(shape),
            "older": np.zeros(shape),
        }

    def update(self, weight, gradient, slots, context):
        axes = tuple(range(1, len(weight.shape)))
        power = slots["power"] + (ops.sum(gradient**2, axes, keepdims=True) if axes else gradient**2)
        new = weight - context.lr * gradient / ops.sqrt(power)
        return new, {"power": power, "last": weight, "older": slots["last"]}


def test_slots_of_other_shapes_see_kernels_in_torchs_order_and_move_between_backends(both_backends, tmp_path):
    def fit(backend, steps, out=None):
        trainer = make(backend, convnet(), optimizer=ByFilter(0.1), precision="fp64", out=out)
        trainer.fit(images(), steps=steps, batch_size=16, resume=out is not None)
        return everything(trainer)

    early, expected = fit("tf", 3, tmp_path), fit("torch", 5)
    assert_close(fit("torch", 5, tmp_path), expected, 1e-12)
    assert expected["0.weight/power"].shape == (4, 1, 1, 1) and expected["0.weight/power"].min() > 1
    np.testing.assert_allclose(expected["0.weight/older"], early["0.weight"], atol=1e-12)


def test_overflow_in_half_precision_changes_no_weight_and_no_slot(backend):
    trainer = make(backend, optimizer=optim.Muon(0.01), precision=Precision("fp16", initial_scale=256))
    x, y = rows(16)
    x[12] = 1e30
    trainer.fit((x, y), steps=1, batch_size=8, shuffle=False)
    before = everything(trainer)
    assert before["0.weight/momentum_buffer"].any()
    trainer.fit((x, y), steps=2, batch_size=8, shuffle=False)
    assert_identical(everything(trainer), before | {"loss_scale": np.float32(128), "good_steps": np.float32(0)})


def test_state_of_a_part_that_is_frozen_for_a_while_is_kept(backend, tmp_path):
    def fit(steps, *groups):
        trainer = make(backend, optimizer=optim.LAMB(groups=groups), out=tmp_path, compile=False)
        trainer.fit(rows(), steps=steps, resume=True)
        return everything(trainer)

    before, frozen = fit(2), fit(4, optim.Group("0.*", frozen=True))
    np.testing.assert_array_equal(frozen["0.weight/exp_avg"], before["0.weight/exp_avg"])
    assert [fit(5)[f"{layer}.weight/step"] for layer in (0, 2)] == [3, 5]


@pytest.mark.slow
def test_xla_and_eager_tensorflow_give_the_graphs_weights():
    pytest.importorskip("tensorflow")
    trainers = [
        make("tf", convnet(), optimizer=optim.Muon(changing_lr(), ns_steps=2), precision="fp64", compile=mode)
        for mode in (None, True, False)
    ]
    for trainer in trainers:
        trainer.fit(images(32), steps=4, batch_size=16)
        assert_close(everything(trainer), everything(trainers[0]), 1e-10)


def test_sparse_gradients_are_given_to_a_rule_as_dense_ones(torch, backend):
    x, y = np.random.default_rng(0).integers(20, size=24), rows(24)[1]
    options = {"optimizer": optim.Muon(0.05), "precision": "fp64", "clip_norm": 0.1}
    portable = make(backend, nn.Embedding(20, 3), **options)
    native = make("torch", torch.nn.Embedding(20, 3, sparse=True), **options)
    native.load(portable.weights())
    for trainer in (portable, native):
        trainer.fit((x, y), steps=6, batch_size=8)
    assert_close(native.weights(), portable.weights(), 1e-10)


def _rule(update, slots=("m",), **members):
    return type(
        "Mine",
        (optim.Optimizer,),
        {"slots": slots, "update": lambda _, *arguments: update(*arguments), **members},
    )()


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (optim.Optimizer(), "has no rule"),
        (_rule(lambda w, g, s, c: w - g), "the new weight and a dict"),
        (_rule(lambda w, g, s, c: (w, {})), r"just the slots \['m'\]"),
        (_rule(lambda w, g, s, c: (w, {"m": g, "v": g})), r"just the slots \['m'\]"),
        (_rule(lambda w, g, s, c: (w, {"mean": s["maen"]}), ["mean"]), "Did you mean 'mean'"),
        (_rule(lambda w, g, s, c: (w, {"step": s["step"]}), ["step"]), "context.step"),
        (_rule(None, init=lambda self, name, shape: {"step": 0}), "context.step"),
        (_rule(lambda w, g, s, c: (w, {"m": ops.sum(g)})), r"float32\[\] for the slot 'm' of 2.weight"),
        (_rule(lambda w, g, s, c: (w, {"m": 0.0})), "gave float for the slot 'm'"),
        (_rule(lambda w, g, s, c: (w[None], s)), r"float32\[1, 3, 12\] for the weight"),
        (_rule(lambda w, g, s, c: (ops.astype(w, "float64"), s)), r"float64\[3, 12\] for the weight"),
        (_rule(None, "mean"), "tuple of names"),
        (_rule(None, ["a/b"]), "tuple of names"),
        (_rule(None, init=lambda self, name, shape: None), "init must return a dict"),
    ],
)
def test_bad_rule_is_refused_before_training(backend, rule, words):
    with pytest.raises(PolytrainError, match=words):
        make(backend, optimizer=rule)


def test_change_in_place_is_refused_on_torch(torch):
    def update(weight, gradient, slots, context):
        slots["m"] += gradient
        return weight, slots

    with pytest.raises(PolytrainError, match="in place"):
        make("torch", optimizer=_rule(update))


def test_branch_on_a_value_is_refused_in_a_graph():
    pytest.importorskip("tensorflow")
    with pytest.raises(PolytrainError, match="branches on a tensor's value"):
        make("tf", optimizer=_rule(lambda w, g, s, c: (w - g if c.step > 1 else w, s)))


@pytest.mark.parametrize("optimizer", [optim.Lion(), unfused(optim.Adam)()])
def test_apex_refuses_a_rule_that_it_has_no_kernel_for(torch, optimizer):
    with pytest.raises(PolytrainError, match="neither apex nor an NPU"):
        make("torch", optimizer=optimizer, precision="fp32:apex")
