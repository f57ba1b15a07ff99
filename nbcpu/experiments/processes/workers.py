"""The processes that are kept ready for the trials of one copy."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Sequence

from nbcpu.experiments.messages import Libraries
from nbcpu.experiments.processes.worker import Listener, Start, Worker
from nbcpu.experiments.room import free_memory

IDLE_S = 60.0  # then a process that nobody has asked for leaves
_KEPT_PER_JOB = 4
_LOW_MEMORY_BYTES = 2 << 30  # each holds a few hundred megabytes of libraries
_IMPORT_LIMIT_S = 600.0


class Workers:
    def __init__(self) -> None:
        self.in_use = threading.Lock()  # held for a whole re-run or search
        self._workers: list[Worker] = []

    def has(self, start: Start) -> bool:
        return any(worker.start == start and not worker.gone for worker in self._workers)

    def start(self, starts: Sequence[Start], libraries: Libraries) -> list[Worker]:
        """One process for each, a new one where none is ready. Returns at once."""
        self.close([worker for worker in self._workers if worker.gone])
        chosen: list[Worker] = []
        for start in starts:
            worker = next((found for found in self._workers if found.start == start and found not in chosen), None)
            if worker is None:
                self._workers.append(worker := Worker(start))
            worker.load(libraries)
            worker.used_at = time.monotonic()
            chosen.append(worker)
        kept = 2 if free_memory() < _LOW_MEMORY_BYTES else _KEPT_PER_JOB
        self.close(sorted(self._workers, key=lambda worker: worker.used_at)[: -kept * len(starts)])
        return chosen

    def wait_until_loaded(self, listener: Listener) -> None:
        """For all of them: none may still be importing beside a timed run."""
        for worker in list(self._workers):
            try:
                worker.wait_until_loaded(listener, _IMPORT_LIMIT_S)
            except BaseException:
                self.close([worker])
                raise

    def rest(self) -> None:
        for worker in self._workers:
            worker.send("rest", IDLE_S)

    def close(self, workers: Iterable[Worker] | None = None) -> None:
        closing = list(self._workers if workers is None else workers)
        self._workers = [worker for worker in self._workers if worker not in closing]
        for worker in closing:
            worker.ask_to_close()
        for worker in closing:
            worker.close()

    def close_if_idle(self) -> None:
        if self.in_use.acquire(blocking=False):
            try:
                self.close()
            finally:
                self.in_use.release()
