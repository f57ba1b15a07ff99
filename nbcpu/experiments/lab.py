"""One copy of a workload's inputs and of the kernel's settings, and the trials that run on it."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from nbcpu.experiments.copying.inputs import Inputs
from nbcpu.experiments.errors import CancelledError, CellFailedError, CrashError, RerunError, UncopyableError
from nbcpu.experiments.jobs import Job, jobs_for
from nbcpu.experiments.messages import Libraries, Order, Report
from nbcpu.experiments.processes.leftovers import Stamp, remove_unchanged
from nbcpu.experiments.processes.running import Running
from nbcpu.experiments.processes.worker import Listener, Start, Worker
from nbcpu.experiments.processes.workers import Workers
from nbcpu.experiments.room import check_room, format_bytes, free_memory
from nbcpu.experiments.state import KernelState, read_shell_state, read_state
from nbcpu.experiments.workloads import Workload
from nbcpu.model.settings import Settings

OnOutput = Callable[[str, str], None]

# A container may kill all its processes, the kernel too, when memory runs out: end the trial before that.
_LAST_MEMORY_BYTES = 256 << 20
_MEMORY_CHECK_S = 0.2
_LONGEST_REASON = 300


@dataclasses.dataclass(frozen=True)
class Manner:
    """How a trial gets its settings: see `KernelState.start`."""

    sized: bool = False
    narrow: bool = False


class Lab:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.workers = Workers()
        self.inputs: Inputs | None = None
        self.imported: tuple[str, ...] = ()  # by the cell itself; loaded ahead of later trials
        self.start_s = 0.0  # how long the last new process took to be ready
        self._state: KernelState | None = None
        self._kept: dict[str, Stamp] = {}
        self._allow_writes, self._since = False, 0.0
        self._cancel: threading.Event | None = None

    @property
    def state(self) -> KernelState:
        return self._state or self.take()

    def take(self) -> KernelState:
        """Copy the inputs and the settings, once. Call it on the thread that runs cells."""
        if self._state is None:
            state = read_state() if self.workload.in_python else read_shell_state()
            self.inputs = self.workload.copy()
            self._state = state
        return self._state

    def prepare(self, settings: Settings) -> None:
        if self.workers.in_use.acquire(blocking=False):
            try:
                state = self._state or read_state()
                self.workers.start(self._starts(state, settings, Manner(narrow=True)), self._libraries(state))
                self.workers.rest()
            finally:
                self.workers.in_use.release()

    def start_ahead(self, settings: Settings, manner: Manner) -> None:
        """Within a session: let processes import side by side."""
        self.workers.start(self._starts(self.state, settings, manner), self._libraries(self.state))

    def is_ready_for(self, settings: Settings, manner: Manner) -> bool:
        return all(map(self.workers.has, self._starts(self.state, settings, manner)))

    @contextlib.contextmanager
    def session(self, *, allow_writes: bool, cancel: threading.Event | None) -> Iterator[None]:
        """Around one re-run or one search."""
        if not self.workers.in_use.acquire(blocking=False):
            raise RerunError("Another run of this cell is under way.")
        try:
            remove_unchanged(self._kept)
            self._kept, self._allow_writes, self._since, self._cancel = {}, allow_writes, time.time(), cancel
            yield
            self.workers.rest()
        except KeyboardInterrupt:
            self.workers.close()
            raise CancelledError("Interrupted.") from None
        except BaseException:
            self.workers.close()
            raise
        finally:
            self.workers.in_use.release()

    @contextlib.contextmanager
    def trial(self, settings: Settings, manner: Manner, on_output: OnOutput | None = None) -> Iterator[Running]:
        """New processes with these settings. One that is shown, and runs to its end, keeps its files for now."""
        listener = self._listener(on_output)
        listener.tick()
        running = self._begin(settings, manner, listener, shows_output=bool(on_output))
        keeps_files = False
        try:
            try:
                yield running
                running.leave()
                keeps_files = bool(on_output)
            finally:
                running.sweep(keeps_files)
                self._kept = running.created if keeps_files else {}
        except (CrashError, CellFailedError) as error:
            if running.last_words and not on_output and (isinstance(error, CrashError) or not self.workload.in_python):
                error.args = (f"{error} Its last words: {running.last_words[-_LONGEST_REASON:]}",)
            raise

    def jobs(self, settings: Settings, manner: Manner, state: KernelState | None = None) -> list[Job]:
        state = state or self.state
        moves_live = self.workload.in_python and not manner.narrow
        largest = max(state.pool_sizes.values(), default=1) if moves_live else None
        return jobs_for(settings, state.machine, state.environ_at_load, largest)

    def check_room(self, jobs: int) -> None:
        self.take()
        if self.inputs:
            check_room(self.inputs.size, self.inputs.gpu_bytes, jobs)

    def raise_for(self, reports: Sequence[Report]) -> None:
        for report in reports:
            if report.interrupted:
                raise CellFailedError("KeyboardInterrupt")
            if report.error:
                missing = re.findall(r"NameError: name '(\w+)' is not defined", report.error)
                if reason := missing and self.inputs and self.inputs.explain_missing(missing[-1]):
                    raise UncopyableError(reason)
                first, *others = report.error.strip().splitlines()
                raise CellFailedError(" ... ".join([first, *others[-1:]])[:_LONGEST_REASON])

    def close(self) -> None:
        self.workers.close()
        if self.inputs:
            self.inputs.file.close()
        self._state, self.inputs, self.imported = None, None, ()

    def _begin(self, settings: Settings, manner: Manner, listener: Listener, shows_output: bool) -> Running:
        state, work = self.state, self.workload.work(settings.params)
        where, allowed = self.inputs.locate() if self.inputs else None, state.machine.allowed
        orders = [
            Order(work, state.live(job, settings), where, allowed, self._allow_writes, self._since, shows_output)
            for job in self.jobs(settings, manner)
        ]
        was_ready, start = self.is_ready_for(settings, manner), time.monotonic()
        running = Running(self.workers.start(self._starts(state, settings, manner), self._libraries(state)), listener)
        try:
            self.workers.wait_until_loaded(listener)
            running.begin(orders)
        except RerunError as error:
            self.workers.close(running.workers)
            if was_ready and isinstance(error, CrashError):  # it was killed, or left, while it waited
                return self._begin(settings, manner, listener, shows_output)
            raise
        if not was_ready:
            self.start_s = time.monotonic() - start
        return running

    def _starts(self, state: KernelState, settings: Settings, manner: Manner) -> list[Start]:
        if not self.workload.in_python:  # the command is itself a new process, which gets all the settings
            return [Start(state.environ)] * settings.jobs
        libraries, jobs = self._libraries(state), self.jobs(settings, manner, state)
        return [state.start(job, libraries, sized=manner.sized, narrow=manner.narrow) for job in jobs]

    def _libraries(self, state: KernelState) -> Libraries:
        modules = (*state.libraries.modules, *self.workload.extra_modules, *self.imported)
        return dataclasses.replace(state.libraries, modules=modules)

    def _listener(self, on_output: OnOutput | None) -> Listener:
        checked_at, floor = time.monotonic(), min(_LAST_MEMORY_BYTES, free_memory() // 4)

        def tick() -> None:
            nonlocal checked_at
            if self._cancel and self._cancel.is_set():
                raise CancelledError("Cancelled.")
            if time.monotonic() - checked_at >= _MEMORY_CHECK_S:
                checked_at = time.monotonic()
                if (free := free_memory()) < floor:
                    raise CrashError(f"Ended as memory ran out: {format_bytes(free)} was left.")

        def send_part(worker: Worker, where: tuple[int, int]) -> None:
            worker.send("part", self.inputs.part(*where) if self.inputs else b"")

        return Listener(tick, {"read": send_part, "output": lambda _, output: on_output and on_output(*output)})
