"""sdpa_memeff.attention: a mask beside a bias, and a logsumexp that gradients flow through."""

import functools
import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention.bias import causal_upper_left
from torch.utils._pytree import tree_map_only

from sdpa_memeff import _ops, attention, explain, masks
from sdpa_memeff._torch.single_level import Derivatives
from support import BF16, FP32, assert_close, band, check, textbook

pytestmark = pytest.mark.filterwarnings("ignore:.*align")


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("batch", [(), (2,)], ids=["4d", "5d"])
def test_triangle_attention_keeps_mask_and_bias_apart(make, dtype, batch):
    residues, heads = 40, 2
    q, k, v = (make.randn(*batch, residues, heads, residues, 32, dtype=dtype) for _ in "qkv")
    mask = make.coin(*batch, residues, 1, 1, residues)
    bias = make.randn(*batch, 1, heads, residues, residues, dtype=dtype)
    saved = []

    def run(q, k, v, bias):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
            return attention(q, k, v, mask=mask, bias=bias)

    check(q, k, v, bias, grads="qkvm", run=run, reference=lambda *inputs: textbook(*inputs, visible=mask))
    assert (residues, heads, residues, residues) not in saved


@pytest.mark.one_family
@pytest.mark.parametrize("mask_rows", [1, 9], ids=["padding", "square"])
def test_five_dimensions_take_one_launch_unless_that_would_write_out_a_square(make, mask_rows):
    q, k, v = (make.randn(2, 3, heads, 9, 8, dtype=FP32) for heads in (4, 2, 2))
    patterns = list(itertools.product((1, 2), (1, 3), (1, 4)))
    launches = {}
    for mask_axes, bias_axes in itertools.product(patterns, patterns):
        mask, bias = make.coin(*mask_axes, mask_rows, 9), make.randn(*bias_axes, 9, 9, dtype=FP32)
        mask[..., 0], squares = True, []

        def keep(tensor, squares=squares):
            squares += [tensor.shape[:2].numel()] * (tensor.dim() == 4 and tensor.shape[2:] in ((9, 9), (9, 4)))
            return tensor

        def run(q, k, v, bias, mask=mask, keep=keep):
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                return attention(q, k, v, mask=mask, bias=bias, return_logsumexp=True)

        before = _ops.launches()[0]
        reference = functools.partial(textbook, visible=mask, enable_gqa=True, with_lse=True)
        out = check(q, k, v, bias, grads="qkvm", run=run, reference=reference)["out"]
        launches[mask_axes, bias_axes] = _ops.launches()[0] - before
        assert out.is_contiguous() and max(squares) <= max(bias.numel(), mask.numel() * (mask_rows > 1)) // 81
    assert set(launches.values()) == ({1} if mask_rows == 1 else {1, 2})
    assert all(launches[axes, axes] == launches[axes, (1, 1, 1)] == launches[(1, 1, 1), axes] == 1 for axes in patterns)


@pytest.mark.one_family
@pytest.mark.parametrize("leading", [(4,), (2, 4), (2, 3, 4)], ids=str)
def test_the_heads_lie_inside_the_rows_at_any_rank(make, leading):
    q = make.randn(*leading, 9, 8)
    for mask in (None, masks.block_diagonal([4, 5])):
        assert attention(q, q, q, mask=mask).transpose(-2, -3).is_contiguous()


@pytest.mark.one_family
@pytest.mark.parametrize("leading", [(), (1, 1, 1), (2, 1, 2)])
def test_a_bias_of_any_rank_reaches_the_kernels_aligned(make, leading):
    q = make.randn(2, 3, 2, 21, 8)
    bias = make.randn(*leading, 21, 21).contiguous().requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        attention(q, q, q, bias=bias)
    assert {t.stride(-2) for t in saved if t.shape[-2:] == (21, 21)} == {24}
    functional = torch.func.functionalize(lambda bias: attention(q, q, q, bias=bias))
    assert_close(functional(bias.detach()), textbook(q.double(), q.double(), q.double(), bias.detach().double()))


