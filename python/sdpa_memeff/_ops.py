"""Typed access to the library's private ops."""

import functools
import json
import os
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

ops = torch.ops.sdpa_memeff

# Compiled graphs assert these two paddings, which are those of PyTorch's own kernel.
LOGSUMEXP_PADDING = 32
BIAS_GRADIENT_PADDING = 16

# The dtype of a mask that a forward pass has packed for its backward pass. Key k is bit k % 32 of word k // 32.
BITS = torch.uint32

DIFFERENTIABLE = "query", "key", "value", "bias", "sinks"


@functools.cache
def defaults_of(op: Any) -> dict[str, Any]:
    """An op's positional arguments, in their order."""
    return {argument.name: argument.default_value for argument in op._schema.arguments if not argument.kwarg_only}


class Call(types.SimpleNamespace):
    """An op's positional arguments, or something for each of them, by the names in its schema.

    aten_ext/ops/call.h lists those of the private ops.
    """

    @classmethod
    def of(cls, op: Any, arguments: Iterable[Any]) -> "Call":
        """The dispatcher leaves out trailing arguments that have their default values."""
        defaults = defaults_of(op.default)
        return cls(**defaults | dict(zip(defaults, arguments)))

    def __iter__(self) -> Iterator[Any]:
        return iter(vars(self).values())

    def replace(self, **changes: Any) -> "Call":
        return Call(**vars(self) | changes)

    def check(self) -> None:
        """The library's checks, for a call that will not reach its kernels. No mode sees them."""
        unobserved(ops.check_attention, *(getattr(self, name) for name in defaults_of(ops.check_attention.default)))

    def refuse_all_but(self, known: Iterable[str], what: str) -> None:
        """For code that works out the scores by itself, and so could overlook a new argument."""
        for name, default in defaults_of(ops.attention.default).items():
            given = getattr(self, name)
            if name not in known and (given is not None if default is None else given != default):
                raise NotImplementedError(f"sdpa_memeff: {what} cannot take the argument {name}")

    @property
    def differentiable(self) -> list[Any]:
        return [getattr(self, name) for name in DIFFERENTIABLE]

    @property
    def score_scale(self) -> float:
        return max(self.query.size(3), 1) ** -0.5 if self.scale is None else self.scale

    @property
    def scores_shape(self) -> tuple[int, int, int, int]:
        batch, heads, queries, _ = self.query.shape
        keys = self.key.size(2) * (1 if self.block_table is None else self.block_table.size(1))
        if self.query_starts is not None:
            batch = self.query_starts.size(0) - 1
            queries = queries if self.max_queries is None else self.max_queries
            keys = keys if self.max_keys is None or self.block_table is not None else self.max_keys
        return batch, heads, queries, keys

    @property
    def has_packed_stats(self) -> bool:
        return self.packed_logsumexp and self.query_starts is not None

    @property
    def key_lengths(self) -> Tensor:
        """Of packed or paged sequences."""
        return self.key_starts.diff() if self.key_counts is None else self.key_counts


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


def explain_attend(query: Tensor, key: Tensor, value: Tensor, *, enable_gqa: bool, **arguments: Any) -> Explanation:
    """What sdpa_memeff::attend would do with this call. It gives no reason, since the call is always ours."""
    return Explanation(*ops.explain_attend(query, key, value, **arguments, enable_gqa=enable_gqa))


def unobserved(op: Any, *arguments: Any) -> Any:
    """Calls one of the library's composite ops past the dispatcher, so that no dispatch mode or transform sees it."""
    return op.default.decompose(*arguments)


def is_batch_invariant() -> bool:
    """In a backward pass, whether its forward pass was."""
    return unobserved(ops.is_batch_invariant)


def launches() -> tuple[int, int]:
    """How many forward and backward passes our kernels have run in this process."""
    return ops.launches()


def force_portable(on: bool) -> bool:
    """Uses the portable kernels on Hopper too. Returns the previous setting."""
    return ops.set_force_portable(on)


def limit_portable_memory(kib: int) -> int:
    """The shared memory that forced portable kernels may use, at first an A100's. Returns the previous setting."""
    return ops.set_portable_memory(kib * 1024) // 1024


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
