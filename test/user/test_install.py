"""The build backend and CMake's choices, in environments with a stand-in for torch. Nothing is compiled."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from email import message_from_string
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
WHEELS = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.*"
CMAKE = shutil.which("cmake")

# As pip does, replaces the user's PYTHONPATH and then starts the backend.
FRONT_END = """
import os, subprocess, sys
variables = dict(os.environ, PYTHONPATH=sys.argv[1], PYTHONNOUSERSITE="1")
sys.exit(subprocess.run([sys.executable, "-c", sys.argv[2]], env=variables).returncode)
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def add_torch(folder, version, cuda="13.0"):
    write(folder / "torch/__init__.py", "")
    write(folder / "torch/version.py", f"__version__ = {version!r}\ncuda = {cuda!r}\n")


def add_nvcc(path, release, codes="75 80 86 87 89 90 100 103 110 120 121"):
    listing = " ".join(f"sm_{code}" for code in codes.split())
    script = f'#!/bin/sh\n[ "$1" = --version ] && echo "tools, release {release}, V{release}.1" || echo {listing}\n'
    write(path, script).chmod(0o755)


def add_wheel(folder, name, version, file):
    info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    write(info / "METADATA", f"Name: {name}\nVersion: {version}\n")
    write(info / "RECORD", f"nvidia/cu13/{file},,\n")
    write(folder / "nvidia/cu13" / file, name)


class Machine:
    """An empty virtual environment, and an nvcc of CUDA 13.0."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder / "venv"}))
        self.build_site = folder / "pip-build-env-x"
        self.build_site.mkdir()
        for name in ("scikit_build_core", "packaging", "pathspec", *["tomli"] * (sys.version_info < (3, 11))):
            (self.build_site / name).symlink_to(Path(pytest.importorskip(name).__file__).parent)
        self.nvcc = folder / "cuda/bin/nvcc"
        add_nvcc(self.nvcc, "13.0")
        self.variables = {"PATH": os.environ["PATH"], "CUDA_HOME": str(folder / "cuda")}

    def call(self, expression, isolation="pip"):
        """Evaluates it in the backend's process. Under a "venv" isolation the environment stands for the build's."""
        if isolation == "venv":
            self.build_site = self.build_site.rename(self.folder / "requirements")
        program = (
            "import json, os, sys; sys.path.insert(0, 'tools/build_backend'); import backend\n"
            "backend.scikit_build.get_requires_for_build_wheel = lambda settings: []\n"
            f"backend.scikit_build.build_wheel = lambda *arguments: {BUILD_SEES}\n"
            f"print(json.dumps({expression}))"
        )
        command = [self.folder / "venv/bin/python", "-c", FRONT_END, self.build_site, program]
        result = subprocess.run(command, env=self.variables, cwd=ROOT, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(result.stderr)
        return json.loads(result.stdout.splitlines()[-1])

    def build_requires(self, settings=None, isolation="pip"):
        return self.call(f"backend.get_requires_for_build_wheel({settings})", isolation)

    def wheel_requires(self):
        name = self.call(f"backend.prepare_metadata_for_build_wheel({str(self.folder)!r})")
        requirements = message_from_string((self.folder / name / "METADATA").read_text()).get_all("Requires-Dist")
        return [requirement for requirement in requirements if "extra ==" not in requirement]

    def build_sees(self):
        return self.call("backend.build_wheel('')")


# What CMake would meet: the version of torch, and the text of each file in the toolkit that CUDACXX names.
BUILD_SEES = """(
    backend.user_torch.find(os.environ).version,
    (nvcc := os.environ.get("CUDACXX")) and [
        open(nvcc.replace("bin/nvcc", file)).read() for file in ("bin/nvcc", "nvvm/bin/cicc", "lib64/libcudart.so")
    ],
)"""


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(("version", "pinned"), [("2.14.1+cu130", "2.14.1"), ("2.11.0a0+eb65b36.nv26.02", "2.11.0a0")])
def test_wheel_is_built_for_the_installed_torch_and_requires_it(machine, version, pinned):
    add_torch(machine.site, version)
    assert machine.build_requires() == []
    assert machine.wheel_requires() == [f"torch=={pinned}"]
    assert machine.build_sees() == [version, None]


def test_release_wheel_needs_no_torch_to_be_packed_and_requires_those_that_it_serves(machine):
    machine.variables["SDPA_MEMEFF_RELEASE_REQUIRES"] = "torch>=2.11.0"
    assert machine.wheel_requires() == ["torch>=2.11.0"]


def test_torch_on_pythonpath_comes_first_although_pip_overwrites_the_variable(machine):
    add_torch(machine.site, "2.14.1")
    add_torch(machine.folder / "elsewhere", "2.12.0")
    machine.variables["PYTHONPATH"] = os.path.relpath(machine.folder / "elsewhere", ROOT)
    assert machine.wheel_requires() == ["torch==2.12.0"]
    assert machine.build_sees() == ["2.12.0", None]


def test_without_torch_pip_fetches_one_and_the_wheel_requires_that_one(machine):
    assert machine.build_requires() == ["torch>=2.11,<2.15"]
    add_torch(machine.build_site, "2.13.0+cu130")
    assert machine.wheel_requires() == ["torch==2.13.0"]
    assert machine.build_sees() == ["2.13.0+cu130", None]


def test_build_in_an_environment_of_the_installers_own_stops_and_says_how(machine):
    with pytest.raises(RuntimeError, match="uv pip install --no-build-isolation"):
        machine.build_requires(isolation="venv")


@pytest.mark.parametrize("version", ["2.10.0", "2.15.0a0"])
def test_unsupported_torch_is_not_replaced(machine, version):
    add_torch(machine.site, version)
    with pytest.raises(RuntimeError, match=f"will not replace the torch {version}"):
        machine.build_requires()


@pytest.mark.parametrize(
    ("cuda", "variables", "settings", "expected"),
    [
        ("13.0", {}, None, [WHEELS]),
        ("13.0", {"SDPA_MEMEFF_CUDA": "OFF"}, None, []),
        ("13.0", {"CMAKE_ARGS": "-DSDPA_MEMEFF_CUDA=OFF"}, None, []),
        ("13.0", {}, {"cmake.define.SDPA_MEMEFF_CUDA": "OFF"}, []),
        ("13.0", {"CUDACXX": "/opt/nvcc"}, None, []),
        ("12.6", {}, None, []),
        (None, {}, None, []),
    ],
)
def test_compiler_wheels_are_fetched_only_where_they_help(machine, cuda, variables, settings, expected):
    add_torch(machine.site, "2.14.1", cuda)
    add_nvcc(machine.nvcc, "11.8")
    machine.variables.update(variables)
    assert machine.build_requires(settings) == expected


@pytest.mark.parametrize(
    ("nvvm", "toolkit"), [("13.0.88", ["nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-runtime"]), ("13.5.79", None)]
)
def test_compiler_wheels_of_one_release_become_a_toolkit(machine, nvvm, toolkit):
    add_torch(machine.site, "2.14.1")
    add_nvcc(machine.nvcc, "12.8")
    add_wheel(machine.site, "nvidia-cuda-runtime", "13.0.96", "lib/libcudart.so.13")
    add_wheel(machine.build_site, "nvidia-cuda-cccl", "13.0.85", "include/nv/target")
    add_wheel(machine.build_site, "nvidia-cuda-crt", "13.0.88", "include/crt/host_config.h")
    add_wheel(machine.build_site, "nvidia-cuda-nvcc", "13.0.88", "bin/nvcc")
    add_wheel(machine.build_site, "nvidia-nvvm", nvvm, "nvvm/bin/cicc")
    assert machine.build_sees() == ["2.14.1", toolkit]


@pytest.fixture
def choose(tmp_path):
    """Runs CMake's choice of nvcc and architectures, and gives what it printed on one line."""
    if not CMAKE:
        pytest.skip("needs cmake")
    script = f"""
        cmake_minimum_required(VERSION 3.25)
        include({ROOT}/cmake/Architectures.cmake)
        include({ROOT}/cmake/Nvcc.cmake)
        sdpa_memeff_find_nvcc(found)
        sdpa_memeff_choose_architectures(chosen ${{found}})
        message("chosen: ${{chosen}}.")
    """

    def run(architectures="", gpus="none", cuda="13.0", nvcc=("13.0",), **variables):
        add_nvcc(tmp_path / "bin/nvcc", *nvcc)
        command = [CMAKE, f"-DTORCH_CUDA_VERSION={cuda}", f"-DTORCH_LOCAL_GPUS={gpus}", "-DTORCH_VERSION=2.14.1"]
        variables.update(PATH=os.environ["PATH"], CUDA_HOME=str(tmp_path), TORCH_CUDA_ARCH_LIST=architectures)
        command += ["-P", write(tmp_path / "choose.cmake", script)]
        result = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert (result.returncode == 0) == ("chosen:" in result.stderr)
        return " ".join((result.stdout + result.stderr).split())

    return run


