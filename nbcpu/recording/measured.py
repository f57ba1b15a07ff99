"""Split each thread's user time into work and spin, and among libraries, by its perf samples."""

from __future__ import annotations

from collections import Counter, defaultdict

from nbcpu.recording.counters import ProcessCounters, ThreadCounters
from nbcpu.recording.perf import NO_HITS, Hits
from nbcpu.recording.places import COMPANY, Place, Places, waiting_among
from nbcpu.recording.rings import Rings
from nbcpu.recording.spans import placed
from nbcpu.recording.window import Span, Task, Usage, Window
from nbcpu.runtimes.owners import owner_of

_MOST_PLACES = 100_000
_BUSY_GPU = 0.8
_GPU_POLLING = ("libcuda", "[vdso]")  # a thread that waits for the GPU polls in the driver and reads the clock
_RECENT_SAMPLES = 160

Mix = Counter[tuple[str, bool]]  # samples by library, and whether they waited


class Sampling:
    """Raises OSError where perf is denied."""

    def __init__(self, root: int, interval_s: float, cpus: int) -> None:
        self.rings = Rings(root, interval_s, cpus)
        self._hits: dict[ThreadCounters, Hits] = {}
        self._places: dict[ProcessCounters, Places] = {}
        self._mixes: dict[object, Mix] = defaultdict(Counter)  # the recent past of each team, or lone thread
        self._latest: dict[ThreadCounters, list[Place]] = {}

    def collect(self) -> float | None:
        """Fetch the window's samples. Returns the longest period between them, or None if some were lost."""
        self._hits = self.rings.drain()
        for places in self._places.values():
            places.may_refresh = True
        if any(hits.overflowed for hits in self._hits.values()):
            return None
        return max((hits.period_s for hits in self._hits.values()), default=0.0)

    def sampled_s(self, thread: ThreadCounters) -> float:
        hits = self._hits.get(thread, NO_HITS)
        return len(hits.addresses) * hits.period_s

    def usage(self, process: ProcessCounters, thread: ThreadCounters, window: Window, gpu_share: float) -> Usage:
        hits = self._hits.get(thread, NO_HITS)
        waiting, mix = self._judge(process, thread, hits, gpu_share) if hits.addresses else ([], None)
        mix = mix or self._mixes[_team_of(thread)]
        samples, user_s = mix.total(), thread.window_s - thread.system_s
        share = sum(count for (_, waits), count in mix.items() if waits) / max(samples, 1)
        if thread in self.rings.resting:
            usage = Usage(thread.task, thread.spans(user_s * share))
        else:
            whole = Span(
                window.start, window.end, thread.task.cpu, user_s * (1 - share), user_s * share, thread.system_s
            )
            usage = placed(thread.task, hits, waiting, whole)
        for (library, waits), count in mix.items():
            (usage.spin_by_library if waits else usage.work_by_library)[library] = user_s * count / samples
        if "libcuda" in usage.spin_by_library:
            usage.gpu_wait_s = sum(usage.spin_by_library.get(library, 0.0) for library in _GPU_POLLING)
        return usage

    def adapt(self, window: Window) -> None:
        """Choose how the next window is sampled."""
        self.rings.rest_the_restless(window, self._are_known)
        self.rings.set_periods(window)

    def forget(self, process: ProcessCounters, thread: ThreadCounters) -> None:
        self.rings.forget(thread)
        self._mixes.pop(thread, None)
        self._latest.pop(thread, None)
        if process.ended:
            self._places.pop(process, None)
            self._mixes.pop(_team_of(thread), None)

    def _judge(
        self, process: ProcessCounters, thread: ThreadCounters, hits: Hits, gpu_share: float
    ) -> tuple[list[bool], Mix]:
        if process not in self._places:
            self._places[process] = Places(process.space)
        places = self._places[process].at(hits.addresses, _MOST_PLACES // len(self._places))
        before = self._latest.get(thread, [])
        self._latest[thread] = (before + places)[-COMPANY:]
        waiting, libraries = waiting_among(places, before), [place.library for place in places]
        if gpu_share >= _BUSY_GPU and "libcuda" in libraries:  # such polling often has no hint to tell it by
            waiting = [waits or library in _GPU_POLLING for waits, library in zip(waiting, libraries, strict=True)]
        _name_owner(thread.task, places)
        mix, recent = Counter(zip(libraries, waiting, strict=True)), self._mixes[_team_of(thread)]
        if recent.total() > _RECENT_SAMPLES:
            recent -= Counter({kind: (count + 1) // 2 for kind, count in recent.items()})
        recent += mix
        return waiting, mix

    def _are_known(self, threads: list[ThreadCounters]) -> bool:
        return sum(self._mixes[team].total() for team in set(map(_team_of, threads))) >= _RECENT_SAMPLES / 4


def _name_owner(task: Task, places: list[Place]) -> None:
    """Where a thread's memory is closed to us, the runtime that it waits in is its owner."""
    if task.runtime is None and task.owner == "unknown":
        for place, _ in Counter(places).most_common():
            owner = owner_of("", place.path)
            if owner in ("python", "openmp", "openblas") or place.waiting:
                task.owner, task.runtime = owner, place.path
                return


def _team_of(thread: ThreadCounters) -> object:
    """A pool's workers behave alike, and in a large pool each has too few samples of its own."""
    task = thread.task
    return (task.pid, task.runtime) if task.owner in ("openmp", "openblas") else thread
