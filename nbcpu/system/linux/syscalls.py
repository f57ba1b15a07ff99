"""The Linux system calls that Python does not wrap."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import struct
import sys

ARCHITECTURE = os.uname().machine if sys.platform == "linux" and sys.maxsize > 2**32 else ""
_NUMBERS = {
    "x86_64": {"get_robust_list": 274, "perf_event_open": 298, "sched_setattr": 314},
    "aarch64": {"get_robust_list": 100, "perf_event_open": 241, "sched_setattr": 274},
}


@functools.cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.syscall.restype = ctypes.c_long
    library.mmap.restype = ctypes.c_ssize_t
    library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    library.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return library


def last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))


def syscall(name: str, *arguments: int) -> int:
    if ARCHITECTURE not in _NUMBERS:
        raise OSError(f"{name} is supported on x86-64 and aarch64 Linux only")
    result: int = libc().syscall(*map(ctypes.c_long, (_NUMBERS[ARCHITECTURE][name], *arguments)))
    if result < 0:
        raise last_error()
    return result


def prctl(option: int, value: int) -> None:
    libc().prctl(*map(ctypes.c_ulong, (option, value, 0, 0, 0)))


def let_read_memory(pid: int) -> None:
    """Under Yama, let that one process read this one's memory. Without Yama the call fails, and is not needed."""
    if ARCHITECTURE:
        prctl(0x59616D61, pid)  # PR_SET_PTRACER


def ask_for_prompt_wakeups() -> None:
    """Shorten the calling thread's time slice, so that Linux 6.12 and later run it when it wakes.

    Otherwise it tends to run once the workload sleeps, and would sample that too often.
    """
    with contextlib.suppress(OSError, AttributeError):
        slice_ns = 500_000  # under the default on any machine, and long enough for one tick
        attributes = ctypes.create_string_buffer(struct.pack("IIQiIQQQ", 48, 0, 0, os.nice(0), 0, slice_ns, 0, 0))
        syscall("sched_setattr", 0, ctypes.addressof(attributes), 0)


def loaded_libraries() -> list[str]:  # MOVED: current_system().loaded_libraries
    from nbcpu.system import current_system

    return current_system().loaded_libraries()
