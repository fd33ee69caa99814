"""Typed access to the library's private ops."""

import json
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

ops = torch.ops.sdpa_memeff

# Compiled graphs assert these two paddings, which are those of PyTorch's own kernel.
LOGSUMEXP_PADDING = 32
BIAS_GRADIENT_PADDING = 16

# The dtype of a mask that a forward pass has packed for its backward pass. Key k is bit k % 32 of word k // 32.
BITS = torch.uint32


class Call(NamedTuple):
    """The arguments of sdpa_memeff::attention, which are also the last ones of its backward op."""

    query: Tensor  # [batch, heads, queries, head dim]; when packed, [1, heads, rows, head dim]
    key: Tensor
    value: Tensor
    mask: Tensor | None = None  # The mask and the bias each broadcast to [batch or sequences, heads, queries, keys].
    bias: Tensor | None = None
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    key_counts: Tensor | None = None
    max_queries: int | None = None
    max_keys: int | None = None
    before: int | None = None  # How far a query sees on either side of its diagonal.
    after: int | None = None
    bottom_right: bool = False
    dropout_p: float = 0.0
    scale: float | None = None
    unverified: bool = False  # The longest lengths are the caller's word, and max_keys may be too small.

    @classmethod
    def of_efficient_op(cls, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> "Call":
        """PyTorch's ops have one argument that is our mask or our bias, by its dtype."""
        hides = mask is not None and mask.dtype in (torch.bool, BITS)
        return cls(query, key, value, mask if hides else None, None if hides else mask, **options)

    @property
    def differentiable(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        return self.query, self.key, self.value, self.bias

    @property
    def scores_shape(self) -> tuple[int, int, int, int]:
        batch, heads, queries, _ = self.query.shape
        keys = self.key.size(2)
        if self.query_starts is not None:
            batch = self.query_starts.size(0) - 1
            queries = queries if self.max_queries is None else self.max_queries
            keys = keys if self.max_keys is None else self.max_keys
        return batch, heads, queries, keys


class Explanation(NamedTuple):
    ours: bool
    reason: str
    copies: list[str]
    plans: str = "{}"  # JSON, from aten_ext/plan/describe.cpp. Empty for a call that is not ours or has no work.

    @property
    def kernels(self) -> list[dict[str, Any]]:
        """The forward kernel's plan, and then those of the backward kernels."""
        plans = json.loads(self.plans)
        return [plans["forward"], *plans.get("backward", [])] if plans else []


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Explanation:
    """What the shim would do with this call under the present switch and flags. Runs no attention."""
    return Explanation(*ops.explain(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa))


def launches() -> tuple[int, int]:
    """How many forward and backward passes our kernels have run in this process."""
    return ops.launches()


def force_portable(on: bool) -> bool:
    """Uses the portable kernels on Hopper too. Returns the previous setting."""
    return ops.set_force_portable(on)


def force_tiles(on: bool) -> bool:
    """Runs small calls on the kernels meant for large ones, to test those. Returns the previous setting."""
    return ops.set_force_tiles(on)


_observer: Callable[..., None] | None = None


def set_observer(observer: Callable[..., None] | None) -> None:
    """The shim calls `observer` with SDPA's eight arguments, whether the call is ours, and why."""
    global _observer
    _observer = observer
    ops.set_observed(observer is not None)


def _observe_call(*arguments: Any) -> None:
    if (observer := _observer) is not None:
        observer(*arguments)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def define(library: torch.library.Library, schema: str, function: Callable[..., Any]) -> None:
    """Defines an op through which the library calls a Python function."""
    library.impl(library.define(schema), function, "CompositeImplicitAutograd")


def register(library: torch.library.Library) -> None:
    define(
        library,
        "observe_call(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, bool is_causal, "
        "float? scale, bool enable_gqa, bool ours, str reason) -> ()",
        _observe_call,
    )
    define(library, "warn(str message) -> ()", _warn)
    family = os.environ.get("SDPA_MEMEFF_KERNELS", "")
    if family not in ("", "auto", "portable"):
        warnings.warn(f"SDPA_MEMEFF_KERNELS={family!r} is not understood. Use portable or auto.", stacklevel=1)
    force_portable(family == "portable")
