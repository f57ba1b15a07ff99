"""Record this process and its descendants. The sampler measures; only pools, names and marks are read here."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
from dataclasses import dataclass

from nbcpu.model.codec import from_plain, to_plain
from nbcpu.model.errors import NbcpuError
from nbcpu.model.profile import Line, Mark, Profile, Summary
from nbcpu.model.threads import Pool, Thread
from nbcpu.recording import marks
from nbcpu.recording.channel import Message
from nbcpu.recording.gil import find_gil_flag
from nbcpu.recording.link import Link, release, shutdown, start_recording
from nbcpu.recording.stack import Sighting, thread_state
from nbcpu.recording.watcher import Watcher
from nbcpu.recording.window import clock
from nbcpu.runtimes.survey import describe_pools, settings_in_force
from nbcpu.runtimes.variables import thread_variables
from nbcpu.system.describe import describe_machine
from nbcpu.system.helpers import helper_pids
from nbcpu.system.sources import best_source

__all__ = ["Cell", "Recorder", "shutdown"]

_SAMPLER_LOST = (
    "The sampler {when}, so there is no timeline and no diagnosis. The totals are the operating system's, "
    "for this process and the children that it waited for. The next profile starts a new sampler."
)
_LINES_FROM_INSIDE = "Lines were sampled by a thread that needs the GIL, so short lines that hold it are undercounted."


@dataclass(frozen=True)
class Cell:
    """The code whose lines are reported: a file's top level, or one function in it."""

    filename: str
    source: str
    function: str | None = None


