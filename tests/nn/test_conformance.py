"""Every layer and op on every adapter, against plain torch: values and gradients, even and odd sizes."""

import inspect

import numpy as np
import pytest

from polytrain import Trainer, losses, nn, ops, optim

torch = pytest.importorskip("torch")
F = torch.nn.functional

TOLERANCES = {"fp64": 1e-11, "fp32": 3e-5}
IMAGES, VOLUMES = [(3, 8, 6, 4), (2, 7, 9, 4)], [(2, 4, 6, 6, 4), (2, 5, 7, 5, 4)]

LAYERS = [
    ("Linear", (4, 5), {}, [(3, 4), (2, 3, 4)]),
    ("Linear", (4, 5), {"bias": False}, [(3, 4)]),
    ("Conv2d", (4, 6, 3), {"stride": 2, "padding": 1}, IMAGES),
    ("Conv2d", (4, 6, (2, 3)), {"stride": (1, 2), "padding": (1, 0), "bias": False}, IMAGES),
    ("Conv2d", (4, 6, 1), {"stride": 2}, IMAGES),
    ("Conv2d", (4, 6, 3), {"dilation": 2, "padding": "same"}, IMAGES),
    ("Conv2d", (4, 6, 3), {"dilation": 2, "stride": 2, "padding": 2}, IMAGES),
    ("Conv2d", (4, 6, 3), {"groups": 2, "padding": 1}, IMAGES),
    ("Conv2d", (4, 8, 3), {"groups": 4, "stride": 2, "padding": 1}, IMAGES),
    ("Conv2d", (4, 8, 1), {"stride": 2}, [(4, 16, 16, 4), (2, 5, 7, 4)]),
    ("Conv3d", (4, 6, 3), {"stride": (1, 2, 2), "padding": 1}, VOLUMES),
    ("Conv3d", (4, 6, (3, 1, 3)), {"padding": (1, 0, 1), "groups": 2}, VOLUMES),
    ("Conv3d", (4, 6, (2, 1, 3)), {"stride": (2, 1, 3)}, [(2, 4, 5, 6, 4), (2, 5, 5, 7, 4)]),
    ("Conv3d", (4, 6, 2), {"dilation": 2, "groups": 2}, VOLUMES),
    ("ConvTranspose2d", (4, 6, 3), {"stride": 2, "padding": 1, "output_padding": 1}, IMAGES),
    ("ConvTranspose2d", (4, 6, 2), {"stride": 3, "groups": 2, "dilation": (1, 2), "padding": (0, 1)}, IMAGES),
    ("ConvTranspose3d", (4, 3, 2), {"stride": 2}, VOLUMES),
    ("ConvTranspose3d", (4, 6, (1, 2, 3)), {"stride": (1, 2, 3), "padding": (0, 0, 1), "groups": 2}, VOLUMES),
    ("ConvTranspose3d", (4, 3, 3), {"stride": 2}, VOLUMES),
    ("BatchNorm1d", (4,), {}, [(5, 4), (3, 5, 4)]),
    ("BatchNorm2d", (4,), {"momentum": 0.3}, IMAGES),
    ("BatchNorm2d", (4,), {"affine": False, "eps": 1e-7}, IMAGES),
    ("BatchNorm3d", (4,), {}, VOLUMES),
    ("GroupNorm", (2, 4), {}, IMAGES + VOLUMES[:1]),
    ("LayerNorm", (4,), {}, IMAGES),
    ("LayerNorm", ((3, 4),), {"elementwise_affine": False}, [(2, 3, 4)]),
    ("RMSNorm", (4,), {}, IMAGES),
    ("TransformerEncoderLayer", (4, 2, 6, 0.0), {"batch_first": True}, [(3, 5, 4)]),
    ("TransformerEncoderLayer", (4, 1, 6, 0.0, "gelu"), {"batch_first": True, "norm_first": True}, [(2, 3, 4)]),
    ("MaxPool2d", (3, 2, 1), {}, IMAGES),
    ("MaxPool2d", (2,), {}, IMAGES),
    ("MaxPool3d", ((1, 2, 2),), {"padding": (0, 1, 1)}, VOLUMES),
    ("AvgPool2d", (3, 2, 1), {}, IMAGES),
    ("AvgPool3d", (2,), {}, VOLUMES),
    ("AdaptiveAvgPool2d", (1,), {}, IMAGES),
    ("AdaptiveAvgPool2d", ((3, 4),), {}, IMAGES),
    ("AdaptiveAvgPool3d", ((2, 3, 1),), {}, VOLUMES),
    ("PReLU", (), {}, IMAGES),
    ("PReLU", (4,), {}, VOLUMES),
    ("Flatten", (), {}, IMAGES + VOLUMES[:1]),
    *(
        (name, (), {}, IMAGES[:1])
        for name in ("Identity", "ReLU", "LeakyReLU", "GELU", "SiLU", "Sigmoid", "Tanh")
    ),
]


