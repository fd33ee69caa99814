"""Autocast, checkpointing, CUDA graphs, and torch.nn's own callers."""

import functools

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import sdpa_memeff
from sdpa_memeff import _ops
from support import BF16, FP16, FP32, assert_close, captured, check, our_kernels, sdpa, textbook

pytestmark = [pytest.mark.usefixtures("efficient"), pytest.mark.one_family]


def private(q, k, v, bias, dropout_p=0.0):
    return torch.ops.sdpa_memeff.attention(q, k, v, bias=bias, dropout_p=dropout_p)[0]


each_entry = pytest.mark.parametrize("attend", [sdpa, private], ids=["sdpa", "private"])


@each_entry
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_autocast_takes_mixed_inputs(make, device, attend, dtype):
    def mixed(q, k, v, bias):
        with torch.autocast(device, dtype):
            return attend(q.float(), k.float(), v, bias.float())

    check(*make.qkv(2, 2, 40, 45, 16, dtype), make.randn(2, 40, 45, dtype=dtype), grads="qkvm", run=mixed)


def offloaded(function, *tensors):
    with torch.autograd.graph.save_on_cpu():
        return function(*tensors)


@each_entry
@pytest.mark.parametrize(
    "wrap",
    [functools.partial(checkpoint, use_reentrant=False), functools.partial(checkpoint, use_reentrant=True), offloaded],
    ids=["checkpoint", "reentrant", "save_on_cpu"],
)
def test_saving_memory_keeps_the_gradients_of_dropout_and_a_padded_bias(make, device, attend, wrap):
    tensors = *make.qkv(2, 2, 30, 35, 8, FP32), torch.randn(2, 30, 35, device=device)

    def gradients(run):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        torch.manual_seed(3)
        run(functools.partial(attend, dropout_p=0.3), *leaves).square().sum().backward()
        return [leaf.grad for leaf in leaves]

    for got, want in zip(gradients(wrap), gradients(lambda function, *leaves: function(*leaves)), strict=True):
        assert_close(got, want.double())


def test_a_selective_checkpoint_policy_recognises_our_call(make):
    def keep_attention(_, op, *args, **kwargs):
        is_attention = op is torch.ops.aten._scaled_dot_product_efficient_attention.default
        return CheckpointPolicy.MUST_SAVE if is_attention else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, keep_attention)
    run = functools.partial(checkpoint, sdpa, use_reentrant=False, context_fn=contexts)
    before = _ops.launches()
    check(*make.qkv(2, 2, 30, 35, 8), make.coin(30, 35), run=run)
    assert _ops.launches() == (before[0] + 1, before[1] + 1)


def test_inference_mode(make):
    check(*make.qkv(2, 4, 30, 35, 8), make.randn(30, 35).contiguous(), grads="", run=torch.inference_mode()(sdpa))


def test_transformer_encoder_layer(device):
    layer = torch.nn.TransformerEncoderLayer(32, 4, 32, dropout=0.0, batch_first=True, device=device)
    tokens = torch.randn(2, 13, 32, device=device)
    padding = torch.arange(13, device=device) >= torch.tensor([[13], [6]], device=device)
    with our_kernels():
        got = layer(tokens, src_key_padding_mask=padding)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_close(got, layer.double()(tokens.double(), src_key_padding_mask=padding))


@pytest.mark.gpu
def test_strided_nested_tensors(make):
    samples = [[make.randn(length, 4, 16, dtype=FP16) for length in (5, 70, 33)] for _ in range(3)]
    with our_kernels():
        outs = sdpa(*(torch.nested.nested_tensor(pieces).transpose(1, 2) for pieces in samples)).unbind()
    for out, *tensors in zip(outs, *samples, strict=True):
        assert_close(out, textbook(*(tensor.transpose(0, 1).double() for tensor in tensors)))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bool", "unaligned bias"])
def test_a_replayed_graph_sees_new_inputs(make, kind):
    q, k, v = make.qkv(2, 2, 200, 203, 64)
    mask = make.coin(200, 203).tril() if kind == "bool" else make.randn(200, 203).contiguous()
    graph, out = captured(lambda: sdpa(q, k, v, mask))
    q.normal_()
    mask.copy_(mask.flip(0))
    graph.replay()
    assert_close(out, textbook(q.double(), k.double(), v.double(), mask))


def training_step(q, k, v):
    """The output is linear in V, so <dV, V> is the loss only if both passes dropped the same scores."""
    v = v.detach().requires_grad_()
    total = sdpa(q, k, v, dropout_p=0.5).sum()
    return (torch.autograd.grad(total, v)[0] * v.detach()).sum(), total.detach()


@pytest.mark.gpu
def test_each_replay_draws_the_dropout_that_an_eager_step_would(make):
    step = functools.partial(training_step, *(tensor.abs() for tensor in make.qkv(2, 2, 64, 72, 16, FP32)))
    graph, (slope, total) = captured(step)
    torch.manual_seed(1)
    eager = [step()[1].item() for _ in range(3)]
    torch.manual_seed(1)
    for want in eager:
        graph.replay()
        assert total.item() == want
        assert_close(slope, total.double())
    assert len(set(eager)) == 3


@pytest.mark.gpu
def test_our_captured_backward_op_gives_nan_for_the_dropout_of_pytorchs_forward_op(make):
    """Called by hand, it has no node to say whose forward pass it follows, and the host cannot read the offset."""

    def step():
        sdpa_memeff.disable()
        out, *saved = torch.ops.aten._scaled_dot_product_efficient_attention(*tensors, None, True, 0.5)
        sdpa_memeff.enable()
        backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward
        return backward(out, *tensors, None, out, *saved, 0.5, [True, True, True, False])[2]

    tensors = make.qkv(2, 2, 64, 64, 16, FP32)
    graph, grad_value = captured(step)
    graph.replay()
    assert grad_value.sum().isnan()
