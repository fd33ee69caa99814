"""Masks made from tensors on the device, and their intersections."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sdpa_memeff import attention, masks
from support import BF16, FP32, assert_close, band, check, our_kernels, sdpa, textbook

pytestmark = pytest.mark.filterwarnings("ignore:.*align")

LENGTH = 150
IDS = [[0] * 70 + [1] + [2] * 79, [-1] * 9 + [5] * 100 + [3] * 21 + [-1] * 20]


def same_document(ids):
    return ((ids[..., :, None] == ids[..., None, :]) & (ids[..., None, :] >= 0)).unsqueeze(-3)


def sequences(query_offsets, key_offsets, queries, keys, device, **options):
    visible = torch.zeros(queries, keys, dtype=torch.bool, device=device)
    for (top, bottom), (left, right) in zip(itertools.pairwise(query_offsets), itertools.pairwise(key_offsets)):
        visible[top:bottom, left:right] = band(bottom - top, right - left, device, **options)
    return visible


def every_kind(make, queries=LENGTH, keys=LENGTH):
    """Each kind of mask for a batch of 2, beside the tensor that it stands for."""
    device, columns = make.device, torch.arange(keys, device=make.device)
    shared, of_queries, of_keys = [4, 4, 60, 140], [0, 50, 50, 147], [2, 90, 95, keys]
    first = torch.randint(-20, keys // 2, (2, queries), device=device)
    end = first + torch.randint(-5, keys, (2, queries), device=device)
    square, padding, rows = make.coin(2, 2, queries, keys, p=0.9), make.coin(2, 1, 1, keys), make.coin(queries, 1)
    ids, where, aligned = torch.tensor(IDS, device=device), (queries, keys, device), {"bottom_right": True}
    kinds = {
        "causal": (masks.causal(), band(*where, after=0)),
        "window": (masks.sliding_window(70, 9, **aligned), band(*where, before=70, after=9, **aligned)),
        "offsets": (masks.from_offsets(make.int32(shared)), sequences(shared, shared, *where)),
        "two_offsets": (
            masks.from_offsets(make.int32(of_queries).long(), make.int32(of_keys), causal=True, **aligned),
            sequences(of_queries, of_keys, *where, after=0, **aligned),
        ),
        "blocks": (
            masks.block_diagonal([100, queries - 100], [100, keys - 100], causal=True),
            sequences([0, 100, queries], [0, 100, keys], *where, after=0),
        ),
        "ranges": (masks.key_ranges(first, end), ((first[..., None] <= columns) & (columns < end[..., None]))[:, None]),
        "prepared": (masks.prepare(square), square),
        "padding": (padding, padding),
        "rows": (rows, rows),
    }
    return kinds | ({"documents": (masks.documents(ids), same_document(ids))} if queries == keys else {})


OBJECTS = "offsets", "two_offsets", "blocks", "ranges", "prepared", "documents"


def check_object(make, mask, visible, dtype=FP32, queries=LENGTH, keys=LENGTH, **options):
    assert (mask.materialize(queries, keys, make.device) == visible).all()
    inputs = make.qkv(2, 2, queries, keys, 16, dtype)
    check(*inputs, visible, run=lambda q, k, v, _: sdpa(q, k, v, mask), **options)


@pytest.mark.parametrize("name", OBJECTS)
def test_acts_as_the_tensor_it_stands_for_also_beside_a_bias(make, name):
    mask, visible = every_kind(make)[name]
    check_object(make, mask, visible, BF16)
    check(
        *make.qkv(2, 2, LENGTH, LENGTH, 16, FP32),
        make.randn(2, LENGTH, LENGTH, dtype=FP32),
        grads="qkvm",
        run=lambda q, k, v, bias: attention(q, k, v, mask=mask, bias=bias),
        reference=lambda *inputs: textbook(*inputs, visible=visible),
    )


@pytest.mark.one_family
@pytest.mark.parametrize("keys", [LENGTH, 170])
def test_any_two_intersect_in_either_order(make, keys):
    kinds = every_kind(make, keys=keys)
    q, k, v = make.qkv(2, 2, LENGTH, keys, 16, FP32)
    for (one, (a, dense_a)), (other, (b, dense_b)) in itertools.product(kinds.items(), repeat=2):
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            continue
        mask, visible = a & b, dense_a & dense_b
        assert (mask.materialize(LENGTH, keys, make.device) == visible).all(), f"{one} & {other}"
        with our_kernels():
            out = sdpa(q, k, v, mask)
        assert_close(out, textbook(q.double(), k.double(), v.double(), visible), f"{one} & {other}")


@pytest.mark.parametrize("keys", [LENGTH, 170])
@pytest.mark.parametrize("order", [1, -1])
def test_many_intersect_and_leave_their_parts_unchanged(make, keys, order):
    kinds = [kind for name, kind in every_kind(make, keys=keys).items() if name != "rows"][::order]
    mask, visible = masks.sliding_window(2**40, 2**40), True
    for part, dense in kinds:
        mask, visible = mask & part, dense & visible
    assert visible.any()
    check_object(make, mask, visible, keys=keys)
    for part, dense in kinds:
        assert isinstance(part, torch.Tensor) or (part.materialize(LENGTH, keys, make.device) == dense).all()


def test_a_tensor_may_be_narrowed_by_assignment():
    mask = padding = torch.tensor([True, False, True])
    mask &= masks.causal()
    assert torch.equal(mask.materialize(3, 3), padding.expand(3, 3).tril())


def test_an_id_that_comes_back_starts_a_new_document():
    mask = masks.documents(torch.tensor([7, 7, 3, 7, -1, -1, 7], dtype=torch.int8))
    runs = torch.tensor([0, 0, 1, 2, -1, -1, 3])
    assert torch.equal(mask.materialize(7, 7), same_document(runs)[0])


def test_ranges_broadcast_and_may_lie_far_outside_the_keys(make):
    lengths = torch.tensor([[2**40], [37]], device=make.device)
    mask = masks.key_ranges(torch.tensor([-(2**40)], device=make.device), lengths)
    check_object(make, mask, (torch.arange(LENGTH, device=make.device) < lengths)[:, None, None])


@pytest.mark.one_family
@pytest.mark.parametrize("leading", [(), (3,), (3, 2, 2)])
def test_inputs_of_any_rank(make, leading):
    ids, holes = torch.tensor(IDS[1], device=make.device), make.coin(*leading, LENGTH, LENGTH)
    mask, q = masks.documents(ids, causal=True) & holes, make.randn(*leading, LENGTH, 8, dtype=FP32)
    check(q, q, q, same_document(ids)[0].tril() & holes, run=lambda q, k, v, _: sdpa(q, k, v, mask))


@pytest.mark.one_family
def test_masks_outlive_the_tensors_that_they_were_made_from(make):
    ids, offsets, holes = make.int32([0, 0, 1, 1]), make.int32([0, 3, 4]), make.coin(4, 4)
    rows = make.coin(4, 1) | True
    made = [masks.documents(ids), masks.key_ranges(ids, ids + 2), masks.from_offsets(offsets), masks.prepare(holes)]
    made += [masks.causal() & holes, masks.prepare(rows)]
    before = [mask.materialize(4, 4) for mask in made]
    for source in (ids, offsets, holes, rows):
        source.zero_()
    assert all(torch.equal(mask.materialize(4, 4), dense) for mask, dense in zip(made, before))


@pytest.mark.one_family
def test_masks_from_inference_mode_serve_training(make):
    with torch.inference_mode():
        kinds = every_kind(make)
    for name in ("offsets", "documents", "prepared"):
        check_object(make, kinds[name][0], kinds[name][1].clone())


@pytest.mark.parametrize("window", [masks.sliding_window(20), masks.sliding_window(20, bottom_right=True)], ids=repr)
def test_offsets_beside_a_band_keep_nan_in_its_sequence(make, window):
    q, k, v = make.qkv(2, 2, LENGTH, LENGTH, 16, FP32)
    k[:, :, 59] = v[:, :, 59] = k[:, :, 140:] = v[:, :, 140:] = torch.nan
    out = sdpa(q, k, v, masks.from_offsets(make.int32([0, 60, 140])) & window)
    assert out[:, :, 59].isnan().all() and out[:, :, 60:].isfinite().all()


class Operations(TorchDispatchMode):
    """The names of those that make a tensor's contents."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names += [] if func.is_view else [func.overloadpacket.__name__]
        return func(*args, **(kwargs or {}))


