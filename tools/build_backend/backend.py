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
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist, prepare_metadata_for_build_wheel

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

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


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    requirements = list(scikit_build.get_requires_for_build_wheel(config_settings))
    # Without a torch, this resolves to the release that pip then installs as the run-time dependency.
    return requirements if target_has_torch() else [*requirements, TORCH_REQUIREMENT]


def build_wheel(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    if target_has_torch():
        variables = target_environment()
        os.environ.clear()
        os.environ.update(variables)
    os.environ.pop("SDPA_MEMEFF", None)  # CMake imports torch, which would load the build that this one replaces.
    return scikit_build.build_wheel(wheel_directory, config_settings, metadata_directory)
