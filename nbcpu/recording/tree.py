"""Follow a process and all its descendants through /proc, losing none of their CPU time."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator

from nbcpu.recording.counters import NOISE_S, Depth, ProcessCounters, ThreadCounters
from nbcpu.recording.window import clock
from nbcpu.system.linux import procfs


class Tree:
    """`hidden` holds the ids of nbcpu's own processes and threads."""

    def __init__(self, root: int, hidden: Collection[int], on_birth: Callable[[ProcessCounters, ThreadCounters], None]):
        self.root, self.hidden, self._on_birth = root, set(hidden), on_birth
        self.processes: dict[int, ProcessCounters] = {}
        own = procfs.parse_schedstat(procfs.read("/proc/self/schedstat"))
        self.has_schedstat = own is not None and any(own)
        self.read_at = clock()
        self._strangers: set[int] = set()
        self._loadavg = procfs.ProcFile("/proc/loadavg")
        self._newest, self._looks_due = b"", 0
        self._peeked: list[tuple[ProcessCounters, ThreadCounters]] = []

    def threads(self) -> Iterator[tuple[ProcessCounters, ThreadCounters]]:
        for process in self.processes.values():
            if process.pid not in self.hidden:
                yield from ((process, thread) for tid, thread in process.threads.items() if tid not in self.hidden)

    def something_was_born(self) -> bool:
        """Whether the machine has handed out an id lately. A task shows in /proc a moment after that."""
        newest = (self._loadavg.read(True) or b"").rpartition(b" ")[2].strip()
        if newest != self._newest:
            self._newest, self._looks_due = newest, 2
        self._looks_due -= 1
        return self._looks_due >= 0

    @property
    def sees_births(self) -> bool:
        return self._newest not in (b"", b"0")

    def discover(self) -> None:
        now, pids = clock(), procfs.numbered("/proc")
        self._strangers &= pids
        new = {
            pid: procfs.parse_stat(procfs.read(f"/proc/{pid}/stat"))
            for pid in pids - self._strangers - self.processes.keys()
        }
        while ours := [
            (pid, stat)
            for pid, stat in new.items()
            if stat and (pid == self.root or (stat.parent in self.processes and pid not in self.hidden))
        ]:
            for pid, stat in ours:
                self.processes[pid] = ProcessCounters(pid, stat)
                del new[pid]
        self._strangers |= new.keys()
        for process in self.processes.values():
            if process.active or process.has_run():
                self._list_threads(process, now)

    def _list_threads(self, process: ProcessCounters, now: float) -> None:
        tids = procfs.numbered(f"/proc/{process.pid}/task")
        for tid in sorted(tids - process.threads.keys()):
            thread = process.threads[tid] = ThreadCounters(process.pid, tid, now, self.has_schedstat)
            if self.hidden.isdisjoint((process.pid, tid)):
                self._on_birth(process, thread)
        for tid in process.threads.keys() - tids:
            # A listing can skip a thread while others end; found again, it would be charged from its birth.
            if not os.path.exists(f"/proc/{process.pid}/task/{tid}"):
                process.threads[tid].task.ended = process.threads[tid].task.ended or now

    def peek(self) -> None:
        """The least that a tick can do. Needs schedstat."""
        since, self.read_at = self.read_at, clock()
        self._peeked = self._peeked or [pair for pair in self.threads() if pair[1].busy]
        for _, thread in self._peeked:
            thread.peek(since, self.read_at)

    def read(self, depth: Depth) -> None:
        since, self.read_at = self.read_at, clock()
        for process in self.processes.values():  # parents first, so that no child is counted by both
            if not process.ended:
                process.read(since, self.read_at, depth)
        while self._peeked:  # those that were not read just now
            process, thread = self._peeked.pop()
            process.explained_s += thread.count_peeks()

    def cpu_time(self) -> float | None:
        """A quick running total, to compare within one window. None once a process has ended."""
        total = 0.0
        for process in self.processes.values():
            if (clock_s := process.read_clock()) is None:
                return None
            total += clock_s
        return total

    def set_baseline(self) -> None:
        self.read(Depth.THOROUGH)
        self.read(Depth.WINDOW)
        for process in self.processes.values():
            process.set_baseline()
        self.read_at = clock()

    def read_window(self, thorough: bool) -> None:
        """Bring everything up to date, for the window to be closed."""
        for process in self.processes.values():
            if not process.ended and (process.active or process.has_run()):
                threads = process.stat.threads
                process.read_stat()
                if process.stat.threads != threads or thorough:
                    self._list_threads(process, clock())
        since = self.read_at
        self.read(Depth.THOROUGH if thorough else Depth.WINDOW)
        for process in self.processes.values():
            if process.ended:
                for thread in process.threads.values():
                    thread.task.ended = thread.task.ended or self.read_at
            elif process.clock_s - process.explained_s > NOISE_S:  # perhaps a thread that is not known yet
                known = set(process.threads)
                self._list_threads(process, self.read_at)
                for tid in process.threads.keys() - known:
                    process.explained_s += process.threads[tid].read(since, self.read_at, Depth.WINDOW)

    def next_window(self) -> None:
        for process in self.processes.values():
            process.next_window()
        self.processes = {pid: process for pid, process in self.processes.items() if not process.ended}

    def close(self) -> None:
        self._loadavg.close()
        for process in self.processes.values():
            for thread in process.threads.values():
                thread.rest()
