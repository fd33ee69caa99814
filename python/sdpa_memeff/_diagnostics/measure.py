"""Time, peak memory and error of a piece of work, on either kind of device."""

import itertools
import os
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

Step = Callable[[], object]


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    models = (line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    model = next(models, platform.machine()).split(":")[-1].strip()
    threads = torch.get_num_threads()
    return f"{model} ({threads} thread{'s' if threads > 1 else ''})"


def mean_ms(step: Step, device: torch.device, repeats: int) -> float:
    """The mean time of so many steps, run back to back."""
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record(stream)
        for _ in range(repeats):
            step()
        end.record(stream)
        end.synchronize()
        return start.elapsed_time(end) / repeats
    began = time.perf_counter()
    for _ in range(repeats):
        step()
    return 1e3 * (time.perf_counter() - began) / repeats


def median_ms(step: Step, device: torch.device) -> float:
    """The median of five batches of about 10 ms each, after a warm-up."""
    fewest = 2 if device.type == "cuda" else 1  # On a GPU, the second step hides the first one's launch.
    mean_ms(step, device, fewest)
    repeats = max(fewest, min(100, int(10 / mean_ms(step, device, fewest))))
    if device.type == "cuda":
        time.sleep(0.15)  # A GPU slows under sustained load, which would favour whoever runs first.
    return statistics.median(mean_ms(step, device, repeats) for _ in range(5))


def peak_mib(step: Step, device: torch.device) -> float:
    """The most tensor memory that one step holds at a time, beyond what was there before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return (torch.cuda.max_memory_allocated(device) - before) / 2**20
    # The CPU allocator keeps no statistics, but it reports to the profiler.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Above every level, or it logs each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate((size for _, size in changes), initial=0)) / 2**20


def relative_error(results: list[Tensor], references: list[Tensor]) -> float:
    """The largest relative distance, in the 2-norm, between a result and its reference. NaN if any is NaN."""
    errors = []
    for result, reference in zip(results, references):
        result, reference = result.detach().double(), reference.detach().double()
        errors.append((result - reference).norm() / reference.norm().clamp(min=1e-300))
    return torch.stack(errors).max().item()
