"""Expressions in torch, which between them use every operator of the table. `x` has the shape (2, 4, 6, 5)."""

import math

import torch
from torch.nn import functional as F

aten = torch.ops.aten


def places(x, size):
    return (x.detach() * 1000).long() % size


def written(x, index, value):
    y = x.clone()
    y[index] = value
    return y


def without_gradient(x):
    with torch.no_grad():
        y = x * 2
    return x * y + x.data * x


def kernel(x, *shape):
    return x.detach().flatten()[:7].repeat(200)[: math.prod(shape)].view(shape) * x.mean()


def pointwise(x):
    unit, positive, whole = x.tanh() * 0.9, x.abs() + 0.5, places(x, 7) - 3
    return [
        *(
            getattr(torch, name)(unit)
            for name in [
                "acos",
                "asin",
                "asinh",
                "atan",
                "atanh",
                "cos",
                "cosh",
                "erf",
                "erfc",
                "erfinv",
                "exp",
            ]
        ),
        *(
            getattr(torch, name)(x)
            for name in [
                "expm1",
                "sigmoid",
                "sin",
                "sinh",
                "tan",
                "neg",
                "sign",
                "ceil",
                "floor",
                "round",
                "trunc",
            ]
        ),
        *(
            getattr(torch, name)(positive)
            for name in ["lgamma", "log", "log1p", "log2", "log10", "reciprocal", "rsqrt", "sqrt"]
        ),
        torch.acosh(positive + 1),
        x.isnan(),
        (x / whole).isinf(),
        whole.isinf(),
        x.float().double(),
        x[...],
        x + 0.1,
        x.add(unit, alpha=0.3),
        1 - x,
        x * unit[0],
        x / positive,
        whole / 2,
        x * (x > 0),
        x + whole,
        x.detach() // 0.3,
        whole // 2,
        whole.div(2, rounding_mode="trunc"),
        x.div(0.3, rounding_mode="trunc"),
        x % 0.7,
        whole % 2,
        x.fmod(positive),
        whole.fmod(2),
        torch.atan2(x, unit + 2),
        x**2,
        x**3,
        positive**0.5,
        positive**-1.5,
        2**x,
        positive**x,
        whole**2,
        torch.maximum(x, x.round()),
        torch.minimum(x, unit),
        torch.maximum(x, x),
        torch.where(x > 0, x, 0.1),
        x == x.round(),
        x != 0,
        whole < 0.5,
        x <= unit,
        whole >= whole[0],
        (x > 0) + (x > 1),
        (x > 0) * (x > 1),
        (x > 0) & (x < 1),
        (x > 0) | (x < -1),
        (x > 0) ^ (x > 1),
        ~(x > 0),
        whole & 3,
        whole | 1,
        whole ^ 2,
        ~whole,
        torch.logical_and(x, whole),
        torch.logical_or(whole, x > 0),
        torch.logical_xor(whole, x),
        whole.logical_not(),
        x.clamp(-0.5, 0.5),
        x.clamp(min=unit),
        x.masked_fill(x > 0, -1e9),
        without_gradient(x),
        x.lerp(unit, 0.3),
        x.view(2, 2, 2, 2, 3, 5, 1) * x[0, :2, :2, :2].view(2, 1, 2, 1, 1, 1, 2),
    ]


def activations(x):
    # Values that lie on the kinks, and still have a gradient.
    edges = (x * 3).round().detach() + (x - x.detach())
    names = (
        "relu relu6 leaky_relu silu hardsigmoid hardswish hardtanh mish logsigmoid softplus elu selu celu gelu"
    )
    return [
        *(getattr(F, name)(inputs) for name in names.split() for inputs in (x * 3, edges)),
        F.gelu(x, approximate="tanh"),
        F.softplus(x, 2, 1),
        F.glu(x, 1),
        F.prelu(x, x[0, :, 0, 0]),
        edges.abs(),
        edges.clamp(0, 2),
        x.softmax(1),
        x.log_softmax(-1),
        F.normalize(x),
        F.softsign(x),
        F.threshold(x, 0.1, 2.0),
    ]


