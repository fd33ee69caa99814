"""Bad input is refused by name before any launch, and empty input is not bad."""

import textwrap
from functools import partial

import pytest
import torch
from expecttest import assert_expected_inline

from sdpa_memeff import _ops
from support import FP32, attend, check, sdpa

pytestmark = [pytest.mark.usefixtures("efficient"), pytest.mark.one_family]
aten, attention = torch.ops.aten, torch.ops.sdpa_memeff.attention


def refusals(*steps):
    before, messages = _ops.launches(), []
    for step in steps:
        with pytest.raises(RuntimeError) as caught:
            step()
        messages.append(str(caught.value).splitlines()[0].removeprefix("sdpa_memeff: "))
    assert _ops.launches() == before
    return "\n".join(textwrap.fill(message, 110, subsequent_indent="    ") for message in messages)


def test_bad_calls_of_sdpa(make):
    q, k, v = make.qkv(2, 4, 30, 50, 32)
    messages = refusals(
        lambda: sdpa(q[0, 0, 0], k, v),
        lambda: sdpa(q, k.float(), v),
        lambda: sdpa(q, k[..., :16], v),
        lambda: sdpa(q, k, v[:, :, :40]),
        lambda: sdpa(q, k[:, :2], v[:, :2]),
        lambda: sdpa(q, k, v[:, :3], enable_gqa=True),
        lambda: sdpa(q, k.repeat(2, 1, 1, 1), v),
        lambda: sdpa(q, k, v, make.coin(30, 49)),
        lambda: sdpa(q, k, v, make.coin(1, 2, 4, 30, 50)),
        lambda: sdpa(q, k, v, make.coin(30, 50).int()),
        lambda: sdpa(q, k, v, dropout_p=1.5),
        lambda: sdpa(q, k, v, dropout_p=-0.1),
        lambda: sdpa(q, k, v, dropout_p=torch.nan),
    )
    assert_expected_inline(
        messages,
        """\
expected query to have at least 2 dimensions, but its shape is [32]
expected key to have query's dtype, BFloat16, but it has Float
expected key to have query's head dim, 32, but its shape is [2, 4, 50, 16]
expected value to have key's length, 50, but its shape is [2, 4, 40, 32]
expected key's leading dimensions to broadcast with [2, 4], but its shape is [2, 2, 50, 32]. For grouped
    heads, pass enable_gqa=True
for grouped heads, expected value's number of heads to divide query's, but their shapes are [2, 3, 50, 32] and
    [2, 4, 30, 32]
expected key's leading dimensions to broadcast with [2, 4], but its shape is [4, 4, 50, 32]
expected attn_mask to broadcast to the scores' shape, [2, 4, 30, 50], but its shape is [30, 49]
expected attn_mask to broadcast to the scores' shape, [2, 4, 30, 50], but its shape is [1, 2, 4, 30, 50]
expected attn_mask to be bool, float32 or of query's dtype, BFloat16, but it is Int
expected dropout_p between 0 and 1, but it is 1.5
expected dropout_p between 0 and 1, but it is -0.1
expected dropout_p between 0 and 1, but it is nan""",
    )
    check(q, k, v)


def test_mixed_devices(make, device):
    q, k, v = make.qkv(1, 1, 4, 4, 8)
    other = "cpu" if device == "cuda" else "meta"
    messages = refusals(lambda: sdpa(q, k, v.to(other)), lambda: sdpa(q, k, v, make.coin(4, 4).to(other)))
    assert messages.splitlines() == [
        f"expected {name} on query's device, {q.device}, but it is on {other}" for name in ("value", "attn_mask")
    ]


def test_sizes_past_the_limits_are_refused_before_anything_is_allocated(make):
    token = make.randn(1, 1, 1, 8)
    long, many = token.expand(1, 1, 2**29 + 1, 8), token.expand(2**16, 2**15, 1, 8)
    assert_expected_inline(
        refusals(lambda: sdpa(token, long, long), lambda: sdpa(many, many, many)),
        """\
sequence lengths are limited to 536870912, but one is 536870913
batch times heads is limited to 2147483647, but it is 65536 x 32768""",
    )


