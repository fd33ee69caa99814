"""The forward pass always repeats bit for bit, and in deterministic mode so does the backward pass."""

import pytest
import torch

from support import BF16, FP32, band, check, differentiate, each_dtype, sdpa

pytestmark = pytest.mark.usefixtures("efficient")


def assert_repeats(tensors, grads, times, **options):
    grad = torch.randn_like(tensors[0])

    def step():
        torch.manual_seed(2)
        return differentiate(sdpa, tensors, grads, lambda _: [grad], **options)

    first = step()
    changes = sum(torch.stack([(result != first[name]).any() for name, result in step().items()]) for _ in range(times))
    assert {name: count for name, count in zip(first, changes.tolist(), strict=True) if count} == {}


@each_dtype
def test_forward_repeats_in_any_mode(make, dtype):
    assert_repeats(make.qkv(2, 4, 300, 600, 64, dtype), "", 3, is_causal=True, dropout_p=0.1)
    assert_repeats(make.qkv(1, 8, 1, 5000, 64, dtype, key_heads=2), "", 3, enable_gqa=True)


@each_dtype
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("head_dim", [64, 128, 256, 512])
def test_gradients_are_right(make, dtype, head_dim):
    tensors = make.qkv(2, 4, 150, 400, head_dim, dtype, key_heads=2)
    check(*tensors, is_causal=True, enable_gqa=True)
    check(*tensors, band(150, 400, make.device, before=20, after=0, bottom_right=True), enable_gqa=True)
    check(*tensors, make.randn(1, 4, 150, 400, dtype=dtype), grads="qkvm", enable_gqa=True)


@pytest.mark.parametrize("deterministic", [False, True], ids=["strict", "warn_only"], indirect=True)
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("bias_shape", [(1, 4, 300, 700), (3, 1, 1, 700), (300, 700)], ids=str)
def test_gradients_repeat(make, deterministic, dtype, bias_shape):
    tensors = *make.qkv(3, 4, 300, 700, 64, dtype, key_heads=2), make.randn(*bias_shape, dtype=dtype)
    assert_repeats(tensors, "qkvm", 10 if make.device == "cuda" else 1, dropout_p=0.1, enable_gqa=True)


@pytest.mark.gpu
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("biased", [False, True], ids=["causal", "biased"])
def test_500_repeats_of_a_large_call(make, biased):
    if biased:
        assert_repeats((*make.qkv(4, 4, 1500, 1500, 64), make.randn(1, 4, 1500, 1500)), "qkvm", 500)
    else:
        assert_repeats(make.qkv(2, 16, 2048, 2048, 128), "qkv", 500, is_causal=True)


@pytest.mark.parametrize("deterministic", [False, True], ids=["strict", "warn_only"], indirect=True)
def test_block_diagonal_bfloat16_of_64_and_60(make, deterministic):
    starts = torch.tensor([0, 64, 124], dtype=torch.int32, device=make.device)
    owner = torch.arange(124, device=make.device) >= 64

    def run(*tensors):
        q, k, v = (t.transpose(1, 2) for t in tensors[:3])
        out, *_ = torch.ops.aten._efficient_attention_forward(q, k, v, None, starts, starts, 64, 64, 0.0, 0, True)
        return out.transpose(1, 2)

    tensors = make.randn(1, 124, 3, 12, 64).contiguous().permute(2, 0, 3, 1, 4)
    check(*tensors, owner[:, None] == owner, run=run)
    check(*tensors, owner[:, None] == owner)
