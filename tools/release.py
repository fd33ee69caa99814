#!/usr/bin/env python3
"""Builds the release wheel for one CUDA major version: the CUDA kernels once, and a binding for each torch.

Needs x86-64 Linux and micromamba, which fetches the compilers. Each torch comes from pip's index, and must be a build
for that CUDA major version. The work folder is kept, so a second run compiles only what has changed.
"""

import argparse
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# Every release in the range that build_backend/user_torch.py supports, oldest first.
TORCH_RELEASES = ("2.11.0", "2.12.0", "2.12.1", "2.13.0", "2.14.0", "2.14.1")
ARCHITECTURES = "8.0 9.0 10.0 12.0"  # Each also serves the later minor versions.

PLATFORM = "manylinux_2_28_x86_64"
# From GCC 13 on, <iostream> would pull a second std::cout out of the static libstdc++.
COMPILER = ("gxx_impl_linux-64=12", "sysroot_linux-64=2.28")
OLDEST_LIBSTDCXX = "libstdcxx-ng=7"  # It has just the symbol versions that PLATFORM allows.
TOOLS = ("auditwheel>=6.2", "cmake>=3.25.2", "ninja", "patchelf", "scikit-build-core>=1.0")
LOADED_BY_TORCH = ("libc10*.so", "libtorch*.so", "libcudart.so.*", "libgomp.so.1")

# The user's settings for other builds, such as -march=native, must not reach the wheel or its check.
IGNORED_VARIABLES = ("CMAKE_ARGS", "CUDAFLAGS", "CXXFLAGS", "LDFLAGS", "NVCC_", "PYTHONPATH", "SDPA_MEMEFF", "SKBUILD_")


def run(*command: str | Path, **variables: str) -> None:
    words = [str(word) for word in command]
    print("+", shlex.join(words), flush=True)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(IGNORED_VARIABLES)}
    if status := subprocess.run(words, cwd=ROOT, env=inherited | variables).returncode:
        sys.exit(f"No wheel was released, because this ended with status {status}: {shlex.join(words)}")


def torch_requirement(versions: Collection[str]) -> str:
    """Admits these of TORCH_RELEASES, and none of the others."""
    oldest, *later = sorted(set(versions), key=TORCH_RELEASES.index)
    if not later:
        return f"torch=={oldest}"
    between = TORCH_RELEASES[TORCH_RELEASES.index(oldest) : TORCH_RELEASES.index(later[-1])]
    return f"torch>={oldest},<={later[-1]}" + "".join(f",!={other}" for other in between if other not in versions)


def conda_environment(prefix: Path, *packages: str) -> Path:
    action = "install" if (prefix / "conda-meta").exists() else "create"
    run("micromamba", action, "--quiet", "--yes", "--prefix", prefix, "--override-channels", "-cconda-forge", *packages)
    return prefix


def python_with_torch(environment: Path, version: str) -> Path:
    if not (environment / "bin/pip").exists():
        run(sys.executable, "-m", "venv", environment)
    run(environment / "bin/python", "-m", "pip", "install", "--quiet", f"torch=={version}")
    return environment / "bin/python"


def require_cuda(python: Path, major: str) -> None:
    """A torch without CUDA would get a binding without the kernels, and pass the doctor."""
    probe = "import torch; print(torch.__version__, torch.version.cuda)"
    version, cuda = subprocess.check_output([python, "-I", "-W", "ignore", "-c", probe], text=True).split()[-2:]
    if cuda.partition(".")[0] != major:
        sys.exit(
            f"The release is for CUDA {major}, but pip installed torch {version}, whose CUDA is {cuda}. Delete "
            f"{python.parents[1]}, and set PIP_INDEX_URL to an index that has the right build, or narrow --torch."
        )