def test_a_bias_goes_with_causal_and_with_a_window(make):
    inputs = *make.qkv(2, 4, 150, 150, 32, FP32, key_heads=2), make.randn(4, 1, 150, dtype=FP32)
    for options, before in (({"is_causal": True}, None), ({"mask": masks.sliding_window(20)}, 20)):
        visible = band(150, 150, make.device, before=before, after=0)
        check(
            *inputs,
            grads="qkvm",
            run=lambda q, k, v, bias, options=options: attention(q, k, v, bias=bias, **options),
            reference=lambda *inputs, visible=visible: textbook(*inputs, enable_gqa=True, visible=visible),
        )


@pytest.mark.parametrize("kind", ["tensor", "band", "blocks"])
def test_logsumexp_is_differentiable_and_minus_infinity_where_no_key_is_seen(make, kind):
    mask = {
        "tensor": make.coin(2, 1, 90, 70) & make.coin(90, 1),
        "band": masks.causal(bottom_right=True),
        "blocks": masks.block_diagonal([50, 5, 35], [30, 0, 40], causal=True),
    }[kind]
    dense = mask if kind == "tensor" else mask.materialize(90, 70, make.device)
    sees_no_key = ~dense.any(-1).expand(2, 3, 90)
    assert sees_no_key.any()

    def run(q, k, v, _):
        out, logsumexp = attention(q, k, v, mask=mask, return_logsumexp=True)
        assert torch.equal(logsumexp.isneginf(), sees_no_key)
        return out, logsumexp.masked_fill(sees_no_key, 0)

    check(*make.qkv(2, 3, 90, 70, 32, FP32), dense, run=run, reference=lambda *x: textbook(*x, with_lse=True))


@pytest.mark.parametrize("form", ["is_causal", "mask", "bias"])
def test_one_key_with_a_score_of_zero_is_not_mistaken_for_none(make, form):
    zeros, visible = torch.zeros(1, 1, 3, 8, device=make.device), band(3, 3, make.device, after=0)
    hiding = {"is_causal": True, "mask": visible, "bias": make.additive(visible, FP32)}[form]
    _, logsumexp = attention(zeros, zeros, zeros, **{form: hiding}, return_logsumexp=True)
    torch.testing.assert_close(logsumexp[0, 0].cpu(), torch.tensor([1.0, 2.0, 3.0]).log())


@pytest.mark.parametrize("form", ["mask", "bias"])
def test_a_row_that_sees_no_key_is_known_whatever_the_values_hold(make, form):
    q, k, v = make.qkv(1, 1, 3, 3, 8, FP32)
    visible, v[..., 2, :] = band(3, 3, make.device, after=0), torch.nan
    visible[0] = False
    hiding = visible if form == "mask" else make.additive(visible, FP32)
    _, logsumexp = attention(q, k, v, **{form: hiding}, return_logsumexp=True)
    assert logsumexp.isneginf().flatten().tolist() == [True, False, False]


def test_partial_results_merge_as_in_ring_attention(make):
    def ring(q, k, v, mask):
        shards = zip(k.chunk(3, -2), v.chunk(3, -2), mask.chunk(3, -1))
        outs, logsumexps = zip(*(attention(q, k, v, mask=m, return_logsumexp=True) for k, v, m in shards))
        return (torch.stack(logsumexps).softmax(0)[..., None] * torch.stack(outs)).sum(0)

    check(*make.qkv(2, 2, 192, 192, 32, FP32), band(192, 192, make.device, after=0), run=ring)


def test_attention_sinks_follow_from_the_logsumexp(make):
    def with_sinks(q, k, v, sinks):
        out, logsumexp = attention(q, k, v, return_logsumexp=True)
        return out * (logsumexp[..., None] - sinks).sigmoid()

    def reference(q, k, v, sinks):
        scores = torch.cat([q @ k.mT / 32**0.5, sinks.expand(*q.shape[:-1], 1)], -1)
        return scores.softmax(-1)[..., :-1] @ v

    sinks = 4 + make.randn(4, 1, 1, dtype=FP32)
    check(*make.qkv(2, 4, 70, 70, 32, FP32), sinks, grads="qkvm", run=with_sinks, reference=reference)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_cap_slopes_and_sinks_go_together(make, compiled):
    mask, options = make.coin(2, 1, 90, 130), {"softcap": 2.0, "alibi_slopes": make.slopes(2, 4)}

    def run(q, k, v, sinks):
        return attention(q, k, v, mask=mask, sinks=sinks, return_logsumexp=True, **options)

    check(
        *make.qkv(2, 4, 90, 130, 32, FP32, key_heads=2),
        make.sinks(4),
        grads="qkvm",
        run=torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run,
        reference=lambda q, k, v, sinks: textbook(
            q, k, v, mask, enable_gqa=True, sinks=sinks, with_lse=True, **options
        ),
    )


