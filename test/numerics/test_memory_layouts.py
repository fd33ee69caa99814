"""Any strides and any storage offset."""

import pytest
import torch

from support import FP16, assert_close, check, differentiate, each_dtype, sdpa, textbook

pytestmark = [pytest.mark.usefixtures("efficient"), pytest.mark.filterwarnings("ignore:.*align")]


def in_memory_order(tensor, order):
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def at_offset(tensor, offset):
    filler = True if tensor.dtype == torch.bool else torch.nan
    return tensor.new_full((tensor.numel() + 16,), filler)[offset:][: tensor.numel()].view(tensor.shape).copy_(tensor)


LAYOUTS = {
    "contiguous": torch.Tensor.contiguous,
    "heads_inside_rows": lambda t: in_memory_order(t, (0, 2, 1, 3)),
    "rows_outermost": lambda t: in_memory_order(t, (2, 0, 1, 3)),
    "transposed": lambda t: in_memory_order(t, (0, 1, 3, 2)),
    "heads_innermost": lambda t: in_memory_order(t, (0, 2, 3, 1)),
    "every_other_column": lambda t: torch.stack([t, ~t if t.dtype == torch.bool else t * torch.nan], -1)[..., 0],
    "odd_offset": lambda t: at_offset(t, 3),
}
each_layout = pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)


@each_dtype
@each_layout
def test_layouts_of_the_inputs(make, dtype, arrange):
    check(*map(arrange, make.qkv(2, 3, 140, 270, 64, dtype)), is_causal=True)


@each_layout
@pytest.mark.parametrize("keys", [272, 301])
def test_layouts_of_the_mask(make, arrange, keys):
    tensors = make.qkv(2, 6, 140, keys, 32)
    check(*tensors, arrange(make.coin(2, 6, 140, keys)))
    check(*tensors, arrange(make.randn(1, 6, 140, keys)), grads="qkvm")


@pytest.mark.parametrize(
    "arrange", [*LAYOUTS.values(), lambda t: t[:1, :1, :1, :1].expand_as(t)], ids=[*LAYOUTS, "sum"]
)
def test_layouts_of_the_output_gradient(make, arrange):
    tensors, grad = make.qkv(2, 3, 140, 270, 64), arrange(make.randn(2, 3, 140, 64))
    exact = differentiate(textbook, [t.double() for t in tensors], "qkv", lambda _: [grad])
    for name, result in differentiate(sdpa, tensors, "qkv", lambda _: [grad]).items():
        assert_close(result, exact[name], name)


@each_dtype
def test_slices_of_one_projection(make, dtype):
    check(*make.randn(2, 200, 3, 4, 64, dtype=dtype).contiguous().permute(2, 0, 3, 1, 4))


@each_dtype
@pytest.mark.parametrize(("queries", "keys"), [(1, 16), (1, 17), (33, 33), (140, 270)], ids=str)
def test_expanded_keys_and_values(make, dtype, queries, keys):
    q, k, v = make.qkv(2, 8, queries, keys, 128, dtype)
    mask = make.coin(1, 1, queries, keys)
    check(q, k[:, :1].expand_as(k), v[:, :1].expand_as(v), mask)
    check(q, k[:1].expand_as(k), v, mask)


def test_expanded_and_overlapping_rows(make):
    q, k, v = make.qkv(2, 2, 140, 270, 64)
    check(q[:, :, :1].expand_as(q), k, v)
    check(q, k.contiguous().as_strided(k.shape, (0, 1024, 8, 1)), v)
    relative = make.randn(2, 140 + 270).contiguous()
    check(q, k, v, relative.as_strided((2, 140, 270), (410, 1, 1)))


def test_one_tensor_as_query_key_and_value(make):
    def three_times(attend):
        return lambda x, *_: attend(x, x, x, scale=0.02)

    check(*make.qkv(2, 2, 200, 200, 64), grads="q", run=three_times(sdpa), reference=three_times(textbook))


VIEWS_OF_KEYS = {
    "first_channels": lambda k: k[..., :512],
    "last_channels": lambda k: k[..., 64:],
    "first_sample": lambda k: k[:1, ..., :512].expand(k.size(0), -1, -1, -1),
    "first_head": lambda k: k[:, :1, :, :512].expand(-1, k.size(1), -1, -1),
}


@pytest.mark.parametrize(("batch", "key_heads"), [(1, 1), (2, 2)])
@pytest.mark.parametrize("view", VIEWS_OF_KEYS)
def test_values_that_are_a_view_of_the_keys(make, view, batch, key_heads):
    """Only in the first of these may a kernel take V from its tile of K."""

    def latent(attend):
        return lambda q, k, *_: attend(q, k, VIEWS_OF_KEYS[view](k), enable_gqa=True)

    tensors = make.qkv(batch, 16, 2, 300, 576, key_heads=key_heads)
    check(*tensors, grads="", run=latent(sdpa), reference=latent(textbook))


def test_saved_tensors_offloaded_to_the_cpu(make):
    def run(*tensors):
        with torch.autograd.graph.save_on_cpu():
            return sdpa(*tensors)

    check(*make.qkv(2, 2, 100, 361, 64, FP16), make.randn(2, 1, 100, 361, dtype=FP16), run=run)
