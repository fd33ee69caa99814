"""Judges each architecture in a process of its own, so that one that is too large or crashes costs no other."""

import collections
import multiprocessing
import resource
import signal
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

from sweep.checks import Verdict, judge

SECONDS, BYTES = 45, 6 << 30  # Of the CPU and of memory, since not every config can be made tiny.


def judge_all(model_types: list[str], workers: int) -> Iterator[Verdict]:
    """In the order in which they finish."""
    context, waiting = multiprocessing.get_context("fork"), collections.deque(model_types)
    running: dict[Any, tuple[Any, str]] = {}
    while waiting or running:
        while waiting and len(running) < workers:
            model_type, (reader, writer) = waiting.popleft(), context.Pipe(duplex=False)
            process = context.Process(target=_judge_within_limits, args=(model_type, writer), daemon=True)
            process.start()
            writer.close()
            running[reader] = process, model_type
        for ready in wait(running):
            yield _collect(ready, *running.pop(ready))


def _collect(reader: Any, process: Any, model_type: str) -> Verdict:
    try:
        return reader.recv()
    except EOFError:
        process.join()
        return Verdict(model_type, faults={"sweep": f"its process ended with code {process.exitcode}"})
    finally:
        reader.close()
        process.join()


def _judge_within_limits(model_type: str, writer: Connection) -> None:
    def give_up(*_: Any) -> None:
        raise TimeoutError(f"it takes more than {SECONDS} s")

    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, SECONDS, 1)  # Again and again, to end the remaining checks too.
    verdict = judge(model_type)
    signal.setitimer(signal.ITIMER_PROF, 0)
    verdict.seconds = time.process_time()
    writer.send(verdict)
