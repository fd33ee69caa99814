"""Computes some rows of a case again in other company. In batch-invariant mode, their bits must not change."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import sdpa_memeff
from fuzzer.cases import Case
from fuzzer.drawing import PAGES
from fuzzer.inputs import Inputs
from fuzzer.reference import Chunk
from sdpa_memeff import flash_attn, masks

_MOST_SCORES = 2**25  # For a mask tensor.


def faults(case: Case, inputs: Inputs, results: dict[str, Tensor]) -> list[str]:
    rng = random.Random(case.seed)
    numbers = [number for number, sequence in enumerate(case.split) if all(sequence)]
    if not numbers:
        return []
    found, sample = [], rng.randrange(case.batch)
    for number in {rng.choice(numbers), max(numbers, key=lambda number: len(case.split[number].keys))}:
        queries = len(case.split[number].queries)
        row, (first, end) = rng.randrange(queries), sorted(rng.sample(range(queries + 1), 2))
        for rows in dict.fromkeys([range(queries), range(first, end), range(row, row + 1)]):
            chunk = Chunk(slice(sample, sample + 1), number, case.split[number], rows)
            for company, again in _Rows(case, inputs, chunk).in_every_company(rng):
                for name, tensor in zip(("out", "lse"), again):
                    if name in results and (
                        count := int((tensor != results[name][chunk.samples, :, chunk.queries]).sum())
                    ):
                        place = f"rows {rows.start}:{rows.stop} of sample {sample}, sequence {number}"
                        found.append(f"{name} has other bits in {count} elements of {place}, {company}")
    return found


class _Rows:
    """The queries of a chunk, with their sequence's keys at the same positions."""

    def __init__(self, case: Case, inputs: Inputs, chunk: Chunk) -> None:
        self.case, self.inputs, self.chunk = case, inputs, chunk
        self.q = inputs.q[chunk.samples, :, chunk.queries]
        self.k, self.v = (t[chunk.samples, :, chunk.keys] for t in (inputs.k, inputs.v))
        self.scale = None if case.scale == math.inf else case.scale
        self.slopes = None if inputs.slopes is None else chunk.of_slopes(case, inputs.slopes)[0]

    def in_every_company(self, rng: random.Random) -> Iterator[tuple[str, list[Tensor]]]:
        case, (queries, keys) = self.case, map(len, self.chunk.sequence)
        later = queries - self.chunk.rows.stop
        if not case.slopes or not later:  # The slopes count from the last query.
            yield from self._under_a_mask()

        # Otherwise the rows come last, as in generation, and the keys after their diagonals do not exist yet.
        is_banded = max(case.before, case.after) >= 0
        if case.mask or case.bias or case.ranges or (is_banded and not case.bottom_right and queries != keys):
            return
        if later and (case.after != 0 or keys <= later):
            return
        k, v = self.k[:, :, : keys - later], self.v[:, :, : keys - later]
        reaches = (reach if reach >= 0 else 2**30 for reach in (case.before, case.after))
        band = masks.sliding_window(*reaches, bottom_right=True) if is_banded else None
        yield "alone", self._attend(self.q, k, v, mask=band)
        if case.before < 0 and case.after <= 0:
            yield "packed", self._packed(k, v, rng)
        if not case.sinks:
            yield "paged", self._paged(k, v, rng.choice(PAGES))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> list[Tensor]:
        options |= {"softcap": self.case.softcap or None, "alibi_slopes": self.slopes, "sinks": self.inputs.sinks}
        return list(sdpa_memeff.attention(q, k, v, scale=self.scale, return_logsumexp=True, **options))

    def _under_a_mask(self) -> Iterator[tuple[str, list[Tensor]]]:
        if self.q.size(2) * self.k.size(2) <= _MOST_SCORES:
            bias = None if self.inputs.bias is None else self.chunk.of_scores(self.inputs.bias)
            mask = self.chunk.visible(self.case, self.inputs)
            yield "under a mask tensor", self._attend(self.q, self.k, self.v, mask=mask, bias=bias)

    def _packed(self, k: Tensor, v: Tensor, rng: random.Random) -> list[Tensor]:
        """Between two sequences of NaN."""
        packed, offsets = [], []
        for tensors in ([self.q], [k, v]):
            ahead, behind = rng.randint(1, 200), rng.randint(1, 200)
            packed += [F.pad(t, (0, 0, ahead, behind), value=torch.nan) for t in tensors]
            offsets.append(list(itertools.accumulate([0, ahead, tensors[0].size(2), behind])))
        starts = torch.tensor(offsets, dtype=torch.int32, device=k.device)
        is_causal = self.case.after == 0
        mask = masks.from_offsets(starts[0], starts[1], causal=is_causal, bottom_right=is_causal)
        return [t[:, :, offsets[0][1] : offsets[0][2]] for t in self._attend(*packed, mask=mask)]

    def _paged(self, k: Tensor, v: Tensor, page: int) -> list[Tensor]:
        """With the pages in reverse."""
        keys = k.size(2)
        padded = (F.pad(t[0], (0, 0, 0, -keys % page), value=torch.nan) for t in (k, v))
        k, v = (t.transpose(0, 1).unflatten(0, (-1, page)).flip(0) for t in padded)
        out = flash_attn.flash_attn_with_kvcache(
            self.q.transpose(1, 2),
            k,
            v,
            cache_seqlens=torch.tensor([keys], dtype=torch.int32, device=k.device),
            block_table=torch.arange(len(k), dtype=torch.int32, device=k.device).flip(0)[None],
            softmax_scale=self.scale,
            window_size=(self.case.before, self.case.after),
            softcap=self.case.softcap,
            alibi_slopes=self.slopes,
        )
        return [out.transpose(1, 2)]