def _labels(x):
    return x[..., :3].argmax(-1)


def _focal(x):
    labels = x.argmax(-1, keepdim=True) - 2
    each = pytest.importorskip("torchvision.ops").sigmoid_focal_loss(
        2 * x, (labels == torch.arange(4)).double(), 0.25, 1.5
    )
    return (each * (labels != -2)).sum((1, 2, 3))


def _resize(size, mode):
    return lambda x: F.interpolate(x.movedim(-1, 1), size, mode=mode).movedim(1, -1)


def _causal(scores):
    return scores + torch.full(scores.shape[-2:], -torch.inf).triu(1)


OPS = {
    **{
        name: (getattr(ops, name), getattr(torch, name))
        for name in ("abs", "sign", "exp", "expm1", "square", "tanh", "sigmoid", "relu")
    },
    **{name: (getattr(ops, name), getattr(F, name)) for name in ("gelu", "silu", "softplus")},
    "log": (lambda x: ops.log(x * x + 1), lambda x: (x * x + 1).log()),
    "vector_norm": (lambda x: x * ops.vector_norm(x) / 10, lambda x: x * x.square().sum().sqrt() / 10),
    "log1p": (lambda x: ops.log1p(x * x), lambda x: (x * x).log1p()),
    "sqrt": (lambda x: ops.sqrt(x * x + 0.1), lambda x: (x * x + 0.1).sqrt()),
    "softmax": (lambda x: ops.softmax(x, 1) + ops.softmax(x), lambda x: x.softmax(1) + x.softmax(-1)),
    "log_softmax": (lambda x: ops.log_softmax(x, 2), lambda x: x.log_softmax(2)),
    "maximum": (lambda x: ops.maximum(x, 0.1), lambda x: x.clamp(min=0.1)),
    "maximum at ties": (lambda x: ops.maximum(x, ops.stop_gradient(x)), lambda x: x.maximum(x.detach())),
    "minimum": (lambda x: ops.minimum(0.1, x) + ops.minimum(x, -x), lambda x: x.clamp(max=0.1) - x.abs()),
    "clip": (
        lambda x: ops.clip(x, -0.3, 0.7) + ops.clip(x, max=0.1),
        lambda x: x.clamp(-0.3, 0.7) + x.clamp(max=0.1),
    ),
    "where": (
        lambda x: ops.where((x > 0) & ~(x > 1), x, 0.1),
        lambda x: torch.where((x > 0) & ~(x > 1), x, 0.1),
    ),
    "sum": (lambda x: ops.sum(x, (1, 2)) + ops.sum(x) / 100, lambda x: x.sum((1, 2)) + x.sum() / 100),
    "sum of flags": (
        lambda x: x * ops.astype(ops.sum(x > 0, -1, keepdims=True), x.dtype),
        lambda x: x * (x > 0).sum(-1, True),
    ),
    "mean": (lambda x: ops.mean(x, -1, keepdims=True) * ops.mean(x), lambda x: x.mean(-1, True) * x.mean()),
    "max": (lambda x: ops.max(x, (1, 2)) + ops.max(x), lambda x: x.amax((1, 2)) + x.max()),
    "min": (lambda x: ops.min(x, 1, keepdims=True), lambda x: x.amin(1, True)),
    "any": (
        lambda x: ops.where(ops.any(x > 1, -1, keepdims=True), x, 0.0),
        lambda x: x * (x > 1).any(-1, True),
    ),
    "argmax": (
        lambda x: x[:, 0] * ops.astype(ops.argmax(ops.relu(x), 1), x.dtype),
        lambda x: x[:, 0] * x.relu().argmax(1),
    ),
    "matmul": (lambda x: ops.matmul(x, ops.permute_dims(x, (0, 1, -1, 2))), lambda x: x @ x.transpose(2, 3)),
    "attention": (
        lambda x: ops.attention(x, x, 2 * x, x[..., :1] > -1) + ops.attention(x, -x, x, is_causal=True),
        lambda x: (
            (x @ x.mT / 2).softmax(-1) @ x * 2 * (x[..., :1] > -1) + _causal(-x @ x.mT / 2).softmax(-1) @ x
        ),
    ),
    "reshape": (lambda x: ops.reshape(x, (x.shape[0], -1, 2)), lambda x: x.reshape(len(x), -1, 2)),
    "moveaxis": (lambda x: ops.moveaxis(x, 1, -1), lambda x: x.movedim(1, -1)),
    "expand_dims": (lambda x: ops.squeeze(ops.expand_dims(x[:, :1], -1), 1), lambda x: x[:, 0, ..., None]),
    "broadcast_to": (lambda x: ops.broadcast_to(x[:, :1], x.shape), lambda x: x[:, :1].expand_as(x)),
    "concat": (lambda x: ops.concat([x, 2 * x[..., ::2]], -1), lambda x: torch.cat([x, 2 * x[..., ::2]], -1)),
    "stack": (lambda x: ops.stack([x, x**2], 2), lambda x: torch.stack([x, x**2], 2)),
    "flip": (lambda x: ops.flip(x, -2), lambda x: x.flip(-2)),
    "pad": (
        lambda x: ops.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)], 0.1),
        lambda x: F.pad(x, (0, 0, 0, 1, 1, 2), value=0.1),
    ),
    "take": (
        lambda x: ops.take(x, ops.asarray([[2, 0], [2, 1]], like=x, dtype="int32"), -2),
        lambda x: x[:, :, torch.tensor([[2, 0], [2, 1]])],
    ),
    "take_along_axis": (
        lambda x: ops.take_along_axis(x, ops.argmax(x, 1)[:, None], 1),
        lambda x: x.amax(1, True),
    ),
    "one_hot": (
        lambda x: x * ops.one_hot(ops.argmax(x[..., :3]) + 2, 4, x.dtype),
        lambda x: x * F.one_hot(_labels(x) + 2, 5)[..., :4],
    ),
    "constants": (
        lambda x: x * ops.asarray([0.1] * 4, like=x) + ops.ones_like(x) + ops.zeros_like(x),
        lambda x: x * 0.1 + 1,
    ),
    "resize up": (lambda x: ops.resize(x, (16, 13)), _resize((16, 13), "bilinear")),
    "resize down": (lambda x: ops.resize(x, (3, 4)), _resize((3, 4), "bilinear")),
    "resize nearest": (lambda x: ops.resize(x, (14, 4), "nearest"), _resize((14, 4), "nearest-exact")),
    "resize volumes": (
        lambda x: ops.resize(x[..., None], (5, 9, 6)),
        lambda x: _resize((5, 9, 6), "trilinear")(x[..., None]),
    ),
    "top_k": (
        lambda x: ops.top_k(x, 2)[0] * ops.astype(ops.top_k(x, 2)[1], x.dtype),
        lambda x: x.topk(2).values * x.topk(2).indices,
    ),
    "focal_loss": (lambda x: ops.focal_loss(2 * x, ops.argmax(x) - 2, gamma=1.5), _focal),
    "cross_entropy": (
        lambda x: ops.cross_entropy(x, ops.argmax(x[..., :3]), ignore_index=1),
        lambda x: F.cross_entropy(x.movedim(-1, 1), _labels(x), ignore_index=1, reduction="none"),
    ),
}


