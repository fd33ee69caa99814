"""Seeing what ran: explain, record and the replay behind --compare."""

import threading

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff
from sdpa_memeff import _ops, explain, flash_attn, masks, record
from sdpa_memeff._diagnostics import compare
from sdpa_memeff._diagnostics.record import MAX_ROWS, record_into
from support import FP32, sdpa

pytestmark = pytest.mark.filterwarnings("ignore:.*align")
Q = torch.randn(2, 4, 24, 8)


@pytest.fixture
def enabled():
    with sdpa_memeff.enabled():
        yield


@pytest.mark.usefixtures("enabled")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_explain_foretells_who_runs_the_call(make, dtype, dropout):
    inputs = *make.qkv(1, 2, 64, 64, 32, dtype), make.coin(64, 64), dropout
    before = _ops.launches()
    explanation = explain(*inputs)
    assert _ops.launches() == before
    with record() as recording:
        sdpa(*inputs)
    assert explanation.taken == (_ops.launches() != before)
    assert [(call.backend, call.reason) for call in recording.calls] == [(explanation.backend, explanation.reason)]


def test_explain_names_the_other_backend_and_the_reason():
    assert (explain(Q, Q, Q).backend, explain(Q, Q, Q).reason) == ("flash", "sdpa_memeff is disabled")
    with sdpa_memeff.enabled(), sdpa_kernel(SDPBackend.MATH):
        assert explain(Q, Q, Q).backend == explain(Q, Q, Q, masks.causal()).backend == "math"


@pytest.mark.usefixtures("efficient")
def test_explain_counts_the_same_empty_tiles_in_every_form_of_a_mask(make):
    inputs = make.qkv(2, 2, 1536, 1536, 64)
    structured = masks.block_diagonal([768, 768])  # A multiple of every tile size.
    dense = structured.materialize(1536, 1536, make.device)
    for mask in (structured, dense, dense.expand(2, 2, -1, -1), make.additive(dense, torch.bfloat16), dense[0]):
        assert explain(*inputs, mask).skipped_tiles == 0.5
    assert explain(*inputs).skipped_tiles == 0
    assert 0.4 < explain(*inputs, is_causal=True).skipped_tiles < 0.5
    assert explain(*inputs).family in (("cpu",) if make.device == "cpu" else ("hopper", "portable"))


