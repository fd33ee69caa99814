"""Masks described by their structure, which go in `attn_mask` and take no quadratic memory."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["StructuredMask", "block_diagonal", "causal", "sliding_window"]

_Device = torch.device | str | None
_UNBOUNDED = 2**30  # A reach that covers the longest sequence from any diagonal.


@dataclasses.dataclass(frozen=True, eq=False)
class _Blocks:
    """Sequences laid end to end. The host keeps what it needs of their lengths, so that no call waits for the GPU."""

    starts: Tensor  # int32 [sequences + 1]
    longest: int
    total: int

    @staticmethod
    def from_lengths(name: str, lengths: Sequence[int] | Tensor, device: _Device) -> "_Blocks":
        counts = [_count(f"each of {name}", n) for n in (lengths.tolist() if isinstance(lengths, Tensor) else lengths)]
        if not counts:
            raise ValueError(f"{name} must hold at least one length")
        starts = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)
        return _Blocks(starts, max(counts), sum(counts))

    def starts_on(self, device: _Device, batch: int = 1) -> Tensor:
        """The starts when `batch` samples, each divided in this way, are themselves laid end to end."""
        starts = self.starts.to(device)
        if batch == 1:
            return starts
        samples = torch.arange(batch, dtype=torch.int32, device=starts.device)[:, None]
        return F.pad((starts[1:] + self.total * samples).flatten(), (1, 0))

    def locate(self, device: _Device, batch: int = 1) -> tuple[Tensor, Tensor]:
        """Each row's sequence, and its position in that sequence."""
        starts = self.starts_on(device, batch)
        rows = torch.arange(batch * self.total, dtype=torch.int32, device=starts.device)
        sequence = torch.searchsorted(starts, rows, right=True) - 1
        return sequence, (rows - starts[sequence]).long()


@dataclasses.dataclass(frozen=True, eq=False)
class StructuredMask:
    """What `causal`, `sliding_window` and `block_diagonal` return."""

    _before: int | None = None  # How many keys a query sees on each side of its diagonal. None is all of them.
    _after: int | None = None
    _bottom_right: bool = False
    _blocks: tuple[_Blocks, _Blocks] | None = None  # Of the queries and of the keys.

    def materialize(self, queries: int, keys: int, device: _Device = None) -> Tensor:
        """The equivalent bool tensor, [queries, keys], which is True where a query sees a key."""
        first, end = self._key_ranges(queries, keys, device)
        columns = torch.arange(keys, device=first.device)
        return (first[:, None] <= columns) & (columns < end[:, None])

    def _key_ranges(self, queries: int, keys: int, device: _Device) -> tuple[Tensor, Tensor]:
        """For each query, the first key it sees and the one after its last."""
        self._check_lengths(queries, keys)
        if self._blocks is None:
            diagonal = torch.arange(queries, device=device) + (keys - queries if self._bottom_right else 0)
            first, end = torch.zeros_like(diagonal), torch.full_like(diagonal, keys)
        else:
            sequence, position = self._blocks[0].locate(device)
            query_starts, key_starts = (blocks.starts_on(position.device).long() for blocks in self._blocks)
            first, end = key_starts[sequence], key_starts[sequence + 1]
            diagonal = position + (end - query_starts.diff()[sequence] if self._bottom_right else first)
        if self._before is not None:
            first = first.maximum(diagonal - self._before)
        if self._after is not None:
            end = end.minimum(diagonal + self._after + 1)
        return first, end

    def _check_lengths(self, queries: int, keys: int) -> None:
        if self._blocks is not None and (queries != self._blocks[0].total or keys != self._blocks[1].total):
            raise ValueError(
                f"the block-diagonal mask's lengths add up to {self._blocks[0].total} queries and "
                f"{self._blocks[1].total} keys, but there are {queries} queries and {keys} keys"
            )

    def __repr__(self) -> str:
        parts = [] if self._blocks is None else [f"{len(self._blocks[0].starts) - 1} blocks"]
        if self._before is not None:
            parts.append(f"window of {self._before} before and {self._after} after")
        elif self._after is not None:
            parts.append("causal")
        return f"<{', '.join(parts + ['bottom right'] * self._bottom_right)}>"

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tensor:
        from sdpa_memeff._attention import sdpa_with_structured_mask  # That module imports this one.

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
    before, after = min(_count("before", before), _UNBOUNDED), min(_count("after", after), _UNBOUNDED)
    return StructuredMask(before, after, bottom_right)


def block_diagonal(
    lengths: Sequence[int] | Tensor,
    key_lengths: Sequence[int] | Tensor | None = None,
    *,
    causal: bool = False,
    bottom_right: bool = False,
    device: _Device = None,
) -> StructuredMask:
    """Sequences of these lengths lie end to end, and each query sees the keys of its own sequence.

    `causal` and `bottom_right` apply within each sequence. Every sample of a batch is divided in the same way. Name the
    inputs' `device` to spare each call a small copy to it, which a CUDA graph could not capture.
    """
    queries = _Blocks.from_lengths("lengths", lengths, device)
    keys = queries if key_lengths is None else _Blocks.from_lengths("key_lengths", key_lengths, device)
    if len(keys.starts) != len(queries.starts):
        raise ValueError(f"lengths has {len(queries.starts) - 1} sequences, but key_lengths has {len(keys.starts) - 1}")
    return StructuredMask(None, 0 if causal else None, bottom_right, (queries, keys))


def _count(name: str, value: int) -> int:
    if not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{name} must not be negative, but is {value}")
    return value if isinstance(value, int) else operator.index(value)
