"""Which keys a query sees: the contents of a mask object, and how two of them intersect."""

import copy
import dataclasses
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from sdpa_memeff._bits import Prepared, unpack

Device = torch.device | str | None
Lengths = tuple[int | None, int | None]  # Of the queries and of the keys. None is any.
Self = TypeVar("Self", bound="Structure")

MAX_LENGTH = 2**29


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    """Sequences laid end to end. The host keeps what it knows of their lengths, and never asks the GPU for more."""

    starts: Tensor  # int32 [sequences + 1]
    longest: int | None = None
    total: int | None = None
    shared: bool = False  # The queries and the keys are divided alike, so every sequence lies on the main diagonal.

    @staticmethod
    def from_lengths(lengths: list[int], device: Device, shared: bool) -> "Blocks":
        starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
        return Blocks(starts, max(lengths), sum(lengths), shared)


class Structure:
    """The keys that a band within each of some sequences, a range for each row and a tensor all allow.

    It never changes. It is no dataclass, because training frameworks take those apart. Pickles hold the names of its
    attributes, and get the class's value for one that they lack.
    """

    _ranges: Tensor | None = None  # int32 [..., queries, 2]: each row's first key, and the one after its last.
    _prepared: Prepared | None = None
    _lengths: Lengths = None, None  # What those two were made for.
    _pending: tuple["Structure", ...] = ()  # Further bands and sequences, which wait for the lengths of a call.
    _folded: tuple[bool, ...] = ()  # Blocks.shared, of each division into sequences that went into the ranges.

    def __init__(
        self,
        _before: int | None = None,
        _after: int | None = None,
        _bottom_right: bool = False,
        _blocks: tuple[Blocks, Blocks] | None = None,
    ) -> None:
        self._before = _before  # How many keys a query sees on each side of its diagonal. None is all of them.
        self._after = _after
        self._bottom_right = _bottom_right
        self._blocks = _blocks  # Of the queries and of the keys.

    def materialize(self, queries: int, keys: int, device: Device = None) -> Tensor:
        """The equivalent bool tensor, [..., queries, keys], which is True where a query sees a key."""
        first, end = self._key_ranges(queries, keys, device)
        visible, dense = between(first, end, keys), self._dense_part(first.device)
        return visible if dense is None else visible & dense

    def to(self: Self, *args: Any, **kwargs: Any) -> Self:
        """The same mask on another device. It takes the arguments of `Tensor.to`, and ignores a dtype."""
        device = torch.empty(0, device=_device_of([self])).to(*args, **kwargs).device
        if all(tensor.device == device for tensor in self._tensors()):
            return self
        return self._map(lambda tensor: tensor.to(device, non_blocking=kwargs.get("non_blocking", False)))

    def pin_memory(self: Self) -> Self:
        """The same mask in pinned memory. A DataLoader calls this."""
        return self._map(lambda tensor: tensor.pin_memory())

    def _tensors(self) -> list[Tensor]:
        tensors = [blocks.starts for blocks in self._blocks or ()]
        tensors += [] if self._ranges is None else [self._ranges]
        tensors += [] if self._prepared is None else [self._prepared.data]
        return tensors + [tensor for term in self._pending for tensor in term._tensors()]

    def _map(self: Self, function: Callable[[Tensor], Tensor]) -> Self:
        mapped = copy.copy(self)  # A subclass may have any constructor.
        if self._blocks is not None:
            queries, keys = (Blocks(function(b.starts), b.longest, b.total, b.shared) for b in self._blocks)
            mapped._blocks = queries, keys
        if self._ranges is not None:
            mapped._ranges = function(self._ranges)
        if self._prepared is not None:
            mapped._prepared = Prepared(function(self._prepared.data), self._prepared.keys)
        mapped._pending = tuple(term._map(function) for term in self._pending)
        return mapped

    @classmethod
    def _intersection(
        cls: type[Self],
        masks: Sequence["Structure"],
        lengths: Lengths = (None, None),
        device: torch.device | None = None,
        as_ranges: bool = False,
    ) -> Self:
        """What all of them allow, in the op's terms as far as the known lengths permit.

        The op takes one band, and beside it either sequences or else ranges and a tensor. All other terms become
        ranges. `as_ranges` asks that of the sequences in any case.
        """
        device = device or _device_of(masks)
        result = cls()
        for mask in masks:
            lengths = _common_lengths(lengths, mask._known_lengths())
        for mask in masks:
            result._folded = (*result._folded, *mask._folded)
            if mask._ranges is not None:
                result._narrow(mask._ranges.to(device))
            if mask._prepared is not None:
                prepared = Prepared(mask._prepared.data.to(device), mask._prepared.keys)
                result._prepared = prepared if result._prepared is None else result._prepared & prepared
        result._lengths = queries, keys = lengths

        terms = [term for mask in masks for term in (mask, *mask._pending)]
        band, *others = _merge_bands(terms, is_square=queries is not None and queries == keys)
        result._before, result._after, result._bottom_right = band._before, band._after, band._bottom_right
        if len(others) == 1 and not as_ranges and not result._needs_dense_rows() and result._take_sequences(others[0]):
            return result
        for term in others:
            if queries is None or (keys is None and term._blocks is None):
                result._pending = (*result._pending, term)
                continue
            result._narrow(torch.stack(term._band_ranges(queries, keys or 0, device), -1).int())
            if term._blocks is not None:
                result._folded = (*result._folded, term._blocks[0].shared)
        return result

    def _narrow(self, ranges: Tensor) -> None:
        if self._ranges is not None:
            first, end = self._ranges.unbind(-1)
            ranges = torch.stack([first.maximum(ranges[..., 0]), end.minimum(ranges[..., 1])], -1)
        self._ranges = ranges

    def _take_sequences(self, term: "Structure") -> bool:
        """Beside sequences a band follows each one's diagonal, so they are taken only where that changes nothing."""
        if term._blocks is None or (self._has_band() and (self._bottom_right or not term._blocks[0].shared)):
            return False
        self._blocks = term._blocks
        if term._has_band():
            self._before, self._after, self._bottom_right = term._before, term._after, term._bottom_right
        return True

    def _has_band(self) -> bool:
        return self._before is not None or self._after is not None

    def _needs_dense_rows(self) -> bool:
        return self._ranges is not None or self._prepared is not None

    def _op_arguments(
        self, query: Tensor, key: Tensor, has_bias: bool = False, has_slopes: bool = False
    ) -> dict[str, Any]:
        """The same in the terms of sdpa_memeff::attend."""
        if self._blocks is None and not self._pending and not self._needs_dense_rows():
            return {"before": self._before, "after": self._after, "bottom_right": self._bottom_right}
        queries, keys, device = query.size(-2), key.size(-2), query.device
        self._check_lengths(queries, keys)
        mask = self
        if self._pending or (has_bias and self._blocks is not None):
            mask = Structure._intersection([self], (queries, keys), device, as_ranges=has_bias)
        if has_slopes and mask._folded and (queries != keys or not all(mask._folded)):
            raise NotImplementedError(
                "alibi_slopes follow each sequence's diagonal. Where the queries and the keys are divided differently, "
                "they must be [heads], with no bias and no other mask beside the offsets"
            )

        arguments: dict[str, Any] = {"before": mask._before, "after": mask._after, "bottom_right": mask._bottom_right}
        if mask._blocks is not None:
            of_queries, of_keys = mask._blocks
            arguments.update(query_starts=of_queries.starts.to(device), max_queries=of_queries.longest)
            arguments.update(key_starts=of_keys.starts.to(device), max_keys=of_keys.longest)
        if mask._ranges is not None:
            arguments["key_ranges"] = mask._ranges.to(device)
        if mask._prepared is not None:
            arguments["mask"] = mask._prepared.data.to(device)
        return arguments

    def _key_ranges(self, queries: int, keys: int, device: Device) -> tuple[Tensor, Tensor]:
        """[..., queries]: the first key that all but the tensor allow, and the one after the last."""
        self._check_lengths(queries, keys)
        device = device or _device_of([self])
        first, end = self._band_ranges(queries, keys, device)
        others = [term._band_ranges(queries, keys, device) for term in self._pending]
        if self._ranges is not None:
            others.append((self._ranges[..., 0].to(device), self._ranges[..., 1].to(device)))
        for other_first, other_end in others:
            first, end = first.maximum(other_first), end.minimum(other_end)
        return first, end

    def _band_ranges(self, queries: int, keys: int, device: Device) -> tuple[Tensor, Tensor]:
        """The same for the band and the sequences alone. With sequences, `keys` does not matter."""
        rows = torch.arange(queries, device=device)
        if self._blocks is None:
            first, end = torch.zeros_like(rows), torch.full_like(rows, keys)
            diagonal = rows + (keys - queries if self._bottom_right else 0)
        else:
            query_starts, key_starts = (blocks.starts.to(device) for blocks in self._blocks)
            first, end, diagonal = within_sequences(rows, query_starts, key_starts, self._bottom_right)
        return within_band(first, end, diagonal, self._before, self._after)

    def _dense_part(self, device: torch.device) -> Tensor | None:
        return None if self._prepared is None else unpack(self._prepared.data.to(device), self._prepared.keys)

    def _known_lengths(self) -> Lengths:
        if self._blocks is None or self._blocks[0].total is None:
            return self._lengths
        return self._blocks[0].total, self._blocks[1].total

    def _check_lengths(self, queries: int, keys: int) -> None:
        own_queries, own_keys = own = self._known_lengths()
        if (own_queries is not None and own_queries != queries) or (own_keys is not None and own_keys != keys):
            claim = "the mask was made for" if self._blocks is None else "the block-diagonal mask's lengths add up to"
            raise ValueError(f"{claim} {_describe(own)}, but there are {_describe((queries, keys))}")

    def __repr__(self) -> str:
        parts = [] if self._blocks is None else [f"{len(self._blocks[0].starts) - 1} blocks"]
        if self._before is None and self._after == 0:
            parts.append("causal")
        elif self._has_band():
            before, after = ("all" if reach is None else reach for reach in (self._before, self._after))
            parts.append(f"window of {before} before and {after} after")
        parts += ["bottom right"] * self._bottom_right
        if self._ranges is not None:
            parts.append(f"ranges {'x'.join(map(str, self._ranges.shape[:-1]))}")
        if self._prepared is not None:
            parts.append(f"prepared {'x'.join(map(str, (*self._prepared.data.shape[:-1], self._prepared.keys)))}")
        return " & ".join([f"<{', '.join(parts)}>", *map(repr, self._pending)])


