"""How busy each CPU is with the work of every process on the machine. Runs in the sampler."""

from __future__ import annotations

import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Collection, Mapping

from nbcpu.recording.events import UNLISTED, Span, Usage, clock
from nbcpu.system import System


class LoadProbe:
    def __init__(self, system: System) -> None:
        self._system = system
        self._idle: dict[int, float] = {}
        self._read_at = self._own_s = 0.0

    def read(self) -> dict[int, float]:
        """Busy seconds since the last call, without the sampler's own.

        They are taken as the time not idle: Linux counts idle time exactly, and the rest by sampling.
        """
        idle, now, own_s = self._system.idle_times(), clock(), time.process_time()
        elapsed_s = now - self._read_at - (own_s - self._own_s) / max(len(idle), 1)
        busy = {cpu: elapsed_s - (seconds - self._idle[cpu]) for cpu, seconds in idle.items() if cpu in self._idle}
        self._idle, self._read_at, self._own_s = idle, now, own_s
        return busy


def place_on_cpus(usages: list[Usage], busy_s: Mapping[int, float], masks: Mapping[int, Collection[int]]) -> None:
    """Put time whose CPU is unknown where the most load is still unexplained, within the mask for its key."""
    unplaced = [index for index, usage in enumerate(usages) if any(span.cpu is None for span in usage.spans)]
    left: dict[int | None, float] = defaultdict(float, busy_s.items())
    for span in (span for usage in usages for span in usage.spans) if unplaced else ():
        left[span.cpu] -= span.busy
    for index in unplaced:
        usage = usages[index]
        spans = [span for span in usage.spans if span.cpu is not None]
        for span in (span for span in usage.spans if span.cpu is None):
            # The sum of many brief threads may need several CPUs.
            pieces = 4 * math.ceil(span.busy / max(span.end - span.start, 0.01)) if usage.key == UNLISTED else 1
            for _ in range(pieces):
                cpu = max(masks[usage.key], key=left.__getitem__)
                left[cpu] -= span.busy / pieces
                spans.append(Span(*span[:2], cpu, span.work / pieces, span.spin / pieces, span.system / pieces))
        usages[index] = dataclasses.replace(usage, spans=spans)
