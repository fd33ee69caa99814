"""Makes the call of a case through its way in."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff
from fuzzer.cases import Case
from fuzzer.inputs import Inputs
from sdpa_memeff import _ops, masks, xformers


@contextlib.contextmanager
def settings(case: Case) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(sdpa_memeff.enabled())
        if case.way == "efficient":
            stack.enter_context(sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION))
        stack.callback(_ops.force_portable, _ops.force_portable(case.portable))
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
        self.mask_object = self._mask_object()
        self.packing = self._packing() if case.way == "aten" and case.sequences else (None,) * 5

    def __call__(self) -> dict[str, Tensor]:
        """Returns "out", and as the case asks, "lse", "dq", "dk", "dv" and "db"."""
        case, leaves = self.case, self._leaves()
        ways: dict[str, Any] = {"attention": self._attention, "xformers": self._xformers, "aten": self._aten}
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

    def _leaves(self) -> dict[str, Tensor]:
        tensors = zip("qkvb", (self.inputs.q, self.inputs.k, self.inputs.v, self.inputs.bias))
        return {name: t.detach().requires_grad_(name in self.case.grads) for name, t in tensors if t is not None}

    def _arguments(self, leaves: dict[str, Tensor]) -> list[Any]:
        """q, k, v, mask and bias, at the case's rank."""
        case, (q, k, v) = self.case, (leaves[name] for name in "qkv")
        if case.layout == "expanded":
            k, v = (t.expand(-1, case.heads, -1, -1) for t in (k, v))

        def at_rank(tensor: Tensor | None) -> Tensor | None:
            if tensor is None or case.rank == 4:
                return tensor
            return tensor[0] if case.rank == 3 else tensor.unflatten(0, (min(tensor.size(0), 2), -1))

        return [at_rank(t) for t in (q, k, v, self.inputs.mask, leaves.get("b"))]

    def _mask_object(self) -> masks.StructuredMask | None:
        case, causal = self.case, self.case.after == 0
        queries, keys = ([len(rows) for rows in side] for side in zip(*case.split()))
        if case.way == "xformers" and case.sequences:
            blocks = xformers.BlockDiagonalMask.from_seqlens(queries, keys, device=self.device)
            return blocks.make_causal() if causal else blocks
        if case.way == "xformers":
            return xformers.LowerTriangularMask() if causal else None
        if case.sequences:
            return masks.block_diagonal(
                queries, keys, causal=causal, bottom_right=case.bottom_right, device=self.device
            )
        if case.before >= 0:
            return masks.sliding_window(case.before, case.after, bottom_right=case.bottom_right)
        if case.bottom_right or case.way == "object":
            return masks.causal(bottom_right=case.bottom_right)
        return None

    def _packing(self) -> tuple[Any, ...]:
        """cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k and seqlen_k."""

        def int32(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=self.device)

        sides = list(zip(*self.case.split()))
        starts = [int32([rows.start for rows in side] + [side[-1].stop]) for side in sides]
        counts = int32([len(keys) for keys in sides[1]]) if self.case.unused else None
        return *starts, *self.case.padded_scores()[2:], counts

    def _sdpa_arguments(self, q: Tensor, k: Tensor, v: Tensor, *mask_and_bias: Tensor | None) -> tuple[Any, Any]:
        mask = next((m for m in (self.mask_object, *mask_and_bias) if m is not None), None)
        arguments = q, k, v, mask, self.case.dropout, self.case.after == 0 and mask is None
        return arguments, {"scale": self.scale, "enable_gqa": k.size(-3) != q.size(-3)}

    def _sdpa(self, *tensors: Any) -> list[Tensor]:
        arguments, options = self._sdpa_arguments(*tensors)
        return [F.scaled_dot_product_attention(*arguments, **options)]

    def _attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None) -> list[Tensor]:
        options: dict[str, Any] = {
            "mask": self.mask_object or mask,
            "is_causal": self.case.after == 0 and self.mask_object is None,
            "return_logsumexp": self.case.lse,
        }
        results = sdpa_memeff.attention(q, k, v, bias=bias, dropout_p=self.case.dropout, scale=self.scale, **options)
        return list(results) if self.case.lse else [results]

    def _xformers(self, q: Tensor, k: Tensor, v: Tensor, _: None, bias: Tensor | None) -> list[Tensor]:
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        out = xformers.memory_efficient_attention(q, k, v, self.mask_object or bias, self.case.dropout, self.scale)
        return [out.transpose(1, 2)]

    def _aten(self, q: Tensor, k: Tensor, v: Tensor, _: None, bias: Tensor | None) -> list[Tensor]:
        case, (*offsets, counts) = self.case, self.packing
        mask_type = 0 if case.after < 0 else 2 if case.bottom_right else 1
        arguments = *(t.transpose(1, 2) for t in (q, k, v)), bias, *offsets, case.dropout, mask_type, bool(case.grads)
        window = case.before + 1 if case.before >= 0 else None
        results = torch.ops.aten._efficient_attention_forward(
            *arguments, scale=self.scale, seqlen_k=counts, window_size=window
        )
        return [results[0].transpose(1, 2)]
