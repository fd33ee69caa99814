"""The checks of aten_ext/ops/checks.cpp, for the calls that never reach it: on meta and fake tensors, and on a device
that we have no kernels for. Sizes may be symbolic."""

from typing import Any

import torch
from torch import Tensor

from sdpa_memeff._ops import BITS, Call

_DTYPES = torch.float32, torch.float16, torch.bfloat16
_MAX_LENGTH = 2**29
_MAX_BATCH_HEADS = 2**31 - 1


def _expect(condition: Any, wanted: str, *found: object) -> None:
    torch._check(condition, lambda: f"sdpa_memeff: expected {wanted}, but found {' and '.join(map(str, found))}")


def check_call(call: Call) -> None:
    for name, tensor in zip(call._fields, call):
        if isinstance(tensor, Tensor):
            _expect(tensor.device == call.query.device, f"{name} on query's device, {call.query.device}", tensor.device)
    _check_operands(call.query, call.key, call.value)
    _expect(0 <= call.dropout_p <= 1, "dropout_p between 0 and 1", call.dropout_p)
    for name, reach in (("before", call.before), ("after", call.after)):
        _expect(reach is None or reach >= 0, f"{name} to be at least 0", reach)
    _check_packing(call)
    _check_limits(call)
    if call.mask is not None and call.mask.dtype != BITS:  # Bits were checked when they were packed.
        _expect(call.mask.dtype == torch.bool, "mask to be bool", call.mask.dtype)
        _check_fits_scores("mask", call.mask, call)
    if call.bias is not None:
        dtype = call.bias.dtype
        _expect(dtype in (call.query.dtype, torch.float32), "bias to be float32 or of query's dtype", dtype)
        _check_fits_scores("bias", call.bias, call)


def _check_operands(query: Tensor, key: Tensor, value: Tensor) -> None:
    shapes = query.shape, key.shape, value.shape
    _expect(query.dim() == key.dim() == value.dim() == 4, "query, key and value to have 4 dimensions", *shapes)
    _expect(query.dtype in _DTYPES, "query to be float32, float16 or bfloat16", query.dtype)
    for name, tensor in (("key", key), ("value", value)):
        _expect(tensor.dtype == query.dtype, f"{name} to have query's dtype, {query.dtype}", tensor.dtype)
        _expect(tensor.size(0) == query.size(0), "key and value to have query's batch size", *shapes)
    _expect(key.size(3) == query.size(3), "key to have query's head dim", *shapes)
    _expect(value.size(2) == key.size(2), "value to have key's length", *shapes)
    heads, key_heads = query.size(1), key.size(1)
    grouping = "key and value to have one number of heads that divides query's"
    _expect(value.size(1) == key_heads, grouping, *shapes)
    _expect(heads == 0 if key_heads == 0 else heads % key_heads == 0, grouping, *shapes)


def _check_packing(call: Call) -> None:
    if call.query_starts is None and call.key_starts is None and call.key_counts is None:
        return
    if call.query_starts is None or call.key_starts is None:
        raise RuntimeError("sdpa_memeff: packed sequences need both the query offsets and the key offsets")
    _expect(call.query.size(0) == 1, "packed sequences in a batch of 1", call.query.size(0))
    sequences = call.query_starts.numel() - 1
    for name, tensor, count in (
        ("the query offsets", call.query_starts, sequences + 1),
        ("the key offsets", call.key_starts, sequences + 1),
        ("the key counts", call.key_counts, sequences),
    ):
        if tensor is not None:
            is_vector = tensor.dtype == torch.int32 and tensor.dim() == 1
            _expect(is_vector, f"{name} to be an int32 vector", tensor.dtype, tensor.shape)
            _expect(tensor.size(0) == count, f"{name} to fit the number of sequences", tensor.shape)


def _check_limits(call: Call) -> None:
    """A symbolic size is left to the kernels, because a guard would refuse a torch.export.Dim that has no maximum."""
    batch, heads, _, _ = call.scores_shape
    for name, sizes, limit in (
        ("sequence lengths are", (call.query.size(2), call.key.size(2)), _MAX_LENGTH),
        ("head dims are", (call.query.size(3), call.value.size(3)), _MAX_LENGTH),
        ("batch times heads is", (batch * heads,), _MAX_BATCH_HEADS),
    ):
        for size in sizes:
            if isinstance(size, int) and size > limit:
                raise RuntimeError(f"sdpa_memeff: {name} limited to {limit}, but found {size}")


def _check_fits_scores(name: str, tensor: Tensor, call: Call) -> None:
    scores = call.scores_shape
    if call.unverified and tensor.dim() > 0:  # Only the offsets' contents could say how many keys there are.
        scores = (*scores[:3], tensor.size(-1))
    wanted = f"{name} to broadcast to the scores' shape"
    _expect(tensor.dim() <= len(scores), wanted, tensor.shape, scores)
    for size, full in zip(reversed(tensor.shape), reversed(scores)):
        _expect((size == 1) | (size == full), wanted, tensor.shape, scores)
