"""The private attention op in terms of PyTorch's attention, for a device that we have no kernels for."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention  # Context parallel replaces the module's attribute.

from sdpa_memeff._bits import unpack
from sdpa_memeff._ops import Call, is_batch_invariant, ops
from sdpa_memeff._structure import between, require_all, within_band, within_sequences
from sdpa_memeff._torch.autocast import autocast, autocast_bias

_STAND_IN = "PyTorch's attention, which stands in for ours on this device,"
_KNOWN_ARGUMENTS = (
    *("query", "key", "value", "mask", "bias", "before", "after", "bottom_right", "key_ranges", "dropout_p"),
    *("scale", "softcap", "alibi_slopes", "sinks"),
)
_OF_PACKED_CALLS = "query_starts", "key_starts", "max_queries", "max_keys", "unverified", "packed_logsumexp"
_OF_PAGED_CALLS = "block_table", "key_counts"


def _attention(*arguments: Any, wants_logsumexp: bool) -> tuple[Tensor, Tensor | None]:
    """Returns the output and, if it is wanted, the logsumexp."""
    call = Call.of(ops.attention, arguments)
    known = *_KNOWN_ARGUMENTS, *(_OF_PAGED_CALLS if call.query_starts is None else _OF_PACKED_CALLS)
    call.refuse_all_but((*known, "deterministic") if torch.are_deterministic_algorithms_enabled() else known, _STAND_IN)
    if is_batch_invariant():
        raise NotImplementedError(f"sdpa_memeff: {_STAND_IN} cannot honour batch_invariant()")
    query, key, value = map(autocast, (call.query, call.key, call.value))
    call = call.replace(query=query, key=key, value=value, bias=autocast_bias(call.bias))
    call.check()
    with torch.autocast(query.device.type, enabled=False):
        out, logsumexp = _attend(call if call.block_table is None else _with_pages_gathered(call), wants_logsumexp)
    token_major = out.transpose(1, 2).contiguous().transpose(1, 2)  # As our kernels lay it out.
    return token_major.to(call.query.dtype), logsumexp


def _with_pages_gathered(call: Call) -> Call:
    """A sample's keys in order, and zeros behind them."""
    (pages, _, page_size, _), table, counts = call.key.shape, call.block_table, call.key_counts[:, None]
    places = torch.arange(table.size(1) * page_size, device=table.device)
    page, is_used = table[:, places // page_size], places < counts
    require_all((counts >= 0) & (counts <= places.size(0)), "the key counts must fit in a row of block_table")
    require_all(~is_used | ((page >= 0) & (page < pages)), "block_table names a page outside the cache")
    key, value = (
        cache[page.where(is_used, 0), :, places % page_size].where(is_used[..., None, None], 0).transpose(1, 2)
        for cache in (call.key, call.value)
    )
    return call.replace(key=key, value=value)


def _attend(call: Call, wants_logsumexp: bool) -> tuple[Tensor, Tensor | None]:
    keeps_dtype = call.alibi_slopes is None and (call.bias is None or call.bias.dtype == call.query.dtype)
    dtype = call.query.dtype if keeps_dtype else torch.float32  # A float32 bias keeps its precision.
    query, key, value = call.query.to(dtype), call.key.to(dtype), call.value.to(dtype)
    if key.size(1) != query.size(1):  # PyTorch's efficient kernel takes no grouped heads before torch 2.14.
        key, value = (tensor.repeat_interleave(query.size(1) // key.size(1), 1) for tensor in (key, value))
    scale = call.score_scale
    needs_scores = wants_logsumexp or call.softcap is not None or call.sinks is not None

    tensors = call.mask, call.bias, call.key_ranges, call.alibi_slopes, call.query_starts, call.key_counts
    needs_no_mask = call.before is None and (call.after is None or (call.after == 0 and not call.bottom_right))
    if needs_no_mask and not needs_scores and all(tensor is None for tensor in tensors):
        is_causal = call.after is not None
        return scaled_dot_product_attention(query, key, value, None, call.dropout_p, is_causal, scale=scale), None

    bias = _combined_bias(call, dtype)
    if needs_scores:
        return _by_the_textbook(call, query.float() @ key.float().mT * scale, bias, value.float())
    # PyTorch's backends disagree about a row that sees no key, so it sees them all, and its results are replaced.
    sees_no_key = bias.isneginf().all(-1, keepdim=True)
    out = scaled_dot_product_attention(query, key, value, bias.masked_fill(sees_no_key, 0), call.dropout_p, scale=scale)
    return out.masked_fill(sees_no_key, 0), None


def _by_the_textbook(call: Call, scores: Tensor, bias: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    if call.softcap is not None:
        scores = call.softcap * (scores / call.softcap).tanh()
    scores = scores + bias
    if call.sinks is not None:
        scores = torch.cat([scores, call.sinks.float()[..., None, None].expand(*scores.shape[:-1], 1)], -1)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    weights = F.dropout(scores.softmax(-1)[..., : value.size(2)], call.dropout_p).masked_fill(is_empty, 0)
    return weights @ value, scores.logsumexp(-1).masked_fill(is_empty.squeeze(-1), -torch.inf)


def _combined_bias(call: Call, dtype: torch.dtype) -> Tensor:
    """The bias and the slopes' part, with -inf where a key is hidden. It has only the dimensions that it needs."""
    keys = call.key.size(2)
    bias = call.query.new_zeros((1, 1, 1, keys), dtype=dtype)
    if call.bias is not None:
        bias = bias + call.bias
    if call.alibi_slopes is not None:
        distances = _positions(call, bottom_right=True)[2][..., None] - torch.arange(keys, device=bias.device)
        bias = bias - _slope_of_each_row(call)[..., None] * distances.abs()
    if call.mask is not None:
        bias = bias.where(unpack(call.mask, keys), -torch.inf)
    if call.key_ranges is not None:
        bias = bias.where(between(call.key_ranges[..., 0], call.key_ranges[..., 1], keys), -torch.inf)
    if any(bound is not None for bound in (call.before, call.after, call.query_starts, call.key_counts)):
        first, end = within_band(*_positions(call, call.bottom_right), call.before, call.after)
        bias = bias.where(between(first, end, keys), -torch.inf)
    return bias


def _positions(call: Call, bottom_right: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For each query, the first key of its sequence, the one after the last, and its diagonal."""
    queries = call.query.size(2)
    rows = torch.arange(queries, device=call.query.device)
    if call.query_starts is not None:
        return within_sequences(rows, call.query_starts.contiguous(), call.key_starts, bottom_right)
    end = torch.full_like(rows, call.key.size(2)) if call.key_counts is None else call.key_counts[:, None, None]
    return torch.zeros_like(rows), end, rows + (end - queries if bottom_right else 0)


def _slope_of_each_row(call: Call) -> Tensor:
    """Broadcasts to [batch, heads, queries]."""
    slopes = call.alibi_slopes.float()
    if call.query_starts is None or slopes.dim() < 2 or slopes.size(0) == 1:
        return slopes[..., None]
    rows = torch.arange(call.query.size(2), device=slopes.device)
    return slopes[torch.searchsorted(call.query_starts[1:-1].contiguous(), rows, right=True)].mT


def register(library: torch.library.Library) -> None:
    library.impl("attention_on_pytorch", _attention, "CompositeImplicitAutograd")
