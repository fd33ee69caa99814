"""Shows how our time and memory grow with ten times the batch, and with ten times the visible pairs."""

import argparse
from dataclasses import replace
from functools import partial

import torch

from benchmarks.options import add_names, chosen_workloads, machine
from benchmarks.timing import in_turns, using
from benchmarks.trial import Trial, sdpa
from benchmarks.workloads import Workload, window
from sdpa_memeff._diagnostics.measure import default_device, peak_mib

TURNS = 9
NARROW = Workload("window", 1, 32, 16384, 16384, 128, mask=partial(window, size=400))
WIDE = replace(NARROW, mask=partial(window, size=4600))


def growth(small: Workload, large: Workload) -> tuple[float, float]:
    """Of the time and of the peak memory."""
    device = default_device()
    short, long = (partial(Trial(w, device).step, sdpa(w), w.dropout) for w in (small, large))
    with using("ours"), torch.autograd.set_multithreading_enabled(False):
        times = in_turns([("ours", long, 2), ("ours", short, 20)], device, TURNS)  # Bursts of about the same length.
        return (times[0] / times[1]).median().item(), peak_mib(long, device) / peak_mib(short, device)


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    add_names(parser)
    chosen = chosen_workloads(parser, parser.parse_args(argv).names)
    if not torch.cuda.is_available():
        parser.error("these workloads need a GPU")
    print(machine(default_device()))
    pairs = [(w, replace(w, batch=10 * w.batch)) for _, w in chosen]
    for small, large in [*pairs, (NARROW, WIDE)]:
        time, memory = growth(small, large)
        print(f"{small.name:22} {time:5.1f}x the time {memory:5.1f}x the memory", flush=True)
    return 0
