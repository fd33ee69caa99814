"""Times the calls that the host limits: a tiny one, and the shortest training workloads.

The host's speed drifts from second to second, so here the backends take turns, and each figure is a median of turns.
"""

import argparse
import contextlib
import operator
import statistics
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff
from benchmark import Trial, choose, require_stock_pytorch_on_a_gpu, sdpa
from sdpa_memeff import masks
from sdpa_memeff._measure import Step, device_name, mean_ms
from workloads import BF16, FP32, Workload, causal

GPU = torch.device("cuda")
TURNS, TINY_TURNS, CALLS = 15, 61, 100
TINY = Workload("tiny", 1, 2, 128, 128, 64)
SHORTEST = ["t5-cross", "sdxl-cross"]


@contextlib.contextmanager
def using(backend: str) -> Iterator[None]:
    choice = SDPBackend.CUDNN_ATTENTION if backend == "cuDNN" else SDPBackend.EFFICIENT_ATTENTION
    with sdpa_memeff.enabled() if backend == "ours" else contextlib.nullcontext(), sdpa_kernel(choice):
        yield


def queueing_us(step: Step) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(CALLS):
        step()
    return 1e6 * (time.perf_counter() - began) / CALLS


def tiny_call_rows(dtype: torch.dtype) -> Iterator[str]:
    plain = replace(TINY, dtype=dtype)
    inferring, masked, training = (
        Trial(w, GPU) for w in (plain, replace(plain, mask=causal), replace(plain, train=True))
    )

    def steps(backend: str) -> list[Step]:
        q, k, v, mask = masked.inputs
        return [
            partial(sdpa(plain), *inferring.inputs, 0.0),
            partial(sdpa(plain), q, k, v, mask, 0.0),
            partial(sdpa(plain), q, k, v, cast(Tensor, masks.causal()) if backend == "ours" else mask, 0.0),
            partial(sdpa(plain), *training.inputs, 0.0),
            partial(training.step, sdpa(plain), 0.0),
        ]

    turns: dict[str, list[list[float]]] = {"efficient": [], "ours": []}
    for _ in range(TINY_TURNS):
        for backend, times in turns.items():
            with using(backend), torch.autograd.set_multithreading_enabled(False):
                times.append([queueing_us(step) for step in steps(backend)])
    for backend, times in turns.items():
        cells = " | ".join(f"{statistics.median(column):.1f}" for column in zip(*times))
        yield f"| {str(dtype).removeprefix('torch.')}, {backend} | {cells} |"
    stock, ours = (zip(*times) for times in turns.values())
    ratios = (statistics.median(map(operator.truediv, *columns)) for columns in zip(ours, stock))
    yield f"| Ours over efficient, median of turns | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |"


def workload_row(w: Workload) -> str:
    step = partial(Trial(w, GPU).step, sdpa(w), w.dropout)
    turns: dict[str, list[float]] = {"efficient": [], "cuDNN": [], "ours": []}
    for _ in range(TURNS):
        for backend, times in turns.items():
            with using(backend):
                step()
                times.append(1e3 * mean_ms(step, GPU, CALLS))
    speedups = [min(peers) / ours for *peers, ours in zip(*turns.values())]
    cells = " | ".join(f"{statistics.median(times):.0f}" for times in turns.values())
    return f"| {w.name} | {cells} | {statistics.median(speedups):.2f}x | {min(speedups):.2f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.parse_args()
    require_stock_pytorch_on_a_gpu(parser)
    warnings.simplefilter("ignore")
    print(f"{device_name(GPU)}, torch {torch.__version__}, in microseconds", file=sys.stderr)

    print("| | No mask | Bool mask | Mask object | With gradients | Training step |\n| --- |" + " ---: |" * 5)
    for dtype in (BF16, FP32):
        print(*tiny_call_rows(dtype), sep="\n")
    print("\n| Workload | Efficient | cuDNN | Ours | Over the best | In the worst turn |\n| --- |" + " ---: |" * 5)
    for _, w in choose(parser, SHORTEST):
        print(workload_row(w), flush=True)


if __name__ == "__main__":
    main()
