"""enable(), disable(), and which pass belongs to whom across them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff
from sdpa_memeff import _library, _ops
from support import FP32, assert_close, our_kernels, sdpa

pytestmark = pytest.mark.one_family


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    sdpa_memeff.disable()


def test_the_switch_is_idempotent_and_the_context_restores_it():
    states = []
    for switch in (sdpa_memeff.enable, sdpa_memeff.enable, sdpa_memeff.disable, sdpa_memeff.disable):
        switch()
        with pytest.raises(KeyError), sdpa_memeff.enabled():
            assert sdpa_memeff.is_enabled()
            raise KeyError
        states.append(sdpa_memeff.is_enabled())
    assert states == [True, True, False, False]


FRESH_PROCESS = """
import sys, torch, sdpa_memeff
overridden = lambda: "aten_ext" in torch._C._dispatch_dump("aten::scaled_dot_product_attention")
assert not sdpa_memeff.is_enabled() and not overridden()
sdpa_memeff.enable()
assert overridden() and sdpa_memeff._ops.force_portable(False)
sdpa_memeff.disable()
assert not torch.cuda.is_initialized() and "torch._dynamo" not in sys.modules
"""


def test_importing_changes_nothing_and_switching_is_silent_and_light():
    source = str(Path(sdpa_memeff.__file__).parents[1])
    environment = os.environ | {"PYTHONPATH": source, "SDPA_MEMEFF": "0", "SDPA_MEMEFF_KERNELS": "portable"}
    process = subprocess.run([sys.executable, "-c", FRESH_PROCESS], env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")


def test_nothing_of_ours_runs_once_disabled(make):
    tensors = *make.qkv(2, 2, 40, 48, 16), make.coin(40, 48)
    sdpa_memeff.enable()
    sdpa_memeff.disable()
    before = _ops.launches()
    sdpa(*tensors, dropout_p=0.1)
    assert _ops.launches() == before


def loss_and_its_slope(make, switch_between):
    """The output is linear in V, so <dV, V> is the loss only if both passes dropped the same scores."""
    q, k, v = (tensor.abs().requires_grad_() for tensor in make.qkv(2, 2, 64, 64, 16, FP32))
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        total = sdpa(q, k, v, dropout_p=0.5).sum()
    switch_between()
    total.backward()
    return (v.grad * v).sum(), total.double()


def test_our_forward_pass_gets_our_backward_pass_after_disable(make):
    sdpa_memeff.enable()
    with our_kernels(backward=True):
        assert_close(*loss_and_its_slope(make, sdpa_memeff.disable))


@pytest.mark.gpu
def test_pytorchs_forward_pass_gets_pytorchs_backward_pass_after_enable(make):
    before = _ops.launches()
    assert_close(*loss_and_its_slope(make, sdpa_memeff.enable))
    assert _ops.launches() == before


@pytest.mark.gpu
def test_pytorchs_uninitialised_offset_is_not_taken_for_our_mark(make):
    tensors = [tensor.requires_grad_() for tensor in make.qkv(1, 2, 32, 32, 16)]
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        for _ in range(20):
            with sdpa_memeff.enabled():
                sdpa(*tensors)
            before = _ops.launches()
            sdpa(*tensors).sum().backward()
            assert _ops.launches() == before


def test_the_private_op_needs_no_switch(make):
    q, k, v = make.qkv(1, 2, 8, 8, 8)
    with our_kernels(backward=True):
        torch.ops.sdpa_memeff.attention(q.requires_grad_(), k, v)[0].sum().backward()


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        (None, "cannot read its library, .*: No such file"),
        (b"something else", "not a build of sdpa_memeff"),
        (b"sdpa_memeff build info:2.3.0+cu121|12.1|80 90|\0", r"built for torch 2\.3\.0\+cu121, but this is torch"),
        (f"sdpa_memeff build info:{torch.__version__}|||no nvcc\0".encode(), "cannot load its library"),
    ],
    ids=["missing", "foreign", "other-torch", "broken"],
)
def test_a_library_that_does_not_fit_is_explained_with_the_command_that_rebuilds_it(
    tmp_path, monkeypatch, contents, complaint
):
    monkeypatch.setenv("SDPA_MEMEFF_LIBRARY", str(tmp_path / "library.so"))
    monkeypatch.setattr(_library, "load", _library.load.__wrapped__)
    if contents:
        _library.path().write_bytes(contents)
    with pytest.raises(_library.LibraryError, match=f"{complaint}.*pip install"):
        sdpa_memeff.enable()
    assert not sdpa_memeff.is_enabled()
