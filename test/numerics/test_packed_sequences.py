"""Sequences laid end to end, with key counts, both causal alignments and windows."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from support import (
    BF16,
    FP32,
    assert_close,
    attend,
    band,
    check,
    dropout_factors,
    each_dtype,
    poisoned_memory,
    sdpa,
    textbook,
)

pytestmark = pytest.mark.usefixtures("efficient")

# custom_mask_type and window_size, and the same as arguments of band().
BANDS = {
    "full": (0, None, {}),
    "top_left": (1, None, {"after": 0}),
    "bottom_right": (2, None, {"after": 0, "bottom_right": True}),
    "top_left_window": (1, 30, {"after": 0, "before": 29}),
    "bottom_right_window": (2, 150, {"after": 0, "before": 149, "bottom_right": True}),
}


def low_level(q, k, v, offsets=(None,) * 4, kind="full", dropout_p=0.0, **options):
    mask_type, window, _ = BANDS[kind]
    tensors = (t.transpose(1, 2) for t in (q, k, v))
    out, lse, *_ = torch.ops.aten._efficient_attention_forward(
        *tensors, None, *offsets, dropout_p, mask_type, True, window_size=window, **options
    )
    return out.transpose(1, 2), lse


class Packed:
    """Sequences with these lengths, each of which uses its first `counts` keys, and `spare` rows after the last."""

    def __init__(self, make, queries, keys, *, counts=None, spare=0):
        self.make, self.queries, self.keys, self.counts, self.spare = make, queries, keys, counts or keys, spare
        self.query_starts, self.key_starts = ([0, *itertools.accumulate(lengths)] for lengths in (queries, keys))
        self.options = {"seqlen_k": make.int32(counts)} if counts else {}
        self.offsets = make.int32(self.query_starts), make.int32(self.key_starts), max(queries), max(keys)

    def block_diagonal(self, block):
        """The dense matrix with block(sequence, queries, keys) for each sequence, and zeros elsewhere."""
        blocks = [block(i, *lengths) for i, lengths in enumerate(zip(self.queries, self.counts, strict=True))]
        dense = blocks[0].new_zeros(*blocks[0].shape[:-2], sum(self.queries) + self.spare, sum(self.keys) + self.spare)
        for part, row, column in zip(blocks, self.query_starts, self.key_starts, strict=False):
            dense[..., row : row + part.size(-2), column : column + part.size(-1)] = part
        return dense

    def visible(self, kind):
        return self.block_diagonal(lambda _, queries, keys: band(queries, keys, self.make.device, **BANDS[kind][2]))

    def qkv(self, dtype, head_dim):
        """With NaN in every row that no sequence uses."""
        q, k, v = self.make.qkv(1, 4, sum(self.queries) + self.spare, sum(self.keys) + self.spare, head_dim, dtype)
        q[:, :, sum(self.queries) :] = torch.nan
        for start, count, end in zip(self.key_starts, self.counts, [*self.key_starts[1:-1], None], strict=False):
            k[:, :, start + count : end] = v[:, :, start + count : end] = torch.nan
        return q, k, v

    def check(self, kind, dtype, head_dim=64, dropout_p=0.0, keep=None):
        def run(q, k, v, _):
            torch.manual_seed(1)
            return low_level(q, k, v, self.offsets, kind, dropout_p, **self.options)[0]

        def reference(q, k, v, visible):
            return textbook(q.nan_to_num(), k.nan_to_num(), v.nan_to_num(), visible, keep=keep)

        return check(*self.qkv(dtype, head_dim), self.visible(kind), run=run, reference=reference)


each_band = pytest.mark.parametrize("kind", BANDS)


@each_dtype
@each_band
@pytest.mark.parametrize(("queries", "keys"), [(200, 530), (530, 200)], ids=str)
def test_dense_calls(make, dtype, kind, queries, keys):
    visible = band(queries, keys, make.device, **BANDS[kind][2])
    check(*make.qkv(2, 2, queries, keys, 64, dtype), visible, run=lambda q, k, v, _: low_level(q, k, v, kind=kind)[0])


@pytest.mark.parametrize(("before", "after"), [(1, 0), (64, 64), (None, 130), (130, None), (2**30, 2**30)], ids=str)
@pytest.mark.parametrize("bottom_right", [False, True])
def test_windows_on_both_sides(make, before, after, bottom_right):
    reach = {"before": before, "after": after, "bottom_right": bottom_right}
    visible = band(400, 530, make.device, **reach)
    check(*make.qkv(1, 2, 400, 530, 64), visible, run=lambda *t: torch.ops.sdpa_memeff.attention(*t[:3], **reach)[0])


@each_dtype
@each_band
def test_ragged_and_empty_sequences_with_spare_rows(make, dtype, kind):
    packed = Packed(make, [5, 0, 129, 70, 1, 0, 200], [9, 40, 129, 0, 300, 0, 63], spare=11)
    results = packed.check(kind, dtype)
    assert [name for name, result in results.items() if result[:, :, -11:].any()] == []


@each_dtype
@each_band
def test_key_counts_hide_the_rest_of_each_slot(make, dtype, kind):
    Packed(make, [3, 140, 1, 20], [300, 300, 300, 300], counts=[300, 131, 1, 0]).check(kind, dtype)


@pytest.mark.parametrize("max_keys", [0, 50, 299])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize(
    ("kind", "counts"), [("full", None), ("bottom_right", None), ("bottom_right_window", [9, 300, 2])], ids=str
)
def test_too_small_a_bound_on_the_keys_drops_none(make, dtype, kind, counts, max_keys):
    packed = Packed(make, [30, 140, 1], [9, 300, 70], counts=counts)
    packed.offsets = *packed.offsets[:3], max_keys
    packed.check(kind, dtype)


@pytest.mark.parametrize("max_keys", [0, 5])
def test_nor_does_it_in_tangents_second_derivatives_or_vmap(make, max_keys):
    packed = Packed(make, [7, 12], [3, 20])
    q, k, v = packed.qkv(FP32, 8)

    def derivatives(attend):
        gradient = torch.func.grad(lambda k: attend(k).square().sum())
        return (
            torch.func.jvp(attend, (k,), (v,))[1],
            torch.func.grad(lambda k: gradient(k).square().sum())(k),
            torch.vmap(lambda direction: torch.func.jvp(attend, (k,), (direction,))[1])(torch.stack([k, v])),
        )

    got = derivatives(lambda k: low_level(q, k, v, (*packed.offsets[:3], max_keys))[0])
    want = derivatives(lambda k: textbook(q.double(), k.double(), v.double(), packed.visible("full")))
    for pair in zip(got, want, strict=True):
        assert_close(*pair)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_on_a_gpu_a_sequence_with_more_queries_than_the_bound_gets_nan(make, dtype):
    packed = Packed(make, [30, 140], [30, 140])
    out = low_level(*packed.qkv(dtype, 64), (*packed.offsets[:2], 100, 140))[0]
    assert out[:, :, :30].isfinite().all() and out[:, :, 30:].isnan().any(-1).any(-1).all()


@pytest.mark.parametrize("head_dim", [20, 128, 256, 512])
def test_other_head_dims(make, head_dim):
    Packed(make, [130, 7, 64], [130, 270, 65], spare=3).check("bottom_right", BF16, head_dim)


def test_many_short_sequences(make):
    lengths = torch.randint(0, 9, (150,)).tolist()
    Packed(make, lengths, lengths).check("top_left", BF16, 32)


def test_decoding_from_a_padded_cache(make):
    Packed(make, [1, 1, 1], [2000, 2000, 2000], counts=[1999, 5, 700]).check("bottom_right", BF16, 128)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_dropout_counts_positions_from_the_start_of_each_sequence(make, dtype):
    packed = Packed(make, [37, 150, 9], [41, 270, 100])
    factors = dropout_factors((3, 4, 150, 270), 0.25, make.device, seed=1)
    keep = packed.block_diagonal(lambda i, queries, keys: factors[i, :, :queries, :keys])
    packed.check("bottom_right", dtype, dropout_p=0.25, keep=keep)


def test_nan_stays_in_its_own_sequence(make):
    packed = Packed(make, [70, 50, 30], [70, 50, 30])
    leaves = [t.index_fill(2, make.int32([70, 119]).long(), torch.nan).requires_grad_() for t in packed.qkv(BF16, 64)]
    out = low_level(*leaves, packed.offsets)[0]
    for result in (out, *torch.autograd.grad(out, leaves, out.detach())):
        assert result.isnan().any(-1).any(1)[0].nonzero().flatten().tolist() == list(range(70, 120))


@each_dtype
def test_logsumexp_is_natural_and_padded_with_infinity(make, dtype):
    packed = Packed(make, [70, 0, 33], [90, 5, 20])
    q, k, v = packed.qkv(dtype, 64)
    with poisoned_memory(make.device):
        lse = low_level(q, k, v, packed.offsets, "bottom_right")[1]
    exact = textbook(q.double(), k.double(), v.double(), packed.visible("bottom_right"), with_lse=True)[1]
    assert lse.shape == (3, 4, 96)
    assert_close(torch.cat([lse[0, :, :70], lse[2, :, :33]], 1), exact[0])
    assert torch.cat([lse[0, :, 70:], lse[1], lse[2, :, 33:]], 1).isposinf().all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_jagged_nested_tensors(make, dtype):
    packed = Packed(make, [5, 130, 65], [5, 130, 65])
    jagged = partial(torch.nested.nested_tensor_from_jagged, offsets=packed.offsets[0].long())

    def run(*tensors):
        q, k, v = (jagged(t[0].transpose(0, 1).contiguous()).transpose(1, 2) for t in tensors[:3])
        return sdpa(q, k, v).transpose(1, 2).values().transpose(0, 1)[None]

    check(*packed.qkv(dtype, 32), packed.visible("full"), run=run)


# --- The private op, whose logsumexp is packed too, and which needs no longest lengths


class Ragged:
    """Offsets with spare rows at both ends, and the same call on each sequence in turn."""

    def __init__(self, make, queries, keys):
        self.starts = [list(itertools.accumulate(lengths, initial=3)) for lengths in (queries, keys)]
        self.rows = [starts[-1] + 4 for starts in self.starts]
        self.offsets = {"query_starts": make.int32(self.starts[0]), "key_starts": make.int32(self.starts[1])}

    def reference(self, q, k, v, sinks, slopes):
        """Spare rows have a logsumexp of 0 here."""
        outs, logsumexps = [], []
        for i, (rows, columns) in enumerate(zip(*map(itertools.pairwise, self.starts), strict=True)):
            tensors = q[..., slice(*rows), :], k[..., slice(*columns), :], v[..., slice(*columns), :]
            visible = band(rows[1] - rows[0], columns[1] - columns[0], q.device, after=0, bottom_right=True)
            groups = q.size(-3) // k.size(-3)
            repeated = (t.repeat_interleave(groups, -3) for t in tensors[1:])
            out, lse = textbook(tensors[0], *repeated, visible, sinks=sinks, alibi_slopes=slopes[i], with_lse=True)
            outs.append(out)
            logsumexps.append(lse)
        return F.pad(torch.cat(outs, -2), (0, 0, 3, 4)), F.pad(torch.cat(logsumexps, -1), (3, 4))

    def run(self, q, k, v, sinks, slopes, **bounds):
        causal = {"after": 0, "bottom_right": True}
        out, lse = attend(q, k, v, sinks=sinks, alibi_slopes=slopes, with_lse=True, **causal, **self.offsets, **bounds)
        assert lse[..., :3].isneginf().all() and lse[..., -4:].isneginf().all()
        return out, F.pad(lse[..., 3:-4], (3, 4))


@each_dtype
@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("bounds", [{}, {"max_queries": 300, "max_keys": 530, "unverified": True}], ids=str)
def test_score_functions_count_from_each_sequences_start(make, dtype, samples, bounds):
    ragged = Ragged(make, [5, 0, 300, 70, 1, 0, 130], [9, 40, 300, 0, 530, 0, 63])
    slopes = make.slopes(7, 4)
    results = check(
        *make.qkv(samples, 4, *ragged.rows, 64, dtype, key_heads=2),
        make.sinks(4) - 2,
        grads="qkvm",
        run=partial(ragged.run, slopes=slopes, **bounds),
        reference=partial(ragged.reference, slopes=slopes),
    )
    assert results["out"].transpose(1, 2).is_contiguous()
    for name in ("out", "dq", "dk", "dv"):
        assert not results[name][:, :, :3].any() and not results[name][:, :, -4:].any()


@pytest.mark.one_family
def test_tangents_and_second_derivatives_of_ragged_sequences(make):
    ragged = Ragged(make, [5, 0, 40, 7, 1, 6], [9, 4, 40, 0, 33, 12])
    inputs, slopes = (*make.qkv(1, 2, *ragged.rows, 8, FP32, key_heads=1), make.sinks(2) - 3), make.slopes(6, 2)
    direction = tuple(map(torch.randn_like, inputs))

    def derivatives(function, inputs, direction):
        function = partial(function, slopes=slopes)
        gradient = torch.func.grad(lambda *t: sum(result.square().sum() for result in function(*t)), (0, 1, 2, 3))
        return *torch.func.jvp(function, inputs, direction)[1], *torch.func.jvp(gradient, inputs, direction)[1]

    want = derivatives(ragged.reference, *(tuple(t.double() for t in tensors) for tensors in (inputs, direction)))
    for pair in zip(derivatives(ragged.run, tuple(t.contiguous() for t in inputs), direction), want, strict=True):
        assert_close(*pair)


@pytest.mark.one_family
def test_nothing_has_the_size_of_the_sequences_times_the_longest(make):
    """One number for each row and sequence would be 256 GiB, and a task for each tile and sequence would not end."""
    starts = make.int32([0] * 2**19 + list(range(0, 2**17 + 1, 64)))
    leaves = [t.requires_grad_() for t in make.qkv(1, 1, 2**17, 2**17, 8, FP32)]
    out, logsumexp = attend(*leaves, query_starts=starts, key_starts=starts, with_lse=True)
    exact = textbook(*(t.double().view(-1, 64, 8) for t in leaves), with_lse=True)
    got, want = (torch.autograd.grad(o.square().sum() + lse.sum(), leaves) for o, lse in ((out, logsumexp), exact))
    for pair in zip((out, *got), (exact[0].view_as(out), *want), strict=True):
        assert_close(*pair)
