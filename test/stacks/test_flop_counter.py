"""FlopCounterMode counts our calls as it counts the same products written out."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import sdpa_memeff
from sdpa_memeff import attention, masks
from support import FP32, our_kernels, sdpa

pytestmark = pytest.mark.one_family


def flops_of_both_passes(function, tensors):
    with our_kernels(backward=True), FlopCounterMode(display=False) as counter:
        out = function(*(tensor.requires_grad_() for tensor in tensors))
        forward = counter.get_total_flops()
        out.sum().backward()
    return forward, counter.get_total_flops() - forward


def products(scores, head_dim, value_dim):
    """QK and PV; then QK again, dP, dV, dQ and dK."""
    by_head_dim, by_value_dim = 2 * scores * head_dim, 2 * scores * value_dim
    return by_head_dim + by_value_dim, 3 * by_head_dim + 2 * by_value_dim


@pytest.mark.parametrize("key_heads", [2, 8])
@pytest.mark.parametrize("way", ["sdpa", "attention", "mask object"])
def test_every_way_in_is_counted_under_default_flags(make, way, key_heads):
    mask = masks.causal() if way == "mask object" else make.coin(20, 24)

    def attend(*tensors):
        if way == "attention":
            return attention(*tensors, mask=mask)
        return sdpa(*tensors, mask, dropout_p=0.1, enable_gqa=True)

    tensors = make.qkv(2, 8, 20, 24, 32, FP32, key_heads=key_heads, value_dim=16)
    with sdpa_memeff.enabled():
        assert flops_of_both_passes(attend, tensors) == products(2 * 8 * 20 * 24, 32, 16)


def test_a_counter_that_was_made_before_the_first_enable():
    script = f"""
import sys
sys.path.insert(0, {str(Path(sdpa_memeff.__file__).parents[1])!r})
import sdpa_memeff, torch
from torch.utils.flop_counter import FlopCounterMode
q, k = torch.ones(2, 8, 20, 32), torch.ones(2, 2, 24, 32)
with FlopCounterMode(display=False) as counter, sdpa_memeff.enabled():
    torch.nn.functional.scaled_dot_product_attention(q, k, k, dropout_p=0.1, enable_gqa=True)
print(counter.get_total_flops())
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) == products(2 * 8 * 20 * 24, 32, 32)[0]


def test_packed_sequences_count_only_their_own_scores(make):
    mask = masks.block_diagonal([5, 15], [20, 4])
    counted = flops_of_both_passes(lambda *tensors: attention(*tensors, mask=mask), make.qkv(3, 2, 20, 24, 8))
    assert counted == products(3 * 2 * (5 * 20 + 15 * 4), 8, 8)


def test_meta_tensors_are_counted():
    q = torch.empty(2, 4, 20, 8, device="meta")
    with FlopCounterMode(display=False) as counter:
        attention(q, q, q, mask=masks.block_diagonal([10, 10]))
    assert counter.get_total_flops() == products(2 * 4 * 2 * 10 * 10, 8, 8)[0]
