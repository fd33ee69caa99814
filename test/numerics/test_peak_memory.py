"""Nothing the size of the scores, or of an expanded mask, is ever allocated."""

import pytest
import torch

from sdpa_memeff._diagnostics.measure import peak_mib
from support import sdpa

pytestmark = pytest.mark.usefixtures("efficient")


def peak_mebibytes(device, step):
    return peak_mib(step, torch.device(device))


def training_step(q, k, v, mask=None, **options):
    leaves = [t.requires_grad_() for t in (q, k, v)]
    return lambda: sdpa(*leaves, mask, **options).sum().backward()


@pytest.mark.parametrize("deterministic", [False, True], ids=["normal", "deterministic"])
def test_training_with_dropout_takes_linear_memory(make, deterministic):
    step = training_step(*make.qkv(1, 2, 4096, 4096, 32), dropout_p=0.1, is_causal=True)
    torch.use_deterministic_algorithms(deterministic)
    try:
        assert peak_mebibytes(make.device, step) < 12  # The scores would take 64.
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore:.*align")
def test_expanded_misaligned_mask_is_never_materialised(make):
    mask = make.randn(1, 1, 1023, 1023).contiguous().expand(4, 8, -1, -1)
    q, k, v = make.qkv(4, 8, 1023, 1023, 16)
    assert peak_mebibytes(make.device, lambda: sdpa(q, k, v, mask)) < 12  # The expanded mask would take 64.


def test_bool_mask_is_not_converted(make):
    step = training_step(*make.qkv(1, 1, 4096, 4096, 16), make.coin(4096, 4096))
    assert peak_mebibytes(make.device, step) < 12 + 2  # The bits saved for backward take 2; bf16 would take 32.


def test_gradient_of_a_broadcast_bias_stays_small(make):
    step = training_step(*make.qkv(32, 1, 1024, 1024, 8), make.randn(1, 1, 1024, 1024).requires_grad_())
    assert peak_mebibytes(make.device, step) < 24  # Expanded it would take 64.


def test_five_dimensional_mask_is_never_materialised(make):
    q, k, v = (make.randn(2, 16, 4, 512, 16) for _ in range(3))
    mask = make.randn(2, 1, 4, 512, 512)
    assert peak_mebibytes(make.device, lambda: sdpa(q, k, v, mask)) < 20  # Expanded it would take 64.


def test_grouped_and_expanded_heads_are_not_copied(make):
    q, k, v = make.qkv(1, 32, 1, 8192, 64, key_heads=1)
    assert peak_mebibytes(make.device, lambda: sdpa(q, k, v, enable_gqa=True)) < 12  # Repeated, K and V would take 64.
    assert peak_mebibytes(make.device, lambda: sdpa(q, k.expand(1, 32, -1, -1), v.expand(1, 32, -1, -1))) < 12


def test_gradients_of_short_grouped_heads_are_not_kept_for_each_head(make):
    q, k, v = (t.float() for t in make.qkv(32, 64, 1, 64, 64, key_heads=1))
    assert peak_mebibytes(make.device, training_step(q, k, v, enable_gqa=True)) < 32  # Then they would take 64.
