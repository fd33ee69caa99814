"""A case's keys and values as a cache, in which whatever a call must not use is NaN or nonsense."""

import torch
from torch import Tensor

from fuzzer.cases import Case
from fuzzer.inputs import Inputs, guarded, lay_out


class Cache:
    """`k` and `v` are [pages, rows, heads, channels], and lack the keys that the call is to append."""

    def __init__(self, case: Case, inputs: Inputs) -> None:
        device, (pages, rows, width) = inputs.k.device, case.cache_shape()
        lengths = torch.tensor([len(keys) for _, keys in case.split], device=device)
        table = _shuffled_table(lengths, pages, rows, width) if case.page else torch.arange(pages).to(device)[:, None]
        owners = torch.repeat_interleave(lengths)
        positions = torch.arange(len(owners), device=device) - (lengths.cumsum(0) - lengths)[owners]
        slots = table[owners, positions // rows] * rows + positions % rows
        is_new = positions >= lengths[owners] - case.appended

        def cache_of(tokens: Tensor) -> Tensor:
            cache = tokens.new_full((pages * rows, *tokens.shape[1:]), torch.nan)
            return cache.index_copy_(0, slots, tokens).unflatten(0, (pages, rows))

        def placed(name: str, tokens: Tensor) -> Tensor:
            old = cache_of(tokens.masked_fill(is_new[:, None, None], torch.nan))
            return lay_out(case, name, old.transpose(1, 2)).transpose(1, 2)

        k, v = (t[0].narrow(1, case.split[0].keys.start, len(owners)).transpose(0, 1) for t in (inputs.k, inputs.v))
        self.k, self.v = placed("k_cache", k), placed("v_cache", v)
        self.new = [t[is_new].unflatten(0, (-1, case.appended)) for t in (k, v)] if case.appended else []
        self.table = guarded(case, "table", table.int()) if case.page else None
        self.lengths = guarded(case, "lengths", (lengths - case.appended).int())
        self._complete = cache_of(k), cache_of(v)

    def holds_every_key_and_no_more(self) -> bool:
        pairs = zip((self.k, self.v), self._complete)
        return all(((got == wanted) | (got.isnan() & wanted.isnan())).all() for got, wanted in pairs)


def _shuffled_table(lengths: Tensor, pages: int, rows: int, width: int) -> Tensor:
    """An entry past a sequence's end names any page, or none."""
    device, shape = lengths.device, (len(lengths), width)
    nonsense = torch.tensor([-1, -(2**31), 2**31 - 1, pages, 0, pages - 1, pages // 2], device=device)
    table = nonsense[torch.randint(len(nonsense), shape, device=device)]
    is_used = torch.arange(width, device=device) * rows < lengths[:, None]
    return table.masked_scatter_(is_used, torch.randperm(pages, device=device))
