"""Why Python's threads sleep, from the system call that each is in. Runs in the sampler.

The causes in `Thread.waits` are `lock` (with no time limit), `timed-lock`, `barrier` (in an OpenMP runtime), `sleep`,
`child` and `io`, each counted while the thread slept for whole windows. The stack samples add `loader`: the time that
the cell spent waiting for a DataLoader's batch.
"""

from __future__ import annotations

from collections.abc import Iterable

from nbcpu.recording.probes.counters import TrackedThread
from nbcpu.runtimes.traits import is_openmp


class SleepProbe:
    def __init__(self) -> None:
        self._causes: dict[int, str | None] = {}

    def read(self, threads: Iterable[TrackedThread]) -> dict[int, str]:
        """By key, for those that did not run in the window. A cause holds until the thread runs again."""
        self._causes = {
            thread.key: self._causes[thread.key] if thread.key in self._causes else _cause(thread)
            for thread in threads
            if not thread.steps and thread.ended is None and thread.owner in ("main", "python")
        }
        return {key: cause for key, cause in self._causes.items() if cause}


def _cause(thread: TrackedThread) -> str | None:
    memory = thread.process.reader.memory
    cause, codes = (memory.sleep_of(thread.tid) if memory else None) or (None, [])
    return "barrier" if cause in ("lock", "timed-lock") and any(is_openmp(code.path) for code in codes) else cause
