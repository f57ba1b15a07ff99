"""What the kernel and the process of a trial tell each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from nbcpu.model.cpus import Cpus
from nbcpu.model.profile import Profile
from nbcpu.model.settings import Settings

# For each numeric result: the share of its size that rounding may explain, and some of its numbers.
Fingerprint = dict[str, tuple[float, tuple[float, ...]]]


@dataclass(frozen=True)
class Libraries:
    """What a process loads before any trial, in the kernel's order."""

    cwd: str | None = None
    path: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    runtimes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Work:
    """A cell, or a command."""

    source: str = ""  # empty for the call of a function
    python: str = ""  # the cell without IPython's syntax
    argv: tuple[str, ...] = ()
    results: tuple[str, ...] = ()  # the variables that the cell assigns
    variables: dict[str, Any] = field(default_factory=dict)  # assigned before it runs


@dataclass(frozen=True)
class InputsFile:
    path: str
    pickle_bytes: int


@dataclass(frozen=True)
class Live:
    """What a trial sets in its own process, once the libraries are loaded."""

    environ: dict[str, str]
    cwd: str | None = None
    argv: tuple[str, ...] = ()
    pool_sizes: dict[str, int] = field(default_factory=dict)
    threads: int | None = None
    mask: Cpus | None = None  # of the main thread
    pool_masks: dict[str, list[Cpus]] = field(default_factory=dict)  # of the workers, by their runtime's path
    cpus: Cpus | None = None  # of all threads


@dataclass(frozen=True)
class Order:
    """All that one trial needs to know."""

    work: Work
    live: Live
    inputs: InputsFile | None
    allowed: Cpus
    allow_writes: bool
    since: float  # Unix time; older files are the user's
    shows_output: bool


@dataclass(frozen=True)
class Report:
    """One run of the work. `start_s` and `end_s` are on a clock that all processes share."""

    start_s: float
    end_s: float
    cpu_s: float
    machine_busy_s: float | None  # of all processes, on the allowed CPUs
    before: Settings
    after: Settings
    pool_sizes: dict[str, int]  # by library, after the run
    error: str | None = None  # "Type: message"
    interrupted: bool = False
    fingerprint: Fingerprint = field(default_factory=dict)
    imported: tuple[str, ...] = ()  # installed modules that the run loaded, unless it changed the environment
    profile: Profile | None = None
