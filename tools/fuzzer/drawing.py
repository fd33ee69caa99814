"""Draws cases: only what each way in can say, at sizes that keep a GPU busy."""

import dataclasses
import math
import random
from typing import TypeVar

from fuzzer.cases import BUDGETS, Budget, Case

T = TypeVar("T")

# SDPA under default flags, forced, and with a mask object; attention(); the xformers layer; the low-level aten op;
# flash_attn_func and flash_attn_varlen_func; flash_attn_with_kvcache.
WAYS = {"default": 2, "efficient": 3, "object": 3, "attention": 7, "xformers": 0.5, "aten": 2, "flash": 4, "kvcache": 3}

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
CACHE_LENGTHS = {((1, 1), (100, 32768)): 4, ((2, 16), (100, 32768)): 3, ((17, 600), (100, 8000)): 2}
PAGES = (1, 2, 3, 7, 16, 16, 32, 48, 64, 100, 128, 256)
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


def _draw_packing(dice: Dice, way: str, queries: int) -> dict:
    """_grow decides how many sequences there are."""
    chances = {"object": 0.35, "attention": 0.3, "xformers": 0.5, "aten": 0.6, "flash": 0.75, "kvcache": 1}
    if not dice.chance(chances.get(way, 0)):
        return {}
    offsets = way in ("object", "attention") and dice.chance(0.7)
    paged = dice.chance({"flash": 0.35, "kvcache": 0.7}.get(way, 0))
    return {
        "sequences": 1,
        "offsets": offsets,
        "unused": (offsets or way in ("aten", "flash")) and dice.chance(0.4),
        "decoding": way == "kvcache" or (queries <= 16 and dice.chance(0.7)),
        "loose": way in ("aten", "flash") and dice.chance(0.3),
        "page": dice.choice((*PAGES, dice.log_uniform(1, 1000))) if paged else 0,
        "appended": dice.pick({0: 6, dice.randint(1, 20): 1, queries: 3}) if way == "kvcache" else 0,
    }


def _draw_band(dice: Dice, case: Case) -> dict:
    if not dice.chance(0.65 if case.is_flash else 0.5 if case.way == "object" else 0.3):
        return {}
    if case.way in ("default", "efficient"):
        return {"after": 0}
    fields: dict = {"after": 0, "bottom_right": case.is_flash or dice.chance(0.4)}
    # In `blocks & window`, the window's diagonal is that of the whole tensors.
    if dice.chance(0.4) and (case.is_square or not case.sequences or case.way not in ("object", "attention")):
        after = dice.choice((0, 0, dice.log_uniform(1, case.keys), -1 if case.is_flash else 0))
        is_causal = case.way in ("aten", "xformers")
        fields |= {"before": dice.log_uniform(1, case.keys + 1) - 1, "after": 0 if is_causal else after}
        fields["bottom_right"] |= case.way == "xformers" and not case.sequences
    return fields


def _draw_tensors(dice: Dice, case: Case) -> dict:
    """The ranges, the mask and the bias."""
    combines = case.way in ("object", "attention")
    if case.is_flash or (case.sequences and (case.unused or not combines or dice.chance(0.75))):
        return {}
    if case.after >= 0 and not combines and case.way != "aten":
        return {}
    fields: dict = {}
    if combines and dice.chance(0.6 if case.way == "object" else 0.35):
        patterns = {"documents": 8 * case.is_square, "random": 2, "prefix": 1, "chunks": 1, "padding": 2}
        fields["ranges"] = dice.pick(patterns)
    if case.way not in ("xformers", "aten") and dice.chance(0.3):
        fields |= {"mask": dice.pick(SCORE_SHAPES), "prepared": combines and dice.chance(0.5)}
    if dice.chance({"object": 0, "attention": 0.5}.get(case.way, 0 if "mask" in fields else 0.78)):
        fields |= {
            "bias": dice.pick(SCORE_SHAPES),
            "bias_values": dice.pick({"noise": 5, "zeros": 3, "slopes": 1}),
            "bias_fp32": dice.chance(0.2),
            "hidden": dice.choice(("inf", "min", "1e4")),
        }
    if case.way == "object" and not (case.sequences or case.after >= 0 or "ranges" in fields):
        fields |= {"mask": dice.pick(SCORE_SHAPES), "prepared": True}
    if "mask" in fields or ("bias" in fields and (fields["bias_values"] == "zeros" or dice.chance(0.3))):
        fields["pattern"] = dice.choice(("coin", "padding", "left_padding", "causal", "window", "tiles"))
        fields["hidden_rows"] = dice.chance(0.3)
        if case.queries <= 16 and dice.chance(0.6):  # Decoding in a padded batch.
            fields |= {
                "pattern": dice.choice(("padding", "left_padding")),
                "mask" if "mask" in fields else "bias": "b11k",
            }
    return fields


