"""The numbers of aten_ext/plan/tuning_h100.h, and which changes to them the measurements support."""

import math
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

HEADER = Path(__file__).resolve().parents[2] / "aten_ext/plan/tuning_h100.h"
# A member with its value, or a row of forward_costs.
LINE = re.compile(r"^ +(?:double (\w+) = ([\d.]+);|\{([\d.]+), ([\d.]+)\},  // (\d+):)", re.M)
FACTORS, COST_FACTORS = (0.5, 0.75, 1.33, 2), (0.85, 0.93, 1.07, 1.15)
FEWEST_CALLS, LEAST_GAIN = 5, 0.03


@dataclass(frozen=True)
class Number:
    name: str
    value: float
    span: tuple[int, int]  # In the header's text.


@dataclass
class Proposal:
    index: int  # Of its number.
    value: float
    gains: dict[str, float] = field(default_factory=dict)  # log(time before / after) of each call that it replans.

    @property
    def is_supported(self) -> bool:
        gains = list(self.gains.values())
        if len(gains) < FEWEST_CALLS:
            return False
        return statistics.mean(gains) >= max(LEAST_GAIN, 2 * statistics.stdev(gains) / math.sqrt(len(gains)))


def read(text: str) -> list[Number]:
    """In the order of the struct's members."""
    numbers = []
    for line in LINE.finditer(text):
        groups = {line[1]: 2} if line[1] else {f"tile_us[{line[5]}]": 3, f"item_us[{line[5]}]": 4}
        numbers += [Number(name, float(line[group]), line.span(group)) for name, group in groups.items()]
    return numbers


def propose(numbers: list[Number]) -> Iterator[Proposal]:
    for index, number in enumerate(numbers):
        for factor in COST_FACTORS if "[" in number.name else FACTORS:
            yield Proposal(index, float(f"{factor * number.value:.3g}"))


def choose(proposals: list[Proposal]) -> list[Proposal]:
    """The best first. No two share a number or a call, since neither was measured beside the other."""
    chosen: list[Proposal] = []
    for proposal in sorted(proposals, key=lambda p: -sum(p.gains.values())):
        if proposal.is_supported and all(
            p.index != proposal.index and p.gains.keys().isdisjoint(proposal.gains) for p in chosen
        ):
            chosen.append(proposal)
    return chosen


def rewrite(text: str, chosen: list[Proposal]) -> str:
    numbers = read(text)
    for proposal in sorted(chosen, key=lambda p: -p.index):
        start, end = numbers[proposal.index].span
        text = text[:start] + f"{proposal.value:f}".rstrip("0").rstrip(".") + text[end:]
    return text
