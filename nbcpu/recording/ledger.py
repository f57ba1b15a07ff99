"""Add up windows into a profile. Totals are exact, and memory is bounded however long the run."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from nbcpu.model.cpus import Cpus
from nbcpu.model.machine import Machine
from nbcpu.model.profile import Core, Library, Profile, Summary
from nbcpu.model.threads import Thread, is_pool
from nbcpu.recording.tracks import LOAD_RESOLUTION_S, Tracks
from nbcpu.recording.window import Task, Usage, Window, unlisted_task

MOST_FINISHED_THREADS = 1024  # beyond these, the least busy are summed in one row


@dataclass
class _Account:
    work: float = 0.0
    spin: float = 0.0
    system: float = 0.0
    wait: float = 0.0
    gpu_wait: float = 0.0
    tail: float = 0.0
    tail_user: float = 0.0
    tail_user_spin: float = 0.0
    page_faults: int = 0
    switches: int = 0
    masks: dict[Cpus, float] = field(default_factory=lambda: defaultdict(float))
    libraries: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def cpu(self) -> float:
        return self.work + self.spin + self.system

    @property
    def tail_spin(self) -> float:
        """With its share of the system time, which a wait on sched_yield mostly is. That comes in lumps."""
        return self.tail * self.tail_user_spin / self.tail_user if self.tail_user else 0.0

    def absorb(self, other: _Account) -> None:
        for name, value in vars(other).items():
            if not isinstance(value, dict):
                setattr(self, name, getattr(self, name) + value)


class Ledger:
    def __init__(self, machine: Machine, root: int, started: float, interval_s: float) -> None:
        self.machine, self.started, self.interval_s = machine, started, interval_s
        self.tracks = Tracks(started, interval_s, len(machine.cpus))
        self._accounts: dict[Task, _Account] = defaultdict(_Account)
        self._unlisted = unlisted_task(root)
        self._folded = 0
        self._own: dict[int, float] = defaultdict(float)
        self._other: dict[int, float] = {}
        self._libraries: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._samples = self._gap_s = 0.0

    def add(self, window: Window, tail: bool = False) -> None:
        for task in window.arrivals:
            self._accounts[task] = _Account()
        own: dict[int, float] = defaultdict(float)
        usages = [(self._unlisted if usage.task.tid is None else usage.task, usage) for usage in window.usages]
        for task, usage in usages:
            self._add_usage(task, usage, own, tail)
        self.tracks.add(window, usages, own)
        if not tail:
            self._add_load(window, own)
            self._samples += window.samples
            self._gap_s = max(self._gap_s, window.gap_s)
        if window.arrivals and len(self._accounts) > 2 * MOST_FINISHED_THREADS:
            self._fold()

    def _add_usage(self, task: Task, usage: Usage, own: dict[int, float], tail: bool) -> None:
        account, (work, spin, system) = self._accounts[task], usage.amounts
        for span in usage.spans:
            if span.cpu is not None:
                own[span.cpu] += span.busy
        if tail:
            account.tail += work + spin + system
            account.tail_user += work + spin
            account.tail_user_spin += spin - usage.gpu_wait_s
            return
        account.work, account.spin, account.system = account.work + work, account.spin + spin, account.system + system
        account.wait += usage.wait_s
        account.gpu_wait += usage.gpu_wait_s
        account.page_faults += usage.page_faults
        account.switches += usage.switches
        if task.mask:
            account.masks[task.mask] += work + spin + system
        for name, seconds in usage.work_by_library.items():
            account.libraries[name] += seconds
            self._libraries[name][0] += seconds
        for name, seconds in usage.spin_by_library.items():
            self._libraries[name][1] += seconds

    def _add_load(self, window: Window, own: dict[int, float]) -> None:
        for cpu, busy_s in window.busy_s.items():
            self._other[cpu] = self._other.get(cpu, 0.0) + busy_s - own.get(cpu, 0.0)
        for cpu, seconds in own.items():
            self._own[cpu] += seconds

    def _fold(self) -> None:
        finished = [task for task in self._accounts if task.ended is not None]
        finished.sort(key=lambda task: -self._accounts[task].cpu)
        for task in finished[MOST_FINISHED_THREADS:]:
            self._accounts[self._unlisted].absorb(self._accounts.pop(task))
            self.tracks.drop(task)
            self._folded += 1

    def profile(self, wall_s: float, tail_s: float) -> Profile:
        self._fold()
        accounts, host = self._accounts, self.machine.host
        total = _Account()
        for account in accounts.values():
            total.absorb(account)
        summary = Summary(
            wall_s=wall_s,
            cpu_s=total.cpu,
            user_s=total.work + total.spin,
            sys_s=total.system,
            work_s=total.work,
            spin_s=total.spin,
            runqueue_wait_s=total.wait,
            tail_s=tail_s,
            tail_cpu_s=sum((account.tail for task, account in accounts.items() if is_pool(task.owner)), 0.0),
            samples=max(round(self._samples), 1),
            max_gap_s=self._gap_s,
            gpu_wait_s=total.gpu_wait or None,
        )
        cpus = sorted({place.cpu for place in self.machine.cpus} | self._own.keys())
        libraries = sorted(self._libraries.items(), key=lambda item: -sum(item[1]))
        folded = f"{self._folded} finished threads that did little are summed in one row."
        return Profile(
            summary=summary,
            machine=self.machine,
            cores=tuple(Core(host, cpu, self._own[cpu], self._other_s(cpu)) for cpu in cpus),
            threads=tuple(self._thread(task, account) for task, account in accounts.items()),
            libraries=tuple(Library(name, work, spin) for name, (work, spin) in libraries),
            notices=(folded,) if self._folded else (),
            interval_s=self.interval_s,
            timeline=self.tracks.timeline(accounts, cpus),
        )

    def _other_s(self, cpu: int) -> float | None:
        other = self._other.get(cpu)
        return None if other is None else other if other > LOAD_RESOLUTION_S else 0.0

    def _thread(self, task: Task, account: _Account) -> Thread:
        return Thread(
            host=self.machine.host,
            pid=task.pid,
            tid=task.tid,
            name=task.name,
            owner=task.owner,
            cpu_s=account.cpu,
            user_s=account.work + account.spin,
            sys_s=account.system,
            spin_s=account.spin,
            runqueue_wait_s=account.wait,
            affinity=max(account.masks, key=account.masks.__getitem__, default=task.mask),
            last_cpu=task.cpu,
            runtime=task.runtime,
            tail_cpu_s=account.tail,
            tail_spin_s=account.tail_spin,
            gpu_wait_s=account.gpu_wait or None,
            started_s=max(task.started - self.started, 0.0),
            ended_s=None if task.ended is None else task.ended - self.started,
            page_faults=account.page_faults,
            switches=account.switches,
            waits=dict(task.waits),
            libraries=dict(account.libraries),
        )
