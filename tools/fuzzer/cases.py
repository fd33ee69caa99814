"""What a case is, how it is written on one line, and how cases are drawn."""

import dataclasses
import itertools
import math
import random
from typing import NamedTuple, TypeVar

T = TypeVar("T")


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
    way: str = "efficient"  # One of WAYS.
    dtype: str = "bfloat16"
    batch: int = 1
    heads: int = 1
    key_heads: int = 1
    queries: int = 1  # Of all packed sequences together.
    keys: int = 1
    head_dim: int = 64
    value_dim: int = 64
    sequences: int = 0  # How many are packed into each sample.
    unused: bool = False  # Some packed rows belong to no sequence, and hold NaN.
    before: int = -1  # How far a query sees on each side of its diagonal; -1 is all the way.
    after: int = -1
    bottom_right: bool = False
    mask: str = ""  # Its shape, such as b11k.
    bias: str = ""
    pattern: str = "none"  # Of the keys that the mask hides, or without one, the bias.
    hidden: str = "inf"  # What a bias hides them with: -inf, finfo.min or -1e4.
    hidden_rows: bool = False  # Some rows are hidden throughout.
    bias_values: str = "noise"
    bias_fp32: bool = False
    scores: str = "randn"
    scale: float = math.inf  # Infinity stands for the default.
    dropout: float = 0.0
    grads: str = ""  # Which of q, k, v and b(ias) need one.
    lse: bool = False
    rank: int = 4
    layout: str = "heads"
    edge: str = "start"  # Which end of each input touches unmapped memory.
    portable: bool = False
    tiles: bool = False
    graph: bool = False
    deterministic: bool = False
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

    def shape_of(self, dims: str) -> tuple[int, ...]:
        sizes = {"b": self.batch, "h": self.heads, "q": self.queries, "k": self.keys, "1": 1}
        return tuple(sizes[dim] for dim in dims)

    def split(self) -> list[Sequence]:
        """The rows of each sequence of a sample. Packed ones may be empty."""
        if not self.sequences:
            return [Sequence(range(self.queries), range(self.keys))]

        def cut(total: int, seed: int) -> list[range]:
            rng = random.Random(seed)
            end = total - total // 16 * self.unused
            inner = sorted(rng.randint(0, end) for _ in range(self.sequences - 1))
            return list(itertools.starmap(range, itertools.pairwise([0, *inner, end])))

        queries, keys = cut(self.queries, self.seed), cut(self.keys, self.seed + (self.queries != self.keys))
        if self.unused:
            rng = random.Random(self.seed)
            keys = [slot[: rng.randint(0, len(slot))] for slot in keys]
        return list(map(Sequence, queries, keys))

    def padded_scores(self) -> tuple[int, int, int, int]:
        """The shape over which dropout counts."""
        sequences = self.split()
        queries, keys = (max(map(len, rows)) for rows in zip(*sequences))
        return self.batch * len(sequences), self.heads, queries, keys


def parse_fields(line: str) -> dict:
    defaults, fields = dataclasses.asdict(Case()), {}
    for name, _, text in (word.partition("=") for word in line.split()):
        if name not in defaults:
            raise ValueError(f"a case has no field {name!r}, only {', '.join(defaults)}")
        kind = type(defaults[name])
        fields[name] = text in ("True", "1") if kind is bool else kind(text)
    return fields


# SDPA under default flags, forced, and with a mask object; attention(); the xformers layer; the low-level aten op.
WAYS = {"default": 3, "efficient": 4, "object": 2, "attention": 4, "xformers": 1, "aten": 2}

