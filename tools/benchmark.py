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
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff
from benchmark_report import Report, Row, draw_chart, markdown
from sdpa_memeff._measure import default_device, device_name, median_ms, peak_mib, relative_error
from workloads import BF16, FP16, FP32, SUITES, Workload, offsets

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, float], Tensor]

PEERS: dict[str, dict[str, SDPBackend | None]] = {
    "cuda": {
        "default": None,
        "efficient": SDPBackend.EFFICIENT_ATTENTION,
        "cudnn": SDPBackend.CUDNN_ATTENTION,
        "flash": SDPBackend.FLASH_ATTENTION,
    },
    "cpu": {"default": None, "math": SDPBackend.MATH},  # For the tests of this script.
}
REFERENCE_PEER = {"cuda": "efficient", "cpu": "math"}  # Our results must agree with this one's.
AGREEMENT = {BF16: 2e-2, FP16: 3e-3, FP32: 1e-5}
NAMES_HELP = f"workloads, or suites: {', '.join(SUITES)} (default: all)"
H100_FLOPS, H100_BYTES_PER_SECOND = 800e12, 3.0e12  # Measured ceilings. fp32 is priced as three 16-bit products.


def sdpa(w: Workload, helped: bool = False) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
        if helped and mask is not None:
            mask = mask.contiguous()
        if helped and w.kv_heads:
            k, v = (t.repeat_interleave(w.heads // w.kv_heads, 1) for t in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, w.causal, enable_gqa=k.size(1) != q.size(1))

    return attend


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


class Trial:
    """One workload's tensors, the same each time it is built, and the measurements made on them."""

    def __init__(self, w: Workload, device: torch.device) -> None:
        self.w, self.device = w, device
        torch.manual_seed(0)
        with device:  # Only here, because a device context slows every call made under it.
            self.inputs = w.tensors()
            self.grad = torch.randn(w.batch, w.q_len, w.heads, w.v_dim or w.dim, dtype=w.dtype).transpose(1, 2)
            self.expected = self.in_float64()
        self.leaves = [t for t in self.inputs if t is not None and t.requires_grad]

    def in_float64(self) -> list[Tensor]:
        """The output, and dQ when training, of the last sample's last head."""
        w, mask = self.w, self.inputs[3]
        q, k, v = (t[-1, -1].detach().double().requires_grad_() for t in self.inputs[:3])
        scores = q @ k.T * w.dim**-0.5
        if w.causal:
            scores = scores.masked_fill(offsets(w) < w.k_len - w.q_len, -torch.inf)
        if mask is not None:
            mask = mask.detach()[-1, -1]
            scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        blind = scores.isneginf().all(-1, keepdim=True)
        out = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0) @ v
        return [out.detach(), *(torch.autograd.grad(out, q, self.grad[-1, -1].double()) if w.train else ())]

    def floor_ms(self) -> float:
        """On an H100, the larger of the arithmetic time for visible pairs and the time to move each tensor once."""
        w, (q, k, v, mask) = self.w, self.inputs
        pairs, keys, mask_bytes = (0.5 if w.causal else 1.0), 1.0, 0
        if mask is not None:
            visible = mask if mask.dtype == torch.bool else mask > -1e3
            pairs, keys = visible.sum().item() / visible.numel(), visible.any(-2).float().mean().item()
            mask_bytes = mask.untyped_storage().nbytes() * (3 if w.mask_grad else 1)
        per_pair = 2 * (q.size(-1) + v.size(-1)) + (2 * (3 * q.size(-1) + 2 * v.size(-1)) if w.train else 0)
        flops = w.batch * w.heads * w.q_len * w.k_len * pairs * per_pair * (3 if w.dtype == FP32 else 1)
        moved = (2 * q.nbytes + keys * (k.nbytes + v.nbytes)) * (3 if w.train else 1) + mask_bytes
        return 1e3 * max(flops / H100_FLOPS, moved / H100_BYTES_PER_SECOND)

    def step(self, attend: Attend, dropout: float) -> list[Tensor]:
        out = attend(*self.inputs, dropout)
        return [out, *(torch.autograd.grad(out, self.leaves, self.grad) if self.w.train else ())]

    def samples(self, attend: Attend) -> list[Tensor]:
        """Every 101st element of the output and of each gradient."""
        return [t.detach().flatten()[::101].double() for t in self.step(attend, 0.0)]

    def error(self, attend: Attend) -> float:
        """Against `in_float64`."""
        return relative_error([t[-1, -1] for t in self.step(attend, 0.0)], self.expected)

    def measure(self, attend: Attend, helped: bool = False) -> dict[str, Any]:
        return {
            "error": self.error(attend),
            "peak_mib": peak_mib(lambda: self.step(attend, self.w.dropout), self.device),
            "ms": median_ms(lambda: self.step(attend, self.w.dropout), self.device),
            "helped": helped,
        }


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
    machine = f"{device_name(device)}, torch {torch.__version__}"

    def trial(stage: str, index: int) -> Trial:
        _, w = chosen[index]
        print(f"[{stage} {index + 1}/{len(chosen)}] {w.name}", file=sys.stderr, flush=True)
        return Trial(w, device)

    baselines = [run_peers(trial("peers", index), with_flex) for index in range(len(chosen))]
    report: Report = {}
    with sdpa_memeff.enabled():
        for index, ((suite, w), (row, samples)) in enumerate(zip(chosen, baselines)):
            ours = run_ours(trial("ours", index), row["peers"], samples)
            report.setdefault(suite, {})[w.name] = row | ours | {"machine": machine}
            if json_path:
                json_path.write_text(json.dumps(report, indent=1))
    return report


def choose(parser: argparse.ArgumentParser, names: Sequence[str]) -> list[tuple[str, Workload]]:
    """The named suites and workloads, or all, each with its suite's name."""
    everything = [(suite, w) for suite, members in SUITES.items() for w in members]
    if unknown := set(names) - set(SUITES) - {w.name for _, w in everything}:
        parser.error(f"no suite or workload is called {', '.join(sorted(unknown))}")
    return [(suite, w) for suite, w in everything if not names or suite in names or w.name in names]


def require_stock_pytorch_on_a_gpu(parser: argparse.ArgumentParser) -> None:
    if not torch.cuda.is_available():
        parser.error("these workloads need a GPU; benchmark_cpu.py measures the CPU kernels")
    if sdpa_memeff.is_enabled():
        parser.error("the peers must run on stock PyTorch: unset SDPA_MEMEFF")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=NAMES_HELP)
    parser.add_argument("--flex", action="store_true", help="add FlexAttention, which takes minutes to compile")
    parser.add_argument("--json", type=Path, help="write the results here, for benchmark_report.py")
    parser.add_argument("--chart", type=Path, help="draw a chart here (needs matplotlib)")
    args = parser.parse_args()
    chosen = choose(parser, args.names)
    require_stock_pytorch_on_a_gpu(parser)

    warnings.simplefilter("ignore")  # Each backend that refuses a call explains at length.
    # A model hands over to autograd's thread once a step, not once a call, and that can take longer than a short call.
    with torch.autograd.set_multithreading_enabled(False):
        report = run(chosen, args.flex, args.json)
    print(markdown(report))
    if args.chart:
        draw_chart(report, args.chart)
    return any("failure" in row for rows in report.values() for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
