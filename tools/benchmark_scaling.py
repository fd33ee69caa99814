"""Shows how our time and memory grow with ten times the batch, and with ten times the visible pairs.

A GPU slows under sustained load, so the two sizes take turns, in bursts of about the same length.
"""

import argparse
import statistics
from dataclasses import replace
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff
from benchmark import NAMES_HELP, Trial, choose, sdpa
from sdpa_memeff._measure import default_device, device_name, mean_ms, peak_mib
from workloads import Workload, window

TURNS = 9
NARROW = Workload("window", 1, 32, 16384, 16384, 128, mask=partial(window, size=400))
WIDE = replace(NARROW, mask=partial(window, size=4600))


def growth(small: Workload, large: Workload) -> tuple[float, float]:
    """Of the time and of the peak memory."""
    device = default_device()
    short, long = (partial(Trial(w, device).step, sdpa(w), w.dropout) for w in (small, large))
    with (
        sdpa_memeff.enabled(),
        sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION),
        torch.autograd.set_multithreading_enabled(False),
    ):
        short(), long()
        time = statistics.median(mean_ms(long, device, 2) / mean_ms(short, device, 20) for _ in range(TURNS))
        return time, peak_mib(long, device) / peak_mib(short, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=NAMES_HELP)
    chosen = choose(parser, parser.parse_args().names)
    if not torch.cuda.is_available():
        parser.error("these workloads need a GPU")
    print(f"{device_name(default_device())}, torch {torch.__version__}")
    pairs = [(w, replace(w, batch=10 * w.batch)) for _, w in chosen]
    for small, large in [*pairs, (NARROW, WIDE)]:
        time, memory = growth(small, large)
        print(f"{small.name:22} {time:5.1f}x the time {memory:5.1f}x the memory", flush=True)


if __name__ == "__main__":
    main()
