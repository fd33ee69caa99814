"""python -m sdpa_memeff, and the SDPA_MEMEFF variable."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sdpa_memeff
from _sdpa_memeff_autoload import environment as variable
from sdpa_memeff import _library
from sdpa_memeff.__main__ import main
from sdpa_memeff._diagnostics import doctor, speed

ATTEND = "import sys, torch; q = torch.ones(1, 2, 8, 8); torch.nn.functional.scaled_dot_product_attention(q, q, q{})\n"
TAKEN, PASSED_ON = ATTEND.format(", dropout_p=0.1"), ATTEND.format("")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command in this process, and puts back what it changes."""
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setenv("SDPA_MEMEFF", "0")

    def run(source, *options, arguments=()):
        (tmp_path / "script.py").write_text(source)
        return main(["run", *options, str(tmp_path / "script.py"), *arguments])

    yield run
    sdpa_memeff.disable()


@pytest.fixture
def python(tmp_path):
    """Runs a new interpreter, in which the package is registered with torch as an installation would register it."""
    metadata = tmp_path / "sdpa_memeff-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: sdpa_memeff\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\nsdpa_memeff = _sdpa_memeff_autoload:autoload\n")
    path = os.pathsep.join(
        [str(tmp_path), str(Path(sdpa_memeff.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    )

    def python(*arguments, value):
        variables = os.environ | {"PYTHONPATH": path, "SDPA_MEMEFF": value}
        return subprocess.run([sys.executable, *arguments], env=variables, capture_output=True, text=True, check=True)

    return python


def test_run_behaves_as_python_would_and_ends_with_the_table(run, tmp_path, capsys):
    (tmp_path / "neighbour_of_script.py").write_text("WORD = 'next door'")
    source = TAKEN + "import neighbour_of_script as n; print(__name__, sys.argv[1:], n.WORD); sys.exit()"
    assert run(source, "--compare", "--strict", arguments=["--strict", "-h"]) == 0
    out, err = capsys.readouterr()
    assert out == "__main__ ['--strict', '-h'] next door\n"
    assert "sdpa_memeff took 1 of 1 attention calls." in err and "speed-up" in err


def test_run_takes_a_module_of_the_working_directory(run, tmp_path, monkeypatch, capsys):
    (tmp_path / "some_trainer").mkdir()
    (tmp_path / "some_trainer" / "__main__.py").write_text(TAKEN + "print(__name__, __package__, sys.argv[1:])")
    monkeypatch.chdir(tmp_path)
    assert main(["run", "--strict", "-m", "some_trainer", "-m", "--steps=3"]) == 0
    assert capsys.readouterr().out == "__main__ some_trainer ['-m', '--steps=3']\n"


@pytest.mark.parametrize("source", ["pass", PASSED_ON, TAKEN + PASSED_ON])
def test_strict_fails_unless_we_took_every_call(run, source):
    assert (run(source), run(source, "--strict")) == (0, 1)


@pytest.mark.parametrize(("ending", "error"), [("sys.exit(3)", SystemExit), ("raise KeyError(3)", KeyError)])
def test_a_failing_script_fails_the_command_after_the_table(run, capsys, ending, error):
    with pytest.raises(error, match="3"):
        run(PASSED_ON + ending)
    assert "TOOK NO CALLS: all 1 went to flash" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "status"),
    [
        ([], 2),
        (["run", "no_such_file.py"], 2),
        (["run", "-m", "no_such.module"], 2),
        (["run", "--help"], 0),
        (["doctor", "--help"], 0),
    ],
)
def test_usage(argv, status):
    with pytest.raises(SystemExit) as stop:
        main(argv)
    assert stop.value.code == status


def test_doctor_passes_a_sound_installation(capsys):
    status, out = main(["doctor"]), capsys.readouterr().out
    assert status == 0, out
    assert out.count("self-test") == 1 + torch.cuda.device_count()
    assert len(re.findall(r" \d+\.\d\dx ", out)) == len(speed.WORKLOADS) * max(torch.cuda.device_count(), 1)
    assert not sdpa_memeff.is_enabled()


def test_doctor_reaches_pytorchs_kernels_in_spite_of_batch_invariance(monkeypatch):
    monkeypatch.setattr(speed, "WORKLOADS", speed.WORKLOADS[:1])
    with sdpa_memeff.batch_invariant():
        assert doctor._self_test(torch.device("cpu")).ok and doctor._time(torch.device("cpu")).ok
        assert sdpa_memeff.explain(*[torch.ones(1, 1, 8, 8)] * 3).reason == "batch invariance is on"


@pytest.mark.parametrize(("our_ms", "difference", "ok"), [(9, 1e-3, True), (1, 0.1, False), (1, torch.nan, False)])
def test_doctor_accepts_a_loss_of_speed_but_not_of_accuracy(monkeypatch, our_ms, difference, ok):
    timing = speed.Timing("call", torch.bfloat16, "flash", 2, our_ms, difference, "cpu", is_taken=True)
    monkeypatch.setattr(speed, "measure", lambda _: [timing])
    assert doctor._time(torch.device("cpu")).ok is ok


def test_doctor_and_run_report_a_library_that_did_not_load(run, monkeypatch, capsys):
    def require():
        raise _library.LibraryError("built for another torch")

    monkeypatch.setattr(_library, "require", require)
    assert (main(["doctor"]), run(TAKEN)) == (1, 1)
    out, err = capsys.readouterr()
    assert "PROBLEM  library    built for another torch" in out and "built for another torch" in err


def test_doctor_notices_wrong_results(monkeypatch):
    sdpa = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(doctor.F, "scaled_dot_product_attention", lambda *a: sdpa(*a[: 3 + (a[0].itemsize == 8)]))
    assert not doctor._self_test(torch.device("cpu")).ok


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"SDPA_MEMEFF": "2"}, "Use 1 or 0"),
        ({"SDPA_MEMEFF_BATCH_INVARIANT": "2"}, "INVARIANT='2' is not understood"),
        ({"SDPA_MEMEFF": "1", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, "Unset that"),
    ],
)
def test_doctor_notices_a_variable_that_has_no_effect(monkeypatch, variables, advice):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    finding = doctor._examine_switch()
    assert not finding.ok and advice in finding.text


@pytest.mark.parametrize(("value", "on"), [("1", True), (" True", True), ("on", True), ("0", False), ("", False)])
def test_values_of_the_variable(monkeypatch, value, on):
    monkeypatch.setenv("SDPA_MEMEFF", value)
    assert variable.requested() is on


@pytest.mark.parametrize("first", ["torch", "sdpa_memeff"])
def test_variable_enables_whichever_is_imported_first(python, first):
    source = f"import sys, {first}, torch; print(sys.modules['sdpa_memeff'].is_enabled(), torch.cuda.is_initialized())"
    assert python("-c", source, value="1").stdout == "True False\n"


def test_unknown_value_is_reported_and_loads_nothing(python):
    result = python("-c", "import sys, torch; print([m for m in sys.modules if 'sdpa_memeff' in m])", value="maybe")
    assert result.stdout == "['_sdpa_memeff_autoload.environment', '_sdpa_memeff_autoload']\n"
    assert "SDPA_MEMEFF='maybe' is not understood" in result.stderr
