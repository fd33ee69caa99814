"""The scripts in tools/, at sizes that take moments."""

import os

import pytest
import torch

import convergence
import sdpa_memeff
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


@pytest.mark.parametrize("name", ["gpt-oss", "gemma2", "qwen-vision", "qwen3", "generate-batch-fp32"])
def test_a_timed_step_runs_at_a_tiny_size(name):
    pytest.importorskip("transformers")
    pytest.importorskip("psutil")  # By which transformers 5.17 sizes its paged cache on a CPU.
    import models

    try:
        row = models.measure(models.CASES[name], torch.device("cpu"), tiny=True)
    finally:
        sdpa_memeff.disable()
    assert row["stock"]["taken"] == 0 < row["registered"]["taken"]
    assert row["registered"].get("same_tokens", "3 of 3") == "3 of 3"
    assert "failed" not in models.markdown({name: row})


def test_the_sweep_outlives_a_process_that_dies(monkeypatch):
    pytest.importorskip("transformers")
    from sweep import checks, processes

    monkeypatch.setattr(processes, "judge", lambda name: os._exit(3) if name == "b" else checks.Verdict(name))
    faults = {verdict.model_type: verdict.faults for verdict in processes.judge_all(["a", "b", "c"], workers=2)}
    assert faults == {"a": {}, "b": {"sweep": "its process ended with code 3"}, "c": {}}
