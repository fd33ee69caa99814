"""What only the CPU kernels have: a choice of instruction set, and a number of threads."""

import contextlib
import itertools
import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from sdpa_memeff import batch_invariant
from support import FP32, Inputs, attend, check, differentiate, dropout_factors, each_dtype, sdpa, textbook

pytestmark = pytest.mark.usefixtures("efficient")


@each_dtype
@pytest.mark.parametrize("mode", [contextlib.nullcontext, batch_invariant])
def test_every_inner_loop(dtype, mode):
    make, keep = Inputs("cpu"), dropout_factors((2, 2, 83, 301), 0.2, "cpu", seed=1)
    visible, score = make.coin(83, 301), {"softcap": 3.0, "alibi_slopes": make.slopes(2)}

    def run(q, k, v, bias):
        torch.manual_seed(1)
        return torch.ops.sdpa_memeff.attention(q, k, v, visible, bias, dropout_p=0.2, **score)[0]

    def reference(*tensors):
        return textbook(*tensors, visible=visible, keep=keep, **score)

    tensors = *make.qkv(2, 2, 83, 301, 37, dtype), make.randn(2, 1, 83, 301, dtype=dtype)
    with mode():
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


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


# With one thread the backward pass sweeps once, and with seven, too many for four groups, once for each gradient.
@pytest.mark.parametrize("threads", [1, 2, 7], indirect=True)
@pytest.mark.parametrize("bias_shape", list(itertools.product((1, 2), (1, 4), (1, 70), (1, 270))), ids=str)
def test_every_way_to_share_the_work_among_threads(threads, bias_shape):
    def run(q, k, v, bias):
        out, lse, *_ = torch.ops.sdpa_memeff.attention(q, k, v, None, bias)
        return out, lse[..., :70]

    torch.manual_seed(0)
    make, reference = Inputs("cpu"), partial(textbook, enable_gqa=True, with_lse=True)
    tensors = *make.qkv(2, 4, 70, 270, 8, FP32, key_heads=2), make.randn(*bias_shape, dtype=FP32)
    check(*tensors, grads="qkvm", run=run, reference=reference)


@pytest.mark.parametrize("threads", [1, 7], indirect=True)
@pytest.mark.parametrize("as_ranges", [False, True])
def test_uneven_sequences_are_shared_among_threads(threads, as_ranges):
    torch.manual_seed(0)
    make = Inputs("cpu")
    starts = make.int32([0, 3, 3, 600, 601, 700])
    owners = torch.bucketize(torch.arange(700), starts[1:].long(), right=True)
    ranges = torch.stack([starts[owners], starts[owners + 1]], 1)
    hiding = {"key_ranges": ranges} if as_ranges else {"query_starts": starts, "key_starts": starts}
    check(
        *make.qkv(1, 4, 700, 700, 8, FP32, key_heads=2),
        run=lambda q, k, v, _: attend(q, k, v, **hiding),
        reference=partial(textbook, visible=owners[:, None] == owners, enable_gqa=True),
    )


@pytest.mark.parametrize("threads", [7], indirect=True)
def test_threads_do_not_race(threads):
    make = Inputs("cpu")
    tensors = *make.qkv(2, 4, 200, 600, 32, FP32, key_heads=1), make.randn(1, 1, 200, 600, dtype=FP32)
    first, *rest = (differentiate(sdpa, tensors, "qkvm", lambda _: tensors[:1], enable_gqa=True) for _ in range(3))
    assert [name for other in rest for name in other if not torch.equal(other[name], first[name])] == []
