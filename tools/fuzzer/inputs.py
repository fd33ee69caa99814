"""The tensors of a case."""

import dataclasses

import torch
from torch import Tensor

from fuzzer import memory
from fuzzer.cases import Case


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Indexed as [batch, heads, rows, columns], whatever the way in."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    bias: Tensor | None
    grad_out: Tensor
    grad_lse: Tensor | None


def _shape_scores(case: Case, q: Tensor, k: Tensor) -> None:
    """Gives the scores their spread, and through the first channel, a profile along the keys."""
    scale = case.softmax_scale or 1.0
    q *= (4 if case.scores == "peaked" else 1) / (abs(scale) * case.head_dim**0.5)
    if case.scores in ("randn", "peaked"):
        return
    position = torch.linspace(0, 1, case.keys, device=k.device)
    per_head = torch.rand(*k.shape[:2], 1, device=k.device)
    profiles = {
        "climbing": 60 * per_head * position,
        "falling": -60 * per_head * position,
        "jump": 12.0 * (position > per_head),  # After the running maximum has settled.
        "sink": (4 + 12 * per_head) * (position == 0),
        "low": -100 * per_head,
    }
    q[..., 0], k[..., 0] = 0.5 / scale, 2 * profiles[case.scores]


def _visible(case: Case, shape: tuple[int, ...], device: str) -> Tensor:
    batch, heads, queries, keys = shape
    key = torch.arange(keys, device=device)
    diagonal = torch.arange(queries, device=device)[:, None] + keys - queries
    reach = (torch.rand(batch, heads, 1, 1, device=device) * keys).long()
    if case.pattern == "coin":
        visible = torch.rand(shape, device=device) < 0.7
    elif case.pattern == "tiles":
        tiles = torch.rand(batch, heads, queries // 192 + 1, keys // 192 + 1, device=device) < 0.4
        visible = tiles[:, :, torch.arange(queries, device=device) // 192][..., key // 192]
    elif case.pattern == "window":
        visible = (key <= diagonal) & (key >= diagonal - reach // 2)
    else:
        edges = {"none": key >= 0, "padding": key <= reach, "left_padding": key >= reach, "causal": key <= diagonal}
        visible = edges[case.pattern]
    if case.hidden_rows:
        row = torch.linspace(0, 1, queries, device=device)[:, None]
        in_run = (row - torch.rand(batch, heads, 1, 1, device=device)).abs() < 0.1
        visible = visible & ~in_run & (torch.rand(batch, heads, queries, 1, device=device) < 0.95)
    return visible.expand(shape)


def _bias(case: Case, dtype: torch.dtype, device: str) -> Tensor:
    shape = case.shape_of(case.bias)
    bias = torch.randn(shape, device=device) if case.bias_values == "noise" else torch.zeros(shape, device=device)
    if case.bias_values == "slopes":
        distance = torch.arange(shape[3], device=device) - torch.arange(shape[2], device=device)[:, None]
        bias -= distance.abs() * 0.1 * torch.rand(*shape[:2], 1, 1, device=device)
    if case.mask:
        return bias.to(dtype)
    hidden = {"inf": -torch.inf, "min": torch.finfo(dtype).min, "1e4": -1e4}[case.hidden]
    return bias.to(dtype).masked_fill(~_visible(case, shape, device), hidden)


def _lay_out(case: Case, name: str, values: Tensor) -> Tensor:
    _, heads, rows, columns = values.shape
    is_scores = name in ("mask", "bias")
    width = columns
    if case.layout == "padded" or (name == "bias" and case.layout != "unaligned"):
        width = (columns + 7) // 8 * 8 + 8 * (case.layout == "padded")
    inner = [width, heads * width] if case.layout == "tokens" and not is_scores else [rows * width, width]
    return memory.place(name, values, [heads * rows * width, *inner, 1], case.edge, case.layout == "unaligned")


def make_inputs(case: Case, device: str) -> Inputs:
    torch.manual_seed(case.seed)
    dtype = getattr(torch, case.dtype)
    q = torch.randn(case.batch, case.heads, case.queries, case.head_dim, device=device)
    k = torch.randn(case.batch, case.key_heads, case.keys, case.head_dim, device=device)
    v = torch.randn(case.batch, case.key_heads, case.keys, case.value_dim, device=device)
    grad_out = torch.randn(case.batch, case.heads, case.queries, case.value_dim, device=device)
    _shape_scores(case, q, k)
    if case.unused:
        used = torch.zeros(case.keys, 1, dtype=torch.bool, device=device)
        for queries, keys in case.split():  # noqa: B007
            used[keys.start : keys.stop] = True
        q[:, :, queries.stop :] = torch.nan
        k, v = k.where(used, torch.nan), v.where(used, torch.nan)

    values = {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype), "grad_out": grad_out.to(dtype)}
    if case.mask:
        values["mask"] = _visible(case, case.shape_of(case.mask), device)
    if case.bias:
        values["bias"] = _bias(case, torch.float32 if case.bias_fp32 else dtype, device)
    placed = {name: _lay_out(case, name, tensor) for name, tensor in values.items()}
    grad_lse = torch.randn(q.shape[:3], device=device) if case.lse else None
    return Inputs(
        placed["q"], placed["k"], placed["v"], placed.get("mask"), placed.get("bias"), placed["grad_out"], grad_lse
    )
