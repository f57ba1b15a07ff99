"""What a source hands to the ledger: exact amounts for a short stretch of time, and where in it they fell."""

from __future__ import annotations

import functools
import itertools
import time
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from nbcpu.model.cpus import Cpus
from nbcpu.model.profile import Profile

clock = time.perf_counter  # one clock for all processes, and on Linux the one that perf stamps its samples with
# Of CPU time. The larger a team, the more of its time is the workers', who spin for up to half even when well fed.
_MOSTLY_SPIN_OF_TWO, _MOSTLY_SPIN_OF_MANY = 0.4, 0.6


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

    @property
    def busy(self) -> float:
        return self.work + self.spin + self.system


class Totals(NamedTuple):
    busy_s: float
    spin_s: float
    system_s: float
    wait_s: float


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
    # For a thread that ran evenly through the window, in place of a span for each: when its spin began and ended.
    spin_edges: list[float] = field(default_factory=list)

    @functools.cached_property
    def amounts(self) -> tuple[float, float, float]:
        """Its work, spin and system time. Ask only once the spans are complete."""
        work = spin = system = 0.0
        for _, _, _, its_work, its_spin, its_system in self.spans:
            work, spin, system = work + its_work, spin + its_spin, system + its_system
        return work, spin, system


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

    @property
    def length_s(self) -> float:
        return max(self.end - self.start, 1e-9)

    @functools.cached_property
    def totals(self) -> Totals:
        """Ask only once the usages are complete."""
        work, spin, system = map(sum, zip((0.0, 0.0, 0.0), *(usage.amounts for usage in self.usages), strict=True))
        return Totals(work + spin + system, spin, system, sum(usage.wait_s for usage in self.usages))

    @property
    def cores(self) -> float:
        return self.totals.busy_s / self.length_s

    @property
    def mostly_spins(self) -> bool:
        """Then it is worth the cost of finding out when, and after which line."""
        workers = 1 - 1 / max(self.cores, 2)
        return self.totals.spin_s > min(2 * workers * _MOSTLY_SPIN_OF_TWO, _MOSTLY_SPIN_OF_MANY) * self.totals.busy_s

    def crowds(self, cpus: int) -> bool:
        """Whether the sampler mostly wakes to find no CPU free, as it does beside a full team that pauses at times."""
        return fills(max(self.cores, sum(sum(usage.amounts) > self.length_s / 2 for usage in self.usages)), cpus)

    def count_reads(self, reads: list[float], interval_s: float) -> None:
        """For a source that polls: `reads` are the times at which it did, from start to end."""
        self.samples = min(len(reads) - 1, self.length_s / interval_s)
        self.gap_s = max(later - earlier for earlier, later in itertools.pairwise(reads))


class Source(Protocol):
    name: str
    ticks_each_interval: bool  # False where the operating system samples for us
    knows_waits: bool  # run-queue waits and switches

    def begin(self) -> float:
        """Read the baseline, and return its time."""

    def tick(self, lightly: bool) -> None:
        """Between windows. `lightly` asks for no more than run times."""

    def has_news(self) -> bool:
        """Whether a window that is long because the CPUs were steadily full should end early."""

    def must_close(self) -> bool:
        """Whether anything is about to be lost unless the window ends."""

    def close_window(self, thorough: bool = False) -> Window: ...

    def end_of_cell(self) -> None: ...

    def pools_busy(self) -> bool: ...

    def alive(self) -> bool: ...

    def complete(self, profile: Profile) -> Profile:
        """Add what only the source knows, and blank what it cannot know."""

    def close(self) -> None: ...


def fills(cores: float, cpus: int) -> bool:
    """Whether that load leaves the sampler no CPU of its own."""
    return cores > cpus - max(0.5, cpus / 16)


def unlisted_task(pid: int) -> Task:
    """The row for time that belongs to no listed thread."""
    return Task(pid, None, "(short-lived threads and processes)")
