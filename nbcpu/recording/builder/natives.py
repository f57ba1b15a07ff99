"""Find the native function that goes with a sampled Python stack. Runs in any process.

perf takes its samples at its own times. In a long call the nearest one is right. Among short calls it may belong to
another call, so each place in the Python code keeps the few samples that fell closest to its own, and draws on those.
"""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Iterable

from nbcpu.recording.events import Native, NativeSamples

_CLOSEST, _MOST_PLACES = 8, 8192
_FARTHEST_S = 0.05
_SAME_MOMENT_S = 0.0001

Timed = list[tuple[float, Native | None]]


def in_order(each: Iterable[NativeSamples | None], *, waiting: bool, with_interpreter: bool) -> Timed:
    found = [
        (at, native)
        for samples in filter(None, each)
        for at, native, waits in zip(*samples, strict=True)
        if waits == waiting and (native or with_interpreter)
    ]
    return sorted(found, key=_time)


class Natives:
    def __init__(self) -> None:
        self._closest: dict[Hashable, Timed] = {}  # with how far from the stack's sample each was
        self._turn = 0

    def at(self, samples: Timed, moment: float, place: Hashable, *, is_long: bool, is_native: bool) -> Native | None:
        """`is_native` says that the thread is known to have been in some native function."""
        closest = self._closest.get(place, [])
        index = bisect.bisect_left(samples, moment, key=_time)
        if near := [(abs(at - moment), native) for at, native in samples[max(index - 1, 0) : index + 1]]:
            distance_s, native = min(near, key=_time)
            if distance_s < (_FARTHEST_S if is_native else _SAME_MOMENT_S):
                if len(self._closest) > _MOST_PLACES:
                    self._closest.clear()
                closest = self._closest[place] = sorted([(distance_s, native), *closest], key=_time)[:_CLOSEST]
            if distance_s < (_FARTHEST_S if is_long else _SAME_MOMENT_S):
                return native
        self._turn += 1
        return closest[hash((self._turn,)) % len(closest)][1] if closest else None


def _time(sample: tuple[float, Native | None]) -> float:
    return sample[0]
