"""Memory with nothing mapped on either side, so that a stray access is a crash."""

import ctypes
import functools
import mmap
import types

import torch
from torch import Tensor

from fuzzer.cases import BUDGETS

_GRANULE = 2 << 20  # What the CUDA driver maps at a time.
_POISON = 0xFF  # NaN in every float type.
_u64 = ctypes.c_uint64


def _driver(function: str, *arguments: object) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise RuntimeError(f"{function} failed with CUDA driver error {status}")


def _gpu_bytes(address: int, size: int) -> Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    tensor = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    assert tensor.data_ptr() == address, "torch made a copy"
    return tensor


def _map_on_gpu(size: int, gap: int) -> Tensor:
    torch.zeros(1, device="cuda")  # Makes a context current.
    pinned, on_device, read_write, device = 1, 1, 3, torch.cuda.current_device()
    properties = (ctypes.c_int * 8)(pinned, 0, on_device, device)  # CUmemAllocationProp
    access = (ctypes.c_int * 3)(on_device, device, read_write)  # CUmemAccessDesc
    reserved, handle = _u64(), _u64()
    _driver("cuMemAddressReserve", ctypes.byref(reserved), _u64(gap + size + gap), _u64(_GRANULE), _u64(0), _u64(0))
    _driver("cuMemCreate", ctypes.byref(handle), _u64(size), properties, _u64(0))
    start = reserved.value + gap
    _driver("cuMemMap", _u64(start), _u64(size), _u64(0), handle, _u64(0))
    _driver("cuMemSetAccess", _u64(start), _u64(size), access, _u64(1))
    return _gpu_bytes(start, size)


def _map_on_cpu(size: int, gap: int) -> Tensor:
    whole = torch.frombuffer(mmap.mmap(-1, gap + size + gap), dtype=torch.uint8)
    for start in (0, gap + size):
        if ctypes.CDLL(None).mprotect(_u64(whole.data_ptr() + start), _u64(gap), 0):
            raise OSError("mprotect failed")
    return whole[gap : gap + size]


@functools.cache
def _arena(name: str, device: str, size: int) -> Tensor:
    """A small and a large one for each name, kept until the process ends."""
    return (_map_on_gpu if device == "cuda" else _map_on_cpu)(size, gap=4 * max(size, 4 * BUDGETS[device].elements))


def place(name: str, values: Tensor, strides: list[int], edge: str, misalign: bool) -> Tensor:
    """A copy whose "start" or "end" touches unmapped memory, as nearly as 16-byte alignment allows.

    Its gaps hold NaN. It lasts until the name is used again.
    """
    device, item = values.device.type, values.element_size()
    span = item * (1 + misalign + sum((size - 1) * stride for size, stride in zip(values.shape, strides)))
    size = span if span <= _GRANULE else max(span, 4 * BUDGETS[device].elements)
    arena = _arena(name, device, -(-size // _GRANULE) * _GRANULE).fill_(_POISON)
    start = 0 if edge == "start" else (arena.numel() - span) // 16 * 16
    return (
        arena[start : start + span].view(values.dtype)[int(misalign) :].as_strided(values.shape, strides).copy_(values)
    )


def poison_free_gpu_memory() -> None:
    """Or a repeated call would find the right values already there, in its results and its scratch memory."""
    for segment in torch.cuda.memory_snapshot():
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                _gpu_bytes(address, block["size"]).fill_(_POISON)
            address += block["size"]
