"""Charge threads that have ended for their last moments, which only their process or its parent still counts."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from nbcpu.recording.counters import NOISE_S, ProcessCounters, Seconds, ThreadCounters
from nbcpu.system.linux.procfs import TICK_S

SampledTime = Callable[[ThreadCounters], float]


class Settlement:
    def __init__(self, hidden: Collection[int], sampled_s: SampledTime) -> None:
        self._hidden, self._sampled_s = hidden, sampled_s
        self._owed = Seconds()  # children's time as their parents report it, less what they were charged alive
        self._windows_since_exit = 0

    def settle(self, processes: Iterable[ProcessCounters], start: float) -> Seconds:
        """Complete each thread's account of the window that began at `start`, and return what fits no thread."""
        unplaced, orphans = Seconds(), []
        for process in processes:
            ended = [thread for thread in process.threads.values() if thread.task.ended is not None]
            process.charge_system()
            self._owed += process.take_children_time()
            if process.ended:
                orphans += ended
                self._owed -= process.explained + process.children
            elif process.pid not in self._hidden:
                paid, rest = self._pay(process.unexplained, ended, start)
                process.explain(paid)
                unplaced += rest
        paid, rest = self._pay(self._owed, orphans, start)
        self._owed -= paid
        self._windows_since_exit = 0 if orphans else self._windows_since_exit + 1
        if self._windows_since_exit > 1 and self._owed.cpu < -3 * TICK_S:  # nobody in the tree waited for them
            self._owed = Seconds()
        return unplaced + rest

    def _pay(self, due: Seconds, ended: list[ThreadCounters], start: float) -> tuple[Seconds, Seconds]:
        """Share out what is due, or more if samples prove more. Returns all that was paid, and what fitted none."""
        unread = [max(self._sampled_s(thread) - thread.window_s, 0.0) for thread in ended]
        total = max(due.cpu if due.cpu > NOISE_S else 0.0, sum(unread))
        if not total:
            return Seconds(), Seconds()
        system_share = min(max(due.system / total, 0.0), 1.0)
        weights = [seconds + min(thread.run_s, 0.01) + 1e-5 for thread, seconds in zip(ended, unread, strict=True)]
        rest, per_weight = total, total / sum(weights) if ended else 0.0
        for thread, weight in zip(ended, weights, strict=True):
            since = thread.steps[-1].end if thread.steps else max(start, thread.task.started - TICK_S)
            until = max(thread.task.ended or 0.0, since + 1e-6)
            seconds = min(weight * per_weight, until - since + TICK_S)
            thread.add_step(since, until, seconds)
            thread.system_s += seconds * system_share
            rest -= seconds
        return Seconds(total, total * system_share), Seconds(rest, rest * system_share)
