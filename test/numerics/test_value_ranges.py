"""Tiny, huge and missing numbers."""

import pytest
import torch

from support import BF16, FP16, FP32, assert_close, check, differentiate, each_dtype, pytorch_efficient, sdpa, textbook

pytestmark = pytest.mark.usefixtures("efficient")

wide_range = pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)


def check_both_ways(*tensors, grads="qkv", **options):
    """On Hopper, fp32 inference has kernels of its own, which must give way where their range ends."""
    check(*tensors, grads=grads, **options)
    check(*tensors, grads="", **options)


def gradients(*tensors, **options):
    return differentiate(sdpa, tensors, "qkv", lambda outputs: [torch.randn_like(outputs[0])], **options)


@wide_range
@pytest.mark.parametrize("size", [1e-25, 1e-6, 3e-4, 3e-3, 100, 300, 1e6, 1e25])
def test_tiny_and_huge_values(make, dtype, size):
    q, k, v = make.qkv(1, 2, 200, 300, 64, dtype)
    check_both_ways(q, k, v.mul_(size))


@wide_range
@pytest.mark.parametrize("size", [1e-20, 1e-6, 1e-2, 1e2, 1e6, 1e20])
def test_tiny_queries_against_huge_keys_and_the_reverse(make, dtype, size):
    q, k, v = make.qkv(1, 2, 200, 300, 64, dtype)
    check_both_ways(q.mul_(size), k.div_(size), v)


@wide_range
@pytest.mark.parametrize("size", [1e-25, 1e-8, 1e15])
def test_tiny_and_huge_output_gradients(make, dtype, size):
    check(*make.qkv(1, 2, 200, 300, 64, dtype), make.randn(200, 300, dtype=dtype), grads="qkvm", grad_std=size)


@pytest.mark.parametrize("octaves", [4, 6, 8, 14, 30])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_float32_channels_of_very_different_size(make, head_dim, octaves):
    skew = 2 ** torch.linspace(-octaves, octaves, head_dim, device=make.device).round()

    def run(q, k, v, _):  # Exact powers of two, undone again, so that every channel has the same say in the error.
        return sdpa(q * skew, k / skew, v * skew) / skew

    check_both_ways(*make.qkv(1, 2, 200, 300, head_dim, FP32), run=run)


def test_float32_heads_and_rows_of_very_different_size(make):
    heads = 2 ** torch.tensor([-40.0, 0.0, 40.0], device=make.device).view(3, 1, 1)
    rows = 2 ** torch.linspace(-20, 20, 300, device=make.device).round().view(300, 1)
    check_both_ways(
        *make.qkv(1, 3, 300, 300, 64, FP32), run=lambda q, k, v, _: sdpa(q * heads, k / heads, v * heads) / heads
    )

    def causal(attend):  # Each query's result is as large as its own row of V.
        return lambda q, k, v, _: attend(q, k, v * rows, is_causal=True) / rows

    check_both_ways(*make.qkv(1, 2, 300, 300, 64, FP32), run=causal(sdpa), reference=causal(textbook), grads="v")


@pytest.mark.parametrize("small", ["row", "channel"])
def test_float32_keeps_one_tiny_row_or_channel_of_the_values(make, small):
    q, k, v = make.qkv(1, 2, 200, 300, 64, FP32)
    where = (0, 1, 0) if small == "row" else (0, 1, ..., 37)  # Query 0 sees only row 0.
    v[where] *= 1e-7
    exact = textbook(q.double(), k.double(), v.double(), is_causal=True)
    assert_close(sdpa(q, k, v, is_causal=True)[where], exact[where])


@pytest.mark.parametrize("scale", [1e4, 1e8])
def test_float32_tiny_queries_and_keys_under_a_huge_scale(make, scale):
    q, k, v = make.qkv(1, 2, 200, 300, 64, FP32)
    check_both_ways(q.div_(8 * scale), k, v, scale=scale)


@pytest.mark.parametrize("mean", [0.0, 1.0])
def test_float32_error_does_not_grow_with_64k_keys(make, mean):
    q, k, v = make.qkv(1, 1, 130, 65536, 64, FP32)
    check_both_ways(q, k, v.add_(mean), grads="v" if mean else "qkv")  # With a mean, a sum that truncates drifts.


def test_float32_error_does_not_grow_with_64k_queries(make):
    check(*make.qkv(1, 1, 65536, 130, 64, FP32))


@pytest.mark.gpu
def test_float32_is_as_accurate_as_pytorch_at_8k_keys(make):
    check_both_ways(*make.qkv(1, 2, 512, 8192, 64, FP32), peer=pytorch_efficient)


@each_dtype
@pytest.mark.parametrize("scale", [0.0, -0.15, 1e-30])
def test_zero_and_negative_scale(make, dtype, scale):
    tensors = make.qkv(1, 2, 150, 270, 64, dtype)
    floor = 1e-6 if dtype == FP16 else 0  # Nothing smaller fits in fp16.
    check(*tensors, is_causal=True, scale=scale, floor=floor)
    check(*tensors, make.coin(150, 270), scale=scale, floor=floor)
    check(*tensors, make.randn(150, 270, dtype=dtype), grads="qkvm", scale=scale, floor=floor)


