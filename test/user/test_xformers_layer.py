"""sdpa_memeff.xformers, in xformers' layouts."""

import pytest
import torch

from sdpa_memeff import xformers as xops
from support import FP16, FP32, band, check, dropout_factors, textbook

pytestmark = pytest.mark.one_family


def in_bmhk(q, k, v, mask, **options):
    return textbook(*(t.transpose(1, 2) for t in (q, k, v)), mask, **options).transpose(1, 2)


@pytest.mark.parametrize(("heads", "reference"), [((3,), in_bmhk), ((), textbook)], ids=["BMHK", "BMK"])
@pytest.mark.parametrize("kind", ["none", "tensor", "triangular", "blocks", "causal_blocks"])
def test_every_bias_in_both_layouts(make, heads, reference, kind):
    q, k, v = (make.randn(2, length, *heads, 32, dtype=FP16) for length in (80, 96, 96))
    blocks = xops.BlockDiagonalMask.from_seqlens([30, 50], [70, 26])

    def dense_blocks(**options):
        return torch.block_diag(band(30, 70, make.device, **options), band(50, 26, make.device, **options))

    attn_bias, dense = {
        "none": (None, None),
        "tensor": (None, make.randn(2, *heads, 80, 96, dtype=FP16)),
        "triangular": (xops.LowerTriangularMask(), band(80, 96, make.device, after=0)),
        "blocks": (blocks, dense_blocks()),
        "causal_blocks": (blocks.make_causal(), dense_blocks(after=0)),
    }[kind]

    def run(q, k, v, tensor, scale):
        out = xops.memory_efficient_attention(q, k, v, attn_bias or tensor, scale=scale)
        assert out.is_contiguous()  # Scripts go on to call view().
        return out

    check(q, k, v, dense, grads="qkvm" if kind == "tensor" else "qkv", run=run, reference=reference, scale=0.2)


@pytest.mark.usefixtures("efficient")
def test_p_is_dropout(make):
    keep = dropout_factors((2, 3, 40, 40), 0.25, make.device, seed=7)

    def run(q, k, v, _):
        torch.manual_seed(7)
        return xops.memory_efficient_attention(q, k, v, p=0.25)

    inputs = (make.randn(2, 40, 3, 16, dtype=FP32) for _ in "qkv")
    check(*inputs, run=run, reference=lambda *x: in_bmhk(*x, keep=keep))


def test_other_layouts_are_refused():
    q = torch.zeros(1, 2, 3, 4, 8)
    with pytest.raises(ValueError, match=r"must all be \[batch, length, heads, dim\]"):
        xops.memory_efficient_attention(q, q, q)
