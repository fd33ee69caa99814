"""The output has the strides of the backend that PyTorch would have chosen."""

import contextlib
import itertools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import sdpa_memeff
from sdpa_memeff import _ops
from support import BF16, FP32, assert_close, our_kernels, sdpa, textbook

pytestmark = pytest.mark.one_family
aten = torch.ops.aten
EFFICIENT, FLASH, MATH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH


def laid_out(order, *shape, **options):
    """Dense, with these axes from the outermost in, and then the channels."""
    return torch.empty_permuted(shape, (*order, len(shape) - 1), **options).normal_()


LAYOUTS = {
    **{str(order): lambda *s, order=order, **o: laid_out(order, *s, **o) for order in itertools.permutations(range(3))},
    "fused projection": lambda b, h, n, d, **o: torch.randn(b, n, 3, h, d, **o)[:, :, 1].transpose(1, 2),
    "shared by the batch": lambda b, h, n, d, **o: laid_out((0, 2, 1), 1, h, n, d, **o).expand(b, -1, -1, -1),
}
HEAD_MAJOR = LAYOUTS["(0, 1, 2)"]


def significant_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size != 1]


def both_ways(call):
    """The call's result on plain PyTorch, and with us."""
    assert not sdpa_memeff.is_enabled()
    stock = call()
    with sdpa_memeff.enabled():
        return stock, call()


def calls(make, layout, dtype, queries):
    def qkv(dim=32, value_dim=None, key_heads=4):
        shapes = (2, 4, queries, dim), (2, key_heads, 24, dim), (2, key_heads, 24, value_dim or dim)
        return [layout(*shape, dtype=dtype, device=make.device) for shape in shapes]

    mask, bias = make.coin(queries, 24), make.randn(1, 4, queries, 24, dtype=dtype)
    yield "plain", qkv(), {}
    yield "causal", qkv(), {"is_causal": True}
    yield "mask", (*qkv(), mask), {}
    yield "3-D mask", (*qkv(), mask[None]), {}
    yield "learnt bias", (*qkv(), bias.requires_grad_()), {}
    yield "dropout", qkv(), {"dropout_p": 0.125}
    yield "dropout and a fixed bias", (qkv()[0].requires_grad_(), *qkv()[1:], bias.detach()), {"dropout_p": 0.125}
    yield "narrow values", qkv(value_dim=16), {}
    yield "odd head dim", qkv(20), {}
    yield "wide heads", qkv(264), {}
    yield "grouped", qkv(key_heads=2), {"enable_gqa": True}
    yield "grouped, with a mask", (*qkv(key_heads=2), mask), {"enable_gqa": True}
    yield "one K/V head", qkv(key_heads=1), {}
    q, k, v = qkv()
    yield "one query head", (layout(2, 1, queries, 32, dtype=dtype, device=make.device), k, v), {}
    if queries > 1:  # A lone row would have a stride of 1, which PyTorch's efficient backend accepts and then fails on.
        yield "strided channels", (q.mT.contiguous().mT, k, v), {}
    yield "2-D", [t[0, 0] for t in qkv()], {}
    yield "3-D", [t[0] for t in qkv()], {}
    yield "3-D, grouped", [t[0] for t in qkv(key_heads=2)], {"enable_gqa": True}
    yield "5-D", [t.unflatten(1, (2, 2)) for t in qkv()], {}
    yield "5-D, with a mask", [*(t.unflatten(1, (2, 2))[:, :, [0, 1]] for t in qkv()), make.coin(2, 1, 1, 24)], {}


