"""Makes the call of a case through its way in."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff
from fuzzer.cache import Cache
from fuzzer.cases import Case
from fuzzer.inputs import Inputs, guarded
from sdpa_memeff import _ops, flash_attn, masks, xformers


@contextlib.contextmanager
def settings(case: Case) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(sdpa_memeff.enabled())
        if case.way == "efficient":
            stack.enter_context(sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION))
        if case.invariant:
            stack.enter_context(sdpa_memeff.batch_invariant())
        stack.callback(_ops.force_portable, _ops.force_portable(case.portable))
        stack.callback(_ops.limit_portable_memory, _ops.limit_portable_memory(99 if case.small_memory else 163))
        stack.callback(_ops.force_tiles, _ops.force_tiles(case.tiles))
        stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        torch.use_deterministic_algorithms(case.deterministic)
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high" if case.tf32 else "highest")
        yield


def kept_by_dropout(case: Case, device: str) -> Tensor:
    """The mask of the first call after torch.manual_seed(case.seed), as the library itself publishes it."""
    token, uniforms = torch.zeros(1, 1, 1, 8, device=device), torch.empty(case.padded_scores(), device=device)
    torch.manual_seed(case.seed)
    with sdpa_memeff.enabled():
        state = torch.ops.aten._scaled_dot_product_efficient_attention(token, token, token, None, True, case.dropout)
        torch.ops.aten._fill_mem_eff_dropout_mask_(uniforms, case.dropout, int(state[2]), int(state[3]))
    return uniforms > round(case.dropout * 2**16) / 2**16


class Call:
    """What needs the host is done in advance, so that a CUDA graph can capture the rest."""

    def __init__(self, case: Case, inputs: Inputs) -> None:
        self.case, self.inputs, self.device = case, inputs, inputs.q.device
        self.scale = None if case.scale == math.inf else case.scale
        self.cache = Cache(case, inputs) if case.is_cached else None
        sides = list(zip(*case.split))
        self.lengths = [[len(rows) for rows in side] for side in sides]
        self.starts = [
            self._integers(name, [rows.start for rows in side] + [side[-1].stop])
            for name, side in zip(("query_starts", "key_starts"), sides)
        ]
        self.key_counts = self._integers("key_counts", self.lengths[1]) if case.unused else None
        self.longest = [
            min(2 * max(n) + 50, rows) if case.loose else max(n) for n, rows in zip(self.lengths, case.shape_of("qk"))
        ]
        self.from_lengths = self._xformers_mask() if case.way == "xformers" else self._block_diagonal()

    def __call__(self) -> dict[str, Tensor]:
        """Returns "out", and as the case asks, "lse", "dq", "dk", "dv", "db" and "ds"."""
        case, leaves = self.case, self._leaves()
        ways: dict[str, Any] = {
            "attention": functools.partial(self._attention, sinks=leaves.get("s")),
            "xformers": self._xformers,
            "aten": self._aten,
            "flash": self._flash,
            "kvcache": self._kvcache,
        }
        outputs = ways.get(case.way, self._sdpa)(*self._arguments(leaves))
        outputs = [t[None] if case.rank == 3 else t.flatten(0, 1) if case.rank == 5 else t for t in outputs]
        results = {name: output.detach() for name, output in zip(("out", "lse"), outputs)}
        if case.grads:
            grad_outs: Any = [self.inputs.grad_out, self.inputs.grad_lse][: len(outputs)]
            gradients = torch.autograd.grad(outputs, [leaves[name] for name in case.grads], grad_outs)
            results |= {f"d{name}": gradient for name, gradient in zip(case.grads, gradients)}
        return results

    def is_ours(self) -> bool:
        if self.case.way != "default":
            return True
        arguments, options = self._sdpa_arguments(*self._arguments(self._leaves()))
        return sdpa_memeff.explain(*arguments, **options).taken

    def _integers(self, name: str, values: list[int]) -> Tensor:
        return guarded(self.case, name, torch.tensor(values, dtype=torch.int32, device=self.device))

    def _leaves(self) -> dict[str, Tensor]:
        tensors = zip("qkvbs", (self.inputs.q, self.inputs.k, self.inputs.v, self.inputs.bias, self.inputs.sinks))
        return {name: t.detach().requires_grad_(name in self.case.grads) for name, t in tensors if t is not None}

    def _at_rank(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or self.case.rank == 4:
            return tensor
        return tensor[0] if self.case.rank == 3 else tensor.unflatten(0, (min(tensor.size(0), 2), -1))

    def _arguments(self, leaves: dict[str, Tensor]) -> list[Any]:
        """q, k, v, mask and bias, at the case's rank."""
        q, k, v = (leaves[name] for name in "qkv")
        if self.case.layout == "expanded":
            k, v = (t.expand(-1, self.case.heads, -1, -1) for t in (k, v))
        return [self._at_rank(t) for t in (q, k, v, self.inputs.mask, leaves.get("b"))]

    def _slopes(self) -> Tensor | None:
        slopes = self.inputs.slopes
        return slopes[0] if slopes is not None and self.case.slopes == "h" else self._at_rank(slopes)

    # --- Masks

    def _causal_options(self) -> dict[str, Any]:
        """A window is a mask of its own."""
        is_causal = self.case.after == 0 and self.case.before < 0
        return {"causal": is_causal, "bottom_right": is_causal and self.case.bottom_right}

    def _block_diagonal(self) -> masks.StructuredMask | None:
        if not self.case.sequences or self.case.offsets or self.case.way not in ("object", "attention"):
            return None
        key_lengths = None if self.case.is_square else self.lengths[1]
        return masks.block_diagonal(self.lengths[0], key_lengths, **self._causal_options(), device=self.device)

    def _xformers_mask(self) -> masks.StructuredMask | None:
        case, window = self.case, self.case.before + 1
        if case.sequences:
            blocks = xformers.BlockDiagonalMask.from_seqlens(self.lengths[0], self.lengths[1], device=self.device)
            if case.after < 0:
                return blocks
            if case.bottom_right:
                return (
                    blocks.make_local_attention_from_bottomright(window)
                    if window
                    else blocks.make_causal_from_bottomright()
                )
            return blocks.make_local_attention(window) if window else blocks.make_causal()
        if case.bottom_right:
            causal = xformers.LowerTriangularFromBottomRightMask()
            return causal.make_local_attention(window) if window else causal
        return xformers.LowerTriangularMask() if case.after == 0 else None

    def _mask(self, tensor: Tensor | None) -> tuple[Any, bool]:
        """The intersection of all its parts, in either order, and `is_causal`."""
        case, inputs, options = self.case, self.inputs, self._causal_options()
        parts: list[Any] = [self.from_lengths]
        if case.offsets:
            parts.append(masks.from_offsets(self.starts[0], None if case.is_square else self.starts[1], **options))
        causal_is_left = options["causal"] and not case.sequences
        if inputs.ids is not None:
            parts.append(masks.documents(inputs.ids, causal=causal_is_left))
            causal_is_left = False
        elif inputs.ranges is not None:
            parts.append(masks.key_ranges(inputs.ranges[0], inputs.ranges[1]))
        if case.before >= 0:
            parts.append(masks.sliding_window(case.before, case.after, bottom_right=case.bottom_right))
        if causal_is_left and (case.bottom_right or case.way == "object" or case.ranges or case.prepared):
            parts.append(masks.causal(bottom_right=case.bottom_right))
            causal_is_left = False
        parts.append(masks.prepare(tensor) if tensor is not None and case.prepared else tensor)
        parts = [part for part in parts[:: 1 if case.seed % 2 else -1] if part is not None]
        return functools.reduce(operator.and_, parts) if parts else None, causal_is_left

    # --- The ways in

    def _sdpa_arguments(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Tensor | None) -> tuple[Any, Any]:
        mask, is_causal = self._mask(mask)
        arguments = q, k, v, bias if mask is None else mask, self.case.dropout, is_causal
        return arguments, {"scale": self.scale, "enable_gqa": k.size(-3) != q.size(-3)}

    def _sdpa(self, *tensors: Any) -> list[Tensor]:
        arguments, options = self._sdpa_arguments(*tensors)
        return [F.scaled_dot_product_attention(*arguments, **options)]

    def _attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Tensor | None, sinks: Any) -> list[Tensor]:
        case, (mask, is_causal) = self.case, self._mask(mask)
        options: dict[str, Any] = {"mask": mask, "is_causal": is_causal, "bias": bias, "return_logsumexp": case.lse}
        options |= {"softcap": case.softcap or None, "alibi_slopes": self._slopes(), "sinks": sinks}
        results = sdpa_memeff.attention(q, k, v, dropout_p=case.dropout, scale=self.scale, **options)
        return list(results) if case.lse else [results]

    def _xformers(self, q: Tensor, k: Tensor, v: Tensor, _: None, bias: Tensor | None) -> list[Tensor]:
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        out = xformers.memory_efficient_attention(q, k, v, self.from_lengths or bias, self.case.dropout, self.scale)
        return [out.transpose(1, 2)]

    def _aten(self, q: Tensor, k: Tensor, v: Tensor, _: None, bias: Tensor | None) -> list[Tensor]:
        case = self.case
        packing = (*self.starts, *self.longest) if case.sequences else (None,) * 4
        mask_type = 0 if case.after < 0 else 2 if case.bottom_right else 1
        arguments = *(t.transpose(1, 2) for t in (q, k, v)), bias, *packing, case.dropout, mask_type, bool(case.grads)
        window = case.before + 1 if case.before >= 0 else None
        results = torch.ops.aten._efficient_attention_forward(
            *arguments, scale=self.scale, seqlen_k=self.key_counts, window_size=window
        )
        return [results[0].transpose(1, 2)]

    def _flash_options(self) -> dict[str, Any]:
        case, is_causal = self.case, self.case.after == 0
        return {
            "softmax_scale": self.scale,
            "causal": is_causal,
            "window_size": (case.before, -1 if is_causal else case.after),
            "softcap": case.softcap,
            "alibi_slopes": self._slopes(),
        }

    def _flash(self, q: Tensor, k: Tensor, v: Tensor, *_: None) -> list[Tensor]:
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        options: dict[str, Any] = self._flash_options() | {"dropout_p": self.case.dropout}
        if not self.case.sequences:
            return [flash_attn.flash_attn_func(q, k, v, **options).transpose(1, 2)]
        k, v = (self.cache.k, self.cache.v) if self.cache else (k[0], v[0])
        options["block_table"] = self.cache and self.cache.table
        packing: Any = *self.starts, *self.longest
        return [flash_attn.flash_attn_varlen_func(q[0], k, v, *packing, **options).transpose(0, 1)[None]]

    def _kvcache(self, q: Tensor, *_: Tensor | None) -> list[Tensor]:
        case, cache = self.case, self.cache
        assert cache is not None
        options = self._flash_options()
        options |= {"cache_seqlens": cache.lengths, "block_table": cache.table}
        options |= {"return_softmax_lse": case.lse, **dict(zip("kv", cache.new))}
        q = q[0].transpose(0, 1).unflatten(0, (case.sequences, -1))
        if case.sinks:
            out, *lse = self._paged_with_sinks(q, cache)
        else:
            results = flash_attn.flash_attn_with_kvcache(q, cache.k, cache.v, **options)
            out, *lse = results if case.lse else [results]
        return [out.flatten(0, 1).transpose(0, 1)[None], *(t.transpose(0, 1).flatten(1)[None] for t in lse)]

    def _paged_with_sinks(self, q: Tensor, cache: Cache) -> list[Tensor]:
        """The flash_attn layer has no sinks. Models that do call the private op."""
        case, tensors = self.case, (t.transpose(1, 2) for t in (q, cache.k, cache.v))
        options: dict[str, Any] = {"before": case.before, "after": case.after}
        options = {name: reach for name, reach in options.items() if reach >= 0}
        options |= {"bottom_right": True, "block_table": cache.table, "key_counts": cache.lengths, "scale": self.scale}
        options |= {"softcap": case.softcap or None, "alibi_slopes": self._slopes(), "sinks": self.inputs.sinks}
        out, *lse = _ops.ops.attend(*tensors, **options, enable_gqa=True, wants_logsumexp=case.lse)
        return [out.transpose(1, 2), *lse]