def test_bad_calls_of_the_ops(make, device):
    q, k, v = make.qkv(1, 4, 10, 10, 8)
    starts = torch.tensor([0, 4, 10], dtype=torch.int32, device=device)
    out, logsumexp, seed, offset = attention(q, k, v)

    def low_level(mask_type, **options):
        return aten._efficient_attention_forward(q, k, v, *[None] * 5, 0.0, mask_type, **options)

    def backward(grad=out, logsumexp=logsumexp, seed=seed, **options):
        return _ops.ops.attention_backward(grad, None, out, logsumexp, seed, offset, [True] * 4, q, k, v, **options)

    messages = refusals(
        lambda: attention(q[0], k[0], v[0]),
        lambda: attention(q.double(), k.double(), v.double()),
        lambda: attention(q, k[:, :3], v[:, :3]),
        lambda: attention(q, k, v, mask=make.randn(10, 10)),
        lambda: attention(q, k, v, bias=make.randn(10, 10).half()),
        lambda: attention(q, k, v, before=-1),
        lambda: attention(q, k, v, query_starts=starts),
        lambda: attention(q, k, v, query_starts=starts.long(), key_starts=starts),
        lambda: attention(q, k, v, query_starts=starts, key_starts=starts[:2]),
        lambda: low_level(3),
        lambda: low_level(0, window_size=4),
        lambda: backward(grad=out[:, :2]),
        lambda: backward(logsumexp=logsumexp[..., :4]),
        lambda: backward(seed=seed.float(), dropout_p=0.5),
    )
    assert_expected_inline(
        messages.replace(str(q.device), "DEVICE"),
        """\
expected query, key and value to have 4 dimensions, but their shapes are [4, 10, 8], [4, 10, 8] and [4, 10, 8]
expected query to be float32, float16 or bfloat16, but it is Double
expected key and value to have one number of heads that divides query's, 4, but they have 3 and 3
expected mask to be bool, but it is BFloat16
expected bias to be float32 or of query's dtype, BFloat16, but it is Half
expected before to be at least 0, but it is -1
packed sequences need both the query offsets (cu_seqlens_q) and the key offsets (cu_seqlens_k)
expected the query offsets (cu_seqlens_q) to be an int32 tensor of shape [3], but it is Long of shape [3]
expected the key offsets (cu_seqlens_k) to be an int32 tensor of shape [3], but it is Int of shape [2]
expected custom_mask_type to be 0 (none), 1 (causal from the top left) or 2 (causal from the bottom right),
    but it is 3
window_size needs a causal custom_mask_type, 1 or 2
expected grad_out to have shape [1, 4, 10, 8] and be on DEVICE
expected logsumexp to have shape [1, 4, 10] and be on DEVICE
with dropout, expected the seed and the offset that the forward pass returned""",
    )


def test_bad_score_functions_ranges_and_bits(make):
    q, k, v = make.qkv(2, 4, 10, 12, 8)
    ranges, starts = make.ranges(2, queries=10, keys=12), make.int32([0, 4, 10])
    run, packed = partial(attend, q, k, v), partial(attend, q, k, v, query_starts=starts, key_starts=starts)
    messages = refusals(
        *(partial(run, softcap=cap) for cap in (0.0, -1.0, torch.inf, torch.nan)),
        lambda: run(alibi_slopes=make.slopes(2)),
        lambda: run(alibi_slopes=make.slopes(4).requires_grad_()),
        lambda: run(sinks=make.int32([1, 2, 3, 4])),
        lambda: run(key_ranges=ranges.long()),
        lambda: run(key_ranges=ranges.expand(2, 4, 10, 2)),
        lambda: run(mask=_ops.ops.pack_mask(make.coin(10, 200))),
        lambda: packed(key_ranges=ranges),
        lambda: packed(bias=make.randn(10, 12)),
        lambda: packed(sinks=make.sinks(2, 4)),
    )
    assert_expected_inline(
        messages,
        """\
expected softcap to be finite and positive, from 1e-30 to 1e+30, but it is 0
expected softcap to be finite and positive, from 1e-30 to 1e+30, but it is -1
expected softcap to be finite and positive, from 1e-30 to 1e+30, but it is inf
expected softcap to be finite and positive, from 1e-30 to 1e+30, but it is nan
expected alibi_slopes to hold a floating-point number for each head, and broadcast to [2, 4], but they are
    Float of shape [2]
alibi_slopes get no derivative. Detach them, or learn them through a bias
expected sinks to hold a floating-point number for each head, and broadcast to [2, 4], but they are Int of
    shape [4]
expected key_ranges to be int32 pairs that broadcast to [2, 1, 10, 2], but they are Long of shape [2, 1, 10,
    2]
expected key_ranges to be int32 pairs that broadcast to [2, 1, 10, 2], but they are Int of shape [2, 4, 10, 2]
expected mask to be bool, or the bits of 12 keys, but its shape is [10, 8]
key_ranges cannot go with packed sequences
a bias cannot go with packed sequences
expected sinks to hold a floating-point number for each head, and broadcast to [4], but they are Float of
    shape [2, 4]""",
    )


