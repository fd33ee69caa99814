"""Makes a CUDA toolkit out of NVIDIA's compiler wheels, for a machine that has no nvcc to suit its torch.

Where that cannot be done, cmake/Cuda.cmake stops the build and says what to install. For tools/setup.sh:

    toolkit.py lacking        prints torch's CUDA version if the build wants an nvcc that is not there
    toolkit.py wheels CUDA    prints what to install
    toolkit.py link CUDA DIR  makes the toolkit in DIR and prints its nvcc, if the wheels are installed
"""

import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import user_torch

OLDEST_NVCC = (12, 6)
COMPILER_WHEELS = ("nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-crt")
LIBRARY_WHEELS = ("nvidia-cuda-runtime", "nvidia-cuda-cccl")


def major(version: str) -> int:
    return int(version.partition(".")[0])


def lacking(cuda: str, settings: str = "") -> bool:
    """Whether the nvcc that cmake/Cuda.cmake would find is missing or unfit, and the user has left the choice to us."""
    options = f"{os.environ.get('CMAKE_ARGS', '')} {os.environ.get('SKBUILD_CMAKE_DEFINE', '')} {settings}"
    switch = [os.environ.get("SDPA_MEMEFF_CUDA", ""), *re.findall(r"SDPA_MEMEFF_CUDA(?::BOOL)?=(\w+)", options)][-1]
    if switch.upper() in ("OFF", "0", "NO", "N", "FALSE"):
        return False
    if os.environ.get("CUDACXX") or re.search(r"CMAKE_CUDA_COMPILER\b", options):
        return False
    homes = [f"{os.environ[name]}/bin" for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    nvcc = shutil.which("nvcc", path=os.pathsep.join([*homes, *os.get_exec_path(), "/usr/local/cuda/bin"]))
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout if nvcc else ""
    release = re.search(r"release (\d+)\.(\d+)", banner)
    return not release or int(release[1]) != major(cuda) or (int(release[1]), int(release[2])) < OLDEST_NVCC


def wheels(cuda: str) -> list[str]:
    """cuda-toolkit pins its parts to one release. Before CUDA 13, the wheel named nvcc has no nvcc in it."""
    return [f"cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]=={cuda}.*"] if major(cuda) >= 13 else []


def link(cuda: str, folder: Path) -> Path | None:
    """Returns the nvcc. The wheels may lie in several environments, and are not ours to change, hence the links."""
    try:
        installed = {name: metadata.distribution(name) for name in COMPILER_WHEELS + LIBRARY_WHEELS}
    except metadata.PackageNotFoundError:
        return None
    # Each stage of the compiler rejects what a later release of the stage before it writes.
    release, *others = {tuple(installed[name].version.split(".")[:2]) for name in COMPILER_WHEELS}
    if others or int(release[0]) != major(cuda):
        return None

    shutil.rmtree(folder, ignore_errors=True)
    for file in (file for wheel in installed.values() for file in wheel.files or []):
        if file.parts[:2] == ("nvidia", f"cu{major(cuda)}"):
            path = folder.joinpath(*file.parts[2:])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.symlink_to(file.locate())
    # nvcc and CMake look for these two, but a wheel cannot hold a link.
    for name, target in ("lib64", "lib"), ("lib/libcudart.so", f"libcudart.so.{major(cuda)}"):
        if not (folder / name).exists():
            (folder / name).symlink_to(target)
    return folder / "bin/nvcc"


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["lacking"]:
            torch = user_torch.find(os.environ)
            print(torch.cuda if torch and torch.cuda and lacking(torch.cuda) else "")
        case ["wheels", version]:
            print(*wheels(version))
        case ["link", version, destination]:
            print(link(version, Path(destination)) or "")
        case _:
            sys.exit(__doc__)