class Toolchain:
    """Compilers whose output runs wherever torch's own wheels do, and the tools that pack it."""

    def __init__(self, work: Path, cuda: str, architectures: str) -> None:
        self.bin = conda_environment(work / "toolchain", *COMPILER, f"cuda-nvcc-impl={cuda}", *TOOLS) / "bin"
        self.path = f"{self.bin}{os.pathsep}{os.environ['PATH']}"
        old_libstdcxx = conda_environment(work / "libstdcxx", OLDEST_LIBSTDCXX) / "lib/libstdc++.so.6"
        compiler = self.bin / "x86_64-conda-linux-gnu-g++"
        self.options = [
            f"-DTORCH_CUDA_ARCH_LIST={architectures}",
            f"-DCMAKE_CXX_COMPILER={compiler}",
            f"-DCMAKE_CUDA_COMPILER={self.bin / 'nvcc'}",
            f"-DCMAKE_CUDA_HOST_COMPILER={compiler}",
            # Streams and exceptions pass between us and torch, so both must use the system's libstdc++. The linker
            # takes all that it can from the old one, and only the few newer functions from the static one.
            f"-DCMAKE_CXX_STANDARD_LIBRARIES={shlex.quote(str(old_libstdcxx))}",
            "-DCMAKE_SHARED_LINKER_FLAGS=-static-libstdc++ -Wl,--exclude-libs,libstdc++.a",
        ]

    def compile(self, folder: Path, python: Path, target: str, option: str) -> None:
        options = [*self.options, f"-DPython_EXECUTABLE={python}", option]
        run(self.bin / "cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *options, PATH=self.path)
        run(self.bin / "cmake", "--build", folder, "--target", target, PATH=self.path)

    def stage(self, library: Path, destination: Path) -> None:
        run(self.bin / "x86_64-conda-linux-gnu-strip", "--strip-unneeded", "-o", destination, library)
        run(self.bin / "patchelf", "--set-rpath", "$ORIGIN", destination)

    def pack(self, libraries: Path, requirement: str, build_tag: str, folder: Path) -> Path:
        """The package, with these libraries in its folder `lib`."""
        run(
            *(self.bin / "python", "-c", f"import scikit_build_core.build as b; b.build_wheel({str(folder)!r})"),
            SDPA_MEMEFF_RELEASE_REQUIRES=requirement,
            SKBUILD_WHEEL_BUILD_TAG=build_tag,
            SKBUILD_WHEEL_CMAKE="false",
            SKBUILD_WHEEL_FORCE_INCLUDE=f"{libraries}=sdpa_memeff/lib",
            SKBUILD_WHEEL_PLATLIB="true",
        )
        return next(folder.glob("*.whl"))

    def tag(self, wheel: Path, folder: Path) -> Path:
        """Gives the wheel PLATFORM's tag, or fails if a library in it needs a newer system."""
        options = [f"--plat={PLATFORM}", "--only-plat", *(f"--exclude={name}" for name in LOADED_BY_TORCH)]
        run(self.bin / "auditwheel", "repair", *options, "--wheel-dir", folder, wheel, PATH=self.path)
        return next(folder.glob("*.whl"))


def check(wheel: Path, pythons: Collection[Path], folder: Path) -> None:
    """Runs the doctor beside each torch, with no compiler in reach."""
    run(next(iter(pythons)), "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, wheel)
    for python in pythons:
        run(python, "-m", "sdpa_memeff", "doctor", PYTHONPATH=str(folder), PATH="")


def release(cuda: str, versions: Collection[str], architectures: str, work: Path, output: Path) -> Path:
    major = cuda.partition(".")[0]
    toolchain = Toolchain(work, cuda, architectures)
    pythons = {version: python_with_torch(work / f"torch-{version}", version) for version in versions}
    for python in pythons.values():
        require_cuda(python, major)

    # The kernels include no torch header. CMake only compares that torch's CUDA version with nvcc's.
    any_python = next(iter(pythons.values()))
    toolchain.compile(work / "kernels", any_python, "sdpa_memeff_cuda", "-DSDPA_MEMEFF_SHARED_KERNELS=ON")
    kernels = work / "kernels/aten_ext/cuda/libsdpa_memeff_cuda.so"

    with tempfile.TemporaryDirectory(dir=work) as name:
        scratch = Path(name)
        (libraries := scratch / "lib").mkdir()
        toolchain.stage(kernels, libraries / kernels.name)
        for version, python in pythons.items():
            folder = work / f"binding-{version}"
            toolchain.compile(folder, python, "sdpa_memeff", f"-DSDPA_MEMEFF_CUDA_LIBRARY={kernels}")
            toolchain.stage(folder / "libsdpa_memeff.so", libraries / f"libsdpa_memeff-{version}.so")

        build_tag = f"{major}cuda"  # It must begin with a digit.
        wheel = toolchain.pack(libraries, torch_requirement(versions), build_tag, scratch / "packed")
        wheel = toolchain.tag(wheel, scratch / "tagged")
        check(wheel, pythons.values(), scratch / "installed")
        output.mkdir(parents=True, exist_ok=True)
        return Path(shutil.move(wheel, output / wheel.name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--cuda", default="13.0", help="the version of nvcc")
    parser.add_argument("--torch", nargs="+", choices=TORCH_RELEASES, default=TORCH_RELEASES, help="those to serve")
    parser.add_argument("--architectures", default=ARCHITECTURES, help="the GPUs, as in TORCH_CUDA_ARCH_LIST")
    parser.add_argument("--work", type=Path, default=ROOT / "build/release", help="for environments and builds")
    parser.add_argument("--output", type=Path, default=ROOT / "dist", help="for the wheel")
    options = parser.parse_args()
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        parser.error(f"the release is built on x86-64 Linux, but this is {platform.machine()} {platform.system()}")
    if not shutil.which("micromamba"):
        parser.error("micromamba fetches the compilers, but it is not on PATH")
    work = options.work.resolve() / f"cuda-{options.cuda}"
    print("Released", release(options.cuda, options.torch, options.architectures, work, options.output.resolve()))


if __name__ == "__main__":
    main()
