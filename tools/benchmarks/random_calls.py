"""Times random calls under PyTorch's default flags, with and without sdpa_memeff, and lists those that it slows.

Times are the GPU's alone, from a CUDA graph. 'ours' forces the efficient backend. 'auto' is not timed again: it takes
our time where the default flags give us the call, and PyTorch's elsewhere. The processes disturb each other, so a call
that seems slower is timed again with the GPU to itself. The output and dQ of each call's last head are checked against
float64. Calls on which PyTorch fails, or fails that check, are left out, and counted by reason.
"""

import argparse
import json
import multiprocessing
import re
import statistics
import sys
import warnings
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff
from benchmarks.options import add_score_std, machine, require_stock_pytorch_on_a_gpu
from benchmarks.random_workloads import draw
from benchmarks.trial import AGREEMENT, Trial, sdpa
from benchmarks.workloads import Workload
from sdpa_memeff._diagnostics.measure import Step, mean_ms

GPU = torch.device("cuda")
NOISE = 1.05
MOST_CACHED_BYTES = 2 << 30


@dataclass
class Result:
    seed: int
    name: str
    default_ms: float
    ours_ms: float
    taken: bool  # Under the default flags.
    accurate: bool

    @property
    def auto_ms(self) -> float:
        return self.ours_ms if self.taken else self.default_ms

    @property
    def slower(self) -> bool:
        return self.ours_ms > NOISE * self.default_ms


def graph_ms(step: Step, exclusive: AbstractContextManager[object]) -> float:
    """The quickest of three bursts of about 4 ms, because another process may prepare its call during one."""
    step()  # cuDNN compiles a kernel now, which is most of this command's time.
    torch.cuda.synchronize()
    with exclusive:
        repeats = max(1, min(20, int(2 / mean_ms(step, GPU, 1))))
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        for _ in range(repeats):
            step()
        graph.capture_end()
        graph.replay()
        return min(mean_ms(graph.replay, GPU, 2) for _ in range(3)) / repeats


def is_accurate(trial: Trial) -> bool:
    return trial.error(sdpa(trial.w)) <= AGREEMENT[trial.w.dtype]


def start_worker() -> None:
    warnings.simplefilter("ignore")  # Each backend that refuses a call explains at length.
    torch.cuda.set_stream(torch.cuda.Stream())  # The default one cannot be captured.
    Trial(Workload("loads the libraries", 1, 1, 64, 64, 64, train=True), GPU)


def measure(seed: int, score_std: float, exclusive: AbstractContextManager[object]) -> Result | str:
    """Or why PyTorch gives no time to compare with. `exclusive` keeps the other processes from timing."""
    if torch.cuda.memory_reserved() > MOST_CACHED_BYTES:
        torch.cuda.empty_cache()
    w = replace(draw(seed), score_std=score_std)
    trial = Trial(w, GPU)
    step = partial(trial.step, sdpa(w), w.dropout)
    try:
        if not is_accurate(trial):
            return "PyTorch is inaccurate"
        default_ms = graph_ms(step, exclusive)
    except RuntimeError as error:
        return re.split(r"\.\s|\n", str(error))[0]
    with sdpa_memeff.enabled():
        taken = sdpa_memeff.explain(*trial.inputs, w.dropout, w.causal, enable_gqa=bool(w.kv_heads)).taken
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return Result(seed, w.name, default_ms, graph_ms(step, exclusive), taken, is_accurate(trial))


def summary(results: list[Result], left_out: Counter[str]) -> str:
    lines = [f"{count} left out: {reason}" for reason, count in left_out.most_common()]
    if not results:
        return "\n".join([*lines, "no call was timed"])
    for column, time_of in (("auto", lambda r: r.auto_ms), ("ours", lambda r: r.ours_ms)):
        speedups = [r.default_ms / time_of(r) for r in results]
        lines.append(
            f"{column}: {statistics.geometric_mean(speedups):.2f}x in the geometric mean, {min(speedups):.2f}x at the "
            f"lowest, and over 5% slower on {sum(x < 1 / NOISE for x in speedups)} of {len(results)} calls"
        )
    for r in sorted(results, key=lambda r: r.default_ms / r.ours_ms):
        if r.slower or not r.accurate:
            notes = "" if r.taken else " (left to PyTorch)", "" if r.accurate else " INACCURATE"
            lines.append(
                f"{r.default_ms / r.ours_ms:.2f}x {r.ours_ms:7.3f} ms  seed {r.seed}: {r.name}{''.join(notes)}"
            )
    return "\n".join(lines)


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("--count", type=int, default=500, help="of calls (default: %(default)s)")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=4, help="processes, which take turns on the GPU")
    parser.add_argument("--json", type=Path, help="write every result here")
    add_score_std(parser)
    args = parser.parse_args(argv)
    require_stock_pytorch_on_a_gpu(parser)

    results: dict[int, Result] = {}
    left_out: Counter[str] = Counter()

    def keep(stage: str, result: Result | str) -> None:
        if isinstance(result, str):
            left_out[result] += 1
        else:
            results[result.seed] = result
        print(f"[{stage}] {getattr(result, 'name', result)}", file=sys.stderr, flush=True)
        if args.json:
            args.json.write_text(json.dumps([asdict(r) for r in results.values()], indent=1))

    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, spawn.Pool(args.jobs, start_worker) as pool:
        task = partial(measure, score_std=args.score_std, exclusive=manager.Lock())
        seeds = range(args.first_seed, args.first_seed + args.count)
        for done, result in enumerate(pool.imap_unordered(task, seeds), 1):
            keep(f"{done}/{args.count}", result)
        for seed in [r.seed for r in results.values() if r.slower and r.accurate]:
            del results[seed]
            keep("alone", pool.apply(task, (seed,)))
    print(f"{machine(GPU)}\n{summary([*results.values()], left_out)}")
    return not results or not all(r.accurate for r in results.values())
