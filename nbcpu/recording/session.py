"""One recording: when to look, and how the source, the lines and the ledger meet.

Each wake-up takes a CPU from the workload, and stalls a whole team at its barrier. So exact counters are read
once a window, and between windows the sampler wakes only as often as it can afford.
"""

from __future__ import annotations

import dataclasses
import random
import statistics
import time
from collections import Counter, deque
from collections.abc import Callable, Collection

from nbcpu.machine.syscalls import ask_for_prompt_wakeups
from nbcpu.model.machine import Machine
from nbcpu.model.profile import Profile
from nbcpu.recording.ledger import Ledger
from nbcpu.recording.lines import LineLedger
from nbcpu.recording.stack import Sighting, StackReader
from nbcpu.recording.window import Source, Window, clock

LONGEST_TAIL_S = 0.5
_WINDOW_S, _CROWDED_WINDOW_S, _LONGEST_WINDOW_S = 0.1, 0.5, 0.8  # perf's buffers hold a second
_LONGEST_QUIET_WINDOW_S = 3.0  # with under a third of a core in use, no buffer fills
_WINDOW_SHARE, _TICK_SHARE = 0.015, 0.03  # of one CPU, at most
_SPARE_TICK_SHARE, _FEW_THREADS = 0.1, 100  # with a CPU to spare and few threads, keeping the interval matters more
# Between looks at the cell's line: while all CPUs work or none does, while one is idle, and while most load is spin.
_LOOK_BUSY_S, _LOOK_IDLE_S, _LOOK_SPIN_S = 0.04, 0.01, 0.002


def open_source(name: str, root: int, hidden: Collection[int], machine: Machine, interval_s: float) -> Source:
    if name == "psutil":
        from nbcpu.recording.portable import PortableSource

        return PortableSource(root, hidden, machine, interval_s)
    from nbcpu.recording.linux import LinuxSource

    return LinuxSource(root, hidden, machine, interval_s, use_perf=name == "perf")