def shapes(x):
    rows = x.shape[0]
    return [
        x.permute(3, 0, 2, 1),
        x.flatten(2).transpose(1, 2),
        x.reshape(rows, 2, 2, 30),
        x.reshape(-1, 10),
        x.mT,
        x.view(rows * 4, 1, 6, 5),
        x[:, None],
        x[..., None],
        x[:, :1].squeeze(1),
        x[:, :1, :1].squeeze((0, 1, 2)),
        x[:, :1].expand(-1, 3, -1, -1),
        x[0, 0].expand(rows, 6, 5),
        x.repeat(2, 1, 2, 1, 1),
        x[:, 1:-1, ::2, -3:],
        x[:, -1],
        x.flip(1, 3),
        x.roll((1, -2), (1, 2)),
        x.roll(3),
        *x.split(3, 1),
        *x.unbind(2),
        *x.chunk(2, -1),
        torch.cat([x, x.new_zeros(0), x > 0], 1),
        torch.stack([x, x * 2], 2),
        x.unfold(2, 3, 2),
        x.tril(),
        x.triu(1),
        F.pad(x, (1, 2, 0, -1), value=0.3),
        F.pad(x, (1, 2, 2, 1), "reflect"),
        F.pad(x, (1, 2, 2, 1), "replicate"),
        F.pad(x, (1, 1, 1, 1), "circular"),
        F.pad(x[0], (2, 1), "reflect"),
        x.diagonal(1, 1, 3),
        F.pixel_shuffle(x, 2),
        F.pad(x[None], (1,) * 6, "reflect"),
        F.pad(x[None], (1,) * 6, "replicate"),
        x.repeat_interleave(2, 1),
        written(x, (slice(None), slice(1, 3)), x[:, :2] * 2),
        written(x, (..., slice(None, None, 2)), 1.0),
        written(x, (slice(None), -1), x[:, 0]),
        x.contiguous().as_strided((3, 4), (2, 5), 1),
        F.unfold(x, 2),
        F.fold(F.unfold(x, 2), (6, 5), 2),
        x.detach().contiguous().clone().resize_(3, 4),
        x * rows / (rows + 1),
        x * (rows // 2 - rows % 3),
        x * x.numel(),
        x[: max(rows - 1, 1)] * -rows,
    ]


def creation(x):
    rows = x.shape[0]
    return [
        torch.zeros(rows, 3),
        torch.full_like(x, 0.1),
        x.clone().fill_(2),
        torch.arange(rows),
        torch.eye(3),
        torch.arange(0.1, 1, 0.2, dtype=x.dtype),
        torch.linspace(0, 1, 5, dtype=x.dtype),
        torch.tensor([1.0, 2.0]) * 2,
        torch.rand(rows, 2),
        torch.rand_like(x),
        torch.randn(rows, dtype=x.dtype),
        torch.randn_like(x) * x,
        x.new_empty(rows).uniform_(1, 3),
        x.new_empty(rows).normal_(1, 2),
        x.new_empty(rows, 1).bernoulli_(0.8),
        torch.bernoulli(x.detach().sigmoid()),
        torch.randint(3, 11, (rows,)),
        torch.randint(9, (2,)),
        torch.randperm(4),
        F.dropout(x, 0.3),
        F.dropout2d(x, 0.3),
        F.one_hot(places(x, 3), 3),
        torch.scalar_tensor(rows),
    ]


def indexing(x):
    at, table = places(x, 4), x.reshape(-1, 5)
    first, second = at[0, 0, :2, :3], at[1, 0, 0, :3] - 4
    apart = torch.tensor([2, 0, 3]).view(1, 3, 1, 1).expand(2, 3, 2, 2)
    bags = at.flatten()[:9], table, torch.tensor([0, 2, 2, 7])
    return [
        x[:, first],
        x[:, first, second],
        x[:, first, :, second],
        x[first % 2],
        x[x > 0],
        x[:, :, x[0, 0] > 0],
        x.index_select(2, at[0, 0, 0]),
        x.gather(1, at),
        x.gather(3, at[:1, :2, :3]),
        x.masked_select(x[0] > 0),
        F.embedding(at, table),
        F.embedding(at, table, padding_idx=1),
        (x > 1).nonzero(),
        x * at[0, 0, 0, 0].item(),
        *(F.embedding_bag(*bags, mode=mode) for mode in ("sum", "mean", "max")),
        written(x, x > 0, 0.5),
        written(x, (slice(None), apart[0, :, 0, 0]), x[:, :3] * 2),
        written(x, x > 0, x[x > 0] * 2),
        x.index_add(1, at[0, 0, 0, :4], x),
        x.scatter(1, apart, x[:, :3, :2, :2]),
        x.scatter(1, at, 0.5),
        x.scatter_add(1, at, x),
        *(
            x.scatter_reduce(1, at, x * 2, how, include_self=flag)
            for how in ("sum", "mean", "amax", "amin", "prod")
            for flag in (True, False)
        ),
        x.masked_scatter(x > 0, x * 2),
    ]


def reductions(x):
    return [
        x.sum(),
        x.sum((1, 3)),
        x.sum(1, keepdim=True),
        (x > 0).sum(2),
        x.mean(),
        x.mean((2, 3), True),
        x.prod(1),
        x[0, 0, 0].prod(),
        x.amax((0, 2)),
        x.amin(1),
        x.max(),
        x.min(),
        (x > 2).any(),
        (x > 1).any(1),
        (x > -1).all(2),
        x.var(1),
        x.var((2, 3), correction=0, keepdim=True),
        x.std(),
        *torch.var_mean(x, 1),
        x.logsumexp(1),
        *(x.norm(power, 1) for power in (0, 1, 2, 3, math.inf)),
        (x * 0).norm(2, 1),
        x.argmax(1),
        x.argmin(2, True),
        x.argmax(),
        *x.max(1),
        *x.min(3, True),
        *x.relu().max(2),
        x.cumsum(1),
        (x > 0).cumsum(-1),
        x.cumprod(2),
        *x.topk(2, 1),
        *x.topk(3, 2, False),
        *x.sort(1),
        *x.sort(stable=True, dim=2, descending=True),
        torch.cdist(x[0], x[1], 1.5),
        F.pdist(x[0, 0]),
    ]


def fourier(x):
    spectrum = torch.fft.rfft2(x, norm="ortho")
    turned = torch.view_as_complex(x[..., :2].contiguous()) * torch.complex(x[..., 2], x[..., 3])
    return [spectrum.abs(), torch.fft.irfft2(spectrum * 2, (6, 5)), torch.view_as_real(torch.fft.fft(turned))]


def products(x):
    matrix, vector = kernel(x, 3, 5), x[0, 0, 0]
    heads = x[:, :2]
    return [
        F.linear(x, matrix, vector[:3]),
        F.linear(x[0, 0], matrix),
        x @ matrix.T,
        x @ x.mT,
        x @ vector,
        vector @ x.mT,
        torch.bmm(x[0].mT, x[1]),
        torch.mm(matrix, matrix.T),
        torch.addmm(vector[:3], x[0, 0], matrix.T, beta=2, alpha=3),
        torch.einsum("ncij,nckj->nik", x, x),
        torch.baddbmm(x[0, :, :1, :1], x[0], x[1].mT),
        F.scaled_dot_product_attention(x, x * 2, x.sin(), is_causal=True),
        F.scaled_dot_product_attention(x, x, x, x[:, :1, :, :1] + x[:, :1, :, :1].mT > 1, scale=0.3),
        F.scaled_dot_product_attention(x, heads, heads, x[0, 0] @ x[0, 1].T, 0.1, enable_gqa=True),
    ]


def norms(x):
    weight, bias, statistics = (
        x[0, :, 0, 0],
        x[0, :, 0, 1],
        [x.detach()[0, :, 1, 0].abs() + offset for offset in (0, 1)],
    )
    return [
        F.layer_norm(x, [5], x[0, 0, 0], x[0, 0, 1]),
        F.layer_norm(x, [6, 5]),
        F.rms_norm(x, [5], x[0, 0, 0], 1e-6),
        F.group_norm(x, 2, weight, bias),
        F.instance_norm(x),
        F.batch_norm(x, None, None, training=True),
        F.batch_norm(x, *map(torch.clone, statistics), weight, bias),
        F.batch_norm(x[..., 0], *statistics, weight, bias, True, 0.3),
        *statistics,
        F.local_response_norm(x, 2),
    ]


def convolutions(x):
    volume = x[:, None].expand(-1, 2, -1, -1, -1)
    return [
        F.conv2d(x, kernel(x, 3, 4, 3, 3), x[0, 0, 0, :3], padding=1),
        F.conv2d(x, kernel(x, 6, 2, 3, 2), None, 2, 1, 1, 2),
        F.conv2d(x, kernel(x, 8, 1, 3, 3), None, 1, 2, 2, 4),
        F.conv2d(x, kernel(x, 4, 1, 3, 3), None, (2, 1), 1, 1, 4),
        F.conv2d(x, kernel(x, 2, 4, 2, 2), padding="same"),
        F.conv2d(x, kernel(x, 2, 4, 3, 4), stride=(3, 4)),
        F.conv1d(x[..., 0], kernel(x, 3, 4, 2), None, 2, 1, 2),
        F.conv3d(volume, kernel(x, 3, 2, 2, 3, 3), None, (1, 2, 2), 1),
        F.conv_transpose1d(x[..., 0], kernel(x, 4, 2, 3), None, 2),
        F.conv_transpose2d(x, kernel(x, 4, 3, 3, 3), None, 2, 1, 1, 2),
        F.conv_transpose3d(volume, kernel(x, 2, 1, 2, 2, 2), None, 2),
    ]


def pooling(x):
    return [
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x.relu(), 2, ceil_mode=True),
        *F.max_pool2d(x, 2, 1, 1, 2, return_indices=True),
        F.max_pool1d(x[0], 2),
        F.max_pool3d(x, 2),
        F.avg_pool2d(x, 3, 2, 1),
        F.avg_pool2d(x, 3, 2, 1, True, False),
        F.avg_pool2d(x, 2, 2, 0, True),
        F.avg_pool2d(x, 2, divisor_override=3),
        F.avg_pool1d(x[0], 2),
        F.avg_pool3d(x, 2),
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_avg_pool2d(x, (4, 7)),
        F.adaptive_avg_pool3d(x, 2),
        F.adaptive_avg_pool1d(x[0], 2),
        F.adaptive_max_pool2d(x, (4, 2)),
        F.adaptive_max_pool3d(x, 1),
    ]


