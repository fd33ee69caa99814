"""sdpa_memeff.flash_attn, and torch.nn.attention.varlen through PyTorch's registry."""

import functools
import inspect
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.attention import activate_flash_attention_impl, restore_flash_attention_impl, varlen

from sdpa_memeff import _ops, attention, batch_invariant, masks
from sdpa_memeff import flash_attn as fa
from support import BF16, FP32, assert_close, band, check, our_kernels, textbook

QUERY_OFFSETS, KEY_OFFSETS = [0, 70, 70, 71, 200], [0, 100, 105, 140, 260]
OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "softmax_scale": 0.1, "deterministic": True},
    "window": {"window_size": (40, 7), "softcap": 2.0},
    "causal_window": {"window_size": [40, 7], "causal": True},
    "left_only": {"window_size": (40, -1), "softcap": -1.0},
}


def swap(tensor):
    return tensor.transpose(-2, -3)


def meaning(q, k, v, causal=False, window_size=(-1, -1), softmax_scale=None, softcap=0, deterministic=False, **rest):
    """flash-attn's result for tensors of [..., length, heads, dim]."""
    before, after = (None if reach == -1 else reach for reach in window_size)
    visible = band(q.size(-3), k.size(-3), q.device, before=before, after=0 if causal else after, bottom_right=True)
    options = {"scale": softmax_scale, "enable_gqa": True, "softcap": softcap if softcap > 0 else None}
    result = textbook(swap(q), swap(k), swap(v), visible, **options, **rest)
    return (swap(result[0]), result[1]) if rest.get("with_lse") else swap(result)


def packed_meaning(q, k, v, query_offsets=QUERY_OFFSETS, key_offsets=KEY_OFFSETS, alibi_slopes=None, **options):
    parts = []
    for index, (rows, columns) in enumerate(zip(*map(itertools.pairwise, (query_offsets, key_offsets)))):
        slopes = None if alibi_slopes is None else alibi_slopes[index]
        if rows[1] > rows[0]:
            parts.append(
                meaning(q[slice(*rows)], k[slice(*columns)], v[slice(*columns)], alibi_slopes=slopes, **options)
            )
    return torch.cat(parts)


def tokens(make, *leading, queries, keys, dtype=FP32, key_heads=2):
    return [
        make.randn(*leading, n, h, 32, dtype=dtype) for n, h in ((queries, 4), (keys, key_heads), (keys, key_heads))
    ]


def compare(function, reference, inputs, **options):
    return check(*inputs, run=lambda *x: function(*x[:3], **options), reference=lambda *x: reference(*x[:3], **options))


@pytest.mark.parametrize("name", OPTIONS)
def test_a_batch(make, name):
    inputs = tokens(make, 2, queries=90, keys=200, dtype=BF16)
    out = compare(fa.flash_attn_func, meaning, inputs, alibi_slopes=make.slopes(2, 4), **OPTIONS[name])["out"]
    assert out.is_contiguous()


@pytest.mark.parametrize("name", OPTIONS)
def test_packed_sequences(make, name):
    offsets = {"cu_seqlens_q": make.int32(QUERY_OFFSETS), "cu_seqlens_k": make.int32(KEY_OFFSETS)}
    function = functools.partial(fa.flash_attn_varlen_func, **offsets, max_seqlen_q=129, max_seqlen_k=make.int32(120))
    inputs = tokens(make, queries=200, keys=260)
    out = compare(function, packed_meaning, inputs, alibi_slopes=make.slopes(4, 4), **OPTIONS[name])["out"]
    assert out.is_contiguous()


@pytest.mark.one_family
def test_the_packed_forms_take_the_same_arguments_in_the_same_order(make):
    qkv, offsets = make.randn(1, 50, 3, 4, 32, dtype=FP32), make.int32([0, 50])
    rest = 0.0, 0.3, True, (9, 0), 2.0, make.slopes(4), False, True
    options = {"causal": True, "window_size": (9, 0), "softmax_scale": 0.3, "softcap": 2.0, "alibi_slopes": rest[5]}
    want, logsumexp = meaning(*qkv.double().unbind(2), **options, with_lse=True)
    for index, results in (
        (slice(None), fa.flash_attn_func(*qkv.unbind(2), *rest)),
        (slice(None), fa.flash_attn_qkvpacked_func(qkv, *rest)),
        (slice(None), fa.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *rest)),
        (0, fa.flash_attn_varlen_func(*qkv[0].unbind(1), offsets, offsets, 50, 50, *rest)),
        (0, fa.flash_attn_varlen_qkvpacked_func(qkv[0], offsets, 50, *rest)),
        (0, fa.flash_attn_varlen_kvpacked_func(qkv[0, :, 0], qkv[0, :, 1:], offsets, offsets, 50, 50, *rest)),
    ):
        assert_close(results[0], want[index])
        assert_close(results[1], logsumexp[index])
        assert results[2].numel() == 0


