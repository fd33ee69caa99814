"""Bad input is refused by name before any launch, and empty input is not bad."""

import textwrap

import pytest
import torch
from expecttest import assert_expected_inline

from sdpa_memeff import _ops
from support import FP32, check, sdpa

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
with enable_gqa, expected value's number of heads to divide query's, but their shapes are [2, 3, 50, 32] and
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
