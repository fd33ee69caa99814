"""What a model holds in place of its mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sdpa_memeff import masks
from sdpa_memeff.masks import StructuredMask

UNBOUNDED = 2**29
_ALL = slice(None)
Visible = Tensor | StructuredMask | None


def intersect(first: Any, second: Any) -> Visible:
    return second if first is None else first if second is None else first & second


class LazyMask:
    """Stands for the additive [batch, 1, queries, keys] mask of "eager", and holds only its structure.

    Most models just hand their mask to the attention function, which takes the structure. One that computes with the
    mask gets the tensor, which is made at that moment.
    """

    ndim = 4
    requires_grad = False

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        band: tuple[int, int] = (UNBOUNDED, UNBOUNDED),  # Keys before and after a diagonal that ends at the last key.
        ranges: tuple[Tensor, Tensor] | None = None,  # Or each query's first key, and the one after its last.
        rest: Visible = None,  # Bool [batch, 1, 1, keys], or a prepared mask.
        may_be_packed: bool = False,  # Whether position ids, which the mask was not given, could mark documents.
    ) -> None:
        self._shape, self.dtype, self.device = shape, dtype, device
        self._band, self._ranges, self._rest, self.may_be_packed = band, ranges, rest, may_be_packed
        self._tensor: Tensor | None = None
        self._packed: tuple[Tensor, Visible] | None = None

        bottom_right = bool(shape[2] != shape[3])
        by_place = None if ranges is None else masks.key_ranges(*ranges)
        if band == (UNBOUNDED, 0):
            by_place = masks.causal(bottom_right=bottom_right)
        elif band != (UNBOUNDED, UNBOUNDED):
            by_place = masks.sliding_window(*band, bottom_right=bottom_right)
        self.visible = intersect(by_place, rest)

    def describes(self, query: Tensor, key: Tensor) -> bool:
        """Whether `visible` is right for these, which it is not once the model has written to the tensor."""
        is_written = self._tensor is not None and (torch.compiler.is_compiling() or self._tensor._version > 0)
        return not is_written and self._shape[2] == query.size(2) and self._shape[3] == key.size(2)

    def within(self, marks: Tensor, find_documents: Callable[[], StructuredMask | None]) -> Visible:
        """`visible` within the documents that a tensor marks. They are found once for all layers."""
        if self._packed is not None and self._packed[0] is marks:
            return self._packed[1]
        mask = intersect(find_documents(), self.visible)
        if not torch.compiler.is_compiling():  # A checkpointed layer may have no side effect there.
            self._packed = marks, mask
        return mask

    def tensor(self) -> Tensor:
        if self._tensor is None and torch.compiler.is_compiling():
            self._tensor = self._materialize()
        elif self._tensor is None:
            with torch.inference_mode(False):  # An inference tensor would not count writes.
                self._tensor = self._materialize()
        return self._tensor

    def _materialize(self) -> Tensor:
        visible, zeros = self.visible, torch.zeros(self._shape, dtype=self.dtype, device=self.device)
        if isinstance(visible, StructuredMask):
            visible = visible.materialize(self._shape[2], self._shape[3], self.device)
        return zeros if visible is None else zeros.where(visible, torch.finfo(self.dtype).min)

    # What models do to a mask on its way to the attention function.

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self._shape[dim]

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "LazyMask":
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if self._tensor is not None or like.dtype != self.dtype:
            return self.tensor().to(*args, **kwargs)
        if like.device == self.device:
            return self
        ranges = tree_map_only(Tensor, lambda tensor: tensor.to(like.device), self._ranges)
        rest = None if self._rest is None else self._rest.to(like.device)
        return LazyMask(self._shape, self.dtype, like.device, self._band, ranges, rest, self.may_be_packed)

    def __getitem__(self, index: Any) -> Any:
        """Gemma 4 keeps only the last queries for its last layers."""
        count = _last_rows(index)
        if count is None or self._tensor is not None or isinstance(self._rest, StructuredMask):
            return self.tensor()[index]
        batch, heads, queries, keys = self._shape
        ranges = None if self._ranges is None else (self._ranges[0][:, -count:], self._ranges[1][:, -count:])
        shape = batch, heads, min(count, queries), keys
        return LazyMask(shape, self.dtype, self.device, self._band, ranges, self._rest)

    # All else is the tensor's.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, keywords = tree_map_only(LazyMask, LazyMask.tensor, (args, kwargs or {}))
        return func(*args, **keywords)

    __hash__ = object.__hash__


def _last_rows(index: Any) -> int | None:
    """n, for the index [:, :, -n:, :]."""
    if not (isinstance(index, tuple) and len(index) == 4 and all(isinstance(part, slice) for part in index)):
        return None
    start = index[2].start
    return -start if isinstance(start, int) and start < 0 and index == (_ALL, _ALL, slice(start, None), _ALL) else None


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.tensor(), name)(*others)


_OPERATORS = "add radd iadd sub rsub isub mul rmul imul truediv neg eq ne lt le gt ge bool len iter contains setitem"
for _name in _OPERATORS.split():
    setattr(LazyMask, f"__{_name}__", _operator(f"__{_name}__"))
