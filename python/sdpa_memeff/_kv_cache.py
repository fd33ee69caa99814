"""A cache of keys and values as pages, [pages, page_size, heads, dim], and a table of each sequence's pages."""

import torch
from torch import Tensor

from sdpa_memeff._structure import count, require_all


def table_of(batch: int, cache: Tensor, cache_batch_idx: Tensor | None, block_table: Tensor | None) -> Tensor:
    """In a cache that is not paged, each sample is one page."""
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx cannot go with block_table; index the table instead")
        _check_integers("block_table", block_table, 2, batch, cache)
        return block_table
    if cache_batch_idx is not None:
        _check_integers("cache_batch_idx", cache_batch_idx, 1, batch, cache)
        return cache_batch_idx.unsqueeze(1)
    if cache.size(0) < batch:
        raise ValueError(f"q has {batch} samples, but the cache has only {cache.size(0)}")
    return torch.arange(batch, dtype=torch.int32, device=cache.device).unsqueeze(1)


def counts_of(cache_seqlens: int | Tensor | None, table: Tensor, cache: Tensor) -> Tensor:
    """How many keys each sequence has. None is as many as it has room for."""
    if isinstance(cache_seqlens, Tensor):
        _check_integers("cache_seqlens", cache_seqlens, 1, table.size(0), cache)
        return cache_seqlens
    room = table.size(1) * cache.size(1)
    length = room if cache_seqlens is None else count("cache_seqlens", cache_seqlens)
    if length > room:
        raise ValueError(f"cache_seqlens is {length}, but the cache has room for {room} keys in each sequence")
    return table.new_full((table.size(0),), length)


def append(k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, table: Tensor, counts: Tensor) -> Tensor:
    """Writes k and v behind each sequence's keys, and returns the new counts.

    In eager mode on a GPU, the assertions of `gather` and of indexing catch a place outside the table or the cache.
    """
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        shape = [table.size(0), k.size(1) if k.dim() == 4 else "length", *cache.shape[2:]]
        if list(new.shape) != shape or new.dtype != cache.dtype or new.device != cache.device:
            raise ValueError(
                f"{name} must be {cache.dtype} {shape} on {cache.device}, but is {new.dtype} {list(new.shape)} on "
                f"{new.device}"
            )
    (pages, page_size), added = k_cache.shape[:2], k.size(1)
    if v_cache.shape[:2] != k_cache.shape[:2]:
        raise ValueError(f"k_cache is {list(k_cache.shape)}, but v_cache is {list(v_cache.shape)}")
    places = counts.unsqueeze(1) + torch.arange(added, device=counts.device)
    checks_are_free = places.is_cpu or torch.compiler.is_compiling()
    if checks_are_free:
        require_all((places >= 0) & (places < table.size(1) * page_size), "the cache has no room for k and v")
    page = table.gather(1, places // page_size)
    if checks_are_free:
        require_all((page >= 0) & (page < pages), "the page for k and v lies outside the cache")
    slots = page.long() % 2**32, places % page_size  # A negative page must fail, and not count from the end.
    k_cache[slots], v_cache[slots] = k.detach(), v.detach()
    return counts + added


def _check_integers(name: str, tensor: Tensor, dims: int, batch: int, cache: Tensor) -> None:
    if tensor.dtype != torch.int32 or tensor.dim() != dims or tensor.size(0) != batch or tensor.device != cache.device:
        raise ValueError(
            f"{name} must be int32 [{batch}{', pages' * (dims - 1)}] on {cache.device}, but is {tensor.dtype} "
            f"{list(tensor.shape)} on {tensor.device}"
        )
