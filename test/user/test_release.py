"""What a release wheel requires, and which of its bindings it loads. tools/release.py checks the compiled wheel."""

import re
import sys
import venv

import pytest
import torch
from packaging.requirements import Requirement

import release
import sdpa_memeff
from build_backend import user_torch
from sdpa_memeff import _library

THIS_TORCH = torch.__version__.partition("+")[0]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes the package look like a release wheel for these versions of torch, and gives its folder of libraries."""
    monkeypatch.delenv("SDPA_MEMEFF_LIBRARY", raising=False)
    monkeypatch.setattr(sdpa_memeff, "__path__", [str(tmp_path)])

    def install(*versions, cuda=""):
        (folder := tmp_path / "lib").mkdir()
        for version in versions:
            (folder / f"libsdpa_memeff-{version}.so").write_text(f"sdpa_memeff build info:{version}|{cuda}|80 90|\0")
        return folder

    return install


@pytest.mark.parametrize(
    "served", [release.TORCH_RELEASES, ["2.12.1"], ["2.14.1", "2.11.0"], ["2.12.0", "2.13.0", "2.13.0"]]
)
def test_requirement_admits_just_the_releases_that_have_a_binding(served):
    admits = Requirement(release.torch_requirement(served)).specifier.contains
    candidates = ["2.10.0", *release.TORCH_RELEASES, "2.14.99", "2.15.0"]
    assert {version for version in candidates if admits(f"{version}+cu130")} == set(served)


def test_release_serves_each_minor_version_that_the_source_supports():
    minors = {int(version.split(".")[1]) for version in release.TORCH_RELEASES}
    assert minors == set(range(user_torch.OLDEST[1], user_torch.FIRST_UNSUPPORTED[1]))


@pytest.mark.parametrize(("version", "cuda"), [("2.13.0+cpu", None), ("2.14.1+cu126", "12.6")])
def test_a_torch_without_the_releases_cuda_stops_it(tmp_path, version, cuda):
    venv.create(tmp_path, symlinks=True)
    stand_in = f"__version__ = {version!r}\nclass version: cuda = {cuda!r}\n"
    (next(tmp_path.glob("lib/*/site-packages")) / "torch.py").write_text(stand_in)
    with pytest.raises(SystemExit, match=re.escape(f"for CUDA 13, but pip installed torch {version}")):
        release.require_cuda(tmp_path / "bin/python", "13")


def test_a_failed_step_stops_the_release_and_is_named():
    with pytest.raises(SystemExit, match="status 3: sh -c 'exit 3'"):
        release.run("sh", "-c", "exit 3")


def test_settings_for_other_builds_do_not_reach_the_release(monkeypatch, capfd):
    monkeypatch.setenv("CXXFLAGS", "-march=native")
    monkeypatch.setenv("SDPA_MEMEFF_LIBRARY", "other.so")
    monkeypatch.setenv("CMAKE_BUILD_PARALLEL_LEVEL", "3")
    release.run("sh", "-c", "echo $CXXFLAGS,$SDPA_MEMEFF_LIBRARY,$CMAKE_BUILD_PARALLEL_LEVEL")
    assert capfd.readouterr().out.splitlines()[-1] == ",,3"


@pytest.mark.parametrize(
    ("arguments", "complaint"), [([], "micromamba .* not on PATH"), (["--torch", "2.10.0"], "invalid choice: '2.10.0'")]
)
def test_release_that_cannot_be_built_says_why(monkeypatch, capsys, arguments, complaint):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sys, "argv", ["release.py", *arguments])
    with pytest.raises(SystemExit):
        release.main()
    assert re.search(complaint, capsys.readouterr().err)


def test_the_binding_for_this_torch_is_picked(install):
    install("2.1.0", THIS_TORCH, f"{THIS_TORCH}1")
    assert _library.build_info().torch == THIS_TORCH


def test_a_torch_without_a_binding_is_told_which_have_one(install):
    install("2.1.0", "2.2.1")
    assert f"serves torch 2.1.0, 2.2.1, but this is torch {torch.__version__}" in _library.load.__wrapped__()


def test_a_wheel_for_another_cuda_is_refused_by_name(install):
    install(THIS_TORCH, cuda="11.8")
    assert "built for CUDA 11, but torch" in _library.load.__wrapped__()


def test_other_kernels_behind_the_same_binding_have_another_fingerprint(install):
    kernels = install(THIS_TORCH) / "libsdpa_memeff_cuda.so"
    fingerprints = set()
    for contents in ("threshold 64", "threshold 65"):
        kernels.write_text(contents)
        fingerprints.add(_library.fingerprint.__wrapped__())
    assert len(fingerprints) == 2
