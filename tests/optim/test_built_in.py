"""The built-in rules, beside outside implementations and on both backends."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
from sklearn.datasets import load_digits

from polytrain import PolytrainError, nn, optim
from tests.loop.test_parity import by_hand, torch_convnet
from tests.support.models import assert_close, changing_lr, convnet, images, make, read_summary

NEW = {
    "rmsprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "lamb": optim.LAMB,
    "lion": optim.Lion,
    "muon": optim.Muon,
}


@pytest.mark.parametrize("kind", [optim.RMSprop, optim.LAMB, optim.Lion, optim.Muon])
@pytest.mark.sampled("torch-*")
def test_defaults_learn_the_digits(backend, kind):
    x, y = load_digits(return_X_y=True)
    trainer = make(backend, nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)), optimizer=kind())
    trainer.fit((x[::2] / 16, y[::2]), steps=600, batch_size=32)
    assert trainer.evaluate((x[1::2] / 16, y[1::2]))["accuracy"] > 0.9


def _fit(backend, optimizer, steps, out=None, **options):
    trainer = make(backend, convnet(), optimizer=optimizer, precision="fp64", out=out, **options)
    return _resumed(trainer, steps, out is not None)


def _resumed(trainer, steps, resume=True):
    trainer.fit(images(), steps=steps, batch_size=16, resume=resume)
    return trainer.weights() | trainer.strategy.optimizer_state()


@pytest.mark.parametrize("name", NEW)
@pytest.mark.sampled("muon", "lamb")
def test_backends_agree_and_a_run_moves_between_them(both_backends, name, tmp_path):
    groups = [optim.Group("*.bias", weight_decay=0.0), optim.Group("0.*", lr_scale=0.5)]
    options = {"optimizer": NEW[name](changing_lr(), weight_decay=0.05, groups=groups), "clip_norm": 1.0}
    # One Trainer, as tracing its step takes most of the time.
    on_tf = make("tf", convnet(), precision="fp64", out=tmp_path, **options)
    assert_close(_resumed(on_tf, 20), _fit("torch", steps=20, **options), 1e-9)
    _fit("torch", steps=40, out=tmp_path, **options)
    on_tf.strategy.set_optimizer_state({})  # so that it must load torch's
    assert_close(_resumed(on_tf, 60), _fit("torch", steps=60, **options), 1e-9)


def _compare(optimizer, make_outside, tolerance=1e-10, steps=60):
    trainer = make("torch", convnet(), optimizer=optimizer, precision="fp64")
    start = trainer.weights()
    trainer.fit(images(), steps=steps, batch_size=16, shuffle=False)
    expected = by_hand(torch_convnet(), start, images(), make_outside, changing_lr(), steps)
    assert_close(trainer.weights(), expected, tolerance)
    assert np.abs(expected["0.weight"] - start["0.weight"]).max() > 10 * tolerance


@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.8, "weight_decay": 0.1}, {"centered": True, "alpha": 0.9, "eps": 1e-4}]
)
def test_rmsprop_equals_torchs(torch, options):
    _compare(
        optim.RMSprop(changing_lr(), **options), lambda net: torch.optim.RMSprop(net.parameters(), **options)
    )


@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_lamb_equals_timms(decay):
    lamb = partial(pytest.importorskip("timm.optim").Lamb, max_grad_norm=None, always_adapt=True)
    _compare(
        optim.LAMB(changing_lr(), weight_decay=decay), lambda net: lamb(net.parameters(), weight_decay=decay)
    )


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "betas": (0.8, 0.95)}])
def test_lion_equals_timms(options):
    lion = pytest.importorskip("timm.optim").Lion
    _compare(optim.Lion(changing_lr(), **options), lambda net: lion(net.parameters(), **options))


class _MuonAndAdamW:
    """torch's Muon takes only two axes, so it is given a flat view of each kernel."""

    def __init__(self, torch, net, adamw=(), **options):
        matrices = {
            name: parameter
            for name, parameter in net.named_parameters()
            if parameter.ndim > 1 and name not in adamw
        }
        self.views = {matrix: matrix.detach().flatten(1) for matrix in matrices.values()}
        rest = [parameter for name, parameter in net.named_parameters() if name not in matrices]
        self.parts = torch.optim.Muon(self.views.values(), **options), torch.optim.AdamW(rest, weight_decay=0.1)
        self.param_groups = [group for part in self.parts for group in part.param_groups]

    def step(self):
        for parameter, view in self.views.items():
            view.grad = parameter.grad.flatten(1)
        for part in self.parts:
            part.step()


