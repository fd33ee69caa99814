"""The build backend: scikit-build-core, building against the torch of the environment being installed into.

The library works only with the torch it was compiled against. pip's build isolation hides that torch, and naming torch
as a build requirement would download another. pip isolates by environment variables alone, so the same interpreter
sees the target environment again once they are undone.
"""

import os
import subprocess
import sys
from typing import Any

from scikit_build_core import build as scikit_build

Settings = dict[str, Any] | None

OLDEST_TORCH, FIRST_UNSUPPORTED_TORCH = (2, 11), (2, 15)
TORCH_REQUIREMENT = "torch>={}.{},<{}.{}".format(*OLDEST_TORCH, *FIRST_UNSUPPORTED_TORCH)


def target_environment() -> dict[str, str]:
    """The environment variables under which this interpreter sees what is installed outside the build."""
    variables = dict(os.environ)
    if "pip-build-env-" in variables.get("PYTHONPATH", ""):
        del variables["PYTHONPATH"]
        variables.pop("PYTHONNOUSERSITE", None)
    return variables


def target_has_torch() -> bool:
    """Stops the installation if that torch is unsupported, because pip would go on to replace it."""
    probe = [sys.executable, "-c", "from importlib.metadata import version; print(version('torch'))"]
    version = subprocess.run(probe, env=target_environment(), capture_output=True, text=True).stdout.strip()
    if version and not OLDEST_TORCH <= tuple(map(int, version.split(".")[:2])) < FIRST_UNSUPPORTED_TORCH:
        sys.exit(f"sdpa_memeff needs {TORCH_REQUIREMENT}, and will not replace the torch {version} installed here.")
    return bool(version)


def torch_if_missing() -> list[str]:
    """This resolves to the release that pip then installs as the run-time dependency."""
    return [] if target_has_torch() else [TORCH_REQUIREMENT]


def reveal_torch() -> None:
    """Lets the Python that CMake starts import the target's torch."""
    if target_has_torch():
        variables = target_environment()
        os.environ.clear()
        os.environ.update(variables)
    os.environ.pop("SDPA_MEMEFF", None)  # That import would load the build that this one replaces.


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return torch_if_missing() + scikit_build.get_requires_for_build_wheel(config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return torch_if_missing() + scikit_build.get_requires_for_build_editable(config_settings)


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    reveal_torch()
    return scikit_build.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    reveal_torch()
    return scikit_build.build_editable(wheel_directory, config_settings, metadata_directory)


build_sdist = scikit_build.build_sdist
get_requires_for_build_sdist = scikit_build.get_requires_for_build_sdist
prepare_metadata_for_build_editable = scikit_build.prepare_metadata_for_build_editable
prepare_metadata_for_build_wheel = scikit_build.prepare_metadata_for_build_wheel