class Subject(nn.Module):
    """The input is a parameter, so that one SGD step at LR 1 shows its gradient too."""

    def __init__(self, x, function):
        self.x, self.function = nn.Parameter(x), function

    def forward(self, zeros):
        return self.function(self.x)


class Projection(losses.Loss):
    def sums(self, outputs, targets):
        return {"projection": ops.sum(outputs * targets[0])}


def compare(backend, precision, shape, function, oracle, layer, as_graph=True):
    """`layer` holds the oracle's weights."""

    def check(found, expected, name):
        expected = expected.detach().numpy()
        assert found.shape == expected.shape, name
        tolerance = TOLERANCES[precision] * max(1, abs(expected).max())
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, err_msg=name)

    rng, nothing = np.random.default_rng(0), np.zeros((1, 1))
    x = torch.tensor(rng.normal(size=shape), requires_grad=True)
    options = {"backend": backend, "precision": precision, "progress": False, "device": "cpu"}
    options["compile"] = None if as_graph else False
    trainer = Trainer(
        Subject(x.detach().numpy(), function), loss=Projection(), optimizer=optim.SGD(1.0), **options
    )
    tensors = {"x": x} | {f"function.{name}": value for name, value in layer.state_dict(keep_vars=True).items()}
    trainer.load({name: tensor.detach().numpy() for name, tensor in tensors.items()})

    layer.eval()
    check(trainer.predict(nothing), oracle(x), "output")

    layer.train()
    outputs = oracle(x)
    direction = rng.normal(size=outputs.shape)
    (outputs * torch.tensor(direction)).sum().backward()
    trainer.fit((nothing, direction[None]), steps=1)
    found = trainer.weights()
    for name, tensor in tensors.items():
        check(found[name], tensor if tensor.grad is None else tensor - tensor.grad, name)


