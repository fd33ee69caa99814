"""A checkpointed call with dropout is recomputed by whoever ran it, however the switch has moved since."""

import concurrent.futures
import contextlib
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch._inductor.config
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounter
from torch._inductor.utils import fresh_cache
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointError, checkpoint

import sdpa_memeff
from sdpa_memeff import _ops
from support import assert_close, captured, sdpa

pytestmark = pytest.mark.one_family
each_checkpoint = pytest.mark.parametrize("reentrant", [False, True], ids=["plain", "reentrant"])
each_direction = pytest.mark.parametrize("first", [True, False], ids=["on_then_off", "off_then_on"])


def switched(on):
    return sdpa_memeff.enabled() if on else contextlib.nullcontext()


def drop(q, v):
    return sdpa(q, q, v, dropout_p=0.4)


def drop_with_a_mask_object(q, v):
    return sdpa(q, q, v, sdpa_memeff.masks.causal(), dropout_p=0.4)


def traced(function):
    return torch.compile(function, backend="aot_eager")


def inputs(device):
    """V is the identity, so the output shows the dropped weights, from which V's gradient follows."""
    q = torch.randn(1, 2, 32, 32, device=device, requires_grad=True)
    return q, torch.eye(32, device=device).repeat(1, 2, 1, 1).requires_grad_()


class Step:
    """A checkpointed forward pass. If `reentrant` is None, the layer has a checkpoint of its own."""

    def __init__(self, device, reentrant, layer=drop):
        q, self.v = inputs(device)
        self.out = layer(q, self.v) if reentrant is None else checkpoint(layer, q, self.v, use_reentrant=reentrant)

    def check_backward(self):
        self.out.sum().backward()
        assert_close(self.v.grad[..., 0], self.out.detach().double().sum(-2))


class Identity(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, tensor: tensor.clone())


LAYERS = {
    "one call": drop,
    "two calls": lambda q, v: drop(q, v) + drop(Identity.apply(q), v) * 2,
    "nested": lambda q, v: checkpoint(drop, q, v, use_reentrant=False) * 2,
    "nested, reentrant": lambda q, v: checkpoint(drop, q, v, use_reentrant=True) * 2,
}


@each_checkpoint
@each_direction
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_the_switch_may_move_before_the_backward_pass(device, reentrant, first, layer):
    with switched(first):
        step = Step(device, reentrant, LAYERS[layer])
    before = _ops.launches()
    with switched(not first):
        step.check_backward()
    assert (_ops.launches() != before) == first


@each_checkpoint
@each_direction
def test_another_thread_may_move_it(device, reentrant, first):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        with switched(first):
            step = thread.submit(Step, device, reentrant).result()
        with switched(not first):
            thread.submit(step.check_backward).result()


