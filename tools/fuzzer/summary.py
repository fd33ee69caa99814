"""What a run covered, and how near it came to its limits."""

import collections
import re
import textwrap

from fuzzer.cases import Case
from fuzzer.trial import Outcome

_FEATURES = (
    "mask prepared ranges bias bias_fp32 sequences offsets unused skewed decoding page appended softcap slopes sinks "
    "grads lse dropout portable small_memory tiles graph deterministic invariant tf32"
)


def _counts(title: str, counts: dict[str, int] | dict[str, str]) -> str:
    """Breaks lines only between entries."""
    entries = ", ".join(f"{name} {count}".replace(" ", "\0") for name, count in sorted(counts.items()))
    return textwrap.fill(f"{title}: {entries}", 120, subsequent_indent="  ").replace("\0", " ")


class Summary:
    def __init__(self) -> None:
        self.judged = self.failed = self.traced = 0
        self.ways: collections.Counter[str] = collections.Counter()
        self.features: collections.Counter[str] = collections.Counter()
        self.skipped: collections.Counter[str] = collections.Counter()
        self.kernels: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self.shares: dict[str, dict[tuple[str, str], float]] = collections.defaultdict(dict)
        self.nearest = 0.0, Case()

    def add(self, case: Case, outcome: Outcome) -> None:
        if outcome.skipped:
            self.skipped[outcome.skipped] += 1
            return
        self.judged += 1
        self.failed += bool(outcome.faults)
        self.traced += bool(outcome.kernels)
        self.ways[case.way] += 1
        self.features.update(name for name in _FEATURES.split() if getattr(case, name))
        for kernel in outcome.kernels:
            function = re.split("[<(]", kernel.replace("(anonymous namespace)::", "").partition("sdpa_memeff::")[2])[0]
            self.kernels[function.removesuffix("_kernel")][kernel] += 1
        if not outcome.faults:
            shares = self.shares["tf32" if case.tf32 else case.dtype]
            for key, share in outcome.shares.items():
                shares[key] = max(share, shares.get(key, 0))
                self.nearest = max(self.nearest, (share, case), key=lambda pair: pair[0])

    def __str__(self) -> str:
        lines = [_counts("By way in", self.ways), _counts("With", self.features)]
        if self.skipped:
            lines.append(_counts("Not judged", self.skipped))
        if self.kernels:
            kernels = {name: f"{counts.total()} ({len(counts)})" for name, counts in self.kernels.items()}
            lines.append(_counts(f"By kernel (and its instantiations), in {self.traced} traced cases", kernels))
        lines.append("Largest share of the limit for an element/a row/the whole, in the cases that passed:")
        for dtype, shares in sorted(self.shares.items()):
            names = [name for name in ("out", "lse", "dq", "dk", "dv", "db", "ds") if (name, "row") in shares]
            cells = [name + " " + "/".join(f"{s:.2f}" for (n, _), s in shares.items() if n == name) for name in names]
            lines.append(f"  {dtype:9}" + "  ".join(cells))
        lines.append(f"Nearest to a limit, at {self.nearest[0]:.2f}: {self.nearest[1]}")
        return "\n".join([*lines, f"{self.judged} cases, {self.failed} failed"])
