"""Timing in turns, because the host's speed drifts from second to second, and a GPU slows under sustained load."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff
from sdpa_memeff._diagnostics.measure import Step, mean_ms

STOCK = {"math": SDPBackend.MATH, "cuDNN": SDPBackend.CUDNN_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION}


@contextlib.contextmanager
def using(backend: str) -> Iterator[None]:
    """Forces "ours", or one of STOCK."""
    switch = sdpa_memeff.enabled() if backend == "ours" else contextlib.nullcontext()
    with switch, sdpa_kernel(STOCK.get(backend, SDPBackend.EFFICIENT_ATTENTION)):
        yield


def in_turns(entrants: Sequence[tuple[str, Step, int]], clock: torch.device, turns: int) -> torch.Tensor:
    """[entrants, turns]: milliseconds a step, for each backend, its step and the steps in a burst.

    By the CPU's clock, a step on the GPU takes as long as the host needs to queue it.
    """
    times = torch.empty(len(entrants), turns)
    for turn, (index, (backend, step, burst)) in itertools.product(range(turns), enumerate(entrants)):
        with using(backend):
            if turn == 0:
                step()  # A warm-up.
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[index, turn] = mean_ms(step, clock, burst)
    return times
