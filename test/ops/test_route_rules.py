"""The routing rules for each GPU generation, checked from plain facts and without a GPU."""

import itertools
from typing import NamedTuple

import pytest

from sdpa_memeff import _ops

FLASH_FIRST, CUDNN_FIRST = ["flash", "efficient", "math", "cudnn"], ["cudnn", "flash", "efficient", "math"]
EVERY, UNFUSED = FLASH_FIRST, ["efficient", "math"]
GPUS = {80: FLASH_FIRST, 86: FLASH_FIRST, 89: FLASH_FIRST, 90: CUDNN_FIRST, 100: CUDNN_FIRST, 120: FLASH_FIRST}
each_gpu = pytest.mark.parametrize("sm", GPUS)


class Route(NamedTuple):
    ours: bool
    stock: str


def route(sm, queries=1024, keys=1024, dim=64, *, value_dim=None, fp32=False, masked=False, **options):
    """`accepted` lists PyTorch's backends that accept the call, and `accepted_in_training` those that do then."""
    accepted = options.pop("accepted", EVERY)
    facts = {"dropout": False, "trains": False, "order": GPUS.get(sm, FLASH_FIRST), "flash_enabled": True}
    facts |= {"inference": accepted, "training": options.pop("accepted_in_training", accepted)}
    return Route(*_ops.ops.route(sm, fp32, dim, value_dim or dim, queries, keys, masked, **facts | options))


@each_gpu
@pytest.mark.parametrize("trains", [False, True])
def test_masked_float32_and_otherwise_unfused_calls_are_ours(sm, trains):
    assert route(sm, masked=True, trains=trains).ours == (sm != 100)  # Which keeps what cuDNN accepts.
    assert route(sm, masked=True, accepted=UNFUSED, trains=trains).ours
    assert route(sm, fp32=True, accepted=UNFUSED, trains=trains).ours
    assert route(sm, dim=512, accepted=UNFUSED, trains=trains).ours
    assert route(sm, dim=256, flash_enabled=False, trains=trains).ours


@each_gpu
@pytest.mark.parametrize(
    ("queries", "keys", "dim", "value_dim", "trains", "on_hopper"),
    [
        (1024, 1024, 128, 128, True, True),
        (1024, 1024, 192, 128, True, True),
        (1024, 1024, 256, 256, True, True),
        (1024, 1024, 256, 256, False, True),
        (64, 128, 256, 256, False, True),
        (256, 64, 256, 256, False, True),
        (256, 77, 80, 80, False, True),
        (256, 77, 128, 128, False, False),
        (256, 129, 128, 128, False, True),
        (256, 768, 256, 256, False, False),
    ],
)
def test_only_hopper_takes_unmasked_calls_from_flash_and_cudnn(sm, queries, keys, dim, value_dim, trains, on_hopper):
    assert route(sm, queries, keys, dim, value_dim=value_dim, trains=trains).ours == (on_hopper and sm == 90)


def test_the_cpu_leaves_to_pytorch_what_its_fused_kernel_accepts():
    assert route(0, fp32=True, masked=True, accepted=["flash", "math"]) == (False, "flash")
    assert route(0, accepted=["math"]) == (True, "math")


def test_the_route_names_the_backend_that_pytorch_would_choose():
    assert [route(sm).stock for sm in (80, 90)] == ["flash", "cudnn"]
    assert route(80, accepted=["cudnn", "math"]).stock == "math"
    assert route(90, accepted_in_training=UNFUSED, trains=True).stock == "efficient"
    assert route(90, accepted=[]).stock == "none"


@pytest.mark.parametrize("sm", [0, *GPUS])
def test_with_dropout_one_backend_gets_the_call_with_and_without_gradients(sm):
    fused = [[*some, *UNFUSED] for some in ([], ["flash"], ["cudnn"], ["flash", "cudnn"])]
    orders = [FLASH_FIRST, CUDNN_FIRST, ["cudnn", "math", "efficient", "flash"], ["flash", "cudnn", *UNFUSED]]
    shapes = [(128, 128, 128), (1024, 1024, 256), (77, 77, 96), (128, 128, 256)]
    for shape, fp32, order, accepted, training in itertools.product(shapes, (False, True), orders, fused, fused):
        facts = {"fp32": fp32, "order": order, "accepted": accepted, "accepted_in_training": training}
        first, again = (route(sm, *shape, dropout=True, trains=trains, **facts) for trains in (False, True))
        assert first.ours == again.ours and (first.ours or first.stock == again.stock), (shape, facts)
