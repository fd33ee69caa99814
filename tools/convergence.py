"""Trains a small GPT on Python's own library source, with sdpa_memeff and with PyTorch's math backend.

A backward pass that replays the wrong dropout mask can pass every unit test and still stop a model from converging.
Runs with the same seed share their initial weights and their batches, and differ in their dropout masks. The command
fails unless the two backends' mean losses stay within the spread between seeds.
"""

import argparse
import dataclasses
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import sysconfig
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff
from sdpa_memeff._diagnostics.measure import default_device, device_name

BACKENDS = {"math": SDPBackend.MATH, "sdpa_memeff": SDPBackend.EFFICIENT_ATTENTION}
DTYPES = ("float32", "bfloat16")
Run = dict[str, Any]  # What `train` returns.


@dataclasses.dataclass(frozen=True)
class Settings:
    layers: int = 2
    width: int = 256
    heads: int = 4
    context: int = 256
    batch: int = 16
    dropout: float = 0.1
    learning_rate: float = 2e-3
    steps: int = 600
    report_every: int = 25
    seconds: float | None = None


class Block(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        width, self.heads, self.dropout = settings.width, settings.heads, settings.dropout
        self.project_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project_in(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        out = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout * self.training, is_causal=True)
        x = x + self.project_out(out.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    """Predicts the next byte."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, settings.width)
        nn.init.normal_(self.embed.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(settings.context, settings.width))
        self.blocks = nn.Sequential(*(Block(settings) for _ in range(settings.layers)))
        self.predict = nn.Sequential(nn.LayerNorm(settings.width), nn.Linear(settings.width, 256))

    def forward(self, text: Tensor) -> Tensor:
        """The loss on [batch, context + 1] bytes."""
        logits = self.predict(self.blocks(self.embed(text[:, :-1]) + self.positions))
        return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def library_passages(length: int) -> Tensor:
    """The standard library's top-level modules, cut into [passages, length] bytes."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(file.read_bytes() for file in files)), dtype=torch.uint8)
    return text.unfold(0, length, length).long()


def train(settings: Settings, backend: str, dtype: str, seed: int) -> Run:
    """One run, with its held-out loss after every `report_every` steps."""
    device = default_device()
    passages = library_passages(settings.context + 1).to(device)
    held_out = torch.arange(len(passages), device=device) % (len(passages) // (4 * settings.batch)) == 0
    validation, training = passages[held_out], passages[~held_out]

    torch.manual_seed(seed)
    model = Gpt(settings).to(device)
    batches = torch.randint(len(training), (settings.steps, settings.batch)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate, betas=(0.9, 0.95), fused=True)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=settings.steps // 10)

    def loss(text: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == "bfloat16"):
            return model(text)

    losses = []
    with sdpa_memeff.enabled(), sdpa_kernel(BACKENDS[backend]):
        with sdpa_memeff.record() as recording:
            loss(training[batches[0]]).backward()
        if bool(recording.taken) != (backend == "sdpa_memeff"):
            raise RuntimeError(f"The {backend} run got another backend:\n{recording}")
        began = time.monotonic()
        for step, batch in enumerate(batches, 1):
            optimizer.zero_grad()
            loss(training[batch]).backward()
            optimizer.step()
            warm_up.step()
            if step % settings.report_every == 0:
                model.eval()
                with torch.no_grad():
                    losses.append(loss(validation).item())
                model.train()
                if settings.seconds and time.monotonic() - began > settings.seconds:
                    break
    return {
        "backend": backend,
        "dtype": dtype,
        "seed": seed,
        "machine": f"{device_name(device)}, torch {torch.__version__}",
        "settings": dataclasses.asdict(settings),
        "losses": losses,
    }


def losses_by_step(runs: list[Run], backend: str, dtype: str) -> dict[int, list[float]]:
    """Each seed's loss, at the steps that every run reached."""
    reports, every = min(len(run["losses"]) for run in runs), runs[0]["settings"]["report_every"]
    chosen = [run["losses"] for run in runs if (run["backend"], run["dtype"]) == (backend, dtype)]
    return {(index + 1) * every: [losses[index] for losses in chosen] for index in range(reports)}


def gap_and_spread(runs: list[Run], dtype: str) -> tuple[float, float]:
    """Averaged over training: the distance between the backends' mean losses, and the range of math's seeds."""
    math, ours = (losses_by_step(runs, backend, dtype).values() for backend in BACKENDS)
    gap = statistics.fmean(abs(statistics.fmean(a) - statistics.fmean(b)) for a, b in zip(math, ours))
    return gap, statistics.fmean(max(seeds) - min(seeds) for seeds in math)


def markdown(runs: list[Run]) -> str:
    lines = [
        runs[0]["machine"],
        "",
        "| dtype | Steps | Final loss, math | Final loss, sdpa_memeff | Gap between backends | Spread between seeds |",
        "| --- | ---: | ---: | ---: | ---: | ---: |",
    ]
    for dtype in DTYPES:
        (steps, math), (_, ours) = (losses_by_step(runs, backend, dtype).popitem() for backend in BACKENDS)
        figures = (statistics.fmean(math), statistics.fmean(ours), *gap_and_spread(runs, dtype))
        lines.append(f"| {dtype} | {steps} | {' | '.join(f'{figure:.4f}' for figure in figures)} |")
    return "\n".join(lines)


def draw_plot(runs: list[Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    figure.suptitle(f"Mean and range over seeds. {runs[0]['machine']}", fontsize=10)
    for axes, dtype in zip(figure.subplots(1, 2, sharey=True), DTYPES):
        for backend, colour, style in zip(BACKENDS, ("#d95f02", "#08519c"), ("-", "--")):
            steps, seeds = zip(*losses_by_step(runs, backend, dtype).items())
            axes.fill_between(steps, [*map(min, seeds)], [*map(max, seeds)], color=colour, alpha=0.2, linewidth=0)
            axes.plot(steps, [*map(statistics.fmean, seeds)], style, color=colour, label=backend)
        axes.set(title=dtype, xlabel="Step", ylabel="Held-out loss (nats per byte)")
        axes.label_outer()
        axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def train_all(settings: Settings, seeds: int) -> list[Run]:
    """A model this small is bound by its host thread, so the runs share the device, each in its own process."""
    jobs = list(itertools.product(BACKENDS, DTYPES, range(seeds)))
    workers = min(len(jobs), len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        runs = []
        for future in [pool.submit(train, settings, *job) for job in jobs]:
            runs.append(future.result())
            print(f"[{len(runs)}/{len(jobs)}] {'{backend} {dtype} seed {seed}'.format(**runs[-1])}", file=sys.stderr)
    return runs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=Settings.steps)
    parser.add_argument("--seconds", type=float, help="stop each run after this long")
    parser.add_argument("--json", type=Path, help="write the losses here")
    parser.add_argument("--from-json", type=Path, help="report on these losses instead of training")
    parser.add_argument("--plot", type=Path, help="draw the losses here (needs matplotlib)")
    args = parser.parse_args()
    if args.seeds < 2 or args.steps < Settings.report_every:
        parser.error(f"a comparison needs at least 2 seeds and {Settings.report_every} steps")

    if args.from_json:
        runs = json.loads(args.from_json.read_text())
    else:
        runs = train_all(Settings(steps=args.steps, seconds=args.seconds), args.seeds)
    if args.json:
        args.json.write_text(json.dumps(runs))
    print(markdown(runs))
    if args.plot:
        draw_plot(runs, args.plot)
    return not all(gap <= spread for gap, spread in (gap_and_spread(runs, dtype) for dtype in DTYPES))


if __name__ == "__main__":
    sys.exit(main())
