"""Inputs of any rank reach the op as four dimensions, and the mask is never what gets copied."""

import itertools

import pytest
import torch

from sdpa_memeff import _ops
from support import FP32, check, sdpa, textbook

pytestmark = [pytest.mark.usefixtures("efficient"), pytest.mark.one_family]


@pytest.mark.parametrize("key_heads", [4, 2])
def test_every_broadcast_pattern_of_a_five_dimensional_mask_stays_small(make, key_heads):
    q, k, v = (make.randn(2, 3, heads, 8, 8, dtype=FP32) for heads in (4, key_heads, key_heads))
    for leading in itertools.product((1, 2), (1, 3), (1, 4)):
        bias = make.randn(*leading, 8, 8, dtype=FP32)
        check(q, k, v, bias, grads="qkvm", enable_gqa=True)
        copies = _ops.explain(q, k, v, bias.expand(2, 3, 4, 8, 8), enable_gqa=True).copies
        assert not [phrase for phrase in copies if "attn_mask" in phrase], leading


def test_six_dimensions_with_inputs_that_broadcast(make):
    q, k, v = (make.randn(*leading, 6, 8, dtype=FP32) for leading in ((2, 1, 2, 3), (3, 2, 1), (3,)))
    check(q, k, v, make.coin(2, 1, 2, 1, 6, 6))


@pytest.mark.parametrize("heads", [(4, 6), (1, 3), (6, 1)])
def test_keys_and_values_may_have_different_numbers_of_heads(make, heads):
    def reference(q, k, v, _, enable_gqa):
        return textbook(q, *(tensor.repeat_interleave(12 // tensor.size(1), 1) for tensor in (k, v)))

    check(*(make.randn(2, count, 6, 8, dtype=FP32) for count in (12, *heads)), reference=reference, enable_gqa=True)


def test_a_three_dimensional_output_is_contiguous(device):
    assert sdpa(*torch.ones(3, 4, 10, 8, device=device)).is_contiguous()
