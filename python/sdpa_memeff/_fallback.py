"""The private attention op in terms of PyTorch's attention, for a device that we have no kernels for."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention  # Context parallel replaces the module's attribute.

from sdpa_memeff._ops import Call, ops
from sdpa_memeff._structure import Structure
from sdpa_memeff._torch.autocast import autocast, autocast_bias

_KNOWN_ARGUMENTS = "query", "key", "value", "mask", "bias", "before", "after", "bottom_right", "dropout_p", "scale"


def _attention(*arguments: Any, wants_logsumexp: bool) -> tuple[Tensor, Tensor | None]:
    """Returns the output and, if it is wanted, the logsumexp."""
    call = Call.of(ops.attention, arguments)
    call.refuse_all_but(_KNOWN_ARGUMENTS, "PyTorch's attention, which stands in for ours on this device,")
    query, key, value = map(autocast, (call.query, call.key, call.value))
    call = call.replace(query=query, key=key, value=value, bias=autocast_bias(call.bias))
    call.check()
    with torch.autocast(query.device.type, enabled=False):
        out, logsumexp = _attend(call, wants_logsumexp)
    token_major = out.transpose(1, 2).contiguous().transpose(1, 2)  # As our kernels lay it out.
    return token_major.to(call.query.dtype), logsumexp


def _attend(call: Call, wants_logsumexp: bool) -> tuple[Tensor, Tensor | None]:
    dtype = call.query.dtype if call.bias is None else call.bias.dtype  # A float32 bias keeps its precision.
    query, key, value = call.query.to(dtype), call.key.to(dtype), call.value.to(dtype)
    if key.size(1) != query.size(1):  # PyTorch's efficient kernel takes no grouped heads before torch 2.14.
        key, value = (tensor.repeat_interleave(query.size(1) // key.size(1), 1) for tensor in (key, value))
    scale = call.score_scale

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


def register(library: torch.library.Library) -> None:
    library.impl("attention_on_pytorch", _attention, "CompositeImplicitAutograd")