def _merge_bands(terms: Sequence[Structure], is_square: bool) -> list[Structure]:
    """The same bands and sequences in as few terms as can be. The first is a band alone, and may hide nothing."""
    top_left, bottom_right, sequences = Structure(), Structure(_bottom_right=True), []
    for term in terms:
        if term._blocks is not None and not term._blocks[0].shared:
            sequences.append(Structure(term._before, term._after, term._bottom_right, term._blocks))
            continue
        if term._blocks is not None:
            sequences.append(Structure(_blocks=term._blocks))
        band = bottom_right if term._bottom_right and term._blocks is None and not is_square else top_left
        band._before, band._after = _shorter(band._before, term._before), _shorter(band._after, term._after)
    bands = [band for band in (top_left, bottom_right) if band._has_band()]
    return [*(bands or [top_left]), *sequences]


def _shorter(reach: int | None, other: int | None) -> int | None:
    return other if reach is None else reach if other is None else min(reach, other)


def _common_lengths(one: Lengths, other: Lengths) -> Lengths:
    if any(a is not None and b is not None and a != b for a, b in zip(one, other)):
        raise ValueError(f"a mask for {_describe(one)} cannot go with one for {_describe(other)}")
    return other[0] if one[0] is None else one[0], other[1] if one[1] is None else one[1]


