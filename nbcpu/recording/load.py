"""How busy each CPU is with everybody's work."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Collection

from nbcpu.recording.window import Span, Window, clock
from nbcpu.system.linux import procfs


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


def place_on_cpus(window: Window, allowed: Collection[int]) -> None:
    """Put time whose CPU is unknown where the most load is still unexplained, within its thread's mask."""
    unplaced = [usage for usage in window.usages if any(span.cpu is None for span in usage.spans)]
    left: dict[int | None, float] = defaultdict(float, window.busy_s.items())
    for span in (span for usage in window.usages for span in usage.spans) if unplaced else ():
        left[span.cpu] -= span.busy
    for usage in unplaced:
        spans, usage.spans = usage.spans, [span for span in usage.spans if span.cpu is not None]
        for span in (span for span in spans if span.cpu is None):
            seconds = span.busy
            # The sum of many brief threads may need several CPUs.
            pieces = 4 * math.ceil(seconds / max(span.end - span.start, 0.01)) if usage.task.tid is None else 1
            for _ in range(pieces):
                cpu = max(usage.task.mask or allowed, key=left.__getitem__)
                left[cpu] -= seconds / pieces
                usage.spans.append(Span(*span[:2], cpu, span.work / pieces, span.spin / pieces, span.system / pieces))
