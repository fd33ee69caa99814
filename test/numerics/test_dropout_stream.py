"""Dropout draws one stream on every back end and in both passes, and the stream is fair."""

import math
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support import FP16, FP32, assert_close, check, differentiate, dropout_factors, each_dtype, sdpa, textbook

pytestmark = pytest.mark.usefixtures("efficient")

SIGMAS = 5.5  # Passed by chance once in 26 million.


def check_with_dropout(q, k, v, mask=None, *, p=0.2, **options):
    keep = dropout_factors((*q.shape[:3], k.size(2)), p, q.device, seed=5)

    def run(*tensors, **options):
        torch.manual_seed(5)
        return sdpa(*tensors, dropout_p=p, **options)

    check(q, k, v, mask, run=run, reference=partial(textbook, keep=keep), **options)


def dropped(device, batch, heads, queries, keys, p):
    """Ones where the forward kernel drops a score, read out through an identity V."""
    q, k = (torch.zeros(batch, heads, length, 8, dtype=FP16, device=device) for length in (queries, keys))
    identity = torch.eye(keys, dtype=FP16, device=device).repeat(batch, heads, 1, 1)
    return (sdpa(q, k, identity, dropout_p=p) == 0).float()


@each_dtype
@pytest.mark.parametrize("head_dim", [32, 64, 96, 128, 192, 256, 512])
def test_both_passes_draw_the_published_stream(make, dtype, head_dim):
    tensors = make.qkv(2, 2, 210, 275, head_dim, dtype)
    check_with_dropout(*tensors)
    check_with_dropout(*tensors, is_causal=True)


@each_dtype
def test_with_masks_biases_and_grouped_heads(make, dtype):
    tensors = make.qkv(2, 4, 150, 530, 64, dtype, key_heads=2)
    visible = make.coin(2, 1, 150, 530)
    visible[0, ..., :300] = False
    check_with_dropout(*tensors, visible, enable_gqa=True)
    check_with_dropout(*tensors, make.randn(1, 4, 150, 530, dtype=dtype), grads="qkvm", enable_gqa=True)


@each_dtype
@pytest.mark.parametrize(("batch", "queries", "keys"), [(2, 1, 2000), (2, 11, 700), (33, 16, 16), (9, 49, 49)], ids=str)
def test_short_queries_and_tiny_sequences(make, dtype, batch, queries, keys):
    check_with_dropout(*make.qkv(batch, 6, queries, keys, 64, dtype, key_heads=2), enable_gqa=True)


@pytest.mark.parametrize("p", [0.001, 0.5, 0.95])
def test_other_probabilities(make, p):
    check_with_dropout(*make.qkv(2, 2, 150, 275, 64, FP32), p=p)


def test_probability_one_drops_everything(make):
    results = differentiate(sdpa, make.qkv(1, 2, 70, 90, 32), "qkv", lambda outputs: [outputs[0] + 1], dropout_p=1.0)
    assert [name for name, result in results.items() if result.any()] == []


