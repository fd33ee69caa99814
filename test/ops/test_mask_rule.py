"""Alignment, the warning, and what the shim hands to the efficient op."""

import re
import textwrap
import warnings

import pytest
import torch
from expecttest import assert_expected_inline
from torch.fx.experimental.proxy_tensor import make_fx
from torch.profiler import ProfilerActivity, profile

from sdpa_memeff import _ops, attention
from support import FP32, check, sdpa

pytestmark = [pytest.mark.usefixtures("efficient"), pytest.mark.one_family]


def warnings_of(step, *, always=True):
    torch.set_warn_always(always)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step()
    finally:
        torch.set_warn_always(False)
    return [re.sub(r" \(Triggered internally.*", "", str(warning.message)) for warning in caught]


def saved_mask(*tensors):
    return sdpa(tensors[0].requires_grad_(), *tensors[1:]).grad_fn._saved_attn_bias


def test_the_warning_says_what_was_copied_and_how_to_avoid_it(make, device):
    mask = torch.zeros(20, 27, device=device).expand(2, 3, -1, -1)
    (text,) = warnings_of(lambda: sdpa(*make.qkv(2, 3, 20, 27, 8), mask))
    assert_expected_inline(
        textwrap.fill(text, 110),
        """\
sdpa_memeff: an additive attention mask of shape [1, 1, 20, 27] and strides [0, 0, 27, 1] is not aligned, so
each call copies it at that size. An aligned mask starts on 16 bytes, its last stride is 1, and its other
strides are multiples of 8. To avoid the copy, allocate the last dimension as 32 and pass mask[..., :27], or
use a bool mask. This warning is shown once.""",
    )


def test_the_warning_comes_only_once(make, device):
    def step():
        sdpa(*make.qkv(1, 1, 5, 7, 8), torch.zeros(5, 7, device=device))

    warnings_of(step, always=False)
    assert warnings_of(step, always=False) == []


def test_the_warning_of_a_direct_call_goes_through_pythons_filters(make, device, capfd):
    (text,) = warnings_of(lambda: attention(*make.qkv(1, 1, 5, 7, 8), bias=torch.zeros(5, 7, device=device)))
    assert text.startswith("sdpa_memeff: an additive attention mask") and capfd.readouterr().err == ""


IN_PLACE = {
    "aligned": lambda zeros: zeros(2, 3, 20, 32)[..., :27],
    "one row": lambda zeros: zeros(1, 1, 1, 27),
    "constant along the keys": lambda zeros: zeros(2, 1, 20, 1),
    "expanded along the keys": lambda zeros: zeros(20, 1).expand(20, 27),
    "bool": lambda zeros: zeros(20, 27, 3).bool().permute(2, 0, 1),
}
COPIED = {  # With the number of elements in the copy.
    "odd row stride": (lambda zeros: zeros(2, 1, 20, 27), 2 * 20 * 32),
    "odd start": (lambda zeros: zeros(20, 32)[:, 1:28], 20 * 32),
    "heads innermost": (lambda zeros: zeros(1, 20, 27, 3).permute(0, 3, 1, 2), 3 * 20 * 32),
    "expanded": (lambda zeros: zeros(2, 1, 1, 27).expand(2, 3, 20, 27), 2 * 32),
}


@pytest.mark.parametrize("layout", IN_PLACE)
def test_these_masks_are_read_in_place_without_a_warning(make, device, layout):
    tensors = *make.qkv(2, 3, 20, 27, 8), IN_PLACE[layout](lambda *shape: torch.zeros(shape, device=device))
    assert warnings_of(lambda: sdpa(*tensors)) == [] and _ops.explain(*tensors).copies == []


@pytest.mark.parametrize("layout", IN_PLACE)
def test_for_the_backward_pass_they_are_copied_small_where_pytorch_would_copy_them(make, device, layout):
    tensors = *make.qkv(2, 3, 20, 27, 8), IN_PLACE[layout](lambda *shape: torch.zeros(shape, device=device))
    saved, mask = saved_mask(*tensors), tensors[3]
    assert (saved.data_ptr() == mask.data_ptr()) == (layout == "aligned")
    assert saved.untyped_storage().nbytes() <= mask.untyped_storage().nbytes() + 8 * mask.element_size()
    assert warnings_of(lambda: sdpa(*tensors)) == []


@pytest.mark.parametrize("layout", COPIED)
def test_these_masks_are_padded_at_their_unexpanded_size(make, device, layout):
    build, elements = COPIED[layout]
    tensors = *make.qkv(2, 3, 20, 27, 8, FP32), build(lambda *shape: torch.randn(shape, device=device))
    assert len(warnings_of(lambda: sdpa(*tensors))) == len(_ops.explain(*tensors).copies) == 1
    copy = saved_mask(*tensors)
    assert copy.untyped_storage().nbytes() == 4 * elements and copy.stride()[2:] == (32, 1)
    assert torch.equal(*torch.broadcast_tensors(copy, tensors[3]))
    check(*tensors, grads="qkvm")


def test_the_gradient_of_a_padded_bias_is_neither_filled_nor_copied():
    q, bias = torch.ones(2, 3, 27, 8), torch.ones(1, 3, 27, 27, requires_grad=True)
    out = sdpa(q, q, q, bias)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as recording:
        torch.autograd.grad(out, bias, q)
    passes = [event for event in recording.events() if event.name in ("aten::copy_", "aten::fill_", "aten::sum")]
    assert [event.name for event in passes if event.input_shapes[0][-1] >= 27] == []


def traced(*tensors):
    graph = make_fx(lambda q, k, v, mask: sdpa(q, k, v, mask), tracing_mode="fake")(*tensors).graph
    nodes = [node for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    lines = [f"{node.target.__name__}{node.args}" for node in nodes if "sym_" not in node.target.__name__]
    return "\n".join(line for line in lines if not line.startswith(("detach", "alias")))


def test_the_traced_shim_pads_slices_and_expands_once():
    q, k = torch.ones(2, 3, 20, 8), torch.ones(2, 3, 27, 8)
    mask = torch.ones(2, 1, 20, 27, dtype=torch.bool).expand(2, 3, 20, 27)
    assert warnings_of(lambda: traced(q, k, k.clone(), mask.float())) == []
    assert_expected_inline(
        traced(q, k, k.clone(), mask),
        """\
slice.Tensor(mask_1, 1, 0, 1)
constant_pad_nd.default(slice_1, [0, 5])
slice.Tensor(constant_pad_nd, -1, 0, 27)
expand.default(slice_2, [2, 3, 20, 27])
_scaled_dot_product_efficient_attention.default(q_1, k_1, v_1, expand, False)""",
    )


def test_a_traced_bias_that_is_aligned_and_needs_a_gradient_is_passed_as_it_is():
    graph = traced(*(torch.ones(2, 3, 16, 8) for _ in range(3)), torch.ones(1, 3, 16, 16, requires_grad=True))
    assert_expected_inline(graph, """_scaled_dot_product_efficient_attention.default(q_1, k_1, v_1, mask_1, True)""")
