"""Finds and runs the C++ test programs, built for the emulator (test/emulator) or for a GPU (test/kernels)."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CASES = ROOT / "test/kernels/cases"
FOLDERS = {
    "emulator": Path(os.environ.get("SDPA_MEMEFF_EMULATOR_BUILD", ROOT / "build/emulator")),
    "gpu": Path(os.environ.get("SDPA_MEMEFF_GPU_BUILD", ROOT / "build/kernels")),
}
TARGETS = ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)]


def program(name, target="emulator"):
    path = FOLDERS[target] / name
    if path.exists():
        return path
    if target == "gpu":
        pytest.skip(f"{path} is not built: see test/kernels/CMakeLists.txt")
    pytest.fail(f"{path} is not built: run tools/test, or see test/emulator/CMakeLists.txt", pytrace=False)


def run(*command):
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=900, check=False)


def passing_lines(*command):
    """Runs a program that must pass at least one case and fail none."""
    result = run(*command)
    lines = result.stdout.splitlines()
    if result.returncode or not any(line.endswith("| ok") for line in lines):
        faults = [
            line for line in lines if not line.endswith(("| ok", " 0 failed")) and not line.startswith("launched")
        ]
        pytest.fail("\n".join([f"{' '.join(result.args)} gave {result.returncode}", *faults, result.stderr]), False)
    return lines
