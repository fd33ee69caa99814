"""Files that version 0.1.0 wrote keep loading and running. Do not regenerate them."""

from pathlib import Path

import torch

from sdpa_memeff import masks, xformers
from support import FP32, band, check, sdpa, textbook

RELEASED = Path(__file__).with_name("released")


def test_an_exported_program_with_a_window_and_a_bias():
    module = torch.export.load(RELEASED / "window_with_bias.pt2").module()
    visible = band(8, 8, "cpu", before=3, after=0)
    torch.manual_seed(0)
    check(
        *[torch.randn(1, 2, 8, 8)] * 3,
        torch.randn(8, 8),
        grads="qm",
        run=lambda q, k, v, bias: module(q, bias),
        reference=lambda q, k, v, bias: textbook(q, q, q, bias, visible=visible),
    )


def test_pickled_masks(make):
    loaded = torch.load(RELEASED / "masks.pt", weights_only=False)
    assert [type(mask) for mask in loaded] == [masks.StructuredMask] * 2 + [xformers.LowerTriangularMask]
    causal, is_second = band(8, 8, make.device, after=0), torch.arange(8, device=make.device) >= 3
    meanings = band(8, 8, make.device, before=3, after=0), causal & (is_second[:, None] == is_second), causal
    for mask, visible in zip(loaded, meanings, strict=True):
        check(*make.qkv(2, 2, 8, 8, 8, FP32), visible, run=lambda q, k, v, _, mask=mask: sdpa(q, k, v, mask))