@pytest.mark.one_family
def test_dropout_follows_the_seed(make):
    def attend(seed):
        torch.manual_seed(seed)
        return fa.flash_attn_func(*inputs, 0.5)

    inputs = tokens(make, 1, queries=20, keys=20)
    assert torch.equal(attend(1), attend(1)) and not torch.equal(attend(1), attend(2))


@pytest.mark.gpu
@pytest.mark.one_family
def test_deterministic_gradients_repeat(make):
    inputs = [make.randn(2, 4096, 8, 64).requires_grad_() for _ in "qkv"]
    grad = torch.randn_like(inputs[0])
    first, *later = (torch.autograd.grad(fa.flash_attn_func(*inputs, deterministic=True), inputs, grad) for _ in "abcd")
    assert all(torch.equal(a, b) for gradients in later for a, b in zip(first, gradients))


# --- Caches

LENGTHS = [3, 64, 150]


def cache_of(make, form, k, v, lengths):
    """K, V and the arguments that find each sample's keys in them."""
    if form == "paged":
        k, v, paging = make.pages(swap(k), swap(v), lengths, page_size=16)
        return swap(k), swap(v), {"block_table": paging["block_table"]}
    spare = torch.full_like(k[:1], torch.nan)
    if form == "indexed":
        return torch.cat([spare, k.flip(0)]), torch.cat([spare, v.flip(0)]), {"cache_batch_idx": make.int32([3, 2, 1])}
    return torch.cat([k, spare]), torch.cat([v, spare]), {}


def cached_meaning(q, k, v, lengths, **options):
    samples = [meaning(*(t.double() for t in (q[i], k[i, :n], v[i, :n])), **options) for i, n in enumerate(lengths)]
    return [torch.stack(column) for column in zip(*samples)] if options.get("with_lse") else torch.stack(samples)


@pytest.mark.parametrize("form", ["plain", "indexed", "paged"])
@pytest.mark.parametrize("added", [1, 3])
def test_appending_to_a_cache_and_then_reading_it(make, form, added):
    q, k, v = tokens(make, 3, queries=added, keys=160, dtype=BF16)
    ends = [length + added for length in LENGTHS]
    new = [torch.stack([t[i, n : n + added] for i, n in enumerate(LENGTHS)]) for t in (k, v)]
    is_new = torch.arange(160, device=make.device)[:, None, None] >= make.int32(LENGTHS)[:, None, None, None]
    *caches, where = cache_of(make, form, k.masked_fill(is_new, torch.nan), v.masked_fill(is_new, torch.nan), ends)
    finite, options = caches[0].isfinite().sum(), {"causal": True, "window_size": (99, 0), "softcap": 3.0}
    options["alibi_slopes"] = make.slopes(4)
    want, logsumexp = cached_meaning(q, k, v, ends, **options, with_lse=True)

    lengths = make.int32(LENGTHS)
    with our_kernels():
        assert_close(fa.flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=lengths, **where, **options), want)
    assert caches[0].isfinite().sum() == finite + new[0].numel() and lengths.tolist() == LENGTHS
    again = fa.flash_attn_with_kvcache(
        q, *caches, cache_seqlens=lengths + added, **where, **options, return_softmax_lse=True
    )
    assert_close(again[0], want)
    assert_close(again[1], logsumexp, dtype=BF16)


@pytest.mark.one_family
@pytest.mark.parametrize("length", [None, 0, 17])
def test_one_length_for_all(make, length):
    q, k, v = tokens(make, 3, queries=2, keys=40)
    want = torch.zeros_like(q) if length == 0 else cached_meaning(q, k, v, [length or 40] * 3, causal=True)
    assert_close(fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=length, causal=True), want.double())


def test_prefill_from_pages(make):
    q, (_, k, v), offsets = make.randn(70, 4, 32), tokens(make, 3, queries=1, keys=160, dtype=BF16), [0, 2, 3, 70]
    key_offsets = [0, *itertools.accumulate(LENGTHS)]
    *caches, where = cache_of(make, "paged", k, v, LENGTHS)
    with our_kernels():
        out = fa.flash_attn_varlen_func(
            q, *caches, *map(make.int32, (offsets, key_offsets)), 67, 150, causal=True, **where
        )
    k, v = (torch.cat([t[i, :n] for i, n in enumerate(LENGTHS)]).double() for t in (k, v))
    assert_close(out, packed_meaning(q.double(), k, v, offsets, key_offsets, causal=True))


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_invariant_bits_outlast_packing_and_paging(make, dtype):
    q, k, v = tokens(make, queries=400, keys=400, dtype=dtype)
    offsets, own = make.int32([0, 37, 337, 400]), [t[None, 37:337] for t in (q, k, v)]
    *caches, where = cache_of(make, "paged", own[1], own[2], [300])
    with batch_invariant():
        alone = fa.flash_attn_func(*own, causal=True)[0]
        packed = fa.flash_attn_varlen_func(q, k, v, offsets, offsets, 300, 300, causal=True)
        masked = swap(attention(*map(swap, (q, k, v)), mask=masks.from_offsets(offsets, causal=True)))
        step = fa.flash_attn_with_kvcache(own[0][:, -1:], *caches, cache_seqlens=300, **where)
    assert torch.equal(packed[37:337], alone) and torch.equal(masked, packed) and torch.equal(step[0], alone[-1:])


