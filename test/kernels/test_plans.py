"""What the kernels take for granted about a plan, for calls far larger than can be run."""

import itertools
import json
import subprocess
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import CASES, program

LENGTHS = st.one_of(st.integers(1, 20), st.integers(1, 700), st.integers(1, 200_000), st.integers(1, 2**29))
SHAPES = st.sampled_from(["bhqk", "hqk", "bqk", "qk", "bk", "hk", "q"])


@st.composite
def packings(draw, queries, keys):
    """Sequences of up to so many queries and keys. If those bounds are unverified, the last may have more keys."""
    rooms = [min(queries, (2**29 - queries) // 40), min(keys, (2**29 - keys) // 40)]
    others = draw(st.lists(st.tuples(*(st.integers(0, room) for room in rooms)), max_size=40))
    packing = {"b": len(others) + 1}
    if draw(st.booleans()):
        packing |= {"max_q": queries, "max_k": keys}
        keys = min(draw(LENGTHS), 2**29 - sum(count for _, count in others))
    lengths = zip(*others, (queries, keys))
    return packing | {name: "+".join(map(str, counts)) for name, counts in zip(["packed", "packed_k"], lengths)}


def most_keys(call):
    """What any sequence may turn out to have."""
    if not hasattr(call, "max_k") or hasattr(call, "mask") or hasattr(call, "bias"):
        return call.k
    return max(call.k, sum(map(int, call.packed_k.split("+"))))


@st.composite
def calls(draw):
    dtype = draw(st.sampled_from(["f16", "bf16", "f32"]))
    dims = st.one_of(st.sampled_from([64, 128]), st.integers(1, 70).map(lambda n: 8 * n))
    key_heads, head_dim = draw(st.integers(1, 12)), draw(dims)
    call = {
        "dtype": dtype,
        "b": draw(st.one_of(st.integers(1, 4), st.integers(1, 70_000))),
        "h": key_heads * draw(st.sampled_from([1, 1, 2, 3, 8, 71])),
        "kh": key_heads,
        "q": draw(LENGTHS),
        "k": draw(LENGTHS),
        "d": head_dim,
        "dv": draw(st.one_of(st.just(head_dim), dims)),
        "causal": draw(st.integers(0, 1)),
        "dropout": draw(st.sampled_from([0, 0.1])),
        "deterministic": draw(st.integers(0, 1)),
        "multiprocessors": draw(st.sampled_from([1, 16, 114, 132])),
    }
    if not call["causal"] and draw(st.booleans()):
        call |= {"before": draw(LENGTHS), "after": draw(LENGTHS)}
    if draw(st.integers(0, 3)) == 0:
        call |= draw(packings(call["q"], call["k"]))
    if call["b"] * call["h"] * call["q"] * call["k"] < 2**50:
        if draw(st.booleans()):
            call |= {"mask": "random", "mask_shape": draw(SHAPES)}
        if draw(st.booleans()):
            call |= {"bias": "normal", "bias_shape": draw(SHAPES), "grads": draw(st.sampled_from(["qkv", "qkvb"]))}
    return SimpleNamespace(**call)


@pytest.fixture(scope="module")
def plan():
    """Asks the planners, which are compiled to trap on signed overflow."""
    with subprocess.Popen(
        [program("print_plans")], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as printer:

        def ask(call):
            implied = ("b", "q", "k") if hasattr(call, "packed") else ()
            words = [f"{key}={value}" for key, value in vars(call).items() if key not in implied]
            print(*words, file=printer.stdin, flush=True)
            return json.loads(printer.stdout.readline(), object_hook=lambda fields: SimpleNamespace(**fields))

        yield ask


def tiles(length, tile):
    return -(-length // tile)


def check_schedule(plan, call):
    items, slots = plan.tiles * plan.streams, call.multiprocessors * plan.resident
    assert 1 <= plan.blocks <= min(items, slots)
    # Distinct places within bounds: where all are shown, each comes up exactly once.
    assert len({tuple(place) for place in plan.places}) == len(plan.places) == min(items, 2000)
    assert all(0 <= stream < plan.streams and 0 <= rank < plan.tiles for stream, rank in plan.places)
    # An ordered sum waits for the ranks before its own, so those must be drawn first.
    latest = {}
    for stream, rank in plan.places:
        assert latest.get(stream, -1) < rank
        latest[stream] = rank
    # Partial results are kept for no more than a few rounds of blocks, so their memory does not grow with the call.
    assert plan.splits == 1 or items <= 4 * slots


@settings(max_examples=300)
@given(call=calls())
def test_hopper_plans_cover_the_call_once(plan, call):
    plans = plan(call)
    if plans.refusal:
        assert call.b * call.h * tiles(max(call.q, call.k), 64) * tiles(call.dv, 32) > 2**30

    if forward := getattr(plans, "hopper_forward", None):
        check_schedule(forward, call)
        assert forward.streamed or forward.head_dim >= call.d
        assert forward.slices == tiles(call.dv, forward.value_dim)
        assert forward.tiles == tiles(call.q, forward.query_tile)
        assert not forward.stages_output or forward.splits == forward.slices == forward.heads_per_item == 1
        assert 1 <= forward.splits <= tiles(call.k, forward.key_tile)
        assert call.h // call.kh % forward.heads_per_item == 0
        assert min(call.q, forward.query_tile) <= forward.rows_per_head <= forward.query_tile // forward.heads_per_item
        assert forward.streams * forward.heads_per_item == call.b * call.h * forward.splits * forward.slices

    if (forward := getattr(plans, "hopper_training_forward", None)) and forward.cuts_pieces:
        assert call.dtype == "f32"
        assert forward.blocks == forward.tiles * forward.streams
        assert not forward.dynamic

    if backward := getattr(plans, "hopper_backward", None):
        check_schedule(backward, call)
        assert backward.slices == max(tiles(call.d, backward.head_dim), tiles(call.dv, backward.value_dim))
        assert backward.streamed or backward.slices == 1
        assert backward.tiles == (1 if backward.owns_streams else tiles(call.k, backward.key_tile))
        assert backward.most_key_tiles == tiles(most_keys(call), backward.key_tile)
        assert call.h // call.kh % backward.head_splits == 0
        assert 1 <= backward.query_splits <= tiles(call.q, backward.query_tile)
        assert backward.streams == call.b * call.kh * backward.splits * backward.slices
        assert backward.direct_dq == (backward.owns_streams or backward.most_key_tiles == 1)
        assert backward.splits == 1 or (not backward.owns_streams and most_keys(call) == call.k)
        # The splits of a head may wait for each other, so they must be drawn rank by rank.
        together = backward.splits * backward.slices
        assert backward.section % together == backward.last_section % together == 0
        # A tally counts a tile's visitors in 16 bits.
        reach = getattr(call, "before", 2**29) + getattr(call, "after", 2**29) + backward.query_tile
        assert not backward.relays_dq or 1 < min(backward.most_key_tiles, reach // backward.key_tile + 2) < 2**16
        if call.deterministic:
            assert backward.stagger == 0
            assert backward.direct_dq or backward.ordered_dq
            assert backward.tiles == 1 or backward.dynamic
            assert not backward.adds_to_bias


@settings(max_examples=200)
@given(call=calls())
def test_portable_plans_fit_every_gpu_and_cover_the_call(plan, call):
    plans = plan(call)
    passes = [
        (plans.portable_forward, call.q, call.h, call.dv),
        (plans.portable_dq, call.q, call.h, call.d),
        (plans.portable_dkv, call.k, call.kh, max(call.d, call.dv)),
    ]
    for chosen, rows, heads, channels in passes:
        assert chosen.shared_bytes <= 99 * 1024
        assert chosen.bytes == (4 if call.dtype == "f32" else 2)
        assert chosen.streamed or chosen.width >= max(call.d, call.dv)
        assert chosen.tiles == tiles(rows, chosen.rows)
        assert chosen.slices == tiles(channels, chosen.slice)
        assert chosen.heads * chosen.heads_per_block >= heads
        assert chosen.heads_per_block == 1 or chosen.heads_per_block * rows <= chosen.rows
        assert chosen.splits == 1 or chosen.blocks <= 4 * call.multiprocessors * chosen.resident
    assert plans.portable_dkv.splits == 1 or most_keys(call) == call.k


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize("head_dim", [8, 64, 80, 128])
def test_ordinary_calls_get_hopper_kernels_in_both_passes(plan, dtype, head_dim):
    plans = plan(SimpleNamespace(dtype=dtype, b=4, h=8, q=1024, d=head_dim, causal=1, multiprocessors=132))
    assert plans.hopper_forward.blocks >= 132
    assert plans.hopper_forward.stages_output == (dtype != "f32")
    assert plans.hopper_backward.blocks >= 132


@pytest.mark.parametrize(("heads", "queries", "keys"), [(40, 2048, 192), (21, 3072, 448)])
def test_no_section_parts_the_splits_of_an_ordered_sum(plan, heads, queries, keys):
    call = SimpleNamespace(h=heads, q=queries, k=keys, d=128, causal=1, deterministic=1, multiprocessors=132)
    backward = plan(call).hopper_backward
    assert backward.splits > 1
    assert backward.section % backward.splits == backward.last_section % backward.splits == 0


@settings(max_examples=300)
@given(call=calls(), sm=st.sampled_from([86, 90]))
def test_strip_plans_fit_the_gpu_and_cover_the_call(plan, call, sm):
    plans = plan(SimpleNamespace(**vars(call), sm=sm))
    limit = (227 if sm == 90 else 99) * 1024
    if strips := getattr(plans, "strips", None):
        assert strips.width >= max(call.d, call.dv)
        assert 1 <= strips.warps <= strips.most_warps
        assert strips.shared_bytes <= limit
        assert strips.tiles == tiles(call.q, 16)
        assert strips.heads * strips.heads_per_block >= call.h
        assert strips.heads_per_block == 1 or strips.heads_per_block * call.q <= 16
        assert strips.splits == 1 or strips.blocks <= 5 * call.multiprocessors
    if short := getattr(plans, "short_backward", None):
        assert max(call.q, most_keys(call)) <= 16 * short.warps <= 64
        assert 1 <= short.parts <= call.b
        assert short.shared_bytes <= limit
        # The families round fp32 scores differently.
        assert call.dtype != "f32" or strips


@settings(max_examples=200)
@given(call=calls())
def test_the_batch_has_no_say_in_the_family_that_trains_float32(plan, call):
    """vmap may give the backward pass another batch than the forward pass had."""
    alone, together = (plan(SimpleNamespace(**vars(call) | {"dtype": "f32", "b": b})) for b in (1, call.b))
    assert hasattr(alone, "strips") == hasattr(together, "strips")


@settings(max_examples=200)
@given(call=calls())
def test_float32_trains_streamed_in_both_passes_or_in_neither(plan, call):
    """Streaming rounds the scores differently."""
    plans = plan(SimpleNamespace(**vars(call) | {"dtype": "f32"}))
    forward, backward = (getattr(plans, name, None) for name in ("hopper_training_forward", "hopper_backward"))
    assert plans.refusal or getattr(forward, "streamed", None) == getattr(backward, "streamed", None)


@pytest.mark.parametrize(
    ("batch", "heads", "queries", "taken"),
    [(4096, 8, 1, True), (4096, 64, 16, True), (4, 64, 1, True), (4096, 64, 1, False)],
)
def test_short_grouped_heads_leave_no_parts_that_dwarf_the_inputs(plan, batch, heads, queries, taken):
    plans = plan(SimpleNamespace(dtype="f32", b=batch, h=heads, kh=1, q=queries, k=64, d=32, multiprocessors=132))
    assert hasattr(plans, "short_backward") == taken


@pytest.mark.parametrize(
    ("batch", "queries", "whole"), [(128, 200, True), (128, 512, False), (16, 200, False), (2, 200, False)]
)
def test_a_block_takes_a_whole_stream_only_where_short_streams_divide_evenly(plan, batch, queries, whole):
    assert plan(SimpleNamespace(b=batch, h=12, q=queries, multiprocessors=132)).hopper_backward.direct_dq == whole


@pytest.mark.parametrize(
    ("changes", "relayed"),
    [
        ({}, True),
        ({"deterministic": 1}, True),
        ({"q": 4096, "d": 64, "causal": 1}, True),
        ({"q": 2**22, "before": 500, "after": 0}, True),
        ({"q": 2**23, "before": 500, "after": 0}, False),  # More tiles of keys than a tally can count.
        ({"q": 4096, "d": 64}, False),
        ({"q": 4096}, True),
        ({"q": 16384}, False),
        ({"q": 64, "k": 1024}, False),
        ({"q": 128, "k": 1024}, True),
        ({"q": 128, "k": 1024, "d": 64}, False),
        ({"d": 32}, False),
        ({"d": 256}, False),
    ],
)
def test_dq_is_relayed_where_a_tile_has_few_visitors(plan, changes, relayed):
    call = SimpleNamespace(**{"b": 4, "h": 16, "q": 1024, "d": 128, "multiprocessors": 132} | changes)
    assert plan(call).hopper_backward.relays_dq == relayed


def calls_in(name):
    for line in (CASES / name).read_text().splitlines():
        if line and not line.startswith("#"):
            keys, values = zip(*(word.split("=") for word in line.split()))
            for choice in itertools.product(*(value.split(",") for value in values)):
                yield SimpleNamespace(**dict(zip(keys, choice)))


def test_the_relay_cases_are_relayed(plan):
    assert [call for call in calls_in("relay.cases") if not plan(call).hopper_backward.relays_dq] == []


def test_the_tall_tile_cases_get_several_warpgroups(plan):
    assert [call for call in calls_in("tall_tiles.cases") if plan(call).hopper_forward.query_tile < 128] == []


def test_the_whole_stream_cases_take_whole_streams(plan):
    assert [call for call in calls_in("whole_streams.cases") if not plan(call).hopper_backward.owns_streams] == []


def test_the_summary_cases_are_summarized(plan):
    assert [call for call in calls_in("bias_summaries.cases") if not plan(call).hopper_forward.summarizes_bias] == []


@pytest.mark.parametrize(
    ("changes", "forward", "backward"),
    [
        ({}, True, True),
        ({"b": 1, "q": 1536}, False, True),
        ({"b": 1, "q": 512}, False, False),
        ({"b": 512, "k": 64}, False, False),
        ({"bias_shape": "bhqk"}, False, True),
        ({"bias_shape": "bhqk", "grads": "qkvb"}, False, False),
    ],
)
def test_a_bias_is_summarized_where_skipping_could_repay_it(plan, changes, forward, backward):
    call = {"b": 8, "h": 16, "q": 2048, "bias": "zero", "bias_shape": "bqk", "multiprocessors": 132} | changes
    plans = plan(SimpleNamespace(**call))
    assert (plans.hopper_forward.summarizes_bias, plans.hopper_backward.summarizes_bias) == (forward, backward)


@pytest.mark.parametrize(("batch", "drawn"), [(4, False), (128, True)])
def test_equal_items_are_drawn_only_over_many_rounds(plan, batch, drawn):
    plans = plan(SimpleNamespace(b=batch, h=16, q=256, d=256, multiprocessors=132))
    assert plans.hopper_forward.dynamic == plans.hopper_backward.dynamic == drawn


@pytest.mark.parametrize("head_dim", [32, 64, 96, 128])
@pytest.mark.parametrize("length", [100, 4096])
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_narrow_heads_are_not_streamed(plan, dtype, length, head_dim):
    call = SimpleNamespace(dtype=dtype, b=4, h=8, q=length, d=head_dim, bias="normal", multiprocessors=132)
    assert not plan(call).hopper_forward.streamed


def test_only_small_calls_cut_their_own_pieces(plan):
    assert [call for call in calls_in("own_pieces.cases") if not plan(call).hopper_training_forward.cuts_pieces] == []
    large = SimpleNamespace(dtype="f32", b=1, h=8, q=2048, k=2048, multiprocessors=132)
    assert not plan(large).hopper_training_forward.cuts_pieces


def test_decoding_fills_the_gpu(plan):
    plans = plan(SimpleNamespace(b=1, h=32, kh=8, q=1, k=32768, d=128, multiprocessors=132))
    for chosen in (plans.hopper_forward, plans.portable_forward, plans.strips):
        assert chosen.blocks >= 0.9 * 132
    assert plans.hopper_forward.heads_per_item == plans.portable_forward.heads_per_block == 4
    assert plans.strips.heads_per_block == 4