@pytest.mark.one_family
def test_compiles_whole_and_follows_autocast(make):
    mask = make.coin(2, 1, 1, 50)
    inputs = *make.qkv(2, 2, 50, 50, 16, FP32), make.randn(1, 2, 50, 50, dtype=FP32)

    def attend(q, k, v, bias):
        return attention(q, k, v, mask=mask, bias=bias, return_logsumexp=True)

    def reference(*inputs):
        return textbook(*inputs, visible=mask, with_lse=True)

    check(*inputs, grads="qkvm", run=torch.compile(attend, backend="aot_eager", fullgraph=True), reference=reference)
    with torch.autocast(make.device, BF16):
        out, logsumexp = attend(*inputs)
    assert (out.dtype, logsumexp.dtype) == (BF16, FP32)
    assert_close(out, reference(*(t.double() for t in inputs))[0])


@pytest.mark.one_family
def test_the_logsumexp_is_kept_only_for_those_who_read_it(make):
    q = make.randn(3, 1, 2, 40, 16, dtype=FP32)
    op = functools.partial(torch.ops.sdpa_memeff.attention.default, wants_logsumexp=False)
    assert op(q[0], q[0], q[0])[1].shape == (1, 2, 0)
    q.requires_grad_()
    assert op(q[0], q[0], q[0])[1].shape == (1, 2, 64)
    assert torch.vmap(op)(q, q, q)[1].shape == (3, 1, 2, 64)


@pytest.mark.one_family
def test_a_training_step_stays_out_of_python_below_the_op(make, monkeypatch):
    monkeypatch.setattr(Derivatives, "record", None)
    inputs = *make.qkv(2, 2, 50, 50, 16, FP32), make.randn(1, 2, 50, 56, dtype=FP32)[..., :50]
    check(*inputs, grads="qkvm", run=lambda q, k, v, bias: attention(q, k, v, bias=bias))


@pytest.mark.one_family
def test_compiled_autograd_follows_an_eager_forward_pass(make):
    def gradient(backward):
        torch.manual_seed(0)
        q, k, v = inputs = [t.detach().requires_grad_() for t in tensors]
        backward(attention(q, k, v, mask=masks.sliding_window(9), dropout_p=0.3, scale=0.2).square().sum())
        return [t.grad for t in inputs]

    tensors = make.qkv(2, 2, 50, 50, 16, FP32)
    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled = gradient(torch.compile(lambda loss: loss.backward(), backend="aot_eager"))
    torch.testing.assert_close(compiled, gradient(torch.Tensor.backward))


def test_autocast_sees_a_leaf_that_was_updated_in_place():
    q, v = torch.zeros(1, 1, 4, 8), torch.ones(1, 1, 4, 8, requires_grad=True)
    with torch.autocast("cpu", BF16):
        first = attention(q, q, v)
        v.detach().mul_(2)
        assert torch.equal(attention(q, q, v), 2 * first)


