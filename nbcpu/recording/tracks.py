"""Draw windows into the rows of the timeline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from nbcpu.model.timeline import CoreTrack, GpuTrack, ThreadTrack, Timeline
from nbcpu.recording.bins import Bins
from nbcpu.recording.window import Task, Usage, Window

LOAD_RESOLUTION_S = 0.015  # the machine's load is counted in ticks of 10 ms


class Tracks:
    def __init__(self, started: float, interval_s: float, cpus: int) -> None:
        self.bins = Bins(interval_s)
        self._started, self._cpus = started, cpus
        self._unmerged = Bins(interval_s)  # the latest total, for peaks at the interval that was asked for
        self._undrawn: dict[int, float] = defaultdict(float)  # others' load, less what the timeline shows of it
        self._gpus: set[int] = set()
        self._until = 0.0

    def add(self, window: Window, usages: list[tuple[Task, Usage]], own: Mapping[int, float]) -> None:
        """`own` is the workload's time on each CPU."""
        start, self._until = window.start - self._started, window.end - self._started
        self.bins.make_room(self._until)
        self._add_spans(usages)
        self._add_spin_by_edges(start, window.length_s, [pair for pair in usages if pair[1].spin_edges])
        self._raise_peaks()
        for cpu, busy_s in window.busy_s.items():
            self._add_others(cpu, start, busy_s - own.get(cpu, 0.0), window.length_s - own.get(cpu, 0.0))
        for index, share in window.gpu_shares.items():
            self._gpus.add(index)
            self.bins.add(("gpu", index), start, self._until, share * window.length_s)

    def drop(self, task: Task) -> None:
        self.bins.drop(("busy", task))
        self.bins.drop(("spin", task))

    def timeline(self, tasks: Iterable[Task], cpus: Iterable[int]) -> Timeline:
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
                CoreTrack(cpu, series(("own", cpu)), series(("other", cpu)) if cpu in self._undrawn else None)
                for cpu in cpus
            ),
            threads=tuple(
                ThreadTrack(index, series(("busy", task)), series(("spin", task)))
                for index, task in enumerate(tasks)
                if series(("busy", task)).values
            ),
            gpus=tuple(GpuTrack(index, series(("gpu", index))) for index in sorted(self._gpus)),
        )

    def _add_spans(self, usages: list[tuple[Task, Usage]]) -> None:
        # Polled and sleeping threads share their spans' times, so these are summed before they are drawn.
        cores: dict[tuple[float, float, int | None], float] = defaultdict(float)
        totals: dict[tuple[float, float], tuple[float, float, float]] = {}
        add, started = self.bins.add, self._started
        for task, usage in usages:
            busy_row, spin_row = ("busy", task), ("spin", task)
            for start, end, cpu, work, spin, system in usage.spans:
                busy, end = work + spin + system, end - started
                start = max(min(start - started, end - busy / 1.1), 0.0)  # one found late brings all since its birth
                add(busy_row, start, end, busy)
                cores[start, end, cpu] += busy
                if usage.spin_edges:
                    continue
                if spin:
                    add(spin_row, start, end, spin)
                before = totals.get((start, end), (0.0, 0.0, 0.0))
                totals[start, end] = before[0] + work, before[1] + spin, before[2] + system
        for (start, end, cpu), busy in cores.items():
            if cpu is not None:
                add(("own", cpu), start, end, busy)
        for (start, end), amounts in totals.items():
            for name, amount in zip(("work", "spin", "system"), amounts, strict=True):
                if amount:
                    add(name, start, end, amount)
            self._unmerged.add("all", start, end, sum(amounts))

    def _add_spin_by_edges(self, start: float, length_s: float, usages: list[tuple[Task, Usage]]) -> None:
        """Work and system time share what the spin leaves of each bin."""
        if not usages:
            return
        bins, end, rows = self.bins, self._until, []
        for task, usage in usages:
            edges = [edge - self._started for edge in usage.spin_edges]
            rows.append(bins.cover(start, end, edges, sum(usage.amounts) / length_s))
            bins.add_each(("spin", task), start, end, rows[-1])
        work, spin, system = map(sum, zip(*(usage.amounts for _, usage in usages), strict=True))
        busy_row = bins.cover(start, end, (start, end), (work + spin + system) / length_s)
        spin_row = list(map(sum, zip(*rows, strict=True)))
        rest_row = [max(busy - spun, 0.0) for busy, spun in zip(busy_row, spin_row, strict=True)]
        bins.add_each("spin", start, end, spin_row)
        for name, amount in (("work", work), ("system", system)):
            if amount:
                share = amount / (work + system)
                bins.add_each(name, start, end, [rest * share for rest in rest_row])
        self._unmerged.add("all", start, end, work + spin + system)

    def _raise_peaks(self) -> None:
        step_s, most = self._unmerged.step_s, self._cpus
        done = self._unmerged.take_before("all", self._until)
        cores = [seconds / step_s if seconds < most * step_s else most for seconds in done.values]
        self.bins.raise_to("peak", done.start, step_s, cores)

    def _add_others(self, cpu: int, start: float, others_s: float, free_s: float) -> None:
        # Rounding cancels out over windows, so draw only what has built up beyond it.
        self._undrawn[cpu] = max(self._undrawn[cpu] + others_s, -2 * LOAD_RESOLUTION_S)
        if self._undrawn[cpu] > LOAD_RESOLUTION_S:
            drawn = min(self._undrawn[cpu], max(free_s, 0.0))
            self.bins.add(("other", cpu), start, self._until, drawn)
            self._undrawn[cpu] -= drawn
