"""A bool mask belongs to the caller: the backward pass reads a copy, which in eager mode is packed to bits."""

import functools

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import sdpa_memeff
from sdpa_memeff import _ops, masks
from support import FP32, assert_close, our_kernels, sdpa, textbook

pytestmark = pytest.mark.one_family


@pytest.fixture(autouse=True)
def enabled():
    """Under default flags, where narrow values make a call ours on the CPU."""
    with sdpa_memeff.enabled():
        yield


def attention(q, k, v, mask):
    return sdpa_memeff.attention(q, k, v, mask=mask)


def efficient_op(q, k, v, mask):
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, mask, True)[0]


def exact(q, k, v, mask):
    return textbook(q.double(), k.double(), v.double(), mask)


each_way_in = pytest.mark.parametrize("attend", [sdpa, attention], ids=["sdpa", "attention"])


def leaves(make, keys=40):
    return [t.contiguous().requires_grad_() for t in make.qkv(2, 3, 30, keys, 16, FP32, value_dim=8)]


def assert_gradients(out, tensors, mask):
    grad = torch.randn_like(out)
    want = torch.autograd.grad(exact(*tensors, mask), tensors, grad.double())
    for pair in zip(torch.autograd.grad(out, tensors, grad), want, strict=True):
        assert_close(*pair)


def saved_by(step):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        step()
    return [t for t in saved if t.dtype in (torch.bool, _ops.BITS)]


MASKS = {  # With the bytes that are saved, for 300 keys.
    "shared": (lambda coin: coin(30, 300), 30 * 48),
    "full": (lambda coin: coin(2, 3, 30, 300), 2 * 3 * 30 * 48),
    "padding": (lambda coin: coin(2, 1, 1, 300), 2 * 48),
    "keys only": (lambda coin: coin(300), 48),
    "expanded": (lambda coin: coin(2, 1, 30, 300).expand(2, 3, 30, 300), 2 * 30 * 48),
    "heads innermost": (lambda coin: coin(30, 301, 3)[:, 1:].permute(2, 0, 1), 3 * 30 * 48),
    "queries only": (lambda coin: coin(30, 1), 30),
    "expanded along the keys": (lambda coin: coin(30, 1).expand(30, 300), 30),
    "scalar": (lambda coin: coin(p=1), 1),
}


@pytest.mark.parametrize("attend", [sdpa, attention, efficient_op], ids=["sdpa", "attention", "efficient_op"])
@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_is_saved_small_and_may_be_refilled(make, attend, kind):
    build, size = MASKS[kind]
    tensors, mask = leaves(make, keys=300), build(make.coin)
    (saved,) = saved_by(lambda: attend(*tensors, mask))
    assert saved.untyped_storage().nbytes() == size

    before, out = mask.clone(), attend(*tensors, mask)
    mask.untyped_storage().fill_(0)
    assert_gradients(out, tensors, before)


@pytest.mark.parametrize("keys", [1, 31, 32, 33, 128, 129, 700])
def test_bits_are_in_the_order_of_the_keys_and_padded_with_zeros(make, keys):
    mask = make.coin(2, 3, 70, keys + 1)[..., 1:]
    padded = torch.nn.functional.pad(mask, (0, -keys % 128)).unflatten(-1, (-1, 32))
    words = (padded.long() << torch.arange(32, device=make.device)).sum(-1)
    assert torch.equal(_ops.ops.pack_mask(mask).view(torch.int32), words.int())


@each_way_in
def test_inference_reads_the_mask_in_place(efficient, attend):
    q, mask = torch.ones(2, 3, 30, 16), torch.ones(30, 30, dtype=torch.bool)
    for tensor, grad_mode in ((q, True), (q.clone().requires_grad_(), False)):
        with torch.set_grad_enabled(grad_mode), FlopCounterMode(display=False), torch.profiler.profile() as recording:
            attend(tensor, q, q[..., :8], mask)
        assert not {"sdpa_memeff::pack_mask", "aten::clone"} & {event.name for event in recording.events()}


@each_way_in
def test_masks_from_inference_mode_train(make, attend):
    with torch.inference_mode():
        mask, blocks = make.coin(30, 40), masks.block_diagonal([10, 20], [25, 15], device=make.device)
    tensors = leaves(make)
    assert_gradients(attend(*tensors, mask), tensors, mask.clone())
    alone = [t[:1] for t in tensors]
    assert_gradients(attend(*alone, blocks), alone, blocks.materialize(30, 40, make.device))


def test_a_mask_of_the_wrong_shape_is_refused_in_training_too(make):
    for mask in (make.coin(30, 39), make.coin(29, 40), make.coin(30, 40).expand(5, 30, 40)):
        with pytest.raises(RuntimeError, match=rf"\[2, 3, 30, 40\], but its shape is \[.*{mask.size(-1)}\]"):
            attention(*leaves(make), mask)