Q = torch.zeros(2, 4, 6, 8)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ((Q, Q[0], Q), {}, "same number of dimensions, at least 2, but have 4, 3 and 4"),
        ((Q, Q, Q), {"mask": torch.zeros(6, 6)}, "additive values go in bias"),
        ((Q, Q, Q), {"mask": "causal"}, "mask must be a bool tensor or a mask object, not str"),
        ((Q, Q, Q), {"bias": torch.zeros(6, 6).bool()}, "bias must be a floating-point tensor, not torch.bool"),
        ((Q[0], Q[0], Q[0]), {"bias": torch.zeros(1, 1, 6, 6)}, "bias has 4 dimensions"),
        ((Q, Q, Q), {"softcap": 0.0}, "softcap to be finite and positive"),
        ((Q, Q, Q), {"sinks": [0.0] * 4}, "sinks must be a tensor, not list"),
        ((Q, Q, Q), {"alibi_slopes": torch.zeros(3)}, "alibi_slopes to hold a floating-point number for each head"),
        ((Q[None], Q[None], Q[None]), {"bias": torch.zeros(3, 1, 1, 6, 8)}, "does not broadcast to a batch of 1"),
        ((Q, Q, Q), {"bias": torch.zeros(6, 8)}, "bias"),
        ((Q, Q, Q), {"dropout_p": 2.0}, "dropout_p between 0 and 1"),
        ((Q, Q, Q), {"mask": torch.zeros(3, 1, 6, 6).bool()}, "mask to broadcast to the scores' shape"),
        ((Q, Q, Q), {"bias": torch.zeros(6, 6).half()}, "bias to be float32 or of query's dtype"),
        ((Q, Q[..., :3], Q), {}, "key to have query's head dim"),
        ((Q, Q, Q[:, :, :5]), {}, "value to have key's length"),
        ((Q, Q[:, :3], Q[:, :3]), {}, "number of heads to divide query's"),
        ((Q, Q[:, :0], Q[:, :0]), {}, "number of heads to divide query's"),
        ((Q, Q, Q.half()), {}, "value to have query's dtype"),
        ((Q.double(),) * 3, {}, "query to be float32, float16 or bfloat16"),
    ],
)
@pytest.mark.parametrize("kind", ["real", "meta", "fake"])
def test_bad_input_names_its_cause(inputs, options, message, kind):
    mode = FakeTensorMode()
    convert = {"real": torch.clone, "meta": lambda tensor: tensor.to("meta"), "fake": mode.from_tensor}[kind]
    inputs, options = tree_map_only(torch.Tensor, convert, (inputs, options))
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        attention(*inputs, **options)


@pytest.mark.parametrize("name", ["query", "key", "value", "mask", "bias"])
def test_a_meta_tensor_beside_real_ones_is_refused(name):
    tensors = {"query": Q, "key": Q, "value": Q, "mask": torch.ones(6, 6).bool(), "bias": torch.zeros(6, 6)}
    assert attention(**{name: tensor.to("meta") for name, tensor in tensors.items()}).shape == Q.shape
    with pytest.raises(RuntimeError, match="on query's device"):
        attention(**tensors | {name: tensors[name].to("meta")})


@pytest.mark.parametrize("name", ["scale", "dropout_p", "softcap"])
def test_a_number_that_needs_a_derivative_is_refused(name):
    def attend(number):
        return attention(Q, Q, Q + 1, **{name: number}).sum()

    number = torch.full((), 0.0 if name == "dropout_p" else 1.0, requires_grad=True)
    for differentiate in (attend, torch.func.grad(attend), torch.func.jacfwd(attend)):
        with pytest.raises(TypeError, match=f"{name} must be a number"):
            differentiate(number if differentiate is attend else number.detach())
    with torch.no_grad():
        assert attend(number) == Q.numel()


def test_pytorchs_mask_object_is_not_read_as_a_tensor():
    with pytest.raises(TypeError, match="masks.causal"):
        attention(Q, Q, Q, bias=causal_upper_left(6, 6))
    with pytest.raises(TypeError, match="masks.causal"):
        explain(Q, Q, Q, causal_upper_left(6, 6))


@pytest.mark.parametrize("length", [50, 64])
@pytest.mark.parametrize("packed", [False, True])
def test_the_logsumexp_is_contiguous_and_the_callers_to_change(make, length, packed):
    q, k, v = (t.requires_grad_() for t in make.qkv(2, 4, length, length, 16, torch.float32))
    mask = masks.block_diagonal([20, length - 20]) if packed else None
    out, logsumexp = attention(q, k, v, mask=mask, return_logsumexp=True)
    assert logsumexp.is_contiguous()
    logsumexp -= 1
    (expected,) = torch.autograd.grad(attention(q, k, v, mask=mask).sum(), v)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), v)[0], expected)
