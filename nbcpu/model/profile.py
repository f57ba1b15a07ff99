"""Everything that was recorded about one run. Times are seconds; unknown is None. Runs in any process."""

from __future__ import annotations

from dataclasses import dataclass, field

from nbcpu.model.findings import Finding
from nbcpu.model.machine import Machine
from nbcpu.model.settings import Settings
from nbcpu.model.threads import Pool, Process, Thread
from nbcpu.model.timeline import Timeline

SHORTEST_RATE_S = 0.02  # the scheduler accounts in ticks of up to 10 ms, so a shorter run has no rates


@dataclass(frozen=True)
class Summary:
    wall_s: float
    cpu_s: float | None = None
    user_s: float | None = None
    sys_s: float | None = None
    work_s: float | None = None
    spin_s: float | None = None
    spin_method: str | None = None  # measured or estimated
    runqueue_wait_s: float | None = None
    tail_s: float | None = None
    tail_cpu_s: float | None = None
    samples: int = 0  # the intervals in which a sample was taken
    max_gap_s: float | None = None  # between two samples
    outcome: str = "ok"  # ok, error or interrupted
    gpu_wait_s: float | None = None  # the part of spin_s that waited for CUDA
    throttled_s: float | None = None  # as the cgroup counts it: summed over CPUs
    throttled_share: float | None = None  # of the quota's periods
    io_bytes: int | None = None  # through read and write calls
    io_calls: int | None = None
    grown_pages: int | None = None  # resident memory gained, up to each process's peak

    @property
    def cores_used(self) -> float | None:
        return None if self.cpu_s is None or self.wall_s < SHORTEST_RATE_S else self.cpu_s / self.wall_s


@dataclass(frozen=True)
class Core:
    host: str
    cpu: int
    own_s: float | None
    other_s: float | None


@dataclass(frozen=True)
class Line:
    """Sampled, so an estimate: `samples` says how often the line was seen."""

    file: str | None  # None for the cell
    line: int
    wall_s: float
    cpu_s: float | None
    spin_s: float | None
    source: str = ""
    samples: int = 0
    pool_work_s: float | None = None  # work that pool workers did meanwhile: such a line wakes the pool
    samples_without_gil: int = 0  # seen in a native call or asleep; Python code cannot wake a pool
    frame: str | None = None  # the busiest Python frame below it, as "function (file:line)"


@dataclass(frozen=True)
class Library:
    name: str
    work_s: float
    spin_s: float


@dataclass(frozen=True)
class Gpu:
    host: str
    index: int
    name: str
    busy_s: float
    ours: bool | None  # whether the workload has a context on it; None where process ids cannot be matched


@dataclass(frozen=True)
class Mark:
    label: str
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Profile:
    """A profile merged from several hosts has no timeline of its own: each of its `parts` has one."""

    summary: Summary
    machine: Machine
    settings: Settings = field(default_factory=Settings)
    cores: tuple[Core, ...] = ()
    threads: tuple[Thread, ...] = ()
    processes: tuple[Process, ...] = ()  # the root of the workload comes first
    pools: tuple[Pool, ...] = ()
    pools_before: tuple[Pool, ...] = ()  # the root's pools when the cell began
    lines: tuple[Line, ...] = ()
    libraries: tuple[Library, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    marks: tuple[Mark, ...] = ()
    findings: tuple[Finding, ...] = ()
    notices: tuple[str, ...] = ()  # what could not be seen, or is an estimate, and what to do about it
    kind: str = "cell"  # cell, block, command or process
    title: str = ""  # the command or the process; empty for a cell
    sources: str = "perf"  # perf, procfs or psutil
    interval_s: float = 0.01
    started_at: float = 0.0  # Unix time, by the host's own clock
    timeline: Timeline | None = None
    parts: tuple[Profile, ...] = ()
