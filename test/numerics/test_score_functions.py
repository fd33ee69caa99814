"""Soft caps, ALiBi slopes and sinks, alone and beside everything else."""

from functools import partial

import pytest
import torch

from support import BF16, FP32, assert_close, attend, band, check, dropout_factors, each_dtype, textbook, within

pytestmark = pytest.mark.usefixtures("efficient")
grouped = partial(textbook, enable_gqa=True)
each_shape = pytest.mark.parametrize(("queries", "keys"), [(200, 530), (300, 140), (1, 2100)], ids=str)


def check_sinks(q, k, v, sinks, *, grads="qkvm", visible=None, with_lse=False, **arguments):
    return check(
        *(q, k, v, sinks),
        grads=grads,
        run=lambda q, k, v, sinks: attend(q, k, v, sinks=sinks, with_lse=with_lse, **arguments),
        reference=lambda q, k, v, sinks: grouped(
            q, k, v, arguments.get("bias"), visible=visible, sinks=sinks, with_lse=with_lse
        ),
    )


@each_dtype
@each_shape
def test_a_cap_comes_before_the_bias(make, dtype, queries, keys):
    q, k, v = make.qkv(2, 4, queries, keys, 64, dtype, key_heads=2)
    check(
        *(q * 4, k, v, make.randn(1, 4, queries, keys, dtype=dtype)),
        grads="qkvm",
        run=lambda q, k, v, bias: attend(q, k, v, bias=bias, softcap=5.0),
        reference=partial(grouped, softcap=5.0),
    )


@pytest.mark.parametrize("head_dim", [20, 128, 256])
@pytest.mark.parametrize("scale", [0.3, -0.3])
def test_a_cap_with_any_scale_and_a_causal_mask(make, head_dim, scale):
    check(
        *make.qkv(1, 2, 270, 270, head_dim),
        run=lambda q, k, v, _: attend(q, k, v, softcap=3.0, scale=scale, after=0),
        reference=partial(textbook, softcap=3.0, scale=scale, is_causal=True),
    )


@each_dtype
@each_shape
@pytest.mark.parametrize("shape", [(4,), (2, 4), (2, 1)], ids=str)
def test_slopes_count_from_the_last_keys_diagonal(make, dtype, queries, keys, shape):
    slopes = make.slopes(*shape) * 200 / keys  # With steeper ones, the far keys' gradients lie below fp16's range.
    check(
        *make.qkv(2, 4, queries, keys, 64, dtype, key_heads=2),
        run=lambda q, k, v, _: attend(q, k, v, alibi_slopes=slopes),
        reference=partial(grouped, alibi_slopes=slopes),
    )


def test_slopes_of_any_dtype_and_strides_beside_a_top_left_band(make):
    slopes = make.slopes(4, 2).half().mT
    check(
        *make.qkv(2, 4, 150, 400, 64),
        run=lambda q, k, v, _: attend(q, k, v, alibi_slopes=slopes, after=0),
        reference=partial(textbook, alibi_slopes=slopes, is_causal=True),
    )


@each_dtype
@each_shape
def test_sinks_are_in_the_logsumexp_and_get_a_gradient(make, dtype, queries, keys):
    window = {"before": 127, "after": 0, "bottom_right": True}  # With more queries than keys, some see only the sink.
    visible = band(queries, keys, make.device, **window)
    tensors = make.qkv(2, 8, queries, keys, 64, dtype, key_heads=2)
    check_sinks(*tensors, make.sinks(8, dtype=dtype), visible=visible, with_lse=True, **window)


@pytest.mark.parametrize("grads", ["m", "qkv", ""])
def test_sinks_beside_split_keys_whoever_needs_a_gradient(make, grads):
    check_sinks(*make.qkv(2, 8, 2, 9000, 64, key_heads=1), make.sinks(8) + 4, grads=grads)


def test_sinks_that_are_absent_negligible_or_dominant(make):
    q, k, v = make.qkv(1, 4, 140, 300, 32, FP32)
    sinks = torch.tensor([-torch.inf, -300.0, 5.0, 300.0], device=make.device)
    results = check_sinks(q, k, v, sinks, with_lse=True)
    assert results["dm"][0] == 0 and not results["out"][:, 3].any()


@pytest.mark.parametrize(("queries", "keys"), [(140, 300), (40, 50)])
def test_sinks_take_their_share_of_a_row_that_lies_far_down(make, queries, keys):
    """An fp32 logsumexp near -30000 has lost its last digits. The queries are zeros, so the scores have not."""
    q, k, v = make.qkv(1, 2, queries, keys, 32, FP32)
    bias = torch.full((1, 304), -30000.0, device=make.device)[:, :keys]
    check_sinks(q * 0, k, v, make.sinks(2) - 30000, bias=bias, grads="vm")


