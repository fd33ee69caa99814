"""The scripts in tools/, at sizes that take moments."""

import os
import subprocess

import pytest
import torch

import convergence
from sdpa_memeff._diagnostics.measure import peak_mib

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.one_family
def test_peak_memory_counts_what_is_held_at_once(device):
    def step():
        for _ in range(3):
            torch.empty(2**19, dtype=torch.uint8, device=device).clone()

    assert peak_mib(step, torch.device(device)) == 1


def test_a_tiny_gpt_with_dropout_learns_as_it_does_with_the_math_backend():
    settings = convergence.Settings(
        layers=1, width=32, heads=2, context=32, batch=8, learning_rate=1e-2, steps=60, report_every=10
    )
    runs = [convergence.train(settings, name, "float32", seed) for name in convergence.BACKENDS for seed in range(3)]
    assert all(run["losses"][-1] < run["losses"][0] - 0.3 for run in runs)
    gap, spread = convergence.gap_and_spread(runs, "float32")
    assert 0 < gap < spread


@pytest.fixture
def backend(monkeypatch):
    pytest.importorskip("scikit_build_core")
    from build_backend import backend

    monkeypatch.setattr(backend.scikit_build, "get_requires_for_build_wheel", lambda settings: [])
    return backend


def test_build_sees_the_installed_torch_through_pips_isolation(backend, monkeypatch, tmp_path):
    isolation = tmp_path / "pip-build-env-x" / "site"
    isolation.mkdir(parents=True)
    (isolation / "sitecustomize.py").write_text(
        "import sys; sys.path[:] = [p for p in sys.path if '-packages' not in p]"
    )
    monkeypatch.setitem(os.environ, "PYTHONPATH", str(isolation))
    assert backend.get_requires_for_build_wheel() == []


def test_build_asks_for_torch_only_if_there_is_none_and_never_replaces_one(backend, monkeypatch):
    def installed(version):
        monkeypatch.setattr(subprocess, "run", lambda *a, **k: subprocess.CompletedProcess(a, 0, version))

    installed("")
    assert backend.get_requires_for_build_wheel() == ["torch>=2.11,<2.15"]
    installed("2.10.0+cpu\n")
    with pytest.raises(SystemExit, match=r"will not replace the torch 2.10.0\+cpu"):
        backend.get_requires_for_build_wheel()
