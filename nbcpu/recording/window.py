"""What a source hands to the ledger: exact amounts for a short stretch of time, and where in it they fell."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from nbcpu.model.cpus import Cpus
from nbcpu.model.profile import Profile

clock = time.perf_counter  # one clock for all processes, and on Linux the one that perf stamps its samples with


@dataclass(eq=False)
class Task:
    """A thread, as far as it is known. The source keeps it up to date."""

    pid: int
    tid: int | None
    name: str
    owner: str = "unknown"
    runtime: str | None = None
    started: float = 0.0
    ended: float | None = None
    mask: Cpus | None = None
    cpu: int | None = None
    waits: dict[str, float] = field(default_factory=dict)


class Span(NamedTuple):
    """CPU seconds, spread evenly from start to end."""

    start: float
    end: float
    cpu: int | None
    work: float
    spin: float
    system: float


@dataclass
class Usage:
    """What one thread did in one window."""

    task: Task
    spans: list[Span]
    wait_s: float = 0.0
    gpu_wait_s: float = 0.0
    page_faults: int = 0
    switches: int = 0
    work_by_library: dict[str, float] = field(default_factory=dict)
    spin_by_library: dict[str, float] = field(default_factory=dict)


@dataclass
class Window:
    start: float
    end: float
    usages: list[Usage]
    arrivals: list[Task] = field(default_factory=list)  # threads first seen in it
    busy_s: dict[int, float] = field(default_factory=dict)  # by CPU, everybody's; may be off by a tick either way
    gpu_shares: dict[int, float] = field(default_factory=dict)
    live_threads: int = 0
    samples: float = 1  # intervals that were observed
    gap_s: float = 0.0  # the longest stretch that was not


class Source(Protocol):
    name: str
    ticks_each_interval: bool  # False where the operating system samples for us
    knows_waits: bool  # run-queue waits and switches

    def begin(self) -> float:
        """Read the baseline, and return its time."""

    def tick(self, crowded: bool) -> None:
        """Between windows. While `crowded`, every CPU is busy, and each microsecond is the workload's."""

    @property
    def has_arrivals(self) -> bool: ...

    def close_window(self, thorough: bool = False) -> Window: ...

    def end_of_cell(self) -> None: ...

    def pools_busy(self) -> bool: ...

    def alive(self) -> bool: ...

    def complete(self, profile: Profile) -> Profile:
        """Add what only the source knows, and blank what it cannot know."""

    def close(self) -> None: ...


def unlisted_task(pid: int) -> Task:
    """The row for time that belongs to no listed thread."""
    return Task(pid, None, "(short-lived threads and processes)")
