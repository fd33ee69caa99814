"""What callers of PyTorch's efficient ops, who bypass the shim, may rely on."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from support import FP32, assert_close, check, differentiate, textbook

pytestmark = [pytest.mark.usefixtures("efficient"), pytest.mark.one_family]
aten = torch.ops.aten
top_level, top_level_backward = (
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_efficient_attention_backward,
)


@pytest.mark.parametrize("head_dim", [16, 5])
def test_backward_works_without_a_saved_logsumexp(make, head_dim):
    def forgetful(q, k, v, bias):
        out, logsumexp = top_level(q, k, v, bias, False, is_causal=True)[:2]
        assert logsumexp.shape == (2, 3, 0)
        return out

    def reference(*tensors):
        return textbook(*tensors, is_causal=True)

    check(*make.qkv(2, 3, 40, 50, head_dim), make.randn(3, 40, 50), grads="qkvm", run=forgetful, reference=reference)


def test_gradients_that_were_not_asked_for_are_zeros(make):
    q, k, v = make.qkv(1, 2, 9, 9, 8)
    out, *saved = top_level(q, k, v, None, True)
    grad_q, grad_k, grad_v, grad_bias = top_level_backward(out, q, k, v, None, out, *saved, 0.0, [False, True] * 2)
    assert not grad_q.any() and grad_k.any() and not grad_v.any() and grad_bias is None


@pytest.mark.parametrize("keys", [0, 9])
def test_a_row_that_sees_no_key_has_logsumexp_0_from_pytorchs_ops_and_minus_infinity_from_ours(make, keys):
    q, k, v = make.qkv(1, 2, 5, keys, 8)
    mask = torch.zeros(5, keys, dtype=torch.bool, device=make.device)
    by_rows = [t.transpose(1, 2) for t in (q, k, v)]

    def pytorchs(q):
        low_level = aten._efficient_attention_forward(q.transpose(1, 2), *by_rows[1:], mask, *[None] * 4, 0.0, 0, True)
        return torch.cat([top_level(q, k, v, mask, True)[1], low_level[1]])

    assert not pytorchs(q)[..., :5].any()
    assert not torch.func.jvp(pytorchs, (q,), (q,))[0][..., :5].any()
    assert torch.ops.sdpa_memeff.attention(q, k, v, mask)[1][..., :5].isneginf().all()


@pytest.mark.parametrize("hidden_by", ["mask", "bias"])
def test_nan_as_the_gradient_of_an_infinite_logsumexp_reaches_nothing(make, hidden_by):
    visible = make.coin(40, 50).index_fill(0, torch.tensor([0, 33], device=make.device), False)
    hiding = {hidden_by: visible if hidden_by == "mask" else make.additive(visible, FP32)}
    leaves = [t.requires_grad_() for t in make.qkv(1, 2, 40, 50, 16, FP32)]

    def derivatives(filler):
        out, logsumexp = torch.ops.sdpa_memeff.attention(*leaves, **hiding)[:2]
        grad = torch.ones_like(logsumexp).masked_fill(logsumexp.isneginf(), filler)
        first = torch.autograd.grad((out, logsumexp), leaves, (torch.ones_like(out), grad), create_graph=True)
        return *first, *torch.autograd.grad(sum(g.square().sum() for g in first), leaves)

    for got, want in zip(derivatives(torch.nan), derivatives(0), strict=True):
        assert_close(got, want)


def layouts(results):
    return [None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype) for tensor in results]


def test_fake_gradients_of_grouped_heads_and_a_broadcast_bias_match_the_real_ones(make):
    def gradients(q, k, v, bias):
        out, *saved = top_level(q, k, v, bias, True)
        return top_level_backward(out, q, k, v, bias, out, *saved, 0.0, [True] * 4)

    tensors = *make.qkv(2, 6, 9, 19, 8, key_heads=2, value_dim=16), make.randn(2, 6, 9, 19)
    real = layouts(gradients(*tensors))
    with FakeTensorMode() as mode:
        assert layouts(gradients(*map(mode.from_tensor, tensors))) == real


@pytest.mark.parametrize("shared", [False, True])
def test_low_level_gradients_follow_the_inputs_or_share_one_buffer(make, shared):
    heads_first = [tensor.contiguous() for tensor in make.qkv(2, 3, 20, 20, 8, FP32)]
    q, k, v = (tensor.transpose(1, 2) for tensor in heads_first)
    out, logsumexp, seed, offset, *lengths = aten._efficient_attention_forward(q, k, v, *[None] * 5, 0.0, 0, True)
    saved = None, out, None, None, *lengths, logsumexp, 0.0, seed, offset, 0, False
    gradients = aten._efficient_attention_backward(out, q, k, v, *saved, shared_storage_dqdkdv=shared)[:3]
    exact = differentiate(textbook, [t.double() for t in heads_first], "qkv", lambda outputs: outputs)
    for name, gradient in zip(("dq", "dk", "dv"), gradients, strict=True):
        assert_close(gradient.transpose(1, 2), exact[name], name)
        assert gradient.stride() == ((20 * 72, 72, 8, 1) if shared else q.stride())
    assert len({gradient.untyped_storage().data_ptr() for gradient in gradients}) == (1 if shared else 3)
