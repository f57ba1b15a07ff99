"""Who the threads and processes of a Linux workload are, and what the sleeping ones wait for."""

from __future__ import annotations

from collections.abc import Sequence

from nbcpu.model.threads import Pool, Process, Thread
from nbcpu.recording.counters import ProcessCounters, ThreadCounters
from nbcpu.recording.processes import Identity, describe_processes
from nbcpu.recording.tree import Tree
from nbcpu.recording.waits import wait_cause
from nbcpu.recording.window import clock
from nbcpu.runtimes.foreign import runtime_files
from nbcpu.runtimes.owners import owner_of, starting_library
from nbcpu.system.linux import procfs

_MOST_IDENTITIES = 8192
_LONGEST_REVISIT_S = 10.0


class Census:
    def __init__(self) -> None:
        self.uses_cuda = False
        self._identities: dict[int, Identity] = {}
        self._visits: dict[ProcessCounters, tuple[float, float]] = {}  # first seen, next due
        self._newcomers: list[tuple[ProcessCounters, ThreadCounters]] = []
        self._unnamed: list[tuple[ProcessCounters, ThreadCounters]] = []
        self._asleep: dict[ThreadCounters, tuple[str | None, float]] = {}
        self._closed: set[str] = set()
        self._updated_at = 0.0

    def welcome(self, process: ProcessCounters, thread: ThreadCounters) -> None:
        self._newcomers.append((process, thread))

    def name_newcomers(self) -> None:
        """Look at once, since they may not live to the end of the window."""
        self._unnamed += self._name(self._newcomers)
        self._newcomers = []

    def update(self, tree: Tree, now: float, thorough: bool) -> None:
        self._name(self._unnamed, last_try=True)
        self._unnamed = []
        self.name_newcomers()
        for process in tree.processes.values():
            if process.ended:
                self._visits.pop(process, None)
            elif process.active and process in self._visits:
                # The root of a cell describes its own pools; others are looked at once more at the end.
                last_look = thorough and self._updated_at and process.pid != tree.root
                if last_look or now >= self._visits[process][1]:
                    self._visit(process, if_changed=not last_look)
        for process, thread in tree.threads():
            self._note_sleep(process, thread, now)
        self._updated_at = now

    def close_waits(self, now: float) -> None:
        for thread in list(self._asleep):
            self._wake(thread, now)

    def describe(self, host: str, threads: Sequence[Thread]) -> tuple[tuple[Process, ...], tuple[Pool, ...]]:
        return describe_processes(host, self._identities, threads)

    def notices(self) -> list[str]:
        if not self._closed:
            return []
        return [
            f"The memory of {', '.join(sorted(self._closed)[:3])} could not be read (another user's, or "
            "kernel.yama.ptrace_scope): the owners of its sleeping threads, and what they wait for, are unknown."
        ]

    def _name(
        self, threads: list[tuple[ProcessCounters, ThreadCounters]], last_try: bool = False
    ) -> list[tuple[ProcessCounters, ThreadCounters]]:
        """Find the threads' owners, and return those that are too young to show one."""
        unnamed, refreshed = [], set()
        for process, thread in threads:
            task = thread.task
            if process not in self._visits:
                self._visit(process)
                refreshed.add(process)
            stat = procfs.parse_stat(procfs.read(f"/proc/{process.pid}/task/{thread.tid}/stat"))
            if stat:
                task.name, task.cpu = stat.name, stat.cpu
            if task.owner == "main" or not stat:
                continue
            runtime = starting_library(process.space, thread.tid)
            if runtime is None and process not in refreshed:  # its library may be newly loaded
                refreshed.add(process)
                self._visit(process)
                runtime = starting_library(process.space, thread.tid)
            task.runtime = runtime or task.runtime
            task.owner = owner_of(task.name, task.runtime)
            if task.owner not in ("python", "openmp", "openblas"):  # it may not have named itself yet
                unnamed.append((process, thread))
            if last_try and runtime is None and _is_closed(process):
                self._closed.add(f"{process.stat.name} ({process.pid})")
        return unnamed

    def _visit(self, process: ProcessCounters, if_changed: bool = False) -> None:
        """Programs load their libraries early, so look again less often as they age."""
        now = clock()
        first = self._visits.get(process, (now, 0.0))[0]
        self._visits[process] = first, now + min(max(now - first, 0.05), _LONGEST_REVISIT_S)
        stat = process.stat
        identity = self._identities.get(process.pid) or Identity(stat.parent, stat.name)
        if if_changed and identity.forked == stat.forked and not process.space.may_have_changed():
            return
        process.space.refresh()
        if len(self._identities) < _MOST_IDENTITIES:
            self._identities[process.pid] = identity
        identity.name, identity.forked = stat.name, stat.forked
        identity.command = procfs.command_line(process.pid)[:8] or identity.command
        identity.read_environment(procfs.environment(process.pid))
        identity.runtimes = runtime_files(mapping.path for mapping in process.space.code)
        self.uses_cuda |= any(mapping.name.startswith("libcuda.so") for mapping in process.space.code)

    def _note_sleep(self, process: ProcessCounters, thread: ThreadCounters, now: float) -> None:
        if thread.steps or thread.task.ended is not None:
            if thread in self._asleep:
                self._wake(thread, self._updated_at)
        elif thread not in self._asleep and self._updated_at and thread.task.owner in ("main", "python"):
            self._asleep[thread] = wait_cause(process.space, thread.tid), self._updated_at

    def _wake(self, thread: ThreadCounters, until: float) -> None:
        cause, since = self._asleep.pop(thread)
        if cause:
            thread.task.waits[cause] = thread.task.waits.get(cause, 0.0) + until - since


def _is_closed(process: ProcessCounters) -> bool:
    try:
        with open(f"/proc/{process.pid}/mem", "rb"):
            return False
    except OSError as error:
        return isinstance(error, PermissionError)
