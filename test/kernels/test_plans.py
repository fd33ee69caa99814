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

        def ask(call, **changes):
            settings = {"multiprocessors": 132} | vars(call) | changes
            implied = ("b", "q", "k") if "packed" in settings else ()
            if settings.get("lse") == 0:
                settings["grads"] = "none"
            print(*(f"{key}={value}" for key, value in settings.items() if key not in implied), file=printer.stdin)
            printer.stdin.flush()
            plans = json.loads(printer.stdout.readline(), object_hook=lambda fields: SimpleNamespace(**fields))
            by_name = {kernel.kernel: kernel for kernel in getattr(plans, "backward", [])}
            if hasattr(plans, "forward"):
                by_name[plans.forward.kernel] = plans.forward
            return SimpleNamespace(**vars(plans), **by_name)

        yield ask


def tiles(length, tile):
    return -(-length // tile)


def is_refused(plans, call):
    if hasattr(plans, "refusal"):
        assert call.b * call.h * tiles(max(call.q, call.k), 64) * tiles(call.dv, 32) > 2**30
    return hasattr(plans, "refusal")


def check_ranks(ranks, listed, call, side, tile):
    """A list has room for every sequence's tiles, and grows with the rows alone. Returns the samples of a slot."""
    length = call.q if side == "q" else call.k
    if listed == "nothing":
        assert ranks == tiles(length, tile)
        return call.b
    if listed == "key_splits":
        assert call.b < ranks <= call.b + 16 * call.multiprocessors
    else:
        lengths = [int(count) for count in (call.packed if side == "q" else call.packed_k).split("+")]
        bound = call.q if side == "q" else most_keys(call)
        assert sum(tiles(min(count, bound), tile) for count in lengths) <= ranks <= sum(lengths) // tile + call.b
    return 1


def check_schedule(schedule, places, splits, resident_blocks):
    items = schedule.tiles * schedule.slots
    assert 1 <= schedule.blocks <= min(items, resident_blocks)
    # Distinct places within bounds: where all are shown, each comes up exactly once.
    assert len({tuple(place) for place in places}) == len(places) == min(items, 2000)
    assert all(0 <= slot < schedule.slots and 0 <= rank < schedule.tiles for slot, rank in places)
    # An ordered sum waits for the ranks before its own, so those must be taken first.
    latest = {}
    for slot, rank in places:
        assert latest.get(slot, -1) < rank
        latest[slot] = rank
    # Partial results are kept for no more than a few rounds of blocks, so their memory does not grow with the call.
    assert splits == 1 or items <= 4 * resident_blocks


@settings(max_examples=300)
@given(call=calls(), trains=st.integers(0, 1), row=st.integers(-15, 29))
def test_hopper_forward_plans_cover_the_call_once(plan, call, trains, row):
    plans = plan(call, lse=trains, kernel=f"hopper_forward:{row}")
    if is_refused(plans, call) or plans.forward.kernel != "hopper_forward":
        return
    forward, schedule = plans.forward, plans.forward.schedule
    check_schedule(schedule, plans.forward_places, forward.splits, call.multiprocessors * forward.resident)
    assert forward.chunked or forward.head_dim >= call.d
    assert forward.slices == tiles(call.dv, forward.value_dim)
    samples = check_ranks(schedule.tiles, forward.listed, call, "q", forward.query_tile)
    assert forward.epilogue != "staged" or forward.slices == forward.heads_per_item == 1
    assert (forward.epilogue == "split_k") == (forward.splits > 1 or forward.listed == "key_splits")
    assert 1 <= forward.splits <= tiles(call.k, forward.key_tile)
    assert call.h // call.kh % forward.heads_per_item == 0
    assert forward.heads_per_item == 1 or forward.heads_per_item * call.q <= forward.query_tile
    assert schedule.slots * forward.heads_per_item == samples * call.h * forward.splits * forward.slices


@settings(max_examples=300)
@given(call=calls())
def test_hopper_backward_plans_cover_the_call_once(plan, call):
    plans = plan(call, kernel="hopper_backward")
    if is_refused(plans, call) or not hasattr(plans, "hopper_backward"):
        return
    backward, schedule = plans.hopper_backward, plans.hopper_backward.schedule
    splits, most_key_tiles = backward.head_splits * backward.query_splits, tiles(most_keys(call), backward.key_tile)
    check_schedule(schedule, plans.backward_places, splits, call.multiprocessors)
    assert backward.slices == max(tiles(call.d, backward.head_dim), tiles(call.dv, backward.value_dim))
    assert backward.chunked or backward.slices == 1
    item_keys = 2**29 if backward.dq == "block_sum" else backward.key_tile
    samples = check_ranks(schedule.tiles, backward.listed, call, "k", item_keys)
    assert call.h // call.kh % backward.head_splits == 0
    assert 1 <= backward.query_splits <= tiles(call.q, backward.query_tile)
    assert schedule.slots == samples * call.kh * splits * backward.slices
    assert (backward.dq == "direct") == (most_key_tiles == 1)
    assert splits == 1 or (backward.dq != "block_sum" and most_keys(call) == call.k)
    # The splits of a head may wait for each other, so they must be taken rank by rank.
    together = splits * backward.slices
    assert schedule.section % together == schedule.last_section % together == 0
    assert backward.dq != "fused" or most_key_tiles < 2**16  # A semaphore counts a tile's visitors in 16 bits.
    assert hasattr(plans, "portable_dbias") == (backward.bias_grad == "delegated")
    assert not backward.aligns_windows or backward.query_splits == 1
    if call.deterministic:
        assert backward.stagger == 0
        assert backward.dq not in ("reduce", "fused")
        assert backward.dq in ("direct", "block_sum") or schedule.dynamic
        assert backward.bias_grad != "reduced"


@settings(max_examples=200)
@given(call=calls(), sm=st.sampled_from([80, 86]))
def test_portable_plans_cover_the_call(plan, call, sm):
    plans = plan(call, family="portable", tiles=1, sm=sm)
    if is_refused(plans, call):
        return
    fused = getattr(plans, "portable_backward", None)
    over_keys = fused or plans.portable_dkv
    assert hasattr(plans, "portable_dq") == (call.deterministic or not fused)
    passes = [
        (plans.forward, "q", plans.forward.query_tile, call.h, call.dv),
        (over_keys, "k", over_keys.key_tile, call.kh, max(call.d, call.dv)),
    ]
    if dq := getattr(plans, "portable_dq", None):
        passes.append((dq, "q", dq.query_tile, call.h, call.d))
    for chosen, side, tile, heads, channels in passes:
        assert chosen.arithmetic == ("tf32x3" if call.dtype == "f32" else "native")
        assert chosen.chunked or chosen.head_dim >= max(call.d, call.dv)
        grid = chosen.grid
        entries = grid.blocks // (grid.slices * grid.splits * grid.heads)
        check_ranks(grid.tiles if grid.listed == "nothing" else entries, grid.listed, call, side, tile)
        assert chosen.grid.slices == tiles(channels, chosen.head_dim)
        assert chosen.grid.heads * chosen.heads_per_block >= heads
        assert chosen.heads_per_block == 1 or chosen.heads_per_block * getattr(call, side) <= tile
        assert chosen.grid.splits == 1 or chosen.grid.blocks <= 4 * call.multiprocessors * chosen.resident
    assert over_keys.grid.splits == 1 or most_keys(call) == call.k


@settings(max_examples=300)
@given(call=calls(), sm=st.sampled_from([86, 90]))
def test_strip_plans_fit_the_gpu_and_cover_the_call(plan, call, sm):
    plans = plan(call, sm=sm, kernel="decode")
    limit = (227 if sm == 90 else 99) * 1024
    if decode := getattr(plans, "decode", None):
        assert decode.head_dim >= max(call.d, call.dv)
        assert decode.warps >= 1
        assert decode.shared_bytes <= limit
        assert decode.grid.tiles == tiles(call.q, 16)
        assert decode.grid.heads * decode.heads_per_block >= call.h
        assert decode.heads_per_block == 1 or decode.heads_per_block * call.q <= 16
        assert decode.grid.splits == 1 or decode.grid.blocks <= 5 * call.multiprocessors
    if short := getattr(plans, "short_backward", None):
        assert max(call.q, most_keys(call)) <= 16 * short.warps <= 64
        assert 1 <= short.parts <= call.b
        assert short.shared_bytes <= limit


@settings(max_examples=300)
@given(call=calls(), tf32=st.integers(0, 1))
def test_both_passes_of_a_float32_call_round_alike_whatever_their_batches(plan, call, tf32):
    """vmap may give the backward pass another batch than the forward pass had."""
    alone, together = (plan(call, dtype="f32", b=b, tf32=tf32) for b in (1, call.b))
    if is_refused(together, call):
        return
    kernels = [kernel for plans in (alone, together) for kernel in (plans.forward, plans.backward[0])]
    assert len({kernel.arithmetic for kernel in kernels}) == 1
    if hopper := getattr(together, "hopper_backward", None):
        assert alone.forward.chunked == together.forward.chunked == hopper.chunked


@pytest.mark.parametrize(("dropout", "arithmetic"), [(0, "fp16x2_if_accurate"), (0.1, "bf16x3")])
def test_float32_inference_with_dropout_keeps_its_smallest_weights(plan, dropout, arithmetic):
    assert plan(SimpleNamespace(dtype="f32", b=4, h=8, q=1024, lse=0, dropout=dropout)).forward.arithmetic == arithmetic


def test_a_kernel_that_lacks_a_feature_declines_the_call_even_if_forced(plan):
    call = SimpleNamespace(b=4, h=8, q=1024, kernel="hopper_forward")
    assert plan(call).forward.kernel == "hopper_forward"
    assert plan(call, bias="normal", bias_dtype="f32").forward.kernel == "hopper_forward"
    assert plan(call, bias="normal", bias_offset=1).forward.kernel == "portable_forward"


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize("head_dim", [8, 64, 80, 128])
def test_ordinary_calls_fill_the_gpu_with_hopper_kernels(plan, dtype, head_dim):
    plans = plan(SimpleNamespace(dtype=dtype, b=4, h=8, q=1024, d=head_dim, causal=1))
    for kernel in (plans.hopper_forward, plans.hopper_backward):
        assert kernel.schedule.blocks >= 132
        assert not kernel.chunked


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_a_long_call_leaves_no_work_to_blocks_that_start_late(plan, dtype):
    """As they do while another stream's kernel holds some multiprocessors."""
    plans = plan(SimpleNamespace(dtype=dtype, h=8, q=4096, d=128))
    assert plans.hopper_forward.schedule.dynamic
    assert plans.hopper_backward.schedule.dynamic


@pytest.mark.parametrize(("heads", "queries", "keys"), [(40, 2048, 192), (21, 3072, 448)])
def test_no_section_parts_the_splits_of_an_ordered_sum(plan, heads, queries, keys):
    backward = plan(SimpleNamespace(h=heads, q=queries, k=keys, d=128, causal=1, deterministic=1)).hopper_backward
    splits = backward.head_splits * backward.query_splits
    assert splits > 1
    assert backward.schedule.section % splits == backward.schedule.last_section % splits == 0


@pytest.mark.parametrize(
    ("batch", "heads", "queries", "taken"),
    [(4096, 8, 1, True), (4096, 64, 16, True), (4, 64, 1, True), (4096, 64, 1, False)],
)
def test_short_grouped_heads_leave_no_parts_that_dwarf_the_inputs(plan, batch, heads, queries, taken):
    plans = plan(SimpleNamespace(dtype="f32", b=batch, h=heads, kh=1, q=queries, k=64, d=32))
    assert hasattr(plans, "short_backward") == taken


def test_decoding_fills_the_gpu_and_reads_shared_keys_once(plan):
    call = SimpleNamespace(b=1, h=32, kh=8, q=1, k=32768, d=128, lse=0)
    decode, hopper, portable = (
        plan(call, kernel=name).forward for name in ("decode", "hopper_forward", "portable_forward")
    )
    assert plan(call).forward == decode
    assert min(decode.grid.blocks, hopper.schedule.blocks, portable.grid.blocks) >= 0.9 * 132
    assert decode.heads_per_block == hopper.heads_per_item == portable.heads_per_block == 4


@pytest.mark.parametrize(("length", "sequences"), [(60, 200), (3000, 4)], ids=["windows", "images"])
def test_sequences_of_unknown_lengths_get_the_tiles_of_their_mean(plan, length, sequences):
    call = SimpleNamespace(h=16, d=80, packed="+".join([str(length)] * sequences), lse=0)
    rows = length * sequences
    assert plan(call, max_q=rows, max_k=rows).forward.variant == plan(call).forward.variant


def calls_in(name):
    for line in (CASES / name).read_text().splitlines():
        if line and not line.startswith("#"):
            keys, values = zip(*(word.split("=") for word in line.split()))
            for choice in itertools.product(*(value.split(",") for value in values)):
                yield SimpleNamespace(**dict(zip(keys, choice)))


@pytest.mark.parametrize(
    ("extra", "lean"),
    [
        ({}, True),
        ({"bias": "normal"}, True),
        ({"dropout": 0.1}, False),
        ({"bias": "normal", "bias_dtype": "f32"}, False),
    ],
)
def test_the_lean_backward_form_gets_no_call_with_what_it_lacks(plan, extra, lean):
    assert plan(SimpleNamespace(h=8, q=2048, d=64), **extra).hopper_backward.lean == lean


@pytest.mark.parametrize("length", [16, 2048], ids=["strips", "tiles"])
@pytest.mark.parametrize(
    ("extra", "common"),
    [
        ({}, True),
        ({"mask": "random", "dropout": 0.1, "causal": 1}, True),
        ({"bias_dtype": "f32"}, False),
        ({"softcap": 30}, False),
        ({"alibi": "h"}, False),
        ({"sinks": 0}, False),
        ({"ranges": "documents"}, False),
    ],
)
def test_a_common_form_gets_no_call_with_what_it_lacks(plan, length, extra, common):
    planned = plan(SimpleNamespace(h=8, q=length, k=length, d=32, bias="normal"), **extra)
    backward = planned.short_backward if length == 16 else planned.hopper_backward
    assert (planned.forward.common, backward.common) == (common, common)


@pytest.mark.parametrize("queries", [1, 2048])
def test_a_common_form_gets_no_pages(plan, queries):
    assert not plan(SimpleNamespace(h=8, q=queries, key_counts=4096, d=32, page=16)).forward.common


@pytest.mark.parametrize(
    ("cases", "reaches"),
    [
        ("fused_dq", lambda plans: plans.hopper_backward.dq == "fused"),
        ("windows", lambda plans: plans.hopper_backward.aligns_windows),
        ("block_sums", lambda plans: plans.hopper_backward.dq == "block_sum"),
        ("by_gradient", lambda plans: plans.hopper_backward.by_gradient),
        ("tall_tiles", lambda plans: plans.hopper_forward.query_tile >= 128),
        ("bias_summaries", lambda plans: plans.hopper_forward.bias_summary),
    ],
)
def test_each_list_of_cases_reaches_the_path_that_it_is_for(plan, cases, reaches):
    assert [call for call in calls_in(f"{cases}.cases") if not reaches(plan(call, tiles=1))] == []