def _describe(lengths: Lengths) -> str:
    return " and ".join(f"{n} {name}" for n, name in zip(lengths, ("queries", "keys")) if n is not None)


def _device_of(masks: Sequence[Structure]) -> torch.device:
    """Where their tensors are. Those on the CPU follow the others."""
    tensors = [tensor for mask in masks for tensor in mask._tensors()]
    return ([tensor for tensor in tensors if not tensor.is_cpu] or tensors or [torch.empty(0)])[0].device


def within_sequences(
    rows: Tensor, query_starts: Tensor, key_starts: Tensor, bottom_right: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """For each row, its sequence's range of keys and its diagonal. A row in no sequence gets an empty range."""
    passed = torch.searchsorted(query_starts, rows, right=True)
    own, following = (passed - 1).clamp(min=0), passed.clamp(max=query_starts.size(0) - 1)
    first, end = key_starts[own], key_starts[following]
    return first, end, rows + (end - query_starts[following] if bottom_right else first - query_starts[own])


def within_band(
    first: Tensor, end: Tensor, diagonal: Tensor, before: int | None, after: int | None
) -> tuple[Tensor, Tensor]:
    """Narrows each query's range of keys to the band around its diagonal."""
    return (
        first if before is None else first.maximum(diagonal - before),
        end if after is None else end.minimum(diagonal + after + 1),
    )


def between(first: Tensor, end: Tensor, keys: int) -> Tensor:
    """The bool mask of these ranges."""
    columns = torch.arange(keys, device=first.device)
    return (first[..., None] <= columns) & (columns < end[..., None])


def count(name: str, value: int) -> int:
    if not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{name} must not be negative, but is {value}")
    return value if isinstance(value, int) else operator.index(value)


def require_all(condition: Tensor, message: str) -> None:
    """Raises on the CPU. On a GPU it is a device-side assertion, for which the host does not wait."""
    if not torch.compiler.is_compiling():
        condition = torch.func.debug_unwrap(condition)  # vmap has no rule for an assertion.
    elif torch._C._are_functorch_transforms_active():
        return
    torch._assert_async(condition.all(), f"sdpa_memeff: {message}")
