"""The layers of a transformer, with torch's names for their weights. Sequences are (batch, length, features)."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from polytrain import ops
from polytrain.errors import PolytrainError, require_choice, require_count
from polytrain.nn import init
from polytrain.nn.layers import Dropout, LayerNorm, Linear
from polytrain.nn.module import Module, Parameter
from polytrain.ops import Tensor


class RMSNorm(Module):
    """Divides its input by its root mean square over the last axis, and scales each feature by a learned weight.

    Args:
        normalized_shape: The size of the last axis.
        eps: A small number that is added to the mean square. By default it is the precision of the input's type.
        elementwise_affine: Whether there is such a weight.
    """

    def __init__(
        self, normalized_shape: int, eps: float | None = None, elementwise_affine: bool = True
    ) -> None:
        size = require_count("RMSNorm's normalized_shape", normalized_shape)
        self.eps = eps
        self.weight: Any = Parameter(np.ones(size)) if elementwise_affine else None

    def forward(self, x: Tensor) -> Tensor:
        is_wide = "float64" in str(x.dtype)
        x = x if is_wide else ops.astype(x, "float32")
        eps = float(np.finfo(np.float64 if is_wide else np.float32).eps) if self.eps is None else self.eps
        y = x / ops.sqrt(ops.mean(ops.square(x), -1, keepdims=True) + eps)
        return y if self.weight is None else y * self.weight


class MultiheadAttention(Module):
    """Attention with several heads, which is called as torch's is with `batch_first=True`.

    `layer(query, key, value, key_padding_mask=None, attn_mask=None, is_causal=False)` returns the outputs and None, where
    torch can return the attention's weights. Without `key` and `value`, the query attends to itself. Both masks are True
    where a key must not be seen, or else are numbers that are added to the scores. `key_padding_mask` has the shape (batch,
    keys), and `attn_mask` the shape (queries, keys). `is_causal` hides later positions, and needs no mask.

    Args:
        embed_dim: The number of features of the inputs and the outputs.
        num_heads: The number of heads, which must divide `embed_dim`.
        dropout: The probability with which an attention weight is zeroed in training.
        bias: Whether the projections have biases.
        batch_first: It must be True, as the rows of a batch always come first.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        batch_first: bool = True,
    ) -> None:
        require_count("MultiheadAttention's embed_dim", embed_dim)
        if embed_dim % require_count("MultiheadAttention's num_heads", num_heads):
            raise PolytrainError(
                f"MultiheadAttention's num_heads ({num_heads}) must divide its {embed_dim} features."
            )
        if not batch_first:
            raise PolytrainError("The rows of a batch come first in polytrain. Leave batch_first out.")
        self.embed_dim, self.num_heads, self.dropout = embed_dim, num_heads, Dropout(dropout)
        self.in_proj_weight: Any = Parameter(
            (3 * embed_dim, embed_dim), init.Uniform(math.sqrt(1.5 / embed_dim))
        )
        self.in_proj_bias: Any = Parameter(np.zeros(3 * embed_dim)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        if self.out_proj.bias is not None:
            self.out_proj.bias.init = init.Constant(0.0)

    def forward(
        self,
        query: Tensor,
        key: Tensor = None,
        value: Tensor = None,
        key_padding_mask: Tensor = None,
        *,
        attn_mask: Tensor = None,
        is_causal: bool = False,
        need_weights: bool = False,
    ) -> tuple[Tensor, None]:
        if need_weights:
            raise PolytrainError("MultiheadAttention does not give its weights. Leave need_weights out.")
        key = query if key is None else key
        queries, keys, values = (
            self._heads(x, at) for at, x in enumerate((query, key, key if value is None else value))
        )
        padding = None if key_padding_mask is None else key_padding_mask[:, None, None]
        masks = [_as_scores(mask, queries) for mask in (attn_mask, padding) if mask is not None]
        mask = sum(masks[1:], masks[0]) if masks else None
        if self.training and self.dropout.p:
            scores = ops.matmul(queries, ops.moveaxis(keys, -1, -2)) / math.sqrt(keys.shape[-1])
            later = np.triu(np.full(tuple(scores.shape[-2:]), -np.inf), 1) if is_causal else 0
            scores = scores + ops.asarray(later, like=scores) + (0 if mask is None else mask)
            y = ops.matmul(self.dropout(ops.softmax(scores)), values)
        else:
            y = ops.attention(queries, keys, values, mask, is_causal)
        y = ops.permute_dims(y, (0, 2, 1, 3))
        return self.out_proj(ops.reshape(y, (*y.shape[:2], self.embed_dim))), None

    def _heads(self, x: Tensor, part: int) -> Tensor:
        rows = slice(part * self.embed_dim, (part + 1) * self.embed_dim)
        y = ops.matmul(x, ops.permute_dims(self.in_proj_weight[rows], (1, 0)))
        y = y if self.in_proj_bias is None else y + ops.astype(self.in_proj_bias[rows], y.dtype)
        heads = ops.reshape(y, (*x.shape[:2], self.num_heads, self.embed_dim // self.num_heads))
        return ops.permute_dims(heads, (0, 2, 1, 3))


def _as_scores(mask: Tensor, like: Tensor) -> Tensor:
    if "bool" not in str(mask.dtype):
        return ops.astype(mask, like.dtype)
    return ops.where(mask, -math.inf, ops.zeros_like(ops.astype(mask, like.dtype)))


class TransformerEncoderLayer(Module):
    """Self-attention and a feed-forward network, each with a residual connection and a layer norm.

    It is called as `layer(x, src_mask=None, src_key_padding_mask=None, is_causal=False)`, with masks as for
    `MultiheadAttention`.

    Args:
        d_model: The number of features.
        nhead: The number of attention heads.
        dim_feedforward: The width of the feed-forward network.
        dropout: The probability with which dropout zeroes a value.
        activation: "relu", "gelu", "silu" or a function of a tensor.
        layer_norm_eps: The `eps` of the two norms.
        batch_first: It must be True.
        norm_first: Whether each norm comes before its part, and not after the residual sum.

    Examples:
        >>> block = nn.TransformerEncoderLayer(16, 2, 32, norm_first=True)
        >>> Trainer(nn.Sequential(nn.Embedding(100, 16), block)).predict(np.zeros((3, 7), int)).shape
        (3, 7, 16)
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = True,
        norm_first: bool = False,
    ) -> None:
        if isinstance(activation, str):
            require_choice("activation", activation, ["relu", "gelu", "silu"])
        self.activation = getattr(ops, activation) if isinstance(activation, str) else activation
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first)
        self.linear1, self.linear2 = Linear(d_model, dim_feedforward), Linear(dim_feedforward, d_model)
        self.norm1, self.norm2 = LayerNorm(d_model, layer_norm_eps), LayerNorm(d_model, layer_norm_eps)
        self.dropout, self.norm_first = Dropout(dropout), norm_first

    def forward(
        self, src: Tensor, src_mask: Tensor = None, src_key_padding_mask: Tensor = None, is_causal: bool = False
    ) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            return self.self_attn(x, x, x, src_key_padding_mask, attn_mask=src_mask, is_causal=is_causal)[0]

        def feed(x: Tensor) -> Tensor:
            return self.linear2(self.dropout(self.activation(self.linear1(x))))

        for part, norm in ((attend, self.norm1), (feed, self.norm2)):
            src = (
                src + self.dropout(part(norm(src))) if self.norm_first else norm(src + self.dropout(part(src)))
            )
        return src
