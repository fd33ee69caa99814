"""Times the calls that the host limits: a tiny one, and the shortest training workloads. The backends take turns."""

import argparse
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.options import chosen_workloads, machine, require_stock_pytorch_on_a_gpu
from benchmarks.report import table
from benchmarks.timing import in_turns
from benchmarks.trial import Trial, sdpa
from benchmarks.workloads import BF16, FP32, Workload, causal
from sdpa_memeff import masks
from sdpa_memeff._diagnostics.measure import Step

CPU, GPU = torch.device("cpu"), torch.device("cuda")
TURNS, TINY_TURNS, CALLS = 15, 61, 100
TINY = Workload("tiny", 1, 2, 128, 128, 64)
TINY_FORMS = ["No mask", "Bool mask", "Mask object", "With gradients", "Training step"]
SHORTEST = ["t5-cross", "sdxl-cross"]


def tiny_call_rows(w: Workload) -> list[list[str]]:
    attend, training = sdpa(w), Trial(replace(w, train=True), GPU)
    q, k, v, mask = Trial(replace(w, mask=causal), GPU).inputs

    def steps(mask_object: Any) -> list[Step]:
        inferring = [partial(attend, q, k, v, form, 0.0) for form in (None, mask, mask_object)]
        return [*inferring, partial(attend, *training.inputs, 0.0), partial(training.step, attend, 0.0)]

    entrants = [(name, step, CALLS) for name, m in (("efficient", mask), ("ours", masks.causal())) for step in steps(m)]
    with torch.autograd.set_multithreading_enabled(False):
        stock, ours = 1e3 * in_turns(entrants, CPU, TINY_TURNS).unflatten(0, (2, -1))
    dtype = str(w.dtype).removeprefix("torch.")
    rows = {f"{dtype}, efficient": stock, f"{dtype}, ours": ours, "Ours over efficient, median of turns": ours / stock}
    return [[name, *(f"{cell:.3g}" for cell in times.median(1).values)] for name, times in rows.items()]


def workload_row(w: Workload) -> list[str]:
    step = partial(Trial(w, GPU).step, sdpa(w), w.dropout)
    times = 1e3 * in_turns([(backend, step, CALLS) for backend in ("efficient", "cuDNN", "ours")], GPU, TURNS)
    speedups = times[:2].amin(0) / times[2]
    return [
        w.name,
        *(f"{t:.0f}" for t in times.median(1).values),
        f"{speedups.median():.2f}x",
        f"{speedups.min():.2f}x",
    ]


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.parse_args(argv)
    require_stock_pytorch_on_a_gpu(parser)
    print(f"{machine(GPU)}, in microseconds\n")
    rows = [row for dtype in (BF16, FP32) for row in tiny_call_rows(replace(TINY, dtype=dtype))]
    print(table(["", *TINY_FORMS], rows), end="\n\n")
    header = ["Workload", "Efficient", "cuDNN", "Ours", "Over the best", "In the worst turn"]
    print(table(header, (workload_row(w) for _, w in chosen_workloads(parser, SHORTEST))))
    return 0
