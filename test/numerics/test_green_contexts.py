"""Calls in a green context, which has fewer multiprocessors than the grids were planned for."""

import ctypes
import functools

import pytest
import torch
from torch.cuda.green_contexts import GreenContext

from support import BF16, FP32, check, differentiate, our_kernels, sdpa

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("efficient")]


@functools.cache  # The allocator keeps blocks that belong to its stream.
def small_context():
    return GreenContext.create(num_sms=8, device_id=0)


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


@pytest.mark.filterwarnings("ignore:.*set_context:FutureWarning")
@pytest.mark.parametrize("dropout_p", [0.0, 0.1])
def test_the_context_stays_current(make, dropout_p):
    tensors = *make.qkv(2, 2, 200, 300, 64, BF16), make.coin(200, 300)
    primary = current_context()
    small_context().set_context()
    try:
        green = current_context()
        with torch.autograd.set_multithreading_enabled(False), our_kernels(backward=True):
            differentiate(sdpa, tensors, "qkv", lambda outputs: outputs, dropout_p=dropout_p)
        assert current_context() == green != primary
    finally:
        small_context().pop_context()


@pytest.mark.parametrize("ordered", [False, True], ids=["any_order", "ordered"])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_no_block_waits_for_one_that_cannot_start(make, request, dtype, ordered):
    if ordered:
        request.getfixturevalue("deterministic")
    torch.cuda.synchronize()
    with torch.cuda.stream(small_context().Stream()):
        for head_dim in (64, 128, 256):
            check(*make.qkv(2, 8, 1024, 1024, head_dim, dtype), is_causal=True)
            check(*make.qkv(1, 4, 2048, 512, head_dim, dtype))
        check(*make.qkv(4, 8, 1, 20_000, 128, dtype, key_heads=2), make.coin(4, 1, 1, 20_000), enable_gqa=True)
    torch.cuda.synchronize()
