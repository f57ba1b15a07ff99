"""The counters of one thread, and of one process, in /proc."""

from __future__ import annotations

import contextlib
import enum
import time
from dataclasses import dataclass
from typing import NamedTuple

from nbcpu.recording.window import Span, Task
from nbcpu.system.affinity import mask_of
from nbcpu.system.linux import procfs
from nbcpu.system.linux.memory import AddressSpace
from nbcpu.system.linux.procfs import TICK_S, ProcFile

NOISE_S = 0.001  # less of a process's time than this is not worth a search for its thread, within a window
_UNEXPLAINED_S = 0.0002  # and less than this, not at its end either
_LAG_S = 0.005  # a running thread's counters lag by up to a scheduler tick, so polling cannot see a shorter sleep
_FULL = 0.9  # of a stretch of time


@dataclass(frozen=True)
class Seconds:
    """CPU time, and the system time in it."""

    cpu: float = 0.0
    system: float = 0.0

    def __add__(self, other: Seconds) -> Seconds:
        return Seconds(self.cpu + other.cpu, self.system + other.system)

    def __sub__(self, other: Seconds) -> Seconds:
        return Seconds(self.cpu - other.cpu, self.system - other.system)


class Depth(enum.Enum):
    """How much one read of the counters takes in."""

    TICK = "busy threads, and the others if their process's clock shows that one has woken"
    WINDOW = "every thread that has run lately"
    THOROUGH = "every thread"


class Step(NamedTuple):
    """What a thread ran between two reads."""

    start: float
    end: float
    cpu: int | None
    seconds: float


