"""Forward mode, torch.func and higher derivatives, and the calls that PyTorch's own formulas fail on.

The backward op is the gradient of <grad_out, out> + <grad_logsumexp, logsumexp>. Its Jacobian is therefore a Hessian,
and symmetric, so that the two tangents of `_tangents` give every second derivative.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa_memeff._ops import Call, define, ops
from sdpa_memeff._single_level import Derivatives
from sdpa_memeff._tangents import gradient_tangents, result_tangents

aten = torch.ops.aten

_DIFFERENTIABLE = [Call._fields.index(name) for name in ("query", "key", "value", "bias")]
_CALL_START = 7  # The backward op's own arguments: grad_out, grad_logsumexp, out, logsumexp, seed, offset, needed.


def _pick(for_each_argument: Sequence[Any]) -> list[Any]:
    """The entries for Q, K, V and the bias."""
    return [for_each_argument[place] for place in _DIFFERENTIABLE]


def _spread(four: Sequence[Tensor | None]) -> list[Tensor | None]:
    by_place = dict(zip(_DIFFERENTIABLE, four))
    return [by_place.get(place) for place in range(len(Call._fields))]


def _backward_op(grad_out: Tensor | None, grad_logsumexp: Tensor | None, out: Tensor, *rest: Any) -> Any:
    return ops.attention_backward(torch.zeros_like(out) if grad_out is None else grad_out, grad_logsumexp, out, *rest)


class Attention(Derivatives):
    @staticmethod
    def gradients(
        arguments: Sequence[Any], results: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]
    ) -> Any:
        return _spread(_backward_op(grads[0], grads[1], *results, _pick(needed), *arguments))

    @staticmethod
    def tangents(arguments: Sequence[Any], results: Sequence[Any], tangents: Sequence[Any]) -> Any:
        _, logsumexp, seed, offset = results
        return *result_tangents(Call(*arguments), _pick(tangents), seed, offset, logsumexp.size(2)), None, None


class AttentionBackward(Derivatives):
    """`out` and `logsumexp` only save the kernel work: the derivatives through them are part of the call's."""

    @staticmethod
    def gradients(
        arguments: Sequence[Any], results: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]
    ) -> Any:
        grad_out, grad_logsumexp, _, logsumexp, seed, offset, _ = arguments[:_CALL_START]
        call = Call(*arguments[_CALL_START:])
        own: list[Tensor | None] = [None] * _CALL_START
        if needed[0] or needed[1]:
            length = (logsumexp if grad_logsumexp is None else grad_logsumexp).size(2)
            pair = result_tangents(call, grads, seed, offset, length)
            own[:2] = (gradient if wanted else None for gradient, wanted in zip(pair, needed))
        four: Sequence[Tensor | None] = [None] * 4
        if any(needed[_CALL_START:]):
            four = gradient_tangents(call, grads, seed, offset, grad_out, grad_logsumexp)
        return *own, *_spread(four)

    @staticmethod
    def tangents(arguments: Sequence[Any], results: Sequence[Any], tangents: Sequence[Any]) -> Any:
        grad_out, grad_logsumexp, _, _, seed, offset, _ = arguments[:_CALL_START]
        call, direction = Call(*arguments[_CALL_START:]), _pick(tangents[_CALL_START:])
        totals = gradient_tangents(call, direction, seed, offset, grad_out, grad_logsumexp)
        if tangents[0] is not None or tangents[1] is not None:  # The op is linear in these two.
            linear = _backward_op(tangents[0], tangents[1], *arguments[2:])
            totals = [total if part is None else total + part for total, part in zip(totals, linear)]
        return [None if result is None else total for result, total in zip(results, totals)]


def _attention(*arguments: Any) -> Any:
    call = Call(*arguments)
    return Attention.record(lambda: ops.attention.default(*call), call)


def _attention_backward(*arguments: Any) -> Any:
    arguments = (*arguments[:_CALL_START], *Call(*arguments[_CALL_START:]))
    return AttentionBackward.record(lambda: ops.attention_backward.default(*arguments), arguments)


# --- PyTorch's ops, in terms of the private ones. aten_ext/ops/derivatives.cpp decides which calls come here.