@pytest.mark.parametrize("flags", ["default", "efficient_first"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_are_those_of_plain_pytorch(make, layout, flags):
    if flags == "efficient_first":
        context = sdpa_kernel([EFFICIENT, FLASH, MATH], set_priority=True)
    else:
        context = contextlib.nullcontext()
    sdpa(*make.qkv(1, 1, 8, 8, 8))  # PyTorch's first choice on a GPU sets the priority order.
    with context:
        for dtype, queries in ((BF16, 20), (FP32, 20), (BF16, 1)):
            for name, tensors, options in calls(make, LAYOUTS[layout], dtype, queries):
                stock, ours = both_ways(lambda: sdpa(*tensors, **options))  # noqa: B023
                assert significant_strides(ours) == significant_strides(stock), (name, dtype, queries)
                if "dropout_p" not in options:
                    assert_close(ours, stock, name)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gpu_layouts_are_those_that_pytorchs_meta_kernels_promise(layout):
    def foreseen(backend, q, v):
        return tuple(_ops.ops.gpu_output_strides(backend, q, v))

    q, narrow, odd = (LAYOUTS[layout](2, 4, 20, dim, device="meta") for dim in (32, 16, 20))
    assert foreseen("efficient", q, q) == aten._scaled_dot_product_efficient_attention(q, q, q, None, False)[0].stride()
    assert foreseen("flash", q, q) == aten._scaled_dot_product_flash_attention(q, q, q)[0].stride()
    padded = torch.nn.functional.pad(odd, (0, 4))
    assert foreseen("flash", odd, odd) == aten._scaled_dot_product_flash_attention(*[padded] * 3)[0].stride()
    for v in (q, narrow) if q.stride(0) else (q,):  # The meta kernel would put a broadcast axis inside the channels.
        assert foreseen("cudnn", q, v) == aten._scaled_dot_product_cudnn_attention(q, q, v, None, False)[0].stride()


def test_with_efficient_forced_and_in_attention_the_heads_are_inside_the_rows(make):
    tensors = [HEAD_MAJOR(2, 4, 20, 32, device=make.device) for _ in range(3)]
    with sdpa_memeff.enabled(), sdpa_kernel(EFFICIENT):
        assert sdpa(*tensors).transpose(1, 2).is_contiguous()
        assert sdpa(*(t[0] for t in tensors)).is_contiguous()
    assert sdpa_memeff.attention(*tensors).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("shape", [(20,), (4, 20), (2, 4, 20), (2, 3, 4, 20)], ids=str)
def test_an_eager_output_is_written_in_place_and_trains(shape):
    q, k, v = leaves = [torch.randn(*shape, dim, requires_grad=True) for dim in (32, 32, 16)]
    with sdpa_memeff.enabled(), our_kernels(), profile(activities=[ProfilerActivity.CPU]) as recording:
        out = sdpa(q, k, v)
    assert out.is_contiguous() and "aten::copy_" not in {event.name for event in recording.events()}
    exact = textbook(q.double(), k.double(), v.double())
    for pair in zip(*(torch.autograd.grad(result.square().sum(), leaves) for result in (out, exact)), strict=True):
        assert_close(*pair)


class Flattened(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return sdpa(q, k, v, mask).contiguous().view(-1)


def under_a_mode(*tensors):
    with FlopCounterMode(display=False):
        return sdpa(*tensors)


def compiled(*tensors):
    torch._dynamo.reset()
    return torch.compile(lambda *t: sdpa(*t), backend="aot_eager", dynamic=True, fullgraph=True)(*tensors)


def mapped(*tensors):
    return torch.vmap(sdpa, in_dims=(0, None, None, None))(tensors[0][None], *tensors[1:])[0]


def with_a_tangent(q, *rest):
    with torch.autograd.forward_ad.dual_level():
        return sdpa(torch.autograd.forward_ad.make_dual(q, q), *rest).detach()


@pytest.mark.parametrize("run", [under_a_mode, compiled, mapped, with_a_tangent])
@pytest.mark.parametrize("layout", ["(0, 1, 2)", "(2, 0, 1)"])
def test_strides_are_the_same_whoever_is_watching(make, run, layout):
    q, k, v = (LAYOUTS[layout](2, 4, 24, 32, dtype=BF16, device=make.device) for _ in range(3))
    mask = make.coin(24, 24)
    # With that order the CPU's fused kernel, which follows the query, would have had the call.
    order = contextlib.nullcontext() if q.is_cuda else sdpa_kernel([EFFICIENT, FLASH, MATH], set_priority=True)
    with order:
        stock = sdpa(q, k, v, mask)
        with sdpa_memeff.enabled(), our_kernels():
            ours = run(q, k, v, mask)
    assert ours.stride() == stock.stride()
    assert_close(ours, stock)


def test_a_program_that_was_exported_before_enable_still_runs(make):
    tensors = *(HEAD_MAJOR(2, 4, 24, dim, dtype=BF16, device=make.device) for dim in (32, 32, 16)), make.coin(24, 24)
    program = torch.export.export(Flattened(), tensors).module()
    assert_close(*both_ways(lambda: program(*tensors)))


def test_export_takes_one_dynamic_length_for_queries_and_keys(make):
    def inputs(length):
        return *make.qkv(2, 4, length, length, 32, value_dim=16), make.coin(2, 1, length, length)

    n = torch.export.Dim("n", min=2, max=512)
    example = tuple(t.contiguous() for t in inputs(19))
    with sdpa_memeff.enabled():
        program = torch.export.export(Flattened(), example, dynamic_shapes=({2: n}, {2: n}, {2: n}, {2: n, 3: n}))
        for module in (program.module(), program.run_decompositions({}).module()):
            for tensors in ([t.contiguous() for t in inputs(length)] for length in (2, 16, 21)):
                with our_kernels():
                    out = module(*tensors)
                assert_close(out, textbook(*(t.double() for t in tensors[:3]), tensors[3]).flatten())


@pytest.mark.parametrize("dropout_p", [0.0, 0.25])
def test_contiguous_inputs_get_contiguous_gradients(make, dropout_p):
    """A custom function's backward may view() them. Grouped heads in fp32 go to PyTorch's math backend."""
    tensors = [t.contiguous().requires_grad_() for t in make.qkv(2, 4, 20, 24, 32, FP32, key_heads=2, value_dim=16)]

    def gradients():
        return torch.autograd.grad(sdpa(*tensors, dropout_p=dropout_p, enable_gqa=True).sum(), tensors)

    stock = gradients()
    with sdpa_memeff.enabled(), our_kernels(backward=True):
        ours = gradients()
    assert all(gradient.is_contiguous() for gradient in (stock[0], stock[2], *ours))
    for own, theirs in zip(ours, stock) if dropout_p == 0 else ():
        assert_close(own, theirs)
