"""A range of keys for each query."""

import pytest
import torch

from support import FP32, attend, band, check, each_dtype, textbook, within


def check_ranges(tensors, ranges, visible=True, **arguments):
    check(
        *tensors,
        within(ranges, tensors[1].size(-2)) & visible,
        run=lambda q, k, v, _: attend(q, k, v, key_ranges=ranges, **arguments),
        reference=lambda *tensors: textbook(*tensors, enable_gqa=True),
    )


def documents(make, *samples):
    """The ranges of documents with these lengths."""
    ends = [make.int32(lengths).cumsum(0) for lengths in samples]
    spans = [torch.stack([end - make.int32(lengths), end], 1) for end, lengths in zip(ends, samples, strict=True)]
    rows = [span.repeat_interleave(make.int32(lengths), 0) for span, lengths in zip(spans, samples, strict=True)]
    return torch.stack(rows)[:, None].int()


@each_dtype
@pytest.mark.parametrize(("queries", "keys"), [(300, 700), (1, 2100), (5, 40)], ids=str)
def test_ranges_in_no_order(make, dtype, queries, keys):
    check_ranges(make.qkv(3, 4, queries, keys, 64, dtype, key_heads=2), make.ranges(3, queries=queries, keys=keys))


@each_dtype
@pytest.mark.parametrize("reach", [{}, {"after": 0}, {"before": 100, "after": 0}], ids=str)
def test_documents_of_each_sample_under_a_band(make, dtype, reach):
    ranges = documents(make, [300, 1, 2, 497], [37, 600, 163])
    check_ranges(make.qkv(2, 2, 800, 800, 64, dtype), ranges, band(800, 800, make.device, **reach), **reach)


def test_any_two_numbers_are_a_range(make):
    ends = make.int32([-(2**31), -1, 0, 100, 300, 301, 2**31 - 1])
    check_ranges(make.qkv(1, 2, 147, 300, 32), torch.cartesian_prod(ends, ends).repeat(3, 1))


LAYOUTS = {
    "shared by the samples": lambda ranges: ranges[0],
    "expanded": lambda ranges: ranges[:1].expand_as(ranges),
    "shared by the queries": lambda ranges: ranges[:, :, :1],
    "pairs apart": lambda ranges: ranges.mT.contiguous().mT,
    "rows apart": lambda ranges: ranges.repeat(1, 1, 1, 2)[..., :2],
    "an odd address": lambda ranges: torch.cat([ranges.new_zeros(1), ranges.flatten()])[1:].view_as(ranges),
    "an odd batch stride": lambda ranges: torch.nn.functional.pad(ranges.flatten(1), (0, 1))[:, :-1].view_as(ranges),
}


@pytest.mark.one_family
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(make, layout):
    ranges = make.ranges(2, queries=70, keys=90)
    ranges[:, :, 0] = make.int32([[[5, 60]], [[30, 80]]])
    check_ranges(make.qkv(2, 2, 70, 90, 16, FP32), LAYOUTS[layout](ranges))


def test_tiles_outside_every_range_are_not_read(make):
    q, k, v = (t.clone() for t in make.qkv(1, 2, 1536, 1536, 64))
    k[:, :, :256] = v[:, :, :256] = k[:, :, 1280:] = v[:, :, 1280:] = torch.nan
    leaves = [t.requires_grad_() for t in (q, k, v)]
    out = attend(*leaves, key_ranges=make.int32([640, 900]))
    assert out.isfinite().all() and torch.autograd.grad(out, q, out.detach())[0].isfinite().all()


@pytest.mark.one_family
@pytest.mark.parametrize("name", ["key_ranges", "alibi_slopes", "mask", "query_starts"])
def test_a_backward_pass_notices_an_argument_that_has_changed(make, name):
    q, k, v = make.qkv(1, 2, 8, 8, 8)
    arguments = {
        "key_ranges": {"key_ranges": make.ranges(queries=8, keys=8)},
        "alibi_slopes": {"alibi_slopes": make.slopes(2)},
        "mask": {"mask": torch.ops.sdpa_memeff.pack_mask(make.coin(8, 8))},
        "query_starts": {"query_starts": make.int32([0, 3, 8]), "key_starts": make.int32([0, 3, 8])},
    }[name]
    out = attend(q.requires_grad_(), k, v, **arguments)
    want = torch.autograd.grad(out.sum(), q, retain_graph=True)
    with torch.inference_mode():
        frozen = {name: tensor.clone() for name, tensor in arguments.items()}
    torch.testing.assert_close(torch.autograd.grad(attend(q, k, v, **frozen).sum(), q), want)

    arguments[name].copy_(frozen[name])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
