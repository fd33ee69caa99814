"""torch.nn.attention.varlen on our kernels, after torch.nn.attention.activate_flash_attention_impl("sdpa_memeff").

We take the ops of that module, and not aten's flash ops below them. Those also serve F.scaled_dot_product_attention,
and from torch 2.14 some varlen calls pass them by for cuDNN.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import register_flash_attention_impl

from sdpa_memeff import _devices, _library
from sdpa_memeff._ops import Call, ops

_KNOWN_ARGUMENTS = frozenset(
    {
        *("query", "key", "value", "cu_seq_q", "cu_seq_k", "max_q", "max_k", "is_causal", "scale", "window_size"),
        *("enable_gqa", "seqused_k", "block_table", "out", "grad_out", "lse", "rng_state"),
    }
)


def _as_batch(rows: Tensor) -> Tensor:
    """[tokens, heads, dim] as a batch of one, or [pages, page_size, heads, dim], in the op's order."""
    return (rows.unsqueeze(0) if rows.dim() == 3 else rows).transpose(1, 2)


def _laid_out_like(like: Tensor, batch: Tensor) -> Tensor:
    """Compiled graphs expect the strides of `empty_like`."""
    rows = batch.squeeze(0).transpose(0, 1)
    return rows if rows.stride() == like.stride() else torch.empty_like(like).copy_(rows)


def _op_arguments(call: Call) -> dict[str, Any]:
    for name, given in vars(call).items():
        if name not in _KNOWN_ARGUMENTS and given is not None:
            raise NotImplementedError(f"sdpa_memeff's varlen_attn does not implement {name}")
    if call.query.dim() != 3 or call.value.size(-1) != call.query.size(-1):
        raise ValueError(
            "varlen_attn needs a query of [tokens, heads, dim] and a value of the same dim, but they are "
            f"{list(call.query.shape)} and {list(call.value.shape)}"
        )
    before, after = (None if reach < 0 else reach for reach in call.window_size or (-1, -1))
    table, counts = getattr(call, "block_table", None), getattr(call, "seqused_k", None)  # Not in torch 2.11.
    return {
        **{name: _as_batch(getattr(call, name)) for name in ("query", "key", "value")},
        "query_starts": call.cu_seq_q,
        "key_starts": call.cu_seq_k if table is None else None,
        "key_counts": counts,
        "block_table": table,
        "max_queries": call.max_q,
        "max_keys": call.max_k,
        "unverified": True,
        "packed_logsumexp": True,
        "before": before,
        "after": 0 if call.is_causal else after,
        "bottom_right": True,
        "scale": call.scale,
    }


def _attend(call: Call) -> tuple[Tensor, Tensor]:
    with torch.autocast(call.query.device.type, enabled=False):  # PyTorch's op does not follow it.
        out, logsumexp, _, _ = ops.attention.default(**_op_arguments(call))
    return _laid_out_like(call.query, out), logsumexp.squeeze(0)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, logsumexp = _attend(Call.of(torch.ops.torch_attn._varlen_attn, arguments))
    return out, logsumexp, out.new_zeros(2, dtype=torch.uint64)  # The state of a dropout that it does not offer.


def _forward_into(*arguments: Any) -> Tensor:
    call = Call.of(torch.ops.torch_attn._varlen_attn_out, arguments)
    if call.out.shape != call.query.shape or call.out.dtype != call.query.dtype:
        raise ValueError(
            f"out must be {call.query.dtype} {list(call.query.shape)}, but is {call.out.dtype} {list(call.out.shape)}"
        )
    out, logsumexp = _attend(call)
    call.out.copy_(out)
    return logsumexp


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    call = Call.of(torch.ops.torch_attn._varlen_attn_backward, arguments)
    no_dropout = call.query.new_empty(0, dtype=torch.int64)
    results = _as_batch(call.out), call.lse.unsqueeze(0), no_dropout, no_dropout
    needed = [True, True, True, False]
    gradients = ops.attention_backward.default(_as_batch(call.grad_out), None, *results, needed, **_op_arguments(call))
    return tuple(map(_laid_out_like, (call.query, call.key, call.value), gradients))


def _ours_or_stock(ours: Callable[..., Any], stock: Callable[..., Any], keys: Any, *arguments: Any) -> Any:
    return ours(*arguments) if _devices.has_kernels(arguments[0].device) else stock(keys, *arguments)


class _Activation:
    """PyTorch's registry holds this until another implementation takes over."""

    def __init__(self) -> None:
        _library.require()
        importlib.import_module("torch.nn.attention.varlen")  # It defines the ops, and is slow to import.
        self._kernels = torch.library.Library("torch_attn", "IMPL")
        kernels = {"_varlen_attn": _forward, "_varlen_attn_backward": _backward, "_varlen_attn_out": _forward_into}
        for name, kernel in kernels.items():
            for device in ("CPU", "CUDA") if hasattr(torch.ops.torch_attn, name) else ():
                stock = torch.library.get_kernel(f"torch_attn::{name}", device).call_boxed
                self._kernels.impl(name, functools.partial(_ours_or_stock, kernel, stock), device, with_keyset=True)

    def remove(self) -> None:
        self._kernels._destroy()


def register() -> None:
    register_flash_attention_impl("sdpa_memeff", register_fn=_Activation)
