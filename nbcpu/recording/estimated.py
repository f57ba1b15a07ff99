"""Estimate spin where perf is denied. Both rules err towards work, so that they raise no false alarm.

A GNU OpenMP worker's outermost frame is either in the work it was handed, called through a pointer, or in
a barrier, called directly; its stack shows which. In other fork-join pools the caller takes a share of each
job, so whatever a worker runs beyond the process's other threads is spin.
"""

from __future__ import annotations

from dataclasses import dataclass

from nbcpu.recording.counters import ProcessCounters, ThreadCounters
from nbcpu.recording.spin import calls_directly
from nbcpu.recording.window import Usage
from nbcpu.runtimes.owners import descriptor_of, outer_frames
from nbcpu.system.linux.syscalls import ARCHITECTURE

_FORK_JOIN = ("openmp", "openblas", "onnxruntime")
_SLEEPS_OFTEN = 2000  # wake-ups per second of CPU time: such a worker does not spin for long
_MOST_PROBES = 16  # a tick; the workers of one team behave alike
_LOOK_S, _ENOUGH_LOOKS = 0.01, 20


@dataclass
class Probe:
    slot: int  # where on its stack the outermost frame's return address is
    looks: int = 0  # in this window
    waits: int = 0
    share: float = 0.0  # of its time in barriers, in the last window
    evidence: float = 0.0  # the looks that this rests on

    def close_window(self, due_looks: float) -> None:
        """On busy CPUs most looks are skipped, and one of a few proves little. Older looks stand in for those."""
        older = min(max(min(due_looks, _ENOUGH_LOOKS) - self.looks, 0.01), self.evidence)
        if evidence := self.looks + older:
            self.share, self.evidence = (self.waits + older * self.share) / evidence, evidence
        self.looks = self.waits = 0


class Estimator:
    def __init__(self) -> None:
        self._probes: dict[ThreadCounters, Probe | None] = {}
        self._direct: dict[tuple[int, bytes], bool | None] = {}
        self._turn, self._stride = 0, 1

    def tick(self, running: list[tuple[ProcessCounters, ThreadCounters]]) -> None:
        workers = [pair for pair in running if "libgomp" in (pair[1].task.runtime or "") and pair[1].state == "R"]
        self._stride = stride = len(workers) // _MOST_PROBES + 1
        self._turn += 1
        for process, thread in workers[self._turn % stride :: stride]:
            if thread not in self._probes:
                self._probes[thread] = self._find_slot(process, thread)
            if probe := self._probes[thread]:
                in_barrier = self._is_direct(process, process.space.read(probe.slot, 8))
                probe.looks += in_barrier is not None
                probe.waits += bool(in_barrier)

    def usage(self, process: ProcessCounters, thread: ThreadCounters, callers_s: float) -> Usage:
        """`callers_s` is how long the process's threads outside such pools ran, or wanted to."""
        run_s, user_s, spin_s = thread.window_s, thread.window_s - thread.system_s, 0.0
        if probe := self._probes.get(thread):
            probe.close_window(run_s / _LOOK_S / self._stride)
        if thread.task.owner in _FORK_JOIN and thread.switches < _SLEEPS_OFTEN * run_s + 2:
            # A worker that waits for a CPU looks just like one that spins.
            if probe and probe.evidence and thread.wait_s < run_s / 2:
                spin_s = user_s * probe.share
            else:
                spin_s = user_s * max(1 - callers_s / run_s, 0.0)
        return Usage(thread.task, thread.spans(spin_s))

    def forget(self, thread: ThreadCounters) -> None:
        self._probes.pop(thread, None)

    def _find_slot(self, process: ProcessCounters, thread: ThreadCounters) -> Probe | None:
        descriptor = descriptor_of(thread.tid)
        for slot, address, code in outer_frames(process.space, descriptor) if descriptor else ():
            if code.path == thread.task.runtime and self._is_direct(process, address.to_bytes(8, "little")) is not None:
                return Probe(slot)
        return None

    def _is_direct(self, process: ProcessCounters, word: bytes) -> bool | None:
        if (process.pid, word) not in self._direct:
            if len(self._direct) > 10_000:
                self._direct.clear()
            code = process.space.read(int.from_bytes(word, "little") - 8, 8)
            self._direct[process.pid, word] = calls_directly(code, ARCHITECTURE)
        return self._direct[process.pid, word]


def callers_time(process: ProcessCounters) -> float:
    callers = [thread for thread in process.threads.values() if thread.task.owner not in _FORK_JOIN]
    return sum(thread.wait_s + thread.window_s for thread in callers)