def decoding_step(q, k_cache, v_cache, k, v, lengths, table):
    return fa.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=lengths, block_table=table)


def decoding_inputs(make):
    caches = [make.randn(6, 8, 2, 32, dtype=FP32).contiguous() for _ in "kv"]
    q, k, v = tokens(make, 2, queries=1, keys=1)
    return q, *caches, k, v, make.int32([8, 3]), make.int32([[4, 1], [2, -1]])


@pytest.mark.one_family
def test_a_decoding_step_compiles_whole(make):
    torch.compiler.reset()
    inputs = decoding_inputs(make)
    copies = [tensor.clone() for tensor in inputs]
    compiled = torch.compile(decoding_step, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close([compiled(*inputs), *inputs], [decoding_step(*copies), *copies])


@pytest.mark.one_family
def test_a_decoding_step_maps_over_caches(make):
    samples = [decoding_inputs(make) for _ in range(2)]
    stacked = [torch.stack(column) for column in zip(*samples)]
    out = torch.vmap(decoding_step)(*stacked)
    for index, inputs in enumerate(samples):
        torch.testing.assert_close([t[index] for t in (out, *stacked)], [decoding_step(*inputs), *inputs])


@pytest.mark.gpu
def test_a_gpu_asserts_where_an_append_has_no_page():
    script = """
import torch
from sdpa_memeff.flash_attn import flash_attn_with_kvcache
q, cache, zero = torch.ones(1, 1, 2, 8).cuda(), torch.zeros(6, 8, 2, 8).cuda(), torch.zeros(1).int().cuda()
flash_attn_with_kvcache(q, cache, cache, q, q, cache_seqlens=zero, block_table=zero[None] - 1)
torch.cuda.synchronize()
"""
    environment = os.environ | {"PYTHONPATH": str(Path(fa.__file__).parents[1])}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert process.returncode != 0 and "device-side assert" in process.stderr


@pytest.mark.gpu
@pytest.mark.one_family
def test_a_captured_decoding_step_follows_its_lengths(make):
    inputs = decoding_inputs(make)
    decoding_step(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = decoding_step(*inputs)
    inputs[5].add_(2)
    copies = [tensor.clone() for tensor in inputs]
    graph.replay()
    torch.testing.assert_close([out, *inputs], [decoding_step(*copies), *copies])


@pytest.mark.parametrize(
    ("length", "entry", "message"),
    [(16, 0, "no room"), (-1, 0, "no room"), (8, -1, "outside the cache"), (8, 6, "outside the cache")],
)
def test_a_place_outside_the_cache_is_an_error_before_any_write(length, entry, message):
    q, cache = torch.ones(2, 1, 2, 8), torch.zeros(6, 8, 2, 8)
    with pytest.raises(RuntimeError, match=message):
        decoding_step(q, cache, cache, q, q, torch.tensor([0, length]).int(), torch.tensor([[1, 2], [3, entry]]).int())
    assert not cache.any()


X, TWO = torch.zeros(2, 6, 4, 8), torch.tensor([1, 0], dtype=torch.int32)
with_cache = functools.partial(fa.flash_attn_with_kvcache, X, X, X)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        *((functools.partial(with_cache, **{n: X}), NotImplementedError, n) for n in ("rotary_cos", "rotary_sin")),
        (lambda: with_cache(cache_leftpad=TWO), NotImplementedError, "cache_leftpad"),
        (lambda: with_cache(num_splits=1), NotImplementedError, "num_splits"),
        (lambda: with_cache(k=X, cache_seqlens=0), ValueError, "pass all of k, v and cache_seqlens"),
        (lambda: with_cache(k=X, v=X), ValueError, "pass all of k, v and cache_seqlens"),
        (lambda: with_cache(k=X[:1], v=X[:1], cache_seqlens=0), ValueError, r"k must be torch.float32 \[2, 6, 4, 8\]"),
        (lambda: with_cache(k=X, v=X.half(), cache_seqlens=0), ValueError, "v must be torch.float32"),
        (lambda: with_cache(cache_seqlens=7), ValueError, "room for 6 keys"),
        (lambda: with_cache(cache_seqlens=TWO.long()), ValueError, r"cache_seqlens must be int32 \[2\]"),
        (lambda: with_cache(block_table=TWO), ValueError, r"block_table must be int32 \[2, pages\]"),
        (lambda: with_cache(block_table=TWO[:, None], cache_batch_idx=TWO), ValueError, "cache_batch_idx cannot go"),
        (lambda: fa.flash_attn_with_kvcache(X, X[:1], X[:1]), ValueError, "the cache has only 1"),
        (lambda: fa.flash_attn_func(X, X, X, 0.1, return_attn_probs=True), NotImplementedError, "return_attn_probs"),
        (lambda: fa.flash_attn_func(X, X[:1], X[:1]), ValueError, "one batch size"),
        (lambda: fa.flash_attn_func(X, X, X, window_size=(3,)), ValueError, "window_size must be"),
        (lambda: fa.flash_attn_func(X[0], X, X), ValueError, r"q must be \[batch, length, heads, dim\]"),
        (lambda: fa.flash_attn_varlen_func(X, X, X, TWO, TWO, 1, 1), ValueError, r"q must be \[tokens, heads, dim\]"),
        (lambda: fa.flash_attn_qkvpacked_func(X[None]), ValueError, r"qkv must be \[batch, length, 3, heads, dim\]"),
    ],
)
def test_bad_input_names_its_cause(action, error, message):
    with pytest.raises(error, match=message):
        action()


