"""Compares the architectures of transformers on attn_implementation="sdpa_memeff" with "eager", on the CPU.

Each is built from its default config, made tiny, with random weights. The checks are the forward pass, gradients,
padding, generation with both caches, packed documents and the vision tower, as far as "eager" itself runs them. The
output is the table of docs/models.md.
"""

import argparse
import collections
import dataclasses
import json
import os
import random
import sys
import warnings
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # A few default configs would fetch another model's.
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA does not survive a fork.

import torch
import transformers as hf

from sweep import tiny
from sweep.checks import Verdict
from sweep.processes import judge_all

ROUTES = {
    "name": "Run on our kernels with the name, and equal `eager`",
    "enable": "Call SDPA themselves, so `enable()` serves them",
    "never": "Never reach us: no attention, or their own in plain ops",
    "untested": "Not checked: the sweep cannot shrink or feed them",
}


def markdown(verdicts: list[Verdict]) -> str:
    groups: dict[str, list[str]] = {title: [] for title in ("Wrong, or an error", *ROUTES.values())}
    for verdict in verdicts:
        groups["Wrong, or an error" if verdict.faults else ROUTES[verdict.route]].append(verdict.model_type)
    lines = ["| Architectures that | Count | Model types |", "| --- | ---: | --- |"]
    lines += [f"| {title} | {len(names)} | {', '.join(names)} |" for title, names in groups.items()]
    counts = collections.Counter(check for verdict in verdicts if verdict.route == "name" for check in verdict.passed)
    lines += ["", f"Checks passed with the name: {', '.join(f'{check} {n}' for check, n in counts.most_common())}."]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser("sweep", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="model types, such as gemma2 (default: all)")
    parser.add_argument("--sample", type=int, help="take only so many of them, at random")
    parser.add_argument("--seed", type=int, default=0, help="for the sample")
    parser.add_argument("--workers", type=int, default=1, help="processes")
    parser.add_argument("--json", type=Path, help="write every verdict here")
    parser.add_argument("--verbose", action="store_true", help='also say why a check cannot run with "eager"')
    args = parser.parse_args()
    if unknown := set(args.names) - set(tiny.model_types()):
        parser.error(f"transformers {hf.__version__} has no model type {', '.join(sorted(unknown))}")
    if args.workers < 1 or (args.sample is not None and args.sample < 1):
        parser.error("--workers and --sample must be at least 1")
    names = args.names or tiny.model_types()
    if args.sample:
        names = sorted(random.Random(args.seed).sample(names, min(args.sample, len(names))))

    torch.set_num_threads(1)
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    warnings.simplefilter("ignore")
    verdicts = []
    for verdict in judge_all(names, args.workers):
        verdicts.append(verdict)
        notes = [f"FAULT in {check}: {fault}" for check, fault in verdict.faults.items()]
        notes += [f"no {check}: {why}" for check, why in verdict.left_out.items() if args.verbose]
        line = f"{verdict.model_type} ({verdict.route}, {verdict.seconds:.1f} s): {', '.join(verdict.passed)}"
        print(line, *notes, sep="\n    ", file=sys.stderr, flush=True)
    verdicts.sort(key=lambda verdict: verdict.model_type)
    if args.json:
        args.json.write_text(json.dumps([dataclasses.asdict(verdict) for verdict in verdicts], indent=1))
    print(f"transformers {hf.__version__}, torch {torch.__version__}\n\n{markdown(verdicts)}")
    return any(verdict.faults for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