@pytest.mark.one_family
def test_explain_counts_the_empty_tiles_of_ranges_bits_and_intersections(make):
    inputs, places = make.qkv(2, 2, 1536, 1536, 64), torch.arange(1536, device=make.device)
    ids, left = torch.stack([places // 768, places * 0]), (places < 768)[None]
    halves = masks.from_offsets(torch.tensor([0, 768, 1536], device=make.device))
    hides_left = make.additive(~left, torch.bfloat16)
    for mask, bias, share in (
        (masks.documents(ids), None, 0.25),
        (masks.key_ranges(places * 0 + 5, places * 0 + 5), None, 1),
        (masks.prepare(left), None, 0.5),
        (halves, None, 0.5),
        (halves & left, None, 0.75),
        (halves, hides_left, 0.75),
        (masks.documents(ids) & left, hides_left, 1),
    ):
        assert explain(*inputs, mask, bias=bias).skipped_tiles == share, mask


@pytest.mark.one_family
@pytest.mark.parametrize("name", ["softcap", "alibi_slopes", "sinks"])
def test_explain_takes_the_arguments_of_attention(make, name):
    inputs, before = make.qkv(1, 4, 64, 64, 32, key_heads=2), _ops.launches()
    good, bad = (5.0, -5.0) if name == "softcap" else (torch.rand(heads, device=make.device) for heads in (4, 3))
    assert explain(*inputs, make.coin(64, 64), is_causal=True, **{name: good}).taken and _ops.launches() == before
    with pytest.raises((RuntimeError, ValueError), match=name):
        explain(*inputs, **{name: bad})


@pytest.mark.usefixtures("efficient")
def test_explain_lists_copies_and_raises_what_the_call_would():
    q = Q[:, :, :21]
    assert "copies:  none" in str(explain(Q, Q, Q, torch.zeros(24, 24)))
    assert "attn_mask" in explain(q, q, q, torch.zeros(21, 21)).copies[0]
    with pytest.raises(RuntimeError, match="attn_mask"):
        explain(Q, Q, Q, torch.zeros(5, 5))
    with pytest.raises(ValueError, match="is_causal must be False"):
        explain(Q, Q, Q, masks.causal(), is_causal=True)


@pytest.mark.one_family
@pytest.mark.usefixtures("efficient")
def test_explain_and_record_see_a_call_as_autocast_leaves_it(make):
    q, k, v = make.qkv(1, 2, 64, 64, 12, FP32)  # Rows of 12 channels are aligned in fp32 only.
    with torch.autocast(make.device, torch.bfloat16), record() as recording:
        assert "query is padded to head dim 16" in explain(q, k.bfloat16(), v).copies
        sdpa_memeff.attention(q, k.bfloat16(), v)
    assert [call.description for call in recording.calls] == [f"{make.device} bf16 q 1x2x64x12, kv 1x2x64x12"]


def test_explain_plans_a_mask_object_with_its_band_and_changes_no_setting(monkeypatch):
    """Other threads would see the switch and the flags change."""
    describe, seen = _ops.ops.explain_attend, []

    def look_around(*arguments, **options):
        seen.append(
            (sdpa_memeff.is_enabled(), torch.backends.cuda.flash_sdp_enabled(), options["before"], options["after"])
        )
        return describe(*arguments, **options)

    monkeypatch.setattr(_ops.ops, "explain_attend", look_around)
    before = _ops.launches()
    explanation = explain(Q, Q, Q, masks.sliding_window(5, 2))
    assert (explanation.taken, explanation.family, explanation.copies) == (True, "cpu", ())
    assert seen == [(False, True, 5, 2)] and _ops.launches() == before


def test_explain_follows_a_mask_objects_call_through_its_copies_and_errors():
    blocks = masks.block_diagonal([20, 4])
    assert explain(Q[:1], Q[:1], Q[:1], blocks).copies == explain(Q[0, 0], Q[0, 0], Q[0, 0], blocks).copies == ()
    assert explain(Q, Q, Q, blocks).copies[0] == "query is copied to bring it to shape [1, 4, 48, 8]"
    with pytest.raises(ValueError, match="needs enable_gqa=True"):
        explain(Q, Q[:, :2], Q[:, :2], blocks)
    with pytest.raises(ValueError, match="lengths add up to 20"):
        explain(Q, Q, Q, masks.block_diagonal([20]))


@pytest.mark.usefixtures("enabled")
def test_recording_counts_by_shape_across_threads_and_nests():
    with record() as outer:
        sdpa(Q, Q, Q, dropout_p=0.5)
        with record() as inner:
            thread = threading.Thread(target=sdpa, args=(Q, Q, Q, None, 0.5))
            thread.start()
            thread.join()
        sdpa(Q.double(), Q.double(), Q.double(), is_causal=True)
        sdpa(Q, Q, Q, masks.sliding_window(3))
    sdpa(Q, Q, Q, dropout_p=0.5)
    assert (outer.taken, outer.passed_on, inner.taken, inner.passed_on) == (3, 1, 1, 0)
    assert {call.description: count for call, count in outer.calls.items()} == {
        "cpu fp32 q 2x4x24x8, kv 2x4x24x8, dropout 0.5": 2,
        "cpu fp64 q 2x4x24x8, kv 2x4x24x8, causal": 1,
        "cpu fp32 q 2x4x24x8, kv 2x4x24x8, mask <window of 3 before and 0 after>": 1,
    }
    assert str(outer).endswith("sdpa_memeff took 3 of 4 attention calls.")


def test_recording_says_loudly_that_we_took_nothing():
    with record() as recording:
        assert "TOOK NO CALLS: nothing called" in str(recording)
        for heads in range(1, MAX_ROWS + 4):
            sdpa(*[torch.zeros(2, heads, 5, 8)] * 3)
    assert str(recording).endswith(f"3 rarer shapes\nsdpa_memeff TOOK NO CALLS: all {MAX_ROWS + 3} went to flash.")


@pytest.mark.usefixtures("efficient")
def test_recording_sees_through_compile_and_vmap_without_disturbing_them():
    compiled = torch.compile(lambda q: sdpa(q, q, q), backend="aot_eager", fullgraph=True, dynamic=True)
    with record_into(compare.ComparingRecording()) as recording:
        torch.testing.assert_close(compiled(Q), torch.vmap(lambda q: sdpa(q, q, q))(Q))
        with torch.compiler.set_stance("fail_on_recompile"):
            compiled(torch.randn(3, 5, 30, 8))
    assert "each time it is traced" in str(recording)
    assert "it is in compiled code" in recording.compare(MAX_ROWS)


@pytest.mark.one_family
def test_a_replay_has_the_layout_and_the_mask_of_the_call(make):
    mask = make.coin(3, 50, 51)[1, 1:, 2:].expand(2, 1, -1, -1)
    expected = mask.clone()
    saved = compare.SavedTensor.of(mask, keep_values=True)
    mask[0].fill_(False)
    restored = saved.restore()
    assert torch.equal(restored, expected)
    assert (restored.stride(), restored.storage_offset() % 16) == (mask.stride(), mask.storage_offset() % 16)


@pytest.mark.one_family
def test_compare_replays_each_distinct_call(make, monkeypatch):
    q, k, v = (t.requires_grad_() for t in make.qkv(2, 4, 48, 48, 16, FP32, key_heads=2))
    bias = make.randn(1, 4, 48, 48, dtype=FP32).requires_grad_()
    with sdpa_memeff.enabled(), record_into(compare.ComparingRecording()) as recording:
        for _ in range(2):
            sdpa(q, k, v, make.coin(48, 48), 0.1, enable_gqa=True)
        sdpa_memeff.attention(q, k, v, mask=make.coin(2, 1, 1, 48), bias=bias, is_causal=True)
        with torch.inference_mode():
            sdpa(q, k, v, masks.block_diagonal([40, 8]), enable_gqa=True)
        monkeypatch.setattr(compare, "MAX_KEPT_BYTES", 0)
        sdpa(q, k, v, make.coin(1, 48), 0.1, enable_gqa=True)
    _, *rows, left_out, summary = recording.compare(MAX_ROWS).splitlines()
    assert [row.split()[0] for row in rows] == ["2", "1", "1"]
    assert all(0 < float(row.split()[6]) < 1e-5 for row in rows), rows
    assert summary.startswith("These calls in all") and "the masks kept would pass" in left_out


@pytest.mark.one_family
def test_record_names_every_feature_and_compare_replays_it(make):
    q, k, v = make.qkv(2, 4, 48, 48, 16, FP32, key_heads=2)
    slopes, sinks = (torch.rand(4, device=make.device, requires_grad=learned) for learned in (False, True))
    ids, offsets = torch.arange(48, device=make.device) // 20, torch.tensor([0, 7, 48], device=make.device).int()
    rows = [t.transpose(1, 2) for t in (q, k, v)]
    table, pages = torch.tensor([[2, 0], [1, 3]], device=make.device).int(), [t.reshape(4, 24, 2, 16) for t in rows[1:]]
    with record_into(compare.ComparingRecording()) as recording:
        sdpa_memeff.attention(q, k, v, is_causal=True, softcap=2.0, alibi_slopes=slopes, sinks=sinks)
        sdpa(q, k, v, masks.documents(ids) & make.coin(2, 1, 1, 48), enable_gqa=True)
        flash_attn.flash_attn_varlen_func(*(t[0] for t in rows), offsets, offsets, 41, 41, deterministic=True)
        flash_attn.flash_attn_with_kvcache(rows[0][:, :1], *pages, cache_seqlens=offsets[1:], block_table=table)
        with sdpa_memeff.batch_invariant():
            sdpa(q, q, q)
    for tensor in (offsets, table):
        tensor.fill_(-1)  # The recording has its own copies.
    with sdpa_memeff.batch_invariant():  # As the environment may have it.
        _, *lines, _ = recording.compare(MAX_ROWS).splitlines()
    features = "causal, softcap 2, slopes, sinks, training", "ranges", "deterministic", "page table 2x2", "invariant"
    for line, feature in zip(lines, features, strict=True):
        assert feature in line and float(line.split()[6]) < 1e-5, line


@pytest.mark.usefixtures("enabled")
def test_generation_is_grouped_by_length_and_only_our_calls_are_replayed(monkeypatch):
    replayed = []

    def compare_one(arguments, is_direct):
        replayed.append((arguments.key.size(2), arguments.mask.size(-1)))
        return compare.Cost(ms=3, mib=0), compare.Cost(ms=1, mib=0), 0.0

    monkeypatch.setattr(compare, "compare_one", compare_one)
    with record_into(compare.ComparingRecording()) as recording:
        for length in range(40, 101):
            cache = torch.zeros(2, 4, length, 8)
            sdpa(Q[:, :, :1], cache, cache, torch.ones(2, 1, 1, length, dtype=torch.bool), dropout_p=0.1)
            sdpa(Q[:, :, :1].double(), cache.double(), cache.double())
    assert len(recording.calls) == 122 and len(str(recording).splitlines()) == 6
    assert "kv 2x4x(65..100)x8, bool mask 2x1x1x(65..100), dropout 0.1" in str(recording)
    _, *rows, summary = recording.compare(MAX_ROWS).splitlines()
    assert [row.split()[0] for row in rows] == ["36", "25"] and replayed == [(82, 82), (52, 52)]
    assert summary.endswith("Time saved: 122.0 ms.")
