"""Find and read processes and threads through psutil. Runs in any process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable

import psutil

from nbcpu.system.process import ProcessFinder, ProcessReader, ProcessStatus, RunTimes, ThreadInfo, ThreadReader

TICK_S = 0.016  # the coarsest, which is Windows's
UNREADABLE = (psutil.Error, OSError, RuntimeError)  # the last where a call of macOS's fails, as for an ending thread


class PsutilProcess(ProcessReader):
    """psutil reads all of a process's threads at once, so that is done only when the process has run."""

    def __init__(self, process: psutil.Process, *, hides_threads: bool = False) -> None:
        self.pid, self._process, self.hides_threads = process.pid, process, hides_threads
        self.status = ProcessStatus("", 0, 0, 0.0, 0.0, 0.0, False)
        self.threads: dict[int, ThreadInfo] = {}
        self._reported: dict[int, tuple[float, float]] = {}
        self._cpu_s = 0.0

    def read_status(self) -> bool:
        process = self._process
        with contextlib.suppress(*UNREADABLE), process.oneshot():
            self.status = self.status._replace(parent=process.ppid(), zombie=process.status() == psutil.STATUS_ZOMBIE)
            times = process.cpu_times()
            self.status = self.status._replace(
                threads=process.num_threads(),
                sys_s=times.system,
                children_s=times.children_user + times.children_system,
                children_sys_s=times.children_system,
            )
            self.status = self.status._replace(name=process.name())  # last, since it is refused most often
        with contextlib.suppress(*UNREADABLE):
            return bool(process.is_running())
        return True

    def cpu_time(self) -> float | None:
        try:
            user_s, sys_s = self._process.cpu_times()[:2]
        except psutil.NoSuchProcess:
            return None
        except UNREADABLE:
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
        with contextlib.suppress(*UNREADABLE):
            return list(self._process.cmdline())
        return []

    def environment(self) -> dict[str, str] | None:
        with contextlib.suppress(*UNREADABLE):
            return dict(self._process.environ())
        return None

    def libraries(self) -> list[str]:
        with contextlib.suppress(*UNREADABLE, AttributeError):  # macOS does not list mappings
            return [mapping.path for mapping in self._process.memory_maps()]
        return []

    def memory_use(self) -> tuple[int, int] | None:
        with contextlib.suppress(*UNREADABLE):
            sizes = self._process.memory_info()
            return sizes.rss, getattr(sizes, "peak_wset", 0)  # only Windows keeps that
        return None

    def _read_threads(self, user_s: float, sys_s: float) -> None:
        if not self.hides_threads:
            try:
                times = [*self._process.threads()]
            except psutil.AccessDenied:  # macOS shows them only to root
                self.hides_threads = True
            except UNREADABLE:
                return
        if self.hides_threads:
            self.threads = {self.pid: ThreadInfo(self.pid, user_s, sys_s, self.status.name)}
        else:
            self._add_times(times, user_s + sys_s - self._cpu_s + 2 * TICK_S)
        self._cpu_s = user_s + sys_s

    def _add_times(self, times: Iterable[tuple[int, float, float]], most_s: float) -> None:
        reported, threads = {tid: (user, system) for tid, user, system in times}, {}
        for tid, (user, system) in reported.items():
            user_before, system_before = self._reported.get(tid, (0.0, 0.0))
            user, system = max(user - user_before, 0.0), max(system - system_before, 0.0)
            if user + system > most_s:  # on macOS an id is a position in a list, and has passed to another thread
                user = system = 0.0
            before = self.threads.get(tid, ThreadInfo(tid, 0.0, 0.0))
            threads[tid] = ThreadInfo(tid, before.user_s + user, before.sys_s + system, self.status.name)
        self.threads, self._reported = threads, reported


class _PsutilThread(ThreadReader):
    def __init__(self, process: PsutilProcess, tid: int) -> None:
        self._process, self._tid = process, tid

    def run_times(self, often: bool) -> RunTimes | None:
        info = self.info(often)
        return RunTimes(round((info.user_s + info.sys_s) * 1e9)) if info else None

    def info(self, often: bool) -> ThreadInfo | None:
        return self._process.threads.get(self._tid)


class PsutilFinder(ProcessFinder):
    def __init__(
        self, root: int, hidden: Collection[int], reader_of: Callable[[psutil.Process], ProcessReader] = PsutilProcess
    ) -> None:
        self._roots, self._hidden, self._reader_of = [root], hidden, reader_of

    def add_roots(self, pids: Collection[int]) -> None:
        self._roots += pids

    def may_have_news(self) -> bool | None:
        """Only Linux keeps an account of a child that has ended. Elsewhere it must be found while it lives."""
        return None if psutil.LINUX else True

    def find_new(self, known: Collection[int]) -> list[ProcessReader]:
        family, found, processes = set(known), list[ProcessReader](), list[psutil.Process]()
        for root in self._roots:
            with contextlib.suppress(*UNREADABLE):
                if all(process.pid != root for process in processes):
                    processes.append(psutil.Process(root))
                    processes += processes[-1].children(recursive=True)
        for process in processes:
            is_root = process.pid in self._roots
            if process.pid not in family and (is_root or process.pid not in self._hidden):
                reader = self._reader_of(process)
                if reader.read_status() and (is_root or reader.status.parent in family):
                    found.append(reader)
                    family.add(process.pid)
        return found
