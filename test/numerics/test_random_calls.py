"""Shapes, strides, offsets, broadcasting and mask structure, drawn together and held against float64."""

from functools import partial

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from support import DTYPES, FP32, assert_close, band, check, dropout_factors, sdpa, textbook

pytestmark = [pytest.mark.usefixtures("efficient"), pytest.mark.filterwarnings("ignore:.*align")]

quick = settings(max_examples=60, phases=[Phase.generate])  # Shrinking a call takes minutes.
beside_an_edge = st.builds(int.__add__, st.sampled_from([16, 32, 64, 128, 192, 256]), st.integers(-1, 1))
lengths = st.integers(1, 330) | beside_an_edge
head_dims = st.sampled_from([8, 16, 32, 64, 96, 128]) | st.integers(1, 140)
reaches = st.none() | st.integers(0, 200)


def scatter(draw, tensor):
    """The same values with their axes in any order, gaps of NaN or True between them, and any storage offset."""
    strides, size = [0] * tensor.dim(), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in draw(st.just([3, 2, 1, 0]) | st.just([3, 1, 2, 0]) | st.permutations(range(4))):
        strides[dim] = size
        size *= tensor.size(dim) + draw(st.sampled_from([0, 0, 1]))
    memory = tensor.new_full((size + 8,), True if tensor.dtype == torch.bool else torch.nan)
    return memory.as_strided(tensor.shape, strides, draw(st.sampled_from([0, 0, 1, 8]))).copy_(tensor)


def broadcast_shape(draw, shape):
    return [draw(st.sampled_from([size, 1])) for size in shape]


def blocky_mask(draw, make, shape):
    """Blocks of one size, each of them hidden, visible or speckled."""
    *leading, queries, keys = shape
    height, width = (draw(st.sampled_from([1, 50, 64, 128, 256])) for _ in range(2))
    kinds = torch.randint(3, (*leading, queries // height + 1, keys // width + 1), device=make.device)
    kinds = kinds.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :queries, :keys]
    return (kinds == 1) | (kinds == 2) & make.coin(*shape)


def draw_qkv(draw, make, dtype):
    torch.manual_seed(draw(st.integers(0, 2**32)))
    batch, key_heads, group = (draw(st.integers(1, most)) for most in (3, 2, 3))
    shape, head_dim = (batch, key_heads * group, draw(lengths), draw(lengths)), draw(head_dims)
    tensors = make.qkv(*shape, head_dim, dtype, key_heads=key_heads, value_dim=draw(st.none() | head_dims))
    return shape, [scatter(draw, t) for t in tensors]


def floor_for(q, k, v):
    """With a single key, dK is exactly zero: a sum over the queries of terms that cancel, whose size sets its error."""
    terms = q.size(1) // k.size(1) * q.size(2) * v.size(3) / q.size(3)
    return 0.1 * max(terms, 1) ** 0.5 if k.size(2) == 1 else 0.1


@quick
@given(data=st.data())
def test_any_call_of_sdpa(make, data):
    draw = data.draw
    dtype = draw(st.sampled_from(DTYPES))
    shape, tensors = draw_qkv(draw, make, dtype)
    mask, grads = blocky_mask(draw, make, broadcast_shape(draw, shape)), "qkv"
    form = draw(st.sampled_from(["none", "bool", "additive", "learnable"]))
    if form in ("additive", "learnable"):
        mask = make.randn(*mask.shape, dtype=draw(st.sampled_from([dtype, FP32]))).masked_fill(~mask, -torch.inf)
        grads += "m" if form == "learnable" and mask.size(-1) > 1 else ""  # A constant in each row has no gradient.
    mask = None if form == "none" else scatter(draw, mask)
    check(*tensors, mask, grads=grads, is_causal=draw(st.booleans()), enable_gqa=True, floor=floor_for(*tensors))


@quick
@given(data=st.data())
def test_any_mix_of_mask_bias_window_dropout_and_logsumexp(make, data):
    draw = data.draw
    dtype = draw(st.sampled_from(DTYPES))
    shape, tensors = draw_qkv(draw, make, dtype)
    mask = scatter(draw, blocky_mask(draw, make, broadcast_shape(draw, shape)))
    bias = scatter(draw, make.randn(*broadcast_shape(draw, shape[:3]), shape[3], dtype=dtype))
    reach = {"before": draw(reaches), "after": draw(reaches), "bottom_right": draw(st.booleans())}
    p = draw(st.sampled_from([0.0, 0.5]))
    keep = dropout_factors(shape, p, make.device, seed=1) if p else None

    def run(q, k, v, bias):
        torch.manual_seed(1)
        out, lse, *_ = torch.ops.sdpa_memeff.attention(q, k, v, mask, bias, dropout_p=p, **reach)
        return out, lse.masked_fill(lse.isneginf(), 0)[..., : shape[2]]  # As the reference has it.

    visible = mask & band(*shape[2:], make.device, **reach)
    reference = partial(textbook, enable_gqa=True, visible=visible, keep=keep, with_lse=True)
    check(*tensors, bias, grads="qkvm", run=run, reference=reference, floor=floor_for(*tensors))


@settings(quick, max_examples=20)
@given(data=st.data())
def test_hiding_keys_equals_removing_them(make, data):
    shape, (q, k, v) = draw_qkv(data.draw, make, FP32)
    visible = blocky_mask(data.draw, make, (1, shape[3]))[0]
    without = sdpa(q, k[:, :, visible], v[:, :, visible], enable_gqa=True)
    assert_close(sdpa(q, k, v, visible, enable_gqa=True), without.double())