@each_checkpoint
@each_direction
@pytest.mark.parametrize("then_reentrant", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_steps_from_one_seed_on_either_side_of_the_switch(device, reentrant, then_reentrant, first, interleaved):
    pending = []
    for on, kind in ((first, reentrant), (not first, then_reentrant), (first, reentrant)):
        torch.manual_seed(0)
        with switched(on):
            pending.append(Step(device, kind, LAYERS["two calls"] if on == first else drop))
            if not interleaved:
                pending.pop().check_backward()
    for step in pending:
        step.check_backward()


@each_checkpoint
@pytest.mark.parametrize("backward_on", [False, True])
def test_the_checkpointed_function_may_move_it(device, reentrant, backward_on):
    def layer(q, v):
        before = drop(q, v)
        with sdpa_memeff.enabled():
            inside = drop(Identity.apply(q), v)
        return before + inside + drop(q, v)

    torch.manual_seed(0)
    Step(device, reentrant).check_backward()
    torch.manual_seed(0)
    step = Step(device, reentrant, layer)
    with switched(backward_on):
        step.check_backward()


@each_checkpoint
def test_flags_that_were_set_for_the_forward_pass_alone(device, reentrant):
    """On the CPU, PyTorch would have run its math backend both times. On a GPU we would take the call anyway."""
    with sdpa_memeff.enabled():
        with sdpa_kernel(SDPBackend.MATH if device == "cpu" else SDPBackend.EFFICIENT_ATTENTION):
            step = Step(device, reentrant)
        step.check_backward()


@each_checkpoint
def test_a_mask_object_under_flags_that_were_set_for_the_backward_pass_alone(device, reentrant):
    step = Step(device, reentrant, drop_with_a_mask_object)
    with sdpa_kernel(SDPBackend.MATH), contextlib.nullcontext() if reentrant else pytest.raises(CheckpointError):
        step.check_backward()


def test_a_mask_object_that_was_materialized_for_the_forward_pass_alone():
    with sdpa_kernel(SDPBackend.MATH):
        step = Step("cpu", True, drop_with_a_mask_object)
    with sdpa_memeff.enabled():
        step.check_backward()


@each_checkpoint
@each_direction
def test_a_compiled_function_under_a_checkpoint(device, reentrant, first):
    torch._dynamo.reset()
    with switched(first):
        step = Step(device, reentrant, traced(drop))
    with switched(not first):
        step.check_backward()


class OwnCheckpoint(torch.autograd.Function):
    """As training frameworks write it. Inside a compiled function, only its forward pass is compiled."""

    @staticmethod
    def forward(context, layer, q, v):
        context.layer, context.inputs = layer, (q.detach(), v.detach())
        context.generator = torch.cuda if q.is_cuda else torch
        context.state = context.generator.get_rng_state()
        return layer(q, v)

    @staticmethod
    def backward(context, grad):
        context.generator.set_rng_state(context.state)
        with torch.enable_grad():
            leaves = [tensor.requires_grad_() for tensor in context.inputs]
            return None, *torch.autograd.grad(context.layer(*leaves), leaves, grad)


def break_with_gradients(q, v):
    if torch.is_grad_enabled():
        torch._dynamo.graph_break()
    return drop(q, v)


# Each makes a layer whose two passes run different graphs, or a graph and eager code.
COMPILED_LAYERS = {
    "a graph for each pass": lambda: partial(checkpoint, traced(drop), use_reentrant=True),
    "a graph break in one": lambda: partial(checkpoint, traced(break_with_gradients), use_reentrant=True),
    "an eager recomputation": lambda: traced(lambda q, v: OwnCheckpoint.apply(drop, q, v)),
}


@pytest.mark.parametrize("layer", COMPILED_LAYERS)
@pytest.mark.parametrize("in_thread", [False, True])
def test_graphs_from_either_side_of_the_switch(device, layer, in_thread):
    torch._dynamo.reset()
    compiled = COMPILED_LAYERS[layer]()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        for on in (False, True, False, True):
            before, make_step = _ops.launches(), partial(Step, device, None, compiled)
            with switched(on):
                step = thread.submit(make_step).result() if in_thread else make_step()
            with switched(not on):
                step.check_backward()
            assert (_ops.launches() != before) == on


@each_direction
@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_compiled_function_that_has_one_graph_from_before_the_switch(device, first, with_gradients):
    torch._dynamo.reset()
    compiled = traced(drop)
    with switched(first), torch.set_grad_enabled(with_gradients):
        compiled(*inputs(device))
    with switched(not first):
        Step(device, True, compiled).check_backward()


def test_a_compiled_function_without_dropout_keeps_its_graph(device):
    with sdpa_memeff.enabled():  # The first enable() drops every graph.
        torch._dynamo.reset()
    counter = CompileCounter()
    compiled = torch.compile(lambda q, v: sdpa(q, q, v), backend=counter)
    for on in (False, True):
        with switched(on):
            compiled(*inputs(device))
    assert counter.frame_count == 1


@pytest.mark.parametrize("layer", [drop, drop_with_a_mask_object])
@each_direction
def test_a_graph_is_not_taken_for_an_earlier_eager_step_from_the_same_seed(device, layer, first):
    torch._dynamo.reset()
    compiled = traced(lambda q, v: OwnCheckpoint.apply(layer, q, v))
    for on, step in ((first, partial(Step, device, True, layer)), (not first, partial(Step, device, None, compiled))):
        torch.manual_seed(0)
        with sdpa_memeff.enabled() if on else sdpa_kernel(SDPBackend.MATH):
            step().check_backward()


@torch._inductor.config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "fallback_random": True})
@pytest.mark.parametrize("first", [True, False], ids=["ours_first", "stock_first"])
def test_a_graph_that_is_traced_after_the_switch_has_its_own_place_in_the_file_cache(device, first):
    with fresh_cache():
        for on in (first, not first):
            torch._dynamo.reset()
            with switched(on):
                step = Step(device, True, torch.compile(drop))
            before = _ops.launches()
            step.check_backward()
            assert (_ops.launches() != before) == on


