"""tools/check_ptxas.py, on kernels that are slow on purpose."""

import shutil
import sys

import pytest
from programs import ROOT, run

import check_ptxas


@pytest.mark.skipif(not (shutil.which("nvcc") and check_ptxas.find_cuobjdump()), reason="needs nvcc and cuobjdump")
def test_finds_serialised_wgmma_and_spills_in_a_main_loop(tmp_path):
    cubin = tmp_path / "slow.cubin"
    options = ["-std=c++20", "-cubin", "-gencode=arch=compute_90a,code=sm_90a", f"-I{ROOT / 'aten_ext'}"]
    built = run("nvcc", *options, ROOT / "test/kernels/slow_kernels.cu", "-o", cubin)
    assert built.returncode == 0, built.stderr
    assert "serialized" in built.stdout + built.stderr

    result = run(sys.executable, ROOT / "tools/check_ptxas.py", cubin)
    assert result.returncode == 1
    assert sorted(result.stdout.splitlines()) == [
        "2 passed, 2 failed",
        "sm_90 serialised: wgmma is serialised",
        "sm_90 spills_in_loop: 1 accesses to local memory in a main loop",
    ]


def test_a_loop_may_follow_the_first_block_directly():
    lines = ["MOV R0, RZ", ".L_x_0:", "LDL R1, [R1]", "HMMA.16816 R4, R0, R2, R4", "@P0 BRA `(.L_x_0)", "EXIT"]
    listing = "\n".join(line if line.endswith(":") else f"  /*0000*/  {line} ;" for line in lines)
    assert check_ptxas.Kernel(f"name,\n{listing}").spills_in_main_loops() == 1
