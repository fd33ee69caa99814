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
    grad_out: Tensor
    grad_lse: Tensor | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    ranges: Tensor | None = None  # [2, batch, queries]: each query's first key, and the one after its last.
    ids: Tensor | None = None  # [batch, queries]: the documents that those ranges are.
    slopes: Tensor | None = None  # [1 or samples, heads]. To the flash_attn layer, each sequence is a sample.
    sinks: Tensor | None = None  # [heads]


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


def _lengths(case: Case, device: str, *shape: int) -> Tensor:
    """Fewer than the keys."""
    shares = torch.rand(shape, device=device)
    if case.skewed:
        shares = shares**8
        shares[case.seed % shape[0]] = 1
    return (shares * (case.keys - 1)).long()


def _documents(case: Case, device: str) -> tuple[Tensor, Tensor]:
    """The ranges, and ids in no order. About one document in six is padding."""
    shape = case.batch, case.keys
    mean_length = case.keys ** (torch.rand(case.batch, 1, device=device) * (0.4 if case.skewed else 1))
    begins = torch.rand(shape, device=device) * mean_length < 1
    if case.skewed:
        place = torch.linspace(0, 1, case.keys, device=device)
        begins &= (place - torch.rand(case.batch, 1, device=device)).abs() > 0.3
    numbers = begins.cumsum(1)
    ids = torch.randperm(case.keys + 1, device=device)[numbers]
    ids = ids.where(ids % 6 != 5, -1)
    first, end = (torch.searchsorted(numbers, numbers, right=right) for right in (False, True))
    return torch.stack([first, end.where(ids >= 0, first)]), ids


def _ranges(case: Case, device: str) -> Tensor:
    """They may be empty, or reach past the keys on either side."""
    diagonal = torch.arange(case.queries, device=device) + case.keys - case.queries
    length = _lengths(case, device, case.batch, 1)
    if case.ranges == "random":
        first = torch.randint(-20, case.keys + 5, (case.batch, case.queries), device=device)
        end = first + (torch.rand(first.shape, device=device) * (length + 10)).long() - 3
        first, end = first.where(first >= 0, -(2**31)), end.where(end <= case.keys, 2**31 - 1)
    elif case.ranges == "chunks":
        size = length // 4 + 1
        first = diagonal // size * size
        end = first + size
    else:
        end = {"prefix": length.maximum(diagonal + 1), "padding": length}[case.ranges]
        first = torch.zeros_like(end)
    return torch.stack([first, end]).expand(2, case.batch, case.queries)


def _visible(case: Case, shape: tuple[int, ...], device: str) -> Tensor:
    batch, heads, queries, keys = shape
    key = torch.arange(keys, device=device)
    diagonal = torch.arange(queries, device=device)[:, None] + keys - queries
    reach = _lengths(case, device, batch, heads, 1, 1)
    if case.pattern == "coin":
        visible = torch.rand(shape, device=device) < 0.7
    elif case.pattern == "tiles":
        tiles = torch.rand(batch, heads, queries // 192 + 1, keys // 192 + 1, device=device) < 0.4
        visible = tiles[:, :, torch.arange(queries, device=device) // 192][..., key // 192]
    elif case.pattern == "window":
        visible = (key <= diagonal) & (key >= diagonal - reach // 2)
    else:
        paddings = {"padding": key <= reach, "left_padding": key.flip(0) <= reach}
        visible = {"none": key >= 0, "causal": key <= diagonal, **paddings}[case.pattern]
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


def lay_out(case: Case, name: str, values: Tensor) -> Tensor:
    _, heads, rows, columns = values.shape
    is_scores = name in ("mask", "bias")
    width = columns
    if case.layout == "padded" or (name == "bias" and case.layout != "unaligned"):
        width = (columns + 7) // 8 * 8 + 8 * (case.layout == "padded")
    inner = [width, heads * width] if case.layout == "tokens" and not is_scores else [rows * width, width]
    return memory.place(name, values, [heads * rows * width, *inner, 1], case.edge, case.layout == "unaligned")


def guarded(case: Case, name: str, values: Tensor) -> Tensor:
    """A contiguous copy beside unmapped memory."""
    return memory.place(name, values, list(values.contiguous().stride()), case.edge, misalign=False)


def _slopes(case: Case, device: str) -> Tensor:
    samples = 1 if case.slopes == "h" else case.sequences if case.is_flash and case.sequences else case.batch
    return 2 ** (-1 - 11 * torch.rand(samples, case.heads, device=device))


def _sinks(case: Case, device: str) -> Tensor:
    """From absent to dominant."""
    sinks = 3 + 4 * torch.randn(case.heads, device=device)
    return sinks.where(torch.rand_like(sinks) < 0.9, -torch.inf).to(getattr(torch, case.sinks))


def make_inputs(case: Case, device: str) -> Inputs:
    torch.manual_seed(case.seed)
    dtype = getattr(torch, case.dtype)
    q = torch.randn(case.batch, case.heads, case.queries, case.head_dim, device=device)
    k = torch.randn(case.batch, case.key_heads, case.keys, case.head_dim, device=device)
    v = torch.randn(case.batch, case.key_heads, case.keys, case.value_dim, device=device)
    grad_out = torch.randn(case.batch, case.heads, case.queries, case.value_dim, device=device)
    _shape_scores(case, q, k)
    if case.unused:
        for tensors, side in zip(([q], [k, v]), zip(*case.split)):
            is_spare = torch.ones(tensors[0].size(2), 1, dtype=torch.bool)
            for rows in side:
                is_spare[rows.start : rows.stop] = False
            for tensor in tensors:
                tensor.masked_fill_(is_spare.to(device), torch.nan)

    values = {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype), "grad_out": grad_out.to(dtype)}
    if case.mask:
        values["mask"] = _visible(case, case.shape_of(case.mask), device)
    if case.bias:
        values["bias"] = _bias(case, torch.float32 if case.bias_fp32 else dtype, device)
    made = {name: lay_out(case, name, tensor) for name, tensor in values.items()}
    if case.latent:
        made["v"] = made["k"][..., : case.value_dim]
    if case.lse:
        made["grad_lse"] = torch.randn(q.shape[:3], device=device)
    if case.ranges == "documents":
        made["ranges"], made["ids"] = _documents(case, device)
    elif case.ranges:
        made["ranges"] = _ranges(case, device)
    if case.slopes:
        made["slopes"] = guarded(case, "slopes", _slopes(case, device))
    if case.sinks:
        made["sinks"] = guarded(case, "sinks", _sinks(case, device))
    return Inputs(**made)
