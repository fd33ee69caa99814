"""Directional derivatives of attention and of its gradients, composed from PyTorch's ops a chunk of queries at a time.

Forward mode and second derivatives need these; values and first gradients never do. Each chunk is an op that keeps only
its inputs for a further derivative, so that memory stays a fraction of the score matrix's at any order.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_memeff._ops import Call, ops
from sdpa_memeff._torch.dense import Dense
from sdpa_memeff._torch.single_level import Derivatives

_KNOWN_ARGUMENTS = (
    *("query", "key", "value", "mask", "bias", "before", "after", "bottom_right", "dropout_p", "scale"),
    *("query_starts", "key_starts", "key_counts", "max_queries", "max_keys", "unverified"),
)

# A chunk holds a dozen temporaries, so it takes a small share of the scores, within these bounds on their number.
_CHUNKS = 32
_FEWEST_SCORES, _MOST_SCORES = 2**16, 2**24

# Some rows of a call, in float32 and with one K/V head for each query head. `d_` marks the direction. With grad_out and
# grad_logsumexp, the gradients are differentiated instead of the results. A row sees keys first_key to end_key - 1.
_CHUNK_SCHEMA = (
    "chunk_tangents(Tensor query, Tensor key, Tensor value, Tensor bias, Tensor d_query, Tensor d_key, Tensor d_value, "
    "Tensor d_bias, Tensor? grad_out, Tensor? grad_logsumexp, Tensor mask, Tensor first_key, Tensor end_key, "
    "Tensor seed, Tensor offset, SymInt first_query, float dropout_p, float scale) -> Tensor[]"
)


def _probabilities(c: Call) -> Tensor:
    keys = torch.arange(c.key.size(2), device=c.key.device)
    visible = c.mask & (c.first_key <= keys) & (keys < c.end_key)
    scores = torch.where(visible, c.scale * c.query @ c.key.mT + c.bias, -torch.inf)
    sees_nothing = scores.isneginf().all(-1, keepdim=True)
    return torch.where(sees_nothing, 0, torch.where(sees_nothing, 0, scores).softmax(-1))


def _dropout_factors(c: Call, shape: Sequence[int]) -> Tensor | float:
    if c.dropout_p in (0, 1):
        return 1 - c.dropout_p
    return (ops.dropout_uniforms(c.query.detach(), c.seed, c.offset, shape, c.first_query) > c.dropout_p) / (
        1 - c.dropout_p
    )


def _product_rule(c: Call) -> list[Tensor]:
    """The tangents of (out, logsumexp), or of the gradients of (Q, K, V, bias)."""
    p = _probabilities(c)
    kept = _dropout_factors(c, p.shape)
    d_scores = c.scale * (c.d_query @ c.key.mT + c.query @ c.d_key.mT) + c.d_bias
    d_logsumexp = (p * d_scores).sum(-1, keepdim=True)
    d_p = p * (d_scores - d_logsumexp)
    if c.grad_out is None or c.grad_logsumexp is None:
        return [(d_p * kept) @ c.value + (p * kept) @ c.d_value, d_logsumexp]

    grad_p, d_grad_p = (c.grad_out @ value.mT * kept for value in (c.value, c.d_value))
    grad_logsumexp = torch.where(p.any(-1, keepdim=True), c.grad_logsumexp, 0)  # That of -inf is often NaN.
    centred = grad_p - (p * grad_p).sum(-1, keepdim=True) + grad_logsumexp
    d_centred = d_grad_p - (d_p * grad_p + p * d_grad_p).sum(-1, keepdim=True)
    grad_scores, d_grad_scores = p * centred, d_p * centred + p * d_centred
    return [
        c.scale * (d_grad_scores @ c.key + grad_scores @ c.d_key),
        c.scale * (d_grad_scores.mT @ c.query + grad_scores.mT @ c.d_query),
        (d_p * kept).mT @ c.grad_out,
        d_grad_scores.sum_to_size(c.bias.shape),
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
    call.refuse_all_but(_KNOWN_ARGUMENTS, "forward mode and second derivatives")
    batch, heads, queries, keys = call.scores_shape
    scores = min(max(batch * heads * queries * keys // _CHUNKS, _FEWEST_SCORES), _MOST_SCORES)
    rows = max(scores // max(batch * heads * keys, 1), 1)
    firsts = range(0, max(queries, 1), rows)

    def split(tensor: Tensor | None) -> Sequence[Any]:
        return [tensor] * len(firsts) if tensor is None or tensor.size(2) == 1 else tensor.split(rows, 2)

    query, key, value, bias = dense.operands(call.differentiable)
    d_query, d_key, d_value, d_bias = dense.operands(direction)
    by_rows = map(split, (query, bias, d_query, d_bias, *grads, *dense.visibility()))
    for first, (q, b, d_q, d_b, *rest) in zip(firsts, zip(*by_rows)):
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
        )


def result_tangents(call: Call, direction: Sequence[Tensor | None], logsumexp_length: int) -> tuple[Tensor, Tensor]:
    """How the output and the logsumexp change as Q, K, V and the bias move in `direction`.

    The call holds its forward pass's seed and offset too.
    """
    dense = Dense(call)
    d_out, d_logsumexp = (torch.cat(rows, 2) for rows in zip(*_run_chunks(dense, direction, (None, None))))
    return dense.from_queries(d_out), F.pad(d_logsumexp[..., 0], (0, logsumexp_length - d_logsumexp.size(2)))


def gradient_tangents(call: Call, direction: Sequence[Tensor | None]) -> list[Any]:
    """How a backward call's gradients of Q, K, V and the bias change as those four move in `direction`."""
    dense = Dense(call)
    grad_out, grad_logsumexp = dense.to_queries(call.grad_out), call.grad_logsumexp
    queries = grad_out.size(2)
    grad_rows = grad_out.new_zeros(1, 1, 1, 1) if grad_logsumexp is None else grad_logsumexp[..., :queries, None]
    d_query, d_bias = [], []
    d_key: Any = 0
    d_value: Any = 0
    for query_rows, key_part, value_part, bias_rows in _run_chunks(dense, direction, (grad_out, grad_rows)):
        d_query.append(query_rows)
        d_bias.append(bias_rows)
        d_key, d_value = d_key + key_part, d_value + value_part
    totals: list[Any] = [dense.from_queries(torch.cat(d_query, 2)), dense.from_keys(d_key), dense.from_keys(d_value)]
    return [
        *totals,
        None if call.bias is None else torch.cat(d_bias, 2).sum_to_size(call.bias.shape).to(call.bias.dtype),
    ]


def register(library: torch.library.Library) -> None:
    name = library.define(_CHUNK_SCHEMA)
    library.impl(name, _compose, "CompositeExplicitAutograd")
    library.impl(name, _compose, "FuncTorchBatchedDecomposition")
    library.impl(name, _chunk_autograd, "Autograd")
