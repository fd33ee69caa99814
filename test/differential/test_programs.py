"""A program that does not know of sdpa_memeff sees no difference once it is enabled."""

import dataclasses
from functools import partial

import pytest
import torch._inductor.config
import torch.distributed as dist
import wrappers
from drawn_calls import MISTAKES, Call, calls
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from observe import assert_both_refuse, assert_same, assert_same_on_drawn_calls

import sdpa_memeff
from support import sdpa

pytestmark = pytest.mark.one_family


def examples(device, on_the_cpu):
    return on_the_cpu * (4 if device == "cuda" else 1)


def test_plain_calls(device):
    assert_same_on_drawn_calls(wrappers.plain, calls(), device, examples(device, 150))


@pytest.mark.parametrize(
    "program",
    [
        wrappers.autocast,
        wrappers.no_grad,
        wrappers.inference_mode,
        wrappers.checkpointed,
        wrappers.reentrant_checkpoint,
        wrappers.checkpoint_under_autocast,
        wrappers.saved_on_cpu,
        wrappers.flops_counted,
        wrappers.mask_refilled,
        wrappers.constants_from_inference_mode,
        wrappers.output_changed_in_place,
        wrappers.parameter_added_in_place,
        wrappers.switched_off_before_backward(wrappers.plain),
        wrappers.switched_off_before_backward(wrappers.checkpointed),
        wrappers.switched_off_before_backward(wrappers.reentrant_checkpoint),
    ],
)
def test_eager_programs(device, program):
    assert_same_on_drawn_calls(program, calls(), device, examples(device, 25))


@pytest.mark.parametrize(
    "program",
    [wrappers.compiled, partial(wrappers.compiled, dynamic=True), wrappers.exported, wrappers.exported_before_enable],
    ids=["compiled", "dynamic", "exported", "exported_before_enable"],
)
def test_traced_programs(device, program):
    assert_same_on_drawn_calls(program, calls(), device, examples(device, 4))


@pytest.mark.gpu
@torch._inductor.config.patch(shape_padding=False)  # Which pads the math backend's output if a timing says so.
def test_inductor(device):
    assert_same_on_drawn_calls(partial(wrappers.compiled, backend="inductor"), calls(), device, 6)


def test_data_parallel(device):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert_same_on_drawn_calls(wrappers.data_parallel_twice, calls(), device, examples(device, 25))
    finally:
        dist.destroy_process_group()


@settings(max_examples=100, phases=[Phase.generate])
@given(call=calls(), mistake=st.sampled_from(list(MISTAKES)))
def test_malformed_calls(device, call, mistake):
    assert_both_refuse(lambda attend, *tensors: attend(*MISTAKES[mistake](*tensors)), call, device)


@pytest.mark.parametrize("dropout_p", [0.0, 0.25])
@pytest.mark.parametrize(
    "oddity",
    [
        {"queries": 0},
        {"keys": 0},
        {"leading": (0, 4), "key_leading": (0, 4)},
        {"value_dim": 0},
        {"head_dim": 0},
        {"key_leading": (2, 2)},
        {"key_leading": (2, 3), "enable_gqa": True},
        {"leading": (), "key_leading": (), "enable_gqa": True},
        {"leading": (1, 4)},
        {"leading": (4,)},
        {"dropout_p": 1.0},
        {"scale": -0.2},
        {"scale": 0.0},
        {"mask": "bool", "mask_shape": (24, 24), "is_causal": True},
        {"mask": "bool", "mask_shape": (24,)},
        {"mask": "additive", "mask_shape": (24, 1)},
        {"mask": "additive", "mask_shape": (3, 2, 4, 24, 24)},
    ],
    ids=str,
)
def test_odd_calls(device, oddity, dropout_p):
    assert_same(wrappers.plain, dataclasses.replace(Call(value_dim=8, dropout_p=dropout_p), **oddity), device)


def test_what_only_pytorchs_math_backend_allows_is_an_error(device):
    """Section "Errors" of docs/differences.md."""
    q, k, v, _ = Call(leading=(2, 2, 2), key_leading=(2, 2, 2)).tensors(device)
    for error, program in {
        "modified by an inplace operation": lambda: sdpa(q, k, v).neg_().sum().backward(),
        "dropout_p between 0 and 1": lambda: sdpa(q, k, v, dropout_p=-0.1),
    }.items():
        program()
        with sdpa_memeff.enabled(), pytest.raises(RuntimeError, match=error):
            program()
