"""Attention calls as real models make them: sizes, memory layouts and masks.

The forms were recorded from transformers 5.17, diffusers, timm and torch.nn.
Batch sizes and the spread of sample lengths are our own choices.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    heads: int
    q_len: int
    k_len: int
    dim: int
    dtype: torch.dtype = BF16
    mask: Callable[["Workload"], Tensor] | None = None
    train: bool = False
    mask_grad: bool = False
    causal: bool = False
    dropout: float = 0.0
    kv_heads: int | None = None
    v_dim: int | None = None
    layout: str = "blhd"  # blhd, bhld, or cache (q is blhd, k and v are bhld)
    score_std: float = 3.0  # Trained models have 2 to 5 in most layers.

    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        def make(heads: int, length: int, dim: int, token_major: bool, std: float = 1.0) -> Tensor:
            shape = (self.batch, length, heads, dim) if token_major else (self.batch, heads, length, dim)
            tensor = torch.randn(shape, dtype=self.dtype).mul_(std)
            return (tensor.transpose(1, 2) if token_major else tensor).requires_grad_(self.train)

        kv_heads = self.kv_heads or self.heads
        q = make(self.heads, self.q_len, self.dim, self.layout != "bhld", self.score_std)
        k = make(kv_heads, self.k_len, self.dim, self.layout == "blhd")
        v = make(kv_heads, self.k_len, self.v_dim or self.dim, self.layout == "blhd")
        return q, k, v, self.mask(self).requires_grad_(self.mask_grad) if self.mask else None


def offsets(w: Workload) -> Tensor:
    """Query position minus key position, with the last query on the last key."""
    return torch.arange(w.k_len - w.q_len, w.k_len)[:, None] - torch.arange(w.k_len)


def right_pad(w: Workload) -> Tensor:
    lengths = torch.linspace(w.k_len, w.k_len / 4, w.batch).round()
    return (torch.arange(w.k_len) < lengths[:, None])[:, None, None]


def left_pad(w: Workload) -> Tensor:
    return right_pad(w).flip(-1)


def padded(w: Workload) -> Tensor:
    return right_pad(w).repeat(1, 1, w.q_len, 1)


def causal(w: Workload) -> Tensor:
    return (offsets(w) >= 0)[None, None]


def window(w: Workload, size: int) -> Tensor:
    return causal(w) & (offsets(w) < size)


def documents(w: Workload, lengths: list[int]) -> Tensor:
    owner = torch.repeat_interleave(torch.tensor(lengths))
    return causal(w) & (owner[:, None] == owner)


def additive(w: Workload, visible: Tensor, hidden: float | None = None) -> Tensor:
    fill = torch.finfo(w.dtype).min if hidden is None else hidden
    return torch.zeros(visible.shape, dtype=w.dtype).masked_fill(~visible, fill)


def bias(w: Workload, batch: int) -> Tensor:
    return torch.randn(batch, w.heads, w.q_len, w.k_len, dtype=w.dtype)


def heads_innermost_bias(w: Workload, batch: int) -> Tensor:
    return torch.randn(batch, w.q_len, w.k_len, w.heads, dtype=w.dtype).permute(0, 3, 1, 2)


def t5_bias(w: Workload) -> Tensor:
    return heads_innermost_bias(w, w.batch).masked_fill_(~right_pad(w), torch.finfo(w.dtype).min)


def static_cache(w: Workload) -> Tensor:
    start = torch.linspace(0, 750, w.batch).round()[:, None]
    keys = torch.arange(w.k_len)
    return ((keys >= start) & (keys <= 1000))[:, None, None]


def text_hole(w: Workload) -> Tensor:
    visible = torch.ones(w.batch, 1, 1, w.k_len, dtype=torch.bool)
    visible[1:, ..., 31:117] = False
    return visible


W = Workload
# fmt: off
SUITES: dict[str, list[Workload]] = {
    "mask": [
        W("bert-finetune", 32, 12, 512, 512, 64, mask=padded, dropout=0.1, train=True),
        W("modernbert-local", 4, 12, 8192, 8192, 64, mask=lambda w: right_pad(w) & (offsets(w).abs() <= 64)),
        W("t5-cross", 16, 12, 114, 512, 64, mask=lambda w: additive(w, padded(w)), dropout=0.1, train=True),
        W("gpt2-padded", 8, 12, 1024, 1024, 64, mask=lambda w: causal(w) & right_pad(w), dropout=0.1, train=True),
        W("llama-prefill", 8, 32, 2043, 2043, 128, mask=lambda w: causal(w) & left_pad(w), layout="cache"),
        W("llama-sft-gqa", 4, 32, 2048, 2048, 128, mask=lambda w: causal(w) & right_pad(w), kv_heads=8, train=True),
        W("qwen-packed", 1, 28, 8192, 8192, 128, train=True, layout="cache",
          mask=lambda w: documents(w, [1900, 350, 1200, 90, 2500, 640, 1000, 512])),
        W("llama-chunk", 1, 32, 512, 8192, 128, mask=causal, layout="cache"),
        W("mistral-window", 1, 32, 16384, 16384, 128, mask=lambda w: window(w, 4096), layout="cache"),
        W("gemma3-local", 2, 8, 4096, 4096, 256, train=True, layout="cache",
          mask=lambda w: window(w, 1024).expand(w.batch, -1, -1, -1)),
        W("deepseek-mla", 2, 16, 4096, 4096, 192, v_dim=128, train=True, layout="bhld",
          mask=lambda w: causal(w) & right_pad(w)),
        W("pixart-cross", 2, 16, 4096, 300, 72, FP16,
          mask=lambda w: additive(w, right_pad(w), -10000.0).repeat(1, w.heads, 1, 1)),
        W("qwen-image", 2, 24, 4213, 4213, 128, mask=text_hole, train=True),
    ],
    "bias": [
        W("t5-encoder", 16, 12, 512, 512, 64, mask=t5_bias, mask_grad=True, dropout=0.1, train=True),
        W("t5-xxl", 1, 64, 512, 512, 64, mask=lambda w: heads_innermost_bias(w, 1)),
        W("beit", 64, 12, 197, 197, 64, mask=lambda w: bias(w, 1), mask_grad=True, train=True),
        W("swin-shifted", 4096, 3, 49, 49, 32, mask=lambda w: bias(w, w.batch), mask_grad=True, train=True),
        W("pair-bias", 384, 4, 384, 384, 32, mask=lambda w: bias(w, 1), mask_grad=True, train=True),
        W("alibi-4k", 4, 16, 4096, 4096, 128, mask=lambda w: bias(w, 1), train=True),
    ],
    "fp32": [
        W("megatron-fp32", 2, 12, 2048, 2048, 128, FP32, causal=True, dropout=0.1, train=True),
        W("minilm", 128, 12, 173, 173, 32, FP32, mask=padded),
        W("dinov2", 8, 16, 1370, 1370, 64, FP32),
        W("sam-global", 1, 12, 4096, 4096, 64, FP32, mask=lambda w: bias(w, 1)),
        W("sd-vae", 1, 1, 16384, 16384, 512, FP32),
        W("nn-encoder", 32, 8, 300, 300, 64, FP32, dropout=0.1, train=True,
          mask=lambda w: additive(w, right_pad(w), -torch.inf).repeat(1, w.heads, 1, 1)),
        W("protenix", 48, 16, 384, 384, 48, FP32, mask_grad=True, train=True,
          mask=lambda w: heads_innermost_bias(w, 1)),
    ],
    "decode": [
        W("decode-padded", 8, 32, 1, 2044, 128, mask=left_pad, layout="bhld"),
        W("decode-static", 8, 32, 1, 4096, 128, mask=static_cache, layout="bhld"),
        W("decode-gqa-32k", 2, 32, 1, 32768, 128, mask=left_pad, kv_heads=8, layout="bhld"),
        W("speculate-5", 1, 32, 5, 8197, 128, mask=causal, layout="bhld"),
    ],
    "plain": [
        W("d64-8k", 2, 32, 8192, 8192, 64),
        W("d128-8k", 2, 16, 8192, 8192, 128),
        W("d256-8k", 2, 8, 8192, 8192, 256),
        W("d128-8k-causal", 2, 16, 8192, 8192, 128, causal=True),
        W("d64-8k-train", 2, 32, 8192, 8192, 64, train=True),
        W("d128-8k-train", 2, 16, 8192, 8192, 128, train=True),
        W("d128-8k-causal-train", 2, 16, 8192, 8192, 128, causal=True, train=True),
        W("megatron-bf16", 4, 12, 2048, 2048, 128, causal=True, dropout=0.1, train=True),
        W("sd15-unet", 8, 8, 4096, 4096, 40, FP16),
    ],
    "shape": [
        W("vit-b16", 128, 12, 197, 197, 64, train=True),
        W("sdxl-cross", 4, 10, 4096, 77, 64, train=True),
        W("animatediff", 8192, 8, 16, 16, 40, FP16),
        W("gemma4-global", 1, 8, 4096, 4096, 512, causal=True, layout="cache"),
    ],
    "worst": [  # The kinds of call on which a random search found us slowest.
        W("short-d192-cross-train", 8, 16, 4096, 77, 192, train=True),
        W("short-d256-cross", 16, 16, 2048, 77, 256),
        W("short-d64", 512, 12, 128, 128, 64),
        W("wide-fp32", 64, 8, 128, 128, 256, FP32, train=True),
        W("wide-fp32-bias", 64, 8, 128, 128, 256, FP32, mask=lambda w: bias(w, 1), mask_grad=True, train=True),
        W("wide-fp32-decode", 16, 8, 1, 2048, 512, FP32),
    ],
}
# fmt: on
