"""Who gets a call."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import sdpa_memeff
from sdpa_memeff import _ops
from support import FP32, assert_close, sdpa

pytestmark = pytest.mark.one_family
EFFICIENT, FLASH, MATH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH


@pytest.fixture(autouse=True)
def enabled():
    with sdpa_memeff.enabled():
        yield


def is_ours(*arguments, **options):
    """Runs the call, and checks that explain() foresaw whose it was."""
    before = _ops.launches()
    sdpa(*arguments, **options)
    ours = _ops.launches() != before
    assert _ops.explain(*arguments, **options).ours == ours
    return ours


@contextlib.contextmanager
def priority(*backends):
    before = torch._C._get_sdp_priority_order()
    try:
        with sdpa_kernel(list(backends), set_priority=True):
            yield
    finally:
        torch._C._set_sdp_priority_order(before)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_pytorchs_flags_are_the_toggle(make):
    tensors = make.qkv(1, 2, 16, 16, 16)
    with sdpa_kernel(EFFICIENT):
        assert is_ours(*tensors)
    with torch.backends.cuda.sdp_kernel(enable_flash=False, enable_math=False, enable_mem_efficient=True):
        assert is_ours(*tensors)
    with sdpa_kernel([FLASH, MATH]):
        assert not is_ours(*tensors, dropout_p=0.1)
        torch.backends.cuda.enable_mem_efficient_sdp(True)
        assert is_ours(*tensors, make.randn(16, 16).requires_grad_())


def test_a_priority_order_is_followed(make):
    tensors = make.qkv(1, 2, 16, 16, 16)
    with priority(MATH, EFFICIENT):
        assert not is_ours(*tensors, dropout_p=0.1)
    with priority(EFFICIENT, FLASH):
        assert is_ours(*tensors)
    with priority(FLASH, SDPBackend.CUDNN_ATTENTION, EFFICIENT):
        assert not is_ours(*tensors)
        assert is_ours(*tensors, make.randn(16, 16).requires_grad_()[None])


def test_float64_and_meta_tensors_stay_with_pytorch(make):
    tensors = make.qkv(1, 2, 16, 16, 16)
    assert not is_ours(*(tensor.double() for tensor in tensors), dropout_p=0.1)
    assert not is_ours(*(tensor.to("meta") for tensor in tensors), dropout_p=0.1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("backends", [[FLASH, EFFICIENT, MATH], [FLASH, EFFICIENT]], ids=["math", "no-math"])
def test_on_the_cpu_we_take_what_would_fall_to_math(backends):
    q = torch.ones(1, 2, 16, 16)
    with sdpa_kernel(backends):
        assert not is_ours(q, q, q)
        assert not is_ours(q, q, q, torch.ones(16, 16))
        assert is_ours(q, q, q, dropout_p=0.1)
        assert is_ours(q, q, q, torch.ones(16, 16, requires_grad=True))
        assert is_ours(q, q, q[..., :8])


@pytest.mark.gpu
def test_under_default_flags_we_take_masked_and_float32_calls(make):
    assert is_ours(*make.qkv(2, 4, 1024, 1024, 64), make.coin(2, 1, 1024, 1024))
    assert is_ours(*make.qkv(2, 4, 1024, 1024, 64, FP32))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 256])
def test_under_default_flags_hopper_takes_unmasked_training(make, dim):
    q = make.randn(1, 2, 256, dim).requires_grad_()
    assert is_ours(q, q, q) == (torch.cuda.get_device_capability() == (9, 0))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("keys", "dim", "ours"), [(77, 80, True), (77, 128, False), (256, 128, True), (256, 256, False), (1024, 256, True)]
)
def test_under_default_flags_short_inference_with_wide_heads_stays_with_pytorch(make, keys, dim, ours):
    on_hopper = torch.cuda.get_device_capability() == (9, 0)
    assert is_ours(*make.qkv(2, 4, 256, keys, dim)) == (ours and on_hopper)


@pytest.mark.parametrize(("length", "dim"), [(128, 128), (77, 96), (256, 224), (256, 256)])
@pytest.mark.parametrize("flags", ["default", "cudnn_ahead"])
def test_a_reentrant_checkpoint_draws_the_same_dropout_twice(make, length, dim, flags):
    outs = []

    def layer(q, k, v, bias):
        outs.append(sdpa(q * 1, k * 1, v * 1, None if flags == "default" else bias * 1, dropout_p=0.125))
        return outs[-1]

    leaves = [t.requires_grad_() for t in (*make.qkv(1, 2, length, length, dim), make.randn(length, length))]
    with contextlib.nullcontext() if flags == "default" else priority(FLASH, SDPBackend.CUDNN_ATTENTION, EFFICIENT):
        checkpoint(layer, *leaves, use_reentrant=True).sum().backward()
    assert_close(*outs)


@pytest.mark.parametrize("shape", [(), (16,)], ids=str)
def test_a_mask_of_fewer_than_two_dimensions_is_ours_in_any_order(make, shape):
    with priority(FLASH, SDPBackend.CUDNN_ATTENTION, EFFICIENT):
        assert is_ours(*make.qkv(1, 2, 16, 16, 16), make.coin(*shape))


def test_the_observer_sees_every_call_and_nothing_once_removed():
    q, seen = torch.ones(1, 2, 4, 8), []
    _ops.set_observer(lambda query, *rest: seen.append((query is q, *rest[2:])))
    try:
        sdpa(q, q, q, dropout_p=0.5, scale=2.0)
        sdpa_memeff.disable()
        sdpa(q, q, q, is_causal=True)
    finally:
        _ops.set_observer(None)
    sdpa(q, q, q)
    assert seen == [
        (True, None, 0.5, False, 2.0, False, True, "PyTorch's flash and cuDNN backends do not accept it"),
        (True, None, 0.0, True, None, False, False, "sdpa_memeff is disabled"),
    ]
