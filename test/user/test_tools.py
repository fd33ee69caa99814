"""The scripts in tools/, at sizes that take moments."""

import json
import os
import subprocess
from collections import Counter
from dataclasses import replace

import pytest
import torch

import benchmark
import benchmark_random
import benchmark_report
import benchmark_scaling
import convergence
import random_workloads
import workloads
from sdpa_memeff._measure import default_device, peak_mib

pytestmark = pytest.mark.filterwarnings("ignore")
SMALL = workloads.Workload(
    "small", 2, 4, 96, 96, 32, workloads.FP32, mask=workloads.padded, kv_heads=2, dropout=0.1, train=True
)


@pytest.mark.one_family
def test_peak_memory_counts_what_is_held_at_once(device):
    def step():
        for _ in range(3):
            torch.empty(2**19, dtype=torch.uint8, device=device).clone()

    assert peak_mib(step, torch.device(device)) == 1


def test_benchmark_writes_what_the_report_reads(tmp_path):
    benchmark.run([("suite", SMALL)], json_path=tmp_path / "results.json")
    report = json.loads((tmp_path / "results.json").read_text())
    assert report["suite"]["small"].keys() >= {"peers", "ours", "auto"}, report
    assert f"torch {torch.__version__}" in benchmark_report.markdown(report)


def test_benchmark_gives_a_wrong_result_no_speed():
    trial = benchmark.Trial(SMALL, default_device())
    row, samples = benchmark.run_peers(trial, with_flex=False)
    with benchmark.sdpa_memeff.enabled():
        row |= benchmark.run_ours(trial, row["peers"], [-sample for sample in samples])
    assert "the output or a gradient is 2 from" in row["failure"]
    assert benchmark_report.mean_speedup({"small": row}, "best") == 0


def test_report_takes_geometric_means_and_shows_where_we_lose(tmp_path):
    def row(ours, **peers):
        results = {name: {"ms": ms, "peak_mib": 1, "helped": False} for name, ms in (peers | {"ours": ours}).items()}
        return {"peers": {name: results[name] for name in peers}, "ours": results["ours"], "auto": results["ours"]}

    report = {"suite": {"win": row(1, default=9, flex=8), "loss": row(2, default=2, cudnn=1)}}
    assert "| suite | 2 | 3.00x | - | 2.00x | 0.50x (loss) |" in benchmark_report.markdown(report)
    pytest.importorskip("matplotlib")
    benchmark_report.draw_chart(report, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_random_workloads_repeat_and_have_masks_that_fit_their_scores():
    for seed in range(200):
        w = random_workloads.draw(seed)
        assert w == random_workloads.draw(seed)
        with torch.device("meta"):
            q, k, _, mask = w.tensors()
        scores = (*q.shape[:3], k.size(2))
        assert mask is None or torch.broadcast_shapes(mask.shape, scores) == scores


def test_a_loss_that_is_left_to_pytorch_counts_against_ours_but_not_auto():
    results = [
        benchmark_random.Result(0, "win", default_ms=4, ours_ms=1, taken=True, accurate=True),
        benchmark_random.Result(1, "loss", default_ms=1, ours_ms=4, taken=False, accurate=True),
    ]
    auto, ours, loss = benchmark_random.summary(results, Counter()).splitlines()
    assert auto.startswith("auto: 2.00x") and auto.endswith("0 of 2 calls")
    assert ours.startswith("ours: 1.00x") and ours.endswith("1 of 2 calls")
    assert loss.endswith("seed 1: loss (left to PyTorch)")


def test_random_calls_that_were_left_out_are_counted_even_if_none_was_timed():
    lines = benchmark_random.summary([], Counter({"CUDA out of memory": 3})).splitlines()
    assert lines == ["3 left out: CUDA out of memory", "no call was timed"]


def test_scaling_sees_memory_grow_with_the_batch():
    _, memory = benchmark_scaling.growth(SMALL, replace(SMALL, batch=10 * SMALL.batch))
    assert 2 < memory <= 10.5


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
