"""What the tests share: inputs, a reference, measures of error, and proof of whose kernel ran."""

from .compare import assert_close, attend, check, differentiate, measure, pytorch_efficient, sdpa, switched_off
from .graphs import captured
from .inputs import BF16, DTYPES, FP16, FP32, Inputs, each_dtype, poisoned_memory, surround
from .reference import band, dropout_factors, textbook, within
from .witness import kernel_names, our_kernels

__all__ = [
    "BF16",
    "DTYPES",
    "FP16",
    "FP32",
    "Inputs",
    "assert_close",
    "attend",
    "band",
    "captured",
    "check",
    "differentiate",
    "dropout_factors",
    "each_dtype",
    "kernel_names",
    "measure",
    "our_kernels",
    "poisoned_memory",
    "pytorch_efficient",
    "sdpa",
    "surround",
    "switched_off",
    "textbook",
    "within",
]
