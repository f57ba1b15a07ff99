"""The counters of one thread, and of one process, in /proc."""

from __future__ import annotations

import contextlib
import os
import time
from typing import ClassVar

from nbcpu.machine import procfs
from nbcpu.machine.affinity import mask_of
from nbcpu.machine.memory import AddressSpace
from nbcpu.machine.procfs import TICK_S
from nbcpu.recording.window import Span, Task

_UNEXPLAINED_S = 0.0002  # less of a process's time than this is not worth a look at its sleeping threads


class ProcFile:
    """Kept open while it is read often, which is five times quicker, as far as descriptors allow."""

    spare_descriptors: ClassVar[int] = 512

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor: int | None = None

    def read(self, keep: bool) -> bytes | None:
        try:
            if self._descriptor is None:
                if not (keep and ProcFile.spare_descriptors):
                    return procfs.read(self.path)
                self._descriptor = os.open(self.path, os.O_RDONLY)
                ProcFile.spare_descriptors -= 1
            return os.pread(self._descriptor, 1024, 0)
        except OSError:
            return None

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
            ProcFile.spare_descriptors += 1


class ThreadCounters:
    """Gathers what a thread has done since its window began. A thread born in the run counts from zero."""

    def __init__(self, pid: int, tid: int, now: float, has_schedstat: bool) -> None:
        self.tid = tid
        self.task = Task(pid, tid, "", "main" if tid == pid else "unknown", started=now, mask=mask_of(tid))
        self._stat = ProcFile(f"/proc/{pid}/task/{tid}/stat")
        self._schedstat = ProcFile(f"/proc/{pid}/task/{tid}/schedstat") if has_schedstat else None
        self.state = "R"
        self.active = True  # it ran in this window or the last
        self.run_s = self.wait_s = self.charged_sys_s = 0.0  # since the baseline
        self.page_faults = self.switches = 0
        self._ticks = self._first_ticks = (0, 0)
        self._last = procfs.Schedstat(0, 0, 0)
        self._last_faults = 0
        self.steps: list[tuple[float, float, int | None, float]] = []  # start, end, CPU, seconds

    def read(self, since: float, now: float, lightly: bool = False) -> float:
        """Return the CPU time since the last read. `lightly` keeps the last known CPU, state and ticks."""
        stat = None
        if self._schedstat:
            counts = procfs.parse_schedstat(self._schedstat.read(self.active))
        else:
            stat = procfs.parse_stat(self._stat.read(self.active))
            counts = stat and procfs.Schedstat(int((stat.user_ticks + stat.sys_ticks) * TICK_S * 1e9), 0, 0)
        if counts is None or counts.run_ns < self._last.run_ns:
            self.task.ended = now
            return 0.0
        if counts == self._last and self.task.name and not self.steps:
            return 0.0
        seconds = (counts.run_ns - self._last.run_ns) / 1e9
        self.run_s += seconds
        self.wait_s += (counts.wait_ns - self._last.wait_ns) / 1e9
        self.switches += counts.switches - self._last.switches
        self._last, self.active = counts, True
        if stat := stat or (None if lightly and self.steps else procfs.parse_stat(self._stat.read(True))):
            self.task.name, self.task.cpu, self.state = stat.name, stat.cpu, stat.state
            self._ticks = stat.user_ticks, stat.sys_ticks
            self.page_faults += stat.page_faults - self._last_faults
            self._last_faults = stat.page_faults
        if seconds:
            self.steps.append((since, now, self.task.cpu, seconds))
        return seconds

    def is_running(self) -> bool:
        stat = procfs.parse_stat(self._stat.read(self.active))
        return stat is not None and stat.state == "R"

    def set_baseline(self) -> None:
        self.run_s, self._first_ticks = 0.0, self._ticks
        self.clear_window()

    def clear_window(self) -> None:
        self.wait_s, self.page_faults, self.switches, self.steps = 0.0, 0, 0, []

    def charge_system(self, seconds: float) -> float:
        """The system time among the window's seconds. Ticks are coarse, so their ratio is taken over the whole run."""
        user, system = (now - first for now, first in zip(self._ticks, self._first_ticks, strict=True))
        due = self.run_s * system / (user + system) - self.charged_sys_s if system > 0 else 0.0
        charge = min(max(due, 0.0), seconds)
        self.charged_sys_s += charge
        return charge

    def spans(self, spin_s: float, system_s: float) -> list[Span]:
        """The window's steps, each with the same shares of spin and system time."""
        run_s = sum(step[3] for step in self.steps)
        spin, system = spin_s / run_s, system_s / run_s
        work = max(1 - spin - system, 0.0)
        return [Span(start, end, cpu, ran * work, ran * spin, ran * system) for start, end, cpu, ran in self.steps]

    def rest(self) -> None:
        self.active = False
        self._stat.close()
        if self._schedstat:
            self._schedstat.close()