def philox_draw(seed, call, batch_head, query, key):
    """The definition in core/dropout.h, in Python."""
    a, b, c, d = query // 16 * 8 + query % 8, batch_head, key // 16 * 4 + key // 2 % 4, call % 2**32
    keys = seed % 2**32, (seed >> 32) ^ (call >> 32)
    for step in range(7):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c
        a = (second >> 32) ^ b ^ (keys[0] + step * 0x9E3779B9) % 2**32
        c = (first >> 32) ^ d ^ (keys[1] + step * 0xBB67AE85) % 2**32
        b, d = second % 2**32, first % 2**32
    return (a, b, c, d)[query // 8 % 2 + key // 8 % 2 * 2] >> key % 2 * 16 & 0xFFFF


@pytest.mark.one_family
def test_stream_is_the_same_philox_on_every_device(device):
    seed, call, mark = 0x1234_5678_9ABC_DEF0, 2**33 + 7, 2**62
    uniforms = torch.ops.aten._fill_mem_eff_dropout_mask_(
        torch.empty(2, 2, 19, 35, device=device), 0.5, seed, 4 * call | mark
    )
    expected = [[[philox_draw(seed, call, head, i, j) for j in range(35)] for i in range(19)] for head in range(4)]
    assert (uniforms.flatten(0, 1) * 2**16 - 0.5).tolist() == expected


@pytest.mark.parametrize("p", [0.003, 0.1, 0.5])
def test_rate_is_binomial_overall(device, p):
    drops = dropped(device, 8, 8, 512, 128, p)
    assert abs(drops.double().mean().item() - p) < SIGMAS * math.sqrt(p * (1 - p) / drops.numel())


def test_rate_is_binomial_at_each_position(device):
    p, trials = 0.3, 1024
    counts = dropped(device, trials // 16, 16, 72, 72, p).sum((0, 1))
    deviations = (counts - trials * p) / math.sqrt(trials * p * (1 - p))
    assert deviations.abs().max() < SIGMAS
    assert abs(deviations.square().mean() - 1) < SIGMAS * math.sqrt(2 / counts.numel()), "spread is not binomial"


def test_draws_are_independent_across_samples_heads_positions_and_calls(device):
    p, shape = 0.3, (8, 8, 256, 128)
    first, second = ((dropped(device, *shape, p) - p) / math.sqrt(p * (1 - p)) for _ in range(2))
    torch.manual_seed(1)
    others = {"next call": second, "next seed": (dropped(device, *shape, p) - p) / math.sqrt(p * (1 - p))}
    for dim, name in enumerate(("sample", "head", "query", "key")):
        others |= {f"{name} + {lag}": first.roll(lag, dim) for lag in (1, 2, 3, 8, 9, 16, 32) if 2 * lag < shape[dim]}
    scores = {name: (first * other).sum().item() / math.sqrt(first.numel()) for name, other in others.items()}
    assert {name: score for name, score in scores.items() if abs(score) > SIGMAS} == {}


def test_generator_state_decides_the_mask_and_only_dropout_moves_it(make):
    module = torch.cuda if make.device == "cuda" else torch
    tensors, state = make.qkv(1, 2, 70, 90, 32), module.get_rng_state()
    sdpa(*tensors)
    assert torch.equal(module.get_rng_state(), state)
    first, second = sdpa(*tensors, dropout_p=0.5), sdpa(*tensors, dropout_p=0.5)
    module.set_rng_state(state)
    assert torch.equal(sdpa(*tensors, dropout_p=0.5), first)
    assert not torch.equal(second, first)


def test_checkpointing_replays_the_mask(make):
    tensors, results = make.qkv(2, 2, 200, 200, 64, FP32), []
    for attend in (sdpa, partial(checkpoint, sdpa, use_reentrant=False)):
        torch.manual_seed(3)
        results.append(differentiate(attend, tensors, "qkv", lambda outputs: [outputs[0].detach()], dropout_p=0.3))
    for name, direct in results[0].items():
        assert_close(results[1][name], direct.double(), name)


@pytest.mark.gpu
def test_counter_does_not_wrap_after_2_to_the_32_scores(make):
    q, k, v = (t.repeat(1, 2, 1, 1) for t in make.qkv(1, 1, 65536, 65536, 8, FP16))
    out = sdpa(q, k, v, dropout_p=0.5)
    assert not (out[0, 0] == out[0, 1]).all(-1).any(), "two heads drew the same mask for a row"


def test_a_float32_row_that_loses_its_dominant_key_keeps_its_own_precision(make):
    q, k, v = make.qkv(2, 2, 300, 300, 32, FP32)
    bias = torch.zeros(1, 304, device=make.device).index_fill(1, torch.tensor([0], device=make.device), 25)[:, :300]
    keep = dropout_factors((2, 2, 300, 300), 0.5, make.device, seed=1)
    exact = textbook(q.double(), k.double(), v.double(), bias.double(), keep=keep)
    torch.manual_seed(1)
    errors = (sdpa(q, k, v, bias, 0.5) - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert exact.norm(dim=-1).min() < 1e-9
    assert errors.max() < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("length", [32, 300])
@pytest.mark.parametrize("dropout_p", [0.3, 5e-6], ids=["usual", "too-small-to-drop"])
def test_an_offset_that_is_not_ours_gives_nan_gradients(make, length, dropout_p):
    """In a CUDA graph the host cannot see whose forward pass left it."""
    tensors = make.qkv(1, 2, length, length, 64, torch.float16)
    out, logsumexp, seed, offset = torch.ops.sdpa_memeff.attention(*tensors, dropout_p=dropout_p)

    def grad_value(offset):
        saved = out, logsumexp, seed, offset
        needed = [False, False, True, False]
        return torch.ops.sdpa_memeff.attention_backward(out, None, *saved, needed, *tensors, dropout_p=dropout_p)[2]

    assert grad_value(offset).isfinite().all()
    assert grad_value(offset & (2**62 - 1)).isnan().all()
