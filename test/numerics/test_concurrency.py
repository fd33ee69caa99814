"""Calls from several threads, on any stream, and on a GPU that is not the current one."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import BF16, FP32, Inputs, assert_close, check, differentiate, sdpa, textbook

pytestmark = pytest.mark.usefixtures("efficient")


def results_of(attend, tensors):
    return differentiate(attend, tensors, "qkv", lambda outputs: [tensors[0]])


def assert_right(results, tensors):
    exact = results_of(textbook, [t.double() if t.is_floating_point() else t for t in tensors])
    for name, result in results.items():
        assert_close(result, exact[name], name)


def masked_calls(make, count):
    shapes = [(100 + 70 * i, 64 * (1 + i // 2 % 2), (BF16, FP32)[i % 2]) for i in range(count)]
    return [(*make.qkv(2, 2, n, 300, head_dim, dtype), make.coin(2, 1, n, 300)) for n, head_dim, dtype in shapes]


def test_calls_from_several_threads(make):
    calls = masked_calls(make, 4) * 3
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda tensors: results_of(sdpa, tensors), calls))
    for result, tensors in zip(results, calls, strict=True):
        assert_right(result, tensors)


@pytest.mark.gpu
def test_every_kernel_waits_its_turn_on_a_side_stream(make):
    for tensors in masked_calls(make, 2):
        late = [torch.zeros_like(t) for t in tensors]
        results_of(sdpa, late)  # Loading a kernel can wait for the whole GPU.
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # A kernel on another stream would overtake this, and read zeros.
            results = results_of(sdpa, [copy.copy_(t) for copy, t in zip(late, tensors, strict=True)])
        torch.cuda.synchronize()
        assert_right(results, tensors)


def queued_behind_a_gate(calls, streams, cycles):
    """The results, and whether the gate held until all were queued. Or each call would end before the next began."""
    torch.cuda.synchronize()
    torch.cuda._sleep(cycles)
    gate, results = torch.cuda.current_stream().record_event(), []
    for tensors, stream in zip(calls, itertools.cycle(streams)):
        stream.wait_event(gate)
        with torch.cuda.stream(stream):
            results.append(results_of(sdpa, tensors))
    held = not gate.query()
    torch.cuda.synchronize()
    return results, held


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_calls_on_several_streams_share_no_workspace(make, dtype):
    calls = [(*make.qkv(1, 2, 300, 2000, 64, dtype), make.coin(300, 2000)) for _ in range(12)]
    streams = [torch.cuda.Stream() for _ in range(4)]
    attempts = (queued_behind_a_gate(calls, streams, 10**power) for power in (6, 8, 9, 10))
    results = next((results for results, held in attempts if held), None)
    assert results, "a call waited for the GPU"
    for result, tensors in zip(results, calls, strict=True):
        assert_right(result, tensors)


@pytest.mark.gpu
def test_gpu_that_is_not_the_current_one(device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for tensors in masked_calls(Inputs(f"{device}:1"), 2):
        check(*tensors)
    assert torch.cuda.current_device() == 0
