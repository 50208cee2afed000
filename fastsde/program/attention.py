"""Attention among the tokens of one row."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastsde.errors import NotFusableError
from fastsde.program import products
from fastsde.program.draws import dropout
from fastsde.program.indexing import whole_numbers
from fastsde.program.reductions import largest, mean, softmax
from fastsde.program.rows import HIDDEN, Rows, mixes_rows, picks, pointwise


def _scaled_dot_product(
    query: Rows,
    key: Rows,
    value: Rows,
    attn_mask: Rows | None = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Rows:
    if enable_gqa:
        key, value = (_repeat_heads(x, query.shape[-3]) for x in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = products.einsum("...qe,...ke->...qk", query, key) * scale
    if is_causal:
        scores = _causal(scores)
    if attn_mask is None:
        weights = softmax(scores, -1)
    else:
        weights = _softmax_or_zeros(scores + _bias(scores, attn_mask, 0, -math.inf))
    return products.matmul(dropout(weights, dropout_p) if _is_on(dropout_p) else weights, value)


def _is_on(chance: Any) -> bool:
    return isinstance(chance, Rows) or chance > 0


def _causal(scores: Rows) -> Rows:
    return whole_numbers(scores.tracer, np.tri(scores.shape[-2], scores.shape[-1])).choose(
        scores, -math.inf
    )


def _bias(scores: Rows, mask: Rows, if_true: float, if_false: float) -> Rows:
    spread = pointwise(lambda x: x, mask, shape=scores.shape, axis=scores.axis)
    return spread.choose(if_true, if_false) if mask.is_boolean else spread


def _softmax_or_zeros(scores: Rows) -> Rows:
    """Zeros for a query that may see no key."""
    is_blind = largest(scores, -1).equals(-math.inf)
    return is_blind.choose(0, softmax(is_blind.choose(0, scores), -1))


def _repeat_heads(x: Rows, heads: int) -> Rows:
    if x.axis == len(x.shape) - 3:
        raise mixes_rows()
    labels = x.labels().repeat(heads // x.shape[-3], -3)
    return Rows(x.symbol.regroup(picks(labels)), (*x.shape[:-3], heads, *x.shape[-2:]), x.axis)


def _multi_head(
    query: Rows,
    key: Rows,
    value: Rows,
    width: int,
    heads: int,
    weight: Rows | None,
    bias: Rows | None,
    key_bias: Rows | None,
    value_bias: Rows | None,
    adds_zeros: bool,
    dropout_p: Any,
    out_weight: Rows,
    out_bias: Rows | None,
    *,
    training: bool,
    key_padding_mask: Rows | None,
    need_weights: bool,
    attn_mask: Rows | None,
    average_attn_weights: bool,
    is_causal: bool,
    **rest: Any,
) -> tuple[Rows, Rows]:
    """The one call that nn.MultiheadAttention makes, on (tokens, batch, width)."""
    others = (key_bias, key_padding_mask, rest["static_k"], rest["static_v"])
    is_plain = not adds_zeros and all(x is None for x in others) and len(query.shape) == 3
    if weight is None or not is_plain or (attn_mask is not None and len(attn_mask.shape) > 2):
        raise NotFusableError(
            "has options that cannot be fused", "Use scaled_dot_product_attention."
        )

    def projected(x: Rows, third: int) -> Rows:
        assert weight is not None
        x = x if x.axis == HIDDEN else x.along(1)
        own = [None if p is None else p.constant.chunk(3)[third] for p in (weight, bias)]  # type: ignore[union-attr]
        y = Rows(products.with_weight(x.symbol, *own), x.shape, x.axis)  # type: ignore[arg-type]
        return y.reshape((*x.shape[:2], heads, width // heads))

    q, k, v = (projected(x, third) for third, x in enumerate((query, key, value)))
    scores = products.einsum("qbhe,kbhe->bhqk", q, k) * (width // heads) ** -0.5
    if is_causal and not need_weights:
        scores = _causal(scores)
    elif attn_mask is not None:
        scores = scores + _bias(scores, attn_mask, -math.inf, 0)
    is_safe = attn_mask is not None and not need_weights
    weights = _softmax_or_zeros(scores) if is_safe else softmax(scores, -1)
    weights = dropout(weights, dropout_p) if training and _is_on(dropout_p) else weights
    joined = products.einsum("bhqk,kbhe->qbhe", weights, v).reshape(query.shape)
    result = products.linear(joined, out_weight, out_bias)
    return result, mean(weights, 1) if average_attn_weights else weights


ATTENTIONS: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _scaled_dot_product,
    "multi_head_attention_forward": _multi_head,
}
