"""Finds the torch of the environment being installed into, and gives the wheel its requirement on that torch.

The library works only with the torch it was compiled against. Build isolation hides that torch, and naming torch as a
build requirement would download another. By default pip isolates by environment variables alone, so the same
interpreter sees the user's environment again once they are undone. Other front ends build in a virtual environment.
"""

import os
import runpy
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

OLDEST, FIRST_UNSUPPORTED = (2, 11), (2, 15)
SUPPORTED = "torch>={}.{},<{}.{}".format(*OLDEST, *FIRST_UNSUPPORTED)

NOT_IN_SIGHT = f"""\
sdpa_memeff is compiled for the torch that you will run it with, but {sys.executable} has none.
If your installer builds in an environment of its own, yours cannot be seen from there. Install torch and
scikit-build-core in yours, and turn the isolation off:
    pip install --no-build-isolation .
    uv pip install --no-build-isolation .
    python -m build --no-isolation"""


class Torch(NamedTuple):
    version: str
    cuda: str | None


def isolated_by_variables() -> bool:
    return "pip-build-env-" in os.environ.get("PYTHONPATH", "")


def user_variables() -> dict[str, str]:
    """The environment variables under which this interpreter sees what the user's does."""
    variables = dict(os.environ)
    if isolated_by_variables():
        # pip has overwritten these two. The user's values survive only in what pip itself was started with.
        pip = Path("/proc", str(os.getppid()))
        original = dict(entry.partition("=")[::2] for entry in os.fsdecode((pip / "environ").read_bytes()).split("\0"))
        folders = filter(None, original.get("PYTHONPATH", "").split(os.pathsep))
        variables["PYTHONPATH"] = os.pathsep.join(str((pip / "cwd" / folder).resolve()) for folder in folders)
        variables["PYTHONNOUSERSITE"] = original.get("PYTHONNOUSERSITE", "")
    return variables


def find(variables: Mapping[str, str]) -> Torch | None:
    """The torch that `import torch` would give under these variables. It is not imported, which takes seconds."""
    probe = "import importlib.util as u; spec = u.find_spec('torch'); print(spec and spec.origin or '')"
    answer = subprocess.run([sys.executable, "-c", probe], env=variables, stdout=subprocess.PIPE, text=True, check=True)
    if not (origin := answer.stdout.splitlines()[-1]):
        return None
    facts = runpy.run_path(str(Path(origin).with_name("version.py")))
    return Torch(facts["__version__"], facts["cuda"])


def to_build_for() -> Torch:
    """The user's torch, or else the one that pip fetched for the build. Stops rather than let pip replace either."""
    torch = find(user_variables()) or find(os.environ)
    if not torch:
        sys.exit(NOT_IN_SIGHT)
    if not OLDEST <= tuple(map(int, torch.version.split(".")[:2])) < FIRST_UNSUPPORTED:
        sys.exit(f"sdpa_memeff needs {SUPPORTED}, and will not replace the torch {torch.version} installed here.")
    return torch


class Requirement:
    """The provider of `dependencies` that pyproject.toml names. scikit-build-core calls these methods."""

    def build_state(self, build_state: str) -> None:
        self.is_source = build_state == "sdist"

    def dynamic_metadata(self, settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, list[str]]:
        if of_release := os.environ.get("SDPA_MEMEFF_RELEASE_REQUIRES"):  # From tools/release.py.
            return {"dependencies": [of_release]}
        # Without the label after "+", which PyPI's torch has in __version__ but not in its metadata.
        return {"dependencies": [SUPPORTED if self.is_source else f"torch=={to_build_for().version.partition('+')[0]}"]}

    def dynamic_wheel(self, settings: Mapping[str, Any]) -> dict[str, bool]:
        return {"dependencies": True}
