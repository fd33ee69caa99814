"""Formulas for FlopCounterMode, which the compiler also uses under an activation memory budget.

Like PyTorch's own, they count every score of a sequence, hidden or not.
"""

import math
from typing import Any

import torch
from torch import Tensor

from sdpa_memeff._ops import Call, ops
from sdpa_memeff._torch.patches import Patch

aten = torch.ops.aten


def _forward(scores: int, head_dim: int, value_dim: int) -> int:
    return 2 * scores * (head_dim + value_dim)


def _backward(scores: int, head_dim: int, value_dim: int) -> int:
    """The scores again, dQ and dK are products over the head dim; dP and dV are over the value dim."""
    return 2 * scores * (3 * head_dim + 2 * value_dim)


def _dense_sizes(shapes: Call) -> tuple[int, int, int]:
    return math.prod(shapes.query[:3]) * shapes.key[2], shapes.query[3], shapes.value[3]


def _sizes(call: Call) -> tuple[int, int, int]:
    """Offsets and counts that hold no data stand for sequences of the longest length."""
    batch, heads, queries, keys = call.scores_shape
    scores = heads * (call.query.size(2) if call.has_packed_stats else batch * queries) * keys
    lengths = [t for t in (call.query_starts, call.key_starts, call.key_counts) if t is not None]
    if lengths and all(type(t) is Tensor and not t.is_meta for t in lengths):
        query_lengths = queries if call.query_starts is None else call.query_starts.diff()
        scores = heads * int((query_lengths * call.key_lengths.long()).sum())
    return scores, call.query.size(3), call.value.size(3)


def _count_private_ops(flop_counter: Any) -> None:
    @flop_counter.register_flop_formula(ops.attention, get_raw=True)
    def forward(*arguments: Any, **_: Any) -> int:
        return _forward(*_sizes(Call.of(ops.attention, arguments)))

    @flop_counter.register_flop_formula(ops.attention_backward, get_raw=True)
    def backward(*arguments: Any, **_: Any) -> int:
        return _backward(*_sizes(Call.of(ops.attention_backward, arguments)))


def _count_grouped_heads(flop_counter: Any) -> None:
    """Before torch 2.14, PyTorch's formulas raise for them."""
    forward = aten._scaled_dot_product_efficient_attention
    backward = aten._scaled_dot_product_efficient_attention_backward
    del flop_counter.flop_registry[forward], flop_counter.flop_registry[backward]
    flop_counter.register_flop_formula(forward)(lambda *shapes, **_: _forward(*_dense_sizes(Call.of(forward, shapes))))
    flop_counter.register_flop_formula(backward)(
        lambda *shapes, **_: _backward(*_dense_sizes(Call.of(backward, shapes)))
    )


PRIVATE_OPS = Patch("torch.utils.flop_counter", _count_private_ops)
ATEN_OPS = Patch("torch.utils.flop_counter", _count_grouped_heads)