@pytest.mark.parametrize(("dtype", "size"), [(FP16, 200), (BF16, 1e3), (BF16, 1e8), (FP32, 1e3), (FP32, 1e8)], ids=str)
@pytest.mark.parametrize("head_dim", [64, 128, 512])
def test_huge_scores_give_finite_gradients(make, head_dim, dtype, size):
    q, k, v = make.qkv(1, 2, 200, 300, head_dim, dtype)
    q, k = q.mul_(size), k.mul_(size)
    for mask, is_causal in ((None, False), (None, True), (make.randn(200, 300, dtype=dtype), False)):
        results = gradients(q, k, v, mask, is_causal=is_causal)
        assert [name for name, result in results.items() if not result.isfinite().all()] == []
        assert results["out"].abs().max() <= v.abs().max() * 1.01


def test_float16_sums_past_the_largest_float16(make):
    q, k, v = make.qkv(1, 2, 70, 600, 64, FP16)
    check(q.mul_(0.01), k, v.abs_().mul_(1e3).add_(5e4), grads="v")


@each_dtype
@pytest.mark.parametrize("poisoned", ["query", "key", "value", "bias"])
def test_nan_in_a_visible_input_comes_out_and_stays_in_its_head(make, dtype, poisoned):
    q, k, v = make.qkv(1, 2, 200, 600, 64, dtype)
    bias = make.randn(1, 2, 200, 600, dtype=dtype)
    bias[..., 256:] = -torch.inf
    tensor, position = {"query": (q, (77, 3)), "key": (k, (9, 3)), "value": (v, (9, 3)), "bias": (bias, (77, 400))}[
        poisoned
    ]
    tensor[0, 0][position] = torch.nan
    results, exact = gradients(q, k, v, bias), textbook(*(t.double() for t in (q, k, v, bias)))
    assert torch.equal(results["out"].isnan(), exact.isnan())
    assert_close(results["out"].nan_to_num(), exact.nan_to_num())
    assert results["dq"][0, 0, 77].isnan().all()
    assert [name for name, result in results.items() if not result[0, 1].isfinite().all()] == []


@each_dtype
@pytest.mark.parametrize("hidden", [-torch.inf, "min"])
def test_nan_among_the_hidden_keys_of_a_decoding_step_comes_out(make, dtype, hidden):
    bias = make.randn(1, 4, 2, 8000, dtype=dtype)
    bias[..., 256:] = torch.finfo(dtype).min if hidden == "min" else hidden
    bias[0, 3, 1, 5000] = torch.nan
    out = sdpa(*make.qkv(1, 4, 2, 8000, 64, dtype, key_heads=1), bias, enable_gqa=True)
    assert out[0].isnan().any(-1).nonzero().tolist() == [[3, 1]]


@pytest.mark.gpu
def test_float32_keys_that_heads_share_and_that_have_much_in_common(make):
    q, k, v = make.qkv(2, 16, 20, 900, 64, FP32, key_heads=1)
    check(q, k.add_(20).expand(-1, 16, -1, -1), v.expand(-1, 16, -1, -1), grads="q", peer=pytorch_efficient)


@each_dtype
def test_nan_in_a_query_comes_out_without_any_mask(make, dtype):
    q, k, v = make.qkv(1, 1, 200, 256, 64, dtype)
    q[0, 0, 130, 5] = torch.nan
    assert sdpa(q, k, v)[0, 0].isnan().all(-1).nonzero().tolist() == [[130]]


@each_dtype
def test_nan_in_the_output_gradient_reaches_every_gradient(make, dtype):
    grad = make.randn(1, 2, 200, 64, dtype=dtype)
    grad[0, 0, 150, 7] = torch.nan
    results = differentiate(sdpa, make.qkv(1, 2, 200, 300, 64, dtype), "qkv", lambda _: [grad])
    assert results["dq"][0, 0].isnan().all(-1).nonzero().tolist() == [[150]]
    assert results["dk"][0, 0].isnan().all()
    assert results["dv"][0, 0, :, 7].isnan().all()


@each_dtype
def test_nan_in_a_key_that_a_bool_mask_hides_does_not_reach_the_output(make, dtype):
    q, k, v = make.qkv(1, 2, 200, 300, 64, dtype)
    visible = make.coin(1, 300)
    check(q, k.masked_fill_(~visible.T, torch.nan), v, visible, grads="")


@wide_range
@pytest.mark.parametrize("queries", [1, 5, 170])
def test_nan_in_cache_slots_far_past_the_last_visible_key_stays_out(make, dtype, queries):
    q, k, v = make.qkv(2, 2, queries, 2500, 64, dtype)
    k[:, :, 1024:] = v[:, :, 1024:] = torch.nan
    visible = torch.arange(2500, device=make.device)[None] < 270
    check_both_ways(q, k, v, visible, reference=lambda q, k, v, m: textbook(q, k.nan_to_num(), v.nan_to_num(), m))
