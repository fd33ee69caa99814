"""Attention calls drawn at random, to find the ones that nobody thought of tuning."""

import math
from collections.abc import Callable
from dataclasses import replace
from random import Random

import torch
from torch import Tensor

from benchmarks.workloads import BF16, FP16, FP32, Workload, additive, bias, causal, offsets, right_pad

HEAD_DIMS = [16, 32, 40, 48, 64, 64, 64, 72, 80, 96, 112, 128, 128, 128, 160, 192, 256, 512]
KEY_LENGTHS = [24, 50, 65, 77, 100, 128, 144, 200, 256, 320, 512, 600, 1024, 1500, 2048, 4096]
OTHER_QUERY_LENGTHS = [1, 8, 24, 40, 100, 1024, 4096]
OPERATIONS = [3e9, 3e10, 1e11]  # Roughly, of a forward pass. They set the batch.
MOST_HEADS, MOST_SCORES = 30_000, 6e8  # In a call. PyTorch's math backend keeps all the scores.


def coin_flips(w: Workload) -> Tensor:
    return torch.rand(1, 1, w.q_len, w.k_len) < 0.5


def neighbourhood(w: Workload) -> Tensor:
    """Each query sees 7 by 7 keys of a square image."""
    side = math.isqrt(w.k_len)
    keys, queries = torch.arange(w.k_len), torch.arange(w.q_len)[:, None] % w.k_len
    return (((queries // side - keys // side).abs() <= 3) & ((queries % side - keys % side).abs() <= 3))[None, None]


MASKS: dict[str, Callable[[Workload], Tensor] | None] = {
    "none": None,
    "causal": None,
    "random": coin_flips,
    "neighbourhood": neighbourhood,
    "window": lambda w: (offsets(w).abs() <= w.k_len // 8)[None, None],
    "padding": right_pad,
    "additive-padding": lambda w: additive(w, right_pad(w)),
    "additive-causal": lambda w: additive(w, causal(w) & right_pad(w)),
    "bias": lambda w: bias(w, 1),
    "learned-bias": lambda w: bias(w, 1),
    "fp32-bias": lambda w: bias(w, 1).float(),
}


def draw(seed: int) -> Workload:
    random = Random(seed)
    while True:
        w = _draw_any(random)
        if w.batch * w.heads <= MOST_HEADS and w.batch * w.heads * w.q_len * w.k_len <= MOST_SCORES:
            return w


def _draw_any(random: Random) -> Workload:
    dim, heads, keys = random.choice(HEAD_DIMS), random.choice([4, 8, 12, 16, 32]), random.choice(KEY_LENGTHS)
    mask = random.choice([*MASKS, "none", "none", "causal"])
    queries = keys if "causal" in mask or random.random() < 0.75 else random.choice(OTHER_QUERY_LENGTHS)
    train = mask == "learned-bias" or random.random() < 0.5
    # Moving a row takes about as long as 150 scores.
    operations = 4 * heads * max(dim, 64) * (max(queries, 64) * max(keys, 64) + 150 * (queries + keys))
    w = Workload(
        name="",
        batch=max(1, int(random.choice(OPERATIONS) / operations)),
        heads=heads,
        q_len=queries,
        k_len=keys,
        dim=dim,
        dtype=random.choice([BF16, BF16, FP16, FP32]),
        mask=MASKS[mask],
        train=train,
        mask_grad=mask == "learned-bias",
        causal=mask == "causal",
        dropout=0.1 if train and random.random() < 0.2 else 0.0,
        kv_heads=heads // 4 if random.random() < 0.25 else None,
        layout=random.choice(["blhd", "blhd", "bhld"]),
    )
    sizes = f"b={w.batch} h={heads}/{w.kv_heads or heads} q={queries} k={keys} d={dim}"
    extras = " train" * train + " dropout" * bool(w.dropout)
    return replace(w, name=f"{sizes} {str(w.dtype).removeprefix('torch.')} {w.layout} {mask}{extras}")
