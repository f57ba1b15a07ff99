"""How busy each CPU is with everybody's work."""

from __future__ import annotations

import time
from collections.abc import Collection

from nbcpu.machine import procfs
from nbcpu.recording.window import Span, Window, clock


class Load:
    def __init__(self) -> None:
        self._times: dict[int, tuple[int, int]] = {}
        self._read_at = self._own_s = 0.0
        self.known = False  # gVisor reports zeros

    def read(self) -> dict[int, float]:
        """Busy seconds since the last call, without the sampler's own.

        They are taken as the time not idle: Linux counts idle time exactly, and the rest by sampling.
        """
        times, now, own_s = procfs.parse_cpu_times(procfs.read("/proc/stat")), clock(), time.process_time()
        elapsed = now - self._read_at - (own_s - self._own_s) / max(len(times), 1)
        busy = {
            cpu: elapsed - (idle - self._times[cpu][0]) * procfs.TICK_S
            for cpu, (idle, total) in times.items()
            if cpu in self._times and total
        }
        self._times, self._read_at, self._own_s = times, now, own_s
        self.known |= bool(busy)
        return busy


def spread_over_free_load(window: Window, user_s: float, sys_s: float, allowed: Collection[int]) -> list[Span]:
    """Spans for time on unknown CPUs: it goes where the load is that the window's threads do not explain."""
    unexplained = {cpu: window.busy_s[cpu] for cpu in allowed if cpu in window.busy_s}
    for span in (span for usage in window.usages for span in usage.spans):
        if span.cpu in unexplained:
            unexplained[span.cpu] -= span.work + span.spin + span.system
    weights = {cpu: seconds for cpu, seconds in unexplained.items() if seconds > 0} or dict.fromkeys(allowed, 1.0)
    total = sum(weights.values())
    return [
        Span(window.start, window.end, cpu, user_s * weight / total, 0.0, sys_s * weight / total)
        for cpu, weight in weights.items()
    ]
