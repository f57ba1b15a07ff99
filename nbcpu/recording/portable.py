"""The psutil source, which is all that macOS and Windows have."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field

import psutil

from nbcpu.model.machine import Machine
from nbcpu.model.profile import Profile
from nbcpu.recording.load import place_on_cpus
from nbcpu.recording.processes import Identity, describe_processes
from nbcpu.recording.window import Span, Task, Usage, Window, clock, unlisted_task
from nbcpu.runtimes.foreign import runtime_files
from nbcpu.system.affinity import PER_THREAD, mask_of

_TICK_S = 0.016  # the coarsest, which is Windows's
_DISCOVERY_S = 0.5  # new processes are looked for only when a window ends
_CANNOT_KNOW = (
    "Only psutil is in use: spin, run-queue waits and the owners of native threads are unknown, "
    "and this workload's share of each core is an estimate."
)


@dataclass
class _Watched:
    process: psutil.Process
    threads: dict[int, tuple[Task, float, float]] = field(default_factory=dict)  # with user and system time
    own_s: float = -1.0
    user_s: float = 0.0  # with the children that it has waited for
    sys_s: float = 0.0


class PortableSource:
    name, ticks_each_interval, knows_waits = "psutil", True, False

    def __init__(self, root: int, hidden: Collection[int], machine: Machine, interval_s: float) -> None:
        self._root, self._hidden, self._machine, self._interval_s = root, set(hidden), machine, interval_s
        self._watched: dict[int, _Watched] = {}
        self._identities: dict[int, Identity] = {}
        self._arrivals: list[Task] = []
        self._spans: dict[Task, list[Span]] = {}
        self._reads = [clock()]
        self._busy: dict[int, float] = {}
        # What the processes' totals show beyond what their threads were seen to do.
        self._owed_user_s = self._owed_sys_s = 0.0
        self._ended_at = self._native_ran_at = -1.0

    def begin(self) -> float:
        self._discover()
        self._read_busy()
        self.tick()
        self._spans, self._reads = {}, [clock()]
        self._owed_user_s = self._owed_sys_s = 0.0
        self._native_ran_at = -1.0
        return self._reads[0]

    def has_news(self) -> bool:
        return bool(self._arrivals) or clock() - self._reads[0] > _DISCOVERY_S

    def must_close(self) -> bool:
        return False

    def tick(self, lightly: bool = False) -> None:
        since, now = self._reads[-1], clock()
        self._reads.append(now)
        for watched in list(self._watched.values()):
            try:
                self._read(watched, since, now)
            except psutil.Error:
                del self._watched[watched.process.pid]
                self._owe(-watched.user_s, -watched.sys_s)
                self._end([task for task, _, _ in watched.threads.values()], now)

    def close_window(self, thorough: bool = False) -> Window:
        self._discover()
        self.tick()
        reads = self._reads
        window = Window(reads[0], reads[-1], [], self._arrivals, self._read_busy())
        window.count_reads(reads, self._interval_s)
        window.live_threads = sum(len(watched.threads) for watched in self._watched.values())
        owed = self._owed_user_s + self._owed_sys_s
        if owed > 2 * _TICK_S * (len(self._spans) + 1) or (thorough and owed > _TICK_S):
            system = min(max(self._owed_sys_s, 0.0), owed)
            self._spans[unlisted_task(self._root)] = [Span(window.start, window.end, None, owed - system, 0.0, system)]
            self._owe(system - owed, -system)
        elif owed < -4 * _TICK_S and self._ended_at < window.start - 0.2:  # this system has no children's times
            self._owed_user_s = self._owed_sys_s = 0.0
        for task, spans in self._spans.items():
            task.mask = self._mask(task) or task.mask
            window.usages.append(Usage(task, spans))
        place_on_cpus(window, self._machine.allowed)
        self._arrivals, self._spans, self._reads = [], {}, reads[-1:]
        return window

    def end_of_cell(self) -> None:
        for pid, watched in self._watched.items():
            if pid not in self._hidden:
                self._identify(watched.process, with_libraries=True)

    def pools_busy(self) -> bool:
        return clock() - self._native_ran_at < 2 * _TICK_S

    def alive(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return any(watched.process.status() != psutil.STATUS_ZOMBIE for watched in self._watched.values())
        return True  # one has just ended; the next tick shows what is left

    def complete(self, profile: Profile) -> Profile:
        processes, pools = describe_processes(profile.machine.host, self._identities, profile.threads)
        threads = (dataclasses.replace(t, spin_s=None, tail_spin_s=None, page_faults=None) for t in profile.threads)
        return dataclasses.replace(
            profile,
            summary=dataclasses.replace(profile.summary, work_s=None, spin_s=None),
            threads=tuple(threads),
            lines=tuple(dataclasses.replace(line, spin_s=None, pool_work_s=None) for line in profile.lines),
            processes=processes,
            pools=pools,
            notices=(*profile.notices, _CANNOT_KNOW),
        )

    def close(self) -> None:
        self._watched.clear()

    def _discover(self) -> None:
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self._root)
            for process in [root, *root.children(recursive=True)]:
                if process.pid not in self._watched and (process is root or process.pid not in self._hidden):
                    self._watched[process.pid] = _Watched(process)
                    self._identify(process, with_libraries=False)

    def _identify(self, process: psutil.Process, with_libraries: bool) -> None:
        with contextlib.suppress(psutil.Error, AttributeError):  # macOS does not list mappings
            identity = self._identities.setdefault(process.pid, Identity(process.ppid(), process.name()))
            identity.command = process.cmdline()[:8] or identity.command
            identity.read_environment(process.environ())
            if with_libraries and process.pid != self._root:
                identity.runtimes = runtime_files(mapping.path for mapping in process.memory_maps())

    def _read(self, watched: _Watched, since: float, now: float) -> None:
        pid, times = watched.process.pid, watched.process.cpu_times()
        user_s, sys_s = times.user + times.children_user, times.system + times.children_system
        self._owe(user_s - watched.user_s, sys_s - watched.sys_s)
        watched.user_s, watched.sys_s = user_s, sys_s
        if watched.own_s == times.user + times.system:
            return
        # On macOS an id is a position in a list, and passes to another thread when one ends.
        most_s = times.user + times.system - watched.own_s + 2 * _TICK_S
        watched.own_s, threads = times.user + times.system, {}
        with contextlib.suppress(psutil.AccessDenied):  # macOS shows other processes' threads only to root
            threads = {thread.id: (thread.user_time, thread.system_time) for thread in watched.process.threads()}
        threads = threads or {pid: (times.user, times.system)}
        self._end([watched.threads.pop(tid)[0] for tid in watched.threads.keys() - threads.keys()], now)
        for tid, (user, system) in threads.items():
            task, user_before, system_before = watched.threads.get(tid) or (self._welcome(watched, tid, now), 0.0, 0.0)
            watched.threads[tid] = task, user, system
            span = Span(since, now, None, max(user - user_before, 0.0), 0.0, max(system - system_before, 0.0))
            if span.work + span.system > most_s:
                continue
            self._owe(-span.work, -span.system)
            if (span.work or span.system) and self._hidden.isdisjoint((pid, tid)):
                self._spans.setdefault(task, []).append(span)
                self._native_ran_at = now if task.owner == "unknown" else self._native_ran_at

    def _welcome(self, watched: _Watched, tid: int, now: float) -> Task:
        pid = watched.process.pid
        first = tid == pid if psutil.LINUX else not watched.threads
        name = self._identities[pid].name if pid in self._identities else ""
        task = Task(pid, tid, name, "main" if first else "unknown", started=now)
        task.mask = self._mask(task)
        if self._hidden.isdisjoint((pid, tid)):
            self._arrivals.append(task)
        return task

    def _mask(self, task: Task) -> tuple[int, ...] | None:
        return mask_of(task.tid if PER_THREAD else task.pid) if task.tid is not None else None

    def _end(self, tasks: list[Task], now: float) -> None:
        for task in tasks:
            task.ended = self._ended_at = now

    def _owe(self, user_s: float, sys_s: float) -> None:
        self._owed_user_s, self._owed_sys_s = self._owed_user_s + user_s, self._owed_sys_s + sys_s

    def _read_busy(self) -> dict[int, float]:
        now, before = clock(), self._busy
        idle = [
            sum(getattr(times, name, 0.0) for name in ("idle", "iowait", "steal")) for times in psutil.cpu_times(True)
        ]
        self._busy = {
            place.cpu: now - seconds for place, seconds in zip(self._machine.cpus, idle, strict=False) if seconds
        }
        return {cpu: busy - before[cpu] for cpu, busy in self._busy.items() if cpu in before}
