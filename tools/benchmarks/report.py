"""Turns the JSON of `tools/benchmark workloads` into Markdown tables and a chart. Needs neither torch nor a GPU."""

import argparse
import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]  # "peers" by name, and either "ours" and "auto" or "failure". Each result has "ms" and "peak_mib".
Report = dict[str, dict[str, Row]]  # By suite, then by workload.

PEER_TITLES = {
    "default": "Default",
    "efficient": "Efficient",
    "cudnn": "cuDNN",
    "flash": "Flash",
    "flex": "Flex",
    "math": "Math",
}
LEGEND = (
    "Times are in milliseconds. A dash: the backend refuses the call, or was not run. "
    "\\*: it needed a contiguous mask or repeated K/V heads, and those copies are timed. "
    "Auto is sdpa_memeff under PyTorch's default flags."
)


def speedup(row: Row, peer: str) -> float:
    """A peer's time over ours; "best" is the fastest peer. A refused or inaccurate call of ours has no speed."""
    peer_ms = min(p["ms"] for p in row["peers"].values()) if peer == "best" else row["peers"][peer]["ms"]
    return peer_ms / row["ours"]["ms"] if "ours" in row else 0.0


def mean_speedup(rows: dict[str, Row], peer: str) -> float | None:
    """The geometric mean, if the peer ran every workload."""
    if peer != "best" and any(peer not in row["peers"] for row in rows.values()):
        return None
    speedups = [speedup(row, peer) for row in rows.values()]
    return statistics.geometric_mean(speedups) if all(speedups) else 0.0


def machines(report: Report) -> str:
    return "; ".join(sorted({row["machine"] for rows in report.values() for row in rows.values() if "machine" in row}))


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    """A Markdown table whose columns after the first hold figures."""
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def summary_table(report: Report) -> str:
    def cells(suite: str, rows: dict[str, Row]) -> list[str]:
        means = [mean_speedup(rows, peer) for peer in ("default", "efficient", "best")]
        worst = min(rows, key=lambda name: speedup(rows[name], "best"))
        figures = ["-" if mean is None else f"{mean:.2f}x" for mean in means]
        return [suite, str(len(rows)), *figures, f"{speedup(rows[worst], 'best'):.2f}x ({worst})"]

    header = ["Suite", "Workloads", "Over default", "Over efficient", "Over the best peer", "Lowest over the best peer"]
    return table(header, (cells(suite, rows) for suite, rows in report.items()))


def suite_table(rows: dict[str, Row]) -> str:
    def time(result: dict[str, Any] | None) -> str:
        return f"{result['ms']:.3f}" + "\\*" * result["helped"] if result else "-"

    def cells(name: str, row: Row) -> list[str]:
        times = [time(row["peers"].get(peer)) for peer in peers]
        if "ours" not in row:
            return [name, *times, "-", "-", f"failed: {row.get('failure', 'not run')}", "-"]
        memory = " / ".join(f"{r['peak_mib']:.0f}" if r else "-" for r in (row["ours"], row["peers"].get("default")))
        return [name, *times, time(row["ours"]), time(row["auto"]), f"{speedup(row, 'best'):.2f}x", memory]

    peers = [peer for peer in PEER_TITLES if any(peer in row["peers"] for row in rows.values())]
    header = ["Workload", *map(PEER_TITLES.__getitem__, peers), "Ours", "Auto", "Over the best", "MiB, ours / default"]
    return table(header, (cells(name, row) for name, row in rows.items()))


def markdown(report: Report, caption: str = "") -> str:
    parts = [caption or machines(report), summary_table(report), LEGEND]
    parts += [f"### {suite}\n\n{suite_table(rows)}" for suite, rows in report.items()]
    return "\n\n".join(filter(None, parts))


def draw_chart(report: Report, path: Path, caption: str = "", by_suite: bool = False) -> None:
    """Bars of our speed-up over PyTorch's default choice and over the best peer, for each workload or each suite."""
    from matplotlib.figure import Figure

    if by_suite:
        groups = report
    else:
        groups = {f"{name} ({suite})": {name: row} for suite, rows in report.items() for name, row in rows.items()}
    figure = Figure(figsize=(8, 1.5 + (0.42 if by_suite else 0.3) * len(groups)), layout="constrained")
    axes = figure.subplots()
    for shift, peer, label, colour in (
        (-0.2, "default", "over PyTorch's default choice", "#9ecae1"),
        (0.2, "best", "over the fastest other backend", "#08519c"),
    ):
        speedups = [mean_speedup(rows, peer) or 0.0 for rows in groups.values()]
        bars = axes.barh([place + shift for place in range(len(groups))], speedups, 0.4, label=label, color=colour)
        axes.bar_label(bars, fmt="%.2fx", padding=2, fontsize=9 if by_suite else 7)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--", zorder=0)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_ylim(len(groups) - 0.4, -0.6)
    axes.margins(x=0.08)
    axes.set_xlabel("Speed-up of sdpa_memeff" + (", geometric mean of each suite" if by_suite else ""))
    axes.set_title(caption or machines(report), fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=120)


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("results", nargs="+", type=Path, help="JSON files; a later one replaces the workloads it has")
    parser.add_argument("--chart", type=Path, help="draw each workload here (needs matplotlib)")
    parser.add_argument("--summary-chart", type=Path, help="draw each suite's mean here")
    parser.add_argument("--caption", default="", help="the device and versions, if the files do not name them")
    args = parser.parse_args(argv)

    report: Report = {}
    for path in args.results:
        for suite, rows in json.loads(path.read_text()).items():
            report.setdefault(suite, {}).update(rows)
    print(markdown(report, args.caption))
    if args.chart:
        draw_chart(report, args.chart, args.caption)
    if args.summary_chart:
        draw_chart(report, args.summary_chart, args.caption, by_suite=True)
    return 0
