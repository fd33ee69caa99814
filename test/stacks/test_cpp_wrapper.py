"""AOTInductor and Inductor's C++ wrapper, under default flags. Each graph takes a C++ compiler, so they are few."""

import pytest
import torch

import sdpa_memeff
from support import FP32, check, sdpa, textbook

pytestmark = pytest.mark.one_family


@pytest.fixture(autouse=True)
def enabled_and_quick_to_compile():
    torch.compiler.reset()
    quick = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "aot_inductor.precompile_headers": False}
    with sdpa_memeff.enabled(), torch._inductor.config.patch(quick | {"aot_inductor.compile_wrapper_opt_level": "O0"}):
        yield


class BothWaysIn(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return sdpa(q, k, v, mask, enable_gqa=True), sdpa_memeff.attention(q, k, v, mask=mask, is_causal=True)


def reference(q, k, v, mask):
    return tuple(textbook(q, k, v, mask, is_causal=is_causal, enable_gqa=True) for is_causal in (False, True))


def example(make):
    """V is narrower than Q, so that the default rules give us the call on the CPU too."""
    tensors = make.qkv(2, 4, 40, 48, 32, FP32, key_heads=2, value_dim=16)
    return *(tensor.contiguous() for tensor in tensors), make.coin(40, 48)


def test_aot_inductor_runs_our_kernels(make, tmp_path):
    inputs = example(make)
    program = torch.export.export(BothWaysIn(), inputs)
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    model, before = torch._inductor.aoti_load_package(package), sdpa_memeff._ops.launches()[0]
    check(*inputs, grads="", run=lambda *tensors: tuple(model(*tensors)), reference=reference)
    assert sdpa_memeff._ops.launches()[0] - before == 2


# As an option of torch.compile, PyTorch has half forgotten it by the time it compiles a backward pass for a GPU.
@torch._inductor.config.patch(cpp_wrapper=True)
def test_the_cpp_wrapper_trains_on_our_kernels(make):
    compiled = torch.compile(BothWaysIn(), fullgraph=True)
    before = sdpa_memeff._ops.launches()
    check(*example(make), run=compiled, reference=reference)
    assert sdpa_memeff._ops.launches() == (before[0] + 2, before[1] + 2)