# --- PyTorch's varlen_attn

TAKES_PAGES = "block_table" in inspect.signature(varlen.varlen_attn).parameters


@pytest.fixture
def activated():
    activate_flash_attention_impl("sdpa_memeff")
    yield
    restore_flash_attention_impl()


@pytest.mark.parametrize("window_size", [(-1, -1), (-1, 0), (40, 7)])
def test_varlen_attn(make, activated, window_size):
    def attend(q, k, v, softmax_scale, **options):
        offsets = map(make.int32, (QUERY_OFFSETS, KEY_OFFSETS))
        return varlen.varlen_attn(q, k, v, *offsets, 129, 120, scale=softmax_scale, **options)

    inputs = tokens(make, queries=200, keys=260, dtype=BF16, key_heads=4)
    compare(attend, packed_meaning, inputs, window_size=window_size, softmax_scale=0.1)


@pytest.mark.one_family
def test_varlen_attn_gives_what_its_fake_kernel_promises(make, activated):
    q, offsets = swap(make.randn(4, 50, 32).contiguous()), make.int32([0, 20, 50])
    arguments = q, q, q, offsets, offsets, 30, 30
    out, logsumexp, state = torch.ops.torch_attn._varlen_attn(*arguments)
    assert_close(logsumexp[:, :20], meaning(*[q[:20].double()] * 3, with_lse=True)[1], dtype=BF16)
    torch.library.opcheck(torch.ops.torch_attn._varlen_attn, arguments, test_utils="test_faketensor")
    gradients = torch.ops.torch_attn._varlen_attn_backward(out, q, q, q, out, logsumexp, *arguments[3:], False, state)
    assert {tensor.stride() for tensor in (out, *gradients)} == {q.stride()}


@pytest.mark.one_family
@pytest.mark.skipif(not TAKES_PAGES, reason="this torch's varlen_attn takes no pages")
def test_varlen_attn_reads_pages_and_fills_a_given_output(make, activated):
    q, k, v = tokens(make, 3, queries=2, keys=160)
    *caches, where = cache_of(make, "paged", k, v, LENGTHS)
    arguments = q.flatten(0, 1), *caches, make.int32([0, 2, 4, 6]), None, 2, 150
    options = {"seqused_k": make.int32(LENGTHS), "window_size": (-1, 0), "enable_gqa": True, **where}
    want, out = cached_meaning(q, k, v, LENGTHS, causal=True).flatten(0, 1), torch.empty_like(arguments[0])
    assert_close(varlen.varlen_attn(*arguments, **options), want)
    varlen.varlen_attn_out(out, *arguments, **options)
    assert_close(out, want)
    with pytest.raises(NotImplementedError, match="num_splits"):
        varlen.varlen_attn(*arguments, **options, num_splits=1)


def test_varlen_attn_is_pytorchs_again_after_a_restore():
    activate_flash_attention_impl("sdpa_memeff")
    restore_flash_attention_impl()
    before = _ops.launches()
    with pytest.raises(NotImplementedError, match="_flash_attention_forward"):  # It has no kernel for the CPU.
        varlen.varlen_attn(X[0], X[0], X[0], TWO.flip(0), TWO.flip(0), 1, 1)
    assert _ops.launches() == before
