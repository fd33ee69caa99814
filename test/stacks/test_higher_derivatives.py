"""Forward mode and derivatives of derivatives, which PyTorch's fused backends refuse."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jvp
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sdpa_memeff
from support import BF16, FP32, assert_close, attend, band, dropout_factors, our_kernels, sdpa, textbook, within

pytestmark = [pytest.mark.usefixtures("efficient"), pytest.mark.one_family]
attention = torch.ops.sdpa_memeff.attention


def loss(function):
    return lambda *tensors: sum(result.sin().sum() for result in tree_leaves(function(*tensors)))


def all_gradients(function, count):
    return grad(loss(function), argnums=tuple(range(count)))


def leaves_of(tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def dual_tensors(function, primals, tangents):
    with forward_ad.dual_level():
        results = function(*map(forward_ad.make_dual, primals, tangents))
        return [forward_ad.unpack_dual(result).tangent for result in tree_leaves(results)]


def func_jvp(function, primals, tangents):
    return jvp(function, primals, tangents)


def backward_twice(function, primals, tangents):
    leaves = leaves_of(primals)
    return torch.autograd.grad(
        torch.autograd.grad(loss(function)(*leaves), leaves, create_graph=True), leaves, tangents
    )


def dual_tensors_through_backward(function, primals, tangents):
    return dual_tensors(lambda *duals: torch.autograd.grad(loss(function)(*duals), duals), leaves_of(primals), tangents)


def backward_through_jvp(function, primals, tangents):
    leaves = leaves_of((*primals, *tangents))
    objective = loss(lambda: jvp(function, tuple(leaves[: len(primals)]), tuple(leaves[len(primals) :])))
    return torch.autograd.grad(objective(), leaves)


def grad_of_grad(function, primals, _):
    return all_gradients(all_gradients(function, len(primals)), len(primals))(*primals)


def jvp_of_grad(function, primals, tangents):
    return jvp(all_gradients(function, len(primals)), primals, tangents)


def jvp_of_jvp(function, primals, tangents):
    return jvp(lambda *inner: jvp(function, inner, tangents)[1], primals, tangents)


def third_order(function, primals, tangents):
    return backward_twice(all_gradients(function, len(primals)), primals, tangents)


def batched_backward_twice(function, primals, tangents):
    leaves, directions = leaves_of(primals), [torch.stack([tangent, tangent.flip(-1)]) for tangent in tangents]
    gradients = torch.autograd.grad(loss(function)(*leaves), leaves, create_graph=True)
    return torch.autograd.grad(gradients, leaves, directions, is_grads_batched=True)


def vectorized_forward_mode(function, primals, tangents):
    def along_the_tangents(steps):
        return function(*(primal + step * tangent for primal, step, tangent in zip(primals, steps, tangents)))

    steps = primals[0].new_zeros(len(primals))
    return torch.autograd.functional.jacobian(along_the_tangents, steps, vectorize=True, strategy="forward-mode")


FIRST_AND_SECOND = [func_jvp, backward_twice, batched_backward_twice, vectorized_forward_mode]
EVERY_WAY = [
    *FIRST_AND_SECOND,
    *(dual_tensors, dual_tensors_through_backward, backward_through_jvp, grad_of_grad, jvp_of_grad, jvp_of_jvp),
    third_order,
]


def compare(derive, function, reference, tensors, dtype=FP32):
    primals = tuple(tensor.contiguous() for tensor in tensors)
    tangents = tuple(map(torch.randn_like, primals))
    with our_kernels():
        results = derive(function, primals, tangents)
    exact = derive(reference, *(tuple(t.double() for t in group) for group in (primals, tangents)))
    for place, (got, want) in enumerate(zip(tree_leaves(results), tree_leaves(exact), strict=True)):
        assert_close(got, want, f"result {place}", dtype=dtype)


@pytest.mark.parametrize("derive", EVERY_WAY)
def test_every_way_to_differentiate_a_grouped_causal_call_with_a_bias(make, derive):
    tensors = [*make.qkv(2, 4, 19, 23, 8, FP32, key_heads=2), make.randn(4, 19, 23, dtype=FP32)]
    options = {"is_causal": True, "enable_gqa": True}
    compare(derive, functools.partial(sdpa, **options), functools.partial(textbook, **options), tensors)


@pytest.mark.parametrize("derive", FIRST_AND_SECOND)
@pytest.mark.parametrize("bias_shape", [(1, 2, 300, 280), (1, 280)])
def test_chunks_share_the_forward_passes_dropout(make, device, derive, bias_shape):
    keep = dropout_factors((1, 2, 300, 280), 0.25, device, seed=7)

    def with_dropout(*tensors):
        torch.manual_seed(7)
        return sdpa(*tensors, dropout_p=0.25)

    tensors = [*make.qkv(1, 2, 300, 280, 8, FP32), make.randn(*bias_shape, dtype=FP32)]
    compare(derive, with_dropout, functools.partial(textbook, keep=keep), tensors)


@pytest.mark.parametrize("derive", FIRST_AND_SECOND)
def test_rows_that_see_no_key_have_zero_derivatives(make, derive):
    mask = make.coin(20, 24)
    mask[5:9] = False
    functions = (functools.partial(function, attn_mask=mask) for function in (sdpa, textbook))
    compare(derive, *functions, make.qkv(2, 2, 20, 24, 8, FP32))


@pytest.mark.parametrize("derive", [*FIRST_AND_SECOND, jvp_of_grad, backward_through_jvp, third_order])
def test_a_cap_slopes_sinks_and_ranges(make, derive):
    ranges, score = make.ranges(2, queries=19, keys=23, longest=40), {"softcap": 2.0, "alibi_slopes": make.slopes(2, 4)}

    def ours(q, k, v, bias, sinks):
        return attend(q, k, v, bias=bias, sinks=sinks, key_ranges=ranges, with_lse=True, **score)

    def reference(q, k, v, bias, sinks):
        return textbook(q, k, v, bias, enable_gqa=True, sinks=sinks, visible=within(ranges, 23), with_lse=True, **score)

    tensors = [*make.qkv(2, 4, 19, 23, 8, FP32, key_heads=2), make.randn(4, 19, 23, dtype=FP32), make.sinks(4) - 4]
    compare(derive, ours, reference, tensors)


@pytest.mark.parametrize("derive", FIRST_AND_SECOND)
def test_bfloat16(make, derive):
    compare(derive, sdpa, textbook, make.qkv(1, 2, 40, 50, 16, BF16), BF16)


@pytest.mark.parametrize("derive", [*FIRST_AND_SECOND, jvp_of_grad])
def test_private_op_with_a_mask_a_bias_a_band_and_the_logsumexp(make, device, derive):
    mask, reach = make.coin(2, 1, 1, 30), {"before": 9, "after": 3, "bottom_right": True}

    def ours(q, k, v, bias):
        out, logsumexp = attention(q, k, v, mask, bias, **reach)[:2]
        return out, logsumexp[..., :21]

    reference = functools.partial(textbook, visible=mask & band(21, 30, device, **reach), with_lse=True)
    compare(derive, ours, reference, [*make.qkv(2, 2, 21, 30, 8, FP32), make.randn(2, 21, 30, dtype=FP32)])


@pytest.mark.parametrize("derive", [*FIRST_AND_SECOND, jvp_of_grad])
@pytest.mark.parametrize("window", [None, 4])
def test_packed_sequences_through_the_low_level_op(make, device, derive, window):
    starts = torch.tensor([0, 7, 7, 20], dtype=torch.int32, device=device)
    owner = torch.bucketize(torch.arange(22, device=device), starts, right=True)
    visible = (owner[:, None] == owner) & (owner < 4) & band(22, 22, device, before=window and window - 1, after=0)

    def ours(*tensors):
        packed = (tensor.transpose(1, 2) for tensor in tensors)
        forward = torch.ops.aten._efficient_attention_forward
        return forward(*packed, None, starts, starts, 13, 13, 0.0, 1, True, window_size=window)[0].transpose(1, 2)

    compare(derive, ours, functools.partial(textbook, visible=visible), make.qkv(1, 2, 22, 22, 8, FP32))


def test_a_second_derivative_after_the_switch_has_moved(make):
    def then_switched_off(*tensors):
        out = sdpa(*tensors)
        sdpa_memeff.disable()
        return out

    compare(backward_twice, then_switched_off, textbook, make.qkv(1, 2, 19, 23, 8, FP32))


def test_hessian(make):
    q, k, v = make.qkv(1, 1, 3, 4, 4, FP32)
    with our_kernels(backward=True):
        got = hessian(loss(sdpa))(q, k, v)
    assert_close(got, hessian(loss(textbook))(q.double(), k.double(), v.double()))


class LiveBytes(TorchDispatchMode):
    """The peak size of the results of PyTorch's ops that are alive together."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.sdpa_memeff.chunk_tangents.default:
            with self:  # Look inside.
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        results = func(*args, **kwargs or {})
        for tensor in (leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)):
            self.alive[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        self.alive = {storage: size for storage, size in self.alive.items() if not storage.expired()}
        self.peak = max(self.peak, sum(self.alive.values()))
        return results


@pytest.mark.parametrize("derive", [*FIRST_AND_SECOND, backward_through_jvp, grad_of_grad])
def test_memory_stays_below_one_score_matrix(make, derive):
    primals, tangents = (tuple(t.contiguous() for t in make.qkv(1, 1, 1536, 1536, 8, FP32)) for _ in range(2))
    with LiveBytes() as memory:
        derive(sdpa, primals, tangents)
    assert 1536 * 1536 * 4 / 32 < memory.peak < 1536 * 1536 * 4