def _forward_results(call: Call, keep_logsumexp: bool) -> tuple[Tensor, ...]:
    """PyTorch's ops have no gradient through the logsumexp, give it 0 for a row that sees no key, and return a 0-dim
    seed and offset even without dropout."""
    out, logsumexp, *random = _attention(*call)
    random = [state if call.dropout_p else state.new_zeros(()) for state in random]
    logsumexp = logsumexp.detach()[..., : None if keep_logsumexp else 0]
    return out, logsumexp.masked_fill(logsumexp.isneginf(), 0), *random


def _top_level(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    keep_logsumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    after = 0 if is_causal else None
    call = Call.of_efficient_op(query, key, value, mask, after=after, dropout_p=dropout_p, scale=scale)
    return _forward_results(call, keep_logsumexp)


def _top_level_backward(*arguments: Any, scale: float | None = None) -> Any:
    """Runs PyTorch's op itself, which DTensor can shard and which knows whose forward pass it follows."""
    grad_out, query, key, value, mask, out, logsumexp, seed, offset, dropout_p, needed, *is_causal = arguments
    after = 0 if any(is_causal) else None
    call = Call.of_efficient_op(query, key, value, mask, after=after, dropout_p=dropout_p, scale=scale)
    return AttentionBackward.record(
        lambda: aten._scaled_dot_product_efficient_attention_backward.default(*arguments, scale=scale),
        (grad_out, None, out, logsumexp, seed, offset, needed, *call),
    )


def _low_level_call(tensors: Sequence[Any], mask_type: int, window_size: int | None, **options: Any) -> Call:
    query, key, value, mask, query_starts, key_starts, max_queries, max_keys = tensors
    if mask_type not in (0, 1, 2) or (window_size or 0) < 0 or (window_size and not mask_type):
        raise RuntimeError(
            "sdpa_memeff: expected custom_mask_type to be 0, 1 or 2, and window_size to be positive and only beside a "
            f"causal type, but they are {mask_type} and {window_size}"
        )
    return Call.of_efficient_op(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        mask,
        query_starts=query_starts,
        key_starts=key_starts,
        max_queries=max_queries,
        max_keys=max_keys,
        before=window_size - 1 if window_size else None,
        after=0 if mask_type else None,
        bottom_right=mask_type == 2,
        unverified=True,
        **options,
    )


def _low_level(
    *arguments: Any, scale: float | None = None, seqlen_k: Tensor | None = None, window_size: int | None = None
) -> tuple[Any, ...]:
    dropout_p, mask_type, *keep_logsumexp = arguments[8:]
    call = _low_level_call(arguments[:8], mask_type, window_size, key_counts=seqlen_k, dropout_p=dropout_p, scale=scale)
    out, *rest = _forward_results(call, any(keep_logsumexp))
    return out.transpose(1, 2), *rest, *call.scores_shape[2:]


def _low_level_backward(*arguments: Any, **options: Any) -> tuple[Any, ...]:
    grad_out, *tensors, out = arguments[:6]
    logsumexp, dropout_p, seed, offset, mask_type, bias_requires_grad = arguments[10:]
    window_size, scale = options.get("window_size"), options.get("scale")
    call = _low_level_call((*tensors, *arguments[6:10]), mask_type, window_size, dropout_p=dropout_p, scale=scale)

    def swap_layout(gradients: Sequence[Any]) -> tuple[Any, ...]:
        return *(gradient.transpose(1, 2) for gradient in gradients[:3]), gradients[3]

    own = (
        grad_out.transpose(1, 2),
        None,
        out.transpose(1, 2),
        logsumexp,
        seed,
        offset,
        [True] * 3 + [bias_requires_grad],
    )
    run = aten._efficient_attention_backward.default
    return swap_layout(AttentionBackward.record(lambda: swap_layout(run(*arguments, **options)), (*own, *call)))


def register(library: torch.library.Library) -> None:
    for op, derive in (
        (ops.attention, _attention),
        (ops.attention_backward, _attention_backward),
        (aten._scaled_dot_product_efficient_attention, _top_level),
        (aten._scaled_dot_product_efficient_attention_backward, _top_level_backward),
        (aten._efficient_attention_forward, _low_level),
        (aten._efficient_attention_backward, _low_level_backward),
    ):
        define(library, "derive_" + str(op.default._schema).partition("::")[2].lstrip("_"), derive)
