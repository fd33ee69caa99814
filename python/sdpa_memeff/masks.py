"""Masks described by their structure, which go in `attn_mask`. They combine with `&`, also with bool tensors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data._utils.collate import default_collate_fn_map

from sdpa_memeff._attention import sdpa_with_structured_mask
from sdpa_memeff._bits import Prepared
from sdpa_memeff._structure import MAX_LENGTH, Blocks, Device, Lengths, Structure, count, require_all

__all__ = [
    "StructuredMask",
    "block_diagonal",
    "causal",
    "documents",
    "from_offsets",
    "key_ranges",
    "prepare",
    "sliding_window",
]

_Blocks = Blocks  # The name by which older pickles look for it.
_UNBOUNDED = 2 * MAX_LENGTH  # A reach that covers the longest sequence from any diagonal.
# The forms in which `&` with a tensor arrives, in eager mode, compiled and exported.
_AND = Tensor.__and__, Tensor.bitwise_and, Tensor.__iand__, operator.and_, operator.iand
_INDEX_DTYPES = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8


class StructuredMask(Structure):
    """What the functions of this module return."""

    def __and__(self, other: "StructuredMask | Tensor") -> "StructuredMask":
        """Each query sees the keys that both allow. A bool tensor is read now, as by `prepare`."""
        if not isinstance(other, Structure | Tensor):
            return NotImplemented
        return StructuredMask._intersection([self, prepare(other) if isinstance(other, Tensor) else other])

    def __rand__(self, other: Tensor) -> "StructuredMask":
        return self.__and__(other)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.scaled_dot_product_attention:
            return sdpa_with_structured_mask(*args, **(kwargs or {}))
        if any(func is spelling for spelling in _AND):
            mask, other = args if isinstance(args[0], StructuredMask) else args[::-1]
            return mask.__and__(other)
        raise TypeError("a StructuredMask stands only for attn_mask; its materialize() method gives a tensor")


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
    of_queries = _counts("lengths", lengths)
    of_keys = of_queries if key_lengths is None else _counts("key_lengths", key_lengths)
    if len(of_keys) != len(of_queries):
        raise ValueError(f"lengths has {len(of_queries)} sequences, but key_lengths has {len(of_keys)}")
    queries = Blocks.from_lengths(of_queries, device, shared=of_queries == of_keys)
    keys = queries if queries.shared else Blocks.from_lengths(of_keys, device, shared=False)
    return StructuredMask(None, 0 if causal else None, bottom_right, (queries, keys))


def from_offsets(
    query_offsets: Tensor, key_offsets: Tensor | None = None, *, causal: bool = False, bottom_right: bool = False
) -> StructuredMask:
    """`block_diagonal` for offsets that stay on their device: sequence s lies from offsets[s] up to offsets[s + 1].

    A row before the first offset or after the last belongs to no sequence. It sees nothing, and nothing sees it.
    """
    shared = key_offsets is None or key_offsets is query_offsets
    queries = Blocks(_offsets("query_offsets", query_offsets), shared=shared)
    keys = queries if key_offsets is None or shared else Blocks(_offsets("key_offsets", key_offsets))
    if keys.starts.shape != queries.starts.shape:
        raise ValueError(f"query_offsets has {len(queries.starts)} entries, but key_offsets has {len(keys.starts)}")
    return StructuredMask(None, 0 if causal else None, bottom_right, (queries, keys))


def documents(ids: Tensor, *, causal: bool = False) -> StructuredMask:
    """Each token sees those of its own document. `ids` is [length] or [..., length].

    A document is a run of equal ids: an id that comes back after another one starts a new document. A negative id is
    padding, which sees nothing and which nothing sees.
    """
    _check_indices("ids", ids)
    runs = (ids != ids.roll(1, -1)).cumsum(-1).contiguous()
    first, end = (torch.searchsorted(runs, runs, right=right, out_int32=True) for right in (False, True))
    return _of_ranges(first, end.where(ids >= 0, first), (ids.size(-1), ids.size(-1)), causal)


def key_ranges(first: Tensor, end: Tensor) -> StructuredMask:
    """Query i sees the keys j with first[i] <= j < end[i]. The two broadcast to [queries] or [..., queries].

    A range may be empty, or reach outside the keys.
    """
    _check_indices("first", first)
    _check_indices("end", end)
    first, end = torch.broadcast_tensors(*(bound.long().clamp(0, MAX_LENGTH).int() for bound in (first, end)))
    return _of_ranges(first, end, (_unless_broadcast(first.size(-1)), None))


def prepare(mask: Tensor) -> StructuredMask:
    """Reads a bool mask once, for all layers and both passes, and keeps one bit for each entry."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(f"a mask must be a bool tensor, not {_kind(mask)}; additive values go in attention()'s bias")
    queries, keys = (1, 1, *mask.shape)[-2:]
    result = StructuredMask()
    result._prepared, result._lengths = Prepared.of(mask), (_unless_broadcast(queries), _unless_broadcast(keys))
    return result


