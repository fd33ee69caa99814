"""The doctor's benchmark: a few common calls beside PyTorch's own choice, for a report from a GPU that we lack."""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sdpa_memeff._diagnostics.compare import compare_one, stock_pytorch
from sdpa_memeff._diagnostics.explain import Explanation, explain
from sdpa_memeff._diagnostics.record import Arguments, format_table
from sdpa_memeff._switch import enabled


class Workload(NamedTuple):
    name: str
    batch: int
    queries: int
    keys: int
    head_dim: int
    dtype: torch.dtype = torch.bfloat16
    mask: str = ""  # "causal", "padding" or "bias".
    trains: bool = False


class Timing(NamedTuple):
    name: str
    dtype: torch.dtype
    peer: str  # The backend that PyTorch chooses.
    peer_ms: float
    our_ms: float
    difference: float
    kernels: str
    is_taken: bool  # Under the default flags.


WORKLOADS = [
    Workload("plain d64", 4, 2048, 2048, 64),
    Workload("causal d128 training", 4, 2048, 2048, 128, mask="causal", trains=True),
    Workload("padded d64 training", 16, 512, 512, 64, mask="padding", trains=True),
    Workload("bias d32 training", 32, 384, 384, 32, mask="bias", trains=True),
    Workload("padded d128 decoding", 8, 1, 4096, 128, mask="padding"),
    Workload("fp32 d64 training", 4, 1024, 1024, 64, torch.float32, trains=True),
]
_SCORE_STD = 3  # As in trained models.


def measure(device: torch.device) -> list[Timing]:
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        return [_measure_one(workload, _arguments(workload, device)) for workload in WORKLOADS]


def table(timings: list[Timing]) -> str:
    def row(t: Timing) -> list[str]:
        times = f"{t.peer_ms:.3f} {t.peer}", f"{t.our_ms:.3f} {t.kernels}", f"{t.peer_ms / t.our_ms:.2f}x"
        return [t.name, *times, f"{t.difference:.0e}", "taken" if t.is_taken else "left"]

    return format_table(["call", "ms off", "ms on", "speed-up", "difference", "by default"], list(map(row, timings)))


def _arguments(w: Workload, device: torch.device) -> Arguments:
    heads, shrink = (16, 1) if device.type == "cuda" else (2, 8)
    batch, queries, keys = (-(-size // shrink) for size in (w.batch, w.queries, w.keys))

    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int, std: float = 1) -> Tensor:
        return torch.randn(shape, dtype=w.dtype, device=device, generator=generator).mul_(std).requires_grad_(w.trains)

    mask = random(1, heads, queries, keys) if w.mask == "bias" else None
    if w.mask == "padding":
        lengths = torch.linspace(keys, keys / 4, batch, device=device)
        mask = torch.arange(keys, device=device) < lengths.view(-1, 1, 1, 1)
    query = random(batch, heads, queries, w.head_dim, std=_SCORE_STD)
    key, value = (random(batch, heads, keys, w.head_dim) for _ in "kv")
    return Arguments(query, key, value, mask, None, w.mask == "causal", {"dropout_p": 0.0})


def _measure_one(workload: Workload, a: Arguments) -> Timing:
    def route() -> Explanation:
        return explain(a.query, a.key, a.value, a.mask, is_causal=a.is_causal)

    with enabled():
        is_taken = route().taken
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            kernels = str(route().family)
    with stock_pytorch():
        peer = route().backend
    stock, ours, difference = compare_one(a, is_direct=False)
    return Timing(workload.name, workload.dtype, peer, stock.ms, ours.ms, difference, kernels, is_taken)
