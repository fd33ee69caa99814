"""Output and gradients are within twice the error of PyTorch's efficient backend, both measured against float64."""

import pytest
import torch

from support import (
    BF16,
    FP16,
    FP32,
    check,
    each_dtype,
    kernel_names,
    measure,
    pytorch_efficient,
    sdpa,
    switched_off,
    textbook,
)

pytestmark = pytest.mark.usefixtures("efficient")


@each_dtype
@pytest.mark.parametrize("edge", [16, 64, 128, 192, 256, 384, 512])
def test_lengths_beside_a_tile_edge(make, dtype, edge):
    for queries, keys in ((edge - 1, edge + 1), (edge, edge), (edge + 1, edge - 1)):
        head_dim = 64 if queries == keys else 128 if edge % 128 else 32
        tensors = make.qkv(2, 2, queries, keys, head_dim, dtype)
        check(*tensors, peer=pytorch_efficient)
        check(*tensors, is_causal=True, peer=pytorch_efficient)


def check_every_feature(make, dtype, head_dim, value_dim):
    heads = 2 if head_dim + value_dim <= 256 else 1  # The float64 reference is slow.
    tensors = make.qkv(2, heads, 150, 275, head_dim, dtype, value_dim=value_dim)
    check(*tensors, peer=pytorch_efficient)
    check(*tensors, is_causal=True, peer=pytorch_efficient)
    check(*tensors, make.randn(2, 1, 150, 275, dtype=dtype), grads="", peer=pytorch_efficient)
    check(*tensors, make.coin(2, 1, 150, 275), peer=pytorch_efficient)
    check(*tensors, make.randn(1, heads, 150, 275, dtype=dtype), grads="qkvm", peer=pytorch_efficient)


@each_dtype
@pytest.mark.parametrize("head_dim", [8, 16, 32, 40, 48, 64, 72, 80, 96, 104, 128, 160, 192, 200, 256])
def test_head_dims_at_and_between_the_kernel_widths(make, dtype, head_dim):
    check_every_feature(make, dtype, head_dim, head_dim)


@each_dtype
@pytest.mark.parametrize("head_dim", [5, 20, 59, 129, 264, 320, 512, 1024])
def test_odd_and_wide_head_dims(make, dtype, head_dim):
    check_every_feature(make, dtype, head_dim, head_dim)


@each_dtype
@pytest.mark.parametrize(("head_dim", "value_dim"), [(192, 128), (32, 96), (64, 256), (128, 8), (576, 512), (24, 700)])
def test_values_of_another_width(make, dtype, head_dim, value_dim):
    check_every_feature(make, dtype, head_dim, value_dim)


@each_dtype
@pytest.mark.parametrize("head_dim", [64, 128])
def test_many_tiles_each_way(make, dtype, head_dim):
    tensors = make.qkv(1, 2, 1100, 1300, head_dim, dtype)
    check(*tensors, peer=pytorch_efficient)
    check(*tensors, is_causal=True, peer=pytorch_efficient)


@each_dtype
@pytest.mark.parametrize("scale", [0.5, 2.0])
@pytest.mark.parametrize("grads", ["qkv", ""], ids=["training", "inference"])
def test_peaked_scores(make, dtype, scale, grads):
    check(*make.qkv(2, 4, 300, 400, 64, dtype), scale=scale, grads=grads, peer=pytorch_efficient)


@each_dtype
@pytest.mark.parametrize(("queries", "head_dim"), [(200, 64), (16, 64), (200, 256)])
def test_all_negative_scores(make, dtype, queries, head_dim):
    q, k, v = make.qkv(2, 4, queries, 300, head_dim, dtype)
    q[..., 0], k[..., 0] = 1, -960
    check(q, k, v, peer=pytorch_efficient)


@each_dtype
@pytest.mark.parametrize("slope", [0.1, -0.1])
def test_scores_that_climb_or_fall_along_the_keys(make, dtype, slope):
    q, k, v = make.qkv(2, 4, 200, 700, 64, dtype)
    q[..., 0], k[..., 0] = 8, torch.arange(700, device=make.device) * slope
    check(q, k, v, peer=pytorch_efficient)


@each_dtype
def test_rows_that_see_no_key(make, dtype):
    mask = make.coin(2, 1, 300, 300) & make.coin(2, 1, 300, 1)
    mask[:, :, 100:270] = False
    results = check(*make.qkv(2, 2, 300, 300, 64, dtype), mask, peer=pytorch_efficient)
    for name in ("out", "dq"):
        assert not results[name].masked_select(~mask.any(-1, keepdim=True)).any(), f"{name} is not zero in those rows"


@pytest.mark.gpu
@each_dtype
def test_more_tiles_than_the_gpu_has_room_for_at_once(make, dtype):
    tensors = make.qkv(5, 12, 700, 700, 64, dtype)
    check(*tensors, peer=pytorch_efficient)
    check(*tensors, is_causal=True, peer=pytorch_efficient)
    check(*tensors, make.coin(5, 1, 1, 700), peer=pytorch_efficient)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("spread", [1, 3, 9])
def test_largest_errors_in_millions_of_outputs_are_those_of_pytorch(make, dtype, head_dim, spread):
    """A row that one key dominates shows whether its weight was rounded in the product but not in the sum."""
    q, k, v = make.qkv(12, 16, 640, 640, head_dim, dtype)
    exact = textbook(q.mul_(spread).double(), k.double(), v.double())
    with switched_off():
        stock = measure(pytorch_efficient(q, k, v), exact, worst_rows=200)
    assert measure(sdpa(q, k, v), exact, worst_rows=200).peak <= 1.1 * stock.peak


@pytest.mark.gpu
def test_the_profiler_sees_our_kernels_and_no_other_attention(make):
    def step():
        for dtype in (FP32, BF16):
            leaves = [
                t.requires_grad_() for t in (*make.qkv(2, 2, 200, 200, 64, dtype), make.randn(200, 200, dtype=dtype))
            ]
            sdpa(*leaves, dropout_p=0.1).sum().backward()

    names = kernel_names(step)
    others = " ".join(name.lower() for name in names if "sdpa_memeff" not in name)
    assert any("sdpa_memeff" in name for name in names), names
    assert not [word for word in ("fmha", "flash", "cudnn", "softmax", "gemm", "gemv", "nvjet") if word in others]
