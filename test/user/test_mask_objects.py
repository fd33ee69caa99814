"""Mask objects in the unchanged F.scaled_dot_product_attention."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from sdpa_memeff import _ops, masks
from support import BF16, FP32, assert_close, band, check, our_kernels, sdpa, textbook

LENGTHS, KEY_LENGTHS = [70, 0, 1, 129], [100, 7, 0, 193]


def blocks(lengths, key_lengths, **options):
    return torch.block_diag(*(band(n, m, "cpu", **options) for n, m in zip(lengths, key_lengths)))


# Each mask object, beside the tensor it stands for.
CASES = {
    "causal": (masks.causal(), band(200, 300, "cpu", after=0)),
    "bottom_right": (masks.causal(bottom_right=True), band(200, 300, "cpu", after=0, bottom_right=True)),
    "more_queries": (masks.causal(bottom_right=True), band(300, 200, "cpu", after=0, bottom_right=True)),
    "window": (masks.sliding_window(33), band(300, 200, "cpu", before=33, after=0)),
    "two_sided": (
        masks.sliding_window(5, 70, bottom_right=True),
        band(200, 300, "cpu", before=5, after=70, bottom_right=True),
    ),
    "blocks": (masks.block_diagonal(LENGTHS), blocks(LENGTHS, LENGTHS)),
    "causal_blocks": (masks.block_diagonal(torch.tensor(LENGTHS), causal=True), blocks(LENGTHS, LENGTHS, after=0)),
    "uneven_blocks": (
        masks.block_diagonal(LENGTHS, KEY_LENGTHS, causal=True, bottom_right=True),
        blocks(LENGTHS, KEY_LENGTHS, after=0, bottom_right=True),
    ),
}


def check_object(q, k, v, mask, dense, **options):
    return check(q, k, v, dense.to(q.device), run=lambda q, k, v, _, **kw: sdpa(q, k, v, mask, **kw), **options)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("batch", "dtype"), [(1, BF16), (3, FP32)])
def test_acts_as_the_tensor_it_stands_for(make, name, batch, dtype):
    mask, dense = CASES[name]
    assert torch.equal(mask.materialize(*dense.shape), dense)
    check_object(*make.qkv(batch, 4, *dense.shape, 64, dtype, key_heads=2), mask, dense, enable_gqa=True, scale=0.1)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=5), st.booleans(), st.booleans())
def test_any_blocks_materialize(pairs, causal, bottom_right):
    lengths, key_lengths = zip(*pairs)
    mask = masks.block_diagonal(lengths, key_lengths, causal=causal, bottom_right=bottom_right)
    expected = blocks(lengths, key_lengths, after=0 if causal else None, bottom_right=bottom_right)
    assert torch.equal(mask.materialize(sum(lengths), sum(key_lengths)), expected)


@pytest.mark.one_family
@pytest.mark.parametrize("name", ["window", "causal_blocks"])
@pytest.mark.parametrize(("leading", "key_leading"), [((), ()), ((3,), (3,)), ((2, 3, 2), (2, 3, 2)), ((3, 2), (1, 2))])
def test_takes_any_leading_dimensions(make, name, leading, key_leading):
    mask, dense = CASES[name]
    q = make.randn(*leading, dense.size(0), 16, dtype=FP32)
    k, v = (make.randn(*key_leading, dense.size(1), 16, dtype=FP32) for _ in "kv")
    check_object(q, k, v, mask, dense)


@pytest.mark.one_family
@pytest.mark.parametrize("name", ["window", "causal_blocks"])
@pytest.mark.parametrize(
    ("query", "key", "value", "enable_gqa"),
    [
        ((2, 3), (3,), (), False),
        ((2, 1), (2, 3), (2, 3), False),
        ((2, 3), (2, 1), (2, 3), False),
        ((1, 6), (1, 2), (1, 3), True),
    ],
)
def test_inputs_broadcast_as_they_do_beside_a_tensor(make, name, query, key, value, enable_gqa):
    mask, dense = CASES[name]
    q = make.randn(*query, dense.size(0), 16, dtype=FP32)
    k, v = (make.randn(*leading, dense.size(1), 16, dtype=FP32) for leading in (key, value))
    with our_kernels():
        out = sdpa(q, k, v, mask, enable_gqa=enable_gqa)
    assert_close(out, sdpa(q.double(), k.double(), v.double(), dense.to(make.device), enable_gqa=enable_gqa))


@pytest.mark.one_family
@pytest.mark.parametrize("name", ["window", "causal_blocks"])
@pytest.mark.parametrize("leading", [(0, 2), (0, 2, 2), (2, 0)])
def test_empty_batch_gives_an_empty_result(device, name, leading):
    q = torch.zeros(*leading, 200, 8, device=device)
    assert sdpa(q, q, q, CASES[name][0]).shape == q.shape


@pytest.mark.one_family
@pytest.mark.parametrize("mask", [masks.sliding_window(16), masks.block_diagonal([2048] + [64] * 32, causal=True)])
def test_no_tensor_is_quadratic(make, mask):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            results = func(*args, **(kwargs or {}))
            tensors = [t for t in torch.utils._pytree.tree_leaves(results) if isinstance(t, torch.Tensor)]
            self.elements = max([self.elements, *(t.numel() for t in tensors)])
            return results

    q, k, v = (t.requires_grad_() for t in make.qkv(1, 1, 4096, 4096, 32))
    with Largest() as largest:
        sdpa(q, k, v, mask).sum().backward()
    assert largest.elements == q.numel()


@pytest.mark.one_family
def test_compiles_whole_and_serves_new_lengths_from_one_graph(make):
    def attend(q, k, v, mask):
        return sdpa(q, k, v, attn_mask=mask) + sdpa(q, k, v, masks.sliding_window(9, bottom_right=True))

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for index, lengths in enumerate([[30, 41], [50, 3, 20], [7, 7, 60, 11]]):
        mask, total = masks.block_diagonal(lengths, causal=True, device=make.device), sum(lengths)
        window = band(total, total, make.device, before=9, after=0)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            check(
                *(t.contiguous() for t in make.qkv(1, 2, total, total, 16, FP32)),
                mask.materialize(total, total),
                run=lambda q, k, v, _, mask=mask: compiled(q, k, v, mask),
                reference=lambda q, k, v, dense, window=window: textbook(q, k, v, dense) + textbook(q, k, v, window),
            )


@pytest.mark.one_family
def test_float64_and_the_math_backend_give_a_second_opinion(make):
    mask, dense = CASES["uneven_blocks"]
    q, k, v = make.qkv(1, 2, *dense.shape, 16, FP32)
    with our_kernels():
        ours = sdpa(q, k, v, mask)
    before = _ops.launches()
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(ours, sdpa(q, k, v, mask))
    assert_close(ours, sdpa(q.double(), k.double(), v.double(), mask))
    assert _ops.launches() == before


Q = torch.zeros(1, 4, 6, 8)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: masks.sliding_window(-1), ValueError, "before must not be negative, but is -1"),
        (lambda: masks.sliding_window(4, 0.5), TypeError, "after must be an integer, not float"),
        (lambda: masks.block_diagonal([]), ValueError, "lengths must hold at least one length"),
        (lambda: masks.block_diagonal([1], [-2]), ValueError, "each of key_lengths must not be negative"),
        (lambda: masks.block_diagonal([1, 2], [3]), ValueError, "lengths has 2 sequences, but key_lengths has 1"),
        (lambda: sdpa(Q, Q, Q, masks.block_diagonal([2, 3])), ValueError, "add up to 5 queries .* there are 6 queries"),
        (lambda: sdpa(Q, Q, Q, masks.causal(), is_causal=True), ValueError, "is_causal must be False"),
        (lambda: sdpa(Q, Q[:, :2], Q[:, :2], masks.causal()), ValueError, "needs enable_gqa=True"),
        (lambda: torch.add(Q, masks.causal()), TypeError, "materialize"),
    ],
)
def test_bad_input_names_its_cause(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_a_window_may_be_wider_than_any_sequence():
    q = torch.randn(1, 1, 9, 8)
    mask = masks.sliding_window(2**70, 2**40)
    assert mask.materialize(9, 9).all()
    assert_close(sdpa(q, q, q, mask), textbook(*[q.double()] * 3))


def test_exports_at_any_batch_beside_keys_that_lack_one():
    class Attend(torch.nn.Module):
        def forward(self, q, kv):
            return sdpa(q, kv, kv, masks.causal())

    kv, batch = torch.randn(4, 9, 8), torch.export.Dim("batch", min=2, max=64)
    exported = torch.export.export(Attend(), (torch.randn(3, 4, 9, 8), kv), dynamic_shapes=({0: batch}, None))
    q = torch.randn(4, 4, 9, 8)
    for program in (exported, exported.run_decompositions({}), exported.run_decompositions()):
        torch.testing.assert_close(program.module()(q, kv), sdpa(q, kv, kv, is_causal=True))
