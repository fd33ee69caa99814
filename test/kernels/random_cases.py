"""Prints cases that mix every feature at random: python random_cases.py FIRST_SEED COUNT | kernel_check -"""

import sys
from random import Random

PATTERNS = ["causal", "window", "padding", "left_padding", "prefix", "documents", "random", "tiles", "rows"]
ORDERS = ["aligned", "aligned", "dense", "transposed", "heads"]


def random_case(seed):
    random = Random(seed)
    pick = random.choice

    def sometimes(probability):
        return random.random() < probability

    def length():
        return pick([random.randint(2, 20), random.randint(2, 300), 64 * random.randint(1, 5) + random.randint(-1, 1)])

    def head_dim():
        return pick([16, 32, 64, 128, 8 * random.randint(2, 34), 8 * random.randint(2, 70)])

    def shape():
        return "".join(axis for axis in "bhqk" if sometimes(0.7)) or "k"

    key_heads, dim = pick([1, 1, 2]), head_dim()
    case = {
        "seed": seed,
        "dtype": pick(["f16", "bf16", "f16", "bf16", "f32"]),
        "h": key_heads * pick([1, 1, 2, 3]),
        "kh": key_heads,
        "d": dim,
        "dv": head_dim() if sometimes(0.2) else dim,
        "layout": pick(["bhsd", "bshd", "padded"]),
        "multiprocessors": pick([1, 3, 16]),
        "schedule": seed,
    }
    if sometimes(0.25):
        queries, keys = ([length(), length() * sometimes(0.7), length()] for _ in range(2))
        case |= {"packed": "+".join(map(str, queries)), "packed_k": "+".join(map(str, keys)), "spare": pick([0, 5])}
        if sometimes(0.3):
            case["key_counts"] = "+".join(str(random.randint(0, count)) for count in keys)
        if sometimes(0.5):
            case |= {"max_q": pick([max(queries), max(queries), length()]), "max_k": pick([1, max(keys), length()])}
    else:
        case |= {"b": pick([1, 1, 2, 3]), "q": length(), "k": length()}
        if sometimes(0.15):  # A step of decoding, with a cache that is partly filled.
            case |= {"q": random.randint(1, 9), "k": random.randint(600, 1200), "unwritten": 256}
        if sometimes(0.1):
            case["shared_kv"] = pick(["b", "h", "bh"])
    if sometimes(0.4):
        case |= {"after": pick([0, 0, length()]), "bottom_right": pick([0, 1])}
    if sometimes(0.2):
        case["before"] = length()
    if sometimes(0.35):
        case |= {"mask": pick(PATTERNS), "mask_shape": shape(), "mask_order": pick(ORDERS), "mask_offset": pick([0, 1])}
        case["bits"] = pick([0, 1])
    gradients = pick(["qkv", "qkv", "qkvl", "q", "kv", "v"])
    if sometimes(0.4):
        case |= {"bias": pick(["normal", "normal", "zero"]), "bias_shape": shape(), "bias_order": pick(ORDERS)}
        gradients += pick(["", "b"])
        if sometimes(0.5):
            case |= {"bias_hides": pick(PATTERNS), "bias_fill": pick(["-inf", "min"])}
    if "unwritten" in case:
        case |= {"mask": pick(["prefix", "padding"]), "mask_shape": pick(["bk", "bqk", "k"])}
    if sometimes(0.3):
        case["empty_lse"] = 0
    if sometimes(0.25):
        case["dropout"] = 0.2
    if sometimes(0.2):
        case["deterministic"] = 1
    if sometimes(0.2):
        case |= {"softcap": pick([2, 30]), "magnitude": 3}
    if sometimes(0.2):
        case["alibi"] = pick(["h", "bh"])
    if sometimes(0.2):
        case["sinks"], gradients = pick([-2, 4]), gradients + "s"
    if "packed" in case:
        case |= {"packed_lse": pick([0, 1]), "lead": pick([0, 0, 70])}
    elif sometimes(0.25):
        case["ranges"] = pick(["documents", "causal_documents", "prefix", "random"])
    if case["dtype"] == "f32" and sometimes(0.4):  # Only then can it use fp16x2 pieces.
        case["lse"], gradients = 0, "none"
    return " ".join(f"{key}={value}" for key, value in (case | {"grads": gradients}).items())


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(*(random_case(seed) for seed in range(first, first + count)), sep="\n")
