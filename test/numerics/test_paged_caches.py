"""K and V in pages, read in place through a table."""

import itertools

import pytest
import torch

from sdpa_memeff import _ops
from support import FP32, assert_close, attend, band, dropout_factors, each_dtype, poisoned_memory, textbook

CAUSAL = {"after": 0, "bottom_right": True}


def assert_each_sequence(results, q, k, v, counts, reach, options_of=lambda _: {}):
    """The first two hold a tensor for each sequence. K and V are dense, and longer than the counts."""
    for i, count in enumerate(counts):
        visible = band(q[i].size(-2), count, k.device, **reach)
        tensors = (t.double() for t in (q[i], k[i, :, :count], v[i, :, :count]))
        if results[i].numel():
            assert_close(results[i], textbook(*tensors, visible, enable_gqa=True, **options_of(i)), f"sequence {i}")


@each_dtype
@pytest.mark.parametrize(("page_size", "queries"), [(1, 1), (16, 1), (7, 3), (256, 3), (48, 200), (1100, 1)], ids=str)
def test_any_page_size_with_nan_in_every_unused_slot(make, dtype, page_size, queries):
    q, k, v = make.qkv(4, 8, queries, 1100, 64, dtype, key_heads=2)
    counts = [3, 0, 1100, 513]
    *caches, table = make.pages(k, v, counts, page_size)
    with poisoned_memory(make.device):
        out = attend(q, *caches, **table, **CAUSAL)
    assert_each_sequence(out, q, k, v, counts, CAUSAL)


@pytest.mark.usefixtures("efficient")
@each_dtype
@pytest.mark.parametrize("bound", [{}, {"max_queries": 150, "unverified": True}], ids=["unknown", "given"])
def test_packed_queries_with_everything_else(make, dtype, bound):
    lengths, counts, window = [150, 1, 0, 20], [400, 700, 30, 20], {"before": 300, **CAUSAL}
    starts = [0, *itertools.accumulate(lengths)]
    _, k, v = make.qkv(4, 4, 1, 700, 64, dtype, key_heads=2)
    q, slopes, sinks = make.randn(4, starts[-1] + 5, 64, dtype=dtype), make.slopes(4, 4), make.sinks(4) - 2
    *caches, table = make.pages(k, v, counts, 16)
    keep = dropout_factors((4, 4, 150, 700), 0.25, make.device, seed=1)
    torch.manual_seed(1)
    score = {"softcap": 2.0, "alibi_slopes": slopes, "sinks": sinks}
    with poisoned_memory(make.device):
        out = attend(q, *caches, query_starts=make.int32(starts), dropout_p=0.25, **table, **window, **score, **bound)

    def options_of(i):
        return score | {"alibi_slopes": slopes[i], "keep": keep[i, :, : lengths[i], : counts[i]]}

    assert_each_sequence(out.split([*lengths, 5], 1), q.split([*lengths, 5], 1), k, v, counts, window, options_of)
    assert not out[:, -5:].any()


@pytest.mark.parametrize("head_dim", [20, 128, 256])
def test_sequences_may_share_pages_and_the_table_may_have_any_strides(make, head_dim):
    q, k, v = make.qkv(2, 2, 2, 300, head_dim)
    *caches, table = make.pages(k[:1], v[:1], [300], 32)
    entries = table["block_table"].repeat(2, 1).mT.contiguous().mT
    out = attend(q, *caches, block_table=entries, key_counts=make.int32([300, 70]))
    assert_each_sequence(out, q, k[[0, 0]], v[[0, 0]], [300, 70], {})


@pytest.mark.one_family
@pytest.mark.parametrize("heads_outside", [False, True])
def test_an_aligned_cache_is_not_copied(make, heads_outside):
    q, k, v = make.qkv(2, 4, 1, 64, 32, key_heads=2)
    *caches, table = make.pages(k, v, [64, 9], 16)
    caches = [cache.contiguous() if heads_outside else cache for cache in caches]
    explained = _ops.explain_attend(q, *caches, **table, enable_gqa=True)
    assert explained.copies == [] and explained.kernels


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 200])
def test_on_a_gpu_a_bad_entry_or_length_gives_nan_to_its_own_sequence(make, queries):
    q, k, v = make.qkv(5, 2, queries, 320, 64)
    *caches, table = make.pages(k, v, [320] * 5, 16)
    table["block_table"][1, 7], table["block_table"][2, 19] = -1, 2**31 - 1
    table["key_counts"][3], table["key_counts"][4] = 321, -1
    out = attend(q, *caches, **table)
    assert_each_sequence(out, q, k, v, [320], {})
    assert out[1:].isnan().any(-1).all()


@pytest.mark.one_family
def test_derivatives_are_refused(make):
    q, k, v = make.qkv(2, 2, 3, 32, 8, FP32)
    *caches, table = make.pages(k, v, [32, 9], 16)
    with pytest.raises(NotImplementedError, match="block_table"):
        torch.func.jvp(lambda q: attend(q, *caches, **table), (q,), (q,))
    out = attend(q.requires_grad_(), *caches, **table)
    with pytest.raises(RuntimeError, match="paged cache .* has no backward pass"):
        out.sum().backward()