def is_traced(precision, shape, shapes):
    """Tracing costs more than the work, so each case is a graph once, in the type that TensorFlow optimizes."""
    return precision == "fp32" and shape == shapes[-1]


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    ("name", "arguments", "options", "shapes"), LAYERS, ids=[f"{case[0]}-{n}" for n, case in enumerate(LAYERS)]
)
def test_layer_equals_torchs(backend, precision, name, arguments, options, shapes):
    for shape in shapes:
        torch.manual_seed(0)
        layer = getattr(torch.nn, name)(*arguments, **options).double()
        for tensor in layer.state_dict().values():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5).mul_(1 if "Norm" in name else torch.randn_like(tensor) / 3)

        def oracle(x, layer=layer):
            if name in ("Linear", "LayerNorm", "RMSNorm", "TransformerEncoderLayer"):
                return layer(x)
            y = layer(x.movedim(-1, 1).contiguous())
            return y.movedim(1, -1)

        subject = getattr(nn, name)(*arguments, **options)
        compare(backend, precision, shape, subject, oracle, layer, is_traced(precision, shape, shapes))


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", OPS)
def test_op_equals_torchs(backend, precision, name):
    for shape in IMAGES:
        compare(backend, precision, shape, *OPS[name], torch.nn.Identity(), is_traced(precision, shape, IMAGES))


@pytest.mark.parametrize("dropout", [0.0, 1e-12])
def test_attention_with_masks_equals_torchs(backend, dropout):
    layer = torch.nn.MultiheadAttention(4, 2, batch_first=True).double()
    padding, later = np.arange(5) > np.array([[4], [2]]), np.triu(np.ones((5, 5), bool), 1)

    class Masked(nn.MultiheadAttention):
        def forward(self, x):
            hidden = ops.asarray(padding, like=x, dtype="bool")
            return super().forward(x, 2 * x, -x, hidden, is_causal=True)[0] + super().forward(x[:, :1], x)[0]

    def oracle(x):
        masks = {"key_padding_mask": torch.tensor(padding), "attn_mask": torch.tensor(later)}
        return layer(x, 2 * x, -x, **masks)[0] + layer(x[:, :1], x, x)[0]

    compare(backend, "fp64", (2, 5, 4), Masked(4, 2, dropout), oracle, layer)