def test_bad_pages():
    q, cache = torch.ones(2, 2, 1, 8), torch.ones(5, 2, 4, 8)

    def paged(table=((0, 1), (2, 9)), counts=(8, 4), key=cache, dtype=torch.int32, **others):
        table, counts = (n and torch.tensor(n, dtype=dtype) for n in (table, counts))
        return attend(q, key, cache, block_table=table, key_counts=counts, **others)

    messages = refusals(
        lambda: paged(counts=None),
        lambda: paged(dtype=torch.int64),
        lambda: paged(table=((0, 1),)),
        lambda: paged(table=((), ())),
        lambda: paged(key=cache[:4]),
        lambda: paged(mask=torch.tensor(True)),
        lambda: paged(counts=(9, 4)),
        lambda: paged(counts=(8, -1)),
        lambda: paged(counts=(8, 5)),
    )
    assert_expected_inline(
        messages,
        """\
a block_table needs the key counts (seqlen_k), and no key offsets
expected block_table to be an int32 tensor of shape [2, pages], but it is Long of shape [2, 2]
expected block_table to be an int32 tensor of shape [2, pages], but it is Int of shape [1, 2]
expected room for a key, but the cache has shape [5, 2, 4, 8] and block_table [2, 0]
expected value to have key's 4 pages, but it has 5
a block_table cannot go with a mask, a bias or key_ranges
expected the key counts (seqlen_k) between 0 and the 8 keys that a sequence has room for, but sequence 0 has 9
expected the key counts (seqlen_k) between 0 and the 8 keys that a sequence has room for, but sequence 1 has
    -1
expected block_table to name one of the cache's 5 pages, but entry [1, 1] is 9""",
    )
    assert paged().eq(1).all()


def with_storage(tensor, share):
    """A copy whose storage has then been cut to this share of its size."""
    copy = tensor.clone(memory_format=torch.contiguous_format)
    copy.untyped_storage().resize_(int(copy.nbytes * share))
    return copy


def calls_of_every_op(make):
    """Each op with valid arguments, among which is every tensor that it can take."""
    q, k, v = make.qkv(1, 2, 10, 10, 8)
    mask, bias = make.coin(10, 10), make.randn(10, 10).contiguous()
    starts, counts = (torch.tensor(n, dtype=torch.int32, device=make.device) for n in ([0, 4, 10], [4, 6]))
    call = q, k, v, mask, bias, starts, starts, counts, 10, 10, None, None, False, 0.5
    out, logsumexp, seed, offset = attention(*call)
    yield attention, call
    yield _ops.ops.attention_backward, (out, logsumexp, out, logsumexp, seed, offset, [True] * 4, *call)
    absent, per_head = [None] * 9, (make.slopes(2), make.sinks(2))
    yield attention, (q, k, v, *absent, False, 0.0, None, False, make.ranges(queries=10, keys=10), 1.0, *per_head)
    yield (lambda *t: attention(q, k, v, key_counts=t[0], block_table=t[1])), (make.int32([9]), make.int32([[0]]))
    yield sdpa, (q, k, v, bias)
    yield sdpa, (q[None], k, v, mask)

    top_level = aten._scaled_dot_product_efficient_attention
    results = top_level(q, k, v, bias, True, 0.5)
    yield top_level, (q, k, v, bias, True, 0.5)
    yield aten._scaled_dot_product_efficient_attention_backward, (out, q, k, v, bias, *results, 0.5, [True] * 4)

    call = *(t.transpose(1, 2) for t in (q, k, v)), bias, starts, starts, 10, 10
    out, logsumexp, seed, offset, *_ = aten._efficient_attention_forward(*call, 0.5, 0, True)
    yield aten._efficient_attention_forward, (*call, 0.5, 0, True)
    yield aten._efficient_attention_backward, (out, *call[:4], out, *call[4:], logsumexp, 0.5, seed, offset, 0, True)


