"""Runs cases in worker processes, and replaces any worker that raises, crashes or hangs."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait

from fuzzer.cases import Case
from fuzzer.trial import Outcome

Trial = Callable[[Case], Outcome]

# A worker is forked from a server that has done the slow imports, but has not touched the GPU.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._inductor.config", "sdpa_memeff"])


def _serve(connection: Connection, trial: Trial) -> None:
    connection.send(None)
    while True:
        try:
            case = connection.recv()
        except EOFError:
            return
        try:
            connection.send(trial(case))
        except Exception as error:
            while isinstance(error.__context__, Exception):  # After a CUDA fault, cleaning up raises again.
                error = error.__context__
            frames = traceback.extract_tb(error.__traceback__)
            where = " > ".join(f"{frame.name}:{frame.lineno}" for frame in frames[-4:])
            first_line = str(error).partition("\n")[0]
            connection.send(f"raised {type(error).__name__}: {first_line} (in {where})")
            return


class _Worker:
    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.connection, theirs = _context.Pipe()
        self.process = _context.Process(target=_serve, args=(theirs, trial), daemon=True)
        self.process.start()
        theirs.close()
        self.connection.recv()  # It is ready, so its start does not count as a hang.

    def begin(self, case: Case, patience: float) -> None:
        self.case, self.deadline = case, time.monotonic() + patience
        self.connection.send(case)

    def poll(self) -> Outcome | str | None:
        """The outcome, or why this worker is lost, or None while it is still at work."""
        if not self.connection.poll():
            return "hung" if time.monotonic() > self.deadline else None
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join(10)
            return f"crashed with exit code {self.process.exitcode}"

    def stop(self) -> None:
        self.process.kill()
        self.process.join(10)
        self.connection.close()


def run(cases: Iterator[Case], trials: list[Trial], patience: float) -> Iterator[tuple[Case, Outcome]]:
    """Has one worker for each of `trials`. A case that takes more than `patience` seconds has hung."""
    busy: list[_Worker] = []

    def employ(trial: Trial, worker: _Worker | None) -> None:
        if case := next(cases, None):
            busy.append(worker or _Worker(trial))
            busy[-1].begin(case, patience)
        elif worker:
            worker.stop()

    try:
        for trial in trials:
            employ(trial, None)
        while busy:
            wait([worker.connection for worker in busy], timeout=0.2)
            for worker in list(busy):
                if (outcome := worker.poll()) is None:
                    continue
                is_lost = isinstance(outcome, str)
                yield worker.case, Outcome(faults=[outcome]) if isinstance(outcome, str) else outcome
                busy.remove(worker)
                if is_lost:
                    worker.stop()
                employ(worker.trial, None if is_lost else worker)
    finally:
        for worker in busy:
            worker.stop()