class Recorder:
    def __init__(self, interval_s: float = 0.01, cell: Cell | None = None, kind: str = "cell") -> None:
        self._interval_s, self._cell, self._kind = interval_s, cell, kind
        self._link: Link | None = None
        self._watcher: Watcher | None = None
        self._resting_line = 0
        self._marks = marks.Marks()
        self.interrupted = False  # Interrupt cut the wait for the tail short

    @property
    def sampler_pid(self) -> int | None:
        return self._link.helper.pid if self._link else None

    def start(self) -> None:
        source, cell = best_source(), self._cell
        self._pid, self._pools_before, self._machine = os.getpid(), describe_pools(), describe_machine()
        try:
            if cell:  # started first, so that the sampler knows to leave it out
                self._watcher = Watcher(cell.filename, cell.function, self._tell_line)
                self._watcher.start()
            ours = [thread.native_id for thread in threading.enumerate() if thread.name.startswith("nbcpu")]
            request = {
                "op": "start",
                "pid": self._pid,
                "tid": threading.get_native_id(),
                "hidden": [*helper_pids(), *(tid for tid in ours if tid != threading.get_native_id())],
                "source": source,
                "interval_s": self._interval_s,
                "machine": to_plain(self._machine),
                "cell": _where_to_look(cell) if cell and source != "psutil" else None,
            }
            with contextlib.suppress(EOFError, OSError, NbcpuError):
                self._link, answer = start_recording(request)
                if answer["reads_stack"]:
                    self._end_watcher()
        except BaseException:
            self._abandon()
            raise
        marks.listeners.append(self._marks)
        self._times, self._started = os.times(), clock()

    def suspended_at(self, line: int) -> None:
        """Say where the cell waits in `await`: its frame is on no stack meanwhile."""
        if line != self._resting_line:
            self._resting_line = line
            self._tell({"op": "rest", "line": line})

    def stop(self, outcome: str = "ok") -> Profile:
        ended, times = clock(), os.times()
        if self._marks in marks.listeners:
            marks.listeners.remove(self._marks)
        watched_inside, started_sampler = self._watcher is not None, self._link is not None
        try:
            profile = self._collect() if os.getpid() == self._pid else None
        finally:
            self._abandon()
        if profile is None:
            profile = self._without_sampler(times, "was lost in mid-run" if started_sampler else "could not start")
        elif watched_inside and profile.lines:
            profile = dataclasses.replace(profile, notices=(*profile.notices, _LINES_FROM_INSIDE))
        summary = dataclasses.replace(profile.summary, wall_s=ended - self._started, outcome=outcome)
        return self._with_inside_knowledge(dataclasses.replace(profile, summary=summary), ended)

    def _collect(self) -> Profile | None:
        link = self._link
        if link is None:
            return None
        with contextlib.suppress(EOFError, OSError, ValueError):
            self._end_watcher()
            link.channel.send({"op": "stop"}, 1.0)
            try:
                answer = link.answer()
            except KeyboardInterrupt:
                self.interrupted = True
                link.channel.send({"op": "stop"}, 1.0)
                answer = link.answer()
            self._link = None
            release(link)
            profile = from_plain(Profile, answer["profile"])
            stopped = ("The sampler was stopped for a part of the run, and has been woken again.",) * link.was_stopped
            return dataclasses.replace(profile, notices=profile.notices + stopped)
        return None

    def _without_sampler(self, times: os.times_result, when: str) -> Profile:
        user = times.user + times.children_user - self._times.user - self._times.children_user
        system = times.system + times.children_system - self._times.system - self._times.children_system
        summary = Summary(0.0, user + system, user, system) if os.getpid() == self._pid else Summary(0.0)
        return Profile(summary, self._machine, notices=(_SAMPLER_LOST.format(when=when),), interval_s=self._interval_s)

    def _with_inside_knowledge(self, profile: Profile, ended: float) -> Profile:
        pools = describe_pools()
        names = {thread.native_id: thread.name for thread in threading.enumerate()}
        root_name = "kernel" if self._kind == "cell" else None
        return dataclasses.replace(
            profile,
            kind=self._kind,
            machine=dataclasses.replace(self._machine, versions=describe_machine().versions),
            settings=settings_in_force(pools),
            pools=pools + _of_other_processes(profile, pools, self._pid),
            pools_before=self._pools_before,
            processes=tuple(
                dataclasses.replace(process, name=root_name or process.name, env=thread_variables(os.environ))
                if process.pid == self._pid
                else process
                for process in profile.processes
            ),
            threads=tuple(self._named(thread, names) for thread in profile.threads),
            lines=tuple(self._with_source(line) for line in profile.lines),
            marks=tuple(
                Mark(label, max(start - self._started, 0.0), min(end, ended) - self._started)
                for label, start, end in self._marks.spans
            ),
            notices=profile.notices + self._marks.notices(),
        )

    def _named(self, thread: Thread, names: dict[int | None, str]) -> Thread:
        if thread.pid != self._pid or thread.tid not in names or thread.ended_s is not None:
            return thread
        owner = "python" if thread.owner == "unknown" else thread.owner
        return dataclasses.replace(thread, name=names[thread.tid], owner=owner)

    def _with_source(self, line: Line) -> Line:
        cell = self._cell
        text = cell.source.split("\n")[line.line - 1 : line.line] if cell else []
        file = cell.filename if cell and self._kind != "cell" else None
        return dataclasses.replace(line, file=file, source="".join(text).strip()[:200])

    def _tell_line(self, sighting: Sighting) -> None:
        line, frame, awaits_loader, _ = sighting
        self._tell({"op": "see", "line": line, "frame": frame, "awaits_loader": awaits_loader})

    def _tell(self, message: Message) -> None:
        if link := self._link:
            with contextlib.suppress(OSError):
                link.channel.send(message, timeout_s=0.0)

    def _end_watcher(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher and watcher.is_alive():
            watcher.finish()

    def _abandon(self) -> None:
        self._end_watcher()
        link, self._link = self._link, None
        if link:
            link.discard()


def _where_to_look(cell: Cell) -> tuple[object, ...]:
    return thread_state(), cell.filename, cell.function, find_gil_flag(thread_state())


def _of_other_processes(profile: Profile, own: tuple[Pool, ...], pid: int) -> tuple[Pool, ...]:
    """A forked child waits and binds as this process does, whatever the environment was at its start."""
    forked = {process.pid for process in profile.processes if process.forked and process.parent == pid}
    by_path = {pool.path: pool for pool in own}
    pools = []
    for pool in profile.pools:
        if pool.pid in forked and (original := by_path.get(pool.path)):
            inherited = {"wait_policy": "inherited", "binding": "inherited"}
            pool = dataclasses.replace(
                pool,
                wait_policy=original.wait_policy,
                spin_ms=original.spin_ms,
                binding=original.binding,
                sources=pool.sources | inherited,
            )
        if pool.pid != pid:
            pools.append(pool)
    return tuple(pools)