def _of_ranges(first: Tensor, end: Tensor, lengths: Lengths, causal: bool = False) -> StructuredMask:
    result, ranges = StructuredMask(None, 0 if causal else None), torch.stack([first, end], -1)
    result._ranges, result._lengths = ranges.unsqueeze(-3) if ranges.dim() > 2 else ranges, lengths  # For all heads.
    return result


def _unless_broadcast(size: int) -> int | None:
    return None if size == 1 else size


def _counts(name: str, lengths: Sequence[int] | Tensor) -> list[int]:
    counts = [count(f"each of {name}", n) for n in (lengths.tolist() if isinstance(lengths, Tensor) else lengths)]
    if not counts:
        raise ValueError(f"{name} must hold at least one length")
    return counts


def _offsets(name: str, offsets: Tensor) -> Tensor:
    """A checked copy in int32."""
    _check_indices(name, offsets)
    if offsets.dim() != 1 or offsets.size(0) == 0:
        raise ValueError(f"{name} must be [sequences + 1], but is {list(offsets.shape)}")
    bounded = F.pad(F.pad(offsets.long(), (1, 0)), (0, 1), value=MAX_LENGTH)
    require_all(bounded[:-1] <= bounded[1:], f"{name} must never fall, and must lie between 0 and 2**29")
    return offsets.to(torch.int32, copy=True)


def _check_indices(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in _INDEX_DTYPES:
        raise TypeError(f"{name} must be a tensor of integers, not {_kind(tensor)}")
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension")


def _kind(value: object) -> object:
    return value.dtype if isinstance(value, Tensor) else type(value).__name__


def _collate(samples: Sequence[StructuredMask], **_: Any) -> StructuredMask:
    """One mask for a batch, from those of its samples."""

    def form(mask: StructuredMask) -> tuple[Any, ...]:
        has = mask._ranges is not None, mask._prepared is not None
        return mask._before, mask._after, mask._bottom_right, mask._lengths, has

    def stack(tensors: list[Tensor]) -> Tensor:
        return torch.stack([tensor[None] if tensor.dim() == 2 else tensor for tensor in tensors])

    masks = [StructuredMask._intersection([sample], as_ranges=True) for sample in samples]
    batch = masks[0]
    for sample, mask in zip(samples, masks):
        if mask._pending:
            raise ValueError(f"the mask {sample} cannot be stacked, since its length is unknown; use masks.documents")
        if form(mask) != form(batch):
            raise ValueError(f"a batch's masks must be of one kind and length, but there are {samples[0]} and {sample}")
    batch._folded = tuple({shared for mask in masks for shared in mask._folded})
    if batch._ranges is not None:
        batch._ranges = stack([mask._ranges for mask in masks if mask._ranges is not None])
    if batch._prepared is not None:
        batch._prepared = Prepared(stack([m._prepared.data for m in masks if m._prepared]), batch._prepared.keys)
    return batch


default_collate_fn_map[StructuredMask] = _collate
