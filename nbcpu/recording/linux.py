"""The Linux source: exact counters from /proc, split by perf's samples where those are allowed."""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from nbcpu.machine import cgroup, procfs
from nbcpu.machine.affinity import mask_of
from nbcpu.model.machine import Machine
from nbcpu.model.profile import Profile
from nbcpu.model.threads import is_pool
from nbcpu.pools.owners import with_rpc_workers
from nbcpu.recording.census import Census
from nbcpu.recording.counters import ProcessCounters, ThreadCounters
from nbcpu.recording.estimated import Estimator, callers_time
from nbcpu.recording.load import Load, place_on_cpus
from nbcpu.recording.measured import Sampling
from nbcpu.recording.nvml import Gpus
from nbcpu.recording.perf import how_to_allow
from nbcpu.recording.tree import Tree
from nbcpu.recording.window import Span, Task, Usage, Window, clock, unlisted_task

_DISCOVERY_SHARE = 0.01  # of one CPU, on a machine where processes start all the time
_LIGHT_TICKS = 4  # while every CPU is busy, threads seldom move: all but one tick in four read only run times
_MOSTLY_MEASURED = 0.9


class LinuxSource:
    def __init__(self, root: int, hidden: Collection[int], machine: Machine, interval_s: float, use_perf: bool) -> None:
        self._machine, self._interval_s = machine, interval_s
        self._sampling: Sampling | None = None
        self._no_perf = "NBCPU_SOURCES turns perf off"
        if use_perf:
            try:
                self._sampling = Sampling(root, interval_s, len(machine.allowed))
            except OSError as error:
                self._no_perf = how_to_allow(error)
        self.name = "perf" if self._sampling else "procfs"
        self.ticks_each_interval = self._sampling is None
        self._tree = Tree(root, hidden, self._welcome)
        self.knows_waits = self._tree.has_schedstat
        self._census, self._estimator, self._load = Census(), Estimator(), Load()
        self._gpus: Gpus | None = None
        self._quota = cgroup.find_quota(Path(f"/proc/{root}"))
        self._arrivals: list[Task] = []
        self._reads: list[float] = []  # when the counters were read in this window
        self._next_discovery = self._measured_s = self._estimated_s = 0.0
        self._grown_pages = 0
        self._totals: dict[str, Any] = {}

    def begin(self) -> float:
        self._tree.something_was_born()
        self._tree.discover()
        self._tree.read(thorough=True)
        self._census.update(self._tree, clock(), thorough=True)
        self._watch_gpus()
        self._throttling, self._io = self._read_throttling(), self._read_io()
        self._load.read()
        self._tree.set_baseline()
        if self._sampling:
            self._sampling.collect()
        self._reads = [self._tree.read_at]
        return self._tree.read_at

    def tick(self, crowded: bool) -> None:
        if crowded and self.ticks_each_interval and len(self._reads) % _LIGHT_TICKS:
            self._tree.read_lightly()
            self._reads.append(self._tree.read_at)
            return
        if clock() >= self._next_discovery and self._tree.something_was_born():
            self._discover()
        if self.ticks_each_interval:
            self._tree.read()
            self._reads.append(self._tree.read_at)
            self._estimator.tick([pair for pair in self._tree.threads() if pair[1].active])

    @property
    def has_arrivals(self) -> bool:
        return bool(self._arrivals)

    def close_window(self, thorough: bool = False) -> Window:
        tree, start = self._tree, self._reads[0]
        if thorough or (clock() >= self._next_discovery and (tree.something_was_born() or not tree.sees_births)):
            self._discover()
        tree.read_window(thorough)
        end, reads = tree.read_at, [*self._reads, tree.read_at]
        window = Window(start, end, [], self._arrivals, self._load.read())
        if self._sampling and self._sampling.collect() and not self.ticks_each_interval:
            window.samples, window.gap_s = (end - start) / self._interval_s, min(self._interval_s, end - start)
        else:
            window.samples = min(len(reads) - 1, (end - start) / self._interval_s)
            window.gap_s = max(later - earlier for earlier, later in itertools.pairwise(reads))
        self._census.update(tree, end, thorough)
        self._watch_gpus()
        if self._gpus:
            window.gpu_shares = self._gpus.read(start, end, tree.processes.keys())
        self._add_usages(window)
        self._grown_pages += sum(process.take_growth() for process in tree.processes.values())
        window.live_threads = sum(len(process.threads) for process in tree.processes.values())
        if self._sampling:
            self._sampling.pace(window, len(self._machine.allowed))
            self.ticks_each_interval = self._sampling.is_resting
        self._arrivals, self._reads = [], [end]
        tree.next_window()
        return window

    def _add_usages(self, window: Window) -> None:
        sampling, gpu = self._sampling, self._gpus.our_share(window.gpu_shares) if self._gpus else 0.0
        systems, left_s, left_sys_s = self._tree.settle(sampling.sampled_s if sampling else lambda _: 0.0, window.start)
        callers: dict[int, float] = {}
        for process, thread in self._tree.threads():
            if run_s := sum(step[3] for step in thread.steps) if thread.steps else 0.0:
                if thread.task.ended is None:
                    thread.task.mask = mask_of(thread.tid) or thread.task.mask
                if sampling and sampling.covers(thread):
                    usage = sampling.usage(process, thread, systems[thread.tid], window.start, window.end, gpu)
                    self._measured_s += run_s
                else:
                    if process.pid not in callers:
                        callers[process.pid] = callers_time(process)
                    usage = self._estimator.usage(process, thread, systems[thread.tid], callers[process.pid])
                    self._estimated_s += run_s
                    if sampling and thread.task.ended is None and run_s > sampling.period_s:
                        sampling.attach(thread, make_room=True)
                usage.wait_s, usage.page_faults, usage.switches = thread.wait_s, thread.page_faults, thread.switches
                window.usages.append(usage)
            if thread.task.ended is not None:
                self._estimator.forget(thread)
                if sampling:
                    sampling.forget(process, thread)
        if left_s > 1e-6:
            rest = Span(window.start, window.end, None, left_s - left_sys_s, 0.0, left_sys_s)
            window.usages.append(Usage(unlisted_task(self._tree.root), [rest]))
        place_on_cpus(window, self._machine.allowed)

    def end_of_cell(self) -> None:
        self._census.close_waits(self._tree.read_at)
        if self._gpus:
            self._gpus.counting = False
        self._totals["grown_pages"] = self._grown_pages
        before, after, io = self._throttling, self._read_throttling(), self._read_io()
        if before and after:
            periods = max(after.periods - before.periods, 1)
            self._totals["throttled_s"] = after.throttled_s - before.throttled_s
            self._totals["throttled_share"] = (after.throttled_periods - before.throttled_periods) / periods
        if io and self._io:
            self._totals["io_bytes"] = sum((io - self._io)[name] for name in ("rchar", "wchar"))
            self._totals["io_calls"] = sum((io - self._io)[name] for name in ("syscr", "syscw"))

    def pools_busy(self) -> bool:
        return any(
            thread.active and is_pool(thread.task.owner) and thread.is_running() for _, thread in self._tree.threads()
        )

    def alive(self) -> bool:
        return any(process.stat.state != "Z" or process.stat.threads > 1 for process in self._tree.processes.values())

    def complete(self, profile: Profile) -> Profile:
        notices = self._census.notices()
        measured = self._sampling is not None and self._measured_s >= _MOSTLY_MEASURED * (
            self._measured_s + self._estimated_s
        )
        if self._sampling is None:
            notices.append(
                "Spin is estimated, for OpenMP and OpenBLAS pools only, and may be too low. "
                f"Measuring it needs perf: {self._no_perf}."
            )
        elif not measured:
            notices.append("Spin is partly estimated: some busy threads were too many, too brief or closed to perf.")
        if self._sampling and self._sampling.has_rested:
            notices.append(
                "Threads switched so often that sampling slows them, so their spin was sampled only at times."
            )
        if not self.knows_waits:
            notices.append("This system has no schedstat: run-queue waits are unknown, and times count in 10 ms ticks.")
        if not self._load.known:
            notices.append("This system does not report the load of each CPU, so other processes' use is unknown.")
        processes, pools = self._census.describe(profile.machine.host, profile.threads)
        summary = dataclasses.replace(profile.summary, spin_method="measured" if measured else "estimated")
        return dataclasses.replace(
            profile,
            summary=dataclasses.replace(summary, **self._totals),
            threads=with_rpc_workers(profile.threads),
            processes=processes,
            pools=pools,
            gpus=self._gpus.describe(profile.machine.host) if self._gpus else (),
            notices=(*profile.notices, *notices),
        )

    def close(self) -> None:
        self._tree.close()
        if self._sampling:
            self._sampling.close()

    def _welcome(self, process: ProcessCounters, thread: ThreadCounters) -> None:
        self._arrivals.append(thread.task)
        self._census.welcome(process, thread)
        if self._sampling:
            self._sampling.attach(thread)

    def _discover(self) -> None:
        before = time.thread_time()
        self._tree.discover()
        self._census.name_newcomers()
        self._next_discovery = clock() + min((time.thread_time() - before) / _DISCOVERY_SHARE, 0.25)

    def _watch_gpus(self) -> None:
        if self._gpus is None and self._census.uses_cuda:
            self._gpus = Gpus()

    def _read_throttling(self) -> cgroup.Throttling | None:
        return cgroup.read_throttling(self._quota) if self._quota else None

    def _read_io(self) -> Counter[str]:
        """A process's counts include the children that it has waited for."""
        counters = (procfs.parse_counters(procfs.read(f"/proc/{pid}/io")) for pid in self._tree.processes)
        return sum(map(Counter, counters), Counter())