def with_each_tensor_changed(op, arguments, change):
    places = [place for place, argument in enumerate(arguments) if isinstance(argument, torch.Tensor)]
    return [partial(op, *arguments[:place], change(arguments[place]), *arguments[place + 1 :]) for place in places]


@pytest.mark.parametrize("share", [0, 0.9])
def test_every_op_refuses_a_tensor_whose_storage_is_too_small(make, share):
    for op, arguments in calls_of_every_op(make):
        for step in with_each_tensor_changed(op, arguments, partial(with_storage, share=share)):
            assert "storage" in refusals(step)
        op(*arguments)


def test_a_freed_tensor_is_refused_before_it_is_copied(make, device):
    q, k, v = make.qkv(1, 2, 10, 10, 8, FP32)
    with torch.autocast(device):
        cast = refusals(lambda: attention(q, with_storage(k, 0), v))
    aligned = refusals(lambda: _ops.ops.align_bias(with_storage(make.randn(10, 10), 0)))
    assert cast == "expected key to have 640 bytes of storage, but it has 0. Has it been freed or resized?"
    assert aligned == "expected bias to have 200 bytes of storage, but it has 0. Has it been freed or resized?"


def test_pytorchs_ops_refuse_a_meta_tensor_beside_real_ones(make):
    for op, arguments in calls_of_every_op(make):
        if str(op).startswith("aten."):
            for step in with_each_tensor_changed(op, arguments, lambda tensor: tensor.to("meta")):
                assert "meta" in refusals(step)


def test_offsets_on_the_cpu_are_checked():
    q = torch.ones(1, 10, 2, 8, requires_grad=True)

    def packed(query_starts=(0, 4, 10), key_starts=(0, 4, 10), counts=None, max_queries=10):
        *starts, counts = (n and torch.tensor(n, dtype=torch.int32) for n in (query_starts, key_starts, counts))
        return aten._efficient_attention_forward(q, q, q, None, *starts, max_queries, 10, 0.0, 0, seqlen_k=counts)[0]

    shared_prefix = packed(key_starts=(0, 0, 10), counts=(4, 10)).sum()
    messages = refusals(
        lambda: packed(query_starts=(0, 7, 4)),
        lambda: packed(query_starts=(-1, 4, 10)),
        lambda: packed(key_starts=(0, 4, 11)),
        lambda: packed(counts=(4, 7)),
        lambda: packed(counts=(-1, 6)),
        lambda: packed(max_queries=5),
        shared_prefix.backward,
    )
    assert_expected_inline(
        messages,
        """\
expected the query offsets (cu_seqlens_q) to rise within the 10 rows, but sequence 1 runs from 7 to 4
expected the query offsets (cu_seqlens_q) to rise within the 10 rows, but sequence 0 runs from -1 to 4
expected the key offsets (cu_seqlens_k) to rise within the 10 rows, but sequence 1 runs from 4 to 11
expected the key offsets plus counts (seqlen_k) to rise within the 10 rows, but sequence 1 runs from 4 to 11
expected the key offsets plus counts (seqlen_k) to rise within the 10 rows, but sequence 0 runs from 0 to -1
expected the longest query length (max_seqlen_q) to be at least 6, but it is 5
gradients need sequences that share no key, but the key counts (seqlen_k) give row 0 to two of them""",
    )


@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys", "head_dim", "value_dim"])
def test_empty_tensors_give_what_the_formula_gives(device, empty):
    sizes = {"batch": 2, "heads": 3, "queries": 5, "keys": 7, "head_dim": 8, "value_dim": 8, empty: 0}
    batch, heads, queries, keys, head_dim, value_dim = sizes.values()
    shapes = (queries, head_dim), (keys, head_dim), (keys, value_dim), (queries, keys)
    q, k, v, bias = leaves = [torch.randn(batch, heads, *shape, device=device).requires_grad_() for shape in shapes]
    results = [sdpa(*leaves), (q @ k.mT / 8**0.5 + bias).softmax(-1) @ v]
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.sum(), leaves)) for out in results))


def test_a_scalar_mask_may_be_on_the_cpu(make):
    check(*make.qkv(1, 2, 5, 7, 8, FP32), torch.tensor(0.5))
