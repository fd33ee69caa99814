"""Shows how much a call slows while other streams hold 8 multiprocessors, as NCCL's kernels do during training."""

import argparse
import statistics
from functools import partial

import torch

from benchmarks.options import add_names, chosen_workloads, machine, require_stock_pytorch_on_a_gpu
from benchmarks.timing import using
from benchmarks.trial import Trial, sdpa
from sdpa_memeff._diagnostics.measure import Step

GPU = torch.device("cuda")
HELD, TURNS = 8, 5
CYCLES_PER_MS = 2_000_000  # Or a little more than a GPU has.


def time_beside(step: Step, holders: list[torch.cuda.Stream], hold_ms: float = 0) -> float:
    """A sleeping kernel is small, but keeps out a block that needs all of its multiprocessor's registers."""
    torch.cuda.synchronize()
    for stream in holders:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(int(CYCLES_PER_MS * (hold_ms + 1)))
    torch.cuda._sleep(CYCLES_PER_MS)  # The host gets ahead.
    start = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
    step()
    end = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
    torch.cuda.synchronize()
    return start.elapsed_time(end)


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    add_names(parser)
    chosen = chosen_workloads(parser, parser.parse_args(argv).names or ["plain"])
    require_stock_pytorch_on_a_gpu(parser)
    print(machine(GPU))
    holders = [torch.cuda.Stream() for _ in range(HELD)]
    for _, w in chosen:
        step, cells = partial(Trial(w, GPU).step, sdpa(w), w.dropout), []
        for backend in ("ours", "cuDNN"):
            with using(backend), torch.autograd.set_multithreading_enabled(False):
                step()
                alone = statistics.median(time_beside(step, []) for _ in range(TURNS))
                beside = statistics.median(time_beside(step, holders, 3 * alone) for _ in range(TURNS))
            cells.append(f"{backend} {alone:7.3f} ms, slowed {beside / alone:.2f}x")
        print(f"{w.name:22}", *cells, sep="   ", flush=True)
    return 0
