"""Refits the planner's measured numbers on this GPU, and rewrites aten_ext/plan/tuning_h100.h.

Each round tries every number a little higher and lower, on the workloads and on new random calls. Wherever that changes
a call's plan, both plans are timed. A change is kept if it clearly speeds up the calls that it touches. The library
needs no rebuild between rounds, only afterwards.
"""

import argparse
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

import sdpa_memeff
from benchmarks import tuning_file
from benchmarks.options import chosen_workloads, machine, require_stock_pytorch_on_a_gpu
from benchmarks.random_workloads import draw
from benchmarks.trial import Trial, sdpa
from benchmarks.tuning_file import Proposal
from benchmarks.workloads import Workload
from sdpa_memeff import _ops

GPU = torch.device("cuda")
STEPS, TURNS = 3, 3
HEAD_START_CYCLES = 1_500_000  # Enough for the host to queue the steps.
TABLES = [
    "decode",
    "hopper_forward",
    "portable_forward",
    "short_backward",
    "hopper_backward",
    "portable_backward",
    "portable_dq",
    "portable_dkv",
]
MOST_ROWS = 64

Setting = Callable[[], None]


def plan_of(trial: Trial) -> _ops.Explanation:
    return _ops.explain(*trial.inputs, trial.w.dropout, trial.w.causal, enable_gqa=bool(trial.w.kv_heads))


def gpu_ms(trial: Trial, settings: Sequence[Setting]) -> list[float]:
    """The GPU's time alone under each setting, taking turns."""
    marks: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
    for _, setting in itertools.product(range(1 + TURNS), settings):
        setting()
        torch.cuda._sleep(HEAD_START_CYCLES)
        start = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        for _ in range(STEPS if len(marks) >= len(settings) else 1):  # The first turn is a warm-up.
            trial.step(sdpa(trial.w), trial.w.dropout)
        marks.append((start, torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))))
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) / STEPS for start, end in marks[len(settings) :]]
    return [statistics.median(times[index :: len(settings)]) for index in range(len(settings))]


def measure(w: Workload, values: list[float], proposals: list[Proposal]) -> None:
    """Adds this call's gain to each proposal that changes its plan."""
    trial = Trial(w, GPU)
    _ops.ops.set_tuning(values)
    settings: dict[str, Setting] = {plan_of(trial).plans: functools.partial(_ops.ops.set_tuning, values)}
    plans = []
    for proposal in proposals:
        changed = [*values[: proposal.index], proposal.value, *values[proposal.index + 1 :]]
        _ops.ops.set_tuning(changed)
        plans.append(plan_of(trial).plans)
        settings.setdefault(plans[-1], functools.partial(_ops.ops.set_tuning, changed))
    if len(settings) == 1:
        return
    present = next(iter(settings))
    times = dict(zip(settings, gpu_ms(trial, list(settings.values()))))
    for proposal, plan in zip(proposals, plans):
        if plan != present:
            proposal.gains[w.name] = math.log(times[present] / times[plan])


def fit(header: Path, workloads: Iterable[Workload]) -> None:
    text = header.read_text()
    numbers = tuning_file.read(text)
    proposals = list(tuning_file.propose(numbers))
    for w in workloads:
        measure(w, [number.value for number in numbers], proposals)
    chosen = tuning_file.choose(proposals)
    for proposal in chosen:
        number, gain = numbers[proposal.index], math.exp(statistics.mean(proposal.gains.values()))
        print(f"{number.name}: {number.value:g} -> {proposal.value:g}, {gain:.3f}x on {len(proposal.gains)} calls")
    print(f"{len(chosen)} of {len(numbers)} numbers changed", flush=True)
    header.write_text(tuning_file.rewrite(text, chosen))


def race_kernels(w: Workload) -> dict[str, float]:
    """Milliseconds as planned, and with each kernel forced that can run the call."""
    trial, names = Trial(w, GPU), ["planned"]
    for table, row in itertools.product(TABLES, range(MOST_ROWS)):
        _ops.ops.force_kernel(f"{table}:{row}")
        if any((kernel["kernel"], kernel["variant"]) == (table, row) for kernel in plan_of(trial).kernels):
            names.append(f"{table}:{row}")
    times = gpu_ms(trial, [functools.partial(_ops.ops.force_kernel, name) for name in ["", *names[1:]]])
    _ops.ops.force_kernel("")
    return dict(zip(names, times))


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--count", type=int, default=1000, help="of random calls a round (default: %(default)s)")
    parser.add_argument("--first-seed", type=int, default=10_000, help="past those of `random` (default: %(default)s)")
    parser.add_argument("--header", type=Path, default=tuning_file.HEADER)
    parser.add_argument("--kernels", nargs="+", metavar="WORKLOAD", help="only time every kernel on these workloads")
    args = parser.parse_args(argv)
    require_stock_pytorch_on_a_gpu(parser)
    print(machine(GPU))
    workloads = [w for _, w in chosen_workloads(parser, args.kernels or [])]
    with sdpa_memeff.enabled(), torch.autograd.set_multithreading_enabled(False):
        for w in workloads if args.kernels else ():
            print(w.name, *(f"{name:24}{ms:8.3f} ms" for name, ms in race_kernels(w).items()), sep="\n  ")
        seeds = itertools.count(args.first_seed)
        for _ in range(0 if args.kernels else args.rounds):
            fit(args.header, [*workloads, *map(draw, itertools.islice(seeds, args.count))])
    return 0
