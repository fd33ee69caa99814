"""One masked forward and backward through F.scaled_dot_product_attention, with and without sdpa_memeff."""

import argparse
import sys

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_memeff
from sdpa_memeff._diagnostics.measure import default_device, device_name, median_ms, peak_mib, relative_error

DROPOUT = 0.1


def packed_documents(length: int) -> Tensor:
    """A causal mask over four documents laid end to end, as an ordinary bool tensor."""
    positions = torch.arange(length)
    document = torch.bucketize(positions, torch.tensor([0.3, 0.4, 0.8]) * length)
    return (positions[:, None] >= positions) & (document[:, None] == document)


def forward_and_backward(inputs: list[Tensor], mask: Tensor, dropout: float) -> list[Tensor]:
    query, key, value, grad = inputs
    out = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, dropout_p=dropout)
    return [out, *torch.autograd.grad(out, (query, key, value), grad)]


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    sdpa_memeff.disable()
    device = default_device()
    on_gpu = device.type == "cuda"
    shape, dtype = ((4, 16, 4096, 128), torch.bfloat16) if on_gpu else ((1, 4, 2048, 64), torch.float32)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for _ in range(4)]
    mask = packed_documents(shape[2]).to(device)
    expected = forward_and_backward([t[:1, :1].double() for t in inputs], mask, 0.0)

    def report(title: str) -> float:
        error = relative_error([t[:1, :1] for t in forward_and_backward(inputs, mask, 0.0)], expected)
        ms = median_ms(lambda: forward_and_backward(inputs, mask, DROPOUT), device)
        mib = peak_mib(lambda: forward_and_backward(inputs, mask, DROPOUT), device)
        print(f"{title:20}{error:10.1e}{ms:12.2f}{mib:14.1f}", flush=True)
        return error

    print(f"{device_name(device)}, torch {torch.__version__}")
    print(f"Forward and backward: {dtype} {list(shape)}, a bool mask of four causal documents, dropout {DROPOUT}.")
    print("The error is the worst of one head's output and gradients against float64, without dropout.\n")
    print(f"{'':20}{'error':>10}{'time (ms)':>12}{'memory (MiB)':>14}")
    stock_error = report("PyTorch, default")
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        if on_gpu:
            stock_error = report("PyTorch, efficient")
        sdpa_memeff.enable()
        explanation = sdpa_memeff.explain(inputs[0], inputs[1], inputs[2], mask, DROPOUT)
        if not explanation.taken:
            sys.exit(f"\nsdpa_memeff does not take this call: {explanation.reason}")
        error = report("sdpa_memeff")
    print(f"\n{explanation}")
    if not error <= 2 * stock_error:
        sys.exit("\nThe error is more than twice PyTorch's. `python -m sdpa_memeff doctor` may show why.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
