"""Read and parse /proc. Runs in any process.

A file that is missing, refused or malformed gives None, since tasks end at any moment.
"""

from __future__ import annotations

import os
from typing import ClassVar, NamedTuple

from nbcpu.system.process import RunTimes

TICK_S = 1 / os.sysconf("SC_CLK_TCK") if hasattr(os, "sysconf") else 0.01


class Stat(NamedTuple):
    name: str
    state: str
    parent: int
    forked: bool  # has not called exec since it was forked
    page_faults: int
    user_ticks: int
    sys_ticks: int
    child_user_ticks: int
    child_sys_ticks: int
    threads: int
    start_ticks: int
    resident_pages: int
    cpu: int


class ProcFile:
    """A short file, kept open while it is read often, which is five times quicker, as far as descriptors allow."""

    spare_descriptors: ClassVar[int] = 512

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor: int | None = None

    def read(self, keep: bool) -> bytes | None:
        try:
            if self._descriptor is None:
                if not (keep and ProcFile.spare_descriptors):
                    return read(self.path)
                self._descriptor = os.open(self.path, os.O_RDONLY)
                ProcFile.spare_descriptors -= 1
            return os.pread(self._descriptor, 1024, 0)
        except OSError:
            return None

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
            ProcFile.spare_descriptors += 1


def read(path: str | os.PathLike[str]) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return None


def read_text(path: str | os.PathLike[str]) -> str:
    return os.fsdecode(read(path) or b"").strip()


def readable(name: bytes) -> str:
    return name.decode("utf-8", "backslashreplace")


def numbered(folder: str) -> set[int]:
    try:
        return {int(name) for name in os.listdir(folder) if name.isdigit()}
    except OSError:
        return set()


def parse_stat(data: bytes | None) -> Stat | None:
    # The name may hold spaces, brackets and newlines; only the last ")" ends it.
    head, _, tail = (data or b"").rpartition(b")")
    fields = tail.split()
    try:
        return Stat(
            readable(head.partition(b"(")[2]),
            fields[0].decode(),
            int(fields[1]),
            bool(int(fields[6]) & 0x40),  # PF_FORKNOEXEC
            int(fields[7]) + int(fields[9]),
            int(fields[11]),
            int(fields[12]),
            int(fields[13]),
            int(fields[14]),
            int(fields[17]),
            int(fields[19]),
            int(fields[21]),
            int(fields[36]),
        )
    except (IndexError, ValueError):
        return None


def parse_schedstat(data: bytes | None) -> RunTimes | None:
    try:
        run, wait, switches = (data or b"").split()
        return RunTimes(int(run), int(wait), int(switches))
    except ValueError:
        return None


def parse_cpu_times(data: bytes | None) -> dict[int, tuple[int, int]]:
    """For each CPU in /proc/stat, the ticks in which it ran nothing of this machine's, and all its ticks."""
    times = {}
    for line in (data or b"").split(b"\n"):
        name, *fields = line.split(None, 9) or [b""]
        if not name.startswith(b"cpu"):
            break
        if name[3:].isdigit() and len(fields) >= 8 and all(field.isdigit() for field in fields[:8]):
            ticks = [int(field) for field in fields[:8]]
            times[int(name[3:])] = ticks[3] + ticks[4] + ticks[7], sum(ticks)  # idle, iowait, steal
    return times


def parse_counters(data: bytes | None) -> dict[str, int]:
    """Lines of `name value` or `name: value`."""
    pairs = (line.split() for line in (data or b"").splitlines())
    return {readable(pair[0]).rstrip(":"): int(pair[1]) for pair in pairs if len(pair) == 2 and pair[1].isdigit()}


def environment(pid: int) -> dict[str, str] | None:
    """The variables that a process was started with."""
    data = read(f"/proc/{pid}/environ")
    if data is None:
        return None
    pairs = (os.fsdecode(entry).partition("=") for entry in data.split(b"\0"))
    return {name: value for name, equals, value in pairs if equals}


def command_line(pid: int) -> list[str]:
    """Empty arguments are kept: without them, the others would seem to belong to other options."""
    data = read(f"/proc/{pid}/cmdline")
    return [readable(word) for word in data.rstrip(b"\0").split(b"\0")] if data else []
