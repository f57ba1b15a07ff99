"""Share each window's CPU time among the lines of the cell that were seen in it."""

from __future__ import annotations

import bisect
import itertools
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from nbcpu.model.profile import Line
from nbcpu.model.threads import is_pool
from nbcpu.recording.bins import Bins
from nbcpu.recording.code_objects import Frame
from nbcpu.recording.stack import Sighting
from nbcpu.recording.window import Window

_MOST_FRAMES = 200
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


_KINDS = _CALLERS, _WORKERS, _SPIN, _POOL_WORK = range(4)  # of CPU time; the last is the workers' without the system's


@dataclass
class _Account:
    wall: float = 0.0
    amounts: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])  # by kind, which add up to its CPU time
    pool_work: float = 0.0
    without_gil: int = 0
    samples: int = 0
    frames: Counter[Frame] = field(default_factory=Counter)


class LineLedger:
    def __init__(self, bins: Bins, started: float) -> None:
        self._bins, self._started = bins, started
        self._seen: list[tuple[float, Sighting]] = []
        self._last: Sighting | None = None
        self._accounts: dict[int, _Account] = defaultdict(_Account)
        self._unplaced = [0.0, 0.0, 0.0]  # of windows in which no line was seen; it goes to the next that is
        self._placed_until = started
        self.loader_wait_s = 0.0

    def see(self, at: float, sighting: Sighting) -> None:
        self._seen.append((at, sighting))

    def add(self, window: Window, last: bool) -> None:
        seen, self._seen = self._seen, []
        rates = self._rates_at([at for at, _ in seen], window)
        if not seen and last and self._last:
            seen, rates = [(window.end, self._last)], [[1.0], [1.0], [1.0], [0.0]]
        if seen:
            self._place(seen, rates, window.end)

    def _rates_at(self, times: list[float], window: Window) -> list[list[float]]:
        """How many cores each kind of time took at those very moments. Also notes the window's totals."""
        changes, totals = [[0.0] * (len(times) + 1) for _ in _KINDS], self._unplaced
        for usage in window.usages:
            worker = usage.task.tid is not None and is_pool(usage.task.owner)
            kind = _WORKERS if worker else _CALLERS
            for start, end, _, work, spin, system in usage.spans:
                totals[kind] += work + system
                totals[_SPIN] += spin
                first, after = bisect.bisect_left(times, start), bisect.bisect_right(times, end)
                if first < after:
                    for row, amount in ((kind, work + system), (_SPIN, spin), (_POOL_WORK, work * worker)):
                        rate = amount / max(end - start, 1e-9)
                        changes[row][first] += rate
                        changes[row][after] -= rate
        return [[max(rate, 0.0) for rate in itertools.accumulate(row[:-1])] for row in changes]

    def _place(self, seen: list[tuple[float, Sighting]], rates: list[list[float]], end: float) -> None:
        middles = [(first[0] + second[0]) / 2 for first, second in itertools.pairwise(seen)]
        edges = [self._placed_until, *(min(max(middle, self._placed_until), end) for middle in middles), end]
        widths = [later - earlier for earlier, later in itertools.pairwise(edges)]
        for kind, total in enumerate(self._unplaced):
            weights = [width * rate for width, rate in zip(widths, rates[kind], strict=True)]
            # Work too brief to have been caught in the act is spread by wall time.
            whole = sum(weights)
            scale = min(total / whole, 2.0) if whole else 0.0
            rest = (total - scale * whole) / max(sum(widths), 1e-12)
            for (_, sighting), weight, width in zip(seen, weights, widths, strict=True):
                self._accounts[sighting.line].amounts[kind] += weight * scale + width * rest
        for (_, sighting), start, width, pool_rate in zip(seen, edges, widths, rates[_POOL_WORK], strict=False):
            account = self._accounts[sighting.line]
            account.wall, account.samples = account.wall + width, account.samples + 1
            account.pool_work += width * pool_rate
            account.without_gil += sighting.without_gil
            if sighting.innermost and (sighting.innermost in account.frames or len(account.frames) < _MOST_FRAMES):
                account.frames[sighting.innermost] += 1
            self.loader_wait_s += width * sighting.awaits_loader
            since = start - self._started
            self._bins.label("line", since, since + width, sighting.line)
        self._unplaced, self._placed_until, self._last = [0.0, 0.0, 0.0], end, seen[-1][1]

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
