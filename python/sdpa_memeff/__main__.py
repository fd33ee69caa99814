"""The command line: python -m sdpa_memeff {run,doctor}."""

import argparse
import importlib.util
import os
import runpy
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from sdpa_memeff import _library, enable
from sdpa_memeff._diagnostics.compare import ComparingRecording
from sdpa_memeff._diagnostics.doctor import examine
from sdpa_memeff._diagnostics.record import MAX_ROWS, Recording, record_into


def run(args: argparse.Namespace) -> int:
    """The script's own exit, or its exception, passes through once the table is printed."""
    recording = ComparingRecording() if args.compare else Recording()
    enable()
    os.environ["SDPA_MEMEFF"] = "1"  # For the script's child processes.
    sys.argv = [args.script, *args.arguments]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if args.module else str(Path(args.script).resolve().parent)
    process = os.getpid()
    try:
        with record_into(recording):
            if args.module:
                runpy.run_module(args.script, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(args.script, run_name="__main__")
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise
    finally:
        if os.getpid() == process:  # A child that the script forked may leave through here too.
            sys.stdout.flush()
            print(f"\n{recording}", file=sys.stderr)
    if os.getpid() != process:
        return 0
    if isinstance(recording, ComparingRecording) and recording.taken:
        print(f"\n{recording.compare(args.limit)}", file=sys.stderr)
    return int(args.strict and (recording.passed_on > 0 or recording.taken == 0))


def _is_importable(name: str) -> bool:
    """The working directory may not be on the path yet."""
    return name.isidentifier() and bool(PathFinder.find_spec(name, [os.getcwd()]) or importlib.util.find_spec(name))


def doctor() -> int:
    healthy = True
    for finding in examine():
        print(finding, flush=True)
        healthy &= finding.ok
    return int(not healthy)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m sdpa_memeff", description="See whether sdpa_memeff works and helps."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "Run a script with the backend on, then list its attention calls on stderr."
    runner = commands.add_parser("run", help=summary, description=summary, epilog="The exit status is the script's.")
    runner.add_argument("--compare", action="store_true", help="replay the calls that we took, with and without us")
    runner.add_argument("--limit", type=int, default=MAX_ROWS, help="how many kinds to replay (default: %(default)s)")
    runner.add_argument(
        "--strict", action="store_true", help="exit with 1 unless there were calls and we took them all"
    )
    runner.add_argument("-m", dest="module", action="store_true", help="the script is a module, as with python -m")
    runner.add_argument("script", help="a Python file")
    runner.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script")
    summary = "Check the installation, say how to fix what is wrong, and time a few calls."
    commands.add_parser("doctor", help=summary, description=summary, epilog="The exit status is 1 if a check fails.")
    args = parser.parse_args(argv)

    if args.command == "doctor":
        return doctor()
    if args.module and not _is_importable(args.script.partition(".")[0]):
        runner.error(f"there is no module {args.script}")
    if not args.module and not Path(args.script).is_file():
        runner.error(f"there is no file {args.script}")
    if args.limit < 1:
        runner.error("--limit must be at least 1")
    try:
        _library.require()
    except _library.LibraryError as error:
        print(error, file=sys.stderr)
        return 1
    return run(args)


if __name__ == "__main__":
    sys.exit(main())
