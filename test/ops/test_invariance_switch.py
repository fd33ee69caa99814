"""batch_invariant() gets every call to our kernels, or raises."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import sdpa_memeff
from sdpa_memeff import _ops, batch_invariant
from support import FP32, check, our_kernels, sdpa

pytestmark = pytest.mark.one_family
aten = torch.ops.aten


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_overlapping_blocks_keep_it_on_until_the_last_has_ended(order):
    blocks, tag = [batch_invariant() for _ in order], torch.compiler.config.cache_key_tag
    for block in blocks:
        block.__enter__()
    for place in order:
        assert _ops.is_batch_invariant() and sdpa_memeff.is_enabled()
        blocks[place].__exit__(None, None, None)
    assert not _ops.is_batch_invariant() and not sdpa_memeff.is_enabled()
    assert torch.compiler.config.cache_key_tag == tag


def test_the_compilers_caches_tell_it_from_being_enabled():
    with sdpa_memeff.enabled():
        outside = torch.compiler.config.cache_key_tag
        with pytest.raises(KeyError), batch_invariant():
            assert torch.compiler.config.cache_key_tag not in ("", outside)
            raise KeyError
        assert torch.compiler.config.cache_key_tag == outside and not _ops.is_batch_invariant()


def test_it_outranks_the_default_rules_and_pytorchs_flags(make):
    tensors = make.qkv(1, 2, 128, 128, 128)  # By default PyTorch keeps this call, on any device.
    with batch_invariant():
        check(*tensors, grads="")
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], set_priority=True):
            check(*tensors)
        assert _ops.explain(*tensors).reason == "batch invariance is on"


def test_a_call_that_cannot_be_ours_raises(make, device):
    q = make.randn(1, 2, 8, 8).contiguous()
    flash = aten._scaled_dot_product_flash_attention if q.is_cuda else aten._scaled_dot_product_flash_attention_for_cpu
    jagged = torch.nested.nested_tensor([q[0].transpose(0, 1)] * 2, layout=torch.jagged).transpose(1, 2)
    with batch_invariant():
        for function, tensor, reason in ((sdpa, q.double(), "dtype"), (flash, q, "flash"), (sdpa, jagged, "nested")):
            with pytest.raises(RuntimeError, match=f"cannot make this call batch-invariant.*{reason}"):
                function(tensor, tensor, tensor)
        assert sdpa(*[q.to("meta")] * 3).is_meta
        sdpa_memeff.disable()
        with pytest.raises(RuntimeError, match="cannot make this call batch-invariant.*disabled"):
            sdpa(q, q, q)
    check(q, q, q, grads="", run=lambda *t: torch.ops.sdpa_memeff.attention(*t[:3])[0])
    assert flash(q, q, q)[0].shape == q.shape


@pytest.mark.parametrize("forward_inside", [False, True])
def test_a_backward_pass_follows_its_forward_pass(make, forward_inside):
    q, seen = make.randn(1, 2, 40, 16, dtype=FP32).requires_grad_(), []
    first, second = (batch_invariant(), sdpa_memeff.enabled())[:: 1 if forward_inside else -1]
    with first:
        out = sdpa(q, q, q)
    out.grad_fn.register_prehook(lambda _: seen.append(_ops.is_batch_invariant()))
    with second:
        out.sum().backward()
    assert seen == [forward_inside]


@pytest.mark.parametrize("reentrant", [False, True])
def test_so_does_a_checkpoints_recomputation(make, reentrant):
    q, outs = make.randn(1, 2, 300, 16, dtype=FP32).requires_grad_(), []

    def layer(q):
        outs.append(sdpa(q, q, q))
        return outs[-1].sin()

    with batch_invariant():
        loss = checkpoint(layer, q, use_reentrant=reentrant).sum()
    with our_kernels(backward=True):
        loss.backward()
    assert torch.equal(*outs)


def test_a_compiled_function_has_one_graph_inside_and_one_outside(make):
    with batch_invariant():  # The first block of a process forgets every graph.
        torch.compiler.reset()
    tensors, counter = make.qkv(1, 2, 40, 40, 16), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *tensors: sdpa(*tensors), backend=counter, fullgraph=True)
    for _ in range(2):
        before = _ops.launches()
        compiled(*tensors)
        assert _ops.launches() == before
        with batch_invariant(), our_kernels():
            assert torch.equal(compiled(*tensors), sdpa(*tensors))
    assert counter.frame_count == 2


def run_fresh(program, **variables):
    environment = os.environ | {"PYTHONPATH": str(Path(sdpa_memeff.__file__).parents[1]), **variables}
    process = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_a_function_that_was_compiled_before_the_import_is_ours_too():
    run_fresh("""
import torch
q = torch.ones(1, 2, 8, 8)
compiled = torch.compile(lambda: torch.nn.functional.scaled_dot_product_attention(q, q, q), backend="aot_eager")
compiled()
from sdpa_memeff import _ops, batch_invariant
with batch_invariant():
    compiled()
assert _ops.launches() == (1, 0)
""")


def test_the_environment_variable_is_a_block_that_never_ends():
    program = """
import sys
from sdpa_memeff import _ops, batch_invariant, is_enabled
with batch_invariant():
    pass
assert _ops.is_batch_invariant() and is_enabled() and "torch._dynamo" not in sys.modules
"""
    run_fresh(program, SDPA_MEMEFF_BATCH_INVARIANT="1")
