"""sdpa_memeff.xformers, in xformers' layouts."""

import copy
import pickle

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
        out = xops.memory_efficient_attention(q, k, v, attn_bias or tensor, scale=scale, op=None)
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


BLOCKS = xops.fmha.BlockDiagonalMask.from_seqlens([3, 5], [7, 6])
FROM_THE_END = xops.fmha.attn_bias.LowerTriangularFromBottomRightMask()


@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (xops.LowerTriangularMask(), {}),
        (FROM_THE_END, {"bottom_right": True}),
        (FROM_THE_END.make_local_attention(3), {"before": 2, "bottom_right": True}),
        (xops.LocalAttentionFromBottomRightMask(2, 1), {"before": 2, "after": 1, "bottom_right": True}),
        (xops.BlockDiagonalCausalMask.from_seqlens([3, 5], [7, 6]), {}),
        (xops.BlockDiagonalCausalFromBottomRightMask.from_seqlens([3, 5], [7, 6]), {"bottom_right": True}),
        (BLOCKS.make_causal_from_bottomright(), {"bottom_right": True}),
        (BLOCKS.make_local_attention(2), {"before": 1}),
        (BLOCKS.make_local_attention_from_bottomright(1), {"before": 0, "bottom_right": True}),
    ],
)
def test_what_each_mask_hides_also_after_moving_and_copying(device, mask, options):
    sizes = [(3, 7), (5, 6)] if isinstance(mask, xops.BlockDiagonalMask) else [(8, 13)]
    expected = torch.block_diag(*(band(*size, device, **{"after": 0} | options) for size in sizes))
    moved = mask.to(device, FP16)
    for same in (mask, moved, copy.deepcopy(moved), pickle.loads(pickle.dumps(moved))):
        assert type(same) is type(mask) and torch.equal(same.materialize(8, 13, device), expected)


def test_a_causal_mask_passes_through_the_casting_of_fully_shard():
    from torch.distributed.utils import _apply_to_tensors

    mask = xops.LowerTriangularMask()
    inputs = _apply_to_tensors(torch.Tensor.half, {"x": torch.zeros(1), "attn_bias": mask})
    assert inputs["x"].dtype == FP16 and inputs["attn_bias"] is mask


def test_crops_of_several_sizes_share_one_call_and_split_again(make):
    crops = [make.randn(batch, length, 3, 2, 16, dtype=FP32) for batch, length in ((2, 37), (4, 10), (1, 10))]
    mask, packed = xops.BlockDiagonalMask.from_tensor_list(crops)
    mask = mask.make_causal().to(make.device)
    out = xops.memory_efficient_attention(*xops.unbind(packed, 2), attn_bias=mask)
    for got, crop in zip(mask.split(out), crops, strict=True):
        torch.testing.assert_close(got, in_bmhk(*crop.double().unbind(2), None, is_causal=True).float())


def test_stochastic_depth_over_a_list_of_crops(make):
    """As DINOv2 trains: it picks some samples of each crop, sets the batch sizes itself, and adds the results back."""
    leaves = [make.randn(4, length, 16, dtype=FP32).requires_grad_() for length in (9, 5)]
    gain = torch.randn(16, device=make.device).requires_grad_()
    picks = [torch.tensor(rows, device=make.device) for rows in ([2, 0, 3], [1, 2])]
    mask = xops.fmha.BlockDiagonalMask.from_seqlens([9, 9, 9, 5, 5])
    mask._batch_sizes = [3, 2]
    crops = [leaf.clone() for leaf in leaves]
    x = xops.index_select_cat([crop.flatten(1) for crop in crops], picks).view(1, -1, 16)
    updates = mask.split(xops.memory_efficient_attention(x, x, x, mask))
    got = [xops.scaled_index_add(*parts, scaling=gain, alpha=2) for parts in zip(crops, picks, updates)]

    expected = [leaf.double() for leaf in leaves]
    expected = [x.index_add(0, rows, 2 * gain * textbook(*[x[rows]] * 3)).float() for x, rows in zip(expected, picks)]
    torch.testing.assert_close(got, expected)
    gradients = (torch.autograd.grad(sum(x.sin().sum() for x in xs), [*leaves, gain]) for xs in (got, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("grads", ["q", "qkvm"])
def test_groups_of_heads_as_a_fifth_dimension(make, grads):
    def run(q, k, v, bias):
        k, v = (t.unsqueeze(3).expand(-1, -1, -1, 3, -1) for t in (k, v))
        q, bias, op = q.unflatten(2, (2, 3)), bias.unflatten(1, (2, 3)), xops.MemoryEfficientAttentionFlashAttentionOp
        return xops.ops.memory_efficient_attention(q, k, v, bias, op=op).flatten(2, 3)

    shapes = (2, 20, 6, 16), (2, 24, 2, 16), (2, 24, 2, 16), (2, 6, 20, 24)
    inputs = (make.randn(*shape, dtype=FP16) for shape in shapes)
    check(*inputs, grads=grads, run=run, reference=lambda *tensors: in_bmhk(*tensors, enable_gqa=True))


def test_bad_input_is_refused():
    q = torch.zeros(1, 8, 8)
    with pytest.raises(ValueError, match=r"must all be \[batch, length, heads, dim\]"):
        xops.memory_efficient_attention(q, q, q[None])
    with pytest.raises(ValueError, match="use split_queries or split_kv"):
        BLOCKS.split(q)
    with pytest.raises(ValueError, match=r"must be \[1, 13, ...\], but is \[1, 8, 8\]"):
        BLOCKS.split_kv(q)
    with pytest.raises(ValueError, match="at least 1"):
        BLOCKS.make_local_attention(0)
    mask = BLOCKS.make_causal()
    assert [part.size(1) for part in mask.split_queries(q)] == [3, 5]
    mask._batch_sizes = [2]
    with pytest.raises(ValueError, match=r"lengths \[3, 5\] do not stack"):
        mask.split_queries(q)
