"""Which keys a query sees by its position alone: the contents of a mask object."""

import dataclasses
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Device = torch.device | str | None


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    """Sequences laid end to end. The host keeps what it needs of their lengths, so that no call waits for the GPU."""

    starts: Tensor  # int32 [sequences + 1]
    longest: int
    total: int

    @staticmethod
    def from_lengths(name: str, lengths: Sequence[int] | Tensor, device: Device) -> "Blocks":
        counts = [count(f"each of {name}", n) for n in (lengths.tolist() if isinstance(lengths, Tensor) else lengths)]
        if not counts:
            raise ValueError(f"{name} must hold at least one length")
        starts = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)
        return Blocks(starts, max(counts), sum(counts))


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """A band, within each of some sequences. Pickles hold the names of these fields."""

    _before: int | None = None  # How many keys a query sees on each side of its diagonal. None is all of them.
    _after: int | None = None
    _bottom_right: bool = False
    _blocks: tuple[Blocks, Blocks] | None = None  # Of the queries and of the keys.

    def materialize(self, queries: int, keys: int, device: Device = None) -> Tensor:
        """The equivalent bool tensor, [queries, keys], which is True where a query sees a key."""
        first, end = self._key_ranges(queries, keys, device)
        columns = torch.arange(keys, device=first.device)
        return (first[:, None] <= columns) & (columns < end[:, None])

    def _op_arguments(self, query: Tensor, key: Tensor) -> dict[str, Any]:
        """The same in the terms of sdpa_memeff::attend."""
        arguments: dict[str, Any] = {"before": self._before, "after": self._after, "bottom_right": self._bottom_right}
        if self._blocks is not None:
            self._check_lengths(query.size(-2), key.size(-2))
            queries, keys = self._blocks
            arguments.update(query_starts=queries.starts.to(query.device), max_queries=queries.longest)
            arguments.update(key_starts=keys.starts.to(query.device), max_keys=keys.longest)
        return arguments

    def _key_ranges(self, queries: int, keys: int, device: Device) -> tuple[Tensor, Tensor]:
        """For each query, the first key it sees and the one after its last."""
        self._check_lengths(queries, keys)
        if self._blocks is None:
            diagonal = torch.arange(queries, device=device) + (keys - queries if self._bottom_right else 0)
            first, end = torch.zeros_like(diagonal), torch.full_like(diagonal, keys)
        else:
            query_starts, key_starts = (blocks.starts.to(device).long() for blocks in self._blocks)
            rows = torch.arange(queries, device=query_starts.device)
            sequence = torch.searchsorted(query_starts, rows, right=True) - 1
            first, end = key_starts[sequence], key_starts[sequence + 1]
            diagonal = rows + (
                end - query_starts[sequence + 1] if self._bottom_right else first - query_starts[sequence]
            )
        return within_band(first, end, diagonal, self._before, self._after)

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


def within_band(
    first: Tensor, end: Tensor, diagonal: Tensor, before: int | None, after: int | None
) -> tuple[Tensor, Tensor]:
    """Narrows each query's range of keys to the band around its diagonal."""
    return (
        first if before is None else first.maximum(diagonal - before),
        end if after is None else end.minimum(diagonal + after + 1),
    )


def count(name: str, value: int) -> int:
    if not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{name} must not be negative, but is {value}")
    return value if isinstance(value, int) else operator.index(value)