# The ranges of the queries and of the keys, with their weights. Each leads the planners down other branches.
LENGTHS = {
    ((200, 3000), (200, 3000)): 11,
    ((3000, 11000), (3000, 11000)): 1,  # Bias summaries, and many visitors to a tile of dQ.
    ((500, 8000), (8, 512)): 2,  # The backward pass splits the queries.
    ((65, 384), (65, 512)): 3,  # A block takes all of a head's keys.
    ((1, 64), (1, 64)): 2,  # Decoding, and the short backward kernel.
    ((1, 16), (300, 32768)): 2,  # Decoding.
    ((17, 256), (1000, 16000)): 2,  # Split-K, and heads that share a tile.
}
KERNEL_WIDTHS = (32, 48, *[64] * 4, 80, 96, *[128] * 4, 160, 192, 256, 512)
UNEQUAL_WIDTHS = ((192, 128), (576, 512), (72, 224), (64, 256), (128, 64), (32, 96), (264, 40))
SCORE_SHAPES = {"b11k": 3, "11qk": 3, "b1qk": 3, "1hqk": 3, "bhqk": 2, "1h1k": 2, "bh1k": 1, "111k": 1, "bhq1": 0.5}


class Dice(random.Random):
    def pick(self, weights: dict[T, float] | dict[T, int]) -> T:
        return self.choices(list(weights), list(weights.values()))[0]

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def log_uniform(self, low: float, high: float) -> int:
        return round(math.exp(self.uniform(math.log(low), math.log(high))))

    def length(self, low: int, high: int, shrink: int) -> int:
        length = self.log_uniform(low, high)
        length = length if high <= 64 else max(length // shrink, 1)
        tile = self.choice((16, 64, 128))
        if length > tile and self.chance(0.4):
            return length // tile * tile + self.choice((-1, 0, 0, 1))
        return length


def _draw_widths(dice: Dice) -> tuple[int, int]:
    def width() -> int:
        return dice.pick({dice.choice(KERNEL_WIDTHS): 14, 8 * dice.log_uniform(1, 80): 5, dice.randint(1, 140): 1})

    first = width()
    return dice.pick({(first, first): 7, dice.choice(UNEQUAL_WIDTHS): 2, (width(), width()): 1})


def _draw_visibility(dice: Dice, way: str, keys: int) -> dict:
    """Only what this way in can say."""
    packed = way in ("object", "attention", "xformers", "aten") and dice.chance(0.2 if way == "attention" else 0.5)
    has_diagonals = way in ("object", "attention", "aten")
    fields: dict = {"sequences": int(packed), "unused": packed and way == "aten" and dice.chance(0.4)}
    if dice.chance(0.25) or (way == "object" and not packed):
        fields |= {"after": 0, "bottom_right": has_diagonals and dice.chance(0.4)}
        if has_diagonals and (way == "aten" or not packed) and dice.chance(0.4):
            after = 0 if way == "aten" else dice.choice((0, dice.log_uniform(1, keys)))
            fields |= {"before": dice.log_uniform(1, keys + 1) - 1, "after": after}
    if packed or way == "object" or ("after" in fields and way not in ("attention", "aten")):
        return fields

    takes_mask = way not in ("xformers", "aten") and "before" not in fields and not fields.get("bottom_right")
    if takes_mask and dice.chance(0.28):
        fields["mask"] = dice.pick(SCORE_SHAPES)
    if (way == "attention" or "mask" not in fields) and dice.chance(0.78):
        fields |= {
            "bias": dice.pick(SCORE_SHAPES),
            "bias_values": dice.pick({"noise": 5, "zeros": 3, "slopes": 1}),
            "bias_fp32": dice.chance(0.08),
            "hidden": dice.choice(("inf", "min", "1e4")),
        }
    if "mask" in fields or ("bias" in fields and (fields["bias_values"] == "zeros" or dice.chance(0.3))):
        fields["pattern"] = dice.choice(("coin", "padding", "left_padding", "causal", "window", "tiles"))
        fields["hidden_rows"] = dice.chance(0.3)
    return fields


def _load(case: Case, budget: Budget) -> float:
    """The largest share of the budget that the case takes, with room for padded rows."""
    width = max(case.head_dim, case.value_dim) + 16
    key_heads = case.heads if case.layout == "expanded" else case.key_heads
    elements = [case.batch * width * rows for rows in (case.heads * case.queries, key_heads * case.keys)]
    shapes = [case.shape_of(dims) for dims in (case.mask, case.bias) if dims]
    elements += [math.prod(shape[:3]) * (shape[3] + 16) for shape in shapes]
    scores = case.batch * case.heads * sum(len(queries) * len(keys) for queries, keys in case.split())
    if case.dropout:
        scores = max(scores, math.prod(case.padded_scores()) // 2)
    return max(scores / budget.scores, max(elements) / budget.elements)


def _grow(dice: Dice, case: Case, budget: Budget) -> Case:
    """Adds samples or packed sequences: mostly enough to give each block of a GPU many items."""
    room = max(1 / _load(case, budget), 1)
    count = max(int(room * dice.uniform(0.6, 1)), 1) if dice.chance(0.8) else dice.log_uniform(1, min(room, 8))
    if case.sequences:
        batch = 2 if case.way != "aten" and count > 1 and dice.chance(0.2) else 1
        count = min(count // batch, 40 // batch)  # The reference takes them one at a time.
        sizes = {"queries": case.queries * count, "keys": case.keys * count}
        return dataclasses.replace(case, batch=batch, sequences=count + dice.randint(0, 3), **sizes)  # type: ignore[arg-type]
    rank = 4
    if case.way != "aten" and case.way != "xformers" and dice.chance(0.12):
        rank = 3 if count == 1 else 5 if count % 2 == 0 and not case.dropout else 4
    return dataclasses.replace(case, batch=count, rank=rank)


def draw(seed: int, index: int, device: str) -> Case:
    dice, budget, on_gpu = Dice(f"{seed} {index}"), BUDGETS[device], device == "cuda"
    way, dtype = dice.pick(WAYS), dice.pick({"float32": 4, "float16": 3, "bfloat16": 3})
    head_dim, value_dim = _draw_widths(dice)
    query_range, key_range = dice.pick(LENGTHS)
    while True:
        queries, keys = dice.length(*query_range, budget.shrink), dice.length(*key_range, budget.shrink)
        keys = queries if query_range == key_range and dice.chance(0.5) else keys
        key_heads, group = dice.log_uniform(1, 16), dice.pick({1: 12, 2: 2, 3: 1, 4: 2, 7: 1, 8: 1, 16: 1})
        fields = _draw_visibility(dice, way, keys)
        inputs = "qkvb" if "bias" in fields else "qkv"
        some = "".join(name for name in inputs if dice.chance(0.5))
        lse = way == "attention" and dice.chance(0.5)
        layout = dice.pick({"heads": 6, "tokens": 8, "padded": 4, "unaligned": 1, "expanded": 1})
        case = Case(
            seed=dice.getrandbits(31),
            way=way,
            dtype=dtype,
            heads=key_heads * group,
            key_heads=1 if layout == "expanded" else key_heads,
            queries=queries,
            keys=keys,
            head_dim=head_dim,
            value_dim=value_dim,
            scores=dice.pick(
                {"randn": 4, "peaked": 3, "climbing": 1, "falling": 0.5, "jump": 1, "sink": 1, "low": 0.5}
            ),
            scale=dice.pick({math.inf: 16, 1.0: 1, 0.03: 1, -0.2: 1, 0.0: 0.2}),
            dropout=dice.pick({0.0: 10, 0.1: 1, 0.5: 1}),
            grads=dice.choice(("", "", inputs, inputs, "qkv", some)),
            lse=lse,
            layout=layout,
            edge=dice.choice(("start", "end")),
            portable=on_gpu and dice.chance(0.2),
            tiles=on_gpu and dice.chance(0.2),
            graph=on_gpu and dice.chance(0.1),
            deterministic=dice.chance(0.2),
            tf32=on_gpu and dtype == "float32" and dice.chance(0.15),
            **fields,
        )
        case = _grow(dice, case, budget)
        if _load(case, budget) <= 1:
            return case
