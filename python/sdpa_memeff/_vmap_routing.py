"""Gives PyTorch's efficient ops our vmap rules while the backend is enabled, and their own while it is not.

Both sets stay registered, because removing a kernel from the dispatcher frees it under any thread that is running it.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sdpa_memeff import _vmap
from sdpa_memeff._ops import ops
from sdpa_memeff._patches import Patch, overriding_quietly

_FORWARD = torch.ops.aten._scaled_dot_product_efficient_attention.default
_BACKWARD = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default
_Kernel = Callable[..., Any]

_for_good = contextlib.ExitStack()
_routers = torch.library.Library("aten", "IMPL")


def _is_ours(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *_: Any) -> bool:
    """A call that the shim took just before disable() may be one that PyTorch's rule does not expect."""
    if ops.is_enabled():
        return True
    return mask is not None and (mask.dtype != query.dtype or mask.shape != (*query.shape[:3], key.size(2)))


def _route(ours: _Kernel, stock: _Kernel, query: int, keys: Any, *arguments: Any, **options: Any) -> Any:
    return (ours if _is_ours(*arguments[query:]) else stock)(keys, *arguments, **options)


def _fall_through(_: Any, *arguments: Any, **options: Any) -> Any:
    """PyTorch has no kernel for vmap's mode, which sees calls without a mapped argument too."""
    with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(torch.DispatchKey.FuncTorchVmapMode)):
        return _FORWARD(*arguments, **options)


def _register(_: Any) -> None:
    rules = [  # With the place of the query.
        (_FORWARD, "FuncTorchBatched", torch.library.get_kernel(_FORWARD, "FuncTorchBatched").call_boxed, 0),
        (_BACKWARD, "FuncTorchBatched", torch.library.get_kernel(_BACKWARD, "FuncTorchBatched").call_boxed, 1),
        (_FORWARD, "FuncTorchVmapMode", _fall_through, 0),
    ]
    with overriding_quietly():
        _for_good.enter_context(_vmap.aten_rules())
        for op, key, stock, query in rules:
            router = functools.partial(_route, torch.library.get_kernel(op, key).call_boxed, stock, query)
            _routers.impl(op, router, key, with_keyset=True, allow_override=True)


ATEN_RULES = Patch("torch._ops", _register)