@pytest.mark.parametrize(
    ("architectures", "chosen"),
    [
        ("", "89"),
        ("native", "89"),
        ("7.5 8.0;9.0a,12.0f+PTX", "80;90;120"),
        ("Kepler+Tesla;Kepler;Maxwell+Tegra;Maxwell;Pascal;Volta+Tegra;Volta;Turing;Ada", "89"),
        ("Ampere+Tegra Blackwell+Tegra", "87;110"),
        ("Ampere Hopper Blackwell+PTX", "80;86;90;100;120"),
        ("Rubin", "100"),
        ("All", "80;90;100;110;120"),
    ],
)
def test_arch_list_takes_pytorchs_names(choose, architectures, chosen):
    said = choose(architectures, gpus="8.9")
    assert f"chosen: {chosen}." in said
    assert ("+PTX adds nothing" in said) == ("PTX" in architectures)


@pytest.mark.parametrize(
    ("situation", "cause", "cure"),
    [
        ({"CUDACXX": "/absent/nvcc"}, "no working nvcc", f"pip install '{WHEELS}'"),
        ({"nvcc": ["12.8"]}, "nvcc is CUDA 12.8", "SDPA_MEMEFF_CUDA=OFF"),
        ({"nvcc": ["12.4"], "cuda": "12.6"}, "need 12.6 or later", "cuda-nvcc=12.6"),
        ({"nvcc": ["12.6", "80 90"], "cuda": "12.6", "gpus": "9.0 12.0"}, "cannot compile for sm120", "later toolkit"),
        ({"gpus": "7.5"}, "this build is for sm75", "SDPA_MEMEFF_CUDA=OFF"),
        ({"architectures": "Hoper"}, "cannot read 'Hoper'", "8.0;9.0"),
    ],
)
def test_cuda_torch_that_would_get_no_kernels_stops_with_cause_and_cure(choose, situation, cause, cure):
    said = choose(**situation)
    assert "chosen:" not in said
    assert cause in said
    assert cure in said
