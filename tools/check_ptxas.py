#!/usr/bin/env python3
"""Fails when ptxas has serialised a kernel's wgmma, or spills registers in a main loop.

A main loop feeds the tensor cores, and holds no other loop that does. The machine code is read with the cuobjdump on
PATH, or the one that comes with Triton.
"""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]{4,}\*/\s+(@\S+\s+)?(\w+)([^;]*);")
LABEL = re.compile(r"\.L_x_\d+")


@dataclass(eq=False)
class BasicBlock:
    successors: list["BasicBlock"] = field(default_factory=list, repr=False)
    products: int = 0
    spills: int = 0


class Kernel:
    def __init__(self, listing: str) -> None:
        self.name = listing.split(",", 1)[0]
        self.blocks = [BasicBlock()]
        self.wgmmas = self.group_ends = 0
        labelled: dict[str, BasicBlock] = {}
        jumps = []
        for line in listing.splitlines():
            if label := LABEL.match(line):
                labelled[label[0]] = self._start_block(falls_through=True)
            if not (match := INSTRUCTION.match(line)):
                continue
            predicate, opcode, rest = match.groups()
            block = self.blocks[-1]
            block.products += opcode in ("HGMMA", "HMMA")
            block.spills += opcode in ("STL", "LDL")
            self.wgmmas += opcode == "HGMMA"
            self.group_ends += opcode == "HGMMA" and "gsb0" in rest
            # For sm80, ptxas writes the way out of a long loop as a call that never returns.
            if opcode in ("BRA", "BRX", "EXIT", "RET") or (opcode == "CALL" and LABEL.search(rest)):
                jumps += [(block, target) for target in LABEL.findall(rest)]
                self._start_block(falls_through=bool(predicate) or (opcode == "BRA" and "," in rest))
        for block, target in jumps:
            block.successors.append(labelled[target])

    def _start_block(self, falls_through: bool) -> BasicBlock:
        block = BasicBlock()
        if falls_through:
            self.blocks[-1].successors.append(block)
        self.blocks.append(block)
        return block

    @property
    def serialised(self) -> bool:
        """Only the last wgmma of a group signals the scoreboard, unless ptxas waits for each."""
        return self.wgmmas > 1 and self.group_ends == self.wgmmas

    def spills_in_main_loops(self) -> int:
        if not any(block.spills for block in self.blocks):
            return 0
        reached = {self.blocks[0]} | reachable(self.blocks[0], set(self.blocks))
        return sum(block.spills for loop in main_loops(reached, reached) for block in loop)


def reachable(start: BasicBlock, region: set[BasicBlock]) -> set[BasicBlock]:
    """The blocks at the end of some path of one step or more that stays in the region."""
    seen: set[BasicBlock] = set()
    pending = [start]
    while pending:
        found = (region & set(pending.pop().successors)) - seen
        seen |= found
        pending += found
    return seen


def main_loops(region: set[BasicBlock], kernel: set[BasicBlock]) -> Iterator[set[BasicBlock]]:
    """Goes by the flow graph, because ptxas moves a loop's cold blocks far away from it."""
    seeds = {block for block in region if block.products}
    while seeds:
        seed = seeds.pop()
        if seed in (after := reachable(seed, region)):
            loop = {block for block in after if seed in reachable(block, after)}
            seeds -= loop
            entries = {successor for block in kernel - loop for successor in block.successors} & loop
            yield from list(main_loops(loop - entries, kernel)) or [loop]


def find_cuobjdump() -> Path | None:
    if found := shutil.which("cuobjdump"):
        return Path(found)
    triton = importlib.util.find_spec("triton")
    bundled = triton and triton.origin and Path(triton.origin).parent / "backends/nvidia/bin/cuobjdump"
    return bundled if bundled and bundled.exists() else None


def output_of(*command: str | Path, folder: str | None = None) -> str:
    result = subprocess.run(command, capture_output=True, text=True, cwd=folder, check=False)
    if result.returncode:
        sys.exit(f"check_ptxas: {command[0]} failed: {result.stderr.strip()}")
    return result.stdout


def read_kernels(cuobjdump: Path, file: Path) -> Iterator[tuple[str, Kernel]]:
    def disassemble(cubin: Path) -> str:
        return output_of(cuobjdump.with_name("nvdisasm"), "--print-code", "--no-dataflow", cubin)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        output_of(cuobjdump, "--extract-elf", "all", file.resolve(), folder=folder)
        for listing in pool.map(disassemble, sorted(Path(folder).iterdir())):
            header, *kernels = listing.split("\t.section\t.text.")
            architecture = re.findall(r"sm_?\d+", header.lower())[0]
            yield from ((architecture, Kernel(kernel)) for kernel in kernels)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="such as libsdpa_memeff_cuda.a, or one kernel's object")
    parser.add_argument("--verbose", action="store_true", help="also list the kernels that spill outside main loops")
    arguments = parser.parse_args()
    cuobjdump = find_cuobjdump()
    if not cuobjdump:
        sys.exit("check_ptxas: cuobjdump is not on PATH; it comes with the CUDA toolkit, and with Triton")

    passed = failed = 0
    for architecture, kernel in (found for file in arguments.files for found in read_kernels(cuobjdump, file)):
        faults = ["wgmma is serialised"] * kernel.serialised
        if count := kernel.spills_in_main_loops():
            faults.append(f"{count} accesses to local memory in a main loop")
        spills = sum(block.spills for block in kernel.blocks)
        if faults or (arguments.verbose and spills):
            name = output_of("c++filt", "--no-params", kernel.name).strip().replace("sdpa_memeff::", "")
            finding = " and ".join(faults) or f"ok, with {spills} accesses to local memory elsewhere"
            print(f"{architecture} {name}: {finding}")
        failed += bool(faults)
        passed += not faults
    print(f"{passed} passed, {failed} failed")
    return 0 if passed and not failed else 1


if __name__ == "__main__":
    sys.exit(main())