def _draw_score_functions(dice: Dice, case: Case) -> dict:
    if not (case.way == "attention" or case.is_flash):
        return {}
    slopes = dice.pick({"": 6, "h": 1, "bh": 1})
    # Sequences that become ranges have only the diagonal of the whole, and do not keep NaN out.
    if (
        case.sequences
        and not dataclasses.replace(case, slopes=slopes).is_varlen
        and (case.unused or not case.is_square)
    ):
        slopes = ""
    takes_sinks = case.way == "attention" or (case.way == "kvcache" and case.page and not case.appended)
    return {
        "softcap": dice.pick({0.0: 9, 1.5: 1, 5.0: 1, 50.0: 1}),
        "slopes": slopes,
        "sinks": dice.pick({"": 5, "float32": 1, case.dtype: 1}) if takes_sinks else "",
    }


def _draw_results(dice: Dice, case: Case) -> dict:
    inputs = "qkv" + "b" * bool(case.bias) + "s" * bool(case.sinks)
    some = "".join(name for name in inputs if dice.chance(0.5))
    dropout = 0.0 if case.is_cached else dice.pick({0.0: 10, 0.1: 1, 0.5: 1})
    # Batch invariance may refuse a bias without aligned rows, and covers no sequences that have become ranges.
    has_rows = not case.bias or ("k" in case.bias and (case.way, case.layout) != ("aten", "unaligned"))
    may_be_invariant = not dropout and has_rows and (case.is_varlen or not case.sequences)
    return {
        "grads": "" if case.is_cached else dice.choice(("", "", inputs, inputs, "qkv", some)),
        "lse": case.way in ("attention", "kvcache") and dice.chance(0.5),
        "dropout": dropout,
        "invariant": may_be_invariant and dice.chance(0.15),
    }