class Session:
    def __init__(
        self, source: Source, root: int, machine: Machine, interval_s: float, stack: StackReader | None = None
    ):
        ask_for_prompt_wakeups()
        self.source, self._stack, self._interval_s = source, stack, interval_s
        self.resting: Sighting | None = None  # where a suspended cell waits
        self._random = random.Random()
        self._look_s = _LOOK_IDLE_S
        self._tick_costs: deque[float] = deque([0.0] * 5, maxlen=9)
        self._window_costs: deque[float] = deque([0.0] * 2, maxlen=5)
        self._libraries: Counter[str] = Counter()
        self._one_core, self._crowded, self._quiet, self._live_threads = True, False, False, 0
        self._affordable_tick_s = self._affordable_window_s = 0.0
        self._tail_s = 0.0
        self._started = self._ended = source.begin()
        self._started_at = time.time() - (clock() - self._started)
        self._ledger = Ledger(machine, root, self._started, interval_s)
        self.lines = LineLedger(self._ledger.bins, self._started)
        self._next_tick = self._next_look = self._wake_at = self._started
        self._spent_s = time.thread_time()
        self._schedule(self._started)

    def time_to_wait(self) -> float:
        return max(self._wake_at - clock(), 0.0)

    def advance(self) -> None:
        """Do whatever is due."""
        now = clock()
        if now >= self._next_look:
            self._look(now)
        # Long windows save work in a steady, crowded run; new threads may be brief, and end such a window.
        steady = self._crowded and not self.source.has_arrivals
        window_s = min(_CROWDED_WINDOW_S, max((now - self._started) / 2, _WINDOW_S)) if steady else _WINDOW_S
        closes = now - self._ended >= max(window_s, self._affordable_window_s)
        if closes:
            self._add(self.source.close_window())
        elif now >= self._next_tick:
            self.source.tick(self._crowded)
        before, self._spent_s = self._spent_s, time.thread_time()
        (self._window_costs if closes else self._tick_costs).append(self._spent_s - before)
        if closes:
            longest_s = _LONGEST_QUIET_WINDOW_S if self._quiet else _LONGEST_WINDOW_S
            self._affordable_window_s = min(statistics.median(self._window_costs) / _WINDOW_SHARE, longest_s)
            self._affordable_tick_s = statistics.median(self._tick_costs) / _TICK_SHARE
        if self._live_threads >= _FEW_THREADS:  # then the dear ticks are the few at which many threads have woken
            self._affordable_tick_s = statistics.fmean(self._tick_costs) / (
                _TICK_SHARE / 2 if self._quiet else _TICK_SHARE
            )
        self._schedule(now)

    def end_cell(self) -> None:
        self._add(self.source.close_window(thorough=True), last=True)
        self.source.end_of_cell()

    def watch_tail(self, wait: Callable[[float], bool]) -> None:
        """Keep recording until the pools are quiet. `wait` sleeps that long, and returns True to give up."""
        step_s = 0.002
        while self.source.pools_busy() and (left := self._ended + LONGEST_TAIL_S - 0.002 - clock()) > 0:
            give_up = wait(min(step_s, left))
            window = self.source.close_window()
            self._ledger.add(window, tail=True)
            self._tail_s, step_s = min(window.end - self._ended, LONGEST_TAIL_S), min(2 * step_s, 0.01)
            if give_up:
                break

    def profile(self) -> Profile:
        source = self.source
        profile = self._ledger.profile(self._ended - self._started, self._tail_s)
        profile = dataclasses.replace(
            profile, lines=self.lines.lines(), sources=source.name, started_at=self._started_at
        )
        summary, threads = profile.summary, list(profile.threads)
        if not source.knows_waits:
            summary = dataclasses.replace(summary, runqueue_wait_s=None)
            threads = [dataclasses.replace(thread, runqueue_wait_s=None, switches=None) for thread in threads]
        expected, notices = summary.wall_s / self._interval_s, profile.notices
        if summary.wall_s > 0.5 and summary.samples < 0.75 * expected:
            notices += (
                f"Only {summary.samples} of {expected:.0f} intervals were observed, with gaps of up to "
                f"{summary.max_gap_s:.2f} s: the sampler had too much to read, or could not run. Totals are exact.",
            )
        return source.complete(dataclasses.replace(profile, summary=summary, threads=tuple(threads), notices=notices))

    def library_shares(self) -> dict[str, float]:
        """Whose code the cell's thread was estimated to run, where perf could not tell."""
        return {name: count / self._libraries.total() for name, count in self._libraries.items()}

    def close(self) -> None:
        self.source.close()
        if self._stack:
            self._stack.close()

    def _look(self, now: float) -> None:
        if sighting := (self._stack and self._stack.look()) or self.resting:
            self.lines.see(now, sighting)
        wants_library = self.source.name != "perf" and self._one_core and self._random.random() < 0.25
        if self._stack and wants_library and (library := self._stack.library()):
            self._libraries[library] += 1

    def _add(self, window: Window, last: bool = False) -> None:
        self._ledger.add(window)
        self.lines.add(window, last)
        self._ended, self._live_threads = window.end, window.live_threads
        spans = [span for usage in window.usages for span in usage.spans]
        length, spin = max(window.end - window.start, 1e-9), sum(span.spin for span in spans)
        busy = spin + sum(span.work + span.system for span in spans)
        full = self._crowded = busy / length > len(self._ledger.machine.allowed) - 0.5
        if spin > 0.4 * busy:
            self._look_s = _LOOK_IDLE_S if full else _LOOK_SPIN_S
        else:
            self._look_s = _LOOK_BUSY_S if full or busy < 0.05 * length else _LOOK_IDLE_S
        self._one_core, self._quiet = 0.05 < busy / length < 1.3, busy / length < 0.3

    def _schedule(self, now: float) -> None:
        affordable = self._affordable_tick_s
        # Early looks are closer, for short cells; the jitter keeps them out of step with the cell's loop.
        look_s = max(min(self._look_s, max((now - self._started) / 3, 0.001)), affordable)
        if now >= self._next_look:
            self._next_look = now + look_s * self._random.uniform(0.5, 1.5)
        if not self.source.ticks_each_interval:
            self._next_tick = self._next_look
        elif now >= self._next_tick:
            spare = not self._crowded and self._live_threads < _FEW_THREADS
            tick_s = max(self._interval_s, affordable * (_TICK_SHARE / _SPARE_TICK_SHARE if spare else 1))
            self._next_tick = max(self._next_tick + tick_s, now + tick_s / 2)
        self._wake_at = min(self._next_tick, now + _WINDOW_S)
        if self._stack and look_s < 0.9 * self._interval_s:  # rarer looks share the ticks' wake-ups
            self._wake_at = min(self._wake_at, self._next_look)
