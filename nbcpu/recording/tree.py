"""Follow a process and all its descendants through /proc, losing none of their CPU time."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator

from nbcpu.machine import procfs
from nbcpu.machine.procfs import TICK_S
from nbcpu.recording.counters import ProcessCounters, ProcFile, ThreadCounters
from nbcpu.recording.window import clock

_NOISE_S = 0.001


class Tree:
    """`hidden` holds the ids of nbcpu's own processes and threads."""

    def __init__(self, root: int, hidden: Collection[int], on_birth: Callable[[ProcessCounters, ThreadCounters], None]):
        self.root, self.hidden, self._on_birth = root, set(hidden), on_birth
        self.processes: dict[int, ProcessCounters] = {}
        own = procfs.parse_schedstat(procfs.read("/proc/self/schedstat"))
        self.has_schedstat = own is not None and any(own)
        self.read_at = clock()
        self._strangers: set[int] = set()
        self._loadavg = ProcFile("/proc/loadavg")
        self._newest, self._looks_due = b"", 0
        # Children's time as their parents report it, less what was already charged while they lived.
        self._owed_s = self._owed_sys_s = 0.0
        self._windows_since_exit = 0

    def threads(self) -> Iterator[tuple[ProcessCounters, ThreadCounters]]:
        for process in self.processes.values():
            yield from ((process, thread) for thread in process.threads.values() if thread.tid not in self.hidden)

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
            if tid not in self.hidden:
                self._on_birth(process, thread)
        for tid in process.threads.keys() - tids:
            # A listing can skip a thread while others end; found again, it would be charged from its birth.
            if not os.path.exists(f"/proc/{process.pid}/task/{tid}"):
                process.threads[tid].task.ended = process.threads[tid].task.ended or now

    def read(self, thorough: bool = False) -> None:
        since, self.read_at = self.read_at, clock()
        for process in self.processes.values():  # parents first, so that no child is counted by both
            if not process.ended:
                process.read(since, self.read_at, thorough)

    def read_lightly(self) -> None:
        """Only the run time of the threads that are known to be active."""
        since, self.read_at = self.read_at, clock()
        for process in self.processes.values():
            if process.active and not process.ended:
                process.read_lightly(since, self.read_at)

    def set_baseline(self) -> None:
        self.read(thorough=True)
        self.read()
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
        self.read(thorough)
        for process in self.processes.values():
            if process.ended:
                for thread in process.threads.values():
                    thread.task.ended = thread.task.ended or self.read_at
            elif process.clock_s - process.explained_s > _NOISE_S:  # perhaps a thread that is not known yet
                known = set(process.threads)
                self._list_threads(process, self.read_at)
                for tid in process.threads.keys() - known:
                    process.explained_s += process.threads[tid].read(since, self.read_at)

    def settle(
        self, sampled_s: Callable[[ThreadCounters], float], start: float
    ) -> tuple[dict[int, float], float, float]:
        """Charge threads that have ended for their last moments, which only their process or its parent still counts.

        Returns their system time by thread id, then the CPU and system time that fit no thread.
        """
        systems: dict[int, float] = {}
        left = left_sys = 0.0
        orphans = []
        for process in self.processes.values():
            ended = [thread for thread in process.threads.values() if thread.task.ended is not None]
            for thread in process.threads.values():
                if thread.steps:
                    systems[thread.tid] = thread.charge_system(sum(step[3] for step in thread.steps))
                    process.explained_sys_s += systems[thread.tid]
            more, more_sys = process.take_children_time()
            self._owed_s, self._owed_sys_s = self._owed_s + more, self._owed_sys_s + more_sys
            if process.ended:
                orphans += ended
                self._owed_s -= process.explained_s + process.children_s
                self._owed_sys_s -= process.explained_sys_s + process.children_sys_s
            elif process.pid not in self.hidden:
                due = process.clock_s - process.explained_s
                due_sys = process.stat.sys_ticks * TICK_S - process.explained_sys_s
                paid, paid_sys, rest, rest_sys = self._pay(due, due_sys, ended, sampled_s, systems, start)
                process.explained_s, process.explained_sys_s = (
                    process.explained_s + paid,
                    process.explained_sys_s + paid_sys,
                )
                left, left_sys = left + rest, left_sys + rest_sys
        paid, paid_sys, rest, rest_sys = self._pay(self._owed_s, self._owed_sys_s, orphans, sampled_s, systems, start)
        self._owed_s, self._owed_sys_s = self._owed_s - paid, self._owed_sys_s - paid_sys
        self._windows_since_exit = 0 if orphans else self._windows_since_exit + 1
        if self._windows_since_exit > 1 and self._owed_s < -3 * TICK_S:  # nobody in the tree waited for them
            self._owed_s = self._owed_sys_s = 0.0
        return systems, left + rest, left_sys + rest_sys

    def _pay(
        self,
        due: float,
        due_sys: float,
        ended: list[ThreadCounters],
        sampled_s: Callable[[ThreadCounters], float],
        systems: dict[int, float],
        start: float,
    ) -> tuple[float, float, float, float]:
        """Share out `due`. Returns all that was paid and its system part, then the same for what fitted no thread."""
        unread = [max(sampled_s(thread) - sum(step[3] for step in thread.steps), 0.0) for thread in ended]
        total = max(due if due > _NOISE_S else 0.0, sum(unread))
        if not total:
            return 0.0, 0.0, 0.0, 0.0
        system_share = min(max(due_sys / total, 0.0), 1.0)
        weights = [seconds + min(thread.run_s, 0.01) + 1e-5 for thread, seconds in zip(ended, unread, strict=True)]
        rest, per_weight = total, total / sum(weights) if ended else 0.0
        for thread, weight in zip(ended, weights, strict=True):
            since = thread.steps[-1][1] if thread.steps else max(start, thread.task.started - TICK_S)
            until = max(thread.task.ended or 0.0, since + 1e-6)
            seconds = min(weight * per_weight, until - since + TICK_S)
            thread.steps.append((since, until, thread.task.cpu, seconds))
            systems[thread.tid] = systems.get(thread.tid, 0.0) + seconds * system_share
            rest -= seconds
        return total, total * system_share, rest, rest * system_share

    def next_window(self) -> None:
        """Forget what has ended, and stop reading what has gone quiet."""
        for process in list(self.processes.values()):
            busy = False
            for thread in list(process.threads.values()) if process.active or process.ended else ():
                busy |= bool(thread.steps)
                if thread.active and not (thread.steps and thread.task.ended is None):
                    thread.rest()
                if thread.task.ended is not None:
                    del process.threads[thread.tid]
                thread.clear_window()
            process.active = busy
            if process.ended:
                del self.processes[process.pid]

    def close(self) -> None:
        self._loadavg.close()
        for process in self.processes.values():
            for thread in process.threads.values():
                thread.rest()
