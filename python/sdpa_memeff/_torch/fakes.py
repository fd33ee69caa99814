"""The shapes and strides of each op's results, for meta tensors, tracers and compilers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa_memeff._ops import BIAS_GRADIENT_PADDING, BITS, LOGSUMEXP_PADDING, Call, ops, round_up
from sdpa_memeff._torch import compiler, patches

aten = torch.ops.aten
_aten_metas = torch.library.Library("aten", "IMPL")


def _empty_rows(like: Tensor, channels: int) -> Tensor:
    batch, heads, rows, _ = like.shape
    return like.new_empty(batch, rows, heads, channels).transpose(1, 2)


def _empty_bias_gradient(bias: Tensor) -> Tensor:
    if bias.dim() == 0:
        return torch.empty_like(bias)
    *leading, keys = bias.shape
    return bias.new_empty(*leading, round_up(keys, BIAS_GRADIENT_PADDING))[..., :keys]


def _empty_gradients(inputs: Sequence[Any], needed: Sequence[bool]) -> tuple[Tensor | None, ...]:
    *rows, bias = inputs
    gradients = [_empty_rows(tensor, tensor.size(3)) if wanted else None for tensor, wanted in zip(rows, needed)]
    return *gradients, _empty_bias_gradient(bias) if needed[3] and bias is not None else None


def _attention(*arguments: Any, wants_logsumexp: bool = True) -> tuple[Tensor, ...]:
    patches.require(*compiler.DROPOUT)  # A compiler may be tracing the op while the backend is disabled.
    call = Call.of(ops.attention, arguments)
    call.check()
    batch, heads, queries, _ = call.scores_shape
    batch, length = (1, call.query.size(2)) if call.has_packed_stats else (batch, round_up(queries, LOGSUMEXP_PADDING))
    logsumexp = call.query.new_empty(batch, heads, length if wants_logsumexp else 0, dtype=torch.float32)
    seed, offset = (call.query.new_empty(() if call.dropout_p else (0,), dtype=torch.int64) for _ in range(2))
    return _empty_rows(call.query, call.value.size(3)), logsumexp, seed, offset


def _attention_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    call = Call.of(ops.attention_backward, arguments)
    call.check()
    *inputs, sinks = call.differentiable
    return *_empty_gradients(inputs, call.needed), None if sinks is None else sinks.new_empty(sinks.shape)


def _dropout_uniforms(like: Tensor, seed: Tensor, offset: Tensor, shape: Sequence[int], first_query: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _pack_mask(mask: Tensor) -> Tensor:
    return mask.new_empty(*mask.shape[:-1], round_up(mask.size(-1), 128) // 32, dtype=BITS)


def _top_level_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor | None, ...]:
    call = Call.of(aten._scaled_dot_product_efficient_attention_backward, arguments)
    return _empty_gradients(
        (call.query, call.key, call.value, call.attn_bias), (True, True, True, call.grad_input_mask[3])
    )


def _low_level_backward(*arguments: Any, shared_storage_dqdkdv: bool = False, **_: Any) -> tuple[Tensor | None, ...]:
    call = Call.of(aten._efficient_attention_backward, arguments)
    query, key, value, bias = call.query, call.key, call.value, call.bias
    if shared_storage_dqdkdv:
        gradients = query.new_empty(*query.shape[:2], 3, *query.shape[2:]).unbind(2)
    else:
        gradients = [torch.empty_like(tensor) for tensor in (query, key, value)]
    return *gradients, _empty_bias_gradient(bias) if call.bias_requires_grad and bias is not None else None


def _correct_aten_metas(_: Any) -> None:
    """Before torch 2.14 the top-level backward meta gives dK and dV the query's number of heads, and in every version
    the low-level one lacks two parameters. Ours describe PyTorch's kernels too, so they stay after disable()."""
    for op, meta in (
        (aten._scaled_dot_product_efficient_attention_backward.default, _top_level_backward),
        (aten._efficient_attention_backward.default, _low_level_backward),
    ):
        with patches.overriding_quietly():
            _aten_metas.impl(op, meta, "Meta", allow_override=True)
        op.py_kernels[torch._C.DispatchKey.Meta] = meta  # The Python dispatcher keeps a table of its own.
        op._dispatch_cache.clear()


ATEN_METAS = patches.Patch("torch._ops", _correct_aten_metas)


def register(library: torch.library.Library) -> None:
    for name, fake in (
        ("attention", _attention),
        ("attention_backward", _attention_backward),
        ("dropout_uniforms", _dropout_uniforms),
        ("pack_mask", _pack_mask),
    ):
        torch.library.register_fake(f"sdpa_memeff::{name}", fake, lib=library)
