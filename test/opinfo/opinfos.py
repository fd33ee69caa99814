"""PyTorch's three OpInfos that reach the efficient backend, our own, and a float64 reference for each."""

import itertools
import math
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from torch.testing._internal.common_dtype import custom_types
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import ErrorInput, OpInfo, SampleInput

from support import DTYPES, Inputs, band, dropout_factors, textbook

SEED = 42  # The one that PyTorch's OpInfos set before a call.


def pytorchs(name):
    return next(op for op in op_db if op.name == name)


def keep_for(q, k, dropout_p):
    if not dropout_p:
        return None
    leading = torch.broadcast_shapes(q.shape[:-2], (*k.shape[:-3], 1)[: k.dim() - 2])
    factors = dropout_factors((1, math.prod(leading), q.size(-2), k.size(-2)), dropout_p, q.device, SEED)
    return factors.view(*leading, *factors.shape[-2:])


def sdpa_reference(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    return textbook(q, k, v, attn_mask, is_causal, keep=keep_for(q, k, dropout_p), **options)


def low_level_reference(q, k, v, *, bias, cu_seqlens_q, cu_seqlens_k, dropout_p, custom_mask_type, scale, **_):
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    after = 0 if custom_mask_type else None
    visible = band(q.size(2), k.size(2), q.device, after=after, bottom_right=custom_mask_type == 2)
    if cu_seqlens_q is not None:
        query_owner, key_owner = (
            torch.bucketize(torch.arange(t.size(2), device=t.device), starts, right=True)
            for t, starts in ((q, cu_seqlens_q), (k, cu_seqlens_k))
        )
        visible = query_owner[:, None] == key_owner
    return textbook(q, k, v, bias, scale=scale, visible=visible, keep=keep_for(q, k, dropout_p)).transpose(1, 2)


def multi_head(*args, **kwargs):
    # With need_weights, the default, the layer does not call scaled_dot_product_attention.
    return F.multi_head_attention_forward(*args, need_weights=False, **kwargs)[0]


def multi_head_reference(*args, **kwargs):
    with mock.patch.object(F, "scaled_dot_product_attention", sdpa_reference):
        return multi_head(*args, **kwargs)


def samples_that_cross_tiles(op_info, device, dtype, requires_grad, **_):
    make = Inputs(device)
    shapes = [(2, 2, 129, 257, 64, 64), (4, 2, 257, 65, 40, 24), (3, 1, 1, 600, 128, 128), (1, 1, 70, 70, 7, 264)]
    for (heads, key_heads, queries, keys, head_dim, value_dim), kind in itertools.product(shapes, range(4)):
        tensors = make.qkv(2, heads, queries, keys, head_dim, dtype, key_heads=key_heads, value_dim=value_dim)
        options = [
            {"scale": 0.05},
            {"is_causal": queries > 1, "dropout_p": 0.25},
            {"attn_mask": make.coin(2, 1, queries, keys)},
            {"attn_mask": make.randn(1, heads, queries, keys, dtype=dtype).requires_grad_(requires_grad)},
        ][kind]
        yield SampleInput(*(t.requires_grad_(requires_grad) for t in tensors), enable_gqa=True, **options)


def bad_inputs(op_info, device, **_):
    make = Inputs(device)
    q, k, v = make.qkv(2, 4, 30, 50, 32)
    error = partial(ErrorInput, error_type=RuntimeError)
    yield error(SampleInput(q, k, v[:, :, :40]), error_regex="value")
    yield error(SampleInput(q, k[..., :16], v), error_regex="key")
    yield error(SampleInput(q, k.half(), v), error_regex="dtype")
    yield error(SampleInput(q, k[:, :3], v[:, :3], enable_gqa=True), error_regex="heads")
    yield error(SampleInput(q, k, v, attn_mask=make.coin(30, 49)), error_regex="attn_mask")
    yield error(SampleInput(q, k, v, attn_mask=make.coin(30, 50).int()), error_regex="attn_mask")
    yield error(SampleInput(q, k, v, dropout_p=1.5), error_regex="dropout_p")


def describe(name, op, reference, samples, **options):
    dtypes = custom_types(*DTYPES)
    return OpInfo(name, op=op, ref=reference, sample_inputs_func=samples, dtypes=dtypes, supports_out=False, **options)


def with_pytorchs_samples(name, op, reference):
    """PyTorch's entry has no reference, and its dtypes and skips describe PyTorch's kernels."""
    return describe(name, op, reference, pytorchs(name).sample_inputs_func)


OURS = describe(
    "sdpa_memeff",
    F.scaled_dot_product_attention,
    sdpa_reference,
    samples_that_cross_tiles,
    error_inputs_func=bad_inputs,
)
SDPA = with_pytorchs_samples(
    "nn.functional.scaled_dot_product_attention", F.scaled_dot_product_attention, sdpa_reference
)
LOW_LEVEL = with_pytorchs_samples(
    "torch.ops.aten._efficient_attention_forward",
    lambda *args, **kwargs: torch.ops.aten._efficient_attention_forward(*args, **kwargs)[0],
    low_level_reference,
)
MULTI_HEAD = with_pytorchs_samples("nn.functional.multi_head_attention_forward", multi_head, multi_head_reference)
