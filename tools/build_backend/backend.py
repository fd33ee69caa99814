"""The build backend: scikit-build-core, given the user's torch and an nvcc that suits it."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scikit_build_core import build as scikit_build

import toolkit
import user_torch

Settings = dict[str, Any] | None

CUDA_OF_PYPI_TORCH = "13.0"


def lacks_nvcc(cuda: str, settings: Settings) -> bool:
    return toolkit.lacking(cuda, " ".join(f"{key}={value}" for key, value in (settings or {}).items()))


def torch_and_nvcc_if_missing(settings: Settings) -> list[str]:
    """A torch is fetched only where the user is known to have none. pip then installs the same one for them."""
    fetch_torch = user_torch.isolated_by_variables() and not user_torch.find(user_torch.user_variables())
    cuda = CUDA_OF_PYPI_TORCH if fetch_torch else user_torch.to_build_for().cuda
    return [user_torch.SUPPORTED] * fetch_torch + (toolkit.wheels(cuda) if cuda and lacks_nvcc(cuda, settings) else [])


@contextlib.contextmanager
def torch_and_nvcc_revealed(settings: Settings) -> Iterator[None]:
    """Sets the environment that CMake inherits."""
    cuda = user_torch.to_build_for().cuda
    if user_torch.find(variables := user_torch.user_variables()):
        os.environ.update(variables)
    os.environ.pop("SDPA_MEMEFF", None)  # CMake imports torch, which would load the build that this one replaces.
    with tempfile.TemporaryDirectory() as folder:
        if cuda and lacks_nvcc(cuda, settings) and (nvcc := toolkit.link(cuda, Path(folder, "toolkit"))):
            os.environ["CUDACXX"] = str(nvcc)
        yield


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return torch_and_nvcc_if_missing(config_settings) + scikit_build.get_requires_for_build_wheel(config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return torch_and_nvcc_if_missing(config_settings) + scikit_build.get_requires_for_build_editable(config_settings)


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    with torch_and_nvcc_revealed(config_settings):
        return scikit_build.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    with torch_and_nvcc_revealed(config_settings):
        return scikit_build.build_editable(wheel_directory, config_settings, metadata_directory)


build_sdist = scikit_build.build_sdist
get_requires_for_build_sdist = scikit_build.get_requires_for_build_sdist
prepare_metadata_for_build_editable = scikit_build.prepare_metadata_for_build_editable
prepare_metadata_for_build_wheel = scikit_build.prepare_metadata_for_build_wheel
