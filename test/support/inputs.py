"""Inputs with NaN around them, and outputs with NaN in them until a kernel writes there."""

import contextlib
import ctypes

import pytest
import torch
import torch.nn.functional as F

FP32, FP16, BF16 = DTYPES = torch.float32, torch.float16, torch.bfloat16
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["fp32", "fp16", "bf16"])


def surround(tensor):
    """A copy with NaN, or True, on every side of each matrix. Its rows stay aligned, so kernels read it in place."""
    *leading, rows, columns = tensor.shape
    filler = True if tensor.dtype == torch.bool else torch.nan
    frame = tensor.new_full((*leading, rows + 2, (columns // 16 + 1) * 16), filler)
    return frame[..., 1:-1, :columns].copy_(tensor)


class Inputs:
    def __init__(self, device):
        self.device = device

    def randn(self, *shape, dtype=BF16, std=1.0):
        return surround((torch.randn(shape, device=self.device) * std).to(dtype))

    def coin(self, *shape, p=0.7):
        return torch.rand(shape, device=self.device) < p

    def int32(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def slopes(self, *shape):
        return torch.rand(shape, device=self.device) / 32

    def sinks(self, *shape, dtype=FP32):
        """Large enough to take a good share of a row of some hundred keys."""
        return (torch.randn(shape, device=self.device) + 5).to(dtype)

    def ranges(self, *leading, queries, keys, longest=150):
        """[..., 1, queries, 2] in no order. Some are empty, and some reach past either end."""
        first = torch.randint(-20, keys, (*leading, 1, queries), device=self.device)
        return torch.stack([first, first + torch.randint_like(first, -10, longest)], -1).int()

    def pages(self, k, v, counts, page_size):
        """K and V as caches of shuffled pages, and their table. Unused slots hold NaN, and unused entries -1."""
        batch, keys, counts = k.size(0), k.size(2), self.int32(counts)
        width = -(-keys // page_size)
        table = torch.randperm(batch * width, device=self.device)
        is_unused = torch.arange(width * page_size, device=self.device) >= counts[:, None]

        def cache(rows):
            padded = F.pad(rows, (0, 0, 0, width * page_size - keys)).transpose(1, 2)
            slots = padded.masked_fill(is_unused[..., None, None], torch.nan)
            return slots.reshape(-1, page_size, *slots.shape[2:])[table.argsort()].transpose(1, 2)

        entries = table.view(batch, width).masked_fill(is_unused[:, ::page_size], -1).int()
        return cache(k), cache(v), {"block_table": entries, "key_counts": counts}

    def qkv(self, batch, heads, queries, keys, head_dim, dtype=BF16, *, key_heads=None, value_dim=None):
        return [
            self.randn(batch, heads, queries, head_dim, dtype=dtype),
            self.randn(batch, key_heads or heads, keys, head_dim, dtype=dtype),
            self.randn(batch, key_heads or heads, keys, value_dim or head_dim, dtype=dtype),
        ]

    def additive(self, visible, dtype, hidden=-torch.inf):
        """The additive form of a bool mask."""
        return surround(torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, hidden))


def _poison_cuda_cache():
    place = torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream
    sizes = []
    for segment in torch.cuda.memory_snapshot():
        if (segment["device"], segment["stream"]) == place and not any(segment["segment_pool_id"]):
            for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
                # A request above 1 MiB never takes a block from a segment of small ones.
                sizes += [2**20, size - 2**20] if segment["segment_type"] == "small" and size > 2**20 else [size]
    blocks = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sorted(sizes, reverse=True)]
    for block in blocks:
        block.fill_(0xFF)


@contextlib.contextmanager
def poisoned_memory(device):
    """Makes new tensors start with all bits set, which is NaN in every float type."""
    if torch.device(device).type == "cuda":
        _poison_cuda_cache()
        yield
        return
    mallopt, m_perturb = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None), -6
    mallopt(m_perturb, 0x100)  # glibc fills new blocks with the complement of the low byte.
    try:
        yield
    finally:
        mallopt(m_perturb, 0)