@pytest.mark.parametrize("packed", [False, True])
def test_without_keys_the_logsumexp_is_the_sink(make, packed):
    q, k, v = (t.requires_grad_() for t in make.qkv(1, 3, 5, 0, 8))
    sinks = make.sinks(3).requires_grad_()
    offsets = {"query_starts": make.int32([0, 2, 5]), "key_starts": make.int32([0, 0, 0])} if packed else {}
    out, logsumexp = attend(q, k, v, sinks=sinks, with_lse=True, **offsets)
    assert_close(logsumexp, sinks[None, :, None].expand(1, 3, 5))
    grad_query, grad_sinks = torch.autograd.grad(out.sum() + logsumexp.sum(), (q, sinks))
    assert not out.any() and not grad_query.any()
    assert_close(grad_sinks, torch.full_like(sinks, 5))


@each_dtype
@pytest.mark.parametrize("dropout_p", [0.0, 0.25])
def test_everything_at_once(make, dtype, dropout_p):
    tensors = make.qkv(2, 4, 270, 530, 64, dtype, key_heads=2)
    ranges, holes = make.ranges(2, queries=270, keys=530, longest=400), make.coin(2, 1, 1, 530)
    bias, score = make.randn(4, 270, 530, dtype=FP32), {"softcap": 2.0, "alibi_slopes": make.slopes(2, 4)}
    visible = within(ranges, 530) & holes & band(270, 530, make.device, after=40, bottom_right=True)
    keep = dropout_factors((2, 4, 270, 530), dropout_p, make.device, seed=1) if dropout_p else None
    hiding = {"mask": holes, "key_ranges": ranges, "after": 40, "bottom_right": True}

    def run(q, k, v, bias, sinks):
        torch.manual_seed(1)
        return attend(q, k, v, bias=bias, sinks=sinks, dropout_p=dropout_p, with_lse=True, **score, **hiding)

    def reference(q, k, v, bias, sinks):
        return grouped(q, k, v, bias, sinks=sinks, visible=visible, keep=keep, with_lse=True, **score)

    sinks = make.sinks(4) - 2
    check(*tensors, bias, grads="qkvm", run=partial(run, sinks=sinks), reference=partial(reference, sinks=sinks))
    check(
        *tensors,
        sinks,
        grads="m",
        run=lambda q, k, v, sinks: run(q, k, v, bias, sinks),
        reference=lambda q, k, v, sinks: reference(q, k, v, bias, sinks),
    )


@pytest.mark.one_family
@pytest.mark.parametrize(
    ("leading", "numbers", "ranges", "mask"),
    [
        ((), (1,), None, ()),
        ((4,), (4,), (), ()),
        ((2, 3, 4), (4,), (3,), (2, 1, 1)),
        ((2, 3, 4), (2, 1, 4), (2, 1), (1, 3, 4)),
        ((2, 3, 4), (3, 1), (2, 3), (2, 1, 4)),  # The mask would put the first axis among the heads.
    ],
    ids=str,
)
def test_any_rank(make, leading, numbers, ranges, mask):
    q, k, v = (make.randn(*leading, length, 16, dtype=FP32) for length in (20, 40, 40))
    ranges = make.ranges(queries=20, keys=40)[0] if ranges is None else make.ranges(*ranges, queries=20, keys=40)
    slopes, mask = make.slopes(*numbers), make.coin(*mask, 20, 40)
    bits, visible = torch.ops.sdpa_memeff.pack_mask(mask), mask & within(ranges, 40)

    def reference(q, k, v, sinks):
        out, logsumexp = textbook(q[None], k, v, visible, alibi_slopes=slopes, sinks=sinks, with_lse=True)
        return out[0], logsumexp

    def run(q, k, v, sinks):
        out, lse = attend(q, k, v, mask=bits, key_ranges=ranges, alibi_slopes=slopes, sinks=sinks, with_lse=True)
        return out, lse[None]

    check(q, k, v, make.sinks(*numbers) - 3, grads="qkvm", run=run, reference=reference)


@pytest.mark.gpu
@pytest.mark.one_family
def test_one_call_may_ask_for_gradients_that_repeat(make):
    leaves = [t.requires_grad_() for t in make.qkv(2, 4, 2000, 2000, 64, BF16)]
    out = attend(*leaves, deterministic=True)
    first, *others = (torch.autograd.grad(out, leaves, out.detach(), retain_graph=True) for _ in range(5))
    assert all(torch.equal(*pair) for other in others for pair in zip(first, other, strict=True))
