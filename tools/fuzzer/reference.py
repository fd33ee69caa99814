"""The exact results in float64, each element with the variance of the error that a sound kernel would make in it.

The variance follows the roundings that a kernel of the same precision must make: of the scores in fp32, of the weights
and their gradients before they enter a product, and of the results. It is computed rather than sampled, because one
rounding can decide a whole row's error, and a sample of it may be near zero. V and dO have random signs, so errors add
up as if independent, except for those that a row shares: of its logsumexp, and of its sum of dO times O. A latent V is
part of K, and so not independent of the weights: there the terms that underflow all err the same way.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fuzzer.cases import Case, Sequence
from fuzzer.inputs import Inputs

_CHUNK = 2**23  # Scores at a time.
_FP32 = 2.0**-24
TANH_APPROX = 1.2e-5  # The largest relative error of the instruction tanh.approx, which 16-bit CUDA kernels use.
_SWALLOWS = 1e30  # Beside a bias this low, a score is lost in float64 too, and so is its error.


class Exact(NamedTuple):
    value: Tensor
    variance: Tensor


class Precision:
    def __init__(self, like: Tensor, tf32: bool = False) -> None:
        self.dtype = like.dtype
        self.underflow = 2.0**-25 if self.dtype == torch.float16 else 2.0**-100
        self.operand = 2.0**-10 if tf32 else 0.0
        self.tanh = TANH_APPROX if like.is_cuda and self.dtype != torch.float32 else 4 * _FP32

    def rounding(self, values: Tensor, gain: float = 1.0) -> Tensor:
        """The variance of rounding to the dtype. `gain` is how much smaller a kernel's own values may be."""
        squares = values.square()
        return squares * (torch.finfo(self.dtype).eps ** 2 / 12) + squares.clamp_(max=(self.underflow * gain) ** 2)

    def lost(self, values: Tensor, gain: float) -> Tensor:
        """Those that may round to zero."""
        return values * (values.abs() < self.underflow * gain)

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
    number: int  # Of the sequence.
    sequence: Sequence
    rows: range  # Counted from the sequence's start.

    @property
    def queries(self) -> slice:
        return slice(self.sequence.queries.start + self.rows.start, self.sequence.queries.start + self.rows.stop)

    @property
    def keys(self) -> slice:
        return slice(self.sequence.keys.start, self.sequence.keys.stop)

    def ahead(self, bottom_right: bool, device: torch.device) -> Tensor:
        """[queries, keys]: how far each key lies past each query's diagonal."""
        queries, keys = map(len, self.sequence)
        diagonal = torch.arange(self.rows.start, self.rows.stop, device=device) + (keys - queries) * bottom_right
        return torch.arange(keys, device=device) - diagonal[:, None]

    def visible(self, case: Case, inputs: Inputs) -> Tensor:
        """By the band, the ranges and the mask."""
        ahead = self.ahead(case.bottom_right, inputs.q.device)
        visible = ((ahead >= -case.before) | (case.before < 0)) & ((ahead <= case.after) | (case.after < 0))
        if inputs.ranges is not None:
            first, end = inputs.ranges[:, self.samples, None, self.queries, None]
            keys = torch.arange(self.keys.start, self.keys.stop, device=ahead.device)
            visible = visible & (first <= keys) & (keys < end)
        return visible if inputs.mask is None else visible & self.of_scores(inputs.mask)

    def of_slopes(self, case: Case, slopes: Tensor) -> Tensor:
        if case.slopes == "h":
            return slopes
        return slopes[self.number, None] if case.is_flash and case.sequences else slopes[self.samples]

    def of_dropout(self, case: Case, kept: Tensor) -> Tensor:
        if not case.is_varlen:
            return kept[self.samples, :, self.queries, self.keys]
        of_sequence = kept[self.number :: case.sequences]
        return of_sequence[self.samples, :, self.rows.start : self.rows.stop, : len(self.sequence.keys)]

    def of_scores(self, tensor: Tensor) -> Tensor:
        slices = self.samples, slice(None), self.queries, self.keys
        return tensor[tuple(part if size > 1 else slice(None) for part, size in zip(slices, tensor.shape))]


