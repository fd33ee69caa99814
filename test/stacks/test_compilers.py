"""torch.compile and torch.export. Inductor takes seconds for each graph, so only tests of layouts use it."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import sdpa_memeff
from support import BF16, FP32, assert_close, band, check, our_kernels, sdpa, textbook

pytestmark = [pytest.mark.usefixtures("efficient"), pytest.mark.one_family]
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # Probing for vector instructions and precompiling their headers would take Inductor longer than all these tests.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        yield


def attend(*tensors, **options):
    return sdpa(*tensors, **options)


MASK_PLACES = {
    aten._scaled_dot_product_efficient_attention.default: 3,
    aten._scaled_dot_product_efficient_attention_backward.default: 4,
}


class MaskStorage(TorchDispatchMode):
    """The number of elements behind the mask that each efficient op receives."""

    def __init__(self):
        super().__init__()
        self.elements = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in MASK_PLACES:
            mask = args[MASK_PLACES[func]]
            self.elements.append(mask.untyped_storage().nbytes() // mask.element_size())
        return func(*args, **kwargs or {})


def test_inductor_with_dynamic_shapes_and_a_learned_bias_compiles_once(make):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(attend, backend=counter, fullgraph=True, dynamic=True)
    for length in (69, 130, 58):  # A bias gradient has other strides when 16 divides the number of keys.
        bias = make.randn(1, length, length + 3, 4).contiguous().permute(0, 3, 1, 2)
        check(*(t.contiguous() for t in make.qkv(2, 4, length, length + 3, 16)), bias, grads="qkvm", run=compiled)
    assert counter.frame_count == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_keeps_a_broadcast_mask_small_with_grouped_heads(make, dynamic):
    compiled = torch.compile(attend, fullgraph=True, dynamic=dynamic)
    tensors = [t.contiguous() for t in make.qkv(3, 8, 37, 43, 16, key_heads=2)]
    mask = make.coin(1, 1, 37, 43).expand(3, 8, -1, -1)
    check(*tensors, mask, run=compiled, enable_gqa=True)
    with MaskStorage() as storage:
        compiled(*(t.requires_grad_() for t in tensors), mask, enable_gqa=True).sum().backward()
    assert len(storage.elements) == 2 and max(storage.elements) <= 37 * 48


@pytest.mark.parametrize(
    ("query", "key", "mask"),
    [((9, 8), (11, 8), (11,)), ((3, 9, 8), (3, 11, 8), (9, 1)), ((2, 3, 4, 9, 8), (1, 3, 4, 11, 8), (2, 1, 4, 9, 11))],
    ids=["2d", "3d", "5d"],
)
def test_any_rank_traces_with_dynamic_shapes(make, device, query, key, mask):
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    check(*(torch.randn(shape, device=device) for shape in (query, key, key, mask)), run=compiled)


def test_the_private_op_compiles_with_a_gradient_through_its_logsumexp(make, device):
    mask = make.coin(2, 1, 1, 45)

    def ours(q, k, v, bias):
        out, logsumexp = torch.ops.sdpa_memeff.attention(q, k, v, mask, bias, after=0)[:2]
        return out, logsumexp[..., : q.size(2)]

    reference = functools.partial(textbook, is_causal=True, visible=mask, with_lse=True)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    tensors = *make.qkv(2, 3, 40, 45, 16, FP32), make.randn(3, 40, 45, dtype=FP32)
    check(*tensors, grads="kvm", run=compiled, reference=reference)


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_inductor_carries_the_private_ops_random_state_to_backward(make, dropout_p):
    q, k, v = (tensor.abs().requires_grad_() for tensor in make.qkv(2, 2, 24, 24, 8, FP32))
    out = torch.compile(sdpa_memeff.attention, fullgraph=True)(q, k, v, dropout_p=dropout_p)
    out.sum().backward()
    assert_close((v.grad * v).sum(), out.sum().double())


@pytest.mark.parametrize("window", [None, 5])
def test_the_low_level_op_compiles_with_a_scale(make, device, window):
    def low_level(q, k, v, _, scale):
        tensors = (tensor.transpose(1, 2) for tensor in (q, k, v))
        forward = aten._efficient_attention_forward
        return forward(*tensors, *[None] * 5, 0.0, 1, True, scale=scale, window_size=window)[0].transpose(1, 2)

    visible = band(20, 20, device, before=window and window - 1, after=0)
    compiled = torch.compile(low_level, backend="aot_eager", fullgraph=True)
    check(*make.qkv(2, 2, 20, 20, 16), visible, run=compiled, scale=0.2)


def test_a_compiled_checkpoint_replays_dropout(make):
    """The output is linear in V, so <dV, V> is the loss only if both passes dropped the same scores."""
    q, k, v = (tensor.abs().requires_grad_() for tensor in make.qkv(2, 2, 24, 24, 8, FP32))

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(q, k, v):
        return checkpoint(functools.partial(attend, dropout_p=0.5), q, k, v, use_reentrant=False).sum()

    with our_kernels(backward=True):
        (total := step(q, k, v)).backward()
    assert_close((v.grad * v).sum(), total.double())


@pytest.mark.parametrize("function", [attend, torch.ops.sdpa_memeff.attention], ids=["sdpa", "private"])
def test_two_calls_with_dropout_are_not_merged(make, function):
    def both(q, k, v):
        return [function(q, k, v, dropout_p=0.5)[0] for _ in range(2)]

    tensors = [tensor.requires_grad_() for tensor in make.qkv(1, 1, 16, 16, 8)]
    assert not torch.equal(*torch.compile(both, backend="aot_eager", fullgraph=True)(*tensors))


@pytest.mark.parametrize("budget", [0.0, 0.3])
@pytest.mark.parametrize("direct", [False, True], ids=["sdpa", "private"])
def test_dropout_is_not_redrawn_under_an_activation_memory_budget(make, direct, budget):
    """With grouped heads, whose flops the partitioner counts. The output is linear in V, as above."""
    function = sdpa_memeff.attention if direct else functools.partial(attend, enable_gqa=True)
    q, k, v = (tensor.abs().requires_grad_() for tensor in make.qkv(2, 4, 24, 24, 8, FP32, key_heads=2))

    @torch.compile(backend="aot_eager_decomp_partition", fullgraph=True)
    def step(q, k, v):
        return function(q, k, v, dropout_p=0.5).sum() + function(k, k, v).sum()

    before = sdpa_memeff._ops.launches()[0]
    with torch._functorch.config.patch(activation_memory_budget=budget):
        (total := step(q, k, v)).backward()
    assert_close((v.grad * v).sum(), total.double())
    assert budget > 0 or sdpa_memeff._ops.launches()[0] - before == 3  # The call without dropout is still run again.


def test_per_sample_gradients_compile(make):
    def per_sample(function):
        return torch.vmap(torch.func.grad(lambda *tensors: function(*tensors).sin().sum()))

    tensors = [make.randn(3, 1, 2, 9, 8, dtype=FP32) for _ in range(3)]
    with our_kernels(backward=True):
        got = torch.compile(per_sample(attend), backend="aot_eager", fullgraph=True)(*tensors)
    assert_close(got, per_sample(textbook)(*(tensor.double() for tensor in tensors)))


def test_forward_mode_compiles(device):
    def tangent(function, tensors):
        return torch.func.jvp(function, tensors, tensors[::-1])[1]

    tensors = tuple(torch.randn(1, 2, 9, 8, device=device) for _ in range(3))
    with our_kernels():
        got = torch.compile(tangent, backend="aot_eager", fullgraph=True)(attend, tensors)
    assert_close(got, tangent(textbook, tuple(tensor.double() for tensor in tensors)))


def test_a_compiled_function_still_runs_after_disable(make):
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    tensors = *make.qkv(2, 2, 20, 24, 16), make.coin(20, 24)
    check(*tensors, run=compiled)
    sdpa_memeff.disable()
    check(*tensors, run=compiled)


def test_autocast_is_traced_into_the_graph(make, device):
    dtypes = []

    def note_dtypes(graph, _):
        nodes = graph.graph.find_nodes(op="call_function", target=aten._scaled_dot_product_efficient_attention.default)
        dtypes.extend(argument.meta["val"].dtype for node in nodes for argument in node.args[:4])
        return make_boxed_func(graph)

    compiled = torch.compile(attend, backend=aot_autograd(fw_compiler=note_dtypes), fullgraph=True)
    with torch.autocast(device, BF16):
        compiled(*make.qkv(1, 2, 9, 11, 8, FP32), make.coin(9, 11))
    assert dtypes == [BF16, BF16, BF16, torch.bool]


class Attention(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return sdpa(q, k, v, mask)


def test_export_keeps_sdpa_and_decomposes_it_to_the_efficient_op_at_any_length(make):
    def example(queries, keys):
        return *(t.contiguous() for t in make.qkv(2, 3, queries, keys, 16)), make.coin(2, 1, queries, keys)

    def targets(program):
        return {node.target for node in program.graph.nodes}

    queries, keys = torch.export.Dim("queries"), torch.export.Dim("keys")
    shapes = {2: queries}, {2: keys}, {2: keys}, {2: queries, 3: keys}
    program = torch.export.export(Attention(), example(20, 27), dynamic_shapes=shapes)
    decomposed = program.run_decompositions()
    assert aten.scaled_dot_product_attention.default in targets(program)
    assert aten._scaled_dot_product_efficient_attention.default in targets(decomposed)
    for module in (program.module(), decomposed.module()):
        for lengths in ((33, 40), (16, 51)):
            check(*example(*lengths), run=module)


def test_the_compile_cache_keeps_our_graphs_apart():
    """Only the file cache outlives reset(), as it does a process."""

    def compile_afresh():
        torch.compiler.reset()
        counters.clear()
        before = sdpa_memeff._ops.launches()[0]
        torch.compile(attend)(*torch.ones(3, 1, 1, 8, 8))
        return counters["aot_autograd"]["autograd_cache_hit"], sdpa_memeff._ops.launches()[0] - before

    with fresh_cache(), sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        outcomes = []
        for switch in (sdpa_memeff.disable, sdpa_memeff.enable) * 2:
            switch()
            outcomes.append(compile_afresh())
    assert outcomes == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_every_thread_sees_the_cache_tag_and_the_users_own_is_kept():
    with ThreadPoolExecutor(1) as pool:
        assert "sdpa_memeff" in pool.submit(lambda: torch.compiler.config.cache_key_tag).result()
    sdpa_memeff.disable()
    assert torch.compiler.config.cache_key_tag == ""
    with torch.compiler.config.patch(cache_key_tag="mine"):
        with sdpa_memeff.enabled():
            assert torch.compiler.config.cache_key_tag.startswith("mine+sdpa_memeff")
        assert torch.compiler.config.cache_key_tag == "mine"


@pytest.mark.gpu
@pytest.mark.parametrize(("direct", "dropout_p"), [(False, 0.5), (True, 0.5), (True, 0.0)])
def test_reduce_overhead_draws_fresh_dropout_that_backward_replays(make, direct, dropout_p):
    q, k, v = (tensor.abs().requires_grad_() for tensor in make.qkv(2, 2, 64, 72, 16, FP32))
    mask = make.coin(64, 72)

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def step(*tensors):
        if direct:
            return sdpa_memeff.attention(*tensors, mask=mask, dropout_p=dropout_p).sum()
        return sdpa(*tensors, mask, dropout_p).sum()

    counters.clear()
    totals = []
    for _ in range(5):  # Warm-up, capture and replays.
        torch.compiler.cudagraph_mark_step_begin()
        total = step(q, k, v)
        (grad_v,) = torch.autograd.grad(total, v)
        assert_close((grad_v * v).sum(), total.double())
        totals.append(total.item())
    assert len(set(totals)) == (5 if dropout_p else 1) and not counters["inductor"]["cudagraph_skips"]
