"""What a process has mapped, and reading its memory. Nothing here writes, stops or signals."""

from __future__ import annotations

import bisect
import contextlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from nbcpu.system.linux import procfs


class Mapping(NamedTuple):
    start: int
    end: int
    permissions: str
    offset: int
    path: str  # empty for anonymous memory

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


def parse_mappings(data: bytes, permission: bytes) -> list[Mapping]:
    mappings = []
    for line in data.split(b"\n"):
        fields = line.split(None, 5)
        if len(fields) >= 5 and permission in fields[1]:
            start, _, end = fields[0].partition(b"-")
            path = os.fsdecode(fields[5]).removesuffix(" (deleted)") if len(fields) > 5 else ""
            with contextlib.suppress(ValueError):
                mappings.append(Mapping(int(start, 16), int(end, 16), fields[1].decode(), int(fields[2], 16), path))
    return mappings


def read_mappings(pid: int, permission: bytes = b"x") -> list[Mapping]:
    return parse_mappings(procfs.read(f"/proc/{pid}/maps") or b"", permission)


class AddressSpace:
    """The code and memory of one process."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.code: list[Mapping] = []
        self._starts: list[int] = []
        self._code_size: list[bytes] = []
        self._memory: int | None = None

    def may_have_changed(self) -> bool:
        """Since the last refresh, going by its name and the size of its code, which are quicker to read."""
        return len(self._code_size) < 3 or self._code_size != self._read_code_size()

    def refresh(self) -> None:
        self._code_size = self._read_code_size()
        if code := read_mappings(self.pid):  # an ended process has none; keep the last for its late samples
            self.code, self._starts = code, [mapping.start for mapping in code]

    def code_at(self, address: int) -> Mapping | None:
        index = bisect.bisect_right(self._starts, address) - 1
        return self.code[index] if index >= 0 and address < self.code[index].end else None

    def read(self, address: int, size: int) -> bytes:
        """Empty or short where the memory cannot be read."""
        if self._memory is None:
            return _read_at(f"/proc/{self.pid}/mem", address, size)
        return _read_from(self._memory, address, size)

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        """For many reads in a row."""
        with contextlib.suppress(OSError):
            self._memory = os.open(f"/proc/{self.pid}/mem", os.O_RDONLY)
        try:
            yield
        finally:
            if self._memory is not None:
                os.close(self._memory)
            self._memory = None

    def read_code(self, mapping: Mapping, address: int, size: int) -> bytes:
        """Falls back on the mapped file, which needs no permission to trace and outlives the process."""
        data = self.read(address, size)
        if not data and mapping.path.startswith("/"):
            data = _read_at(mapping.path, address - mapping.start + mapping.offset, size)
        return data

    def _read_code_size(self) -> list[bytes]:
        return re.findall(rb"(?:\AName|\nVmExe|\nVmLib):.*", procfs.read(f"/proc/{self.pid}/status") or b"")


def _read_at(path: str, position: int, size: int) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return _read_from(descriptor, position, size)
    finally:
        os.close(descriptor)


def _read_from(descriptor: int, position: int, size: int) -> bytes:
    try:
        return os.pread(descriptor, size, position)
    except (OSError, OverflowError):
        return b""