class ThreadCounters:
    """Gathers what a thread has done since its window began. A thread born in the run counts from zero."""

    def __init__(self, pid: int, tid: int, now: float, has_schedstat: bool) -> None:
        self.tid = tid
        self.task = Task(pid, tid, "", "main" if tid == pid else "unknown", started=now, mask=mask_of(tid))
        self._stat = ProcFile(f"/proc/{pid}/task/{tid}/stat")
        self._schedstat = ProcFile(f"/proc/{pid}/task/{tid}/schedstat") if has_schedstat else None
        self.state = "R"
        self.active = True  # it ran in this window or the last
        self.busy = True  # and for long enough to be read at each tick
        self.run_s = self._charged_sys_s = 0.0  # since the baseline
        self._ticks = self._first_ticks = (0, 0)
        self._last = procfs.Schedstat(0, 0, 0)
        self._last_faults = 0
        self._undescribed_s = NOISE_S
        self._peeks: list[tuple[float, float, bytes | None]] = []
        self.clear_window()

    def clear_window(self) -> None:
        self.steps: list[Step] = []
        self.window_s = self.system_s = self.wait_s = 0.0
        self.page_faults = self.switches = 0

    def read(self, since: float, now: float, depth: Depth) -> float:
        """Return the CPU time since the last read."""
        stat = None
        if self._schedstat:
            counts = procfs.parse_schedstat(self._schedstat.read(self.active))
        else:
            stat = procfs.parse_stat(self._stat.read(self.active))
            counts = stat and procfs.Schedstat(int((stat.user_ticks + stat.sys_ticks) * TICK_S * 1e9), 0, 0)
        if unbroken := bool(self._peeks and counts and self._never_slept(counts, now - self._peeks[0][0])):
            since, self._peeks = self._peeks[0][0], []
        peeked_s, seconds = self.count_peeks(), self._count(counts, now)
        if stat or self._needs_describing(depth, seconds):
            self._describe(stat or procfs.parse_stat(self._stat.read(self.busy)))
        if seconds:
            self.add_step(since, now, seconds)
        if unbroken:
            self._join_last_steps()
        return peeked_s + seconds

    def peek(self, since: float, now: float) -> None:
        """Fetch the run time and no more. After a sleep the caches are cold, so parsing is cheaper in a batch."""
        if self._schedstat:
            self._peeks.append((since, now, self._schedstat.read(True)))

    def count_peeks(self) -> float:
        before_s, peeks, self._peeks = self.window_s, self._peeks, []
        for since, now, data in peeks:
            if seconds := self._count(procfs.parse_schedstat(data), now):
                self.add_step(since, now, seconds)
        return self.window_s - before_s

    def add_step(self, start: float, end: float, seconds: float) -> None:
        self.steps.append(Step(start, end, self.task.cpu, seconds))
        self.window_s += seconds
        self.busy = self.busy or self.window_s > NOISE_S

    def _never_slept(self, counts: procfs.Schedstat, length_s: float) -> bool:
        """Then the peeks on the way would show nothing but the lag."""
        ran_s, waited_s = (counts.run_ns - self._last.run_ns) / 1e9, (counts.wait_ns - self._last.wait_ns) / 1e9
        return ran_s > _FULL * length_s and length_s - ran_s - waited_s < _LAG_S

    def _join_last_steps(self) -> None:
        if len(self.steps) > 1:
            (start, end, cpu, seconds), last = self.steps[-2:]
            if (end, cpu) == (last.start, last.cpu) and _FULL < seconds / (end - start) < 1 / _FULL:
                self.steps[-2:] = [Step(start, last.end, cpu, seconds + last.seconds)]

    def _count(self, counts: procfs.Schedstat | None, now: float) -> float:
        last = self._last
        if counts is None or counts.run_ns < last.run_ns:
            self.task.ended = min(self.task.ended or now, now)
            return 0.0
        seconds = (counts.run_ns - last.run_ns) / 1e9
        if counts != last:
            self.run_s += seconds
            self._undescribed_s += seconds
            self.wait_s += (counts.wait_ns - last.wait_ns) / 1e9
            self.switches += counts.switches - last.switches
            self._last, self.active = counts, True
        return seconds

    def _needs_describing(self, depth: Depth, seconds: float) -> bool:
        """Its name, CPU and ticks cost more to read than its run time, and can wait while it does next to nothing."""
        if self.busy and (seconds or self.steps):
            return True
        return self._undescribed_s > 0 if depth is Depth.THOROUGH else self._undescribed_s >= NOISE_S

    def _describe(self, stat: procfs.Stat | None) -> None:
        if stat:
            self.task.name, self.task.cpu, self.state = stat.name, stat.cpu, stat.state
            self._ticks, self._undescribed_s = (stat.user_ticks, stat.sys_ticks), 0.0
            self.page_faults += stat.page_faults - self._last_faults
            self._last_faults = stat.page_faults

    def is_running(self) -> bool:
        stat = procfs.parse_stat(self._stat.read(self.active))
        return stat is not None and stat.state == "R"

    def set_baseline(self) -> None:
        self.run_s, self._first_ticks = 0.0, self._ticks
        self.clear_window()

    def charge_system(self) -> float:
        """Find the system time in the window. Ticks are coarse, so their ratio is taken over the whole run."""
        user, system = self._ticks[0] - self._first_ticks[0], self._ticks[1] - self._first_ticks[1]
        due = self.run_s * system / (user + system) - self._charged_sys_s if system > 0 else 0.0
        self.system_s = min(max(due, 0.0), self.window_s)
        self._charged_sys_s += self.system_s
        return self.system_s

    def spans(self, spin_s: float) -> list[Span]:
        """The window's steps, each with the same shares of spin and system time."""
        spin, system = spin_s / self.window_s, self.system_s / self.window_s
        work = max(1 - spin - system, 0.0)
        return [Span(start, end, cpu, ran * work, ran * spin, ran * system) for start, end, cpu, ran in self.steps]

    def next_window(self) -> None:
        if self.active and not (self.steps and self.task.ended is None):
            self.rest()
        self.busy = self.active and self.window_s > NOISE_S
        if not self.busy:
            self._stat.close()
        self.clear_window()

    def rest(self) -> None:
        self.active = self.busy = False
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
        self._explained_sys_s = 0.0
        self.children = Seconds()  # those that it has waited for
        self._most_pages = 0
        self._stat = ProcFile(f"/proc/{pid}/stat")

    @property
    def explained(self) -> Seconds:
        return Seconds(self.explained_s, self._explained_sys_s)

    @property
    def unexplained(self) -> Seconds:
        return Seconds(self.clock_s - self.explained_s, self.stat.sys_ticks * TICK_S - self._explained_sys_s)

    def explain(self, seconds: Seconds) -> None:
        self.explained_s += seconds.cpu
        self._explained_sys_s += seconds.system

    def charge_system(self) -> None:
        self._explained_sys_s += sum(thread.charge_system() for thread in self.threads.values() if thread.steps)

    def read(self, since: float, now: float, depth: Depth) -> None:
        clock_s = self.read_clock()
        if clock_s is None or clock_s < self.clock_s:
            self.ended = True
        elif clock_s > self.clock_s or depth is Depth.THOROUGH or (depth is Depth.WINDOW and self.active):
            self.active |= clock_s > self.clock_s
            self.clock_s = clock_s
            self._read_threads(since, now, depth)

    def _read_threads(self, since: float, now: float, depth: Depth) -> None:
        ticking, others = depth is Depth.TICK, []
        for thread in self.threads.values():
            if thread.task.ended is None:
                if thread.busy if ticking else thread.active or depth is Depth.THOROUGH:
                    self.explained_s += thread.read(since, now, depth)
                else:
                    others.append(thread)
        if self.clock_s - self.explained_s >= (NOISE_S if ticking else _UNEXPLAINED_S):
            for thread in others:
                self.explained_s += thread.read(since, now, depth)
                if self.clock_s - self.explained_s < _UNEXPLAINED_S:
                    break

    def next_window(self) -> None:
        """Forget the threads that have ended, and stop reading those that have gone quiet."""
        if self.active or self.ended:
            self.active = any(thread.steps for thread in self.threads.values())
            for thread in self.threads.values():
                thread.next_window()
            self.threads = {tid: thread for tid, thread in self.threads.items() if thread.task.ended is None}

    def has_run(self) -> bool:
        return self.read_clock() != self.clock_s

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

    def take_children_time(self) -> Seconds:
        """The time of the children that it has waited for since the last call."""
        stat, before = self.stat, self.children
        self.children = Seconds((stat.child_user_ticks + stat.child_sys_ticks) * TICK_S, stat.child_sys_ticks * TICK_S)
        return self.children - before

    def set_baseline(self) -> None:
        self.read_stat()
        self.take_children_time()
        self.take_growth()
        self.clock_s = self.explained_s = self.read_clock() or 0.0
        self._explained_sys_s = self.stat.sys_ticks * TICK_S
        for thread in self.threads.values():
            thread.set_baseline()

    def read_clock(self) -> float | None:
        with contextlib.suppress(OSError):
            return time.clock_gettime(~self.pid << 3 | 2)  # what clock_getcpuclockid() returns
        self.read_stat()
        return None if self.ended else (self.stat.user_ticks + self.stat.sys_ticks) * TICK_S
