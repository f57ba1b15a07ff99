"""Share each window's CPU time among the lines of the cell that were seen in it."""

from __future__ import annotations

import bisect
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from nbcpu.model.profile import Line
from nbcpu.model.threads import is_pool
from nbcpu.recording.bins import Bins
from nbcpu.recording.code_objects import Frame
from nbcpu.recording.stack import Sighting
from nbcpu.recording.window import Usage, Window

_MOST_FRAMES = 200
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_UNSAMPLED_END_S = 0.01  # the samples of a long window are coarse, and may stop this short of its end
_LONG_GAP_S, _CLEAR_STEP = 0.02, 0.4  # between two looks; and between their loads, as a share of the greater
_KINDS = _CALLERS, _WORKERS, _SPIN, _POOL_WORK = range(4)  # of CPU time; the last is the workers' without the system's


class _Look(NamedTuple):
    at: float
    sighting: Sighting
    cores: tuple[float, ...]  # in use at that very moment, by kind
    counts: bool = True  # as a sample; not where it is carried into a later window


@dataclass
class _Account:
    wall: float = 0.0
    amounts: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])  # by kind, which add up to its CPU time
    pool_work: float = 0.0
    without_gil: int = 0
    samples: int = 0
    frames: Counter[Frame] = field(default_factory=Counter)

    def count(self, sighting: Sighting) -> None:
        self.samples += 1
        self.without_gil += sighting.without_gil
        if sighting.innermost and (sighting.innermost in self.frames or len(self.frames) < _MOST_FRAMES):
            self.frames[sighting.innermost] += 1


class LineLedger:
    def __init__(self, bins: Bins, started: float) -> None:
        self._bins, self._started = bins, started
        self._seen: list[tuple[float, Sighting]] = []
        self._last: _Look | None = None
        self._accounts: dict[int, _Account] = defaultdict(_Account)
        self._unplaced = [0.0, 0.0, 0.0]  # of windows in which no line was seen; it goes to the next that is
        self._placed_until = started
        self.loader_wait_s = 0.0

    def see(self, at: float, sighting: Sighting) -> None:
        self._seen.append((at, sighting))

    def add(self, window: Window, last: bool) -> None:
        seen, self._seen = self._seen, []
        latest = window.end - (_UNSAMPLED_END_S if window.length_s > 20 * _UNSAMPLED_END_S else 0.0)
        cores = self._cores_at([min(at, latest) for at, _ in seen], window)
        looks = [_Look(at, sighting, in_use) for (at, sighting), in_use in zip(seen, cores, strict=True)]
        if self._last and not looks and last:
            looks = [_Look(window.end, self._last.sighting, (1.0, 1.0, 1.0, 0.0))]
        elif self._last and looks and self._last.at > window.start - _LONG_GAP_S and self._is_new(looks[0]):
            looks.insert(0, self._last._replace(counts=False))
        if looks:
            self._place(looks, self._edges(looks, window))

    def _is_new(self, look: _Look) -> bool:
        return look.sighting.line not in self._accounts

    def _cores_at(self, times: list[float], window: Window) -> list[tuple[float, ...]]:
        """Also notes the window's totals."""
        changes = [[0.0] * (len(times) + 1) for _ in _KINDS]
        for usage in window.usages:
            worker = usage.task.tid is not None and is_pool(usage.task.owner)
            kind = _WORKERS if worker else _CALLERS
            work, spin, system = usage.amounts
            self._unplaced[kind] += work + system
            self._unplaced[_SPIN] += spin
            for first, after, work, spin, system in _rates_at(times, usage, window.length_s):
                for row, rate in ((kind, work + system), (_SPIN, spin), (_POOL_WORK, work * worker)):
                    changes[row][first] += rate
                    changes[row][after] -= rate
        rows = ([max(rate, 0.0) for rate in itertools.accumulate(row[:-1])] for row in changes)
        return list(zip(*rows, strict=True))

    def _edges(self, looks: list[_Look], window: Window) -> list[float]:
        """Where each look's stretch of time begins, and where the last one ends."""
        edges, met = [self._placed_until], {*self._accounts, looks[0].sighting.line}
        for earlier, later in itertools.pairwise(looks):
            # Only where a line first begins: between the lines of a loop, the load goes up and down many times.
            step = None if later.sighting.line in met else _step_in_load(earlier, later, window)
            met.add(later.sighting.line)
            edges.append(min(max((earlier.at + later.at) / 2 if step is None else step, edges[-1]), window.end))
        return [*edges, window.end]

    def _place(self, looks: list[_Look], edges: list[float]) -> None:
        widths = [later - earlier for earlier, later in itertools.pairwise(edges)]
        for kind, total in enumerate(self._unplaced):
            weights = [width * look.cores[kind] for width, look in zip(widths, looks, strict=True)]
            # Work too brief to have been caught in the act is spread by wall time.
            whole = sum(weights)
            scale = min(total / whole, 2.0) if whole else 0.0
            rest = (total - scale * whole) / max(sum(widths), 1e-12)
            for look, weight, width in zip(looks, weights, widths, strict=True):
                self._accounts[look.sighting.line].amounts[kind] += weight * scale + width * rest
        for (_, sighting, cores, counts), start, width in zip(looks, edges, widths, strict=False):
            account = self._accounts[sighting.line]
            account.wall += width
            account.pool_work += width * cores[_POOL_WORK]
            if counts:
                account.count(sighting)
            self.loader_wait_s += width * sighting.awaits_loader
            since = start - self._started
            self._bins.label("line", since, since + width, sighting.line)
        self._unplaced, self._placed_until, self._last = [0.0, 0.0, 0.0], edges[-1], looks[-1]

    def lines(self) -> tuple[Line, ...]:
        return tuple(
            Line(
                file=None,
                line=number,
                wall_s=account.wall,
                cpu_s=sum(account.amounts),
                spin_s=account.amounts[_SPIN],
                samples=account.samples,
                pool_work_s=account.pool_work,
                samples_without_gil=account.without_gil,
                frame=_busiest(account),
            )
            for number, account in sorted(self._accounts.items())
        )