def counted(attend):
    def run(*tensors):
        with FlopCounterMode(display=False):
            return attend(*tensors)

    return run


def mapped(attend):
    return lambda q, k, v, mask: torch.vmap(attend)(q[:, None], k[:, None], v[:, None], mask[:, None])[:, 0]


def compiled(attend):
    torch._dynamo.reset()
    return torch.compile(lambda *tensors: attend(*tensors), fullgraph=True)


@each_way_in
@pytest.mark.parametrize("watched", [counted, mapped, compiled])
def test_a_mask_may_be_refilled_whoever_is_watching(make, attend, watched):
    tensors, mask = leaves(make), make.coin(2, 1, 30, 40)
    before = mask.clone()
    with our_kernels():
        out = watched(attend)(*tensors, mask)
    mask.fill_(True)
    assert_gradients(out, tensors, before)


@each_way_in
def test_a_mask_may_be_refilled_before_a_pullback(make, attend):
    (q, k, v), mask = (t.detach() for t in leaves(make)), make.coin(30, 40)
    out, pull_back = torch.func.vjp(lambda v: attend(q, k, v, mask), v)
    want = torch.func.vjp(lambda v: exact(q, k, v, mask.clone()), v)[1](out.double())
    mask.fill_(True)
    assert_close(pull_back(out)[0], want[0])


@pytest.mark.parametrize("shape", [(30, 40), (3, 1, 40), (30, 1), (40,), ()], ids=str)
@pytest.mark.parametrize("way", ["autograd", "vjp"])
def test_so_may_an_additive_one_where_pytorch_would_use_math(make, shape, way):
    """No fused backend takes five dimensions."""
    (q, k, v), mask = (t.detach()[None] for t in leaves(make)), torch.randn(shape, device=make.device)
    want = torch.func.vjp(lambda q: exact(q, k, v, mask.clone()), q)[1]
    with our_kernels():
        if way == "vjp":
            out, pull_back = torch.func.vjp(lambda q: sdpa(q, k, v, mask.expand(3, 30, 40) if shape else mask), q)
        else:
            out = sdpa(q.requires_grad_(), k, v, mask)
            pull_back = functools.partial(torch.autograd.grad, out, q)
    mask.data.fill_(-torch.inf)
    assert_close(pull_back(out.detach())[0], want(out.detach().double())[0].double())


@each_way_in
@pytest.mark.parametrize("kind", ["expanded", "keys only"])
def test_second_derivatives_and_a_mapped_backward_pass_read_the_bits(make, attend, kind):
    tensors, mask = leaves(make, keys=300), MASKS[kind][0](make.coin)
    grads = torch.randn(2, 2, 3, 30, 8, device=make.device)

    def derivatives(out):
        pull_back = functools.partial(torch.autograd.grad, out, tensors, create_graph=True)
        first = torch.vmap(pull_back)(grads.to(out.dtype))
        return *first, *torch.autograd.grad(sum(gradient.square().sum() for gradient in first), tensors)

    for pair in zip(derivatives(attend(*tensors, mask)), derivatives(exact(*tensors, mask)), strict=True):
        assert_close(*pair)


@each_way_in
def test_a_saved_tensor_hook_may_move_the_bits(make, attend):
    def misaligned(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    tensors, mask = leaves(make), make.coin(30, 40)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.cpu(), lambda t: misaligned(t.to(make.device))):
        out = attend(*tensors, mask)
    assert_gradients(out, tensors, mask)


@each_way_in
@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE], ids=str)
def test_selective_checkpointing(make, attend, policy):
    tensors, mask = leaves(make), make.coin(30, 40)
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    assert_gradients(checkpoint(attend, *tensors, mask, use_reentrant=False, context_fn=contexts), tensors, mask)


@pytest.mark.parametrize("additive", [False, True])
def test_a_mode_may_watch_only_the_first_pass_of_a_checkpoint(make, additive):
    tensors, mask = leaves(make), make.randn(30, 40, dtype=FP32) if additive else make.coin(30, 40)
    with FlopCounterMode(display=False):
        out = checkpoint(sdpa, *tensors, mask, use_reentrant=False)
    assert_gradients(out, tensors, mask)


@each_way_in
def test_compiled_autograd_reads_the_bits(make, attend):
    tensors, mask = leaves(make), make.coin(30, 40)
    out = attend(*tensors, mask)
    want = torch.autograd.grad(exact(*tensors, mask).sum(), tensors)
    torch._dynamo.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        out.sum().backward()
    for tensor, gradient in zip(tensors, want, strict=True):
        assert_close(tensor.grad, gradient)
