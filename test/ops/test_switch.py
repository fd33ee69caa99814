"""enable(), disable(), and which pass belongs to whom across them."""

import itertools
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff
from sdpa_memeff import _library, _ops
from support import FP32, Inputs, assert_close, our_kernels, sdpa, textbook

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


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("before", [False, True])
def test_overlapping_blocks_keep_it_on_until_the_last_has_ended(order, before):
    """Threads, generators and coroutines can all end them in any order."""
    if before:
        sdpa_memeff.enable()
    blocks = [sdpa_memeff.enabled() for _ in order]
    for block in blocks:
        block.__enter__()
    for place in order:
        assert sdpa_memeff.is_enabled()
        blocks[place].__exit__(None, None, None)
    assert sdpa_memeff.is_enabled() == before
    assert ("sdpa_memeff" in torch.compiler.config.cache_key_tag) == before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_can_switch_though_another_thread_was_switching_at_the_fork(monkeypatch):
    switching, forking = threading.Event(), threading.Event()
    fingerprint = _library.fingerprint

    def pause_inside_enable():
        switching.set()
        forking.wait()
        return fingerprint()

    monkeypatch.setattr(_library, "fingerprint", pause_inside_enable)
    os.register_at_fork(before=forking.set)
    thread = threading.Thread(target=sdpa_memeff.enable)
    thread.start()
    assert switching.wait(60)
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            was_enabled = sdpa_memeff.is_enabled()
            sdpa_memeff.disable()
            os._exit(0 if was_enabled and not sdpa_memeff.is_enabled() else 1)
        finally:
            os._exit(2)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_switching_never_edits_the_dispatcher_under_another_thread():
    def kernels():
        names = (f"aten::_scaled_dot_product_efficient_attention{suffix}" for suffix in ("", "_backward"))
        return [torch._C._dispatch_dump(name) for name in names]

    sdpa_memeff.enable()
    before = kernels()
    for switch in (sdpa_memeff.disable, sdpa_memeff.enable):
        switch()
        assert kernels() == before


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_is_right_while_another_thread_switches():
    """On the CPU, where PyTorch's side is the math backend: its efficient one fails on a shared mask before 2.14."""
    make = Inputs("cpu")

    def gradients(attend, tensors):
        return torch.vmap(torch.func.grad(lambda *sample: attend(*sample, mask).sin().sum()))(*tensors)

    def toggle():
        while not done.wait(1e-4):
            (sdpa_memeff.disable if sdpa_memeff.is_enabled() else sdpa_memeff.enable)()

    tensors = [make.randn(3, 2, 2, 9, width, dtype=FP32).contiguous() for width in (16, 16, 8)]
    mask = make.coin(2, 1, 9, 9)
    want = gradients(textbook, [tensor.double() for tensor in tensors])
    done, thread = threading.Event(), threading.Thread(target=toggle)
    sdpa_memeff.enable()
    thread.start()
    try:
        for _ in range(50):
            assert_close(gradients(sdpa, tensors), want)
    finally:
        done.set()
        thread.join()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_has_our_rules_only_while_enabled(make):
    """PyTorch has no rule for the backward op, and runs it once for each sample."""
    q, k, v = make.qkv(1, 2, 8, 8, 8, FP32)
    with sdpa_memeff.enabled(), sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        out = sdpa(q.requires_grad_(), k, v)
    grads, results = torch.randn(3, *out.shape, device=make.device), []
    for switch, launches in ((sdpa_memeff.enable, 1), (sdpa_memeff.disable, 3)):
        switch()
        before = _ops.launches()[1]
        results += torch.vmap(lambda grad: torch.autograd.grad(out, q, grad, retain_graph=True))(grads)
        assert _ops.launches()[1] - before == launches
    assert_close(results[1], results[0].double())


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


def test_builds_of_one_size_have_different_cache_tags(tmp_path, monkeypatch):
    monkeypatch.setenv("SDPA_MEMEFF_LIBRARY", str(tmp_path / "library.so"))
    monkeypatch.setattr(_library, "fingerprint", _library.fingerprint.__wrapped__)
    tags = []
    for contents in (b"threshold 64", b"threshold 65", b"threshold 64"):
        _library.path().write_bytes(contents)
        with sdpa_memeff.enabled():
            tags.append(torch.compiler.config.cache_key_tag)
    assert tags[0] == tags[2] != tags[1]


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


def test_a_mask_object_that_is_left_to_pytorch_needs_no_library(monkeypatch):
    monkeypatch.setattr(_library, "load", lambda: "It is missing.")
    q, mask, outputs = torch.randn(1, 2, 8, 8, dtype=torch.float64), sdpa_memeff.masks.causal(), []
    for form in (mask, mask.materialize(8, 8)):
        torch.manual_seed(0)
        outputs.append(sdpa(q, q, q, form, 0.5))
    assert torch.equal(*outputs)
    with pytest.raises(_library.LibraryError, match="It is missing"):
        sdpa(*[q.float()] * 3, mask, 0.5)
