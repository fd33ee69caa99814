"""A workload's tensors, the step that is timed on them, and its error."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workloads import BF16, FP16, FP32, Workload, offsets
from sdpa_memeff._diagnostics.measure import median_ms, peak_mib, relative_error

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, float], Tensor]

AGREEMENT = {BF16: 2e-2, FP16: 3e-3, FP32: 1e-5}
H100_FLOPS, H100_BYTES_PER_SECOND = 800e12, 3.0e12  # Measured ceilings. fp32 is priced as three 16-bit products.


def sdpa(w: Workload, helped: bool = False) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
        if helped and mask is not None:
            mask = mask.contiguous()
        if helped and w.kv_heads:
            k, v = (t.repeat_interleave(w.heads // w.kv_heads, 1) for t in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, w.causal, enable_gqa=k.size(1) != q.size(1))

    return attend


class Trial:
    """One workload's tensors, the same each time it is built, and the measurements made on them."""

    def __init__(self, w: Workload, device: torch.device) -> None:
        self.w, self.device = w, device
        torch.manual_seed(0)
        with device:  # Only here, because a device context slows every call made under it.
            self.inputs = w.tensors()
            self.grad = torch.randn(w.batch, w.q_len, w.heads, w.v_dim or w.dim, dtype=w.dtype).transpose(1, 2)
            self.expected = self.in_float64()
        self.leaves = [t for t in self.inputs if t is not None and t.requires_grad]

    def in_float64(self) -> list[Tensor]:
        """The output, and dQ when training, of the last sample's last head."""
        w, mask = self.w, self.inputs[3]
        q, k, v = (t[-1, -1].detach().double().requires_grad_() for t in self.inputs[:3])
        scores = q @ k.T * w.dim**-0.5
        if w.causal:
            scores = scores.masked_fill(offsets(w) < w.k_len - w.q_len, -torch.inf)
        if mask is not None:
            mask = mask.detach()[-1, -1]
            scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        blind = scores.isneginf().all(-1, keepdim=True)
        out = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0) @ v
        return [out.detach(), *(torch.autograd.grad(out, q, self.grad[-1, -1].double()) if w.train else ())]

    def floor_ms(self) -> float:
        """On an H100, the larger of the arithmetic time for visible pairs and the time to move each tensor once."""
        w, (q, k, v, mask) = self.w, self.inputs
        pairs, keys, mask_bytes = (0.5 if w.causal else 1.0), 1.0, 0
        if mask is not None:
            visible = mask if mask.dtype == torch.bool else mask > -1e3
            pairs, keys = visible.sum().item() / visible.numel(), visible.any(-2).float().mean().item()
            mask_bytes = mask.untyped_storage().nbytes() * (3 if w.mask_grad else 1)
        per_pair = 2 * (q.size(-1) + v.size(-1)) + (2 * (3 * q.size(-1) + 2 * v.size(-1)) if w.train else 0)
        flops = w.batch * w.heads * w.q_len * w.k_len * pairs * per_pair * (3 if w.dtype == FP32 else 1)
        moved = (2 * q.nbytes + keys * (k.nbytes + v.nbytes)) * (3 if w.train else 1) + mask_bytes
        return 1e3 * max(flops / H100_FLOPS, moved / H100_BYTES_PER_SECOND)

    def step(self, attend: Attend, dropout: float) -> list[Tensor]:
        out = attend(*self.inputs, dropout)
        return [out, *(torch.autograd.grad(out, self.leaves, self.grad) if self.w.train else ())]

    def samples(self, attend: Attend) -> list[Tensor]:
        """Every 101st element of the output and of each gradient."""
        return [t.detach().flatten()[::101].double() for t in self.step(attend, 0.0)]

    def error(self, attend: Attend) -> float:
        """Against `in_float64`."""
        return relative_error([t[-1, -1] for t in self.step(attend, 0.0)], self.expected)

    def measure(self, attend: Attend, helped: bool = False) -> dict[str, Any]:
        return {
            "error": self.error(attend),
            "peak_mib": peak_mib(lambda: self.step(attend, self.w.dropout), self.device),
            "ms": median_ms(lambda: self.step(attend, self.w.dropout), self.device),
            "helped": helped,
        }
