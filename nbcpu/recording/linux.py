"""The Linux source: exact counters from /proc, split by perf's samples where those are allowed."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Collection

from nbcpu.model.machine import Machine
from nbcpu.model.profile import Profile
from nbcpu.model.threads import is_pool
from nbcpu.recording.census import Census
from nbcpu.recording.counters import Depth, ProcessCounters, ThreadCounters
from nbcpu.recording.estimated import Estimator, callers_time
from nbcpu.recording.load import Load, place_on_cpus
from nbcpu.recording.measured import Sampling
from nbcpu.recording.nvml import Gpus
from nbcpu.recording.perf import how_to_allow
from nbcpu.recording.settlement import Settlement
from nbcpu.recording.tree import Tree
from nbcpu.recording.whole_run import WholeRun
from nbcpu.recording.window import Span, Task, Usage, Window, clock, fills, unlisted_task
from nbcpu.runtimes.owners import with_rpc_workers
from nbcpu.system.affinity import mask_of

# Of one CPU, on a machine where processes start all the time. The lesser holds while ours fill the CPUs, none new.
_DISCOVERY_SHARE, _FRUITLESS_DISCOVERY_SHARE = 0.01, 0.001
_CHECK_S = 0.2  # the least time over which the clocks show whether the CPUs are still full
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
        self._settlement = Settlement(self._tree.hidden, self._sampling.sampled_s if self._sampling else lambda _: 0.0)
        self._census, self._estimator, self._load = Census(), Estimator(), Load()
        self._gpus: Gpus | None = None
        self._whole_run = WholeRun(self._tree)
        self._arrivals: list[Task] = []
        self._reads: list[float] = []  # when the counters were read in this window
        self._next_discovery = self._measured_s = self._estimated_s = 0.0
        self._in_cell, self._full = True, False
        self._checked: tuple[float, float | None] = 0.0, None  # when, and the CPU time by then

    def begin(self) -> float:
        self._tree.something_was_born()
        self._tree.discover()
        self._tree.read(Depth.THOROUGH)
        self._census.update(self._tree, clock(), thorough=True)
        self._watch_gpus()
        self._whole_run.read()
        self._load.read()
        self._tree.set_baseline()
        if self._sampling:
            self._sampling.collect()
        self._reads = [self._tree.read_at]
        return self._tree.read_at

    def tick(self, lightly: bool) -> None:
        if lightly and self.ticks_each_interval and self._tree.has_schedstat:
            self._tree.peek()
            self._reads.append(self._tree.read_at)
            return
        if clock() >= self._next_discovery and self._tree.something_was_born():
            self._discover()
        if self.ticks_each_interval:
            self._tree.read(Depth.TICK)
            self._reads.append(self._tree.read_at)
            self._estimator.tick([pair for pair in self._tree.threads() if pair[1].busy])

    def must_close(self) -> bool:
        return self._sampling is not None and self._sampling.rings.are_filling()

    def has_news(self) -> bool:
        now, (then, before_s) = clock(), self._checked
        if self._arrivals or not self._full or now < then + _CHECK_S:
            return bool(self._arrivals)
        self._checked = now, (cpu_s := self._tree.cpu_time())
        if cpu_s is None or before_s is None:
            return True
        return not fills((cpu_s - before_s) / (now - then), len(self._machine.allowed))

    def close_window(self, thorough: bool = False) -> Window:
        tree, start = self._tree, self._reads[0]
        if thorough or (clock() >= self._next_discovery and (tree.something_was_born() or not tree.sees_births)):
            self._discover()
        tree.read_window(thorough)
        end = tree.read_at
        window = Window(start, end, [], self._arrivals, self._load.read())
        period_s = self._sampling.collect() if self._sampling else None
        if period_s is None or self.ticks_each_interval:
            window.count_reads([*self._reads, end], self._interval_s)
        else:
            step_s = max(period_s, self._interval_s)
            window.samples, window.gap_s = window.length_s / step_s, min(step_s, window.length_s)
        self._census.update(tree, end, thorough)
        self._watch_gpus()
        if self._gpus:
            window.gpu_shares = self._gpus.read(start, end, tree.processes.keys())
        self._add_usages(window, thorough)
        self._forget_the_ended()
        if self._in_cell:
            self._whole_run.note_growth()
        window.live_threads = sum(len(process.threads) for process in tree.processes.values())
        if self._sampling and self._in_cell and not thorough:
            self._sampling.adapt(window)
            self.ticks_each_interval = bool(self._sampling.rings.resting)
        self._arrivals, self._reads, self._full = [], [end], fills(window.cores, len(self._machine.allowed))
        tree.next_window()
        self._checked = end, sum(process.clock_s for process in tree.processes.values())
        return window

    def _add_usages(self, window: Window, thorough: bool) -> None:
        sampling, gpu = self._sampling, self._gpus.our_share(window.gpu_shares) if self._gpus else 0.0
        unplaced = self._settlement.settle(self._tree.processes.values(), window.start)
        callers_s: dict[ProcessCounters, float] = {}
        for process, thread in self._tree.threads():
            if not thread.window_s:
                continue
            if thread.task.ended is None and (thread.busy or thorough):
                thread.task.mask = mask_of(thread.tid) or thread.task.mask
            if sampling and sampling.rings.covers(thread):
                usage = sampling.usage(process, thread, window, gpu)
                self._measured_s += thread.window_s
            else:
                if process not in callers_s:
                    callers_s[process] = callers_time(process)
                usage = self._estimator.usage(process, thread, callers_s[process])
                self._estimated_s += thread.window_s
                if sampling and thread.task.ended is None and thread.window_s > sampling.rings.fine_s:
                    sampling.rings.make_room()
                    sampling.rings.attach(thread)
            usage.wait_s, usage.page_faults, usage.switches = thread.wait_s, thread.page_faults, thread.switches
            window.usages.append(usage)
        if unplaced.cpu > 1e-6:
            rest = Span(window.start, window.end, None, unplaced.cpu - unplaced.system, 0.0, unplaced.system)
            window.usages.append(Usage(unlisted_task(self._tree.root), [rest]))
        place_on_cpus(window, self._machine.allowed)

    def _forget_the_ended(self) -> None:
        for process, thread in self._tree.threads():
            if thread.task.ended is not None:
                self._estimator.forget(thread)
                if self._sampling:
                    self._sampling.forget(process, thread)

    def end_of_cell(self) -> None:
        self._in_cell = False
        if self._sampling:
            self._sampling.rings.refine_for_tail()
        self._census.close_waits(self._tree.read_at)
        if self._gpus:
            self._gpus.counting = False
        self._whole_run.read()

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
        if self._sampling and self._sampling.rings.has_rested:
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
            summary=self._whole_run.complete(summary),
            threads=with_rpc_workers(profile.threads),
            processes=processes,
            pools=pools,
            gpus=self._gpus.describe(profile.machine.host) if self._gpus else (),
            notices=(*profile.notices, *notices),
        )

    def close(self) -> None:
        self._tree.close()
        if self._sampling:
            self._sampling.rings.close()

    def _welcome(self, process: ProcessCounters, thread: ThreadCounters) -> None:
        self._arrivals.append(thread.task)
        self._census.welcome(process, thread)
        if self._sampling:
            self._sampling.rings.attach(thread)

    def _discover(self) -> None:
        before = time.thread_time()
        self._tree.discover()
        self._census.name_newcomers()
        share = _FRUITLESS_DISCOVERY_SHARE if self._full and not self._arrivals else _DISCOVERY_SHARE
        self._next_discovery = clock() + min((time.thread_time() - before) / share, 0.25)

    def _watch_gpus(self) -> None:
        if self._gpus is None and self._census.uses_cuda:
            self._gpus = Gpus()
