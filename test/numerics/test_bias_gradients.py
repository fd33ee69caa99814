"""The gradient of a bias comes at the bias's own size, and any subset of gradients can be asked for."""

import itertools
from functools import partial

import pytest
import torch

from support import BF16, FP16, FP32, band, check, each_dtype, textbook

pytestmark = pytest.mark.usefixtures("efficient")


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("shape", list(itertools.product((1, 3), (1, 4), (1, 140), (270,))), ids=str)
def test_every_broadcast_shape(make, shape, dtype):
    tensors = make.qkv(3, 4, 140, 270, 32, dtype, key_heads=2)
    check(*tensors, make.randn(*shape, dtype=dtype), grads="qkvm", enable_gqa=True)


@pytest.mark.parametrize("shape", list(itertools.product((1, 3), (1, 2), (1, 140), (1,))), ids=str)
def test_bias_that_is_constant_along_the_keys_has_a_gradient_through_the_logsumexp(make, shape):
    def run(q, k, v, bias):
        out, lse, *_ = torch.ops.sdpa_memeff.attention(q, k, v, None, bias)
        return out, lse[..., :140]

    tensors, bias = make.qkv(3, 2, 140, 270, 32, FP32), make.randn(*shape, dtype=FP32)
    check(*tensors, bias, grads="qkvm", run=run, reference=partial(textbook, with_lse=True))


@each_dtype
@pytest.mark.parametrize("head_dim", [64, 128, 512])
def test_gradients_flow_through_the_logsumexp(make, dtype, head_dim):
    visible = make.coin(2, 1, 150, 270) & make.coin(2, 1, 150, 1)

    def run(q, k, v, bias):
        out, lse, *_ = torch.ops.sdpa_memeff.attention(q, k, v, visible, bias)
        return out, lse.masked_fill(lse.isneginf(), 0)[..., :150]  # As the reference has it.

    tensors, bias = make.qkv(2, 2, 150, 270, head_dim, dtype), make.randn(1, 2, 150, 270, dtype=dtype)
    check(*tensors, bias, grads="qkvm", run=run, reference=partial(textbook, visible=visible, with_lse=True))


@pytest.mark.parametrize("grads", ["".join(c) for n in (1, 2, 3) for c in itertools.combinations("qkvm", n)])
def test_any_subset_of_gradients(make, grads):
    for dtype in (FP32, BF16):
        check(*make.qkv(2, 2, 140, 270, 64, dtype), make.randn(1, 2, 140, 270, dtype=dtype), grads=grads)


@pytest.mark.parametrize("batch", [1, 2])
def test_gradient_is_zero_in_skipped_tiles(make, batch):
    hidden = ~band(520, 520, make.device, before=60, after=0)
    tensors, bias = make.qkv(2, 2, 520, 520, 32), make.randn(batch, 2, 520, 520)
    assert not check(*tensors, bias, grads="qkvm", is_causal=True)["dm"].triu(1).any()
    assert not check(*tensors, bias.masked_fill_(hidden, -torch.inf), grads="qkvm")["dm"].masked_select(hidden).any()


def test_expanded_leaf_gets_a_gradient_for_each_copy(make):
    check(*make.qkv(3, 2, 70, 96, 32), make.randn(1, 2, 70, 96).expand(3, -1, -1, -1), grads="qkvm")


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_sum_over_many_samples_is_not_rounded_on_the_way(make, dtype):
    check(*make.qkv(512, 3, 49, 49, 32, dtype), make.randn(1, 3, 49, 49, dtype=dtype), grads="qkvm")


def test_backward_over_a_shard_of_the_keys_keeps_a_large_merged_logsumexp(make):
    """As in ring attention. The bias puts the logsumexp where a backward pass recomputes each row's sum."""
    (q, k, v), grad = make.qkv(1, 2, 96, 192, 32, FP32), make.randn(1, 2, 96, 32, dtype=FP32)
    bias = make.randn(1, 2, 96, 192, dtype=FP32) + 300
    saved = torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, True)

    def grad_value(keys):
        tensors = (q, k[:, :, :keys], v[:, :, :keys], bias[..., :keys])
        backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward
        return backward(grad, *tensors, *saved, 0.0, [True, True, True, False])[2]

    # Scores near 300 are rounded to 3e-5.
    torch.testing.assert_close(grad_value(96), grad_value(192)[:, :, :96], rtol=0, atol=2e-4)
