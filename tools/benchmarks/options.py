"""What the commands' arguments and headings have in common."""

import argparse
import warnings
from dataclasses import replace

import torch

import sdpa_memeff
from benchmarks.workloads import SUITES, Workload
from sdpa_memeff._diagnostics.measure import device_name


def add_names(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", help=f"workloads, or suites: {', '.join(SUITES)} (default: all)")


def add_score_std(parser: argparse.ArgumentParser) -> None:
    summary = "the scores' standard deviation; randn gives 1 (default: %(default)g)"
    parser.add_argument("--score-std", type=float, default=Workload.score_std, help=summary)


def chosen_workloads(
    parser: argparse.ArgumentParser, names: list[str], std: float = Workload.score_std
) -> list[tuple[str, Workload]]:
    """The named suites and workloads, or all, each with its suite's name."""
    everything = [(suite, replace(w, score_std=std)) for suite, members in SUITES.items() for w in members]
    if unknown := set(names) - set(SUITES) - {w.name for _, w in everything}:
        parser.error(f"no suite or workload is called {', '.join(sorted(unknown))}")
    return [(suite, w) for suite, w in everything if not names or suite in names or w.name in names]


def require_stock_pytorch_on_a_gpu(parser: argparse.ArgumentParser) -> None:
    if not torch.cuda.is_available():
        parser.error("these workloads need a GPU; `tools/benchmark cpu` measures the CPU kernels")
    if sdpa_memeff.is_enabled():
        parser.error("the peers must run on stock PyTorch: unset SDPA_MEMEFF")
    warnings.simplefilter("ignore")  # Each backend that refuses a call explains at length.


def machine(device: torch.device) -> str:
    return f"{device_name(device)}, torch {torch.__version__}"
