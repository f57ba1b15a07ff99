"""Remove the processes and files that a trial leaves behind."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
import stat
import time
from collections.abc import Collection, Iterable, Mapping

import psutil

from nbcpu.experiments.processes.linux import birth_time

# A file's size and time of change; None for a folder.
Stamp = tuple[int, int] | None

_TRACKER_PATIENCE_S = 1.0
_KILL_PATIENCE_S = 2.0
# Libraries remove these at an orderly exit, which a trial never has.
_SCRATCH_FOLDER = re.compile(r"pymp-\w+|joblib_memmapping_folder_\w+")
_SHARED_MEMORY = ("/dev/shm/__KMP_REGISTERED_LIB_{pid}_*", "/dev/shm/torch_{pid}_*")


def end_descendants(spare: Collection[int] = ()) -> set[int]:
    """Kill the processes below this one, and return their ids."""
    ended, start = set(), time.monotonic()
    while alive := [process for process in _live_descendants() if process.pid not in spare]:
        waited = time.monotonic() - start
        if waited > _KILL_PATIENCE_S:
            break
        for process in alive:
            with contextlib.suppress(psutil.Error):
                # A tracker removes semaphores and shared memory once the others are gone, then leaves.
                if waited > _TRACKER_PATIENCE_S or "resource_tracker" not in " ".join(process.cmdline()):
                    process.kill()
                ended.add(process.pid)
        time.sleep(0.003)
    return ended


def remove_scratch(created: Iterable[str], pids: Iterable[int]) -> None:
    for path in created:
        if _SCRATCH_FOLDER.fullmatch(os.path.basename(path)):
            shutil.rmtree(path, ignore_errors=True)
    for path in (path for pid in pids for pattern in _SHARED_MEMORY for path in glob.glob(pattern.format(pid=pid))):
        with contextlib.suppress(OSError):
            os.remove(path)


def is_scratch(path: str) -> bool:
    return any(map(_SCRATCH_FOLDER.fullmatch, path.split(os.sep)))


def stamps_of(created: Iterable[str], since: float) -> dict[str, Stamp]:
    """Those that still exist. One that is older than the trial was moved there, and is the user's."""
    stamps = {}
    for path in created:
        with contextlib.suppress(OSError):
            if (birth_time(path) or since) >= since:
                stamps[path] = _stamp(path)
    return stamps


def remove_unchanged(stamps: Mapping[str, Stamp]) -> None:
    """A file that was changed since, or a folder that holds anything else, stays."""
    for path in sorted(stamps, key=len, reverse=True):
        with contextlib.suppress(OSError):
            if _stamp(path) == stamps[path]:
                (os.rmdir if stamps[path] is None else os.remove)(path)


def _stamp(path: str) -> Stamp:
    status = os.lstat(path)
    return None if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns)


def _live_descendants() -> list[psutil.Process]:
    alive = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            # A process whose main thread is dead counts as a zombie while its other threads still end.
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                alive.append(process)
    return alive
