"""Times a training step with dropout on the CPU, on our kernels and on PyTorch's math backend.

PyTorch has no other backend for that step. Exits with 1 unless ours is twice as fast in a tenth of the memory.
"""

import argparse
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff
from sdpa_memeff._measure import Step, device_name, peak_mib

CPU = torch.device("cpu")
BACKENDS = {"math": SDPBackend.MATH, "sdpa_memeff": SDPBackend.EFFICIENT_ATTENTION}


def training_step(backend: SDPBackend, shape: list[int], dtype: torch.dtype, dropout: float) -> Step:
    leaves = [torch.randn(shape, dtype=dtype, requires_grad=True) for _ in range(3)]
    grad = torch.randn(shape, dtype=dtype)

    def step() -> None:
        with sdpa_kernel(backend):
            out = F.scaled_dot_product_attention(leaves[0], leaves[1], leaves[2], dropout_p=dropout)
        torch.autograd.grad(out, leaves, grad)

    return step


def seconds(step: Step) -> tuple[float, float]:
    """By the clock, and summed over the threads. On an idle machine the second is about `threads` times the first."""
    wall, processor = time.perf_counter(), time.process_time()
    step()
    return time.perf_counter() - wall, time.process_time() - processor


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=4, default=[1, 8, 4096, 64], metavar=("B", "H", "L", "D"))
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--repeats", type=int, default=3, help="timed steps of each backend, taken in turns")
    args = parser.parse_args()

    sdpa_memeff.enable()
    dtype = getattr(torch, args.dtype)
    steps = {name: training_step(backend, args.shape, dtype, args.dropout) for name, backend in BACKENDS.items()}
    memory = {name: peak_mib(step, CPU) for name, step in steps.items()}  # Also the warm-up.
    rounds = [{name: seconds(step) for name, step in steps.items()} for _ in range(args.repeats)]
    wall, processor = ({name: statistics.median(r[name][i] for r in rounds) for name in steps} for i in range(2))

    print(f"{device_name(CPU)}, torch {torch.__version__}, {args.dtype} {args.shape}, dropout {args.dropout}")
    print(f"{'':12} {'seconds':>8} {'CPU seconds':>12} {'peak MiB':>9}")
    for name in steps:
        print(f"{name:12} {wall[name]:8.2f} {processor[name]:12.2f} {memory[name]:9.0f}")
    speed, by_processor, saving = (figure["math"] / figure["sdpa_memeff"] for figure in (wall, processor, memory))
    print(f"{speed:.1f}x the speed ({by_processor:.1f}x by CPU time) in 1/{saving:.0f} of the memory")
    return 0 if speed >= 2 and saving > 10 else 1


if __name__ == "__main__":
    sys.exit(main())
