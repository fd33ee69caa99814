"""Directional derivatives of attention and of its gradients, composed from PyTorch's ops a chunk of queries at a time.

Forward mode and second derivatives need these; values and first gradients never do. Each chunk is an op that keeps only
its inputs for a further derivative, so that memory stays a fraction of the score matrix's at any order.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa_memeff._ops import Call, ops
from sdpa_memeff._torch.dense import Dense, dense_parts
from sdpa_memeff._torch.single_level import Derivatives

_KNOWN_ARGUMENTS = (
    *("query", "key", "value", "mask", "bias", "before", "after", "bottom_right", "dropout_p", "scale"),
    *("query_starts", "key_starts", "key_counts", "max_queries", "max_keys", "unverified", "packed_logsumexp"),
    *("key_ranges", "softcap", "alibi_slopes", "sinks", "deterministic"),
)

# A chunk holds a dozen temporaries, so it takes a small share of the scores, within these bounds on their number.
_CHUNKS = 32
_FEWEST_SCORES, _MOST_SCORES = 2**16, 2**24

# Some rows of a call, in float32 and with one K/V head for each query head. `d_` marks the direction. With grad_out and
# grad_logsumexp, the gradients are differentiated instead of the results. A row sees keys first_key to end_key - 1.
_CHUNK_SCHEMA = (
    "chunk_tangents(Tensor query, Tensor key, Tensor value, Tensor bias, Tensor d_query, Tensor d_key, Tensor d_value, "
    "Tensor d_bias, Tensor? grad_out, Tensor? grad_logsumexp, Tensor mask, Tensor first_key, Tensor end_key, "
    "Tensor seed, Tensor offset, SymInt first_query, float dropout_p, float scale, float? softcap=None, "
    "Tensor? slopes=None, Tensor? diagonal=None, Tensor? sinks=None, Tensor? d_sinks=None) -> Tensor[]"
)


def _capped(c: Call) -> tuple[Tensor, Any, Any]:
    """The scaled products under their cap, and the cap's first two derivatives there."""
    products = c.scale * c.query @ c.key.mT
    if c.softcap is None:
        return products, 1, 0
    squashed = torch.tanh(products / c.softcap)
    derivative = 1 - squashed.square()
    return c.softcap * squashed, derivative, -2 / c.softcap * squashed * derivative


def _probabilities(c: Call, capped: Tensor) -> tuple[Tensor, Tensor]:
    """Of the keys, and of the sink."""
    keys = torch.arange(c.key.size(2), device=c.key.device)
    scores = capped + c.bias
    if c.slopes is not None:
        scores = scores - c.slopes * (c.diagonal - keys).abs()
    scores = torch.where(c.mask & (c.first_key <= keys) & (keys < c.end_key), scores, -torch.inf)
    sinks = scores.new_full((), -torch.inf) if c.sinks is None else c.sinks
    scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
    sees_nothing = scores.isneginf().all(-1, keepdim=True)
    p = torch.where(sees_nothing, 0, torch.where(sees_nothing, 0, scores).softmax(-1))
    return p[..., :-1], p[..., -1:]


def _dropout_factors(c: Call, shape: Sequence[int]) -> Tensor | float:
    if c.dropout_p in (0, 1):
        return 1 - c.dropout_p
    return (ops.dropout_uniforms(c.query.detach(), c.seed, c.offset, shape, c.first_query) > c.dropout_p) / (
        1 - c.dropout_p
    )


def _product_rule(c: Call) -> list[Tensor]:
    """The tangents of (out, logsumexp), or of the gradients of (Q, K, V, bias, and the sinks if there are any)."""
    capped, derivative, second_derivative = _capped(c)
    p, p_sink = _probabilities(c, capped)
    kept = _dropout_factors(c, p.shape)
    d_products = c.scale * (c.d_query @ c.key.mT + c.query @ c.d_key.mT)
    d_scores = derivative * d_products + c.d_bias
    d_sinks = 0 if c.d_sinks is None else c.d_sinks
    d_logsumexp = (p * d_scores).sum(-1, keepdim=True) + p_sink * d_sinks
    d_p, d_p_sink = p * (d_scores - d_logsumexp), p_sink * (d_sinks - d_logsumexp)
    if c.grad_out is None or c.grad_logsumexp is None:
        return [(d_p * kept) @ c.value + (p * kept) @ c.d_value, d_logsumexp]

    grad_p, d_grad_p = (c.grad_out @ value.mT * kept for value in (c.value, c.d_value))
    is_finite = p.any(-1, keepdim=True) | (p_sink != 0)  # The gradient of a logsumexp of -inf is often NaN.
    delta = (p * grad_p).sum(-1, keepdim=True) - torch.where(is_finite, c.grad_logsumexp, 0)
    d_delta = (d_p * grad_p + p * d_grad_p).sum(-1, keepdim=True)
    grad_scores = p * (grad_p - delta)
    d_grad_scores = d_p * (grad_p - delta) + p * (d_grad_p - d_delta)
    grad_products, d_grad_products = grad_scores, d_grad_scores
    if c.softcap is not None:
        grad_products = derivative * grad_scores
        d_grad_products = derivative * d_grad_scores + second_derivative * d_products * grad_scores
    return [
        c.scale * (d_grad_products @ c.key + grad_products @ c.d_key),
        c.scale * (d_grad_products.mT @ c.query + grad_products.mT @ c.d_query),
        (d_p * kept).mT @ c.grad_out,
        d_grad_scores.sum_to_size(c.bias.shape),
        *([] if c.sinks is None else [-(d_p_sink * delta + p_sink * d_delta).sum_to_size(c.sinks.shape)]),
    ]


