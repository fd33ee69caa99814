"""Times sdpa_memeff beside PyTorch's own attention backends, on one GPU, in one run.

A time is one whole F.scaled_dot_product_attention call, mask handling included, plus the backward pass for training
workloads. All peers run before sdpa_memeff is enabled. 'ours' forces the efficient backend; 'auto' is sdpa_memeff
enabled under PyTorch's default flags. A peer that refuses a call gets a second try with a contiguous mask and repeated
K/V heads, those copies timed. FlexAttention gets its block mask for free.
"""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff
from benchmarks.options import add_names, add_score_std, chosen_workloads, machine, require_stock_pytorch_on_a_gpu
from benchmarks.report import Report, Row, draw_chart, markdown
from benchmarks.trial import AGREEMENT, Attend, Trial, sdpa
from benchmarks.workloads import Workload
from sdpa_memeff import _ops
from sdpa_memeff._diagnostics.measure import default_device, relative_error

PEERS: dict[str, dict[str, SDPBackend | None]] = {
    "cuda": {
        "default": None,
        "efficient": SDPBackend.EFFICIENT_ATTENTION,
        "cudnn": SDPBackend.CUDNN_ATTENTION,
        "flash": SDPBackend.FLASH_ATTENTION,
    },
    "cpu": {"default": None, "math": SDPBackend.MATH},  # For the tests of this command.
}
REFERENCE_PEER = {"cuda": "efficient", "cpu": "math"}  # Our results must agree with this one's.


def flex(w: Workload, mask: Tensor | None) -> Attend:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()
    options: dict[str, Any] = {"enable_gqa": bool(w.kv_heads)}
    if w.causal:
        options["block_mask"] = create_block_mask(lambda b, h, i, j: i >= j, None, None, w.q_len, w.k_len)
    elif mask is not None and mask.dtype == torch.bool:
        visible = mask.expand(w.batch, 1, w.q_len, w.k_len)
        blocks = create_block_mask(lambda b, h, i, j: visible[b, 0, i, j], w.batch, None, w.q_len, w.k_len)
        options["block_mask"] = blocks
    elif mask is not None:
        bias, varies = mask, [size > 1 for size in mask.shape]

        def add_bias(score: Tensor, *at: Tensor) -> Tensor:
            return score + bias[tuple(i if moves else i * 0 for i, moves in zip(at, varies))]

        options["score_mod"] = add_bias
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    return lambda q, k, v, *_: compiled(q, k, v, **options)


def run_peers(trial: Trial, with_flex: bool) -> tuple[Row, list[Tensor]]:
    """The peers' results, and samples of the reference peer's outputs."""
    w, kind = trial.w, trial.device.type
    peers, samples = {}, []
    for name, backend in PEERS[kind].items():
        for helped in (False, True):
            with contextlib.suppress(RuntimeError), sdpa_kernel(backend) if backend else contextlib.nullcontext():
                peers[name] = trial.measure(sdpa(w, helped), helped)
                if name == REFERENCE_PEER[kind]:
                    samples = trial.samples(sdpa(w, helped))
                break
    if with_flex and not w.dropout:
        with contextlib.suppress(Exception):  # The compiler refuses a call in many ways.
            peers["flex"] = trial.measure(flex(w, trial.inputs[3]))
    return {"peers": peers} | ({"floor_ms": trial.floor_ms()} if kind == "cuda" else {}), samples


def run_ours(trial: Trial, peers: dict[str, Any], peer_samples: list[Tensor]) -> Row:
    """Our results, or why they do not count."""
    attend, reference = sdpa(trial.w), REFERENCE_PEER[trial.device.type]
    if reference not in peers:
        return {"failure": f"the {reference} backend did not run, so there is nothing to check against"}
    try:
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            with sdpa_memeff.record() as recording:
                apart = relative_error(trial.samples(attend), peer_samples)
            ours = trial.measure(attend)
        auto = trial.measure(attend)
    except RuntimeError as error:
        return {"failure": str(error).splitlines()[0]}
    if not recording.taken:
        return {"failure": "sdpa_memeff did not take the call"}
    if not apart <= AGREEMENT[trial.w.dtype]:
        return {"failure": f"the output or a gradient is {apart:.1g} from the {reference} backend's"}
    if not ours["error"] <= 2 * peers[reference]["error"]:
        return {"failure": f"an error of {ours['error']:.1g} is over twice the {reference} backend's"}
    return {"ours": ours, "auto": auto}


def run(chosen: list[tuple[str, Workload]], with_flex: bool = False, json_path: Path | None = None) -> Report:
    device = default_device()

    def trial(stage: str, index: int) -> Trial:
        _, w = chosen[index]
        print(f"[{stage} {index + 1}/{len(chosen)}] {w.name}", file=sys.stderr, flush=True)
        return Trial(w, device)

    baselines = [run_peers(trial("peers", index), with_flex) for index in range(len(chosen))]
    report: Report = {}
    with sdpa_memeff.enabled():
        for index, ((suite, w), (row, samples)) in enumerate(zip(chosen, baselines)):
            ours = run_ours(trial("ours", index), row["peers"], samples)
            report.setdefault(suite, {})[w.name] = row | ours | {"machine": machine(device)}
            if json_path:
                json_path.write_text(json.dumps(report, indent=1))
    return report


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    add_names(parser)
    add_score_std(parser)
    parser.add_argument("--flex", action="store_true", help="add FlexAttention, which takes minutes to compile")
    parser.add_argument("--json", type=Path, help="write the results here, for `tools/benchmark report`")
    parser.add_argument("--chart", type=Path, help="draw a chart here (needs matplotlib)")
    parser.add_argument(
        "--portable", type=int, choices=(163, 99), help="force the portable kernels, with so many KiB of shared memory"
    )
    args = parser.parse_args(argv)
    chosen = chosen_workloads(parser, args.names, args.score_std)
    require_stock_pytorch_on_a_gpu(parser)
    if args.portable:
        _ops.force_portable(True)
        _ops.limit_portable_memory(args.portable)

    # A model hands over to autograd's thread once a step, not once a call, and that can take longer than a short call.
    with torch.autograd.set_multithreading_enabled(False):
        report = run(chosen, args.flex, args.json)
    print(markdown(report))
    if args.chart:
        draw_chart(report, args.chart)
    return any("failure" in row for rows in report.values() for row in rows.values())
