"""Cheap fp32 products only while TF32 is allowed, only in large calls, and never coarser than the math backend's."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from support import FP32, check, differentiate, measure, sdpa, textbook

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("efficient")]


@contextlib.contextmanager
def tf32_allowed():
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "sizes", [(8, 8, 16), (103, 103, 32), (255, 1024, 64), (1024, 255, 64), (1, 2000, 128), (512, 512, 24)], ids=str
)
def test_small_calls_keep_float32_accuracy(make, sizes):
    tensors = make.qkv(4, 4, *sizes, FP32)
    with tf32_allowed():
        check(*tensors)
        check(*tensors, grads="")


@pytest.mark.parametrize("sizes", [(256, 256, 32), (300, 400, 64), (1024, 700, 128), (512, 512, 320)], ids=str)
@pytest.mark.parametrize("grads", ["qkv", ""], ids=["training", "inference"])
def test_large_calls_are_no_coarser_than_the_math_backend(make, sizes, grads):
    tensors = make.qkv(4, 4, *sizes, FP32)
    grad = torch.randn_like(tensors[0])
    exact = differentiate(textbook, [t.double() for t in tensors], grads, lambda _: [grad])
    with tf32_allowed():
        ours = differentiate(sdpa, tensors, grads, lambda _: [grad])
        with sdpa_kernel(SDPBackend.MATH):
            math = differentiate(sdpa, tensors, grads, lambda _: [grad])
    ratios = {name: measure(ours[name], want).rms / measure(math[name], want).rms for name, want in exact.items()}
    assert max(ratios.values()) <= 1.1, ratios  # Equal roundings in another order differ by a few percent.
    check(*tensors, grads=grads)  # Once it is no longer allowed.