def _compose(*arguments: Any) -> list[Tensor]:
    with torch._C._DisableAutocast():
        return [tangent.contiguous() for tangent in _product_rule(Call.of(ops.chunk_tangents, arguments))]


class Recomputed(Derivatives):
    @staticmethod
    def gradients(
        arguments: Sequence[Any], results: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]
    ) -> Any:
        def compose_with(changed: dict[int, Tensor]) -> list[Tensor]:
            return _compose(*(changed.get(place, argument) for place, argument in enumerate(arguments)))

        again, pull_back = torch.func.vjp(compose_with, {i: a for i, a in enumerate(arguments) if needed[i]})[:2]
        (found,) = pull_back([torch.zeros_like(value) if grad is None else grad for value, grad in zip(again, grads)])
        return [found.get(place) for place in range(len(arguments))]


def _chunk_autograd(*arguments: Any) -> list[Tensor]:
    # There is only level 0. It is named, because a compiled graph enters it without telling forward_ad.
    if any(isinstance(a, Tensor) and torch._unpack_dual(a, 0)[1] is not None for a in arguments):
        return _compose(*arguments)
    with torch._C._AutoDispatchBelowAutograd():
        results = ops.chunk_tangents.default(*arguments)
    return list(Recomputed.record(results, *arguments))


def _run_chunks(
    dense: Dense, direction: Sequence[Tensor | None], grads: Sequence[Tensor | None]
) -> Iterator[list[Tensor]]:
    call = dense.call
    batch, heads, queries, keys = dense.shape
    scores = min(max(batch * heads * queries * keys // _CHUNKS, _FEWEST_SCORES), _MOST_SCORES)
    rows = max(scores // max(batch * heads * keys, 1), 1)
    firsts = range(0, max(queries, 1), rows)

    def split(tensor: Tensor | None) -> Sequence[Any]:
        return [tensor] * len(firsts) if tensor is None or tensor.size(2) == 1 else tensor.split(rows, 2)

    query, key, value, bias = dense.operands(call.differentiable)
    d_query, d_key, d_value, d_bias = dense.operands(direction)
    slopes, sinks, d_sinks = map(dense.per_head, (call.alibi_slopes, call.sinks, direction[4]))
    by_rows = map(split, (query, bias, d_query, d_bias, dense.last_diagonal(), *grads, *dense.visibility()))
    for first, (q, b, d_q, d_b, diagonal, *rest) in zip(firsts, zip(*by_rows)):
        yield ops.chunk_tangents(
            q,
            key,
            value,
            b,
            d_q,
            d_key,
            d_value,
            d_b,
            *rest,
            call.seed,
            call.offset,
            first,
            call.dropout_p,
            call.score_scale,
            call.softcap,
            slopes,
            diagonal,
            sinks,
            d_sinks,
        )


def _summed_over_parts(call: Call, tangents_of: Callable[[Dense], Sequence[Tensor | None]]) -> list[Any]:
    call.refuse_all_but(_KNOWN_ARGUMENTS, "forward mode and second derivatives")
    parts = map(tangents_of, dense_parts(call))
    totals: list[Any] = list(next(parts))
    for part in parts:
        totals = [None if total is None else total + addend for total, addend in zip(totals, part)]
    return totals


def result_tangents(call: Call, direction: Sequence[Tensor | None], logsumexp_length: int) -> list[Tensor]:
    """How the output and the logsumexp change as Q, K, V, the bias and the sinks move in `direction`.

    The call holds its forward pass's seed and offset too.
    """

    def tangents_of(dense: Dense) -> list[Tensor]:
        d_out, d_logsumexp = (torch.cat(rows, 2) for rows in zip(*_run_chunks(dense, direction, (None, None))))
        return [dense.from_queries(d_out), dense.from_stats(d_logsumexp, logsumexp_length)]

    return _summed_over_parts(call, tangents_of)


def gradient_tangents(call: Call, direction: Sequence[Tensor | None]) -> list[Any]:
    """How a backward call's gradients of Q, K, V, the bias and the sinks change as those move in `direction`."""

    def tangents_of(dense: Dense) -> list[Tensor | None]:
        grad_out, grad_logsumexp = dense.to_queries(call.grad_out), call.grad_logsumexp
        grad_rows = grad_out.new_zeros(1, 1, 1, 1) if grad_logsumexp is None else dense.to_stats(grad_logsumexp)
        d_query, d_bias, d_sinks = [], [], []
        d_key: Any = 0
        d_value: Any = 0
        for query_rows, key_part, value_part, bias_rows, *sinks_part in _run_chunks(
            dense, direction, (grad_out, grad_rows)
        ):
            d_query.append(query_rows)
            d_bias.append(bias_rows)
            d_sinks += sinks_part
            d_key, d_value = d_key + key_part, d_value + value_part
        return [
            dense.from_queries(torch.cat(d_query, 2)),
            dense.from_keys(d_key),
            dense.from_keys(d_value),
            None if call.bias is None else torch.cat(d_bias, 2).sum_to_size(call.bias.shape).to(call.bias.dtype),
            None if call.sinks is None else torch.stack(d_sinks).sum(0).view_as(call.sinks).to(call.sinks.dtype),
        ]

    return _summed_over_parts(call, tangents_of)


def register(library: torch.library.Library) -> None:
    name = library.define(_CHUNK_SCHEMA)
    # "Batched" is the older vmap, which serves `vectorize=True` and `is_grads_batched=True`.
    for key in ("CompositeExplicitAutograd", "FuncTorchBatchedDecomposition", "Batched"):
        library.impl(name, _compose, key)
    library.impl(name, _chunk_autograd, "Autograd")
