"""The fuzzer behind tools/soak passes sound kernels, and reports wrong results, crashes and hangs."""

import ctypes
import dataclasses
import itertools
import shlex
import time

import pytest
import torch

import sdpa_memeff
from fuzzer import __main__ as command
from fuzzer import drawing, memory, reference, trial, workers
from fuzzer.cases import Case
from fuzzer.inputs import make_inputs
from fuzzer.reference import Reference
from fuzzer.summary import Summary
from sdpa_memeff import flash_attn
from support import differentiate, textbook

CAUSAL = Case(way="attention", batch=2, heads=2, key_heads=2, queries=200, keys=200, after=0, grads="qkv")


def test_drawn_cases_pass_on_the_cpu_through_every_way_in():
    summary = Summary()
    for case in (drawing.draw(1, index, "cpu") for index in range(100)):
        outcome = trial.run_case(case, "cpu")
        assert not outcome.faults, case
        summary.add(case, outcome)
    assert set(summary.ways) == set(drawing.WAYS)


def test_a_case_is_decided_by_its_seed_and_survives_its_line():
    drawn = [drawing.draw(3, index, "cuda") for index in range(200)]
    assert [Case.parse(str(case)) for case in drawn] == drawn
    assert drawing.draw(3, 7, "cuda") == drawn[7] != drawing.draw(4, 7, "cuda")


