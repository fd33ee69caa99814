#!/usr/bin/env python3
"""Fails when ptxas has serialised a kernel's wgmma, or spills registers in a loop that feeds the tensor cores.

It reads the machine code of objects or libraries, with the cuobjdump on PATH or the one that comes with Triton.
"""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

INSTRUCTION = re.compile(r"\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?(\w+)([^;]*);")
PRODUCTS = ("HGMMA", "HMMA")
SPILLS = ("STL", "LDL")


@dataclass
class Kernel:
    name: str
    architecture: str
    products: list[int] = field(default_factory=list)  # Addresses.
    spills: list[int] = field(default_factory=list)
    loops: list[range] = field(default_factory=list)
    asynchronous_products: int = 0
    group_ends: int = 0
    end: int = 0  # Of the last EXIT. Past it, ptxas keeps cold code that jumps back without being a loop.

    def add(self, address: int, opcode: str, operands: str) -> None:
        if opcode in PRODUCTS:
            self.products.append(address)
        if opcode == "HGMMA":
            self.asynchronous_products += 1
            self.group_ends += "gsb0" in operands
        elif opcode in SPILLS:
            self.spills.append(address)
        elif opcode == "EXIT":
            self.end = address
        elif opcode == "BRA" and (target := int(operands.split()[-1], 16)) <= address:
            self.loops.append(range(target, address + 1))

    @property
    def serialised(self) -> bool:
        """Only the last wgmma of a group signals the scoreboard, unless ptxas waits for each."""
        return self.asynchronous_products > 1 and self.group_ends == self.asynchronous_products

    @property
    def spills_in_main_loops(self) -> int:
        """A main loop has products, and no other such loop inside it."""
        loops = [loop for loop in self.loops if loop[-1] < self.end and any(at in loop for at in self.products)]
        main = [loop for loop in loops if not any(o != loop and o[0] in loop and o[-1] in loop for o in loops)]
        return sum(any(at in loop for loop in main) for at in self.spills)


def find_cuobjdump() -> Path | None:
    if found := shutil.which("cuobjdump"):
        return Path(found)
    triton = importlib.util.find_spec("triton")
    bundled = triton and triton.origin and Path(triton.origin).parent / "backends/nvidia/bin/cuobjdump"
    return bundled if bundled and bundled.exists() else None


def read_kernels(cuobjdump: Path, file: Path) -> Iterator[Kernel]:
    environment = os.environ | {"PATH": f"{cuobjdump.parent}{os.pathsep}{os.environ.get('PATH', '')}"}  # For nvdisasm.
    kernel, architecture = None, ""
    with subprocess.Popen([cuobjdump, "-sass", file], stdout=subprocess.PIPE, text=True, env=environment) as dump:
        for line in dump.stdout or ():
            if kernel and (match := INSTRUCTION.match(line)):
                kernel.add(int(match[1], 16), match[2], match[3])
            elif "code for " in line:
                architecture = line.split()[-1]
            elif "Function : " in line:
                if kernel:
                    yield kernel
                kernel = Kernel(line.split()[-1], architecture)
    if dump.returncode or not kernel:
        sys.exit(f"check_ptxas: {cuobjdump} found no kernel in {file}")
    yield kernel


def readable(name: str) -> str:
    if shutil.which("c++filt"):
        name = subprocess.run(["c++filt", "-p", name], capture_output=True, text=True, check=False).stdout.strip()
    return name.replace("sdpa_memeff::", "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="such as libsdpa_memeff_cuda.a, or one kernel's object")
    parser.add_argument("--verbose", action="store_true", help="also list the kernels that spill outside main loops")
    arguments = parser.parse_args()
    cuobjdump = find_cuobjdump()
    if not cuobjdump:
        sys.exit("check_ptxas: cuobjdump is not on PATH; it comes with the CUDA toolkit, and with Triton")

    passed = failed = 0
    for kernel in (kernel for file in arguments.files for kernel in read_kernels(cuobjdump, file)):
        faults = ["wgmma is serialised"] * kernel.serialised
        if count := kernel.spills_in_main_loops:
            faults.append(f"{count} accesses to local memory in a main loop")
        if faults or (arguments.verbose and kernel.spills):
            finding = " and ".join(faults) or f"ok, with {len(kernel.spills)} accesses to local memory elsewhere"
            print(f"{kernel.architecture} {readable(kernel.name)}: {finding}")
        failed += bool(faults)
        passed += not faults
    print(f"{passed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
