"""A checkpointed call with dropout is recomputed by whoever ran it, however the switch has moved since."""

import concurrent.futures
import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import sdpa_memeff
from sdpa_memeff import _ops
from support import assert_close, sdpa

pytestmark = pytest.mark.one_family
each_checkpoint = pytest.mark.parametrize("reentrant", [False, True], ids=["plain", "reentrant"])
each_direction = pytest.mark.parametrize("first", [True, False], ids=["on_then_off", "off_then_on"])


def switched(on):
    return sdpa_memeff.enabled() if on else contextlib.nullcontext()


def drop(q, v):
    return sdpa(q, q, v, dropout_p=0.4)


class Step:
    """A forward pass. V is the identity, so the output shows the dropped weights, from which V's gradient follows."""

    def __init__(self, device, reentrant, layer=drop):
        q = torch.randn(1, 2, 32, 32, device=device, requires_grad=True)
        self.v = torch.eye(32, device=device).repeat(1, 2, 1, 1).requires_grad_()
        self.out = checkpoint(layer, q, self.v, use_reentrant=reentrant)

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
@each_direction
def test_a_compiled_function_under_a_checkpoint(device, reentrant, first):
    torch._dynamo.reset()
    with switched(first):
        step = Step(device, reentrant, torch.compile(drop, backend="aot_eager"))
    with switched(not first):
        step.check_backward()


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


def test_a_forward_pass_from_before_the_first_enable(device):
    script = f"""
import concurrent.futures, sys
sys.path[:0] = {[str(folder) for folder in (*Path(__file__).parents[:2], Path(sdpa_memeff.__file__).parents[1])]}
from test_recomputation import Step, sdpa_memeff
with concurrent.futures.ThreadPoolExecutor(1) as thread:
    steps = [thread.submit(Step, {device!r}, True).result(), Step({device!r}, True), Step({device!r}, False)]
sdpa_memeff.enable()
for step in steps:
    step.check_backward()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