def test_embedding_equals_torchs(backend):
    layer, indices = torch.nn.Embedding(5, 3).double(), [[0, 4, 4], [1, 0, 4]]

    class Lookup(nn.Embedding):
        def forward(self, x):
            return x * super().forward(ops.asarray(indices, like=x, dtype="int32"))

    compare(backend, "fp64", (2, 3, 3), Lookup(5, 3), lambda x: x * layer(torch.tensor(indices)), layer)


def test_frozen_batch_norm_is_torchs_in_evaluation_mode_and_is_not_trained(backend):
    layer = torch.nn.BatchNorm2d(4).double().requires_grad_(False)
    layer.running_var.uniform_(0.5, 2)

    def oracle(x):
        return layer.eval()(x.movedim(-1, 1)).movedim(1, -1)

    compare(backend, "fp32", IMAGES[1], nn.BatchNorm2d(4, frozen=True), oracle, layer)


def test_dropout_keeps_the_mean_and_draws_anew_at_each_step_and_call(backend):
    class Twice(nn.Module):
        def __init__(self):
            self.a, self.b = nn.Parameter(np.zeros(4000)), nn.Parameter(np.zeros(4000))
            self.drop = nn.Dropout(0.25)

        def forward(self, x):
            return self.drop(x) * self.a + self.drop(x) * self.b

    ones = np.ones((1, 4000))
    trainer = Trainer(
        Twice(), loss=lambda y, _: -ops.sum(y), optimizer=optim.SGD(1.0), backend=backend, progress=False
    )
    trainer.fit((ones, ones), steps=1)
    first = trainer.weights()
    trainer.fit((ones, ones), steps=2)
    masks = [first["a"], first["b"], trainer.weights()["a"] - first["a"]]
    for mask in masks:
        np.testing.assert_allclose(np.unique(mask.round(4)), [0, 4 / 3], atol=1e-4)
        assert abs(mask.mean() - 1) < 0.04
    assert np.abs(np.corrcoef(masks) - np.eye(3)).max() < 0.06
    np.testing.assert_allclose(trainer.predict(ones)[0], sum(trainer.weights().values()), rtol=1e-6)


@pytest.mark.parametrize("activation", ["ReLU", "LeakyReLU", "GELU", "SiLU", "Sigmoid", "Tanh"])
def test_layers_that_a_graph_optimizer_may_fuse_still_equal_torchs(backend, activation):
    def stack(nn):
        act = getattr(nn, activation)
        convolutions = [nn.Conv2d(4, 4, 3, bias=False), nn.BatchNorm2d(4), act(), nn.Conv2d(4, 4, 1), act()]
        return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(96, 3), act())

    torch.manual_seed(0)
    layers = stack(torch.nn).double()
    compare(backend, "fp32", IMAGES[0], stack(nn), lambda x: layers(x.movedim(-1, 1)), layers)


def test_every_layer_and_op_has_a_case():
    source = inspect.getsource(inspect.getmodule(Subject))
    functions = [
        name
        for name, value in vars(ops).items()
        if inspect.isfunction(value) and value.__module__ == ops.__name__
    ]
    assert [
        name for name in functions if name[0] != "_" and f"ops.{name}(" not in source and name not in OPS
    ] == []
    structure = {
        "Module",
        "ModuleDict",
        "ModuleList",
        "Sequential",
        "Parameter",
        "Buffer",
        "from_torch",
        "init",
        "sync_batch_norm",
    }
    assert set(nn.__all__) - structure - {case[0] for case in LAYERS} == {
        "Dropout",
        "Embedding",
        "MultiheadAttention",
    }
