"""What would happen to a call, without making it."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from sdpa_memeff import _devices, _library, _ops
from sdpa_memeff._attention import Mask, _check_types, must_materialize, separate
from sdpa_memeff._structure import Structure, between
from sdpa_memeff._torch.autocast import autocast, autocast_bias

OURS = "sdpa_memeff"
DIRECT = "mask objects and attention() always run on our kernels"
_STOCK_NAMES = {
    SDPBackend.MATH.value: "math",
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "efficient",
    SDPBackend.CUDNN_ATTENTION.value: "cuDNN",
}


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `explain` returns. The fields after `reason` are filled in only for a call that we take."""

    backend: str  # "sdpa_memeff", or PyTorch's "math", "flash", "efficient" or "cuDNN".
    reason: str
    family: str | None = None  # "hopper", "portable" or "cpu".
    copies: tuple[str, ...] = ()
    skipped_tiles: float | None = None  # The share of tiles in which no query sees a key.
    _kernels: tuple[dict[str, Any], ...] = dataclasses.field(default=(), repr=False, compare=False)

    @property
    def taken(self) -> bool:
        return self.backend == OURS

    def __str__(self) -> str:
        lines = {"backend": self.backend, "reason": self.reason}
        if self.taken:
            lines |= {"kernels": str(self.family), "copies": "; ".join(self.copies) or "none"}
            lines |= {"skipped": f"{self.skipped_tiles:.0%} of the tiles"}
            lines |= {"plan": "\n         ".join(map(_summarize, self._kernels)) or "nothing to do"}
        return "\n".join(f"{name + ':':9}{text}" for name, text in lines.items())


def _summarize(kernel: dict[str, Any]) -> str:
    shown = ("query_tile", "key_tile", "arithmetic", "epilogue", "splits", "dq", "bias_grad")
    return " ".join([kernel["kernel"], *(f"{name}={kernel[name]}" for name in shown if name in kernel)])


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Mask = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    bias: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Explanation:
    """Which backend F.scaled_dot_product_attention would give this call to right now, why, and how we would run it.

    With any of the last four arguments, the call is one of `attention`, and `attn_mask` is its mask.

    It raises what the call would raise. It reads the mask, so it waits for the GPU, but it runs no attention.
    """
    _library.require()
    structure, dense = separate(attn_mask, is_causal)
    query, key, value, dense = map(autocast, (query, key, value, dense))
    scores = {"softcap": softcap, "alibi_slopes": alibi_slopes, "sinks": sinks}
    scores = {name: given for name, given in scores.items() if given is not None}
    is_attention, is_object = bool(scores) or bias is not None, isinstance(attn_mask, Structure)
    if is_object and not is_attention and must_materialize(query, dropout_p):
        dense, is_object = structure.materialize(query.size(-2), key.size(-2), query.device), False
    if is_attention or is_object:
        _check_types(dense, bias, scores)
        if query.is_meta or not _devices.has_kernels(query.device):
            return Explanation("PyTorch", "this build has no kernels for the device")
        options = {"mask": dense, **structure._op_arguments(query, key, bias is not None, alibi_slopes is not None)}
        options |= {"bias": autocast_bias(bias), "dropout_p": dropout_p, "scale": scale, **scores}
        options["enable_gqa"] = query.dim() > 2 if is_attention else enable_gqa
        route = _ops.explain_attend(query, key, value, **options)._replace(reason=DIRECT)
    else:
        route = _ops.explain(query, key, value, dense, dropout_p, is_causal, scale, enable_gqa)
        if not route.ours:
            backend = stock_backend(query, key, value, dense, dropout_p, is_causal, scale, enable_gqa)
            return Explanation(backend, route.reason)
    if not (kernels := route.kernels):
        return Explanation(OURS, route.reason, "none", tuple(route.copies), 0.0)
    lengths, tile = (query.size(-2), key.size(-2)), (kernels[0]["query_tile"], kernels[0]["key_tile"])
    skipped = _empty_share(structure, [dense, bias], lengths, tile, query.device)
    family = {"cpu": "cpu", "hopper_forward": "hopper"}.get(kernels[0]["kernel"], "portable")
    return Explanation(OURS, route.reason, family, tuple(route.copies), skipped, tuple(kernels))


def stock_backend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> str:
    """The name of the backend that PyTorch's own chooser picks."""
    try:
        choice = torch._fused_sdp_choice(
            query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    except RuntimeError:  # No backend accepts the call, or the chooser cannot see through this kind of tensor.
        return "PyTorch"
    return _STOCK_NAMES.get(choice, "PyTorch")


def _empty_share(
    structure: Structure,
    tensors: list[Tensor | None],
    lengths: tuple[int, int],
    tile: tuple[int, int],
    device: torch.device,
) -> float:
    """Works through one row of tiles at a time, and at the tensors' unexpanded sizes."""
    (queries, keys), (query_tile, key_tile) = lengths, tile
    if queries == 0 or keys == 0:
        return 0.0
    first, end = structure._key_ranges(queries, keys, device)
    unexpanded = [
        t.detach()[tuple(slice(1 if stride == 0 else None) for stride in t.stride())]
        for t in (*tensors, structure._dense_part(device))
        if t is not None
    ]
    if not unexpanded:  # Whole tiles then serve as the keys.
        first, end = first // key_tile, (-(-end // key_tile)).where(first < end, 0)
        keys, key_tile = -(-keys // key_tile), 1

    shares = []
    for start in range(0, queries, query_tile):
        rows = slice(start, start + query_tile)
        visible = between(first[..., rows], end[..., rows], keys)
        for tensor in unexpanded:
            entries = tensor.expand(*tensor.shape[:-2], queries, keys)[..., rows, :]
            visible = visible & (entries if entries.dtype == torch.bool else ~entries.isneginf())
        occupied = F.pad(visible.any(-2), (0, -keys % key_tile)).unflatten(-1, (-1, key_tile)).any(-1)
        shares.append((~occupied).double().mean())
    return torch.stack(shares).mean().item()