@pytest.mark.one_family
def test_a_call_does_no_work_for_its_mask(make):
    kinds = {name: mask for name, (mask, _) in every_kind(make).items()}
    q = make.randn(1, 2, LENGTH, 16).expand(2, -1, -1, -1)
    everything = kinds["causal"]
    for mask in kinds.values():
        everything &= mask
    for mask, query in ((everything, q), (kinds["offsets"] & kinds["window"], q[:1]), (kinds["two_offsets"], q[:1])):
        with Operations() as operations:
            sdpa(query, query, query, mask)
        assert operations.names == ["attention"]


def layer(q, k, v, ids, offsets, holes):
    rows = torch.arange(q.size(-2), device=q.device)
    mask = holes & masks.documents(ids, causal=True).to(q.device, q.dtype) & masks.key_ranges(rows // 2, rows + 1)
    packed = masks.from_offsets(offsets) & masks.sliding_window(30, bottom_right=True)
    mask &= ~holes.mT
    return sdpa(q, k, v, mask) + sdpa(q, k, v, packed) + sdpa(q, k, v, packed & holes)


def dense_layer(q, k, v, ids, offsets, holes):
    length, offsets = q.size(-2), offsets.tolist()
    rows = torch.arange(length, device=q.device)
    visible = holes & same_document(ids).tril() & (rows >= rows[:, None] // 2) & ~holes.mT
    packed = sequences(offsets, offsets, length, length, q.device, before=30, after=0)
    return sum(textbook(q, k, v, mask) for mask in (visible, packed, packed & holes))


def layer_inputs(make, length):
    ids = torch.randint(-1, 3, (2, length), device=make.device).sort().values
    return ids, make.int32([0, length // 3, length - 4]), make.coin(length, length, p=0.5)


@pytest.mark.one_family
def test_masks_are_made_inside_one_graph_for_all_lengths(make):
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for index, length in enumerate([140, 200]):
        tensors = layer_inputs(make, length)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            check(
                *(t.contiguous() for t in make.qkv(2, 4, length, length, 16, FP32)),
                run=lambda q, k, v, _, tensors=tensors: compiled(q, k, v, *tensors),
                reference=lambda q, k, v, _, tensors=tensors: dense_layer(q, k, v, *tensors),
            )


@pytest.mark.one_family
def test_a_mask_goes_into_a_graph(make):
    torch.compiler.reset()
    compiled, kinds = (
        torch.compile(lambda q, mask: sdpa(q, q, q, mask), backend="aot_eager", fullgraph=True),
        every_kind(make),
    )
    q = make.randn(2, 2, LENGTH, 16, dtype=FP32)
    for one, other in (("documents", "prepared"), ("offsets", "window"), ("two_offsets", "window")):
        (a, dense_a), (b, dense_b) = kinds[one], kinds[other]
        assert_close(compiled(q, a & b), textbook(*[q.double()] * 3, dense_a & dense_b))


@pytest.mark.one_family
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_each_sample_of_a_vmap_makes_its_own_masks(make):
    q = make.randn(3, 2, 2, 40, 16, dtype=FP32)
    samples = [layer_inputs(make, 40) for _ in range(3)]
    samples[1][1][1] = 30
    stacked = [torch.stack(column) for column in zip(*samples)]
    check(
        q,
        q,
        q,
        run=lambda q, k, v, _: torch.vmap(layer)(q, k, v, *stacked),
        reference=lambda *x: torch.stack([dense_layer(*(t[i] for t in x[:3]), *samples[i]) for i in range(3)]),
    )


@pytest.mark.gpu
@pytest.mark.one_family
def test_a_cuda_graph_makes_its_masks_anew_at_each_replay(make):
    inputs = *make.qkv(2, 2, LENGTH, LENGTH, 16, FP32), *layer_inputs(make, LENGTH)
    layer(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(*inputs)
    ids, _, holes = layer_inputs(make, LENGTH)
    for buffer, contents in zip(inputs[3:], (ids, make.int32([5, 100, LENGTH]), holes)):
        buffer.copy_(contents)
    graph.replay()
    assert_close(out, dense_layer(*(t.double() for t in inputs[:3]), *inputs[3:]))


@pytest.mark.one_family
@pytest.mark.parametrize("slopes_shape", [(2,), (2, 2)], ids=["heads", "samples"])
def test_slopes_beside_offsets_belong_to_heads_or_samples(make, slopes_shape):
    slopes, mask = make.slopes(*slopes_shape), masks.from_offsets(make.int32([0, 60, LENGTH]))
    check(
        *make.qkv(2, 2, LENGTH, LENGTH, 16, FP32),
        mask.materialize(LENGTH, LENGTH),
        run=lambda q, k, v, _: attention(q, k, v, mask=mask, alibi_slopes=slopes),
        reference=lambda *inputs: textbook(*inputs, alibi_slopes=slopes),
    )


Q, ROW = torch.zeros(1, 4, 6, 8), torch.arange(6)
UNEVEN = masks.block_diagonal([2, 4], [3, 3])


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: masks.documents([0, 1]), TypeError, "ids must be a tensor of integers, not list"),
        (lambda: masks.documents(ROW > 2), TypeError, "ids must be a tensor of integers, not torch.bool"),
        (lambda: masks.key_ranges(ROW, ROW[0]), ValueError, "end must have at least one dimension"),
        (lambda: masks.from_offsets(ROW[None]), ValueError, r"query_offsets must be \[sequences \+ 1\]"),
        (lambda: masks.from_offsets(ROW, ROW[:3]), ValueError, "query_offsets has 6 entries, but key_offsets has 3"),
        (lambda: masks.from_offsets(ROW, ROW.flip(0)), RuntimeError, "key_offsets must never fall"),
        (lambda: masks.from_offsets(ROW - 1), RuntimeError, "between 0 and"),
        (lambda: masks.from_offsets(ROW << 32), RuntimeError, "between 0 and"),
        (lambda: sdpa(Q, Q, Q, masks.from_offsets(ROW * 2)), RuntimeError, "within the 6 rows"),
        (lambda: masks.prepare(Q), TypeError, "must be a bool tensor, not torch.float32"),
        (lambda: Q & masks.causal(), TypeError, "must be a bool tensor, not torch.float32"),
        (lambda: masks.causal() & None, TypeError, "unsupported operand"),
        (lambda: masks.documents(ROW) & (ROW[:5] > 0), ValueError, "6 keys cannot go with one for 5 keys"),
        (lambda: sdpa(Q, Q, Q, masks.prepare(ROW[:5] > 0)), ValueError, "made for 5 keys, but there are 6 queries"),
        (lambda: sdpa(Q[:, :, :1], Q, Q, masks.documents(ROW)), ValueError, "made for 6 queries and 6 keys"),
        (lambda: sdpa(Q, Q, Q, masks.documents(ROW.expand(3, 6))), RuntimeError, "key_ranges"),
        (lambda: attention(Q, Q, Q, mask=UNEVEN & (ROW > 0), alibi_slopes=Q[0, :, 0, 0]), NotImplementedError, "alibi"),
        (lambda: attention(Q, Q, Q, mask=UNEVEN, alibi_slopes=Q[:, :, 0, 0]), NotImplementedError, "alibi"),
    ],
)
def test_bad_input_names_its_cause(action, error, message):
    with pytest.raises(error, match=message):
        action()
