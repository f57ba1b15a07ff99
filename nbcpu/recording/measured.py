"""Split each thread's user time into work and spin by its perf samples, and place it in time."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from nbcpu.machine.syscalls import ARCHITECTURE
from nbcpu.pools.owners import library_name, owner_of
from nbcpu.recording import spin
from nbcpu.recording.counters import ProcessCounters, ThreadCounters
from nbcpu.recording.perf import Hit, Ring, most_rings
from nbcpu.recording.window import Span, Usage, Window

_MOST_SAMPLES_A_SECOND = 8000  # over all CPUs: reading them takes about 1% of one
_MOST_PLACES = 100_000
_BUSY_GPU = 0.8
_RECENT_SAMPLES = 160
# A sampled thread restarts a timer at each switch, which took 16 µs in a virtual machine. These cost 1% of a CPU.
_AFFORDABLE_SWITCHES, _LONGEST_REST_S = 600, 5.0


class Place(NamedTuple):
    """What is at one address."""

    library: str
    path: str
    waiting: bool
    neutral: bool = False  # a clock, or an OpenMP runtime's own code: waiting only in the company of waiting


Mix = Counter[tuple[str, bool]]  # samples by library, and whether they waited
_NOWHERE = Place("unknown", "", False)


class Sampling:
    """Raises OSError where perf is denied."""

    def __init__(self, root: int, interval_s: float, cpus: int) -> None:
        self.period_s = min(max(0.002, cpus / _MOST_SAMPLES_A_SECOND), 0.01, interval_s)
        self._most_rings = most_rings()
        self._rings: dict[ThreadCounters, Ring] = {}
        self._hits: dict[ThreadCounters, list[Hit]] = {}
        self._places: dict[int, dict[int, Place]] = {}
        self._mixes: dict[object, Mix] = defaultdict(Counter)  # the recent past of each team, or lone thread
        self._resting: set[ThreadCounters] = set()
        self._rest_until = 0.0
        self.has_rested = False
        self._refreshed: set[int] = set()
        self._trial = Ring(root, 1000.0)  # also keeps the kernel's hooks on, which takes milliseconds to do

    def attach(self, thread: ThreadCounters, make_room: bool = False) -> None:
        full = make_room and len(self._rings) >= self._most_rings
        if full and (idle := next((other for other in reversed(self._rings) if not other.active), None)):
            self._rings.pop(idle).close()
        if len(self._rings) < self._most_rings:
            try:
                self._rings[thread] = Ring(thread.tid, self.period_s)
            except OSError:
                return  # it has ended, is another user's, or the locked memory is used up

    def covers(self, thread: ThreadCounters) -> bool:
        return thread in self._rings or thread in self._resting

    @property
    def is_resting(self) -> bool:
        return bool(self._resting)

    def pace(self, window: Window, cpus: int) -> None:
        """Sample threads that switch very often only now and then. In between, their last mix stands."""
        if self._resting and window.end >= self._rest_until:
            for thread in self._resting:
                self.attach(thread)
            self._resting = set()
        elif not self._resting:
            length_s = window.end - window.start
            restless = [thread for thread in self._rings if thread.switches > 100 * length_s]
            dearness = sum(thread.switches for thread in restless) / (
                _AFFORDABLE_SWITCHES * min(len(restless), cpus) or 1
            )
            known = sum(self._mixes[team].total() for team in set(map(_team_of, restless))) >= _RECENT_SAMPLES / 4
            if dearness > 2 * length_s >= 0.1 and known:
                self._rest_until, self.has_rested = window.end + min(dearness, _LONGEST_REST_S), True
                for thread in restless:
                    self._resting.add(thread)
                    self._rings.pop(thread).close()

    def collect(self) -> bool:
        """Fetch the window's samples, and say whether they are complete."""
        running = [(thread, ring) for thread, ring in self._rings.items() if thread.active or thread.task.ended]
        self._hits = {thread: ring.drain() for thread, ring in running}
        self._refreshed.clear()
        return not any(ring.overflowed for _, ring in running)

    def sampled_s(self, thread: ThreadCounters) -> float:
        return len(self._hits.get(thread, ())) * self.period_s

    def usage(
        self, process: ProcessCounters, thread: ThreadCounters, system_s: float, start: float, end: float, gpu: float
    ) -> Usage:
        hits = self._hits.get(thread, [])
        known = self._places.setdefault(process.pid, {})
        places = [known.get(address) or self._look_up(process, address) for address, _, _ in hits]
        waiting = [
            place.waiting or (place.neutral and any(near.waiting for near in places[max(index - 2, 0) : index + 3]))
            for index, place in enumerate(places)
        ]
        libraries = [place.library for place in places]
        # A thread that waits for the GPU polls in the driver and reads the clock, often with no hint to tell by.
        for_gpu = ("libcuda", "[vdso]") if "libcuda" in libraries else ()
        if for_gpu and gpu >= _BUSY_GPU:
            waiting = [waits or library in for_gpu for waits, library in zip(waiting, libraries, strict=True)]
        self._name_owner(thread, places)
        mix, recent = Counter(zip(libraries, waiting, strict=True)), self._mixes[_team_of(thread)]
        if hits and recent.total() > _RECENT_SAMPLES:
            recent -= Counter({kind: (count + 1) // 2 for kind, count in recent.items()})
        recent += mix
        mix = mix or recent
        share = sum(count for (_, waits), count in mix.items() if waits) / max(mix.total(), 1)
        user_s = sum(step[3] for step in thread.steps) - system_s
        if thread in self._resting:
            spans = thread.spans(user_s * share, system_s)
        else:
            each_s = min(user_s / len(hits), 1.1 * self.period_s) if hits else 0.0
            spans, rest_s = self._spans(hits, waiting, each_s, start, end), user_s - each_s * len(hits)
            spans += _between(spans, Span(start, end, thread.task.cpu, rest_s * (1 - share), rest_s * share, system_s))
        usage = Usage(thread.task, spans)
        for (library, waits), count in mix.items():
            seconds = user_s * count / mix.total()
            (usage.spin_by_library if waits else usage.work_by_library)[library] = seconds
            usage.gpu_wait_s += seconds * (waits and library in ("libcuda", "[vdso]") and ("libcuda", True) in mix)
        return usage

    def _spans(self, hits: list[Hit], waiting: list[bool], each_s: float, start: float, end: float) -> list[Span]:
        """Join runs of like samples. Each stands for one period, taken to lie evenly around it."""
        runs: list[list[float]] = []
        for (_, nanoseconds, cpu), waits in zip(hits, waiting, strict=True):
            at, last = nanoseconds / 1e9, runs[-1] if runs else None
            if last and last[2] == cpu and last[3] == waits and at - last[1] < 1.5 * self.period_s:
                last[1], last[4] = at, last[4] + each_s
            else:
                runs.append([at, at, cpu, waits, each_s])
        spans, half = [], self.period_s / 2
        for first, final, on, spins, seconds in runs:
            # Shifted, not cut, at the window's edges: a shorter span would read as more than one core.
            length = min(final - first + self.period_s, end - start)
            since = min(max(first - half, start), end - length)
            spans.append(Span(since, since + length, int(on), seconds * (1 - spins), seconds * spins, 0.0))
        return spans

    def _look_up(self, process: ProcessCounters, address: int) -> Place:
        space, known = process.space, self._places[process.pid]
        mapping = space.code_at(address)
        if mapping is None and process.pid not in self._refreshed:
            self._refreshed.add(process.pid)
            space.refresh()
            mapping = space.code_at(address)
        if mapping is None:
            return _NOWHERE
        library, waiting = library_name(mapping.path), False
        neutral = library == "[vdso]" or owner_of("", mapping.path) == "openmp"
        if library.startswith(("python", "libpython")):
            library = "python"
        elif mapping.path.startswith("/"):  # generated code is work
            first = max(address - spin.REACH, mapping.start)
            code = space.read_code(mapping, first, min(address + spin.REACH, mapping.end) - first)
            waiting = spin.is_waiting(code, address - first, ARCHITECTURE)
            neutral = neutral or spin.reads_clock(code, address - first, ARCHITECTURE)
        if len(known) > _MOST_PLACES // len(self._places):
            known.clear()
        return known.setdefault(address, Place(library, mapping.path, waiting, neutral))

    def _name_owner(self, thread: ThreadCounters, places: list[Place]) -> None:
        """Where a thread's memory is closed to us, the runtime that it waits in is its owner."""
        task = thread.task
        if task.runtime is None and task.owner == "unknown":
            for place, _ in Counter(places).most_common():
                owner = owner_of("", place.path)
                if owner in ("python", "openmp", "openblas") or place.waiting:
                    task.owner, task.runtime = owner, place.path
                    return

    def forget(self, process: ProcessCounters, thread: ThreadCounters) -> None:
        self._mixes.pop(thread, None)
        self._resting.discard(thread)
        if ring := self._rings.pop(thread, None):
            ring.close()
        if process.ended:
            self._places.pop(process.pid, None)
            self._mixes.pop(_team_of(thread), None)

    def close(self) -> None:
        for ring in (self._trial, *self._rings.values()):
            ring.close()
        self._rings.clear()


def _team_of(thread: ThreadCounters) -> object:
    """A pool's workers behave alike, and in a large pool each has too few samples of its own."""
    task = thread.task
    return (task.pid, task.runtime) if task.owner in ("openmp", "openblas") else thread


def _between(spans: list[Span], rest: Span) -> list[Span]:
    """Place the time that no sample shows, which is mostly the system's, where the samples leave room."""
    seconds = rest.work + rest.spin + rest.system
    if seconds < 1e-9:
        return []
    starts, ends = [rest.start, *(span.end for span in spans)], [*(span.start for span in spans), rest.end]
    cpus = [*(span.cpu for span in spans[:1]), *(span.cpu for span in spans)]
    gaps = [(start, end, cpu) for start, end, cpu in zip(starts, ends, cpus, strict=False) if end - start > 1e-4]
    room_s = sum(end - start for start, end, _ in gaps)
    if room_s < seconds or seconds < 0.05 * (rest.end - rest.start):  # no room, or too little to be worth the work
        shares = Counter(span.cpu for span in spans) or {rest.cpu: 1}
        parts = [(rest.start, rest.end, cpu, count / max(len(spans), 1)) for cpu, count in shares.items()]
    else:
        parts = [(start, end, cpu, (end - start) / room_s) for start, end, cpu in gaps]
    return [
        Span(start, end, cpu, rest.work * part, rest.spin * part, rest.system * part) for start, end, cpu, part in parts
    ]
