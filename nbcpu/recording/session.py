"""One recording, in which the source, the lines and the ledger meet."""

from __future__ import annotations

import dataclasses
import random
import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import TypeVar

from nbcpu.model.machine import Machine
from nbcpu.model.profile import Profile
from nbcpu.recording.ledger import Ledger
from nbcpu.recording.lines import LineLedger
from nbcpu.recording.pace import Pace
from nbcpu.recording.stack import Sighting, StackReader
from nbcpu.recording.window import Source, Window, clock
from nbcpu.system.linux.syscalls import ask_for_prompt_wakeups

LONGEST_TAIL_S = 0.5

News = TypeVar("News")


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
        self._libraries: Counter[str] = Counter()
        self._wants_library = source.name != "perf"
        self._tail_s = 0.0
        self._started = self._ended = source.begin()
        self._started_at = time.time() - (clock() - self._started)
        self._ledger = Ledger(machine, root, self._started, interval_s)
        self.lines = LineLedger(self._ledger.tracks.bins, self._started)
        self._pace = Pace(self._started, interval_s, len(machine.allowed), stack is not None)
        self._pace.plan(self._started, source.ticks_each_interval)
        self._spent_s = time.thread_time()

    def wait(self, receive: Callable[[float], News | None]) -> News | None:
        """Until it is time to advance. `receive` sleeps that long, unless it has something to return.

        The workload cools the caches between wake-ups, so a peek costs as much as the code that it passes through.
        """
        peeks_at = self._pace.peeks_at
        while peeks_at:
            if (left_s := peeks_at[0] - clock()) > 0:
                if (news := receive(left_s)) is not None:
                    return news
                self.source.tick(lightly=True)
            del peeks_at[0]
        return receive(max(self._pace.wake_at - clock(), 0.0))

    def advance(self) -> None:
        """Do whatever is due."""
        now, pace, source = clock(), self._pace, self.source
        closes = now >= pace.close_at or (now >= pace.may_close_at and source.has_news()) or source.must_close()
        # Where looks are rare, the end of a window needs one, or the last line that was seen would get too much.
        if now >= pace.look_at or (closes and pace.rhythm.growth):
            self._look(now)
        window = None
        if closes:
            self._add(window := source.close_window())
        elif now >= pace.tick_at:
            source.tick(pace.lightly)
        before_s, self._spent_s = self._spent_s, time.thread_time()
        if window:
            pace.closed(window, self._spent_s - before_s)
        else:
            pace.woke(self._spent_s - before_s)
        pace.plan(now, source.ticks_each_interval)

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
        if self._wants_library and self._stack and self._random.random() < 0.25 and (library := self._stack.library()):
            self._libraries[library] += 1

    def _add(self, window: Window, last: bool = False) -> None:
        self._ledger.add(window)
        self.lines.add(window, last)
        self._ended = window.end
        # Only the diagnosis of a single busy core needs it.
        self._wants_library = self.source.name != "perf" and 0.05 < window.cores < 1.3
