"""Calls that are not square: decoding, tiny sequences, grouped heads, other ranks, and very many samples."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

from support import BF16, FP16, FP32, assert_close, band, check, each_dtype, sdpa, textbook

pytestmark = pytest.mark.usefixtures("efficient")


@each_dtype
@pytest.mark.parametrize(("heads", "key_heads"), [(4, 4), (8, 2), (14, 2), (71, 1)], ids=str)
@pytest.mark.parametrize("queries", [1, 3, 17])
def test_decoding(make, dtype, queries, heads, key_heads):
    keys, head_dim = (2100, 128) if heads == 8 else (700, 64)
    tensors = make.qkv(2, heads, queries, keys, head_dim, dtype, key_heads=key_heads)
    padding = torch.arange(keys, device=make.device) < torch.tensor([keys - 1, 37], device=make.device).view(2, 1, 1, 1)
    check(*tensors, enable_gqa=True)
    check(*tensors, padding, enable_gqa=True)
    check(*tensors, make.randn(1, heads, queries, keys, dtype=dtype), grads="", enable_gqa=True)


@each_dtype
def test_decoding_with_a_mask_for_each_head_and_a_sample_that_sees_nothing(make, dtype):
    visible = make.coin(2, 8, 2, 3000)
    visible[0], visible[1, 3, :, :2900] = False, False
    tensors = make.qkv(2, 8, 2, 3000, 64, dtype, key_heads=2)
    for mask in (visible, make.additive(visible, dtype)):
        check(*tensors, mask, grads="", enable_gqa=True)


def test_decoding_from_a_cache_whose_unused_part_is_finfo_min(make):
    visible = torch.arange(3000, device=make.device) < torch.tensor([0, 700], device=make.device).view(2, 1, 1, 1)
    mask = make.additive(visible, BF16, torch.finfo(BF16).min)
    check(*make.qkv(2, 8, 1, 3000, 64, key_heads=2), mask, enable_gqa=True)


@each_dtype
@pytest.mark.parametrize("queries", [1, 5, 37])
def test_short_causal_queries_in_both_alignments(make, dtype, queries):
    tensors = make.qkv(2, 8, queries, 1500, 64, dtype, key_heads=2)
    check(*tensors, is_causal=True, enable_gqa=True)
    check(
        *tensors,
        band(queries, 1500, make.device, after=0, bottom_right=True),
        run=lambda q, k, v, *_, **__: torch.ops.sdpa_memeff.attention(q, k, v, after=0, bottom_right=True)[0],
        enable_gqa=True,
    )


@pytest.mark.gpu
def test_pytorchs_bottom_right_causal_bias(make):
    visible = band(37, 300, make.device, after=0, bottom_right=True)
    check(*make.qkv(2, 2, 37, 300, 64), visible, run=lambda q, k, v, _: sdpa(q, k, v, causal_lower_right(37, 300)))


@each_dtype
@pytest.mark.parametrize("length", [4, 7, 16, 49])
def test_many_tiny_sequences(make, dtype, length):
    tensors = make.qkv(67, 3, length, length, 32, dtype)
    check(*tensors)
    check(*tensors, is_causal=True)
    check(*tensors, make.coin(67, 1, length, length))
    check(*tensors, make.randn(1, 3, length, length, dtype=dtype), grads="qkvm")


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [32, 64, 128])
def test_enough_short_sequences_that_a_block_takes_a_whole_one(make, head_dim):
    batch = torch.cuda.get_device_properties(make.device).multi_processor_count
    tensors = make.qkv(batch, 5, 140, 270, head_dim)
    lengths = torch.arange(batch, device=make.device).view(-1, 1, 1, 1) * 270 // (batch - 1)
    check(*tensors)
    check(*tensors, is_causal=True)
    check(*tensors, torch.arange(270, device=make.device) >= lengths)
    check(*tensors, make.randn(1, 5, 140, 270, dtype=BF16), grads="qkvm")


@each_dtype
@pytest.mark.parametrize(("keys", "head_dim"), [(77, 40), (77, 160), (3, 64)], ids=str)
def test_short_keys(make, dtype, keys, head_dim):
    tensors = make.qkv(2, 2, 1100, keys, head_dim, dtype)
    check(*tensors)
    check(*tensors, make.coin(2, 1, 1, keys) | (torch.arange(keys, device=make.device) < 2))


@each_dtype
def test_one_query_one_key_or_one_channel(make, dtype):
    check(*make.qkv(2, 3, 1, 1, 8, dtype))
    check(*make.qkv(2, 3, 70, 1, 8, dtype))
    check(*make.qkv(2, 3, 33, 47, 1, dtype))


@each_dtype
@pytest.mark.parametrize(("heads", "key_heads"), [(4, 1), (6, 3), (14, 2)], ids=str)
def test_grouped_heads(make, dtype, heads, key_heads):
    tensors = make.qkv(2, heads, 140, 270, 64, dtype, key_heads=key_heads)
    check(*tensors, is_causal=True, enable_gqa=True)
    check(*tensors, make.coin(2, 1, 140, 270), enable_gqa=True)


@pytest.mark.parametrize(
    ("query", "key", "bias"),
    [
        ((), (), ()),
        ((6,), (6,), (6,)),
        ((2, 5, 4), (2, 5, 4), (2, 1, 4)),
        ((2, 5, 4), (2, 5, 4), (1, 5, 1)),
        ((3, 4), (1, 4), (3, 1)),
        ((1, 4), (3, 4), (4,)),
        ((3, 4), (3, 1), ()),
        ((2, 3, 4), (4,), (3, 1)),
    ],
    ids=str,
)
def test_other_ranks_and_broadcast_batches(make, query, key, bias):
    q, k, v = (make.randn(*leading, length, 32) for leading, length in ((query, 50), (key, 56), (key, 56)))
    check(q, k, v, make.randn(*bias, 50, 56), grads="qkvm")


@pytest.mark.parametrize(("batch", "heads", "dtype"), [(65537, 1, FP16), (1, 65537, FP32)], ids=str)
def test_more_than_65535_samples_or_heads(make, batch, heads, dtype):
    check(*make.qkv(batch, heads, 3, 5, 8, dtype), make.randn(batch, heads, 3, 5, dtype=dtype), grads="qkvm")


def require_free_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


@pytest.fixture
def release_memory():
    yield
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.usefixtures("release_memory")
@pytest.mark.parametrize("dtype", [torch.bool, BF16], ids=str)
def test_mask_of_more_than_2_to_the_32_elements(make, dtype):
    length = 65544
    require_free_memory(4 * dtype.itemsize + 2)
    q, k, v = (t.requires_grad_() for t in make.qkv(1, 1, length, length, 64))
    mask = torch.full((length, length), dtype == torch.bool, dtype=dtype, device=make.device)
    mask[-8:, 100:] = False if dtype == torch.bool else -torch.inf
    out = sdpa(q, k, v, mask)
    tail = q[..., -8:, :].detach().double().requires_grad_()
    exact = textbook(tail, k.detach().double(), v.detach().double(), mask[-8:])
    assert_close(out[..., -8:, :], exact, "out")
    assert_close(torch.autograd.grad(out.sum(), q)[0][..., -8:, :], torch.autograd.grad(exact.sum(), tail)[0], "dq")


@pytest.mark.gpu
@pytest.mark.usefixtures("release_memory")
def test_inputs_that_span_more_than_2_to_the_32_elements(make):
    require_free_memory(10)
    memory = torch.empty(2**32 + 2**20, dtype=BF16, device=make.device)
    shape, strides = (3, 2, 200, 64), (2**31, 200 * 64, 64, 1)
    check(*(memory.as_strided(shape, strides, i * 2**16).copy_(make.randn(*shape)) for i in range(3)))
