"""What each rank of test_distributed.py runs: distributed_scenarios.py DEVICE RANK RANKS FOLDER."""

import contextlib
import copy
import datetime
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import _cp_options, context_parallel_unshard
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff
from support import BF16, assert_close, our_kernels, sdpa, textbook


class CausalLayer(torch.nn.Module):
    def __init__(self, attend=sdpa):
        super().__init__()
        self.attend, self.project = attend, torch.nn.Linear(128, 3 * 128, bias=False)

    def forward(self, tokens):
        return self.attend(*self.project(tokens).chunk(3, -1), is_causal=True)


def ddp(mesh):
    layer, tokens = CausalLayer(), torch.randn(mesh.size(), 4, 20, 128)
    exact = copy.deepcopy(layer).double()
    exact.attend = textbook
    wrapped = torch.nn.parallel.DistributedDataParallel(layer)
    wrapped(tokens[dist.get_rank()]).square().mean().backward()
    exact(tokens.double()).square().mean().backward()
    assert_close(layer.project.weight.grad, exact.project.weight.grad)


def learns_when_compiled(model, mesh):
    backend = "inductor" if mesh.device_type == "cuda" else "aot_eager"
    compiled, optimizer = torch.compile(model, backend=backend), torch.optim.SGD(model.parameters(), lr=10)
    tokens, losses = torch.randn(8, 100, 128), []
    for _ in range(4):
        optimizer.zero_grad()
        (loss := compiled(tokens).float().square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.9 * losses[0], losses


def fsdp(mesh):
    precision = MixedPrecision(param_dtype=BF16, reduce_dtype=torch.float32)
    device = torch.empty(()).device
    model = FullyShardedDataParallel(CausalLayer(), mixed_precision=precision, use_orig_params=True, device_id=device)
    learns_when_compiled(model, mesh)


def fsdp2(mesh):
    policy = MixedPrecisionPolicy(param_dtype=BF16, reduce_dtype=torch.float32)
    learns_when_compiled(fully_shard(CausalLayer(), mesh=mesh, mp_policy=policy), mesh)


def compare_sharded(mesh, placement, mask, mask_placement, key_heads=4, attend=sdpa):
    tensors = [torch.randn(4, heads, 21, 8, requires_grad=True) for heads in (4, key_heads, key_heads)]
    tensors += [] if mask is None else [mask]
    placements = placement, placement, placement, mask_placement
    shards = [
        distribute_tensor(t.detach(), mesh, [p]).requires_grad_(t.requires_grad) for t, p in zip(tensors, placements)
    ]
    exact = [t.detach().double().requires_grad_() if t.requires_grad else t for t in tensors]
    out, want = attend(*shards, enable_gqa=True), textbook(*exact, enable_gqa=True)
    assert mesh.size() == 1 or out.placements == (placement,), out.placements
    assert_close(out.full_tensor(), want)
    out.sin().sum().backward()
    want.sin().sum().backward()
    for shard, tensor in zip(shards, exact, strict=True):
        if tensor.requires_grad:
            assert_close(shard.grad.full_tensor(), tensor.grad)


def dtensor_grouped_heads(mesh):
    compare_sharded(mesh, Shard(1), None, None, key_heads=2)


def dtensor_ranks_that_do_not_divide_the_key_heads(mesh):
    """Cut evenly, 12 query heads would leave rank 1 with six, and one of the two K/V heads that they read."""
    for placements in ([Shard(1)] * 3, [Shard(1), Replicate(), Replicate()], [Replicate()] * 3):
        *tensors, grad = (torch.randn(1, heads, 21, 8) for heads in (12, 3, 3, 12))
        shards = [distribute_tensor(t, mesh, [p]).detach().requires_grad_() for t, p in zip(tensors, placements)]
        exact = [tensor.double().requires_grad_() for tensor in tensors]
        out, want = sdpa(*shards, enable_gqa=True), textbook(*exact, enable_gqa=True)
        gradients = torch.autograd.grad(out, shards, distribute_tensor(grad, mesh, [Shard(1)]))
        for got, expected in zip([out, *gradients], [want, *torch.autograd.grad(want, exact, grad.double())]):
            assert_close(got.full_tensor(), expected)


def dtensor_learned_bias(mesh):
    compare_sharded(mesh, Shard(1), torch.randn(1, 4, 21, 21, requires_grad=True), Shard(1))
    compare_sharded(mesh, Shard(0), torch.randn(1, 4, 21, 21, requires_grad=True), Replicate())


def dtensor_bool_mask(mesh):
    compare_sharded(mesh, Shard(1), torch.rand(4, 1, 21, 21) < 0.7, Replicate())


def dtensor_compiled(mesh):
    compiled = torch.compile(lambda *tensors, **options: sdpa(*tensors, **options), backend="aot_eager", fullgraph=True)
    compare_sharded(mesh, Shard(1), torch.randn(1, 4, 21, 21, requires_grad=True), Shard(1), attend=compiled)


def ring(mesh, length, *, is_causal=True, balanced=True, dropout_p=0.0, between=lambda: None):
    """`length` is each rank's. V is narrower than Q, so that the default rules give us the call on the CPU too."""
    *tensors, grad = (torch.randn(2, 2, length * mesh.size(), width) for width in (16, 16, 8, 8))
    exact = [tensor.double().requires_grad_() for tensor in tensors]
    want = textbook(*exact, is_causal=is_causal)
    want.backward(grad.double())
    buffers, _cp_options.enable_load_balance = [*tensors, grad], balanced
    with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * 4, no_restore_buffers=set(buffers)):
        tensors = [tensor.requires_grad_() for tensor in tensors]
        out = torch.nn.functional.scaled_dot_product_attention(*tensors, dropout_p=dropout_p, is_causal=is_causal)
        between()
        out.backward(grad)
        results = context_parallel_unshard(mesh, [out, *(tensor.grad for tensor in tensors)], [2] * 4)
    for got, expected in zip(results, [want, *(tensor.grad for tensor in exact)], strict=True):
        assert_close(got, expected)


