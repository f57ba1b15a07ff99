"""Add up windows into a profile. Totals are exact, and memory is bounded however long the run."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from nbcpu.model.cpus import Cpus
from nbcpu.model.machine import Machine
from nbcpu.model.profile import Core, Library, Profile, Summary
from nbcpu.model.threads import Thread, is_pool
from nbcpu.model.timeline import CoreTrack, GpuTrack, ThreadTrack, Timeline
from nbcpu.recording.bins import Bins
from nbcpu.recording.window import Task, Usage, Window, unlisted_task

MOST_FINISHED_THREADS = 1024  # beyond these, the least busy are summed in one row
_LOAD_RESOLUTION_S = 0.015  # the machine's load is counted in ticks of 10 ms


@dataclass
class _Account:
    work: float = 0.0
    spin: float = 0.0
    system: float = 0.0
    wait: float = 0.0
    gpu_wait: float = 0.0
    tail: float = 0.0
    tail_spin: float = 0.0
    page_faults: int = 0
    switches: int = 0
    masks: dict[Cpus, float] = field(default_factory=lambda: defaultdict(float))
    libraries: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def cpu(self) -> float:
        return self.work + self.spin + self.system

    def absorb(self, other: _Account) -> None:
        for name, value in vars(other).items():
            if not isinstance(value, dict):
                setattr(self, name, getattr(self, name) + value)


class Ledger:
    def __init__(self, machine: Machine, root: int, started: float, interval_s: float) -> None:
        self.machine, self.started, self.interval_s = machine, started, interval_s
        self.bins = Bins(interval_s)
        self._accounts: dict[Task, _Account] = defaultdict(_Account)
        self._unlisted = unlisted_task(root)
        self._folded = 0
        self._own: dict[int, float] = defaultdict(float)
        self._other: dict[int, float] = {}
        self._undrawn: dict[int, float] = defaultdict(float)  # others' load, less what the timeline shows of it
        self._libraries: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._gpus: set[int] = set()
        self._samples = self._gap_s = self._until = 0.0

    def add(self, window: Window, tail: bool = False) -> None:
        start, end = window.start - self.started, window.end - self.started
        self._until = end
        self.bins.make_room(end)
        for task in window.arrivals:
            self._accounts[task] = _Account()
        own: dict[int, float] = defaultdict(float)
        totals: dict[tuple[float, float], list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
        for usage in window.usages:
            self._add_usage(usage, own, totals, tail)
        self._draw_totals(totals, start, end)
        self._add_load(window, own, tail)
        for index, share in window.gpu_shares.items():
            self._gpus.add(index)
            self.bins.add(("gpu", index), start, end, share * (end - start))
        if not tail:
            self._samples += window.samples
            self._gap_s = max(self._gap_s, window.gap_s)
        if window.arrivals and len(self._accounts) > 2 * MOST_FINISHED_THREADS:
            self._fold()

    def _add_usage(
        self, usage: Usage, own: dict[int, float], totals: dict[tuple[float, float], list[float]], tail: bool
    ) -> None:
        task = self._unlisted if usage.task.tid is None else usage.task
        account, add = self._accounts[task], self.bins.add
        work = spin = system = 0.0
        for span in usage.spans:
            start, end, busy = span.start - self.started, span.end - self.started, span.work + span.spin + span.system
            start = max(min(start, end - busy / 1.1), 0.0)  # a thread found late brings the time since its birth
            work, spin, system = work + span.work, spin + span.spin, system + span.system
            add(("busy", task), start, end, busy)
            add(("spin", task), start, end, span.spin)
            if span.cpu is not None:
                add(("own", span.cpu), start, end, busy)
                own[span.cpu] += busy
            total = totals[start, end]
            total[:] = total[0] + span.work, total[1] + span.spin, total[2] + span.system
        if tail:
            account.tail += work + spin + system
            # A wait on sched_yield is mostly system time.
            account.tail_spin += (spin - usage.gpu_wait_s) * (1 + system / max(work + spin, 1e-9))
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

    def _draw_totals(self, totals: dict[tuple[float, float], list[float]], start: float, end: float) -> None:
        # The peak is taken at the interval asked for, before any merging.
        steps = min(max(round((end - start) / self.interval_s), 1), 1000)
        fine = Bins(max(end - start, 1e-9) / steps)
        for (first, last), amounts in totals.items():
            for name, amount in zip(("work", "spin", "system"), amounts, strict=True):
                self.bins.add(name, first, last, amount)
            fine.add("all", first - start, last - start, sum(amounts))
        if end - start >= self.interval_s / 2:
            for index, seconds in enumerate(fine.series("all").dense(steps)):
                cores = min(seconds / fine.step_s, len(self.machine.cpus))
                self.bins.put("peak", start + index * fine.step_s, start + (index + 1) * fine.step_s, cores, max)

    def _add_load(self, window: Window, own: dict[int, float], tail: bool) -> None:
        for cpu, busy in window.busy_s.items():
            other = busy - own.get(cpu, 0.0)
            # Rounding cancels out over windows, so draw only what has built up beyond it.
            self._undrawn[cpu] = max(self._undrawn[cpu] + other, -2 * _LOAD_RESOLUTION_S)
            if self._undrawn[cpu] > _LOAD_RESOLUTION_S:
                drawn = min(self._undrawn[cpu], max(window.end - window.start - own.get(cpu, 0.0), 0.0))
                self.bins.add(("other", cpu), window.start - self.started, window.end - self.started, drawn)
                self._undrawn[cpu] -= drawn
            if not tail:
                self._other[cpu] = self._other.get(cpu, 0.0) + other
        if not tail:
            for cpu, seconds in own.items():
                self._own[cpu] += seconds

    def _fold(self) -> None:
        finished = [task for task in self._accounts if task.ended is not None]
        finished.sort(key=lambda task: -self._accounts[task].cpu)
        for task in finished[MOST_FINISHED_THREADS:]:
            self._accounts[self._unlisted].absorb(self._accounts.pop(task))
            self.bins.drop(("busy", task))
            self.bins.drop(("spin", task))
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
            timeline=self._timeline(cpus),
        )

    def _other_s(self, cpu: int) -> float | None:
        other = self._other.get(cpu)
        return None if other is None else other if other > _LOAD_RESOLUTION_S else 0.0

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

    def _timeline(self, cpus: list[int]) -> Timeline:
        series = self.bins.series
        return Timeline(
            step_s=self.bins.step_s,
            length=self.bins.length(self._until),
            work=series("work"),
            spin=series("spin"),
            system=series("system"),
            peak=series("peak"),
            line=series("line"),
            cores=tuple(
                CoreTrack(cpu, series(("own", cpu)), series(("other", cpu)) if cpu in self._other else None)
                for cpu in cpus
            ),
            threads=tuple(
                ThreadTrack(index, series(("busy", task)), series(("spin", task)))
                for index, task in enumerate(self._accounts)
                if series(("busy", task)).values
            ),
            gpus=tuple(GpuTrack(index, series(("gpu", index))) for index in sorted(self._gpus)),
        )
