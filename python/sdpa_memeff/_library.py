"""Finds the compiled library, checks that it was built for this torch, and loads it."""

import functools
import hashlib
import mmap
import os
import sys
from pathlib import Path
from typing import NamedTuple

import torch

REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir <path or URL of the sdpa_memeff source>"

_FILE_NAME = "libsdpa_memeff.so"
# A release wheel has these instead, in the folder `lib`: a binding for each torch, and the kernels that they link to.
_BINDING_PREFIX = "libsdpa_memeff-"
_KERNELS_FILE_NAME = "libsdpa_memeff_cuda.so"
_BUILD_INFO_MARKER = b"sdpa_memeff build info:"


class LibraryError(ImportError):
    """The compiled library is missing, or does not fit the installed torch."""


class BuildInfo(NamedTuple):
    torch: str
    cuda: str | None
    architectures: tuple[int, ...]
    why_no_cuda: str | None


def path() -> Path:
    """The file that SDPA_MEMEFF_LIBRARY names, or else the package's own."""
    if named := os.environ.get("SDPA_MEMEFF_LIBRARY"):
        return Path(named).absolute()
    folders = [Path(folder) for folder in sys.modules["sdpa_memeff"].__path__]  # An editable install has two.
    if bindings := [file for folder in folders for file in folder.glob(f"lib/{_BINDING_PREFIX}*.so")]:
        return _binding_for_this_torch(bindings)
    candidates = [folder / _FILE_NAME for folder in folders]
    return next((candidate for candidate in candidates if candidate.is_file()), candidates[0])


def _binding_for_this_torch(bindings: list[Path]) -> Path:
    by_version = {file.stem.removeprefix(_BINDING_PREFIX): file for file in sorted(bindings)}
    if binding := by_version.get(torch.__version__.partition("+")[0]):
        return binding
    raise LibraryError(
        f"This wheel of sdpa_memeff serves torch {', '.join(by_version)}, but this is torch {torch.__version__}. "
        f"Install one of those, or build for this one with: {REBUILD}"
    )


def build_info() -> BuildInfo:
    """Read from the file's bytes, because a library that was built for another torch cannot be loaded."""
    try:
        with path().open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            start = contents.find(_BUILD_INFO_MARKER)
            if start < 0:
                raise ValueError("it is not a build of sdpa_memeff")
            text = contents[start + len(_BUILD_INFO_MARKER) : contents.find(b"\0", start)].decode()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise LibraryError(
            f"sdpa_memeff cannot read its library, {path()}: {reason}. Build it with: {REBUILD}"
        ) from None
    version, cuda, architectures, why_no_cuda = text.split("|")
    return BuildInfo(version, cuda or None, tuple(map(int, architectures.split())), why_no_cuda or None)


@functools.cache
def fingerprint() -> str:
    """Tells one build from another, by the library and by the Python that runs while a graph is traced."""
    digest = hashlib.sha256()
    for source in (path(), *path().parent.glob(_KERNELS_FILE_NAME), *sorted(Path(__file__).parent.rglob("*.py"))):
        with source.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()[:16]


def _misfit(build: BuildInfo) -> str | None:
    """A release's CPU and CUDA builds share their CPU libraries; the CUDA runtime changes with its major version."""
    if build.torch.partition("+")[0] != torch.__version__.partition("+")[0]:
        return f"torch {build.torch}, but this is torch {torch.__version__}"
    if build.cuda and (major := build.cuda.partition(".")[0]) != (torch.version.cuda or "").partition(".")[0]:
        used = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
        return f"CUDA {major}, but torch {torch.__version__} uses {used}"
    return None


@functools.cache
def load() -> str | None:
    """Loads the library, once. Returns what went wrong, if anything did."""
    try:
        build = build_info()
    except LibraryError as error:
        return str(error)
    if misfit := _misfit(build):
        return f"sdpa_memeff was built for {misfit}. Rebuild it with: {REBUILD}"
    try:
        torch.ops.load_library(str(path()))
    except OSError as error:
        return f"sdpa_memeff cannot load its library: {error.__cause__ or error}. Rebuild it with: {REBUILD}"
    return None


def require() -> None:
    if problem := load():
        raise LibraryError(problem)
