"""tools/benchmark tune, and the settings that it works through."""

import re

import pytest
import torch

import sdpa_memeff
from benchmarks import tune, tuning_file
from benchmarks.trial import Trial
from benchmarks.tuning_file import Proposal
from benchmarks.workloads import Workload
from sdpa_memeff import _ops

TEXT = tuning_file.HEADER.read_text()
NUMBERS = tuning_file.read(TEXT)
VALUES = [number.value for number in NUMBERS]
SMALL = Workload("small", 4, 8, 1024, 1024, 64, causal=True, train=True)


def proposal(index, gains, first_call=0):
    return Proposal(index, 1, {f"call {first_call + n}": gain for n, gain in enumerate(gains)})


def test_the_tool_finds_every_number_of_the_header():
    code = re.sub(r"//.*|forward_costs\[\d+\]", "", TEXT)
    assert [float(number) for number in re.findall(r"(?<!\w)[\d.]+", code)] == VALUES
    assert len({number.name for number in NUMBERS}) == len(NUMBERS)


def test_rewriting_changes_only_the_chosen_numbers():
    changes = {0: 2_100_000.0, 13: 0.0375, len(NUMBERS) - 1: 100.0}
    text = tuning_file.rewrite(TEXT, [Proposal(*change) for change in changes.items()])
    assert [number.value for number in tuning_file.read(text)] == [changes.get(*old) for old in enumerate(VALUES)]
    assert re.sub(r"[\d.]+", "", text) == re.sub(r"[\d.]+", "", TEXT)


@pytest.mark.parametrize("gains", [[0.5] * 4, [0.02] * 50, [0.9, -0.5] * 4], ids=["few", "small", "noisy"])
def test_weak_evidence_changes_nothing(gains):
    assert tuning_file.choose([proposal(0, gains)]) == []


def test_changes_that_were_not_measured_together_are_not_made_together():
    best, same_calls = proposal(0, [0.2] * 6), proposal(1, [0.1] * 6, first_call=5)
    same_number, apart = proposal(0, [0.1] * 6, first_call=20), proposal(2, [0.05] * 6, first_call=40)
    assert tuning_file.choose([apart, same_number, same_calls, best]) == [best, apart]


@pytest.mark.gpu
def test_the_header_holds_the_librarys_own_numbers_in_order():
    with sdpa_memeff.enabled():
        trial = Trial(SMALL, torch.device("cuda"))
        built_in = tune.plan_of(trial)
        proposals = list(tuning_file.propose(NUMBERS))
        tune.measure(SMALL, VALUES, proposals)
        _ops.ops.set_tuning(VALUES)
        assert tune.plan_of(trial) == built_in
    assert not any(p.gains for p in proposals if NUMBERS[p.index].name.startswith(("decode_step_us", "cudnn")))
    assert any(p.gains for p in proposals) or built_in.kernels[0]["kernel"] == "portable_forward"


@pytest.mark.gpu
def test_every_kernel_that_can_run_a_call_is_timed():
    with sdpa_memeff.enabled(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        times = tune.race_kernels(SMALL)
    assert times.keys() >= {"planned", "decode:1", "portable_forward:1", "portable_backward:1", "portable_dkv:0"}
    assert "decode:0" not in times  # It is too narrow.
