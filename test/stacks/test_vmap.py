"""vmap, and its compositions with autograd."""

import itertools

import pytest
import torch
from torch.func import grad, jacrev, vmap

from sdpa_memeff import _ops
from support import FP32, assert_close, check, our_kernels, sdpa, textbook

pytestmark = [pytest.mark.usefixtures("efficient"), pytest.mark.one_family]


def private(q, k, v, bias=None, **options):
    return torch.ops.sdpa_memeff.attention(
        q, k, v, bias=torch.ops.sdpa_memeff.align_bias(bias) if bias is not None else None, **options
    )[0]


each_entry = pytest.mark.parametrize("attend", [sdpa, private], ids=["sdpa", "private"])


def inputs(make, in_dims, mask_shape, batch=2):
    shapes = [(batch, 2, 9, 8), (batch, 2, 11, 8), (batch, 2, 11, 8), mask_shape]
    stacks = [make.randn(3, *shape, dtype=FP32) for shape in shapes]
    return [stack[0] if dim is None else stack.movedim(0, dim) for stack, dim in zip(stacks, in_dims, strict=True)]


IN_DIMS = [(0, 0, 0, 0), (0, 0, 0, None), (None, None, None, 0), (2, None, 1, None)]
MASK_SHAPES = [(2, 2, 9, 11), (1, 2, 9, 11), (2, 1, 1, 11), (9, 11)]


@each_entry
def test_backward_outside_vmap(make, attend):
    for in_dims, mask_shape in itertools.product(IN_DIMS, MASK_SHAPES):
        tensors = inputs(make, in_dims, mask_shape)
        check(*tensors, grads="qkvm", run=vmap(attend, in_dims), reference=vmap(textbook, in_dims))


@each_entry
@pytest.mark.parametrize("batch", [1, 2])
def test_per_sample_gradients(make, attend, batch):
    def per_sample(function, in_dims):
        return vmap(grad(lambda *tensors: function(*tensors).sin().sum(), argnums=(0, 1, 2, 3)), in_dims)

    for in_dims, shape in itertools.product(IN_DIMS, MASK_SHAPES):
        tensors = inputs(make, in_dims, (min(shape[0], batch), *shape[1:]) if len(shape) == 4 else shape, batch)
        with our_kernels(backward=True):
            gradients = per_sample(attend, in_dims)(*tensors)
        for got, want in zip(gradients, per_sample(textbook, in_dims)(*(t.double() for t in tensors)), strict=True):
            assert_close(got, want, f"{in_dims} {shape}")


def test_nested_vmap_over_two_dimensional_calls_with_a_bool_mask(make):
    twice = [vmap(vmap(function, (0, 0, 0, None))) for function in (sdpa, textbook)]
    check(*make.qkv(3, 2, 9, 11, 8, FP32), make.coin(3, 9, 11), run=twice[0], reference=twice[1])


@pytest.mark.parametrize(("mask_dim", "mask_shape"), [(None, (9, 11)), (0, (2, 1, 9, 11))])
def test_samples_share_one_launch_where_the_mask_allows(make, mask_dim, mask_shape):
    q, k, v, mask = inputs(make, (0, 0, 0, mask_dim), mask_shape)
    before = _ops.launches()
    vmap(grad(lambda *tensors: sdpa(*tensors).sum()), (0, 0, 0, mask_dim))(q, k, v, mask > 0)
    assert _ops.launches() == (before[0] + 1, before[1] + 1)


@each_entry
@pytest.mark.parametrize("mapped", [True, False], ids=["mapped", "shared"])
def test_dropout_follows_the_randomness_mode(make, attend, mapped):
    def noisy(*own):
        return attend(*(own if mapped else shared), dropout_p=0.5)

    shared = make.qkv(1, 2, 16, 16, 8, FP32)
    samples = [tensor.expand(3, *tensor.shape) for tensor in shared]
    same, different = (vmap(noisy, randomness=mode)(*samples) for mode in ("same", "different"))
    assert torch.equal(same[0], same[1]) and torch.equal(same[0], same[2])
    assert not torch.equal(different[0], different[1]) and not torch.equal(different[0], same[0])
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(noisy)(*samples)


def test_nested_vmaps_each_follow_their_own_randomness_mode(make, device):
    tensors = make.qkv(1, 2, 16, 16, 8, FP32)
    inner = vmap(lambda _: sdpa(*tensors, dropout_p=0.5), randomness="same")
    outs = vmap(inner, randomness="different")(torch.ones(2, 2, device=device))
    assert torch.equal(outs[:, 0], outs[:, 1]) and not torch.equal(outs[0], outs[1])


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_per_sample_gradients_replay_each_samples_dropout(make, randomness):
    """The output is linear in V, so <dV, V> is the loss only if both passes dropped the same scores."""
    q, k, v = (make.randn(3, 2, 2, 16, 8, dtype=FP32).abs() for _ in range(3))
    step = torch.func.grad_and_value(lambda v, q, k: sdpa(q, k, v, dropout_p=0.5).sum())
    grad_v, total = vmap(step, randomness=randomness)(v, q, k)
    assert_close((grad_v * v).flatten(1).sum(1), total.double())


def test_a_jacobian_uses_the_one_forward_passes_dropout(make):
    q, k, v = make.qkv(1, 1, 4, 6, 4, FP32)
    jacobian, out = jacrev(lambda v: (sdpa(q, k, v, dropout_p=0.5),) * 2, has_aux=True)(v)
    assert_close((jacobian * v).flatten(4).sum(4), out.double())