def _chunks(case: Case) -> Iterator[Chunk]:
    for number, sequence in enumerate(case.split):
        queries, keys = map(len, sequence)
        if not queries or not (keys or case.sinks):
            continue
        rows = max(_CHUNK // (case.heads * max(keys, case.head_dim, case.value_dim)), 1)
        samples = max(rows // queries, 1)
        for sample in range(0, case.batch, samples):
            for row in range(0, queries, rows):
                yield Chunk(slice(sample, sample + samples), number, sequence, range(queries)[row : row + rows])


class Softmax(NamedTuple):
    probabilities: Tensor
    relative: Tensor  # The relative variance of each.
    shared: Tensor  # The part of that which a row shares.
    sink: Tensor  # Its probability.
    sink_relative: Tensor


class Reference:
    def __init__(self, case: Case, inputs: Inputs, kept: Tensor | None) -> None:
        self.case, self.inputs, self.kept, self.precision = case, inputs, kept, Precision(inputs.q, case.tf32)
        shapes = {"out": inputs.grad_out.shape, "dq": inputs.q.shape, "dk": inputs.k.shape, "dv": inputs.v.shape}
        shapes |= {"lse": inputs.q.shape[:3], "ds": inputs.q.shape[1:2]}
        shapes |= {} if inputs.bias is None else {"db": inputs.bias.shape}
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
            if name == "ds" and self.inputs.sinks is not None:
                variance += Precision(self.inputs.sinks).storing(value, variance)
            elif name != "lse":
                variance += self.precision.storing(value, variance)
        return self.results

    # The heads that share K and V are stacked along the queries, as [samples, key heads, group * queries, columns].

    def _stacked(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(1, (self.case.key_heads, -1)).flatten(2, 3)

    def _by_head(self, tensor: Tensor) -> Tensor:
        samples, key_heads, rows, columns = tensor.shape
        return tensor.view(samples, self.case.heads, rows * key_heads // self.case.heads, columns)

    def _add(self, name: str, chunk: Chunk, value: Tensor, variance: Tensor) -> None:
        for total, part in zip(self.results[name], (value, variance)):
            if name in ("dk", "dv"):
                total[chunk.samples, :, chunk.keys] += part
            elif name == "db":
                target = chunk.of_scores(total)
                target += self._by_head(part).sum_to_size(target.shape)
            elif name == "ds":
                total += self._by_head(part).sum((0, 2, 3))
            else:
                total[chunk.samples, :, chunk.queries] = self._by_head(part)[..., 0 if name == "lse" else slice(None)]

    def _capped(self, scores: Exact) -> tuple[Exact, Exact]:
        """The scores under the cap, and its derivative."""
        cap = self.case.softcap
        squashed = scores.value.div_(cap).tanh_()
        squares = squashed.square()
        derivative = 1 - squares
        variance = scores.variance.mul_(derivative.square() / cap**2).add_(squares, alpha=self.precision.tanh**2)
        # A kernel may keep the derivative in 16 bits until dS is there.
        derivative_variance = self.precision.rounding(derivative).addcmul_(squares, variance, value=4)
        return Exact(cap * squashed, cap**2 * variance), Exact(derivative, derivative_variance)

    def _add_biases_and_hide(self, chunk: Chunk, scores: Tensor) -> None:
        case, inputs, by_head = self.case, self.inputs, self._by_head(scores)
        if inputs.bias is not None:
            by_head += chunk.of_scores(inputs.bias)
        if inputs.slopes is not None:
            slopes = chunk.of_slopes(case, inputs.slopes).double()
            by_head -= slopes[..., None, None] * chunk.ahead(True, scores.device).abs()
        by_head.masked_fill_(~chunk.visible(case, inputs), -torch.inf)

    def _softmax(self, chunk: Chunk, scores: Exact) -> Softmax:
        """The sink is the score of one more key."""
        sink = scores.value.new_full((*scores.value.shape[:3], 1), -torch.inf)
        if self.inputs.sinks is not None:
            self._by_head(sink).copy_(self.inputs.sinks[:, None, None])
        values = torch.cat([scores.value, sink], -1)
        highest = values.amax(-1, keepdim=True)
        origin = highest.nan_to_num(neginf=0.0)
        weights = (values - origin).exp_()
        total = weights.sum(-1, keepdim=True)
        weights /= total.clamp(min=1)

        size = values.abs_().add_(origin.abs() + 10)  # Of the terms of an exponent; 10 is for the log of the sum.
        relative = size.masked_fill_(size > _SWALLOWS, 10).mul_(2 * _FP32).square_()
        relative[..., :-1] += scores.variance
        shared = (relative.sqrt() * weights).sum(-1, keepdim=True).square_()
        shared += self.precision.rounding(weights[..., :-1]).sum(-1, keepdim=True)
        shared += self.precision.long_sum(weights.size(-1))
        if self.case.lse:
            self._add("lse", chunk, highest + total.log(), shared + (4 * _FP32 * origin).square())
        relative += shared
        probabilities = weights[..., :-1].contiguous()
        return Softmax(probabilities, relative[..., :-1], shared, weights[..., -1:], relative[..., -1:])

    def _add_chunk(self, chunk: Chunk) -> None:
        case, inputs, precision, scale = self.case, self.inputs, self.precision, self.case.softmax_scale
        q, grad = (self._stacked(t[chunk.samples, :, chunk.queries].double()) for t in (inputs.q, inputs.grad_out))
        k, v = (t[chunk.samples, :, chunk.keys].double() for t in (inputs.k, inputs.v))
        scores = precision.dot(q * scale, k)
        scores, derivative = self._capped(scores) if case.softcap else (scores, None)
        self._add_biases_and_hide(chunk, scores.value)
        probabilities, relative, shared, sink, sink_relative = self._softmax(chunk, scores)
        keep = None
        if self.kept is not None:
            keep = self._stacked(chunk.of_dropout(case, self.kept)).double() / (1 - case.dropout)
        weights = probabilities if keep is None else probabilities * keep
        if case.grads:
            relative += precision.long_sum(case.queries * case.heads // case.key_heads)
        weights_variance = precision.rounding(weights, 1 / (1 - case.dropout)).addcmul_(weights.square(), relative)
        out = weights @ v
        out_variance = weights_variance @ v.square() + out.square() * shared
        if case.latent:
            out_variance += (precision.lost(weights, 1 / (1 - case.dropout)) @ v).square()
        self._add("out", chunk, out, out_variance)
        if "v" in case.grads:
            self._add("dv", chunk, weights.mT @ grad, weights_variance.mT @ grad.square())
        if not case.grads.strip("v"):
            return

        # dS = P (dP - delta), where delta is a row's sum of dO times the rounded O, less its logsumexp's gradient.
        delta, delta_variance = (t[..., 0] for t in precision.dot(grad[..., None, :], out[..., None, :]))
        delta_variance += (grad.square() * (out_variance + precision.rounding(out))).sum(-1, keepdim=True)
        if inputs.grad_lse is not None:
            delta -= self._stacked(inputs.grad_lse[chunk.samples, :, chunk.queries, None])
        if "s" in case.grads:  # The sink's dP is 0.
            of_the_sum = sink_relative + precision.long_sum(case.batch * case.queries)
            variance = sink.square() * (delta_variance + delta.square() * of_the_sum)
            self._add("ds", chunk, -sink * delta, variance)
        ds, ds_variance = precision.dot(grad, v)
        if keep is not None:
            ds, ds_variance = ds.mul_(keep), ds_variance.mul_(keep.square())
        ds = ds.sub_(delta).mul_(probabilities)
        squares = probabilities.square()
        ds_variance.mul_(squares).addcmul_(ds.square(), relative)
        gain = 1 / min(abs(scale) or 1, 1)
        if "b" in case.grads:
            # Summed over the keys, the errors from delta all have one sign.
            variance = ds_variance.addcmul(squares if "k" in case.bias else probabilities, delta_variance)
            self._add("db", chunk, ds, variance + precision.rounding(ds, gain))

        # From here on it is the gradient of the scaled product.
        if derivative is not None:
            ds_variance.mul_(derivative.value.square()).addcmul_(ds.square(), derivative.variance)
            ds, probabilities = ds * derivative.value, probabilities * derivative.value
        ds_variance += precision.rounding(ds, gain)
        if "q" in case.grads:
            dq = ds @ k
            of_the_row = delta_variance * (probabilities @ k).square() + shared * dq.square()
            if case.latent:
                of_the_row += (precision.lost(ds, gain) @ k).square()
            self._add("dq", chunk, scale * dq, scale**2 * (ds_variance @ k.square() + of_the_row))
        if "k" in case.grads:
            variance = ds_variance.addcmul(probabilities.square(), delta_variance).mT @ q.square()
            self._add("dk", chunk, scale * (ds.mT @ q), scale**2 * variance)
