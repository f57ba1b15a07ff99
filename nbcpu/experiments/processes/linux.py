"""Linux's ways to tie one process's life to another's, and to learn a file's age. Elsewhere they do nothing."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import struct
import sys
from pathlib import Path

from nbcpu.system.linux.syscalls import libc

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, _BTIME_OFFSET = -100, 0x100, 0x800, 80


def die_with_parent() -> None:
    if sys.platform == "linux":
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    if sys.platform == "linux":
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def be_killed_first() -> None:
    """When memory runs out, the system must end the trial and not the kernel."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def birth_time(path: str) -> float | None:
    """When the file was created, where the system and the file system know."""
    if sys.platform != "linux":
        return getattr(os.lstat(path), "st_birthtime", None)
    statx, answer = getattr(libc(), "statx", None), ctypes.create_string_buffer(256)
    if statx is None or statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, answer):
        return None
    seconds, nanoseconds = struct.unpack_from("qI", answer, _BTIME_OFFSET)
    return seconds + nanoseconds / 1e9 if struct.unpack_from("I", answer)[0] & _STATX_BTIME and seconds else None


def _prctl(option: int, value: int) -> None:
    libc().prctl(*map(ctypes.c_ulong, (option, value, 0, 0, 0)))
