"""Our patches to PyTorch's private names fail loudly, and leave the backend off, when a name has gone."""

import functools
import importlib
import sys

import pytest
import torch

import sdpa_memeff
from sdpa_memeff import _devices, _ops, _switch
from sdpa_memeff._torch import compiler, context_parallel, dtensor, flops, patches


@pytest.fixture(autouse=True)
def failures_are_forgotten(monkeypatch):
    with sdpa_memeff.batch_invariant():  # So that the real patches are on record.
        pass
    monkeypatch.setattr(patches, "_failures", dict(patches._failures))
    yield
    sdpa_memeff.disable()


def remove(monkeypatch, patch, name):
    *owners, last = name.split(".")
    monkeypatch.delattr(functools.reduce(getattr, owners, importlib.import_module(patch.module)), last)
    del patches._failures[patch]


def assert_cannot_be_enabled(complaint):
    for _ in range(2):
        with pytest.raises(patches.PatchError, match=complaint), sdpa_memeff.enabled():
            pass
        assert not sdpa_memeff.is_enabled() and "sdpa_memeff" not in torch.compiler.config.cache_key_tag


NAMES = {
    "rand_ops": compiler.DROPOUT[0],
    "choose_saved_values_set": compiler.DROPOUT[1],
    "must_recompute": compiler.DROPOUT[1],
    "GuardBuilder": compiler.RECOMPUTATION[0],
    "reset_code_caches": compiler.RECOMPUTATION[1],
    "AOTAutogradCacheDetails": compiler.RECOMPUTATION[2],
    "FallbackKernel": compiler.CPP_WRAPPER,
    "_templated_ring_attention": context_parallel.RING,
    "_select_min_cost_strategy": dtensor.PROPAGATION,
    "flop_registry": flops.ATEN_OPS,
    "register_flop_formula": flops.PRIVATE_OPS,
    "assume_constant_result": _devices.CONSTANT_IN_GRAPHS,
}


@pytest.mark.parametrize("name", NAMES)
def test_a_name_that_has_gone_stops_enable(monkeypatch, name):
    remove(monkeypatch, NAMES[name], name)
    assert_cannot_be_enabled(name)


def test_so_does_an_attribute_that_inductor_no_longer_reads(monkeypatch):
    monkeypatch.setattr("torch._inductor.ir.FallbackKernel.codegen", lambda kernel, wrapper: None)
    del patches._failures[compiler.CPP_WRAPPER]
    assert_cannot_be_enabled("use_runtime_dispatch")


def test_so_does_the_cache_tags(monkeypatch):
    with monkeypatch.context() as without_it:
        without_it.delitem(torch.compiler.config._config, "cache_key_tag")
        with pytest.raises(patches.PatchError, match="cache_key_tag"):
            sdpa_memeff.enable()
    assert not sdpa_memeff.is_enabled()


def test_so_does_a_module_that_has_gone(monkeypatch):
    monkeypatch.setattr(_switch, "_PATCHES", [patches.Patch("torch._functorch.renamed", print)])
    assert_cannot_be_enabled("torch._functorch.renamed.*has gone")


def test_a_name_that_has_gone_stops_batch_invariance(monkeypatch):
    remove(monkeypatch, compiler.INVARIANCE[0], "GuardBuilder.GLOBAL_STATE")
    with pytest.raises(patches.PatchError, match="GLOBAL_STATE"), sdpa_memeff.batch_invariant():
        pass
    assert not sdpa_memeff.is_enabled() and not _ops.is_batch_invariant()


def test_attention_is_not_compiled_without_the_patches_for_its_dropout(monkeypatch):
    remove(monkeypatch, NAMES["rand_ops"], "rand_ops")
    q = torch.ones(1, 1, 4, 8)
    with pytest.raises(RuntimeError, match="rand_ops"):
        torch.compile(lambda: sdpa_memeff.attention(q, q, q, dropout_p=0.5), backend="aot_eager", fullgraph=True)()


@pytest.fixture
def late_module(tmp_path, monkeypatch):
    """A module of torch's that has not been imported, and a patch that appends to its `names`."""
    monkeypatch.setattr(torch, "__path__", [*torch.__path__, str(tmp_path)])
    monkeypatch.setattr(_switch, "_PATCHES", [patches.Patch("torch._late", lambda late: late.names.append("ours"))])
    yield tmp_path / "_late.py"
    del sys.modules["torch._late"], torch._late


def test_a_patch_waits_for_its_module(late_module):
    late_module.write_text("names = []")
    sdpa_memeff.enable()
    assert "torch._late" not in sys.modules
    late = importlib.import_module("torch._late")
    assert late.names == ["ours"] and late.__loader__.get_source("torch._late") == "names = []"


def test_one_that_then_fails_disables_us_and_lets_the_import_finish(late_module):
    late_module.write_text("renamed = []")
    sdpa_memeff.enable()
    with pytest.warns(RuntimeWarning, match="torch._late.*names.*disabled"):
        assert importlib.import_module("torch._late").renamed == []
    assert not sdpa_memeff.is_enabled()
    assert_cannot_be_enabled("torch._late")
