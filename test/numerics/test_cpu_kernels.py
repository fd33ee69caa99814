"""What only the CPU kernels have: a choice of instruction set, and a number of threads."""

import os
import subprocess
import sys

import pytest
import torch

from support import Inputs, check, differentiate, dropout_factors, each_dtype, sdpa, textbook

pytestmark = pytest.mark.usefixtures("efficient")


@each_dtype
def test_every_inner_loop(dtype):
    make, keep = Inputs("cpu"), dropout_factors((2, 2, 83, 301), 0.2, "cpu", seed=1)
    visible = make.coin(83, 301)

    def run(q, k, v, bias):
        torch.manual_seed(1)
        return torch.ops.sdpa_memeff.attention(q, k, v, visible, bias, dropout_p=0.2)[0]

    def reference(*tensors):
        return textbook(*tensors, visible=visible, keep=keep)

    tensors = *make.qkv(2, 2, 83, 301, 37, dtype), make.randn(2, 1, 83, 301, dtype=dtype)
    check(*tensors, grads="qkvm", run=run, reference=reference)


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_older_instruction_sets(capability):
    if capability == "avx2" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("AVX2 is not an older instruction set here")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::test_every_inner_loop"]
    child = subprocess.run(
        command, env=os.environ | {"ATEN_CPU_CAPABILITY": capability}, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stdout


@pytest.mark.parametrize("bias_shape", [(2, 4, 200, 600), (1, 1, 200, 600), (1, 4, 1, 600)], ids=str)
def test_bits_do_not_depend_on_the_number_of_threads(bias_shape):
    make, threads, results = Inputs("cpu"), torch.get_num_threads(), []
    tensors = *make.qkv(2, 4, 200, 600, 32, torch.float32, key_heads=1), make.randn(*bias_shape, dtype=torch.float32)
    try:
        for count in (1, 2, 5):  # Five threads for two heads of K take the backward pass that sweeps twice.
            torch.set_num_threads(count)
            torch.manual_seed(0)
            results.append(differentiate(sdpa, tensors, "qkvm", lambda _: tensors[:1], dropout_p=0.1, enable_gqa=True))
    finally:
        torch.set_num_threads(threads)
    assert [name for other in results[1:] for name in other if not torch.equal(other[name], results[0][name])] == []
