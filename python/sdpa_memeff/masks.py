"""Masks described by their structure, which go in `attn_mask` and take no quadratic memory."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from sdpa_memeff._attention import sdpa_with_structured_mask
from sdpa_memeff._structure import Blocks, Device, Structure, count

__all__ = ["StructuredMask", "block_diagonal", "causal", "sliding_window"]

_Blocks = Blocks  # The name by which older pickles look for it.
_UNBOUNDED = 2**30  # A reach that covers the longest sequence from any diagonal.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class StructuredMask(Structure):
    """What `causal`, `sliding_window` and `block_diagonal` return."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tensor:
        if func is not F.scaled_dot_product_attention:
            raise TypeError("a StructuredMask stands only for attn_mask; its materialize() method gives a tensor")
        return sdpa_with_structured_mask(*args, **(kwargs or {}))


def causal(*, bottom_right: bool = False) -> StructuredMask:
    """Each query sees the keys up to its diagonal.

    The diagonal starts at the first key, as with `is_causal`. With `bottom_right` it ends at the last key, which is
    what queries that extend a cache need.
    """
    return StructuredMask(None, 0, bottom_right)


def sliding_window(before: int, after: int = 0, *, bottom_right: bool = False) -> StructuredMask:
    """Each query sees the key on its diagonal, the `before` keys before that one and the `after` keys after it."""
    before, after = min(count("before", before), _UNBOUNDED), min(count("after", after), _UNBOUNDED)
    return StructuredMask(before, after, bottom_right)


def block_diagonal(
    lengths: Sequence[int] | Tensor,
    key_lengths: Sequence[int] | Tensor | None = None,
    *,
    causal: bool = False,
    bottom_right: bool = False,
    device: Device = None,
) -> StructuredMask:
    """Sequences of these lengths lie end to end, and each query sees the keys of its own sequence.

    `causal` and `bottom_right` apply within each sequence. Every sample of a batch is divided in the same way. Name the
    inputs' `device` to spare each call a small copy to it, which a CUDA graph could not capture.
    """
    queries = Blocks.from_lengths("lengths", lengths, device)
    keys = queries if key_lengths is None else Blocks.from_lengths("key_lengths", key_lengths, device)
    if len(keys.starts) != len(queries.starts):
        raise ValueError(f"lengths has {len(queries.starts) - 1} sequences, but key_lengths has {len(keys.starts) - 1}")
    return StructuredMask(None, 0 if causal else None, bottom_right, (queries, keys))
