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
    """Offsets that hold no data count as sequences of the longest length."""
    scores, starts = math.prod(call.scores_shape), call.query_starts
    if type(starts) is Tensor and not starts.is_meta and call.key_starts is not None:
        keys = call.key_starts.diff() if call.key_counts is None else call.key_counts
        scores = call.query.size(1) * int((starts.diff().long() * keys).sum())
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
