"""The private attention op in terms of PyTorch's attention, for a device that we have no kernels for."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention  # Context parallel replaces the module's attribute.

from sdpa_memeff._autocast import autocast, autocast_bias
from sdpa_memeff._checks import check_call
from sdpa_memeff._ops import Call
from sdpa_memeff._structure import Structure


def attention(*arguments: Any, wants_logsumexp: bool) -> tuple[Tensor, Tensor | None]:
    """Takes no packed sequences. Returns the output and, if it is wanted, the logsumexp."""
    query, key, value, mask, bias, *rest = arguments
    call = Call(autocast(query), autocast(key), autocast(value), mask, autocast_bias(bias), *rest)
    if not torch.compiler.is_compiling():
        check_call(call)
    with torch.autocast(query.device.type, enabled=False):
        out, logsumexp = _attend(call, wants_logsumexp)
    token_major = out.transpose(1, 2).contiguous().transpose(1, 2)  # As our kernels lay it out.
    return token_major.to(call.query.dtype), logsumexp


def _attend(call: Call, wants_logsumexp: bool) -> tuple[Tensor, Tensor | None]:
    dtype = call.query.dtype if call.bias is None else call.bias.dtype  # A float32 bias keeps its precision.
    query, key, value = call.query.to(dtype), call.key.to(dtype), call.value.to(dtype)
    if key.size(1) != query.size(1):  # PyTorch's efficient kernel takes no grouped heads before torch 2.14.
        key, value = (tensor.repeat_interleave(query.size(1) // key.size(1), 1) for tensor in (key, value))
    scale = max(query.size(3), 1) ** -0.5 if call.scale is None else float(call.scale)

    needs_no_mask = call.before is None and (call.after is None or (call.after == 0 and not call.bottom_right))
    if needs_no_mask and call.mask is None and call.bias is None and not wants_logsumexp:
        is_causal = call.after is not None
        return scaled_dot_product_attention(query, key, value, None, call.dropout_p, is_causal, scale=scale), None

    # PyTorch's backends disagree about a row that sees no key, so it sees them all, and its results are replaced.
    bias = _combined_bias(call, dtype)
    sees_no_key = bias.isneginf().all(-1, keepdim=True)
    bias = bias.masked_fill(sees_no_key, 0)
    out = scaled_dot_product_attention(query, key, value, bias, call.dropout_p, scale=scale).masked_fill(sees_no_key, 0)
    if not wants_logsumexp:
        return out, None
    scores = query.float() @ key.float().mT * scale + bias
    return out, scores.logsumexp(-1, keepdim=True).masked_fill(sees_no_key, -torch.inf).squeeze(-1)


def _combined_bias(call: Call, dtype: torch.dtype) -> Tensor:
    """The bias, with -inf where the mask or the band hides a key."""
    queries, keys = call.query.size(2), call.key.size(2)
    bias = call.query.new_zeros((1, 1, 1, keys), dtype=dtype)
    if call.bias is not None:
        bias = bias + call.bias
    if call.mask is not None:
        bias = bias.where(call.mask, -torch.inf)
    if call.before is not None or call.after is not None:
        band = Structure(call.before, call.after, call.bottom_right)
        bias = bias.where(band.materialize(queries, keys, bias.device), -torch.inf)
    return bias