@each_checkpoint
def test_under_compiled_autograd(device, reentrant):
    torch._dynamo.reset()
    for on in (False, True, False):
        with switched(on):
            step = Step(device, reentrant)
        with switched(not on), compiled_autograd._enable(torch.compile(backend="eager")):
            step.check_backward()


def test_compiled_autograd_raises_where_a_graph_could_belong_to_either_side(device):
    torch._dynamo.reset()
    step = Step(device, True)
    with sdpa_memeff.enabled():
        total = step.out + Step(device, True).out
    with pytest.raises(RuntimeError, match="cannot be told apart"), compiled_autograd._enable(traced):
        total.sum().backward()


@pytest.mark.gpu
@each_direction
def test_the_switch_may_move_inside_a_capture(device, first):
    q, v = inputs(device)

    def step():
        with switched(first):
            out = drop(q, v)
        with switched(not first):
            return out.detach(), torch.autograd.grad(out.sum(), v)[0]

    graph, (out, grad_v) = captured(step)
    graph.replay()
    assert_close(grad_v[..., 0], out.double().sum(-2))


@pytest.mark.gpu
def test_reduce_overhead_may_capture_the_backward_pass_after_the_block(device):
    torch._dynamo.reset()
    compiled, (q, v) = torch.compile(drop, mode="reduce-overhead"), inputs(device)
    for _ in range(4):  # Warm-up, capture and replays.
        torch.compiler.cudagraph_mark_step_begin()
        with sdpa_memeff.enabled():
            out = compiled(q, v)
        sums = out.detach().double().sum(-2)
        assert_close(torch.autograd.grad(out.sum(), v)[0][..., 0], sums)


@each_direction
def test_without_the_generators_state_the_switch_counts_as_it_was(device, first):
    torch.manual_seed(1 + first)  # So that no earlier call has started from the state that the recomputation finds.
    q = torch.randn(1, 2, 32, 32, device=device, requires_grad=True)
    with switched(first):
        out = checkpoint(drop, q, q, use_reentrant=False, preserve_rng_state=False)
    before = _ops.launches()
    with switched(not first):
        out.sum().backward()
    assert (_ops.launches() != before) == first


@each_direction
def test_a_call_without_dropout_is_recomputed_under_the_switch_as_it_was(device, first):
    """Another backend would save other tensors, which the checkpoint refuses."""
    with switched(first):
        step = Step(device, False, lambda q, v: sdpa(q[None], q[None], v[None])[0])
    before = _ops.launches()
    with switched(not first):
        step.check_backward()
    assert (_ops.launches() != before) == first


def test_under_vmap_it_is_an_error(device):
    with sdpa_memeff.enabled():
        step = Step(device, True, lambda q, v: torch.vmap(drop, randomness="different")(q[None], v[None])[0])
    with pytest.raises(RuntimeError, match="switched on or off between a checkpointed forward pass"):
        step.check_backward()


def test_a_forward_pass_or_a_graph_from_before_the_first_enable(device):
    script = f"""
import concurrent.futures, sys
sys.path[:0] = {[str(folder) for folder in (*Path(__file__).parents[:2], Path(sdpa_memeff.__file__).parents[1])]}
from test_recomputation import Step, drop, inputs, sdpa_memeff, traced
with concurrent.futures.ThreadPoolExecutor(1) as thread:
    steps = [thread.submit(Step, {device!r}, True).result(), Step({device!r}, True), Step({device!r}, False)]
compiled = traced(drop)
compiled(*inputs({device!r}))
sdpa_memeff.enable()
for step in steps:
    step.check_backward()
Step({device!r}, True, compiled).check_backward()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
