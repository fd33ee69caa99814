"""Masks of every broadcast shape and structure, and what does and does not hide a key."""

import itertools
from functools import partial

import pytest
import torch

import sdpa_memeff
from support import BF16, FP16, FP32, assert_close, band, check, each_dtype, kernel_names, sdpa, surround, textbook

pytestmark = pytest.mark.usefixtures("efficient")

STRUCTURES = {
    "nothing_hidden": lambda i, j: (i >= 0) & (j >= 0),
    "everything_hidden": lambda i, j: (i < 0) & (j < 0),
    "causal": lambda i, j: j <= i,
    "anticausal": lambda i, j: j > i,
    "window": lambda i, j: (i - j).abs() < 70,
    "window_and_sinks": lambda i, j: (j <= i) & ((i - j < 40) | (j < 4)),
    "documents": lambda i, j: i // 150 == j // 150,
    "right_padding": lambda i, j: (i >= 0) & (j < 200),
    "left_padding": lambda i, j: (j <= i) & (j >= 270),
    "chequered_tiles": lambda i, j: (i // 128 + j // 256) % 2 == 0,
    "dilated": lambda i, j: (i - j) % 3 == 0,
    "one_hidden_score": lambda i, j: (i != 255) | (j != 256),
    "one_visible_score_in_a_tile": lambda i, j: (j < 8) | (i == 399) & (j == 599),
}


def structure(name, device, queries=400, keys=600):
    return STRUCTURES[name](torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device))


@pytest.mark.parametrize("form", ["bool", "additive"])
@pytest.mark.parametrize("name", STRUCTURES)
def test_empty_full_and_partial_tiles(make, name, form):
    visible = structure(name, make.device)
    for dtype, head_dim in ((BF16, 64), (FP16, 128), (FP32, 32)):
        mask = surround(visible) if form == "bool" else make.additive(visible, dtype)
        check(*make.qkv(1, 2, 400, 600, head_dim, dtype), mask)


@pytest.mark.parametrize("form", ["bool", "additive"])
def test_each_sample_and_head_has_a_structure_of_its_own(make, form):
    visible = torch.stack([structure(name, make.device) for name in list(STRUCTURES)[:12]]).view(3, 4, 400, 600)
    mask = visible if form == "bool" else make.additive(visible, BF16)
    check(*make.qkv(3, 4, 400, 600, 32, key_heads=2), mask, enable_gqa=True)


@pytest.mark.parametrize("form", ["bool", "additive"])
@pytest.mark.parametrize("shape", list(itertools.product((1, 2), (1, 3), (1, 140), (1, 270))), ids=str)
def test_every_broadcast_shape(make, shape, form):
    tensors = make.qkv(2, 3, 140, 270, 32, FP16)
    mask = make.coin(*shape) if form == "bool" else make.randn(*shape, dtype=FP16)
    check(*tensors, mask)
    check(*tensors, mask.expand(2, 3, 140, 270))


@pytest.mark.parametrize("shape", [(90,), (70, 90), (3, 70, 90), (3, 1, 90)], ids=str)
def test_mask_with_fewer_dimensions(make, shape):
    check(*make.qkv(2, 3, 70, 90, 32), make.coin(*shape))


@each_dtype
def test_causal_together_with_a_mask(make, dtype):
    tensors = make.qkv(2, 2, 300, 300, 64, dtype)
    check(*tensors, make.coin(2, 1, 1, 300), is_causal=True)
    check(*tensors, make.randn(1, 2, 300, 300, dtype=dtype), grads="qkvm", is_causal=True)


@each_dtype
@pytest.mark.parametrize("mask_shape", [(3, 1, 1, 300), (1, 1, 200, 300), (3, 2, 200, 300)], ids=str)
def test_a_mask_beside_a_bias(make, dtype, mask_shape):
    visible = make.coin(*mask_shape)
    visible[0, ..., 40:] = False
    check(
        *make.qkv(3, 2, 200, 300, 32, dtype),
        make.randn(1, 2, 200, 300, dtype=dtype),
        grads="qkvm",
        run=lambda q, k, v, bias: torch.ops.sdpa_memeff.attention(q, k, v, visible, bias)[0],
        reference=partial(textbook, visible=visible),
    )


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_float32_bias_keeps_its_precision_beside_16_bit_inputs(make, dtype):
    bias = make.randn(2, 1, 150, 270, dtype=FP32).add_(200)
    bias[..., 100:] = -torch.inf
    check(*make.qkv(2, 2, 150, 270, 64, dtype), bias, grads="qkvm")


