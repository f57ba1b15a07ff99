"""Which threads perf samples, and how often. Each sample interrupts its thread, and takes time to read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from nbcpu.recording.counters import ThreadCounters
from nbcpu.recording.perf import SAMPLES_IN_RING, Hits, Ring, most_rings
from nbcpu.recording.window import Window, clock

_FINE_S, _COARSE_S = 0.002, 0.01
_OFF_BEAT = 0.973  # keeps a coarse period out of step with the scheduler's tick and with timed loops
_MOST_SAMPLES_A_SECOND = 8000  # over all CPUs
_LARGE_TEAM = 32  # where more steady threads than this leave the sampler no CPU, they share this many's samples
_MOST_THINNING = 4
# The share of a window in which a thread must run to count as steady, and to go on counting.
_STEADY, _STILL_STEADY = 0.85, 0.6
_STEADY_IN_A_CROWD = 0.4  # there each sample is dear
# A sampled thread restarts a timer at each switch, which took 16 µs in a virtual machine. These cost 1% of a CPU.
_AFFORDABLE_SWITCHES, _LONGEST_REST_S = 600, 5.0


class Rings:
    """Raises OSError where perf is denied."""

    def __init__(self, root: int, interval_s: float, cpus: int) -> None:
        self._cpus = cpus
        self.fine_s = min(max(_FINE_S, cpus / _MOST_SAMPLES_A_SECOND), _COARSE_S, interval_s)
        self._coarse_s = max(min(_COARSE_S, interval_s) * _OFF_BEAT, self.fine_s)
        self._check_at = 0.0
        self._most = most_rings()
        self._rings: dict[ThreadCounters, Ring] = {}
        self.resting: set[ThreadCounters] = set()
        self._rest_until = 0.0
        self.has_rested = False
        self._trial = Ring(root, 1000.0)  # also keeps the kernel's hooks on, which takes milliseconds to do

    def covers(self, thread: ThreadCounters) -> bool:
        return thread in self._rings or thread in self.resting

    def attach(self, thread: ThreadCounters) -> None:
        if len(self._rings) < self._most:
            self._open(thread, self.fine_s)

    def make_room(self) -> None:
        if len(self._rings) >= self._most and (idle := next((t for t in reversed(self._rings) if not t.busy), None)):
            self.forget(idle)

    def are_filling(self) -> bool:
        """Cheap to ask often: it looks only as often as it must, to say so before a ring overflows."""
        if (now := clock()) < self._check_at:
            return False
        self._check_at = now + self.fine_s * SAMPLES_IN_RING / 10
        return any(ring.waiting > SAMPLES_IN_RING / 2 for ring in self._rings.values())

    def drain(self) -> dict[ThreadCounters, Hits]:
        return {thread: ring.drain() for thread, ring in self._rings.items() if thread.active or thread.task.ended}

    def set_periods(self, window: Window) -> None:
        """A thread that works without a break has no edges to place in time: one sample an interval tells all."""
        steady, crowded = set(), window.crowds(self._cpus)
        for thread, ring in () if window.mostly_spins else self._rings.items():
            least = _STEADY_IN_A_CROWD if crowded else _STEADY if ring.period_s == self.fine_s else _STILL_STEADY
            if thread.window_s > least * window.length_s:
                steady.add(thread)
        thinning = 1
        while crowded and len(steady) > thinning * _LARGE_TEAM and thinning < _MOST_THINNING:
            thinning *= 2
        for thread, ring in list(self._rings.items()):
            period_s = self._coarse_s * thinning if thread in steady else self.fine_s
            if period_s != ring.period_s:
                self._open(thread, period_s)

    def refine_for_tail(self) -> None:
        """A tail may last one coarse period. A large team has samples enough, and would take too long to change."""
        coarse = [thread for thread, ring in self._rings.items() if ring.period_s > self.fine_s]
        for thread in coarse if len(coarse) <= _LARGE_TEAM / 2 else ():
            self._open(thread, self.fine_s)

    def rest_the_restless(self, window: Window, are_known: Callable[[list[ThreadCounters]], bool]) -> None:
        """Sample threads that switch very often only now and then, once enough of them is known."""
        if self.resting:
            if window.end >= self._rest_until:
                while self.resting:
                    self.attach(self.resting.pop())
            return
        restless = [thread for thread in self._rings if thread.switches > 100 * window.length_s]
        affordable = _AFFORDABLE_SWITCHES * max(min(len(restless), self._cpus), 1)
        earned_s = sum(thread.switches for thread in restless) / affordable
        if earned_s > 2 * window.length_s >= 0.1 and are_known(restless):
            self._rest_until, self.has_rested = window.end + min(earned_s, _LONGEST_REST_S), True
            for thread in restless:
                self.forget(thread)
                self.resting.add(thread)

    def forget(self, thread: ThreadCounters) -> None:
        self.resting.discard(thread)
        if ring := self._rings.pop(thread, None):
            ring.close()

    def close(self) -> None:
        for ring in (self._trial, *self._rings.values()):
            ring.close()
        self._rings.clear()

    def _open(self, thread: ThreadCounters, period_s: float) -> None:
        with contextlib.suppress(OSError):  # it has ended, is another user's, or the locked memory is used up
            ring = Ring(thread.tid, period_s)
            self.forget(thread)
            self._rings[thread] = ring