@pytest.mark.parametrize(
    "options",
    [
        {"adjust_lr_fn": "match_rms_adamw"},
        {"adjust_lr_fn": "original", "nesterov": False, "momentum": 0.8, "ns_steps": 3, "adamw": ["6.weight"]},
    ],
)
def test_muon_equals_torchs_beside_its_adamw(torch, options):
    if not hasattr(torch.optim, "Muon"):
        pytest.skip("this torch has no Muon")

    def compare(tolerance, steps, **others):
        settings = options | others
        _compare(
            optim.Muon(changing_lr(), **settings), partial(_MuonAndAdamW, torch, **settings), tolerance, steps
        )

    # torch orthogonalises in bfloat16, whose rounding is amplified where a gradient lacks rank, as the head's does.
    compare(1e-3, 10, adamw=["6.weight"])
    with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
        compare(1e-9, 60)


@pytest.mark.parametrize("shape", [(12, 5), (5, 12), (6, 2, 3, 3)])
def test_muon_keeps_a_gradients_singular_vectors_and_evens_its_singular_values(torch, shape):
    gradient, zeros = np.random.default_rng(0).normal(size=shape), torch.zeros(shape, dtype=torch.float64)
    context = optim.Context("w", torch.tensor(1.0), 0.0, torch.tensor(1.0))
    muon = optim.Muon(adjust_lr_fn="original")
    weight, _ = muon.update(zeros, torch.tensor(gradient), {"momentum_buffer": zeros}, context)
    left, _, right = np.linalg.svd(matrix := gradient.reshape(shape[0], -1), full_matrices=False)
    factor = max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
    values = left.T @ -weight.numpy().reshape(matrix.shape) @ right.T / factor
    np.testing.assert_allclose(values, np.diag(np.diag(values)), atol=1e-12)
    assert np.all(np.abs(np.diag(values) - 1) < 0.35)


@pytest.mark.parametrize("shape", [(), (5,), (1, 5), (5, 1, 1), (1, 4, 5)])
def test_muon_leaves_what_is_no_matrix_to_adamw(shape):
    assert list(optim.Muon().init("w", shape)) == ["exp_avg", "exp_avg_sq"]


@pytest.mark.parametrize("name", NEW)
@pytest.mark.sampled("muon")
def test_recipes_take_the_name(name, cli, tmp_path):
    cli("train", "digits", f"optimizer.name={name}", "epochs=3", "eval.every=null", "--out", "run")
    assert read_summary(tmp_path / "run")["metrics"]["val/accuracy"] > 0.7
    assert any(
        type(NEW[name]()).__name__ in file.read_text() for file in tmp_path.glob("run/checkpoints/*/*.json")
    )


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        (optim.RMSprop, {"alpha": 1.0}, "alpha must be"),
        (optim.RMSprop, {"eps": 0}, "eps is 0"),
        (optim.RMSprop, {"momentum": -0.1}, "momentum must be"),
        (optim.LAMB, {"betas": (0.9, 1.5)}, "Each of betas"),
        (optim.LAMB, {"weight_decay": float("nan")}, "weight_decay must be"),
        (optim.Lion, {"betas": 0.9}, "two numbers"),
        (optim.Lion, {"lr": -1.0}, "-1.0"),
        (optim.Adam, {"betas": (0.9,)}, "two numbers"),
        (optim.Muon, {"ns_steps": 0}, "ns_steps must be"),
        (optim.Muon, {"adjust_lr_fn": "orignal"}, "Did you mean 'original'"),
        (optim.Muon, {"adamw": "head.*"}, "list of patterns"),
        (optim.Muon, {"adamw": ["head.*"]}, "matches no trainable parameter"),
    ],
)
def test_bad_hyperparameters_are_named(kind, options, words):
    with pytest.raises(PolytrainError, match=words):
        make(None, optimizer=kind(**options))


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (optim.Adam(), optim.LAMB(), "optimizer was Adam, and is now LAMB"),
        (optim.Lion(), type("Lion", (optim.Lion,), {"decay": optim.LAMB.decay})(), r"is now Lion \(your own\)"),
        (optim.RMSprop(), optim.RMSprop(centered=True), r"kept square_avg .* keeps grad_avg"),
        (optim.Muon(), optim.Muon(adamw=["6.*"]), r"kept momentum_buffer \[3, 16\] for 6.weight"),
    ],
)
@pytest.mark.sampled("torch-*")
def test_resume_with_another_rule_or_other_slots_is_refused(backend, first, second, words, tmp_path):
    _fit(backend, first, 2, tmp_path)
    with pytest.raises(PolytrainError, match=words):
        _fit(backend, second, 4, tmp_path)
    assert _fit(backend, first, 4, tmp_path)["0.weight/step"] == 4
