"""Account for the CPU time of threads and processes that have ended. Runs in the sampler.

A thread's counters end with it, but its process's clock still holds its last moments. Those of a process show in its
parent's account of its children. What is left over there is shared among those that ended in the window.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from nbcpu.recording.probes.counters import NOISE_S, Seconds, TrackedProcess, TrackedThread

_CHILD_TICK_S = 0.01  # the step in which a parent counts its children's time


class ExitedThreadAccounting:
    """`sampled_s` tells how much of a thread's time in the window perf saw. `tick_s` is the step of the counters."""

    def __init__(self, hidden: Collection[int], sampled_s: Callable[[TrackedThread], float], tick_s: float) -> None:
        self._hidden, self._sampled_s, self._tick_s = hidden, sampled_s, tick_s
        self._children = Seconds()  # their time as their parents report it, less what they were charged alive
        self._windows_since_exit = 0

    def settle(self, processes: Iterable[TrackedProcess], start: float, last: bool) -> Seconds:
        """Complete each thread's account of the window that began at `start`, and return what fits no thread."""
        unlisted, of_ended_processes = Seconds(), []
        for process in processes:
            ended = [
                each for each in process.threads.values() if each.ended is not None and each.tid not in self._hidden
            ]
            process.charge_system()
            self._children += process.take_children_time()
            if process.ended:
                of_ended_processes += ended
                self._children -= process.charged + process.children
            elif process.pid not in self._hidden:
                # Coarse counters of live threads lag behind their process's clock, and will catch up.
                ticks = 1 if last else 2 * (1 + sum(bool(thread.steps) for thread in process.threads.values()))
                shared, rest = self._share(process.uncharged, max(NOISE_S, ticks * self._tick_s), ended, start)
                process.charge(shared)
                unlisted += rest
        shared, rest = self._share(self._children, NOISE_S, of_ended_processes, start)
        self._children -= shared
        self._windows_since_exit = 0 if of_ended_processes else self._windows_since_exit + 1
        if self._windows_since_exit > 1 and self._children.cpu < -3 * _CHILD_TICK_S:  # no parent in the tree waited
            self._children = Seconds()
        return unlisted + rest

    def _share(self, due: Seconds, noise_s: float, ended: list[TrackedThread], start: float) -> tuple[Seconds, Seconds]:
        """Share out what is due, or more if perf saw more. Returns all that was shared, and what fitted no thread."""
        unread = [max(self._sampled_s(thread) - thread.window_s, 0.0) for thread in ended]
        total = max(due.cpu if due.cpu > noise_s else 0.0, sum(unread))
        if not total:
            return Seconds(), Seconds()
        system_share = min(max(due.system / total, 0.0), 1.0)
        # By what perf saw; failing that, a thread that has run before is the likelier to have gone on.
        weights = [seconds + min(thread.run_s, 0.01) + 1e-5 for thread, seconds in zip(ended, unread, strict=True)]
        rest, per_weight = total, total / sum(weights) if ended else 0.0
        for thread, weight in zip(ended, weights, strict=True):
            since = thread.steps[-1].end if thread.steps else max(start, thread.started - _CHILD_TICK_S)
            until = max(thread.ended or 0.0, since + 1e-6)
            seconds = min(weight * per_weight, until - since + _CHILD_TICK_S)
            thread.add_step(since, until, seconds)
            thread.system_s += seconds * system_share
            rest -= seconds
        return Seconds(total, total * system_share), Seconds(rest, rest * system_share)
