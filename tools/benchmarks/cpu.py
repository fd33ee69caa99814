"""Times a training step with dropout on the CPU, on our kernels and on PyTorch's math backend.

PyTorch has no other backend for that step. Exits with 1 unless ours is twice as fast in a tenth of the memory.
"""

import argparse

import torch
import torch.nn.functional as F

from benchmarks.options import machine
from benchmarks.timing import in_turns, using
from benchmarks.workloads import Workload
from sdpa_memeff._diagnostics.measure import peak_mib

CPU = torch.device("cpu")


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("--shape", type=int, nargs=4, default=[1, 8, 4096, 64], metavar=("B", "H", "L", "D"))
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--repeats", type=int, default=3, help="timed steps of each backend, taken in turns")
    args = parser.parse_args(argv)

    q, k, v, grad = (torch.randn(args.shape, dtype=getattr(torch, args.dtype), requires_grad=True) for _ in range(4))
    q.detach().mul_(Workload.score_std)

    def step() -> None:
        torch.autograd.grad(F.scaled_dot_product_attention(q, k, v, dropout_p=args.dropout), (q, k, v), grad)

    memory = {backend: using(backend)(peak_mib)(step, CPU) for backend in ("math", "ours")}
    seconds = in_turns([(backend, step, 1) for backend in memory], CPU, args.repeats).median(1).values / 1e3
    print(f"{machine(CPU)}, {args.dtype} {args.shape}, dropout {args.dropout}")
    for backend, time in zip(memory, seconds):
        print(f"{backend:5} {time:8.2f} s {memory[backend]:6.0f} MiB")
    speed, saving = seconds[0] / seconds[1], memory["math"] / memory["ours"]
    print(f"{speed:.1f}x the speed in 1/{saving:.0f} of the memory")
    return 0 if speed >= 2 and saving > 10 else 1
