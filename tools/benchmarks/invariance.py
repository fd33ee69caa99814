"""Shows what batch_invariant() costs, on the prefill and the decoding steps of a model with grouped heads."""

import argparse
from collections.abc import Callable
from functools import partial

import torch

import sdpa_memeff
from benchmarks.options import machine, require_stock_pytorch_on_a_gpu
from benchmarks.timing import in_turns, using
from benchmarks.trial import Trial, sdpa
from benchmarks.workloads import Workload, left_pad

GPU = torch.device("cuda")
TURNS, BURST = 9, 5
CALLS = [
    Workload("prefill, 8 x 2048", 8, 32, 2048, 2048, 128, causal=True, kv_heads=8),
    Workload("prefill, 2 x 8192", 2, 32, 8192, 8192, 128, causal=True, kv_heads=8),
    Workload("decoding, 32 x 4096", 32, 32, 1, 4096, 128, kv_heads=8),
    Workload("decoding, 32 x 4096, padded", 32, 32, 1, 4096, 128, mask=left_pad, kv_heads=8),
    Workload("decoding, 1 x 32768", 1, 32, 1, 32768, 128, kv_heads=8),
]


def replay(graph: torch.cuda.CUDAGraph, owner_of_inputs: object) -> None:
    graph.replay()


def captured(w: Workload) -> Callable[[], object]:
    """The step as a CUDA graph, as a server would run it."""
    step, graph = partial(Trial(w, GPU).step, sdpa(w), w.dropout), torch.cuda.CUDAGraph()
    with using("ours"):
        step()
        with torch.cuda.graph(graph):
            step()
    return partial(replay, graph, step)


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.parse_args(argv)
    require_stock_pytorch_on_a_gpu(parser)
    print(machine(GPU))
    for w in CALLS:
        usual = captured(w)
        with sdpa_memeff.batch_invariant():
            invariant = captured(w)
        before, after = in_turns([("ours", usual, BURST), ("ours", invariant, BURST)], GPU, TURNS).median(1).values
        print(f"{w.name:30}{before:7.3f} ms, invariant {after:7.3f} ms: {after / before - 1:+.0%}", flush=True)
    return 0