class ProcessCounters:
    """A process's own clock covers all its threads, ended ones too, so one read shows whether to look closer."""

    def __init__(self, pid: int, stat: procfs.Stat) -> None:
        self.pid, self.stat = pid, stat
        self.space = AddressSpace(pid)
        self.threads: dict[int, ThreadCounters] = {}
        self.ended = False
        self.active = True
        self.clock_s = self.explained_s = 0.0  # its whole life's CPU time, and how much of it threads were charged
        self.explained_sys_s = self.children_s = self.children_sys_s = 0.0
        self._most_pages = 0
        self._stat = ProcFile(f"/proc/{pid}/stat")

    def read(self, since: float, now: float, thorough: bool) -> None:
        clock_s = self._read_clock()
        if clock_s is None or clock_s < self.clock_s:
            self.ended = True
            return
        if clock_s == self.clock_s and not thorough:
            return
        self.active |= clock_s > self.clock_s
        self.clock_s = clock_s
        resting = []
        for thread in self.threads.values():
            if not thread.active:
                resting.append(thread)
            elif thread.task.ended is None:
                self.explained_s += thread.read(since, now)
        for thread in resting:
            if not thorough and clock_s - self.explained_s < _UNEXPLAINED_S:
                break
            self.explained_s += thread.read(since, now)

    def read_lightly(self, since: float, now: float) -> None:
        for thread in self.threads.values():
            if thread.active and thread.task.ended is None:
                self.explained_s += thread.read(since, now, lightly=True)

    def has_run(self) -> bool:
        return self._read_clock() != self.clock_s

    def read_stat(self) -> None:
        stat = procfs.parse_stat(self._stat.read(False))
        if stat and stat.start_ticks == self.stat.start_ticks:
            self.stat = stat
        else:
            self.ended = True

    def take_growth(self) -> int:
        """By how many pages its memory has passed its earlier peak."""
        before, self._most_pages = self._most_pages, max(self._most_pages, self.stat.resident_pages)
        return self._most_pages - before

    def take_children_time(self) -> tuple[float, float]:
        """The CPU time, and the system time in it, of the children that it has waited for since the last call."""
        total = (self.stat.child_user_ticks + self.stat.child_sys_ticks) * TICK_S
        system = self.stat.child_sys_ticks * TICK_S
        more = total - self.children_s, system - self.children_sys_s
        self.children_s, self.children_sys_s = total, system
        return more

    def set_baseline(self) -> None:
        self.read_stat()
        self.take_children_time()
        self.take_growth()
        self.clock_s = self.explained_s = self._read_clock() or 0.0
        self.explained_sys_s = self.stat.sys_ticks * TICK_S
        for thread in self.threads.values():
            thread.set_baseline()

    def _read_clock(self) -> float | None:
        with contextlib.suppress(OSError):
            return time.clock_gettime(~self.pid << 3 | 2)  # what clock_getcpuclockid() returns
        self.read_stat()
        return None if self.ended else (self.stat.user_ticks + self.stat.sys_ticks) * TICK_S
