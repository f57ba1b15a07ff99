"""The Linux system calls that Python does not wrap."""

from __future__ import annotations

import ctypes
import functools
import os
import sys

ARCHITECTURE = os.uname().machine if sys.platform == "linux" and sys.maxsize > 2**32 else ""
_NUMBERS = {
    "x86_64": {"get_robust_list": 274, "perf_event_open": 298},
    "aarch64": {"get_robust_list": 100, "perf_event_open": 241},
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


def let_read_memory(pid: int) -> None:
    """Under Yama, let that one process read this one's memory. Without Yama the call fails, and is not needed."""
    if ARCHITECTURE:
        set_ptracer = 0x59616D61
        libc().prctl(*map(ctypes.c_ulong, (set_ptracer, pid, 0, 0, 0)))
