"""One trial while it runs: a process for each job, which the kernel takes through its steps together."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from nbcpu.experiments.errors import RerunError
from nbcpu.experiments.messages import Order, Report
from nbcpu.experiments.processes.leftovers import Stamp
from nbcpu.experiments.processes.worker import Listener, Worker

_STEP_LIMIT_S = 10.0  # for what takes milliseconds
_LEAVE_LIMIT_S = 2.0
_INTERRUPT_LIMIT_S = 2.0


class Running:
    def __init__(self, workers: Sequence[Worker], listener: Listener) -> None:
        self.workers = workers
        self.created: dict[str, Stamp] = {}
        self.last_words = ""  # on stderr, once it has ended
        self._listener = listener
        self._deaf = Listener(handlers=listener.handlers)  # clean-up is not to be cancelled
        self._in_the_cell = False

    def begin(self, orders: Sequence[Order]) -> None:
        for worker, order in zip(self.workers, orders, strict=True):
            worker.send("trial", order)
        for worker in self.workers:
            worker.trial_pid = worker.expect("began", self._listener, _STEP_LIMIT_S)

    def load(self, limit_s: float | None) -> None:
        """Put fresh inputs in place, and remove the files of the run before."""
        for stamps in self._all("remove-files", None, "removed", _STEP_LIMIT_S):
            self.created.update(stamps)
        self._all("load", None, "loaded", limit_s)

    def start_samplers(self, limit_s: float) -> None:
        """Ahead of a profiled run. They take unequal times to start, and jobs must begin together."""
        self._all("start-sampler", None, "sampler-started", limit_s)

    def run(self, limit_s: float | None, interval_s: float | None = None) -> list[Report]:
        self._in_the_cell = True
        reports = self._all("run", interval_s, "ran", limit_s)
        self._in_the_cell = False
        return reports

    def interrupt(self) -> Report | None:
        """The report so far, if the cell gives way soon."""
        worker = self.workers[0]
        if self._in_the_cell and worker.trial_pid:
            worker.send("interrupt", worker.trial_pid)
            with contextlib.suppress(RerunError):
                report: Report = worker.expect("ran", self._deaf, _INTERRUPT_LIMIT_S)
                return report
        return None

    def leave(self) -> None:
        """Let the cell's objects close their files."""
        for worker in self.workers:
            worker.send("leave")
        for worker in self.workers:
            with contextlib.suppress(RerunError):
                worker.expect("ended" if worker.forks else "gone", self._deaf, _LEAVE_LIMIT_S, ending=True)

    def sweep(self, keep_files: bool) -> None:
        """Kill what is left of it. A worker that cannot serve again is marked as gone."""
        for worker in self.workers:
            worker.send("sweep", (worker.forks, keep_files))
        for worker in self.workers:
            try:
                stamps, tail = worker.expect("swept", self._deaf, _STEP_LIMIT_S, ending=True)
                self.created.update(stamps)
                self.last_words = tail.strip().rpartition("\n")[2] or self.last_words
                if worker.forks and worker.trial_pid:
                    worker.expect("ended", self._deaf, _LEAVE_LIMIT_S, ending=True)
                worker.gone = worker.gone or not worker.forks
            except RerunError:
                worker.gone = True

    def _all(self, order: str, value: Any, answer: str, limit_s: float | None) -> list[Any]:
        for worker in self.workers:
            worker.send(order, value)
        start = time.monotonic()
        return [worker.expect(answer, self._listener, limit_s, since=start) for worker in self.workers]