def _load(case: Case, budget: Budget) -> float:
    """The largest share of the budget that the case takes, with room for padded rows."""
    width = max(case.head_dim, case.value_dim) + 16
    key_heads = case.heads if case.layout == "expanded" else case.key_heads
    elements = [case.batch * width * rows for rows in (case.heads * case.queries, key_heads * case.keys)]
    shapes = [case.shape_of(dims) for dims in (case.mask, case.bias) if dims]
    elements += [math.prod(shape[:3]) * (shape[3] + 16) for shape in shapes]
    if case.is_cached:
        pages, rows, columns = case.cache_shape()
        elements += [pages * rows * key_heads * width, case.sequences * columns]
    if case.way == "aten":  # Its logsumexp is padded.
        elements.append(math.prod(case.padded_scores()[:3]))
    scores = case.batch * case.heads * sum(len(queries) * len(keys) for queries, keys in case.split)
    if case.dropout:
        scores = max(scores, math.prod(case.padded_scores()) // 2)
    return max(scores / budget.scores, max(elements) / budget.elements)


def _pack(dice: Dice, case: Case, count: int, budget: Budget) -> Case:
    """Has about `count` times the rows, if they fit. The reference takes the sequences one at a time."""
    # Beside offsets, samples run as further heads, which dropout numbers in another order.
    has_samples = case.way in ("object", "attention", "xformers") and not (case.offsets and case.dropout)
    batch = 2 if has_samples and count > 1 and dice.chance(0.2) else 1
    count = min(count // batch, 300 // budget.shrink if case.decoding else 40 // batch)
    sequences = count + dice.randint(0, 3)
    if case.skewed:
        sequences = max(sequences, dice.log_uniform(4 if case.decoding else 40, 1000) // budget.shrink)
    while True:
        queries, keys = case.queries * (sequences if case.decoding else count), case.keys * count
        keys += case.appended * sequences
        packed = dataclasses.replace(case, batch=batch, sequences=sequences, queries=queries, keys=keys)
        if _load(packed, budget) <= 1 or count == sequences == 1:
            return packed
        count, sequences = (count * 2 // 3, sequences) if count > 1 else (1, sequences * 2 // 3)


def _grow(dice: Dice, case: Case, budget: Budget) -> Case:
    """Adds samples or packed sequences: mostly enough to give each block of a GPU many items."""
    room = max(1 / _load(case, budget), 1)
    count = max(int(room * dice.uniform(0.6, 1)), 1) if dice.chance(0.8) else dice.log_uniform(1, min(room, 8))
    if case.sequences:
        return _pack(dice, case, count, budget)
    rank = 4
    if case.way in ("default", "efficient", "object", "attention") and not case.ranges and dice.chance(0.12):
        rank = 3 if count == 1 else 5 if count % 2 == 0 and not case.dropout else 4
    return dataclasses.replace(case, batch=count, rank=rank)


def draw(seed: int, index: int, device: str) -> Case:
    dice, budget, on_gpu = Dice(f"{seed} {index}"), BUDGETS[device], device == "cuda"
    way, dtype = dice.pick(WAYS), dice.pick({"float32": 4, "float16": 3, "bfloat16": 3})
    head_dim, value_dim = _draw_widths(dice)
    query_range, key_range = dice.pick(CACHE_LENGTHS if way == "kvcache" else LENGTHS)
    while True:
        queries, keys = dice.length(*query_range, budget.shrink), dice.length(*key_range, budget.shrink)
        keys = queries if query_range == key_range and dice.chance(0.6) else keys
        key_heads, group = dice.log_uniform(1, 16), dice.pick({1: 12, 2: 2, 3: 1, 4: 3, 7: 1, 8: 2, 16: 1})
        packing = _draw_packing(dice, way, queries)
        is_cached = way == "kvcache" or packing.get("page")
        layout = dice.pick({"heads": 6, "tokens": 8, "padded": 4, "unaligned": 1, "expanded": 0 if is_cached else 1})
        portable = on_gpu and dice.chance(0.3)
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
            latent=value_dim <= head_dim and not is_cached and dice.chance(0.5 if head_dim > 256 else 0.03),
            skewed=dice.chance(0.45),
            scores=dice.pick(
                {"randn": 4, "peaked": 3, "climbing": 1, "falling": 0.5, "jump": 1, "sink": 1, "low": 0.5}
            ),
            scale=dice.pick({math.inf: 16, 1.0: 1, 0.03: 1, -0.2: 1, 0.0: 0.2}),
            layout=layout,
            edge=dice.choice(("start", "end")),
            portable=portable,
            small_memory=portable and dice.chance(0.4),
            tiles=on_gpu and dice.chance(0.2),
            graph=on_gpu and dice.chance(0.1),
            deterministic=dice.chance(0.2),
            tf32=on_gpu and dtype == "float32" and dice.chance(0.15),
            **packing,
        )
        for part in (_draw_band, _draw_tensors, _draw_score_functions, _draw_results):
            case = dataclasses.replace(case, **part(dice, case))
        if not (case.sequences or case.ranges in ("documents", "padding") or "padding" in case.pattern):
            case = dataclasses.replace(case, skewed=False)  # It has no lengths.
        case = _grow(dice, case, budget)
        if _load(case, budget) <= 1:
            return case
