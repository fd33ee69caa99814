"""Which devices this build has kernels for, and the warnings about the others."""

import ctypes
import functools
import os
import warnings
from typing import Any

import torch

from sdpa_memeff import _library
from sdpa_memeff._torch.patches import Patch

Capability = tuple[int, int]

_verdicts: dict[torch.device, bool] = {}


def has_kernels(device: torch.device) -> bool:
    """Whether `attention` runs on our kernels there. It warns the first time that it says no."""
    if device not in _verdicts:
        problem = _why_no_kernels(device)
        _verdicts[device] = problem is None
        if problem:
            consequence = "attention(), mask objects and the integrations use PyTorch's attention"
            warnings.warn(f"sdpa_memeff: {consequence} on {device}: {problem}", stacklevel=3)
    return _verdicts[device]


def efficient_is_switched_on() -> bool:
    return torch.backends.cuda.mem_efficient_sdp_enabled()


def _make_constant(decorators: Any) -> None:
    for function in (has_kernels, efficient_is_switched_on):
        decorators.assume_constant_result(function)


CONSTANT_IN_GRAPHS = Patch("torch._dynamo.decorators", _make_constant)


def _why_no_kernels(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None if device.type in ("cpu", "meta") else "it has kernels only for the CPU and CUDA."
    if (device.index or 0) >= torch.cuda.device_count():  # A fake tensor, in a graph for another machine.
        return None
    return why_not_built(torch.cuda.get_device_capability(device))


def why_not_built(capability: Capability) -> str | None:
    """Machine code runs on later minor versions of its own major version."""
    major, minor = capability
    if any(built // 10 == major and built % 10 <= minor for built in _library.build_info().architectures):
        return None
    if major < 8:
        return f"its kernels need sm80 or later, and the GPU is sm{major}{minor}."
    fix = f"With nvcc on PATH and TORCH_CUDA_ARCH_LIST={major}.{minor}, run: {_library.REBUILD}"
    return f"this build has no kernels for sm{major}{minor}. {fix}"


@functools.cache
def warn_of_gpus_without_kernels() -> None:
    """Once. The driver's numbers for the GPUs are not CUDA's, so where some are hidden it only warns if all lack."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if torch.version.cuda is None or visible in ("", "-1"):
        return
    problems = [why_not_built(capability) for capability in sorted(_installed_gpus())]
    if any(problems) and (visible is None or all(problems)):
        reasons = " ".join(filter(None, problems))
        warnings.warn(f"sdpa_memeff can take no attention call on a GPU of this machine: {reasons}", stacklevel=3)


def _installed_gpus() -> set[Capability]:
    """Asks the driver's management library, because a process that has asked CUDA cannot use it after a fork."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return set()
    if nvml.nvmlInit_v2() != 0:
        return set()
    found, count = set(), ctypes.c_uint(0)
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    for index in range(count.value):
        gpu, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
        if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(gpu)) != 0:
            continue  # One that this process may not use.
        if nvml.nvmlDeviceGetCudaComputeCapability(gpu, ctypes.byref(major), ctypes.byref(minor)) == 0:
            found.add((major.value, minor.value))
    nvml.nvmlShutdown()
    return found
