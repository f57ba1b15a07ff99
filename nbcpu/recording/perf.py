"""Instruction-pointer samples from `perf_event_open`. Linux takes them, so we need to wake only to collect."""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
import time

from nbcpu.machine import procfs
from nbcpu.machine.syscalls import last_error, libc, syscall

Hit = tuple[int, int, int]  # instruction pointer, time in ns, CPU

_SOFTWARE, _TASK_CLOCK = 1, 1
_SAMPLE_IP_TIME_CPU = 1 | 4 | 128
_EXCLUDE_KERNEL_AND_HYPERVISOR, _USE_CLOCK_ID = 1 << 5 | 1 << 6, 1 << 25
_CLOSE_ON_EXEC = 8
_HEAD_AND_TAIL_AT = 1024
_RECORD_SAMPLE = 9
_SAMPLE = struct.Struct("IHHQQI4x")
_DATA_BYTES = max(16_384, mmap.PAGESIZE)  # a second of samples at 500 Hz
_RING_BYTES = mmap.PAGESIZE + _DATA_BYTES


class Ring:
    """The samples of one thread's user time. The mapping keeps the event alive, so it holds no descriptor."""

    def __init__(self, tid: int, period_s: float) -> None:
        attributes = ctypes.create_string_buffer(128)
        flags = _EXCLUDE_KERNEL_AND_HYPERVISOR | _USE_CLOCK_ID
        period_ns = round(period_s * 1e9)
        struct.pack_into(
            "IIQQQQQ", attributes, 0, _SOFTWARE, 128, _TASK_CLOCK, period_ns, _SAMPLE_IP_TIME_CPU, 0, flags
        )
        struct.pack_into("i", attributes, 92, time.CLOCK_MONOTONIC)
        descriptor = syscall("perf_event_open", ctypes.addressof(attributes), tid, -1, -1, _CLOSE_ON_EXEC)
        try:
            protection = mmap.PROT_READ | mmap.PROT_WRITE
            self._address: int = libc().mmap(None, _RING_BYTES, protection, mmap.MAP_SHARED, descriptor, 0)
            if self._address == -1:
                raise last_error()
        finally:
            os.close(descriptor)
        self._positions = (ctypes.c_uint64 * 2).from_address(self._address + _HEAD_AND_TAIL_AT)
        self.overflowed = False

    def drain(self) -> list[Hit]:
        head, tail = self._positions
        self.overflowed = head - tail > _DATA_BYTES - 2 * _SAMPLE.size
        if head == tail:
            return []
        first, data_at = tail % _DATA_BYTES, self._address + mmap.PAGESIZE
        size = min(head - tail, _DATA_BYTES - first)
        data = ctypes.string_at(data_at + first, size) + ctypes.string_at(data_at, head - tail - size)
        self._positions[1] = head
        return parse_records(data)

    def close(self) -> None:
        libc().munmap(self._address, _RING_BYTES)


def parse_records(data: bytes) -> list[Hit]:
    hits, position = [], 0
    while position + _SAMPLE.size <= len(data):
        kind, _, size, address, nanoseconds, cpu = _SAMPLE.unpack_from(data, position)
        if kind == _RECORD_SAMPLE:
            hits.append((address, nanoseconds, cpu))
        position += size or len(data)
    return hits


def most_rings() -> int:
    """As many as fit in half of the memory that a user without privileges may lock."""
    import resource

    per_cpu = procfs.read_text("/proc/sys/kernel/perf_event_mlock_kb")
    shared = (int(per_cpu) if per_cpu.isdigit() else 516) * 1024 * (os.cpu_count() or 1)
    own = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return min((shared + (own if 0 <= own < 2**23 else 2**23)) // 2 // _RING_BYTES, 1024)


def how_to_allow(error: OSError) -> str:
    level = procfs.read_text("/proc/sys/kernel/perf_event_paranoid")
    if level.isdigit() and int(level) > 2:
        return f"kernel.perf_event_paranoid is {level}; `sudo sysctl kernel.perf_event_paranoid=2` allows it"
    if isinstance(error, PermissionError):
        return "perf_event_open was denied; in Docker, `--cap-add PERFMON` allows it"
    return f"perf_event_open is not available here ({error.strerror or error})"
