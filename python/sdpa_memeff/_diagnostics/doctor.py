"""Checks an installation from the library up, and names the fix for whatever is wrong."""

import importlib.metadata
import os
import platform
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from _sdpa_memeff_autoload import environment
from sdpa_memeff import _devices, _library
from sdpa_memeff._diagnostics import speed
from sdpa_memeff._diagnostics.compare import stock_pytorch
from sdpa_memeff._diagnostics.explain import explain
from sdpa_memeff._diagnostics.measure import device_name, relative_error
from sdpa_memeff._switch import enabled

# Several times the rounding error of each type, and far below what a wrong kernel gives.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class Finding(NamedTuple):
    topic: str
    text: str
    ok: bool = True

    def __str__(self) -> str:
        text = self.text.replace("\n", "\n" + " " * 20)
        return f"{'ok' if self.ok else 'PROBLEM':9}{self.topic:11}{text}"


def examine() -> Iterator[Finding]:
    yield Finding("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield Finding("torch", f"{torch.__version__}, {f'CUDA {torch.version.cuda}' if torch.version.cuda else 'CPU only'}")
    yield _examine_switch()
    try:
        _library.require()
    except _library.LibraryError as error:
        yield Finding("library", str(error), ok=False)
        return
    build = _library.build_info()
    kernels = f"CUDA {build.cuda} for {', '.join(f'sm{a}' for a in build.architectures)}" if build.cuda else "no CUDA"
    yield Finding("library", f"{_library.path()}\nbuilt for torch {build.torch}; CPU kernels and {kernels}")

    yield Finding("CPU", device_name(torch.device("cpu")))
    yield (self_test := _self_test(torch.device("cpu")))
    if not torch.cuda.is_available():
        if self_test.ok:
            yield _time(torch.device("cpu"))
        yield Finding("GPU", "none that torch can use")
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        yield from _examine_gpu(torch.device("cuda", index))


def _examine_switch() -> Finding:
    names = "SDPA_MEMEFF", environment.BATCH_INVARIANT
    for name in names:
        if environment.setting(name) is None:
            return Finding("switch", f"{name}={os.environ[name]!r} is not understood. Use 1 or 0.", ok=False)
    requests = " ".join(f"{name}={os.environ[name]}" for name in names if environment.setting(name))
    if not requests:
        return Finding("switch", "off until sdpa_memeff.enable(), or SDPA_MEMEFF=1")
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        cause = "TORCH_DEVICE_BACKEND_AUTOLOAD stops torch from loading us. Unset that"
    elif not importlib.metadata.entry_points(group="torch.backends", name="sdpa_memeff"):
        cause = "the package is not installed, so torch does not load it. Install it with pip"
    else:
        return Finding("switch", f"on, by {requests}")
    return Finding("switch", f"{requests} is set, but {cause}, or import sdpa_memeff in the script.", ok=False)


def _examine_gpu(device: torch.device) -> Iterator[Finding]:
    major, minor = torch.cuda.get_device_capability(device)
    topic, name = f"GPU {device.index}", f"{device_name(device)}, sm{major}{minor}"
    if problem := _devices.why_not_built((major, minor)):
        yield Finding(topic, f"{name} keeps PyTorch's kernels: {problem}", ok=major < 8)
    else:
        gpu = torch.cuda.get_device_properties(device)
        sizes = (
            f"{gpu.multi_processor_count} multiprocessors with {gpu.shared_memory_per_multiprocessor >> 10} KiB each"
        )
        yield Finding(topic, f"{name}, {sizes}, {gpu.total_memory / 2**30:.0f} GiB")
        yield (self_test := _self_test(device))
        if self_test.ok:
            yield _time(device)


def _time(device: torch.device) -> Finding:
    """A loss is no fault of the installation, but a result far from PyTorch's is."""
    try:
        timings = speed.measure(device)
    except torch.OutOfMemoryError:
        return Finding("speed", "not measured: the device has too little free memory")
    except RuntimeError as failure:
        return Finding("speed", f"failed: {failure}", ok=False)
    ok = all(timing.difference <= 2 * TOLERANCES[timing.dtype] for timing in timings)  # Each side has its own error.
    advice = "" if ok else "\nA result is too far from PyTorch's. Keep the backend off, and send us this output."
    return Finding("speed", speed.table(timings) + advice, ok)


def _self_test(device: torch.device) -> Finding:
    """A masked forward and backward across several tiles, in each type, against float64."""
    generator = torch.Generator().manual_seed(0)
    tensors = torch.randn(4, 2, 2, 300, 64, generator=generator)
    mask = (torch.rand(2, 1, 300, 300, generator=generator) < 0.7).tril() | torch.eye(300, dtype=torch.bool)

    def results(tensors: Tensor, mask: Tensor) -> list[Tensor]:
        query, key, value, grad = (t.detach().requires_grad_() for t in tensors)
        out = F.scaled_dot_product_attention(query, key, value, mask)
        return [t.cpu() for t in (out, *torch.autograd.grad(out, (query, key, value), grad))]

    parts, ok = [], True
    for dtype, tolerance in TOLERANCES.items():
        with stock_pytorch(), sdpa_kernel(SDPBackend.MATH):
            expected = results(tensors.to(dtype).double(), mask)
        inputs, name = tensors.to(device, dtype), str(dtype).removeprefix("torch.")
        try:
            with enabled(), sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
                route = explain(inputs[0], inputs[1], inputs[2], mask.to(device))
                error = relative_error(results(inputs, mask.to(device)), expected)
        except RuntimeError as failure:
            return Finding("self-test", f"{name} failed: {failure}\nRebuild with: {_library.REBUILD}", ok=False)
        parts.append(f"{name} {error:.0e} ({route.family or 'not taken: ' + route.reason})")
        ok = ok and route.taken and error <= tolerance
    advice = "" if ok else f"\nThat is wrong. Keep the backend off, and rebuild with: {_library.REBUILD}"
    return Finding("self-test", f"error against float64: {', '.join(parts)}{advice}", ok)