def context_parallel_ring(mesh):
    ring(mesh, 64)


def context_parallel_with_any_length(mesh):
    for length in (2, 32, 50, 200):  # Load balancing halves them.
        ring(mesh, length)
    for is_causal in (False, True):
        ring(mesh, 37, is_causal=is_causal, balanced=False)


def context_parallel_refuses_the_gradients_of_dropout(mesh):
    for between in (sdpa_memeff.enable, sdpa_memeff.disable):
        with sdpa_memeff.enabled():
            ring(mesh, 20, between=between)
        if mesh.size() > 1:
            with sdpa_memeff.enabled(), pytest.raises(RuntimeError, match="with dropout would give wrong gradients"):
                ring(mesh, 20, dropout_p=0.5, between=between)


FORCED = [
    *(ddp, fsdp, fsdp2),
    *(dtensor_grouped_heads, dtensor_learned_bias, dtensor_bool_mask, dtensor_compiled),
    dtensor_ranks_that_do_not_divide_the_key_heads,
    context_parallel_ring,
]
UNDER_DEFAULT_FLAGS = [context_parallel_with_any_length, context_parallel_refuses_the_gradients_of_dropout]


def main(device, rank, ranks, folder):
    backend, patience = "nccl" if device == "cuda" else "gloo", datetime.timedelta(seconds=300)
    dist.init_process_group(backend, f"file://{folder}/store", patience, int(ranks), int(rank))
    mesh, failures = init_device_mesh(device, (int(ranks),)), {}
    torch.set_default_device(device)
    for scenario in FORCED + UNDER_DEFAULT_FLAGS:
        flags = sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION) if scenario in FORCED else contextlib.nullcontext()
        torch.manual_seed(0)
        try:
            with sdpa_memeff.enabled(), flags, our_kernels(backward=True):
                scenario(mesh)
            failures[scenario.__name__] = ""
        except Exception:
            failures[scenario.__name__] = traceback.format_exc()
    Path(folder, f"{rank}.json").write_text(json.dumps(failures))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
