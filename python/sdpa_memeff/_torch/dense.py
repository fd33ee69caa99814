"""Any call as plain padded batches in float32, with differentiable conversions in both directions.

They use reshape() for flatten() and the like, which the older vmap behind `is_grads_batched=True` lacks.
"""

import collections
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from sdpa_memeff._bits import unpack
from sdpa_memeff._ops import Call
from sdpa_memeff._structure import within_band


class _Rows:
    """Where the rows of each sample lie in Q, or in K and V."""

    def __init__(self, like: Tensor, length: int, starts: Tensor | None = None, counts: Any = None) -> None:
        self.total = like.size(2)
        self.positions = torch.arange(length, device=like.device)
        self.counts: Any = length
        self.index: Tensor | None = None
        if starts is not None:
            counts = counts.clamp(max=length)[:, None]
            self.counts = counts[..., None, None]
            # Places past a sequence's end point at one extra row.
            self.index = torch.where(self.positions < counts, starts[:, None] + self.positions, self.total)

    def gather(self, packed: Tensor) -> Tensor:
        return packed if self.index is None else F.pad(packed[0], (0, 0, 0, 1))[:, self.index].transpose(0, 1)

    def scatter(self, padded: Tensor) -> Tensor:
        if self.index is None:
            return padded
        zeros = padded.new_zeros(padded.size(1), self.total + 1, padded.size(3))
        rows = padded.transpose(0, 1).reshape(padded.size(1), self.index.numel(), padded.size(3))
        return zeros.index_add(1, self.index.flatten(), rows)[None, :, :-1]


def _four_dims(scores: Tensor) -> Tensor:
    return scores.reshape(*(1,) * (4 - scores.dim()), *scores.shape)


def _with_true_bound(call: Call) -> Call:
    """Raises an unverified `max_keys` to the longest sequence's keys, which waits for the GPU."""
    if not call.unverified or call.key_starts is None or call.max_keys is None or call.key_starts.size(0) < 2:
        return call
    counts = call.key_lengths
    if not is_fake(counts):
        return call.replace(max_keys=max(call.max_keys, int(torch.func.debug_unwrap(counts).max())))
    widths = [t.size(-1) for t in (call.mask, call.bias) if t is not None and t.dim() > 0 and t.size(-1) != 1]
    return call.replace(max_keys=widths[0] if widths else call.key.size(2))


def _sequences_by_length(call: Call) -> list[dict[int, tuple[int, int]]]:
    """The queries and keys of each packed sequence, in groups that padding at most doubles. It waits for the GPU.

    There are none if the lengths cannot be read, or if something else has the shape of the padded batch.
    """
    if not call.has_packed_stats or call.mask is not None or call.bias is not None:
        return []
    lengths = torch.func.debug_unwrap(torch.stack([call.query_starts.diff(), call.key_lengths], 1))
    if is_fake(lengths) or lengths.dim() != 2:
        return []
    groups: dict[Any, dict[int, tuple[int, int]]] = collections.defaultdict(dict)
    with torch._C._DisableFuncTorch():
        for sequence, (queries, keys) in enumerate(lengths.tolist()):
            # Dropout depends on a sequence's place among all of them.
            groups[None if call.dropout_p else (queries.bit_length(), keys.bit_length())][sequence] = queries, keys
    return list(groups.values())


def dense_parts(call: Call) -> list["Dense"]:
    """Batches whose results add up to the call's."""
    parts = []
    for group in _sequences_by_length(call):
        queries, keys = map(max, zip(*group.values()))
        parts.append(Dense(call.replace(max_queries=queries, max_keys=keys), list(group)))
    return parts or [Dense(_with_true_bound(call))]


class Dense:
    def __init__(self, call: Call, sequences: list[int] | None = None) -> None:
        """Takes only these of a packed call's sequences, or else all."""
        self.call = call
        batch, heads, queries, keys = call.scores_shape
        self.shape = batch if sequences is None else len(sequences), heads, queries, keys
        self._group = heads // max(call.key.size(1), 1)
        self._chosen = chosen = slice(None) if sequences is None else sequences
        if call.query_starts is None:
            self._queries, self._keys = _Rows(call.query, queries), _Rows(call.key, keys)
        else:
            self._queries = _Rows(call.query, queries, call.query_starts[:-1][chosen], call.query_starts.diff()[chosen])
            self._keys = _Rows(call.key, keys, call.key_starts[:-1][chosen], call.key_lengths[chosen])

    def to_queries(self, rows: Tensor) -> Tensor:
        return self._queries.gather(rows.float())

    def from_queries(self, rows: Tensor) -> Tensor:
        return self._queries.scatter(rows).to(self.call.query.dtype)

    def to_keys(self, rows: Tensor) -> Tensor:
        return self._keys.gather(rows.float()).repeat_interleave(self._group, 1)

    def from_keys(self, rows: Tensor) -> Tensor:
        grouped = rows.reshape(rows.size(0), self.call.key.size(1), self._group, *rows.shape[2:])
        return self._keys.scatter(grouped.sum(2)).to(self.call.key.dtype)

    def to_stats(self, stats: Tensor) -> Tensor:
        """From the logsumexp's layout to a column for each sample and head."""
        return self.to_queries(stats[..., None]) if self.call.has_packed_stats else stats[..., : self.shape[2], None]

    def from_stats(self, column: Tensor, length: int) -> Tensor:
        if self.call.has_packed_stats:
            return self._queries.scatter(column)[..., 0]
        return F.pad(column[..., 0], (0, length - column.size(2)))

    def per_head(self, numbers: Tensor | None) -> Tensor | None:
        """Converts slopes or sinks."""
        if numbers is None:
            return None
        numbers = _four_dims(numbers.float()[..., None, None])
        return numbers if numbers.size(0) == 1 else numbers[self._chosen]

    def last_diagonal(self) -> Tensor:
        """For each query, its key on the diagonal that ends at the last key."""
        return self._queries.positions.view(1, 1, -1, 1) + self._keys.counts - self._queries.counts

    def operands(self, tensors: Sequence[Tensor | None]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Converts Q, K, V and the bias, or a direction for them. What is absent becomes zeros."""
        query, key, value = (
            torch.zeros_like(like) if t is None else t for t, like in zip(tensors[:3], self.call.differentiable)
        )
        bias = query.new_zeros(()) if tensors[3] is None else tensors[3]
        return self.to_queries(query), self.to_keys(key), self.to_keys(value), _four_dims(bias)

    def visibility(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mask, and for each query the first key that it may see and the end of their range."""
        call, queries, keys = self.call, self._queries, self._keys
        rows = queries.positions.view(1, 1, -1, 1)
        diagonal = self.last_diagonal() if call.bottom_right else rows
        end = torch.where(rows < queries.counts, keys.counts, 0)
        first, end = within_band(torch.zeros_like(rows), end, diagonal, call.before, call.after)
        if call.key_ranges is not None:
            first, end = first.maximum(call.key_ranges[..., :1]), end.minimum(call.key_ranges[..., 1:])
        mask = rows.new_ones((), dtype=torch.bool) if call.mask is None else unpack(call.mask, call.key.size(2))
        return _four_dims(mask), first, end
