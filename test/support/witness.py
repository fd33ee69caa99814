"""Proof of whose kernel ran."""

import contextlib

import torch
from torch.profiler import ProfilerActivity, profile

from sdpa_memeff import _ops


@contextlib.contextmanager
def our_kernels(*, backward=False):
    """Fails unless the block launches our forward pass and, if asked, our backward pass."""
    before = _ops.launches()
    yield
    forwards, backwards = (now - then for now, then in zip(_ops.launches(), before, strict=True))
    assert forwards > 0, "our forward pass did not run"
    assert backwards > 0 or not backward, "our backward pass did not run"


def kernel_names(step):
    """The CUDA kernels that `step` launches, by the profiler. Slow."""
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        step()
        torch.cuda.synchronize()
    return {event.name for event in recording.events() if event.device_type == torch.autograd.DeviceType.CUDA}
