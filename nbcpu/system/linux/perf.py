"""Instruction-pointer samples from `perf_event_open`, which Linux takes for us. Runs in any process."""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
import time

from nbcpu.system.linux import procfs
from nbcpu.system.linux.syscalls import last_error, libc, syscall
from nbcpu.system.process import AddressSamples, RefusedError, Ring

_SOFTWARE, _TASK_CLOCK = 1, 1
_SAMPLE_IP_TIME_CPU = 1 | 4 | 128
_EXCLUDE_KERNEL_AND_HYPERVISOR, _USE_CLOCK_ID = 1 << 5 | 1 << 6, 1 << 25
_CLOSE_ON_EXEC = 8
_HEAD_AND_TAIL_AT = 1024
_RECORD_SAMPLE = 9
_HEADER = struct.Struct("IHH")  # kind, flags and size; a sample goes on with address, time and CPU
_SAMPLE_BYTES = 32
_DATA_BYTES = max(Ring.capacity * _SAMPLE_BYTES, mmap.PAGESIZE)
_RING_BYTES = mmap.PAGESIZE + _DATA_BYTES


class PerfRing(Ring):
    """The mapping keeps the event alive, so it holds no descriptor."""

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
        self.period_s = period_s

    def drain(self) -> AddressSamples:
        head, tail = self._positions
        if head == tail:
            return AddressSamples([], [], [], self.period_s)
        first, data_at = tail % _DATA_BYTES, self._address + mmap.PAGESIZE
        size = min(head - tail, _DATA_BYTES - first)
        data = ctypes.string_at(data_at + first, size) + ctypes.string_at(data_at, head - tail - size)
        self._positions[1] = head
        return AddressSamples(*parse_records(data), self.period_s)

    def close(self) -> None:
        libc().munmap(self._address, _RING_BYTES)


def parse_records(data: bytes) -> tuple[list[int], list[int], list[int]]:
    """The samples' addresses, times and CPUs."""
    if len(data) % _SAMPLE_BYTES or set(data[::_SAMPLE_BYTES]) != {_RECORD_SAMPLE}:
        data = _only_samples(data)
    words = memoryview(data).cast("Q")
    return words[1::4].tolist(), words[2::4].tolist(), memoryview(data).cast("I")[6::8].tolist()


def _only_samples(data: bytes) -> bytes:
    """Without the records that tell of lost samples and of throttling."""
    samples, position = [], 0
    while position + _SAMPLE_BYTES <= len(data):
        kind, _, size = _HEADER.unpack_from(data, position)
        if kind == _RECORD_SAMPLE:
            samples.append(data[position : position + _SAMPLE_BYTES])
        position += size or len(data)
    return b"".join(samples)


def most_rings() -> int:
    """As many as fit in half of the memory that a user without privileges may lock."""
    import resource

    per_cpu = procfs.read_text("/proc/sys/kernel/perf_event_mlock_kb")
    shared = (int(per_cpu) if per_cpu.isdigit() else 516) * 1024 * (os.cpu_count() or 1)
    own = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return min((shared + (own if 0 <= own < 2**23 else 2**23)) // 2 // _RING_BYTES, 1024)


def refusal(error: OSError) -> RefusedError:
    level = procfs.read_text("/proc/sys/kernel/perf_event_paranoid")
    if level.isdigit() and int(level) > 2:
        command = "`sudo sysctl kernel.perf_event_paranoid=2`"
        return RefusedError(f"kernel.perf_event_paranoid is {level}; {command} allows it", f"run {command}")
    if isinstance(error, PermissionError):
        reason = "perf_event_open was denied; in Docker, `--cap-add PERFMON` allows it"
        return RefusedError(reason, "start the container with `--cap-add PERFMON`")
    return RefusedError(f"perf_event_open is not available here ({error.strerror or error})")
