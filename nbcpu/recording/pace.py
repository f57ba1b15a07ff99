"""When the sampler wakes, and for what.

While every CPU is busy, each microsecond of the sampler's is the workload's, and stalls a whole team at its barrier.
So each kind of load has its own rhythm, and a budget that stretches the rhythm where reading is dear.
"""

from __future__ import annotations

import random
from typing import NamedTuple

from nbcpu.recording.window import Window, fills

_SHORTEST_WINDOW_S, _LONGEST_WINDOW_S = 0.1, 3.0
_LOOK_CAP_S, _LATE_LOOK_CAP_S = 0.1, 0.25  # on average, whatever they cost: a long run has looks enough
_FEW_THREADS = 100
_UNTROUBLED = 0.2  # of CPU time, in the system or in a run queue: less raises no finding
_FADE = 1 / 16  # a wake-up's weight in their mean cost


class Rhythm(NamedTuple):
    look_s: float  # between looks at the cell's line
    window_s: float = _SHORTEST_WINDOW_S
    growth: float = 0.0  # a window lasts at most this many times as long as the load has been steady
    full_ticks: int = 1  # one in this many reads more than run times: on busy CPUs, threads seldom move
    # Budgets, as shares of one CPU.
    looks: float = 0.03
    ticks: float = 0.1
    windows: float = 0.015


ASLEEP = Rhythm(0.04)
SPARE = Rhythm(0.01)
SPINNING = Rhythm(0.002)  # short bursts of work set off the spin, and only close looks catch their line
CROWDED = Rhythm(0.04, 0.5, 0.5, 4, ticks=0.03)
CROWDED_SPINNING = CROWDED._replace(look_s=0.01)
SMOOTH = Rhythm(0.04, 2.0, 3.0, 10, looks=0.0015, ticks=0.022)  # every CPU works: nothing to explain


def rhythm_for(window: Window, cpus: int) -> Rhythm:
    (busy_s, _, system_s, wait_s), spins = window.totals, window.mostly_spins
    if fills(window.cores, cpus):
        return CROWDED_SPINNING if spins else CROWDED if max(system_s, wait_s) > _UNTROUBLED * busy_s else SMOOTH
    if not spins and window.crowds(cpus):
        return CROWDED
    rhythm = SPINNING if spins else ASLEEP if window.cores < 0.05 else SPARE
    if window.live_threads < _FEW_THREADS:
        return rhythm
    # Beside a workload that is mostly asleep, the sampler must not be the one that shows in `top`.
    return rhythm._replace(looks=0.01, ticks=0.01, windows=0.01) if window.cores < 1 else rhythm._replace(ticks=0.03)


class Pace:
    """Told what was done and what it cost, it says when each thing is next due."""

    def __init__(self, started: float, interval_s: float, cpus: int, has_stack: bool) -> None:
        self._started, self._interval_s, self._cpus, self._has_stack = started, interval_s, cpus, has_stack
        self._late_cap_s = min(25 * interval_s, _LATE_LOOK_CAP_S)  # perf's rings are checked at the same wake-ups
        self.rhythm = SPARE
        self.look_at = self.tick_at = self.wake_at = started
        self.lightly = False  # how that tick reads
        self.peeks_at: list[float] = []  # light ticks before it, at which nothing else is due
        self._ticks = self._peeks = 0
        self.may_close_at = self.close_at = started + _SHORTEST_WINDOW_S
        self._steady_since = started
        self._wake_cost_s = self._window_cost_s = 0.0
        self._random = random.Random().random

    def closed(self, window: Window, cost_s: float) -> None:
        # A window that was cut short says little of the next, and new threads may be brief.
        changed = window.end < self.close_at or (bool(window.arrivals) and window.start > self._started)
        rhythm = rhythm_for(window, self._cpus)
        self.rhythm = rhythm = CROWDED if changed and rhythm == SMOOTH else rhythm
        if changed or not rhythm.growth:
            self._steady_since = window.end
        # The lesser of two, since one dear window is mostly a library that was met for the first time.
        affordable_s = min(cost_s, self._window_cost_s or cost_s / 4) / rhythm.windows
        self._window_cost_s = cost_s
        steady_s = min(rhythm.window_s, rhythm.growth * (window.end - self._steady_since))
        self.may_close_at = window.end + min(max(affordable_s, _SHORTEST_WINDOW_S), _LONGEST_WINDOW_S)
        self.close_at = max(self.may_close_at, window.end + steady_s)

    def woke(self, cost_s: float) -> None:
        """The cost includes the peeks that led up to it."""
        self._wake_cost_s += (cost_s - (1 + self._peeks) * self._wake_cost_s) * _FADE

    def plan(self, now: float, polling: bool) -> None:
        """`polling` is whether the counters must be read at each interval."""
        rhythm, age_s = self.rhythm, now - self._started
        cap_s = max(min(age_s / 10, self._late_cap_s), _LOOK_CAP_S)
        # Early looks are closer, for short cells; the jitter keeps them out of step with the cell's loop.
        look_s = min(max(rhythm.look_s, self._wake_cost_s / rhythm.looks), max(age_s / 3, 0.001), cap_s)
        if not self._has_stack:
            look_s = max(look_s, min(SPARE.look_s, age_s))  # it only watches for births
        if now >= self.look_at:
            self.look_at = now + look_s * (0.5 + self._random())
        self.peeks_at, latest = [], now + 1.5 * cap_s
        if not polling:
            self.tick_at, self.lightly = self.look_at, False
        elif now >= self.tick_at:
            self._plan_ticks(now, min(self.look_at, self.close_at, latest))
        self.wake_at, self._peeks = min(self.tick_at, latest), len(self.peeks_at)
        if self._has_stack and look_s < 0.9 * self._interval_s:  # rarer looks share the ticks' wake-ups
            self.wake_at = min(self.wake_at, self.look_at)

    def _plan_ticks(self, now: float, free_until: float) -> None:
        tick_s = max(self._interval_s, self._wake_cost_s / self.rhythm.ticks)
        self.tick_at = max(self.tick_at + tick_s, now + tick_s / 2)
        while True:
            self._ticks += 1
            self.lightly = self._ticks % self.rhythm.full_ticks > 0
            if not self.lightly or self.tick_at >= free_until:
                return
            self.peeks_at.append(self.tick_at)
            self.tick_at += tick_s
