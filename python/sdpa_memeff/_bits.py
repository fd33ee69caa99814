"""A bool mask that has been read once, and is kept with one bit for each entry."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from sdpa_memeff import _devices, _library
from sdpa_memeff._ops import BITS, ops


@dataclasses.dataclass(frozen=True, eq=False)
class Prepared:
    data: Tensor  # [..., queries, words] of BITS. A mask that the kernels cannot pack stays bool.
    keys: int

    @staticmethod
    def of(mask: Tensor) -> "Prepared":
        """Shares no memory with `mask`."""
        if not torch.compiler.is_compiling():
            _library.require()
        mask = torch.atleast_2d(mask)
        mask = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride()[:-1])]
        keys = mask.size(-1)
        can_pack = keys != 1 and _devices.has_kernels(mask.device)  # Bits do not broadcast over the keys.
        return Prepared(ops.pack_mask.default(mask) if can_pack else mask.clone(), keys)

    def __and__(self, other: "Prepared") -> "Prepared":
        if self.data.dtype != BITS or other.data.dtype != BITS:
            return Prepared.of(unpack(self.data, self.keys) & unpack(other.data, other.keys))
        return Prepared((self.data.int() & other.data.int()).to(BITS), self.keys)  # PyTorch has no `&` for uint32.

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain pickle cannot load a tensor of uint32."""
        return _restore, (self.data.view(torch.int32) if self.data.dtype == BITS else self.data, self.keys)


def _restore(data: Tensor, keys: int) -> Prepared:
    return Prepared(data.view(BITS) if data.dtype == torch.int32 else data, keys)


def unpack(mask: Tensor, keys: int) -> Tensor:
    """The bool form of one of the op's masks, with size 1 in each dimension along which bits were expanded."""
    if mask.dtype != BITS:
        return mask
    words = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride())].to(torch.int32)
    places = torch.arange(8, dtype=torch.uint8, device=mask.device)
    octets = (words[..., None] >> 8 * places[:4]).to(torch.uint8)
    return (octets[..., None] >> places & 1).bool().flatten(-3)[..., :keys]
