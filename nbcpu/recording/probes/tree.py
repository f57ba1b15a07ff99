"""Follow a process and all its descendants, and their threads. Runs in the sampler."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator

from nbcpu.recording.events import UNLISTED, clock
from nbcpu.recording.probes.counters import NOISE_S, Depth, TrackedProcess, TrackedThread
from nbcpu.system.process import ProcessFinder


class Tree:
    """`hidden` holds the ids of nbcpu's own processes and threads. Their time is read, but belongs to nobody."""

    def __init__(self, finder: ProcessFinder, hidden: Collection[int], on_birth: Callable[[TrackedThread], None]):
        self.finder, self.hidden, self._on_birth = finder, set(hidden), on_birth
        self.processes: dict[int, TrackedProcess] = {}
        self.read_at = clock()
        self._keys = itertools.count(UNLISTED + 1)

    def threads(self) -> Iterator[TrackedThread]:
        for process in self.processes.values():
            if process.pid not in self.hidden:
                yield from (thread for tid, thread in process.threads.items() if tid not in self.hidden)

    def discover(self) -> None:
        now = clock()
        self.processes |= {reader.pid: TrackedProcess(reader) for reader in self.finder.find_new(self.processes)}
        for process in self.processes.values():
            if process.has_run():
                self.list_threads(process, now)

    def adopt(self, roots: Collection[int]) -> None:
        """Follow more processes, which were running before. They count from now."""
        self.discover()
        known = set(self.processes)
        self.finder.add_roots(roots)
        self.discover()
        for pid in self.processes.keys() - known:
            self.processes[pid].read(self.read_at, clock(), Depth.ALL)
            self.processes[pid].set_baseline()

    def read(self, depth: Depth) -> None:
        since, self.read_at = self.read_at, clock()
        for process in self.processes.values():  # parents first, so that no child is counted by both
            if not process.ended:
                process.read(since, self.read_at, depth)

    def set_baseline(self) -> None:
        self.read(Depth.ALL)
        self.read(Depth.WINDOW)
        for process in self.processes.values():
            process.set_baseline()
        self.read_at = clock()

    def read_window(self, depth: Depth) -> None:
        """Bring everything up to date, for the window to be closed."""
        for process in self.processes.values():
            # With coarse clocks a parent that only waits seems not to have run, yet it holds its children's time.
            if not process.ended and (depth is Depth.ALL or process.has_run()):
                threads = process.reader.status.threads
                process.ended = not process.reader.read_status()
                if process.reader.status.threads != threads or depth is Depth.ALL:
                    self.list_threads(process, clock())
        since = self.read_at
        self.read(depth)
        for process in self.processes.values():
            if process.ended:
                for thread in process.threads.values():
                    thread.ended = thread.ended or self.read_at
            elif process.clock_s - process.charged_s > NOISE_S:  # perhaps a thread that is not known yet
                for thread in self.list_threads(process, self.read_at):
                    process.charged_s += thread.read(since, self.read_at, Depth.WINDOW)

    def next_window(self) -> None:
        for process in self.processes.values():
            process.next_window()
        self.processes = {pid: process for pid, process in self.processes.items() if not process.ended}

    def close(self) -> None:
        self.finder.close()
        for process in self.processes.values():
            for thread in process.threads.values():
                thread.reader.close()

    def list_threads(self, process: TrackedProcess, now: float) -> list[TrackedThread]:
        """Returns the new ones."""
        tids = process.reader.thread_ids(process.threads)
        for tid in process.threads.keys() - set(tids):
            process.threads[tid].ended = process.threads[tid].ended or now
        born = [TrackedThread(next(self._keys), process, tid, now) for tid in tids if tid not in process.threads]
        for thread in born:
            process.threads[thread.tid] = thread
            thread.is_hidden = not self.hidden.isdisjoint((process.pid, thread.tid))
            if not thread.is_hidden:
                self._on_birth(thread)
        return born
