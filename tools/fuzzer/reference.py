"""The exact results in float64, each element with the variance of the error that a sound kernel would make in it.

The variance follows the roundings that a kernel of the same precision must make: of the scores in fp32, of the weights
and their gradients before they enter a product, and of the results. It is computed rather than sampled, because one
rounding can decide a whole row's error, and a sample of it may be near zero. V and dO have random signs, so errors add
up as if independent, except for those that a row shares: of its logsumexp, and of its sum of dO times O.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fuzzer.cases import Case
from fuzzer.inputs import Inputs

_CHUNK = 2**23  # Scores at a time.
_FP32 = 2.0**-24
_SWALLOWS = 1e30  # Beside a bias this low, a score is lost in float64 too, and so is its error.


class Exact(NamedTuple):
    value: Tensor
    variance: Tensor


class Precision:
    def __init__(self, case: Case) -> None:
        self.dtype = getattr(torch, case.dtype)
        self.operand = 2.0**-10 if case.tf32 else 0.0

    def rounding(self, values: Tensor, gain: float = 1.0) -> Tensor:
        """The variance of rounding to the dtype. `gain` is how much smaller a kernel's own values may be."""
        underflow = 2.0**-25 if self.dtype == torch.float16 else 2.0**-100
        squares = values.square()
        return squares * (torch.finfo(self.dtype).eps ** 2 / 12) + squares.clamp_(max=(underflow * gain) ** 2)

    def storing(self, values: Tensor, variance: Tensor) -> Tensor:
        """Of the last rounding. However small a result is, its earlier errors can carry it to fp16's first step."""
        step = 2.0**-24 if self.dtype == torch.float16 else 0.0
        return self.rounding(values) + (variance > 0) * (step**2 / 12)

    def dot(self, a: Tensor, b: Tensor) -> Exact:
        """a @ b.mT over the channels. Tensor cores truncate as they add, so the error grows with their number."""
        value, unit = a @ b.mT, _FP32 * (8 + a.size(-1) / 4) + self.operand
        return Exact(value, (a.square() @ b.square().mT).addcmul_(value, value).mul_(unit**2))

    def long_sum(self, terms: int) -> float:
        """The relative variance of a sum over keys or queries. Only fp32 kernels add outside the tensor cores."""
        drift = 0 if self.dtype == torch.float32 else terms / 32
        return (_FP32 * (8 + math.sqrt(terms) + drift) + self.operand) ** 2


class Chunk(NamedTuple):
    """Some samples and queries of one sequence, with all heads and all of the sequence's keys."""

    samples: slice
    queries: slice
    keys: slice
    diagonal: int  # Of the first query, among these keys.
    in_dropout: tuple[slice, ...]

    def of_scores(self, tensor: Tensor) -> Tensor:
        slices = self.samples, slice(None), self.queries, self.keys
        return tensor[tuple(part if size > 1 else slice(None) for part, size in zip(slices, tensor.shape))]


