"""The wrappers in cuda/ptx, and their twins in the emulator."""

import re

import pytest
import torch
from programs import ROOT, TARGETS, passing_lines, program

WRAPPERS = sorted((ROOT / "aten_ext/cuda/ptx").glob("*.cuh"))


@pytest.mark.parametrize("target", TARGETS)
def test_instructions(target):
    if target == "gpu" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper has every instruction")
    passing_lines(program("instruction_check", target))


@pytest.mark.parametrize("header", WRAPPERS, ids=lambda path: path.name)
def test_every_wrapper_has_a_twin_and_a_test(header):
    names = set(re.findall(r"SDPA_DEVICE [\w *:]+?(\w+)\(", header.read_text()))
    twin = (ROOT / "test/emulator/include/cuda/ptx" / header.name).read_text()
    sources = [path for path in (ROOT / "test/kernels/instructions").iterdir() if path.name != "faults.cu"]
    tested = set(re.findall(r"ptx::(\w+)", "".join(path.read_text() for path in sources)))
    assert names
    assert names - set(re.findall(r"(\w+)\(", twin)) == set()
    assert names - tested == set()


def test_inline_assembly_stays_in_the_wrappers():
    sources = [path for path in (ROOT / "aten_ext/cuda").rglob("*.*") if path not in WRAPPERS]
    assert [path for path in sources if re.search(r"\basm\s*(volatile\s*)?\(", path.read_text())] == []
