"""Find and read processes and threads through psutil. Runs in any process."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

import psutil

from nbcpu.system.process import ProcessFinder, ProcessReader, ProcessStatus, RunTimes, ThreadInfo, ThreadReader

TICK_S = 0.016  # the coarsest, which is Windows's
_UNREADABLE = (psutil.Error, OSError)


class PsutilProcess(ProcessReader):
    """psutil reads all of a process's threads at once, so that is done only when the process has run."""

    def __init__(self, process: psutil.Process) -> None:
        self.pid, self._process = process.pid, process
        self.status = ProcessStatus("", 0, 0, 0.0, 0.0, 0.0, False)
        self.threads: dict[int, ThreadInfo] = {}
        self._reported: dict[int, tuple[float, float]] = {}
        self._cpu_s = 0.0

    def read_status(self) -> bool:
        process = self._process
        with contextlib.suppress(*_UNREADABLE), process.oneshot():
            times, zombie = process.cpu_times(), process.status() == psutil.STATUS_ZOMBIE
            children = times.children_user + times.children_system, times.children_system
            threads = process.num_threads()
            self.status = ProcessStatus(self.status.name, process.ppid(), threads, times.system, *children, zombie)
            self.status = self.status._replace(name=process.name())  # last, since it is refused most often
        return bool(process.is_running())

    def cpu_time(self) -> float | None:
        try:
            user_s, sys_s = self._process.cpu_times()[:2]
        except psutil.NoSuchProcess:
            return None
        except _UNREADABLE:
            return self._cpu_s
        if user_s + sys_s != self._cpu_s or not self.threads:
            self._read_threads(user_s, sys_s)
        return self._cpu_s

    def thread_ids(self, known: Collection[int]) -> list[int]:
        self.cpu_time()
        return list(self.threads)

    def is_main(self, tid: int) -> bool:
        return tid == (self.pid if self.pid in self.threads else next(iter(self.threads), None))

    def thread(self, tid: int) -> ThreadReader:
        return _PsutilThread(self, tid)

    def command(self) -> list[str]:
        with contextlib.suppress(*_UNREADABLE):
            return list(self._process.cmdline())
        return []

    def environment(self) -> dict[str, str] | None:
        with contextlib.suppress(*_UNREADABLE):
            return dict(self._process.environ())
        return None

    def libraries(self) -> list[str]:
        with contextlib.suppress(*_UNREADABLE, AttributeError):  # macOS does not list mappings
            return [mapping.path for mapping in self._process.memory_maps()]
        return []

    def _read_threads(self, user_s: float, sys_s: float) -> None:
        reported = {self.pid: (user_s, sys_s)}  # macOS shows another process's threads only to root
        with contextlib.suppress(*_UNREADABLE):
            reported = {tid: (user, system) for tid, user, system in self._process.threads()} or reported
        most_s, threads = user_s + sys_s - self._cpu_s + 2 * TICK_S, {}
        for tid, (user, system) in reported.items():
            user_before, system_before = self._reported.get(tid, (0.0, 0.0))
            user, system = max(user - user_before, 0.0), max(system - system_before, 0.0)
            if user + system > most_s:  # on macOS an id is a position in a list, and has passed to another thread
                user = system = 0.0
            before = self.threads.get(tid, ThreadInfo(tid, 0.0, 0.0))
            threads[tid] = ThreadInfo(tid, before.user_s + user, before.sys_s + system, self.status.name)
        self.threads, self._reported, self._cpu_s = threads, reported, user_s + sys_s


class _PsutilThread(ThreadReader):
    def __init__(self, process: PsutilProcess, tid: int) -> None:
        self._process, self._tid = process, tid

    def run_times(self, often: bool) -> RunTimes | None:
        info = self.info(often)
        return RunTimes(round((info.user_s + info.sys_s) * 1e9)) if info else None

    def info(self, often: bool) -> ThreadInfo | None:
        return self._process.threads.get(self._tid)


class PsutilFinder(ProcessFinder):
    def __init__(self, root: int, hidden: Collection[int]) -> None:
        self._root, self._hidden = root, hidden

    def find_new(self, known: Collection[int]) -> list[ProcessReader]:
        family, found = set(known), list[ProcessReader]()
        with contextlib.suppress(*_UNREADABLE):
            root = psutil.Process(self._root)
            for process in [root, *root.children(recursive=True)]:
                if process.pid in family or (process is not root and process.pid in self._hidden):
                    continue
                reader = PsutilProcess(process)
                if reader.read_status() and (process is root or reader.status.parent in family):
                    found.append(reader)
                    family.add(process.pid)
        return found
