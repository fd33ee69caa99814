"""What a case is, and how it is written on one line."""

import dataclasses
import functools
import itertools
import math
import random
from typing import NamedTuple


class Budget(NamedTuple):
    """How large a case may be."""

    scores: int
    elements: int  # Of one tensor.
    shrink: int  # Divides the longer lengths.


BUDGETS = {"cuda": Budget(2**27, 2**25, 1), "cpu": Budget(2**18, 2**17, 12)}


class Sequence(NamedTuple):
    queries: range
    keys: range


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int = 0  # Of the tensors, the packed lengths and the dropout mask.
    way: str = "efficient"  # One of drawing.WAYS.
    dtype: str = "bfloat16"
    batch: int = 1
    heads: int = 1
    key_heads: int = 1
    queries: int = 1  # Of all packed sequences together.
    keys: int = 1
    head_dim: int = 64
    value_dim: int = 64
    latent: bool = False  # V is the first channels of K.
    sequences: int = 0  # How many are packed into each sample.
    unused: bool = False  # Some packed rows belong to no sequence, and hold NaN.
    skewed: bool = False  # One sequence, document or sample is long, and most others are short or empty.
    decoding: bool = False  # The packed sequences have equally many queries.
    offsets: bool = False  # The mask object is made from offsets on the device, not from lengths on the host.
    loose: bool = False  # The longest lengths are overstated.
    page: int = 0  # Rows in each page of the cache, if it has pages.
    appended: int = 0  # How many of each sequence's keys the call has to write into the cache.
    before: int = -1  # How far a query sees on each side of its diagonal; -1 is all the way.
    after: int = -1
    bottom_right: bool = False
    ranges: str = ""  # The pattern of each query's range of keys.
    mask: str = ""  # Its shape, such as b11k.
    prepared: bool = False
    bias: str = ""
    pattern: str = "none"  # Of the keys that the mask hides, or without one, the bias.
    hidden: str = "inf"  # What a bias hides them with: -inf, finfo.min or -1e4.
    hidden_rows: bool = False  # Some rows are hidden throughout.
    bias_values: str = "noise"
    bias_fp32: bool = False
    scores: str = "randn"
    scale: float = math.inf  # Infinity stands for the default.
    softcap: float = 0.0
    slopes: str = ""  # Their shape: h or bh.
    sinks: str = ""  # Their dtype.
    dropout: float = 0.0
    grads: str = ""  # Which of q, k, v, b(ias) and s(inks) need one.
    lse: bool = False
    rank: int = 4
    layout: str = "heads"
    edge: str = "start"  # Which end of each input touches unmapped memory.
    portable: bool = False
    small_memory: bool = False  # The portable kernels get a consumer card's shared memory, not an A100's.
    tiles: bool = False
    graph: bool = False
    deterministic: bool = False
    invariant: bool = False
    tf32: bool = False

    def __str__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return " ".join(f"{field.name}={value}" for field, value in values if value != field.default)

    @classmethod
    def parse(cls, line: str) -> "Case":
        return cls(**parse_fields(line))

    @property
    def softmax_scale(self) -> float:
        return self.head_dim**-0.5 if self.scale == math.inf else self.scale

    @property
    def is_flash(self) -> bool:
        """Whether it goes through the flash_attn layer, to which a packed sequence is a sample."""
        return self.way in ("flash", "kvcache")

    @property
    def is_cached(self) -> bool:
        return self.way == "kvcache" or self.page > 0

    @property
    def is_varlen(self) -> bool:
        """Whether the kernels get sequences. Beside a tensor of each sample, a mask object's become ranges."""
        has_tensors = self.mask or self.bias or self.ranges or (self.slopes == "bh" and not self.is_flash)
        return self.sequences > 0 and not has_tensors

    @property
    def is_square(self) -> bool:
        """Whether each sequence has as many queries as keys, so that all diagonals are the same."""
        return self.queries == self.keys and not self.decoding

    def shape_of(self, dims: str) -> tuple[int, ...]:
        sizes = {"b": self.batch, "h": self.heads, "q": self.queries, "k": self.keys, "1": 1}
        return tuple(sizes[dim] for dim in dims)

    @functools.cached_property
    def split(self) -> list[Sequence]:
        """The rows of each sequence of a sample. Packed ones may be empty."""
        if not self.sequences:
            return [Sequence(range(self.queries), range(self.keys))]
        queries = self._cut(self.queries, self.seed, self.queries // self.sequences * self.decoding)
        keys = self._cut(self.keys, self.seed + (self.queries != self.keys), self.appended)
        if self.unused and self.way == "aten":
            rng = random.Random(self.seed)
            keys = [slot[: rng.randint(0, len(slot))] for slot in keys]
        return list(map(Sequence, queries, keys))

    def _cut(self, rows: int, seed: int, least: int) -> list[range]:
        """Gives each sequence `least` rows, and deals out the rest."""
        rng, rest = random.Random(seed), rows - least * self.sequences
        spare = rest // 16 * self.unused
        first, rest = spare // 2 * (self.seed % 3 == 0), rest - spare
        weights = [rng.expovariate(1) for _ in range(self.sequences)]
        if self.skewed:
            weights = [weight**2 * (rng.random() < 0.8) for weight in weights]
            weights[self.seed % self.sequences] = 1 + sum(weights) * rng.uniform(0.2, 3)
        sums = list(itertools.accumulate(weights, initial=0.0))
        starts = [first + least * index + round(rest * part / sums[-1]) for index, part in enumerate(sums)]
        return list(itertools.starmap(range, itertools.pairwise(starts)))

    def longest(self) -> tuple[int, int]:
        queries, keys = (max(map(len, rows)) for rows in zip(*self.split))
        return queries, keys

    def padded_scores(self) -> tuple[int, ...]:
        """The shape over which dropout counts."""
        return (self.batch * self.sequences, self.heads, *self.longest()) if self.is_varlen else self.shape_of("bhqk")

    def cache_shape(self) -> tuple[int, int, int]:
        """The pages, the rows in each, and the width of the table, with a few to spare or none.

        A cache without pages has one for each sequence.
        """
        longest, spare = max(self.longest()[1], 1), self.seed % 3
        if not self.page:
            return self.sequences, longest + 37 * spare, 1
        pages = sum(math.ceil(len(keys) / self.page) for _, keys in self.split)
        return max(pages, 1) + spare, self.page, math.ceil(longest / self.page) + spare


def parse_fields(line: str) -> dict:
    defaults, fields = dataclasses.asdict(Case()), {}
    for name, _, text in (word.partition("=") for word in line.split()):
        if name not in defaults:
            raise ValueError(f"a case has no field {name!r}, only {', '.join(defaults)}")
        kind = type(defaults[name])
        fields[name] = text in ("True", "1") if kind is bool else kind(text)
    return fields
