"""Ranges, bits, score functions, pages and offsets of unknown lengths, under PyTorch's tools."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, vmap
from torch.utils.flop_counter import FlopCounterMode

from support import BF16, FP32, assert_close, attend, captured, check, textbook, within

pytestmark = pytest.mark.one_family
ops = torch.ops.sdpa_memeff


def scored(q, k, v, sinks, slopes, ranges, mask, prepare=ops.pack_mask):
    score = {"softcap": 3.0, "alibi_slopes": slopes, "sinks": sinks}
    return attend(q, k, v, mask=prepare(mask), key_ranges=ranges, with_lse=True, **score)


def scored_reference(q, k, v, sinks, slopes, ranges, mask):
    visible = mask & within(ranges, k.size(-2))
    return textbook(q, k, v, visible, enable_gqa=True, softcap=3.0, alibi_slopes=slopes, sinks=sinks, with_lse=True)


def scored_inputs(make, queries=21, keys=30, dtype=FP32):
    q, k, v = (t.contiguous() for t in make.qkv(3, 4, queries, keys, 16, dtype, key_heads=2))
    ranges = make.ranges(3, queries=queries, keys=keys, longest=60)
    return q, k, v, make.sinks(4) - 3, make.slopes(3, 4), ranges, make.coin(queries, keys)


def packed(q, k, v, sinks, starts):
    return attend(q, k, v, query_starts=starts, key_starts=starts, sinks=sinks, with_lse=True)


def packed_reference(q, k, v, sinks, starts):
    owners = torch.bucketize(torch.arange(q.size(2), device=q.device), starts[1:].long(), right=True)
    return textbook(q, k, v, owners[:, None] == owners, sinks=sinks, with_lse=True)


def packed_inputs(make, *starts):
    tensors = make.qkv(2, 3, starts[-1], starts[-1], 16, FP32)
    return *(t.contiguous() for t in tensors), make.sinks(3) - 3, make.int32(starts)


def paged(q, k, v, table, counts):
    return attend(q, k, v, block_table=table, key_counts=counts)


def paged_inputs(make, *counts):
    q, k, v = make.qkv(len(counts), 2, 3, max(counts), 16, FP32)
    *caches, table = make.pages(k, v, counts, 8)
    return q.contiguous(), *caches, table["block_table"], table["key_counts"]


def check_with(function, reference, inputs):
    """The first four inputs get gradients."""
    rest = inputs[4:]
    check(*inputs[:4], grads="qkvm", run=lambda *t: function(*t, *rest), reference=lambda *t: reference(*t, *rest))


@pytest.fixture
def compile_once():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    yield lambda function: torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    assert counter.frame_count == 1


def test_score_functions_compile_for_any_length(make, compile_once):
    compiled = compile_once(scored)
    for lengths in ((21, 30), (70, 140)):
        check_with(compiled, scored_reference, scored_inputs(make, *lengths))


def test_offsets_compile_for_any_sequences(make, compile_once):
    compiled = compile_once(packed)
    for starts in ((0, 5, 5, 9, 30), (0, 1, 2, 3, 40, 41, 70)):
        check_with(compiled, packed_reference, packed_inputs(make, *starts))


def test_pages_compile_for_any_table(make, compile_once):
    compiled = compile_once(paged)
    for counts in ((5, 36, 0, 9), (70, 1, 2, 3, 4, 5)):
        inputs = paged_inputs(make, *counts)
        assert torch.equal(compiled(*inputs), paged(*inputs))


def test_the_fake_kernels_describe_the_real_ones(make):
    q, k, v, sinks, starts = packed_inputs(make, 0, 5, 30)
    leaves = [t.requires_grad_() for t in (q[:1].clone(), k[:1].clone(), v[:1].clone())]
    arguments = {"query_starts": starts, "key_starts": starts, "sinks": sinks.bfloat16().requires_grad_()}
    for layout in (False, True):
        options = arguments | {"packed_logsumexp": layout}
        results = ops.attention(*leaves, **options)
        backward = results[0], results[1], *results, [True] * 4, *leaves
        with torch.no_grad():
            torch.library.opcheck(ops.attention, tuple(leaves), options, test_utils="test_faketensor")
            torch.library.opcheck(ops.attention_backward, backward, options, test_utils="test_faketensor")


def test_an_exported_program_is_saved_and_takes_any_length(make):
    prepare = ops.pack_mask if torch.__version__ >= (2, 14) else torch.clone  # torch 2.11 saves no uint32 tensor.

    class Scored(torch.nn.Module):
        def forward(self, *inputs):
            return scored(*inputs, prepare)

    queries, keys = torch.export.Dim("queries"), torch.export.Dim("keys")
    shapes = {2: queries}, {2: keys}, {2: keys}, None, None, {2: queries}, {0: queries, 1: keys}
    program = torch.export.export(Scored(), scored_inputs(make), dynamic_shapes=(shapes,))
    torch.export.save(program.run_decompositions(), file := io.BytesIO())
    for module in (program.module(), torch.export.load(file).module()):
        check_with(module, scored_reference, scored_inputs(make, 40, 150))


def test_autocast_leaves_slopes_and_sinks_their_precision(make, device):
    q, k, v, *rest = scored_inputs(make)
    with torch.autocast(device, BF16):
        results = scored(q, k, v, *rest)
    for got, want in zip(results, scored(q.to(BF16), k.to(BF16), v.to(BF16), *rest), strict=True):
        assert got.dtype == want.dtype and torch.equal(got, want)


@pytest.mark.parametrize("mapped", [{0}, {3}, {4}, {5}, {6}, set(range(7))], ids=str)
def test_vmap_over_any_argument(make, mapped):
    samples = zip(*(scored_inputs(make) for _ in range(2)), strict=True)
    inputs = [torch.stack(tensors) if place in mapped else tensors[0] for place, tensors in enumerate(samples)]
    in_dims = tuple(0 if place in mapped else None for place in range(7))
    check_with(vmap(scored, in_dims), vmap(scored_reference, in_dims), inputs)

    def each_samples_gradients(function, inputs):
        return vmap(grad(lambda *t: sum(r.sin().sum() for r in function(*t)), (0, 3)), in_dims)(*inputs)

    exact = each_samples_gradients(scored_reference, [t.double() if t.is_floating_point() else t for t in inputs])
    for pair in zip(each_samples_gradients(scored, inputs), exact, strict=True):
        assert_close(*pair)


def test_vmap_over_offsets_and_over_queries_of_one_cache(make):
    *tensors, _ = packed_inputs(make, 0, 30)
    starts = make.int32([[0, 5, 30], [0, 29, 30]])
    in_dims = None, None, None, None, 0

    def in_turn(*inputs):
        return tuple(map(torch.stack, zip(*(packed_reference(*inputs[:4], row) for row in starts), strict=True)))

    check_with(vmap(packed, in_dims), in_turn, (*tensors, starts))
    q, *cache = paged_inputs(make, 5, 20)
    outs = vmap(lambda q: paged(q, *cache))(torch.stack([q, -q]))
    assert torch.equal(outs, torch.stack([paged(q, *cache), paged(-q, *cache)]))


def test_flops_count_each_sequences_own_scores(make):
    def scores_of(function, inputs):
        with FlopCounterMode(display=False) as counter:
            function(*inputs)
        return counter.get_total_flops() / (4 * 16)

    assert scores_of(paged, paged_inputs(make, 5, 20)) == 2 * 3 * (5 + 20)
    assert scores_of(packed, packed_inputs(make, 0, 5, 30)) == 2 * 3 * (5**2 + 25**2)
    assert scores_of(packed, [t.to("meta") for t in packed_inputs(make, 0, 5, 30)]) == 2 * 3 * 30**2


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["scored", "packed", "paged"])
def test_a_replayed_graph_sees_new_ranges_offsets_and_tables(make, kind):
    function, inputs, others = {
        "scored": (scored, scored_inputs(make, 200, 300, BF16), scored_inputs(make, 200, 300, BF16)),
        "packed": (packed, packed_inputs(make, 0, 5, 140, 400), packed_inputs(make, 0, 390, 390, 400)),
        "paged": (paged, paged_inputs(make, 5, 700), paged_inputs(make, 700, 90)),
    }[kind]

    def step():
        if kind == "paged":
            return [function(*inputs)]
        leaves = [t.detach().requires_grad_() for t in inputs[:4]]
        out = function(*leaves, *inputs[4:])[0]
        return [out.detach(), *torch.autograd.grad(out, leaves, out.detach())]

    graph, results = captured(step)
    for tensor, other in zip(inputs, others, strict=True):
        tensor.copy_(other)
    graph.replay()
    for pair in zip(results, step(), strict=True):
        assert_close(*pair)
