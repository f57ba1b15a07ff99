"""The kernel's threads as it reads them itself, where the system hides them from the sampler, as macOS does.

`OwnThreads` runs in the kernel, and `with_own_threads` in the builder.
"""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Sequence

from nbcpu.model.profile import Profile
from nbcpu.model.threads import Thread
from nbcpu.system import System
from nbcpu.system.process import ThreadInfo

_SLACK_S = 0.03  # between two clocks that are read one after the other
_LEAST_S = 0.001


class OwnThreads:
    """Counts from its creation."""

    def __init__(self, system: System) -> None:
        self._system, self._cpu_s = system, time.process_time()
        self._before = {thread.tid: thread for thread in self._list()}

    def read(self) -> tuple[Thread, ...]:
        """The main thread, then the others if they can still be told apart. Empty where the sampler sees them."""
        rows, least_s = [], 0.0
        for thread in self._list():
            before = self._before.get(thread.tid, ThreadInfo(thread.tid, 0.0, 0.0))
            user_s, sys_s = thread.user_s - before.user_s, thread.sys_s - before.sys_s
            rows.append(Thread("", os.getpid(), thread.tid, "", "unknown", user_s + sys_s, user_s, sys_s))
            least_s = min(least_s, user_s + sys_s)
        # macOS's ids are positions in a list, so those after a thread that has ended pass to other threads.
        too_much = sum(row.cpu_s or 0.0 for row in rows) > time.process_time() - self._cpu_s + _SLACK_S
        shifted = len(rows) < len(self._before) or least_s < -_LEAST_S or too_much
        return tuple(rows[:1] if shifted else rows)

    def _list(self) -> list[ThreadInfo]:
        return self._system.threads() if self._system.is_posix and not self._system.names_threads else []


def with_own_threads(profile: Profile, own: Sequence[Thread]) -> Profile:
    """Split the one row that stands for all of the kernel's threads. Its track fits none of the parts, so it goes."""
    rows = list(profile.threads)
    index = next((at for at, row in enumerate(rows) if own and row.pid == row.tid == own[0].pid), None)
    if index is None:
        return profile
    whole = rows[index]
    left = [whole.user_s or 0.0, whole.sys_s or 0.0]

    def take(tid: int | None, name: str, owner: str, *wanted: float | None) -> Thread:
        user_s, sys_s = (min(max(seconds or 0.0, 0.0), most) for seconds, most in zip(wanted, left, strict=True))
        left[:] = left[0] - user_s, left[1] - sys_s
        return Thread(whole.host, whole.pid, tid, name, owner, user_s + sys_s, user_s, sys_s)

    main, *others = own
    rows[index] = dataclasses.replace(take(main.tid, "MainThread", "main", main.user_s, main.sys_s), waits=whole.waits)
    rows += [take(other.tid, f"thread {other.tid}", "unknown", other.user_s, other.sys_s) for other in others]
    if sum(left) > _LEAST_S:
        rows.append(take(None, "(the kernel's other threads)", "unknown", *left))
    timeline = profile.timeline and dataclasses.replace(
        profile.timeline, threads=tuple(track for track in profile.timeline.threads if track.thread != index)
    )
    return dataclasses.replace(profile, threads=tuple(rows), timeline=timeline)
