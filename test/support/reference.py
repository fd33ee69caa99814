"""Attention as the textbook has it."""

import torch
import torch.nn.functional as F


def band(queries, keys, device, *, before=None, after=None, bottom_right=False):
    """[queries, keys]: True from `before` keys ahead of the diagonal to `after` keys behind it."""
    diagonal = keys - queries if bottom_right else 0
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device)
    visible = visible if after is None else visible.tril(diagonal + after)
    return visible if before is None else visible.triu(diagonal - before)


def within(ranges, keys):
    """The bool mask that [..., queries, 2] ranges of keys stand for."""
    columns = torch.arange(keys, device=ranges.device)
    return (ranges[..., :1] <= columns) & (columns < ranges[..., 1:])


def dropout_factors(shape, p, device, seed):
    """[batch, heads, queries, keys]: 0 or 1 / (1 - p), as the first call after torch.manual_seed(seed) draws them."""
    torch.manual_seed(seed)
    token = torch.zeros(1, 1, 1, 8, device=device)
    state = torch.ops.aten._scaled_dot_product_efficient_attention(token, token, token, None, True, p)[2:]
    uniforms = torch.empty(shape, device=device)
    torch.ops.aten._fill_mem_eff_dropout_mask_(uniforms, p, *map(int, state))
    threshold = round(p * 2**16) / 2**16  # The stream has 16 bits for each score.
    return (uniforms > threshold).double() / (1 - p)


def _softmax(scores):
    sees_no_key = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(sees_no_key, 0).softmax(-1).masked_fill(sees_no_key, 0)


def _dropped(weights, keep):
    return weights if keep is None else weights * keep


class _RoundedAverage(torch.autograd.Function):
    """softmax(scores) * keep @ v in fp32, rounded to `dtype` wherever a tensor-core kernel has to round."""

    @staticmethod
    def forward(ctx, scores, v, keep, dtype):
        weights = _softmax(scores)
        out = (_dropped(weights, keep).to(dtype).float() @ v).to(dtype)
        ctx.save_for_backward(weights, v, keep, out)
        return out

    @staticmethod
    def backward(ctx, grad):
        weights, v, keep, out = ctx.saved_tensors
        grad = grad.float()
        grad_scores = weights * (_dropped(grad @ v.mT, keep) - (grad * out).sum(-1, keepdim=True))
        return grad_scores.to(out.dtype).float(), _dropped(weights, keep).to(out.dtype).float().mT @ grad, None, None


def textbook(
    q,
    k,
    v,
    attn_mask=None,
    is_causal=False,
    scale=None,
    enable_gqa=False,
    *,
    visible=None,
    keep=None,
    with_lse=False,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
):
    """The reference when given float64. In a narrower type, a model of the error that a fused kernel cannot avoid.

    `visible` is a second mask and `keep` multiplies the weights. A row that sees no key gives zeros, and an lse of 0.
    """
    dtype = q.dtype
    q, k, v = (t if dtype == torch.float64 else t.float() for t in (q, k, v))
    key_heads = k.size(-3) if enable_gqa else None

    def grouped(t):  # The heads that share a head of K and V as one long sequence, which saves repeating K and V.
        return t.unflatten(-3, (key_heads, -1)).flatten(-3, -2) if enable_gqa else t

    def ungrouped(t):
        return t.unflatten(-2, (-1, q.size(-2))).flatten(-4, -3) if enable_gqa else t

    scores = ungrouped(grouped(q) @ k.mT) * (q.size(-1) ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        queries, keys = (torch.arange(-length, 0, device=q.device) for length in scores.shape[-2:])
        scores = scores - alibi_slopes.to(q.dtype)[..., None, None] * (queries[:, None] - keys).abs()
    causal = band(q.size(-2), k.size(-2), q.device, after=0) if is_causal else None
    for mask in (attn_mask, visible, causal):
        if mask is not None:
            scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    keep = None if keep is None else grouped(keep.to(scores.dtype).expand_as(scores))
    if sinks is not None:  # One more key, whose value is zero.
        scores = torch.cat([scores, sinks.to(q.dtype)[..., None, None].expand(*scores.shape[:-1], 1)], -1)
        v, keep = F.pad(v, (0, 0, 0, 1)), None if keep is None else F.pad(keep, (0, 1))
    if dtype == torch.float64:
        out = ungrouped(_dropped(_softmax(grouped(scores)), keep) @ v)
    else:
        out = ungrouped(_RoundedAverage.apply(grouped(scores), v, keep, dtype))
    if not with_lse:
        return out
    sees_no_key = scores.isneginf().all(-1)
    return out, scores.masked_fill(sees_no_key[..., None], 0).logsumexp(-1).masked_fill(sees_no_key, 0)