def _chunks(case: Case) -> Iterator[Chunk]:
    sequences = case.split()
    for index, (queries, keys) in enumerate(sequences):
        if not queries or not keys:
            continue
        rows = max(_CHUNK // (case.heads * max(len(keys), case.head_dim, case.value_dim)), 1)
        samples = max(rows // len(queries), 1)
        for sample in range(0, case.batch, samples):
            padded = slice(sample * len(sequences) + index, (sample + samples) * len(sequences), len(sequences))
            for row in range(0, len(queries), rows):
                part = queries[row : row + rows]
                yield Chunk(
                    slice(sample, sample + samples),
                    slice(part.start, part.stop),
                    slice(keys.start, keys.stop),
                    row + (len(keys) - len(queries) if case.bottom_right else 0),
                    (padded, slice(None), slice(row, row + len(part)), slice(len(keys))),
                )


class Reference:
    def __init__(self, case: Case, inputs: Inputs, kept: Tensor | None) -> None:
        self.case, self.inputs, self.kept, self.precision = case, inputs, kept, Precision(case)
        shapes = {"out": inputs.grad_out.shape, "dq": inputs.q.shape, "dk": inputs.k.shape, "dv": inputs.v.shape}
        shapes |= {"lse": inputs.q.shape[:3]} | ({} if inputs.bias is None else {"db": inputs.bias.shape})
        names = ["out", *["lse"] * case.lse, *(f"d{name}" for name in case.grads)]
        self.results = {
            name: Exact(*torch.zeros(2, *shapes[name], dtype=torch.float64, device=inputs.q.device)) for name in names
        }

    def compute(self) -> dict[str, Exact]:
        if self.case.lse:
            self.results["lse"].value.fill_(-torch.inf)
        for chunk in _chunks(self.case):
            self._add_chunk(chunk)
        for name, (value, variance) in self.results.items():
            if name != "lse":
                variance += self.precision.storing(value, variance)
        return self.results

    # The heads that share K and V are stacked along the queries, as [samples, key heads, group * queries, columns].

    def _stacked(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(tensor.size(0), self.case.key_heads, -1, tensor.size(3))

    def _by_head(self, tensor: Tensor) -> Tensor:
        return tensor.view(tensor.size(0), self.case.heads, -1, tensor.size(3))

    def _add(self, name: str, chunk: Chunk, value: Tensor, variance: Tensor) -> None:
        for total, part in zip(self.results[name], (value, variance)):
            if name in ("dk", "dv"):
                total[chunk.samples, :, chunk.keys] += part
            elif name == "db":
                target = chunk.of_scores(total)
                target += self._by_head(part).sum_to_size(target.shape)
            else:
                total[chunk.samples, :, chunk.queries] = self._by_head(part)[..., 0 if name == "lse" else slice(None)]

    def _scores(self, chunk: Chunk, q: Tensor, k: Tensor) -> Exact:
        case, inputs = self.case, self.inputs
        scores = self.precision.dot(q * case.softmax_scale, k)
        by_head = self._by_head(scores.value)
        if inputs.bias is not None:
            by_head += chunk.of_scores(inputs.bias)
        if inputs.mask is not None:
            by_head.masked_fill_(~chunk.of_scores(inputs.mask), -torch.inf)
        if case.after >= 0:
            rows, columns = (torch.arange(size, device=q.device) for size in by_head.shape[2:])
            ahead = columns - rows[:, None] - chunk.diagonal
            outside = (ahead > case.after) | (ahead < -case.before) if case.before >= 0 else ahead > case.after
            by_head.masked_fill_(outside, -torch.inf)
        return scores

    def _softmax(self, chunk: Chunk, scores: Exact) -> tuple[Tensor, Tensor, Tensor]:
        """The probabilities, the relative variance of each, and the part of that which a row shares."""
        highest = scores.value.amax(-1, keepdim=True)
        origin = highest.nan_to_num(neginf=0.0)
        weights = (scores.value - origin).exp_()
        total = weights.sum(-1, keepdim=True)
        weights /= total.clamp(min=1)

        size = scores.value.abs_().add_(origin.abs() + 10)  # Of the terms of an exponent; 10 is for the log of the sum.
        relative = size.masked_fill_(size > _SWALLOWS, 10).mul_(2 * _FP32).square_().add_(scores.variance)
        shared = (relative.sqrt() * weights).sum(-1, keepdim=True).square_()
        shared += self.precision.rounding(weights).sum(-1, keepdim=True) + self.precision.long_sum(weights.size(-1))
        if self.case.lse:
            self._add("lse", chunk, highest + total.log(), shared + (4 * _FP32 * origin).square())
        return weights, relative.add_(shared), shared

    def _add_chunk(self, chunk: Chunk) -> None:
        case, inputs, precision, scale = self.case, self.inputs, self.precision, self.case.softmax_scale
        q, grad = (self._stacked(t[chunk.samples, :, chunk.queries].double()) for t in (inputs.q, inputs.grad_out))
        k, v = (t[chunk.samples, :, chunk.keys].double() for t in (inputs.k, inputs.v))
        probabilities, relative, shared = self._softmax(chunk, self._scores(chunk, q, k))
        keep = None if self.kept is None else self._stacked(self.kept[chunk.in_dropout]).double() / (1 - case.dropout)
        weights = probabilities if keep is None else probabilities * keep
        if case.grads:
            relative += precision.long_sum(case.queries * case.heads // case.key_heads)
        weights_variance = precision.rounding(weights, 1 / (1 - case.dropout)).addcmul_(weights.square(), relative)
        out = weights @ v
        out_variance = weights_variance @ v.square() + out.square() * shared
        self._add("out", chunk, out, out_variance)
        if "v" in case.grads:
            self._add("dv", chunk, weights.mT @ grad, weights_variance.mT @ grad.square())
        if not case.grads.strip("v"):
            return

        # dS = P (dP - delta), where delta is a row's sum of dO times the rounded O.
        delta = precision.dot(grad[..., None, :], out[..., None, :])
        delta_variance = delta.variance[..., 0] + (
            (grad.square() * (out_variance + precision.rounding(out))).sum(-1, keepdim=True)
        )
        ds, ds_variance = precision.dot(grad, v)
        if keep is not None:
            ds, ds_variance = ds.mul_(keep), ds_variance.mul_(keep.square())
        ds -= delta.value[..., 0]
        if inputs.grad_lse is not None:
            ds += self._stacked(inputs.grad_lse[chunk.samples, :, chunk.queries, None])
        ds *= probabilities
        squares = probabilities.square()
        ds_variance.mul_(squares).addcmul_(ds.square(), relative)
        ds_variance += precision.rounding(ds, 1 / min(abs(scale) or 1, 1))
        if "q" in case.grads:
            dq = ds @ k
            of_the_row = delta_variance * (probabilities @ k).square() + shared * dq.square()
            self._add("dq", chunk, scale * dq, scale**2 * (ds_variance @ k.square() + of_the_row))
        if "k" in case.grads:
            variance = ds_variance.addcmul(squares, delta_variance).mT @ q.square()
            self._add("dk", chunk, scale * (ds.mT @ q), scale**2 * variance)
        if "b" in case.grads:
            # Summed over the keys, the errors from delta all have one sign.
            self._add(
                "db", chunk, ds, ds_variance.addcmul(squares if "k" in case.bias else probabilities, delta_variance)
            )
