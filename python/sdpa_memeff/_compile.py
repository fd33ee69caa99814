"""What tracers and compilers need: the shapes of every op's results, autocast, and caches that know about us."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa_memeff import _library
from sdpa_memeff._ops import BIAS_GRADIENT_PADDING, LOGSUMEXP_PADDING, Call, ops, round_up

aten = torch.ops.aten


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
    call = Call(*arguments)
    batch, heads, queries, _ = call.scores_shape
    length = round_up(queries, LOGSUMEXP_PADDING) if wants_logsumexp else 0
    logsumexp = call.query.new_empty(batch, heads, length, dtype=torch.float32)
    seed, offset = (call.query.new_empty(() if call.dropout_p else (0,), dtype=torch.int64) for _ in range(2))
    return _empty_rows(call.query, call.value.size(3)), logsumexp, seed, offset


def _never_merge(forward: Any) -> None:
    """The partitioner would merge two calls with equal arguments, and so their dropout. It runs after the backward op
    has been traced, by when its slow module has been imported."""
    random_ops = getattr(sys.modules.get("torch._functorch.compile_utils"), "rand_ops", [])
    if forward not in random_ops:
        random_ops.append(forward)


def _attention_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    _never_merge(ops.attention)
    needed, *call = arguments[6:]
    return _empty_gradients(Call(*call).differentiable, needed)


def _dropout_uniforms(like: Tensor, seed: Tensor, offset: Tensor, shape: Sequence[int], first_query: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _top_level_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor | None, ...]:
    _never_merge(aten._scaled_dot_product_efficient_attention)
    return _empty_gradients(arguments[1:5], (True, True, True, arguments[10][3]))


def _low_level_backward(*arguments: Any, shared_storage_dqdkdv: bool = False, **_: Any) -> tuple[Tensor | None, ...]:
    _never_merge(aten._efficient_attention_forward)
    (query, key, value, bias), bias_requires_grad = arguments[1:5], arguments[15]
    if shared_storage_dqdkdv:
        gradients = query.new_empty(*query.shape[:2], 3, *query.shape[2:]).unbind(2)
    else:
        gradients = [torch.empty_like(tensor) for tensor in (query, key, value)]
    return *gradients, _empty_bias_gradient(bias) if bias_requires_grad and bias is not None else None


@functools.cache
def correct_aten_metas() -> torch.library.Library:
    """Before torch 2.14 the top-level backward meta gives dK and dV the query's number of heads, and in every version
    the low-level one lacks two parameters. Ours describe PyTorch's kernels too, so they stay after disable()."""
    library = torch.library.Library("aten", "IMPL")
    for op, meta in (
        (aten._scaled_dot_product_efficient_attention_backward.default, _top_level_backward),
        (aten._efficient_attention_backward.default, _low_level_backward),
    ):
        library.impl(op, meta, "Meta", allow_override=True)
        op.py_kernels[torch._C.DispatchKey.Meta] = meta  # The Python dispatcher keeps a table of its own.
        op._dispatch_cache.clear()
    return library


@contextlib.contextmanager
def separate_caches() -> Iterator[None]:
    """The shim runs at trace time, unknown to the keys of torch.compile's caches, so we add to their tag."""
    config: Any = torch.compiler.config
    suffix = f"+sdpa_memeff{_library.path().stat().st_size}"  # The size tells one build from another.
    # In torch 2.14 an assignment reaches only this thread, so change the value that every thread falls back to.
    entry = config._config["cache_key_tag"]
    fallback = entry.env_value_default
    entry.env_value_default = (fallback if isinstance(fallback, str) else entry.default) + suffix
    if suffix not in config.cache_key_tag:
        config.cache_key_tag += suffix
    try:
        yield
    finally:
        entry.env_value_default = fallback
        if suffix in config.cache_key_tag:
            config.cache_key_tag = config.cache_key_tag.replace(suffix, "")


def autocast(argument: Any) -> Any:
    """What autocast, if it is on, makes of one of SDPA's arguments."""
    if not isinstance(argument, Tensor) or not argument.is_floating_point() or argument.dtype == torch.float64:
        return argument
    device = argument.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return argument.to(torch.get_autocast_dtype(device)) if is_on else argument


def autocast_bias(bias: Any) -> Any:
    """The same for the private op's bias, which keeps its precision in float32."""
    return autocast(bias) if isinstance(bias, Tensor) and bias.element_size() == 2 else bias


def register(library: torch.library.Library) -> None:
    for name, fake in (
        ("attention", _attention),
        ("attention_backward", _attention_backward),
        ("dropout_uniforms", _dropout_uniforms),
    ):
        torch.library.register_fake(f"sdpa_memeff::{name}", fake, lib=library)