def test_mask_changed_in_place_between_calls(make):
    tensors, mask = make.qkv(1, 2, 512, 512, 64), band(512, 512, make.device, after=0)
    check(*tensors, mask)
    mask.data.logical_not_()
    check(*tensors, mask)


@each_dtype
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("fill", ["min", -1e9, -1e4])
def test_large_finite_values_are_a_bias(make, dtype, fill, is_causal):
    fill = torch.finfo(dtype).min if fill == "min" else max(fill, torch.finfo(dtype).min)
    visible = structure("left_padding", make.device, 420, 420)
    q, k, v = make.qkv(1, 2, 420, 420, 64, dtype)
    if fill > -1e30:
        q[:, :, :270] = 0  # In rows that are all `fill`, fp32 rounds away the scores that float64 would keep.
    check(q, k, v, make.additive(visible, dtype, fill), grads="qkvm", is_causal=is_causal)
    check(q, k, v, make.additive(visible, dtype, fill), is_causal=is_causal)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_row_of_finfo_min_gives_the_mean_of_the_values(make, dtype):
    q, k, v = make.qkv(2, 2, 70, 600, 64, dtype)
    visible = torch.tensor([False, True], device=make.device).view(2, 1, 1, 1).expand(2, 1, 1, 600)
    out = check(q, k, v, make.additive(visible, dtype, torch.finfo(dtype).min))["out"]
    assert_close(out[0], v[0].double().mean(1, keepdim=True).expand(-1, 70, -1))


def assert_summarizes_the_bias(step):
    assert any("summarize_bias" in name for name in kernel_names(step)), "the call is too small to skip any tile"


def large_enough_to_summarize(make):
    """On a GPU, only a large call looks for tiles of a bias that it can skip."""
    return make.qkv(4, 16, 1024, 1024, 128) if make.device == "cuda" else make.qkv(1, 2, 520, 520, 64)


def test_finfo_min_counts_when_causality_hides_the_larger_entries(make):
    tensors = large_enough_to_summarize(make)
    length = tensors[0].size(2)
    bias = make.additive(structure("anticausal", make.device, length, length), BF16, torch.finfo(BF16).min)
    check(*tensors, bias, is_causal=True)
    if make.device == "cuda":
        assert_summarizes_the_bias(lambda: sdpa(*tensors, bias, is_causal=True))


def test_finfo_min_counts_when_a_mask_hides_the_larger_entries(make):
    tensors = large_enough_to_summarize(make)
    length = tensors[0].size(2)
    visible = torch.arange(length, device=make.device)[None] < 300
    bias = make.additive(~visible.expand(length, -1), BF16, torch.finfo(BF16).min)

    def run(q, k, v, bias):
        return sdpa_memeff.attention(q, k, v, mask=visible, bias=bias)

    check(*tensors, bias, run=run, reference=partial(textbook, visible=visible))
    if sdpa_memeff.explain(*tensors, bias).family == "hopper":  # Beside a mask, the others skip no tile of a bias.
        assert_summarizes_the_bias(lambda: run(*tensors, bias))


def test_scores_still_count_in_a_row_of_minus_10000(make):
    check(*make.qkv(1, 2, 200, 300, 64), make.randn(200, 300).fill_(-1e4))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "fill"), [(FP16, -65504), (FP16, -1e4), (BF16, -1e9), (FP32, -1e4)], ids=str)
def test_a_call_large_enough_to_skip_finite_tiles(make, dtype, fill):
    q, k, v = make.qkv(2, 16, 1536, 1536, 64, dtype)
    mask = make.additive(torch.ones(1536, 1536, dtype=torch.bool, device=make.device).tril(), dtype, fill)
    check(q, k, v, mask)
    assert_summarizes_the_bias(lambda: sdpa(q, k, v, mask))
    # One pair in one head outweighs the mask.
    q[1, 7, :, 0], k[1, 7, :, 0] = 0, 0
    q[1, 7, 3, 0] = k[1, 7, 1500, 0] = 5 * (-fill) ** 0.5
    assert_close(sdpa(q, k, v, mask)[1, 7, 3], v[1, 7, 1500].double())


@pytest.mark.parametrize(("dtype", "fill", "size"), [(FP16, -1e4, 400), (BF16, -1e9, 2e5), (FP32, -1e9, 2e5)], ids=str)
def test_finite_mask_loses_to_a_larger_score(make, dtype, fill, size):
    q, k, v = make.qkv(1, 1, 256, 640, 64, dtype)
    q[..., 0], k[..., 0], k[..., 600, 0] = size, 0, size
    mask = make.additive(structure("right_padding", make.device, 256, 640), dtype, fill)
    assert_close(sdpa(q, k, v, mask), v[:, :, 600:601].double().expand(-1, -1, 256, -1))