def resizing(x):
    by_dims = {"linear": x[0], "bilinear": x, "bicubic": x, "trilinear": x[None]}
    grid = x[:, :2].permute(0, 2, 3, 1) * 0.6
    return [
        *(
            F.interpolate(ranks, 7, mode=mode, align_corners=aligns)
            for mode, ranks in by_dims.items()
            for aligns in (True, False)
        ),
        *(
            F.interpolate(x, scale_factor=factor, mode=mode)
            for mode in ("bilinear", "bicubic", "nearest")
            for factor in (0.7, 2)
        ),
        *(
            F.interpolate(sample, 9, mode=mode)
            for mode in ("nearest", "nearest-exact")
            for sample in (x[0], x, x[None])
        ),
        *(F.interpolate(x, (4, 8), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")),
        F.grid_sample(x, grid, align_corners=False),
    ]


def losses(x):
    labels, chances = places(x[:, 0], 4), x.sigmoid()
    return [
        F.cross_entropy(x, labels, x.detach()[0, :, 0, 0].abs(), ignore_index=1, label_smoothing=0.1),
        F.cross_entropy(x[:, :, 0, 0], labels[:, 0, 0]),
        F.cross_entropy(x, chances),
        F.mse_loss(x, chances),
        F.binary_cross_entropy(chances, (x > 1).to(x)),
        F.binary_cross_entropy_with_logits(x, chances),
        F.l1_loss(x, chances),
        F.smooth_l1_loss(x, chances),
        F.huber_loss(x, chances),
        F.kl_div(x, chances, reduction="batchmean"),
        F.cosine_similarity(x, chances),
        F.triplet_margin_loss(x[0, 0], x[0, 1], x[0, 2]),
        F.soft_margin_loss(x, x.detach().sign()),
    ]


GROUPS = [
    pointwise,
    activations,
    shapes,
    creation,
    indexing,
    reductions,
    fourier,
    products,
    norms,
    convolutions,
    pooling,
    resizing,
    losses,
]