def test_gpu_cases_have_every_feature_and_the_hard_kinds_of_packing():
    drawn = [drawing.draw(0, index, "cuda") for index in range(500)]
    for field in dataclasses.fields(Case):
        assert any(getattr(case, field.name) != field.default for case in drawn), field.name

    def is_skewed(case):
        lengths = sorted(len(keys) for _, keys in case.split)
        return len(lengths) > 200 and lengths[0] == 0 and lengths[-1] > 100 * (lengths[len(lengths) // 2] + 1)

    assert {case.way for case in drawn if is_skewed(case)} >= {"aten", "attention", "flash", "kvcache"}


def test_most_gpu_cases_give_each_block_several_items():
    drawn = [drawing.draw(0, index, "cuda") for index in range(200)]
    items = [case.batch * case.heads * sum(-(-len(rows) // 128) for rows, _ in case.split) for case in drawn]
    assert sum(count >= 3 * 132 for count in items) > len(drawn) / 2


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("scores", ["randn", "peaked", "climbing", "jump", "sink", "low"])
def test_limits_fit_a_computation_that_rounds_like_tensor_cores(dtype, scores):
    case = dataclasses.replace(CAUSAL, dtype=dtype, scores=scores, bias="1hqk")
    inputs, outcome = make_inputs(case, "cpu"), trial.Outcome()
    tensors = inputs.q, inputs.k, inputs.v, inputs.bias
    results = differentiate(textbook, tensors, "qkv", lambda _: [inputs.grad_out], is_causal=True)
    for name, exact in Reference(case, inputs, None).compute().items():
        trial.judge(case, name, results[name], exact, outcome)
        assert 0.1 < outcome.shares[name, "whole"] < 0.5, name
    assert max(outcome.shares.values()) < 0.7


@pytest.mark.parametrize("latent", [False, True])
def test_limits_fit_weights_that_underflow_once_dropout_has_taken_the_sink(latent):
    sizes = {"batch": 12, "heads": 1, "key_heads": 1, "queries": 64, "keys": 2608, "head_dim": 16, "value_dim": 16}
    case = Case(dtype="float16", scores="sink", dropout=0.5, latent=latent, **sizes)
    inputs, outcome = make_inputs(case, "cpu"), trial.Outcome()
    scores = inputs.q.double() @ inputs.k.double().mT * case.softmax_scale
    weights, kept = (scores - scores.amax(-1, keepdim=True)).exp(), torch.rand(scores.shape) > 0.5
    out = (weights * kept).half().double() @ inputs.v.double() * 2 / weights.sum(-1, keepdim=True)
    trial.judge(case, "out", out.half(), Reference(case, inputs, kept).compute()["out"], outcome)
    assert outcome.shares["out", "whole"] > 0.1 and max(outcome.shares.values()) < 0.45


def capped_like_tensor_cores(case, inputs):
    """With the coarse tanh of a GPU, and its derivative in fp16."""
    q, k, v, grad = (t.float() for t in (inputs.q, inputs.k, inputs.v, inputs.grad_out))
    scale, sinks, places = case.softmax_scale, inputs.sinks[:, None, None], torch.arange(case.keys)

    def rounded(tensor):
        return tensor.to(inputs.q.dtype).float()

    squashed = (q @ k.mT * (scale / case.softcap)).tanh()
    squashed = (squashed.view(torch.int32) + 0x40 & ~0x7F).view(torch.float32)
    scores = case.softcap * squashed - inputs.slopes[..., None, None] * (places[:, None] - places).abs()
    scores = scores.masked_fill(places > places[:, None], -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True).logaddexp(sinks)
    weights = (scores - lse).exp()
    out = rounded(rounded(weights) @ v)
    delta = (grad * out).sum(-1, keepdim=True)
    ds = rounded(weights * (grad @ v.mT - delta) * (1 - squashed.square()).half())
    gradients = {"dq": scale * ds @ k, "dk": scale * ds.mT @ q, "dv": rounded(weights).mT @ grad}
    results = {name: rounded(tensor) for name, tensor in gradients.items()}
    return results | {"out": out, "lse": lse[..., 0], "ds": -((sinks - lse).exp() * delta).sum((0, 2, 3))}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("scores", ["peaked", "climbing", "low"])
@pytest.mark.parametrize("softcap", [1.5, 50.0])
def test_limits_fit_score_functions_that_round_like_tensor_cores(dtype, scores, softcap):
    functions = {"softcap": softcap, "slopes": "bh", "sinks": "float32"}
    case = dataclasses.replace(CAUSAL, dtype=dtype, scores=scores, grads="qkvs", lse=True, **functions)
    inputs, outcome = make_inputs(case, "cpu"), trial.Outcome()
    inputs.grad_lse.zero_()
    model, results = Reference(case, inputs, None), capped_like_tensor_cores(case, inputs)
    model.precision.tanh = reference.TANH_APPROX
    for name, exact in model.compute().items():
        trial.judge(case, name, results[name], exact, outcome)
    assert max(outcome.shares.values()) < 0.7
    assert scores == "low" or min(outcome.shares[name, "whole"] for name in ("out", "dq", "dk", "dv")) > 0.1


def one_late_row_is_off(out, _):
    out[1, 1, 190] *= 1.04  # Late causal rows are small, so the error of the whole hardly moves.


def one_element_is_nan(out, _):
    out[0, 1, 5, 3] = torch.nan


def a_repeat_differs_in_its_last_bit(out, call):
    out.view(torch.int16)[0, 0, 100, 0] ^= call


@pytest.mark.parametrize(
    ("spoil", "report"),
    [
        (one_late_row_is_off, "out is wrong in 1 of 800 rows"),
        (one_element_is_nan, "at [0, 1, 5, 3]"),
        (a_repeat_differs_in_its_last_bit, "out differs in 1 of 1 repeats, in 1 elements"),
    ],
)
def test_a_planted_fault_is_reported(monkeypatch, spoil, report):
    attention, calls = sdpa_memeff.attention, itertools.count()

    def spoiled(*tensors, **options):
        out = attention(*tensors, **options)
        spoil(out, next(calls))
        return out

    monkeypatch.setattr(sdpa_memeff, "attention", spoiled)
    (fault,) = trial.run_case(dataclasses.replace(CAUSAL, grads=""), "cpu").faults
    assert report in fault


def test_other_bits_in_decoding_are_reported(monkeypatch):
    attention = sdpa_memeff.attention

    def spoiled(q, *tensors, **options):
        results = attention(q, *tensors, **options)
        if q.size(2) == 1:
            results[0].view(torch.int16)[0, 0, 0, 0] ^= 1
        return results

    case = dataclasses.replace(CAUSAL, grads="", invariant=True)
    assert not trial.run_case(case, "cpu").faults
    monkeypatch.setattr(sdpa_memeff, "attention", spoiled)
    companies = [fault.rpartition(", ")[2] for fault in trial.run_case(case, "cpu").faults]
    assert companies == ["under a mask tensor", "alone"]


def one_key_too_many(cache_seqlens, **_):
    cache_seqlens.add_(1)


def a_stray_write(k_cache, **_):
    k_cache.nan_to_num_()


@pytest.mark.parametrize(
    ("spoil", "report"), [(one_key_too_many, "with nan for"), (a_stray_write, "the cache does not")]
)
def test_a_planted_fault_in_a_cache_is_reported(monkeypatch, spoil, report):
    attend = flash_attn.flash_attn_with_kvcache

    def spoiled(q, k_cache, v_cache, **options):
        spoil(k_cache=k_cache, **options)
        return attend(q, k_cache, v_cache, **options)

    case = Case(seed=1, way="kvcache", queries=3, keys=200, sequences=3, decoding=True)
    assert not trial.run_case(case, "cpu").faults
    monkeypatch.setattr(flash_attn, "flash_attn_with_kvcache", spoiled)
    assert report in trial.run_case(case, "cpu").faults[0]


def misbehave(case):
    if case.seed in (1, 2):
        tensor = memory.place("q", torch.zeros(8), [1], case.edge, misalign=False)
        ctypes.string_at(tensor.data_ptr() + (-1 if case.edge == "start" else tensor.nbytes), 1)
    if case.seed == 3:
        time.sleep(600)
    if case.seed == 4:
        raise RuntimeError("planted")
    return trial.Outcome()


def test_the_run_outlives_stray_reads_a_hang_and_an_exception():
    planted = [Case(seed=seed, edge="end" if seed == 2 else "start") for seed in range(6)]
    faults = {case.seed: outcome.faults for case, outcome in workers.run(iter(planted), [misbehave] * 2, patience=5)}
    assert faults.pop(4)[0].startswith("raised RuntimeError: planted")
    crashed = ["crashed with exit code -11"]
    assert faults == {0: [], 1: crashed, 2: crashed, 3: ["hung"], 5: []}


def test_a_failure_prints_the_line_that_replays_it(capsys):
    assert command.main(["--device", "cpu", "--workers", "1", "--replay", "heads=3 key_heads=2"]) == 1
    line = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED tools/soak"))
    assert command.parse(shlex.split(line)[2:]).replay == Case(heads=3, key_heads=2)
    assert command.main(["--device", "cpu", "--cases", "4", "--only", "way=aten"]) == 0
    assert "By way in: aten 4\n" in capsys.readouterr().out
