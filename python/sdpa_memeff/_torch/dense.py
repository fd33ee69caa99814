"""Any call as a plain padded batch in float32, with differentiable conversions in both directions."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from sdpa_memeff._ops import BITS, Call
from sdpa_memeff._structure import within_band


class _Rows:
    """Where the rows of each sample lie in Q, or in K and V."""

    def __init__(self, like: Tensor, length: int, starts: Tensor | None, counts: Tensor | None = None) -> None:
        self.total = like.size(2)
        self.positions = torch.arange(length, device=like.device)
        self.counts: Any = length
        self.index: Tensor | None = None
        if starts is not None:
            counts = (starts.diff() if counts is None else counts).clamp(max=length)[:, None]
            self.counts = counts[..., None, None]
            # Places past a sequence's end point at one extra row.
            self.index = torch.where(self.positions < counts, starts[:-1, None] + self.positions, self.total)

    def gather(self, packed: Tensor) -> Tensor:
        return packed if self.index is None else F.pad(packed[0], (0, 0, 0, 1))[:, self.index].transpose(0, 1)

    def scatter(self, padded: Tensor) -> Tensor:
        if self.index is None:
            return padded
        zeros = padded.new_zeros(padded.size(1), self.total + 1, padded.size(3))
        return zeros.index_add(1, self.index.flatten(), padded.transpose(0, 1).flatten(1, 2))[None, :, :-1]


def _four_dims(scores: Tensor) -> Tensor:
    return scores[(None,) * (4 - scores.dim())]


def _unpacked(bits: Tensor, keys: int) -> Tensor:
    """The bool mask, with size 1 in each dimension that was expanded."""
    bits = bits[tuple(slice(1 if stride == 0 else None) for stride in bits.stride())]
    places = 1 << torch.arange(8, dtype=torch.uint8, device=bits.device)
    return (bits.contiguous().view(torch.uint8)[..., None] & places).bool().flatten(-2)[..., :keys]


def _with_true_bound(call: Call) -> Call:
    """Raises an unverified `max_keys` to the longest sequence's keys, which waits for the GPU."""
    if not call.unverified or call.key_starts is None or call.max_keys is None or call.key_starts.size(0) < 2:
        return call
    counts = call.key_starts.diff() if call.key_counts is None else call.key_counts
    if not is_fake(counts):
        return call.replace(max_keys=max(call.max_keys, int(torch.func.debug_unwrap(counts).max())))
    widths = [t.size(-1) for t in (call.mask, call.bias) if t is not None and t.dim() > 0 and t.size(-1) != 1]
    return call.replace(max_keys=widths[0] if widths else call.key.size(2))


class Dense:
    def __init__(self, call: Call) -> None:
        self.call = call = _with_true_bound(call)
        _, heads, queries, keys = call.scores_shape
        self._group = heads // max(call.key.size(1), 1)
        self._queries = _Rows(call.query, queries, call.query_starts)
        self._keys = _Rows(call.key, keys, call.key_starts, call.key_counts)

    def to_queries(self, rows: Tensor) -> Tensor:
        return self._queries.gather(rows.float())

    def from_queries(self, rows: Tensor) -> Tensor:
        return self._queries.scatter(rows).to(self.call.query.dtype)

    def to_keys(self, rows: Tensor) -> Tensor:
        return self._keys.gather(rows.float()).repeat_interleave(self._group, 1)

    def from_keys(self, rows: Tensor) -> Tensor:
        grouped = rows.unflatten(1, (self.call.key.size(1), self._group))
        return self._keys.scatter(grouped.sum(2)).to(self.call.key.dtype)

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
        diagonal = rows + (keys.counts - queries.counts if call.bottom_right else 0)
        end = torch.where(rows < queries.counts, keys.counts, 0)
        first, end = within_band(torch.zeros_like(rows), end, diagonal, call.before, call.after)
        mask = rows.new_ones((), dtype=torch.bool) if call.mask is None else call.mask
        if mask.dtype == BITS:
            mask = _unpacked(mask, call.key.size(2))
        return _four_dims(mask), first, end