def _rates_at(times: list[float], usage: Usage, length_s: float) -> Iterator[tuple[int, int, float, float, float]]:
    """Ranges of `times`, each with the cores of work, spin and system time that the thread used then."""
    if usage.spin_edges:
        (work, spin, system), first = usage.amounts, 0
        cores = (work + spin + system) / length_s
        scale = cores / max(work + system, 1e-12)
        for spins, run in itertools.groupby([bisect.bisect(usage.spin_edges, at) & 1 for at in times]):
            after = first + len(list(run))
            yield (first, after, 0.0, cores, 0.0) if spins else (first, after, work * scale, 0.0, system * scale)
            first = after
        return
    for start, end, _, work, spin, system in usage.spans:
        first, after = bisect.bisect_left(times, start), bisect.bisect_right(times, end)
        if first < after:
            span_s = max(end - start, 1e-9)
            yield first, after, work / span_s, spin / span_s, system / span_s


def _step_in_load(earlier: _Look, later: _Look, window: Window) -> float | None:
    """When the load changed from that of one look to that of the next, going by the CPU time between them."""
    start, end = max(earlier.at, window.start), later.at
    before, after = sum(earlier.cores[:_POOL_WORK]), sum(later.cores[:_POOL_WORK])
    if end - start < _LONG_GAP_S or abs(before - after) < _CLEAR_STEP * max(before, after, 1.0):
        return None
    busy_s = sum(
        span.busy * (min(span.end, end) - max(span.start, start)) / (span.end - span.start)
        for usage in window.usages
        for span in usage.spans
        if max(span.start, start) < min(span.end, end)
    )
    return min(max(start + (busy_s - after * (end - start)) / (before - after), start), end)


def _busiest(account: _Account) -> str | None:
    if account.frames.total() < account.samples / 4:
        return None
    frame = account.frames.most_common(1)[0][0]
    if frame.file.startswith(_OUR_FOLDER):
        return None
    folder, _, file = frame.file.replace("\\", "/").rpartition("/")
    if "ipykernel_" in folder or file.startswith(("<ipython-input", "<cell")):
        return f"{frame.function} (line {frame.line} of its cell)"
    return f"{frame.function} ({file}:{frame.line})"
