"""Inside batch_invariant(), a row has the same bits however it is reached."""

from functools import partial

import pytest
import torch

from sdpa_memeff import batch_invariant
from support import BF16, FP32, attend, check, each_dtype, sdpa, textbook

LENGTH, PLACE = 700, 530  # The row at this place is the one that is decoded.
CAUSAL = {"after": 0, "bottom_right": True}


@pytest.fixture(autouse=True)
def invariant():
    with batch_invariant():
        yield


def other_ways(make, q, k, v, **score):
    """By name: results, and the samples and rows of the whole causal call that they must equal."""
    run = partial(attend, with_lse=True, **score)
    every, seen, row = slice(None), PLACE + 1, slice(PLACE, PLACE + 1)
    yield "alone", run(q[1:2], k[1:2], v[1:2], **CAUSAL), slice(1, 2), every
    for name, rows in {"a prefix": slice(0, 301), "a chunk": slice(277, 600), "decoding": row}.items():
        yield name, run(q[:, :, rows], k[:, :, : rows.stop], v[:, :, : rows.stop], **CAUSAL), every, rows

    *caches, table = make.pages(k, v, [seen] * 3, 48)
    yield "paged decoding", run(q[:, :, row], *caches, **table), every, row
    yield "a paged chunk", run(q[:, :, 400:seen], *caches, **table, **CAUSAL), every, slice(400, seen)

    packed = (torch.cat([t[2:, :, :37], t[:1, :, :seen], t[1:2]], 2) for t in (q, k, v))
    starts = make.int32([0, 37, 37 + seen, 37 + seen + LENGTH])
    results = run(*packed, query_starts=starts, key_starts=starts, **CAUSAL)
    yield "packed", [result[:, :, 37 : 37 + seen] for result in results], slice(0, 1), slice(0, seen)

    if "alibi_slopes" in score:  # Their diagonal ends at the last key, hidden or not.
        return
    filled = torch.arange(LENGTH, device=make.device)[None] < seen
    yield "a bool mask", run(q[:, :, row], k, v, mask=filled), every, row
    yield "a range", run(q[:, :, row], k, v, key_ranges=make.int32([0, seen])), every, row
    for hidden in (-torch.inf, torch.finfo(q.dtype).min):
        yield f"a bias of {hidden}", run(q[:, :, row], k, v, bias=make.additive(filled, q.dtype, hidden)), every, row
    padded = run(q, k, v, bias=make.additive(filled, q.dtype), **CAUSAL)
    yield "right padding", [result[:, :, :seen] for result in padded], every, slice(0, seen)


def assert_invariant(make, dtype, head_dim, **score):
    q, k, v = make.qkv(3, 4, LENGTH, LENGTH, head_dim, dtype, key_heads=2)
    whole = attend(q * 3, k, v, with_lse=True, **CAUSAL, **score)
    different = [
        name
        for name, results, samples, rows in other_ways(make, q * 3, k, v, **score)
        if not all(torch.equal(got, want[samples, :, rows]) for got, want in zip(results, whole, strict=True))
    ]
    assert different == []


@each_dtype
@pytest.mark.parametrize("head_dim", [40, 128])
def test_a_row_has_the_same_bits_every_way(make, dtype, head_dim):
    assert_invariant(make, dtype, head_dim)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("with_slopes", [False, True])
def test_also_under_score_functions(make, dtype, with_slopes):
    slopes = {"alibi_slopes": make.slopes(4)} if with_slopes else {}
    assert_invariant(make, dtype, 64, softcap=8.0, sinks=make.sinks(4), **slopes)


@each_dtype
def test_a_trainer_gets_the_bits_of_a_sampler_that_has_a_window(make, dtype):
    q, k, v = make.qkv(2, 4, LENGTH, LENGTH, 64, dtype, key_heads=1)
    with torch.inference_mode():
        decoded = attend(q[:, :, -1:], k, v, before=200, **CAUSAL)
    repeated = (t.repeat(1, 4, 1, 1) for t in (k, v))
    assert torch.equal(attend(q.requires_grad_(), *repeated, before=200, **CAUSAL)[:, :, -1:], decoded)


@each_dtype
@pytest.mark.parametrize(("queries", "head_dim"), [(1, 128), (270, 64), (70, 300)], ids=str)
def test_results_and_gradients_are_right(make, dtype, queries, head_dim):
    tensors = *make.qkv(2, 4, queries, 530, head_dim, dtype, key_heads=2), make.randn(4, queries, 530, dtype=dtype)
    check(*tensors, grads="qkvm", run=sdpa, reference=textbook, enable_gqa=True)
