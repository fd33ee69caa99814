"""Calls of F.scaled_dot_product_attention as hypothesis draws them, well formed or not."""

import dataclasses

import torch
from hypothesis import strategies as st

from support import BF16, FP16, FP32, sdpa


def _in_layout(tensor, layout):
    if layout == "tokens" and tensor.dim() > 2:
        return tensor.transpose(-2, -3).contiguous().transpose(-2, -3)
    if layout == "sequence_first" and tensor.dim() > 2:  # As nn.MultiheadAttention has it.
        return tensor.movedim(-2, 0).contiguous().movedim(0, -2)
    if layout == "sliced":  # From a fused projection.
        return torch.cat([tensor] * 3, -1)[..., : tensor.size(-1)]
    return tensor.mT.contiguous().mT if layout == "transposed" else tensor


@dataclasses.dataclass(frozen=True)
class Call:
    dtype: torch.dtype = FP32
    leading: tuple = (2, 4)  # The query's dimensions before its last two.
    key_leading: tuple = (2, 4)
    queries: int = 24
    keys: int = 24
    head_dim: int = 16
    value_dim: int = 16
    layouts: tuple = ("heads",) * 3
    mask: str = "none"  # Or "bool", "additive", "finfo_min", "fp32" or "learned".
    mask_shape: tuple = ()
    empty_rows: bool = False
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    grads: str = "qkv"

    def tensors(self, device):
        """q, k, v and the mask: new tensors with the same values each time."""
        torch.manual_seed(0)
        shapes = [
            (*self.leading, self.queries, self.head_dim),
            (*self.key_leading, self.keys, self.head_dim),
            (*self.key_leading, self.keys, self.value_dim),
        ]
        tensors = [torch.randn(shape, dtype=self.dtype, device=device) for shape in shapes]
        tensors = [_in_layout(t, layout) for t, layout in zip(tensors, self.layouts)]
        return [*(t.requires_grad_(name in self.grads) for t, name in zip(tensors, "qkv")), self._mask(device)]

    def _mask(self, device):
        if self.mask == "none":
            return None
        visible = torch.rand(self.mask_shape, device=device) < 0.7
        visible[..., :1] = True
        if self.empty_rows:
            visible[..., :1, :] = False
        if self.mask == "bool":
            return visible
        bias = torch.randn(self.mask_shape, dtype=FP32 if self.mask == "fp32" else self.dtype, device=device)
        hidden = torch.finfo(bias.dtype).min if self.mask == "finfo_min" else -torch.inf
        return bias.masked_fill(~visible, hidden).requires_grad_(self.mask == "learned")


class Attend(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.options = {name: getattr(call, name) for name in ("dropout_p", "is_causal", "scale", "enable_gqa")}

    def forward(self, q, k, v, mask):
        return sdpa(q, k, v, mask, **self.options)


LAYOUTS = st.sampled_from(["tokens", "heads", "sequence_first", "sliced", "transposed"])
LENGTHS = st.sampled_from([24, 64, 1, 7, 33, 130])
WIDTHS = st.sampled_from([16, 64, 40, 128, 5])


@st.composite
def calls(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    leading = one_of((2, 4), (1, 4), (3, 6), (2, 1), (4,), (2, 3, 2), ())
    sharing = one_of("none", "none", "groups", "heads", "batch") if leading else "none"
    key_leading = {
        "none": leading,
        "groups": (*leading[:-1], *(max(heads // 2, 1) for heads in leading[-1:])),
        "heads": (*leading[:-1], 1),
        "batch": (1, *leading[1:]),
    }[sharing]
    queries, head_dim = draw(LENGTHS), draw(WIDTHS)
    keys = draw(st.just(queries) | LENGTHS)
    mask = one_of("none", "bool", "none", "additive", "learned", "finfo_min", "fp32")
    scores = (*leading, queries, keys)
    mask_shape = (*(one_of(size, 1) for size in scores[:-1]), keys)[one_of(0, 0, len(leading)) :]
    return Call(
        dtype=one_of(FP32, BF16, FP16),
        leading=leading,
        key_leading=key_leading,
        queries=queries,
        keys=keys,
        head_dim=head_dim,
        value_dim=one_of(head_dim, head_dim, 24),
        layouts=draw(LAYOUTS.map(lambda layout: (layout,) * 3) | st.tuples(LAYOUTS, LAYOUTS, LAYOUTS)),
        mask=mask,
        mask_shape=() if mask == "none" else mask_shape,
        empty_rows=mask in ("bool", "additive") and one_of(False, False, True),
        dropout_p=one_of(0.0, 0.25, 0.0),
        is_causal=mask == "none" and draw(st.booleans()),
        scale=one_of(None, None, 0.1),
        enable_gqa=sharing == "groups",
        grads=one_of("qkv", "qkv", "", "q", "kv"),
    )


# Each takes q, k, v and the mask of a sound call, and returns what a careless caller might pass.
MISTAKES = {
    "key_of_another_dtype": lambda q, k, v, m: (q, k.double(), v, m),
    "value_of_another_dtype": lambda q, k, v, m: (q, k, v.double(), m),
    "integers": lambda q, k, v, m: (q.long(), k.long(), v.long(), m),
    "key_of_another_width": lambda q, k, v, m: (q, torch.cat([k, k], -1), v, m),
    "batch_that_does_not_broadcast": lambda q, k, v, m: (
        torch.stack([q] * 2),
        torch.stack([k] * 3),
        torch.stack([v] * 3),
        m,
    ),
    "one_dimension": lambda q, k, v, m: (q.flatten(), k, v, m),
    "integer_mask": lambda q, k, v, m: (q, k, v, q.new_ones(q.size(-2), k.size(-2), dtype=torch.int64)),
    "float64_mask": lambda q, k, v, m: (q, k, v, q.new_ones(q.size(-2), k.size(-2), dtype=torch.float64)),
    "mask_with_too_many_keys": lambda q, k, v, m: (q, k, v, q.new_ones(q.size(-2), k.size(-2) + 8)),
    "mask_with_too_many_queries": lambda q, k, v, m: (q, k, v, q.new_ones(q.size(-2) + 8, k.size(-2))),
}
