"""Compares random calls of sdpa_memeff with float64, in several processes that share the device."""

import argparse
import dataclasses
import functools
import itertools
import os
import sys
import time
from collections.abc import Iterator

import torch

import sdpa_memeff
from fuzzer import cases, drawing, trial, workers
from fuzzer.cases import Case
from fuzzer.summary import Summary


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/soak", description=__doc__)
    add = parser.add_argument
    add("--seconds", type=float, default=60, help="start no case after this long (default: 60)")
    add("--cases", type=int, help="stop after this many")
    add("--workers", type=int, default=2, help="processes; each takes up to 8 GB of a GPU (default: 2)")
    add("--seed", type=int, default=0, help="decides every case (default: 0)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="the CPU gets small cases (default: cuda)")
    add("--only", type=cases.parse_fields, default={}, metavar="'FIELD=VALUE ...'", help="run only such cases")
    add(
        "--replay", type=Case.parse, metavar="'CASE'", help="run this case, once in each worker unless --cases is given"
    )
    add("--patience", type=float, default=60, help="seconds after which a case has hung (default: 60)")
    add("--no-trace", action="store_true", help="never run the profiler, and so count no kernels")
    add("--verbose", action="store_true", help="also print the cases that pass")
    options = parser.parse_args(argv)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; --device cpu tests the CPU kernels")
    return options


def chosen_cases(options: argparse.Namespace) -> Iterator[Case]:
    if options.replay:
        yield from itertools.repeat(options.replay, options.cases or options.workers)
        return
    end = time.monotonic() + options.seconds
    indices = itertools.takewhile(lambda _: time.monotonic() < end, itertools.count())
    drawn = (drawing.draw(options.seed, index, options.device) for index in indices)
    wanted = (case for case in drawn if options.only.items() <= dataclasses.asdict(case).items())
    yield from itertools.islice(wanted, options.cases)


def main(argv: list[str] | None = None) -> int:
    options, summary = parse(argv), Summary()
    os.environ.setdefault("OMP_NUM_THREADS", "2")  # For the workers.
    print(f"Soaking {os.path.dirname(sdpa_memeff.__file__)} on {options.device}, seed {options.seed}", flush=True)
    # The profiler changes the kernels' timing, so only every second worker runs it.
    traces = [index % 2 == 1 and not options.no_trace for index in range(options.workers)]
    trials: list[workers.Trial] = [functools.partial(trial.run_case, device=options.device, trace=t) for t in traces]
    for case, outcome in workers.run(chosen_cases(options), trials, options.patience):
        summary.add(case, outcome)
        if outcome.faults:
            device = " --device cpu" * (options.device == "cpu")
            print(f"FAILED tools/soak{device} --replay '{case}'", *outcome.faults, sep="\n  ", flush=True)
        elif options.verbose:
            print(outcome.skipped or f"ok {max(outcome.shares.values()):.2f}", case, flush=True)
    print(summary)
    return int(summary.failed > 0 or summary.judged == 0)


if __name__ == "__main__":
    sys.exit(main())
