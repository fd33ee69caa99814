"""tools/benchmark, at sizes that take moments."""

import argparse
import json
import re
import runpy
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import sdpa_memeff
from benchmarks import contention, host, invariance, random_calls, random_workloads, scaling, suites, workloads
from benchmarks import report as reports
from benchmarks.trial import Trial
from sdpa_memeff._diagnostics.measure import default_device

pytestmark = pytest.mark.filterwarnings("ignore")
SMALL = workloads.Workload(
    "small", 2, 4, 96, 96, 32, workloads.FP32, mask=workloads.padded, kv_heads=2, dropout=0.1, train=True
)


def test_benchmark_writes_what_the_report_reads(tmp_path):
    suites.run([("suite", SMALL)], json_path=tmp_path / "results.json")
    report = json.loads((tmp_path / "results.json").read_text())
    assert report["suite"]["small"].keys() >= {"peers", "ours", "auto"}, report
    assert f"torch {torch.__version__}" in reports.markdown(report)


def test_benchmark_gives_a_wrong_result_no_speed():
    trial = Trial(SMALL, default_device())
    row, samples = suites.run_peers(trial, with_flex=False)
    with sdpa_memeff.enabled():
        row |= suites.run_ours(trial, row["peers"], [-sample for sample in samples])
    assert "the output or a gradient is 2 from" in row["failure"]
    assert reports.mean_speedup({"small": row}, "best") == 0


def test_report_takes_geometric_means_and_shows_where_we_lose(tmp_path):
    def row(ours, **peers):
        results = {name: {"ms": ms, "peak_mib": 1, "helped": False} for name, ms in (peers | {"ours": ours}).items()}
        return {"peers": {name: results[name] for name in peers}, "ours": results["ours"], "auto": results["ours"]}

    report = {"suite": {"win": row(1, default=9, flex=8), "loss": row(2, default=2, cudnn=1)}}
    assert "| suite | 2 | 3.00x | - | 2.00x | 0.50x (loss) |" in reports.markdown(report)
    pytest.importorskip("matplotlib")
    reports.draw_chart(report, tmp_path / "chart.png")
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
        random_calls.Result(0, "win", default_ms=4, ours_ms=1, taken=True, accurate=True),
        random_calls.Result(1, "loss", default_ms=1, ours_ms=4, taken=False, accurate=True),
    ]
    auto, ours, loss = random_calls.summary(results, Counter()).splitlines()
    assert auto.startswith("auto: 2.00x") and auto.endswith("0 of 2 calls")
    assert ours.startswith("ours: 1.00x") and ours.endswith("1 of 2 calls")
    assert loss.endswith("seed 1: loss (left to PyTorch)")


def test_random_calls_that_were_left_out_are_counted_even_if_none_was_timed():
    lines = random_calls.summary([], Counter({"CUDA out of memory": 3})).splitlines()
    assert lines == ["3 left out: CUDA out of memory", "no call was timed"]


def test_scaling_sees_memory_grow_with_the_batch():
    _, memory = scaling.growth(SMALL, replace(SMALL, batch=10 * SMALL.batch))
    assert 2 < memory <= 10.5


@pytest.mark.parametrize("std", [1, 3])
def test_scores_have_the_chosen_standard_deviation(std):
    q, k, _, _ = replace(SMALL, kv_heads=None, score_std=std).tensors()
    assert (q @ k.mT / SMALL.dim**0.5).std().item() == pytest.approx(std, rel=0.1)


@pytest.fixture
def output_of(monkeypatch, capsys):
    def run(script, *arguments):
        path = str(Path(__file__).parents[2] / "tools" / script)
        monkeypatch.setattr(sys, "argv", [path, *arguments])
        with pytest.raises(SystemExit):
            runpy.run_path(path, run_name="__main__")
        return capsys.readouterr().out

    return run


def test_cpu_command_compares_the_memory_of_both_backends(output_of):
    lines = output_of("benchmark", "cpu", "--shape", "1", "2", "512", "16", "--repeats", "1").splitlines()
    math, ours = (int(line.split()[-2]) for line in lines[1:3])
    assert math > 4 * ours


@pytest.mark.gpu
def test_host_command_times_every_form_of_a_tiny_call(monkeypatch):
    monkeypatch.setattr(host, "TINY_TURNS", 1)
    assert [len(row) for row in host.tiny_call_rows(host.TINY)] == [1 + len(host.TINY_FORMS)] * 3


@pytest.mark.gpu
def test_invariance_command_compares_both_modes(monkeypatch, capsys):
    monkeypatch.setattr(invariance, "CALLS", [replace(SMALL, dropout=0.0, train=False)])
    assert invariance.main(argparse.ArgumentParser(), []) == 0
    assert re.search(r"small .* ms, invariant .* ms: [+-]\d+%", capsys.readouterr().out)


@pytest.mark.gpu
def test_contention_command_compares_us_with_cudnn(capsys):
    assert contention.main(argparse.ArgumentParser(), ["sd15-unet"]) == 0
    assert re.search(r"sd15-unet .*ours .* slowed .* cuDNN .* slowed", capsys.readouterr().out)


@pytest.mark.parametrize("command", ["workloads", "random", "host", "scaling", "cpu", "report"])
def test_each_command_is_also_a_script(command, output_of):
    script = f"benchmark_{command}.py".replace("_workloads", "")
    assert output_of(script, "--help").startswith(f"usage: tools/benchmark {command} ")
