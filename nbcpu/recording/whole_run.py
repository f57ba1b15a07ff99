"""What Linux counts only for the workload as a whole: throttling, input and output, and the growth of its memory."""

from __future__ import annotations

import dataclasses
from collections import Counter
from pathlib import Path

from nbcpu.model.profile import Summary
from nbcpu.recording.tree import Tree
from nbcpu.system.linux import cgroup, procfs


class WholeRun:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._quota = cgroup.find_quota(Path(f"/proc/{tree.root}"))
        self._throttling: list[cgroup.Throttling | None] = []  # at the start and at the end
        self._io: list[Counter[str]] = []
        self._grown_pages = 0

    def read(self) -> None:
        """Once at the start, and once at the end."""
        self._throttling.append(cgroup.read_throttling(self._quota) if self._quota else None)
        # A process's counts include the children that it has waited for.
        counters = (procfs.parse_counters(procfs.read(f"/proc/{pid}/io")) for pid in self._tree.processes)
        self._io.append(sum(map(Counter, counters), Counter()))

    def note_growth(self) -> None:
        self._grown_pages += sum(process.take_growth() for process in self._tree.processes.values())

    def complete(self, summary: Summary) -> Summary:
        summary = dataclasses.replace(summary, grown_pages=self._grown_pages)
        before, after = self._throttling
        if before and after:
            share = (after.throttled_periods - before.throttled_periods) / max(after.periods - before.periods, 1)
            throttled_s = after.throttled_s - before.throttled_s
            summary = dataclasses.replace(summary, throttled_s=throttled_s, throttled_share=share)
        if all(self._io):
            io = self._io[1] - self._io[0]
            size, calls = io["rchar"] + io["wchar"], io["syscr"] + io["syscw"]
            summary = dataclasses.replace(summary, io_bytes=size, io_calls=calls)
        return summary
